"""RoT: guidelines from a search over reasoning steps (arXiv:2404.05449).

    Q(s, a)    = the mean grade of replies that go on from state s with step a   `Rot.valued`
    importance = max over a of Q(s, a) - mean over a of Q(s, a)                  `importance`
    t          = guidelines on the important states, merged into one text        `Rot.search`

A state is a problem with the first steps of a reply. The search goes on from each state's best
step. The guidelines are shown at test time, where nothing is searched.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Annotated, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from reflectory.engine.generation.episodes import encode_prompts, run_episodes
from reflectory.engine.generation.generator import Generator, Sampling
from reflectory.engine.generation.reasoning_steps import ReasoningSteps
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.instruction_search import Bench, InstructionSearch
from reflectory.seeding import derive_seed
from reflectory.tasks.prompts import with_placeholders

Choices = list[tuple[Trajectory, float]]  # each next state, with its value
STATES_AT_ONCE = 5


class Rot(InstructionSearch):
    """RoT turns the points of a search where the next step mattered into guidelines."""

    paper: ClassVar[str] = "arXiv:2404.05449"
    plays_episodes: ClassVar[bool] = False

    name: str = "rot"
    sampling: Sampling = Sampling(max_new_tokens=512)
    """How the steps are sampled."""
    step_ends: tuple[str, ...] = Field(default=("\n", ". "), min_length=1)
    """A step ends wherever the reply has one of these texts."""
    depth: PositiveInt = 3
    """The most states that are examined for each problem."""
    branches: int = Field(default=4, ge=2)
    """The number of next steps that are sampled at a state."""
    rollouts: PositiveInt = 4
    """The number of replies that give a step its value."""
    threshold: PositiveFloat = 0.1
    """The least importance at which a state is read."""
    states: PositiveInt = 30
    """The most states that are read."""
    reflect_prompt: Annotated[str, with_placeholders("states")] = (
        "At each of these points, a model tried several next steps. A higher value means that the "
        "step led to better replies.\n\n{states}\n\n"
        "Write a few short guidelines for choosing steps in any such task."
    )
    """The prompt that asks for guidelines, with `{states}`."""
    merge_prompt: Annotated[str, with_placeholders("guidelines")] = (
        "{guidelines}\n\nMerge these guidelines into one short list. Write only the list."
    )
    """The prompt that asks for one text, with `{guidelines}`."""

    def search(self, bench: Bench) -> str:
        states = self.important_states(bench)[: self.states]
        batches = (states[n : n + STATES_AT_ONCE] for n in range(0, len(states), STATES_AT_ONCE))
        notes = bench.written(self.reflect_prompt, [{"states": "\n\n".join(b)} for b in batches])
        if len(notes := [*filter(None, [self.instruction, *notes])]) > 1:
            notes[:0] = bench.written(self.merge_prompt, [{"guidelines": "\n\n".join(notes)}])
        return next(filter(None, notes), "")

    def important_states(self, bench: Bench) -> list[str]:
        if not (generator := bench.given.generator):
            raise ReflectoryError("rot continues unfinished replies, which an endpoint cannot.")
        requests = [*map(Request, bench.some_of(bench.given.problems))]
        own = self.model_copy(update={"sampling": bench.sampling})
        states, found = encode_prompts(generator, requests, bench.sampling.max_new_tokens), []
        for level in range(self.depth):
            choices = own.valued(generator, states, derive_seed(bench.given.seed, level))
            for state, steps in zip(states, choices, strict=True):
                if importance([value for _, value in steps]) >= self.threshold:
                    found.append(_described(generator, state, steps))
            best = (max(steps, key=lambda choice: choice[1])[0] for steps in choices)
            states = [state for state in best if own._goes_on(generator, state)]
        return found

    def valued(self, generator: Generator, states: list[Trajectory], seed: int) -> list[Choices]:
        """For each state, its distinct next steps. The reply that gave a step counts towards it."""
        splitting, children = ReasoningSteps(step_ends=self.step_ends), []
        tries = self._finished(generator, states, self.branches, derive_seed(seed, "steps"))
        for state, own in zip(states, tries, strict=True):
            grouped: dict[tuple[int, ...], tuple[Trajectory, list[Trajectory]]] = {}
            for whole in own:
                first = splitting.steps(generator.chat, whole.reply[len(state.reply) :])[0]
                child = whole.paused_after(len(state.reply) + first.stop)
                grouped.setdefault(child.reply, (child, []))[1].append(whole)
            children.append([*grouped.values()])
        unfinished = [c for own in children for c in own if self._goes_on(generator, c[0])]
        more = self._finished(generator, [c for c, _ in unfinished], self.rollouts - 1, seed)
        for (_, replies), own in zip(unfinished, more, strict=True):
            replies += own
        return [[(child, _mean_grade(replies)) for child, replies in own] for own in children]

    def _finished(
        self, generator: Generator, states: list[Trajectory], each: int, seed: int
    ) -> list[list[Trajectory]]:
        starts = [state for state in states for _ in range(each)]
        made = run_episodes(generator, starts, self.sampling, seed, "Searching") if starts else []
        whole = [replace(one, text=generator.chat.text_of_reply(one.reply)) for one in made]
        graded = iter(assign_rewards(whole))
        return [[*islice(graded, each)] for _ in states]

    def _goes_on(self, generator: Generator, state: Trajectory) -> bool:
        has_room = len(state.tokens) + self.sampling.max_new_tokens <= generator.max_length
        return state.ending is Ending.PAUSED and has_room


def importance(values: Sequence[float]) -> float:
    return max(values) - fmean(values)


def _mean_grade(replies: Sequence[Trajectory]) -> float:
    return fmean([one.reward or 0 for one in replies if not one.grading_fault] or [0])


def _described(generator: Generator, state: Trajectory, choices: Choices) -> str:
    decode, begun = generator.chat.decode, len(state.reply)
    steps = (f"- Value {value:.2f}: {decode(c.reply[begun:]).strip()}" for c, value in choices)
    opening = f"Task: {state.request.problem.question}\nSo far: {decode(state.reply) or 'Nothing.'}"
    return "\n".join([opening, *steps])
