"""Tasks whose replies are a few labels. One pass then gives the chance of every possible reply."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from reflectory.engine.attempts import as_attempt
from reflectory.engine.generation.episodes import encode_prompts
from reflectory.engine.model import LanguageModel
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.scorer import View, score
from reflectory.engine.trajectory import POLICY, Author, Request, Trajectory
from reflectory.evaluation.probes.reweighting import Array
from reflectory.evaluation.probes.rounds import prompt_tokens
from reflectory.tasks.measures import measure_of
from reflectory.tasks.problems import Problem

MOST_LABELS, MOST_CHARACTERS = 20, 40
TRIED_ON = 3  # problems
# Of the model's probability: what the labels must have in all, and one way of spelling them.
COVERED, USED = 0.6, 0.1
MICRO_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Labels:
    tokens: dict[str, list[int]]  # of each label, as far as they are scored

    @classmethod
    def of(cls, problems: Sequence[Problem], model: LanguageModel) -> Self | None:
        """None unless the problems share a few answers, and the model replies with just those."""
        answers = sorted({problem.answer or "" for problem in problems})
        if not problems or len(problems) < 2 * len(answers):
            return None
        if any(p.environment or p.tools for p in problems):
            return None
        solutions = sorted({problem.solution or "" for problem in problems})
        ways = answers, [answer.capitalize() for answer in answers], solutions
        spellings = [texts for texts in ways if _are_labels(texts)]
        whole = cls({text: model.chat.reply(text) for texts in spellings for text in texts})
        tried = [Request(problem) for problem in problems[:TRIED_ON]]
        room = model.max_length - max(prompt_tokens(model, request) for request in tried)
        if not spellings or whole.longest > room:
            return None
        # A tokenizer may write two spellings alike, which must not count twice.
        whole = cls({text: [*ids] for ids, text in whole._by_tokens().items()})
        means = np.exp(whole.logprobs(model, whole.replies(model, tried))).mean(axis=0)
        share = dict(zip(whole.tokens, means, strict=True))
        used = (texts for texts in spellings if sum(share.get(t, 0) for t in texts) >= USED)
        kept = {text: whole.tokens[text] for texts in used for text in texts if text in share}
        if len(kept) < 2 or sum(map(share.__getitem__, kept)) < COVERED:
            return None
        return cls({text: ids[: _telling(ids, [*kept.values()])] for text, ids in kept.items()})

    @property
    def longest(self) -> int:
        return max(map(len, self.tokens.values()), default=0)

    def _by_tokens(self) -> dict[tuple[int, ...], str]:
        return {tuple(ids): text for text, ids in reversed(self.tokens.items())}

    def replies(self, model: LanguageModel, requests: Sequence[Request]) -> list[Trajectory]:
        """Every label as a reply to each request in turn. Only other readers keep their context."""
        bare = [
            replace(r, contexts={k: v for k, v in r.contexts.items() if k != POLICY})
            for r in requests
        ]
        return [
            replace(start.extended(ids, Author.POLICY, [0.0] * len(ids)), text=text)
            for start in encode_prompts(model, bare, self.longest)
            for text, ids in self.tokens.items()
        ]

    def logprobs(self, model: LanguageModel, replies: Sequence[Trajectory]) -> Array:
        """[problems, labels]"""
        tokens = score(View(model), replies, model, 1, MICRO_BATCH_TOKENS).sampled
        own = tokens.double().split([len(reply.trained_positions) for reply in replies])
        return np.array([float(one.sum()) for one in own]).reshape(-1, len(self.tokens))

    def scores(self, replies: Sequence[Trajectory]) -> Array:
        """[problems, labels]"""
        return scores_of(assign_rewards(replies)).reshape(-1, len(self.tokens))


def scores_of(graded: Sequence[Trajectory]) -> Array:
    """By the measure that a test would use. NaN for a reply that has no grade."""
    attempts = [*map(as_attempt, graded)]
    measure = measure_of(attempts)
    pairs = zip(graded, attempts, strict=True)
    return np.array([None if t.reward is None else measure.of(a) for t, a in pairs], dtype=float)


def are_shares(scores: Array) -> bool:
    """Such scores are taken to run from 0 to 1, whichever of them were seen."""
    return bool(scores.min() >= 0 and scores.max() <= 1)


def span_of(scores: Array) -> float:
    return 1.0 if are_shares(scores) else float(np.ptp(scores)) or 1.0


def _are_labels(texts: Sequence[str]) -> bool:
    return 2 <= len(texts) <= MOST_LABELS and all(0 < len(t) <= MOST_CHARACTERS for t in texts)


def _telling(ids: list[int], every: Sequence[list[int]]) -> int:
    """How many of a label's tokens tell it from the others. The rest would only cost more."""
    others = [other for other in every if other != ids]
    ends = range(1, len(ids))
    return next((n for n in ends if all(other[:n] != ids[:n] for other in others)), len(ids))
