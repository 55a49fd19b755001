"""Sending values to a device."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, it does not wait for a GPU to fall idle.

    CUDA has read unpinned memory by the time that the call returns, so `values` may then change.
    """
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")
