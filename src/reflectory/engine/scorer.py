"""Scoring a student's tokens again under another view."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from reflectory.engine.attention.prefix_tree import cut_by_tokens
from reflectory.engine.chat.retelling import Retelling, unscored_positions
from reflectory.engine.distributed import RankShard
from reflectory.engine.model import TOKENS_SPENT, LanguageModel
from reflectory.engine.trajectory import Trajectory


@dataclass(frozen=True)
class View:
    """A model, and whose private context it reads. With no reader it sees the bare question."""

    model: LanguageModel
    reader: str | None = None
    # If set, it reads only these domains' problems, and its scores of others mean nothing.
    domains: frozenset[str] | None = None

    def reads(self, trajectory: Trajectory) -> bool:
        return self.domains is None or trajectory.request.problem.domain in self.domains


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


@dataclass(frozen=True)
class ForwardInput:
    """The ids that a model reads, and the positions whose outputs predict the trained tokens."""

    tokens: Sequence[int]
    logit_positions: list[int]

    @classmethod
    def as_written(cls, trajectory: Trajectory) -> "ForwardInput":
        return cls(trajectory.tokens[:-1], [p - 1 for p in trajectory.trained_positions])

    @classmethod
    def under(cls, view: View, trajectory: Trajectory, student: LanguageModel) -> "ForwardInput":
        """The view's own prompt, followed by the student's tokens."""
        told, request = Retelling(trajectory, student, view.model), trajectory.request
        prompt = view.model.chat.prompt(
            request.message_for(view.reader),
            view.model.max_length - len(told.tokens),
            tools=request.problem.tools,
            prefilled=told.prefilled,
        )
        logit_positions = [
            len(prompt) - 1 + told.read_before[p] for p in trajectory.trained_positions
        ]
        return cls([*prompt, *told.tokens], logit_positions)


def micro_batches(
    model: LanguageModel, readings: Sequence[ForwardInput], budget: int
) -> list[list[int]]:
    return cut_by_tokens([r.tokens for r in readings], budget, shared=model.shares_prefixes)


def forward_hidden(model: LanguageModel, readings: Sequence[ForwardInput]) -> Tensor:
    """The features at each reading's logit_positions in turn."""
    return model.features([r.tokens for r in readings], [r.logit_positions for r in readings])


def _read_all(model: LanguageModel, readings: Sequence[ForwardInput], budget: int) -> Tensor:
    features: dict[int, Tensor] = {}
    for chosen in micro_batches(model, readings, budget):
        found = forward_hidden(model, [readings[index] for index in chosen])
        counts = [len(readings[index].logit_positions) for index in chosen]
        features.update(zip(chosen, found.split(counts), strict=True))
    return torch.cat([features[index] for index in range(len(readings))])


class Scores:
    """One view of every trained position of a batch, in trajectory order.

    Only hidden states are kept. They are projected to the vocabulary a chunk at a time, and the
    results are on the student's device wherever the view's model is.
    """

    @torch.no_grad()
    def __init__(
        self,
        view: View,
        trajectories: Sequence[Trajectory],
        student: LanguageModel,
        temperature: float,
        micro_batch_tokens: int,
    ) -> None:
        self.model, self.temperature = view.model, temperature
        self.vocabulary_size = student.chat.vocabulary_size
        self.token_map = view.model.token_map(student)
        self.known = self.token_map.known if self.token_map else None
        written = [t.tokens[p] for t in trajectories for p in t.trained_positions]
        self.tokens = torch.tensor(written, device=student.device)
        self.share = RankShard(trajectories, student.device)

        readings = [
            ForwardInput.under(view, t, student)
            if view.reads(t)
            else ForwardInput([0], [0] * len(t.trained_positions))
            for t in map(trajectories.__getitem__, self.share.rows)
        ]
        readings = readings or [ForwardInput([0], [])]  # gives no features, but of the right width
        self.features = _read_all(view.model, readings, micro_batch_tokens)

        # Where the view has no opinion it is given the student's own, which teaches nothing.
        unscored = [unscored_positions(t, student, view.model) for t in trajectories]
        pairs = zip(trajectories, unscored, strict=True)
        flags = [p in own for t, own in pairs for p in t.trained_positions]
        self._unscored = torch.tensor(flags, dtype=torch.bool, device=student.device)
        self._student, self._student_features = student, self.features[:0]
        if stand_ins := [
            ForwardInput(trajectories[row].tokens[: own[-1]], [p - 1 for p in own])
            for row in self.share.rows
            if (own := unscored[row])
        ]:
            self._student_features = _read_all(student, stand_ins, micro_batch_tokens)
        # [this share's positions]: the row of each unscored one among those features
        self._student_rows = self._unscored[self.share.positions].cumsum(0) - 1
        TOKENS_SPENT["scored"] += sum(
            len(t.trained_positions) for t in trajectories if view.reads(t)
        )

    @torch.no_grad()
    def at(self, positions: Tensor | slice) -> Distribution:
        """Only for positions in this process's share."""
        places = self.share.places_of(positions)
        features = self.features[places.to(self.features.device)]
        logits = self.model.logits(features).to(self.tokens.device)
        if self.temperature != 1:
            logits = logits / self.temperature
        if self.token_map:
            logits = self.token_map.to_student(logits)
        if len(self._student_features):
            unscored = self._unscored[positions]
            own = self._student_features[self._student_rows[places[unscored]]]
            logits[unscored] = self._student.logits(own) / self.temperature
        return Distribution(logits.log_softmax(-1), self.tokens[positions], self.known)

    @cached_property
    def sampled(self) -> Tensor:
        """[positions]: the log-probability of each token that the student wrote."""
        return self.share.map(lambda at: [self.at(at).sampled], self.vocabulary_size)[0]

    @property
    def knows_token(self) -> Tensor:
        """[positions]: false where this view lacks the student's token, or its prompt wrote it."""
        scored = ~self._unscored
        return scored if self.known is None else scored & self.known[self.tokens]
