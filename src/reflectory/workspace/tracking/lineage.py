"""What made a model, read from the records that came with it."""

from pathlib import Path

from rich.console import Console
from rich.tree import Tree

from reflectory.errors import ReflectoryError, suggest
from reflectory.workspace import layout
from reflectory.workspace.tracking.records import Record, producer, workspace_records


def find_models(name: str, records: list[Record]) -> dict[str, Record]:
    """Path -> the record of its making, for a model's name or path, or for each seed of an arm."""
    layout.require_workspace()
    models = {
        path: record for record in records for path in record.outputs if layout.is_model(path)
    }
    found = {
        path: record
        for path, record in models.items()
        if Path(name).name in (Path(path).name, Path(path).name.partition("-")[0])
    }
    for path in [*found]:  # a teacher's seeds take the place of the folder that holds them
        found.pop(Path(path).parent.as_posix(), None)
    if not found:
        advice = (
            suggest(name, [Path(path).name for path in models]) if models else "Run `dvc repro`."
        )
        raise ReflectoryError(f"This workspace has made no model named '{name}'. {advice}")
    return found


def find_model(name: str, records: list[Record]) -> tuple[str, Record]:
    if len(found := find_models(name, records)) > 1:
        raise ReflectoryError(f"Choose one seed: {', '.join(Path(path).name for path in found)}.")
    [(path, record)] = found.items()
    if (Path(path) / layout.NAMED_PAIR).exists():
        raise ReflectoryError(f"'{name}' only names two other models. Choose one of those.")
    return path, record


def print_lineage(name: str) -> None:
    records = workspace_records()
    for path, record in find_models(name, records).items():
        root = Tree("")
        _add(root, path, record.outputs[path], records, explained=set())
        Console(markup=False, highlight=False, width=200).print(root.children[0])


def _add(tree: Tree, path: str, dvc_hash: str, records: list[Record], explained: set[str]) -> None:
    label = f"{path}  {dvc_hash}"
    maker = producer(records, path, dvc_hash)
    if maker is None:
        replaced = any(path in record.outputs for record in records)
        tree.add(f"{label}  ({'replaced since; run `dvc repro`' if replaced else 'your file'})")
    elif maker.attempt in explained:
        tree.add(f"{label}  (by {maker.stage}, see above)")
    else:
        explained.add(maker.attempt)
        facts = {key: value for key, value in maker.tags.items() if key != "workspace"}
        lines = [label, f"by {maker.stage}{_listed(facts)}", f"code{_listed(maker.code)}"]
        branch = tree.add("\n".join(lines))
        for source, source_hash in maker.inputs.items():
            _add(branch, source, source_hash, records, explained)


def _listed(facts: dict[str, str]) -> str:
    return ": " * bool(facts) + ", ".join(f"{key} {value}" for key, value in facts.items())
