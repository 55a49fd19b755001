"""Linear layers prepared for decoding, where they see few rows and weights that do not change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

USUAL_ROWS = 32


@contextmanager
def prepared_for_decoding(network: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    # A layer with a `forward` of its own is offloaded, and has no weights to prepare.
    linears = [m for m in network.modules() if type(m) is nn.Linear and "forward" not in vars(m)]
    for linear in linears:
        linear.forward = _prepared(linear, dtype)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        for linear in linears:
            del linear.forward


def _prepared(linear: nn.Linear, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    weight = linear.weight.detach().to(dtype)  # autocast would convert it for every token
    if weight.is_cpu and dtype == torch.float32:
        # A CPU's matrix product repacks the weight on every call, which for few rows takes longer
        # than multiplying. Not every build of torch has oneDNN.
        with suppress(AttributeError, RuntimeError):
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
            multiply = torch.ops.mkldnn._linear_pointwise.default
            return lambda rows: multiply(rows, packed, linear.bias, "none", [], "")
    return partial(nn.functional.linear, weight=weight, bias=linear.bias)
