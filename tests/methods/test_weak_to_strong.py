import math

import pytest
import tiny
import torch
from pydantic import ValidationError

from reflectory.errors import ReflectoryError
from reflectory.methods.distillation.opd import Opd
from reflectory.methods.headline.direct_opd import DirectOpd
from reflectory.methods.headline.w2s_opd import W2sOpd
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch
from reflectory.training.learner import Learner
from reflectory.training.losses.signals import LossBatch
from reflectory.training.step import accumulate_gradients

START, AFTER, BEFORE = [0.5, 0.3, 0.2], [0.2, 0.5, 0.3], [0.4, 0.4, 0.2]
OPTIMUM, K3_OPTIMUM = [0.2703, 0.4054, 0.3243], [0.2928, 0.3790, 0.3283]


def direct(weight=1.0, **options):
    return DirectOpd(teacher="pair", anchor_start=weight, anchor_rate=0, **options)


def w2s(alpha=1.0, **options):
    return W2sOpd(contrasts=[{"teacher": "pair", "alpha": alpha}], **options)


def bound(method, now=START, after=AFTER, before=BEFORE):
    """The method's terms, built when the policy was at START, and a step with it at `now`."""
    policy = tiny.constant_model(START)
    pair = {"pair": tiny.constant_model(after), "pair_before": tiny.constant_model(before)}
    terms = tiny.objective_of(method, policy, **pair).terms
    policy.network.lm_head.bias.data[:3] = torch.tensor(now).log()
    return terms, tiny.step_for(policy)


def expected_gradient(method, now=START, **pair):
    terms, step = bound(method, now, **pair)
    each = [tiny.loss_and_gradient(terms, step, [tiny.wrote([token])])[1][:3] for token in range(3)]
    return torch.tensor(now) @ torch.stack(each)


@pytest.mark.parametrize(
    ("method", "optimum", "elsewhere"),
    [
        (direct(anchor="exact"), OPTIMUM, K3_OPTIMUM),
        (direct(), K3_OPTIMUM, OPTIMUM),
        (w2s(), OPTIMUM, K3_OPTIMUM),
    ],
)
def test_the_gradient_vanishes_at_the_known_optimum(method, optimum, elsewhere):
    assert expected_gradient(method, optimum).abs().max() < 2e-4
    assert expected_gradient(method, elsewhere).abs().max() > 1e-2
    assert expected_gradient(method) @ (torch.tensor(optimum) - torch.tensor(START)) < 0


@pytest.mark.parametrize("method", [DirectOpd(teacher="pair"), w2s()])
def test_an_identical_pair_teaches_nothing(method):
    assert expected_gradient(method, before=AFTER).abs().max() < 1e-6


def test_advantages_weigh_the_students_top_k_and_flip_with_the_pair():
    def advantages(**pair):
        [term], step = bound(method := direct(top_k=2), **pair)
        batch = Batch(step, [tiny.wrote([0])])
        candidates, _, found = method.candidates(batch, term.keywords["pair"])
        return candidates, found

    candidates, found = advantages()
    assert candidates.tolist() == [[0, 1]]
    tiny.assert_close(found[0], torch.tensor([0.625, 0.375]) * torch.tensor([0.5, 1.25]).log())
    tiny.assert_close(advantages(after=BEFORE, before=AFTER)[1], -found)


@pytest.mark.parametrize(
    ("pair", "start", "expected"),
    [
        ({}, 2.5, [2.475, 2.45025]),
        ({}, 0.502, [0.5, 0.5]),
        ({"after": BEFORE, "before": AFTER}, 2.46, [2.4846, 2.5]),
        ({"before": AFTER}, 2.0, [2.0, 2.0]),
    ],
)
def test_a_positive_reward_tightens_the_anchor_and_a_negative_one_loosens_it(pair, start, expected):
    [term], step = bound(DirectOpd(teacher="pair", anchor_start=start), **pair)
    for _ in range(2):
        term(Batch(step, [tiny.wrote([0])]))
    assert step.logged["anchor_weight"] == pytest.approx(expected)


@pytest.mark.parametrize(("chance", "is_capped"), [(0.05, False), (0.02, True)])
def test_a_token_far_below_its_start_gets_no_anchor_gradient(chance, is_capped):
    """The pair is identical, so the anchor is the whole loss. Uncapped, it is 6.7 and 20.8."""
    terms, step = bound(direct(), [chance, 0.8 - chance, 0.2], before=AFTER)
    loss, gradient = tiny.loss_and_gradient(terms, step, [tiny.wrote([0])])
    assert loss == pytest.approx(10 if is_capped else 9 - math.log(10), abs=1e-4)
    assert gradient.any() != is_capped


def test_a_later_update_clips_each_candidates_ratio():
    terms, step = bound(direct(0.0, anchor_min=0))
    loss_batch = LossBatch.of(Batch(step, [tiny.wrote([0])]), terms)
    # The first token has a negative advantage and the others a positive one. Only the second
    # has moved that way by less than a fifth.
    logits = torch.tensor([0.35, 0.33, 0.32]).log().requires_grad_()
    step.policy.network.lm_head.bias.data[:3] = logits.detach()
    advantage = START[1] * math.log(AFTER[1] / BEFORE[1])
    (-advantage * logits.softmax(0)[1] / START[1]).backward()
    metrics = accumulate_gradients(learner := Learner(step.policy), [loss_batch])
    tiny.assert_close(learner.take_gradient()[:3], logits.grad)
    assert metrics["clipped_share"] == pytest.approx(2 / 3)


def test_a_top_k_that_trains_nothing_is_refused():
    def opd(**support):
        return Opd(teacher="pair", tokens="top_k", top_k=1, **support)

    for sides in ("student", "teacher", "intersection"):
        with pytest.raises(ValidationError, match="`top_k: 1` trains nothing"):
            opd(top_k_of=sides)
    with pytest.raises(ValidationError, match="`top_k: 1` trains nothing"):
        w2s(top_k=1)
    for method in (opd(tail=True), opd(top_k_of="union"), w2s(top_k=2), direct(top_k=1)):
        assert expected_gradient(method).abs().max() > 1e-3


def test_direct_opd_with_an_exact_anchor_is_w2s_scaled():
    now = [0.3, 0.1, 0.6]
    tiny.assert_close(
        expected_gradient(direct(2.0, anchor="exact"), now), 2 * expected_gradient(w2s(0.5), now)
    )


def test_w2s_with_alpha_zero_has_no_loss():
    assert tiny.loss_and_gradient(*bound(w2s(0)), [tiny.wrote([0])])[0] == pytest.approx(
        0, abs=1e-6
    )


def test_w2s_ignores_a_constant_added_to_logits():
    tiny.assert_close(
        expected_gradient(w2s(), after=[7 * p for p in AFTER]), expected_gradient(w2s())
    )


def test_w2s_takes_its_top_k_after_the_shift():
    p, q = (torch.tensor(x[1:]) / sum(x[1:]) for x in (START, OPTIMUM))
    loss, _ = tiny.loss_and_gradient(*bound(w2s(top_k=2)), [tiny.wrote([0])])
    assert loss == pytest.approx(float(p @ (p / q).log()), rel=1e-2)


def real_gradient(method, policy, problems=tiny.PROBLEMS, **named):
    objective, step = tiny.objective_of(method, policy, problems, **named), tiny.step_for(policy)
    return tiny.loss_and_gradient(objective.terms, step, objective.collect(step))[1]


def test_w2s_from_the_students_own_start_is_plain_opd():
    policy, teacher = tiny.model(), tiny.model("qwen3", seed=1)
    shifted = real_gradient(w2s(), policy, pair=teacher, pair_before=tiny.model())
    tiny.assert_close(shifted, real_gradient(Opd(teacher="t"), policy, t=teacher))


def test_w2s_adds_contrasts_and_routes_them_by_domain():
    policy, pair = tiny.model(), {"pair": tiny.model(seed=1), "pair_before": tiny.model(seed=2)}
    twice = W2sOpd(
        contrasts=[{"teacher": "pair", "alpha": 0.25}, {"teacher": "pair", "alpha": 0.75}]
    )
    tiny.assert_close(real_gradient(twice, policy, **pair), real_gradient(w2s(), policy, **pair))

    routed = W2sOpd(contrasts=[{"teacher": "pair", "domains": ["maths"]}])
    problems = [Problem("Add.", domain="maths"), Problem("Code.", domain="code")]
    objective, step = tiny.objective_of(routed, policy, problems, **pair), tiny.step_for(policy)
    for problem, taught in zip(problems, [True, False], strict=True):
        chosen = [t for t in objective.collect(step) if t.request.problem == problem]
        assert (tiny.loss_and_gradient(objective.terms, step, chosen)[0] > 1e-4) == taught
    with pytest.raises(ReflectoryError, match="domain 'maths'"):
        tiny.objective_of(routed, policy, **pair)


def test_the_hint_contrast_shows_hints_to_the_hinted_model_alone():
    policy, hinted, plain = tiny.model(), tiny.model(seed=1), tiny.network(seed=1)
    method = W2sOpd(contrasts=[{"hinted": "m"}], hint_prompt="{question} HINT {answer}")
    objective, step = tiny.objective_of(method, policy, m=hinted), tiny.step_for(policy)
    trajectory = objective.collect(step)[0]
    right, wrong = trajectory.request.contexts.values()
    assert right.private == trajectory.request.problem.answer != wrong.private
    assert "HINT" not in policy.chat.decode(trajectory.tokens)

    def logprobs(network, message):
        prompt = policy.chat.prompt(message, 999)
        tokens = [*prompt, *trajectory.tokens[trajectory.prompt_length :]]
        return tiny.plain_logprobs(network, tokens)[len(prompt) - 1 : -1]

    p = logprobs(tiny.network(), trajectory.request.problem.question)
    q = (p + logprobs(plain, right) - logprobs(plain, wrong)).log_softmax(-1)
    loss, _ = tiny.loss_and_gradient(objective.terms, step, [trajectory])
    tiny.assert_close(loss, (p.exp() * (p - q)).sum(-1).mean())
