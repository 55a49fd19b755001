"""The ways to name a model in a recipe: as a start, a teacher or a student's arm."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from reflectory.engine import team
from reflectory.engine.adapters import Adapter
from reflectory.engine.loading import save_model
from reflectory.engine.new_tokenizers import word_tokenizer
from reflectory.engine.origins import Origin
from reflectory.engine.resources import Resources
from reflectory.errors import ReflectoryError
from reflectory.methods.base import AnyMethod, Method, Untrained
from reflectory.mining.pass_rates import kept_problems
from reflectory.settings import Domains, ModelName, Names, Settings
from reflectory.storage import write_json
from reflectory.tasks.chain_corpus import ChainCorpus
from reflectory.tasks.crafting_corpus import CraftingCorpus
from reflectory.tasks.problems import Problem, of_domains
from reflectory.tasks.rethinking_corpus import RethinkingCorpus
from reflectory.tasks.sources import MAX_GENERATED
from reflectory.tasks.tutoring_corpus import TutoringCorpus
from reflectory.training.loop import Outcome, Trainer
from reflectory.training.objective import Phase
from reflectory.training.settings import Compute, Training, Validation


class PhaseSettings(Settings):
    """One of an arm's `phases`. Each has a fresh optimiser."""

    method: AnyMethod
    """A method's name, or a map with `name` and its keys."""
    training: Training
    """How long and how hard it trains."""

    @model_validator(mode="after")
    def _trains(self) -> Self:
        if isinstance(self.method, Untrained):
            raise ValueError(f"{self.method.name} trains nothing, so it cannot be a phase")
        return self


class Arm(Settings):
    """What students and trained teachers have in common."""

    start: ModelName
    """The model to train. A student may also start from a teacher."""
    method: AnyMethod | None = None
    """A method's name, or a map with `name` and its keys."""
    training: Training | None = None
    """How long and how hard it trains."""
    phases: tuple[PhaseSettings, ...] = ()
    """In place of `method` and `training`: several of them, run one after another."""
    problems: Annotated[str | None, Names("pass_rate")] = None
    """Train only on those that this `pass_rate` entry of `mined` kept."""
    domains: Domains = ()
    """Train and validate only on problems with these tags."""
    validation: Validation | None = None
    """Try the validation problems during training."""
    adapter: Adapter | None = None
    """Train LoRA in place of the whole model."""
    compute: Compute = Field(default_factory=Compute)
    """What training runs on."""

    @model_validator(mode="after")
    def _says_how_to_train(self) -> Self:
        if isinstance(self.method, Untrained):
            if unused := sorted(self.model_fields_set - {"start", "method", "problems", "domains"}):
                raise ValueError(f"{self.method.name} trains nothing, so `{unused[0]}` has no use")
            return self
        given = [part is not None for part in (self.method, self.training)]
        if any(given) if self.phases else not all(given):
            raise ValueError("set either both `method` and `training`, or a list of `phases`")
        if self.adapter and self.compute.strategy == "fsdp2":
            raise ValueError("an adapter leaves next to nothing to shard: use `strategy: ddp`")
        if any(p.shelving.ends_as_mean_of for p in self.expanded_phases()) and self.adapter:
            raise ValueError("adapters cannot be merged by a mean of their weights: drop `adapter`")
        restarts = any(phase.shelving.starts_from for phase in self.expanded_phases())
        if restarts and self.validation and self.validation.keep == "best":
            raise ValueError(
                f"{self.last_method} trains several models in turn, so the best step may belong "
                "to the wrong one: use `keep: last`"
            )
        return self

    @property
    def schedule(self) -> tuple[PhaseSettings, ...]:
        if self.method is not None and self.training is not None:
            return (PhaseSettings(method=self.method.following(None), training=self.training),)
        parts: list[PhaseSettings] = []
        for phase in self.phases:
            method = phase.method.following(parts[-1].method if parts else None)
            parts.append(PhaseSettings(method=method, training=phase.training))
        return tuple(parts)

    @property
    def methods(self) -> list[Method]:
        return [p.method for p in self.schedule] or [*filter(None, [self.method])]

    @property
    def single_turn_methods(self) -> list[str]:
        blocks = (block for _, block in self.blocks() if isinstance(block, Method))
        return [method.name for method in blocks if not method.plays_episodes]

    @property
    def last_method(self) -> str:
        return self.methods[-1].name

    def chosen_from(self, problems: list[Problem], resources: Resources) -> list[Problem]:
        tagged = of_domains(problems, self.domains)
        for name in self.single_turn_methods if any(p.environment for p in tagged) else ():
            raise ReflectoryError(f"{name} is for single answers, and cannot play episodes.")
        return kept_problems(tagged, resources.folder(self.problems)) if self.problems else tagged

    def expanded_phases(self) -> list[Phase]:
        return [phase for part in self.schedule for phase in part.method.phases(part.training)]


class Student(Arm):
    """One named way to train a student."""

    repeats: int = Field(default=1, ge=1, le=100)
    """Runs for each seed, which count as further seeds. One stage makes them all."""


class TrainedTeacher(Arm):
    """A pair made here: `start`, and the same model after training."""

    seed: int = 0
    """Of its one training run."""

    @model_validator(mode="after")
    def _is_a_whole_model(self) -> Self:
        if self.adapter and not self.adapter.merge:
            raise ValueError("other stages read a teacher, so its adapter must be merged")
        if not self.schedule:
            raise ValueError(f"{self.last_method} trains nothing, so it cannot make a teacher")
        return self


class NamedTeacher(Settings):
    """A pair of two existing models."""

    before: Annotated[str, Names("start")]
    """The entry of `models` from before RL, or the smaller one."""
    after: Annotated[str, Names("start")]
    """The entry of `models` from after RL, or the larger one."""


def _teacher_of_its_kind(given: Any) -> Any:
    named = isinstance(given, dict) and given.keys() & NamedTeacher.model_fields.keys()
    return (NamedTeacher if named else TrainedTeacher).model_validate(given)


Teacher = Annotated[TrainedTeacher | NamedTeacher, BeforeValidator(_teacher_of_its_kind)]


Corpus = Annotated[
    ChainCorpus | CraftingCorpus | TutoringCorpus | RethinkingCorpus, Field(discriminator="task")
]


class StartingModel(Origin):
    """Has exactly one of `hub`, `folder` and `config`. Code that ships with it is never run."""

    warm_start: Training | None = None
    """Supervised training on the training problems' solutions."""
    corpus: Corpus | None = None
    """The lab's examples, for the warm start to train on instead."""

    @model_validator(mode="after")
    def _can_use_its_corpus(self) -> Self:
        if self.corpus and not (self.config and self.warm_start):
            raise ValueError("a `corpus` is for the `warm_start` of a model made from `config`")
        if self.corpus and "vocabulary" in self.model_fields_set:
            raise ValueError("a `corpus` brings its own words, so `vocabulary` has no effect")
        return self

    def lessons(self, problems: list[Problem]) -> list[Problem]:
        """What the warm start imitates."""
        if not (self.corpus and self.warm_start):
            return problems
        count = self.warm_start.steps * self.warm_start.prompts_per_step
        return self.corpus.examples(min(count, MAX_GENERATED), self.seed)

    def new_tokenizer(self, problems: Sequence[Problem]) -> Any:
        return word_tokenizer(self.corpus.words) if self.corpus else super().new_tokenizer(problems)

    @property
    def new_tokenizer_kind(self) -> object:
        return self.corpus.words if self.corpus else super().new_tokenizer_kind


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
