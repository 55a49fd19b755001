"""What a hosted model wrote: reading it from a server's answer, and keeping it on disk."""

import hashlib
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reflectory.errors import ReflectoryError
from reflectory.storage import read_json, write_json

REPLIES = "REFLECTORY_REPLIES"  # the variable that names the folder of kept replies
# "requests" that were answered, their "tokens", and those "refused". Kept replies cost nothing.
PAID_FOR: Counter[str] = Counter()

# Servers have their own words for why a reply ended. Any that is not here means a fault.
_FINISHED = re.compile(r"((stop|eos|end)(ped|_\w+)?|completed?|finished|done|normal|success|null)?")
_OUT_OF_ROOM = re.compile(r"length|max_\w*tokens|token_limit|context|repetition")
_WITHHELD = re.compile(r"filter|sensitive|safety|refus|prohibited|block|recitation|moderat|guard")


@dataclass(frozen=True)
class Reply:
    text: str
    truncated: bool
    tokens: int
    # Why the server gave no reply. Then the text is empty, and counts as cut off.
    fault: str | None = field(default=None, compare=False)

    @property
    def has_answer(self) -> bool:
        """Whether there is any text besides reasoning."""
        return bool(self.text.rpartition("</think>")[2].partition("<think>")[0].strip())

    @property
    def is_empty(self) -> bool:
        """A model that spent all its tokens on reasoning was only cut off."""
        return not self.has_answer and not self.truncated


class Withheld(Exception):
    """The model or a filter declined this message, and would again."""


class Unfinished(Exception):
    """The server broke the reply off."""


def read_reply(completion: dict[str, Any]) -> Reply:
    choice = completion["choices"][0]
    reason, message = str(choice.get("finish_reason") or "").lower(), choice.get("message") or {}
    if _WITHHELD.search(reason) or message.get("refusal"):
        raise Withheld(message.get("refusal") or f"its finish_reason is '{reason}'")
    truncated = bool(_OUT_OF_ROOM.search(reason))
    if choice.get("error") or not (truncated or _FINISHED.fullmatch(reason)):
        raise Unfinished(f"its finish_reason is '{reason}'")
    content = message.get("content")
    text = _joined(content, "text")
    thinking = message.get("reasoning_content") or message.get("reasoning")
    if isinstance(content, list):
        thinking = thinking or _joined(content, "thinking")
    if thinking:
        text = f"<think>{_joined(thinking, 'text')}</think>{text}"
    tokens = int((completion.get("usage") or {}).get("completion_tokens") or 0)
    return Reply(_with_opening_tag(text).encode(errors="replace").decode(), truncated, tokens)


def _joined(content: Any, kind: str) -> str:
    """Content is text or a list of parts. Each part has its own content, named after its kind."""
    if isinstance(content, str):
        return content
    return "".join(_joined(part[kind], "text") for part in content or () if part["type"] == kind)


def _with_opening_tag(text: str) -> str:
    """Many chat templates open the thinking block in the prompt, which is not sent back."""
    before, closed, _ = text.partition("</think>")
    return f"<think>{text}" if closed and "<think>" not in before else text


class KeptReply:
    """The place on disk of the reply to one request."""

    def __init__(self, url: str, body: str, seed: int | None) -> None:
        name = hashlib.sha256(repr((url, body, seed)).encode()).hexdigest()
        self.path = Path(os.environ.get(REPLIES, ".reflectory/replies")) / name[:2] / f"{name}.json"

    def read(self) -> Reply | None:
        with suppress(FileNotFoundError, ReflectoryError, LookupError, TypeError, AttributeError):
            stored = read_json(self.path)
            reply = Reply(_with_opening_tag(stored["text"]), stored["truncated"], stored["tokens"])
            return None if reply.is_empty or not (reply.text or reply.tokens) else reply
        return None

    def write(self, reply: Reply) -> None:
        content = {"text": reply.text, "truncated": reply.truncated, "tokens": reply.tokens}
        write_json(self.path, content)
