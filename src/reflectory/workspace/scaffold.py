"""Laying out a new workspace."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from reflectory.errors import ReflectoryError, suggest
from reflectory.workspace import layout
from reflectory.workspace.fingerprints import PACKAGE

# A wheel carries these files inside the package; a checkout has them at its root.
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parents[1]
SCHEMA = "params.schema.json"
MACHINERY = ("dvc.yaml", "stages", "flows", SCHEMA)
SCHEMA_LINE = f"# yaml-language-server: $schema={SCHEMA}\n"
SETTINGS = (".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore")


def recipes() -> dict[str, Path]:
    named = {path.stem: path for path in sorted((TEMPLATE / "recipes").glob("*.yaml"))}
    return {"default": TEMPLATE / layout.PARAMS, **named}


def create_workspace(folder: Path, recipe: str) -> None:
    if recipe not in recipes():
        raise ReflectoryError(f"There is no recipe '{recipe}'. {suggest(recipe, recipes())}")
    if taken := [
        name for name in (layout.PARAMS.name, ".dvc", *MACHINERY) if (folder / name).exists()
    ]:
        raise ReflectoryError(
            f"{folder} already has {', '.join(taken)}; nothing was changed. Choose another folder, "
            "or add --update to renew a workspace's stages and keep its params."
        )
    (folder / ".dvc").mkdir(parents=True)
    for name in SETTINGS:
        with (folder / name).open("a", encoding="utf-8") as file:  # the user may have ignore rules
            file.write("\n" * bool(file.tell()) + (TEMPLATE / name).read_text(encoding="utf-8"))
    params = recipes()[recipe].read_text(encoding="utf-8").removeprefix(SCHEMA_LINE)
    (folder / layout.PARAMS).write_text(SCHEMA_LINE + params, encoding="utf-8")
    copy_machinery(TEMPLATE, folder)
    _put_under_git(folder)
    update_workspace(folder)


def update_workspace(folder: Path) -> None:
    if not (folder / layout.PARAMS).is_file():
        raise ReflectoryError(f"{folder} is not a workspace: it has no {layout.PARAMS}.")
    if folder.resolve() != TEMPLATE:
        copy_machinery(TEMPLATE, folder)
    (folder / ".reflectory").mkdir(exist_ok=True)
    (folder / ".reflectory" / "python").write_text(sys.executable, encoding="utf-8")
    local = folder / ".dvc" / "config.local"
    if not _git(folder, "rev-parse", "--git-dir") and not local.exists():
        local.write_text("[core]\n    no_scm = true\n")  # as in a source archive; DVC would refuse


def copy_machinery(source: Path, folder: Path) -> None:
    for name in MACHINERY:
        if (source / name).is_dir():
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source / name, folder / name, ignore=skipped, dirs_exist_ok=True)
        else:
            shutil.copyfile(source / name, folder / name)


def _git(folder: Path, *arguments: str) -> bool:
    if not shutil.which("git"):
        return False
    return not subprocess.run(["git", *arguments], cwd=folder, capture_output=True).returncode


def _put_under_git(folder: Path) -> None:
    """`dvc exp` needs a commit. A repository that the user already has is left alone."""
    git = partial(_git, folder)
    if not git("rev-parse", "--git-dir") or git("check-ignore", "dvc.yaml"):
        git("init")
        git("add", layout.PARAMS.name, *MACHINERY, *SETTINGS)
        nobody = ("-c", "user.name=Reflectory", "-c", "user.email=")
        identity = () if git("var", "GIT_COMMITTER_IDENT") else nobody
        git(*identity, "commit", "--message", "Start a Reflectory workspace")
