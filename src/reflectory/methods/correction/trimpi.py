"""TriMPI: following a rule book that is no longer in the prompt (arXiv:2510.09474).

    stage 1: next-token loss on the rules, the question and its solution    `Trimpi.read_whole`
    stage 2: next-token loss on the solution, without the rules             `Trimpi.phases`
    stage 3: G replies with the rules in view join G without them           `Trimpi.show_rules`
    loss = GRPO's, with every reply scored under the bare question          `as_if_unaided`

G is `rollouts`. The 2G replies form one group. Both sides of every ratio are scored without the
rules, so what a reply owes to them is learnt as if the policy had known it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar

from pydantic import Field

from reflectory.engine.generation.episodes import fits, with_prompt
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import has_images
from reflectory.engine.trajectory import POLICY, Author, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import REINFORCING, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.sft import DemonstrationsName, Sft
from reflectory.tasks.prompts import Context, fill, with_placeholders
from reflectory.training.batch import Step, as_if_sampled
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.settings import Training


class Trimpi(Grpo):
    """TriMPI trains a model to follow a long rule book that it is no longer shown."""

    paper: ClassVar[str] = "arXiv:2510.09474"
    offers: ClassVar[frozenset[Hook]] = REINFORCING - {Hook.GROUPS}

    name: str = "trimpi"
    rules: str = Field(pattern=r"\S")
    """The text of the rule book. It is never shown in a test, so leave it out of `chat.system`."""
    prompt: Annotated[str, with_placeholders("rules", "question")] = "{rules}\n\n{question}"
    """The prompt that shows the rules. It must contain `{rules}` and `{question}`."""
    demonstrations: DemonstrationsName = None
    """The entry of `traces` that holds the solutions of the first two stages. By default, the
    problems' own are used."""
    reading_training: Training | None = Training(steps=20, learning_rate=1e-5)
    """The training settings of stage 1, which also trains on the rules. With null, it is left
    out."""
    imitation_training: Training | None = Training(steps=20, learning_rate=1e-5)
    """The training settings of stage 2, which imitates the solutions. With null, it is left out."""
    rollouts: int = Field(default=4, ge=1)
    """The number of replies to each prompt with the rules, and also the number without them."""

    def phases(self, training: Training) -> list[Phase]:
        sft = Sft(demonstrations=self.demonstrations, turns="last")

        def reading(setup: Setup) -> Objective:
            return replace(sft.objective(setup), reviews=(self.read_whole,))

        def checked(build: Callable[[Setup], Objective], setup: Setup) -> Objective:
            shortest = Request(min(setup.problems, key=lambda problem: len(problem.question)))
            if self.with_rules(shortest, setup.policy, training.max_new_tokens) is shortest:
                raise ReflectoryError("The `rules` leave no room for a question and its reply.")
            return build(setup)

        stages = (reading, self.reading_training), (sft.objective, self.imitation_training)
        every = [Phase("sft", build, own) for build, own in stages if own] + super().phases(
            training
        )
        return [replace(every[0], build=partial(checked, every[0].build)), *every[1:]]

    def objective(self, setup: Setup) -> Objective:
        grpo = replace(super().objective(setup), rollouts=2 * self.rollouts)
        return replace(grpo, guides=(self.show_rules,), reviews=(as_if_unaided,))

    def with_rules(self, request: Request, policy: LanguageModel, reply: int) -> Request:
        """Without them if they do not fit, since rules that had lost their middle would mislead."""
        text = fill(self.prompt, rules=self.rules, question=request.problem.question)
        shown = request.showing(POLICY, Context(text, "", ""))
        return shown if fits(policy, shown, reply) else request

    def read_whole(self, step: Step, solutions: list[Trajectory]) -> list[Trajectory]:
        """Every token of the prompt is trained on, but the first, which nothing predicts."""
        asked = [self.with_rules(t.request, step.policy, len(t.reply)) for t in solutions]
        shown = (
            with_prompt(step.policy, t, r.contexts) for t, r in zip(solutions, asked, strict=True)
        )
        return [
            replace(t, authors=(t.authors[0], *map(_as_read, t.authors[1:], t.tokens[1:])))
            for t in shown
        ]

    def show_rules(self, step: Step, requests: list[Request]) -> list[Request]:
        shown = partial(self.with_rules, policy=step.policy, reply=step.training.max_new_tokens)
        return [shown(one) if row % 2 else one for row, one in enumerate(requests)]


def as_if_unaided(step: Step, replies: list[Trajectory]) -> list[Trajectory]:
    aided = [t for t in replies if POLICY in t.request.contexts]
    bare = [t for t in replies if POLICY not in t.request.contexts]
    step.log("reward_with_rules", *(t.reward or 0 for t in aided))
    step.log("reward_without_rules", *(t.reward or 0 for t in bare))
    return bare + as_if_sampled(step, [with_prompt(step.policy, t) for t in aided])


def _as_read(author: Author, token: int) -> Author:
    if has_images([token]):
        return Author.HISTORY  # an image is read, and never predicted
    return Author.DEMONSTRATION if author is Author.PROMPT else author
