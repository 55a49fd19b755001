"""The messages of a conversation, in the one form that chat templates are given."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from reflectory.errors import ReflectoryError

# A `role` and its `content`. An assistant's may have `tool_calls`, and a `weight` of 0 if it is
# not to be imitated. A tool's result has the `name` and `tool_call_id` of its call.
Message = Mapping[str, Any]
Call = dict[str, Any]  # as OpenAI writes one, except that its `arguments` are an object

_TAGGED_CALL = re.compile(r"<tool_call>\s*(\{.*\})\s*</tool_call>\s*", re.S)


def as_call(given: Any) -> Call:
    """From a call with or without its `function` wrapper. A ValueError says what is wrong."""
    if not (function := _named_function(given)):
        raise ValueError("a tool call needs a `name`")
    arguments = function.get("arguments") or function.get("parameters") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the `arguments` of a tool call must be a JSON object")
    called = {"name": function["name"], "arguments": arguments}
    return {"id": str(given.get("id") or ""), "type": "function", "function": called}


def stored_tools(tools: Sequence[Any]) -> str:
    """As a problem carries them, each in its `function` wrapper."""
    wrapped = []
    for tool in tools:
        if not (function := _named_function(tool)):
            raise ReflectoryError(f"A tool must be a JSON schema with a `name`, not {tool!r:.60}.")
        own = {key: value for key, value in function.items() if key != "type"}
        wrapped.append({"type": "function", "function": own})
    return json.dumps(wrapped, ensure_ascii=False) if wrapped else ""


def _named_function(given: Any) -> Mapping[str, Any] | None:
    function = (given.get("function") or given) if isinstance(given, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    return function if name and isinstance(name, str) else None


def with_calls(text: str, calls: Sequence[Call]) -> str:
    """A reply as plain text, which is how a solution holds its calls."""
    written = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
    return "\n".join(filter(None, [text, *(f"<tool_call>\n{c}\n</tool_call>" for c in written)]))


def split_calls(reply: str) -> tuple[str, list[Call]]:
    """The reverse of `with_calls`. What is no readable call stays text."""
    calls: list[Call] = []
    # A line break in a call's arguments is escaped, so no argument can hold this mark.
    while (start := reply.rfind("<tool_call>\n")) >= 0:
        found = _TAGGED_CALL.fullmatch(reply, start)
        try:
            calls.insert(0, as_call(json.loads(found[1]) if found else None))
        except ValueError:
            break
        reply = reply[:start].removesuffix("\n")
    return reply, calls


def text_of(message: Message) -> str:
    return with_calls(message["content"], message.get("tool_calls", ()))


def checked(messages: Sequence[Any]) -> list[Message]:
    """With only the keys that count. Each call gets an id, and each result that of its call."""
    found: list[Message] = []
    waiting: list[Call] = []  # for their results
    count, has_replied = 0, False
    for number, given in enumerate(messages, 1):
        roles = ["system"] * (number == 1 or has_replied) + ["user", "assistant", "tool"]
        if not isinstance(given, Mapping) or given.get("role") not in roles:
            raise ReflectoryError(
                f"Message {number} of a conversation needs a `role` among {', '.join(roles)}, "
                f"but it is {str(given)[:80]}."
            )
        try:
            calls = [as_call(call) for call in given.get("tool_calls") or ()]
        except ValueError as error:
            raise ReflectoryError(f"Message {number} of a conversation: {error}.") from None
        message = {"role": given["role"], "content": given.get("content")}
        if calls and message["content"] is None:
            message["content"] = ""
        if not isinstance(message["content"], str):
            raise ReflectoryError(
                f"Message {number} of a conversation must have plain text as its `content`. "
                "To show an image, put `reflectory.image(FILE)` in that text."
            )
        if given["role"] == "assistant":
            for call in calls:
                # Some templates insist on nine letters and digits.
                call["id"], count = call["id"] or f"call{count:05}", count + 1
            message |= {"tool_calls": calls} if calls else {}
            message |= {"weight": 0} if given.get("weight") == 0 else {}
            waiting, has_replied = list(calls), True
        elif given["role"] == "tool" and waiting:
            call = _answered(waiting, given)
            waiting.remove(call)
            message |= {"name": call["function"]["name"], "tool_call_id": call["id"]}
        found.append(message)
    return found


def _answered(waiting: Sequence[Call], result: Message) -> Call:
    """The call with the result's id, or else the first to its tool, or else the first."""
    same_id = [call for call in waiting if call["id"] == result.get("tool_call_id")]
    same_tool = [call for call in waiting if call["function"]["name"] == result.get("name")]
    return (same_id or same_tool or waiting)[0]


def with_loose_results_as_users(messages: Sequence[Message]) -> list[Message]:
    """The result of a call that was made in plain text comes back in a user's turn."""
    shown: list[Message] = []
    follows_one = False
    for message in messages:
        is_loose = message["role"] == "tool" and "tool_call_id" not in message
        if is_loose:
            message = {"role": "user", "content": message["content"]}
        # Many templates want the speakers to take turns.
        if (is_loose or follows_one) and shown and shown[-1]["role"] == message["role"] == "user":
            message = {**message, "content": f"{shown.pop()['content']}\n\n{message['content']}"}
        shown.append(message)
        follows_one = is_loose
    return shown
