"""Methods that change who writes, how much is written, or what is trained when."""

from collections import Counter
from dataclasses import replace

import catalogue
import pytest
import tiny
import torch
from catalogue import TRAINING, first_step, method, talker, trainer, weights
from hypothesis import given
from hypothesis import strategies as st

from reflectory.engine.spending import SPENT
from reflectory.engine.trajectory import POLICY, TEACHER, Author, Ending
from reflectory.errors import ReflectoryError
from reflectory.methods.arms import Arm
from reflectory.methods.attachments.relay_opd import triggered
from reflectory.methods.distillation.mad_opd import DEBATE
from reflectory.mining.traces import Trace
from reflectory.tasks.problems import Problem

SAMPLED = {"tokens": "sampled"}


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    problems = catalogue.questions()
    return problems, catalogue.resources_for(problems, tmp_path_factory.mktemp("mined"))


def objective_of(chosen, material, policy):
    return chosen.objective(tiny.Setup(policy, *material))


@pytest.mark.parametrize(
    ("name", "settings", "baseline", "its_settings"),
    [
        ("entropy_opd", {"weight": 0}, "opd", SAMPLED),
        ("entropy_opd", {"threshold": 6}, "opd", SAMPLED),
        ("regulated_opd", {"regulator": "clip", "bounds": (-1e30, 1e30)}, "opd", SAMPLED),
        ("reopold", {"floor_mix": 1e-30, "kept_share": 1, "transition_at": 0}, "opd", SAMPLED),
        ("uni_opd", {"pass_rates": None, "right_to_wrong": None, "margin": None}, "opd", SAMPLED),
        ("relay_opd", {"words": [], "rollouts": 4}, "opd", SAMPLED),
        ("relay_opd", {"trigger_top_k": 300, "rollouts": 4}, "opd", SAMPLED),
        ("adwin", {"shortest": 12}, "opd", SAMPLED),
        (
            "mopd",
            {"teachers": {"a": "teacher", "b": "teacher"}},
            "opd",
            SAMPLED | {"aggregation": "sequence_mean"},
        ),
        (
            "mad_opd",
            {"teachers": ["teacher"], "rounds": 0, "rollouts": 4},
            "opd",
            {"divergence": "jsd"},
        ),
        ("tgpo", {"weight": 0, "entropy_bonus": 0, "aggregation": "sequence_mean"}, "grpo", {}),
        ("distilled_rl", {"ratio_limit": 1}, "grpo", {}),
        ("gspo", {}, "grpo", {}),
        ("ovd", {"threshold": 0, "replace_wrong": False, "kl": 0}, "grpo", {}),
        ("loss_smoothing", {"transition_end": 0}, "grpo", {}),
    ],
)
def test_it_reduces_to_its_baseline(name, settings, baseline, its_settings, material):
    expected = first_step(method(baseline, **its_settings), *material)[2]
    tiny.assert_close(first_step(method(name, **settings), *material)[2], expected)


@pytest.mark.parametrize(
    "name",
    ["opd", "direct_opd", "w2s_opd", "mopd", "mad_opd", "tgpo", "distilled_rl", "reopold"],
)
def test_every_kind_of_distillation_logs_the_warning_signs(name, material, tmp_path):
    history = trainer(method(name).phases(TRAINING), *material, tmp_path).run().history
    signs = "overlap entropy_gap length truncated teacher_reward/right teacher_reward/wrong"
    assert {key for step in history for key in step} >= {*signs.split()}


@given(st.integers(0, 999), st.integers(1, 9))
def test_more_of_the_students_tokens_never_create_a_trigger(seed, k):
    student, teacher = torch.randn(2, 50, 10, generator=torch.Generator().manual_seed(seed))
    assert (
        triggered(student, teacher, {0, 1}, k) >= triggered(student, teacher, {0, 1}, k + 1)
    ).all()
    assert not triggered(student, student, {0, 1}, k).any()


def test_a_relay_stops_with_its_last_stretch_and_has_the_students_probabilities(material):
    chosen = method("relay_opd", rollouts=12, paragraphs=1, stretch_tokens=2, trigger_top_k=1)
    step, replies, _ = first_step(chosen, *material, max_new_tokens=30)
    rethinking = step.policy.chat.single_tokens(chosen.words)
    for reply in replies:
        own = reply.trained_positions
        taught = [p for p in own if reply.authors[p] is Author.DEMONSTRATION]
        assert len(taught) <= 6 and {reply.tokens[p] for p in taught[::3]} <= rethinking
        if reply.ending is Ending.PAUSED:
            assert (len(taught), taught[-1], reply.reward) == (6, own[-1], None)
        teachers = tiny.plain_logprobs(tiny.network(seed=1), reply.tokens)
        assert all(teachers[p - 1].argmax() == reply.tokens[p] for p in taught[::3])
        ours = tiny.plain_logprobs(tiny.network(), reply.tokens)
        expected = [ours[p - 1, reply.tokens[p]] for p in own]
        tiny.assert_close([reply.sampler_logprobs[p] for p in own], torch.stack(expected))
    assert Ending.PAUSED in {reply.ending for reply in replies}


def test_a_higher_threshold_never_shortens_the_window(material):
    steps = [
        first_step(method("adwin", shortest=1, threshold=t), *material) for t in (-1, 0.7, 0.9, 1)
    ]
    windows = [step.memory["window"] for step, _, _ in steps]
    assert windows == sorted(windows) and (windows[0], windows[-1]) == (1, 12)
    assert {len(reply.trained_positions) for reply in steps[0][1]} == {1}


def test_a_window_adds_no_stop_token_and_its_probes_are_counted(material):
    spent = SPENT["tokens/sampled"]
    step, replies, _ = first_step(method("adwin", shortest=2, threshold=-1), *material)
    assert SPENT["tokens/sampled"] - spent > 2 * sum(len(t.trained_positions) for t in replies)
    whole = first_step(method("opd", **SAMPLED), *material)[1]
    assert [t.tokens for t in replies] == [t.tokens[: t.prompt_length + 2] for t in whole]
    assert step.metrics()["truncated"] == 0 and {t.reward for t in replies} == {None}


def test_a_token_budget_stops_the_spending(material, tmp_path):
    training = TRAINING.model_copy(update={"token_budget": 1})
    history = trainer(method("opd").phases(training), *material, tmp_path).run().history
    assert ["tokens/sampled" in step for step in history] == [True, False, False, False]


def test_of_eight_pilots_one_to_six_successes_are_accepted():
    assert [n for n in range(9) if method("pilot_commit").accepts(n / 8)] == [1, 2, 3, 4, 5, 6]


def test_pilots_are_paid_for_once_and_solved_prompts_retire():
    rights = {"never": 0, "once": 1, "twice": 2, "thrice": 3, "always": 4}
    problems, sampled = [Problem(question, "1") for question in rights], Counter()

    def sampler(step, requests, seed):
        sampled.update(r.problem.question for r in requests)
        grades = (float(n % 4 < rights[r.problem.question]) for n, r in enumerate(requests))
        return [replace(tiny.wrote([0], [0.0]), request=r, reward=next(grades)) for r in requests]

    policy = tiny.constant_model([0.5, 0.3, 0.2])
    chosen, memory = method("pilot_commit", rollouts=3, max_wait=1), {}
    objective = replace(tiny.objective_of(chosen, policy, problems), generate=sampler)
    waited = 0
    for number in range(12):
        step, before = tiny.step_for(policy, number, memory, prompts_per_step=2), sampled.total()
        waiting = len(memory.get("waiting", ()))
        batch = objective.collect(step)
        groups = Counter((t.request.group, t.request.problem.question) for t in batch)
        assert {*groups.values()} == {7} and {q for _, q in groups} <= {"once", "twice", "thrice"}
        assert (sampled.total() - before - 3 * len(groups)) % 4 == 0
        # One that waited has been scored again.
        assert sum(t.sampler_logprobs[-1] != 0 for t in batch) == 4 * waiting
        waited += waiting
    assert waited and sampled["never"] > 12 and sampled["always"] <= 8


def test_each_turn_is_debated_and_the_student_sees_none_of_it(material):
    step, turns, _ = first_step(method("mad_opd", rollouts=2), catalogue.games(), material[1])
    assert len(turns) == sum(step.logged["turns"]) and {len(t.trained_turns) for t in turns} == {1}
    debates = {(t.request.problem, t.dialogue): t.request.contexts[DEBATE] for t in turns}
    assert len(set(debates.values())) > len({t.request.problem for t in turns})
    for turn in turns:
        assert turn.request.contexts == {DEBATE: debates[turn.request.problem, turn.dialogue]}
        prompt = step.policy.chat.tokenizer.decode(turn.tokens[: turn.prompt_length])
        assert prompt == f"<|user|>{turn.request.problem.question}<|end|><|assistant|>"


def test_loss_smoothing_mixes_the_two_gradients(material):
    def gradient(chosen, number):
        return first_step(chosen, *material, number=number)[2]

    source = method("opd", teacher="other")
    for number, share in {0: 0, 1: 0.25, 4: 1, 7: 1}.items():
        expected = (1 - share) * gradient(source, number) + share * gradient(method("grpo"), number)
        tiny.assert_close(gradient(method("loss_smoothing", transition_end=0.4), number), expected)
    logged = first_step(method("loss_smoothing"), *material, steps=40, number=1)[0].metrics()
    assert logged["grad_norm/faded"] == pytest.approx(gradient(source, 1).norm().item(), rel=1e-4)


def test_what_fades_out_is_the_previous_phase_at_any_depth():
    smoothed = {"name": "pilot_commit", "host": "loss_smoothing"}
    methods = ["sft", "loss_smoothing", smoothed]
    arm = Arm(start="it", phases=[{"method": m, "training": TRAINING} for m in methods])
    assert (arm.methods[1].fades_out.name, arm.methods[2].host.fades_out.name) == ("sft", "grpo")


def trained(chosen, material, folder, keep=slice(None), **training):
    phases = chosen.phases(TRAINING.model_copy(update=training))
    history = (run := trainer(phases[keep], *material, folder)).run().history
    return weights(run.policy), history


def test_without_exchange_copd_is_the_mean_of_independent_experts(material, tmp_path):
    chosen = method("copd", rl_steps=4, opd_steps=0)
    experts = []
    for phase, domain in zip(chosen.phases(TRAINING), "ab", strict=True):
        alone = replace(method("grpo").phases(TRAINING)[0], stream=phase.stream)
        own = [problem for problem in material[0] if problem.domain == domain]
        (run := trainer([alone], own, material[1], tmp_path / domain)).run()
        experts.append(weights(run.policy))
    tiny.assert_close(trained(chosen, material, tmp_path / "both")[0], sum(experts) / 2, 1e-6)


def test_the_order_of_branches_is_irrelevant(material, tmp_path):
    first, second = (
        trained(method("copd", branches=order), material, tmp_path / order[0])
        for order in (["a", "b"], ["b", "a"])
    )
    assert torch.equal(first[0], second[0])
    assert abs(first[1][2]["teacher_reward"]) > 1e-3


def test_identical_branches_teach_each_other_nothing(material, tmp_path):
    history = trained(method("copd"), material, tmp_path, learning_rate=1e-30)[1]
    assert [step["teacher_reward"] for step in history[2:6]] == pytest.approx([0] * 4, abs=1e-5)


def test_a_hub_exchanges_with_all_and_the_others_only_with_it():
    phases = method("copd", branches=["a", "b", "c"]).phases(TRAINING)
    assert [p.slots.reads for p in phases[3:6]] == [("rl_1", "rl_2"), ("rl_0",), ("rl_0",)]
    assert sum(phase.training.steps for phase in phases) == 3 * TRAINING.steps


def test_a_cold_start_imitates_first_and_then_takes_other_prompts(material, tmp_path):
    chosen, (problems, resources) = method("cold_start", other_prompts=True), material
    assert [phase.method for phase in chosen.phases(TRAINING)] == ["sft", "cold_start"]
    with pytest.raises(ReflectoryError, match="covers all of this arm's problems"):
        objective_of(chosen, material, talker())
    Trace(model="teacher", problems=3, sampling=catalogue.BRIEF).run(problems, resources, tmp_path)
    partly = tiny.InMemory(teacher=talker(), traces=tmp_path)
    assert objective_of(chosen, (problems, partly), talker()).problems == problems[3:]


def test_aligned_prompts_get_their_share_and_their_wording(material):
    chosen = method("teacher_aligned", prompt="Q: {question}", rollouts=1)
    objective, step = (
        objective_of(chosen, material, talker()),
        tiny.step_for(None, prompts_per_step=8),
    )
    requests = replace(objective, rollouts=1).rollouts_at(step).choose_prompts()
    assert Counter(request.problem.domain for request in requests) == {"a": 6, "b": 2}
    for request in requests:
        wording = "Q: " * (request.problem.domain == "a") + request.problem.question
        assert {str(request.message_for(reader)) for reader in (POLICY, TEACHER)} == {wording}
