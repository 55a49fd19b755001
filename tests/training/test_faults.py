"""Replies that cannot be graded."""

import sys
from dataclasses import replace
from itertools import count

import catalogue
import pytest
import tiny
from catalogue import SETTINGS, TRAINING, method, trainer

from reflectory.engine.rewards import assign_rewards
from reflectory.errors import ReflectoryError
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.sft import Sft
from reflectory.mining.pairs import HintedPairs
from reflectory.mining.skills import Analysis, Skill
from reflectory.mining.traces import Trace, write_traces
from reflectory.tasks import gym
from reflectory.tasks.graders.answers import AnswerGrader
from reflectory.tasks.graders.base import Grade, Response
from reflectory.tasks.graders.dispatch import as_graded
from reflectory.tasks.graders.functions import FunctionGrader
from reflectory.tasks.grading.faults import FaultWatch, watching_faults
from reflectory.tasks.problems import Attempt, Problem
from reflectory.training import validation as validating
from reflectory.training.batch import Batch
from reflectory.training.settings import Checkpointing, Training, Validation

FAULTY = """
from itertools import count

calls = count()

def always(response):
    return response.lower_case()

def later(response):
    return len(response) % 2 if next(calls) < 70 else always(response)

def mostly(response):
    return always(response) if next(calls) % 4 else len(response) % 2

def seldom(response):
    return len(response) % 2 if next(calls) % 7 else always(response)

class World:
    def reset(self, task):
        return "Go."

    def step(self, action):
        return action.lower_case()
"""


class Unreadable:
    """In place of a faulty trajectory's reward: every use of it fails."""

    def _fail(self, *_):
        raise AssertionError("the reward of a grading fault was read")

    __eq__ = __ne__ = __bool__ = __hash__ = __float__ = __format__ = _fail


@pytest.fixture(scope="module")
def materials(tmp_path_factory):
    kinds = {True: catalogue.games(), False: catalogue.questions()}
    return {
        plays: (problems, catalogue.resources_for(problems, tmp_path_factory.mktemp("mined")))
        for plays, problems in kinds.items()
    }


@pytest.mark.parametrize("name", SETTINGS)
def test_no_method_reads_or_trains_on_a_grading_fault(name, materials, tmp_path, monkeypatch):
    """All of the first batch are faults, and then one in four."""
    batches, replies = count(), count()

    def graded(trajectories, real=assign_rewards):
        every = 4 if next(batches) else 1
        return [
            t if next(replies) % every else replace(t, reward=Unreadable(), grading_fault="error")
            for t in real(trajectories)
        ]

    def batch(self, step, trajectories, *others, real=Batch.__init__):
        trained.extend(trajectories)
        real(self, step, trajectories, *others)

    trained, chosen = [], method(name)
    for module in [*sys.modules.values()]:
        if (
            vars(module).get("assign_rewards") is graded.__defaults__[0]
            and module.__name__ != __name__
        ):
            monkeypatch.setattr(module, "assign_rewards", graded)
    monkeypatch.setattr(Batch, "__init__", batch)
    run = trainer(chosen.phases(TRAINING), *materials[chosen.plays_episodes], tmp_path)
    replace(run, checkpointing=Checkpointing()).run()
    assert trained and not any(trajectory.grading_fault for trajectory in trained)


def test_a_fault_moves_neither_its_group_nor_the_curve():
    def sampler(step, requests, seed):
        right, wrong = ({"reward": reward} for reward in (1.0, 0.0))
        fault = {"reward": 0.0, "grading_fault": "timeout"}
        groups = [right, fault, wrong], [right, right, fault], [fault, fault, wrong]
        return [
            tiny.wrote([0], [-1.0], number, **fields)
            for number, group in enumerate(groups)
            for fields in group
        ]

    step = tiny.step_for(tiny.constant_model([0.2, 0.4, 0.4]))
    objective = replace(tiny.objective_of(Grpo(), step.policy), generate=sampler)
    signal = objective.loss_batch(step, objective.collect(step)).signals[0]
    tiny.assert_close(signal.rewards(), [0.5**0.5, -(0.5**0.5), 0, 0, 0])
    expected = {"reward": 3 / 5, "grading_faults": 4 / 9, "tied_groups": 2 / 3}
    assert {name: step.metrics()[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("marks", "kept_step"),
    [
        (["110", "?10"], 2),  # a tie, which the later wins
        (["110", "10?"], 1),
        (["1?0", "110", "???"], 2),
        (["1100", "10??", "1000"], 1),
        (["11??", "1110"], 2),
    ],
)
def test_a_fault_does_not_choose_the_best_step(marks, kept_step, tmp_path, monkeypatch):
    def attempts(*_):
        return [
            Attempt("", "", "", "", mark == "1", False, 1, 0, "error" if mark == "?" else None)
            for mark in next(runs)
        ]

    runs = iter([marks[0], *marks])  # the start is validated too
    monkeypatch.setattr(validating, "attempt_problems", attempts)
    phases, validation = (
        Sft().phases(Training(steps=len(marks), prompts_per_step=1)),
        Validation(every_steps=1, keep="best"),
    )
    run = trainer(phases, tiny.PROBLEMS, tiny.InMemory(), tmp_path, validation=validation)
    assert run.run().kept_step == kept_step


def faulty(name, folder):
    (file := folder / "faulty.py").write_text(FAULTY)
    if name == "World":
        world = catalogue.Environment(name=f"{file}:World").stored
        return [replace(game, environment=world) for game in catalogue.games()]
    grader = FunctionGrader(function=f"{file}:{name}").stored
    return [replace(problem, grader=grader) for problem in tiny.PROBLEMS]


def grpo(problems, folder, steps, prompts=2, **options):
    training = Training(steps=steps, prompts_per_step=prompts, max_new_tokens=12)
    phases = Grpo(rollouts=4).phases(training)
    return trainer(phases, problems, tiny.InMemory(), folder / "steps", **options)


@pytest.mark.parametrize(
    ("name", "most_steps"), [("always", 3), ("later", 14), ("mostly", 3), ("World", 3)]
)
def test_a_grader_or_world_that_keeps_failing_ends_training_early(name, most_steps, tmp_path):
    done = []
    with pytest.raises(ReflectoryError, match=f"{name} failed on.*AttributeError.*lower_case"):
        grpo(faulty(name, tmp_path), tmp_path, 16, on_step=done.append).run()
    assert len(done) <= most_steps


@pytest.mark.parametrize("name", ["always", "World"])
def test_however_short_the_work_is(name, tmp_path):
    problems = faulty(name, tmp_path)
    with pytest.raises(ReflectoryError, match="lower_case"):
        grpo(problems, tmp_path, steps=1, prompts=1).run()
    trace = Trace(model="m", problems=2, sampling={"max_new_tokens": 30})
    with pytest.raises(ReflectoryError, match="lower_case"), watching_faults():
        trace.run(problems, tiny.InMemory(m=catalogue.talker()), tmp_path)


def test_sound_problems_do_not_hide_a_broken_grader(tmp_path):
    problems = [*faulty("always", tmp_path)[:1], *catalogue.questions()[1:]]
    with pytest.raises(ReflectoryError, match="lower_case"):
        grpo(problems, tmp_path, 40).run()


def test_a_traces_accuracy_leaves_its_faults_out(tmp_path):
    grades = [Grade(1), Grade(0.5), Grade(0, "error"), Grade(0, "timeout")]
    problems = tiny.PROBLEMS[: len(grades)]
    attempts = [as_graded(p, "", False, 1, g) for p, g in zip(problems, grades, strict=True)]
    found = write_traces(tmp_path, problems, attempts, {})
    assert (found["accuracy"], found["score"], found["grading_faults"]) == (0.5, 0.75, 0.5)


def test_a_hinted_retry_that_could_not_be_graded_is_not_still_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(Analysis, "parse", lambda *_: Skill("", False, "Count."))
    problems = faulty("always", tmp_path)[:3]
    write_traces(
        tmp_path, problems, [as_graded(p, "No.", False, 1, Grade(0)) for p in problems], {}
    )
    miner = HintedPairs(kind="hinted_pairs", traces="t", model="m", annotator="m")
    counts = miner.run(tiny.InMemory(t=tmp_path, m=catalogue.talker()), tmp_path)
    assert (counts["dropped/ungraded"], counts["dropped/still_wrong"]) == (3, 0)


@pytest.mark.slow
def test_an_answer_that_a_gym_task_cannot_parse_is_wrong_and_no_fault():
    pytest.importorskip("reasoning_gym")
    [entry] = gym.generate("prime_factorization", {}, 1, 0, for_test=False)
    problem = Problem(entry.question, entry.answer, row=entry.row)
    grades = AnswerGrader(name="reasoning_gym")(
        [Response(problem, text) for text in (entry.answer, r"\boxed{2, 3}")]
    )
    assert grades == [Grade(1), Grade(0)]


def test_a_few_faults_stop_nothing(tmp_path):
    history = grpo(faulty("seldom", tmp_path), tmp_path, 4).run().history
    assert any(step["grading_faults"] for step in history)


def test_nor_do_a_few_odd_rows_however_many_replies_each_has():
    watch = FaultWatch()
    for row in range(200):
        watch.record(["bad row" if row % 20 < 3 else None] * 32, "It", [str(row)] * 32)
    assert watch.totals["bad row"] == 30 * 32
