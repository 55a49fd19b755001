"""Laying out a workspace, and renewing its files without losing an edit."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from reflectory.errors import ReflectoryError, suggest
from reflectory.storage import atomic_write, write_json
from reflectory.workspace import layout
from reflectory.workspace.outputs.additions import keep_results
from reflectory.workspace.template import (
    MANAGED_FILES,
    MANIFEST,
    SCHEMA_LINE,
    TEMPLATE,
    first_versions,
    how_to_merge,
    installed_versions,
    new_version_path,
    outdated_files,
    shipped_files,
    version_of,
)
from reflectory.workspace.template import SCHEMA as SCHEMA

SETTINGS = (".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore")


def recipes() -> dict[str, Path]:
    named = {path.stem: path for path in sorted((TEMPLATE / "recipes").glob("*.yaml"))}
    return {"default": TEMPLATE / layout.PARAMS, **named}


def create_workspace(folder: Path, recipe: str) -> None:
    _lay_out(folder, _params_of(recipe), recipe)


def create_workspace_with(folder: Path, params: str) -> None:
    _lay_out(folder, (SCHEMA_LINE + params).encode(), None)


def _lay_out(folder: Path, params: bytes, recipe: str | None) -> None:
    if taken := [
        name for name in (layout.PARAMS.name, ".dvc", *MANAGED_FILES) if (folder / name).exists()
    ]:
        raise ReflectoryError(
            f"{folder} already has {', '.join(taken)}; nothing was changed. Choose another folder, "
            "or add --update to renew a workspace's stages and keep its params."
        )
    (folder / ".dvc").mkdir(parents=True)
    for name in SETTINGS:
        with (folder / name).open("a", encoding="utf-8") as file:  # the user may have ignore rules
            file.write("\n" * bool(file.tell()) + (TEMPLATE / name).read_text(encoding="utf-8"))
    (folder / layout.PARAMS).write_bytes(params)
    write_json(folder / MANIFEST, {"files": {}})
    _renew_files(folder, recipe)
    _put_under_git(folder)
    _set_up_for_this_machine(folder)


def update_workspace(folder: Path, recipe: str | None = None) -> list[str]:
    """Say what was renewed and what was kept. With a recipe, params.yaml is renewed too."""
    if not (folder / layout.PARAMS).is_file():
        raise ReflectoryError(f"{folder} is not a workspace: it has no {layout.PARAMS}.")
    messages = []
    if folder.resolve() != TEMPLATE:
        if outdated_files(folder, installed_versions(folder)) and (kept := keep_results(folder)):
            messages.append(
                "The next `dvc repro` runs the stages again with this version's code. Your present "
                f"models, data, records and report are also in {kept}, until you delete it."
            )
        messages += _renew_files(folder, recipe)
    _set_up_for_this_machine(folder)
    return messages


def copy_managed_files(source: Path, folder: Path) -> None:
    for name in (*MANAGED_FILES, MANIFEST):
        if (source / name).is_dir():
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source / name, folder / name, ignore=skipped, dirs_exist_ok=True)
        elif (source / name).exists():
            shutil.copyfile(source / name, folder / name)


def _params_of(recipe: str) -> bytes:
    if recipe not in recipes():
        raise ReflectoryError(f"There is no recipe '{recipe}'. {suggest(recipe, recipes())}")
    line = SCHEMA_LINE.encode()
    return line + recipes()[recipe].read_bytes().removeprefix(line)


def _renew_files(folder: Path, recipe: str | None) -> list[str]:
    installed, first = installed_versions(folder), first_versions()
    messages = [
        _renew(folder / name, content, installed.get(name), first.get(name))
        for name, content in shipped_files().items()
    ]
    now_installed = {name: version_of(content) for name, content in shipped_files().items()}
    if recipe:
        # By the recipe's name, so that naming another never replaces these params.
        name, params = f"recipes/{recipe}.yaml", _params_of(recipe)
        messages.append(_renew(folder / layout.PARAMS, params, installed.get(name)))
        now_installed[name] = version_of(params)
    write_json(folder / MANIFEST, {"files": installed | now_installed})
    return list(filter(None, messages))


def _renew(path: Path, content: bytes, installed: str | None, older: str | None = None) -> str:
    """Replace the file only if it is a version that Reflectory wrote. Say what was done."""
    found, shipped, new_version = version_of(path), version_of(content), new_version_path(path)
    new_is_unedited = version_of(new_version) in (None, installed, shipped)
    if found in (None, installed, older, shipped):
        if new_is_unedited:
            new_version.unlink(missing_ok=True)
        if found == shipped:
            return ""
        _write(path, content)
        return f"Renewed {path}."
    if shipped != installed:
        if not new_is_unedited:  # the user has begun to carry edits over
            new_version.rename(next(p for p in layout.numbered(new_version) if not p.exists()))
        _write(new_version, content)
    if new_version.exists():
        return f"Kept your edited {path}, although there is a newer version. {how_to_merge(path)}"
    undo = "delete it and update again" if path.name != layout.PARAMS.name else "copy the recipe"
    return f"Kept your edited {path}. To go back to Reflectory's version, {undo}."


def _write(path: Path, content: bytes) -> None:
    with atomic_write(path) as scratch:
        scratch.write_bytes(content)


def _set_up_for_this_machine(folder: Path) -> None:
    (folder / ".reflectory").mkdir(exist_ok=True)
    (folder / ".reflectory" / "python").write_text(sys.executable, encoding="utf-8")
    local = folder / ".dvc" / "config.local"
    if not _git(folder, "rev-parse", "--git-dir") and not local.exists():
        local.write_text("[core]\n    no_scm = true\n")  # as in a source archive; DVC would refuse


def _git(folder: Path, *arguments: str) -> bool:
    if not shutil.which("git"):
        return False
    return not subprocess.run(["git", *arguments], cwd=folder, capture_output=True).returncode


def _put_under_git(folder: Path) -> None:
    """`dvc exp` needs a commit. A repository that the user already has is left alone."""
    git = partial(_git, folder)
    if not git("rev-parse", "--git-dir") or git("check-ignore", "dvc.yaml"):
        git("init")
        git("add", layout.PARAMS.name, *MANAGED_FILES, MANIFEST, *SETTINGS)
        nobody = ("-c", "user.name=Reflectory", "-c", "user.email=")
        identity = () if git("var", "GIT_COMMITTER_IDENT") else nobody
        git(*identity, "commit", "--message", "Start a Reflectory workspace")
