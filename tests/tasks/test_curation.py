import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectory.errors import ReflectoryError
from reflectory.tables import read_table, write_table
from reflectory.tasks.data.curation import DROPPED, Dropped, curate
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.splits import read_benchmarks, read_split
from reflectory.tasks.graders.base import Grade
from reflectory.tasks.graders.dispatch import grade
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.arithmetic import (
    TEST_ONLY_TEMPLATES,
    TRAINING_TEMPLATES,
    generate_problems,
)


def jsonl(path, *rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def templates_of(problems):
    patterns = {
        t: re.sub(r"\\\{\w+\\\}", r"\\w+", re.escape(t.text))
        for t in TRAINING_TEMPLATES + TEST_ONLY_TEMPLATES
    }
    return {
        t for t, pattern in patterns.items() for p in problems if re.fullmatch(pattern, p.question)
    }


def test_some_test_templates_never_occur_in_training():
    assert templates_of(generate_problems(400, 0, for_test=False)) == set(TRAINING_TEMPLATES)
    assert templates_of(generate_problems(400, 0, for_test=True)) > set(TEST_ONLY_TEMPLATES)


def test_generated_solutions_are_true_and_use_the_questions_numbers():
    for problem in generate_problems(500, 1, for_test=True):
        sums = re.findall(r"(\d+) (.) (\d+) = (\d+)", problem.solution)
        for left, sign, right, result in sums:
            a, b = int(left), int(right)
            assert {"+": a + b, "-": a - b, "*": a * b, "/": a / b}[sign] == int(result) > 0
        assert sorted(re.findall(r"\d+", problem.question)) == sorted(
            [sums[0][0], *(s[2] for s in sums)]
        )
        assert grade([problem], [problem.solution]) == [Grade(1)]


def test_duplicates_conflicts_and_test_problems_are_dropped_and_listed(tmp_path):
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(20)]
    extra = [
        {"question": "what is 3+1 ?", "answer": "4.0"},
        {"question": "What is 5 + 1?", "answer": 7},
        {"question": "Write a poem."},
    ]
    settings = DataSettings(
        train={"mine": {"file": jsonl(tmp_path / "train.jsonl", *rows, *extra)}},
        test={
            "exam": {
                "file": jsonl(tmp_path / "test.jsonl", *rows[:2], {"question": "Why?"}),
                "problems": 1,
            }
        },
        validation_problems=3,
        held_out_problems=4,
    )
    assert curate(settings, tmp_path) == {
        "train": 11,
        "validation": 3,
        "test/exam": 1,
        "test/held_out": 4,
        "dropped/no_answer": 1,
        "dropped/duplicate": 1,
        "dropped/conflicting_answers": 2,
        "dropped/in_test_set": 2,
        "not_chosen": 1,
    }
    train = read_split(tmp_path, "train")
    everything = [train, read_split(tmp_path, "validation"), *read_benchmarks(tmp_path).values()]
    assert len({p.id for split in everything for p in split}) == 19
    assert Problem("Write a poem.", domain="mine", source="mine") in train
    dropped = read_table(tmp_path / DROPPED, Dropped)
    disputed = [row for row in dropped if row.reason == "conflicting_answers"]
    assert len(dropped) == 6
    assert {(row.place.rpartition(" ")[2], row.answer) for row in disputed} == {
        ("6", "6"),
        ("22", "7"),
    }


def test_setting_aside_too_much_is_refused(tmp_path):
    settings = DataSettings(
        train={"a": {"generator": "arithmetic", "problems": 5}}, held_out_problems=5
    )
    with pytest.raises(ReflectoryError, match="too few"):
        curate(settings, tmp_path)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("1.5 + 2", "15 + 2"),
        ("1 - 2", "1 + 2"),
        ("sum 1, 2", "sum 12"),
        ("find 5!", "find 5"),
        ("f'(2)", "f(2)"),
    ],
)
def test_different_problems_are_not_merged(one, other):
    assert Problem(one).id != Problem(other).id


def test_tables_keep_their_rows_and_refuse_a_newer_format(tmp_path, monkeypatch):
    path, problems = (
        tmp_path / "[odd]*.parquet",
        [Problem("a\u2028b"), Problem("é", "1", aliases=('"', "ü"))],
    )
    for rows in (problems, []):
        write_table(path, Problem, rows)
        assert read_table(path, Problem) == rows
    monkeypatch.setattr("reflectory.tables.FORMAT", 2)
    write_table(path, Problem, problems)
    with pytest.raises(ReflectoryError, match="has format 2"):
        read_table(path, Problem)


def test_sources_are_curated_together(tmp_path):
    first = [{"question": "A?", "answer": 1}, {"question": "B?"}, {"question": "C?", "answer": "{"}]
    second = [{"question": "A?", "answer": 9}, {"question": "B?", "answer": 2}]
    settings = DataSettings(
        train={
            "first": {"file": jsonl(tmp_path / "first.jsonl", *first)},
            "second": {"file": jsonl(tmp_path / "second.jsonl", *second)},
        },
        test={"exam": {"generator": "arithmetic", "problems": 2}},
    )
    counts = curate(settings, tmp_path)
    assert read_split(tmp_path, "train") == [Problem("B?", "2", domain="second", source="second")]
    assert (counts["dropped/conflicting_answers"], counts["dropped/unreadable_answer"]) == (2, 1)


TESTED = (
    "Janet's ducks lay 16 eggs per day. She eats three for breakfast every morning and sells the "
    "rest at the market for 2 dollars each. How much does she make every day?"
)


@pytest.mark.parametrize(
    ("question", "is_near"),
    [
        (f"Solve this.\n{TESTED} Put your answer in \\boxed{{}}.", True),
        (TESTED.replace("Janet", "Maria").replace("market", "fair"), True),
        (TESTED.upper().replace(" ", "  "), True),
        (TESTED.replace("16", "19"), False),
        ("Janet has 16 ducks and 2 hens. How many birds does she have?", False),
        ("What is 12 + 7? Think step by step.", True),
        ("Problem 3. (5 points) What is 12 + 7? Use at most 3 sentences.", True),
        ("What is 12 - 7?", False),
        ("What is 12 + 7 + 3?", False),
    ],
)
def test_near_duplicates_of_test_problems(question, is_near):
    guard = TestProblems([Problem(TESTED), Problem("What is 12 + 7?")])
    assert (guard.objection_to(Problem(question)) is not None) == is_near


@given(st.text("ab 12+-=._,'\n", max_size=30))
def test_a_question_is_found_whether_or_not_the_text_around_it_is_ascii(tail):
    guard = TestProblems([Problem(question := f"Find x3 if {tail} holds now")])
    assert guard.objection_to(Problem(f"{question} (easy)")) and guard.objection_to(
        Problem(f"{question} (très)")
    )


def test_an_instruction_that_a_whole_benchmark_shares_makes_nothing_a_near_duplicate():
    rules = "Read the question with care, think step by step, and put only the city's name last. "
    guard = TestProblems(
        Problem(f"{rules}Capital of {land}?") for land in ("Peru", "Chad", "Mali", "Cuba", "Iran")
    )
    assert guard.objection_to(Problem(f"{rules}Capital of Spain?")) is None
    assert guard.objection_to(Problem(f"{rules}Capital of Peru? Be brief."))


def test_real_overlaps_are_found_through_added_instructions(public_data, tmp_path):
    def counts(train):
        sources = {"train": {"a": {"file": str(public_data / train)}}}
        test = {"gsm8k": {"file": str(public_data / "gsm8k/test.jsonl")}}
        return curate(DataSettings(**sources, test=test), tmp_path)

    with pytest.raises(ReflectoryError, match="no problem left: 100 dropped as near_test_problem"):
        counts("layouts/verl_gsm8k_val.jsonl")
    assert counts("gsm8k/train.jsonl")["train"] >= 7470


def test_sources_carry_their_weights_domains_and_graders(tmp_path):
    rows = [{"q": "Capital of Peru?", "a": "Lima", "topic": "places"}]
    file = jsonl(tmp_path / "part-1.jsonl", *rows).replace("-1", "-*")
    train = {
        "quiz": {"file": file, "weight": 3, "grader": "f1", "columns": {"domain": "topic"}},
        "sums": {"generator": "arithmetic", "problems": 1, "weight": 1, "domain": "maths"},
    }
    curate(
        DataSettings(train=train, test={"t": {"generator": "arithmetic", "problems": 1}}), tmp_path
    )
    found = {(p.source, p.domain, p.weight, p.grader) for p in read_split(tmp_path, "train")}
    assert found == {("quiz", "places", 3, '{"name":"f1"}'), ("sums", "maths", 1, "")}
