"""A teacher with `seed: each`."""

from pathlib import Path

import pytest
from workspaces import Workspace, small_params, smoke_params

from reflectory.errors import ReflectoryError
from reflectory.evaluation.report.cautions import interval_notes
from reflectory.workspace import layout
from reflectory.workspace.cli.estimates import disk_need
from reflectory.workspace.config.validation import validated_recipe
from reflectory.workspace.dependencies.wiring import wiring
from reflectory.workspace.scheduling.sweeps import overridden

EACH = {"seeds": [7, 2, 10], "teachers.weak.seed": "each"}
WEAK = "models/teachers/weak"


def recipe(changes):
    return validated_recipe(overridden(smoke_params(), changes))


def test_a_student_reads_its_own_seed_and_all_else_reads_the_lowest():
    plans = wiring(recipe(EACH))
    for seed in EACH["seeds"]:
        assert plans["students"][f"direct-{seed}"]["folders"] == {
            "tiny": "models/start/tiny",
            "weak": f"{WEAK}/weak-{seed}",
            "weak.before": "models/start/tiny",
        }
    for probed_or_mined in plans["students"]["direct"], plans["mined"]["lessons"]:
        assert probed_or_mined["folders"]["weak"] == f"{WEAK}/weak-2"
    assert wiring(recipe({"seeds": [7, 2]}))["students"]["direct-7"]["folders"]["weak"] == WEAK


def test_a_student_that_starts_from_it_is_measured_against_its_own_seed():
    params = overridden(smoke_params(), EACH | {"students.direct.start": "weak"})
    assert layout.start_of(Path("models/students/direct-10"), params) == Path(WEAK, "weak-10")
    assert layout.start_of(Path(WEAK), params) == Path("models/start/tiny")


def test_seeds_are_found_in_the_order_of_their_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("weak-10", "weak-2", "weak-notes", "other-1"):
        Path(WEAK, name).mkdir(parents=True)
    assert layout.runs_in(Path(WEAK)) == [Path("weak-2"), Path("weak-10")]


@pytest.mark.parametrize(
    ("changes", "direct", "hindsight"),
    [
        ({}, [], []),
        ({"seeds": [0, 1]}, ["weak"], ["weak"]),
        ({"students.direct.repeats": 2}, ["weak"], []),
        (EACH, [], ["weak"]),  # which wrote the skills that all of its seeds read
        (EACH | {"students.direct.repeats": 2, "mined.lessons.annotator": "tiny"}, ["weak"], []),
        ({"seeds": [0, 1], "teachers.weak": {"before": "tiny", "after": "tiny"}}, [], []),
    ],
)
def test_it_is_known_which_arms_share_one_run_of_a_teacher(changes, direct, hindsight):
    found = recipe(changes)
    shared = [found.shared_teachers(arm) for arm in found.students.values()]
    assert shared == [direct, [], hindsight]


def test_the_report_says_when_seeds_share_a_teacher():
    row = {"role": "student", "benchmark": "exam", "problems": 9, "seeds": 3}
    rows = [row | {"name": name, "shared_teachers": ["weak"]} for name in "aab"]
    [said] = interval_notes([*rows, row | {"name": "c"}])
    assert said.startswith("Several seeds of a, b share one run of weak") and "seed: each" in said


def test_the_disk_estimate_counts_each_seed():
    each, one = (disk_need(recipe(changes))[0] for changes in (EACH, {"seeds": EACH["seeds"]}))
    assert each / one == pytest.approx((1 + 3 + 9) / (1 + 1 + 9))


@pytest.mark.parametrize("seed", ["every", [0, 1], 0.5])
def test_another_seed_is_refused_in_one_sentence(seed):
    with pytest.raises(ReflectoryError, match="one whole number, or `each`") as refusal:
        recipe({"teachers.weak.seed": seed})
    assert str(refusal.value).count("teachers.weak") == 1


@pytest.mark.slow
def test_a_new_seed_trains_only_its_own_teacher_and_student(tmp_path):
    # A run whose learning rate decays keeps no checkpoint that it could be made again from.
    training = {"steps": 2, "learning_rate": 0.01, "decay": "linear", "max_new_tokens": 8}
    arm = {"start": "weak", "method": "sft", "training": training}
    params = small_params() | {
        "seeds": [2],
        "teachers": {"weak": arm | {"start": "tiny", "seed": "each"}},
        "students": {"heir": arm | {"adapter": {"rank": 2, "merge": False}}},
        "probe": False,
        "evaluation": {"max_new_tokens": 4},
    }
    workspace = Workspace.create(tmp_path / "workspace", params)
    workspace.repro()
    first = workspace.json("records/teach/weak.json")
    with workspace.editing() as params:
        params["seeds"] = [2, 10]
    output = workspace.run("dvc", "repro")
    assert "weak-2 was trained before" in output and "weak-10 was trained before" not in output
    assert "Running stage 'distill@heir-10'" in output
    assert "Running stage 'distill@heir-2'" not in output

    taught, runs = workspace.json("records/teach/weak.json"), [f"{WEAK}/weak-2", f"{WEAK}/weak-10"]
    assert taught["history"] == first["history"] and len(taught["further_histories"]) == 1
    assert taught["outputs"][runs[0]] == first["outputs"][runs[0]] != taught["outputs"][runs[1]]
    client, logged = workspace.mlflow()
    for seed, run in zip([2, 10], runs, strict=True):
        assert workspace.json(f"{run}/training.json")["seed"] == seed
        adapter = workspace.json(f"models/students/heir-{seed}/adapter_config.json")
        assert adapter["base_model_name_or_path"] == run
        [used] = logged[f"distill@heir-{seed}"].inputs.model_inputs
        assert client.get_logged_model(used.model_id).tags["dvc_path"] == run

    _, teacher, student = workspace.json("reports/summary.json")["results"]
    assert (teacher["seeds"], teacher["runs"]) == (2, ["weak/weak-2", "weak/weak-10"])
    assert student["seeds"] == 2 and "shared_teachers" not in student
    lineage = workspace.run("reflectory", "lineage", "heir-2")
    assert runs[0] in lineage and "by teach@weak" in lineage and runs[1] not in lineage
    assert "weak-10" in workspace.run("reflectory", "compare", "weak-10", "heir-10")
    assert "Choose one seed: weak-2, weak-10" in workspace.refused("reflectory", "register", "weak")
    workspace.run("reflectory", "register", "heir-10")
    workspace.run("reflectory", "fetch", "models:/heir/1", tmp_path / "fetched")
    weights = (
        folder / "model.safetensors"
        for folder in (tmp_path / "fetched/base", workspace.root / runs[1])
    )
    assert len({file.read_bytes() for file in weights}) == 1
