"""The one place where text becomes token ids."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from reflectory.engine.chat.calling import Calling
from reflectory.engine.chat.histories import (
    StandIns,
    with_later_systems_loose,
    with_tools_in_words,
)
from reflectory.engine.chat.image_processing import ImageProcessing
from reflectory.engine.chat.parsed_calls import parsed_apart, parsed_reply
from reflectory.engine.chat.reply_format import (
    ANSWER,
    ANSWERED,
    ASKED,
    END_THINK,
    QUESTION,
    THINK,
    ReplyFormat,
)
from reflectory.engine.chat.templates import CANNOT_RENDER, ChatSettings, Template
from reflectory.engine.chat.tool_format import ANY_TOOL, ToolFormat
from reflectory.engine.model_input import FIRST_PLACEHOLDER, ModelInput
from reflectory.errors import ReflectoryError
from reflectory.images.references import REFERENCE, Reference, images_in, in_parts, without_images
from reflectory.tasks.environments.calls import read_calls
from reflectory.tasks.environments.tools import in_plain_words
from reflectory.tasks.environments.turns import before_calls, one_call_at_a_time
from reflectory.tasks.messages import Message, split_calls, with_loose_results_as_users
from reflectory.tasks.problems import Problem, user_message
from reflectory.tasks.prompts import Context, without_middle

_ELLIPSIS = " [...] "


@dataclass(frozen=True)
class _Between:
    """The template's text around an observation, from one reply's stop token to the next reply."""

    before: str
    after: str
    trims: bool  # the observation


class Chat:
    """A tokenizer with a recipe's chat settings and every id that ends a reply."""

    def __init__(
        self,
        tokenizer: Any,
        settings: ChatSettings,
        stop_ids: Iterable[int] = (),
        config: Any = None,  # the model's, which says whether it reads images
    ) -> None:
        self.tokenizer = tokenizer
        self.settings = settings
        self.images = ImageProcessing.of(config, tokenizer, settings.image_options)
        self.vocabulary_size: int = max(tokenizer.get_vocab().values()) + 1
        self._special = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special
        }
        self._pieces: dict[int, str] = {}
        self._callings: dict[str, Calling | None] = {}
        spellings = "|".join(map(re.escape, self._special.values()))
        self._controls = re.compile(spellings or "(?!)")
        self._spells_special = self._controls.search
        try:
            self.template = Template(tokenizer, settings)
            if QUESTION not in self.template.render([ASKED], True):
                raise ValueError("it leaves out a message that is plain text")
            self.format = ReplyFormat.of(self.template)
        except CANNOT_RENDER as error:
            raise ReflectoryError(
                f"The chat template of {tokenizer.name_or_path} cannot be used: {error}. "
                "Choose a model for text, or put another chat_template.jinja in its folder."
            ) from error

        # The first is the one that demonstrations end on.
        declared = [i for i in (tokenizer.eos_token_id, *stop_ids) if i is not None]
        self._ending, end_of_turn = self._end_of_turn(declared)
        self.stop_ids = tuple(dict.fromkeys([*end_of_turn, *declared]))
        if not self.stop_ids:
            raise ReflectoryError(f"{tokenizer.name_or_path} has no token that ends a reply.")

    def encode_messages(
        self,
        messages: Sequence[Message],
        limit: int,
        opening: str = "",
        tools: str = "",
        prefilled: str | None = None,
    ) -> ModelInput:
        """The prompt for a reply to these messages.

        The last user turn's content may be a `Context`, whose private part loses its middle if
        the prompt is longer than `limit` tokens. Nothing else is ever cut.

        `opening` is the first words of the answer, written for the model with no thought before
        them. `tools` are the JSON schemas of those that the model may call. `prefilled` takes the
        place of what the template writes after the assistant's role.
        """
        place = max(n for n, message in enumerate(messages) if message["role"] == "user")
        earlier, last, later = messages[:place], messages[place]["content"], messages[place + 1 :]
        begun = self._joined(self.format.skip + self.format.header, opening) if opening else []

        def encoded(question: str) -> list[int]:
            asked = [*earlier, user_message(question), *later]
            return self._joined(*self.rendered(asked, tools, prefilled)) + begun

        while len(tokens := encoded(str(last))) > limit:
            if isinstance(last, str) or not last.private:
                start = without_images(str(last))[:60]
                raise ReflectoryError(
                    f"A prompt of {len(tokens)} tokens does not fit the {max(limit, 0)} that "
                    f"{self.tokenizer.name_or_path} has left beside the reply. Lower "
                    f"max_new_tokens, or shorten the prompt that starts {start!r}."
                )
            last = replace(last, private=self._shortened(last.private, len(tokens) - limit))
        return ModelInput(tuple(tokens))

    def prompt(self, message: str | Context, limit: int, **options: Any) -> list[int]:
        """The ids of `encode_messages` for a single user's message."""
        return list(self.encode_messages([user_message(message)], limit, **options).ids)

    def reply(self, text: str, tools: str = "") -> list[int]:
        """A text with <think> tags, as this model would write it after its prompt."""
        thought, answer = self.format.laid_out(text)
        if answer is None:
            return [*self._joined(*thought), self.stop_ids[0]]
        if (calls := read_calls(answer, tools)) and not any(call.error for call in calls):
            # `with_calls` is how calls from elsewhere are held, however like its own they look.
            is_foreign, usual_stop = split_calls(answer)[1], self._spelling(self.stop_ids[0])
            if not (calling := self._calling(tools)):
                answer = in_plain_words(answer, tools)
            elif is_foreign or not calling.is_own(answer, usual_stop):
                said, made = before_calls(answer, tools), [call.in_message for call in calls]
                with suppress(*CANNOT_RENDER):
                    return self._calling_reply(thought, calling.calls(said, made))
        *earlier, markup = thought
        answer = answer.removeprefix(self.format.header).removesuffix(self._ending)
        tokens = self._joined(*earlier, markup + self.format.header, answer, self._ending)
        return [*tokens, self.stop_ids[0]]

    def solution(self, problem: Problem) -> list[int]:
        """As `reply`, for a problem outside any environment, whose solution may end on calls."""
        text = problem.solution or ""
        has_called = problem.is_conversation and any("tool_calls" in m for m in problem.messages)
        tools = problem.tools or ANY_TOOL * has_called
        said, calls = split_calls(text)
        thought, answer = self.format.laid_out(said)
        if not (calling := self._calling(tools) if calls else None) or answer is None:
            return self.reply(text)
        try:
            return self._calling_reply(thought, calling.calls(answer, calls))
        except CANNOT_RENDER as error:
            raise self._refusal(problem.question, error) from error

    def observation(
        self, text: str, tools: str = "", prefilled: str | None = None, action: str = ""
    ) -> list[int]:
        """What follows a reply's stop token: this text as a turn, and the next reply's start.

        If `action`, the reply, calls `tools`, each result is a message of its own.
        """
        text = self._tags.sub(r"\g<0> ", text) if tools else text
        text = "".join(in_parts(text))
        if calling := self._calling(tools):
            *parts, after = calling.results(action, text)
        else:
            around = self._around_message
            parts, after = [around.before, text.strip() if around.trims else text], around.after
        return self._joined(*parts, self._prefilling(after, prefilled)) or [self.stop_ids[0]]

    def turns(self, dialogue: Sequence[str], tools: str = "") -> list[tuple[str, list[int]]]:
        """The text and the tokens of each action and observation, whoever played the episode."""
        if (calling := self._calling(tools)) and not calling.takes_several:
            dialogue = one_call_at_a_time(dialogue, tools)
        return [
            (text, self.observation(text, tools, action=dialogue[n - 1]))
            if n % 2
            else (text, self.reply(text, tools))
            for n, text in enumerate(dialogue)
        ]

    def text_of_reply(self, tokens: Sequence[int], tools: str = "") -> str:
        """With its reasoning between <think> tags, whatever marks it and whoever opened it."""
        text, controls = self.decode(tokens), self._special.keys() & tokens
        spelt = str(self.tokenizer.decode([t for t in tokens if t not in self.stop_ids]))
        if (tagged := self.format.tagged(spelt)) != spelt or THINK in spelt or END_THINK in spelt:
            dropped = {self._special[token] for token in controls} - {THINK, END_THINK}
            text = re.sub("|".join(map(re.escape, dropped)), "", tagged)
        text = THINK * self.format.starts_open + text
        return (tools and self._with_parsed_calls(text, tokens, tools)) or text

    def closing(self, reply: Sequence[int]) -> list[int]:
        """The tokens that lead to the answer, if this unfinished reply has not got there."""
        text, header = self.text_of_reply(reply), self.format.header
        if THINK in text and END_THINK not in text:
            return self._encode_markup(self.format.closing + header)
        return [] if reply else self._encode_markup(self.format.skip + header)

    @cached_property
    def empty_thinking(self) -> tuple[int, ...]:
        """The tokens with which a model that is free to think goes straight to its answer."""
        is_free = self.format.thinks and not self.format.starts_closed
        # Whitespace at the end may join the answer's first token.
        markup = (self.format.skip + self.format.header).rstrip() if is_free else ""
        return tuple(self._encode_markup(markup))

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
        kept = [
            token for token in tokens if token < FIRST_PLACEHOLDER and token not in self.stop_ids
        ]
        return str(self.tokenizer.decode(kept, skip_special_tokens=True))

    def piece(self, token: int) -> str:
        """A token's text when it stands alone."""
        if token not in self._pieces:
            # A control token has no text, but the one that ends a thought counts as its tag.
            ends_thought = token in self._special and token in self._thought_end[:1]
            self._pieces[token] = END_THINK if ends_thought else self.decode([token])
        return self._pieces[token]

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds. A character in several tokens goes to the last of them."""
        pieces, so_far = [], ""
        for end in range(1, len(tokens) + 1):
            text = str(self.tokenizer.decode(tokens[:end]))
            whole = text if end == len(tokens) else text.rstrip("\ufffd")
            pieces.append(whole[len(so_far) :])
            so_far += pieces[-1]
        return pieces

    def rendered(
        self, messages: Sequence[Message], tools: str = "", prefilled: str | None = None
    ) -> list[str]:
        """The prompt as markup and text in turn. A text is apart if it spells a control token."""
        question = [message["content"] for message in messages if message["role"] == "user"][-1]
        calls = max(len(message.get("tool_calls", ())) for message in messages)
        # A template that is kept for tools is chosen only where some are defined.
        stand_in = "" if "tool_use" in self.template.texts else ANY_TOOL
        calling = self._calling(tools or stand_in) if tools or calls else None
        if (tools or calls) and not calling:
            messages, tools = with_tools_in_words(messages, tools), ""
        if (
            any(m["role"] == "system" for m in messages[1:])
            and not self.template.shows_later_system
        ):
            messages = with_later_systems_loose(messages)
        shown = [*map(self.format.with_thought_apart, with_loose_results_as_users(messages))]
        references = [one for message in shown for one in images_in(message["content"])]
        mark = self._image_mark if references else ""
        stand_ins = StandIns(self._controls)
        if self._spells_special(tools):
            tools = json.dumps(stand_ins.put_in(json.loads(tools)))
        try:
            text = self.template.render(stand_ins.put_in(shown), True, tools)
            if calling:
                calling.require_room_for(calls)
            if references:
                first, *rest = text.split(mark)
                if len(rest) != len(references):
                    raise ValueError("it does not show each image where it is")
                text = first + "".join(map(str.__add__, references, rest))
        except CANNOT_RENDER as error:
            raise self._refusal(question, error) from error
        return stand_ins.taken_out(self._prefilling(text, prefilled))

    def _refusal(self, question: str, error: Exception) -> ReflectoryError:
        return ReflectoryError(
            f"The chat template of {self.tokenizer.name_or_path} refuses the conversation "
            f"that ends in {question[:60]!r}: {error}"
        )

    def _prefilling(self, prompt: str, prefilled: str | None) -> str:
        return (
            prompt if prefilled is None else prompt.removesuffix(self.format.prefilled) + prefilled
        )

    def _joined(self, *parts: str) -> list[int]:
        """Markup and text in turn. Encoded apart, a control token spelt out in text stays text."""
        if references := images_in("".join(parts)):
            return self._seeing.with_placeholders(self._joined(*self._expanded(parts)), references)
        if not any(map(self._spells_special, parts[1::2])):
            return self._encode_markup("".join(parts))
        encoders = self._encode_markup, self.encode
        return [token for n, part in enumerate(parts) for token in encoders[n % 2](part)]

    def _expanded(self, parts: Sequence[str]) -> Iterator[str]:
        """Markup and text in turn, with each image's markup in place of its reference."""
        images = self._seeing
        for place, part in enumerate(parts):
            pieces = REFERENCE.split(part)
            marks = (
                self._image_mark.replace(images.token, images.expansion(r)[0]) for r in pieces[1::2]
            )
            pieces[1::2] = marks
            yield from pieces if place % 2 else ["".join(pieces)]

    @property
    def _seeing(self) -> ImageProcessing:
        if not self.images:
            raise ReflectoryError(
                f"{self.tokenizer.name_or_path} reads only text, and is shown an image. Choose a "
                "vision model or, if the images are not needed, name their column in "
                "`columns: {ignore: NAME}`."
            )
        return self.images

    @cached_property
    def _image_mark(self) -> str:
        """What the template writes for an image."""
        token, image = self._seeing.token, Reference("0" * 64)
        text = self.template.render([user_message(f"{QUESTION}{image}{ANSWER}")], True)
        between = text.partition(QUESTION)[2].partition(ANSWER)[0]
        return between if token in between else token  # some put all images first

    def _end_of_turn(self, declared: Sequence[int]) -> tuple[str, list[int]]:
        """The text that follows an answer, and the control token after that, if there is one."""
        last = self.template.render([ASKED, ANSWERED], False).partition(ANSWER)[2]
        ends = (self._special.keys() - self._thought_end) | {*declared}
        # Some templates write nothing after a reply, and the model stops on the next role's token.
        text = last if last.strip() else self._after_earlier_reply().partition(QUESTION)[0]
        for token in self._encode_markup(text):
            if token in ends:
                return text.partition(self._spelling(token))[0], [token]
        return "", []

    @cached_property
    def _thought_end(self) -> list[int]:
        return self._encode_markup(self.format.closing.strip())

    def _after_earlier_reply(self, message: str = QUESTION) -> str:
        with suppress(*CANNOT_RENDER):
            turns = [ASKED, ANSWERED, user_message(message)]
            return self.template.render(turns, True).partition(ANSWER)[2]
        return ""

    @cached_property
    def _around_message(self) -> _Between:
        between, found, after = self._after_earlier_reply().partition(QUESTION)
        if not found:
            raise ReflectoryError(
                f"The chat template of {self.tokenizer.name_or_path} does not take a second turn."
            )
        # Some templates end an earlier reply on another token than the one that the model wrote.
        tokens = self._encode_markup(between)
        ends = [t for t in tokens if t in self.stop_ids] or [
            t for t in tokens if t in self._special
        ]
        trims = f"{QUESTION}\t" not in self._after_earlier_reply(f"{QUESTION}\t")
        before = between.partition(self._spelling(ends[0]))[2] if ends else between
        return _Between(before, after, trims)

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        """The first character of any markup that is no control token, and so cannot stay text."""
        tags = self.template.tags() - {*self._special.values()}
        return re.compile(f"(?={'|'.join(map(re.escape, tags)) or '(?!)'}).")

    def _calling(self, tools: str) -> Calling | None:
        def sampled(markup: str) -> tuple[str, str] | None:
            written = self._through_stop(self._encode_markup(markup))
            text = self.text_of_reply(self._encode_markup(self.format.skip) + written, tools)
            return (text, self._spelling(written[-1])) if written else None

        if tools and tools not in self._callings:
            form = ToolFormat(self.template, self.format, tools)
            self._callings[tools] = Calling.tried(form, self._controls, sampled)
        return self._callings.get(tools)

    def _calling_reply(self, thought: list[str], calls: list[str]) -> list[int]:
        (*earlier, markup), (first, *rest) = thought, calls
        return self._through_stop(self._joined(*earlier, markup + first, *rest))

    def _with_parsed_calls(self, text: str, tokens: Sequence[int], tools: str) -> str:
        """A reply with its calls in JSON, if the tokenizer has a parser and that misses none."""
        thought, closed, rest = text.rpartition(END_THINK)
        if not getattr(self.tokenizer, "response_template", None) or THINK in rest:
            return ""
        own = read_calls(text, tools)
        lines = parsed_reply(self.template, tokens, tools)
        if not lines and own and all(call.error for call in own):
            ends = [n + 1 for n, t in enumerate(tokens) if closed and t in self._thought_end[-1:]]
            lines = parsed_apart(self.template, tokens[max(ends, default=0) :], tools)
        misses_none = len(lines) > max(len(own), 1)
        return thought + closed + "\n".join(filter(None, lines)) if misses_none else ""

    def _through_stop(self, tokens: list[int]) -> list[int]:
        """Up to and including the first stop token. Empty if there is none."""
        return tokens[: next((n + 1 for n, t in enumerate(tokens) if t in self.stop_ids), 0)]

    def _spelling(self, token: int) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(token))

    def _shortened(self, text: str, excess: int) -> str:
        if images_in(text):  # each goes whole or stays whole, and the loop comes back for more
            kept = len(text) - min(excess, len(text) // 8) - len(_ELLIPSIS) - 1
            return without_middle(text, kept) if kept > 1 else ""
        tokens = self.encode(text)
        half = (len(tokens) - excess - len(self.encode(_ELLIPSIS))) // 2
        if half <= 0:
            return ""
        shorter = self.decode(tokens[:half]) + _ELLIPSIS + self.decode(tokens[-half:])
        return shorter[: len(text) - 1]  # always shrinks, even where decoding adds characters

    def _encode_markup(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
