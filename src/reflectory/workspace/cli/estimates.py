"""How many tokens and how much memory a recipe needs, from its settings and its models' shapes."""

import shutil
from dataclasses import dataclass
from functools import cache
from typing import Any

from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.precision import DTYPES
from reflectory.engine.loading.sources import ModelSource
from reflectory.methods.arms import TYPICAL_PROBLEMS, Arm, PhaseSettings, Student
from reflectory.methods.attachment import Attachment
from reflectory.methods.base import Method
from reflectory.tasks.data.sources import Source
from reflectory.training.checkpoints import CHECKPOINT_BYTES, KEPT
from reflectory.training.schedule import plan_phases
from reflectory.training.settings import Training
from reflectory.workspace import layout
from reflectory.workspace.config.recipe import Recipe

TRAINED_BYTES = 16  # in float32: a weight, its gradient and Adam's two moments
# The libraries, and the chunks of the vocabulary on a GPU or the tape on a CPU.
OVERHEAD_BYTES = 2_500_000_000
LONGEST_PROMPT = 1024  # the problems are not read, so a prompt is taken to be as long as a reply


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    width: int
    feed_forward: int
    cached: int  # numbers in one token's keys and values, over all layers

    @classmethod
    def of(cls, model: ModelSource) -> "Shape":
        config: Any = model.architecture().get_text_config()

        def size(name: str, otherwise: int) -> int:
            value = getattr(config, name, None)
            return value if isinstance(value, int) else otherwise

        width, layers = size("hidden_size", 0), size("num_hidden_layers", 1)
        heads = size("num_attention_heads", 1)
        keys = size("num_key_value_heads", heads) * size("head_dim", width // heads)
        feed_forward = size("intermediate_size", 4 * width)
        return cls(model.parameter_count(), layers, width, feed_forward, 2 * layers * keys)


class Demands:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.number_bytes = recipe, DTYPES[recipe.precision].itemsize
        self._shape = cache(lambda name: Shape.of(recipe.models[recipe.origin(name)]))

    def sampled_tokens(self, arm: Arm) -> int:
        """In one run, if every rollout reaches its limit."""
        total = 0
        for part in arm.schedule:
            longest = _longest_reply(part.training.sampling, *self.recipe.data.train.values())
            for phase in plan_phases(part.method.phases, part.training, TYPICAL_PROBLEMS):
                training = phase.training.in_steps(TYPICAL_PROBLEMS)
                a_step = training.prompts_per_step * _rollouts(part.method) * longest
                steps = 0 if phase.method == "sft" else training.steps
                total += min(steps * a_step, (training.token_budget or 2**63) + a_step)
        return total

    def training_memory(self, arm: Arm) -> int:
        """Bytes in each process."""
        shape, compute = self._shape(arm.start), arm.compute
        team = compute.processes * compute.machines
        trained = 0 if arm.adapter else TRAINED_BYTES * shape.parameters
        trained //= team if compute.strategy == "fsdp2" else 1
        views = [self._shape(name) for name in self._frozen_models(arm)]
        held = views if compute.frozen_views == "with_policy" else []
        weights = sum(one.parameters for one in (shape, *held))  # the first is sampled from
        passing = max(self._passing_numbers(arm, part, views, team) for part in arm.schedule)
        return OVERHEAD_BYTES + trained + self.number_bytes * (weights + passing)

    def evaluation_memory(self) -> int:
        sampling = self.recipe.evaluation
        length = _with_prompt(_longest_reply(sampling, *self.recipe.data.test.values()))
        copies = 2 if self.recipe.precision == "fp32" else 1  # a CPU packs the weights anew
        return OVERHEAD_BYTES + self.number_bytes * max(
            copies * shape.parameters + sampling.batch_rows * length * shape.cached
            for shape in map(self._shape, self.recipe.models)
        )

    def evaluation_tokens(self) -> int:
        """For each test problem, over all models."""
        recipe = self.recipe
        runs = len(recipe.models) + sum(self.runs(arm) for arm in recipe.arms().values())
        longest = _longest_reply(recipe.evaluation, *recipe.data.test.values())
        return runs * recipe.evaluation.samples * longest

    def runs(self, arm: Arm) -> int:
        return len(self.recipe.seeds) * arm.repeats if isinstance(arm, Student) else 1

    def _frozen_models(self, arm: Arm) -> set[str]:
        """The start is counted whether or not the method keeps a copy of it."""
        names = set[str]()
        for reference in arm.references():
            if reference.target.kind == "pair":
                names |= {*self.recipe.pair(reference.name)}
            elif reference.target.kind == "model":
                names.add(reference.name)
        return names - {arm.start} if arm.adapter else names

    def _passing_numbers(self, arm: Arm, part: PhaseSettings, views: list[Shape], team: int) -> int:
        """A step holds the sampler's cache, and then the views' states and the activations."""
        shape, training = self._shape(arm.start), part.training
        reply = _longest_reply(training.sampling, *self.recipe.data.train.values())
        replies = -(-training.prompts_per_step * _rollouts(part.method) // team)
        sampling = min(training.batch_rows, replies) * _with_prompt(reply) * shape.cached
        states = replies * reply * sum(view.width for view in views)
        a_layer = 10 * shape.width + 4 * shape.feed_forward
        a_token = shape.layers * a_layer
        if arm.compute.activation_checkpointing:
            a_token = 2 * shape.layers * shape.width + a_layer
        return max(
            sampling, states + a_token * max(training.micro_batch_tokens, _with_prompt(reply))
        )


def _rollouts(method: Method) -> int:
    if isinstance(method, Attachment):
        return _rollouts(method.host)
    return getattr(method, "rollouts", 0)


def _longest_reply(sampling: Sampling, *sources: Source) -> int:
    turn, worlds = sampling.max_new_tokens, (source.environment for source in sources)
    return max(
        (min(w.max_turns * turn, w.max_episode_tokens) if w else turn for w in worlds), default=turn
    )


def _with_prompt(reply: int) -> int:
    return reply + min(reply, LONGEST_PROMPT)


def describe_demands(recipe: Recipe) -> str:
    demands = Demands(recipe)
    lines = ["Estimates, if every reply runs to its limit. Traces and mining are not counted."]
    for key, arm in recipe.arms().items():
        if arm.schedule:
            runs, team = demands.runs(arm), arm.compute.processes * arm.compute.machines
            in_epochs = any(part.training.epochs for part in arm.schedule)
            lines.append(
                f"  {key}: {demands.sampled_tokens(arm):,} tokens of rollouts"
                + f" for {TYPICAL_PROBLEMS:,} problems" * in_epochs
                + f" in each of {runs} runs" * (runs > 1)
                + f"; about {readable(demands.training_memory(arm))} of memory"
                + f" on each of {team} devices" * (team > 1)
            )
    lines.append(
        f"  evaluation: {demands.evaluation_tokens():,} tokens for each test problem; "
        f"about {readable(demands.evaluation_memory())} of memory"
    )
    return "\n".join(lines)


WEIGHT_BYTES = 4


@dataclass(frozen=True)
class _Run:
    """One stage that trains, as far as the disk is concerned."""

    parameters: int
    trainings: list[Training]  # of its phases
    copies: int = 1  # for seeds and repeats
    keeps_best: bool = False
    has_adapter: bool = False

    @property
    def checkpoint_bytes(self) -> int:
        weights_set_aside = self.keeps_best + (len(self.trainings) > 1)
        return self.parameters * (CHECKPOINT_BYTES + WEIGHT_BYTES * weights_set_aside)

    @property
    def finished_bytes(self) -> int:
        """An adapter's state is too small to count."""
        is_kept = self.trainings[-1].decay == "none" and not self.has_adapter
        return is_kept * self.copies * self.checkpoint_bytes

    @property
    def kept_model_bytes(self) -> int:
        count = sum(
            training.in_steps(TYPICAL_PROBLEMS).steps // training.keep_every_steps
            for training in self.trainings
            if training.keep_every_steps
        )
        return WEIGHT_BYTES * self.parameters * self.copies * count


def disk_need(recipe: Recipe) -> tuple[int, int, int]:
    """Bytes for the models, for the largest run's checkpoints, and for finished runs' state."""
    sizes = {name: model.parameter_count() for name, model in recipe.models.items()}
    # Published weights are counted at full precision, which also covers the hub's own copy.
    models = WEIGHT_BYTES * sum(sizes.values())
    runs = [_Run(sizes[name], [m.warm_start]) for name, m in recipe.models.items() if m.warm_start]
    for arm in recipe.arms().values():
        size, copies = sizes[recipe.origin(arm.start)], Demands(recipe).runs(arm)
        models += WEIGHT_BYTES * size * copies
        keeps_best = arm.validation is not None and arm.validation.keep == "best"
        if trainings := [phase.training for phase in arm.expanded_phases()]:
            runs.append(_Run(size, trainings, copies, keeps_best, arm.adapter is not None))
    # One more checkpoint exists while it is being written.
    in_training = (KEPT + 1) * max((run.checkpoint_bytes for run in runs), default=0)
    finished = min(sum(run.finished_bytes for run in runs), 1e9 * recipe.checkpoints.finished_gb)
    return models + sum(run.kept_model_bytes for run in runs), in_training, int(finished)


def describe_disk_need(recipe: Recipe) -> str:
    (models, in_training, finished), free = disk_need(recipe), shutil.disk_usage(".").free
    advice = " That may not be enough." if models + in_training + finished > free else ""
    advice += " See `reflectory clean`." if advice and layout.LOCK.exists() else ""
    return (
        f"Disk: about {readable(models)} for models, and up to {readable(in_training)} more for "
        f"the checkpoints of each stage in training. Finished runs keep up to {readable(finished)} "
        f"so that they can be extended. {readable(free)} is free.{advice}"
    )


def readable(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
