"""The files that Reflectory gives a workspace, and telling the user's edits from them."""

import hashlib
from pathlib import Path

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.storage import read_json
from reflectory.workspace import layout
from reflectory.workspace.dependencies.fingerprints import PACKAGE

# A wheel carries these files inside the package; a checkout has them at its root.
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parents[1]
SCHEMA = "params.schema.json"
SCHEMA_LINE = f"# yaml-language-server: $schema={SCHEMA}\n"
PIPELINE = ("dvc.yaml", "stages")
SCRIPTS = (*PIPELINE, "flows")
MANAGED_FILES = (*SCRIPTS, SCHEMA)
# The hash of each file as `init` or the last update wrote it, by which edits are recognised.
MANIFEST = ".reflectory-files.json"
# The same for workspaces of the first release, which have no manifest.
FIRST_MANIFEST = Path(__file__).with_name("first_release.json")


def shipped_files(parts: tuple[str, ...] = MANAGED_FILES) -> dict[str, bytes]:
    paths = (path for part in parts for path in (TEMPLATE / part, *TEMPLATE.glob(f"{part}/*")))
    return {
        path.relative_to(TEMPLATE).as_posix(): path.read_bytes()
        for path in sorted(paths)
        if path.is_file() and not path.name.startswith(".")
    }


def version_of(content: bytes | Path) -> str | None:
    """None if there is no such file. Git may change line ends, and `init` adds the schema line."""
    if isinstance(content, Path):
        return version_of(content.read_bytes()) if content.is_file() else None
    plain = content.replace(b"\r\n", b"\n").removeprefix(SCHEMA_LINE.encode())
    return hashlib.sha256(plain).hexdigest()[:32]


def first_versions() -> dict[str, str]:
    return dict(read_json(FIRST_MANIFEST)["files"])


def installed_versions(folder: Path) -> dict[str, str]:
    manifest = folder / MANIFEST
    return dict(read_json(manifest)["files"]) if manifest.exists() else first_versions()


def new_version_path(path: Path) -> Path:
    """Where the new version of an edited file waits."""
    return path.with_name(f"{path.name}.new")


def how_to_merge(path: Path) -> str:
    return (
        f"Carry your edits over to {new_version_path(path)} and rename it to {path.name}, "
        "or delete it to stay with yours."
    )


def outdated_files(
    folder: Path, installed: dict[str, str], parts: tuple[str, ...] = PIPELINE
) -> list[str]:
    """The files that are of another version, and that no update has dealt with yet."""
    first, outdated = first_versions(), []
    for name, content in shipped_files(parts).items():
        found, shipped = version_of(folder / name), version_of(content)
        if found != shipped and (installed.get(name) != shipped or found == first.get(name)):
            outdated.append(name)
    return outdated


def require_current_pipeline(parts: tuple[str, ...] = PIPELINE) -> None:
    """A folder that holds only params has no pipeline to be out of date."""
    installed = installed_versions(layout.lasting_root())
    if Path("dvc.yaml").exists() and (outdated := outdated_files(Path(), installed, parts)):
        raise ReflectoryError(
            f"This workspace's {outdated[0]} is from another version of Reflectory. Run "
            "`reflectory init --update` here. It keeps your params, your edits and your results."
        )


def note_unmerged_edits() -> None:
    for path in map(Path, shipped_files(PIPELINE)):
        if version_of(new_version_path(path)) not in (None, version_of(path)):
            note(f"{path} is your edit of an older version. {how_to_merge(path)}")
