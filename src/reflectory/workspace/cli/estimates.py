"""What `reflectory check` says of a recipe's needs: tokens, FLOP, memory, time and disk."""

import math
import shutil
from dataclasses import dataclass

from reflectory.methods.arms import TYPICAL_PROBLEMS
from reflectory.training.checkpoints import CHECKPOINT_BYTES, KEPT
from reflectory.training.settings import Training
from reflectory.workspace import layout
from reflectory.workspace.cli.demands import Demands
from reflectory.workspace.cli.durations import Durations
from reflectory.workspace.config.recipe import Recipe

TEST_PROBLEMS = 100  # the real number is not known before curation


def describe_demands(recipe: Recipe) -> str:
    demands = Demands(recipe)
    durations = Durations(demands, demands.gpu) if demands.gpu else None
    lines = ["Estimates, if every reply runs to its limit. Traces and mining are not counted."]
    for key, arm in recipe.arms().items():
        if arm.schedule:
            runs, team = demands.runs(arm), arm.compute.processes * arm.compute.machines
            in_epochs = any(part.training.epochs for part in arm.schedule)
            lines.append(
                f"  {key}: {demands.sampled_tokens(arm):,} tokens of rollouts"
                + f" for {TYPICAL_PROBLEMS:,} problems" * in_epochs
                + f" in each of {runs} runs" * (runs > 1)
                + f"; about {demands.flops(arm):.1e} FLOP"
                + " a run" * (runs > 1)
                + f"; about {readable(memory := demands.training_memory(arm))} of memory"
                + f" on each of {team} devices" * (team > 1)
                + _unless_it_fits(memory, demands)
                + (f"; about {_hours(durations.training(arm))} a run" if durations else "")
            )
            for key, needed, granted in demands.cramped_servers(arm):
                lines.append(
                    f"    Its server needs {readable(needed)} and gets {readable(granted)}. "
                    f"Raise `backend.{key}`."
                )
    choosing = sum(demands.replies_to_choose_rivals().values())
    lines.append(
        f"  evaluation: {demands.evaluation_tokens():,} tokens for each test problem"
        + f", and up to {choosing:,} graded replies to choose rival prompts" * bool(choosing)
        + "; "
        + ("at least" if recipe.backend else "about")
        + f" {readable(memory := demands.evaluation_memory())} of memory"
        + _unless_it_fits(memory, demands)
    )
    if durations:
        lines[-1] += f"; about {_hours(durations.evaluation(TEST_PROBLEMS))} for {TEST_PROBLEMS}"
        lines[-1] += " problems"
        lines.append(f"  Times are worked out for the {recipe.gpu}, and are only a rough guide.")
    return "\n".join(lines)


def _unless_it_fits(memory: int, demands: Demands) -> str:
    is_too_much = demands.gpu and memory > demands.gpu.memory
    return f", which is more than the {demands.recipe.gpu} has" if is_too_much else ""


def _hours(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds > 3600 else f"{math.ceil(seconds / 60)} min"


WEIGHT_BYTES = 4


@dataclass(frozen=True)
class _Run:
    """One stage that trains, as far as the disk is concerned."""

    parameters: int
    trainings: list[Training]  # of its phases
    copies: int = 1  # for seeds and repeats
    keeps_best: bool = False
    has_adapter: bool = False

    @property
    def checkpoint_bytes(self) -> int:
        weights_set_aside = self.keeps_best + (len(self.trainings) > 1)
        return self.parameters * (CHECKPOINT_BYTES + WEIGHT_BYTES * weights_set_aside)

    @property
    def finished_bytes(self) -> int:
        """An adapter's state is too small to count."""
        is_kept = self.trainings[-1].decay == "none" and not self.has_adapter
        return is_kept * self.copies * self.checkpoint_bytes

    @property
    def kept_model_bytes(self) -> int:
        count = sum(
            training.in_steps(TYPICAL_PROBLEMS).steps // training.keep_every_steps
            for training in self.trainings
            if training.keep_every_steps
        )
        return WEIGHT_BYTES * self.parameters * self.copies * count


def disk_need(recipe: Recipe) -> tuple[int, int, int]:
    """Bytes for the models, for the largest run's checkpoints, and for finished runs' state."""
    sizes = {name: model.parameter_count() for name, model in recipe.models.items()}
    # Published weights are counted at full precision, which also covers the hub's own copy.
    models = WEIGHT_BYTES * sum(sizes.values())
    runs = [_Run(sizes[name], [m.warm_start]) for name, m in recipe.models.items() if m.warm_start]
    demands = Demands(recipe)
    for arm in recipe.arms().values():
        size, copies = sizes[recipe.origin(arm.start)], demands.runs(arm)
        models += WEIGHT_BYTES * size * copies
        keeps_best = arm.validation is not None and arm.validation.keep == "best"
        if trainings := [training for training, _ in demands.phases(arm)]:
            runs.append(_Run(size, trainings, copies, keeps_best, arm.adapter is not None))
    # One more checkpoint exists while it is being written.
    in_training = (KEPT + 1) * max((run.checkpoint_bytes for run in runs), default=0)
    finished = min(sum(run.finished_bytes for run in runs), 1e9 * recipe.checkpoints.finished_gb)
    return models + sum(run.kept_model_bytes for run in runs), in_training, int(finished)


def describe_disk_need(recipe: Recipe) -> str:
    (models, in_training, finished), free = disk_need(recipe), shutil.disk_usage(".").free
    advice = " That may not be enough." if models + in_training + finished > free else ""
    advice += " See `reflectory clean`." if advice and layout.LOCK.exists() else ""
    return (
        f"Disk: about {readable(models)} for models, and up to {readable(in_training)} more for "
        f"the checkpoints of each stage in training. Finished runs keep up to {readable(finished)} "
        f"so that they can be extended. {readable(free)} is free.{advice}"
    )


def readable(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
