"""Finding and fetching the files of one split of a data set on the Hugging Face Hub."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from reflectory.errors import ReflectoryError, suggest
from reflectory.progress import note
from reflectory.storage import read_json, write_json

_READABLE = ("parquet", "arrow", "json", "csv", "text")  # as `datasets` names its formats
_NO_DATA = (
    "it has no Parquet, Arrow, JSON or CSV files. If it only has a loading script, which is "
    "never run, try the Hub's converted copy, with `revision: refs/convert/parquet`"
)


@dataclass(frozen=True)
class _Listing:
    """What a data set holds at one commit."""

    commit: str
    files: list[str]
    configs: Any  # the subsets that its card declares


def dataset_files(name: str, subset: str | None, split: str, revision: str | None) -> list[Path]:
    """The files that `datasets` would load. A data set's own loading script is never run."""
    from huggingface_hub import hf_hub_download

    with _with_plain_errors(name, revision):
        listing = _listing(name, revision)
        chosen = _files_of_split(listing, subset, split)
        if revision != listing.commit:
            note(f"To pin {name} for others, set `revision: {listing.commit}`.")
        return [
            Path(hf_hub_download(name, file, repo_type="dataset", revision=listing.commit))
            for file in chosen
        ]


def dataset_commit(name: str, revision: str | None) -> str:
    """The one that `dataset_files` would read now."""
    with _with_plain_errors(name, revision):
        return _listing(name, revision).commit


@contextmanager
def _with_plain_errors(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
        return
    except errors.GatedRepoError:
        cause = "it is gated. Accept its terms on the Hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision '{revision}'"
    except errors.RepositoryNotFoundError:
        cause = "there is none of that name, or it is private and HF_TOKEN is not set"
    except Exception as error:  # its HTTP library raises errors of its own
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
    raise ReflectoryError(f"Cannot read the data set {name}: {cause}.")


def _listing(name: str, revision: str | None) -> _Listing:
    """Listings are kept beside the cached files, so that a copy of the cache works offline."""
    from huggingface_hub import HfApi, constants, errors
    from huggingface_hub.file_download import repo_folder_name

    cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="dataset"))

    def path_of(revision: str | None) -> Path:
        return cache / "reflectory" / f"{quote(revision or 'main', safe='')}.json"

    kept = None
    if path_of(revision).is_file():
        kept = _Listing(**read_json(path_of(revision)))
        if kept.commit == revision:
            return kept
    try:
        found = HfApi().dataset_info(name, revision=revision)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception:
        if not (kept := kept or _listing_of_snapshot(cache / "snapshots" / str(revision))):
            raise
        note(f"The Hub cannot be reached, so {name} is read from the files in the cache.")
        return kept
    files = sorted(file.rfilename for file in found.siblings or [])
    listing = _Listing(str(found.sha), files, found.card_data and found.card_data.get("configs"))
    with suppress(OSError):  # a shared cache may be read-only
        for known_as in {revision, listing.commit}:
            write_json(path_of(known_as), asdict(listing))
    return listing


def _listing_of_snapshot(folder: Path) -> _Listing | None:
    """For a commit that another program cached, such as `hf download`."""
    from huggingface_hub import DatasetCard

    if not folder.is_dir():
        return None
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    card = DatasetCard.load(folder / "README.md").data if "README.md" in files else None
    return _Listing(folder.name, sorted(files), card and card.get("configs"))


def _files_of_split(listing: _Listing, subset: str | None, split: str) -> list[str]:
    from datasets.data_files import SPLIT_KEYWORDS

    files = listing.files
    if listing.configs:
        splits = _splits(files, _config(listing.configs, subset))
    else:
        folder = _folder_of(files, subset) if subset else ""
        files = [file for file in files if PurePosixPath(file).is_relative_to(folder)]
        splits = _splits_by_name(files, folder)
        named = re.compile(rf"{re.escape(split)}(?:-\d+(?:-of-\d+.*)?)?\.")
        if own := [file for file in files if named.match(PurePosixPath(file).name)]:
            splits.setdefault(split, own)  # as with dev.jsonl or corpus-00000-of-00001.parquet
    usual = (str(name) for name, keywords in SPLIT_KEYWORDS.items() if split in keywords)
    if not (chosen := splits.get(split) or splits.get(next(usual, split))):
        raise LookupError(f"it has no split '{split}'. {suggest(split, splits)}")
    for file in chosen:
        shard = re.search(r"-\d{5}-of-(\d{5})", file)
        if shard and not listing.configs and len(chosen) < int(shard[1]):
            raise LookupError(f"{file} is one of {int(shard[1])} shards, and others are missing")
    return chosen


def _config(configs: Any, subset: str | None) -> dict[str, Any]:
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCardData

    named = MetadataConfigs.from_dataset_card_data(DatasetCardData(configs=configs))
    if (config := named.get(subset or named.get_default_config_name())) is None:
        raise LookupError(f"set `subset` to one that it has. {suggest(subset or '', named)}")
    return dict(config)


def _folder_of(files: list[str], subset: str) -> str:
    """Where the card declares no subsets, each folder is one."""
    folders = {parent for file in files for parent in PurePosixPath(file).parents if parent.name}
    named = [str(folder) for folder in folders if subset in (folder.name, str(folder))]
    if not named and subset != "default":
        names = {folder.name for folder in folders}
        raise LookupError(f"it has no subset '{subset}'. {suggest(subset, names)}")
    return min(sorted(named), key=len, default="")


def _splits_by_name(files: list[str], folder: str) -> dict[str, list[str]]:
    splits = _splits(files, {"data_dir": folder})
    if list(splits) == ["train"]:
        # `datasets` knows split names in lower case only, and would train on a Test.jsonl.
        spelling = {file.lower(): file for file in splits["train"]}
        lower = _splits(list(spelling), {"data_dir": folder.lower()})
        if list(lower) != ["train"]:
            return {split: [spelling[file] for file in found] for split, found in lower.items()}
    return splits


def _splits(files: list[str], config: dict[str, Any]) -> dict[str, list[str]]:
    """`datasets` chooses by name alone, so it is shown empty files and needs no network."""
    from datasets import data_files, load

    def format_of(paths: list[str]) -> Any:
        """The commonest. To tell an archive's, `datasets` would open it."""
        return load.infer_module_for_data_files_list([p for p in paths if ".zip" not in p])[0]

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        for file in files:
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            (root / file).touch()
        base = str(root / config.get("data_dir", ""))
        try:
            listed = config.get("data_files") or data_files.get_data_patterns(base)
        except data_files.EmptyDatasetError:
            raise LookupError(_NO_DATA) from None
        splits = {}
        for split, patterns in data_files.sanitize_patterns(listed).items():
            found = []
            for pattern in (p for p in patterns if ":" not in p):  # no addresses elsewhere
                with suppress(FileNotFoundError):
                    found += data_files.resolve_pattern(pattern, base)
            if (kind := format_of(found)) in _READABLE:
                chosen = (file for file in dict.fromkeys(found) if format_of([file]) == kind)
                splits[split] = [Path(file).relative_to(root).as_posix() for file in chosen]
    if not splits:
        raise LookupError(_NO_DATA)
    return splits
