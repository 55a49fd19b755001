"""How long and how hard to train. What to train on is the method's business."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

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

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Momentum = Annotated[float, Field(ge=0, lt=1)]


class Training(Settings):
    """How long and how hard to train."""

    steps: PositiveInt
    """Batches of rollouts."""
    prompts_per_step: PositiveInt = 8
    """Prompts in each batch."""
    learning_rate: PositiveFloat = 1e-6
    """Of AdamW."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How the learning rate falls after them."""
    betas: tuple[Momentum, Momentum] = (0.9, 0.999)
    """Of AdamW."""
    weight_decay: NonNegativeFloat = 0.0
    """Of AdamW."""
    max_grad_norm: PositiveFloat = 1.0
    """A larger gradient is scaled down to it."""
    updates_per_step: PositiveInt = 1
    """Optimiser updates per batch of rollouts, each on its own share of the prompts."""
    max_new_tokens: PositiveInt = 256
    """The longest reply or turn. One that is cut off earns no reward."""
    temperature: PositiveFloat = 1.0
    """Of sampling and of every view's scores alike. There is no top-p: it would bias the loss."""
    ignore_truncated: bool = False
    """Leave replies that were cut off out of the loss and of its denominator."""
    micro_batch_tokens: PositiveInt = 1024
    """Distinct tokens in one forward pass. It bounds memory and does not change the update."""
    batch_rows: PositiveInt = 64
    """How many replies are decoded side by side."""
    token_budget: PositiveInt | None = None
    """Stop training once sampled + scored + 3 x trained tokens reach it. Prompts are free."""

    @model_validator(mode="after")
    def _has_prompts_for_each_update(self) -> Self:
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

    def stretch(self, steps: int, parts: int = 1) -> Self:
        """Some of its steps, with their share of the warm-up, and one part of their budget."""
        share = steps / self.steps
        budget = self.token_budget and math.ceil(self.token_budget * share / parts)
        warmup = int(self.warmup_steps * share)
        return self.model_copy(
            update={"steps": steps, "warmup_steps": warmup, "token_budget": budget}
        )

    def has_spent_budget(self, history: Sequence[Mapping[str, float]]) -> bool:
        """A trained token goes forward and backward, which is three times the work."""
        prices = {"tokens/sampled": 1, "tokens/scored": 1, "tokens/trained": 3}
        costs = (price * step.get(name, 0) for step in history for name, price in prices.items())
        return self.token_budget is not None and sum(costs) >= self.token_budget

    def learning_rate_at(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / (self.warmup_steps + 1)
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        scale = {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * scale[self.decay]


class Validation(Settings):
    """Greedy runs over the validation problems, during training."""

    every_steps: PositiveInt | None = None
    """Steps between two runs. The last step always has one."""
    max_new_tokens: PositiveInt | None = None
    """The longest reply. By default, that of training."""
    keep: Literal["last", "best"] = "last"
    """`best` keeps the weights with the highest validation accuracy; the later on a tie."""


class Compute(Settings):
    """What training runs on. It changes the update only by rounding."""

    processes: int = Field(default=1, ge=1, le=64)
    """On each machine: one per GPU."""
    machines: PositiveInt = 1
    """How many take part."""
    strategy: Literal["ddp", "fsdp2"] = "ddp"
    """`ddp` keeps the whole model in each process, and `fsdp2` shards it."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    frozen_views: Placement = "with_policy"
    """Where teachers and the frozen start are kept."""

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
    """When to save unfinished training. Changing it reruns nothing."""

    every_steps: PositiveInt | None = None
    """Save after so many steps."""
    every_minutes: PositiveFloat = 10.0
    """Save after so many minutes."""
