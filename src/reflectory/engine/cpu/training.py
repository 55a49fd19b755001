"""Training faster on a CPU, where arithmetic is scarcer than memory.

Until the weights change, training's forward pass would repeat what sampling has just computed. So
each layer's output is kept, and the forward pass looks it up. The backward pass then runs one
layer at a time, on as many kept matrix products as there was room for.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reflectory.engine.attention.backends import TreeAttention
from reflectory.engine.attention.prefix_tree import Indices, PrefixTree
from reflectory.engine.cpu.products import product
from reflectory.engine.model import LanguageModel, plain_linears, replacing_forwards
from reflectory.engine.model_input import ModelInput

MAX_BYTES = 1_600_000_000
NOT_KEPT = -1


class CpuShortcuts:
    """All that a learner needs of this file. Unless it trains in float32 on a CPU, it is idle."""

    def __init__(self, model: LanguageModel, enabled: bool = True) -> None:
        self.model = model
        self.enabled = enabled and model.device.type == "cpu" and model.dtype == torch.float32

    @contextmanager
    def reusing_activations(self) -> Iterator[None]:
        """Around a step, from sampling to the last update."""
        model = self.model
        if self.enabled:
            width = model.config.hidden_size
            model.activation_cache = ActivationCache(model.layers(), width, self._memory)
        try:
            yield
        finally:
            self.forget_activations()

    def forget_activations(self) -> None:
        """Call it when the weights change."""
        self.model.activation_cache = None

    def adding_gradients_in_place(self) -> AbstractContextManager[None]:
        """Autograd makes each pass's gradient apart and then adds it, which takes as long again."""
        network = self.model.network

        def forward(linear: nn.Linear, input: Tensor) -> Any:
            given = input, linear.weight, linear.bias
            return _Product.apply(*given, partial(product, *given))

        def embed(table: nn.Embedding, input: Tensor) -> Tensor:
            # Only the rows that were read are added, if there is a gradient to add them to.
            is_tied = table.weight is getattr(network.get_output_embeddings(), "weight", None)
            is_sparse = is_tied or table.weight.grad is not None
            return nn.functional.embedding(input, table.weight, table.padding_idx, sparse=is_sparse)

        if not self.enabled:
            return nullcontext()
        forwards: dict[nn.Module, Callable[[Tensor], Any]] = {
            linear: partial(forward, linear) for linear in plain_linears(network)
        }
        if type(table := network.get_input_embeddings()) is nn.Embedding:
            forwards[table] = partial(embed, table)
        return replacing_forwards(forwards)

    @cached_property
    def _memory(self) -> Tensor:
        """Every step reuses it. Only the pages that get written are taken from the system."""
        return torch.from_numpy(np.empty(MAX_BYTES // 4, np.float32))  # numpy asks for huge pages


class ActivationCache:
    """The outputs of a trunk's layers and linear maps, one row for each token that it has read."""

    def __init__(self, layers: Sequence[nn.Module], width: int, memory: Tensor) -> None:
        self.layers, self.memory = layers, memory
        # For each number kept, a wider input saves more arithmetic. LoRA's rank saves next to none.
        linears = sorted(plain_linears(nn.ModuleList(layers)), key=lambda m: -m.in_features)
        linears = [linear for linear in linears if 4 * linear.in_features >= width]
        self.widths = dict.fromkeys(layers, width) | {m: m.out_features for m in linears}
        self.outputs: dict[nn.Module, Tensor] = {}  # each [room, its width]
        self.rows_of: dict[tuple[int, ...], Sequence[int]] = {}  # by a sequence's ids
        self.room = self.length = self._expected = 0
        self._written: Counter[nn.Module] = Counter()

    @contextmanager
    def recording(self, most_tokens: int) -> Iterator[None]:
        """The first sampling decides the room. Tokens beyond it are computed again."""
        if not self.room:
            self.room, free = most_tokens, self.memory
            for module, width in self.widths.items():
                if (size := most_tokens * width) <= len(free):
                    self.outputs[module], free = free[:size].view(most_tokens, width), free[size:]
        with replacing_forwards({m: partial(self._record, m, m.forward) for m in self.outputs}):
            yield

    def next_rows(self, tokens: int) -> Indices:
        """Announce a forward pass over this many tokens, and say where each will be kept."""
        self._expected = tokens if self.length + tokens <= self.room else 0
        self.length += self._expected
        return np.arange(-tokens, 0) + self.length if self._expected else np.full(tokens, NOT_KEPT)

    def _record(self, module: nn.Module, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        output, kept = run(*given, **named), self.outputs[module]
        # An expert sees only its share of the tokens.
        if isinstance(output, Tensor) and output.shape == (1, self._expected, kept.shape[1]):
            kept[self.length - self._expected : self.length] = output[0]
            self._written[module] += self._expected
        return output

    def _is_whole(self, module: nn.Module) -> bool:
        return self._written[module] == self.length > 0

    def _covers(self, inputs: Sequence[ModelInput]) -> bool:
        """Whether a forward pass over these is all looked up, and so holds next to no memory."""
        rows = (self.rows_of.get(one.ids, [NOT_KEPT]) for one in inputs)
        whole = bool(self.layers) and all(map(self._is_whole, self.layers))
        return whole and all(NOT_KEPT not in found for found in rows)

    @contextmanager
    def replaying(self, inputs: Sequence[ModelInput], tree: PrefixTree) -> Iterator[None]:
        """Around a forward pass over the tree of these inputs."""
        found = np.full(len(tree.tokens), NOT_KEPT)
        for one, path in zip(inputs, tree.paths, strict=True):
            found[path] = np.maximum(found[path], self.rows_of.get(one.ids, NOT_KEPT))
        rows, missing = map(torch.from_numpy, (found.clip(0), np.flatnonzero(found == NOT_KEPT)))
        forwards: dict[nn.Module, Callable[..., Any]] = {
            module: partial(self._product, module, rows, missing)
            for module in self.outputs
            if isinstance(module, nn.Linear) and self._is_whole(module) and len(missing) < len(rows)
        }
        for layer in self.layers if self._covers(inputs) else ():
            inner = {module: forwards[module] for module in layer.modules() if module in forwards}
            forwards[layer] = partial(self._layer, layer, layer.forward, inner, rows)
        with replacing_forwards(forwards):
            yield

    def _rows(self, module: nn.Module, rows: Tensor) -> Tensor:
        return self.outputs[module].index_select(0, rows)[None]

    def _product(self, linear: nn.Linear, rows: Tensor, missing: Tensor, input: Tensor) -> Any:
        def look_up() -> Tensor:
            output = self._rows(linear, rows)
            if len(missing):
                output[:, missing] = product(input[:, missing], linear.weight, linear.bias)
            return output

        return _Product.apply(input, linear.weight, linear.bias, look_up)

    def _layer(
        self,
        layer: nn.Module,
        forward: Callable[..., Tensor],
        products: dict[nn.Module, Callable[..., Any]],
        rows: Tensor,
        *given: Any,
        **named: Any,
    ) -> Any:
        if not given or not all(map(_is_constant, [*given[1:], *named.values()])):
            return forward(*given, **named)  # it shares more with other layers than its input

        def run(input: Tensor) -> Tensor:
            with replacing_forwards(products):
                return forward(input, *given[1:], **named)

        weights = [weight for weight in layer.parameters() if weight.requires_grad]
        return _KnownLayer.apply(partial(self._rows, layer, rows), run, given[0], *weights)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, Tensor):
        return not value.requires_grad
    return isinstance(value, int | TreeAttention | None)


class _KnownLayer(torch.autograd.Function):
    """A layer whose output was looked up. It runs only when its gradient is due."""

    @staticmethod
    def forward(
        context: Any,
        look_up: Callable[[], Tensor],
        run: Callable[[Tensor], Tensor],
        input: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        context.run, context.weights = run, weights
        context.save_for_backward(input)
        return look_up().detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = context.run(input.view_as(input))  # module hooks cannot take a leaf here
        wanted = input, *context.weights
        return None, None, *torch.autograd.grad(output, wanted, gradient, allow_unused=True)


class _Product(torch.autograd.Function):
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
        return output().detach()  # not as a view, which a model could not change in place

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
        return product(gradient, weight.T) if for_input else None, of_weight, of_bias, None
