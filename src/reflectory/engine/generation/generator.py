"""What it takes to generate: model inputs and settings go in, and completions come out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from math import isnan
from typing import Protocol

from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput, Tokens
from reflectory.engine.spending import Size, decoding_flops, spend
from reflectory.engine.trajectory import Ending
from reflectory.settings import Settings

Replies = Mapping[int, Tokens]  # so far, by the index of their prompts, in the order of the rows


class DecodingHook:
    """Lets a method take part in decoding. This base class changes nothing.

    A hook serves a single call of `generate`, so it may keep state. If memory runs out, a reply
    starts over, and the hook sees it empty again.
    """

    def around_forward(self, replies: Replies) -> AbstractContextManager[None]:
        """Around the pass in which the model reads each reply's last token."""
        return nullcontext()

    def adjust(self, logits: Tensor, replies: Replies) -> Tensor:
        """[rows, vocabulary], for each reply's next token."""
        return logits

    def pauses(self, index: int, reply: Tokens) -> bool:
        """Whether to leave this reply unfinished after its last token."""
        return False


class Sampling(Settings):
    """How replies are sampled."""

    max_new_tokens: PositiveInt = 256
    """The most tokens in a reply, or in one turn of an episode."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature. At 0, the likeliest token is always chosen."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample only from the likeliest tokens that together have this much probability."""
    batch_rows: PositiveInt = 64
    """The most replies that are generated at the same time. Lower it to save memory."""


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # NaN for the tokens of observations
    ending: Ending = Ending.TRUNCATED
    sampler_gaps: list[float] = field(default_factory=list)  # if the trainer recomputed `logprobs`


def spend_on(size: Size, prompts: Sequence[ModelInput], completions: Sequence[Completion]) -> None:
    """Count one call of `generate`, with the completions of all processes."""
    sampled = sum(not isnan(p) for one in completions for p in one.logprobs)
    lengths = [len(one.tokens) for one in completions]
    spend("sampled", sampled, decoding_flops(size, prompts, lengths, sampled))


@dataclass(frozen=True)
class TurnHandler:
    """Gives the observation after each turn of an episode, so that its row keeps its cache."""

    # A prompt's index and the turn that was just written -> tokens to read, or none to end there
    observe: Callable[[int, Tokens], Tokens]
    room: int  # the most tokens that any row gains


class Generator(Protocol):
    """Writes a model's replies. `LocalGenerator` does so here, and `ServedGenerator` on vLLM."""

    @property
    def chat(self) -> Chat: ...

    @property
    def max_length(self) -> int: ...

    def generate(
        self,
        prompts: Sequence[ModelInput],
        sampling: Sampling,
        seed: int,
        *,
        label: str | None = None,
        turn_handler: TurnHandler | None = None,
        hook: DecodingHook | None = None,
    ) -> list[Completion]:
        """One completion for each prompt. With a `label`, progress is shown under it."""

    def sync_weights(self, policy: LanguageModel) -> None:
        """Generate with this model's present weights from now on."""
