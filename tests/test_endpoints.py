"""Hosted models: a stand-in for the faults, and a real server."""

import subprocess
import sys
import threading
import time
from contextlib import suppress
from email.utils import formatdate

import httpx
import pytest
import tiny
from pydantic import ValidationError
from stand_in import completion, question_of, serving
from workspaces import free_port, wait_until

from reflectory import endpoints
from reflectory.endpoints import Endpoint, Reply
from reflectory.engine.loading import save_model
from reflectory.errors import ReflectoryError
from reflectory.mining.skills import Skills, read_skills
from reflectory.mining.traces import Trace, read_attempts
from reflectory.tasks.grading.graders import Grade, Grader
from reflectory.tasks.problems import Problem

KEY = "made-up-key-for-this-test"


@pytest.fixture(autouse=True)
def quick_and_apart(monkeypatch, tmp_path):
    monkeypatch.setenv(endpoints.REPLIES, str(tmp_path / "replies"))
    monkeypatch.setattr(endpoints, "FIRST_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(endpoints, "_WORKING", set())


def test_replies_keep_their_order_and_concurrency_is_bounded():
    active, seen, lock = set(), [], threading.Lock()

    def answer(request):
        with lock:
            active.add(request)
            seen.append(len(active))
        time.sleep(0.1)
        active.remove(request)
        return completion(question_of(request) * 2)

    with serving(answer) as url:
        replies = Endpoint(url=url, name="m", concurrency=3).write(list("abcdefghi"))
    assert [reply.text for reply in replies] == [letter * 2 for letter in "abcdefghi"]
    assert max(seen) == 3


@pytest.mark.parametrize(
    "fault",
    [
        None,
        (500, b"", {}),
        (429, b"", {"Retry-After": "soon"}),
        (200, b"<html>", {}),
        (200, {}, {}),
        completion("", "abort"),
    ],
)
def test_a_passing_fault_is_retried(fault):
    answers = iter([fault, fault, completion("4", "length", reasoning_content="Hm")])
    with serving(lambda _: next(answers)) as url:
        assert Endpoint(url=url, name="m").write(["?"]) == [Reply("<think>Hm</think>4", True, 3)]


@pytest.mark.parametrize("wait", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)])
def test_retry_after_is_honoured(wait):
    times = []

    def answer(_):
        times.append(time.time())
        return completion("") if times[1:] else (429, b"", {"Retry-After": wait()})

    with serving(answer) as url:
        Endpoint(url=url, name="m").write(["?"])
    assert times[1] - times[0] >= 0.99


@pytest.mark.parametrize(
    ("fault", "requests", "cause"),
    [
        ((404, b"no such model", {}), 1, "refused.*404.*no such model"),
        ((400, b"unknown field", {}), 1, "refused.*400.*unknown field"),
        ((503, b"busy", {}), 3, "failed 3 times.*busy"),
        ((429, b"", {"Retry-After": 86400}), 1, "wait of 86,400 seconds"),
        ((200, b" " * 8_000_001, {}), 1, "over 8,000,000 bytes"),
    ],
    ids=["refused", "malformed", "busy", "quota", "huge"],
)
def test_a_lasting_fault_ends_with_its_cause(fault, requests, cause):
    seen = []
    with (
        serving(lambda r: seen.append(r) or fault) as url,
        pytest.raises(ReflectoryError, match=cause),
    ):
        Endpoint(url=url, name="m", retries=2).write(["?"])
    assert len(seen) == requests


def test_one_refused_message_stops_nothing_and_any_word_for_a_normal_end_will_do():
    def answer(request):
        is_long = question_of(request) == "long"
        return (400, b"too long", {}) if is_long else completion("4", "eos_token")

    with serving(answer) as url:
        replies = Endpoint(url=url, name="m", concurrency=1).write(["long", "short"])
    assert replies == [Reply("", True, 0), Reply("4", False, 3)]


def test_an_interrupted_run_pays_for_nothing_twice():
    paid, budget = [], [5]

    def answer(request):
        if len(paid) >= budget[0]:
            return 402, b"out of credit", {}
        paid.append((question_of(request), request.body["seed"]))
        return completion(str(request.body["seed"]))

    with serving(answer) as url:
        endpoint, messages = Endpoint(url=url, name="m"), list("aabbccddeeff")
        with pytest.raises(ReflectoryError, match=r"out of credit.*kept for the next run"):
            endpoint.write(messages, temperature=1)
        budget[0] = 99
        replies = endpoint.write(messages, temperature=1)
    assert len(paid) == len(set(paid)) == len(set(replies)) == 12
    assert endpoint.write(messages[2:], temperature=1) == replies[2:]  # with the server gone


def test_the_key_is_sent_and_appears_nowhere_else(monkeypatch, tmp_path):
    def echo(request):
        assert request.headers["Authorization"] == f"Bearer {KEY}"
        return completion(KEY) if question_of(request) == "fine" else (401, KEY.encode(), {})

    with serving(echo) as url:
        endpoint = Endpoint(url=url, name="m", key_variable="TEST_KEY")
        with pytest.raises(ReflectoryError, match="Set TEST_KEY"):
            endpoint.write(["fine"])
        monkeypatch.setenv("TEST_KEY", KEY)
        assert endpoint.write(["fine"])[0].text == "[key]"
        with pytest.raises(ReflectoryError, match="401") as refusal:
            endpoint.write(["other"])
    [kept] = tmp_path.rglob("*.json")
    assert KEY not in f"{refusal.value} {endpoint!r} {kept.read_text()}"


@pytest.mark.parametrize(
    "wrong",
    [{"key_variable": KEY}, {"url": f"http://me:{KEY}@localhost/v1"}, {"url": "localhost:8000"}],
)
def test_a_key_has_no_place_in_params(wrong):
    with pytest.raises(ValidationError):
        Endpoint(**{"url": "http://localhost/v1", "name": "m", **wrong})


def test_an_endpoint_can_be_the_expert_the_annotator_and_the_judge(tmp_path):
    def answer(request):
        asked = question_of(request)
        return {
            "expert": completion(f"It is {asked}.", "length" if asked == "3" else "stop"),
            "annotator": completion("In problems like this, read the question twice."),
            "judge": completion("They agree. Yes." if "answer: 1" in asked else "No"),
        }[request.body["model"]]

    with serving(answer) as url:
        judge = Grader(name="judge", endpoint={"url": url, "name": "judge"})
        problems = [Problem(n, n, grader=judge.stored) for n in "123"]
        Trace(model={"url": url, "name": "expert"}).run(problems, tiny.InMemory(), tmp_path)
        miner = Skills(kind="skills", traces="t", annotator={"url": url, "name": "annotator"})
        miner.run(tiny.InMemory(t=tmp_path), tmp_path)
    found = [(attempt.correct, attempt.truncated) for attempt in read_attempts(tmp_path)]
    assert found == [(True, False), (False, False), (False, True)]
    assert read_skills(tmp_path)[problems[0].id] == [
        "In problems like this, read the question twice."
    ]
    assert [reference.name for reference in miner.references()] == ["t"]


def test_a_judge_that_gives_no_verdict_is_a_fault():
    with serving(lambda _: completion("Hard to say.")) as url:
        judge = Grader(name="judge", endpoint={"url": url, "name": "m"})
        assert judge.grade([Problem("?", "1")], ["1"]) == [Grade(0, "error")]


@pytest.mark.slow
def test_against_transformers_serve(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    save_model(tiny.model(), folder := tmp_path / "model")
    url = f"http://127.0.0.1:{(port := free_port())}"
    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder]
    server = subprocess.Popen([*serve, "--host", "127.0.0.1", "--port", str(port)])

    def is_up():
        assert server.poll() is None
        with suppress(httpx.RequestError):
            return httpx.get(f"{url}/health").is_success

    hosted = {"url": f"{url}/v1", "name": str(folder), "concurrency": 2}
    trace = Trace(model=hosted, problems=3, samples=2, sampling={"max_new_tokens": 5})
    try:
        wait_until(is_up, pause=0.5)
        trace.run(tiny.PROBLEMS, tiny.InMemory(), tmp_path / "first")
    finally:
        server.kill()
        server.wait()
    attempts = read_attempts(tmp_path / "first")
    assert len(attempts) == 6
    assert any(a.response and a.truncated and a.tokens == 5 for a in attempts)
    trace.run(tiny.PROBLEMS, tiny.InMemory(), tmp_path / "second")
    assert read_attempts(tmp_path / "second") == attempts
