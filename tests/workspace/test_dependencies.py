"""Which code and files a stage depends on."""

import ast
import re
from pathlib import Path

import pytest
from public_names import script_names
from workspaces import CHECKOUT, smoke_params

from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.dependencies.fingerprints import code_hashes, imports_in
from reflectory.workspace.dependencies.user_files import user_files
from reflectory.workspace.dependencies.wiring import wiring
from reflectory.workspace.dvc_repo import stage_graph
from reflectory.workspace.scaffold import recipes
from reflectory.workspace.scheduling.sweeps import overridden

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def test_a_graders_own_modules_are_among_the_files_of_the_stages_that_use_it():
    Path("rules/more").mkdir(parents=True)
    sources = {"main": "import os, more.a", "more/a": "from . import b", "more/b": "", "unused": ""}
    for name, source in sources.items():
        Path(f"rules/{name}.py").write_text(source)
    files = user_files(
        overridden(smoke_params(), {"data.test.arithmetic.grader": "rules/main.py:f"})
    )
    assert files["graders/test"] == ["rules/main.py", "rules/more/a.py", "rules/more/b.py"]
    assert files["graders/train"] == files["graders/traced"] == []
    imported = {"traces.stored": {"file": "gone", "grader": "rules/unused.py:f"}}
    assert user_files(overridden(smoke_params(), imported))["graders/traced"] == ["rules/unused.py"]


def test_the_scripts_that_a_workspace_copies_import_only_public_names():
    scripts = [*CHECKOUT.glob("stages/*.py"), *CHECKOUT.glob("flows/*.py")]
    nodes = [node for script in scripts for node in ast.walk(ast.parse(script.read_text()))]
    used = {name for _, name in imports_in(nodes) if name.partition(".")[0] == "reflectory"}
    used |= {*re.findall(r"-m (reflectory\S*)", (CHECKOUT / "stages/run.sh").read_text())}
    assert used == script_names() - {"reflectory.stages.Stage"}


def test_a_stage_depends_on_the_code_that_it_reaches_and_no_other():
    used = {
        script.stem: code_hashes(script).keys() for script in (CHECKOUT / "stages").glob("*.py")
    }

    def users(file):
        return {stage for stage, files in used.items() if f"reflectory/{file}" in files}

    assert (
        users("evaluation/report/page.py") == users("evaluation/report/report.html") == {"report"}
    )
    assert users("methods/headline/seed.py") == set()  # it comes in with the arms that name it
    arms = wiring(load_recipe(recipes()["smoke"]))["students"]
    for file, expected in {
        "headline/seed": ["hindsight"],
        "baselines/grpo": ["reflective", "hindsight"],
    }.items():
        users_of_file = [a for a in arms if f"reflectory/methods/{file}.py" in arms[a]["code"]]
        assert users_of_file == [*expected, *(f"{arm}-0" for arm in expected)]
    assert users("engine/attention/backends.py") == used.keys() - {"inputs", "plan", "track"}
    assert users("workspace/tracking/tracker.py") == set()


def test_a_stage_does_not_wait_for_a_file_that_was_given_to_dvc_add(tmp_path):
    (tmp_path / ".dvc").mkdir()
    (tmp_path / ".dvc/config").write_text("[core]\n    no_scm = true\n")
    (tmp_path / "rows.csv.dvc").write_text("outs:\n- path: rows.csv\n")
    (tmp_path / "dvc.yaml").write_text("stages:\n  mine: {cmd: cat rows.csv, deps: [rows.csv]}\n")
    assert stage_graph(tmp_path) == {"mine": ([], 0)}
