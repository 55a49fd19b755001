"""Hosted models: a stand-in for the faults, and a real server."""

import hashlib
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from pathlib import Path

import httpx
import pytest
import tiny
from stand_in import completion, question_of, serving
from workspaces import free_port, wait_until

from reflectory import endpoints
from reflectory.endpoints import Endpoint, Reply, calling, refusals
from reflectory.engine.loading.pretrained import save_model
from reflectory.errors import ReflectoryError
from reflectory.mining.skills import Analysis, Rejected, Skill, Skills, read_skills
from reflectory.mining.traces import Trace, read_attempts
from reflectory.storage import read_json, write_json
from reflectory.tasks.graders.answers import AnswerJudge
from reflectory.tasks.graders.base import Grade, Response
from reflectory.tasks.problems import Attempt, Problem


@pytest.fixture(autouse=True)
def quick_and_apart(monkeypatch, tmp_path):
    monkeypatch.setenv(endpoints.REPLIES, str(tmp_path / "replies"))
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    calling.REFUSED_FIELDS.clear()
    refusals.refusals_of.cache_clear()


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
        completion("Half of", "insufficient_system_resource"),
        completion("Half of", "a_word_that_nobody_has_used_yet"),
        completion(None),
        completion(" \n"),
        completion("", reasoning_content="Only this."),
        (200, {"error": {"code": 502, "message": "upstream"}}, {}),
        (402, b"limit for this minute", {"Retry-After": 0}),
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
        return completion("4") if times[1:] else (429, b"", {"Retry-After": wait()})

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


NO_CREDIT = 400, {"error": {"message": "Your credit balance is too low."}}, {}


@pytest.mark.parametrize(("credit", "kept"), [(0, 0), (0, 3), (5, 0), (77, 0)])
def test_an_endpoint_that_keeps_refusing_ends_the_stage(credit, kept):
    seen, messages = [], [*map(str, range(80))]

    def answer(request):
        seen.append(request)
        time.sleep(0.01 * (len(seen) > credit + kept))
        return completion("4") if len(seen) <= credit + kept else NO_CREDIT

    with serving(answer) as url:
        endpoint = Endpoint(url=url, name="m", concurrency=1)
        endpoint.write(messages[:kept])
        with pytest.raises(ReflectoryError, match="credit balance is too low"):
            endpoint.write(messages)
    assert len(seen) < credit + kept + 40


@pytest.mark.parametrize("count", [12, 100])
@pytest.mark.parametrize("fault", [NO_CREDIT, completion("")], ids=["refused", "empty"])
def test_so_does_one_that_answers_only_a_few(count, fault):
    with (
        serving(lambda r: fault if int(question_of(r)) % 4 else completion("4")) as url,
        pytest.raises(ReflectoryError, match=r"of the last \d+ messages got no reply"),
    ):
        Endpoint(url=url, name="m").write([*map(str, range(count))])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((403, {"error": {"code": 403, "message": "Input was flagged"}}, {}), "flagged"),
        ((200, {"error": {"code": 400, "message": "Too long"}}, {}), "400.*Too long"),
        (completion(None, refusal="I decline."), "I decline"),
        (completion("Half of", "sensitive"), "sensitive"),
        (completion("Half of", "network_error"), "network_error"),
        (completion(""), "empty"),
    ],
)
def test_one_bad_message_stops_no_run_and_its_fault_is_not_kept(fault, cause):
    answers = {"bad": fault, "good": completion("4")}
    with serving(lambda request: answers[question_of(request)]) as url:
        endpoint = Endpoint(url=url, name="m")
        for _ in range(2):
            refusals.refusals_of.cache_clear()  # as in a new process
            bad, good = endpoint.write(["bad", "good"])
            assert (bad.text, bad.truncated, good.text) == ("", True, "4")
            assert re.search(cause, bad.fault)
        answers["bad"] = completion("5")
        assert endpoint.write(["bad"])[0].text == "5"


@pytest.mark.parametrize("text", ["", "<think>Hm</think>", "Hard to say."])
def test_a_broken_reply_that_is_already_on_disk_is_asked_for_again(text, tmp_path):
    def usable(reply):
        return reply.text != "Hard to say."

    with serving(lambda _: completion("Yes")) as url:
        endpoint = Endpoint(url=url, name="m")
        endpoint.write(["?"])
        [kept] = tmp_path.rglob("*.json")
        write_json(kept, {"text": text, "truncated": False, "tokens": 0})
        assert endpoint.write(["?"], usable=usable)[0].text == read_json(kept)["text"] == "Yes"


def test_a_reply_that_was_kept_under_a_higher_limit_does_not_stand_in_for_a_shorter_one():
    with serving(lambda request: completion(str(request.body["max_tokens"]))) as url:
        for limit in (4096, 2048):
            [reply] = Endpoint(url=url, name="m").write(["?"], max_tokens=limit)
            assert reply.text == str(limit)


def test_replies_that_the_release_kept_are_still_found():
    body = (
        '{"max_tokens": 9, "messages": [{"content": "?", "role": "user"}], "model": "m", '
        '"temperature": 0, "top_p": 1.0}'
    )
    with serving(lambda _: NO_CREDIT) as url:
        name = hashlib.sha256(repr((url, body, None)).encode()).hexdigest()
        path = Path(os.environ[endpoints.REPLIES], name[:2], f"{name}.json")
        write_json(path, {"text": "Add.</think>4", "truncated": False, "tokens": 3})
        found = Endpoint(url=url, name="m").write(["?"], max_tokens=9, temperature=0, top_p=1.0)
    assert found == [Reply("<think>Add.</think>4", False, 3)]


@pytest.mark.parametrize(
    "answer",
    [
        completion("Add.</think>4", "end_turn"),
        completion("4", None, reasoning="Add."),
        completion(
            [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Add."}]},
                {"type": "text", "text": "4"},
            ]
        ),
    ],
)
def test_reasoning_is_marked_alike_however_it_is_sent(answer):
    with serving(lambda _: answer) as url:
        [reply] = Endpoint(url=url, name="m", retries=0).write(["?"])
    assert reply == Reply("<think>Add.</think>4", False, 3)


@pytest.mark.parametrize(
    ("unknown", "complaint"),
    [
        ({"max_tokens"}, "'{}' is not supported. Use 'max_completion_tokens' instead."),
        ({"top_p"}, "`temperature` and `{}` cannot both be specified."),
        ({"seed", "top_k", "min_p", "repetition_penalty"}, 'Unknown name "{}".'),
        ({"seed", "top_k"}, "Bad request."),
    ],
)
def test_a_default_field_gives_way_to_a_server_that_refuses_it(unknown, complaint):
    def answer(request):
        sent.append(request.body)
        if wrong := sorted(unknown & request.body.keys()):
            return 400, {"error": {"message": complaint.format(wrong[0])}}, {}
        return completion(str(len(sent)))

    sent = []
    with serving(answer) as url:
        endpoint = Endpoint(url=url, name="m", concurrency=1)
        replies = endpoint.write(list("aaa"), max_tokens=9, temperature=0.7, top_p=1.0)
    assert [int(reply.text) for reply in replies] == [len(sent) - 2, len(sent) - 1, len(sent)]
    assert sent[0]["top_k"] == -1 and sent[0]["top_p"] == 1 and "seed" in sent[0]
    assert sent[-1]["temperature"] == 0.7
    assert sent[-1].get("max_completion_tokens", sent[-1].get("max_tokens")) == 9


@pytest.mark.parametrize("field", ["top_p", "temperature", "max_tokens", "top_k"])
def test_a_field_that_changes_the_replies_never_gives_way(field):
    def answer(request):
        return (400, f"Bad {field}.".encode(), {}) if field in request.body else completion("4")

    with serving(answer) as url, pytest.raises(ReflectoryError, match=f"Bad {field}"):
        endpoint = Endpoint(url=url, name="m", extra={"top_k": 20})
        endpoint.write(["?"], max_tokens=9, temperature=0.7, top_p=0.9)


@pytest.mark.parametrize("has_parser", [True, False])
@pytest.mark.parametrize("thinks_for", [1000, 99_000])
def test_an_annotator_gets_room_to_think_and_its_reasoning_is_never_a_skill(has_parser, thinks_for):
    thought = "The user wants one sentence about the method. It added the parts."
    skill = "In problems like this, read the question twice."

    def answer(request):
        if request.body["max_tokens"] > thinks_for:
            whole = completion(skill, reasoning=thought), completion(f"{thought}</think>{skill}")
            return whole[not has_parser]
        cut = completion(None, "length", reasoning=thought), completion(thought, "length")
        return cut[not has_parser]

    episodes = [Attempt("id", "Why?", "1", "It is 1.", True, False, 3)]
    with serving(answer) as url:
        [found] = Analysis().write_skills(Endpoint(url=url, name="m"), episodes, 0)
    if thinks_for > 1000:
        assert found == Rejected("malformed")
    else:  # also with the server gone
        again = Analysis().write_skills(Endpoint(url=url, name="m", retries=0), episodes, 0)
        assert [found] == again == [Skill("id", True, skill)]


def test_a_judge_that_thinks_in_private_and_takes_no_temperature_gives_its_verdict():
    def answer(request):
        if "temperature" in request.body:
            return 400, {"error": {"message": "'temperature' does not support 0."}}, {}
        if request.body["max_tokens"] < 2000:
            return 200, {"choices": [{"message": {"content": ""}, "finish_reason": "length"}]}, {}
        return completion("Yes")

    with serving(answer) as url:
        judge = AnswerJudge(endpoint={"url": url, "name": "m"})
        assert judge([Response(Problem("?", "1"), "1")]) == [Grade(1)]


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


def test_a_long_retry_after_is_waited_for_by_every_thread_until_the_run_stops():
    seen, all_asked = [], threading.Barrier(3, timeout=30)

    def answer(request):
        seen.append(question_of(request))
        all_asked.wait()  # or a slow thread would wait before its first request
        if question_of(request) == "limited":
            return 429, b"", {"Retry-After": 300}
        time.sleep(0.3)
        return (404, b"gone", {}) if question_of(request) == "fatal" else (503, b"", {})

    with serving(answer) as url, pytest.raises(ReflectoryError, match="gone"):
        Endpoint(url=url, name="m").write(["fatal", "busy", "limited"])
    assert sorted(seen) == ["busy", "fatal", "limited"]


def test_the_client_is_imported_only_when_an_endpoint_is_asked():
    code = "import sys, reflectory.endpoints; sys.exit('openai' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


# No reply is searched for these, and no complaint can show them.


def test_an_endpoint_can_be_the_expert_the_annotator_and_the_judge(tmp_path):
    def answer(request):
        asked = question_of(request)
        return {
            "expert": completion(f"It is {asked}.", "length" if asked == "3" else "stop"),
            "annotator": completion("In problems like this, read the question twice."),
            "judge": completion("They agree. Yes." if "answer: 1" in asked else "No"),
        }[request.body["model"]]

    with serving(answer) as url:
        judge = AnswerJudge(endpoint={"url": url, "name": "judge"})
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
        judge = AnswerJudge(endpoint={"url": url, "name": "m"})
        assert judge([Response(Problem("?", "1"), "1")]) == [Grade(0, "error")]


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
