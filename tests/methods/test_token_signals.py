"""Methods that change what a token earns, on distributions small enough to work out by hand."""

import math
from dataclasses import replace

import pytest
import tiny
import torch
from catalogue import method
from hypothesis import given
from hypothesis import strategies as st

from reflectory.engine.trajectory import Author
from reflectory.errors import ReflectoryError
from reflectory.mining.pass_rates import PASS_RATES, PassRate
from reflectory.tables import write_table
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch, TokenRewards
from reflectory.training.learner import Learner
from reflectory.training.step import accumulate_gradients

P, Q = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.2, 0.2, 0.6])
PROBLEMS = [Problem("a", "1", "a b", domain) for domain in "ab"]


def reply(*tokens, domain="a", **fields):
    made = tiny.wrote(tokens, [math.log(P[token]) for token in tokens], **fields)
    return replace(made, request=replace(made.request, problem=PROBLEMS["ab".index(domain)]))


def loss_batch(chosen, replies, teacher=Q, other=P, number=0, **training):
    policy, teachers = tiny.constant_model(P.tolist()), {"teacher": teacher, "other": other}
    models = {name: tiny.constant_model(chances.tolist()) for name, chances in teachers.items()}
    objective = tiny.objective_of(chosen, policy, PROBLEMS, teacher_before=policy, **models)
    return objective.loss_batch(tiny.step_for(policy, number, **training), replies)


def learnt(*given, **options):
    """The logged values, and the gradient of the logits."""
    made = loss_batch(*given, **options)
    learner = Learner(made.batch.step.policy)
    return accumulate_gradients(learner, [made]), learner.take_gradient()[:3]


def advantages(*given, **options):
    return loss_batch(*given, **options).signals[0].rewards().tolist()


def shaped(shape, rewards, grades=None, number=0, policy=None):
    """`rewards` has a list for each reply."""
    grades = grades or [0] * len(rewards)
    replies = [reply(*[0] * len(r), reward=g) for r, g in zip(rewards, grades, strict=True)]
    batch = Batch(tiny.step_for(policy or tiny.constant_model(P.tolist()), number), replies)
    values = torch.tensor([value for own in rewards for value in own], dtype=torch.float)
    return shape(batch, TokenRewards(values, batch.mask))


ONE_OF_FOUR = [reply(n % 3, reward=float(n == 0)) for n in range(4)]


@pytest.mark.parametrize(("name", "scale"), [("dr_grpo", 1), ("rloo", 4 / 3), ("gspo", 2)])
def test_group_advantages(name, scale):
    expected = [scale * value for value in (0.75, -0.25, -0.25, -0.25)]
    assert advantages(method(name), ONE_OF_FOUR) == pytest.approx(expected, abs=1e-5)
    assert advantages(method(name), [reply(0, reward=0.1)] * 3) == [0] * 3


@pytest.mark.parametrize(("name", "scale"), [("dr_grpo", 0.5 / (2 * 8)), ("rloo", 1 / 2)])
def test_a_replys_length_changes_no_tokens_weight(name, scale):
    found = learnt(method(name), [reply(0, 0, 0, reward=1), reply(1, reward=0)])[1]
    pull = torch.eye(3) - P
    tiny.assert_close(found, -scale * (3 * pull[0] - pull[1]))


def test_rloo_takes_the_kl_off_the_reward():
    drifted = [replace(reply(0, reward=1), sampler_logprobs=(math.nan, 0.0)), reply(1, reward=1)]
    found = advantages(method("rloo", kl=0.1), drifted)
    assert found == pytest.approx([0.1 * math.log(0.5), -0.1 * math.log(0.5)], abs=1e-6)


@pytest.mark.parametrize("clip", [3e-4, 0.9])
def test_gspo_after_an_update_has_one_ratio_for_a_reply(clip):
    replies = [reply(0, 0, 1, reward=1), reply(0, 2, 0, 0, reward=0)]
    made = loss_batch(method("gspo", clip_low=clip, clip_high=clip), replies)
    policy = made.batch.step.policy
    logits = (P.log() + torch.tensor([0.3, 0, -0.1])).requires_grad_()
    policy.network.lm_head.bias.data[:3] = logits.detach()
    renewed = replace(made.signals[0], loss=made.signals[0].recompute_loss([0, 1]))
    accumulate_gradients(learner := Learner(policy), [replace(made, signals=[renewed])])

    gaps = logits.log_softmax(0) - P.log()
    ratios = torch.stack([gaps[list(t.tokens[1:])].mean().exp() for t in replies])
    signs = torch.tensor([1, -1]) / 2**0.5
    (-torch.minimum(ratios * signs, ratios.clamp(1 - clip, 1 + clip) * signs).mean()).backward()
    tiny.assert_close(learner.take_gradient()[:3], logits.grad)


def test_gspo_clips_all_of_a_replys_tokens_or_none():
    """Token 0 has become likelier and the others rarer. The last reply has no advantage."""
    replies = [reply(0, 0, 1, reward=1), reply(1, reward=1), reply(2, 2, reward=0)]
    made = loss_batch(method("gspo"), [*replies, reply(1, 1, group=1, reward=0)])
    made.batch.step.policy.network.lm_head.bias.data[0] += 0.3
    learner = Learner(made.batch.step.policy)
    assert accumulate_gradients(learner, [made])["clipped_share"] == 0  # as in a first update
    later = replace(made.signals[0], loss=made.signals[0].recompute_loss(range(4)))
    metrics = accumulate_gradients(learner, [replace(made, signals=[later])])
    assert metrics["clipped_share"] == (3 + 2) / 8


def test_luffy_clips_only_the_policys_own_tokens():
    expert = reply(0, reward=1)
    expert = replace(expert, authors=(Author.PROMPT, Author.DEMONSTRATION))
    replies = [expert, reply(0, reward=1), reply(1, reward=0), reply(2, reward=0)]
    made = loss_batch(method("luffy", demonstrations=None, clip_high=0.1), replies)
    made.batch.step.policy.network.lm_head.bias.data[0] += 1
    assert accumulate_gradients(Learner(made.batch.step.policy), [made])["clipped_share"] == 1 / 4


def test_a_new_loss_does_not_keep_the_clip_of_the_old_one():
    [signal] = loss_batch(method("grpo"), ONE_OF_FOUR).signals
    assert replace(signal, weight=2).clipped
    assert not replace(signal, loss=lambda policy, at: -policy.sampled).clipped


def test_rloo_gives_no_advantage_to_a_reply_that_is_alone():
    replies = [reply(0, reward=1), reply(1, reward=0), reply(2, group=1, reward=1)]
    assert advantages(method("rloo"), replies) == [1, -1, 0]


def test_luffy_shapes_the_experts_tokens_and_shares_one_baseline():
    policy, chosen = (
        tiny.constant_model(P.tolist()),
        method("luffy", demonstrations=None, entropy_bonus=0),
    )
    objective, step = tiny.objective_of(chosen, policy, PROBLEMS), tiny.step_for(policy)
    group = objective.reviews[0](step, [reply(1, reward=0)] * 3)
    logits = P.log().requires_grad_()
    chances = logits.softmax(0)  # the expert writes a, b and the stop token
    expected = -(0.75 * (chances / (chances + 0.1)).sum() - 3 * 0.25 * chances[1] / P[1]) / (4 * 8)
    expected.backward()
    loss, gradient = tiny.loss_and_gradient(objective.terms, step, group)
    assert loss == pytest.approx(expected.item(), abs=1e-6)
    tiny.assert_close(gradient[:3], logits.grad)


def test_entropy_opd_adds_the_forward_kl_only_where_the_teacher_is_unsure():
    def extra(teacher=Q, **settings):
        values = learnt(method("entropy_opd", **settings), [reply(0, 1)], teacher)[0]
        return values["loss/covering"]

    assert extra(top_k=3) == pytest.approx(0.394816, abs=1e-5)
    assert extra(threshold=0.950) > 0 == extra(threshold=0.951)
    assert extra(P, top_k=2) == pytest.approx(-math.log(0.8), abs=1e-5)


def test_tgpo_pulls_towards_the_teachers_best_token_even_in_a_tied_group():
    chosen = method("tgpo", entropy_bonus=0)
    found = learnt(chosen, [reply(0, reward=0), reply(1, reward=0)])[1]
    tiny.assert_close(found, 0.002 * (P - torch.eye(3)[2]))
    assert (chosen.weight_at(0), chosen.weight_at(200)) == pytest.approx((0.002, 0))


def test_distilled_rl_moves_credit_only_within_good_replies():
    def weights(teacher, *tokens, **settings):
        pair = [reply(*tokens, reward=1), reply(2, 0, reward=0)]
        found = advantages(method("distilled_rl", **settings), pair, torch.tensor(teacher))
        assert found[-2:] == pytest.approx([-(0.5**0.5)] * 2, abs=1e-5)
        return [value * 2**0.5 for value in found[:-2]]

    # The ratios are 4 and 1/9 for the last token and the first. Clipped, they differ by 9.
    chances = [1 / 18, 1 - 1 / 18 - 0.8, 0.8]
    assert weights(chances, 2, 0) == pytest.approx([3, 1 / 3], abs=1e-4)
    assert weights([0.025, 0.3, 0.675], 2, 1) == pytest.approx([1.732051, 0.577350], abs=1e-4)
    assert weights(chances, 2, 2) == pytest.approx([1, 1], abs=1e-4)
    assert weights(chances, 2, 0, 0)[0] > 3


@given(st.floats(-50, 50), st.floats(0.01, 5))
def test_compression_is_odd_and_increasing(reward, more):
    regulate = method("regulated_opd").regulate
    low, opposite, high = shaped(regulate, [[reward, -reward, reward + more]]).values
    assert low == -opposite and low < high


def test_regulated_values():
    found = shaped(method("regulated_opd").regulate, [[1e-4, math.e - 1, 0]]).values
    assert found.tolist() == pytest.approx([1e-4, 1, 0], rel=1e-3)
    clip = method("regulated_opd", regulator="clip", bounds=(-2, 1)).regulate
    assert shaped(clip, [[-3, 0.5, 3]]).values.tolist() == [-2, 0.5, 1]


def test_compression_reaches_each_of_direct_opds_candidates():
    host = {"name": "direct_opd", "teacher": "teacher"}
    chosen = method("regulated_opd").model_validate({"host": host})
    shift = (Q / P).log()
    pulls = P * shift.sign() * shift.abs().log1p()
    tiny.assert_close(learnt(chosen, [reply(0)])[1], P * pulls.sum() - pulls)


def test_reopold_drops_the_tail_and_later_floors_it_where_the_student_is_unsure():
    chosen = method("reopold")
    assert chosen.floor == pytest.approx(-1.719961, abs=1e-6)
    assert shaped(chosen.relax, [[-1.8, -1.7, 2]]).mask.tolist() == [False, True, True]
    late = shaped(chosen.relax, [[-5] * 20], number=4, policy=(policy := tiny.model()))
    assert late.values.tolist() == pytest.approx([chosen.floor] * 20) and late.mask.sum() == 4

    made = tiny.objective_of(chosen, policy, teacher=tiny.model(seed=1))
    replies = made.collect(step := tiny.step_for(policy, 4))
    kept = made.loss_batch(step, replies).signals[0].mask
    logprobs = [tiny.plain_logprobs(tiny.network(), t.tokens) for t in replies]
    logprobs = torch.cat(
        [own[t.prompt_length - 1 : -1] for own, t in zip(logprobs, replies, strict=True)]
    )
    entropies = -(logprobs.exp() * logprobs).sum(-1)
    assert entropies[kept].min() > entropies[~kept].max() - 1e-5


def test_reopold_with_nothing_kept_has_no_loss():
    values, gradient = learnt(method("reopold"), [reply(0)], torch.tensor([0.01, 0.49, 0.5]))
    assert values["loss"] == 0 and not gradient.any()


@pytest.mark.parametrize(
    ("side", "expected"),
    [("both", [-0.15, -0.55]), ("right", [0.2, -0.2]), ("wrong", [-0.5, -0.9])],
)
def test_uni_opd_shifts_whole_replies(side, expected):
    found = shaped(method("uni_opd", shifted=side).calibrate, [[-0.5], [-0.2]], [1, 0])
    assert found.values.tolist() == pytest.approx(expected)


@given(st.lists(st.floats(-3, 3), min_size=5, max_size=5), st.sampled_from(["mean", "minmax"]))
def test_the_new_gap_is_at_least_the_margin_and_then_stays(means, mode):
    def gap(values):
        right, wrong = torch.tensor(values).split([2, 3])
        return float(right.mean() - wrong.mean() if mode == "mean" else right.min() - wrong.max())

    def calibrated(values):
        shape = method("uni_opd", margin_of=mode, right_to_wrong=None).calibrate
        return shaped(shape, [[value] for value in values], [1, 1, 0, 0, 0]).values.tolist()

    assert gap(once := calibrated(means)) == pytest.approx(max(gap(means), 0.4), abs=1e-5)
    assert calibrated(once) == pytest.approx(once, abs=1e-5)


def test_uni_opd_masks_the_commoner_outcome_and_huge_rewards():
    shape = method("uni_opd").calibrate
    kept = shaped(shape, [[0]] * 7, [1, 1, 0, 0, 0, 0, 0]).mask
    assert (kept[:2].sum(), kept[2:].sum()) == (2, 2)
    assert shaped(shape, [[0, -10], [0], [0]]).mask.tolist() == [True, False, True, True]


def test_uni_opd_repeats_middling_problems_and_removes_none(tmp_path):
    rates = [0] * 6 + [0.25] * 4 + [0.5] + [1]
    rows = [PassRate(p.id, "", 4, rate, True) for p, rate in zip(tiny.PROBLEMS, rates, strict=True)]
    write_table(tmp_path / PASS_RATES, PassRate, rows)
    chosen = method("uni_opd").problems(
        tiny.Setup(None, tiny.PROBLEMS, tiny.InMemory(rates=tmp_path))
    )
    assert [chosen.count(problem) for problem in tiny.PROBLEMS] == [1] * 6 + [2, 2, 1, 1, 4, 1]


def test_mopd_sends_each_problem_to_one_teacher():
    replies = [reply(0, reward=1), reply(0, domain="b", reward=0)]
    first = math.log(0.2 / 0.5)
    assert advantages(method("mopd"), replies) == pytest.approx([first, 0], abs=1e-6)
    changed = advantages(method("mopd"), replies, other=torch.tensor([0.8, 0.1, 0.1]))
    assert changed == pytest.approx([first, math.log(0.8 / 0.5)], abs=1e-6)
    assert loss_batch(method("mopd"), replies).signals[0].teacher(
        torch.arange(2)
    ).logprobs.exp() == (pytest.approx(torch.stack([Q, P]), abs=1e-6))
    with pytest.raises(ReflectoryError, match="no teacher for 'b'"):
        loss_batch(method("mopd", teachers={"a": "teacher"}), replies)


def test_mopd_adds_the_outcome_and_drops_tokens_that_drifted():
    replies = [reply(0, 1, reward=1), reply(2, reward=0)]
    found = learnt(method("mopd", outcome_weight=0.5), replies, teacher=P)[1]
    tiny.assert_close(found, 0.5 * learnt(method("grpo"), replies)[1])
    drifted = [replace(reply(0), sampler_logprobs=(math.nan, math.log(0.1)))]
    assert learnt(method("mopd"), drifted)[1].any()
    assert learnt(method("mopd"), drifted)[0]["clipped_share"] == 0
    metrics, gradient = learnt(method("mopd", ratio_range=(0.5, 2)), drifted)
    assert metrics["clipped_share"] == 1 and not gradient.any()


def test_mad_opd_is_a_weighted_sum_of_divergences():
    chosen, other = method("mad_opd", divergence="reverse_kl"), torch.tensor([0.1, 0.7, 0.2])
    weights = chosen.weights(["Confidence: 100", "confidence 3, or **Confidence:** 0."])
    assert weights == pytest.approx([0.731059, 0.268941], abs=1e-6)
    for unreadable in ("Sure.", "Confidence: 101", "Confidence: -5", "Confidence: 1000"):
        assert chosen.weights(["Confidence: 100", unreadable]) == [0.5, 0.5]
    noted = reply(0, notes={f"weight/{seat}": weight for seat, weight in enumerate(weights)})
    blend = Q ** weights[0] * other ** weights[1]
    expected = (P * (P / (blend / blend.sum())).log()).sum() - blend.sum().log()
    assert learnt(chosen, [noted], other=other)[0]["loss"] == pytest.approx(
        expected.item(), abs=1e-5
    )


def test_the_warning_signs_of_a_teacher():
    replies = [reply(2, reward=1), reply(0, 0, reward=0)]
    values = learnt(method("opd"), replies)[0]
    assert values["teacher_entropy"] == pytest.approx(0.950271, abs=1e-5)
    assert values["entropy_gap"] == pytest.approx(1.029653 - 0.950271, abs=1e-5)
    assert values["teacher_reward/right"] == pytest.approx(math.log(3), abs=1e-5)
    assert values["teacher_reward/wrong"] == pytest.approx(math.log(0.4), abs=1e-5)
    same = learnt(method("opd"), replies, P)[0]
    assert (same["overlap"], same["entropy_gap"]) == (1, 0)
