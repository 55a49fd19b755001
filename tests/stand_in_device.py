"""A stand-in for a CUDA device, so that CUDA's branches of the code run without a GPU.

Tensors stay on the CPU, but those that were put on "cuda" say that they are there. The stand-in
refuses what CUDA refuses, and counts each time that the host would wait for the device. A graph
replays the recorded operations on whatever lies at the recorded addresses, as a real one does.
Real kernels, streams, CUDA's autocast rules, NCCL and speed are not covered.
"""

import math
import os
import sys
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from reflectory.engine.generation.cuda_graphs import recorder_for

GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="stand-in",
    major=9,
    minor=0,
    total_memory=85 * 10**9,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)
MORE_THAN_FITS = 2**40  # elements: `torch.empty` of so many runs out of memory, as on any GPU
READS = {"item", "tolist", "equal", "__bool__", "__int__", "__float__", "__index__"}
SHAPED_BY_VALUES = {"nonzero", "unique", "bincount", "masked_select"}
MAY_MIX_DEVICES = {"copy_", "backward", "_has_compatible_shallow_copy_type"}

_on_gpu = WeakSet()  # of storages
_addresses, _at_address = WeakKeyDictionary(), WeakValueDictionary()


def tensors_in(values):
    if isinstance(values, dict):
        values = list(values.values())
    if isinstance(values, tuple | list):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_on_gpu(value):
    with torch._C.DisableTorchFunction():
        has_storage = isinstance(value, Tensor) and torch._C._has_storage(value)
        return has_storage and value.untyped_storage() in _on_gpu


def put_on_gpu(values):
    _on_gpu.update(map(storage_of, tensors_in(values)))
    return values


def names_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def address_of(storage):
    """Like a caching allocator, it gives the first free block of the right size."""
    if storage not in _addresses:
        blocks = (storage.nbytes() * 2**20 + n for n in count())
        _addresses[storage] = next(block for block in blocks if block not in _at_address)
        _at_address[_addresses[storage]] = storage
    return _addresses[storage]


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = Counter()  # by the place in the library, and the cause
        self.recordings = self.replays = 0
        self.capturing = None  # the graph
        self.sync_debug_mode = 0

    def wait(self, cause):
        if self.capturing:
            self.capturing.is_broken = True
            raise RuntimeError(f"CUDA error: {cause} is not permitted when stream is capturing")
        if self.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals.get("__name__", "").startswith("reflectory."):
            frame = frame.f_back
        self.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {cause}"] += 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        with self.capturing or nullcontext():
            return self.call(function, args, kwargs or {})

    def call(self, function, args, kwargs):
        name = getattr(function, "__name__", "")
        if name == "__get__" and is_on_gpu(args[0]):
            pretended = {"device": GPU, "is_cuda": True, "is_cpu": False}
            attribute = getattr(function.__self__, "__name__", "")
            return pretended[attribute] if attribute in pretended else put_on_gpu(function(*args))
        if name in ("__get__", "__set__", "_parse_to"):
            return function(*args, **kwargs)
        if name == "data_ptr" and is_on_gpu(args[0]):
            return address_of(storage_of(args[0])) * 2**32 + args[0].storage_offset()
        if name in ("to", "cpu", "cuda"):
            return self.move(name, args, kwargs)
        given = tensors_in((args, kwargs))
        is_there = any(map(is_on_gpu, given))
        if kwargs.get("device") is not None:
            return self.make(name, function, args, kwargs, is_there)
        if is_there:
            self.check(name, args, kwargs, [t for t in given if not is_on_gpu(t) and t.dim()])
        if is_there and name == "histc":  # only CUDA's takes integers, as expert routing gives
            return put_on_gpu(function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype))
        result = function(*args, **kwargs)
        return put_on_gpu(result) if is_there and name not in MAY_MIX_DEVICES else result

    def make(self, name, function, args, kwargs, from_gpu):
        if not names_gpu(kwargs["device"]):
            return function(*args, **kwargs)
        if name == "empty" and math.prod(tree_leaves(args)) >= MORE_THAN_FITS:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        made = function(*args, **kwargs | {"device": "cpu"})
        if name in ("tensor", "as_tensor") and not from_gpu:
            self.wait("an upload")
            made = made.clone()
        return put_on_gpu(made)

    def move(self, name, args, kwargs):
        tensor = args[0]
        to_gpu, dtype = {"cpu": False, "cuda": True}.get(name, is_on_gpu(tensor)), tensor.dtype
        for wish in (*args[1:], *kwargs.values()):
            if isinstance(wish, Tensor):
                to_gpu, dtype = is_on_gpu(wish), wish.dtype
            elif isinstance(wish, str | torch.device):
                to_gpu = names_gpu(wish)
            elif isinstance(wish, torch.dtype):
                dtype = wish
        moves = to_gpu != is_on_gpu(tensor)
        if moves and (self.capturing or not (to_gpu and kwargs.get("non_blocking"))):
            self.wait("an upload" if to_gpu else "a download")
        layout = kwargs.get("memory_format", torch.preserve_format)
        moved = tensor.to(dtype, copy=moves or kwargs.get("copy", False), memory_format=layout)
        return put_on_gpu(moved) if to_gpu else moved

    def check(self, name, args, kwargs, on_host):
        """A call with some tensor on the GPU. Tensors of one number may be anywhere."""
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if name in ("__getitem__", "__setitem__"):
            self.check_indexing(*args)
        elif name in READS | SHAPED_BY_VALUES:
            self.wait(name)
        elif name == "new_tensor" or (name == "copy_" and on_host):
            self.wait("a copy")
        elif on_host and name not in MAY_MIX_DEVICES:
            raise RuntimeError(f"{name} expected all tensors to be on the same device")

    def check_indexing(self, tensor, index, values=None):
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [p for p in parts if isinstance(p, list) or (isinstance(p, Tensor) and p.dim())]
        for array in arrays:
            if is_on_gpu(array) and not is_on_gpu(tensor):
                raise RuntimeError("indices should be on the same device as the indexed tensor")
            if not is_on_gpu(array):
                self.wait("an upload of indices")
            elif array.dtype == torch.bool:
                self.wait("a boolean mask")
        if isinstance(values, Tensor) and is_on_gpu(values) != is_on_gpu(tensor):
            if values.dim() and arrays:
                raise RuntimeError("index_put expected all tensors to be on the same device")
            self.wait("a copy")


@dataclass
class Pointer:
    """What a graph knows of a tensor that was made outside it."""

    address: int
    dtype: torch.dtype
    view: tuple  # offset, shape and strides


class Graph(TorchDispatchMode):
    """`torch.cuda.CUDAGraph`"""

    device = None  # the stand-in, while there is one

    def __init__(self):
        super().__init__()
        self.is_broken = False
        self.reset()

    def reset(self):
        self.operations, self.own_memory = [], set()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.device.capturing = self
        self.device.recordings += 1

    def capture_end(self):
        self.device.capturing = None
        if self.is_broken:
            raise RuntimeError("CUDA error: operation failed due to an error during capture")

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        read = {storage_of(tensor) for tensor in tensors_in((args, kwargs))}
        made = {n: t for n, t in enumerate(tensors_in(result)) if storage_of(t) not in read}
        self.own_memory |= set(map(storage_of, made.values()))
        if made or function._schema.is_mutable:
            given = tree_map_only(Tensor, self.remembered, (args, kwargs or {}))
            self.operations.append((function, given, made))
        return result

    def remembered(self, tensor):
        if (storage := storage_of(tensor)) in self.own_memory:
            return tensor
        if storage not in _on_gpu:
            return tensor.clone()  # a number on the host is fixed when it is recorded
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return Pointer(address_of(storage), tensor.dtype, view)

    def replay(self):
        def found(pointer):
            if pointer.address not in _at_address:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            return torch.empty(0, dtype=pointer.dtype).set_(
                _at_address[pointer.address], *pointer.view
            )

        self.device.replays += 1
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for function, given, made in self.operations:
                args, kwargs = tree_map_only(Pointer, found, given)
                results = tensors_in(function(*args, **kwargs))
                for place, tensor in made.items():
                    tensor.copy_(results[place])


def _attention(query, key, value, query_bounds, key_bounds, key_counts, is_causal, options):
    """FlashAttention's variable-length call: each run of queries ends where its keys end."""
    left, right = (options.get(f"window_size_{side}") for side in ("left", "right"))
    left, right = -1 if left is None else left, 0 if is_causal else -1 if right is None else right
    outputs, sharing = [], query.shape[1] // key.shape[1]
    runs = query.split(query_bounds.diff().tolist())
    for run, start, length in zip(runs, key_bounds.tolist(), key_counts.tolist(), strict=False):
        k, v = (t[start : start + length].repeat_interleave(sharing, 1) for t in (key, value))
        age = torch.arange(length - len(run), length)[:, None] - torch.arange(length)
        visible = ((age >= -right) | (right < 0)) & ((age <= left) | (left < 0))
        scores = torch.einsum("qhd,khd->hqk", run, k) * (
            options.get("scale") or run.shape[2] ** -0.5
        )
        outputs.append(
            torch.einsum("hqk,khd->qhd", scores.where(visible, -math.inf).softmax(-1), v)
        )
    return torch.cat(outputs)


def flash_forward(query, key, value, queries, keys, most_queries, most_keys, *flags, **options):
    """With the real kernel's demands, except that it also takes float32, for exact tests."""
    counts = keys.diff() if options.get("seqused_k") is None else options["seqused_k"]
    assert query.dtype == key.dtype == value.dtype and key.shape == value.shape
    assert all(t.dim() == 3 and t.stride(-1) == 1 for t in (query, key, value))
    assert query.shape[2] % 8 == 0 and query.shape[2] <= 256
    assert all(t.dtype == torch.int32 and t.is_contiguous() for t in (queries, keys, counts))
    assert len(queries) == len(keys) == len(counts) + 1
    assert queries.diff().max() <= most_queries and counts.max() <= most_keys
    assert (counts <= keys.diff()).all() and keys[-1] <= len(key)
    with torch.autocast("cpu", enabled=False):
        given = (tensor.float() for tensor in (query, key, value))
        output = _attention(*given, queries, keys, counts, flags[1], options)
    unread = torch.zeros(query.shape[1], len(query)), *(torch.zeros(2) for _ in range(3))
    return output.to(query.dtype).contiguous(), *unread


def flash_backward(gradient, query, key, value, _, __, queries, keys, *others, **options):
    # A kernel runs below autograd, which has to be let back in.
    allowed = torch._C._dispatch_tls_local_include_set(), torch._C.DispatchKeySet("AutocastCPU")
    with torch._C._ForceDispatchKeyGuard(*allowed), torch.enable_grad():
        given = [tensor.detach().float().requires_grad_() for tensor in (query, key, value)]
        output = _attention(*given, queries, keys, keys.diff(), others[3], options)
        found = torch.autograd.grad(output, given, gradient.float())
    return tuple(part.to(query.dtype) for part in found)


@contextmanager
def flash_on_cpu():
    """Gives torch's own `varlen_attn` a kernel to call."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        yield


class Stream:
    def wait_stream(self, other):
        pass  # all work is done at once


class Autocast(torch.autocast):
    def __init__(self, device_type, *others, **options):
        super().__init__("cpu", *others, **options)


@contextmanager
def standing_in():
    """Within it, models load onto the stand-in. It yields the `StandIn`, which has the counts."""
    device, stream = StandIn(), Stream()
    cuda = {
        "CUDAGraph": Graph,
        "Stream": Stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "device": nullcontext,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: bool(device.capturing),
        "get_sync_debug_mode": lambda: device.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(device, "sync_debug_mode", mode),
        "synchronize": lambda *_: device.wait("synchronize"),
        "empty_cache": lambda: None,
        "is_bf16_supported": lambda *_, **__: True,
        "get_device_capability": lambda *_: (H100.major, H100.minor),
        "get_device_name": lambda *_: H100.name,
        "get_device_properties": lambda *_: H100,
    }
    is_autocasting = torch.is_autocast_enabled
    recorder_for.cache_clear()
    try:
        with (
            patch.dict(os.environ, REFLECTORY_DEVICE=str(GPU)),
            patch.object(torch, "autocast", Autocast),
            patch.object(torch, "is_autocast_enabled", lambda *_: is_autocasting("cpu")),
            patch.object(Graph, "device", device),
            patch.multiple(torch.cuda, **cuda),
            flash_on_cpu(),
            device,
        ):
            yield device
    finally:
        recorder_for.cache_clear()
