import pytest
import tiny
import torch
from pydantic import ValidationError

from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import Author
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.headline.seed import HINDSIGHT, Seed, hindsight_term
from reflectory.mining.skills import ANALYSIS, SKILLS, Analysis, Skill
from reflectory.storage import write_json
from reflectory.tables import write_table
from reflectory.tasks.prompts import Context
from reflectory.training.batch import Batch
from reflectory.training.losses.policy_gradient import likelihood


@pytest.fixture
def skills(tmp_path):
    write_table(tmp_path / SKILLS, Skill, [])
    write_json(tmp_path / ANALYSIS, Analysis(sampling={"max_new_tokens": 60}).model_dump())
    return tmp_path


def talkative():
    """A random model that writes words and stops."""
    policy = tiny.model()
    letters = policy.chat.tokenizer.convert_tokens_to_ids([*"abcdefgh", "Ġ", "<|end|>"])
    policy.network.lm_head.bias = torch.nn.Parameter(torch.full([300], -20.0))
    policy.network.lm_head.bias.data[letters] = torch.tensor([0.0] * 8 + [1.0, -0.5])
    return policy


def with_skill(trajectory, text):
    context = Context(trajectory.request.problem.question, text, "")
    return tiny.replace(trajectory, request=trajectory.request.showing(HINDSIGHT, context))


def episodes(policy):
    return tiny.objective_of(Grpo(rollouts=2), policy).collect(tiny.step_for(policy))


def test_with_no_weight_it_is_grpo(skills):
    policy, gradients = talkative(), []
    host = Grpo(kl=0.01, std="sample", aggregation="token_mean")
    for method in (Seed(skills="s", weight=0), host, Seed(skills="s")):
        objective, step = tiny.objective_of(method, policy, s=skills), tiny.step_for(policy)
        gradients.append(
            tiny.loss_and_gradient(objective.terms, step, tiny.rewarded(objective.collect(step)))[1]
        )
    tiny.assert_close(gradients[0], gradients[1], 1e-6)
    assert not torch.allclose(gradients[2], gradients[1], atol=1e-5)


def played(turns, reward, invalid=(), group=0):
    episode = tiny.wrote([0, 1], group=group, reward=reward, invalid_turns=invalid)
    for turn in range(1, turns):
        episode = episode.extended([1], Author.ENVIRONMENT, turn=turn - 1)
        episode = episode.extended([0, 1], Author.POLICY, turn=turn)
    return episode


def test_a_groups_statistics_are_over_its_turns_and_an_invalid_one_loses_a_tenth():
    episodes = [played(1, 1), played(2, 0, group=1), played(3, 0, (1,)), played(1, 0, group=1)]
    batch = Batch(tiny.step_for(tiny.constant_model([0.5, 0.3, 0.2])), episodes)
    rewards = torch.tensor([1, 0, -0.1, 0])
    won, *lost = (rewards - rewards.mean()) / rewards.std()
    expected = torch.tensor([won, 0, 0, *lost, 0]).repeat_interleave(2)
    tiny.assert_close(Seed(skills="s").advantage(batch), expected)
    assert batch.step.logged["tied_groups"] == [0, 1]
    with pytest.raises(ValidationError, match="must be 0 without `relative_to: turns`"):
        Grpo(invalid_penalty=0.1)


def test_the_policy_writes_its_own_skills_and_never_acts_on_them(skills):
    policy = talkative()
    objective = tiny.objective_of(Seed(skills="s"), policy, s=skills)
    trajectories = objective.collect(tiny.step_for(policy))
    written = [t.request.contexts[HINDSIGHT].private for t in trajectories if t.request.contexts]
    assert len(set(written)) > 1
    assert all(set(skill.removeprefix(Analysis().opening)) <= set("abcdefgh ") for skill in written)
    assert not any("Tip" in policy.chat.decode(t.tokens) for t in trajectories)


@pytest.mark.parametrize("prompts", [1, 3])
def test_the_control_gives_the_same_episodes_only_other_problems_skills(skills, prompts):
    def advice(**keys):
        policy = talkative()
        objective = tiny.objective_of(Seed(skills="s", **keys), policy, s=skills)
        made = objective.collect(tiny.step_for(policy, prompts_per_step=prompts))
        return [(t.request.problem, t.request.contexts.get(HINDSIGHT)) for t in made]

    own, shuffled = advice(), advice(shuffled=True)
    assert any(context for _, context in own)
    for (problem, before), (_, after) in zip(own, shuffled, strict=True):
        others = {context.private for other, context in own if context and other != problem}
        assert bool(after) == bool(before and others)
        assert not after or (after.private in others and problem.question in after.before)
    assert any(context for _, context in shuffled) == (prompts > 1)


def test_the_gradient_is_minus_the_gate_with_nothing_through_the_skill_view():
    policy = tiny.model()
    batch = Batch(tiny.step_for(policy), [with_skill(t, " Add up.") for t in episodes(policy)])
    plain = batch.scores(View(policy)).at(slice(None))
    logprobs = plain.logprobs.requires_grad_()
    signal = hindsight_term(batch, 0.01, 5.0)
    signal.loss(
        Distribution(logprobs, batch.tokens), torch.arange(len(batch.tokens))
    ).mean().backward()
    gate = (5 * (batch.scores(View(policy, HINDSIGHT)).sampled - plain.sampled)).sigmoid()
    assert gate.min() < 0.3 and gate.max() > 0.7
    tiny.assert_close(logprobs.grad.sum(-1), -gate / len(gate))
    assert all(parameter.grad is None for parameter in policy.network.parameters())


def test_an_empty_skill_has_no_loss_but_half_the_likelihood_gradient():
    policy = tiny.model()
    step, trajectories = tiny.step_for(policy), [with_skill(t, "") for t in episodes(policy)]
    loss, gradient = tiny.loss_and_gradient(
        [lambda batch: hindsight_term(batch, 1.0, 5.0)], step, trajectories
    )
    assert loss == pytest.approx(0, abs=1e-5)
    tiny.assert_close(gradient, tiny.loss_and_gradient([likelihood], step, trajectories)[1] / 2)


def test_a_tied_group_learns_from_its_skills_and_only_from_them(skills):
    policy = tiny.model()
    terms, step = (
        tiny.objective_of(Seed(skills="s", kl=0), policy, s=skills).terms,
        tiny.step_for(policy),
    )
    tied = episodes(policy)
    assert not tiny.loss_and_gradient(terms, step, tied)[1].any()
    first = with_skill(tied[0], " Add up.")
    tiny.assert_close(
        *(tiny.loss_and_gradient(terms, step, each)[1] for each in ([first, *tied[1:]], [first]))
    )


def test_the_analyser_is_trained_first_unless_left_out():
    training = tiny.Training(steps=3)
    assert [phase.method for phase in Seed(skills="s").phases(training)] == ["sft", "seed"]
    assert [
        phase.method for phase in Seed(skills="s", analyser_training=None).phases(training)
    ] == ["seed"]
