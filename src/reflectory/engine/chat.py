"""The one place where text becomes token ids."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from pydantic import Field, field_validator

from reflectory.errors import ReflectoryError
from reflectory.settings import Settings
from reflectory.tasks.environments.tools import instructions
from reflectory.tasks.wording import Context

_SLOT = "\ue000slot\ue000"  # private-use characters, which no template contains
_ELLIPSIS = " [...] "
_RESERVED_OPTIONS = {"add_generation_prompt", "conversation", "messages", "tokenize"}
_LOOKS_BOOLEAN = {"true", "false", "yes", "no", "on", "off"}
_ASKED = {"role": "user", "content": "?"}
_CALL_ID = "call00000"  # some templates insist on nine letters and digits
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "trial_tool",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
THINK, END_THINK = "<think>", "</think>"


class ChatSettings(Settings):
    """How every model is prompted."""

    system: str | None = None
    """The system prompt. If a template refuses the role, it opens the user's turn."""
    template_options: dict[str, bool | int | str] = Field(default_factory=dict)
    """Variables for the chat template, as in `{enable_thinking: false}`."""

    @field_validator("template_options")
    @classmethod
    def _reach_the_template(cls, options: dict[str, Any]) -> dict[str, Any]:
        for key, value in options.items():
            if key in _RESERVED_OPTIONS:
                raise ValueError(f"'{key}' is not a template variable, and cannot be set")
            if isinstance(value, str) and value.lower() in _LOOKS_BOOLEAN:
                raise ValueError(f"'{key}' is the text '{value}'. Write true or false, unquoted")
        return options


class Chat:
    """A tokenizer with a recipe's chat settings and every id that ends a reply."""

    def __init__(self, tokenizer: Any, settings: ChatSettings, stop_ids: Iterable[int] = ()):
        self.tokenizer = tokenizer
        self.settings = settings
        self.vocabulary_size: int = max(tokenizer.get_vocab().values()) + 1
        self._special = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special
        }
        self._pieces: dict[int, str] = {}
        spellings = "|".join(map(re.escape, self._special.values()))
        self._spells_special = re.compile(spellings or "(?!)").search
        bos = tokenizer.bos_token_id
        self._bos: int | None = bos if tokenizer.encode("a")[:1] == [bos] else None

        # The first is the one that demonstrations end on.
        candidates = (self._end_of_turn(), tokenizer.eos_token_id, *stop_ids)
        self.stop_ids = tuple(dict.fromkeys(i for i in candidates if i is not None))
        if not self.stop_ids:
            raise ReflectoryError(f"{tokenizer.name_or_path} has no token that ends a reply.")

    def prompt(
        self, message: str | Context, limit: int, opening: str = "", tools: str = ""
    ) -> list[int]:
        """The ids that ask `message`, ending in the reply's `opening` words.

        Past `limit` tokens, private context loses its middle. The question is never cut.
        `tools` are the JSON schemas of those that the model may call.
        """
        while len(tokens := self._encode_prompt(str(message), opening, tools)) > limit:
            if isinstance(message, str) or not message.private:
                raise ReflectoryError(
                    f"A prompt of {len(tokens)} tokens does not fit the {max(limit, 0)} that "
                    f"{self.tokenizer.name_or_path} has left beside the reply. Lower "
                    f"max_new_tokens, or shorten the prompt that starts {str(message)[:60]!r}."
                )
            message = replace(
                message, private=self._shortened(message.private, len(tokens) - limit)
            )
        return tokens

    @cached_property
    def opens_thinking(self) -> bool:
        """Whether the template starts each reply inside a thinking block."""
        return self._render("?").rstrip().endswith(THINK)

    def reply(self, text: str) -> list[int]:
        if self.opens_thinking:  # the reply must close that block, and not open a second
            thinks = END_THINK in text or text.startswith(THINK)
            text = text.removeprefix(THINK) if thinks else f"{END_THINK}\n\n{text}"
        return [*self.encode(text), self.stop_ids[0]]

    def observation(self, text: str, tools: str = "") -> list[int]:
        """What follows a reply's stop token: this text as a turn, and the next reply's start."""
        before, after = self._around_result if tools and self.has_tools else self._around_message
        return [*before, *self.encode(text), *after] or [self.stop_ids[0]]

    @cached_property
    def has_tools(self) -> bool:
        """Whether the template has a place for them."""
        with suppress(TemplateError, TypeError, ValueError):
            return "trial_tool" in self._render("?", tools=json.dumps([_TRIAL_TOOL]))
        return False

    @cached_property
    def _around_message(self) -> tuple[list[int], list[int]]:
        if not self.tokenizer.chat_template:
            return self._encode_markup("\n"), self._encode_markup("\n")
        return self._around([_ASKED, {"role": "assistant", "content": "."}], {"role": "user"})

    @cached_property
    def _around_result(self) -> tuple[list[int], list[int]]:
        call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        with suppress(TemplateError, ReflectoryError):
            return self._around([_ASKED, calling], {"role": "tool", "tool_call_id": _CALL_ID})
        return self._around_message

    def _around(self, earlier: list[Any], turn: dict[str, str]) -> tuple[list[int], list[int]]:
        """The template's tokens between two replies, before and after a turn's text."""

        def stops_in(turns: list[Any]) -> tuple[list[int], list[int], list[int]]:
            before, _, after = self._apply_template(turns, True).partition(_SLOT)
            tokens = self._encode_markup(before)
            stops = [place for place, token in enumerate(tokens) if token in self.stop_ids]
            return tokens, stops, self._encode_markup(after)

        # Templates rewrite earlier replies, so the reply's end is found by counting stop tokens.
        skipped = len(stops_in(earlier[:-1])[1])
        before, stops, after = stops_in([*earlier, {**turn, "content": _SLOT}])
        if len(stops) <= skipped or not after:
            raise ReflectoryError(
                f"The chat template of {self.tokenizer.name_or_path} does not take a second turn."
            )
        return before[stops[skipped] + 1 :], after

    def text_of_reply(self, tokens: Sequence[int]) -> str:
        """With the thinking block that the template opened, which it must still close."""
        return THINK * self.opens_thinking + self.decode(tokens)

    def encode(self, text: str) -> list[int]:
        """A control token that is spelt out in it stays text."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return list(self.tokenizer.encode(text, **options))

    def count_tokens(self, text: str) -> int:
        return len(self.encode(text))

    def single_tokens(self, words: Iterable[str]) -> frozenset[int]:
        """Those that spell one of these words whole, in any case, with or without a space."""
        cases = (c for word in words for c in (word, word.lower(), word.capitalize(), word.upper()))
        encoded = (self.encode(space + case) for case in cases for space in ("", " "))
        return frozenset(ids[0] for ids in encoded if len(ids) == 1) - {self.tokenizer.unk_token_id}

    def decode(self, tokens: Sequence[int]) -> str:
        kept = [token for token in tokens if token not in self.stop_ids]
        return str(self.tokenizer.decode(kept, skip_special_tokens=True))

    def piece(self, token: int) -> str:
        """Its text when it stands alone."""
        if token not in self._pieces:
            self._pieces[token] = self.decode([token])
        return self._pieces[token]

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds. A character in several tokens goes to the last of them."""
        pieces, shown = [], ""
        for end in range(1, len(tokens) + 1):
            text = str(self.tokenizer.decode(tokens[:end]))
            whole = text if end == len(tokens) else text.rstrip("\ufffd")
            pieces.append(whole[len(shown) :])
            shown += pieces[-1]
        return pieces

    def _encode_prompt(self, message: str, opening: str, tools: str) -> list[int]:
        if tools and not self.has_tools:
            message, tools = f"{instructions(tools)}\n\n{message}", ""
        if self._spells_special(message):
            # Encoded apart from the template, a control token spelt out in the text stays text.
            before, _, after = self._render(_SLOT, tools=tools).partition(_SLOT)
            tokens = self._encode_markup(before) + self.encode(message) + self._encode_markup(after)
        else:
            tokens = self._encode_markup(self._render(message, tools=tools))
        if self._bos is not None and tokens[:1] != [self._bos]:
            tokens.insert(0, self._bos)
        return tokens + self.encode(opening) if opening else tokens

    def _render(self, message: str, reply: str | None = None, tools: str = "") -> str:
        system = self.settings.system
        merged = f"{system}\n\n{message}" if system else message
        if not self.tokenizer.chat_template:
            return f"{merged}\n{reply or ''}"

        def render(**texts: str | None) -> str:
            turns = [{"role": role, "content": t} for role, t in texts.items() if t is not None]
            return self._apply_template(turns, reply is None, tools)

        if system:
            # Some templates refuse a system role. Its text then opens the user's turn.
            with suppress(TemplateError):
                return render(system=system, user=message, assistant=reply)
        return render(user=merged, assistant=reply)

    def _apply_template(self, turns: list[Any], wants_reply: bool, tools: str = "") -> str:
        options = self.settings.template_options | ({"tools": json.loads(tools)} if tools else {})
        text = self.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=wants_reply, **options
        )
        return str(text)

    def _end_of_turn(self) -> int | None:
        closing = self._encode_markup(self._render("?", reply=_SLOT).partition(_SLOT)[2])
        return next((token for token in closing if token in self._special), None)

    def _shortened(self, text: str, excess: int) -> str:
        tokens = self.encode(text)
        half = (len(tokens) - excess - len(self.encode(_ELLIPSIS))) // 2
        if half <= 0:
            return ""
        shorter = self.decode(tokens[:half]) + _ELLIPSIS + self.decode(tokens[-half:])
        return shorter[: len(text) - 1]  # always shrinks, even where decoding adds characters

    def _encode_markup(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
