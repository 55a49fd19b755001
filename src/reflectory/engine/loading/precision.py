"""Computing in bfloat16. Trained weights stay in float32: a usual step would be rounded away."""

from typing import Any, Literal

import torch
from torch import nn

Precision = Literal["fp32", "bf16"]
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}


def lower_weights(network: Any, dtype: torch.dtype, trainable_too: bool = False) -> None:
    """Store linear layers and experts in the precision of computing, which saves memory."""
    embeddings = network.get_input_embeddings().weight
    for module in network.modules():
        if _holds_experts(module) or (
            type(module) is nn.Linear and module.weight is not embeddings
        ):
            for parameter in module.parameters(recurse=False):
                if trainable_too or not parameter.requires_grad:
                    parameter.data = parameter.data.to(dtype)


def _holds_experts(module: nn.Module) -> bool:
    """transformers stacks their matrices as [experts, rows, columns]."""
    stacked = (parameter.ndim == 3 for parameter in module.parameters(recurse=False))
    return "Expert" in type(module).__name__ and any(stacked)
