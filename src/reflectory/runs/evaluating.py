"""`reflectory.evaluate`, with the interval that the report gives."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

from reflectory.endpoints import Endpoint
from reflectory.engine import distributed
from reflectory.engine.generation.variants import variant_beside
from reflectory.engine.loading.precision import Precision
from reflectory.engine.loading.resources import Resources
from reflectory.errors import ReflectoryError
from reflectory.evaluation.benchmarks import Evaluation, metrics_of
from reflectory.evaluation.report.rivals import in_words
from reflectory.evaluation.scores import Scores
from reflectory.methods.asking import hosted_writer
from reflectory.methods.strategy import StoredStrategy
from reflectory.mining.heuristics import Heuristics
from reflectory.mining.traces import hosted_attempts
from reflectory.progress import note
from reflectory.runs.arguments import MethodLike
from reflectory.runs.grading import Grading, RewardLike
from reflectory.runs.hashing import folder_hash, value_hash
from reflectory.runs.models import (
    BackendLike,
    ModelLike,
    model_folder,
    name_of,
    resources_of,
)
from reflectory.runs.output import TRAINED_ON, read_record
from reflectory.runs.problems import Problems, left_out
from reflectory.runs.rivals import RivalSearch
from reflectory.runs.strategies import GivenStrategy
from reflectory.settings import parse
from reflectory.tasks.graders.base import MeasureName
from reflectory.tasks.graders.dispatch import have_open_measure
from reflectory.tasks.measures import MEASURES, parts_of
from reflectory.tasks.problems import Attempt, Problem
from reflectory.training.ranking import Ranking, are_ranked


class EvaluationKeys(TypedDict, total=False):
    """The keys of the `evaluation` block, for editors and type checkers."""

    max_new_tokens: int
    temperature: float
    top_p: float
    samples: int
    seed: int
    batch_rows: int


@dataclass(frozen=True)
class EvaluationResult:
    """What `evaluate` returns. Shares run from 0 to 1."""

    model: str
    """The model's name or folder, as it was given."""
    measure: str
    """What the problems are judged by: `accuracy`, `score`, `win_rate` or `preference_accuracy`."""
    value: float
    """The model's result by that measure."""
    low: float
    """The lower end of that value's 95% interval."""
    high: float
    """The upper end of that interval."""
    accuracy: float
    """The share of the graded replies that are correct."""
    score: float
    """The mean reward. It differs from the accuracy if the reward gives partial credit."""
    parts: dict[str, float]
    """The mean of each named reward, before any weight."""
    truncated: float
    """The share of the replies that were cut off at `max_new_tokens`."""
    replies: list[Attempt] = field(repr=False)
    """Every reply with its grade, in the order of the problems."""
    metrics: dict[str, float] = field(repr=False)
    """All the figures that a workspace logs for a benchmark, such as `length` and `pass_at_1`."""
    conditions: dict[str, Any] = field(repr=False)
    """What `compare` requires two results to share."""
    rival: "EvaluationResult | None" = None
    """With `rivals_from`, the model's result with its best rival prompt."""
    prompt: dict[str, Any] | None = field(default=None, repr=False)
    """For such a rival, the prompt's `name`, `instruction`, number of `examples`, `messages`, each
    tried prompt's result in `validation`, and the kinds of problem that it was `chosen_on`."""
    has_open_measure: bool = field(default=False, repr=False)
    """Whether `compare` may choose the mean score in place of accuracy, as no `measure` was set."""

    def __str__(self) -> str:
        cut_off = f"; {self.truncated:.0%} of the replies were cut off" if self.truncated else ""
        faults = self.metrics["grading_faults"]
        ungraded = f"; {faults:.0%} of the replies could not be graded" if faults else ""
        measure, doubt = MEASURES[self.measure], self.high - self.low
        value, low, high = (measure.level(x, doubt) for x in (self.value, self.low, self.high))
        return (
            f"{self.model}: {measure.title} {value} (95% interval {low} to {high})"
            f"{cut_off}{ungraded}"
        ) + (f"\n{self.rival}" if self.rival else "")


def evaluate(
    model: ModelLike | Mapping[str, Any],
    problems: Problems,
    reward: RewardLike = None,
    *,
    strategy: MethodLike | None = None,
    strategy_from: Problems | None = None,
    measure: MeasureName | None = None,
    start: ModelLike | None = None,
    rivals_from: Problems | None = None,
    rivals: Mapping[str, Any] | None = None,
    chat: Mapping[str, Any] | None = None,
    precision: Precision | None = None,
    backend: BackendLike = None,
    **evaluation: Unpack[EvaluationKeys],
) -> EvaluationResult:
    """Measure a model's accuracy, mean score or win rate, with its interval. No file is left.

    Args:
        model: A Hub name, a folder, what `train` returned, or an endpoint as a map with `url` and
            `name`.
        problems: The test problems. A question that is repeated is asked once. Pairs and thumbs
            are measured by preference accuracy, unless a `reward` is given.
        reward: What scores each reply, as in `train`.
        strategy: A strategy by which the model answers, given as `train` takes a method.
        strategy_from: Training problems, for a strategy that learns from some, as `agent_pro` does.
        measure: What the value and its interval are of. By default, it is the grader's measure.
        start: For pairs and thumbs, the model that this one was trained from. It is known for a
            model that `train` saved. Any other is taken to be its own start, and so ties at 50%.
        rivals_from: Training problems. With them, the model is also tested with its best rival
            prompt. Some are shown as examples, and the prompt is chosen on others.
        rivals: The keys of the `rivals` block of params, as in `{"examples": 8}`.
        chat: How the model is prompted, as in `{"system": "Be brief."}`.
        precision: The floating-point type to compute in, as in `train`.
        backend: What writes the replies, as in `train`.
        **evaluation: The keys of `Evaluation`, such as `max_new_tokens`, `temperature` and
            `samples`. By default, each problem gets one greedy reply of up to 512 tokens.
    """
    distributed.init_process_group()
    endpoint = parse(Endpoint, model, "", "`model`") if isinstance(model, Mapping) else None
    name, grading = endpoint.name if endpoint else name_of(model), Grading(reward)
    settings: Evaluation = parse(Evaluation, evaluation, "", "The call of `evaluate`")
    measure = parse(MeasureName | None, measure, "", "`measure`")
    asked = grading.read(problems, "problems", need_answers=True)
    if (is_ranked := are_ranked(asked)) and measure:
        raise ReflectoryError("Pairs and thumbs have their own measure, unless `reward` is given.")
    asked = asked if is_ranked else _distinct(asked)
    search = RivalSearch(rivals_from, rivals, grading, asked)
    folders, rival = {} if endpoint else {name: model_folder(name)}, None
    for folder in folders.values():
        _note_trained_on(name, folder, asked)
    given = GivenStrategy(strategy, strategy_from, grading, asked)
    resources = resources_of(folders | given.folders, chat, precision, backend)
    own = None if endpoint or strategy else StoredStrategy.beside(folders[name], resources)
    if (endpoint or strategy or own) and (is_ranked or rivals_from is not None):
        raise ReflectoryError(
            "Rival prompts, and the ranking of pairs and thumbs, are for a model that runs here "
            "and has no `strategy`."
        )
    label = None if distributed.rank() else f"Evaluating {name}"
    with tempfile.TemporaryDirectory() as scratch, grading.in_force(Path(scratch), resources):
        conditions = settings.model_dump(exclude={"seed", "batch_rows"}) | {
            "problems": _hash_of(asked, grading),
            "reward": grading.hash(asked),
            "precision": resources.precision,
        }
        if endpoint:
            own = given.prepared(endpoint, resources, settings.seed)
            replies = _hosted(endpoint, resources, asked, settings, own, label)
        elif is_ranked:
            folder = folders[name]
            ranking, origin = Ranking(asked), _start_folder(name, start)
            conditions["start"] = str(origin)
            scored = {
                one: ranking.logprobs(resources.frozen(one, name), label)
                for one in sorted({folder, origin})
            }
            replies = ranking.attempts(scored[folder], scored[origin])
        else:
            folder = folders[name]
            aids = Heuristics.beside(folder), variant_beside(folder)
            if strategy and any(aids):
                raise ReflectoryError(f"{name} has its own way to decode, so it takes no strategy.")
            with resources.generating(name) as generator:
                own = own or given.prepared(generator, resources, settings.seed)
                replies = settings.attempts(generator, asked, label, *aids, own)
                if choice := search.best(generator, settings, measure):
                    prompted = choice.prompt.attempts(generator, asked, settings, label)
                    title = f"{name} with {in_words(prompt := choice.described())}"
                    rival = replace(_result(title, prompted, measure, conditions), prompt=prompt)
        is_open = not (measure or is_ranked) and have_open_measure(asked)
    result = _result(name, replies, measure, conditions)
    return replace(result, rival=rival, has_open_measure=is_open)


def _note_trained_on(name: str, folder: Path, problems: list[Problem]) -> None:
    if (path := folder / TRAINED_ON).is_file():
        ids = {problem.id for problem in problems}
        if seen := ids.intersection(path.read_text(encoding="utf-8").split()):
            note(
                f"{name} was trained on {len(seen):,} of these {len(ids):,} problems, so its "
                "result overstates how it does on new ones."
            )


def _hosted(
    endpoint: Endpoint,
    resources: Resources,
    problems: list[Problem],
    settings: Evaluation,
    strategy: StoredStrategy | None,
    label: str | None,
) -> list[Attempt]:
    if strategy:
        return settings.by_strategy(hosted_writer(endpoint, resources), problems, strategy, label)
    repeated = [problem for problem in problems for _ in range(settings.samples)]
    return hosted_attempts(endpoint, resources, repeated, settings, settings.seed, label)


def _result(
    name: str, replies: list[Attempt], measure: MeasureName | None, conditions: dict[str, Any]
) -> EvaluationResult:
    replies = [replace(reply, measure=measure or reply.measure) for reply in replies]
    metrics, scores = metrics_of(replies), Scores.of(replies)
    found = scores.estimate()
    return EvaluationResult(
        model=name,
        measure=scores.measure.name,
        value=found.value,
        low=float(found.low),
        high=float(found.high),
        accuracy=metrics["accuracy"],
        score=metrics["score"],
        parts={name: metrics[part.name] for name, part in parts_of(replies).items()},
        truncated=metrics["truncated"],
        replies=replies,
        metrics=metrics,
        conditions=conditions | {"measure": scores.measure.name},
    )


def _start_folder(name: str, given: ModelLike | None) -> Path:
    if given is not None:
        return model_folder(name_of(given, "start"))
    if not (recorded := read_record(model_folder(name)).get("start")):
        note(f"{name} is taken to be its own start, and ties. If it was trained, give `start`.")
        return model_folder(name)
    if folder_hash(folder := model_folder(recorded["name"])) != recorded["hash"]:
        raise ReflectoryError(
            f"{recorded['name']} has changed since '{name}' was trained from it. Give the model "
            "that it was then as `start`."
        )
    return folder


def _distinct(problems: list[Problem]) -> list[Problem]:
    """A copy of a problem is no further evidence."""
    first: dict[str, Problem] = {}
    copies = []
    for problem in problems:
        if problem.id in first:
            copies.append(("duplicate", repr(problem.question[:60])))
        first.setdefault(problem.id, problem)
    left_out(copies, len(problems), "problems")
    return list(first.values())


def _hash_of(problems: list[Problem], grading: Grading) -> str:
    """In any order. A row's other columns count only if the reward can read them."""
    reads_rows = grading.grader and grading.grader.reads_rows
    return value_hash(
        [
            (p.id, p.answer, p.aliases, p.environment, p.row if reads_rows else None, p.feedback)
            for p in sorted(problems, key=lambda problem: (problem.id, problem.feedback))
        ]
    )
