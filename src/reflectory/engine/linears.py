"""Linear layers prepared for decoding, where they see few rows and weights that do not change."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

FEW_ROWS = 192


@contextmanager
def prepared_for_decoding(network: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    # A layer with a `forward` of its own is offloaded, and has no weights to prepare.
    linears = [m for m in network.modules() if type(m) is nn.Linear and "forward" not in vars(m)]
    for linear in linears:
        weight = linear.weight.detach().to(dtype)  # autocast would convert it for every token
        multiply = _for_few_rows if weight.is_cpu else nn.functional.linear
        linear.forward = partial(multiply, weight=weight, bias=linear.bias)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for linear in linears:
            del linear.forward


def _for_few_rows(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # On a CPU, `x @ W.T` repacks W on every call, which outweighs the product for few rows.
    rows = input.reshape(-1, weight.shape[1])
    if len(rows) > FEW_ROWS:
        return nn.functional.linear(input, weight, bias)
    output = (weight @ rows.T).T.contiguous().view(*input.shape[:-1], -1)
    return output if bias is None else output.add_(bias)
