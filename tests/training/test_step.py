"""The step's phases, and the metrics that every method logs."""

import math
from dataclasses import replace

import catalogue
import pytest
import tiny
import torch

from reflectory.engine.generation.episodes import generate
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Request
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.distillation.opd import Opd
from reflectory.training.learner import Learner
from reflectory.training.objective import one_batch
from reflectory.training.step import take_step


def stepped(objective, policy, **training):
    step, learner = tiny.step_for(policy, **training), Learner(policy)
    learner.begin_phase(step.training)
    take_step(objective, step, learner)
    return step.metrics()


def test_the_plan_that_methods_build_on_is_the_usual_step():
    def weights(**parts):
        policy = catalogue.talker()
        objective = tiny.objective_of(Grpo(rollouts=4), policy, catalogue.questions())
        stepped(replace(objective, **parts), policy, learning_rate=1e-2)
        return catalogue.weights(policy)

    assert torch.equal(weights(), weights(plan=one_batch))
    assert not torch.equal(weights(), catalogue.weights(catalogue.talker()))


def test_generation_grades_nothing():
    step = tiny.step_for(catalogue.talker())
    requests = [Request(problem) for problem in catalogue.questions()]
    trajectories = generate(step.generator, requests, step.training.sampling, 0)
    assert {t.reward for t in trajectories} == {None}
    assert None not in {t.reward for t in assign_rewards(trajectories)}


def test_entropy_is_logged_even_when_no_reply_has_a_gradient():
    policy = tiny.constant_model([1 / 3, 1 / 3, 1 / 3])
    unsolvable = [replace(tiny.PROBLEMS[0], question="a")]
    metrics = stepped(tiny.objective_of(Grpo(), policy, unsolvable), policy)
    assert metrics["tied_groups"] == 1
    assert metrics["entropy"] == pytest.approx(math.log(3), abs=1e-5)
    assert metrics["kl/sampler"] == metrics["clipped_share"] == 0


def test_the_kl_to_a_teacher_is_the_exact_one():
    ours, theirs = [0.5, 0.3, 0.2], [0.1, 0.6, 0.3]
    policy, teacher = tiny.constant_model(ours), tiny.constant_model(theirs)
    problems = [replace(tiny.PROBLEMS[0], question="a")]
    method = Opd(teacher="t", tokens="sampled")
    metrics = stepped(tiny.objective_of(method, policy, problems, t=teacher), policy)
    expected = sum(p * math.log(p / q) for p, q in zip(ours, theirs, strict=True))
    assert metrics["kl/teacher"] == pytest.approx(expected, abs=1e-5)


def test_drift_and_clipping_show_only_once_the_weights_have_moved():
    def metrics(updates):
        policy = catalogue.talker()
        objective = tiny.objective_of(Grpo(rollouts=8), policy, catalogue.questions())
        return stepped(objective, policy, learning_rate=2e-2, updates_per_step=updates)

    once, thrice = metrics(1), metrics(3)
    assert once["kl/sampler"] < 1e-9 and once["clipped_share"] == 0
    assert thrice["kl/sampler"] > 1e-3 and 0 < thrice["clipped_share"] < 1
