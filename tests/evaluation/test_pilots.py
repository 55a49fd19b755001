import json
from dataclasses import replace
from types import SimpleNamespace

import catalogue
import pytest
import tiny
import torch
from probed import (
    TRAIN,
    VALIDATION,
    Shelf,
    arm_of,
    findings,
    mislabelled,
    probe,
    router,
    routers,
    trained_for_real,
)

from reflectory.engine.generation.generator import Sampling
from reflectory.errors import ReflectoryError
from reflectory.evaluation.probes.first_step import FirstStep
from reflectory.evaluation.probes.labels import Labels
from reflectory.evaluation.probes.pilot_checks import FAR, drift_of
from reflectory.evaluation.probes.probe import probe_metrics
from reflectory.evaluation.probes.rounds import Allowance
from reflectory.methods.arms import Student
from reflectory.methods.baselines.grpo import Grpo
from reflectory.training import trainer

slow = pytest.mark.slow
TAUGHT = {"name": "opd", "teacher": "expert", "rollouts": 1}
SHIFTED = {"name": "direct_opd", "teacher": "expert", "rollouts": 1}
IDLE = {"name": "w2s_opd", "contrasts": [{"teacher": "same"}], "rollouts": 1}


@pytest.mark.parametrize(
    ("arm", "helps"),
    [
        (arm_of(TAUGHT), True),
        (arm_of("sft", {"learning_rate": 1e-6}), False),
        pytest.param(arm_of("sft"), True, marks=slow),
        pytest.param(arm_of(SHIFTED), True, marks=slow),
        pytest.param(arm_of(SHIFTED | {"swapped": True}), False, marks=slow),
        pytest.param(arm_of(TAUGHT | {"teacher": "novice"}), False, marks=slow),
        pytest.param(arm_of(TAUGHT, {"learning_rate": 1e-6}), False, marks=slow),
        pytest.param(arm_of(IDLE), False, marks=slow),
        pytest.param(arm_of("sft", {"steps": None, "epochs": 0.7}), True, marks=slow),
        pytest.param(arm_of("sft", {"steps": None, "flop_budget": 2e8}), True, marks=slow),
        pytest.param(arm_of("sft", {"steps": 900, "token_budget": 4000}), True, marks=slow),
    ],
)
def test_the_verdict_foretells_the_result_within_a_fifth_of_the_real_cost(arm, helps):
    probed, (gain, flops) = probe(arm), trained_for_real(arm)
    assert (gain > 0.05) == helps
    assert probed["verdict"] in (["promising"] if helps else ["no_gain", "harmful"])
    assert 0 < probed["pilot"]["flops"] < probed["cost"]["flops"] <= flops / 5
    assert probed["share"] == pytest.approx(probed["cost"]["flops"] / flops, rel=0.4)
    assert probe_metrics(json.loads(json.dumps(probed)))["share"] == probed["share"]


@slow
def test_rl_that_grows_cheaper_as_its_groups_tie_is_still_probed_within_a_fifth():
    probed, (_, flops) = probe(arm_of("grpo")), trained_for_real(arm_of("grpo"))
    assert probed["cost"]["flops"] <= flops / 5 and flops < probed["pilot"]["arm_flops"]


@pytest.mark.parametrize("method", ["sft", pytest.param("grpo", marks=slow)])
def test_random_labels_are_not_promising(method):
    assert probe(arm_of(method), mislabelled(TRAIN))["verdict"] in ("no_gain", "harmful")


def test_solutions_that_the_grader_rejects_are_harmful():
    wrong = [replace(p, solution="red" if p.answer != "red" else "blue") for p in TRAIN]
    probed = probe(arm_of("sft"), wrong)
    assert probed["verdict"] == "harmful"
    assert findings(probed)["forecast/signal"]["leaning"] == "against"


def test_a_pilot_that_diverges_is_a_verdict_and_no_error():
    probed = probe(arm_of("sft", {"learning_rate": 5}))
    assert probed["verdict"] == "harmful" and "diverged" in probed["advice"]
    assert "forecast" not in findings(probed)


@pytest.mark.parametrize(
    ("favoured", "updates", "is_far"), [("red", 1, False), ("red", 8, True), ("w1", 1, True)]
)
def test_a_swing_between_labels_is_forgiven_at_first_but_giving_none_is_not(
    favoured, updates, is_far
):
    start, swung = router(12), routers().trainable("start")
    step = FirstStep(
        start,
        tiny.objective_of(Grpo(), start, TRAIN),
        tiny.Training(steps=1, max_new_tokens=3),
        Labels.of(TRAIN, start),
        0,
    )
    step.run(TRAIN, Allowance(most=4), 0, 0.02)
    head = swung.network.get_output_embeddings()
    head.bias = torch.nn.Parameter(torch.zeros(head.out_features))
    head.bias.data[swung.chat.encode(favoured)] = 20
    drift = drift_of(SimpleNamespace(policy=swung, updates=updates), step.kept, 1, True)
    assert drift.nats > FAR and drift.is_far == is_far


@pytest.fixture
def steps(monkeypatch):
    """Those that the loop takes, each with its objective and its learner."""
    taken, take_step = [], trainer.take_step
    monkeypatch.setattr(trainer, "take_step", lambda *step: taken.append(step) or take_step(*step))
    return taken


def test_without_validation_problems_it_is_judged_on_some_that_it_did_not_train_on(
    steps, monkeypatch
):
    judged, logprobs = set(), Labels.logprobs

    def watched(labels, model, replies):
        if steps and model is steps[0][1].policy:
            judged.update(reply.request.problem.id for reply in replies)
        return logprobs(labels, model, replies)

    monkeypatch.setattr(Labels, "logprobs", watched)
    assert probe(arm_of("sft"), validation=())["verdict"] == "promising"
    assert len(judged) > 30 and not judged & {problem.id for problem in steps[0][0].problems}


@slow
def test_it_takes_the_arms_own_phases_and_adapter_and_changes_no_model(steps):
    training = {"steps": 40, "prompts_per_step": 8, "max_new_tokens": 3}
    phases = [
        {"method": "sft", "training": training | {"learning_rate": 0.02}},
        {"method": "grpo", "training": training | {"learning_rate": 0.01}},
    ]
    before = catalogue.weights(router(12)).clone()
    arm = Student(start="start", phases=phases, adapter={"rank": 2})
    probed = probe(arm)
    assert [step.training.learning_rate for _, step, _ in steps] == [0.02] * 2 + [0.01] * 2
    assert all("lora_" in name for name in steps[0][2].parameters)
    assert "phase_2/tied_groups" in findings(probed)
    assert torch.equal(catalogue.weights(router(12)), before)
    assert probe(arm) == probed


def test_without_a_pilot_the_advice_says_what_it_cannot_see():
    probed = probe(arm_of(TAUGHT), pilot_steps=0)
    assert (probed["verdict"], probed["pilot"], probed["share"]) == ("promising", None, None)
    assert "No pilot ran" in probed["advice"] and "tokens/trained" not in probed["cost"]


def test_a_pilot_that_is_refused_stops_nothing(monkeypatch):
    def refuse(*step):
        raise ReflectoryError("too few problems")

    monkeypatch.setattr(trainer, "take_step", refuse)
    probed = probe(arm_of(TAUGHT))
    assert probed["verdict"] == "promising" and "No pilot ran" in probed["advice"]


def test_an_assumed_gain_is_not_worded_as_a_measurement():
    advice = [
        findings(probe(arm_of(method), pilot_steps=0))["forecast/signal"]["advice"]
        for method in ("sft", TAUGHT)
    ]
    assert ["assumption" in one for one in advice] == [True, False]


def unreachable(problems):
    return [replace(problem, answer=f"never {problem.question}") for problem in problems]


def test_an_earlier_phase_is_no_sign_that_rl_met_a_reward():
    training = {"steps": 40, "prompts_per_step": 8, "max_new_tokens": 3, "learning_rate": 1e-3}
    arm = Student(
        start="start", phases=[{"method": m, "training": training} for m in ("sft", "grpo")]
    )
    probed = probe(arm, unreachable(TRAIN), validation=unreachable(VALIDATION))
    assert probed["pilot"]["steps"] and probed["verdict"] == "cannot_tell"


@pytest.mark.parametrize("method", [TAUGHT, "grpo"])
def test_a_start_that_is_never_right_gives_cannot_tell_and_not_a_no(method):
    probed = probe(arm_of(method), unreachable(TRAIN), validation=unreachable(VALIDATION))
    assert probed["verdict"] == "cannot_tell" and "may well help" in probed["advice"]
    assert not any(name.startswith("forecast") for name in probe_metrics(probed))


def test_a_reward_so_rare_that_only_the_pilot_met_it_still_counts():
    pool = [replace(p, answer=f"never {p.question}", solution=None) for p in TRAIN]
    policy = router(12)
    objective = tiny.objective_of(Grpo(), policy, pool)
    step = FirstStep(policy, objective, tiny.Training(steps=1, max_new_tokens=3), None, 0)
    step.run(pool, Allowance(most=8), 0, 0.02)
    assert step.forecast() is None
    assert replace(step, pilot_learnt=True).forecast().value == 0.05


def test_thumbs_down_are_not_mistaken_for_solutions_to_imitate():
    def rated(problem, is_good):
        replies = [problem.answer, None] if is_good else [None, "?"]
        return replace(problem, feedback=json.dumps([replies]))

    thumbs = [rated(problem, place % 4 == 0) for place, problem in enumerate(TRAIN)]
    probed = probe(arm_of("kto"), thumbs, pilot_steps=0)
    assert findings(probed)["forecast/signal"]["estimate"]["value"] > 0


def test_labels_are_used_only_where_the_model_replies_with_them():
    assert sorted(Labels.of(TRAIN, router(12)).tokens) == ["blue", "green", "pink", "red"]
    others = [replace(p, answer=f"w{n % 3}", solution=None) for n, p in enumerate(TRAIN)]
    assert Labels.of(others, router(12)) is None


@pytest.mark.parametrize(
    ("method", "helps"),
    [(TAUGHT, True), pytest.param(SHIFTED | {"swapped": True}, False, marks=slow)],
)
@pytest.mark.parametrize("temperature", [0, pytest.param(1, marks=slow)])
def test_free_replies_with_scores_of_any_range_need_no_cap_of_the_users(
    method, helps, temperature, tmp_path, monkeypatch
):
    monkeypatch.setattr(Labels, "of", lambda *_: None)
    marks = tmp_path / "marks.py"
    marks.write_text("def mark(response, answer):\n    return 30.0 * (response == answer) - 10")
    grader = json.dumps({"name": "function", "function": f"{marks}:mark", "measure": "score"})
    train, validation = ([replace(p, grader=grader) for p in own] for own in (TRAIN, VALIDATION))
    arm = arm_of(method, {"max_new_tokens": 1, "steps": 80})  # every reply is cut off in training
    probed = probe(
        arm, train, None, validation, Sampling(temperature=temperature, max_new_tokens=3)
    )
    assert (probed["verdict"] == "promising") == helps and probed["share"] < 0.2
    assert abs(findings(probed)["forecast/signal"]["estimate"]["value"]) > 1


@pytest.mark.parametrize("flipped", [False, pytest.param(True, marks=slow)])
def test_pairs_are_judged_by_preference_accuracy(flipped):
    def paired(problems, flipped=False):
        replies = ([p.answer, "red" if p.answer != "red" else "blue"] for p in problems)
        return [
            replace(p, answer=None, is_ranked=True, feedback=json.dumps([own[:: 1 - 2 * flipped]]))
            for p, own in zip(problems, replies, strict=True)
        ]

    probed = probe(arm_of("dpo"), paired(TRAIN, flipped), validation=paired(VALIDATION))
    assert probed["verdict"] == ("harmful" if flipped else "promising") and probed["share"] < 0.2


@slow
@pytest.mark.parametrize("name", catalogue.SETTINGS)
def test_every_method_can_be_probed_on_episodes_or_on_questions(name, tmp_path):
    method = catalogue.method(name, **{"rl_steps": 15, "opd_steps": 15} if name == "copd" else {})
    arm = Student(
        start="start",
        method=method,
        training={"steps": 30, "prompts_per_step": 4, "max_new_tokens": 12, "learning_rate": 1e-3},
    )
    plays = not arm.single_turn_methods and name not in (
        "dpo",
        "kto",
        "rpo",
        "pre_dpo",
        "heal",
        "tapo",
    )
    problems = catalogue.games() if plays else catalogue.questions()
    validation = [replace(p, question=f"{p.question} {n}") for p in problems for n in range(16)]
    resources = Shelf(start=catalogue.talker())
    resources.folders |= catalogue.resources_for(problems, tmp_path).folders
    probed = probe(arm, problems, resources, validation, Sampling(max_new_tokens=12))
    if method.answers_by:
        assert probed["verdict"] == "not_probed" and "strategy" in probed["advice"]
    elif not method.can_be_probed:
        assert probed["verdict"] == "not_probed"
    else:
        assert probed["verdict"] != "not_probed" and probed["pilot"]["share"] <= 0.2
    json.dumps(probed, allow_nan=False)
