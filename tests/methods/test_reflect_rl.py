import pytest
import tiny
import torch

from reflectory.engine.scorer import View
from reflectory.errors import ReflectoryError
from reflectory.methods.arms import Student
from reflectory.methods.distillation.opd import Opd
from reflectory.methods.headline.reflect_rl import ReflectRl
from reflectory.mining.golden_negatives import NEGATIVES
from reflectory.tables import write_table
from reflectory.tasks.problems import Attempt
from reflectory.training.batch import Batch
from reflectory.training.rollouts import on_policy

OPD = {"name": "opd", "teacher": "t"}


def negatives_for(problems, folder):
    failures = [
        Attempt(p.id, p.question, p.answer, f"FLAWED {p.id}", False, False, 5) for p in problems
    ]
    write_table(folder / NEGATIVES, Attempt, failures)
    return folder


@pytest.fixture
def named(tmp_path):
    return {"n": negatives_for(tiny.PROBLEMS, tmp_path), "t": tiny.model(seed=1)}


def collect(method, policy, named, **step):
    objective, step = tiny.objective_of(method, policy, **named), tiny.step_for(policy, **step)
    # DAPO would discard a random model's groups, which are all tied.
    sampled = tiny.replace(objective, source=on_policy).collect(step)
    return objective, step, tiny.rewarded(sampled)


def saw_negative(policy, trajectory):
    return f"FLAWED {trajectory.request.problem.id}" in policy.chat.decode(trajectory.tokens)


@pytest.mark.parametrize("host", ["grpo", "dapo", OPD])
def test_with_no_reflective_share_it_is_exactly_its_host(host, named):
    policy, method = tiny.model(), ReflectRl(negatives="n", host=host, share_high=0)
    gradients = []
    for each in (method, method.host):
        objective, step, trajectories = collect(each, policy, named)
        gradients.append(tiny.loss_and_gradient(objective.terms, step, trajectories)[1])
    assert gradients[0].any()
    assert torch.equal(*gradients)


@pytest.mark.parametrize("host", ["grpo", "dapo"])
@pytest.mark.parametrize(
    ("number", "reflective"), [(0, 4), (2, 4), (3, 3), (4, 2), (5, 1), (6, 0), (7, 0)]
)
def test_the_reflective_rollouts_of_each_group_fall_along_a_cosine(host, number, reflective, named):
    method = ReflectRl(negatives="n", host=host, transition_start=0.25, transition_end=0.75)
    policy = tiny.model()
    *_, trajectories = collect(method, policy, named, number=number, steps=8, max_new_tokens=1)
    for group in range(3):
        assert (
            sum(saw_negative(policy, t) for t in trajectories if t.request.group == group)
            == reflective
        )


def test_a_half_rounds_up(named):
    policy, method = tiny.model(), ReflectRl(negatives="n", host={"name": "grpo", "rollouts": 5})
    *_, trajectories = collect(method, policy, named, prompts_per_step=1)
    assert sum(saw_negative(policy, t) for t in trajectories) == 3


def test_both_kinds_form_one_group_and_are_scored_under_their_own_prompts(named):
    policy = tiny.model()
    objective, step, trajectories = collect(
        ReflectRl(negatives="n"), policy, named, prompts_per_step=1, max_new_tokens=1
    )
    trajectories = [tiny.replace(t, reward=float(saw_negative(policy, t))) for t in trajectories]
    batch = Batch(step, trajectories)
    advantages = objective.terms[0](batch).rewards()
    assert advantages.sign().tolist() == [1] * 4 + [-1] * 4
    assert advantages.sum() == pytest.approx(0, abs=1e-5)
    assert len(batch.tokens) == 8  # no token of a golden negative carries loss
    tiny.assert_close(batch.scores(View(policy, "policy")).sampled, batch.sampler_logprobs)


def test_on_opd_only_the_teacher_reads_the_negative(named):
    policy = tiny.model()
    objective, step, trajectories = collect(ReflectRl(negatives="n", host=OPD), policy, named)
    assert not any(saw_negative(policy, t) for t in trajectories)
    assert sum("teacher" in t.request.contexts for t in trajectories) == len(trajectories) / 2
    _, _, direct = collect(Opd(teacher="t"), policy, named)
    for guided, plain in zip(trajectories, direct, strict=True):
        losses = [tiny.loss_and_gradient(objective.terms, step, [t])[0] for t in (guided, plain)]
        assert guided.tokens == plain.tokens
        assert (losses[0] != losses[1]) == bool(guided.request.contexts)


def test_a_question_without_a_negative_is_asked_again(tmp_path):
    policy, named = tiny.model(), {"n": negatives_for(tiny.PROBLEMS[:1], tmp_path)}
    *_, trajectories = collect(ReflectRl(negatives="n"), policy, named, prompts_per_step=12)
    assert {t.request.problem for t in trajectories if t.request.contexts} == {tiny.PROBLEMS[0]}


def test_an_empty_bank_is_refused(tmp_path):
    with pytest.raises(ReflectoryError, match="kept no golden negatives"):
        tiny.objective_of(ReflectRl(negatives="n"), tiny.model(), n=negatives_for([], tmp_path))


def test_an_arm_and_its_baseline_can_train_on_the_problems_that_have_a_negative(tmp_path, capsys):
    failed, policy = tiny.PROBLEMS[::3], tiny.model()
    named = {"n": negatives_for(failed, tmp_path)}
    method = ReflectRl(negatives="n")
    for each in (method, method.host):
        arm = Student(start="m", method=each, training={"steps": 1}, negatives="n")
        assert arm.chosen_from(tiny.PROBLEMS, tiny.InMemory(**named)) == failed
    with pytest.raises(ReflectoryError, match="no golden negative for this arm's problems"):
        arm.chosen_from(tiny.PROBLEMS[1:3], tiny.InMemory(**named))

    step = tiny.step_for(policy)
    tiny.objective_of(method, policy, failed, **named).collect(step)
    assert step.metrics()["reflective_share"] == method.share_high
    assert not capsys.readouterr().err
    tiny.objective_of(method, policy, **named)
    assert "Only 4 of 12 problems have a golden negative" in capsys.readouterr().err
