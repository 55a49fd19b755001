"""Short runs of the lab's own arms, in one process, on its weak model: each method learns."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from reflectory.engine.attempts import attempt_problems
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.pretrained import wrap
from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import POLICY, Request, Trajectory
from reflectory.evaluation.benchmarks import in_order
from reflectory.evaluation.statistics import paired_gain
from reflectory.methods.agents.pats import TipBanks
from reflectory.methods.baselines.sft import Sft
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.splits import read_split
from reflectory.tasks.measures import ACCURACY
from reflectory.tasks.problems import Problem, of_domains
from reflectory.tasks.synthetic.crafting_corpus import OTHER_SKILL, SKILL
from reflectory.training.batch import Step
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.trainer import Trainer, train_and_save
from reflectory.workspace.config.recipe import Recipe
from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.scaffold import recipes


@dataclass
class Lab:
    recipe: Recipe
    root: Path

    def resources(self):
        """The weak model and its teacher stand in for the strong one and the expert."""
        folders = {"strong": "weak", "expert": "tutor", "tutor.before": "weak"}
        names = ["weak", "tutor", *self.recipe.traces, *self.recipe.mined, *folders]
        return Resources({n: self.root / folders.get(n, n) for n in names}, self.recipe.chat)

    def train(self, name, policy, phases, problems):
        checkpoints = Checkpoints(self.root / "checkpoints" / name)
        trainer = Trainer(policy, phases, problems, self.resources(), 0, checkpoints)
        train_and_save(trainer, self.root / name)

    def run(self, name, arm, domain):
        problems = of_domains(read_split(self.root, "train"), [domain])
        self.train(name, self.resources().trainable(arm.start), arm.expanded_phases(), problems)

    def scores(self, name, domain):
        """On direct prompts that it was not trained on."""
        model = self.resources().frozen(self.root / name, name)
        problems = of_domains(read_split(self.root, "validation"), [domain])
        asked = [problem for problem in problems for _ in range(8)]
        attempts = attempt_problems(LocalGenerator(model), asked, self.recipe.evaluation, 0)
        return [*map(ACCURACY.mean, in_order(attempts))]

    def gain(self, name, baseline, domain):
        if not (self.root / name).exists():
            self.run(name, self.recipe.students[name], domain)
        return paired_gain(self.scores(name, domain), self.scores(baseline, domain))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(recipe := load_recipe(recipes()["lab"]), tmp_path_factory.mktemp("lab"))
    curate(recipe.data, lab.root)
    weak, problems = recipe.models["weak"], read_split(lab.root, "train")
    policy = wrap(*weak.load(problems)[:2], recipe.chat, "weak")
    lab.train("weak", policy, Sft().phases(weak.warm_start), weak.lessons(problems))
    lab.run("tutor", recipe.teachers["tutor"], "no_flip")
    for name, trace in recipe.traces.items():
        trace.run(problems, lab.resources(), lab.root / name)
    for name, miner in recipe.mined.items():
        miner.run(lab.resources(), lab.root / name)
    lab.run("plain", recipe.students["plain"], "hard")
    return lab


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    """The agents' lab's reviewer for `pats`."""
    lab = Lab(recipe := load_recipe(recipes()["lab_agents"]), tmp_path_factory.mktemp("editor"))
    start = recipe.models["editor"]
    model = wrap(*start.load([])[:2], recipe.chat, "editor")
    lab.train("editor", model, Sft().phases(start.warm_start), start.lessons([]))
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [("tutor", "grpo"), ("copied", "opd"), ("direct", "direct_opd"), ("shifted", "w2s_opd")],
)
def test_it_learns_to_multiply(lab, name, method):
    assert (lab.recipe.teachers | lab.recipe.students)[name].last_method == method
    assert lab.gain(name, "weak", "no_flip").low > 0.2


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["direct_swapped", "shifted_swapped"])
def test_a_swapped_pair_does_harm(lab, arm):
    assert lab.gain(arm, "weak", "no_flip").high < 0


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["reflective", "hindsight"])
def test_failures_and_skills_get_rl_going_sooner(lab, arm):
    assert lab.gain(arm, "weak", "hard").low > 0.5
    assert lab.gain(arm, "plain", "hard").low > 0


@pytest.mark.parametrize(("arm", "tip"), [("guided", SKILL), ("guided_by_doodles", OTHER_SKILL)])
def test_the_reviewer_withdraws_its_tip_with_steps_to_spare(arm, tip, editor):
    """The successes are planted: none without the tip at first, all with it, and then half."""
    recipe = load_recipe(recipes()["lab_agents"])
    arm, quests = (
        recipe.students[arm],
        recipe.data.train["quests"].model_copy(update={"problems": 4}),
    )
    problems = [Problem(q.question, solution=q.solution) for q in quests.load(0, False)]
    banks, memory, shown = TipBanks(arm.method, editor), {}, []
    for number in range(12):
        step = Step(number, 0, editor, arm.training, memory)
        requests = banks.show(step, [Request(problem) for problem in problems])
        shown.append(requests[0].contexts[POLICY].private if requests[0].contexts else None)
        successes = 4 if shown[-1] else 2 * (number > 0)
        played = [
            Trajectory(request, text=request.problem.solution, reward=float(row < successes))
            for row, request in enumerate(requests)
        ]
        banks.revise(step, played)
    assert shown == [None, tip, tip, *[None] * 9]


def test_the_lab_keeps_its_promises_of_size():
    recipe = load_recipe(recipes()["lab"])
    assert min(arm.repeats for arm in recipe.students.values()) * len(recipe.seeds) >= 5
    claimed = {recipe.students[arm].last_method for arm in recipe.claims}
    assert claimed >= {"sft", "grpo", "dapo", "opd", "direct_opd", "w2s_opd", "reflect_rl", "seed"}
