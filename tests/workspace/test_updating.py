"""`reflectory init --update` renews what the user left alone, and nothing else."""

import shutil
from pathlib import Path

import pytest
from workspaces import CHECKOUT

from reflectory.errors import ReflectoryError
from reflectory.workspace import scaffold, template
from reflectory.workspace.scaffold import create_workspace, update_workspace
from reflectory.workspace.template import require_current_pipeline

EDITED = {
    "dvc.yaml": "dvc.yaml",
    "stages/evaluate.py": "stages/evaluate.py",
    "flows/recipe.py": "flows/recipe.py",
    "params.yaml": "recipes/smoke.yaml",
}


@pytest.fixture(autouse=True)
def shipped(tmp_path, monkeypatch):
    """A copy of the template, which a test can make newer."""
    (copy := tmp_path / "template").mkdir()
    scaffold.copy_managed_files(CHECKOUT, copy)
    shutil.copytree(CHECKOUT / "recipes", copy / "recipes")
    for name in scaffold.SETTINGS:
        (copy / name).parent.mkdir(exist_ok=True)
        shutil.copy(CHECKOUT / name, copy / name)
    for module in (scaffold, template):
        monkeypatch.setattr(module, "TEMPLATE", copy)
    (tmp_path / "workspace").mkdir()
    monkeypatch.chdir(tmp_path / "workspace")
    return copy


def append(path, line):
    with Path(path).open("a") as file:
        file.write(f"# {line}\n")


def everything():
    files = (p for p in Path().rglob("*") if p.is_file() and ".git" not in p.parts)
    return {path.as_posix(): path.read_bytes() for path in files}


def test_edits_and_added_files_outlive_any_number_of_updates(shipped):
    create_workspace(Path(), "smoke")
    for name in [*EDITED, "stages/mine_too.py"]:
        append(name, "mine")
    before = everything()
    assert len(update_workspace(Path(), "smoke")) == len(EDITED) and everything() == before

    for version in ("second", "third"):
        for name in [*EDITED.values(), "stages/distill.py"]:
            append(shipped / name, version)
        with pytest.raises(ReflectoryError, match="reflectory init --update"):
            require_current_pipeline()
        for _ in range(2):
            messages = "\n".join(update_workspace(Path(), "smoke"))
            for name in EDITED:
                assert Path(name).read_bytes() == before[name] and f"{name}.new" in messages
                assert Path(f"{name}.new").read_text().endswith(f"# {version}\n")
        assert Path("stages/distill.py").read_text().endswith(f"# {version}\n")
        require_current_pipeline()
    assert everything().keys() - before.keys() == {f"{name}.new" for name in EDITED}


def test_a_new_version_can_be_taken_declined_or_left_half_merged(shipped):
    create_workspace(Path(), "smoke")
    names = taken, declined, merging = [*EDITED][:3]
    for name in names:
        append(name, "mine")
        append(shipped / name, "second")
    update_workspace(Path())
    Path(f"{taken}.new").replace(taken)
    Path(f"{declined}.new").unlink()
    append(f"{merging}.new", "half merged")
    update_workspace(Path())
    assert not Path(f"{declined}.new").exists()
    for name in names:
        append(shipped / name, "third")
    update_workspace(Path())
    assert Path(taken).read_bytes() == (shipped / taken).read_bytes()
    assert Path(f"{declined}.new").exists()
    assert any(content.endswith(b"# half merged\n") for content in everything().values())


def test_unedited_params_follow_only_their_own_recipe_and_only_when_asked(shipped):
    create_workspace(Path(), "smoke")
    params = Path("params.yaml").read_text()
    append(shipped / "recipes/smoke.yaml", "second")
    update_workspace(Path())
    update_workspace(Path(), "lab")
    assert Path("params.yaml").read_text() == params
    assert update_workspace(Path(), "smoke") == ["Renewed params.yaml."]
    assert Path("params.yaml").read_text() == f"{params}# second\n"
    Path("params.yaml").write_text(params)  # going back is an edit too
    update_workspace(Path(), "smoke")
    assert Path("params.yaml").read_text() == params


def test_results_are_kept_aside_once_for_each_update_that_changes_the_pipeline(shipped):
    create_workspace(Path(), "smoke")
    append(shipped / "stages/distill.py", "second")
    update_workspace(Path())
    assert not Path("kept").exists()  # there were no results

    (weights := Path("models/students/one-0/model.safetensors")).parent.mkdir(parents=True)
    for version in ("third", "fourth"):
        weights.unlink(missing_ok=True)  # as DVC does before it runs a stage
        weights.write_text(version)
        append(shipped / "stages/distill.py", version)
        for _ in range(2):
            update_workspace(Path())
    kept = sorted(Path("kept").glob("before-update*"))
    assert [(folder / weights).read_text() for folder in kept] == ["third", "fourth"]
    assert (kept[1] / weights).samefile(weights)
