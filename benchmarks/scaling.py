"""How time and memory grow with ten times the steps, problems, batch or reply length.

The model is small and its vocabulary large, so anything that grew with positions x vocabulary
would stand out. Direct-OPD reads four views: the student, its start, and a pair of teachers.
"""

import tempfile
import time
from pathlib import Path

from against_trl import in_own_process
from contenders import peak_memory_gb
from workloads import random_model

from reflectory.engine.chat.encoding import ChatSettings
from reflectory.engine.loading.pretrained import save_folder
from reflectory.engine.loading.resources import Resources
from reflectory.methods.headline.direct_opd import DirectOpd
from reflectory.tasks.problems import Problem
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.settings import Training
from reflectory.training.trainer import Trainer

SHAPE = ("llama", 150_000, 64, 128, 2, 4, 2, 16)
MODELS = ("student", "teacher", "teacher.before")
BASE = {"steps": 2, "problems": 10_000, "prompts_per_step": 2, "max_new_tokens": 64}


def train(scratch: Path, sizes: dict[str, int]) -> dict[str, float]:
    resources = Resources({name: scratch / name for name in MODELS}, ChatSettings())
    problems = [Problem(f"How much is {n} ?") for n in range(sizes.pop("problems"))]
    phases = DirectOpd(teacher="teacher", rollouts=2, anchor="exact").phases(Training(**sizes))
    checkpoints = Checkpoints(scratch / str(time.time()))
    trainer = Trainer(resources.trainable("student"), phases, problems, resources, 0, checkpoints)
    history = trainer.run().history
    totals = {name: sum(step[name] for step in history) for name in ("seconds", "tokens/sampled")}
    return totals | {"peak_memory_gb": peak_memory_gb()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in MODELS:
            save_folder(*random_model(*SHAPE), Path(folder) / name)
        for grown in ("nothing", *BASE):
            sizes = {key: size * (10 if key == grown else 1) for key, size in BASE.items()}
            found = in_own_process(train, Path(folder), sizes)
            print(
                f"10 times {grown:<18}{found['tokens/sampled']:>6.0f} tokens "
                f"{found['seconds']:>6.1f} s {found['peak_memory_gb']:>6.2f} GB",
                flush=True,
            )
