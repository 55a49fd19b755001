"""A `flop_budget` as the length of a run."""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import accumulate
from pathlib import Path

import catalogue
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_runs import OPD, interrupt_at, outcome, resumed_from, scaled, trainer

import reflectory
from reflectory.engine import distributed
from reflectory.engine.loading.pretrained import save_folder
from reflectory.errors import ReflectoryError
from reflectory.methods.arms import Arm
from reflectory.training.budgets import steps_within
from reflectory.training.objective import Phase
from reflectory.training.schedule import plan_phases
from reflectory.training.settings import Compute, Training, Validation
from reflectory.workspace.stages.distributed_launch import distributed_run, launch

BUDGET = 1e8  # a few steps of these models


def opd(folder, budget=BUDGET, options=None, **training):
    return trainer(folder, (OPD.phases, {"flop_budget": budget, **training}), **options or {})


def costs(history):
    return [row["flops"] for row in history]


def ends_on(budget, history):
    return sum(costs(history[:-1])) < budget <= sum(costs(history))


def test_a_budget_alone_ends_the_run_with_the_step_that_spends_it(tmp_path, capsys):
    options = {"validation": Validation(), "validation_problems": tiny.PROBLEMS[:2]}
    result = opd(tmp_path / "alone", options=options).run()
    steps = len(result.history)
    assert steps > 2 and ends_on(BUDGET, result.history) and result.phase_steps == [steps]
    assert "validation/accuracy" in result.history[-1]
    assert f"step {steps}/{steps}," in capsys.readouterr().err
    # Validation costs nothing, and the run is the one of so many steps.
    in_steps = trainer(tmp_path / "steps", (OPD.phases, {"steps": steps})).run()
    assert costs(in_steps.history) == costs(result.history)


def test_with_steps_too_the_first_limit_ends_the_run(tmp_path):
    assert len(opd(tmp_path / "short", steps=2).run().history) == 2
    assert ends_on(BUDGET, opd(tmp_path / "long", steps=1000).run().history)


@given(st.lists(st.integers(1, 99), min_size=1, max_size=30), st.floats(1.001, 50))
@settings(derandomize=True, deadline=None)
def test_the_share_of_the_forecast_is_the_share_of_the_budget(spent, times):
    done, forecast = len(spent), steps_within(sum(spent) * times, None, spent)
    assert forecast > done
    assert done / forecast - 1e-9 <= 1 / times <= done / (forecast - 1) + 1e-9


def test_steps_that_cost_nothing_do_not_go_on_for_ever():
    assert steps_within(10, 500, [1] + [0] * 100) == 500
    with pytest.raises(ReflectoryError, match="ran no model"):
        steps_within(10, None, [1] + [0] * 100)


def test_a_decay_follows_the_budget_and_resumes_exactly(tmp_path):
    make = partial(opd, budget=2 * BUDGET, decay="linear")
    _, whole = outcome(make(tmp_path / "whole"))
    history = whole[1]
    left = [1 - spent / (2 * BUDGET) for spent in accumulate(costs(history[:-1]), initial=0)]
    rates = [row["learning_rate"] / 1e-2 for row in history]
    assert rates == pytest.approx(left, abs=1.1 / len(history))
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path / "stopped", options={"on_step": interrupt_at(2)}).run()
    assert outcome(make(tmp_path / "stopped")) == (2, whole)


@pytest.mark.parametrize(
    ("training", "factor", "goes_on"),
    [({}, 1.5, True), ({}, 0.5, False), ({"decay": "linear"}, 1.001, False)],
)
def test_a_changed_budget_gives_the_run_of_that_budget(training, factor, goes_on, tmp_path):
    assert (
        bool(resumed_from(partial(opd, **training), BUDGET, factor * BUDGET, tmp_path)) == goes_on
    )


def with_a_first_phase(training):
    own = Training(steps=2, prompts_per_step=2, max_new_tokens=4)
    return [Phase("first", scaled(lambda _: 1), own), *OPD.phases(training)]


def test_a_budget_covers_a_methods_earlier_phase_but_not_another_methods(tmp_path):
    parts = (OPD.phases, {"steps": 1}), (with_a_first_phase, {"flop_budget": BUDGET})
    result = trainer(tmp_path / "enough", *parts).run()
    assert result.phase_steps[:2] == [1, 2] and ends_on(BUDGET, result.history[1:])
    with pytest.raises(ReflectoryError, match="before its main phase, which leaves that nothing"):
        trainer(tmp_path / "little", (with_a_first_phase, {"flop_budget": 1000})).run()


@pytest.mark.slow
def test_every_method_spends_one_budget_over_all_its_phases(tmp_path):
    kinds = {True: catalogue.games(), False: catalogue.questions()}
    materials = {k: (p, catalogue.resources_for(p, tmp_path / str(k))) for k, p in kinds.items()}

    def history(name, **length):
        material = materials[name in catalogue.NEED_EPISODES]
        training = catalogue.TRAINING.model_copy(update=length)
        phases = plan_phases(catalogue.method(name).phases, training, len(material[0]))
        return (
            catalogue.trainer(phases, *material, tmp_path / name / str(len(length))).run().history
        )

    for name in catalogue.SETTINGS:
        spent = costs(history(name, steps=3))
        assert min(spent) > 0, name
        steps = 12 if name in ("copd", "heal") else None
        found = history(name, steps=steps, flop_budget=sum(spent))
        # Each phase takes at least one step, and copd has many.
        assert ends_on(sum(spent), found) or (name == "copd" and sum(costs(found)) > sum(spent)), (
            name
        )


def test_a_method_that_plans_from_steps_asks_for_them():
    heal = {"name": "heal", "repairs": "r"}
    with pytest.raises(ValueError, match="give `steps` or `epochs` beside `flop_budget`"):
        Arm(start="m", method=heal, training={"flop_budget": 9})
    arm = Arm(start="m", method=heal, training={"flop_budget": 9, "steps": 6})
    shares = [phase.budget_share.of_the_rest for phase in arm.expanded_phases()]
    assert shares == pytest.approx([1 / 3, 1 / 2, 1])


def test_there_is_only_one_budget():
    with pytest.raises(ValueError, match="only one of: flop_budget, token_budget"):
        Training(flop_budget=1e9, token_budget=9)


def test_from_python_a_larger_budget_goes_on(tmp_path):
    save_folder(tiny.network(), tiny.shared_tokenizer(), tmp_path / "start")
    rows = [{"question": p.question, "answer": p.answer} for p in tiny.PROBLEMS]
    keys = {"output_dir": tmp_path / "out", "prompts_per_step": 2, "max_new_tokens": 4}
    train = partial(reflectory.train, tmp_path / "start", rows, **keys)
    short, longer = train(flop_budget=1e7), train(flop_budget=2e7)
    assert longer.resumed_from == len(short.history) and ends_on(2e7, longer.history)
    with pytest.raises(ReflectoryError, match="overwrite"):
        train(flop_budget=2e7, steps=1)


@pytest.mark.slow
def test_several_processes_count_what_one_does(tmp_path):
    paths = [str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True, timeout=600)
    alone = costs(opd(tmp_path / "one", learning_rate=1e-6).run().history)
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [alone] * 2


if __name__ == "__main__":
    two, out = Compute(processes=2), Path(sys.argv[1])
    if "RANK" not in os.environ:
        sys.exit(launch(two, sys.argv))
    with distributed_run(two, "same"):
        made = opd(out / "two", options={"compute": two}, learning_rate=1e-6).run()
        (out / f"{distributed.rank()}.json").write_text(json.dumps(costs(made.history)))
