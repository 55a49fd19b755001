from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from reflectory.engine.episodes import openings, play, scripted
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import TEACHER, Author, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import Method
from reflectory.methods.hooks import BASIC, ON_WRITTEN_TOKENS, Hook
from reflectory.methods.sft import solved_problems
from reflectory.settings import Names, ScorerName
from reflectory.training.batch import Step
from reflectory.training.bridges import Bridges
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import Draw, logged
from reflectory.training.teachers import always
from reflectory.training.terms import sampled_opd


class FutureBridge(Method):
    """Multi-turn distillation, plus teacher's turns that set the student on a better course."""

    paper: ClassVar[str] = "arXiv:2608.01953"
    offers: ClassVar[frozenset[Hook]] = BASIC | ON_WRITTEN_TOKENS | {Hook.TEACHER}

    name: str = "future_bridge"
    teacher: ScorerName
    """The model that scores the student and rewrites its turns."""
    rollouts: PositiveInt = 1
    """Episodes for each prompt."""
    look_ahead: NonNegativeInt = 3
    """Turns that judge a bridge. 0 builds none."""
    shrink_every: PositiveInt | None = 5
    """Steps after which the replayed prefix loses a turn. Null replays none."""
    demonstrations: Annotated[str | None, Names("traces")] = None
    """The `traces` whose successes are replayed. By default, the problems' demonstrations."""

    def objective(self, setup: Setup) -> Objective:
        teacher = View(setup.resources.model(self.teacher), TEACHER)
        term = sampled_opd(teacher_of := always(teacher))
        reviews = (Bridges(teacher, self.look_ahead),) if self.look_ahead else ()
        plain = Objective(
            setup.problems, (term,), self.rollouts, reviews=reviews, teacher_of=teacher_of
        )
        if self.shrink_every is None:
            return plain
        known = {
            p.id: p.dialogue for p in solved_problems(setup, self.demonstrations) if p.dialogue
        }
        if not known:
            raise ReflectoryError("future_bridge has no episode to replay. Set `demonstrations`.")
        return replace(plain, source=ShrinkingPrefix(known, self.shrink_every))


@dataclass(frozen=True)
class ShrinkingPrefix:
    references: Mapping[str, tuple[str, ...]]  # dialogues, by problem id
    every: int

    def __call__(self, step: Step, draw: Draw) -> list[Trajectory]:
        policy, sampling, starts = step.policy, step.training.sampling, []
        for start in openings(policy, draw(0), sampling.max_new_tokens):
            reference = self.references.get(start.request.problem.id, ())
            turns = max(len(reference) // 2 - 1 - step.number // self.every, 0)
            starts.append(scripted(start, policy.chat, reference[: 2 * turns], Author.HISTORY))
            step.log("replayed_turns", turns)
        return logged(step, play(policy, starts, sampling, step.seed("rollouts", 0)))
