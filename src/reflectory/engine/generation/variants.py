"""Ways of decoding that spend reflection differently. They are stored beside a model."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reflectory.engine.chat.reply_format import END_THINK
from reflectory.engine.generation.generator import DecodingHook, Replies
from reflectory.engine.generation.reasoning_steps import just_wrote
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import Tokens
from reflectory.engine.transfer import upload
from reflectory.errors import ReflectoryError
from reflectory.storage import read_json, write_json
from reflectory.tasks.grading.candidates import candidates

DECODING = "decoding.json"
_ENDS_SENTENCE = re.compile(r"\n|[.!?]\s*$")

Variant = Callable[[LanguageModel], DecodingHook]


@dataclass
class WhileThinking(DecodingHook):
    """A reply with no thinking block counts as thinking throughout."""

    model: LanguageModel
    finished: set[int] = field(default_factory=set, init=False)

    def thinking(self, replies: Replies) -> list[bool]:
        chat = self.model.chat
        # A reply starts over if memory runs out.
        self.finished -= {n for n, reply in replies.items() if not reply}
        self.finished |= {n for n, reply in replies.items() if just_wrote(chat, reply, [END_THINK])}
        return [index not in self.finished for index in replies]


def triangle(position: int, amplitude: float, period: int) -> float:
    """It starts at 0, and rises first."""
    return 4 * amplitude / period * abs((position - period / 4) % period - period / 2) - amplitude


@dataclass
class Wave(WhileThinking):
    """Adds a triangular wave, over the reply's length, to these tokens' logits."""

    tokens: Sequence[int]
    amplitude: float
    period: int

    def adjust(self, logits: Tensor, replies: Replies) -> Tensor:
        shifts = [triangle(len(reply), self.amplitude, self.period) for reply in replies.values()]
        shifts = [shift * on for shift, on in zip(shifts, self.thinking(replies), strict=True)]
        columns = upload(self.tokens, logits.device, torch.long)
        logits[:, columns] += upload(shifts, logits.device, logits.dtype)[:, None]
        return logits


@dataclass
class Steer(WhileThinking):
    """Adds a vector to one layer's output, at each token that ends a step.

    With a `gauge`, the vector is first multiplied by gauge . h + offset, where h is that output.
    """

    shift: Sequence[float]  # [hidden size]
    layer: int  # from 1
    step_ends: Sequence[str]
    gauge: Sequence[float] = ()  # [hidden size]
    offset: float = 0

    def __post_init__(self) -> None:
        self.model.can_use_cuda_graphs = False  # one would replay a step's shifts for ever

    @contextmanager
    def around_forward(self, replies: Replies) -> Iterator[None]:
        ends = (just_wrote(self.model.chat, reply, self.step_ends) for reply in replies.values())
        waiting = [end and on for end, on in zip(ends, self.thinking(replies), strict=True)]

        def steer(_layer: object, _inputs: object, output: Any) -> None:
            # [1, rows, hidden size] with shared prefixes, and otherwise [rows, 1, hidden size].
            # A model that decodes its rows one by one comes here once for each.
            hidden = output[0] if isinstance(output, tuple) else output
            if hidden.shape[1] > 1 and not self.model.shares_prefixes:
                raise ReflectoryError(f"{self.model.name} keeps no cache, so it cannot be steered.")
            rows, on_device = hidden.shape[:2].numel(), partial(upload, device=hidden.device)
            if any(steered := waiting[:rows]):
                steered += [False] * (rows - len(steered))  # rows of padding
                shift = on_device(self.shift, dtype=hidden.dtype)
                scales = on_device(steered, dtype=torch.float32).view(*hidden.shape[:2], 1)
                if self.gauge:  # not as a product of matrices, which autocast would round
                    read = hidden.float() * on_device(self.gauge, dtype=torch.float32)
                    scales *= read.sum(-1, keepdim=True) + self.offset
                hidden += scales.to(hidden.dtype) * shift
            del waiting[:rows]

        with self.model.layers()[self.layer - 1].register_forward_hook(steer):
            yield


@dataclass
class StopEarly(WhileThinking):
    """Ends the thinking once it has come to so many candidate answers."""

    max_candidates: int
    found: Counter[int] = field(default_factory=Counter, init=False)
    read: Counter[int] = field(default_factory=Counter, init=False)  # tokens that were searched
    forced: dict[int, deque[int]] = field(default_factory=dict, init=False)

    def adjust(self, logits: Tensor, replies: Replies) -> Tensor:
        chat, thinking = self.model.chat, self.thinking(replies)
        for row, (index, reply) in enumerate(replies.items()):
            if not reply:  # it starts, or starts over
                self.found[index] = self.read[index] = 0
                self.forced.pop(index, None)
            is_searched = thinking[row] and index not in self.forced
            if is_searched and self._ends_sentence(reply, logits[row]):
                self.found[index] += len(candidates(chat.decode(reply[self.read[index] :])))
                self.read[index] = len(reply)
                if self.found[index] >= self.max_candidates:
                    self.forced[index] = deque(chat.closing(reply) or chat.stop_ids[:1])
            if self.forced.get(index):
                logits[row] = -torch.inf
                logits[row, self.forced[index].popleft()] = 0
        return logits

    def _ends_sentence(self, reply: Tokens, next_logits: Tensor) -> bool:
        piece = self.model.chat.piece
        if not reply or not _ENDS_SENTENCE.search(last := piece(reply[-1])):
            return False
        is_decimal_point = last.endswith(".") and piece(int(next_logits.argmax()))[:1].isdigit()
        return not is_decimal_point


_KINDS: dict[str, Callable[..., DecodingHook]] = {
    "wave": Wave,
    "steer": Steer,
    "early_stop": StopEarly,
}


def save_variant(folder: Path, kind: str, **settings: object) -> None:
    write_json(folder / DECODING, {"kind": kind, "settings": settings})


def variant_beside(folder: Path) -> Variant | None:
    if not (folder / DECODING).exists():
        return None
    stored = read_json(folder / DECODING)
    return partial(_KINDS[stored["kind"]], **stored["settings"])
