"""Linear layers prepared for decoding, where they see few rows and weights that do not change."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

USUAL_ROWS = 32


def plain_linears(network: nn.Module) -> list[nn.Linear]:
    # One with a `forward` of its own is offloaded, and has no weights at hand.
    return [m for m in network.modules() if type(m) is nn.Linear and "forward" not in vars(m)]


@contextmanager
def replacing_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            del vars(module)["forward"]
            if own:
                vars(module)["forward"] = own


def prepared_for_decoding(network: nn.Module, dtype: torch.dtype) -> AbstractContextManager[None]:
    return replacing_forwards({m: _prepared(m, dtype) for m in plain_linears(network)})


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
