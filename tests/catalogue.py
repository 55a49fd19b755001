"""Every method with settings that suit tiny random models, and all that those settings name."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import tiny
import torch

from reflectory.engine.generation.generator import Sampling
from reflectory.images.references import images_in
from reflectory.methods import simulated
from reflectory.methods.base import find_method
from reflectory.mining.golden_negatives import GoldenNegatives
from reflectory.mining.pairs import Pairs
from reflectory.mining.pass_rates import PassRates
from reflectory.mining.patterns import PATTERNS, Guiding, Library, Template
from reflectory.mining.repairs import ORIGINS, REPAIRS, CorrectTrace
from reflectory.mining.skills import ANALYSIS, SKILLS, Analysis, Skill
from reflectory.mining.traces import DEMONSTRATIONS, PROBLEMS, Trace, read_attempts
from reflectory.mining.transitions import Transitions
from reflectory.storage import write_json
from reflectory.tables import write_table
from reflectory.tasks.environments.settings import Environment
from reflectory.tasks.graders.functions import FunctionGrader
from reflectory.tasks.problems import Problem
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.learner import Learner
from reflectory.training.settings import Checkpointing, Training
from reflectory.training.step import gradient_of
from reflectory.training.trainer import Trainer

WORLDS = Path(__file__).with_name("worlds.py")
TRAINING = Training(steps=4, prompts_per_step=2, learning_rate=1e-2, max_new_tokens=12)
SKILL = "Count every letter twice."
BRIEF = {"max_new_tokens": 4}
NEED_EPISODES = ("re_opd", "future_bridge", "drim", "dream_gym", "ds_world", "imagine_then_plan")
WORLD = {"transitions": "transitions", "world_training": {"steps": 1, "max_new_tokens": 24}}
# A world model with random weights never ends an episode, so no reward would differ.
SIMULATED = {**WORLD, "rollouts": 2, "entropy_bonus": 0.1}

SETTINGS = {
    "sft": {"demonstrations": "traces"},
    "grpo": {"rollouts": 4},
    "dapo": {"rollouts": 4},
    "opd": {"teacher": "teacher"},
    "reflect_rl": {"negatives": "negatives"},
    "direct_opd": {"teacher": "teacher"},
    "w2s_opd": {"contrasts": [{"teacher": "teacher"}]},
    "seed": {
        "skills": "skills",
        "library": "fixed",
        "rollouts": 4,
        "analyser_training": {"steps": 1},
    },
    "turnsight": {"rollouts": 4},
    "step_opsd": {"rollouts": 4, "refresh_every": 2, "transition_end": 2},
    "pats": {"rollouts": 4, "sampling": BRIEF},
    "experiential_rl": {"rollouts": 3, "max_reflection_tokens": 4},
    "re_opd": {"teacher": "teacher", "traces": "traces"},
    "future_bridge": {
        "teacher": "teacher",
        "rollouts": 4,
        "look_ahead": 1,
        "shrink_every": 1,
        "demonstrations": "traces",
    },
    "dr_grpo": {"rollouts": 4},
    "rloo": {"rollouts": 4},
    "gspo": {"rollouts": 4},
    "cispo": {"rollouts": 4},
    "maxrl": {"rollouts": 4},
    "sdft": {"demonstrations": "traces", "refresh_every": 2},
    "luffy": {"rollouts": 3, "demonstrations": "traces"},
    "tgpo": {"rollouts": 4, "teacher": "teacher"},
    "distilled_rl": {"rollouts": 4, "teacher": "teacher"},
    "ovd": {"rollouts": 4, "teacher": "teacher"},
    "copd": {"rollouts": 4, "branches": ["a", "b"], "rl_steps": 1, "opd_steps": 2},
    "mopd": {"teachers": {"a": "teacher", "b": "other"}},
    "mad_opd": {"teachers": ["teacher", "other"], "sampling": BRIEF},
    "entropy_opd": {"teacher": "teacher"},
    "regulated_opd": {"teacher": "teacher"},
    "reopold": {"teacher": "teacher"},
    "uni_opd": {"teacher": "teacher", "rollouts": 4, "pass_rates": "rates"},
    "relay_opd": {"teacher": "teacher", "words": [*"abcdefghijklmnopqrstuvwxyz"], "paragraphs": 0},
    "adwin": {"teacher": "teacher", "shortest": 2, "refresh_every": 3, "threshold": 0.5},
    "pilot_commit": {"rollouts": 2},
    "loss_smoothing": {
        "rollouts": 4,
        "fades_out": {"name": "opd", "teacher": "other"},
        "transition_end": 0.75,
    },
    "cold_start": {
        "teacher": "teacher",
        "traces": "traces",
        "imitation_training": {"steps": 1},
        "other_prompts": False,
    },
    "teacher_aligned": {"teacher": "teacher", "aligned": ["a"]},
    "heal": {"repairs": "repairs"},
    "dpo": {"pairs": "pairs"},
    "kto": {"traces": "traces"},
    "rpo": {"pairs": "pairs"},
    "pre_dpo": {"pairs": "pairs"},
    "tapo": {"patterns": "patterns", "rollouts": 6},
    "barl": {"rollouts": 3, "thoughts": {"step_ends": ["e", "t"], "conclusion": "{answer}"}},
    "rapo": {"rollouts": 4},
    "webseer": {"rollouts": 4},
    "srpo": {"rollouts": 4, "reflections": "pairs", "imitation_training": {"steps": 1}},
    "reflect_r1": {"rollouts": 3},
    "trimpi": {
        "rollouts": 2,
        "rules": SKILL,
        "demonstrations": "traces",
        "reading_training": {"steps": 1},
        "imitation_training": {"steps": 1},
    },
    "directional_stimulus": {
        "rollouts": 4,
        "reader": "teacher",
        "replies": 2,
        "sampling": {"max_new_tokens": 12},
        "skills": "skills",
        "imitation_training": {"steps": 1},
    },
    "llm_tutor": {
        "rollouts": 4,
        "tutor": "teacher",
        "random_share": 0.5,
        "sampling": {"max_new_tokens": 12},
    },
    "rubric_em": {
        "rollouts": 3,
        "judge": "teacher",
        "stages": [{"mark": "e", "criteria": ["short"]}, {"mark": "t"}],
        "reflection": {"samples": 2, "max_new_tokens": 6},
    },
    "rlrf": {"pairs": "pairs"},
    "realign": {"pairs": "pairs", "rules": SKILL, "judge": "teacher", "trusted": 2},
    "self_refined_dpo": {"pairs": "pairs"},
    "drim": {"rollouts": 4},
    "ode": {"rollouts": 4, "problems": "evolved", "imitation_training": {"steps": 1}},
    "dream_gym": SIMULATED,
    "ds_world": {**SIMULATED, "reflection_training": {"steps": 1, "max_new_tokens": 12}},
    "imagine_then_plan": {
        **WORLD,
        "rollouts": 3,
        "most_depth": 1,
        "demonstrations": "traces",
        "imitation_training": {"steps": 1, "prompts_per_step": 2, "max_new_tokens": 12},
    },
}
ON_PAIRS = ("dpo", "kto", "rpo", "pre_dpo", "rlrf", "realign", "self_refined_dpo")


def method(name, **changes):
    return find_method(name).model_validate({"name": name, **SETTINGS[name], **changes})


def talker(architecture="llama", seed=0):
    """A random model that ends its turn after a few tokens."""
    model = tiny.model(architecture, seed)
    model.chat.stop_ids += tuple(range(150, 240))  # none of them is ASCII
    return model


def world(name="Parity", **settings):
    return Environment(name=f"{WORLDS}:{name}", **settings).stored


def games(name="Parity", **settings):
    played = world(name, **settings)
    return [Problem(f"Game {n}.", "", domain="ab"[n % 2], environment=played) for n in range(4)]


def questions():
    """Of one turn, and a random model gets half of them right."""
    grader = FunctionGrader(function=f"{WORLDS}:has_even_length").stored
    return [replace(p, grader=grader, domain="ab"[n % 2]) for n, p in enumerate(tiny.PROBLEMS[:4])]


def resources_for(problems, folder, models=None):
    roles = "teacher", "teacher_before", "other"
    found = tiny.InMemory(
        **dict(zip(roles, models or [talker(seed=seed) for seed in (1, 2, 3)], strict=True)),
        **{
            name: folder / name
            for name in (
                "traces",
                "negatives",
                "skills",
                "rates",
                "pairs",
                "repairs",
                "patterns",
                "transitions",
                "evolved",
            )
        },
    )
    trace = Trace(model="teacher", samples=6, sampling=Sampling(max_new_tokens=12))
    trace.run(problems, found, folder / "traces")
    negatives = GoldenNegatives(kind="golden_negatives", traces="traces", needs_working=False)
    negatives.run(found, folder / "negatives")
    PassRates(kind="pass_rates", traces="traces").run(found, folder / "rates")
    write_table(folder / "skills" / SKILLS, Skill, [Skill(p.id, True, SKILL) for p in problems])
    write_table(folder / "skills" / DEMONSTRATIONS, Problem, [Problem("Why?", solution=SKILL)])
    write_json(folder / "skills" / ANALYSIS, Analysis(sampling=BRIEF).model_dump())
    solved = [replace(p, solution="Done.") for p in problems]
    write_table(folder / "evolved" / PROBLEMS, Problem, solved)
    if problems[0].environment and not images_in(read_attempts(folder / "traces")[0].response):
        Transitions(kind="transitions", traces="traces").run(found, folder / "transitions")
    if not problems[0].environment:
        Pairs(kind="pairs", traces="traces").run(found, folder / "pairs")
        worked = [CorrectTrace(p.id, p.question, how, how) for p in problems for how in ORIGINS]
        write_table(folder / "repairs" / REPAIRS, CorrectTrace, worked)
        write_library(folder / "patterns", ("Plan.", "Add."), ("Guess.",))
    return found


def write_library(folder, *patterns):
    templates = [Template(actions=p, complexity=n, problems=1) for n, p in enumerate(patterns)]
    library = Library(guiding=Guiding(step_ends=("e", "t")), templates=templates)
    write_json(folder / PATTERNS, library.model_dump())


def trainer(phases, problems, resources, folder, **options):
    kept = Checkpoints(folder), Checkpointing(every_steps=1)
    return Trainer(talker(), phases, problems, resources, 0, *kept, **options)


def weights(policy):
    return torch.nn.utils.parameters_to_vector(policy.network.parameters())


def first_step(chosen, problems, resources, policy=None, number=0, **training):
    """The step, its trajectories and the gradient."""
    step = tiny.step_for(policy or talker(), number, **{"max_new_tokens": 12, **training})
    saved = {simulated.WORLD: talker()} if isinstance(chosen, simulated.InASimulator) else {}
    objective = chosen.objective(tiny.Setup(step.policy, problems, resources, saved_weights=saved))
    gradient = partial(gradient_of, Learner(step.policy))
    loss_batches = objective.loss_batches(step, gradient)
    return step, loss_batches[0].batch.trajectories, gradient(loss_batches)
