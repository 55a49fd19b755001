"""SEED: distilling the policy's own hindsight into it (arXiv:2607.14777).

    stage 1: fine-tune the policy to write an annotator's skills            `Seed.phases`
    stage 2: the policy writes a skill for each of its own episodes         `write_skills`
    gap  = sg(ln p(y | skill)) - ln p(y)                                    `gated_likelihood`
    L    = sigmoid(sharpness * sg(gap)) * gap                               `gated_likelihood`
    loss = GRPO's loss + weight * mean of L over tokens that have a skill   `hindsight_term`

A skill is a short piece of advice that is based on a finished episode. p is the policy, y is a
token that it sampled without the skill, and sg stops the gradient.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from reflectory.engine.attempts import as_attempt
from reflectory.engine.loading.resources import Resources
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import HINDSIGHT, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import REINFORCING, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.sft import Sft
from reflectory.mining.skills import Analysis, Skill, read_analysis, read_skills
from reflectory.settings import Names
from reflectory.tasks.prompts import ContextBank, with_placeholders
from reflectory.training.batch import Batch, Step
from reflectory.training.losses.signals import AggregationName, Signal
from reflectory.training.objective import Objective, Phase, Review, Setup
from reflectory.training.settings import Training


class Seed(Grpo):
    """SEED adds to GRPO a pull towards the tokens that the policy's hindsight makes likelier."""

    paper: ClassVar[str] = "arXiv:2607.14777"
    offers: ClassVar[frozenset[Hook]] = REINFORCING

    name: str = "seed"
    skills: Annotated[str, Names("skills")]
    """The entry of `mined`, of kind `skills`, that holds the annotator's skills. Its `analysis`
    prompt is used in both stages."""
    analyser_training: Training | None = Training(steps=20, learning_rate=1e-5)
    """The training settings of stage 1, which fine-tunes the policy to write the mined skills. With
    null, stage 1 is left out."""
    library: Literal["fresh", "fixed"] = "fresh"
    """With `fresh`, the policy writes a skill for each episode. With `fixed`, which is the paper's
    ablation, the mined skills are used instead."""
    shuffled: bool = False
    """If true, each episode is scored under the skill of an episode of another problem. This is a
    control experiment."""
    prompt: Annotated[str, with_placeholders("question", "skill")] = "{question}\n\nTip: {skill}"
    """The prompt under which an episode is scored again. It must contain `{question}` and
    `{skill}`."""
    weight: NonNegativeFloat = 0.01
    """The weight of the hindsight term, which is the paper's lambda."""
    sharpness: NonNegativeFloat = 5.0
    """The slope of the hindsight term's sigmoid gate, which is the paper's beta."""
    kl: NonNegativeFloat = 0.01
    aggregation: AggregationName = "token_mean"
    relative_to: Literal["episodes", "turns"] = "turns"
    invalid_penalty: NonNegativeFloat = 0.1

    def phases(self, training: Training) -> list[Phase]:
        analyser = self.analyser_training
        # The analyser has to write a skill at once, in the few tokens that it is given.
        sft = Sft(demonstrations=self.skills, train_empty_thinking=True)
        return (sft.phases(analyser) if analyser else []) + super().phases(training)

    def context_banks(self, resources: Resources) -> list[ContextBank]:
        texts = read_skills(resources.folder(self.skills))
        return [ContextBank("skill_advantage", texts, self.prompt, "skill")]

    def objective(self, setup: Setup) -> Objective:
        host = super().objective(setup)
        [bank] = self.context_banks(setup.resources)
        review: Review = partial(look_up_skills, bank)
        if self.library == "fresh":
            review = partial(write_skills, read_analysis(setup.resources.folder(self.skills)), bank)
        term = partial(hindsight_term, weight=self.weight, sharpness=self.sharpness)
        reviews = (review, partial(shuffle_skills, bank)) if self.shuffled else (review,)
        return replace(host, reviews=(*host.reviews, *reviews), terms=(*host.terms, term))


def gated_likelihood(logprobs: Tensor, with_skill: Tensor, sharpness: float) -> Tensor:
    """[positions]: its gradient is that of -gate * ln p(y), so it pushes no sampled token down."""
    gap = with_skill - logprobs
    return (sharpness * gap.detach()).sigmoid() * gap


def hindsight_term(batch: Batch, weight: float, sharpness: float) -> Signal:
    with_skill = batch.scores(View(batch.step.policy, HINDSIGHT)).sampled  # [positions]
    has_skill = batch.spread([*map(_has_skill, batch.trajectories)])
    return Signal(
        "hindsight",
        lambda policy, at: gated_likelihood(policy.sampled, with_skill[at], sharpness),
        batch.mask & has_skill,
        weight=weight,
        rewards=lambda: with_skill - batch.sampler_logprobs,
    )


def write_skills(
    analysis: Analysis, bank: ContextBank, step: Step, trajectories: list[Trajectory]
) -> list[Trajectory]:
    """The policy analyses each of its own episodes."""
    episodes = [as_attempt(trajectory) for trajectory in trajectories]
    skills = analysis.write_skills(step.generator, episodes, step.seed("skills"))
    step.log("usable_skills", *(isinstance(skill, Skill) for skill in skills))
    return [
        _with_skill(bank, skill.text, trajectory) if isinstance(skill, Skill) else trajectory
        for skill, trajectory in zip(skills, trajectories, strict=True)
    ]


def look_up_skills(
    bank: ContextBank, step: Step, trajectories: list[Trajectory]
) -> list[Trajectory]:
    """Each episode gets one of its problem's mined skills, or else any other."""
    random = step.random("library")
    if not (every := [text for texts in bank.texts.values() for text in texts]):
        raise ReflectoryError("The library of skills is empty. Its counts.json says why.")
    pools = (bank.texts.get(t.request.problem.id, every) for t in trajectories)
    chosen = [pool[int(random.integers(len(pool)))] for pool in pools]
    return [_with_skill(bank, *pair) for pair in zip(chosen, trajectories, strict=True)]


def shuffle_skills(
    bank: ContextBank, step: Step, trajectories: list[Trajectory]
) -> list[Trajectory]:
    """The same episodes have a skill, but it is another problem's. With no other, none has one."""
    random, advised = step.random("shuffled"), [t.request for t in trajectories if _has_skill(t)]

    def swapped(trajectory: Trajectory) -> Trajectory:
        request = trajectory.request
        if others := [other for other in advised if other.problem.id != request.problem.id]:
            skill = others[int(random.integers(len(others)))].contexts[HINDSIGHT].private
            return _with_skill(bank, skill, trajectory)
        contexts = {key: text for key, text in request.contexts.items() if key != HINDSIGHT}
        return replace(trajectory, request=replace(request, contexts=contexts))

    return [swapped(t) if _has_skill(t) else t for t in trajectories]


def _has_skill(trajectory: Trajectory) -> bool:
    return HINDSIGHT in trajectory.request.contexts


def _with_skill(bank: ContextBank, skill: str, trajectory: Trajectory) -> Trajectory:
    context = bank.show(trajectory.request.problem.question, skill)
    return replace(trajectory, request=trajectory.request.showing(HINDSIGHT, context))
