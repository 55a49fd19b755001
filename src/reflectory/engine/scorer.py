"""Scoring a student's tokens again under a view. Start reading at `score`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from reflectory.engine.chat.alignment import Alignment, unscored_positions
from reflectory.engine.cpu.products import fast_products
from reflectory.engine.distributed import RankShard, chunks
from reflectory.engine.forward import (
    ForwardInput,
    all_hidden,
    flops_of,
    of_each_input,
)
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput
from reflectory.engine.spending import Size, spend
from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError


@dataclass(frozen=True)
class View:
    """A model, and whose private context it reads. With no reader it sees the bare problem."""

    model: LanguageModel
    reader: str | None = None
    # If set, it reads only these domains' problems, and its scores of others mean nothing.
    domains: frozenset[str] | None = None

    def reads(self, trajectory: Trajectory) -> bool:
        return self.domains is None or trajectory.request.problem.domain in self.domains

    @property
    def scorer(self) -> "Scorer":
        return self.model.scorer or LocalScores


@dataclass(frozen=True)
class Distribution:
    """Next-token distributions at some trained positions, over the student's vocabulary."""

    logprobs: Tensor  # [positions, vocabulary]
    tokens: Tensor  # [positions]: what the student wrote there
    known: Tensor | None = None  # [vocabulary]: tokens that this view has; None if all

    @cached_property
    def sampled(self) -> Tensor:
        return self.logprobs.gather(-1, self.tokens[:, None])[:, 0]

    def top(self, k: int) -> Tensor:
        """[positions, k]: the likeliest token ids."""
        return self.logprobs.detach().topk(min(k, self.logprobs.shape[-1])).indices

    def overlap(self, other: "Distribution", k: int) -> Tensor:
        """[positions]: the share of its k likeliest tokens that are among the other's."""
        return (self.top(k)[:, :, None] == other.top(k)[:, None]).any(-1).float().mean(-1)

    def entropy(self) -> Tensor:
        return -(self.logprobs.exp() * self.logprobs).sum(-1)


class Detail(Enum):
    """How much a scorer tells of each next-token distribution. Each includes those above it."""

    SAMPLED = "the log-probabilities of the sampled tokens"
    TOP_K = "the log-probabilities of the top k tokens"
    FULL = "full distributions"


class Scores(ABC):
    """One view of every trained position of some trajectories, in their order.

    All of it is in the student's token ids and on the student's device. Distributions are
    to be had only at the positions in this process's `share`.
    """

    known: Tensor | None = None  # [vocabulary]: the tokens that this view has; None if all

    def __init__(
        self, view: View, trajectories: Sequence[Trajectory], student: LanguageModel
    ) -> None:
        self.view, self.vocabulary_size = view, student.chat.vocabulary_size
        written = [t.tokens[p] for t in trajectories for p in t.trained_positions]
        self.tokens = torch.tensor(written, device=student.device)
        self.share = RankShard(trajectories, student.device)

    @property
    @abstractmethod
    def sampled(self) -> Tensor:
        """[positions]: the log-probability of each token that the student wrote."""

    def near_top(
        self, k: int, candidates: Callable[[], Tensor] | None = None
    ) -> Callable[[Tensor], Distribution]:
        """Like `at`, but sure to be exact only for the sampled token, the top k and `candidates`.

        That gives [positions, any number] of ids, and is called only if they have to be known.
        Every process must make the same call.
        """
        raise self._lacking(Detail.TOP_K)

    def at(self, positions: Tensor | slice) -> Distribution:
        raise self._lacking(Detail.FULL)

    @property
    def knows_token(self) -> Tensor:
        """[positions]: false where `sampled` means nothing, as for a token that the view lacks."""
        if self.known is None:
            return torch.ones_like(self.tokens, dtype=torch.bool)
        return self.known[self.tokens]

    def _lacking(self, wanted: Detail) -> ReflectoryError:
        return ReflectoryError(
            f"This method needs {wanted.value} from '{self.view.model.name}', but its scorer "
            f"gives only {self.view.scorer.detail.value}. Score that model locally, or choose a "
            "method that needs less, such as `opd` with `tokens: sampled` or `top_k`."
        )


class Scorer(Protocol):
    """Scores the views of each model that has it as its `scorer`. The default is `LocalScores`."""

    @property
    def detail(self) -> Detail: ...

    def __call__(
        self,
        view: View,
        trajectories: Sequence[Trajectory],
        student: LanguageModel,
        temperature: float,
        micro_batch_tokens: int,
    ) -> Scores: ...

    def logprobs_of(
        self,
        model: LanguageModel,
        inputs: Sequence[ForwardInput],
        wanted: Sequence[Tensor],
        temperature: float,
        micro_batch_tokens: int,
    ) -> list[Tensor]:
        """For each input, [its logit positions, n]: those of the model's own ids that are wanted.

        Both are on the CPU. Every process must make the call, each with inputs of its own.
        """


def score(
    view: View,
    trajectories: Sequence[Trajectory],
    student: LanguageModel,
    temperature: float,
    micro_batch_tokens: int,
) -> Scores:
    """How likely the view finds what the student wrote. Every process must make the same call."""
    return view.scorer(view, trajectories, student, temperature, micro_batch_tokens)


class AlignedScores(Scores):
    """What local and served scores share: what the view reads, and the way to the student's ids."""

    @torch.no_grad()
    def __init__(
        self,
        view: View,
        trajectories: Sequence[Trajectory],
        student: LanguageModel,
        temperature: float,
        micro_batch_tokens: int,
    ) -> None:
        super().__init__(view, trajectories, student)
        self._student, self._temperature = student, temperature
        self._token_map = view.model.token_map(student)
        self.known = self._token_map.known if self._token_map else None
        every = [
            input_under(view, t, student)
            if view.reads(t)
            else ForwardInput.dummy(len(t.trained_positions))
            for t in trajectories
        ]
        self._inputs = [every[row] for row in self.share.rows]
        scored = sum(len(t.trained_positions) for t in trajectories if view.reads(t))
        spend("scored", scored, flops_of(Size.of(view.model), every))

        # A view cannot score a token that its own prompt writes, such as a student's <think> under
        # a template that opens the block itself. There the student's own distribution stands in,
        # which teaches nothing.
        unscored = [unscored_positions(t, student, view.model) for t in trajectories]
        pairs = zip(trajectories, unscored, strict=True)
        flags = [p in skipped for t, skipped in pairs for p in t.trained_positions]
        self._unscored = torch.tensor(flags, dtype=torch.bool, device=student.device)
        self._student_hidden = torch.empty(0)
        if inputs := [
            ForwardInput(
                trajectories[row].model_input.prefix(skipped[-1]), [p - 1 for p in skipped]
            )
            for row in self.share.rows
            if (skipped := unscored[row])
        ]:
            self._student_hidden = all_hidden(student, inputs, micro_batch_tokens)
        # [this share's positions]: the row of each unscored one in `_student_hidden`
        self._student_rows = self._unscored[self.share.positions].cumsum(0) - 1

    @property
    def knows_token(self) -> Tensor:
        return super().knows_token & ~self._unscored

    @torch.no_grad()
    def _distribution(
        self, logits_at: Callable[[Tensor], Tensor], positions: Tensor | slice
    ) -> Distribution:
        """`logits_at` takes places among this share's positions, and answers in the view's ids."""
        places = self.share.places_of(positions)
        logits = logits_at(places).to(self.tokens.device)
        if self._temperature != 1:
            logits = logits / self._temperature
        if self._token_map:
            logits = self._token_map.to_student(logits)
        if len(self._student_hidden):
            unscored = self._unscored[positions]
            stand_in = self._student_hidden[self._student_rows[places[unscored]]]
            logits[unscored] = self._student.logits(stand_in) / self._temperature
        return Distribution(logits.log_softmax(-1), self.tokens[positions], self.known)


class LocalScores(AlignedScores):
    """Runs the view's own network, and keeps only its hidden states.

    They are projected to the vocabulary when some positions are asked for, since all of a batch's
    distributions would not fit in memory at once.
    """

    detail = Detail.FULL

    @torch.no_grad()
    def __init__(
        self,
        view: View,
        trajectories: Sequence[Trajectory],
        student: LanguageModel,
        temperature: float,
        micro_batch_tokens: int,
    ) -> None:
        super().__init__(view, trajectories, student, temperature, micro_batch_tokens)
        # [this share's positions, hidden size], which has a width even if the share is empty
        inputs = self._inputs or [ForwardInput.dummy(0)]
        self._hidden = all_hidden(view.model, inputs, micro_batch_tokens)

    def at(self, positions: Tensor | slice) -> Distribution:
        return self._distribution(self._logits, positions)

    def near_top(
        self, k: int, candidates: Callable[[], Tensor] | None = None
    ) -> Callable[[Tensor], Distribution]:
        return self.at

    @cached_property
    def sampled(self) -> Tensor:
        return self.share.map(lambda at: [self.at(at).sampled], self.vocabulary_size)[0]

    @staticmethod
    @torch.no_grad()
    def logprobs_of(
        model: LanguageModel,
        inputs: Sequence[ForwardInput],
        wanted: Sequence[Tensor],
        temperature: float,
        micro_batch_tokens: int,
    ) -> list[Tensor]:
        def of_wanted(hidden: Tensor, chosen: Sequence[int]) -> Tensor:
            ids, found = torch.cat([wanted[index] for index in chosen]).to(hidden.device), []
            for chunk in chunks(ids, model.chat.vocabulary_size):
                logprobs = (model.logits(hidden[chunk]) / temperature).log_softmax(-1)
                found.append(logprobs.gather(-1, ids[chunk]))
            return torch.cat(found).cpu()

        return of_each_input(model, inputs, micro_batch_tokens, of_wanted)

    def _logits(self, places: Tensor) -> Tensor:
        with fast_products(self.view.model):
            return self.view.model.logits(self._hidden[places.to(self._hidden.device)])


def input_under(view: View, trajectory: Trajectory, student: LanguageModel) -> ForwardInput:
    """The conversation in the view's own template, followed by the student's tokens."""
    reply, request = Alignment(trajectory, student, view.model), trajectory.request
    prompt = view.model.chat.encode_messages(
        request.messages_for(view.reader),
        view.model.max_length - len(reply.tokens),
        tools=request.problem.tools,
        prefilled=reply.prefilled,
    )
    positions = [len(prompt) - 1 + reply.read_before[p] for p in trajectory.trained_positions]
    return ForwardInput(prompt.extended(reply.tokens), positions)


def own_logprobs(
    model: LanguageModel,
    sequences: Sequence[tuple[ModelInput, Sequence[int]]],
    temperature: float,
    budget: int,
) -> list[list[float]]:
    """The log-probabilities of the tokens at these positions of each sequence, as it stands."""
    inputs = [
        ForwardInput(whole.prefix(max(len(whole) - 1, 1)), [p - 1 for p in positions])
        for whole, positions in sequences
    ]
    following = [
        torch.tensor([whole.ids[p] for p in positions], dtype=torch.long)[:, None]
        for whole, positions in sequences
    ]
    found = LocalScores.logprobs_of(model, inputs, following, temperature, budget)
    return [own[:, 0].tolist() for own in found]
