"""Training one arm and saving its model. `reflectory.train` and the stages both call this."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from reflectory.engine import distributed
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.spending import COSTS, SPENT
from reflectory.errors import ReflectoryError
from reflectory.methods.arms import Arm
from reflectory.methods.base import Untrained
from reflectory.methods.serving import objections_to_serving
from reflectory.methods.strategy import Strategy
from reflectory.methods.tokenizers import require_usable_tokenizers
from reflectory.tasks.problems import Problem, of_domains
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.settings import Checkpointing, Logging
from reflectory.training.trainer import Trainer, TrainingResult, train_and_save


def run_training(
    arm: Arm,
    problems: list[Problem],
    resources: Resources,
    *,
    seed: int,
    output_dir: Path,
    checkpoint_dir: Path,
    checkpointing: Checkpointing,
    logging: Logging | None = None,
    validation_problems: Sequence[Problem] = (),
    on_step: Callable[[list[dict[str, float]]], None] | None = None,
    policy: LanguageModel | None = None,
) -> TrainingResult:
    """Resume from whatever `checkpoint_dir` holds, if it fits the run's length.

    The caller names that folder after all of the run's other inputs.
    `policy` is the starting model, if that is in memory and not among the `resources`.
    """
    for objection in objections_to_serving(arm, resources.backend):
        raise ReflectoryError(objection)
    require_usable_tokenizers(arm, resources)
    chosen = arm.chosen_from(problems, resources)
    policy = policy or resources.trainable(arm.start)
    if arm.adapter:
        arm.adapter.attach(policy, seed)
    trainer = Trainer(
        policy,
        arm.expanded_phases(len(chosen)),
        chosen,
        resources,
        seed,
        Checkpoints(checkpoint_dir),
        checkpointing,
        arm.validation,
        of_domains(validation_problems, arm.domains) if arm.validation else [],
        on_step=on_step or (lambda history: None),
        compute=arm.compute,
        left_out=frozenset(p.id for p in problems) - {p.id for p in chosen},
        logging=logging or Logging(),
    )
    if resources.servers:
        resources.servers.spares_last_gpus = arm.compute.frozen_views == "own_gpu"
    with resources.serving(policy, checkpoint_dir / "served") as trainer.generator:
        result = train_and_save(trainer, output_dir, merge=not arm.adapter or arm.adapter.merge)
    if isinstance(strategy := arm.methods[-1].answers_by, Strategy):
        distributed.once_per_machine(lambda: strategy.store(output_dir, resources))
    if isinstance(method := arm.method, Untrained):
        del policy, trainer  # to make room for the frozen start
        start = resources.model(arm.start)
        before, began = SPENT.copy(), time.monotonic()
        method.write_decoding_assets(output_dir, start, chosen, resources, seed)
        if spent := SPENT - before:  # a search takes the place of training, and costs as a step
            step = {name: spent[name] for name in COSTS} | {"seconds": time.monotonic() - began}
            result = replace(result, history=[step])
    return result
