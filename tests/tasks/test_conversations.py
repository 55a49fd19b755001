"""Conversations, as they are read and curated."""

import json
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectory import Problem, ReflectoryError, load_problems
from reflectory.tables import read_table
from reflectory.tasks.data.curation import Dropped, curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.splits import DROPPED, read_benchmarks, read_split
from reflectory.tasks.graders.base import Grade
from reflectory.tasks.graders.dispatch import grade
from reflectory.tasks.messages import as_call, split_calls, with_calls
from reflectory.tasks.problems import question_id
from reflectory.workspace.cli.previews import print_problems


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(*rows, name="rows.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def talk(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def shared(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


SYSTEM, SAID = "You are a helpful assistant.", ("Take 3.", "Taken.", "Add 4.", "The answer is 7.")
WHOLE = talk(*SAID, system=SYSTEM)
SHARED = shared(*zip(["human", "gpt"] * 2, SAID, strict=True))
LAYOUTS = {
    "OpenAI": {"messages": WHOLE},
    "ShareGPT": {"conversations": [*shared(("system", SYSTEM)), *SHARED]},
    "ShareGPT, system apart": {"conversations": SHARED, "system": SYSTEM, "tools": "[]"},
    "Alpaca": {
        "instruction": SAID[2],
        "input": "",
        "output": SAID[3],
        "system": SYSTEM,
        "history": [SAID[:2]],
    },
    "TRL": {"prompt": WHOLE[:-1], "completion": WHOLE[-1:]},
    "TRL, longer completion": {"prompt": WHOLE[:2], "completion": WHOLE[2:]},
    "TRL, implicit prompt": {"chosen": WHOLE, "rejected": talk(*SAID[:3], "No.")},
    "UltraChat": {"prompt": SAID[0], "messages": WHOLE},
    "history": {"prompt": SAID[2], "history": WHOLE[:-1], "response": SAID[3]},
    "verl": {"prompt": WHOLE[:-1], "reward_model": {"ground_truth": "7"}, "solution": SAID[3]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_conversation_from_a_file_and_from_python(layout):
    row = LAYOUTS[layout]
    cells = {k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()}
    pl.DataFrame([cells]).write_csv("rows.csv")
    for rows in (saved(row), "rows.csv", [row]):
        [problem] = load_problems(rows)
        assert (problem.messages, problem.question) == (WHOLE[:-1], "Add 4.")
        assert (problem.solution, problem.answer, problem.tools) == (SAID[3], "7", "")


def test_a_rendered_conversation_is_taken_apart():
    [problem] = load_problems(saved({"prompt": "[INST] One? [/INST] 1</s>[INST] Two? [/INST]"}))
    assert problem.messages == talk("One?", "1", "Two?")


def test_columns_name_the_parts_and_can_leave_the_system_prompt_out():
    row = {"Frage": "Add 4.", "Rolle": SYSTEM, "Vorher": [SAID[:2]], "Hilfen": [WEATHER]}
    columns = {"question": "Frage", "system": "Rolle", "history": "Vorher", "tools": "Hilfen"}
    [problem] = load_problems(saved(row), columns=columns)
    assert (problem.messages, json.loads(problem.tools)) == (WHOLE[:-1], TOOLS)
    [bare] = load_problems(
        [{"messages": talk("Why?", system=SYSTEM)}], columns={"ignore": "system"}
    )
    assert bare.id == question_id("Why?")


WEATHER = {
    "name": "weather",
    "parameters": {"type": "object", "properties": {"days": {"type": "number", "minimum": 0.5}}},
}
TOOLS = [{"type": "function", "function": WEATHER}]
ARGUMENTS = {"days": 1.5, "map": "oslo.png"}
CALL = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
ASKED, ANSWERED = talk("Rain?", "No rain.")
CALLING = {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": CALL}]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": '{"mm": 0.0}'}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, CALLING, RESULT, ANSWERED], "tools": TOOLS},
        {
            "messages": [
                ASKED,
                {"role": "assistant", "function_call": CALL},
                {"role": "function", "name": "weather", "content": {"mm": 0.0}},
                ANSWERED,
            ],
            "functions": [WEATHER],
        },
        {
            "conversations": shared(
                ("human", "Rain?"),
                ("function_call", json.dumps(CALL | {"arguments": ARGUMENTS})),
                ("observation", RESULT["content"]),
                ("gpt", "No rain."),
            ),
            "tools": json.dumps([WEATHER]),
        },
        {"prompt": [ASKED, CALLING, RESULT], "completion": [ANSWERED], "tools": TOOLS},
        {"prompt": [ASKED], "completion": [CALLING, RESULT, ANSWERED], "tools": TOOLS},
    ],
)
def test_a_prompt_can_end_on_a_tools_result(row):
    expected = Problem.from_messages([ASKED, CALLING, RESULT], tools=[WEATHER])
    for rows in (saved(row), [row]):
        [problem] = load_problems(rows)
        _, calling, result = problem.messages
        assert (problem.question, problem.solution) == ("Rain?", "No rain.")
        assert calling["tool_calls"][0]["function"] == {"name": "weather", "arguments": ARGUMENTS}
        assert result["tool_call_id"] == calling["tool_calls"][0]["id"]
        assert (result["name"], result["content"]) == ("weather", '{"mm": 0.0}')
        assert (json.loads(problem.tools), problem.id) == (TOOLS, expected.id)


def test_what_parquet_fills_in_with_null_is_left_out():
    def row(name, argument):
        tool = {"name": name, "parameters": {"properties": {argument: {"type": "string"}}}}
        calls = [{"function": {"name": name, "arguments": {argument: "x"}}}]
        return {"messages": [ASKED, CALLING | {"tool_calls": calls}], "tools": [tool]}

    rows = [row("weather", "city"), row("clock", "zone")]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    found, expected = (load_problems(name) for name in ("rows.parquet", saved(*rows)))
    assert [(p.tools, p.solution) for p in found] == [(p.tools, p.solution) for p in expected]
    assert split_calls(found[1].solution)[1][0]["function"]["arguments"] == {"zone": "x"}


def test_results_find_their_calls_in_any_order():
    calls = [{"id": name * 2, "name": name} for name in "abc"]
    results = [{"tool_call_id": "cc"}, {"name": "b"}, {}]
    messages = [ASKED, CALLING | {"tool_calls": calls}]
    messages += [{"role": "tool", "content": "", **result} for result in results]
    assert [m["name"] for m in Problem.from_messages(messages).messages[2:]] == ["c", "b", "a"]
    with pytest.raises(ReflectoryError, match=r"Message 2 .* needs a `name`"):
        Problem.from_messages([ASKED, CALLING | {"tool_calls": [{}]}, RESULT])


TEXTS = st.lists(st.sampled_from(["<tool_call>\n", "</tool_call>", "\n", "{", '"', "é"])).map(
    "".join
)


@given(TEXTS, st.lists(st.dictionaries(TEXTS, TEXTS, max_size=2), max_size=3))
def test_calls_survive_being_written_as_text(text, arguments):
    calls = [as_call({"name": "f", "arguments": one}) for one in arguments]
    assert split_calls(with_calls(text, calls)) == (text, calls)


def test_the_id_of_a_lone_question_or_an_episode_is_the_questions():
    assert Problem("What is 2 + 3?").id == question_id("What is 2 + 3?")
    assert Problem("Go.", environment="{}", tools="[1]", seed=3).id == question_id("Go.", 3)
    assert Problem("Go.", tools="[1]").id != Problem("Go.", tools="[2]").id


def test_the_command_prints_the_last_user_turn_beside_the_whole_prompt(capsys):
    print_problems(saved({"messages": WHOLE, "tools": TOOLS}, {"messages": WHOLE[3:]}), [], {})
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert second == {"question": "Add 4.", "answer": "7"}
    assert first == second | {"messages": WHOLE[:-1], "tools": TOOLS}


@pytest.fixture
def curated(tmp_path):
    def curated(train, test):
        """The training problems that are kept, and why each other row is dropped."""
        files = {
            split: {"own": {"file": saved(*({"prompt": m, "answer": 1} for m in rows), name=split)}}
            for split, rows in {"train": train, "test": test}.items()
        }
        curate(DataSettings(**files), out := tmp_path / "out")
        assert len(read_benchmarks(out)["own"]) == len(test)
        kept = [problem.messages for problem in read_split(out, "train")]
        reasons = [row.reason for row in read_table(out / DROPPED, Dropped)]
        return [messages for messages in train if messages in kept], reasons

    return curated


TOPICS = [
    "My parcel never arrived.",
    "How do I reset a password?",
    "Can invoices go to another address?",
    "The kettle leaks from its lid.",
    "Which sizes do these boots come in?",
    "Please cancel the newsletter.",
]
THANKS, HELP = "Thanks, that was all I needed.", "I need some help with my account."


@pytest.mark.parametrize(
    "conversation",
    [
        lambda topic: talk(topic, "Done.", "Thanks"),
        lambda topic: talk(topic, "Done.", THANKS, system="You work for a shop."),
        lambda topic: talk("Hi", "Hello!", topic),
        lambda topic: talk(HELP, "Of course.", topic, "Done.", THANKS),
        lambda topic: talk("Summarise the complaint in one line.", system=topic),
    ],
)
def test_conversations_that_share_only_stock_turns_are_all_kept(conversation, curated):
    *train, test = map(conversation, TOPICS)
    assert curated(train, [test]) == (train, [])


def test_a_whole_conversation_is_a_duplicate(curated):
    one, copy = talk(TOPICS[0], "Done.", "Thanks"), talk(TOPICS[0].upper(), "done", "Thanks!")
    assert curated([one, copy], [talk(TOPICS[1])]) == ([one], ["duplicate"])


SUM = "A farm has 12 hens and buys 30 more. How many hens has it now?"
TESTED = talk(SUM, "42.", "And after selling 5?")


@pytest.mark.parametrize(
    ("test", "leak", "reason"),
    [
        (talk(SUM), TESTED, "in_test_set"),
        (talk("2+2?"), talk("2+2?", "4", "Sure?"), "in_test_set"),
        (talk(SUM), talk(SUM, system="Be brief."), "near_test_problem"),
        (talk(SUM), talk(HELP, "Yes?", f"Problem 3: {SUM}", "42.", "Thanks"), "near_test_problem"),
        (talk(SUM, system="Be brief."), talk(HELP, "Yes?", SUM), "near_test_problem"),
        (TESTED, [*TESTED, *talk("", "37.", "Thanks")[1:]], "in_test_set"),
        (TESTED, talk(SUM), "in_test_set"),
        (TESTED, talk(SUM, "It has 42.", "Why?", system="Be brief."), "in_test_set"),
        (TESTED, talk(f"{SUM} Show your work.", "42.", "Why?"), "near_test_problem"),
        (talk("Hi", "Hello!", SUM), talk("Hi", "Hello!", SUM, "42.", "Why?"), "in_test_set"),
        (talk(HELP, "Yes?", SUM), talk(SUM), "near_test_problem"),
    ],
)
def test_a_test_conversation_does_not_leak_through_another_rows_turns(test, leak, reason, curated):
    other = talk("Hi", "Hello!", TOPICS[0])
    assert curated([leak, other], [test]) == ([other], [reason])


@pytest.fixture
def graded(tmp_path):
    def graded(file, parameters, condition, **keys):
        """What a workspace's grading function makes of the file's one problem."""
        name = tmp_path / f"grader{abs(hash(condition))}.py"
        name.write_text(f"import json\ndef check({parameters}): return {condition}")
        source = {"file": file, "grader": f"{name}:check", **keys}
        curate(DataSettings(test={"own": source}), tmp_path / "out")
        return grade(read_benchmarks(tmp_path / "out")["own"], ["Done."])

    return graded


def test_a_grading_function_needs_no_reference_and_gets_the_row_as_it_is(graded):
    row = {"messages": WHOLE[:-1], "limit": 0.5, "answer": [3, 1.5], "tags": {"é": None}}
    assert graded(saved(row), "response, row", f"row == {row!r}") == [Grade(1)]


@pytest.mark.parametrize("reference", [{"total": 1.5}, ["Ida", "Bo"], [3, 1], [{"a": [1]}]])
def test_a_structured_reference_reaches_a_grading_function_whole(reference, graded):
    pl.DataFrame([{"question": "Who?", "answer": json.dumps(reference)}]).write_csv("rows.csv")
    for file in ("rows.csv", saved({"question": "Who?", "answer": reference})):
        found = graded(file, "answer", f"json.loads(answer) == {reference}", whole_lists=True)
        assert found == [Grade(1)]


def test_no_training_chat_goes_on_from_a_validation_one(tmp_path):
    rows = []
    for number in range(20):
        first = [{"role": "user", "content": f"Where has my parcel {number}71 gone to?"}]
        later = [{"role": "assistant", "content": "Oslo"}, {"role": "user", "content": "Why?"}]
        rows += [
            {"messages": first, "answer": "Oslo"},
            {"messages": first + later, "answer": "Snow"},
        ]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {"file": str(tmp_path / "chats.jsonl")}
    curate(
        DataSettings(train={"chats": source}, validation_problems=6, held_out_problems=1), tmp_path
    )
    trained, validated = (
        {problem.messages[0]["content"] for problem in read_split(tmp_path, split)}
        for split in ("train", "validation")
    )
    assert trained and not trained & validated
