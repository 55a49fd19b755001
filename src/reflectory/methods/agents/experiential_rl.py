from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from reflectory.engine.attempts import roll_out
from reflectory.engine.generation.episodes import with_prompt
from reflectory.engine.trajectory import POLICY, Author, Request, Trajectory
from reflectory.methods.base import REINFORCING, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Step
from reflectory.training.losses.policy_gradient import WrittenBy, likelihood
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import Rollouts, on_policy
from reflectory.training.settings import UnitInterval


class ExperientialRl(Grpo):
    """After a failure, reflect and try again; then learn the good retry without the reflection."""

    paper: ClassVar[str] = "arXiv:2602.13949"
    offers: ClassVar[frozenset[Hook]] = REINFORCING - {Hook.GROUPS}

    name: str = "experiential_rl"
    threshold: UnitInterval = 1.0
    """The paper's tau: an attempt that earns less is reflected on."""
    reflect_prompt: Annotated[str, with_placeholders("attempt")] = (
        "Task: {question}\n\nYour attempt scored {reward}:\n{attempt}\n\n"
        "What helped last time: {memory}\n\nSay briefly what to do differently."
    )
    """The request, with `{attempt}` and any of `{question}`, `{reward}` and `{memory}`."""
    max_reflection_tokens: PositiveInt = 64
    """The longest reflection."""
    prompt: Annotated[str, with_placeholders("question", "reflection")] = (
        "{question}\n\nAdvice: {reflection}"
    )
    """Of the retry, with `{question}` and `{reflection}`."""
    clip_high: NonNegativeFloat = 0.28
    kl: NonNegativeFloat = 0.001

    def objective(self, setup: Setup) -> Objective:
        host = super().objective(setup)
        terms = [WrittenBy(Author.POLICY, term) for term in host.terms]
        internalise = WrittenBy(Author.DEMONSTRATION, likelihood)
        return replace(host, source=self.try_twice, terms=(*terms, internalise))

    def try_twice(self, step: Step, rollouts: Rollouts) -> list[Trajectory]:
        """A problem's first attempts, reflections, retries and lessons are a group each."""
        first = on_policy(step, rollouts)
        if not (failed := [t for t in first if (t.reward or 0) < self.threshold]):
            return first
        apart, sampling = step.training.prompts_per_step, step.training.sampling
        memory = step.memory.setdefault("reflections", {})  # by domain

        asked = [self._to_reflect(t, memory, t.request.group + apart) for t in failed]
        brief = sampling.model_copy(update={"max_new_tokens": self.max_reflection_tokens})
        reflections = roll_out(step.generator, asked, brief, step.seed("reflections"))
        advice = [visible_reply(reflection.text).strip() for reflection in reflections]
        again = [
            self._to_retry(t.request, text, 2 * apart)
            for t, text in zip(failed, advice, strict=True)
        ]
        retries = roll_out(step.generator, again, sampling, step.seed("retries"))
        # A reflection earns what its retry does, so it is left out with one that has no grade.
        graded = [n for n, retry in enumerate(retries) if not retry.grading_fault]
        reflections, retries = ([made[n] for n in graded] for made in (reflections, retries))
        advice = [advice[n] for n in graded]

        step.log("retry_reward", *(retry.reward or 0 for retry in retries))
        for retry, text in zip(retries, advice, strict=True):
            if (retry.reward or 0) >= self.threshold:
                memory[retry.request.problem.domain] = text
        credited = [replace(r, reward=t.reward) for r, t in zip(reflections, retries, strict=True)]
        lessons = [_as_lesson(with_prompt(step.policy, t), apart) for t in retries if t.reward]
        return [*first, *credited, *retries, *lessons]

    def _to_reflect(self, failure: Trajectory, memory: dict[str, str], group: int) -> Request:
        problem = failure.request.problem
        known = {"reward": f"{failure.reward:g}", "memory": memory.get(problem.domain, "nothing")}
        context = in_context(
            self.reflect_prompt, "attempt", failure.text, question=problem.question, **known
        )
        return Request(Problem(problem.question, domain=problem.domain), group, {POLICY: context})

    def _to_retry(self, first: Request, advice: str, apart: int) -> Request:
        context = in_context(self.prompt, "reflection", advice, question=first.problem.question)
        return Request(first.problem, first.group + apart, {POLICY: context})


def _as_lesson(retry: Trajectory, apart: int) -> Trajectory:
    authors = tuple(Author.DEMONSTRATION if a is Author.POLICY else a for a in retry.authors)
    request = replace(retry.request, group=retry.request.group + apart)
    return replace(retry, request=request, authors=authors)
