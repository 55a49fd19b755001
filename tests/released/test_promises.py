"""What was released keeps working. Never edit the files beside this one to make it pass."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import polars as pl
import pytest
import tiny
from catalogue import questions, talker, trainer, weights
from keep_release import NAMES, RELEASED, trainer_of
from public_names import public_names

from reflectory.engine.generation.variants import variant_beside
from reflectory.engine.loading.resources import Resources
from reflectory.evaluation.benchmarks import read_responses
from reflectory.evaluation.report.page import write_report
from reflectory.methods.arms import Arm
from reflectory.mining.heuristics import Heuristics
from reflectory.storage import FORMAT
from reflectory.tasks.data.splits import read_benchmarks
from reflectory.workspace import layout
from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.results import read_verdicts
from reflectory.workspace.stages.report_inputs import gather_counts, gather_probes, gather_subjects
from reflectory.workspace.tracking.records import workspace_records


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / f"format_{request.param}", tmp_path / "stored"))
    return load_recipe()


def assert_holds(new, old, but=()):
    """Keys may have been added. Those in `but` must be there, and may have other values."""
    if isinstance(old, dict):
        assert new.keys() >= old.keys()
        for key in old.keys() - {*but}:
            assert_holds(new[key], old[key], but)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair, but)
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old)


def test_no_released_name_is_gone():
    assert {*NAMES.read_text().splitlines()} - public_names() == set()


def test_a_method_that_uses_every_promised_member_trains_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASED / "promised_api.py", "mine.py")
    method = {"name": "mine.py:Halved", "host": {"name": "mine.py:Everything", "teacher": "weak"}}
    training = {"steps": 2, "prompts_per_step": 2, "max_new_tokens": 8}
    arm = Arm(start="tiny", method=method, training=training)
    assert [reference.name for reference in arm.references()] == ["tiny", "weak"]
    resources = tiny.InMemory(weak=talker(seed=1))

    def die_in_second_step(history):
        if len(history) == 2:
            raise InterruptedError

    def run(folder, **options):
        phases = arm.expanded_phases()
        return trainer(phases, questions(), resources, tmp_path / folder, **options).run()

    with pytest.raises(InterruptedError):
        run("killed", on_step=die_in_second_step)
    for folder, resumed_from in {"whole": 0, "killed": 1}.items():
        outcome = run(folder)
        assert outcome.resumed_from == resumed_from
        assert [step["remembered"] for step in outcome.history] == [1, 2]
        assert [step["number"] for step in outcome.history] == [0, 1]
        assert all(step["shaped"] and step["loss/near"] > 0 for step in outcome.history)
        assert {*outcome.specimens[0]["contexts"]} == {"policy", "teacher"}


def test_stored_results_give_the_same_report(stored, tmp_path):
    assert read_verdicts()
    found = gather_subjects(stored), gather_probes(stored), gather_counts(stored)
    write_report(tmp_path, *found)
    new, old = (json.loads((f / "summary.json").read_text()) for f in (tmp_path, layout.REPORTS))
    # The intervals of differences depend on how a version corrects for the number of them.
    assert_holds(new["results"], old["results"], but=["gain_low", "gain_high"])
    corrected = ["low", "high", "corrected_low", "corrected_high", "corrected_for"]
    assert_holds(new["comparisons"], old["comparisons"], but=[*corrected, "problems_needed"])
    assert {record.status for record in workspace_records()} == {"FINISHED"}


def test_stored_responses_open_whole(stored):
    for path in layout.RESPONSES.glob("*/chains.parquet"):
        read = json.loads(json.dumps([*map(asdict, read_responses(path.parent)["chains"])]))
        assert_holds(read, pl.read_parquet(path).to_dicts())


def test_stored_models_give_their_stored_replies(stored, tmp_path):
    for arm in stored.students:
        folder = layout.STUDENTS / f"{arm}-0"
        generator = Resources({arm: folder}, stored.chat).generator(arm)
        aids = Heuristics.beside(folder), variant_beside(folder)
        stored.evaluation.run(generator, read_benchmarks(layout.CURATED), tmp_path / arm, *aids)
        new, old = (
            read_responses(f)["chains"] for f in (tmp_path / arm, layout.RESPONSES / folder.name)
        )
        assert [attempt.response for attempt in new] == [attempt.response for attempt in old]


def test_stored_traces_and_mined_data_can_be_used(stored, tmp_path):
    history = trainer_of("every_input", tmp_path / "checkpoints").run().history
    assert len(history) == 14 and all("loss" in step for step in history)
    for name, miner in stored.mined.items():
        assert miner.run(Resources(stored.reads(miner), stored.chat), tmp_path / name).total()
    steered = stored.students["steered"]
    resources = Resources(stored.reads(steered), stored.chat)
    steered.method.write_decoding_assets(tmp_path, resources.model("tiny"), [], resources)
    assert variant_beside(tmp_path)


def test_a_stored_checkpoint_resumes_to_the_stored_weights(stored):
    trainer = trainer_of("direct", Path("checkpoints"))
    assert trainer.run().resumed_from == 1
    undisturbed = Resources({"m": layout.STUDENTS / "direct-0"}, stored.chat).model("m")
    # An update moves a weight by about 1e-3. Another processor only rounds differently.
    assert (weights(trainer.policy) - weights(undisturbed)).abs().mean() < 2e-5
