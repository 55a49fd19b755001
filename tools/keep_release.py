"""Record what a release promises: its names, and a sample of each stored file."""

import shutil
import subprocess
import tempfile
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

from blocks import CHECKOUT
from public_names import public_names

from reflectory.engine.loading.resources import Resources
from reflectory.storage import FORMAT
from reflectory.tasks.data.splits import read_split
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.settings import Checkpointing
from reflectory.training.trainer import Trainer
from reflectory.workspace import layout
from reflectory.workspace.commands import tool, tool_environment
from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.scaffold import create_workspace

RELEASED = CHECKOUT / "tests" / "released"
NAMES = RELEASED / "names.txt"


def trainer_of(arm_name: str, checkpoints: Path) -> Trainer:
    """In the current workspace, without DVC."""
    recipe = load_recipe()
    arm = recipe.students[arm_name]
    resources = Resources(recipe.reads(arm), recipe.chat)
    problems = arm.chosen_from(read_split(layout.CURATED, "train"), resources)
    kept = Checkpoints(checkpoints), Checkpointing(every_steps=1)
    return Trainer(
        resources.trainable(arm.start), arm.expanded_phases(), problems, resources, 0, *kept
    )


def _die_in_second_step(history: list[dict[str, float]]) -> None:
    if len(history) == 2:
        raise InterruptedError


def keep_sample(sample: Path) -> None:
    """Run the folder's params.yaml, and put beside it what that stores."""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        create_workspace(Path(), "smoke")
        shutil.copyfile(sample / layout.PARAMS, layout.PARAMS)
        subprocess.run([*tool("dvc"), "repro"], env=tool_environment(), check=True)
        with suppress(InterruptedError):
            replace(trainer_of("direct", Path("checkpoints")), on_step=_die_in_second_step).run()
        unread = shutil.ignore_patterns("index.html", "plots", "README.md")
        for folder in ("data", "models", "records", "reports", "checkpoints"):
            shutil.copytree(folder, sample / folder, ignore=unread, copy_function=shutil.copyfile)


if __name__ == "__main__":
    names = public_names()
    with suppress(FileNotFoundError):
        names |= {*NAMES.read_text(encoding="utf-8").splitlines()}
    NAMES.write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")
    if not (current := RELEASED / f"format_{FORMAT}").joinpath("data").exists():
        keep_sample(current)
