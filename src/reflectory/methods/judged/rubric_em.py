"""RubricEM: each stage of a reply is judged and credited by itself (arXiv:2605.10899).

    s_k  = the judge's mean verdict on stage k, over its criteria       `RubricEm.by_stage`
    R_k  = sum over j >= k of carry^(j - k) * s_j                       `stage_returns`
    A_k  = R_k, standardised among the group's replies                  `stage_advantages`
    reflect on one reply of each group, and bank the best reflection    `ReflectionBank.reflect`
    loss = GRPO's for A_k, and for the judge's scores of reflections    `Grpo.loss_term`

A stage begins at its mark. The bank's reflections are shown in training, and never in a test.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, compress
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator
from torch import Tensor

from reflectory.engine.trajectory import Trajectory
from reflectory.methods.base import REINFORCING, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.reflection_bank import ReflectionBank
from reflectory.methods.reply_stages import STAGES, Stage, cut_at_marks
from reflectory.mining.verdicts import JudgeModel, Verdicts, about, mean_of_read
from reflectory.mining.writers import TextGenerator
from reflectory.tasks.prompts import with_placeholders
from reflectory.training.batch import Batch, Step, rows_by_group
from reflectory.training.losses.advantages import outcome_reward, stage_advantages
from reflectory.training.objective import Objective, Setup
from reflectory.training.settings import UnitInterval

# A local judge's probabilities never tie, and standardising would blow up their noise.
AGREEMENT = 0.05


class RubricEm(Grpo):
    """RubricEM credits each stage of a reply by its own criteria, and learns to reflect."""

    paper: ClassVar[str] = "arXiv:2605.10899"
    offers: ClassVar[frozenset[Hook]] = REINFORCING - {Hook.GROUPS}
    needs_raw_rewards: ClassVar[bool] = True

    name: str = "rubric_em"
    judge: TextGenerator
    """The model or endpoint that scores the stages and the reflections."""
    stages: tuple[Stage, ...] = Field(default=STAGES, min_length=1)
    """The stages of a reply, in order. By default, they begin with `Plan:`, `Research:`, `Review:`
    and `Answer:`. Teach them first, or ask for them in `chat.system`."""
    judge_prompt: Annotated[str, with_placeholders("stage", "criterion")] = (
        "{conversation}\n\nThe assistant wrote:\n<reply>\n{earlier}\n</reply>\n\nIt went on:\n"
        '<reply>\n{stage}\n</reply>\n\nDoes that last part fit the description "{criterion}"?'
    )
    """The question about one criterion. It must contain `{stage}` and `{criterion}`, and may
    contain `{earlier}`, `{conversation}` or `{question}`."""
    carry: UnitInterval = 0.5
    """The share of the next stage's return that a stage is credited with."""
    reflection: ReflectionBank | None = ReflectionBank()
    """How reflections are written, scored and shown. With null, there are none."""

    @model_validator(mode="after")
    def _credits_stages(self) -> Self:
        self.refuse_unused("in rubric_em, which credits stages", "relative_to", "invalid_penalty")
        return self

    def advantage(self, batch: Batch) -> Tensor:
        return stage_advantages(batch, self.std)

    def objective(self, setup: Setup) -> Objective:
        judge, bank = JudgeModel(self.judge, setup.resources), self.reflection
        reviews = partial(self.by_stage, judge), *([partial(bank.reflect, judge)] if bank else [])
        return replace(
            super().objective(setup), guides=(bank.show,) if bank else (), reviews=reviews
        )

    def by_stage(
        self, judge: JudgeModel, step: Step, replies: list[Trajectory]
    ) -> list[Trajectory]:
        cuts = [cut_at_marks(t, self.stages, step.policy.chat) for t in replies]
        scores = []  # [stages, replies]
        for k, stage in enumerate(self.stages):
            questions = []
            for t, parts in zip(replies, cuts, strict=True):
                texts = {"earlier": "".join(p.text for p in parts[:k]), "stage": parts[k].text}
                asked = partial(about, self.judge_prompt, t.request.problem, **texts)
                questions.append(
                    [asked(criterion=one) for one in stage.criteria if parts[k].is_whole]
                )
            judged = separating(judge(questions), replies) if stage.criteria else None
            scores.append(judged or [*map(outcome_reward, replies)])
            step.log(f"stage/{k + 1}", *scores[-1])
        returns = (stage_returns(own, self.carry) for own in zip(*scores, strict=True))
        return [
            replace(t, stages=tuple(zip((part.tokens for part in parts), own, strict=True)))
            for t, parts, own in zip(replies, cuts, returns, strict=True)
        ]


def separating(verdicts: list[Verdicts], replies: list[Trajectory]) -> list[float]:
    """Each reply's mean verdict, without the criteria on which all of its group agree."""
    scores = [0.0] * len(replies)  # which a stage that is missing keeps
    for rows in rows_by_group(t.request.group for t in replies):
        present = [row for row in rows if verdicts[row]]
        columns = [*zip(*(verdicts[row] for row in present), strict=True)]
        missing = [0.0] * (len(present) < len(rows))
        read = ([v for v in c if v is not None] + missing for c in columns)
        are_apart = [max(own, default=0) - min(own, default=0) > AGREEMENT for own in read]
        agreed = [(mean_of_read([*c]),) * len(c) for c in columns]
        columns = [*compress(columns, are_apart)] or agreed
        # An unreadable verdict is no sign of a worse reply, so it counts as the others' mean.
        filled = [[mean_of_read([*c]) if v is None else v for v in c] for c in columns]
        for row, own in zip(present, zip(*filled, strict=True), strict=True):
            scores[row] = mean_of_read([*own]) or 0
    return scores


def stage_returns(scores: Sequence[float], carry: float) -> list[float]:
    return [*accumulate(reversed(scores), lambda later, own: own + carry * later)][::-1]
