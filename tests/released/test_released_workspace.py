"""A workspace of the first release, and the examples of its manual, with today's library.

workspace/ and examples/ beside this file are exact copies from that release. Never edit them.
"""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import catalogue
import pytest
from keep_release import RELEASED
from ruamel.yaml import YAML
from workspaces import CHECKOUT, Workspace

from reflectory.methods.arms import Arm
from reflectory.storage import write_text
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.environments.settings import Environment
from reflectory.tasks.problems import Problem
from reflectory.workspace.cli.main import main
from reflectory.workspace.dvc_repo import open_repo
from reflectory.workspace.scaffold import SETTINGS, update_workspace
from reflectory.workspace.template import first_versions, shipped_files, version_of

RELEASE = "f120dff"
UPDATE = "reflectory init --update"
BEST_OF = {"name": "best_of.py:BestOf", "teacher": "weak", "pull": 0.05}
OUTPUTS = "data", "models", "records", "reports"


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The release's pipeline, with params and results that the release wrote."""
    root = shutil.copytree(RELEASED / "format_1", tmp_path / "workspace")
    shutil.copytree(RELEASED / "workspace", root, dirs_exist_ok=True)
    (root / ".dvc").mkdir()
    for name in SETTINGS:
        shutil.copy(CHECKOUT / name, root / name)
    subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)
    monkeypatch.chdir(root)
    patience = {"PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300"}  # on a busy machine
    return Workspace(root, PREFECT_HOME=str(tmp_path / "prefect"), **patience)


@pytest.fixture
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "examples", tmp_path / "examples"))


@pytest.fixture
def reflectory(capsys, monkeypatch):
    """Run a command in this process, and give what it printed or its error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["reflectory", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr().out
        return ended.value.code or printed

    return run


def results_in(root):
    files = (path for folder in OUTPUTS for path in (root / folder).rglob("*") if path.is_file())
    return {path.relative_to(root): path.read_bytes() for path in files}


def edit(path):
    path.write_text(edited := f"{path.read_text()}MINE = 1\n")
    return edited


def test_the_copy_is_the_releases_own():
    scripts = {name: found for name, found in first_versions().items() if "recipes/" not in name}
    del scripts["params.schema.json"]
    assert {name: version_of(RELEASED / "workspace" / name) for name in scripts} == scripts


def test_it_says_how_to_update(released, reflectory):
    for command in ("check", "serve"):
        assert UPDATE in reflectory(command)
    for script in ("inputs", "distill"):
        assert UPDATE in released.refused("sh", "stages/run.sh", script)


def test_its_results_open_before_and_after_the_update_which_loses_nothing(
    released, reflectory, monkeypatch
):
    def opened():
        commands = ["results"], ["lineage", "direct"], ["compare", "direct", "tiny", "--json"]
        return [reflectory(*command).partition("Report: ")[0] for command in commands]

    results, lineage, compared = before = opened()
    assert "direct (direct_opd)" in results and "models/teachers/weak" in lineage
    assert json.loads(compared)[0]["problems"] == 4
    stored, params = results_in(Path()), Path("params.yaml").read_bytes()
    mine = edit(Path("stages/prepare.py"))

    told = reflectory("init", "--update")
    assert "kept/before-update" in told and "stages/prepare.py.new" in told
    assert results_in(Path()) == results_in(Path("kept/before-update")) == stored
    assert Path("params.yaml").read_bytes() == params and opened() == before
    assert Path("stages/prepare.py").read_text() == mine
    differing = [name for name, new in shipped_files().items() if Path(name).read_bytes() != new]
    assert differing == ["stages/prepare.py"]
    assert "params.yaml is valid" in reflectory("check")
    monkeypatch.chdir("kept/before-update")
    assert opened() == before


def test_a_model_that_dvc_deleted_before_its_stage_was_refused_comes_back(released, monkeypatch):
    stage, stored = "distill@direct-0", results_in(Path())
    with open_repo() as repo:  # as if the stage had just run
        for dependency in repo.stage.collect(stage)[0].deps:
            if not dependency.exists:
                write_text(Path(dependency.fs_path), "{}")
        repo.commit(stage, force=True)
    assert UPDATE in released.refused("dvc", "repro", "--single-item", "--force", stage)
    assert not Path("models/students/direct-0").exists()
    monkeypatch.chdir(released.root.parent)
    update_workspace(Path(released.root.name))
    assert results_in(released.root) == results_in(released.root / "kept/before-update") == stored


def test_a_script_that_imports_what_has_moved_says_what_to_do(released, reflectory):
    edit(Path("stages/inputs.py"))
    reflectory("init", "--update")
    assert "stages/inputs.py.new" in released.refused("sh", "stages/run.sh", "inputs")
    Path("stages/inputs.py.new").unlink()
    assert "`reflectory.stages`" in released.refused("sh", "stages/run.sh", "inputs")


@pytest.mark.slow
def test_it_runs_after_the_update(released):
    stored = results_in(released.root)
    for command in (["dvc", "repro"], ["python", "flows/recipe.py"]):
        assert UPDATE in released.run(*command, ok=False)
    released.run("reflectory", "init", "--update")
    assert released.repro("evaluate_start") == {"curate", "prepare@tiny", "evaluate_start@tiny"}
    assert results_in(released.root / "kept/before-update") == stored


@pytest.mark.slow
def test_a_workspace_that_the_releases_own_code_ran_is_updated_and_runs(tmp_path):
    """Only this one has the release's dvc.lock, cache and MLflow store."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip("the release's library is only in git's history, which this copy lacks")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "release", filter="data")
    (root := tmp_path / "workspace").mkdir()
    then, now = Workspace(root, PYTHONPATH=str(tmp_path / "release/src")), Workspace(root)
    old_command = "python", "-c", "from reflectory.workspace.cli import main; main()"
    then.run(*old_command, "init", ".", "--recipe", "smoke")
    shutil.copytree(RELEASED / "examples", root, dirs_exist_ok=True)
    params = YAML(typ="safe").load(root / "params.yaml") | {
        "teachers": {},
        "traces": {},
        "mined": {},
    }
    del params["models"]["tiny"]["warm_start"]
    params["data"]["train"]["game"] = {"environment": "guess.py:Guess", "problems": 8}
    params["data"]["test"]["arithmetic"]["grader"] = "graders.py:check"
    training = {"steps": 2, "learning_rate": 1e-4, "max_new_tokens": 8}
    method = BEST_OF | {"teacher": "tiny"}
    params["students"] = {"mine": {"start": "tiny", "method": method, "training": training}}
    then.write_params(params)
    ran = then.repro()
    then.run(*old_command, "register", "mine-0")
    stored, weights = results_in(root), then.weights("mine-0")
    old_runs = {run.info.run_id for run in then.mlflow()[1].values()}

    assert "mine (best_of.py:BestOf)" in now.run("reflectory", "results")
    assert "models/start/tiny" in now.run("reflectory", "lineage", "mine")
    now.run("reflectory", "compare", "mine", "tiny")
    for command in (["repro"], ["repro", "--single-item", "--force", "distill@mine-0"]):
        assert UPDATE in now.refused("dvc", *command)
    now.run("reflectory", "init", "--update")
    assert now.repro() >= {"distill@mine-0", "evaluate@mine-0", "report"} <= ran
    now.run("reflectory", "clean")

    assert results_in(root / "kept/before-update").items() >= stored.items()
    now.run("reflectory", "compare", "mine", "kept/before-update:mine")
    now.run("reflectory", "fetch", "models:/mine/1", "back")
    assert (root / "back/model.safetensors").read_bytes() == weights
    client, runs = now.mlflow()
    assert runs["distill@mine-0"].info.run_id not in old_runs
    assert {client.get_run(run).info.lifecycle_stage for run in old_runs} == {"active"}


def test_the_released_method_trains_with_the_released_guide(examples, tmp_path):
    code = Path("best_of.py").read_text().replace("self.teacher))", "self.teacher), TEACHER)")
    code = code.replace("self.rollouts)", "self.rollouts, guides=(tell_the_teacher,))")
    Path("told.py").write_text(Path("guides.py").read_text() + code)
    training = {"steps": 2, "learning_rate": 1e-4, "max_new_tokens": 12, "prompts_per_step": 2}
    for file, readers in {"best_of.py": [], "told.py": ["teacher"]}.items():
        arm = Arm(start="tiny", method=BEST_OF | {"name": f"{file}:BestOf"}, training=training)
        resources = catalogue.tiny.InMemory(weak=catalogue.talker(seed=1))
        phases, problems = arm.expanded_phases(), catalogue.questions()
        result = catalogue.trainer(phases, problems, resources, tmp_path / file).run()
        assert [step["loss/near"] > 0 for step in result.history] == [True, True]
        assert [*result.specimens[0]["contexts"]] == readers


def test_the_released_grader_grades(examples, reflectory):
    rows = [{"answer": "pmal", "response": f"The answer is '{w}'."} for w in ("PMAL", "lamp")]
    Path("replies.jsonl").write_text("\n".join(map(json.dumps, rows)))
    graded = reflectory("grade", "replies.jsonl", "--grader", "graders.py:check")
    assert [json.loads(line)["correct"] for line in graded.splitlines()] == [True, False]


def test_the_released_environment_plays(examples):
    session = Session(Problem("", environment=Environment(name="guess.py:Guess").stored, seed=17))
    outcomes = [session.step(action) for action in ("seven", "3", "9", "7")]
    assert [o.observation for o in outcomes[:3]] == ["A digit, please.", "Higher.", "Lower."]
    assert outcomes[0].invalid and outcomes[3].done and outcomes[3].reward == 1
