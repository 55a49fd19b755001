"""One step of training, whatever the method."""

from functools import partial

from reflectory.training.batch import Step
from reflectory.training.diagnostics import checking_stability, require_finite, select_samples
from reflectory.training.gradients import accumulate_gradients, gradient_of
from reflectory.training.learner import Learner
from reflectory.training.losses.signals import LossBatch
from reflectory.training.objective import Objective


def take_step(objective: Objective, step: Step, learner: Learner) -> None:
    """Roll out, turn rewards and views into signals, and update."""
    rate = step.training.learning_rate_at(step.number)
    step.log("learning_rate", rate)
    with learner.reusing_rollouts():
        if not (loss_batches := objective.plan(objective, step, partial(gradient_of, learner))):
            return
        if step.specimens is not None:
            step.specimens.extend(select_samples(loss_batches[0].batch, loss_batches[0].signals))
        updates = min(step.training.updates_per_step, len(loss_batches[0].batch.groups))
        with checking_stability(learner, step, loss_batches[0].batch):
            for update in range(updates):
                _update(
                    learner,
                    step,
                    [loss_batch.part(update, updates) for loss_batch in loss_batches],
                    rate,
                )


def _update(learner: Learner, step: Step, loss_batches: list[LossBatch], rate: float) -> None:
    values = accumulate_gradients(learner, loss_batches)
    values["grad_norm"] = learner.clip_gradients(step.training.max_grad_norm)
    require_finite(step, values)
    for name, value in values.items():
        step.log(name, value)
    learner.update(rate)
