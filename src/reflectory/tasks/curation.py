"""From sources of problems to clean train, validation and test sets."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from reflectory.errors import ReflectoryError
from reflectory.seeding import derive_seed
from reflectory.settings import Settings, require_one_of
from reflectory.storage import write_json
from reflectory.tables import read_table, write_table
from reflectory.tasks.arithmetic import generate_problems
from reflectory.tasks.grading import is_gradable
from reflectory.tasks.numbers import parse_number
from reflectory.tasks.problems import Problem
from reflectory.tasks.readers import read_problems

HELD_OUT = "held_out"
MAX_GENERATED = 200_000

# DVC cannot address an entry whose name has a dot or an @, and a hyphen separates arm from seed.
Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,63}$")]


class Source(Settings):
    generator: Literal["arithmetic"] | None = None
    file: str | None = None
    problems: PositiveInt | None = None
    """How many to generate, or to take at random from the file."""
    max_operations: Literal[1, 2] = 2
    """The most arithmetic steps that a generated problem takes."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        require_one_of(self, "generator", "file")
        if self.generator and not 0 < (self.problems or 0) <= MAX_GENERATED:
            raise ValueError(f"a generator needs `problems`, at most {MAX_GENERATED:,}")
        return self

    def load(self, seed: int, for_test: bool) -> list[Problem]:
        if self.file is None:
            return generate_problems(self.problems or 0, seed, for_test, self.max_operations)
        return _shuffled(read_problems(Path(self.file).expanduser()), seed)


class DataSettings(Settings):
    train: dict[Name, Source] = Field(default_factory=dict)
    """Training sources. Each one's name is the domain of its problems."""
    test: dict[Name, Source] = Field(default_factory=dict)
    """Benchmarks."""
    validation_problems: NonNegativeInt = 0
    held_out_problems: NonNegativeInt = 0
    """Training problems to set aside as a further benchmark, named `held_out`."""
    seed: int = 0

    @model_validator(mode="after")
    def _has_a_benchmark(self) -> Self:
        if not self.test and not self.held_out_problems:
            raise ValueError("there is nothing to test on: set `test` or `held_out_problems`")
        if self.held_out_problems and HELD_OUT in self.test:
            raise ValueError(f"the benchmark name '{HELD_OUT}' is taken by `held_out_problems`")
        return self


@dataclass(frozen=True)
class Splits:
    train: list[Problem]
    validation: list[Problem]
    test: dict[str, list[Problem]]

    def save(self, folder: Path) -> None:
        write_table(folder / "train.parquet", Problem, self.train)
        write_table(folder / "validation.parquet", Problem, self.validation)
        for name, problems in self.test.items():
            write_table(folder / "test" / f"{name}.parquet", Problem, problems)


def read_split(folder: Path, split: Literal["train", "validation"]) -> list[Problem]:
    return read_table(folder / f"{split}.parquet", Problem)


def read_benchmarks(folder: Path) -> dict[str, list[Problem]]:
    return {path.stem: read_table(path, Problem) for path in sorted(folder.glob("test/*.parquet"))}


def curate(settings: DataSettings, folder: Path) -> dict[str, int]:
    """Write the splits and a list of every dropped problem; return the counts."""
    dropped: list[dict[str, str]] = []
    splits = _split(settings, dropped)
    splits.save(folder)
    counts = {
        "train": len(splits.train),
        "validation": len(splits.validation),
        **{f"test/{name}": len(problems) for name, problems in splits.test.items()},
        **Counter(f"dropped/{row['reason']}" for row in dropped),
    }
    write_json(folder / "curation.json", {"counts": counts, "dropped": dropped})
    return counts


def _split(settings: DataSettings, dropped: list[dict[str, str]]) -> Splits:
    test: dict[str, list[Problem]] = {}
    taken: dict[str, str] = {}  # problem id -> why a further copy is dropped
    for name, source in settings.test.items():
        loaded = source.load(settings.seed, for_test=True)
        unanswered = {p.id for p in loaded} - {p.id for p in loaded if p.answer}
        barred = _unusable(loaded) | dict.fromkeys(unanswered, "no_answer")
        gradable = _kept(_from(name, loaded), barred, dropped)
        test[name] = gradable[: source.problems]
        if not gradable:
            raise ReflectoryError(f"data.test.{name}: none of its problems has a usable answer.")
        # The whole benchmark stays out of training, also the part that is not evaluated.
        taken |= {problem.id: "in_test_set" for problem in loaded}

    sources = settings.train.items()
    loaded = [p for name, s in sources for p in _from(name, s.load(settings.seed, for_test=False))]
    kept = _kept(_shuffled(loaded, settings.seed), _unusable(loaded) | taken, dropped)
    pool = [p for name, s in sources for p in [p for p in kept if p.domain == name][: s.problems]]
    pool = _shuffled(pool, settings.seed)
    answered = [problem for problem in pool if problem.answer]
    set_aside = answered[: settings.held_out_problems + settings.validation_problems]
    wanted = settings.held_out_problems + settings.validation_problems
    if len(set_aside) < wanted or (settings.train and wanted >= len(pool)):
        raise ReflectoryError(
            f"data: {len(pool)} training problems are left after removing duplicates and test "
            f"problems, {len(answered)} of them with answers. That is too few to set aside "
            f"{wanted} (validation_problems + held_out_problems) and still train."
        )
    if settings.held_out_problems:
        test[HELD_OUT] = set_aside[: settings.held_out_problems]
    not_for_training = {problem.id for problem in set_aside}
    train = [problem for problem in pool if problem.id not in not_for_training]
    return Splits(train, set_aside[settings.held_out_problems :], test)


def _from(source: str, problems: list[Problem]) -> list[Problem]:
    return [replace(problem, domain=source) for problem in problems]


def _unusable(problems: list[Problem]) -> dict[str, str]:
    """The ids of questions whose answer cannot be trusted, with the reason."""
    answers: dict[str, set[object]] = {}
    for problem in problems:
        if problem.answer:
            value = parse_number(problem.answer)
            answers.setdefault(problem.id, set()).add(problem.answer if value is None else value)
    conflicting = {key: "conflicting_answers" for key, seen in answers.items() if len(seen) > 1}
    ungradable = [p.id for p in problems if p.answer and not is_gradable(p.answer)]
    return conflicting | dict.fromkeys(ungradable, "unreadable_answer")


def _kept(
    problems: list[Problem], barred: dict[str, str], dropped: list[dict[str, str]]
) -> list[Problem]:
    """The first copy of each question that is not barred."""
    kept, barred = [], dict(barred)
    for problem in problems:
        if reason := barred.get(problem.id):
            dropped.append(
                {"source": problem.domain, "reason": reason, "question": problem.question}
            )
        else:
            barred[problem.id] = "duplicate"
            kept.append(problem)
    return kept


def _shuffled(problems: list[Problem], seed: int) -> list[Problem]:
    # Ordering by a hash keeps most problems in their split when rows are added or reordered.
    return sorted(problems, key=lambda problem: (derive_seed(seed, problem.id), not problem.answer))
