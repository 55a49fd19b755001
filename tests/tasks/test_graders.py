"""The graders that a source can name, and their time limits."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from workspaces import wait_until

from reflectory.endpoints import Reply
from reflectory.errors import ReflectoryError
from reflectory.tasks import gym
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.splits import read_benchmarks, read_split
from reflectory.tasks.graders.answers import ALGEBRA
from reflectory.tasks.graders.base import Grade
from reflectory.tasks.graders.dispatch import AnyGrader, grade
from reflectory.tasks.grading.faults import GRADING_FAULTS
from reflectory.tasks.grading.judge import verdict_of
from reflectory.tasks.problems import Problem
from reflectory.tasks.worker import Worker, worker_for
from reflectory.workspace.config.params import parse

CHOICE = "Which is a fruit?\nA. Leek\nB. Pear\nC. Kale"


def graded(grader, answer, response, **problem):
    stored = parse(AnyGrader, grader).stored
    return grade([Problem(CHOICE, answer, grader=stored, **problem)], [response])[0]


@pytest.mark.parametrize(
    ("grader", "answer", "response", "score"),
    [
        ("choice", "B", "A leek is no fruit. The answer is (B).", 1),
        ("choice", "B", "**B. Pear**", 1),
        ("choice", "B", "The answer is pear.", 1),
        ("choice", "A", "A pear is a fruit, so the answer is B", 0),
        ("choice", "B", "The answer is A or B.", 0),
        ("exact", "The Beatles", "It took a while. The answer is beatles!", 1),
        ("exact", "Paris", "The answer is not Paris.", 0),
        ("exact", "C++", "C", 0),
        ("exact", "0.5", "1/2", 0),
        ("f1", "Barack Hussein Obama", "<answer>Barack Obama</answer>", 0.8),
        ("f1", "Obama", "<think>Obama</think>Lincoln", 0),
        ("numeric", "100", "About 101", 0),
        ({"name": "numeric", "tolerance": 0.02}, "100", "About 101", 1),
        ({"name": "numeric", "tolerance": 0.02}, "100", "About 103", 0),
        ("math", "C", r"\boxed{2C - C}", 1),
    ],
)
def test_built_in_graders(grader, answer, response, score):
    assert graded(grader, answer, response) == Grade(score)


def test_any_alias_will_do():
    assert graded("exact", "New York", "NYC", aliases=("Big Apple", "NYC")) == Grade(1)


def test_a_tower_of_powers_is_timed_out_and_counted_off_the_main_thread():
    assert graded("math", "x", r"\boxed{2x - x}") == Grade(1)  # which starts the worker
    before, started = GRADING_FAULTS["timeouts"], time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(
            graded, {"timeout_seconds": 0.5}, "x", r"\boxed{5^{5^{5^{5^5}}}}"
        ).result()
    assert (found, GRADING_FAULTS["timeouts"]) == (Grade(0, "timeout"), before + 1)
    assert time.monotonic() - started < 5
    assert graded("math", "x", r"\boxed{3x - 2x}") == Grade(1)


def test_a_reply_is_never_run_as_code(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for response in (code, rf"\boxed{{{code}}}", f"The answer is ${code}$"):
        assert graded("math", "x + 1", response).score == 0
    assert not (tmp_path / "ran").exists()


OWN = """
import os, signal

def check(final_answer, row):
    print("noise")
    if final_answer == "hang":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        while True: pass
    if final_answer == "die":
        os._exit(3)
    return {"half": row["part"], "full": True, "many": 7, "nothing": None}[final_answer]

def misspelt(respons): ...
"""


def test_a_users_function_can_neither_hang_nor_crash_a_run(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    grader = {"function": f"{tmp_path}/own.py:check", "timeout_seconds": 0.5}
    expected = {
        "hang": Grade(0, "timeout"),
        "half": Grade(0.5),
        **dict.fromkeys(["die", "raise", "nothing"], Grade(0, "error")),
        "many": Grade(7),
        "full": Grade(1),
    }
    for word, outcome in expected.items():
        assert graded(grader, "", f"The answer is {word}.", row='{"part": 0.5}') == outcome


def test_a_time_out_also_ends_what_the_function_started(tmp_path):
    (tmp_path / "own.py").write_text(
        "import pathlib, subprocess\n"
        "def check(response):\n"
        "    child = subprocess.Popen(['sleep', '60'])\n"
        "    pathlib.Path(response).write_text(str(child.pid))\n"
        "    child.wait()"
    )
    grader = {"function": f"{tmp_path}/own.py:check", "timeout_seconds": 1}
    assert graded(grader, "", str(tmp_path / "pid")) == Grade(0, "timeout")
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE, seconds=10)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("own.py:misspelt", "Did you mean 'response'"),
        ("own.py:gone", "no function 'gone'"),
        ("gone.py:f", "No such file"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused(target, cause, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    with pytest.raises(ReflectoryError, match=cause):
        graded(f"{tmp_path}/{target}", "1", "1")


def test_a_reasoning_gym_task_is_curated_and_scores_its_own_way(tmp_path):
    pytest.importorskip("reasoning_gym")
    source = {"reasoning_gym": "word_ladder", "problems": 6, "options": {"max_word_length": 4}}
    counts = curate(DataSettings(train={"g": source}, test={"g": source}), tmp_path)
    assert counts == {"train": 6, "validation": 0, "test/g": 6}
    problems = read_split(tmp_path, "train") + read_benchmarks(tmp_path)["g"]
    assert set(grade(problems, [f"<answer>{p.answer}</answer>" for p in problems])) == {Grade(1)}
    assert max(found.score for found in grade(problems, ["COLD,WARM"] * 12)) < 0.5


def test_reasoning_gym_mistakes_are_named_and_no_task_runs_a_reply(tmp_path):
    tasks = pytest.importorskip("reasoning_gym.factory").DATASETS
    from reflectory.tasks.grading.gym_scoring import score

    with pytest.raises(ReflectoryError, match="Did you mean 'chain_sum'"):
        gym.generate("chainsum", {}, 1, 0, False)
    with pytest.raises(ReflectoryError, match="Did you mean 'max_terms'"):
        gym.generate("chain_sum", {"max_term": 3}, 1, 0, False)
    for name in ("countdown", "n_queens", "polynomial_multiplication"):
        assert name in tasks
        with pytest.raises(ReflectoryError, match="running it as code"):
            score("1", {"task": name, "options": {}})
    [entry] = gym.generate("propositional_logic", {}, 1, 0, False)
    assert score(f"open({str(tmp_path / 'ran')!r}, 'w')", json.loads(entry.row)) < 1
    assert not (tmp_path / "ran").exists()


def test_algebra_is_not_timed_out_by_waiting_for_a_busy_machine():
    assert graded("math", "y", r"\boxed{2y - y}") == Grade(1)
    worker = worker_for(ALGEBRA, only_computes=True)._process
    worker.send_signal(signal.SIGSTOP)
    threading.Timer(2, worker.send_signal, [signal.SIGCONT]).start()
    assert graded({"timeout_seconds": 0.5}, "y", r"\boxed{4y - 3y}") == Grade(1)


def test_the_first_call_of_algebra_does_not_pay_for_loading_it():
    fresh = Worker(ALGEBRA, only_computes=True)
    assert fresh.call(0.3, answer="2 z", given="z + z") is True
    fresh.stop()


@pytest.mark.parametrize(
    ("sum_", "expected"),
    [
        ("0.7 + 0.2 + 0.1", Grade(1)),
        ("sum([1 / 9] * 9)", Grade(1)),
        ("0.3 - 0.2 - 0.1", Grade(0)),
        ("0.999", Grade(0.999)),
        ("1.001", Grade(1.001)),
    ],
)
def test_a_score_that_is_off_only_by_rounding_is_whole(sum_, expected, tmp_path):
    (tmp_path / "own.py").write_text(f"def check(response): return {sum_}")
    assert graded(f"{tmp_path}/own.py:check", "", "x") == expected


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("Yes.", True),
        ("**NO**", False),
        ("Yes, it gives 12. But the reference is 15, so no.", False),
        ("No errors here.\nVerdict: yes", True),
        ('<think>no?</think>{"agrees": "yes"}', True),
        ("Yes, it gives 12, but the reference is 15, so it does not agree.", None),
        ("No errors: the reply agrees with the reference.", None),
        *(
            (text, None)
            for text in ("yes or no", "yes/no", "I cannot say yes", "It is not no.", "")
        ),
    ],
)
def test_a_judges_verdict_is_its_last_word_standing_alone(text, verdict):
    assert verdict_of(Reply(text, False, 9)) is verdict
    assert verdict_of(Reply(text, True, 9)) is None


def test_a_relative_path_follows_a_change_of_folder(tmp_path, monkeypatch):
    worker = Worker("rules.py:where")
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "rules.py").write_text(f"def where():\n    return '{name}'\n")
        monkeypatch.chdir(tmp_path / name)
        assert worker.call(30) == name
    worker.stop()
