import math

import pytest
import tiny
import torch

from reflectory.engine.trajectory import Author
from reflectory.errors import ReflectoryError
from reflectory.methods.baselines.dapo import Dapo
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.sft import Sft
from reflectory.methods.distillation.opd import Opd
from reflectory.tasks.problems import Problem

P, Q = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.2, 0.2, 0.6])


def opd_gradient(token=0, **options):
    policy = tiny.constant_model(P.tolist())
    objective = tiny.objective_of(
        Opd(teacher="t", **options), policy, t=tiny.constant_model(Q.tolist())
    )
    step = tiny.step_for(policy)
    loss, gradient = tiny.loss_and_gradient(
        objective.terms, step, [tiny.wrote([token], [math.log(P[token])])]
    )
    return loss, gradient[:3]


def test_full_vocabulary_logit_gradients():
    tiny.assert_close(opd_gradient(divergence="forward_kl")[1], P - Q)
    tiny.assert_close(opd_gradient()[1], P * ((P / Q).log() - 0.360062))
    assert opd_gradient(divergence="jsd")[0] == pytest.approx(0.090566, abs=1e-5)


def test_the_sampled_token_gradient_is_the_reverse_kls_in_expectation():
    losses, gradients = zip(
        *(opd_gradient(token, tokens="sampled") for token in range(3)), strict=True
    )
    assert float(P @ torch.tensor(losses)) == pytest.approx(0.360062, abs=1e-5)
    tiny.assert_close(P @ torch.stack(gradients), opd_gradient()[1])


def test_top_k_of_everything_is_the_full_loss_and_one_token_needs_a_tail():
    tiny.assert_close(opd_gradient(tokens="top_k", top_k=3)[1], opd_gradient()[1])
    assert opd_gradient(tokens="top_k", top_k=1, tail=True)[0] > 0


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0, 0), (0.25, 4, 16), (1, 40, 40)])
def test_gkd_takes_its_share_of_steps_from_fixed_data(share, least, most):
    policy = tiny.constant_model(P.tolist())
    objective = tiny.objective_of(Opd(teacher="t", fixed_share=share), policy, t=policy)
    steps = [
        objective.collect(tiny.step_for(policy, number, max_new_tokens=1)) for number in range(40)
    ]
    authors = [{trajectory.authors[-1] for trajectory in step} for step in steps]
    assert all(len(of_step) == 1 for of_step in authors)
    assert least <= authors.count({Author.DEMONSTRATION}) <= most


def test_sft_is_cross_entropy_on_the_reply_and_its_stop_token():
    tokenizer = tiny.new_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    policy, problem = tiny.model(tokenizer=tokenizer), tiny.PROBLEMS[0]
    objective, step = tiny.objective_of(Sft(), policy, [problem]), tiny.step_for(policy)
    asked = tokenizer.encode(f"<|user|>{problem.question}<|end|><|assistant|>")
    ids = torch.tensor([asked + tokenizer.encode(f"{problem.solution}<|end|>")])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(asked), -100)
    expected = tiny.network().eval()(ids, labels=labels).loss.item()
    assert tiny.loss_and_gradient(objective.terms, step, objective.collect(step))[
        0
    ] == pytest.approx(expected)


def test_sft_without_solutions_says_so():
    with pytest.raises(ReflectoryError, match="no training problem has a `solution`"):
        tiny.objective_of(Sft(), tiny.model(), [Problem("Why?", "1")])


def test_sft_imitates_labels_only_where_no_problem_has_a_solution():
    labelled = [Problem(f"Is {n} odd?", "yes" if n % 2 else "no") for n in range(4)]
    taught = tiny.objective_of(Sft(), tiny.model(), labelled).problems
    assert [problem.solution for problem in taught] == ["no", "yes", "no", "yes"]
    mixed = tiny.objective_of(Sft(), tiny.model(), [*labelled, tiny.PROBLEMS[0]]).problems
    assert list(mixed) == [tiny.PROBLEMS[0]]


def test_grpo_and_dapo_aggregate_alike_only_at_equal_lengths():
    policy = tiny.constant_model(P.tolist())

    def gradients(length):
        group = [
            tiny.wrote([0] * 2, [math.log(0.5)] * 2, reward=1.0),
            tiny.wrote([1] * length, [math.log(0.3)] * length, reward=0.0),
        ]
        terms = (tiny.objective_of(method, policy).terms for method in (Grpo(), Dapo()))
        return [tiny.loss_and_gradient(each, tiny.step_for(policy), group)[1] for each in terms]

    tiny.assert_close(*gradients(2))
    assert not torch.allclose(*gradients(5), atol=0.01)


def test_dapo_fills_its_batch_with_untied_groups():
    policy = tiny.constant_model([0.4, 0.2, 0.4])
    step = tiny.step_for(policy, prompts_per_step=6, max_new_tokens=2)
    kept = tiny.objective_of(Dapo(rollouts=2, max_rounds=50), policy, [Problem("a", "a")]).collect(
        step
    )
    groups = {t.request.group for t in kept}
    assert len(groups) == 6
    assert max(groups) >= 6
    assert all(sorted(t.reward for t in kept if t.request.group == g) == [0, 1] for g in groups)


def test_dapo_gives_up_on_problems_that_nobody_solves():
    policy = tiny.model()
    step = tiny.step_for(policy)
    assert tiny.objective_of(Dapo(max_rounds=2), policy).collect(step) == []
    assert step.metrics()["batch_filled"] == 0
