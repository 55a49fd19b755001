"""Golden negatives: an expert's complete but wrong attempts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from math import inf
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from reflectory.engine.loading.resources import Resources
from reflectory.errors import ReflectoryError
from reflectory.mining.text import is_answer_only, is_degenerate
from reflectory.mining.traces import TracesName, read_attempts
from reflectory.progress import note
from reflectory.settings import Settings
from reflectory.tables import read_table, write_table
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.labels import are_labels
from reflectory.tasks.problems import Attempt, by_problem

NEGATIVES = "negatives.parquet"
_CALL_MARKUP = re.compile(r'</?tool_call>|"name": "[^"]*", |"\w+": ')


class GoldenNegatives(Settings):
    """An expert's complete but wrong attempts."""

    kind: Literal["golden_negatives"]
    traces: TracesName
    """The entry of `traces` that holds the expert's attempts."""
    per_problem: PositiveInt = 4
    """The most wrong attempts that are kept for one problem."""
    needs_working: bool | None = None
    """Drop attempts that show neither a calculation nor reasoning in words. By default they are
    dropped, unless the answers are labels and most attempts give nothing else."""
    with_thinking: bool = True
    """Keep each attempt's thinking block. If false, only what follows the block is kept, which
    makes the prompts far shorter."""
    shuffled: bool = False
    """Give each problem another problem's wrong attempts, as a control experiment."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        kept: dict[str, list[Attempt]] = defaultdict(list)
        counts, attempts = Counter(kept=0), read_attempts(resources.folder(self.traces))
        asked, half = self.needs_working, _half_credit(attempts)
        needs_working = not _are_bare_labels(attempts) if asked is None else asked
        for attempt in attempts:
            if not self.with_thinking:
                attempt = _without_thinking(attempt)
            siblings = kept[attempt.problem_id]
            if reason := self._reason_to_drop(attempt, siblings, needs_working, half):
                counts[f"dropped/{reason}"] += 1
            else:
                counts["kept"] += 1
                kept[attempt.problem_id].append(attempt)
        if (bare := counts["dropped/answer_only"]) > counts["kept"]:
            note(
                f"{bare:,} wrong attempts are dropped because they give only an answer. If the "
                "replies are meant to be bare, set `needs_working: false`."
            )
        negatives = _rotated(kept) if self.shuffled else chain(*kept.values())
        write_table(out / NEGATIVES, Attempt, list(negatives))
        return counts

    def _reason_to_drop(
        self, attempt: Attempt, siblings: list[Attempt], needs_working: bool, half_credit: float
    ) -> str | None:
        has_acted = len(attempt.dialogue) > 2  # the turns before the last are its working
        reasons = {
            "ungraded": not attempt.has_verdict,
            "correct": attempt.correct,
            "partly_correct": attempt.score is not None and attempt.score >= half_credit,
            "truncated": attempt.truncated,
            "degenerate": is_degenerate(_without_markup(attempt)),
            "answer_only": needs_working and not has_acted and is_answer_only(attempt.response),
            "duplicate": attempt in siblings,
            "surplus": len(siblings) >= self.per_problem,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)


def _are_bare_labels(attempts: list[Attempt]) -> bool:
    answers = {attempt.problem_id: attempt.answer for attempt in attempts}
    is_bare = (is_answer_only(attempt.response) for attempt in attempts)
    return are_labels(answers.values()) and 2 * sum(is_bare) > len(attempts)


def _half_credit(attempts: list[Attempt]) -> float:
    """A rating or a weighted sum has a scale of its own, which only its scores show."""
    scores = [one.score for one in attempts if one.score is not None and not one.truncated]
    lowest, highest = min(scores, default=0), max(scores, default=1)
    if highest <= 1 and (lowest >= 0 or 0 in scores):  # anything below 0 is then a penalty
        return 0.5
    return (lowest + highest) / 2 if any(attempt.correct for attempt in attempts) else inf


def _without_thinking(attempt: Attempt) -> Attempt:
    """Each turn of an episode has a thinking block of its own."""
    if not attempt.dialogue:
        return replace(attempt, response=visible_reply(attempt.response).strip())
    turns = enumerate(attempt.dialogue)
    dialogue = tuple(text if n % 2 else visible_reply(text).strip() for n, text in turns)
    return replace(attempt, response=transcript(dialogue), dialogue=dialogue)


def _without_markup(attempt: Attempt) -> str:
    """The markup of many calls repeats itself, and is no loop."""
    return _CALL_MARKUP.sub("", attempt.response) if attempt.dialogue else attempt.response


def _rotated(kept: dict[str, list[Attempt]]) -> Iterator[Attempt]:
    """Each keeps its own question, so that the file shows whose failure it was."""
    ids = [problem_id for problem_id, attempts in kept.items() if attempts]
    if len(ids) == 1:
        raise ReflectoryError("`shuffled` needs failures at two problems, and only one has any.")
    for owner, receiver in zip(ids, ids[1:] + ids[:1], strict=True):
        yield from (replace(attempt, problem_id=receiver) for attempt in kept[owner])


def read_negatives(folder: Path) -> dict[str, list[str]]:
    """The text of each golden negative, by problem id."""
    grouped = by_problem(read_table(folder / NEGATIVES, Attempt))
    return {key: [attempt.response for attempt in own] for key, own in grouped.items()}
