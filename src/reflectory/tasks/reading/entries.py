"""What every source of problems hands to curation."""

import json
from dataclasses import dataclass
from typing import Any

from reflectory.tasks.problems import Problem


@dataclass(slots=True)
class Entry:
    """A problem as it was read, before curation decides on it."""

    place: str
    question: str
    answer: str | None = None
    solution: str | None = None
    domain: str = ""
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    row: str | None = None
    fault: str | None = None  # why it cannot be used
    seed: int | None = None
    dialogue: tuple[str, ...] = ()
    # How the layout suggests that its answer names a choice: "letter", "from_0" or "from_1".
    choice_naming: str | None = None
    is_answer_inferred: bool = False  # from the solution, since no field gives it
    verdict: bool | None = None  # the row's own, on its reply
    rejected: str | None = None  # that reply, if the verdict is against it
    # The rest of its conversation, as a problem holds it.
    earlier: str = ""
    later: str = ""
    tools: str = ""
    feedback: tuple[tuple[str | None, str | None], ...] = ()  # good and bad replies
    is_ranked: bool = False

    def as_problem(self, **fields: Any) -> Problem:
        """What it asks, with these further fields."""
        asked = {"earlier": self.earlier, "later": self.later, "tools": self.tools}
        feedback = json.dumps(self.feedback, ensure_ascii=False) if self.feedback else ""
        rated = {"feedback": feedback, "is_ranked": self.is_ranked}
        fields = {"seed": self.seed, **asked, **rated, **fields}
        return Problem(self.question, **fields)
