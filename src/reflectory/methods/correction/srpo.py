"""SRPO: one reply holds an answer, a reflection and a second answer (arXiv:2506.01713).

    stage 1: imitate attempts that go on with a reflection and a right answer   `Srpo.lessons`
    R_a  = a table of whether the first and the second answer are right         `Srpo.outcome`
    R    = R_a + 0.5 * [the reply has that layout]                              `Srpo.with_rewards`
    loss = GRPO's, for R                                                        `Grpo.loss_term`

The table gives 1 for a repair, `kept` for two right answers, `broken` for a right answer that the
reflection spoils, and 0 for two wrong ones. A right reply with no reflection gets 0.5.
"""

import re
from dataclasses import replace
from typing import Annotated, ClassVar

from reflectory.engine.trajectory import Ending, Trajectory
from reflectory.methods.answers_on_the_way import are_right, require_right_or_wrong, with_own_parts
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.sft import imitating
from reflectory.mining.pairs import PAIRS, Pair, read_pairs
from reflectory.settings import Names
from reflectory.tables import read_table
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.settings import Training, UnitInterval

OPENS, CLOSES = "<reflection>", "</reflection>"
SINGLE, LAYOUT = 0.5, 0.5


class Srpo(Grpo):
    """SRPO rewards a reply that answers, reflects and answers again, by both of its answers."""

    paper: ClassVar[str] = "arXiv:2506.01713"
    plays_episodes: ClassVar[bool] = False

    name: str = "srpo"
    reflections: Annotated[str | None, Names("hinted_pairs")]
    """The entry of `mined`, of kind `hinted_pairs`, from which the layout is first taught. Give
    null if the model already writes `<reflection>` and `</reflection>` between two answers."""
    imitation_training: Training = Training(steps=20, learning_rate=1e-5)
    """The training settings of that first stage."""
    confirmation: str = "I have checked this, and it is right."
    """The reflection that the first stage puts between two right answers."""
    kept: UnitInterval = 1.0
    """What two right answers earn. A repair earns 1, so less than that pays for erring first."""
    broken: UnitInterval = 0.25
    """What a right first answer earns if the second is wrong."""

    def phases(self, training: Training) -> list[Phase]:
        first = Phase("sft", lambda s: imitating(self.lessons(s), s), self.imitation_training)
        return [first] * bool(self.reflections) + super().phases(training)

    def lessons(self, setup: Setup) -> list[Problem]:
        """As many confirm as repair, or the policy would learn that first answers are wrong."""
        folder = setup.resources.folder(str(self.reflections))
        return [
            replace(problem, solution=f"{first}\n{OPENS} {said} {CLOSES}\n{second}")
            for problem, pair in zip(
                read_pairs(folder), read_table(folder / PAIRS, Pair), strict=True
            )
            for second in [visible_reply(pair.chosen).strip()]  # its thinking is about the hint
            for first, said in ((pair.rejected, pair.hint), (pair.chosen, self.confirmation))
            if problem.id not in setup.left_out
        ]

    def objective(self, setup: Setup) -> Objective:
        grpo = super().objective(setup)
        require_right_or_wrong(grpo.problems, self.name)
        return replace(grpo, reviews=(self.with_rewards,))

    def with_rewards(self, step: Step, replies: list[Trajectory]) -> list[Trajectory]:
        verdicts = are_right(replies, [*map(two_answers, replies)])
        return [
            with_own_parts(step, t, answers=(1, self.outcome(own, t)), layout=(LAYOUT, bool(own)))
            for t, own in zip(replies, verdicts, strict=True)
        ]

    def outcome(self, are_answers_right: list[bool], reply: Trajectory) -> float:
        if not are_answers_right:
            return SINGLE * reply.correct
        # A test reads the whole reply, in which stated words can outweigh a plain second answer.
        first, second = are_answers_right[0], are_answers_right[1] and reply.correct
        return (self.kept if first else 1) if second else self.broken * first


def two_answers(reply: Trajectory) -> list[str]:
    """What comes before its one reflection and after it, or nothing if it is laid out otherwise."""
    # The first answer and the reflection may also stand in the thinking, which a grader would skip.
    for text in (visible_reply(reply.text), re.sub("</?think>", "\n", reply.text)):
        first, *rest = re.split(f"({OPENS}|{CLOSES})", text)
        if rest[::2] == [OPENS, CLOSES] and all(map(str.strip, [first, *rest])):
            return [first, rest[-1]] if reply.ending is Ending.STOPPED else []
    return []
