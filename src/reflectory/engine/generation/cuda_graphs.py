"""Decoding on CUDA, where launching a step's kernels one by one takes longer than running them.

So a step is recorded as one CUDA graph, and replayed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from reflectory.engine.generation.decoders import Decoder, SharedPrefixDecoder, SlotCache
from reflectory.engine.model import LanguageModel
from reflectory.progress import note

DecodeFunction = Callable[[], Tensor]

SHORTEST_SPAN = 256  # of the cache that a recorded step attends to


@contextmanager
def cuda_decoding(model: LanguageModel, slots: int, longest: int) -> Iterator[Decoder]:
    with torch.cuda.device(model.device):
        decoder = StaticDecoder(model, slots, longest, GraphRecorder(model))
        yield decoder
        decoder.steps.clear()  # they refer to the decoder, and would keep its cache alive


class StaticDecoder(SharedPrefixDecoder):
    """Keeps every tensor in place and pads steps to a few shapes, so that they can be replayed."""

    def __init__(
        self,
        model: LanguageModel,
        slots: int,
        longest: int,
        record: Callable[[DecodeFunction], DecodeFunction],
    ) -> None:
        super().__init__(model, SlotCache(slots, model.device))
        self.cache.reserve(longest)
        self.record = record
        self.inputs = torch.zeros(2, slots, dtype=torch.long, device=model.device)
        self.steps: dict[tuple[int, int], DecodeFunction] = {}

    def _next_logits(self, tokens: list[int]) -> Tensor:
        rows = min(_next_power(len(tokens), 4), self.cache.slots)
        span = min(_next_power(max(*self.lengths, SHORTEST_SPAN - 1) + 1, 2), self.cache.capacity)
        # Padding rows write into free slots, which the next prompt to come there overwrites.
        padding = [0] * (rows - len(tokens))
        self.inputs[:, :rows] = torch.tensor([tokens + padding, self.lengths + padding])
        if (rows, span) not in self.steps:
            self.steps[rows, span] = self.record(partial(self._step, self.inputs[:, :rows], span))
        return self.steps[rows, span]()[: len(tokens)]


def _next_power(number: int, base: int) -> int:
    return next(power for exponent in range(64) if (power := int(base**exponent)) >= number)


class GraphRecorder:
    """Its graphs share memory, so use one's output before replaying any."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()

    def __call__(self, step: DecodeFunction) -> DecodeFunction:
        """`step` must read only tensors that stay in place, and be harmless to run twice."""
        if not self.model.can_use_cuda_graphs:
            return step
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            step()  # libraries set themselves up on first use, which cannot be recorded
        torch.cuda.current_stream().wait_stream(self.stream)
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                torch.cuda.stream(self.stream),  # a failed recording would not switch back itself
                # Other threads, such as NCCL's, may go on using CUDA meanwhile.
                torch.cuda.graph(graph, self.pool, self.stream, "thread_local"),
            ):
                output = step()
        except RuntimeError:  # the model reads a value back midway, as expert routing does
            note("This model's decoding cannot be recorded as a CUDA graph, so it runs without.")
            self.model.can_use_cuda_graphs = False
            return step

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
