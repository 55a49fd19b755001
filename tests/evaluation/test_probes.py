import json
import math

import pytest
import tiny
from probed import Shelf, findings, probe

from reflectory.engine.generation.generator import Sampling
from reflectory.evaluation.probes.context_checks import ContextCheck
from reflectory.evaluation.probes.rounds import Allowance
from reflectory.evaluation.probes.signal_checks import SignalChecks
from reflectory.methods.arms import Arm
from reflectory.methods.baselines.sft import Sft
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import ContextBank
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.trainer import Trainer

# The student says a, b or nothing more. Only a lone "a" is right.
START, WISE, FOOLISH = [0.3, 0.3, 0.4], [0.55, 0.05, 0.4], [0.05, 0.55, 0.4]


def probed(method, answer="a", grader="", count=200, **models):
    arm = Arm(start="start", method=method, training={"steps": 1, "max_new_tokens": 2})
    models = {name: tiny.constant_model(p) for name, p in (models | {"start": START}).items()}
    problems = [Problem(f"b {n}", answer, "a", grader=grader) for n in range(count)]
    test = Sampling(max_new_tokens=2)
    found = probe(arm, problems, Shelf(**models), (), test, total_rollouts=400, pilot_steps=0)
    return found["verdict"], {k: v for k, v in findings(found).items() if "forecast" not in k}


@pytest.mark.parametrize(
    "method",
    [
        {"name": "opd", "teacher": "t"},
        {"name": "opd", "teacher": "t", "tokens": "sampled"},
        {"name": "direct_opd", "teacher": "t"},
        {"name": "w2s_opd", "contrasts": [{"teacher": "t"}], "rollouts": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("teacher", "verdict"), [(WISE, "promising"), (FOOLISH, "harmful"), (START, "no_gain")]
)
def test_the_verdict_follows_what_the_token_reward_would_gain(method, teacher, verdict):
    assert probed(method, t=teacher, t_before=START)[0] == verdict


def test_a_swapped_pair_ranks_them_the_other_way():
    def ranking(**settings):
        found = probed({"name": "direct_opd", "teacher": "t", **settings}, t=WISE, t_before=START)
        return found[1]["ranking/anchored_shift"]["estimate"]["value"]

    assert ranking(swapped=True) == pytest.approx(1 - ranking())
    assert ranking() > 0.8


def test_overlap_and_entropy_gap_have_their_exact_values(monkeypatch):
    monkeypatch.setattr("reflectory.evaluation.probes.signal_checks.TOP_K", 2)
    teacher = [0.5, 0.4, 0.1]  # its top two are a and b; the student's include the stop token
    _, found = probed({"name": "opd", "teacher": "t"}, t=teacher)
    gap = sum(p * math.log(p) for p in teacher) - sum(p * math.log(p) for p in START)
    assert found["overlap/constant"]["estimate"]["value"] == 0.5
    assert found["entropy_gap/constant"]["estimate"]["value"] == pytest.approx(gap, rel=1e-4)
    assert "surer" in found["entropy_gap/constant"]["advice"]


@pytest.mark.parametrize("method", ["grpo", "dapo"])
def test_tied_groups_are_counted_before_any_is_discarded(method):
    verdict, found = probed(method)
    tied = found["tied_groups"]["estimate"]
    assert (verdict, list(found)) == ("promising", ["tied_groups"])
    assert tied["low"] < (1 - 0.3 * 0.4) ** 8 < tied["high"]
    assert probed(method, answer="unreachable")[0] == "cannot_tell"


@pytest.mark.parametrize("method", ["grpo", {"name": "opd", "teacher": "t"}], ids=str)
@pytest.mark.parametrize("count", [1, 5])
def test_a_handful_of_problems_gives_no_advice(method, count):
    verdict, found = probed(method, count=count, t=FOOLISH)
    assert verdict == "cannot_tell" and found
    assert all("`probe.total_rollouts`" in finding["advice"] for finding in found.values())


@pytest.mark.parametrize("method", ["grpo", {"name": "opd", "teacher": "t"}], ids=str)
def test_a_grader_that_fails_on_right_replies_is_blamed_and_not_the_problems(method, tmp_path):
    (tmp_path / "marks.py").write_text("def check(response):\n    return response == 'a' and 1 / 0")
    grader = json.dumps({"name": "function", "function": f"{tmp_path}/marks.py:check"})
    verdict, found = probed(method, grader=grader, count=20, t=WISE)
    faults, signal, *_ = found.values()
    assert (verdict, faults["name"]) == ("cannot_tell", "grading_faults")
    assert "Mend the grader" in signal["advice"] and "easier" not in signal["advice"]


@pytest.mark.parametrize(
    ("tied", "words"), [(2, "Most groups have"), (10, "Some groups"), (18, "Most groups are tied")]
)
def test_most_groups_means_clearly_more_than_half(tied, words):
    [found] = SignalChecks(tied=[1] * tied + [0] * (20 - tied)).findings(20)
    assert found.advice.startswith(words)


def test_without_answers_there_is_no_verdict():
    assert probed("sft", answer=None) == ("not_probed", {})
    verdict, found = probed({"name": "opd", "teacher": "t"}, answer=None, t=WISE)
    assert (verdict, list(found)) == ("not_probed", ["overlap/constant", "entropy_gap/constant"])


def test_a_probe_tells_a_problems_own_context_from_anothers(tmp_path):
    # This model learns to repeat a tip, and to say 0 without one.
    lessons = [
        Problem(f"Q{q} tip {tip}", solution=str(tip)) for q in range(1, 9) for tip in range(1, 9)
    ]
    lessons += [Problem(f"Q{q}", solution="0") for q in range(1, 9)]
    model, training = tiny.model(), tiny.Training(steps=80, prompts_per_step=36, learning_rate=0.01)
    Trainer(model, Sft().phases(training), lessons, tiny.InMemory(), 0, Checkpoints(tmp_path)).run()

    problems = [Problem(f"Q{q}", str(9 - q)) for q in range(1, 9)]
    bank = ContextBank(
        "tips", {p.id: [p.answer] for p in problems[:6]}, "{question} tip {skill}", "skill"
    )

    def found(picks_cap):
        sampling = Sampling(temperature=0, max_new_tokens=1)
        check = ContextCheck(model, bank, sampling, picks_cap=picks_cap)
        check.run(problems, Allowance(), 0)
        return check.findings()

    gain, lead = found(picks_cap=True)
    assert (gain.problems, gain.estimate.value, gain.leaning) == (6, 1, "for")
    assert lead.estimate.value == 1
    [cut_off] = found(picks_cap=False)
    assert cut_off.leaning == "neither" and "cut off" in cut_off.advice
