"""The fields of a request, and how they give way to a server that refuses some of them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from reflectory.images.pictures import data_url
from reflectory.images.references import REFERENCE, images_in, in_parts

# Left unsaid, vLLM takes these from the model's own files, and llama.cpp from its own defaults.
# These values turn them off, as they are for a local model. Hosted APIs refuse or ignore them.
PLAIN_SAMPLING = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Conversation:
    """What one reply is asked for. Its messages and tools are in the API's own form."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    sample: int = 1  # tells apart the replies to conversations that are alike
    max_tokens: int | None = None  # in place of the batch's

    @property
    def subject(self) -> str:
        """What its seed comes from. Not its place, so adding problems keeps the earlier replies."""
        *earlier, last = self.messages
        is_question = not self.tools and all(message["role"] == "system" for message in earlier)
        return last["content"] if is_question else json.dumps(self.messages, sort_keys=True)


@dataclass(frozen=True, eq=False)
class Request:
    fields: Mapping[str, Any]
    extra: Mapping[str, Any]  # the user's own. They have the last word, and never give way.
    prefers_greedy: bool = False  # a temperature of 0 is a wish, and no part of an experiment

    @property
    def identity(self) -> tuple[str, int | None]:
        """The same whatever gave way. The seed tells samples apart even if it is not sent."""
        return self._as_json(self.fields), self.fields.get("seed")

    def with_more_tokens(self, more: int) -> Self:
        if "max_tokens" not in self.fields:
            return self
        return replace(self, fields={**self.fields, "max_tokens": self.fields["max_tokens"] + more})

    def body(self, refused: frozenset[str]) -> str:
        left_out = refused & self._dispensable
        fields = {name: value for name, value in self._all.items() if name not in left_out}
        if "max_tokens" in left_out:
            fields["max_completion_tokens"] = self.fields["max_tokens"]
        # Only now, so that a batch does not hold all of its images at once.
        return self._as_json(fields | {"messages": [*_with_images(fields["messages"])]})

    def blamed_by(self, complaint: str, refused: frozenset[str], guess: bool) -> frozenset[str]:
        """Which further fields to do without. With `guess`, also if the server names none."""
        suspects, named = self._dispensable - refused, set(re.findall(r"\w+", complaint))
        if "max_completion_tokens" not in named:
            suspects -= {"max_tokens"}  # a server that ignored the other name would set no limit
        if blamed := suspects & named:
            return blamed
        return suspects - {"temperature", "max_tokens"} if guess else frozenset()

    @property
    def _all(self) -> dict[str, Any]:
        return {**(PLAIN_SAMPLING if self.fields.get("temperature") else {}), **self.fields}

    @property
    def _dispensable(self) -> frozenset[str]:
        """Fields without which the request still asks for the same."""
        usual = {**PLAIN_SAMPLING, "top_p": 1, "temperature": 1}
        names = {name for name, value in self._all.items() if usual.get(name) == value}
        names |= {"seed", "max_tokens"}
        if self.prefers_greedy and self.fields.get("temperature") == 0:
            names.add("temperature")
        return frozenset(names & self._all.keys() - self.extra.keys())

    def _as_json(self, fields: Mapping[str, Any]) -> str:
        sent = {key: value for key, value in {**fields, **self.extra}.items() if value is not None}
        return json.dumps(sent, sort_keys=True)


def _with_images(messages: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """The API takes images only from the user. Those of tools follow the last of their results."""
    waiting: list[str] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        text = message.get("content")
        if not (isinstance(text, str) and images_in(text)):
            yield message
        elif message["role"] == "user":
            yield {**message, "content": _as_parts(text)}
        else:
            waiting += images_in(text)
            yield {**message, "content": REFERENCE.sub("(shown below)", text)}
        if waiting and following.get("role") != "tool":
            yield {"role": "user", "content": _as_parts("".join(waiting))}
            waiting = []


def _as_parts(text: str) -> list[dict[str, Any]]:
    return [
        {"type": "image_url", "image_url": {"url": data_url(part)}}
        if place % 2
        else {"type": "text", "text": part}
        for place, part in enumerate(in_parts(text))
        if part
    ]
