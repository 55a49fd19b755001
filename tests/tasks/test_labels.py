"""Files of texts and their labels, as people bring them for classification."""

import csv
from collections import Counter

import pytest

from reflectory.tasks.data.curation import DataSettings, curate
from reflectory.tasks.data.splits import read_benchmarks, read_split
from reflectory.tasks.labels import are_labels, solved_by_labels
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.arithmetic import generate_problems


def table(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return str(path)


def tickets(counts):
    """Sorted by label."""
    labels = [label for label, count in counts.items() for _ in range(count)]
    return [(f"Ticket {number} is here", label) for number, label in enumerate(labels)]


def shares(problems):
    return Counter(problem.answer for problem in problems)


def test_per_answer_balances_every_split_of_a_lopsided_file(tmp_path):
    rows = tickets({"spam": 400, "bill": 40, "bug": 40, "rare": 10})
    source = {"file": table(tmp_path / "a.csv", ("question", "answer"), *rows), "per_answer": 40}
    settings = DataSettings(train={"a": source}, validation_problems=13, held_out_problems=26)
    assert curate(settings, tmp_path)["not_chosen"] == 360
    assert shares(read_benchmarks(tmp_path)["held_out"]) == {
        "spam": 8,
        "bill": 8,
        "bug": 8,
        "rare": 2,
    }
    assert shares(read_split(tmp_path, "validation")) == {"spam": 4, "bill": 4, "bug": 4, "rare": 1}
    assert shares(read_split(tmp_path, "train")) == {"spam": 28, "bill": 28, "bug": 28, "rare": 7}


@pytest.mark.parametrize(("problems", "each"), [(None, 5), (6, 3)])
def test_per_answer_balances_a_benchmark(problems, each, tmp_path):
    file = table(tmp_path / "a.csv", ("question", "answer"), *tickets({"spam": 50, "bill": 9}))
    curate(
        DataSettings(test={"a": {"file": file, "per_answer": 5, "problems": problems}}), tmp_path
    )
    assert shares(read_benchmarks(tmp_path)["a"]) == {"spam": each, "bill": each}


@pytest.mark.parametrize(
    "labels", [("yes", "no"), ("bug report", "退款"), "012", "12345", ("-1", "1"), "AB"]
)
def test_a_label_is_its_own_solution(labels):
    problems = [Problem(*row) for row in tickets(dict.fromkeys(labels, 2))]
    assert [p.solution for p in solved_by_labels(problems)] == [p.answer for p in problems]


def test_results_of_calculations_and_free_answers_are_no_labels():
    assert not are_labels(p.answer for p in generate_problems(2000, 0, for_test=False))
    assert not are_labels(["Lima", "Oslo", "Rome", "Oslo"])
    assert not are_labels(["0.5", "1/3", "12"] * 5)
