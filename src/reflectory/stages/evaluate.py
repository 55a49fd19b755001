"""The `evaluate`, `evaluate_start` and `evaluate_teacher` stages."""

import shutil
from functools import cache
from pathlib import Path
from statistics import fmean

from reflectory.engine.generation.generator import Generator
from reflectory.engine.generation.variants import variant_beside
from reflectory.evaluation.benchmarks import Evaluation, store_responses
from reflectory.evaluation.rivals.choice import Choice, Rivals
from reflectory.evaluation.rivals.stored import store_rival
from reflectory.methods.strategy import StoredStrategy
from reflectory.mining.heuristics import Heuristics
from reflectory.tasks.data.splits import read_benchmarks, read_split
from reflectory.training.ranking import Logprobs, Ranking, are_ranked
from reflectory.workspace import layout
from reflectory.workspace.stages.conditions import Benchmarks, save_conditions, without_rivals
from reflectory.workspace.stages.drift import store_drift
from reflectory.workspace.stages.model_stage import model_resources
from reflectory.workspace.stages.stage import Stage

__all__ = ["evaluate_model"]


def evaluate_model(stage: Stage, folder: Path) -> None:
    """Test the model in `folder`, and each of its repeats or seeds, on every benchmark.

    A start is also tested with its best rival prompt, and a trained model's drift is measured.
    """
    out = layout.RESPONSES / stage.key
    with model_resources(stage) as resources:
        evaluation = stage.settings(Evaluation, "evaluation")
        if (folder / layout.NAMED_PAIR).exists():
            # Both of a named pair's models are tested as starting models already.
            shutil.copytree(folder, out, copy_function=shutil.copyfile)
            return
        benchmarks, scores = read_benchmarks(layout.CURATED), list[dict[str, float]]()
        rankings = {name: Ranking(own) for name, own in benchmarks.items() if are_ranked(own)}
        generated = {name: own for name, own in benchmarks.items() if name not in rankings}
        name, start = folder.name.partition("-")[0], layout.start_of(folder, stage.inputs.recipe)

        @cache
        def logprobs(run: Path) -> dict[str, Logprobs]:
            model = resources.frozen(run, name)
            label = f"Scoring the replies with {run.name}"
            return {key: ranking.logprobs(model, label) for key, ranking in rankings.items()}

        choices: dict[str, Choice] | None = None  # the first run makes them for all
        trained: dict[Path, Path] = {}  # the responses of each run whose weights can have drifted
        for place in layout.runs_in(folder):
            run, responses, metrics = folder / place, out / place, dict[str, float]()
            for key, ranking in rankings.items():
                attempts = ranking.attempts(logprobs(run)[key], logprobs(start)[key])
                metrics |= store_responses(responses, key, attempts)
            strategy = StoredStrategy.beside(run, resources, is_trusted=True)  # from these params
            decoding = Heuristics.beside(run), variant_beside(run), strategy
            if generated:
                with resources.generating(name, run) as generator:
                    metrics |= evaluation.run(generator, generated, responses, *decoding)
                    if choices is None:
                        choices = _rival_prompts(stage, generator, evaluation, generated)
                    metrics |= store_rival(choices, generator, evaluation, generated, responses)
                del generator  # to make room for the next
            if start != folder and not any(decoding):
                trained[run] = responses
            scores.append(metrics)
            del strategy, decoding  # which may hold another model
        # Only now, since a server needs the memory that these models would leave reserved.
        if trained and _is_on(stage, "drift"):
            store_drift(stage, resources, start, trained)
    stage.record.metrics |= {name: fmean(run[name] for run in scores) for name in scores[0]}
    save_conditions(without_rivals(stage), benchmarks, out)


def _is_on(stage: Stage, block: str) -> bool:
    """A stage is given a block of params only if that applies to its model."""
    return stage.inputs.params.get(block, False) is not False


def _rival_prompts(
    stage: Stage, generator: Generator, evaluation: Evaluation, benchmarks: Benchmarks
) -> dict[str, Choice]:
    if not _is_on(stage, "rivals"):
        return {}
    problems = read_split(layout.CURATED, "train"), read_split(layout.CURATED, "validation")
    return stage.settings(Rivals, "rivals").choose(generator, evaluation, benchmarks, *problems)
