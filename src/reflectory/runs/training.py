"""`reflectory.train`: its arguments become an arm, which is trained as a stage trains one."""

import inspect
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import reflectory
from reflectory.engine import distributed
from reflectory.engine.cpu.allocation import keep_freed_memory
from reflectory.engine.loading.lora import Adapter, adapter_base
from reflectory.engine.loading.precision import Precision
from reflectory.engine.loading.resources import Resources
from reflectory.errors import ReflectoryError
from reflectory.methods.arms import Student
from reflectory.progress import note
from reflectory.runs.arguments import MethodLike, TrainingKeys, arm_of, refuse_unknown, that_fit
from reflectory.runs.feedback import with_feedback
from reflectory.runs.grading import Grading, RewardLike
from reflectory.runs.hashing import folder_hash, hash_kept, problems_hash, value_hash
from reflectory.runs.models import (
    BackendLike,
    ModelLike,
    Teachers,
    backend_hash,
    folders_named_by,
    name_of,
    pinned_name,
    resources_of,
)
from reflectory.runs.output import TRAINED_ON, OutputDir, read_record
from reflectory.runs.problems import Problems, apart_from
from reflectory.runs.run import run_training
from reflectory.settings import parse
from reflectory.storage import read_json, write_text
from reflectory.training.finished_runs import (
    OVER_THE_LIMIT,
    FinishedRun,
    delete_run,
    free_state,
    keep_only,
)
from reflectory.training.settings import Checkpointing, Compute, Logging, Validation


@dataclass(frozen=True)
class TrainedModel:
    """What `train` returns. Use it wherever a model's folder is expected, also in transformers.

    It is refused there once a later call has replaced its model with another.
    """

    folder: Path
    """Where the model is saved."""
    history: list[dict[str, float]] = field(repr=False)
    """The metrics of each step, such as `reward`, `length` and `loss`."""
    resumed_from: int
    """The number of steps that were already done when this call began."""
    kept_step: int
    """The step whose weights were saved. It is the last one, unless validation keeps the best."""
    _inputs: dict[str, Any] = field(repr=False)

    @property
    def kept_models(self) -> dict[int, Path]:
        """The folders of the models that `keep_every_steps` kept, by step."""
        folders = self.folder.glob("checkpoints/step-*/*config.json")
        return dict(sorted((int(p.parent.name.removeprefix("step-")), p.parent) for p in folders))

    def __fspath__(self) -> str:
        if read_record(self.folder).get("inputs", self._inputs) != self._inputs:
            raise ReflectoryError(
                f"A later call has replaced this result's model in {self.folder}. To keep both "
                "models, give each call its own `output_dir`, or set `keep_every_steps`."
            )
        return str(self.folder)

    def __str__(self) -> str:
        return str(self.folder)


def train(
    model: ModelLike,
    problems: Problems,
    reward: RewardLike = None,
    *,
    output_dir: str | os.PathLike[str],
    method: MethodLike | None = None,
    phases: Sequence[Mapping[str, Any]] = (),
    teachers: Teachers | None = None,
    adapter: Adapter | Mapping[str, Any] | None = None,
    validation_problems: Problems | None = None,
    validation: Validation | Mapping[str, Any] | None = None,
    pass_rates: str | os.PathLike[str] | None = None,
    negatives: str | os.PathLike[str] | None = None,
    seed: int = 0,
    chat: Mapping[str, Any] | None = None,
    precision: Precision | None = None,
    backend: BackendLike = None,
    compute: Compute | Mapping[str, Any] | None = None,
    checkpoints: Checkpointing | Mapping[str, Any] | None = None,
    logging: Logging | Mapping[str, Any] | None = None,
    on_step: Callable[[dict[str, float]], object] | None = None,
    overwrite: bool = False,
    **training: Unpack[TrainingKeys],
) -> TrainedModel:
    """Train a model with any method, and save it in `output_dir`.

    Repeating a call resumes it if it was interrupted, and returns its result if it had finished.
    Repeating it with more `steps` goes on from the finished run, where the schedule allows that.

    Args:
        model: The model to start from, as a Hub name or a folder.
        problems: The training problems. Rows are read as `load_problems` reads them. For `dpo`
            and `kto` they may be pairs, or replies with a `label` of true or false.
        reward: A function that scores replies, or the name of a built-in grader. By default, each
            reply is checked against its problem's answer.
        output_dir: The folder for the model, and for checkpoints under `.checkpoints/`. Other
            files in it are left alone.
        method: A method's name, a map with `name` and its keys, or a `Method`. The default is
            `grpo`. A key that names a model or mined data takes a Hub name or a folder.
        phases: Several maps with `method` and `training`, which run one after another. They take
            the place of `method` and of the training keys.
        teachers: Names that the method may use. `{"weak": {"before": A, "after": B}}` makes a pair
            for `direct_opd` or `w2s_opd`. A folder that `train` wrote is already a pair.
        adapter: Trains LoRA in place of the whole model, as in `{"rank": 16}`.
        validation_problems: Problems on which the model is tested during training. Their copies
            among `problems` are left out.
        validation: When to validate and which step to keep, as in `{"every_steps": 10}`.
        pass_rates: Train only on the problems that this folder of mined pass rates kept.
        negatives: Train only on the problems that have a golden negative in this mined folder.
        seed: The random seed of the run.
        chat: How the model is prompted, as in `{"system": "Be brief."}`.
        precision: The floating-point type to compute in. By default, it is bf16 on a GPU that
            supports that, and fp32 elsewhere. Trained weights stay in float32.
        backend: What writes the replies. Give `"vllm"`, or a map as in params, to use a server.
        compute: How to use the devices, as in `{"activation_checkpointing": True}`. To train on
            several, start your script with `torchrun`.
        checkpoints: When to save unfinished training, as in `{"every_steps": 50}`.
        logging: How often the console shows metrics and sample replies.
        on_step: Called after each step with that step's metrics and its number, under `step`.
            The last step's validation comes later, and is only in the history.
        overwrite: Train even if `output_dir` holds a finished result, and replace that.
        **training: The keys of `Training`, such as `steps`, `learning_rate` and `max_new_tokens`.
    """
    out, grading = OutputDir(output_dir), Grading(reward)
    distributed.init_process_group(out.folder)
    refuse_unknown(training, inspect.signature(train).parameters)
    if validation is not None and validation_problems is None:
        raise ReflectoryError("`validation` needs `validation_problems`.")
    if on_step is not None and not callable(on_step):
        raise ReflectoryError(f"`on_step` must be one function, not {on_step!r:.60}.")
    arm = arm_of(
        method,
        compute,
        start=name_of(model),
        training=training or None,
        phases=phases or None,
        adapter=adapter,
        validation=None if validation_problems is None else validation or {},
        pass_rates=pass_rates,
        negatives=negatives,
    )
    seed = parse(int, seed, "", "`seed`")
    checkpointing = parse(Checkpointing, checkpoints or {}, "", "`checkpoints`")
    console = parse(Logging, logging or {}, "", "`logging`")

    train_set, validation_set = grading.read(problems, "problems"), []
    if validation_problems is not None:
        validation_set = grading.read(validation_problems, "validation_problems", need_answers=True)
    resources = resources_of(folders_named_by(arm, teachers), chat, precision, backend)
    scorers = resources.backend.scorers if resources.backend else ()
    for name in (name for name in scorers if name not in resources.folders):
        raise ReflectoryError(f"`backend` has the scorer '{name}', which this call does not name.")
    if adapter_base(resources.folder(arm.start)):
        raise ReflectoryError(
            f"'{arm.start}' holds only an adapter, and training starts from a whole model. Use "
            'one that has the adapter merged in, as `adapter={"merge": True}` saves it.'
        )
    train_set = apart_from(validation_set, with_feedback(train_set, arm))
    train_set = that_fit(train_set, "problems", arm, resources)
    resources.reserved = validation_set
    validation_set = that_fit(validation_set, "validation_problems", arm, resources)

    def report(history: list[dict[str, float]]) -> None:
        if on_step and distributed.rank() == 0:
            on_step({"step": len(history), **history[-1]})

    classes = [type(block) for _, block in arm.blocks()]
    with (
        out.locked(resources.folders),
        grading.in_force(out.replies, resources),
        hash_kept(classes) as code,
    ):
        inputs = _inputs(arm, code, resources, seed) | {
            "problems": problems_hash(train_set),
            "validation problems": problems_hash(validation_set),
            "reward": grading.hash(train_set + validation_set),
        }
        # The length is no part of the folder's name, so that a longer run finds a shorter one.
        checkpoint_dir = out.checkpoints / value_hash([inputs, reflectory.__version__])
        lengths = [n or 0 for p in arm.schedule for n in (p.training.steps, p.training.epochs)]
        budgets = [p.training.flop_budget or 0 for p in arm.schedule]
        inputs["length"] = lengths + budgets if any(budgets) else lengths
        if out.holds(inputs) and not overwrite:
            note(f"{out.folder} already holds the result of this call.")
            return _saved_in(out.folder, was_finished=True)
        _make_way(out, inputs, checkpoint_dir, overwrite)

        keep_freed_memory()
        run_training(
            arm,
            train_set,
            resources,
            seed=seed,
            output_dir=out.unfinished,
            checkpoint_dir=checkpoint_dir,
            checkpointing=checkpointing,
            logging=console,
            validation_problems=validation_set,
            on_step=report,
        )
        ids = "\n".join(sorted({problem.id for problem in train_set}))
        distributed.once_per_machine(lambda: write_text(out.unfinished / TRAINED_ON, ids))
        start = pinned_name(arm.start, resources.folder(arm.start))
        out.publish(inputs, start={"name": start, "hash": inputs["model"]})
        distributed.once_per_machine(lambda: _free_space(checkpoint_dir, checkpointing))
    return _saved_in(out.folder)


def _make_way(
    out: OutputDir, inputs: dict[str, Any], checkpoint_dir: Path, overwrite: bool
) -> None:
    """A longer run may replace a shorter one's model. Any other needs `overwrite`."""
    differences = out.differences(inputs)
    is_longer = False
    if differences == ["length"]:
        new, old = inputs["length"], read_record(out.folder)["inputs"]["length"]
        has_same_limits = [*map(bool, new)] == [*map(bool, old)]  # a further one may end it sooner
        is_longer = has_same_limits and all(map(operator.ge, new, old))
    out.require_replaceable(differences, overwrite or is_longer)

    def choose_checkpoints() -> None:
        if overwrite and differences == [] and FinishedRun.at(checkpoint_dir):
            delete_run(checkpoint_dir)  # the same call was asked to train again
        elif not checkpoint_dir.exists() and any(out.checkpoints.glob("*/step-*.json")):
            note(f"The checkpoints in {out.folder} are another call's, so this one starts anew.")

    distributed.once_per_machine(choose_checkpoints)


def _free_space(checkpoint_dir: Path, checkpointing: Checkpointing) -> None:
    keep_only(checkpoint_dir)
    size = sum(path.stat().st_size for path in checkpoint_dir.rglob("*"))
    if size > 1e9 * checkpointing.finished_gb:
        free_state(checkpoint_dir, OVER_THE_LIMIT)


def _inputs(arm: Student, code: str, resources: Resources, seed: int) -> dict[str, Any]:
    """Hashes of what the settings say that can change the result, but for the run's length."""
    free = {"steps", "epochs", "flop_budget", "micro_batch_tokens", "batch_rows"}
    hashes = {folder: folder_hash(folder) for folder in set(resources.folders.values())}
    others = {
        name: hashes[folder] for name, folder in resources.folders.items() if name != arm.start
    }
    return {
        "model": hashes[resources.folder(arm.start)],
        "method": value_hash([code, [method.model_dump() for method in arm.methods]]),
        "teachers or mined data": value_hash([others, arm.pass_rates, arm.negatives]),
        "training keys": value_hash([p.training.model_dump(exclude=free) for p in arm.schedule]),
        "adapter": value_hash(arm.adapter and arm.adapter.model_dump()),
        "validation": value_hash(arm.validation and arm.validation.model_dump()),
        "chat": value_hash(resources.chat.model_dump()),
        "precision": str(resources.dtype),
        "seed": seed,
        **backend_hash(resources),
    }


def _saved_in(folder: Path, was_finished: bool = False) -> TrainedModel:
    stored = read_json(folder / "training.json")
    resumed_from = len(stored["history"]) if was_finished else stored["resumed_from"]
    inputs = read_record(folder)["inputs"]
    return TrainedModel(folder, stored["history"], resumed_from, stored["kept_step"], inputs)
