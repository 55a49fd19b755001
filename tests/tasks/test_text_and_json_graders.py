"""The graders of a reply's whole text, and of its JSON."""

import json
import random
import socket
from pathlib import Path

import pytest

from reflectory import ReflectoryError, load_problems
from reflectory.settings import parse
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.graders.base import Grade, Response
from reflectory.tasks.graders.dispatch import AnyGrader, grade
from reflectory.tasks.problems import Problem
from reflectory.workspace.cli.previews import print_grades

ORDER = {"id": 7, "lines": [{"item": "lamp", "count": 2}, {"item": "rug", "count": 1}]}
SCHEMA = {"type": "object", "required": ["id"], "properties": {"id": {"type": "integer"}}}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def grader(settings):
    return parse(AnyGrader, settings, "grader", "The test")


def score(settings, reply, answer="", row=None):
    """Through the stored form, as a stage grades."""
    answer = answer if isinstance(answer, str) else json.dumps(answer)
    problem = Problem("?", answer, grader=grader(settings).stored, row=row and json.dumps(row))
    [found] = grade([problem], [reply])
    assert not found.fault, found.cause
    return found.score


@pytest.mark.parametrize(
    ("reply", "is_valid", "is_bare"),
    [
        ('{"id": 7}', True, True),
        ('<think>{"id": "x"}</think>\n{"id": 7}\n', True, True),
        ('Here [1] it is:\n```json\n{"id": 7}\n```\nDone.', True, False),
        ('{"id": 7} or again {"id":7}', True, False),
        ('{"id": 7} or {"id": 8}', False, False),
        ('{"id": "x", "id": 7}', False, False),
        ('{"outer": {"id": 7}', False, False),
        ('{outer: {"id": 7}}', False, False),
        ('[{"id": 7}]', False, False),
        ('{"id": 7, "more": NaN}', False, False),
        ('{"id": true}', False, False),
        ("{'id': 7}", False, False),
        ("[" * 100_000, False, False),
        ('{"id": ' + "9" * 5000 + "}", False, False),
        ("", False, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_reply_holds_one_whole_value(reply, is_valid, is_bare):
    assert score({"json_schema": SCHEMA}, reply) == is_valid
    assert score({"json_schema": SCHEMA, "bare": True}, reply) == is_bare


def test_a_schema_comes_from_a_file_or_a_column():
    Path("schema.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    by_column = {"name": "json_schema", "column": "shape"}
    for reply, expected in {'{"id": 7}': 1, '{"id": "7"}': 0}.items():
        assert score({"name": "json_schema", "file": "schema.json"}, reply) == expected
        for cell in (SCHEMA, json.dumps(SCHEMA)):
            assert score(by_column, reply, row={"shape": cell}) == expected
    with pytest.raises(ReflectoryError, match="Did you mean 'shapes'"):
        grader(by_column).check([Problem("?", row='{"shapes": {}}')])


def test_formats_count_and_any_json_meets_an_empty_schema():
    dated = {"json_schema": {"type": "string", "format": "date"}}
    assert [score(dated, reply) for reply in ('"2024-02-29"', '"2023-02-29"')] == [1, 0]
    assert score({"json_schema": {"required": ["id"]}}, "[]") == 0
    assert [score({"json_schema": {}}, reply) for reply in ("[1, 2]", "no")] == [1, 0]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "holds no JSON Schema"),
        ({"name": "order", "schema": SCHEMA}, "none of its keys"),
        ({"city": "Oslo"}, "none of its keys"),
    ],
)
def test_a_schema_that_would_check_nothing_is_refused(schema, cause):
    with pytest.raises(ReflectoryError, match=cause):
        grader({"json_schema": schema}).require_usable()


def test_a_schema_downloads_nothing():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/order.json"}
        [found] = grader({"json_schema": schema})([Response(Problem("?"), "{}")])
        assert "which is not within it" in found.cause
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("given", "keys", "expected"),
    [
        (ORDER, {}, 1),
        (ORDER | {"id": 7.0}, {}, 1),
        (ORDER | {"id": "7"}, {}, 4 / 5),
        ({"id": 7}, {}, 2 / 6),
        (ORDER | {"note": "extra"}, {}, 10 / 11),
        (ORDER | {"lines": ORDER["lines"][::-1]}, {}, 1 / 5),
        (ORDER | {"lines": ORDER["lines"][::-1]}, {"ordered": False}, 1),
        (ORDER | {"lines": ORDER["lines"] * 2}, {"ordered": False}, 6 / 8),
        ({"id": 7, "lines": [{"item": "lamp", "count": 1}]}, {"ordered": False}, 2 / 5),
        ({"id": 7, "lines": [{"item": "LAMP", "count": 2}]}, {}, 4 / 8),
        ({"id": 7, "lines": [{"item": "LAMP", "count": 2}]}, {"ignore_case": True}, 6 / 8),
        ({"id": 7, "lines": [None, {"item": "rug", "count": True}]}, {}, 4 / 9),
        ({}, {}, 0),
    ],
)
def test_fields_score_their_f1(given, keys, expected):
    found = score({"name": "json_fields", **keys}, json.dumps(given), ORDER)
    assert found == pytest.approx(expected)


def test_only_the_reference_itself_gets_full_marks():
    draw, fields = random.Random(0), grader("json_fields")

    def value(depth):
        if not depth or draw.random() < 0.3:
            return draw.choice([0, 1, True, None, "", "1", "null", [], {}])
        items = [value(depth - 1) for _ in range(draw.randint(1, 2))]
        return items if draw.random() < 0.5 else dict(zip("0a", items, strict=False))

    def shared(reply, answer):
        return fields([Response(Problem("?", answer), reply)])[0].score

    for _ in range(400):
        ours, theirs = (json.dumps({"k": value(2)}) for _ in range(2))
        assert shared(ours, ours) == 1
        found = shared(ours, theirs)
        assert found == shared(theirs, ours)
        assert (found == 1) == (ours == theirs)


def test_a_list_is_one_reference_for_fields(capsys):
    row = {"question": "Which?", "answer": ["a", "b"], "response": '["a", "c"]'}
    Path("rows.jsonl").write_text(json.dumps(row))
    problems = load_problems("rows.jsonl", grader="json_fields")
    assert grade(problems, [row["response"]]) == [Grade(0.5)]
    print_grades(Path("rows.jsonl"), "json_fields")
    assert json.loads(capsys.readouterr().out) == {"correct": False, "score": 0.5}


@pytest.mark.parametrize(
    ("settings", "reply", "expected"),
    [
        ({"pattern": r"(?i)\bsorry\b"}, "Sorry, no.", 1),
        ({"pattern": "sorry"}, "<think>sorry</think>No.", 0),
        ({"pattern": "sorry", "absent": True}, "No.", 1),
        ({"pattern": r"^\d+$"}, "<think>Hm.</think>\n\n12\n", 1),
        ({"pattern": r"(?s)^<think>.+</think>\s*\S"}, "<think>\nHm.</think>12", 1),
        (
            {"name": "length", "most": 4, "unit": "words"},
            "<think>a b</think>It's a dog - yes.",
            1,
        ),
        ({"name": "length", "most": 4, "unit": "words"}, "我们明天发货。", 0.5),
        ({"name": "length", "most": 4, "unit": "characters"}, "abcde", 0.75),
        ({"name": "length", "most": 4, "unit": "characters"}, "a" * 99, 0),
        ({"name": "length", "least": 4, "unit": "characters"}, "a", 0.25),
    ],
)
def test_patterns_and_lengths(settings, reply, expected):
    assert score(settings, reply) == expected


def test_tokens_are_those_that_the_model_wrote():
    length = grader({"name": "length", "most": 10})
    assert length([Response(Problem("?"), "", tokens=(0,) * 50, length=15)]) == [Grade(0.5)]
    with pytest.raises(ReflectoryError, match="Set its `unit` to words"):
        length([Response(Problem("?"), "text")])


def test_a_pattern_that_backtracks_is_stopped():
    slow = grader({"pattern": r"^(a|aa)+$", "timeout_seconds": 0.1})
    assert slow([Response(Problem("?"), "a" * 99 + "b")]) == [Grade(0, "timeout")]
    slow = grader({"json_schema": {"pattern": r"^(a|aa)+$"}, "timeout_seconds": 0.1})
    assert slow([Response(Problem("?"), f'"{"a" * 99}b"')]) == [Grade(0, "timeout")]


def test_token_f1_reads_the_whole_reply():
    reference = "We will replace it. You need not send it back."
    assert score("token_f1", reference, reference) == 1
    assert score("token_f1", "We will replace it.", reference) == pytest.approx(8 / 14)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pattern": "("}, "no regular expression"),
        ({"pattern": "\bword"}, "backspace"),
        ({"name": "length"}, "set `most`, `least` or both"),
        ({"most": 3}, "without `name: length`"),
        ("json", "there is no grader .json.*json_fields"),
        ({"name": "exact", "weight": 2}, "one of several `rewards`"),
        ({"name": "exact", "function": None, "weight": 2}, "one of several `rewards`"),
        (["exact", "f1"], "name each under `rewards`"),
    ],
)
def test_mistakes_are_named(settings, cause):
    with pytest.raises(ReflectoryError, match=cause):
        grader(settings)


@pytest.mark.parametrize("name", ["records", "support", "tickets"])
def test_generated_solutions_earn_full_marks_and_survive_curation(name):
    problems = load_problems(generator=name, problems=20)
    assert {found.score for found in grade(problems, [p.solution for p in problems])} == {1}
    other = next(p.solution for p in problems if p.solution != problems[0].solution)
    assert grade(problems[:1], [other])[0].score < 1
    source = {"generator": name, "problems": 100}
    counts = curate(DataSettings(train={"a": source}, test={"a": source}), Path("curated"))
    assert min(counts["train"], counts["test/a"]) >= 95
