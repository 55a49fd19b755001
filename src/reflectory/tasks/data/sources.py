"""Where problems come from: files, the Hub or a generator."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from reflectory.settings import require_one_of
from reflectory.tasks import gym
from reflectory.tasks.data.preferences import entries_with_feedback
from reflectory.tasks.data.shuffling import shuffle_images
from reflectory.tasks.environments.calculator import demonstration
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.environments.sessions import describe
from reflectory.tasks.environments.settings import POSING, AnyEnvironment
from reflectory.tasks.environments.task_generation import posed_by
from reflectory.tasks.graders.answers import AnswerGrader
from reflectory.tasks.graders.base import Grader
from reflectory.tasks.graders.episodes import EnvironmentGrader
from reflectory.tasks.graders.programs import CodeGrader
from reflectory.tasks.graders.structured import FieldsGrader
from reflectory.tasks.graders.text import TokenF1Grader
from reflectory.tasks.problems import Problem
from reflectory.tasks.reading.entries import Entry
from reflectory.tasks.reading.files import DataFiles
from reflectory.tasks.synthetic.arithmetic import generate_problems
from reflectory.tasks.synthetic.chains import Chains
from reflectory.tasks.synthetic.ciphers import generate_ciphers
from reflectory.tasks.synthetic.functions import generate_functions
from reflectory.tasks.synthetic.pairs import generate_pairs
from reflectory.tasks.synthetic.records import generate_records
from reflectory.tasks.synthetic.scenes import Scenes
from reflectory.tasks.synthetic.support import generate_chats
from reflectory.tasks.synthetic.tickets import generate_tickets

MAX_GENERATED = 200_000
_ORIGINS = ("generator", "chains", "scenes", "reasoning_gym", "file", "hub")
# Those that take no settings, each with the grader that it has by default.
_GENERATORS: dict[Any, tuple[Callable[[int, int, bool], list[Problem]], Callable[[], Grader]]] = {
    "ciphers": (generate_ciphers, lambda: AnswerGrader(name="exact")),
    "functions": (generate_functions, CodeGrader),
    "records": (generate_records, FieldsGrader),
    "support": (generate_chats, TokenF1Grader),
    "tickets": (generate_tickets, lambda: AnswerGrader(name="exact")),
}

# DVC cannot address an entry whose name has a dot or an @, and a hyphen separates arm from seed.
Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,63}$")]


class Source(DataFiles):
    """A source of problems. Set one of `file`, `hub`, `reasoning_gym`, `generator`, `chains` and
    `scenes`, or name an environment that generates its own problems."""

    generator: (
        Literal["arithmetic", "ciphers", "functions", "pairs", "records", "support", "tickets"]
        | None
    ) = None
    """Generates problems with solutions, in place of reading a file: `arithmetic` word problems,
    small Python `functions` with unit tests, preference `pairs`, messages to be written as JSON
    `records`, `support` chats, `tickets` for a shop's eight teams, or the lab's `ciphers`."""
    chains: Chains | None = None
    """Generates the lab's task, a chain of operations on one digit, with these settings."""
    scenes: Scenes | None = None
    """Generates pictures of shapes with questions about them, with these settings."""
    shuffle_images: bool = False
    """Shows each problem another one's images. As a control, it tells whether a gain needs them."""
    reasoning_gym: str | None = None
    """Generates problems from the reasoning-gym task of this name."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """The settings of the `reasoning_gym` task."""
    environment: AnyEnvironment | None = None
    """Turns each problem into an episode of several turns in this environment. Some environments
    also generate the problems."""
    problems: PositiveInt | None = None
    """The number of problems to generate, or to take at random from the data."""
    per_answer: PositiveInt | None = None
    """The most problems to take at random with any one answer, which balances a file of labels.
    The problems that are set aside then have each answer in its share of those taken."""
    max_operations: Literal[1, 2] = 2
    """The most arithmetic steps that a generated problem takes."""
    domain: str | None = None
    """A tag for this source's problems, by which arms can choose them. By default it is the
    source's name."""
    weight: PositiveFloat | None = None
    """The share of the training prompts that comes from this source. Give every training source a
    weight, or none of them."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        name = (self.environment and self.environment.name) or ""
        if name in POSING and self._origins:
            raise ValueError(f"{name} poses its own problems, so `{self._origins[0]}` has no use")
        if self._origins or name in ("", "calculator", "image_bank", "python", "quiz", "search"):
            require_one_of(self, *_ORIGINS)
        is_counted = not (self.file or self.hub or name == "textworld")
        if is_counted and not 0 < (self.problems or 0) <= MAX_GENERATED:
            raise ValueError(f"a generator needs `problems`, at most {MAX_GENERATED:,}")
        if name == "quiz" and (
            not isinstance(self.chosen_grader, AnswerGrader) or self._is_scored_by_gym
        ):
            raise ValueError("a quiz needs a `grader` that compares answers, such as `exact`")
        if not self.reasoning_gym and (self.options or self._is_scored_by_gym):
            raise ValueError("`options` and that grader are for a task of `reasoning_gym`")
        if not self._origins:
            self.refuse_unused("where an environment poses the problems", "shuffle_images")
        if self.generator != "arithmetic":
            self.refuse_unused("without `generator` set to `arithmetic`", "max_operations")
        if not (self.file or self.hub):
            of_files = "columns", "sheet", "encoding", "decimal", "choice_answers", "whole_lists"
            self.refuse_unused("without `file` or `hub`", *of_files, "image_folder", "per_answer")
        return self

    @property
    def _origins(self) -> list[str]:
        return [origin for origin in _ORIGINS if getattr(self, origin) is not None]

    @property
    def _is_scored_by_gym(self) -> bool:
        return any(reward.name == "reasoning_gym" for reward in self.chosen_grader.leaves())

    @property
    def keeps_rows(self) -> bool:
        return super().keeps_rows or bool(self.environment and not self.environment.is_ours)

    @cached_property
    def tools(self) -> str:
        """As a problem carries them."""
        found = describe(self.environment)["tools"] if self.environment else []
        return json.dumps(found) if found else ""

    @property
    def chosen_grader(self) -> Grader:
        if self.generator in _GENERATORS and "grader" not in self.model_fields_set:
            return _GENERATORS[self.generator][1]()
        is_scored = self.environment and self.environment.name in ("journey", "reflection_bench")
        if is_scored and "grader" not in self.model_fields_set:
            return EnvironmentGrader(measure="score")  # few episodes are perfect
        if "grader" in self.model_fields_set or not (self.reasoning_gym or self.chains):
            return self.grader
        return AnswerGrader(name="reasoning_gym" if self.reasoning_gym else "exact")

    def load(self, seed: int, for_test: bool) -> list[Entry]:
        if self.environment and not self._origins:
            return posed_by(self.environment, self.problems or 0, seed, for_test)
        entries = self._questions(seed, for_test)
        for entry in entries if self.environment else ():
            self._fit_to_environment(entry)
        if self.shuffle_images:
            shuffle_images(entries, seed)
        return entries

    def _fit_to_environment(self, entry: Entry) -> None:
        """A written solution is no episode, unless its calculations can be made into calls."""
        assert self.environment
        entry.tools = ""  # only the environment's can be called
        if self.environment.name == "quiz" and (not entry.answer or entry.earlier or entry.later):
            entry.fault = entry.fault or "no_quiz_question"
        if "calculator" in self.environment.names and entry.solution and entry.answer:
            entry.dialogue = demonstration(entry.solution, entry.answer)
        entry.solution = transcript(entry.dialogue) or None
        if entry.answer is None and not self.tools:
            entry.answer = ""  # the environment gives the reward

    def _questions(self, seed: int, for_test: bool) -> list[Entry]:
        count = self.problems or 0
        may_rank = "grader" not in self.model_fields_set and not self.environment
        if self.generator == "pairs":
            return generate_pairs(count, seed, for_test, may_rank)
        if self.reasoning_gym:
            if self._is_scored_by_gym:
                gym.require_harmless_scoring(self.reasoning_gym)
            return gym.generate(self.reasoning_gym, self.options, count, seed, for_test)
        if self.chains:
            made = self.chains.generate(count, seed, for_test)
        elif self.scenes:
            zooms = bool(self.environment and self.environment.name == "image_bank")
            made = self.scenes.generate(count, seed, for_test, zooms)
        elif self.generator in _GENERATORS:
            made = _GENERATORS[self.generator][0](count, seed, for_test)
        elif self.generator:
            made = generate_problems(count, seed, for_test, self.max_operations)
        else:
            return entries_with_feedback(self, for_test, may_rank)
        kept = "question", "answer", "solution", "aliases", "row", "earlier", "dialogue"
        return [
            Entry(f"problem {number}", **{key: getattr(problem, key) for key in kept})
            for number, problem in enumerate(made, 1)
        ]
