"""Several named rewards: their sum, their curves, and functions that were written for TRL."""

import json
import math
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from trl.rewards import accuracy_reward, get_soft_overlong_punishment, think_format_reward

from reflectory import Problem, ReflectoryError, evaluate, load_problems, trace, train
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Author, Ending, Request, Trajectory
from reflectory.mining.traces import read_attempts
from reflectory.runs.grading import Grading
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.graders.base import Response
from reflectory.tasks.graders.functions import at_step
from reflectory.training.losses.advantages import (
    outcome_reward,
    standardised,
    with_normalised_rewards,
)
from reflectory.workspace.dependencies.user_files import user_files

ROW = {"prompt": "What is 2 + 3?", "answer": "5", "topic": "sums"}
BRIEF = {"steps": 2, "prompts_per_step": 2, "max_new_tokens": 6, "learning_rate": 1e-3}
SAYS_SORRY = {"pattern": "sorry"}


def rewarded(reward, *replies, row=ROW, **fields):
    grading = Grading(reward)
    [problem] = grading.read([row], "problems")
    made = [Trajectory(Request(problem), text=text, **fields) for text in replies]
    with grading.in_force(Path(), tiny.InMemory()):
        return assign_rewards([t.extended([7] * len(t.text), Author.POLICY) for t in made])


def size(response):
    return -len(response)


def test_the_score_is_the_weighted_sum_and_each_part_is_kept():
    rewards = {"right": "auto", "size": {"function": size, "weight": 0.5}}
    rewards["polite"] = SAYS_SORRY | {"weight": 0}
    right, wrong = rewarded({"rewards": rewards}, "5", "sorry, 6")
    assert (right.reward, right.reward_parts) == (0.5, {"right": 1, "size": -1, "polite": 0})
    assert (wrong.reward, wrong.reward_parts) == (-4, {"right": 0, "size": -8, "polite": 1})
    assert right.reward_weights == {"right": 1, "size": 0.5}


def test_a_list_names_its_rewards():
    Path("mine.py").write_text("def Own(response): return 3")
    listed = ["exact", (size, 2), (lambda response: 1, -1), lambda response: 2, "mine.py:Own"]
    [found] = rewarded(listed, "5")
    assert found.reward_parts == {"exact": 1, "size": -1, "lambda": 1, "lambda_2": 2, "own": 3}
    assert found.reward == 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"rewards": {"right": "auto", "polite": SAYS_SORRY}}, [True, True, False]),
        ({"rewards": {"polite": SAYS_SORRY, "five": {"pattern": "5"}}}, [True, False, False]),
        (
            {"rewards": {"right": "auto", "polite": SAYS_SORRY}, "correct_if": ["polite"]},
            [True, False, True],
        ),
        (
            {"rewards": {"a": "auto", "b": SAYS_SORRY | {"weight": -1}}, "correct_if": ["a", "b"]},
            [False, True, False],
        ),
    ],
)
def test_the_reference_decides_what_is_correct_and_style_does_not(settings, expected):
    assert [t.correct for t in rewarded(settings, "sorry, 5", "5", "sorry, 6")] == expected


def test_being_cut_off_earns_nothing_and_escapes_no_penalty():
    rewards = {"right": "auto", "rude": {"pattern": "fool", "weight": -2}, "size": size}
    [whole] = rewarded({"rewards": rewards}, "fool, 5")
    [cut] = rewarded({"rewards": rewards}, "fool, 5", ending=Ending.TRUNCATED)
    assert (whole.reward, cut.reward, cut.correct) == (1 - 2 - 7, -2 - 7, False)


def test_a_cut_off_reply_that_cannot_be_graded_gets_the_worst_score():
    grader = Grading(lambda response: int(response)).grader
    replies = [("-2", False), ("-5", False), ("on and on", True)]
    found = grader([Response(Problem("?"), *reply) for reply in replies])
    assert [(grade.score, grade.fault) for grade in found] == [(-2, None), (-5, None), (-5, None)]


@pytest.mark.parametrize(
    "text", ["{0} </thought> ok", "ok <reasoning> {0}", "<think></think>{0}</think>"]
)
def test_no_stray_tag_hides_text_from_a_penalty(text):
    brief = {"name": "length", "most": 3, "unit": "words"}
    [found] = rewarded([(SAYS_SORRY, -1), brief], text.format("so sorry " * 9))
    assert found.reward == -1


def test_an_unwanted_pattern_counts_in_any_turn_and_replaces_the_environments_reward():
    def earned(reward):
        grading = Grading(reward)
        [problem] = grading.read(load_problems(environment="crafting", problems=1), "problems")
        played = Trajectory(Request(problem), dialogue=("sorry", "Hm.", "done", ""), reward=1)
        with grading.in_force(Path(), tiny.InMemory()):
            return assign_rewards([played])[0].reward

    assert (earned(SAYS_SORRY), earned(SAYS_SORRY | {"absent": True})) == (0, 0)
    assert (earned([(SAYS_SORRY, -1)]), earned("exact")) == (-1, 1)


def test_an_edit_to_a_schema_or_to_a_helper_makes_another_reward():
    Path("uses.py").write_text("import helper_of_uses as own\ndef f(response): return own.VALUE")
    hashes = []
    for value in (0.25, 0.75):
        Path("helper_of_uses.py").write_text(f"VALUE = {value}")
        Path("schema.json").write_text(json.dumps({"maximum": value}))
        assert rewarded("uses.py:f", "")[0].reward == value
        hashes += [
            Grading(r).hash([])
            for r in ("uses.py:f", {"name": "json_schema", "file": "schema.json"})
        ]
    assert len(set(hashes)) == 4


def test_curation_refuses_a_column_that_no_row_has():
    Path("typo.py").write_text("def f(completions, solutoin): ...")
    source = {"generator": "arithmetic", "problems": 4, "grader": "typo.py:f"}
    with pytest.raises(ReflectoryError, match="Did you mean 'solution'"):
        curate(DataSettings(test={"a": source}), Path("curated"))


def test_imported_attempts_at_other_problems_get_the_calls_reward():
    rows = [{"question": "Other?", "response": text} for text in ("Go away.", "So sorry.")]
    Path("made.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, reward in {"a": SAYS_SORRY, "b": [lambda response: "sorry" in response]}.items():
        folder = trace({"file": "made.jsonl"}, ["One?"], reward, output_dir=name)
        assert [attempt.correct for attempt in read_attempts(Path(folder))] == [False, True]


def test_maxrl_refuses_normalised_rewards(start):
    with pytest.raises(ReflectoryError, match="normalise_rewards"):
        train(
            start,
            ["One?"],
            [vowels],
            method="maxrl",
            normalise_rewards=True,
            output_dir="out",
            **BRIEF,
        )


def test_none_leaves_out_the_reward_and_an_error_leaves_out_the_reply():
    def some(response):
        return {"5": None, "4": 2, "3": 2}[response]

    found = rewarded(["auto", some], "5", "4", "3", "odd")
    assert [(t.reward, t.grading_fault) for t in found[:2]] == [(1, None), (2, None)]
    assert (found[0].reward_parts, found[3].grading_fault) == ({"auto": 1}, "error")
    [measured] = rewarded(["auto", (some, 0)], "odd 5")
    assert (measured.reward, measured.grading_fault) == (1, None)
    with pytest.raises(ReflectoryError, match="The reward some failed on 8"):
        rewarded(["auto", (some, 0)], *["odd"] * 8)


def test_rewards_and_a_functions_processes_run_at_the_same_time():
    Path("meet.py").write_text(
        "import os, pathlib, time\n"
        "def first(response):\n"
        "    pathlib.Path(f'{os.getpid()}.here').touch()\n"
        "    while len(list(pathlib.Path().glob('*.here'))) < 3: time.sleep(0.01)\n"
        "    return int(response)\n"
        "def second(completions): return [first(text) for text in completions]"
    )
    threads, patient = [], {"timeout_seconds": 60}
    rewards = {
        "each": {"function": "meet.py:first", "processes": 2, **patient},
        "batch": {"function": "meet.py:second", **patient},
        "here": lambda response: threads.append(threading.current_thread()) or 0,
    }
    assert [t.reward for t in rewarded({"rewards": rewards}, "1", "2", "3")] == [2, 4, 6]
    assert set(threads) == {threading.current_thread()}


def test_trls_own_rewards_work_unchanged():
    row = {"prompt": [{"role": "user", "content": "1/2 + 1?"}], "solution": r"$\frac{3}{2}$"}
    overlong = get_soft_overlong_punishment(40, 20)
    replies = r"<think>Hm.</think>\boxed{1.5}", r"\boxed{2}"
    found = rewarded([accuracy_reward, (think_format_reward, 0.5), overlong], *replies, row=row)
    assert [t.reward for t in found] == pytest.approx([1 + 0.5 - 9 / 20, 0])
    assert [t.correct for t in found] == [True, False]


FOR_TRL = """
import asyncio

async def reward(prompts, completions, completion_ids, topic, trainer_state, log_metric, **kwargs):
    await asyncio.sleep(0)
    kwargs["log_extra"]("seen", topic)
    log_metric("step", trainer_state.global_step)
    assert prompts[0] == [{"role": "user", "content": "What is 2 + 3?"}] and topic[0] == "sums"
    scale = trainer_state.max_steps if trainer_state.global_step else 1
    return [scale * len(ids) * int(c[0]["content"]) for c, ids in zip(completions, completion_ids)]
"""


@pytest.mark.parametrize("from_file", [False, True])
def test_an_async_function_gets_all_that_trl_gives(from_file):
    Path("mine.py").write_text(FOR_TRL)
    exec(FOR_TRL, defined := {})
    function = "mine.py:reward" if from_file else defined["reward"]
    reward, reads = {"function": function, "conversational": True}, []
    with at_step(0, lambda: reads.append(1)):
        assert [t.reward for t in rewarded(reward, "-3", "4")] == [-6, 4]
    assert not reads  # a run whose length was read cannot be extended
    with at_step(2, lambda: 10):
        [found] = rewarded(reward, "4")
    assert (found.reward, found.reward_parts) == (40, {"step": 2})


def test_a_sum_sees_the_whole_episode_and_the_environments_reward():
    seen = []
    rewards = {"world": {"name": "environment", "weight": 2}}
    rewards["turns"] = lambda messages, truncated: seen.append(messages) or -len(messages)
    grading = Grading({"rewards": rewards})
    [problem] = grading.read(load_problems(environment="crafting", problems=1), "problems")
    played = Trajectory(Request(problem), dialogue=("get wood", "Got it.", "craft", ""), reward=1)
    with grading.in_force(Path(), tiny.InMemory()):
        [found] = assign_rewards(assign_rewards([played]))
    assert (found.reward, found.correct, len(seen)) == (2 - 4, True, 1)
    assert [message["content"] for message in seen[0][1:]] == ["get wood", "Got it.", "craft"]


def group(weights, **parts):
    rows = [dict(zip(parts, values, strict=True)) for values in zip(*parts.values(), strict=True)]
    return [
        Trajectory(Request(Problem("?")), reward=0, reward_parts=row, reward_weights=weights)
        for row in rows
    ]


def normalised(trajectories):
    return [outcome_reward(t) for t in with_normalised_rewards(trajectories)]


def test_normalised_apart_the_weights_decide_and_the_ranges_do_not():
    weights = {"right": 2, "size": 1}
    for scale in (1e-3, 1, 1e5):
        found = normalised(group(weights, right=[1, 0], size=[-scale, scale]))
        assert found == pytest.approx([math.sqrt(0.5), -math.sqrt(0.5)])
    sure = normalised(group(weights, right=[1, 0], size=[0.9999, 0.99991]))
    assert sure == pytest.approx([math.sqrt(2), -math.sqrt(2)])
    cancelling = group({"a": 1, "b": 1}, a=[0, 0.1, 0.3], b=[0, -7, -21])
    assert standardised(normalised(cancelling), "sample") == [0, 0, 0]
    others = [replace(t, request=Request(Problem("!"), 1)) for t in group({"a": 1}, a=[5, 5])]
    assert normalised([*group({"a": 1}, a=[1, 2, 3]), *others]) == [-1, 0, 1, 0, 0]


def test_the_normalised_sum_is_trls_before_its_scaling_over_the_batch():
    parts = torch.rand(6, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 50])
    expected = (parts - parts.mean(0)) / (parts.std(0) + 1e-4) @ torch.tensor([1, 0.3])
    made = group({"a": 1, "b": 0.3}, a=parts[:, 0].tolist(), b=parts[:, 1].tolist())
    assert normalised(made) == pytest.approx(expected.tolist(), abs=2e-3)


def vowels(completions):
    return [sum(map(text.count, "aeiou")) for text in completions]


def widths(completions):
    return [1000 * len(text) for text in completions]


def test_each_reward_has_a_curve_and_normalising_changes_only_a_sum_of_several(start):
    def trained(reward, name, **keys):
        history = train(start, ["One?", "Two?"], reward, output_dir=name, **BRIEF, **keys).history
        return history[0]

    alone, apart = trained(vowels, "a"), trained([vowels], "b", normalise_rewards=True)
    assert apart["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-4) != 0
    both = [vowels, (widths, 0.5)]
    raw, apart = trained(both, "c"), trained(both, "d", normalise_rewards=True)
    assert apart["reward"] == raw["reward"]
    assert raw["reward"] == pytest.approx(raw["reward/vowels"] + raw["reward/widths"] / 2)
    assert apart["grad_norm"] != pytest.approx(raw["grad_norm"], rel=1e-2)


@pytest.mark.parametrize("measure", [None, "accuracy"])
def test_luffys_expert_is_graded_like_the_replies_beside_it(start, measure):
    seen = []

    def reward(completions):
        seen.extend(completions)
        return [100] * len(completions)

    problems = [Problem("One?", "1", "It is 1."), Problem("Two?", "2", "It is 2.")]
    method = {"name": "luffy", "entropy_bonus": 0}
    summed = {"rewards": {"all": reward, "right": {"weight": 0}}, "measure": measure}
    [step, _] = train(start, problems, summed, method=method, output_dir="out", **BRIEF).history
    assert "It is 1." in seen
    assert (step["tied_groups"], step["grad_norm"]) == (1, 0)


def test_another_weight_is_another_reward(start):
    one, two = (evaluate(start, ["One?"], [(vowels, w)], max_new_tokens=2) for w in (1, 2))
    assert one.conditions["reward"] != two.conditions["reward"]


def test_stages_depend_on_the_files_of_every_reward():
    for name in ("a.py", "b.py", "schema.json"):
        Path(name).write_text("")
    rewards = {
        "file": "a.py:f",
        "name": {"function": "b.py:g"},
        "folder": "exact",
        "shape": {"name": "json_schema", "file": "schema.json"},
        "inline": {"json_schema": {"const": {"file": "not/a/path"}}},
    }
    params = {"data": {"train": {"s": {"grader": {"rewards": rewards}}}}, "models": {}}
    assert sorted(user_files(params)["graders/train"]) == ["a.py", "b.py", "schema.json"]


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ({"rewards": {"a": {"name": "exact", "weight": 0}}}, "every reward has the weight 0"),
        ({"rewards": {"a": "exact"}, "correct_if": ["b"]}, "names no reward 'b'"),
        ({"rewards": {"a": {"rewards": {"b": "exact"}}}}, "List them all in one"),
        ({"rewards": {"a": {"name": "length", "mots": 3}}}, r"rewards.a: unknown key 'mots'"),
        ({"function": size, "measure": "win_rate"}, "make no win rate"),
        ([size, 0.5], "`reward` lists 0.5"),
        ([lambda completions, topics: []], "Did you mean 'topic'"),
    ],
)
def test_mistakes_are_named(reward, cause):
    with pytest.raises(ReflectoryError, match=cause):
        rewarded(reward, "5")


def test_a_sum_is_stored_without_what_only_sets_a_judges_pace():
    def stored(**pace):
        judge = {"endpoint": {"url": "http://127.0.0.1:1/v1", "name": "m", **pace}}
        return Grading({"rewards": {"judged": judge, "right": "auto"}}).grader.stored

    assert stored() == stored(concurrency=9)
    assert json.loads(stored())["rewards"]["right"] == {}
