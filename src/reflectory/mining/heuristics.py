"""Skills that are kept beside a model, and looked up for each task that it is given."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from reflectory.engine.trajectory import POLICY, Request
from reflectory.storage import read_json, write_json
from reflectory.tasks.bm25 import Index
from reflectory.tasks.prompts import in_context

HEURISTICS = "heuristics.json"


@dataclass(frozen=True)
class Heuristics:
    entries: Sequence[tuple[str, str]]  # a task, and the skill that was drawn from it
    top_k: int
    wording: str

    def save(self, folder: Path) -> None:
        write_json(folder / HEURISTICS, asdict(self))

    @classmethod
    def beside(cls, folder: Path) -> Self | None:
        return cls(**read_json(folder / HEURISTICS)) if (folder / HEURISTICS).exists() else None

    @cached_property
    def _index(self) -> Index:
        return Index([f"{task}\n{skill}" for task, skill in self.entries])

    def shown_with(self, request: Request) -> Request:
        question = request.problem.question
        ranked = dict.fromkeys(
            self.entries[n][1] for n in self._index.best(question, len(self.entries))
        )
        if not (skills := "\n".join([*ranked][: self.top_k])):
            return request
        return request.showing(
            POLICY, in_context(self.wording, "skills", skills, question=question)
        )
