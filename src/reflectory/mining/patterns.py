"""A library of thought patterns: the rows of actions that a tree search found to work."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveInt

from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.patterns import Follower, Pattern
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.trajectory import Request
from reflectory.mining.traces import TracesName, attempts_by_problem
from reflectory.mining.writers import ShortSampling, replies_of
from reflectory.progress import progress
from reflectory.seeding import derive_seed, random_stream
from reflectory.settings import ModelName, Settings
from reflectory.storage import read_json, write_json
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.numbers import NUMBER
from reflectory.tasks.prompts import fill, with_placeholders

PATTERNS = "patterns.json"
ACTIONS = (
    "Say what is given and what is asked.",
    "Split the problem into smaller ones.",
    "Work out the next quantity.",
    "Check the work so far.",
    "Reason through to the answer.",
)


class Guiding(Settings):
    """What the search and the training have in common."""

    prompt: Annotated[str, with_placeholders("question", "action")] = "{question}\n\n{action}"
    """With `{question}` and `{action}`."""
    step_ends: tuple[str, ...] = Field(default=("\n\n",), min_length=1)
    """Texts that end the step which an action guides."""
    judge_prompt: Annotated[str, with_placeholders("question")] | None = (
        "{question}\n\nDo not solve this. How many facts does it give? Reply with one number."
    )
    """Asks how many conditions `{question}` gives. Null counts its numbers instead."""

    @property
    def follower(self) -> Follower:
        return Follower(self.prompt, self.step_ends)

    def complexities(self, judge: LanguageModel, questions: Sequence[str]) -> list[int]:
        """How many conditions each gives. Where the judge does not say, its count of numbers."""
        found = {question: len(NUMBER.findall(question)) for question in questions}
        if self.judge_prompt:
            asked = [fill(self.judge_prompt, question=question) for question in found]
            replies = replies_of(judge, asked, ShortSampling(max_new_tokens=4), 0)
            for question, reply in zip([*found], replies, strict=True):
                if said := re.fullmatch(r"\s*(\d{1,2})\.?\s*", visible_reply(reply.text)):
                    found[question] = int(said[1])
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

    def nearest(self, complexity: float, count: int) -> list[Pattern]:
        """On a tie, the one that won more problems."""
        ranked = sorted(self.templates, key=lambda t: (abs(t.complexity - complexity), -t.problems))
        return [template.actions for template in ranked[:count]]


@dataclass
class Tree:
    """UCT over rows of actions. Each visit writes its steps afresh."""

    actions: Sequence[str]
    depth: int
    own: dict[Pattern, list[float]] = field(default_factory=lambda: defaultdict(list))
    below: dict[Pattern, list[float]] = field(default_factory=lambda: defaultdict(list))

    def choose(self, random: np.random.Generator) -> Pattern:
        path: Pattern = ()
        while len(path) < self.depth:
            children = [(*path, self.actions[n]) for n in random.permutation(len(self.actions))]
            if untried := [child for child in children if child not in self.below]:
                return untried[0]
            path = max(children, key=self._promise)
        return path

    def _promise(self, path: Pattern) -> float:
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
    """Rows of actions under which a model solves problems, found by search."""

    kind: Literal["patterns"]
    traces: TracesName
    """Attempts, of which only the problems are used."""
    model: ModelName
    """The one that tries the actions."""
    problems: PositiveInt = 500
    """The most to search on."""
    actions: tuple[str, ...] = Field(default=ACTIONS, min_length=1)
    """Instructions for one step, such as to check the work so far."""
    depth: PositiveInt = 3
    """The longest row of actions."""
    visits: PositiveInt = 16
    """Replies for each problem."""
    balance: float = Field(default=0.95, gt=0, le=1)
    """The weight of a row's reward, against its length."""
    guiding: Guiding = Field(default_factory=Guiding)
    """How actions are shown, here and in training."""
    sampling: Sampling = Field(default_factory=Sampling)
    """Of the replies."""
    seed: int = 0
    """Of the search."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        traced = attempts_by_problem(resources.folder(self.traces))
        problems = [problem for problem, _ in traced if problem.answer is not None][: self.problems]
        model, trees = (
            resources.model(self.model),
            [Tree(self.actions, self.depth) for _ in problems],
        )
        with progress("Searching for patterns", self.visits) as advance:
            for visit in range(self.visits):
                seed = derive_seed(self.seed, "visit", visit)
                paths = [
                    tree.choose(random_stream(seed, "path", n)) for n, tree in enumerate(trees)
                ]
                asked = list(zip(map(Request, problems), paths, strict=True))
                made = self.guiding.follower.roll_out(model, asked, self.sampling, seed)
                for tree, path, trajectory in zip(trees, paths, made, strict=True):
                    if not trajectory.grading_fault:
                        tree.note(path, trajectory.reward or 0)
                advance(1)
        won = defaultdict(list)
        complexities = self.guiding.complexities(model, [problem.question for problem in problems])
        for tree, complexity in zip(trees, complexities, strict=True):
            won[tree.best(self.balance)].append(complexity)
        templates = tuple(
            Template(actions=path, complexity=fmean(own), problems=len(own))
            for path, own in won.items()
            if path
        )
        write_json(out / PATTERNS, Library(guiding=self.guiding, templates=templates).model_dump())
        return Counter(kept=len(templates), problems=len(problems), unsolved=len(won[None]))
