"""`reflectory download`: the public data that built-in recipes read."""

import codecs
import hashlib
from pathlib import Path

import httpx2

from reflectory.errors import ReflectoryError, suggest
from reflectory.storage import write_text
from reflectory.tasks.data import banking77
from reflectory.workspace import layout

TIMEOUT_SECONDS = 30


def download_data(name: str, workspace: Path | None, copies: Path | None) -> None:
    """A workspace that is named need not be made yet, since `init` keeps what a folder holds."""
    if name != banking77.NAME:
        raise ReflectoryError(f"There is no data set '{name}'. {suggest(name, [banking77.NAME])}")
    if workspace is None:
        layout.require_workspace()
    folder = (workspace or Path()) / banking77.FOLDER
    tables = {
        folder / file: banking77.routed_rows(_copied(file, copies) if copies else _fetched(file))
        for file in banking77.HASHES
    }
    for path, rows in tables.items():
        if (
            path.exists()
            and _with_plain_lines(path.read_bytes()) != banking77.as_csv(rows).encode()
        ):
            raise ReflectoryError(
                f"{path} is there already and holds something else, so nothing was written. Move "
                "it away, and run this again."
            )
    for path, rows in tables.items():
        write_text(path, banking77.as_csv(rows))
        print(f"{path} holds {len(rows):,} messages.")
    print(banking77.CREDIT)


def _fetched(file: str) -> str:
    url = f"{banking77.URL}/{file}"
    advice = (
        f"If this machine is offline, get {' and '.join(banking77.HASHES)} from {banking77.URL}/ "
        "on another, put them in a folder, and add `--from FOLDER`."
    )
    try:
        reply = httpx2.get(url, follow_redirects=True, timeout=TIMEOUT_SECONDS)
    except httpx2.HTTPError as error:
        cause = str(error) or type(error).__name__
        raise ReflectoryError(f"{url} could not be reached ({cause}). {advice}") from None
    if not reply.is_success:
        raise ReflectoryError(f"{url} answered with the status {reply.status_code}. {advice}")
    if (text := _verified(file, reply.content)) is None:
        raise ReflectoryError(
            f"What came from {url} has the wrong hash, as a proxy's own page would. {advice}"
        )
    return text


def _copied(file: str, folder: Path) -> str:
    """It is known by its hash, so it may have been renamed."""
    if not (folder := folder.expanduser()).is_dir():
        raise ReflectoryError(f"--from: {folder} is not a folder.")
    paths = sorted([*folder.glob("*.csv"), *folder.glob("banking_data/*.csv")])
    for path in paths:
        if text := _verified(file, path.read_bytes()):
            return text
    found = (
        f"No hash fits among {', '.join(p.name for p in paths):.300}"
        if paths
        else "It has no CSV file"
    )
    raise ReflectoryError(
        f"--from: {folder} does not hold Banking77's {file}. {found}. The file must be as it is at "
        f"{banking77.URL}/{file}."
    )


def _verified(file: str, content: bytes) -> str | None:
    plain = _with_plain_lines(content)
    return plain.decode() if hashlib.sha256(plain).hexdigest() == banking77.HASHES[file] else None


def _with_plain_lines(content: bytes) -> bytes:
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
