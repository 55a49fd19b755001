"""Held-out pairs and thumbs: how they are curated, and how a model is measured on them."""

import json
import re
from pathlib import Path
from statistics import fmean

import manual
import numpy as np
import pytest
import tiny
import torch
from scored import exam, subjects

from reflectory import ReflectoryError, compare, evaluate, load_problems, train
from reflectory.engine.loading.pretrained import save_model
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.page import write_report
from reflectory.evaluation.report.summary import pair_rows, result_rows
from reflectory.evaluation.report.verdict import verdicts
from reflectory.evaluation.scores import Scores
from reflectory.methods.repair.dpo import Dpo
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.splits import read_benchmarks, read_split
from reflectory.tasks.measures import parts_of
from reflectory.tasks.problems import Problem
from reflectory.training.ranking import Ranking
from reflectory.workspace.cli.comparing import _beside, _Side

MEASURE = "preference_accuracy"
PAIRS = [
    {"prompt": f"Greet guest {n}.", "chosen": f"Welcome, {n}!", "rejected": rude}
    for n in range(12)
    for rude in ("Go away.", "No.")
]
THUMBS = [
    {
        "prompt": f"Greet guest {n}.",
        "completion": "No." if n % 3 else "Welcome!",
        "label": not n % 3,
    }
    for n in range(12)
]


def curated(rows, split="test", source=None, **keys):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sources = {"rows": {"file": "rows.jsonl", **(source or {})}} | keys.pop("others", {})
    counts = curate(DataSettings(**{split: sources}, **keys), Path("curated"))
    return counts, read_benchmarks(Path("curated"))


def test_all_pairs_of_a_prompt_stay_in_one_split_and_reach_dpo():
    rows = [*PAIRS, PAIRS[0], PAIRS[1] | {"rejected": PAIRS[1]["chosen"]}]
    counts, benchmarks = curated(rows, "train", held_out_problems=4, validation_problems=2)
    assert counts == {"train": 6, "validation": 2, "test/held_out": 4, "dropped/duplicate": 2}
    training, validation = (read_split(Path("curated"), s) for s in ("train", "validation"))
    every = [*training, *validation, *benchmarks["held_out"]]
    assert len({p.id for p in every}) == 12
    assert all(p.is_ranked and len(p.rated_replies) == 2 for p in every)
    learnt = tiny.objective_of(Dpo(), tiny.model(), training).problems
    assert [p.id for p in learnt] == [p.id for p in training for _ in range(2)]


@pytest.mark.parametrize(
    ("rows", "source", "is_ranked"),
    [
        (PAIRS, {}, True),
        (THUMBS, {}, True),
        ([p | {"chosen": f"The answer is {n}."} for n, p in enumerate(PAIRS)], {}, True),
        (PAIRS, {"grader": {"name": "length", "most": 9}}, False),
        ([p | {"answer": "Welcome"} for p in PAIRS], {}, False),
        (PAIRS, {"grader": "token_f1", "columns": {"answer": "chosen"}}, False),
    ],
)
def test_a_grader_or_an_answer_column_has_a_source_tested_by_generating(rows, source, is_ranked):
    _, benchmarks = curated(rows, source=source)
    assert [p.is_ranked for p in benchmarks["rows"]] == [is_ranked] * 12


def test_a_test_row_that_is_no_pair_is_dropped_with_its_reason():
    counts, _ = curated([*PAIRS, {"prompt": "Two?", "chosen": "2", "rejected": "2"}])
    assert counts["dropped/same_replies"] == 1 and counts["test/rows"] == 12


def test_beside_problems_with_answers_no_pair_is_held_out():
    sums = {"sums": {"generator": "arithmetic", "problems": 9}}
    rows = [
        p | {"chosen": "Do come in and sit down. We are very glad to have you here."} for p in PAIRS
    ]
    _, benchmarks = curated(rows, "train", others=sums, held_out_problems=6)
    assert [(p.source, p.is_ranked) for p in benchmarks["held_out"]] == [("sums", False)] * 6


def test_the_margin_is_that_of_plain_log_probabilities():
    rows = [p | {"rejected": f"Welcome, {n + 1}."} for n, p in enumerate(PAIRS)]
    ranking, models = Ranking(load_problems(rows)), [tiny.model(seed=n) for n in (0, 1)]

    networks = {model: tiny.network(seed=n) for n, model in enumerate(models)}

    def plain(model, row, side):
        prompt, reply = model.chat.prompt(row["prompt"], 999), model.chat.reply(row[side])
        logprobs = tiny.plain_logprobs(networks[model], [*prompt, *reply])[len(prompt) - 1 :]
        return float(logprobs[torch.arange(len(reply)), list(reply)].sum())

    start, trained = (
        np.array([plain(model, row, "chosen") - plain(model, row, "rejected") for row in rows])
        for model in models
    )
    attempts = ranking.attempts(ranking.logprobs(models[1]), ranking.logprobs(models[0]))
    assert [a.score for a in attempts] == [*(trained > start).reshape(12, 2).mean(1)]
    assert [a.parts["by_likelihood"] for a in attempts] == [*(trained > 0).reshape(12, 2).mean(1)]
    assert 0 < fmean(trained > start) < 1 and parts_of(attempts)["by_likelihood"].is_share


def test_a_gain_on_every_token_alike_is_put_down_to_length():
    rows = [p | {"chosen": f"{p['chosen']} Do come in."} for p in PAIRS]
    ranking, model = Ranking(load_problems(rows)), tiny.model()
    before = ranking.logprobs(model)
    after = {y: value + 0.01 * len(model.chat.reply(y.solution)) for y, value in before.items()}
    start, arm = (ranking.attempts(logprobs, before) for logprobs in (before, after))
    assert {(attempt.score, attempt.parts["per_token"]) for attempt in arm} == {(1, 0.5)}
    assert any(
        "may go with length" in one for one in verdicts(result_rows(subjects(start, arm=[arm])))
    )


def test_thumbs_that_are_set_aside_need_both_kinds():
    with pytest.raises(ReflectoryError, match=r"held_out_problems: .* all up or all down"):
        curated(THUMBS, "train", held_out_problems=1)


def test_compare_ties_a_teacher_under_any_name_and_needs_one_start():
    ranking = Ranking(load_problems(PAIRS))
    responses = [{"exam": ranking.attempts({}, {})}]

    def side(name, start):
        return _Side(None, name, EvaluatedModel(f"{name}@HEAD", "", responses, start=start), [])

    student, teacher = side("student", "teacher"), side("teacher", "small")
    assert (_beside(student, teacher).start, _beside(teacher, student).start) == (
        "teacher@HEAD",
        "small",
    )
    with pytest.raises(ReflectoryError, match="cannot be compared"):
        _beside(student, side("other", "small"))


def thumbs(labels):
    rated = (["Yes.", None] if is_good else [None, "No."] for is_good in labels)
    return [Problem(f"Q{n}", feedback=json.dumps([one])) for n, one in enumerate(rated)]


def test_thumbs_estimate_how_often_a_good_reply_outranks_a_bad_one():
    """With a lead of one deviation that is 76%, however rare good replies are or all have moved."""
    ranking, random = Ranking(thumbs([n % 4 == 0 for n in range(200)])), np.random.default_rng(0)
    replies = [*{one: 0 for own in ranking.pairs.values() for pair in own for one in pair}]
    assert len(replies) == 200 and {*map(len, ranking.pairs.values())} == {3}
    found = []
    for _ in range(100):
        logprobs = {one: random.normal(-9 + (one.solution == "Yes.")) for one in replies}
        found.append(Scores.of(ranking.attempts(logprobs, dict.fromkeys(replies, 0))).estimate())
    assert fmean(one.value for one in found) == pytest.approx(0.76, abs=0.015)
    assert sum(one.low <= 0.76 <= one.high for one in found) >= 91
    with pytest.raises(ReflectoryError, match="need a good and a bad reply"):
        assert Ranking(thumbs([True] * 3)).pairs


def test_a_pair_that_does_not_fit_is_a_tie():
    model = tiny.model(max_position_embeddings=200)
    ranking = Ranking(load_problems([PAIRS[0], PAIRS[2] | {"rejected": "Never. " * 200}]))
    attempts = ranking.attempts(logprobs := ranking.logprobs(model), logprobs)
    assert [(a.score, a.grading_fault) for a in attempts] == [(0.5, None)] * 2


@pytest.mark.parametrize(("method", "rows"), [("dpo", PAIRS), ("kto", THUMBS)])
def test_training_is_validated_and_measured_from_python(method, rows, start):
    half = len(rows) // 2
    brief = {"steps": 4, "prompts_per_step": 4, "learning_rate": 2e-3, "method": method}
    trained = train(start, rows[:half], validation_problems=rows[half:], output_dir="out", **brief)
    result, at_start = evaluate(trained, rows[half:]), evaluate(start, rows[half:])
    assert (result.measure, at_start.value, at_start.accuracy) == (MEASURE, 0.5, 0.5)
    assert result.value == result.accuracy == trained.history[-1][f"validation/{MEASURE}"] > 0.8
    assert result.low < result.value and "preference accuracy" in str(result)
    assert compare(result, at_start) == compare(trained, start, rows[half:])
    assert compare(result, at_start).gain == result.value - 0.5


def test_a_model_from_elsewhere_is_measured_against_the_baseline(start):
    save_model(tiny.model(seed=5), Path("other"))
    found = compare("other", start, PAIRS)
    assert (found.problems, found.baseline_value) == (12, 0.5)
    assert found.value == evaluate("other", PAIRS, start=start).value != 0.5
    with pytest.raises(ReflectoryError, match="differ in their start"):
        compare(evaluate("other", PAIRS), evaluate(start, PAIRS))
    assert evaluate(start, PAIRS, {"name": "length", "most": 9}, max_new_tokens=2).replies[0].tokens


def test_a_student_of_a_trained_teacher_gains_over_a_tie(tmp_path):
    def run(right):
        return exam(np.arange(100) < right, MEASURE)

    base, teacher = subjects(exam([0.5] * 100, MEASURE), teacher=[run(90)])
    student = EvaluatedModel("arm", "student", [{"exam": run(80)}], "dpo", "teacher", {"arm-0": []})
    *_, row = rows = write_report(tmp_path, [base, teacher, student], {}, {})
    assert (row["accuracy"], row["gain"]) == pytest.approx((0.8, 0.3))
    assert row["gain_low"] == row["headline"]["gain_low"] > 0
    said = verdicts(rows, pairs := pair_rows([base, teacher, student]))
    assert "points of preference accuracy, to 80.0%" in said[1]
    assert pairs[0]["difference"] == pytest.approx(-0.3)
    assert "arm is ahead as trained here" in (tmp_path / "index.html").read_text()


def test_the_generator_keeps_its_test_words_out_of_training_and_length_out_of_its_pairs():
    sources = {"notes": {"generator": "pairs", "problems": 200}}
    counts = curate(DataSettings(train=sources, test=sources), Path("curated"))
    assert counts["train"] > 190 and counts["test/notes"] > 190
    [tested], training = (
        read_benchmarks(Path("curated")).values(),
        read_split(Path("curated"), "train"),
    )
    assert not {p.question.split()[0] for p in tested} & {p.question.split()[0] for p in training}
    for problem in tested:
        good, bad = problem.rated_replies[0]
        assert good in problem.question and bad not in problem.question
        assert sum(a != b for a, b in zip(good.split(), bad.split(), strict=True)) == 1


def test_the_pages_example(start):
    page = "docs/how-to/pairs.md"
    for name, text in manual.files_of(page).items():
        Path(name).write_text(text)
    [example] = manual.blocks("python", page)
    code = re.sub(r'"HuggingFaceTB/\S+"', repr(str(start)), example.text)
    exec(code.replace("steps=10", "steps=1"), variables := {})
    assert (variables["result"].measure, len(variables["result"].replies)) == (MEASURE, 2)
