"""The user's own files that valid params name. It reads plain maps, so `inputs` needs no torch."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from reflectory.tasks.reading.paths import matching_files
from reflectory.workspace.dependencies.file_hashes import Detail, file_hash
from reflectory.workspace.dependencies.fingerprints import GYM, IMPORTING, SEARCH
from reflectory.workspace.dependencies.judges import judge_blocks, judge_commits, judge_folders
from reflectory.workspace.dependencies.user_code import code_files

Entry = dict[str, Any]
Uses = list[tuple[str, Detail]]  # each path, with how much of it counts

WITH_METHODS = ("teachers", "traces", "students")  # the layers that can name one
_PATH_KEYS = ("file", "folder", "image_folder", "corpus", "games")
_METHOD_KEYS = ("method", "strategy", "host", "fades_out", "name")
_CODE_KEYS = (*_METHOD_KEYS, "grader", "function", "environment", "make")


def user_files(params: dict[str, Any]) -> dict[str, list[str]]:
    """The files and folders that each block of params names."""
    return {block: [*dict(uses)] for block, uses in file_uses(params).items()}


def file_uses(params: dict[str, Any]) -> dict[str, Uses]:
    sources = sources_by_block(params)
    files = {block: _grading_files(entries) for block, entries in sources.items()}
    files["data"] = [*_data(sources["data"]), *files["data"]]
    files["graders/traced"] += _graders(params.get("traces", {}).values())
    for name, model in params["models"].items():
        files[f"models/{name}"] = _whole([model["folder"]] if model.get("folder") else [])
    for name, traces in params.get("traces", {}).items():
        files[f"traces/{name}"] = [*_data([traces]), *_graders([traces])]
    for name, audit in params.get("audits", {}).items():
        files[f"audits/{name}"] = [*_data([audit]), *_graders([audit])]
    for block, entries in _judged(params).items():
        files[block] += _whole(judge_folders(entries))
    return files | {"methods": method_code([*map(params.get, WITH_METHODS)])}


def hub_commits(params: dict[str, Any]) -> dict[str, dict[str, str]]:
    """By block, those of the Hub models that its graders run."""
    return {block: judge_commits(entries) for block, entries in _judged(params).items()}


def hashes_of(uses: Uses) -> dict[str, str]:
    """A file that is used twice counts in the greater detail."""
    return {path: file_hash(path, detail) for path, detail in dict(sorted(uses)).items()}


def optional_code(params: dict[str, Any]) -> dict[str, list[Path]]:
    """The files of the library that count only for the blocks whose sources use them."""

    def used(source: Entry) -> Iterator[Path]:
        yield from [SEARCH for part in environment_parts(source) if part.get("name") == "search"]
        yield from [GYM] if source.get("reasoning_gym") else []

    code = {
        block: [file for source in sources for file in used(source)]
        for block, sources in sources_by_block(params).items()
    }
    for name, traces in params["traces"].items():
        code[f"traces/{name}"] = [IMPORTING] if traces.keys() & {"file", "hub"} else []
    return code


def method_code(arms: Any) -> Uses:
    """The files of the user's own methods, which may be named at any depth of an arm."""
    found = (block[key] for block, key in named_paths(arms) if key in _METHOD_KEYS)
    return _code(name for name in found if Path(name.rpartition(":")[0]).expanduser().is_file())


def named_paths(value: Any, within: str = "") -> Iterator[tuple[Any, Any]]:
    """Each place in params, as a map or list and its key, that holds a path or `FILE.py:NAME`."""
    if isinstance(value, dict) and within != "json_schema":
        is_named = within == "rewards"  # its keys are the user's own names
        for key, item in value.items():
            if isinstance(item, str) and item:
                names_code = (is_named or key in _CODE_KEYS) and ".py:" in item
                names_file = key in _PATH_KEYS and not is_named
                yield from [(value, key)] if names_code or names_file else []
            else:
                yield from named_paths(item, "" if is_named else key)
    for place, item in enumerate(value if isinstance(value, list) else ()):
        is_tool = within == "tools" and isinstance(item, str) and ".py:" in item
        yield from [(value, place)] if is_tool else named_paths(item)


def judge_paths(params: dict[str, Any]) -> Iterator[tuple[Entry, str]]:
    """As `named_paths`, for the folders of graders' models."""
    entries = [*sources_by_block(params)["data"], *params.get("traces", {}).values()]
    entries += params.get("audits", {}).values()
    folders = judge_folders(entries)
    blocks = (block for entry in entries for block in judge_blocks(entry.get("grader")))
    return ((block, "model") for block in blocks if block["model"] in folders)


def sources_by_block(params: dict[str, Any]) -> dict[str, list[Entry]]:
    """By block, the sources whose problems its stages meet."""
    data = params["data"]
    train, test = ([*(data.get(split) or {}).values()] for split in ("train", "test"))
    return {
        "data": train + test,
        "graders/train": train,
        "graders/traced": train,
        "graders/test": test + (train if data.get("held_out_problems") else []),
    }


def _judged(params: dict[str, Any]) -> dict[str, list[Entry]]:
    """By block, the entries whose graders its stages run. Curation runs none."""
    blocks, traces = sources_by_block(params), params.get("traces", {})
    del blocks["data"]
    blocks["graders/traced"] = [*blocks["graders/traced"], *traces.values()]
    blocks |= {f"audits/{name}": [entry] for name, entry in params.get("audits", {}).items()}
    return blocks | {f"traces/{name}": [entry] for name, entry in traces.items()}


def environment_parts(source: Entry) -> list[Entry]:
    """For the environment or each of its tools: the name and the options in one map."""
    given = source.get("environment")
    parts = (isinstance(given, dict) and given.get("tools")) or [given]
    return [(p.get("options") or {}) | p if isinstance(p, dict) else {"name": p} for p in parts]


def _data(entries: Iterable[Entry]) -> Uses:
    patterns = (entry["file"] for entry in entries if entry.get("file"))
    return _whole(path for pattern in patterns for path in matching_files(pattern))


def _grading_files(entries: list[Entry]) -> Uses:
    """All that grading these sources' problems and playing in their environments reads."""
    environments = [part for entry in entries for part in environment_parts(entry)]
    targets = [str(env.get(key)) for env in environments for key in ("name", "make")]
    patterns = [env[key] for env in environments for key in ("corpus", "games") if env.get(key)]
    read = [path for pattern in patterns for path in matching_files(str(pattern))]
    read += [str(Path(game).with_suffix(".json")) for game in read if game.endswith(".z8")]
    # A tool's docstring is shown to the model.
    played = _code((target for target in targets if ".py:" in target), Detail.DOCSTRINGS)
    return [*_graders(entries), *played, *_whole(read)]


def _graders(entries: Iterable[Entry]) -> Uses:
    """Their functions, as in `graders.py:check`, and the files that they read."""
    graders = [{"grader": entry.get("grader")} for entry in entries]
    named = [block[key] for block, key in named_paths(graders)]
    read = [path for path in named if ".py:" not in path]
    return [*_code(path for path in named if path not in read), *_whole(read)]


def _code(targets: Iterable[str], least: Detail = Detail.SYNTAX) -> Uses:
    return [use for target in dict.fromkeys(targets) for use in code_files(target, least).items()]


def _whole(paths: Iterable[str]) -> Uses:
    return [(path, Detail.BYTES) for path in paths]
