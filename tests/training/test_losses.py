import math
from collections import Counter
from dataclasses import replace

import pytest
import tiny

from reflectory.engine.trajectory import Author, Ending
from reflectory.methods.baselines.dapo import Dapo
from reflectory.methods.baselines.grpo import Grpo
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch
from reflectory.training.losses.advantages import GroupRelative
from reflectory.training.losses.policy_gradient import PolicyGradient, likelihood
from reflectory.training.losses.signals import sequence_mean, token_mean
from reflectory.training.rollouts import PromptSampler

P = [0.5, 0.3, 0.2]


def advantages(rewards, groups=None, **options):
    groups = groups or [0] * len(rewards)
    trajectories = [
        tiny.wrote([0], group=g, reward=r) for g, r in zip(groups, rewards, strict=True)
    ]
    return GroupRelative(**options)(
        Batch(tiny.step_for(tiny.constant_model(P)), trajectories)
    ).tolist()


def test_group_advantages():
    assert advantages([1.0, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-4)
    assert advantages([1.0, 0], std="population") == pytest.approx([1, -1], abs=1e-4)


def test_ties_and_singletons_get_nothing_whatever_the_group_sizes():
    rewards = [0.35] * 7 + [0.1 + 0.2, 0.3] + [1.0] + [1.0, 0.0]
    found = advantages(rewards, [5] * 7 + [1, 1] + [2] + [3, 3], std="population")
    assert found[:10] == [0] * 10
    assert found[10:] == pytest.approx([1, -1], abs=1e-4)


@pytest.mark.parametrize(("length", "expected"), [(5, 1), (8, 1), (9, 0.5), (10, 0)])
def test_overlong_penalty(length, expected):
    trajectory = tiny.wrote([0] * length, reward=1.0)
    batch = Batch(tiny.step_for(tiny.constant_model(P), max_new_tokens=10), [trajectory])
    assert Dapo().reward(batch, trajectory) == pytest.approx(expected)
    assert Dapo(overlong_buffer=0).reward(batch, trajectory) == 1
    episode = trajectory.extended([0], Author.ENVIRONMENT).extended([0] * 5, Author.POLICY, turn=1)
    assert Dapo().reward(batch, episode) == pytest.approx(expected)


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
def test_the_loss_is_divided_once_by_all_tokens(micro_batch_tokens):
    policy = tiny.constant_model([math.exp(-2), math.exp(-0.5), 1 - math.exp(-2) - math.exp(-0.5)])
    step = tiny.step_for(policy, micro_batch_tokens=micro_batch_tokens)
    trajectories = [tiny.wrote([0] * 100), tiny.wrote([1] * 900)]
    assert tiny.loss_and_gradient([likelihood], step, trajectories)[0] == pytest.approx(
        0.65, abs=1e-4
    )
    per_sequence = [lambda batch: replace(likelihood(batch), aggregation=sequence_mean)]
    assert tiny.loss_and_gradient(per_sequence, step, trajectories)[0] == pytest.approx(
        1.25, abs=1e-4
    )


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean"])
def test_micro_batches_do_not_change_the_gradient(aggregation):
    policy = tiny.model()
    policy.chat.stop_ids += tuple(range(20, 60))
    objective = tiny.objective_of(Grpo(aggregation=aggregation, entropy_bonus=0.1), policy)
    trajectories = tiny.rewarded(objective.collect(tiny.step_for(policy)))
    small, large = (
        tiny.loss_and_gradient(
            objective.terms, tiny.step_for(policy, micro_batch_tokens=size), trajectories
        )[1]
        for size in (70, 9999)
    )
    tiny.assert_close(small, large)


def test_ignored_cut_off_replies_leave_the_denominator_too():
    step = tiny.step_for(tiny.constant_model(P), ignore_truncated=True)
    cut_off = tiny.wrote([1] * 5, ending=Ending.TRUNCATED)
    assert tiny.loss_and_gradient([likelihood], step, [tiny.wrote([2]), cut_off])[
        0
    ] == pytest.approx(-math.log(0.2))
    loss, gradient = tiny.loss_and_gradient([likelihood], step, [cut_off])
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("aggregation", [token_mean, sequence_mean])
def test_tied_groups_are_skipped_but_still_counted(aggregation):
    step, logprob = tiny.step_for(tiny.constant_model(P)), [math.log(0.5)]
    mixed = [tiny.wrote([0], logprob, reward=1.0), tiny.wrote([1], [math.log(0.3)], reward=0.0)]
    tied = [tiny.wrote([0], logprob, group=1, reward=1.0)] * 2
    term = PolicyGradient(GroupRelative(), aggregation=aggregation)
    alone = tiny.loss_and_gradient([term], step, mixed)[1]
    tiny.assert_close(tiny.loss_and_gradient([term], step, mixed + tied)[1], alone / 2)


def test_a_tied_group_keeps_its_second_loss():
    step, tied = tiny.step_for(tiny.constant_model(P)), [tiny.wrote([0], [-1.0], reward=1.0)] * 2
    loss, gradient = tiny.loss_and_gradient(
        [PolicyGradient(GroupRelative()), Grpo(entropy_bonus=0.5).entropy_term], step, tied
    )
    assert loss == pytest.approx(-0.5 * 1.029653, abs=1e-5)
    assert gradient[0] > 0 > gradient[2]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "moves"),
    [
        (1.25, 1, -1.25, True),
        (1.5, 1, -1.28, False),
        (1.5, -1, 1.5, True),
        (0.7, -1, 0.8, False),
        (0.7, 1, -0.7, True),
    ],
)
def test_clipping(ratio, advantage, loss, moves):
    term = PolicyGradient(lambda batch: batch.spread([float(advantage)]), 0.2, 0.28)
    trajectory = tiny.wrote([0], [math.log(0.5 / ratio)])
    found, gradient = tiny.loss_and_gradient(
        [term], tiny.step_for(tiny.constant_model(P)), [trajectory]
    )
    assert found == pytest.approx(loss, abs=1e-5)
    assert bool(gradient.any()) == moves


def test_every_epoch_holds_each_problem_once_in_a_new_order():
    policy = tiny.constant_model(P)
    steps = (tiny.step_for(policy, number, prompts_per_step=8) for number in range(3))
    seen = [problem for step in steps for problem in PromptSampler(tiny.PROBLEMS).choose(step, 0)]
    assert set(seen[:12]) == set(seen[12:]) == set(tiny.PROBLEMS)
    assert seen[:12] != seen[12:]


def test_weighted_sources_take_their_shares_whatever_their_sizes():
    sizes = {"a": (0.5, 2), "b": (0.3, 500), "c": (0.2, 20)}
    mixture = PromptSampler(
        [
            Problem(f"{s}{n}", source=s, weight=w)
            for s, (w, size) in sizes.items()
            for n in range(size)
        ]
    )
    steps = (tiny.step_for(tiny.constant_model(P), n, prompts_per_step=10) for n in range(10))
    batches = [mixture.choose(step, 0) for step in steps]
    assert all(Counter(p.source for p in batch) == {"a": 5, "b": 3, "c": 2} for batch in batches)
    assert len({p for batch in batches for p in batch if p.source == "c"}) == 20


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("none", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_the_learning_rate_follows_from_the_step(decay, rates):
    training = tiny.Training(steps=4, warmup_steps=1, learning_rate=1, decay=decay)
    assert [training.learning_rate_at(step) for step in range(4)] == pytest.approx([0.5, *rates])
