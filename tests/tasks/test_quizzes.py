import json
from collections import Counter

import pytest
from pydantic import ValidationError

from reflectory import load_problems
from reflectory.errors import ReflectoryError
from reflectory.tables import read_table
from reflectory.tasks.data.curation import DROPPED, Dropped, curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.sources import Source
from reflectory.tasks.data.splits import read_benchmarks, read_split
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.synthetic.arithmetic import NAMES, THINGS

TEAMS = ["red", "blue", "green"]
ROWS = [
    {"question": f"{name} {thing}?", "answer": TEAMS[(n + t) % 3]}
    for n, name in enumerate(NAMES[:8])
    for t, thing in enumerate(THINGS[:8])
]


def quiz(**options):
    return {"grader": "exact", "environment": {"name": "quiz", "options": options}}


def asked(quizzes):
    return [turn["question"] for one in quizzes for turn in json.loads(one.row)["turns"]]


def play(problem, replies):
    session = Session(problem)
    return [session.step(reply) for reply in replies]


def curated(tmp_path, train, test, options, **keys):
    sources = {}
    for name, rows in {"train": train, "test": test}.items():
        (path := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        sources[name] = {"tickets": {"file": str(path), **options}}
    curate(DataSettings(**sources, **keys), tmp_path)
    splits = [read_split(tmp_path, name) for name in ("train", "validation")]
    return *splits, read_benchmarks(tmp_path)["tickets"]


def test_the_demonstration_earns_the_reward_and_is_what_the_environment_says():
    for problem in load_problems(ROWS, **quiz(questions=4, review=True)):
        steps = play(problem, problem.dialogue[::2])
        assert [step.observation for step in steps] == [*problem.dialogue[1::2]]
        assert [(step.done, step.reward) for step in steps] == [(False, 0)] * 3 + [(True, 1)]


@pytest.mark.parametrize("slip", range(4))
def test_one_wrong_reply_loses_the_reward_and_nothing_tells_which_before_the_end(slip):
    problem = load_problems(ROWS, **quiz(questions=4))[0]
    replies = [f"{right.title()}." for right in problem.dialogue[::2]]
    assert play(problem, replies)[-1].reward == 1
    replies[slip] = "pink"
    steps = play(problem, replies)
    assert [step.observation for step in steps] == [*asked([problem])[1:], ""]
    assert steps[-1].done and steps[-1].reward == 0


def test_the_review_pairs_each_question_with_its_own_answer():
    problem, right = load_problems(ROWS, **quiz(review=True))[0], {r["question"]: r for r in ROWS}
    _, *lines = problem.dialogue[-1].splitlines()
    assert lines[1::4] == asked([problem])
    assert lines[3::4] == [right[question]["answer"] for question in lines[1::4]]


def test_no_question_is_in_two_quizzes_and_a_test_question_is_in_no_other_split(tmp_path):
    splits = curated(tmp_path, ROWS, ROWS[:12], quiz(questions=4), validation_problems=9)
    assert [*map(len, splits)] == [10, 2, 3]
    assert max(Counter(question for split in splits for question in asked(split)).values()) == 1


def test_only_training_quizzes_are_open_book(tmp_path):
    options = quiz(questions=4, open_book=0.25)
    train, *others = curated(tmp_path, ROWS[16:], ROWS[:16], options, validation_problems=16)
    assert Counter(one.domain for one in train) == {"tickets": 6, "open_book": 2}
    for one in train + [problem for split in others for problem in split]:
        is_open = one in train and one.domain == "open_book"
        assert (f"{asked([one])[-1]}\n{one.dialogue[-2]}" in one.question) == is_open


def test_balanced_labels_do_not_take_turns():
    quizzes = load_problems(ROWS, per_answer=20, **quiz(questions=3))
    assert any(len({*one.dialogue[::2]}) < 3 for one in quizzes)


def test_rows_that_cannot_be_asked_are_dropped_with_a_reason(tmp_path):
    odd = [{"question": "Who knows?"}, {"system": "Be kind.", "question": "Why?", "answer": "red"}]
    train, *_ = curated(tmp_path, ROWS[8:] + odd, ROWS[:8], quiz(questions=4))
    assert [row.reason for row in read_table(tmp_path / DROPPED, Dropped)] == [
        "no_quiz_question"
    ] * 2
    assert len(train) == 14


def test_too_few_questions_for_one_quiz_are_refused(tmp_path):
    with pytest.raises(ReflectoryError, match=r"takes 5 problems .* validation split has only 3"):
        curated(tmp_path, ROWS[8:], ROWS[:8], quiz(), validation_problems=3)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (quiz(questions=11), "needs as many `max_turns`"),
        (quiz() | {"grader": "code"}, "compares answers"),
        (quiz() | {"file": None}, "file"),
    ],
)
def test_a_quiz_that_could_not_be_played_is_refused(keys, cause):
    with pytest.raises(ValidationError, match=cause):
        Source(**{"file": "tickets.csv"} | keys)
