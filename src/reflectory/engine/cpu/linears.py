"""Faster ways to run a model's linear layers, for decoding and for training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from reflectory.engine.cpu.allocation import allocating_sparse_buffers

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
    # MKL reserves 10 MB more for each matrix than it uses.
    with allocating_sparse_buffers() if _is_intel() else nullcontext():
        return replacing_forwards({m: _prepared(m, dtype) for m in plain_linears(network)})


@cache
def _is_intel() -> bool:
    """MKL's packed product takes a fifth less time than oneDNN's on Intel's, and more on AMD's."""
    return "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def _prepared(linear: nn.Linear, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    weight = linear.weight.detach().to(dtype)  # autocast would convert it for every token
    if weight.is_cpu and dtype == torch.float32:
        # A CPU's matrix product repacks the weight on every call, which for few rows takes longer
        # than multiplying.
        for pack in (_packed_by_mkl, _packed_by_onednn) if _is_intel() else (_packed_by_onednn,):
            with suppress(AttributeError, RuntimeError):  # not every build of torch has them
                return pack(weight, linear.bias)
    return partial(nn.functional.linear, weight=weight, bias=linear.bias)


def _packed_by_onednn(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: multiply(rows, packed, bias, "none", [], "")


def _packed_by_mkl(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, USUAL_ROWS)
    multiply = torch.ops.mkl._mkl_linear.default
    # The last argument is how many rows the packing suits. A test holds that it suits any number.
    return lambda rows: multiply(rows, packed, weight, bias, rows.shape[:-1].numel())


def adding_gradients_in_place(network: nn.Module) -> AbstractContextManager[None]:
    """Autograd makes each pass's gradient apart and then adds it, which on a CPU takes as long."""

    def forward(linear: nn.Linear, input: Tensor) -> Any:
        given = input, linear.weight, linear.bias
        return Product.apply(*given, partial(nn.functional.linear, *given))

    return replacing_forwards({m: partial(forward, m) for m in plain_linears(network)})


class Product(torch.autograd.Function):
    """A linear layer's backward pass, for an output that may have been looked up."""

    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        output: Callable[[], Tensor],
    ) -> Tensor:
        context.weight = weight
        context.save_for_backward(input if weight.requires_grad else None)
        return output()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [input], weight = context.saved_tensors, context.weight
        for_input, for_weight, for_bias, _ = context.needs_input_grad
        rows, of_weight = gradient.flatten(0, -2), None  # [tokens, width]
        if for_weight and weight.is_leaf and weight.grad is not None:
            weight.grad.addmm_(rows.T, input.flatten(0, -2))
        elif for_weight:
            of_weight = rows.T @ input.flatten(0, -2)
        of_bias = rows.sum(0) if for_bias else None
        return gradient @ weight if for_input else None, of_weight, of_bias, None
