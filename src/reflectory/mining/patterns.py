"""A library of thought patterns: the sequences of actions that a tree search found to work."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveInt

from reflectory.engine.generation.episodes import encode_prompts, with_prompt
from reflectory.engine.generation.generator import Generator, Sampling
from reflectory.engine.generation.reasoning_steps import continue_generation, with_context
from reflectory.engine.loading.resources import Resources
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.mining.traces import TracesName, attempts_by_problem
from reflectory.mining.writers import ShortSampling, generate_replies
from reflectory.progress import progress
from reflectory.seeding import derive_seed, random_stream
from reflectory.settings import ModelName, Settings
from reflectory.storage import read_json, write_json
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.numbers import NUMBER
from reflectory.tasks.prompts import fill, in_context, with_placeholders

Pattern = tuple[str, ...]  # an action for each step of a reply

PATTERNS = "patterns.json"
ACTIONS = (
    "Say what is given and what is asked.",
    "Split the problem into smaller ones.",
    "Work out the next quantity.",
    "Check the work so far.",
    "Reason through to the answer.",
)


class Guiding(Settings):
    """How a pattern's actions guide a reply, both in the search and in training."""

    prompt: Annotated[str, with_placeholders("question", "action")] = "{question}\n\n{action}"
    """The prompt while a step is being written. It must contain `{question}` and `{action}`."""
    step_ends: tuple[str, ...] = Field(default=("\n\n",), min_length=1)
    """A step ends, and the next action takes over, when the reply writes one of these texts."""
    judge_prompt: Annotated[str, with_placeholders("question")] | None = (
        "{question}\n\nDo not solve this. How many facts does it give? Reply with one number."
    )
    """The prompt that asks the model how many conditions `{question}` gives, as a measure of its
    complexity. If null, the numbers in the question are counted instead."""

    def roll_out(
        self,
        generator: Generator,
        asked: Sequence[tuple[Request, Pattern]],
        sampling: Sampling,
        seed: int,
    ) -> list[Trajectory]:
        """Graded replies that follow these patterns, with no action left in their prompts.

        An action is in the prompt while its step is written. The last one stays to the end.
        """
        limit = sampling.max_new_tokens
        written = encode_prompts(generator, [request for request, _ in asked], limit)
        live = list(range(len(asked)))
        for step in count():
            remaining = [asked[n][1][step:] for n in live]
            starts = [
                self._with_action(generator, written[n], actions, limit)
                for n, actions in zip(live, remaining, strict=True)
            ]
            ends = {row: self.step_ends for row, actions in enumerate(remaining) if actions[1:]}
            step_seed = derive_seed(seed, step) if step else seed
            longer = continue_generation(generator, starts, sampling, step_seed, pause_on=ends)
            for n, trajectory in zip(live, longer, strict=True):
                written[n] = trajectory
            if not (live := [n for n in live if written[n].ending is Ending.PAUSED]):
                break
        return assign_rewards([with_prompt(generator, trajectory) for trajectory in written])

    def _with_action(
        self, generator: Generator, so_far: Trajectory, actions: Pattern, limit: int
    ) -> Trajectory:
        if not actions:
            return so_far
        question = so_far.request.problem.question
        context = in_context(self.prompt, "action", actions[0], question=question)
        return with_context(generator, so_far, context, limit)

    def complexities(self, judge: Generator, questions: Sequence[str]) -> list[int]:
        """How many conditions each gives. Where the judge does not say, its count of numbers."""
        found = {question: len(NUMBER.findall(question)) for question in questions}
        if self.judge_prompt:
            asked = [fill(self.judge_prompt, question=question) for question in found]
            replies = generate_replies(judge, asked, ShortSampling(max_new_tokens=4), 0)
            for question, reply in zip([*found], replies, strict=True):
                if number := re.fullmatch(r"\s*(\d{1,2})\.?\s*", visible_reply(reply.text)):
                    found[question] = int(number[1])
        return [found[question] for question in questions]


class Template(Settings):
    actions: Pattern
    complexity: float
    problems: int


class Library(Settings):
    guiding: Guiding
    templates: tuple[Template, ...]

    @classmethod
    def read(cls, folder: Path) -> "Library":
        return cls.model_validate(read_json(folder / PATTERNS))

    def nearest(self, complexity: float, number: int) -> list[Pattern]:
        """On a tie, the one that won more problems."""
        ranked = sorted(self.templates, key=lambda t: (abs(t.complexity - complexity), -t.problems))
        return [template.actions for template in ranked[:number]]


@dataclass
class SearchTree:
    """UCT over sequences of actions. Each visit writes its steps afresh."""

    actions: Sequence[str]
    depth: int
    # The rewards of each pattern itself, and of it together with all that start with it.
    own: dict[Pattern, list[float]] = field(default_factory=lambda: defaultdict(list))
    below: dict[Pattern, list[float]] = field(default_factory=lambda: defaultdict(list))

    def choose(self, random: np.random.Generator) -> Pattern:
        path: Pattern = ()
        while len(path) < self.depth:
            children = [(*path, self.actions[n]) for n in random.permutation(len(self.actions))]
            if untried := [child for child in children if child not in self.below]:
                return untried[0]
            path = max(children, key=self._upper_bound)
        return path

    def _upper_bound(self, path: Pattern) -> float:
        rewards = self.below[path]
        return fmean(rewards) + math.sqrt(2 * math.log(len(self.below[path[:-1]])) / len(rewards))

    def note(self, path: Pattern, reward: float) -> None:
        self.own[path].append(reward)
        for length in range(len(path) + 1):
            self.below[path[:length]].append(reward)

    def best(self, balance: float) -> Pattern | None:
        def worth(path: Pattern) -> float:
            return balance * fmean(self.own[path]) - (1 - balance) * len(path)

        return max((path for path in self.own if any(self.own[path])), key=worth, default=None)


class Patterns(Settings):
    """Sequences of actions under which a model solves problems, found by tree search."""

    kind: Literal["patterns"]
    traces: TracesName
    """The entry of `traces` whose problems are searched on. Its attempts are not used."""
    model: ModelName
    """The model that writes the replies during the search."""
    problems: PositiveInt = 500
    """The most problems to search on."""
    actions: tuple[str, ...] = Field(default=ACTIONS, min_length=1)
    """The actions to choose from. Each is an instruction for writing one step."""
    depth: PositiveInt = 3
    """The most actions in a pattern."""
    visits: PositiveInt = 16
    """The number of replies that the search samples for each problem."""
    balance: float = Field(default=0.95, gt=0, le=1)
    """The weight of a pattern's mean reward when the best one is chosen. Its number of actions
    counts against it, with a weight of 1 minus this."""
    guiding: Guiding = Field(default_factory=Guiding)
    """How actions are put into the prompt, both in the search and in training."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How the replies are sampled."""
    seed: int = 0
    """The random seed of the search."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        traced = attempts_by_problem(resources.folder(self.traces))
        problems = [problem for problem, _ in traced if problem.answer is not None][: self.problems]
        generator = resources.generator(self.model)
        trees = [SearchTree(self.actions, self.depth) for _ in problems]
        with progress("Searching for patterns", self.visits) as advance:
            for visit in range(self.visits):
                seed = derive_seed(self.seed, "visit", visit)
                paths = [
                    tree.choose(random_stream(seed, "path", n)) for n, tree in enumerate(trees)
                ]
                asked = list(zip(map(Request, problems), paths, strict=True))
                made = self.guiding.roll_out(generator, asked, self.sampling, seed)
                for tree, path, trajectory in zip(trees, paths, made, strict=True):
                    if not trajectory.grading_fault:
                        tree.note(path, trajectory.reward or 0)
                advance(1)
        won = defaultdict(list)
        complexities = self.guiding.complexities(generator, [p.question for p in problems])
        for tree, complexity in zip(trees, complexities, strict=True):
            won[tree.best(self.balance)].append(complexity)
        templates = tuple(
            Template(actions=path, complexity=fmean(own), problems=len(own))
            for path, own in won.items()
            if path
        )
        write_json(out / PATTERNS, Library(guiding=self.guiding, templates=templates).model_dump())
        return Counter(kept=len(templates), problems=len(problems), unsolved=len(won[None]))
