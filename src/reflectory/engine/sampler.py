"""Sampling replies. Nothing is inherited from a model's own generation config."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from reflectory.engine import team
from reflectory.engine.chat import THINK
from reflectory.engine.decoders import decoding, remove_by_swap
from reflectory.engine.model import TOKENS_SPENT, LanguageModel
from reflectory.engine.prefix_tree import Tokens
from reflectory.engine.tape import Tape
from reflectory.engine.trajectory import POLICY, Author, Ending, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.progress import progress
from reflectory.seeding import random_stream
from reflectory.settings import Settings
from reflectory.tasks.grading.graders import Grade, as_graded, grade_replies
from reflectory.tasks.problems import Attempt, Problem

BLOCK = 128


class Sampling(Settings):
    max_new_tokens: PositiveInt = 256
    temperature: NonNegativeFloat = 1.0
    """0 is greedy."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    batch_rows: PositiveInt = 64
    """How many replies are decoded side by side."""


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    ending: Ending = Ending.CUT_OFF


def sample(
    model: LanguageModel,
    prompts: Sequence[Tokens],
    sampling: Sampling,
    seed: int,
    label: str | None = None,
    tape: Tape | None = None,
) -> list[Completion]:
    """One completion per prompt. Finished rows make room for waiting ones.

    Each row draws from a stream of its own, so neither its batch-mates nor the number of
    processes changes its luck.
    """
    own = {index: prompts[index] for index in team.own_range(len(prompts))}
    made = _complete(model, own, sampling, seed, label, tape) if own else []
    completions = [completion for part in team.gather(made) for completion in part]
    TOKENS_SPENT["sampled"] += sum(len(completion.tokens) for completion in completions)
    return completions


def _complete(
    model: LanguageModel,
    prompts: dict[int, Tokens],
    sampling: Sampling,
    seed: int,
    label: str | None,
    tape: Tape | None,
) -> list[Completion]:
    completions = {index: Completion() for index in prompts}
    waiting = deque(prompts)
    live: list[tuple[Completion, np.random.Generator]] = []
    slots, limit = min(sampling.batch_rows, len(prompts)), sampling.max_new_tokens
    with (
        decoding(model, [*prompts.values()], slots, limit, tape) as decoder,
        progress(label, len(prompts)) as advance,
    ):
        while live or waiting:
            logits = [decoder.advance([row.tokens[-1] for row, _ in live])] if live else []
            # Waiting until several slots are free lets the newcomers share a prefill.
            if waiting and slots - len(live) >= min(max(slots // 4, 1), len(waiting)):
                admitted = [waiting.popleft() for _ in range(min(slots - len(live), len(waiting)))]
                logits.append(decoder.admit([prompts[index] for index in admitted]))
                live += [(completions[index], random_stream(seed, index)) for index in admitted]
            draws = [stream.random() for _, stream in live]
            tokens, logprobs = _choose(
                torch.cat(logits) if logits[1:] else logits[0], draws, sampling
            )
            # Rows end in bursts, so counting only finished ones would misjudge the time left.
            advance(len(live) / limit)
            for slot in reversed(range(len(live))):
                row = live[slot][0]
                row.tokens.append(tokens[slot])
                row.logprobs.append(logprobs[slot])
                if tokens[slot] in model.chat.stop_ids:
                    row.ending = Ending.STOPPED
                if row.ending is Ending.STOPPED or len(row.tokens) == limit:
                    decoder.remove(slot)
                    remove_by_swap(live, slot)
                    advance(1 - len(row.tokens) / limit)
    return list(completions.values())


def _choose(
    logits: Tensor, draws: list[float], sampling: Sampling
) -> tuple[list[int], list[float]]:
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probabilities = eligible = logits.softmax(-1)  # [rows, vocabulary]
    if probabilities[:, 0].isnan().any():
        raise ReflectoryError(
            "The model's predictions are not finite. If it is being trained, it has diverged: "
            "lower the learning rate."
        )
    if sampling.top_p < 1:
        ranked, order = probabilities.sort(descending=True, stable=True)
        eligible = eligible.scatter(
            -1, order, ranked * (ranked.cumsum(-1) - ranked < sampling.top_p)
        )
    # A running total over the whole vocabulary is slow, so a block is chosen and then a token.
    if short := -logits.shape[-1] % BLOCK:
        eligible = torch.nn.functional.pad(eligible, (0, short))
    blocks, rows = eligible.unflatten(-1, (-1, BLOCK)), torch.arange(len(logits))
    if sampling.temperature == 0:
        block = blocks.amax(-1).argmax(-1)
        token = blocks[rows, block].argmax(-1)
    else:
        block, shares = _land(blocks.sum(-1), logits.new_tensor(draws))
        token, _ = _land(blocks[rows, block], shares)
    tokens = block * BLOCK + token
    return tokens.tolist(), probabilities[rows, tokens].log().tolist()


def _land(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the entry at this share of its total, and how far into that entry it is."""
    # A GPU's parallel sums can rise over an entry of no weight, which must never be chosen.
    totals = (weights.cumsum(-1) * (weights > 0)).cummax(-1).values
    # A share that rounded up to 1 would land past the last entry.
    reached = shares.clamp(0, 1 - 1e-7)[:, None] * totals[:, -1:]
    entry = torch.searchsorted(totals, reached, right=True)
    left = (totals.gather(-1, entry) - reached) / weights.gather(-1, entry)
    return entry[:, 0], 1 - left[:, 0]


def roll_out(
    model: LanguageModel,
    requests: Sequence[Request],
    sampling: Sampling,
    seed: int,
    label: str | None = None,
) -> list[Trajectory]:
    """Sample and grade a reply to each request. A reply that is cut off earns nothing."""
    limit = model.max_length - sampling.max_new_tokens
    messages = [request.message_for(POLICY) for request in requests]
    encoded = {message: model.chat.prompt(message, limit) for message in set(messages)}
    prompts = [encoded[message] for message in messages]
    completions = sample(model, prompts, sampling, seed, label, model.tape)
    trajectories = []
    for request, prompt, completion in zip(requests, prompts, completions, strict=True):
        text = model.chat.decode(completion.tokens)
        text = THINK + text if model.chat.opens_thinking else text  # it must still be closed
        trajectory = Trajectory(request).extended(prompt, Author.PROMPT)
        trajectory = trajectory.extended(completion.tokens, Author.POLICY, completion.logprobs)
        trajectories.append(replace(trajectory, ending=completion.ending, text=text))
    # Each reply is graded once: a time limit could make two processes disagree about it.
    own = [trajectories[row] for row in team.own_range(len(trajectories))]
    replies = [t.text if t.ending is Ending.STOPPED else None for t in own]
    shares = team.gather(grade_replies([t.request.problem for t in own], replies))
    return [
        replace(t, reward=grade.score, grading_fault=grade.fault) if grade else t
        for t, grade in zip(trajectories, chain(*shares), strict=True)
    ]


def attempt_problems(
    model: LanguageModel,
    problems: Sequence[Problem],
    samples: int,
    sampling: Sampling,
    seed: int,
    label: str | None = None,
) -> list[Attempt]:
    """`samples` graded attempts at each problem, on the direct prompt alone."""
    requests = [Request(problem) for problem in problems for _ in range(samples)]
    return [as_attempt(made) for made in roll_out(model, requests, sampling, seed, label)]


def as_attempt(trajectory: Trajectory) -> Attempt:
    reward, tokens = trajectory.reward, len(trajectory.trained_positions)
    grade = None if reward is None else Grade(reward, trajectory.grading_fault)
    truncated = trajectory.ending is Ending.CUT_OFF
    return as_graded(trajectory.request.problem, trajectory.text, truncated, tokens, grade)
