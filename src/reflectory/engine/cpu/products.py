"""Matrix products by whichever of torch's two libraries, MKL or oneDNN, suits the processor."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from reflectory.engine.cpu.allocation import allocating_apart
from reflectory.engine.model import LanguageModel, plain_linears, replacing_forwards

USUAL_ROWS = 32  # that packed weights are laid out for
# Linear layers of one module that usually read the same input
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
LARGE_WEIGHT = 2**16  # oneDNN compiles a kernel for each shape, which a smaller one would not repay


@cache
def _is_made_by(maker: str) -> bool:
    return maker in torch.cpu.get_capabilities().get("cpu_name", "")


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`nn.functional.linear` in float32, without a gradient. On AMD's, MKL takes a sixth longer."""
    is_large = weight.numel() >= LARGE_WEIGHT and rows.numel()
    if is_large and _is_made_by("AMD") and torch.backends.mkldnn.is_available():
        return _by_onednn(rows, weight, bias)
    return nn.functional.linear(rows, weight, bias)


def fast_products(model: LanguageModel) -> AbstractContextManager[None]:
    """Around forward passes that need no gradient."""
    if model.device.type != "cpu" or model.dtype != torch.float32:
        return nullcontext()
    linears = plain_linears(model.network)
    return replacing_forwards({m: partial(product, weight=m.weight, bias=m.bias) for m in linears})


def packed_weights(network: nn.Module, dtype: torch.dtype) -> AbstractContextManager[None]:
    """A matrix product repacks its weight on every call, which for few rows takes most of it."""
    linears = plain_linears(network)
    plain = set(linears)
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    # MKL reserves 10 MB more for each matrix than it uses, so it fits in no gap that was kept.
    with allocating_apart(give_back=_is_made_by("Intel")):
        for module, names in itertools.product(network.modules(), SIBLINGS):
            siblings: list[Any] = [module._modules.get(name) for name in names]
            if plain.issuperset(siblings) and _Fused.fits(siblings):
                fused = _Fused(siblings, dtype)
                forwards |= {m: partial(fused.output, index) for index, m in enumerate(siblings)}
        forwards |= {m: _packed(m.weight, m.bias, dtype) for m in linears if m not in forwards}
    return replacing_forwards(forwards)


class _Fused:
    """Several linear layers as one product, since each call has a cost of its own."""

    def __init__(self, linears: Sequence[nn.Linear], dtype: torch.dtype) -> None:
        biases: list[Tensor] = [linear.bias for linear in linears if linear.bias is not None]
        weight = torch.cat([linear.weight for linear in linears])
        self.multiply = _packed(weight, torch.cat(biases) if biases else None, dtype)
        self.widths = [linear.out_features for linear in linears]
        self.rows: Tensor | None = None
        self.outputs: dict[int, Tensor] = {}  # for those rows, and not yet asked for

    @staticmethod
    def fits(linears: Sequence[nn.Linear]) -> bool:
        """Where nothing packs them, joined weights would be a copy that is otherwise not made."""
        kinds = {(linear.in_features, linear.bias is None) for linear in linears}
        return len(kinds) == 1 and torch.backends.mkldnn.is_available()

    def output(self, index: int, rows: Tensor) -> Tensor:
        if rows is not self.rows or index not in self.outputs:
            parts = torch.ops.aten.split_with_sizes_copy.default(
                self.multiply(rows), self.widths, -1
            )
            self.outputs = dict(enumerate(parts))
        self.rows = rows if len(self.outputs) > 1 else None
        return self.outputs.pop(index)


def _packed(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    # MKL's packed product takes a fifth less time than oneDNN's on Intel's, and more on AMD's.
    by_mkl = [_packed_by_mkl] if dtype == torch.float32 and _is_made_by("Intel") else []
    weight, bias = weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
    for pack in (*by_mkl, _packed_by_onednn):
        # Not every build of torch has them, and not every processor has bfloat16.
        with suppress(AttributeError, RuntimeError):
            return pack(weight, bias)
    return partial(nn.functional.linear, weight=weight, bias=bias)


def _by_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return output


def _packed_by_onednn(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
    if weight.dtype == torch.float32:
        return partial(_by_onednn, weight=packed, bias=bias)
    return lambda rows: _by_onednn(rows.to(packed.dtype), packed, bias)  # autocast would miss it


def _packed_by_mkl(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, USUAL_ROWS)
    multiply = torch.ops.mkl._mkl_linear.default
    shaped = weight.new_empty(()).expand_as(weight)  # only its shape is read
    # The last argument is how many rows the packing suits. A test holds that it suits any number.
    return lambda rows: multiply(rows, packed, shaped, bias, rows.shape[:-1].numel())
