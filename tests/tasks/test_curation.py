import json
import re

import pytest

from reflectory.errors import ReflectoryError
from reflectory.tables import read_table, write_table
from reflectory.tasks.arithmetic import TEST_ONLY_TEMPLATES, TRAINING_TEMPLATES, generate_problems
from reflectory.tasks.curation import DataSettings, curate, read_benchmarks, read_split
from reflectory.tasks.grading import is_correct
from reflectory.tasks.problems import Problem
from reflectory.tasks.readers import read_problems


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
        assert is_correct(problem.answer, problem.solution)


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
    }
    train = read_split(tmp_path, "train")
    everything = [train, read_split(tmp_path, "validation"), *read_benchmarks(tmp_path).values()]
    assert len({p.id for split in everything for p in split}) == 19
    assert Problem("Write a poem.", domain="mine") in train
    assert len(json.loads((tmp_path / "curation.json").read_text())["dropped"]) == 6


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


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ('{"question": "Q", "answer": 27.0}', "27"),
        ('{"question": "Q", "answer": 100}', "100"),
        ('{"question": "Q", "answer": 0}', "0"),
        ('{"Input": "Q", "Target": 1e-7}', "0.0000001"),
        ('\ufeff{"question": "Q", "answer": "007"}\r\n\r\n', "007"),
        ('{"question": "Q", "answer": "Add.\\n#### 2,125"}', "2125"),
        ('{"question": "Q", "answer": "1,-2"}', "1,-2"),
        ('{"problem": "Q", "solution": "So \\\\boxed{\\\\frac{1}{2}}."}', r"\frac{1}{2}"),
        ('{"question": "Q"}', None),
    ],
)
def test_answers_are_read_as_written(line, answer, tmp_path):
    (tmp_path / "f").write_text(line)
    [problem] = read_problems(tmp_path / "f")
    assert (problem.question, problem.answer) == ("Q", answer)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"question": "Q"}\n{"question": ', "line 2 is not valid JSON"),
        (b'{"text": "Q"}', "line 1 has no question.*fields are: text"),
        (b'["Q"]', "not a JSON object"),
        (b'{"question": "Q", "answer": [1]}', "'answer' must be text or a number"),
        (b'{"question": "Q", "answer": NaN}', "'answer' must be text or a number"),
        (b'{"question": "caf\xe9"}', "not UTF-8"),
        (b'{"question": "\\ud800"}', "surrogate"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="nested"),
        pytest.param(b"x" * 1_000_001, "longer than", id="long"),
        (b"\n", "holds no problems"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(content, cause, tmp_path):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(ReflectoryError, match=cause):
        read_problems(tmp_path / "f")


def test_tables_keep_their_rows_and_refuse_a_newer_format(tmp_path, monkeypatch):
    path, problems = tmp_path / "[odd]*.parquet", [Problem("a\u2028b"), Problem("é", "1")]
    for rows in (problems, []):
        write_table(path, Problem, rows)
        assert read_table(path, Problem) == rows
    monkeypatch.setattr("reflectory.tables.FORMAT", 2)
    write_table(path, Problem, problems)
    with pytest.raises(ReflectoryError, match="has format 2"):
        read_table(path, Problem)


def test_gsm8k_reads_whole(public_data):
    problems = read_problems(public_data / "gsm8k/test.jsonl")
    assert (len(problems), problems[146].answer, problems[489].answer) == (1319, "2125", "-10")
    assert all(is_correct(problem.answer, problem.solution) for problem in problems)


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
    assert read_split(tmp_path, "train") == [Problem("B?", "2", domain="second")]
    assert (counts["dropped/conflicting_answers"], counts["dropped/unreadable_answer"]) == (2, 1)


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"answer": "0,125"}, "0,125"),
        ({"answer": "", "target": "4"}, "4"),
        ({"solution": "2 + 2 = 4\n#### 4"}, "4"),
    ],
)
def test_an_answer_is_neither_lost_nor_changed(row, answer, tmp_path):
    jsonl(tmp_path / "one.jsonl", {"question": "A?", **row})
    assert read_problems(tmp_path / "one.jsonl")[0].answer == answer
