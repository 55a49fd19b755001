"""How long and how hard to train. What to train on is the method's business."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.placement import Placement
from reflectory.settings import Settings
from reflectory.training.finished_runs import FINISHED_GB

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
if TYPE_CHECKING:  # a method always sees a number, because the loop turns any length into steps
    Steps = int
else:
    Steps = PositiveInt | None


class Training(Settings):
    """The length of a run, its batch size, and its optimizer and sampling settings."""

    steps: Steps = None  # type: ignore[assignment]
    """How many steps to train for. Each samples one batch of rollouts and learns from it. Give
    this, `epochs` or `flop_budget`."""
    epochs: PositiveFloat | None = None
    """How many passes to make over the problems, pairs or demonstrations that the method trains
    on, in place of `steps`. It may be a fraction, and is rounded up to whole steps."""
    flop_budget: PositiveFloat | None = None
    """End with the step that brings the run's floating-point operations to this number, such as
    2.0e+13. It covers every model that the method runs, and all of the method's phases. With
    `steps` or `epochs` as well, the run ends at whichever comes first."""
    prompts_per_step: PositiveInt = 8
    """How many prompts each step draws. The method says how many replies each prompt gets."""
    learning_rate: PositiveFloat = 1e-6
    """The peak learning rate of the AdamW optimizer. For `sft`, `heal` and a warm start, the
    default is 1e-05. An `adapter` makes either default ten times as high."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate rises linearly to its peak over this many steps."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How the learning rate falls towards zero after the warm-up. A run that decays cannot be
    extended by raising `steps`."""
    betas: tuple[Momentum, Momentum] = (0.9, 0.999)
    """AdamW's decay rates for its averages of the gradient and of its square."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay, which applies to every trained weight."""
    max_grad_norm: PositiveFloat = 1.0
    """A gradient with a larger norm is scaled down to this norm."""
    updates_per_step: PositiveInt = 1
    """How many optimizer updates each step makes, each on its own share of the prompts."""
    max_new_tokens: PositiveInt = 256
    """The most tokens in one reply or turn. A reply that is cut off earns no reward."""
    temperature: PositiveFloat = 1.0
    """The temperature for sampling, and for every model that scores the samples. There is no
    top-p, because it would bias the loss."""
    importance_cap: float = Field(default=2.0, ge=1)
    """The largest weight with which a token's loss is corrected for a sampler whose probabilities
    differ from the trainer's, as a server's do."""
    rollouts_ahead: bool = False
    """Let a server write the next step's replies while this step updates. Each step then learns
    from replies that are one step old. It needs a `backend` with GPUs of its own."""
    ignore_truncated: bool = False
    """Leave replies that were cut off out of the loss and of its denominator."""
    normalise_rewards: bool = False
    """Standardise each of a grader's several `rewards` within its group before they are summed, so
    that the weights alone decide how much each counts, whatever its range."""
    micro_batch_tokens: PositiveInt = 1024
    """The most tokens in one forward pass, where a shared prompt counts once. It limits memory
    use, and changes the update only by rounding."""
    batch_rows: PositiveInt = 64
    """How many replies are generated at the same time. Lower it to save memory."""
    token_budget: PositiveInt | None = None
    """Stop learning once the sampled tokens, the scored tokens and three times the trained tokens
    add up to this number. Prompts are not counted."""
    keep_every_steps: PositiveInt | None = None
    """Keep the model after every so many steps, in `checkpoints/step-N/` of the result. With
    `validation`, each kept model is also validated."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set only one of: steps, epochs")
        if not (self.steps or self.epochs or self.flop_budget):
            raise ValueError("say how long to train, with one of: steps, epochs, flop_budget")
        if self.flop_budget and self.token_budget:
            raise ValueError("set only one of: flop_budget, token_budget")
        if self.updates_per_step > self.prompts_per_step:
            raise ValueError("updates_per_step cannot exceed prompts_per_step")
        return self

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
            batch_rows=self.batch_rows,
        )

    def most_steps(self, problem_count: int) -> int | None:
        """If `epochs` passes over so many problems. None if only a `flop_budget` ends the run."""
        if self.steps or not self.epochs:
            return self.steps
        prompts = Fraction(str(self.epochs)) * problem_count
        return max(math.ceil(prompts / self.prompts_per_step), 1)

    def in_steps(self, problem_count: int) -> Self:
        """The same training with `steps` set. Of a `flop_budget` alone, only one step is sure."""
        return self.model_copy(update={"steps": self.most_steps(problem_count) or 1})

    def stretch(self, steps: int, parts: int = 1) -> Self:
        """Some of its steps, with their share of the warm-up, and one part of their budget."""
        share = steps / self.steps
        return self.model_copy(
            update={
                "steps": steps,
                "warmup_steps": int(self.warmup_steps * share),
                "token_budget": self.token_budget and math.ceil(self.token_budget * share / parts),
                "flop_budget": self.flop_budget and self.flop_budget * share / parts,
            }
        )

    def has_spent_budget(self, history: Sequence[Mapping[str, float]]) -> bool:
        """A trained token goes forward and backward, which is three times the work."""
        prices = {"tokens/sampled": 1, "tokens/scored": 1, "tokens/trained": 3}
        costs = (price * step.get(name, 0) for step in history for name, price in prices.items())
        return self.token_budget is not None and sum(costs) >= self.token_budget

    def learning_rate_at(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / (self.warmup_steps + 1)
        if self.decay == "none":  # without reading `steps`, so that the run can be extended
            return self.learning_rate
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        scale = 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.learning_rate * scale


def with_default_rate(training: Training, imitates: bool, has_adapter: bool = False) -> Training:
    """At the rate of a whole model's RL, imitation or an adapter would learn next to nothing."""
    if "learning_rate" in training.model_fields_set or not (imitates or has_adapter):
        return training
    return training.model_copy(update={"learning_rate": 1e-4 if imitates and has_adapter else 1e-5})


def is_last_step(training: Training, number: int) -> bool:
    """Only for checks that cannot change the weights: `schedule` does not see this read."""
    steps: int = object.__getattribute__(training, "steps")
    return number == steps - 1


class Validation(Settings):
    """Greedy evaluations on the validation problems, during training."""

    every_steps: PositiveInt | None = None
    """Validate before the first step and after every so many. The last step is always validated."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in one reply. By default, it is the same as in training."""
    keep: Literal["last", "best"] = "last"
    """Which weights become the result: those of the `last` step, or those of the step with the
    `best` validation result, by the grader's measure. On a tie, the later step wins."""


class Compute(Settings):
    """What training runs on. It changes the update only by rounding."""

    processes: int = Field(default=1, ge=1, le=64)
    """How many processes train on each machine. Use one for each GPU."""
    machines: PositiveInt = 1
    """How many machines train the model together."""
    strategy: Literal["ddp", "fsdp2"] = "ddp"
    """With `ddp`, each process holds the whole model. With `fsdp2`, the weights, gradients and
    optimizer state are sharded among the processes."""
    activation_checkpointing: bool = False
    """Compute each layer's activations again in the backward pass, which saves memory and costs
    time. TRL calls this `gradient_checkpointing`."""
    frozen_views: Placement = "with_policy"
    """Where frozen models, such as teachers and the reference model, are kept: on the policy's
    device (`with_policy`), on a second GPU for each process (`own_gpu`), on the `cpu`, or in host
    memory with each layer moved over while it runs (`offload`)."""

    @model_validator(mode="after")
    def _has_processes_to_shard_over(self) -> Self:
        if self.strategy == "fsdp2" and self.processes * self.machines == 1:
            raise ValueError("`strategy: fsdp2` needs more than one process")
        return self

    @property
    def gpus(self) -> int:
        """On each machine."""
        return self.processes * (2 if self.frozen_views == "own_gpu" else 1)


class Checkpointing(Settings):
    """When to save the state that training resumes from. Changing it reruns nothing."""

    every_steps: PositiveInt | None = None
    """Save a checkpoint after every so many steps, as well as by the clock."""
    every_minutes: PositiveFloat = 10.0
    """Save a checkpoint once this many minutes have passed since the last one."""
    finished_gb: NonNegativeFloat = FINISHED_GB
    """How many gigabytes of finished runs' state to keep, so that raising `steps` can go on from
    them. The oldest is deleted first, and 0 keeps none."""


class Logging(Settings):
    """What the console shows during training. Changing it reruns nothing."""

    every_steps: PositiveInt | None = None
    """Print the metrics after every so many steps. By default, they are printed after the first
    and the last step, and at most every ten seconds in between."""
    replies_every_steps: PositiveInt | None = None
    """Print a right and a wrong reply of the first step, and of every so many steps after it.
    MLflow gets them too. By default, no reply is printed."""
