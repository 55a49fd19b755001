"""The `evaluate`, `evaluate_start` and `evaluate_teacher` stages."""

import shutil
from functools import cache
from pathlib import Path
from statistics import fmean

from reflectory.engine.generation.variants import variant_beside
from reflectory.evaluation.benchmarks import Evaluation, store_responses
from reflectory.mining.heuristics import Heuristics
from reflectory.tasks.data.splits import read_benchmarks
from reflectory.training.ranking import Logprobs, Ranking, are_ranked
from reflectory.workspace import layout
from reflectory.workspace.stages.conditions import save_conditions
from reflectory.workspace.stages.model_stage import model_resources
from reflectory.workspace.stages.stage import Stage

__all__ = ["evaluate_model"]


def evaluate_model(stage: Stage, folder: Path) -> None:
    """Test the model in `folder`, and each of its repeats or seeds, on every benchmark."""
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

        for place in layout.runs_in(folder):
            run, responses, metrics = folder / place, out / place, dict[str, float]()
            for key, ranking in rankings.items():
                attempts = ranking.attempts(logprobs(run)[key], logprobs(start)[key])
                metrics |= store_responses(responses, key, attempts)
            if generated:
                decoding = Heuristics.beside(run), variant_beside(run)
                with resources.generating(name, run) as generator:
                    metrics |= evaluation.run(generator, generated, responses, *decoding)
                del generator  # to make room for the next
            scores.append(metrics)
    stage.record.metrics |= {name: fmean(run[name] for run in scores) for name in scores[0]}
    save_conditions(stage.record, benchmarks, out)
