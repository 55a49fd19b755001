"""The server's end of stand-ins for CUDA's memory handles and for NCCL."""

from multiprocessing.connection import Client

import torch
from vllm.distributed.weight_transfer import ipc_engine, nccl_common


class Group:
    def __init__(self, key, rank, world_size, device):
        assert (len(key), rank, world_size) == (128, 1, 2)
        self.link = Client(key.rstrip(b"\0").decode())
        assert len(self.link.recv_bytes()) == 4  # the one number that a new group sums

    def broadcast(self, tensor, src, stream):
        tensor.copy_(torch.frombuffer(self.link.recv_bytes(), dtype=tensor.dtype).view_as(tensor))

    def destroy(self):
        self.link.close()


def stand_in():
    nccl_common.uid_init_process_group = Group
    ipc_engine.rebuild_cuda_tensor = lambda numbers, *_: torch.tensor(numbers)
    torch.cuda.get_device_properties = lambda index: type("Gpu", (), {"uuid": "one"})
    for name in ("current_device_index", "current_stream", "empty_cache", "synchronize"):
        setattr(torch.accelerator, name, lambda *_: None)
