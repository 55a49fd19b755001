"""Where frozen models are kept while another model is trained."""

from typing import Literal

import torch
from torch import nn

from reflectory.engine import distributed
from reflectory.engine.loading.pretrained import pick_device
from reflectory.engine.loading.trials import try_fused_attention
from reflectory.engine.model import LanguageModel
from reflectory.errors import ReflectoryError

Placement = Literal["with_policy", "own_gpu", "cpu", "offload"]


def home(placement: Placement) -> torch.device:
    """The device that holds a frozen model's weights."""
    if placement == "with_policy":
        return pick_device()
    if placement != "own_gpu":
        return torch.device("cpu")
    if pick_device().type != "cuda":
        raise ReflectoryError("`frozen_views: own_gpu` needs CUDA, with two GPUs for each process.")
    return torch.device("cuda", torch.cuda.device_count() - 1 - distributed.local_rank())


def place(model: LanguageModel, placement: Placement) -> LanguageModel:
    model.device = home(placement)
    model.network.to(model.device)
    if placement == "offload":
        _offload(model, pick_device())
    try_fused_attention(model)
    return model


def _offload(model: LanguageModel, device: torch.device) -> None:
    """Bring each layer to the device only while it runs."""
    from accelerate import cpu_offload

    streamed, model.device = model.network, device
    if model.has_separate_head:
        # The head runs once per chunk, so it stays, untied from the embeddings.
        streamed, head = model.network.base_model, model.network.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        head.to(device)
    cpu_offload(streamed, device)
