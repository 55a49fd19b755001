"""A hosted expert's conversations and episodes, on a stand-in server."""

import json
import threading
import time
from dataclasses import replace

import pytest
import tiny
from catalogue import WORLDS, games, world
from families import chat_of, spelt
from pydantic import TypeAdapter
from stand_in import completion, serving

import reflectory
from reflectory import endpoints, load_problems
from reflectory.endpoints import calling, refusals
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.pretrained import save_model
from reflectory.engine.loading.resources import Resources
from reflectory.methods.baselines.sft import Sft
from reflectory.mining import hosted
from reflectory.mining.golden_negatives import GoldenNegatives, read_negatives
from reflectory.mining.skills import read_skills
from reflectory.mining.traces import Trace, read_attempts
from reflectory.mining.writers import answer
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.graders.dispatch import AnyGrader
from reflectory.tasks.messages import split_calls
from reflectory.tasks.problems import Problem

CAPITAL = f"{WORLDS}:capital"


@pytest.fixture(autouse=True)
def apart(monkeypatch, tmp_path):
    monkeypatch.setenv(endpoints.REPLIES, str(tmp_path / "replies"))
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    calling.REFUSED_FIELDS.clear()
    refusals.refusals_of.cache_clear()
    endpoints.PAID_FOR.clear()


def calls(*made, text=None, finish_reason="tool_calls", **more):
    written = [
        {"id": f"own_{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(made)
    ]
    return completion(text, finish_reason, tool_calls=written, **more)


def sums(count=2, **environment):
    rows = [{"question": f"Twice {n} + 1?", "answer": str(2 * n + 2)} for n in range(count)]
    return load_problems(rows, environment={"tools": ["calculator", CAPITAL], **environment})


def expert(request):
    """It calls both tools at once, and for odd numbers forgets to double the sum."""
    messages = request.body["messages"]
    n = int(messages[0]["content"].split()[1])
    if len(messages) == 1:
        sum_ = json.dumps({"expression": f"{2 - n % 2} * ({n} + 1)"})
        made = ("calculator", sum_), ("capital", '{"country": "Peru"}')
        return calls(*made, text="Let me see.", reasoning_content="Use both.")
    return completion(f"The answer is {messages[2]['content']}.", reasoning_content="Done.")


def traced(respond, problems, folder, system=None, endpoint=None, **keys):
    """The attempts, and the requests that the server got."""
    sent = []
    with serving(lambda request: sent.append(request.body) or respond(request)) as url:
        trace = Trace(model={"url": url, "name": "m", **(endpoint or {})}, **keys)
        trace.run(problems, Resources({}, ChatSettings(system=system)), folder)
    return read_attempts(folder), sent


def test_an_expert_plays_with_the_apis_own_tools_and_calls(tmp_path):
    problems = sums()
    (right, wrong), sent = traced(expert, problems, tmp_path, endpoint={"concurrency": 1})
    assert all(body["tools"] == json.loads(problems[0].tools) for body in sent)
    _, own, first, second = sent[2]["messages"]
    assert own["reasoning_content"] == "Use both." and own["content"] == "Let me see."
    assert [call["id"] for call in own["tool_calls"]] == ["own_0", "own_1"]
    assert json.loads(own["tool_calls"][0]["function"]["arguments"]) == {
        "expression": "2 * (0 + 1)"
    }
    assert first == {"role": "tool", "content": "2", "tool_call_id": "own_0"}
    assert second == {"role": "tool", "content": "Lima", "tool_call_id": "own_1"}
    assert (right.correct, wrong.correct, right.ending, right.tokens) == (True, False, "stopped", 6)
    assert right.dialogue[1:] == ("[1] 2\n[2] Lima", "<think>Done.</think>The answer is 2.", "")
    assert Session(problems[0]).step(right.dialogue[0]).observation == right.dialogue[1]
    assert endpoints.PAID_FOR == {"requests": 4, "tokens": 12}


def test_episodes_overlap_within_the_limit_and_a_rerun_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(hosted, "MOST_OPEN", 5)
    active, most, lock = set(), [], threading.Lock()

    def respond(request):
        with lock:
            active.add(request)
            most.append(len(active))
        time.sleep(0.05)
        active.remove(request)
        return expert(request)

    with serving(respond) as url:
        trace = Trace(model={"url": url, "name": "m", "concurrency": 3, "retries": 0}, samples=2)
        trace.run(sums(4), tiny.InMemory(), tmp_path / "first")
    assert (max(most), len(most)) == (3, 16)
    trace.run(sums(4)[1:], tiny.InMemory(), tmp_path / "again")  # with the server gone
    assert read_attempts(tmp_path / "again") == read_attempts(tmp_path / "first")[2:]
    assert endpoints.PAID_FOR["requests"] == 16


def test_another_environment_is_played_in_plain_turns_for_its_own_reward(tmp_path):
    replies = completion("<think>Hm</think>ab")
    [won], sent = traced(lambda _: replies, games()[:1], tmp_path, system="Play.")
    assert (won.correct, won.dialogue[1::2]) == (True, ("total 2", "total 4", "total 6"))
    assert "tools" not in sent[-1]
    assert [(m["role"], m["content"]) for m in sent[1]["messages"]] == [
        ("system", "Play."),
        ("user", won.question),
        ("assistant", "ab"),
        ("user", "total 2"),
    ]


def test_a_sum_of_rewards_sees_the_whole_episode_its_length_and_its_own_reward(tmp_path):
    rewards = {
        "calls": f"{WORLDS}:calls_made",
        "brief": {"name": "length", "most": 5, "weight": 10},
        "world": {"name": "environment", "weight": 100},
    }
    grader = TypeAdapter(AnyGrader).validate_python({"rewards": rewards}).stored
    problems = [replace(problem, grader=grader) for problem in (sums()[0], games()[0])]
    attempts, _ = traced(
        lambda request: expert(request) if "tools" in request.body else completion("ab"),
        problems,
        tmp_path,
    )
    # Each turn takes 3 tokens, and a length's score falls from 1 at 5 tokens to 0 at 10.
    assert [attempt.score for attempt in attempts] == pytest.approx([2 + 8 + 0, 0 + 2 + 100])


ONE_CALL = calls(("calculator", '{"expression": "1+1"}'))


@pytest.mark.parametrize(
    ("environment", "second", "ending", "turns"),
    [
        ({"max_turns": 3}, ONE_CALL, "out_of_turns", 3),
        ({"max_episode_tokens": 15}, ONE_CALL, "context_full", 2),
        ({}, calls(("calculator", '{"expr'), finish_reason="length"), "truncated", 2),
        ({}, (400, b"too long", {}), "truncated", 2),
    ],
)
def test_limits_and_cut_offs_end_an_episode_with_nothing_earned(
    environment, second, ending, turns, tmp_path
):
    def respond(request):
        return second if request.body["messages"][1:] else ONE_CALL

    problems = sums(1, **environment)
    [attempt], _ = traced(respond, problems, tmp_path, sampling={"max_new_tokens": 10})
    assert (attempt.ending, len(attempt.dialogue), attempt.score) == (ending, 2 * turns, 0)
    assert attempt.truncated == (attempt.dialogue[-1] == "") == (ending == "truncated")


def test_the_first_request_keeps_to_a_small_limit_on_the_episode(tmp_path):
    _, [sent] = traced(lambda _: completion("2"), sums(1, max_episode_tokens=7), tmp_path)
    assert sent["max_tokens"] == 7


def test_a_failing_environment_leaves_out_its_own_episode(tmp_path):
    asked = [Problem(q, "", environment=world("Faulty")) for q in ("one", "raises", "two")]
    attempts, _ = traced(lambda _: completion("ab"), asked, tmp_path)
    assert [(a.ending, a.grading_fault) for a in attempts] == [
        ("stopped", None),
        ("environment_failed", "error"),
        ("stopped", None),
    ]


@pytest.mark.parametrize(
    ("first", "results"),
    [
        (calls(("capital", "{Peru"), ("calculator", {"expression": "1+1"})), ["Error", "2"]),
        (calls(("calculator", '{"expression": "1+1"}'), text="calculator(7)"), ["2"]),
        (completion("calculator(1+1)\ncapital(Peru)"), ["2", "Lima"]),
    ],
    ids=["bad arguments", "a call that is also spoken of", "calls as text"],
)
def test_what_is_sent_back_is_valid_whatever_the_model_wrote(first, results, tmp_path):
    def respond(request):
        return completion("2") if request.body["messages"][1:] else first

    [attempt], (_, sent) = traced(respond, sums(1), tmp_path)
    _, own, *answers = sent["messages"]
    assert [message["content"].partition(":")[0] for message in answers] == results
    assert [call["id"] for call in own["tool_calls"]] == [m["tool_call_id"] for m in answers]
    assert all(isinstance(json.loads(c["function"]["arguments"]), dict) for c in own["tool_calls"])
    assert attempt.correct and attempt.invalid_actions == ("Error" in results)


def test_the_key_is_not_kept_in_a_call(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_KEY", key := "made-up-Key-4-this-test")
    reply = calls(("capital", json.dumps({"country": key})))
    [attempt], _ = traced(
        lambda _: reply, sums(1, max_turns=2), tmp_path, endpoint={"key_variable": "TEST_KEY"}
    )
    kept = "".join(file.read_text() for file in (tmp_path / "replies").rglob("*.json"))
    assert "[key]" in kept and key not in kept + attempt.response


def test_a_conversation_is_sent_whole_and_its_reply_may_be_a_call(tmp_path):
    call = {"id": "c1", "function": {"name": "capital", "arguments": {"country": "Chile"}}}
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "Chile and Peru?"},
        {"role": "assistant", "content": "", "tool_calls": [call], "weight": 0},
        {"role": "tool", "content": "Santiago"},
    ]
    problem = Problem.from_messages(messages, tools=[{"name": "capital"}])
    reply = calls(("capital", '{"country": "Peru"}'))
    [attempt], [sent] = traced(lambda _: reply, [problem], tmp_path, system="Unused.")
    function = {"name": "capital", "arguments": '{"country": "Chile"}'}
    made = [{"id": "c1", "type": "function", "function": function}]
    assert sent["messages"] == [
        *messages[:2],
        {"role": "assistant", "content": None, "tool_calls": made},
        {"role": "tool", "content": "Santiago", "tool_call_id": "c1"},
    ]
    assert sent["tools"] == [{"type": "function", "function": {"name": "capital"}}]
    assert split_calls(attempt.response)[1][0]["function"]["arguments"] == {"country": "Peru"}
    with serving(lambda _: reply) as url:
        teacher = endpoints.Endpoint(url=url, name="m")
        assert (
            answer(teacher, tiny.InMemory(), [problem], Sampling(), 0)[0].text == attempt.response
        )


def test_single_questions_find_the_replies_that_were_kept_for_them(tmp_path):
    with serving(lambda request: completion(str(request.body["seed"]))) as url:
        endpoint = endpoints.Endpoint(url=url, name="m", retries=0)
        kept = endpoint.write(["?", "?"], "Hi.", 3, max_tokens=256, temperature=1.0, top_p=1.0)
    resources = Resources({}, ChatSettings(system="Hi."))
    Trace(model=endpoint, samples=2, seed=3).run([Problem("?", "1")], resources, tmp_path)
    assert [attempt.response for attempt in read_attempts(tmp_path)] == [r.text for r in kept]


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("qwen3_coder", "<function=capital>\n<parameter=country>\nPeru\n</parameter>"),
        ("llama3_1", '\n\n{"name": "capital", "parameters": {"country": "Peru"}}<|eot_id|>'),
        ("smollm2", "Let me see.\ncalculator(2 * (0 + 1))\ncapital(Peru)<|im_end|>"),
    ],
)
def test_its_successes_are_imitated_in_the_students_own_form(family, call, tmp_path):
    problems, student = sums(), tiny.model()
    traced(expert, problems, tmp_path)
    student.chat = chat = chat_of(family)
    student.max_length = 9999
    objective = tiny.objective_of(Sft(demonstrations="t"), student, problems, t=tmp_path)
    [lesson] = objective.collect(tiny.step_for(student, prompts_per_step=1))
    trained = spelt(chat, [lesson.tokens[position] for position in lesson.trained_positions])
    assert call in spelt(chat, lesson.reply) and "The answer is 2." in trained
    assert "Lima" in spelt(chat, lesson.reply) and "Lima" not in trained


def test_a_negative_keeps_every_turn_without_its_thinking_and_many_calls_are_no_loop(tmp_path):
    def respond(request):
        turn = len(request.body["messages"])
        made = (("calculator", json.dumps({"expression": f"{turn} + {n}"})) for n in range(8))
        return calls(*made, reasoning="Hm.") if turn < 40 else completion("No", reasoning="Hm.")

    [problem] = sums(1)
    traced(respond, [problem], tmp_path)
    miner = GoldenNegatives(kind="golden_negatives", traces="t", with_thinking=False)
    assert miner.run(tiny.InMemory(t=tmp_path), tmp_path) == {"kept": 1}
    [text] = read_negatives(tmp_path)[problem.id]
    assert text.count("<tool_call>") == 40 and text.endswith("No") and "Hm." not in text


def test_its_failures_are_mined_and_reach_a_step_of_reflect_rl(tmp_path):
    def respond(request):
        skill = completion("In problems like this, read the question twice.")
        return expert(request) if "tools" in request.body else skill

    problems, seen = sums(4), []
    with serving(respond) as url:
        endpoint = {"url": url, "name": "m"}
        traces = reflectory.trace(endpoint, problems, output_dir=tmp_path / "traces")
        skills = reflectory.mine("skills", traces, annotator=endpoint, output_dir=tmp_path / "s")
    negatives = reflectory.mine("golden_negatives", traces, output_dir=tmp_path / "negatives")
    assert [*read_negatives(negatives)] == [problem.id for problem in problems[1::2]]
    assert len(read_skills(skills)) == 4

    def reward(trajectories):
        seen.extend(trajectories)
        return [float(len(t.tokens) % 2) for t in trajectories]

    save_model(model := tiny.model(), tmp_path / "start")
    method = {"name": "reflect_rl", "negatives": negatives, "host": {"name": "grpo", "rollouts": 2}}
    reflectory.train(
        tmp_path / "start",
        problems[1::2],
        reward,
        method=method,
        output_dir=tmp_path / "run",
        steps=1,
        prompts_per_step=2,
        max_new_tokens=4,
    )
    prompts = [model.chat.decode(t.tokens[: t.prompt_length]) for t in seen]
    assert sum("[2] Lima" in prompt for prompt in prompts) == 2 and len(prompts) == 4
