"""The `evaluate`, `evaluate_start` and `evaluate_teacher` stages."""

import shutil
from pathlib import Path
from statistics import fmean

from reflectory.engine.generation.variants import variant_beside
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.mining.heuristics import Heuristics
from reflectory.tasks.data.splits import read_benchmarks
from reflectory.workspace import layout
from reflectory.workspace.stages.conditions import save_conditions
from reflectory.workspace.stages.model_stage import model_resources
from reflectory.workspace.stages.stage import Stage

__all__ = ["evaluate_model"]


def evaluate_model(stage: Stage, folder: Path) -> None:
    """Test the model in `folder`, and each of its repeats, on every benchmark."""
    out = layout.RESPONSES / stage.key
    with model_resources(stage) as resources:
        evaluation = stage.settings(Evaluation, "evaluation")
        if (folder / layout.NAMED_PAIR).exists():
            # Both of a named pair's models are tested as starting models already.
            shutil.copytree(folder, out, copy_function=shutil.copyfile)
            return
        benchmarks, scores = read_benchmarks(layout.CURATED), list[dict[str, float]]()
        while (run := layout.repeat_of(folder, len(scores))).is_dir():
            responses = layout.repeat_of(out, len(scores))
            decoding = Heuristics.beside(run), variant_beside(run)
            with resources.generating(folder.name.partition("-")[0], run) as generator:
                scores.append(evaluation.run(generator, benchmarks, responses, *decoding))
            del generator  # to make room for the next
    stage.record.metrics |= {name: fmean(run[name] for run in scores) for name in scores[0]}
    save_conditions(stage.record, benchmarks, out)
