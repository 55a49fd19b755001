"""Correcting for a sampler that is not quite the trainer, and for a GPU that is too small."""

import math
from dataclasses import replace

import catalogue
import pytest
import tiny
import torch

from reflectory.engine.attention.prefix_tree import PrefixTree
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.episodes import generate, with_prompt
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.pretrained import wrap
from reflectory.engine.model import LanguageModel
from reflectory.engine.trajectory import POLICY, Author, Request
from reflectory.errors import ReflectoryError
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import Context
from reflectory.training.ahead import Waiting
from reflectory.training.batch import Batch
from reflectory.training.learner import Learner
from reflectory.training.losses.policy_gradient import PolicyGradient
from reflectory.training.step import take_step


class Elsewhere(LocalGenerator):
    def sync_weights(self, policy):
        pass


def sampled_elsewhere(policy, sampler, requests, **training):
    step = replace(tiny.step_for(policy, **training), own_generator=Elsewhere(sampler))
    return step, generate(step.generator, requests, step.training.sampling, 0)


@pytest.mark.parametrize(("cap", "share_of_a"), [(2.0, 0.4), (1.2, 1.2 * 0.25)])
def test_the_gradient_is_that_of_the_policy_and_not_of_the_sampler(cap, share_of_a):
    """Only the token a is rewarded. The policy gives it 0.4, and the sampler 0.25."""
    policy, sampler = map(tiny.constant_model, ([0.4, 0.3, 0.3], [0.25, 0.375, 0.375]))
    requests = [Request(Problem("a"))] * 1500
    options = {"max_new_tokens": 1, "importance_cap": cap, "batch_rows": 1500}
    step, made = sampled_elsewhere(policy, sampler, requests, **options)
    term = PolicyGradient(lambda batch: (batch.tokens == 0).float())
    _, gradient = tiny.loss_and_gradient([term], step, made)
    drawn = sum(t.reply == (0,) for t in made) / len(made)
    assert drawn == pytest.approx(0.25, abs=0.03)
    assert -gradient[0] == pytest.approx(drawn / 0.25 * share_of_a * (1 - 0.4), rel=1e-3)
    gap = drawn * math.log(0.4 / 0.25) + (1 - drawn) * math.log(0.375 / 0.3)
    assert step.metrics() == pytest.approx(
        {"sampler_gap": gap, "importance_capped": drawn * (cap < 1.6)}, rel=1e-4
    )


@pytest.fixture
def played():
    policy, sampler = catalogue.talker(), catalogue.talker()
    sampler.network.lm_head.weight.data *= 1.05
    hinted = [Request(p).showing(POLICY, Context("", "Hm.", p.question)) for p in catalogue.games()]
    return sampled_elsewhere(policy, sampler, hinted, max_new_tokens=30, temperature=0.8)


def test_each_token_of_an_episode_keeps_its_own_gap(played):
    step, [episode, *_] = played
    read = torch.tensor(episode.tokens)
    ours, theirs = (
        tiny.plain_logprobs(network, episode.tokens, 0.8)[range(len(read) - 1), read[1:]]
        for network in (tiny.network(), scaled_head(tiny.network()))
    )
    places = [p - 1 for p in episode.trained_positions]
    batch = Batch(step, [episode])
    tiny.assert_close(batch.sampler_logprobs, ours[places])
    tiny.assert_close(batch.importance.log(), (ours - theirs)[places], 1e-3)
    assert not any(
        g for g, a in zip(episode.gaps, episode.authors, strict=True) if a != Author.POLICY
    )

    is_second = torch.tensor(episode.turns)[episode.trained_positions] == 1
    for kin, kept in [
        (with_prompt(step.policy, episode), batch.importance),
        (episode.only_turn(1), batch.importance[is_second]),
        (episode.paused_after(1), batch.importance[:1]),
    ]:
        assert Batch(step, [kin]).importance.equal(kept)


def scaled_head(network):
    network.lm_head.weight.data *= 1.05
    return network


def test_rollouts_that_were_made_ahead_are_stored_whole(played):
    waiting = Waiting(played[1], {"share": [0.5]})
    assert repr(Waiting.from_stored(waiting.stored())) == repr(waiting)


def test_gspo_does_not_clip_on_the_rounding_of_bf16():
    """The learning rate is too small to change a weight, so every ratio should be 1."""
    policy = wrap(tiny.network(), tiny.shared_tokenizer(), ChatSettings(), "a", torch.bfloat16)
    options = {"updates_per_step": 2, "prompts_per_step": 4, "learning_rate": 1e-20}
    step, learner = tiny.step_for(policy, **options), Learner(policy)
    learner.begin_phase(step.training)
    objective = tiny.objective_of(catalogue.method("gspo"), policy)
    take_step(replace(objective, reviews=(lambda _, made: tiny.rewarded(made),)), step, learner)
    # The mean rounding depends on the processor, and is of the size of the clip, which is 3e-4.
    assert step.metrics()["sampler_gap"] > 1.5e-4
    assert step.logged["clipped_share"] == [0, 0]


def test_an_update_that_runs_out_of_memory_goes_on_in_smaller_passes(monkeypatch, capsys):
    def gradient():
        resources = tiny.InMemory(teacher=catalogue.talker(seed=1))
        options = {"prompts_per_step": 12, "micro_batch_tokens": 512}
        method = catalogue.method("opd", rollouts=16)
        return catalogue.first_step(method, tiny.PROBLEMS, resources, **options)[2]

    expected, hidden_states, room = gradient(), LanguageModel.hidden_states, [300]

    def cramped(model, inputs, positions):
        # The second pass fails, when the first has already left its gradient.
        is_later = not torch.is_grad_enabled() or model.network.lm_head.weight.grad is not None
        if is_later and len(PrefixTree(inputs).tokens) > room[0]:
            raise torch.OutOfMemoryError
        return hidden_states(model, inputs, positions)

    monkeypatch.setattr(LanguageModel, "hidden_states", cramped)
    tiny.assert_close(gradient(), expected)
    told = capsys.readouterr().err
    assert "llama0 goes on with" in told and "llama1 goes on with" in told
    room[0] = 20
    with pytest.raises(ReflectoryError, match="too little memory for llama1"):
        gradient()
