"""Scoring a student's tokens again under another view."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from reflectory.engine.model import TOKENS_SPENT, LanguageModel
from reflectory.engine.prefix_tree import cut_by_tokens
from reflectory.engine.shares import Share
from reflectory.engine.trajectory import Trajectory
from reflectory.engine.vocabulary import UNKNOWN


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
class Reading:
    """The ids that a model reads, and the positions whose outputs predict the trained tokens."""

    tokens: Sequence[int]
    predictors: list[int]

    @classmethod
    def as_written(cls, trajectory: Trajectory) -> "Reading":
        return cls(trajectory.tokens[:-1], [p - 1 for p in trajectory.trained_positions])

    @classmethod
    def under(cls, view: View, trajectory: Trajectory, student: LanguageModel) -> "Reading":
        """The view's own prompt, followed by the student's tokens."""
        episode = trajectory.tokens[trajectory.prompt_length : -1]
        if token_map := view.model.token_map(student):
            episode = tuple(token_map.to_teacher[token] for token in episode)
        message = trajectory.request.message_for(view.reader)
        prompt = view.model.chat.prompt(
            message, view.model.max_length - len(episode), tools=trajectory.request.problem.tools
        )
        # A token that the view lacks is left out, so it does not advance the position.
        ends = list(accumulate((token != UNKNOWN for token in episode), initial=len(prompt) - 1))
        return cls(
            [*prompt, *(token for token in episode if token != UNKNOWN)],
            [ends[p - trajectory.prompt_length] for p in trajectory.trained_positions],
        )


def micro_batches(
    model: LanguageModel, readings: Sequence[Reading], budget: int
) -> list[list[int]]:
    return cut_by_tokens([r.tokens for r in readings], budget, shared=model.shares_prefixes)


def read(model: LanguageModel, readings: Sequence[Reading]) -> Tensor:
    """The features at each reading's predictors in turn."""
    return model.features([r.tokens for r in readings], [r.predictors for r in readings])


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
        self.share = Share(trajectories, student.device)

        readings = [
            Reading.under(view, t, student)
            if view.reads(t)
            else Reading([0], [0] * len(t.trained_positions))
            for t in map(trajectories.__getitem__, self.share.rows)
        ]
        readings = readings or [Reading([0], [])]  # gives no features, but of the right width
        features: dict[int, Tensor] = {}
        for chosen in micro_batches(view.model, readings, micro_batch_tokens):
            found = read(view.model, [readings[index] for index in chosen])
            counts = [len(readings[index].predictors) for index in chosen]
            features.update(zip(chosen, found.split(counts), strict=True))
        self.features = torch.cat([features[index] for index in range(len(readings))])
        TOKENS_SPENT["scored"] += sum(
            len(t.trained_positions) for t in trajectories if view.reads(t)
        )

    @torch.no_grad()
    def at(self, positions: Tensor | slice) -> Distribution:
        """Only for positions in this process's share."""
        places = self.share.places_of(positions).to(self.features.device)
        logits = self.model.logits(self.features[places]).to(self.tokens.device)
        if self.temperature != 1:
            logits = logits / self.temperature
        if self.token_map:
            logits = self.token_map.to_student(logits)
        return Distribution(logits.log_softmax(-1), self.tokens[positions], self.known)

    @cached_property
    def sampled(self) -> Tensor:
        """[positions]: the log-probability of each token that the student wrote."""
        return self.share.map(lambda at: [self.at(at).sampled], self.vocabulary_size)[0]

    @property
    def knows_token(self) -> Tensor:
        """[positions]: false where the student wrote a token that this view does not have."""
        if self.known is None:
            return torch.ones_like(self.tokens, dtype=torch.bool)
        return self.known[self.tokens]
