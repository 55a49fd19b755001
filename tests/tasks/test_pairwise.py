"""The grader `pairwise`, and its opponents."""

import json
import re
from dataclasses import replace

import pytest
import tiny
from judges import ASKED, grader, grades, hosted, in_force, save_judge, scores
from stand_in import completion

from reflectory.endpoints import REPLIES
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.judges.running import JUDGES_SPENT
from reflectory.engine.loading.pretrained import wrap
from reflectory.engine.spending import SPENT
from reflectory.errors import ReflectoryError
from reflectory.tasks.graders.base import Response
from reflectory.tasks.problems import Problem

SOLVED = replace(ASKED, solution="12345")
CHAT = Problem.from_messages(
    [
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": "Good day."},
        {"role": "user", "content": "Where is my parcel?"},
    ],
    answer="",
)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(REPLIES, raising=False)


def compared(question):
    return re.findall(r"_reply>\n(.*?)\n</", question.replace("</first_reply>\n", "</"), re.S)


def likes_the_longer(question):
    first, second = compared(question)
    return "yes" if len(first) > len(second) else "no"


def judged(answer, replies, problem=SOLVED, **keys):
    with hosted(answer) as (endpoint, _):
        return grades({"name": "pairwise", "endpoint": endpoint, **keys}, replies, problem)


def test_a_win_is_1_a_tie_a_half_and_a_loss_0():
    found = judged(likes_the_longer, ["abcdef", "abcde", "<think>Long thoughts.</think>abcd"])
    assert [(g.score, g.correct) for g in found] == [(1, True), (0.5, False), (0, False)]


@pytest.mark.parametrize("always", ["yes", "no"])
def test_a_judge_that_always_picks_one_place_gives_exactly_a_half(always):
    assert [g.score for g in judged(lambda _: always, ["abcdef", "a"])] == [0.5, 0.5]


def test_one_order_alone_gives_no_grade():
    [grade] = judged(lambda question: "yes" if compared(question)[0] == "a" else "hmm", ["a"])
    assert grade.fault == "error"


def test_a_local_judges_two_sides_add_up_to_1_and_equal_replies_tie(tmp_path):
    pairwise = {"name": "pairwise", "model": save_judge(tmp_path / "judge")}
    pairs = ("Soon.", "Never!"), ("Never!", "Soon."), ("Soon.", "Soon.")
    asked = [Response(replace(ASKED, solution=theirs), ours) for ours, theirs in pairs]
    one_way, other_way, tie = scores(pairwise, asked)
    assert one_way != 0.5 == tie
    assert one_way + other_way == pytest.approx(1)


@pytest.mark.parametrize(
    "held",
    [
        "12345",
        12345,
        [{"role": "user", "content": "?"}, {"role": "assistant", "content": "12345"}],
        '[{"role": "assistant", "content": "<think>Hm.</think>12345"}]',
    ],
)
def test_the_opponent_may_be_in_a_column(held):
    problem = replace(ASKED, solution="1", row=json.dumps({"old": held}))
    found = judged(likes_the_longer, ["abcdef", "abcde"], problem, opponent={"column": "old"})
    assert [grade.score for grade in found] == [1, 0.5]


@pytest.mark.parametrize(
    ("opponent", "problem", "cause"),
    [
        ({}, ASKED, "no solution or answer to compare with"),
        ({"column": "old"}, replace(ASKED, row='{"old": ""}'), "holds no reply"),
        ({"model": "./start"}, replace(ASKED, environment="{}"), "cannot play in an environment"),
    ],
)
def test_a_problem_with_no_opponent_is_refused(opponent, problem, cause):
    with pytest.raises(ReflectoryError, match=cause):
        grader({"opponent": opponent, "model": "./judge"}).check([problem])


def test_a_local_opponent_writes_greedily_as_the_policy_is_prompted_and_only_once(tmp_path):
    keys = {"model": save_judge(tmp_path / "start"), "max_new_tokens": 6}
    opponent = grader({"opponent": keys, "model": "./judge"}).opponent

    def written(system):
        before = JUDGES_SPENT["tokens_written"], SPENT["tokens/sampled"]
        with in_force(system=system):
            replies = opponent.replies([CHAT, CHAT])
        assert SPENT["tokens/sampled"] == before[1]
        return replies, JUDGES_SPENT["tokens_written"] - before[0]

    def greedy(system, seed=0):
        settings = ChatSettings(system=system)
        model = wrap(tiny.network(seed=seed), tiny.shared_tokenizer(), settings, "start")
        prompt = model.chat.encode_messages(CHAT.messages, 999).ids
        [made] = tiny.sample(model, [prompt], Sampling(max_new_tokens=6, temperature=0), 0)
        return [model.chat.text_of_reply(made.tokens)] * 2

    assert written("Be brief.") == (greedy("Be brief."), 6)
    assert written("Be brief.") == (greedy("Be brief."), 0)
    assert written(None) == (greedy(None), 6)
    save_judge(tmp_path / "start", seed=1)
    assert written(None) == (greedy(None, seed=1), 6)


def test_a_hosted_opponent_is_asked_once_for_all_the_rewards_that_name_it():
    with hosted(lambda _: "12345") as (writer, asked), hosted(likes_the_longer) as (judge, _):
        pairwise = {"opponent": {"endpoint": writer}, "endpoint": judge}
        rewards = {"a": pairwise, "b": pairwise | {"endpoint": judge | {"name": "other"}}}
        assert scores({"rewards": rewards}, ["abcdef", "a"], CHAT, system="Be brief.") == [2, 0]
    [request] = asked
    assert request.body["messages"] == [{"role": "system", "content": "Be brief."}, *CHAT.messages]
    assert request.body["temperature"] == 0


def test_a_hosted_opponent_is_offered_the_tools_and_its_calls_are_compared():
    problem = Problem.from_messages(ASKED.messages, answer="", tools=[{"name": "track"}])
    call = {"id": "a", "function": {"name": "track", "arguments": '{"order": 17}'}}
    own = '<tool_call>\n{"name": "track", "arguments": {"order": 17}}\n</tool_call>'
    shown = []
    with hosted(lambda _: completion(None, "tool_calls", tool_calls=[call])) as (writer, asked):
        judged(lambda q: shown.append(q) or "yes", [own], problem, opponent={"endpoint": writer})
    assert asked[0].body["tools"] == json.loads(problem.tools)
    assert [question.count(own) for question in shown] == [2]


def test_an_opponent_that_never_gets_to_its_answer_is_no_easy_win():
    with hosted(lambda _: completion("<think>Well", "length")) as (writer, _):
        [grade] = judged(likes_the_longer, ["a"], opponent={"endpoint": writer})
    assert "Raise `opponent.max_new_tokens`" in grade.cause


def test_a_prompt_that_leaves_the_opponent_no_room_is_a_fault_of_that_problem_alone():
    opponent = {"model": save_judge("start", max_position_embeddings=64), "max_new_tokens": 6}
    asked = [Response(Problem("Well? " * count, ""), "a") for count in (1, 30)]
    short, long = judged(lambda _: "yes", asked, opponent=opponent)
    assert (short.fault, long.cause) == (None, "start has no room for 6 tokens after the prompt")
