from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from reflectory.engine.attempts import as_attempt
from reflectory.engine.loading.resources import Resources
from reflectory.engine.scorer import Distribution, View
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
    """GRPO, plus a pull towards the tokens that the policy's own hindsight makes likelier."""

    paper: ClassVar[str] = "arXiv:2607.14777"
    offers: ClassVar[frozenset[Hook]] = REINFORCING

    name: str = "seed"
    skills: Annotated[str, Names("skills")]
    """Mined `skills`. Their `analysis` wording is used in both stages."""
    analyser_training: Training | None = Training(steps=20, learning_rate=1e-5)
    """Stage 1: fine-tuning to write the mined skills. Null leaves it out."""
    library: Literal["fresh", "fixed"] = "fresh"
    """`fixed` is the paper's ablation: the mined skills are used, and the policy writes none."""
    prompt: Annotated[str, with_placeholders("question", "skill")] = "{question}\n\nTip: {skill}"
    """With `{question}` and `{skill}`."""
    weight: NonNegativeFloat = 0.01
    """Of the hindsight term: the paper's lambda."""
    sharpness: NonNegativeFloat = 5.0
    """Of its gate: the paper's beta."""
    kl: NonNegativeFloat = 0.01
    aggregation: AggregationName = "token_mean"
    relative_to: Literal["episodes", "turns"] = "turns"
    invalid_penalty: NonNegativeFloat = 0.1

    def phases(self, training: Training) -> list[Phase]:
        analyser = self.analyser_training
        first = Sft(demonstrations=self.skills).phases(analyser) if analyser else []
        return first + super().phases(training)

    def context_banks(self, resources: Resources) -> list[ContextBank]:
        texts = read_skills(resources.folder(self.skills))
        return [ContextBank("skill_advantage", texts, self.prompt, "skill")]

    def objective(self, setup: Setup) -> Objective:
        host = super().objective(setup)
        [bank] = self.context_banks(setup.resources)
        writing = WriteSkills(read_analysis(setup.resources.folder(self.skills)), bank)
        review: Review = writing if self.library == "fresh" else LookUpSkills(bank)
        term = GatedLikelihood(self.weight, self.sharpness)
        return replace(host, reviews=(*host.reviews, review), terms=(*host.terms, term))


@dataclass(frozen=True)
class WriteSkills:
    """The policy analyses each of its own episodes."""

    analysis: Analysis
    bank: ContextBank

    def __call__(self, step: Step, trajectories: list[Trajectory]) -> list[Trajectory]:
        episodes = [as_attempt(trajectory) for trajectory in trajectories]
        skills = self.analysis.write_skills(step.policy, episodes, step.seed("skills"))
        step.log("usable_skills", *(isinstance(skill, Skill) for skill in skills))
        return [
            _shown(self.bank, skill.text, trajectory) if isinstance(skill, Skill) else trajectory
            for skill, trajectory in zip(skills, trajectories, strict=True)
        ]


@dataclass(frozen=True)
class LookUpSkills:
    """One of the problem's own mined skills, or else any other."""

    bank: ContextBank

    def __call__(self, step: Step, trajectories: list[Trajectory]) -> list[Trajectory]:
        random, texts = step.random("library"), self.bank.texts
        if not (every := [text for own in texts.values() for text in own]):
            raise ReflectoryError("The library of skills is empty. Its counts.json says why.")
        pools = (texts.get(t.request.problem.id, every) for t in trajectories)
        chosen = [pool[int(random.integers(len(pool)))] for pool in pools]
        return [_shown(self.bank, *pair) for pair in zip(chosen, trajectories, strict=True)]


def _shown(bank: ContextBank, skill: str, trajectory: Trajectory) -> Trajectory:
    context = bank.show(trajectory.request.problem.question, skill)
    return replace(trajectory, request=trajectory.request.showing(HINDSIGHT, context))


@dataclass(frozen=True)
class GatedLikelihood:
    weight: float
    sharpness: float

    def __call__(self, batch: Batch) -> Signal:
        with_skill = batch.scores(View(batch.step.policy, HINDSIGHT)).sampled
        has_skill = batch.spread([HINDSIGHT in t.request.contexts for t in batch.trajectories])

        def loss(policy: Distribution, at: Tensor) -> Tensor:
            gap = with_skill[at] - policy.sampled
            return (self.sharpness * gap.detach()).sigmoid() * gap

        def rewards() -> Tensor:
            return with_skill - batch.sampler_logprobs

        return Signal(
            "hindsight", loss, batch.mask & has_skill, weight=self.weight, rewards=rewards
        )
