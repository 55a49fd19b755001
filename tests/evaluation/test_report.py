import json

import pytest
import tiny

from reflectory.evaluation.benchmarks import Evaluation, read_responses
from reflectory.evaluation.probes import Probe
from reflectory.evaluation.report import write_report
from reflectory.evaluation.summary import Subject
from reflectory.evaluation.verdict import verdicts
from reflectory.methods.sft import Sft
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.wording import ContextBank
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.loop import Trainer


def responses(right, cut_off=0):
    return {
        "exam": [
            Attempt(str(n), "Q", "1", "R", n < right, n >= 100 - cut_off, 5) for n in range(100)
        ]
    }


def student(name, *right):
    histories = {
        f"{name}-{seed}": [{"reward": 0.5, "seconds": 2.0}] * 3 for seed in range(len(right))
    }
    runs = [{"exam": responses(count)["exam"][::-1]} for count in right]
    return Subject(name, "student", runs, "grpo", "base", histories)


def test_the_report_says_who_improved_and_what_to_doubt(tmp_path):
    subjects = [
        Subject("base", "start", [responses(50, 20)]),
        student("up", 70, 72),
        student("same", 51),
        student("down", 30),
    ]
    rows = write_report(tmp_path, subjects, {}, {"<script>": {"kept": 1}})
    assert json.loads((tmp_path / "summary.json").read_text()) == {"format": 1, "results": rows}
    base, up, *_ = rows
    assert (base["accuracy"], base["truncated"], "gain" in base) == (0.5, 0.2, False)
    assert (up["seeds"], up["start"], up["method"], up["cost"]["seconds"]) == (2, "base", "grpo", 6)
    assert (up["accuracy"], up["gain"]) == pytest.approx((0.71, 0.21))
    assert 0.12 < up["gain_low"] < 0.14
    for sentence, words in zip(
        verdicts(rows),
        ["improved on", "no clear change", "did worse", "20% of base", "one seed"],
        strict=True,
    ):
        assert words in sentence
    page = (tmp_path / "index.html").read_text()
    assert "up (grpo) improved on base on exam: +21.0" in page
    assert "<script>" not in page and "http" not in page.replace("http-equiv", "")


def test_evaluation_keeps_every_response(tmp_path):
    evaluation = Evaluation(samples=6, temperature=1, max_new_tokens=2)
    problems = [Problem(f"b {n}", "a") for n in range(200)]
    metrics = evaluation.run(tiny.constant_model([0.5, 0.0001, 0.5]), {"exam": problems}, tmp_path)
    assert len(read_responses(tmp_path)["exam"]) == 1200
    expected = {
        "accuracy": 0.25,
        "score": 0.25,
        "grading_faults": 0,
        "truncated": 0.25,
        "length": 1.5,
        **{f"pass_at_{k}": 1 - 0.75**k for k in (1, 2, 4, 6)},
    }
    assert metrics == pytest.approx({f"test/exam/{k}": v for k, v in expected.items()}, abs=0.05)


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
    found = Probe(temperature=0, max_new_tokens=3).measure(model, problems, bank)
    assert found["problems"] == 6
    assert (found["gain"]["value"], found["control_gain"]["value"]) == (1, 0)
    assert found["gain_over_control"]["low"] > 0
