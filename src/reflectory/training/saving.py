"""Training a model into a folder that says how it was made."""

from pathlib import Path

from reflectory.engine import team
from reflectory.engine.loading import save_model
from reflectory.storage import write_json
from reflectory.training.loop import Outcome, Trainer


def train_and_save(trainer: Trainer, folder: Path, merge: bool = True) -> Outcome:
    outcome = trainer.run()
    team.once_per_machine(lambda: save_model(trainer.policy, folder, merge))
    # Timings stay out of the folder, so that equal training gives equal files.
    history = [{k: v for k, v in row.items() if k != "seconds"} for row in outcome.history]
    description = {
        "start": trainer.policy.name,
        "seed": trainer.seed,
        "phases": [{"method": p.method, "steps": p.training.steps} for p in trainer.phases],
        "resumed_from": outcome.resumed_from,
        "kept_step": outcome.kept_step,
        "history": history,
    }
    team.once_per_machine(lambda: write_json(folder / "training.json", description))
    return outcome
