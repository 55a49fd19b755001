"""Files of texts and their labels, as people bring them for classification."""

import csv
import json
import re
from collections import Counter
from functools import partial

import manual
import pytest

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import Ending
from reflectory.mining.golden_negatives import GoldenNegatives
from reflectory.mining.skills import Analysis, Skill
from reflectory.mining.traces import ATTEMPTS
from reflectory.runs.problems import load_problems
from reflectory.tables import write_table
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.splits import read_benchmarks, read_split
from reflectory.tasks.graders.answers import AnswerGrader
from reflectory.tasks.graders.base import Response
from reflectory.tasks.labels import are_labels, solved_by_labels
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.reading.files import DataFiles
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


def test_bare_answers_beside_a_source_of_labels_are_no_solutions():
    labelled = [Problem(*row, source="a") for row in tickets({"spam": 9, "bill": 9})]
    sums = [Problem(f"{n} * 7?", str(n * 7), source="b") for n in range(4)]
    assert [p.question for p in solved_by_labels(sums + labelled)] == [p.question for p in labelled]


def test_results_of_calculations_and_free_answers_are_no_labels():
    assert not are_labels(p.answer for p in generate_problems(2000, 0, for_test=False))
    assert not are_labels(["Lima", "Oslo", "Rome", "Oslo"])
    assert not are_labels(["0.5", "1/3", "12"] * 5)


def read(path, **keys):
    return [(entry.question, entry.answer) for entry in DataFiles(file=path, **keys).entries()]


@pytest.mark.parametrize(
    "header",
    [
        ("text", "category"),
        ("Sentence", "Class"),
        ("utterance", "intent"),
        ("query", "intent"),
        ("message", "label"),
    ],
)
@pytest.mark.parametrize(
    "labels",
    [
        ("Refund_not_showing_up", "reverted_card_payment?"),
        ("question", "answer"),
        ("card", "card arrival"),
        ("yes", "no"),
        ("true", "false"),
        "01",
        "AB",
        ("退款", "возврат"),
    ],
)
def test_the_usual_columns_of_texts_and_labels_need_no_setting(header, labels, tmp_path):
    rows = [*zip(["hello", "Is this category right?", "card", "退款"], [*labels] * 2, strict=True)]
    assert read(table(tmp_path / "a.csv", header, *rows)) == rows
    assert read(table(tmp_path / "b.csv", header[::-1], *(row[::-1] for row in rows))) == rows
    (tmp_path / "c").write_text(
        "\n".join(json.dumps(dict(zip(header, r, strict=True))) for r in rows)
    )
    assert read(str(tmp_path / "c")) == rows


def test_the_name_of_a_class_comes_before_its_number(tmp_path, capsys):
    rows = ("Win now", "true", "spam"), ("See you", "false", "ham")
    file = table(tmp_path / "a.csv", ("text", "label", "label_text"), *rows)
    assert read(file) == [("Win now", "spam"), ("See you", "ham")]
    notes = capsys.readouterr().err
    assert "'label_text' is read as each row's answer" in notes and "verdict" not in notes
    assert read(file, columns={"answer": "label"}) == [("Win now", "true"), ("See you", "false")]


@pytest.mark.parametrize(
    ("header", "row", "answer"),
    [
        (("question", "category"), ("Write a poem.", "verse"), None),
        (("question", "answer", "intent"), ("Where is it?", "post", "card_arrival"), "post"),
        (("text", "answer", "category"), ("What is 2+3?", "5", "sums"), "5"),
        (("content", "solution", "topic"), ("What is 2+3?", r"It is \boxed{5}.", "sums"), "5"),
        (("instruction", "intent", "response"), ("Cancel it.", "cancel", "I have done so."), None),
    ],
)
def test_a_tag_beside_a_question_is_no_label(header, row, answer, tmp_path):
    assert read(table(tmp_path / "a.csv", header, row)) == [(row[0], answer)]


def test_the_share_of_the_commonest_label_is_told(tmp_path, capsys):
    read(table(tmp_path / "a.csv", ("text", "label"), *tickets({"ham": 18, "spam": 2})))
    assert "2 labels, and always answering 'ham' would be right on 90.0%" in capsys.readouterr().err


def test_per_answer_works_from_python():
    rows = [{"text": text, "label": label} for text, label in tickets({"spam": 50, "bill": 4})]
    assert shares(load_problems(rows, per_answer=6)) == {"spam": 6, "bill": 4}
    assert shares(load_problems(rows, per_answer=6, problems=5)) == {"spam": 3, "bill": 2}


def test_messages_that_differ_in_a_telling_word_are_all_kept(tmp_path):
    def rows(things):
        forms = {
            "I want to {} my {}": "do",
            "I do not want to {} my {}": "undo",
            "Why did you {} my {}?": "ask",
        }
        acts = "cancel", "freeze", "renew"
        return [
            (f.format(a, t), f"{kind} {a}")
            for f, kind in forms.items()
            for a in acts
            for t in things
        ]

    files = [
        {"a": {"file": table(tmp_path / f"{n}.csv", ("text", "label"), *rows(things))}}
        for n, things in enumerate([("card", "order", "loan", "plan"), ("account", "trial")])
    ]
    counts = curate(DataSettings(train=files[0], test=files[1]), tmp_path)
    assert counts == {"train": 36, "validation": 0, "test/a": 18}


def is_right(label, reply, grader):
    problem = Problem("I think this is fraud, and I want a refund.", label)
    return AnswerGrader(name=grader)([Response(problem, reply)])[0].correct


@pytest.mark.parametrize("grader", ["exact", "auto"])
@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        (
            "fraud",
            ["**Fraud**", "Team: fraud", "fraud\n\nThe card was stolen."],
            ["refund\nfraud", "- pin\n- fraud", "fra"],
        ),
        (
            "refund",
            ["refund"],
            ["I think this is fraud, and I want a refund.", "Label: not refund"],
        ),
        (
            "reverted_card_payment?",
            ["reverted card payment", r"reverted\_card\_payment"],
            ["card_payment"],
        ),
        (
            "Paris",
            ["Answer: Paris\nassistant", "The answer is Paris.\ncorrect", "Paris\n\ncheers"],
            ["Answer: Paris\nLyon", "lyon\nParis"],
        ),
        ("get_a_user", ["get_a_user"], ["get_user", "get user"]),
        ("has_key", ["has key"], ["has_the_key"]),
        ("spam", ["Spam."], ["not_spam", "It is not spam", "non-spam"]),
        ("C", ["C", "C."], ["C++", "C#", "C-"]),
        ("👍", ["👍"], ["👎"]),
        ("let me know", ["let me know"], ["let me"]),
        ("धोखा", ["धोखा।"], ["धोखा नहीं"]),
        ("退款", ["退款。"], ["不是退款"]),
        ("1", ["1.", "Label: 1"], ["11", "-1", "1 or 2"]),
    ],
)
def test_a_reply_must_commit_to_the_whole_label(label, right, wrong, grader):
    assert [reply for reply in right + wrong if is_right(label, reply, grader)] == right


def test_the_manuals_table_of_replies_is_true():
    table = manual.PAGES["docs/how-to/routing.md"].partition("| The label |")[2]
    rows = [
        [re.findall("`(.+?)`", cell) for cell in line.split("|")[1:4]]
        for line in table.splitlines()
        if line.startswith("| `")
    ]
    assert rows
    for [label], right, wrong in rows:
        assert [reply for reply in right + wrong if is_right(label, reply, "exact")] == right


def test_banking77s_own_files_are_read_and_no_intent_passes_for_another(public_data):
    if not (file := public_data / "intents/banking77_test.csv").exists():
        pytest.skip(f"there is no {file}")
    counts = Counter(answer for _, answer in read(str(file)))
    assert Counter(counts.values()) == {40: 77}
    assert all(is_right(a, b, "exact") == (a == b) for a in counts for b in counts)


@pytest.mark.parametrize(
    ("label", "advice", "is_kept"),
    [
        ("fraud", "Fraud is the team for lost cards.", False),
        ("lost_card", "choose lost card when it has gone missing.", False),
        ("退款", "遇到这种情况 应该选择 退款团队 处理问题", False),
        ("pin", "keep helping customers with their spinning wheels.", True),
        ("A", "read a message twice before choosing.", True),
    ],
)
def test_a_skill_may_not_name_the_label_in_any_spelling(label, advice, is_kept):
    attempt = Attempt("id", "Q", label, "other", False, False, 1)
    assert isinstance(Analysis().parse(f" {advice}", Ending.STOPPED, attempt), Skill) == is_kept


@pytest.mark.parametrize(
    ("answers", "usual_reply", "keys", "kept"),
    [
        (["pin", "card"] * 3, "cash", {}, 6),
        (["pin", "card"] * 3, "cash", {"needs_working": True}, 0),
        (["pin", "card"] * 3, "It is cash, because the message speaks of coins.", {}, 5),
        (["12", "19", "40", "3", "77", "8"], "5", {}, 0),
    ],
)
def test_bare_labels_are_golden_negatives(answers, usual_reply, keys, kept, tmp_path):
    replies = enumerate(zip(answers, ["4", *[usual_reply] * 5], strict=True))
    wrong = [Attempt(str(n), "Q", answer, said, False, False, 2) for n, (answer, said) in replies]
    write_table(tmp_path / ATTEMPTS, Attempt, wrong)
    mined = GoldenNegatives(kind="golden_negatives", traces="tries", **keys)
    assert mined.run(Resources({"tries": tmp_path}, ChatSettings()), tmp_path)["kept"] == kept


@pytest.mark.parametrize(
    ("wrong", "right", "kept"),
    [
        ([0, 0.4, 0.5], [1], 2),
        ([0, 0.5, 1.2], [1.5], 2),  # a sum, in which a valid but wrong record earns 0.5
        ([-1, 0, 0.5], [1], 2),  # with a penalty beside right and wrong
        ([1, 2, 3], [5], 2),
        ([1, 1, 2], [], 3),
        ([-9, -7, -3], [1], 2),
    ],
)
def test_half_of_the_credit_is_on_the_graders_own_scale(wrong, right, kept, tmp_path):
    tried = [
        Attempt(str(n), "Q", "", "No.", score in right, False, 2, score=score)
        for n, score in enumerate(wrong + right)
    ]
    write_table(tmp_path / ATTEMPTS, Attempt, tried)
    mined = GoldenNegatives(kind="golden_negatives", traces="tries", needs_working=False)
    assert mined.run(Resources({"tries": tmp_path}, ChatSettings()), tmp_path)["kept"] == kept


def test_golden_negatives_say_how_to_keep_bare_answers(tmp_path, capsys):
    write_table(tmp_path / ATTEMPTS, Attempt, [Attempt("id", "Q", "pin", "cash", False, False, 2)])
    resources = Resources({"tries": tmp_path}, ChatSettings())
    mined = partial(GoldenNegatives, kind="golden_negatives", traces="tries")
    assert mined().run(resources, tmp_path)["kept"] == 0
    assert "set `needs_working: false`" in capsys.readouterr().err
    assert mined(needs_working=False).run(resources, tmp_path)["kept"] == 1
