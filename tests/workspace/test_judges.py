"""What a workspace makes of graders that run a model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from huggingface_hub import constants
from judges import ASKED, grader, save_judge, save_reward_model, scores
from ruamel.yaml import YAML
from stand_in import serving
from workspaces import Workspace, smoke_params

from reflectory.engine.judges import finding
from reflectory.engine.judges.running import running_judges
from reflectory.errors import ReflectoryError
from reflectory.stages.inputs import _write_files
from reflectory.tasks.graders.base import Response
from reflectory.tasks.graders.dispatch import IN_USE
from reflectory.tasks.problems import Problem
from reflectory.workspace.cli.demands import Demands
from reflectory.workspace.cli.durations import Durations
from reflectory.workspace.cli.estimates import describe_demands
from reflectory.workspace.cli.previews import print_grades
from reflectory.workspace.config.checks import check_recipe
from reflectory.workspace.dependencies import judges
from reflectory.workspace.dependencies.stage_inputs import Inputs
from reflectory.workspace.dependencies.user_files import (
    file_uses,
    hashes_of,
    hub_commits,
    judge_paths,
)
from reflectory.workspace.scheduling.sweeps import overridden
from reflectory.workspace.stages.model_stage import use_recipes_judges

TRAIN, TEST = "data.train.arithmetic.grader", "data.test.arithmetic.grader"
HOSTED = {"url": "http://127.0.0.1:9/v1", "name": "judge"}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    (tmp_path / "workspace/.dvc").mkdir(parents=True)
    (tmp_path / "workspace/.dvc/config").write_text("[core]\nno_scm = true\n")
    monkeypatch.chdir(tmp_path / "workspace")


def rubric(model, **keys):
    return {"model": model, "criteria": ["Is kind"], **keys}


def checked(changes):
    YAML().dump(overridden(smoke_params(), changes), Path("params.yaml"))
    return check_recipe()


def test_a_changed_folder_changes_only_the_stages_that_grade_with_it():
    pairwise = {"endpoint": HOSTED, "opponent": {"model": save_judge("rival")}}
    changes = {TRAIN: rubric(save_judge("judge")), TEST: {"rewards": {"model": pairwise}}}
    params = overridden(smoke_params(), changes)

    def changed_by(folder):
        before = {block: hashes_of(uses) for block, uses in file_uses(params).items()}
        save_judge(folder, seed=1)
        return {b for b, uses in file_uses(params).items() if hashes_of(uses) != before[b]}

    assert changed_by("judge") == {"graders/train", "graders/traced"}
    assert changed_by("rival") == {"graders/test"}
    assert [block[key] for block, key in judge_paths(params)] == ["judge", "rival"]


def test_a_hub_judge_is_pinned_to_the_commit_that_its_name_means_now(monkeypatch, tmp_path):
    commits = {"main": "a" * 40, "v1": "b" * 40}

    def hub(request):
        path = request.path.partition("?")[0]
        commit = next((c for name, c in commits.items() if name in path or c in path), None)
        found = {"id": "lab/judge", "sha": commit or commits["main"], "siblings": []}
        return 200, [] if "/tree/" in path else found, {}

    rewards = {"a": rubric("lab/judge"), "b": rubric("lab/judge", revision="v1")}
    params = overridden(smoke_params(), {TRAIN: {"rewards": rewards}, TEST: rubric("lab/judge@v1")})
    with serving(hub) as url:
        changes = {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in changes.items():
            monkeypatch.setattr(constants, name, value)
        for latest in ("a" * 40, "c" * 40):
            commits["main"] = latest
            judges._commit.cache_clear()
            found = hub_commits(params)
            assert found["graders/train"] == {"lab/judge": latest, "lab/judge@v1": "b" * 40}
            assert found["graders/test"] == {"lab/judge@v1": "b" * 40}


def test_a_stage_depends_on_its_judges_commit_and_loads_that_one(monkeypatch):
    folders = {commit: Path(save_judge(commit, seed=seed)) for seed, commit in enumerate("ab")}
    YAML().dump(
        params := overridden(smoke_params(), {TRAIN: rubric("lab/judge")}), Path("params.yaml")
    )
    monkeypatch.setattr(finding, "hub_files", lambda name, revision, weights: folders[revision])
    fingerprints = set()
    for commit in folders:
        monkeypatch.setattr(judges, "_commit", lambda model, commit=commit: commit)
        _write_files(params, {})
        inputs = Inputs.declared({"deps": [".plans/inputs/files/graders/train.json"]})
        fingerprints |= {inputs.fingerprint()}
        with running_judges(tiny.InMemory(), inputs.commits):
            [grade] = grader(rubric("lab/judge"))([Response(ASKED, "Soon.")])
        assert [grade.score] == scores(rubric(commit), ["Soon."])
    assert len(fingerprints) == 2


def test_finding_a_recipes_judges_needs_no_torch():
    code = "import sys, reflectory.stages.inputs; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_pace_of_judges_and_opponents_in_a_sum_is_not_stored_but_reaches_grading(monkeypatch):
    def summed(endpoint):
        pairwise = {"endpoint": endpoint, "opponent": {"endpoint": endpoint}}
        return {"rewards": {"a": pairwise, "b": {"endpoint": endpoint, "criteria": ["Is kind"]}}}

    stored = grader(summed(HOSTED)).stored
    monkeypatch.setitem(IN_USE, stored, None)
    use_recipes_judges(overridden(smoke_params(), {TRAIN: summed(HOSTED | {"concurrency": 1})}))
    a, b = IN_USE[stored].leaves()
    assert [one.endpoint.concurrency for one in (a, a.opponent, b)] == [1, 1, 1]
    assert grader(json.loads(stored)).rewards == grader(summed(HOSTED)).rewards


def test_the_check_names_a_judge_that_cannot_be_used():
    rewards = {
        "a": rubric("./gone"),
        "b": {"name": "reward_model", "model": save_judge("judge")},
        "c": rubric("judge", revision="v1"),
    }
    with pytest.raises(ReflectoryError) as refusal:
        checked({TRAIN: {"rewards": rewards}})
    _, gone, writer, revised = str(refusal.value).split(f"\n  {TRAIN}.rewards.")
    assert gone.startswith("a.model: './gone' is not a folder")
    assert "sequence classifier with one label" in writer
    assert "has no `revision`" in revised


def test_the_check_counts_each_judges_memory_once_and_reads_no_weights():
    liked = {"name": "reward_model", "model": save_reward_model("liked")}
    rewards = {"a": rubric(save_judge("judge")), "b": rubric("judge"), "c": liked}
    for weights in Path().glob("*/model.safetensors"):
        weights.unlink()
    plain, judged = (Demands(checked(c)) for c in ({}, {TRAIN: {"rewards": rewards}, TEST: liked}))
    writer = tiny.network()
    classifier = writer.model.num_parameters() + tiny.SHAPE["hidden_size"]
    arm = plain.recipe.students["direct"]
    more = judged.training_memory(arm) - plain.training_memory(arm)
    assert more == 4 * (writer.num_parameters() + classifier)
    assert judged.evaluation_memory() - plain.evaluation_memory() == more
    unrivalled = Demands(judged.recipe.model_copy(update={"rivals": False}))
    assert unrivalled.evaluation_memory() - plain.evaluation_memory() == 4 * classifier


def test_the_check_counts_the_replies_of_rival_prompts():
    changes = {"gpu": "h100", "students.direct.start": "weak", "rivals": {"problems": 10}}
    on, off = (Demands(checked(changes | more)) for more in ({}, {"rivals": False}))
    a_test = on.recipe.evaluation.samples * on.recipe.evaluation.max_new_tokens
    assert on.evaluation_tokens() - off.evaluation_tokens() == 2 * a_test
    assert on.replies_to_choose_rivals() == {"tiny": 60, "weak": 60}
    assert "up to 120 graded replies to choose rival prompts; " in describe_demands(on.recipe)
    assert "rival" not in describe_demands(off.recipe)
    with_them, without = (Durations(one, one.gpu).evaluation(100) for one in (on, off))
    assert with_them > without * len(on.tests()) / len(off.tests())


def test_the_command_grades_a_conversation_with_a_local_judge(capsys):
    messages = [
        {"role": "system", "content": "Serve the shop."},
        {"role": "user", "content": "Where is my parcel?"},
    ]
    Path("rows.jsonl").write_text(json.dumps({"messages": messages, "response": "In York."}))
    print_grades(Path("rows.jsonl"), json.dumps(rubric(save_judge("judge"))))
    [score] = scores(rubric("judge"), ["In York."], Problem.from_messages(messages, answer=""))
    assert json.loads(capsys.readouterr().out) == {"correct": score > 0.5, "score": score}


@pytest.mark.slow
def test_a_pipeline_trains_against_one_judge_and_is_tested_with_another(tmp_path):
    arm = {"start": "tiny", "method": "grpo", "training": {"steps": 2, "prompts_per_step": 2}}
    params = smoke_params() | {"teachers": {}, "traces": {}, "mined": {}, "students": {"a": arm}}
    tested = {"other": rubric("other"), "trained_against": rubric("judge", weight=0)}
    changes = {TRAIN: rubric("judge"), TEST: {"rewards": tested}, "probe": None}
    workspace = Workspace.create(tmp_path / "pipeline", overridden(params, changes))
    for seed, name in enumerate(("judge", "other")):
        save_judge(workspace.root / name, seed=seed)
    workspace.repro()
    assert workspace.json("records/distill/a-0.json")["metrics"]["cost/judges/tokens_read"] > 0
    save_judge(workspace.root / "other", seed=2)
    assert workspace.repro() == {"evaluate_start@tiny", "evaluate@a-0", "report"}
