"""LLM-as-a-Tutor: a prompt that has become too easy gets one more requirement (arXiv:2607.04412).

    ask the tutor whether two replies to a prompt are good and alike   `LlmTutor.too_easy`
    if so, append a requirement that the tutor writes                  `LlmTutor.tutored`
    R    = (grade + weight * sum of met) / (1 + weight * n)            `LlmTutor.with_requirements`
    loss = GRPO's, for R                                               `Grpo.loss_term`

A prompt has n requirements, and keeps them for good. met is the tutor's verdict on one of them.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from reflectory.engine.generation.episodes import generate
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.methods.base import REINFORCING, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.changing_pool import Lengthened, Pool, additions_of
from reflectory.mining.skills import gives_away
from reflectory.mining.verdicts import REPLY, JudgeModel, Question, about, mean_of_read
from reflectory.mining.writers import ShortSampling, TextGenerator
from reflectory.tasks.prompts import with_placeholders
from reflectory.training.batch import Step
from reflectory.training.losses.advantages import outcome_reward, with_parts
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import Rollouts
from reflectory.training.settings import UnitInterval


class LlmTutor(Grpo):
    """This is GRPO with a tutor that adds a requirement to each prompt that has become too easy."""

    paper: ClassVar[str] = "arXiv:2607.04412"
    offers: ClassVar[frozenset[Hook]] = REINFORCING - {Hook.GROUPS}
    plays_episodes: ClassVar[bool] = False

    name: str = "llm_tutor"
    tutor: TextGenerator
    """The model or endpoint that finds prompts too easy, writes requirements and checks them."""
    easy_prompt: Annotated[str, with_placeholders("first", "second")] = (
        "{conversation}\n\n<first_reply>\n{first}\n</first_reply>\n<second_reply>\n{second}\n"
        "</second_reply>\n\nAre both replies good, with nothing to choose between them?"
    )
    """The question about two replies. It must contain `{first}` and `{second}`. Like the next two,
    it may contain `{conversation}` or `{question}`."""
    requirement_prompt: str = (
        "{conversation}\n\nThis request is too easy. Write one further requirement for the reply, "
        "in one sentence. It must be easy to check, and must leave the right answer as it is."
    )
    """The prompt that asks for a requirement."""
    met_prompt: Annotated[str, with_placeholders("response", "requirement")] = (
        REPLY + 'Does the reply meet the requirement "{requirement}"?'
    )
    """The question about one requirement. It must contain `{response}` and `{requirement}`."""
    weight: PositiveFloat = 0.5
    """The weight of each requirement, beside 1 for the problem's own grade."""
    max_requirements: PositiveInt = 3
    """The most requirements that one prompt gets."""
    random_share: UnitInterval | None = None
    """If set, this share of the prompts counts as too easy, at random. It is a control."""
    sampling: ShortSampling = ShortSampling(max_new_tokens=256)
    """How a requirement is sampled. One that is cut off, or states the answer, is not used."""
    kl: NonNegativeFloat = 0.001

    def objective(self, setup: Setup) -> Objective:
        judge, grpo = JudgeModel(self.tutor, setup.resources), super().objective(setup)
        reviews = (partial(self.with_requirements, judge),)
        return replace(grpo, source=partial(self.tutored, judge), reviews=reviews)

    def tutored(self, judge: JudgeModel, step: Step, rollouts: Rollouts) -> list[Trajectory]:
        pool, requests = Pool(step), rollouts.choose_prompts()
        drawn = dict.fromkeys(pool.current(request.problem) for request in requests)
        growing = [problem for problem in drawn if len(problem.added) < self.max_requirements]
        easy = self.too_easy(judge, step, growing)
        asked = [about(self.requirement_prompt, problem) for problem in easy]
        written = judge.write(asked, self.sampling, step.seed("requirements"))
        for problem, said in zip(easy, written, strict=True):
            is_usable = not (said.truncated or gives_away(problem, said.text))
            step.log("usable_requirements", is_usable and pool.lengthen(problem, said.text))
        requests = [replace(one, problem=pool.current(one.problem)) for one in requests]
        step.log("requirements", *(len(additions_of(one.problem)) for one in requests))
        return rollouts.generate_and_reward(requests, 0)

    def too_easy(self, judge: JudgeModel, step: Step, drawn: list[Lengthened]) -> list[Lengthened]:
        if self.random_share is not None or not drawn:
            return [
                p for p in drawn if step.random("easy", p.id).random() < (self.random_share or 0)
            ]
        twice = [Request(problem) for problem in drawn for _ in range(2)]
        made = generate(step.generator, twice, step.training.sampling, step.seed("two replies"))
        questions = [
            [about(self.easy_prompt, problem, first=first.text, second=second.text)]
            * (first.ending is second.ending is Ending.STOPPED)
            for problem, first, second in zip(drawn, made[::2], made[1::2], strict=True)
        ]
        verdicts = map(mean_of_read, judge(questions))
        return [p for p, verdict in zip(drawn, verdicts, strict=True) if (verdict or 0) > 0.5]

    def with_requirements(
        self, judge: JudgeModel, step: Step, replies: list[Trajectory]
    ) -> list[Trajectory]:
        def questions(t: Trajectory) -> list[Question]:
            shown = partial(about, self.met_prompt, t.request.problem, response=t.text)
            added = additions_of(t.request.problem) if t.ending is Ending.STOPPED else ()
            return [shown(requirement=one) for one in added]

        def rewarded(t: Trajectory, met: float | None) -> Trajectory:
            if not (added := self.weight * len(additions_of(t.request.problem))):
                return t
            if met is None and t.ending is Ending.STOPPED:
                return replace(t, grading_fault="error")
            own = 1 / (1 + added)
            return with_parts(step, t, grade=(own, outcome_reward(t)), met=(1 - own, met or 0))

        return [*map(rewarded, replies, map(mean_of_read, judge([*map(questions, replies)])))]
