"""The whole of params.yaml, and how its entries name each other."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.precision import Precision
from reflectory.engine.loading.resources import before
from reflectory.engine.vllm.settings import Backend, Vllm
from reflectory.evaluation.audits.base import Audit
from reflectory.evaluation.audits.kinds import AnyAudit
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.evaluation.drift import Drift
from reflectory.evaluation.probes.settings import Probe
from reflectory.evaluation.report.claims import Claim
from reflectory.evaluation.rivals.choice import Rivals
from reflectory.methods.arms import Arm, NamedTeacher, Student, Teacher, TrainedTeacher
from reflectory.methods.strategy_traces import Traces
from reflectory.mining.importing import ImportedTraces
from reflectory.mining.kinds import Miner
from reflectory.settings import Settings
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.sources import Name
from reflectory.tasks.data.splits import RESERVED
from reflectory.tasks.reading.files import DataFiles
from reflectory.training.settings import Checkpointing, Logging
from reflectory.workspace import layout
from reflectory.workspace.config.gpus import GpuName
from reflectory.workspace.config.schedule import Schedule
from reflectory.workspace.config.starting_models import StartingModel

ORDER = (*layout.LAYERS, "students")


def _or_off(block: type[Settings]) -> BeforeValidator:
    """Left to the union, a mistake in the block would also be reported as "should be False"."""
    return BeforeValidator(lambda given: given if given is False else block.model_validate(given))


class Recipe(Settings):
    """The whole of params.yaml."""

    format: int = 1
    """The version of this file's layout. It is 1 in every release so far."""
    # It has no default because DVC loops over it, and dvc.yaml can give defaults only for maps.
    seeds: tuple[Annotated[int, Field(strict=True, ge=0)], ...] = Field(min_length=1)
    """The random seeds, as in `[0]` or `[0, 1, 2]`. Every arm is trained once with each seed."""
    chat: ChatSettings = Field(default_factory=ChatSettings)
    """The system prompt and chat template options that every model is prompted with."""
    data: DataSettings
    """The problems to train and to test on."""
    models: dict[Name, StartingModel] = Field(min_length=1)
    """The models that training starts from, by name. Each is also tested as it is."""
    teachers: dict[Name, Teacher] = Field(default_factory=dict)
    """The teachers, by name. A teacher is a pair of models from before and after RL, which is
    either trained here or made of two entries of `models`."""
    traces: dict[Name, Traces] = Field(default_factory=dict)
    """Sets of graded attempts at the training problems, by name. Each is sampled from a model or
    imported from a file."""
    mined: dict[Name, Miner] = Field(default_factory=dict)
    """Training data that is made from traces, by name. Each entry's `kind` says what it makes."""
    students: dict[Name, Student] = Field(default_factory=dict)
    """The training runs to compare, by name. Each is called an arm."""
    probe: Annotated[Probe | Literal[False], _or_off(Probe)] = Field(default_factory=Probe)
    """How each arm's training signal is measured before it is trained. Set it to `false` to switch
    the probes off."""
    evaluation: Evaluation = Field(default_factory=Evaluation)
    """How replies are sampled when a model is tested. It is the same for every model."""
    rivals: Annotated[Rivals | Literal[False], _or_off(Rivals)] = Field(default_factory=Rivals)
    """The prompts that each start is also tested with. Set it to `false` to test none."""
    drift: Annotated[Drift | Literal[False], _or_off(Drift)] = Field(default_factory=Drift)
    """How a trained model's drift from its start is measured. Set it to `false` to measure none."""
    audits: dict[Name, AnyAudit] = Field(default_factory=dict)
    """Further checks of what training changed, by name. Each gets a section of the report."""
    precision: Precision | None = None
    """The floating-point type that every stage computes in. By default, it is `bf16` on a GPU that
    supports that, and `fp32` elsewhere. Trained weights stay in float32."""
    backend: Backend = None
    """What writes the replies in training, traces and evaluation: Reflectory's own sampler
    (`local`, the default), or `vllm`. For further keys, give a map with `name: vllm`."""
    # No stage depends on these.
    gpu: GpuName | None = None
    """The kind of GPU that `reflectory check` estimates time and memory for. No stage reads it."""
    checkpoints: Checkpointing = Field(default_factory=Checkpointing)
    """When unfinished training is saved, so that it can resume."""
    logging: Logging = Field(default_factory=Logging)
    """What the console shows during training."""
    claims: dict[Name, Claim] = Field(default_factory=dict)
    """The comparisons that you commit to before a run, by arm. `reflectory claims` checks them,
    and no stage depends on them."""
    schedule: Schedule | None = None
    """The times at which Prefect runs the recipe while `reflectory serve` is up."""
    shared: Any = None
    """A place to define YAML anchors for other blocks to use. Reflectory itself ignores it."""

    @field_validator("seeds")
    @classmethod
    def _seeds_differ(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("each seed may appear only once")
        return seeds

    def layer(self, name: str) -> Mapping[str, Settings]:
        entries: Mapping[str, Settings] = getattr(self, name)
        return entries

    def arms(self) -> dict[str, Arm]:
        """Every teacher and student that is trained here, by its key in params.yaml."""
        return {
            f"{layer}.{name}": entry
            for layer in ("teachers", "students")
            for name, entry in self.layer(layer).items()
            if isinstance(entry, Arm)
        }

    def data_files(self) -> dict[str, DataFiles]:
        """Every source of problems, imported traces or cases to audit, by its key in params."""
        maps: dict[str, Mapping[str, Settings]] = {
            "data.train": self.data.train,
            "data.test": self.data.test,
            "traces": self.traces,
            "audits": self.audits,
        }
        return {
            f"{key}.{name}": entry
            for key, entries in maps.items()
            for name, entry in entries.items()
            if isinstance(entry, DataFiles)
        }

    def pair(self, teacher: str) -> tuple[str, str]:
        """The names of a teacher's models before and after."""
        entry = self.teachers[teacher]
        return (
            (entry.before, entry.after)
            if isinstance(entry, NamedTeacher)
            else (entry.start, teacher)
        )

    def has_each_seed(self, name: str) -> bool:
        teacher = self.teachers.get(name)
        return isinstance(teacher, TrainedTeacher) and teacher.seed == "each"

    def folder(self, name: str, seed: int | None = None) -> Path:
        """What has no seed reads a teacher's lowest, which a new order of `seeds` leaves alone."""
        if self.has_each_seed(name):
            chosen = min(self.seeds) if seed is None else seed
            return layout.seed_of(layout.LAYERS["teachers"] / name, chosen)
        if name in self.teachers:
            name = self.pair(name)[1]
        return next(
            path / name for layer, path in layout.LAYERS.items() if name in self.layer(layer)
        )

    def origin(self, name: str) -> str:
        """The entry of `models` that a model or teacher has its tokenizer from."""
        if name in self.models:
            return name
        earlier, later = self.pair(name)
        return earlier if later == name else later

    def reads(self, entry: Settings, seed: int | None = None) -> dict[str, Path]:
        """The folders that an entry's stage reads, by the names that it knows them by."""
        # Other entries meet only training problems, so a change of test set need not rerun them.
        is_new = any(getattr(block, "makes_problems", False) for _, block in entry.blocks())
        is_new |= isinstance(entry, ImportedTraces)
        folders = {RESERVED: layout.CURATED / RESERVED} if is_new else {}
        for reference in entry.references():
            folders[reference.name] = self.folder(reference.name, seed)
            if reference.target.kind == "pair":
                folders[before(reference.name)] = self.folder(self.pair(reference.name)[0])
        return folders

    def audited(self, audit: Audit) -> dict[str, Path]:
        """Each run of its arms as START/ARM/SEED, after those of their starts as /START/SEED.

        If the recipe has no student, its models are audited.
        """
        starts = {name: str(self.students[name].answerer) for name in audit.arms or self.students}
        folders = {
            f"/{start}/{seed}": self.folder(start, seed)
            for start in starts.values() or self.models
            for seed in sorted(self.seeds)
        }
        return folders | {
            f"{start}/{name}/{seed}": layout.STUDENTS / f"{name}-{seed}"
            for name, start in starts.items()
            for seed in sorted(self.seeds)
        }

    def shared_teachers(self, arm: Student) -> list[str]:
        """The trained teachers of which one run serves several of the arm's."""

        def behind(entry: Settings) -> Iterator[str]:
            for name in (reference.name for reference in entry.references()):
                if data := self.traces.get(name) or self.mined.get(name):
                    yield from behind(data)
                elif isinstance(self.teachers.get(name), TrainedTeacher):
                    yield name

        if len(self.seeds) * arm.repeats == 1:
            return []
        found = list(behind(arm))
        for reference in arm.references() if arm.repeats == 1 else ():
            if self.has_each_seed(reference.name):
                found.remove(reference.name)  # it stays if traces or mined data also come from it
        return sorted(set(found))

    def resolved_backend(self) -> Vllm | None:
        """With an address for each teacher whose start has one."""
        parents = {name: self.origin(name) for name in self.teachers}
        return self.backend and self.backend.with_descendants(parents)
