"""Forward passes over many sequences, in micro-batches, that keep only some positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from reflectory.engine.attention.prefix_tree import cut_by_tokens
from reflectory.engine.cpu.products import fast_products
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput
from reflectory.engine.out_of_memory import shrinking_micro_batches
from reflectory.engine.spending import Size, pass_flops
from reflectory.engine.trajectory import Trajectory


@dataclass(frozen=True)
class ForwardInput:
    """What a model reads, and the positions whose outputs predict the trained tokens."""

    input: ModelInput
    logit_positions: list[int]

    @classmethod
    def as_written(cls, trajectory: Trajectory) -> "ForwardInput":
        read = trajectory.model_input.prefix(len(trajectory.tokens) - 1)
        return cls(read, [p - 1 for p in trajectory.trained_positions])

    @classmethod
    def dummy(cls, positions: int) -> "ForwardInput":
        """Gives so many hidden states, which mean nothing, for the cost of one token."""
        return cls(ModelInput((0,)), [0] * positions)

    @property
    def is_dummy(self) -> bool:
        return self.input.ids == (0,)


def flops_of(size: Size, inputs: Sequence[ForwardInput]) -> int:
    """Give it the inputs of all processes, since they may share a prefix."""
    real = [one for one in inputs if not one.is_dummy]
    predicted = sum(len(one.logit_positions) for one in real)
    return pass_flops(size, [one.input for one in real], predicted)


def micro_batches(
    model: LanguageModel, inputs: Sequence[ForwardInput], budget: int
) -> list[list[int]]:
    """The indices of the inputs in each."""
    read = [one.input for one in inputs]
    return cut_by_tokens(read, budget, model.shares_prefixes and not model.needs_plain_path(read))


def forward_hidden(model: LanguageModel, inputs: Sequence[ForwardInput]) -> Tensor:
    """[each input's logit positions in turn, hidden size], in one forward pass."""
    positions = [one.logit_positions for one in inputs]
    return model.hidden_states([one.input for one in inputs], positions)


def all_hidden(model: LanguageModel, inputs: Sequence[ForwardInput], budget: int) -> Tensor:
    """As `forward_hidden`, but in micro-batches."""
    return torch.cat(of_each_input(model, inputs, budget, lambda hidden, _: hidden))


def of_each_input(
    model: LanguageModel,
    inputs: Sequence[ForwardInput],
    budget: int,
    compute: Callable[[Tensor, Sequence[int]], Tensor],
) -> list[Tensor]:
    """`compute` takes a micro-batch's hidden states and indices, and keeps a row for each state."""

    def run(tokens: int) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        for chosen in micro_batches(model, inputs, tokens):
            read = [inputs[index] for index in chosen]
            found = compute(forward_hidden(model, read), chosen)
            counts = [len(one.logit_positions) for one in read]
            results.update(zip(chosen, found.split(counts), strict=True))
        return [results[index] for index in range(len(inputs))]

    with fast_products(model):
        return shrinking_micro_batches(model, budget, run)
