"""Correcting for a sampler whose probabilities are not quite the trainer's.

    p_old = the policy's probability of a sampled token, as the trainer computes it   `recomputed`
    w     = min(p_old / p_sampler, cap)                                   `importance_weights`

Losses take their ratios to p_old, and each token's loss is multiplied by w. The two differ by
rounding when a server or bf16 samples, and by one update when rollouts run ahead. This is truncated
importance sampling on PPO's decoupled objective (arXiv:2110.00641).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean
from typing import Any

from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.generation.generator import Completion, Generator, Sampling
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput
from reflectory.engine.scorer import own_logprobs
from reflectory.errors import ReflectoryError
from reflectory.training.settings import Training

# bf16 leaves a mean gap of a few hundredths of a nat. Ten times that is another model.
LARGEST_GAP = 0.3
FEWEST_TOKENS = 64  # that a mean is taken over, so that one odd token among few stops nothing


def importance_weights(gaps: Tensor, cap: float) -> Tensor:
    return gaps.clamp(max=math.log(cap)).exp()


def recomputed(
    policy: LanguageModel,
    sequences: Sequence[tuple[ModelInput, Sequence[float]]],
    temperature: float,
    micro_batch_tokens: int,
) -> list[tuple[list[float], list[float]]]:
    """ln p_old and ln p_old - ln p_sampler for the last tokens of each sequence.

    Each comes with the sampler's log-probabilities of those tokens, or NaN for one that was not
    sampled, which gets NaN and 0. Every process must make the same call.
    """
    own = [sequences[index] for index in distributed.rank_range(len(sequences))]
    asked = [
        (whole, [p for p, was in enumerate(tail, len(whole) - len(tail)) if not math.isnan(was)])
        for whole, tail in own
    ]
    found = distributed.run_on_every_rank(
        lambda: own_logprobs(policy, asked, temperature, micro_batch_tokens)
    )
    results = []
    for (_, sampler), ours in zip(sequences, map(iter, chain(*found)), strict=True):
        old = [was if math.isnan(was) else next(ours) for was in sampler]
        pairs = zip(old, sampler, strict=True)
        results.append((old, [0.0 if math.isnan(was) else now - was for now, was in pairs]))
    return results


def log_gaps(
    log: Callable[..., None], training: Training, results: Sequence[tuple[list[float], list[float]]]
) -> list[float]:
    """Returns the size of the gap at each sampled token."""
    pairs = chain(*(zip(*result, strict=True) for result in results))
    if gaps := [gap for old, gap in pairs if not math.isnan(old)]:
        limit = math.log(training.importance_cap)
        log("sampler_gap", fmean(map(abs, gaps)))
        log("importance_capped", fmean(gap > limit for gap in gaps))
    return list(map(abs, gaps))


@dataclass(frozen=True)
class Recomputing:
    """A generator whose completions carry the trainer's log-probabilities, and their gaps."""

    sampler: Generator
    policy: LanguageModel
    training: Training
    log: Callable[..., None]
    holds_own_weights: bool  # and so may have the wrong ones

    @property
    def chat(self) -> Chat:
        return self.sampler.chat

    @property
    def max_length(self) -> int:
        return self.sampler.max_length

    def sync_weights(self, policy: LanguageModel) -> None:
        self.sampler.sync_weights(policy)

    def generate(
        self, prompts: Sequence[ModelInput], sampling: Sampling, seed: int, **options: Any
    ) -> list[Completion]:
        made = self.sampler.generate(prompts, sampling, seed, **options)
        if sampling.temperature == 0 or sampling.top_p < 1:  # no loss uses such probabilities
            return made
        sequences = [(p.extended(c.tokens), c.logprobs) for p, c in zip(prompts, made, strict=True)]
        budget = self.training.micro_batch_tokens
        results = recomputed(self.policy, sequences, sampling.temperature, budget)
        gaps = log_gaps(self.log, self.training, results)
        if self.holds_own_weights and sum(gaps) > LARGEST_GAP * max(len(gaps), FEWEST_TOKENS):
            raise ReflectoryError(
                f"The server's log-probabilities differ from the trainer's by {fmean(gaps):.2f} "
                "on average, so its weights are stale or it computes another model. Nothing was "
                "learnt from these replies. A server of your own needs "
                "--logprobs-mode processed_logprobs. Otherwise, use `backend: local`."
            )
        pairs = zip(made, results, strict=True)
        return [replace(one, logprobs=old, sampler_gaps=gaps) for one, (old, gaps) in pairs]
