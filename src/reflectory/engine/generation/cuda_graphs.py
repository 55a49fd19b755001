"""Recording a function's kernels as a CUDA graph, and replaying them."""

import warnings
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

MOST_GRAPHS = 32  # each takes a few MB of the GPU
_WAITED = "called a synchronizing CUDA operation"  # in torch's warning


class NotRecordable(Exception):
    """It says why."""


class _Graph(NamedTuple):
    kernels: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


class GraphRecorder:
    """Its graphs share memory, so use one's output before running any again."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[Hashable, _Graph] = {}

    def run(self, key: Hashable, step: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """`step(inputs)`, which must be harmless to repeat. Equal keys promise equal kernels."""
        if key not in self.graphs:
            if len(self.graphs) >= MOST_GRAPHS:
                self.forget()
            self.graphs[key] = self._record(step, inputs)
        graph = self.graphs[key]
        with torch.inference_mode():  # in case it was recorded in that mode
            graph.inputs.copy_(inputs)
        graph.kernels.replay()
        return graph.output

    def forget(self) -> None:
        """Graphs go all at once. Ending one frees cuBLAS's workspace, which the others use too."""
        torch.cuda.synchronize()
        self.graphs.clear()
        self.pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph

    def _record(self, step: Callable[[Tensor], Tensor], inputs: Tensor) -> _Graph:
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                # Each stream has its own memory. On the caller's, this copy would move the next
                # call's tensors, which would then need another graph, with another such copy.
                inputs = inputs.clone()
                try:
                    return self._capture(step, inputs)
                except torch.OutOfMemoryError:
                    pass  # the traceback holds memory, so the second try comes after this block
                # While capturing, the allocator cannot draw on the memory that it has cached.
                torch.cuda.empty_cache()
                return self._capture(step, inputs)
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    def _capture(self, step: Callable[[Tensor], Tensor], inputs: Tensor) -> _Graph:
        # A capture that CUDA aborts can leave torch's allocator broken, so a rehearsal looks for
        # the usual cause. It also lets libraries set themselves up, for which they may wait once.
        if _waits(step, inputs) and _waits(step, inputs):
            raise NotRecordable("its layers wait for values from the GPU, as expert routing does")
        kernels = torch.cuda.CUDAGraph()
        try:
            # `torch.cuda.graph` would empty the allocator's cache, which moves later tensors.
            # Other threads, such as NCCL's, may go on using CUDA meanwhile.
            with torch.inference_mode(False):  # it makes tensors that later captures write to
                kernels.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                return _Graph(kernels, inputs, step(inputs))
            finally:
                kernels.capture_end()
        except BaseException as error:
            kernels.reset()
            self.forget()
            if "CUDA error: out of memory" in str(error):  # the driver's, as it builds the graph
                raise torch.OutOfMemoryError(str(error)) from error
            if isinstance(error, RuntimeError) and not isinstance(error, torch.OutOfMemoryError):
                cause = str(error.__context__ or error).partition("\n")[0]
                raise NotRecordable(f"recording one failed ({cause})") from error
            raise


@cache
def recorder_for(device: torch.device) -> GraphRecorder:
    """One for all the models on a device, which must be the current one."""
    return GraphRecorder()


def _waits(step: Callable[[Tensor], Tensor], inputs: Tensor) -> bool:
    """Run the step, and tell whether the host had to wait for the GPU in it."""
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", f".*{_WAITED}")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step(inputs)
        finally:
            torch.cuda.set_sync_debug_mode(earlier)
    return any(_WAITED in str(one.message) for one in caught)
