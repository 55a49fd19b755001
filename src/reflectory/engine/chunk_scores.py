"""Scoring a student's text under a view that has another tokenizer. Start at `score_chunks`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from reflectory.engine.chat.chunks import ChunkAlignment
from reflectory.engine.chat.context_length import UNLIMITED
from reflectory.engine.distributed import RankShard, all_reduce
from reflectory.engine.forward import ForwardInput, flops_of
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput
from reflectory.engine.scorer import View
from reflectory.engine.spending import Size, spend
from reflectory.engine.trajectory import Request, Trajectory


@dataclass(frozen=True)
class ChunkScores:
    """One view of some trajectories. Each tensor has an entry for each trained position."""

    logprobs: Tensor  # a chunk's whole log-probability at its last position, and 0 at the others
    ends: Tensor  # true at a chunk's last position
    scored: Tensor  # false where `logprobs` means nothing
    usual: Tensor  # false in a chunk that is oddly spelt, or that the view's tokenizer changes
    read: Tensor  # false beyond the view's context, and in a trajectory that is not for it


def score_chunks(
    view: View,
    trajectories: Sequence[Trajectory],
    student: LanguageModel,
    temperature: float,
    micro_batch_tokens: int,
) -> ChunkScores:
    """How likely the view finds the student's text. Every process must make the same call."""
    share = RankShard(trajectories, student.device)
    every = [_Reading(view, trajectory, student) for trajectory in trajectories]
    scored = sum(len(t.trained_positions) for t in trajectories if view.reads(t))
    flops = flops_of(Size.of(view.model), [r.forward_input() for r in every if r.places])
    spend("scored", scored, flops)

    readings = [every[row] for row in share.rows]
    asked = [reading for reading in readings if reading.places]
    inputs, wanted = [r.forward_input() for r in asked], [r.wanted() for r in asked]
    found = view.scorer.logprobs_of(view.model, inputs, wanted, temperature, micro_batch_tokens)
    answers = dict(zip(asked, found, strict=True))

    own = [row for reading in readings for row in reading.rows(answers.get(reading))]
    table = torch.zeros(len(share.places), 5, device=student.device)  # [positions, fields]
    table[share.positions] = table.new_tensor(own).reshape(-1, 5)
    logprobs, *flags = all_reduce(table).unbind(-1)
    return ChunkScores(logprobs, *(flag.bool() for flag in flags))


class _Reading:
    """One trajectory in the view's tokens, as far as it fits the view's context."""

    def __init__(self, view: View, trajectory: Trajectory, student: LanguageModel) -> None:
        self.trained, self.stop_ids = trajectory.trained_positions, view.model.chat.stop_ids
        self.chunks, self.places = [], []  # those to score, and the places of their tokens
        self.read: set[int] = set()  # the student's positions that fit
        if not view.reads(trajectory):
            return
        self.reply = ChunkAlignment(trajectory, student, view.model)
        self.prompt = _prompt(view, trajectory.request, self.reply)
        trained, room = {*self.trained}, view.model.max_length - len(self.prompt)
        fitting = [chunk for chunk in self.reply.chunks if chunk.theirs.stop <= room]
        self.read = {position for chunk in fitting for position in chunk.ours}
        self.chunks = [c for c in fitting if c.is_scored and trained.issuperset(c.ours)]
        self.places = [place for chunk in self.chunks for place in chunk.theirs]
        self.stops = {chunk.theirs[-1] for chunk in self.chunks if chunk.stops}

    def forward_input(self) -> ForwardInput:
        read = self.prompt.extended(self.reply.tokens[: self.places[-1]])
        return ForwardInput(read, [len(self.prompt) - 1 + place for place in self.places])

    def wanted(self) -> Tensor:
        """[places, stop tokens]: all of those at a stop, and elsewhere one token, repeated."""
        tokens, width = self.reply.tokens, len(self.stop_ids)
        return torch.tensor(
            [self.stop_ids if p in self.stops else (tokens[p],) * width for p in self.places]
        )

    def rows(self, found: Tensor | None) -> list[tuple[float, bool, bool, bool, bool]]:
        """The fields of `ChunkScores` at each trained position, from the answers to `wanted`."""
        rows = dict.fromkeys(self.trained, (0.0, True, False, True))
        if found is not None:
            is_stop = torch.tensor([place in self.stops for place in self.places])
            logprobs = iter(torch.where(is_stop, found.logsumexp(-1), found[:, 0]).tolist())
            for chunk in self.chunks:
                rows |= dict.fromkeys(chunk.ours, (0.0, False, True, chunk.is_usual))
                total = sum(islice(logprobs, len(chunk.theirs)))
                rows[chunk.ours[-1]] = total, True, True, chunk.is_usual
        return [(*row, position in self.read) for position, row in rows.items()]


def _prompt(view: View, request: Request, reply: ChunkAlignment) -> ModelInput:
    """Private context makes room for the reply. If that is not enough, the reply's end is lost."""
    chat, tools = view.model.chat, request.problem.tools
    encode = partial(chat.encode_messages, tools=tools, prefilled=reply.prefilled)
    limit = UNLIMITED
    if not isinstance(message := request.message_for(view.reader), str):
        bare = request.problem.messages_ending_in(replace(message, private=""))
        limit = max(view.model.max_length - len(reply.tokens), len(encode(bare, UNLIMITED)))
    return encode(request.messages_for(view.reader), limit)
