"""How much disk a recipe needs, from its models' shapes."""

import shutil

from reflectory.methods.arms import Student
from reflectory.training.checkpoints import KEPT
from reflectory.workspace import layout
from reflectory.workspace.recipe import Recipe

WEIGHT_BYTES = 4
CHECKPOINT_BYTES = 3 * WEIGHT_BYTES  # the weights, and Adam's two moments


def disk_need(recipe: Recipe) -> tuple[int, int]:
    """Bytes for the models that stay, and for the checkpoints of the largest training run."""
    sizes = {name: model.parameter_count() for name, model in recipe.models.items()}
    # Published weights are counted at full precision, which also covers the hub's own copy.
    kept = WEIGHT_BYTES * sum(sizes.values())
    runs = [(sizes[name], 0) for name, model in recipe.models.items() if model.warm_start]
    for arm in recipe.arms().values():
        size = sizes[recipe.origin(arm.start)]
        copies = len(recipe.seeds) * arm.repeats if isinstance(arm, Student) else 1
        kept += WEIGHT_BYTES * size * copies
        keeps_best = arm.validation is not None and arm.validation.keep == "best"
        runs.append((size, keeps_best + (len(arm.expanded_phases()) > 1)))
    # One more checkpoint exists while it is being written.
    passing = (
        (KEPT + 1) * size * (CHECKPOINT_BYTES + WEIGHT_BYTES * extra) for size, extra in runs
    )
    return kept, max(passing, default=0)


def describe_disk_need(recipe: Recipe) -> str:
    (kept, passing), free = disk_need(recipe), shutil.disk_usage(".").free
    advice = " That may not be enough." if kept + passing > free else ""
    advice += " See `reflectory clean`." if advice and layout.LOCK.exists() else ""
    return (
        f"Disk: about {readable(kept)} for models, and up to {readable(passing)} more for the "
        f"checkpoints of each stage in training. {readable(free)} is free.{advice}"
    )


def readable(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
