import json
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path
from typing import Literal

import pytest
from catalogue import WORLDS
from hypothesis import assume, given
from hypothesis import strategies as st

from reflectory.errors import ReflectoryError
from reflectory.seeding import random_stream
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.splits import read_benchmarks, read_split
from reflectory.tasks.environments.calculator import calculator, demonstration
from reflectory.tasks.environments.crafting import (
    ITEMS,
    Crafting,
    CraftingEnv,
    Quest,
    longest_plan,
    rules,
)
from reflectory.tasks.environments.interface import StepResult
from reflectory.tasks.environments.search import Search
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.environments.tools import Toolbox


@pytest.fixture
def posed(tmp_path):
    def curated(**source):
        curate(DataSettings.model_validate({"test": {"it": source}}), tmp_path / "curated")
        return read_benchmarks(tmp_path / "curated")["it"]

    return curated


def played(settings, quest, actions):
    world = CraftingEnv(settings)
    world.reset({"question": quest.question})
    return [world.step(action) for action in actions]


@given(st.sampled_from([*ITEMS]), st.integers(1, 12), st.integers(0, 999))
def test_a_gold_plan_wins_in_its_steps_and_not_with_its_last_action_spoilt(theme, steps, seed):
    steps = min(steps, longest_plan(theme))
    settings = Crafting(themes=(theme,), horizon=(steps, steps))
    quest = settings.draw(random_stream(seed))
    actions = [f"mix {' '.join(rules()[item])}" for item in quest.plan]
    outcomes = played(settings, quest, actions)
    assert [(o.done, o.reward) for o in outcomes] == [(False, 0)] * (steps - 1) + [(True, 1)]
    spoilt = played(settings, quest, [*actions[:-1], f"mix {quest.target}"])[-1]
    assert (spoilt.done, spoilt.reward, spoilt.invalid) == (True, 0, True)


@pytest.mark.parametrize("theme", ITEMS)
def test_a_horizon_that_no_quest_has_is_refused(theme):
    with pytest.raises(ValueError, match=f"from 1 to {longest_plan(theme)} in these themes"):
        Crafting(themes=(theme,), horizon=(2, longest_plan(theme) + 1))


def test_quality_sets_how_often_demonstrations_win():
    def wins(quality):
        shown = Crafting(quality=quality).quests(100, 0, for_test=False)
        return sum(Quest.read(q).target in dialogue[-1] for q, dialogue in shown.items())

    assert 0 < wins(0.3) < wins(0.8) < wins(1) == 100


def test_quests_for_tests_are_never_drawn_for_training(tmp_path):
    source = {"environment": "crafting", "problems": 200}
    counts = curate(DataSettings(train={"a": source}, test={"a": source}), tmp_path)
    assert counts["test/a"] == 200 and not counts.get("dropped/in_test_set")
    assert all(problem.dialogue for problem in read_split(tmp_path, "train"))


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("12 * (3 + 4)", "84"),
        ("0.1 + 0.2", "0.3"),
        ("$1,200 ÷ 8 =", "150"),
        ("2^10 − 1", "1023"),
        ("-1/3", "-0.333333333333"),
    ],
)
def test_the_calculator_is_exact(expression, result):
    assert calculator(expression) == result


@given(st.integers(-999, 999), st.integers(1, 999), st.integers(1, 999))
def test_the_calculator_keeps_precedence(a, b, c):
    assert float(calculator(f"{a} - {b} / {c} * 2")) == pytest.approx(a - Fraction(b, c) * 2)


@given(st.text("0123456789+-*/^(). \n", max_size=30) | st.text(max_size=30))
def test_the_calculator_gives_a_number_or_a_reason(text):
    try:
        assert Fraction(calculator(text)) is not None
    except ValueError as error:
        assert str(error)


@pytest.mark.parametrize("text", ["open('made', 'w')", "9**9**9", "1/0", "(" * 150, "1 2", "()"])
def test_the_calculator_runs_nothing(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = Toolbox(calculator).step(f"calculator({text})")
    assert outcome.invalid and outcome.observation.startswith("Error: ")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("reply", "observation"),
    [
        ("I need calculator(2 + 3) first.", "5"),
        ('<tool_call>{"name": "calculator", "arguments": {"expression": "2+3"}}</tool_call>', "5"),
        ('{"name": "calculator", "parameters": {"expression": "2+3"}}', "5"),
        ('{"name": "shell", "arguments": {}}', "Error: the only tool is calculator"),
        ('{"name": "calculator", "arguments": {"x": 1}}', "Error: calculator cannot take"),
        ('<tool_call>{"name": "calc', "Error: that call could not be read"),
    ],
)
def test_calls_are_read_in_the_usual_forms(reply, observation):
    outcome = Toolbox(calculator).step(reply)
    assert outcome.observation.startswith(observation) and not outcome.done


def double(n: int):
    return repr(n * 2)


def look_up(query: str, results: int = 3):
    return repr((query, results))


def echo(text: str):
    return repr(text)


def total(values: "list[int]", scale: float | None = None, unit: Literal["m", "km"] = "m"):
    return repr((sum(values), scale, unit))


def switch(on: bool, /, *, label: str = ""):
    return repr((on, label))


@pytest.mark.parametrize(
    ("tool", "reply", "observation"),
    [
        (double, "double(4)", "8"),
        (double, "double(n='4') (as you asked)", "8"),
        (double, '{"name": "double", "arguments": {"n": "4"}}', "8"),
        (double, "<function=double><parameter=n>\n4\n</parameter></function>", "8"),
        (double, "double(four)", "Error: n: Input should be a valid integer"),
        (double, "double(4.5)", "Error: n: Input should be a valid integer"),
        (double, "double(__import__('os').getpid())", "Error: n: Input should be a valid integer"),
        (double, "<think>double(1), or not</think>double(2)", "4"),
        (echo, "echo(1.50)", "'1.50'"),
        (echo, "echo(007, or 1,200)", "'007, or 1,200'"),
        (echo, "echo(E=mc2)", "'E=mc2'"),
        (echo, "echo(text=6*7)", "'6*7'"),
        (echo, 'echo(text="a) b")', "'a) b'"),
        (echo, "echo(who's (there))", '"who\'s (there)"'),
        (echo, '{"name": "echo", "arguments": {"text": 12}}', "'12'"),
        (look_up, "look_up(where do owls sleep?)", "('where do owls sleep?', 3)"),
        (look_up, "look_up(barn owls, results=1)", "Error: that call could not be read"),
        (total, "total([1, 2], 3, unit='km')", "(3, 3.0, 'km')"),
        (total, "total(\n  values=[1, 2],\n  scale=None,\n)", "(3, None, 'm')"),
        (total, '{"name": "total", "arguments": {"values": "[1, 2]"}}', "(3, None, 'm')"),
        (total, "total([1], unit='mile')", "Error: unit: Input should be 'm' or 'km'"),
        (total, "total(scale=2)", "Error: total cannot take those arguments"),
        (total, "total{values:[1]}", "Error: that call could not be read"),
        (switch, "switch(false, label=None)", "(False, 'None')"),
    ],
)
def test_arguments_arrive_with_their_annotated_types(tool, reply, observation):
    assert Toolbox(tool).step(reply).observation.startswith(observation)


def test_a_tools_schema_follows_its_annotations():
    assert Toolbox(total).tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "values": {"type": "array", "items": {"type": "integer"}},
            "scale": {"anyOf": [{"type": "number"}, {"type": "null"}]},
            "unit": {"type": "string", "enum": ["m", "km"]},
        },
        "required": ["values"],
    }


@given(st.text(), st.sampled_from([repr, json.dumps]))
def test_quoted_text_reaches_a_tool_unchanged(text, quote):
    assume(quote is repr or text.isascii())
    assert Toolbox(echo).step(f"echo(text={quote(text)})").observation == repr(text)


@pytest.mark.parametrize(
    "reply",
    [
        "<think>I ran calculator(6*7), which gave 42.</think>The answer is 42.",
        "<think>Next is calculator(6*7)",
        "The calculator gave \\boxed{42}.",
        "The <b>calculator</b> gave <answer>42</answer>",
        'By the calculator: {"answer": 42}',
    ],
)
def test_a_reply_that_only_speaks_of_the_tool_is_final(reply):
    assert Toolbox(calculator).step(reply).done


def test_a_reward_within_rounding_of_an_end_is_that_end():
    assert StepResult(reward=0.7 + 0.2 + 0.1).reward == StepResult(reward=1 + 1e-12).reward == 1
    assert StepResult(reward=0.3 - 0.1 - 0.2).reward == 0
    assert StepResult(reward=0.999).reward == 0.999
    for reward in (1.01, float("nan")):
        with pytest.raises(ValueError, match="from 0 to 1"):
            StepResult(reward=reward)


def test_a_worked_solution_becomes_calls():
    shown = demonstration("She has 48/2 = <<48/2=24>>24, and then 48+24 = 72.", "72")
    assert shown == ("calculator(48/2)", "24", "calculator(48+24)", "72", "The answer is 72.", "")


def test_search_finds_the_evidence_for_real_questions(public_data, posed):
    file, corpus = (public_data / f"multihop/hotpotqa_train{n}.json" for n in ("", "_corpus"))
    environment = {"name": "search", "options": {"corpus": str(corpus)}}
    problems = posed(file=str(file), environment=environment, problems=50)
    titles = {r["question"].strip(): r["supporting_facts"] for r in json.loads(file.read_text())}
    found = [Session(p).step(f"search({p.question})").observation for p in problems]
    pairs = zip(problems, found, strict=True)
    assert sum(any(f"{t}:" in text for t, _ in titles[p.question]) for p, text in pairs) >= 45
    assert Session(problems[0]).step("The answer is Paris.").done


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "Owls hunt at night.\n\nBees make honey."),
        ("c.csv", "title,text\nOwls,hunt at night.\nBees,make honey."),
        ("c.jsonl", '{"contents": "Owls hunt at night."}\n{"contents": "Bees make honey."}'),
    ],
)
def test_a_corpus_may_be_text_or_rows(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    search = Search(corpus=str(tmp_path / name)).tool()
    assert search("honey").startswith("Bees") and "Owls" not in search("honey")
    assert search("the of") == search("zebra") == "Nothing was found."


def test_a_users_function_is_a_tool(posed, tmp_path):
    (tmp_path / "q.csv").write_text("question,answer\nWhat is the capital of Peru?,Lima")
    [problem] = posed(file=str(tmp_path / "q.csv"), environment=f"{WORLDS}:capital")
    assert json.loads(problem.tools)[0]["function"]["description"] == "Looks a capital up."
    session = Session(problem)
    assert session.step("capital(Mars)").observation == "Error: Mars is not known"
    assert session.step("capital('Peru')").observation == "Lima"


def test_a_state_is_restored_by_replay(posed):
    first, second = posed(environment=f"{WORLDS}:Parity", problems=2)
    assert first.question != second.question
    whole = Session(first)
    outcomes = [whole.step(action) for action in ("a", "bb", "c")]
    assert Session(first, ["a", "bb"]).step("c") == outcomes[-1]
    assert (outcomes[-1].observation, outcomes[-1].reward) == ("total 4", 1)


def test_a_gymnasium_environment_is_played_from_its_seed(posed):
    options = {"make": f"{WORLDS}:guessing_game", "arguments": {"highest": 4}, "best_return": 5}
    secrets = set()
    for problem in posed(environment={"name": "gymnasium", "options": options}, problems=12):
        [secret] = [n for n in range(4) if Session(problem).step(str(n)).reward == 1]
        assert not Session(problem).step(str(secret + 1)).done
        secrets.add(secret)
    assert len(secrets) > 1


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        (f"{WORLDS}:Untouchable", "Cannot start.*the environment was touched"),
        (f"{WORLDS}:Faulty", "gave no first message"),
        ("gone.py:World", "Cannot start.*gone.py"),
        ({"name": "crafting", "options": {"horizon": [1, 1]}}, "hardly more than"),
    ],
)
def test_an_unusable_environment_is_named(environment, cause, posed):
    with pytest.raises(ReflectoryError, match=cause):
        posed(environment=environment, problems=900)


@pytest.mark.slow
def test_a_generated_textworld_game_is_won_by_its_walkthrough(posed, tmp_path, monkeypatch):
    pytest.importorskip("textworld")
    monkeypatch.chdir(tmp_path)
    maker = shutil.which("tw-make", path=Path(sys.executable).parent)
    options = "custom --world-size 3 --nb-objects 5 --quest-length 3 --seed 1 --output one.z8"
    subprocess.run([sys.executable, maker, *options.split()], check=True, timeout=300)
    [problem] = posed(environment={"name": "textworld", "options": {"games": f"{tmp_path}/*.z8"}})
    *first, last = json.loads(Path("one.json").read_text())["metadata"]["walkthrough"]
    session = Session(problem)
    assert first[0] in problem.question and session.step("save").invalid
    assert not any(session.step(action).done for action in first)
    assert session.step(last).reward == Session(problem, first).step(last).reward == 1
