"""Talking to a model in a terminal, beside the one that it was trained from."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.episodes import generate
from reflectory.engine.generation.generator import DecodingHook, Replies, Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.generation.variants import variant_beside
from reflectory.engine.loading.precision import DTYPES
from reflectory.engine.loading.pretrained import load_network, load_tokenizer, usual_precision, wrap
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import Tokens
from reflectory.engine.trajectory import Ending, Request
from reflectory.errors import ReflectoryError
from reflectory.methods.asking import LocalWriter
from reflectory.methods.strategy import StoredStrategy
from reflectory.mining.heuristics import Heuristics
from reflectory.progress import note
from reflectory.seeding import derive_seed
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.messages import Message
from reflectory.tasks.problems import Problem, user_message
from reflectory.training.replies import as_text
from reflectory.workspace.cli.trained_models import folder_of, start_of

NEW = "/new"


def chat_with(name: str, alone: bool, system: str | None, sampling: Sampling) -> None:
    folder = folder_of(name)
    folders = {name: folder}
    if not alone and (start := start_of(folder)):
        folders["its start"] = start
    # Both read the trained model's template, which holds the system prompt that it was tested with.
    settings, dtype = ChatSettings(system=system), DTYPES[usual_precision()]
    tokenizer = load_tokenizer(folder)
    resources = Resources({}, settings)
    speakers = [
        _Speaker(
            wrap(load_network(own, dtype), tokenizer, settings, label, dtype),
            own,
            StoredStrategy.beside(own, resources),
        )
        for label, own in folders.items()
    ]
    note(f"Type a message. {NEW} starts a new conversation, and Ctrl-D ends.")
    for turn, line in enumerate(_typed_messages()):
        for speaker in speakers:
            if line == NEW:
                speaker.history.clear()
                continue
            try:
                speaker.answer(line, sampling, derive_seed(0, turn))
            except ReflectoryError as error:
                note(f"{error} Type {NEW} to start a new conversation.")


def _typed_messages() -> Iterator[str]:
    """A line that ends in a backslash goes on in the next."""
    if is_terminal := sys.stdin.isatty():
        import readline  # noqa: F401  It gives `input` the arrow keys, and lines of any length.
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    lines: list[str] = []
    while True:
        try:
            line = input(("  " if lines else "> ") * is_terminal)
        except EOFError:
            return
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if message := "\n".join(lines).strip():
                yield message
            lines = []


@dataclass
class _Speaker:
    """It sees its own earlier replies, and not the other model's."""

    model: LanguageModel
    folder: Path
    strategy: StoredStrategy | None
    history: list[Message] = field(default_factory=list)

    def answer(self, line: str, sampling: Sampling, seed: int) -> None:
        problem = Problem.from_messages([*self.history, user_message(line)])
        own = self.strategy
        is_usable = own and not own.strategy.needs_episodes
        made = self._solved(own, problem, sampling, seed) if own and is_usable else None
        text, truncated = made or self._streamed(Request(problem), sampling, seed)
        if truncated:
            note(f"The reply was cut off at --max-new-tokens {sampling.max_new_tokens}.")
        # Chat templates leave the reasoning of earlier turns out.
        reply = {"role": "assistant", "content": visible_reply(text).strip()}
        self.history += [user_message(line), reply]

    def _solved(
        self, own: StoredStrategy, problem: Problem, sampling: Sampling, seed: int
    ) -> tuple[str, bool]:
        write = LocalWriter(LocalGenerator(self.model))
        [made] = own.strategy.attempts(write, [problem], sampling, seed)
        print(as_text(f"{self.model.name}, after {len(made.calls)} calls: {made.response}"))
        return made.response, made.truncated

    def _streamed(self, request: Request, sampling: Sampling, seed: int) -> tuple[str, bool]:
        if heuristics := Heuristics.beside(self.folder):
            request = heuristics.shown_with(request)
        variant = variant_beside(self.folder)
        printing = _Printing(self.model.chat, variant(self.model) if variant else DecodingHook())
        print(f"{as_text(self.model.name)}: ", end="", flush=True)
        try:
            [made] = generate(LocalGenerator(self.model), [request], sampling, seed, hook=printing)
            printing.finish(made.text)
        finally:
            print(flush=True)
        return made.text, made.ending is Ending.TRUNCATED


@dataclass
class _Printing(DecodingHook):
    """Shows a reply while it is written."""

    chat: Chat
    variant: DecodingHook
    shown: str = ""

    def around_forward(self, replies: Replies) -> AbstractContextManager[None]:
        return self.variant.around_forward(replies)

    def adjust(self, logits: Tensor, replies: Replies) -> Tensor:
        return self.variant.adjust(logits, replies)

    def pauses(self, index: int, reply: Tokens) -> bool:
        # The last token may hold part of a character.
        if (text := self.chat.text_of_reply(reply).rstrip("\ufffd")).startswith(self.shown):
            self._show(text)
        return self.variant.pauses(index, reply)

    def finish(self, text: str) -> None:
        if not text.startswith(self.shown):  # a marker of thinking was read as text at first
            self.shown, text = "", f"\n{text}"
        self._show(text)

    def _show(self, text: str) -> None:
        print(as_text(text[len(self.shown) :]), end="", flush=True)
        self.shown = text
