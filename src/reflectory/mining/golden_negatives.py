"""Golden negatives: an expert's complete but wrong attempts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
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
    needs_working: bool = True
    """Drop attempts that show neither a calculation nor reasoning in words."""
    with_thinking: bool = True
    """Keep each attempt's thinking block. If false, only what follows the block is kept, which
    makes the prompts far shorter."""
    shuffled: bool = False
    """Give each problem another problem's wrong attempts, as a control experiment."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        kept: dict[str, list[Attempt]] = defaultdict(list)
        counts = Counter(kept=0)
        for attempt in read_attempts(resources.folder(self.traces)):
            if not self.with_thinking:
                attempt = _without_thinking(attempt)
            if reason := self._reason_to_drop(attempt, kept[attempt.problem_id]):
                counts[f"dropped/{reason}"] += 1
            else:
                counts["kept"] += 1
                kept[attempt.problem_id].append(attempt)
        if (bare := counts["dropped/answer_only"]) > counts["kept"]:
            note(
                f"{bare:,} wrong attempts are dropped because they give only an answer. If the "
                "replies are meant to be bare, as labels are, set `needs_working: false`."
            )
        negatives = _rotated(kept) if self.shuffled else chain(*kept.values())
        write_table(out / NEGATIVES, Attempt, list(negatives))
        return counts

    def _reason_to_drop(self, attempt: Attempt, siblings: list[Attempt]) -> str | None:
        has_acted = len(attempt.dialogue) > 2  # the turns before the last are its working
        reasons = {
            "ungraded": not attempt.has_verdict,
            "correct": attempt.correct,
            "partly_correct": (attempt.score or 0) >= 0.5,
            "truncated": attempt.truncated,
            "degenerate": is_degenerate(_without_markup(attempt)),
            "answer_only": self.needs_working
            and not has_acted
            and is_answer_only(attempt.response),
            "duplicate": attempt in siblings,
            "surplus": len(siblings) >= self.per_problem,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)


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
