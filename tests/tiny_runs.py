"""Whole runs of tiny models, and ways to stop and compare them."""

import os
import signal

import catalogue
import tiny

from reflectory.methods.distillation.opd import Opd
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective
from reflectory.training.schedule import plan_phases
from reflectory.training.settings import Training
from reflectory.training.trainer import Trainer

BASE = {"prompts_per_step": 2, "learning_rate": 1e-2, "max_new_tokens": 4}
OPD, TEACHER = Opd(teacher="t"), tiny.model(seed=1)


def trainer(folder, *parts, problems=tiny.PROBLEMS, **options):
    """Each part is what plans some phases, with its training."""
    phases = [
        phase
        for phases_of, training in parts
        for phase in plan_phases(phases_of, Training(**BASE | training), len(problems))
    ]
    resources = tiny.InMemory(t=TEACHER)
    return Trainer(tiny.model(), phases, problems, resources, 0, Checkpoints(folder), **options)


def outcome(run):
    result = run.run()
    history = [row | {"seconds": 0} for row in result.history]
    weights = catalogue.weights(run.policy).detach().numpy().tobytes()
    return result.resumed_from, (weights, history, result.kept_step, result.specimens)


def resumed_from(make, before, after, folder):
    """Change the length after a finished run, and require the result of a run from the start."""
    make(folder / "changed", before).run()
    step, found = outcome(make(folder / "changed", after))
    assert found == outcome(make(folder / "whole", after))[1]
    return step


def interrupt_at(step, times=1):
    def interrupt(history):
        for _ in range(times if len(history) == step else 0):
            os.kill(os.getpid(), signal.SIGINT)

    return interrupt


def scaled(scale):
    def term(batch):
        factor = scale(batch.step)
        return Signal("own", lambda policy, _: -factor * policy.sampled, batch.mask)

    return lambda setup: Objective(setup.problems, (term,))
