"""How a policy's weights reach its server: through a folder, or from GPU to GPU.

The second way has run only against stand-ins for CUDA's memory handles and for NCCL.
"""

import os
import pickle
import shutil
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch
from torch import Tensor
from torch.cuda import nccl
from torch.multiprocessing.reductions import reduce_tensor

from reflectory.engine.loading.pretrained import writing_to
from reflectory.engine.model import LanguageModel
from reflectory.engine.vllm.client import Client

Tensors = dict[str, Tensor]


def export(policy: LanguageModel, folder: Path) -> None:
    """Through transformers, which knows the names that each weight has in a checkpoint."""
    shutil.rmtree(folder, ignore_errors=True)
    with writing_to(folder):
        if policy.adapter:
            policy.adapter.save_pretrained(folder, save_embedding_layers=False)
        else:
            policy.network.save_pretrained(folder, state_dict=_lowered(policy, "cpu"))


def _lowered(policy: LanguageModel, device: torch.device | str) -> Tensors:
    """Matrices in the precision of computing. Tied ones stay one tensor."""
    state: Tensors = policy.network.state_dict(keep_vars=True)
    copies = {}
    for weight in {*state.values()}:
        is_matrix = weight.ndim > 1 and weight.is_floating_point()
        copies[weight] = weight.detach().to(device, policy.dtype if is_matrix else None)
    return {name: copies[weight] for name, weight in state.items()}


class Channel(Protocol):
    name: str  # vLLM's

    def variables(self) -> dict[str, str]:
        """What the server's environment needs."""

    def open(self, client: Client, device: torch.device) -> None: ...

    def carry(self, client: Client, tensors: Tensors, described: dict[str, Any]) -> None: ...


class Direct:
    """Sends one server its weights without the disk."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self._is_open = channel, False

    def send(self, policy: LanguageModel, client: Client) -> None:
        from transformers.core_model_loading import revert_weight_conversion

        if not self._is_open:
            self.channel.open(client, policy.device)
            self._is_open = True
        named = revert_weight_conversion(policy.network, _lowered(policy, policy.device))
        # The server may read them until the update has finished, so they live as long as that.
        tensors = {name: tensor.contiguous() for name, tensor in named.items()}
        described = {
            "names": [*tensors],
            "dtype_names": [str(one.dtype).removeprefix("torch.") for one in tensors.values()],
            "shapes": [[*one.shape] for one in tensors.values()],
        }
        client.post("/start_weight_update")
        self.channel.carry(client, tensors, described)
        client.post("/finish_weight_update", {})


class Ipc:
    """For a server on the trainer's GPU, which copies from the trainer's own memory."""

    name = "ipc"

    def variables(self) -> dict[str, str]:
        # Handles travel as a pickle. Only this user can reach the server's socket.
        return {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}

    def open(self, client: Client, device: torch.device) -> None:
        self._gpu = str(torch.cuda.get_device_properties(device).uuid)
        client.post("/init_weight_transfer_engine", {"init_info": {}})

    def carry(self, client: Client, tensors: Tensors, described: dict[str, Any]) -> None:
        torch.cuda.synchronize()
        handles = [{self._gpu: reduce_tensor(tensor)[1]} for tensor in tensors.values()]
        pickled = {"ipc_handles_pickled": b64encode(pickle.dumps(handles)).decode()}
        client.post("/update_weights", {"update_info": described | pickled})


class Nccl:
    """For a server on other GPUs. The trainer is rank 0 of a group with all of its workers."""

    name = "nccl"

    def variables(self) -> dict[str, str]:
        """NCCL joins only processes that have one version of it, and vLLM brings another."""
        loaded = (mapped.path for mapped in psutil.Process().memory_maps())
        ours = next((path for path in loaded if "/libnccl.so" in path), None)
        return {"VLLM_NCCL_SO_PATH": ours} if ours else {}

    def open(self, client: Client, device: torch.device) -> None:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        size, key = 1 + client.get("/get_world_size")["world_size"], nccl.unique_id()
        self._device = device

        def join() -> None:
            self._group = [nccl.init_rank(size, key, 0)]
            nccl.all_reduce([torch.zeros(1, device=device)], comms=self._group)  # as vLLM does

        joining = {"nccl_unique_id_b64": b64encode(key).decode(), "rank_offset": 1}
        with self._meanwhile(join):
            body = {"init_info": joining | {"world_size": size}}
            client.post("/init_weight_transfer_engine", body)

    def carry(self, client: Client, tensors: Tensors, described: dict[str, Any]) -> None:
        def broadcast() -> None:
            for tensor in tensors.values():
                nccl.broadcast([tensor], comms=self._group)

        with self._meanwhile(broadcast):
            client.post("/update_weights", {"update_info": described})

    @contextmanager
    def _meanwhile(self, work: Callable[[], None]) -> Iterator[None]:
        """NCCL would wait for ever for a dead server, so it runs where it can be left behind."""

        def on_the_gpu() -> None:
            with torch.cuda.device(self._device):
                work()
                torch.cuda.synchronize()

        with ThreadPool(1) as pool:
            running = pool.apply_async(on_the_gpu)
            yield
            running.get()
