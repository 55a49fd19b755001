"""Finding and fetching the files of one split of a data set on the Hugging Face Hub."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from reflectory.errors import ReflectoryError, suggest
from reflectory.progress import note

_DATA_FILE = re.compile(r"(?!.*dataset_infos?\.json).*\.(?:parquet|jsonl?|ndjson|[ct]sv)(?:\.gz)?")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def dataset_files(name: str, subset: str | None, split: str, revision: str | None) -> list[Path]:
    """Only data is fetched. A data set's own loading script is never run."""
    from huggingface_hub import HfApi, errors, hf_hub_download

    try:
        found = HfApi().dataset_info(name, revision=revision)
        files = sorted(
            f.rfilename for f in found.siblings or [] if _DATA_FILE.fullmatch(f.rfilename)
        )
        configs = found.card_data and found.card_data.get("configs")
        if isinstance(configs, list) and all("config_name" in config for config in configs):
            chosen = _by_card(files, configs, subset, split)
        else:
            chosen = _by_name([f for f in files if not subset or subset in f.split("/")], split)
        if revision != found.sha:
            note(f"To pin {name} for others, set `revision: {found.sha}`.")
        where = {"repo_type": "dataset", "revision": found.sha}
        return [Path(hf_hub_download(name, file, **where)) for file in chosen]  # type: ignore[call-overload]
    except errors.GatedRepoError:
        cause = "it is gated. Accept its terms on the Hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision '{revision}'"
    except errors.RepositoryNotFoundError:
        cause = "there is none of that name, or it is private and HF_TOKEN is not set"
    except Exception as error:  # its HTTP library raises errors of its own
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
    raise ReflectoryError(f"Cannot read the data set {name}: {cause}.")


def _by_card(files: list[str], configs: list[Any], subset: str | None, split: str) -> list[str]:
    named = {config["config_name"]: config for config in configs}
    defaults = [
        n for n, c in named.items() if c.get("default") or n == "default" or len(named) == 1
    ]
    if (config := named.get(subset or next(iter(defaults), ""))) is None:
        raise LookupError(f"set `subset` to one that it has. {suggest(subset or '', named)}")
    folder, listed = config.get("data_dir", ""), config.get("data_files")
    if not listed:
        return _by_name(
            [file for file in files if PurePosixPath(file).is_relative_to(folder)], split
        )
    if isinstance(listed, list) and isinstance(listed[0], dict):
        listed = {entry["split"]: entry["path"] for entry in listed}
    splits = listed if isinstance(listed, dict) else {"train": listed}
    if split not in splits:
        raise LookupError(f"it has no split '{split}'. {suggest(split, splits)}")
    patterns = [splits[split]] if isinstance(splits[split], str) else splits[split]
    patterns = [str(PurePosixPath(folder, pattern)) for pattern in patterns]
    if not (chosen := [f for f in files if any(_matches(f, pattern) for pattern in patterns)]):
        raise LookupError(f"no Parquet, JSON or CSV file matches {', '.join(patterns)}")
    return chosen


def _matches(file: str, pattern: str) -> bool:
    """Unlike in fnmatch, only ** crosses folders."""
    wild = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = re.findall(r"\*\*/?|\[[\w-]+\]|.", pattern)
    as_regex = (wild.get(piece) or (piece if piece[1:] else re.escape(piece)) for piece in pieces)
    return bool(re.fullmatch("".join(as_regex), file))


def _by_name(files: list[str], split: str) -> list[str]:
    def named(words: str) -> list[str]:
        return [f for f in files if re.search(rf"(?:^|[-._ /])(?:{words})[-._ /\d]", f, re.I)]

    chosen = named(_SPLIT_WORDS.get(split, re.escape(split)))
    if not chosen and split == "train" and not named("|".join(_SPLIT_WORDS.values())):
        chosen = files  # files that name no split are all for training
    if not chosen:
        raise LookupError(f"none of its data files is of the split '{split}': {files[:20]}")
    if len({(PurePosixPath(f).parent, PurePosixPath(f).suffix) for f in chosen}) > 1:
        raise LookupError(
            f"'{split}' is in several folders or formats. Set `subset`: {chosen[:20]}"
        )
    return chosen
