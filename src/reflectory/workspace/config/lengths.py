"""Measuring problems against the contexts of the models that will read them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from reflectory.engine.chat.context_length import (
    SEAM_TOKENS,
    UNLIMITED,
    context_length,
    most_tokens,
    solution_tokens,
)
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.errors import ReflectoryError
from reflectory.tasks.labels import labels_by_source
from reflectory.tasks.problems import Problem

if TYPE_CHECKING:
    from reflectory.workspace.config.starting_models import StartingModel

BARE = "{question}"
LEARNT_TEMPLATE_TOKENS = 8  # the most that a new tokenizer's template adds to one message
_SETS_REPLY = {
    "train": "The `max_new_tokens` of an arm's training or of a trace",
    "validation": "The `max_new_tokens` of an arm's validation",
    "test": "evaluation.max_new_tokens",
}


@dataclass(frozen=True, order=True)
class Limit:
    """A prompt and a reply that must fit in a model's context."""

    split: str  # train, validation or test
    model: str
    reply: int = 0  # tokens
    wording: str = BARE  # its private context is shortened to fit, and so counts as empty
    imitates: bool = False  # the reply is the problem's own solution
    domains: tuple[str, ...] = ()  # of the problems that it holds for; all if there are none

    def message(self, problem: Problem) -> str:
        if self.wording == BARE:
            return problem.question
        known = {"question": problem.question, "answer": problem.answer or ""}
        return re.sub(r"\{(\w+)\}", lambda found: known.get(found[1], found[0]), self.wording)


class _Measurer:
    """A model as far as lengths go. Its tokenizer is loaded only once a problem needs it."""

    def __init__(self, plan: Mapping[str, Any], chat: ChatSettings, train: Sequence[Problem]):
        self.plan, self.settings, self.train = plan, chat, train
        self.is_new = plan["context"] is not None  # made from `config`

    @cached_property
    def model(self) -> "StartingModel":
        from reflectory.workspace.config.starting_models import StartingModel  # it imports torch

        return StartingModel(**self.plan["settings"])

    @cached_property
    def context(self) -> int:
        if self.is_new:
            return int(self.plan["context"])
        return context_length(self.config)

    @cached_property
    def config(self) -> Any:
        return None if self.is_new else self.model.model_copy(update={"shape": None}).architecture()

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.model.tokenizer(self.train), self.settings, config=self.config)

    @cached_property
    def template_tokens(self) -> int:
        if self.is_new:
            return len((self.settings.system or "").encode()) + LEARNT_TEMPLATE_TOKENS
        return len(self.chat.prompt("?", UNLIMITED)) + SEAM_TOKENS

    def surely_fits(self, limit: Limit, problem: Problem) -> bool:
        turns = [limit.message(problem), *(problem.solution_turns if limit.imitates else ())]
        return most_tokens(turns, problem, self.template_tokens) + limit.reply <= self.context

    def tokens(self, limit: Limit, problem: Problem) -> tuple[int, int]:
        """Of the prompt, and of the reply."""
        messages = problem.messages_ending_in(limit.message(problem))
        prompt = self.chat.encode_messages(messages, UNLIMITED, tools=problem.tools)
        imitated = solution_tokens(self.chat, problem) if limit.imitates else 0
        return len(prompt), limit.reply + imitated


class Lengths:
    """Tells curation which problems are too long. `plan` is what `length_limits` gives."""

    def __init__(self, plan: Mapping[str, Any]) -> None:
        self.plan, self.chat = plan, ChatSettings(**plan["chat"])
        self.limits = [Limit(**limit) for limit in plan["limits"]]
        self.measurers: dict[str, _Measurer] = {}

    def __call__(self, splits: Mapping[str, Sequence[Problem]]) -> Iterator[tuple[str, int, str]]:
        """The split and index of each problem that does not fit, and why."""
        # A model made from `config` learns its tokenizer from the training problems that are
        # left, so those are measured again until all fit, and the other splits last.
        train = dict(enumerate(splits["train"]))
        while True:
            self._learn_from([*train.values()])
            found = [(n, why) for n, p in train.items() if (why := self._excess("train", p))]
            for index, why in found:
                del train[index]
                yield "train", index, why
            if not (found and any(measurer.is_new for measurer in self.measurers.values())):
                break
        for name in (name for name in splits if name != "train"):
            for index, problem in enumerate(splits[name]):
                if why := self._excess(name.partition("/")[0], problem):
                    yield name, index, why
        self.require_room_for_labels(splits)

    def require_room_for_labels(self, splits: Mapping[str, Sequence[Problem]]) -> None:
        """A reply that is cut off is wrong, so a label that does not fit could never be given."""
        if not self.measurers:
            self._learn_from(splits.get("train", ()))
        for limit in (Limit(**limit) for limit in self.plan["short_replies"]):
            own = (splits[name] for name in splits if name.partition("/")[0] == limit.split)
            problems = [p for p in chain(*own) if p.domain in (limit.domains or [p.domain])]
            for labels in labels_by_source(problems).values():
                chat = self.measurers[limit.model].chat
                tokens, label = max((len(chat.reply(label)), label) for label in labels)
                if tokens > limit.reply:
                    raise ReflectoryError(
                        f"{_SETS_REPLY[limit.split]} is {limit.reply}, but {limit.model} needs "
                        f"{tokens} tokens to write the label {label!r} and stop. A reply that is "
                        f"cut off is wrong, so raise it to {tokens} or more."
                    )

    def _learn_from(self, train: Sequence[Problem]) -> None:
        for name, model in self.plan["models"].items():
            if name not in self.measurers or self.measurers[name].is_new:
                self.measurers[name] = _Measurer(model, self.chat, train)

    def _excess(self, split: str, problem: Problem) -> str | None:
        for limit in self.limits:
            if limit.split != split or problem.domain not in (limit.domains or [problem.domain]):
                continue
            measurer = self.measurers[limit.model]
            if (limit.imitates and not problem.solution) or measurer.surely_fits(limit, problem):
                continue
            prompt, reply = measurer.tokens(limit, problem)
            if prompt + reply > measurer.context:
                kind = "its solution" if limit.imitates else "the reply (max_new_tokens)"
                return (
                    f"its prompt takes {prompt:,} tokens and {kind} {reply:,}, but the context "
                    f"of {limit.model} is {measurer.context:,}"
                )
        return None
