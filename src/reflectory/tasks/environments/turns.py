"""How a dialogue holds a turn's calls and their results, and the same episode as messages.

A turn has one observation. After one call, that is the result as it is. After several, it is the
results numbered, with their later lines indented, so that no result can pass for two.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from reflectory.tasks.environments.calls import (
    ToolCall,
    read_calls,
    words_after_calls,
    words_before_calls,
)
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.messages import Message, with_calls
from reflectory.tasks.problems import Problem

_LATER_LINE = "\n    "


def as_observation(results: Sequence[str]) -> str:
    if len(results) == 1:
        return results[0]
    indented = (result.replace("\n", _LATER_LINE) for result in results)
    return "\n".join(f"[{number}] {result}" for number, result in enumerate(indented, 1))


def answered_calls(action: str, observation: str, tools: str) -> list[tuple[ToolCall, str]]:
    """Each call of a turn with its result. An observation with no numbers answers the first."""
    calls = read_calls(action, tools)
    before, *results = re.split(r"(?:\A|\n)\[\d+] ", observation)
    if before or not 1 < len(calls) == len(results):
        return [(call, observation) for call in calls[:1]]
    return [(c, text.replace(_LATER_LINE, "\n")) for c, text in zip(calls, results, strict=True)]


def as_seen(dialogue: Sequence[str]) -> tuple[str, ...]:
    """Without the thinking in its actions, which an environment is never sent."""
    return tuple(text if n % 2 else visible_reply(text).strip() for n, text in enumerate(dialogue))


def before_calls(action: str, tools: str) -> str:
    """A turn's thinking, and its words up to the first call."""
    thought, closed, _ = action.rpartition("</think>")
    return thought + closed + words_before_calls(action, tools)


def episode_messages(
    problem: Problem, dialogue: Sequence[str], every_word: bool = False
) -> list[Message]:
    """The messages that follow `problem.messages` in an episode, in the form of `tasks.messages`.

    Calls are in an assistant's `tool_calls`, and each result is a message of the role `tool`. Any
    other observation is a user's message. A template has no place for words after a call, but a
    grader must see them, and so asks for `every_word`.
    """
    messages: list[Message] = []
    ids = (f"call{number:05}" for number in count(_calls_within(problem)))
    for place in range(0, len(dialogue), 2):
        action, observation = dialogue[place], "".join(dialogue[place + 1 : place + 2])
        if not observation and place + 2 >= len(dialogue):  # the end, which nothing answered
            messages.append({"role": "assistant", "content": action})
        else:
            own, *answers = _turn_messages(action, observation, problem.tools, ids)
            if every_word and own["content"] != action:
                later = words_after_calls(action, problem.tools)
                own = {**own, "content": "\n".join(filter(None, [own["content"], later]))}
            messages += [own, *answers]
    return messages


def one_call_at_a_time(dialogue: Sequence[str], tools: str) -> list[str]:
    """The same episode, with a turn for each call. Its calls run in the same order."""
    turns: list[str] = []
    for place in range(0, len(dialogue), 2):
        action, *observation = dialogue[place : place + 2]
        answered = answered_calls(action, "".join(observation), tools)
        if len(answered) < 2:
            turns += [action, *observation]
            continue
        for number, (call, result) in enumerate(answered):
            said = "" if number else before_calls(action, tools)
            turns += [with_calls(said, [call.in_message]), result]
    return turns


def _turn_messages(action: str, observation: str, tools: str, ids: Iterator[str]) -> list[Message]:
    answered = answered_calls(action, observation, tools)
    if not answered:
        return [{"role": "assistant", "content": action}, {"role": "user", "content": observation}]
    calls = [replace(call, id=next(ids)) for call, _ in answered]
    # What could not be read has no place among the calls, so the turn's text is kept whole.
    said = action if any(call.error for call in calls) else before_calls(action, tools)
    results = (
        {"role": "tool", "content": result, "name": call.name, "tool_call_id": call.id}
        for call, (_, result) in zip(calls, answered, strict=True)
    )
    made = [call.in_message for call in calls]
    return [{"role": "assistant", "content": said, "tool_calls": made}, *results]


def _calls_within(problem: Problem) -> int:
    return sum(len(message.get("tool_calls", ())) for message in problem.messages)
