"""Tiny models and tasks for the tests of probes."""

import copy
import itertools
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import tiny

from reflectory.engine.attempts import attempt_problems
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.evaluation.probes.probe import Probing
from reflectory.evaluation.probes.settings import Probe
from reflectory.methods.arms import Student
from reflectory.methods.baselines.sft import Sft
from reflectory.seeding import random_stream
from reflectory.tasks.problems import Problem
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.trainer import Trainer

TEAMS = ["red", "blue", "green", "pink"]
GREEDY = Sampling(temperature=0, max_new_tokens=3)


class Shelf(tiny.InMemory):
    def trainable(self, name):
        twin = copy.copy(self.folder(name))
        twin.network, twin.name = copy.deepcopy(twin.network), name
        return twin


def tickets():
    """The first word decides the team, and the other two mean nothing."""
    words = [*itertools.product(range(24), range(24, 32), range(24, 32))]
    order = random_stream("tickets").permutation(len(words))
    rows = ((" ".join(f"w{n}" for n in words[at]), TEAMS[words[at][0] % 4]) for at in order)
    return [Problem(question, team, team, grader='{"name": "exact"}') for question, team in rows]


TRAIN, VALIDATION, TEST = tickets()[:900], tickets()[900:1200], tickets()[1200:]


def train(policy, phases, problems, resources=None):
    with TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder) / "run")
        return Trainer(policy, phases, problems, resources or Shelf(), 0, checkpoints).run()


def mislabelled(problems, known=0):
    """With a random team for every first word from `known` on."""
    teams = random_stream("teams").choice(TEAMS, len(problems)).tolist()
    return [
        problem
        if int(problem.question.split()[0][1:]) < known
        else replace(problem, answer=team, solution=team)
        for problem, team in zip(problems, teams, strict=True)
    ]


@cache
def router(known):
    """It knows the team of so many first words."""
    model = tiny.model(tokenizer=tiny.word_tokenizer(["?", *TEAMS], 40), initializer_range=0.1)
    training = tiny.Training(steps=50, prompts_per_step=24, learning_rate=1e-2, decay="linear")
    train(model, Sft().phases(training), mislabelled(TRAIN, known))
    return model


def routers():
    start, expert, novice = router(12), router(24), router(0)
    pairs = {"expert": (novice, expert), "novice": (novice, novice), "same": (start, start)}
    named = {f"{name}_before": pair[0] for name, pair in pairs.items()}
    return Shelf(start=start, **named, **{name: pair[1] for name, pair in pairs.items()})


def arm_of(method, training=(), **keys):
    usual = {"steps": 40, "prompts_per_step": 16, "learning_rate": 3e-3, "max_new_tokens": 3}
    return Student(start="start", method=method, training=usual | dict(training), **keys)


def probe(arm, problems=TRAIN, resources=None, validation=VALIDATION, test=GREEDY, **settings):
    return Probing(Probe(**settings), arm, problems, resources or routers(), validation, test).run()


def findings(probed):
    return {finding["name"]: finding for finding in probed["findings"]}


def trained_for_real(arm, problems=TRAIN):
    """The arm's gain on the test problems, and the FLOP that its training took."""
    resources = routers()
    policy = resources.trainable("start")
    history = train(policy, arm.expanded_phases(len(problems)), problems, resources).history
    after, before = (
        sum(one.correct for one in attempt_problems(LocalGenerator(model), TEST, GREEDY, 0))
        for model in (policy, resources.model("start"))
    )
    return (after - before) / len(TEST), sum(step.get("flops", 0) for step in history)
