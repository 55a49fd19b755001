"""Test one model on every benchmark."""

import shutil
import sys
from pathlib import Path
from statistics import fmean

from reflectory.engine.variants import variant_beside
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.mining.heuristics import Heuristics
from reflectory.tasks.curation import read_benchmarks
from reflectory.workspace import layout
from reflectory.workspace.model_stage import model_stage

with model_stage() as (stage, resources):
    folder, out = Path(sys.argv[1]), layout.RESPONSES / stage.key
    evaluation = stage.settings(Evaluation, "evaluation")
    if (folder / layout.NAMED_PAIR).exists():
        # Both of a named pair's models are tested as starting models already.
        shutil.copytree(folder, out, copy_function=shutil.copyfile)
    else:
        benchmarks, scores = read_benchmarks(layout.CURATED), list[dict[str, float]]()
        while (run := layout.repeat_of(folder, len(scores))).is_dir():
            responses = layout.repeat_of(out, len(scores))
            model = resources.frozen(run, folder.name)
            equipment = Heuristics.beside(run), variant_beside(run)
            scores.append(evaluation.run(model, benchmarks, responses, *equipment))
            del model  # to make room for the next
        stage.record.metrics |= {name: fmean(run[name] for run in scores) for name in scores[0]}
