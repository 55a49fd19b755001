"""Replaying a decoding step as one CUDA graph. Launching its kernels one by one takes longer than
running them."""

from collections.abc import Callable

import torch
from torch import Tensor

from reflectory.engine.model import LanguageModel
from reflectory.progress import note

DecodeFunction = Callable[[], Tensor]


class GraphRecorder:
    """Its graphs share memory, so use one's output before replaying any."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()

    def __call__(self, step: DecodeFunction) -> DecodeFunction:
        """`step` must read only tensors that stay in place, and be harmless to run twice."""
        if not self.model.can_be_recorded:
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
            self.model.can_be_recorded = False
            return step

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
