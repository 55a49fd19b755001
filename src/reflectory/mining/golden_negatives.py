"""Golden negatives: an expert's complete but wrong attempts."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from reflectory.engine.resources import Resources
from reflectory.mining.text import is_answer_only, is_degenerate
from reflectory.mining.traces import TracesName, read_attempts
from reflectory.settings import Settings
from reflectory.tables import read_table, write_table
from reflectory.tasks.problems import Attempt

NEGATIVES = "negatives.parquet"


class GoldenNegatives(Settings):
    kind: Literal["golden_negatives"]
    traces: TracesName
    per_problem: PositiveInt = 4
    """The most to keep for one problem."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        kept: dict[str, list[Attempt]] = defaultdict(list)
        counts = Counter(kept=0)
        for attempt in read_attempts(resources.folder(self.traces)):
            if reason := self._reason_to_drop(attempt, kept[attempt.problem_id]):
                counts[f"dropped/{reason}"] += 1
            else:
                counts["kept"] += 1
                kept[attempt.problem_id].append(attempt)
        write_table(out / NEGATIVES, Attempt, [a for attempts in kept.values() for a in attempts])
        return counts

    def _reason_to_drop(self, attempt: Attempt, siblings: list[Attempt]) -> str | None:
        reasons = {
            "ungraded": not attempt.has_verdict,
            "correct": attempt.correct,
            "partly_correct": (attempt.score or 0) >= 0.5,
            "cut_off": attempt.truncated,
            "degenerate": is_degenerate(attempt.response),
            "answer_only": is_answer_only(attempt.response),
            "duplicate": attempt in siblings,
            "surplus": len(siblings) >= self.per_problem,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)


def read_negatives(folder: Path) -> dict[str, list[str]]:
    """The text of each golden negative, by problem id."""
    texts = defaultdict(list)
    for attempt in read_table(folder / NEGATIVES, Attempt):
        texts[attempt.problem_id].append(attempt.response)
    return dict(texts)
