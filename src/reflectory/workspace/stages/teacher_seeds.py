"""A teacher with `seed: each`, whose one stage trains it for each of the recipe's seeds.

DVC empties the stage's folder when a seed is added. The seeds that it had are then copied back
from DVC's cache, byte for byte, so that their students are not trained again either.
"""

import shutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from reflectory.engine import distributed
from reflectory.engine.loading.resources import Resources
from reflectory.methods.arms import TrainedTeacher
from reflectory.progress import note
from reflectory.storage import read_json, write_json
from reflectory.training.trainer import TrainingResult
from reflectory.workspace import layout
from reflectory.workspace.dependencies.fingerprints import digest
from reflectory.workspace.dvc_repo import cache_listing, dvc_hash
from reflectory.workspace.outputs.cached import copy_by_hash
from reflectory.workspace.stages.stage import Stage
from reflectory.workspace.stages.training_stage import record_outcome, training


def train_each_seed(stage: Stage, resources: Resources, teacher: TrainedTeacher, out: Path) -> None:
    seeds = sorted(stage.inputs.live("seeds"))
    stage.record.tags["seed"] = ", ".join(map(str, seeds))
    # The checkpoint folder's name covers all of the stage's other inputs, but not the length.
    settings = digest(stage.inputs.params[f"teachers.{stage.key}"])
    with training(stage, resources, teacher) as train:
        for number, seed in enumerate(seeds):
            run = layout.seed_of(out, seed)
            receipt = stage.checkpoint_folder / f"{run.name}-{settings}.json"
            if result := _restored(run, receipt):
                note(f"{run.name} was trained before, and comes from DVC's cache.")
            else:
                result = train(
                    seed=seed,
                    output_dir=run,
                    checkpoint_dir=stage.checkpoint_folder / str(seed),
                    on_step=None if number else stage.show_history,
                )
                distributed.once_per_machine(partial(_write_receipt, run, receipt, result))
            record_outcome(stage, result, number)


def _write_receipt(run: Path, receipt: Path, result: TrainingResult) -> None:
    # To a later attempt, all of the steps are those of an earlier one.
    later = replace(result, resumed_from=len(result.history), kept_models={})
    write_json(receipt, {"hash": cache_listing(run), "result": asdict(later)})


def _restored(run: Path, receipt: Path) -> TrainingResult | None:
    """None unless every machine has the run, since they can only train together."""

    def restore() -> bool:
        wanted = read_json(receipt)["hash"] if receipt.exists() else ""
        return bool(wanted) and copy_by_hash(run, wanted, run) and dvc_hash(run) == wanted

    if all(distributed.all_gather_object(distributed.once_per_machine(restore))):
        return TrainingResult(**distributed.once_per_machine(lambda: read_json(receipt)["result"]))
    distributed.once_per_machine(lambda: shutil.rmtree(run, ignore_errors=True))
    return None
