"""Finding the faster paths that suit an architecture.

Each is tried on a few tokens, and is kept only if it gives the logits of the model's own forward
pass. So an architecture that nobody has tested here is slow at worst, and never wrong.
"""

import math

import torch
from torch import Tensor

from reflectory.engine.attention.backends import IMPLEMENTATION, TreeAttention, attention_forward
from reflectory.engine.attention.prefix_tree import PrefixTree
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput
from reflectory.progress import note

_TRIAL_IDS = ((3, 4, 5, 6, 7, 8), (3, 4, 5, 9, 10), (11, 12, 13))
_LOGIT_CONSTANTS = ("logits_scaling", "logit_scale", "lm_head_multiplier", "output_multiplier")


@torch.no_grad()
def try_fast_paths(model: LanguageModel) -> None:
    expected = _trial_logits(model)
    _try_separate_head(model, expected)
    if model.has_separate_head and model.network.is_backend_compatible():
        _try_sharing_prefixes(model, expected)
    try_fused_attention(model)
    if not model.shares_prefixes:
        note(f"{model.name}: this architecture runs on the plain path, without prefix sharing.")


def _try_separate_head(model: LanguageModel, expected: Tensor) -> None:
    model.has_separate_head = True
    # Some families multiply their logits by a constant, and others divide them by one.
    constants = filter(None, (getattr(model.config, key, None) for key in _LOGIT_CONSTANTS))
    errors = {}
    for scale in (scale for constant in constants for scale in (constant, 1 / constant)):
        model.logit_scale = scale
        errors[scale] = _error(model, expected)
    model.logit_scale = min(errors, key=errors.__getitem__, default=1.0)
    model.has_separate_head = _reproduces(model, expected)


def _try_sharing_prefixes(model: LanguageModel, expected: Tensor) -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    own = model.network.config._attn_implementation
    model.network.set_attn_implementation(IMPLEMENTATION)
    model.shares_prefixes = True
    if not (_reproduces(model, expected) and _announces_windows(model)):
        model.network.set_attn_implementation(own)
        model.shares_prefixes = False


def _announces_windows(model: LanguageModel) -> bool:
    """The trial is shorter than any sliding window, so its logits would not show a missed one."""
    tree = PrefixTree(_trial_inputs(model))
    backend = TreeAttention(tree, model.device)
    model.run_trunk(tree.tokens, tree.positions, backend)
    return set(backend.masks) == model.windows


@torch.no_grad()
def try_fused_attention(model: LanguageModel) -> None:
    """Call it again after moving the model to another device."""
    model.fuses_attention = False
    if model.shares_prefixes and model.device.type == "cuda" and model.dtype != torch.float32:
        expected = _trial_logits(model)
        model.fuses_attention = True
        model.fuses_attention = _reproduces(model, expected)


def _trial_inputs(model: LanguageModel) -> list[ModelInput]:
    # The lowest ids are often special tokens that were never trained. On those, rounding can
    # grow a hundredfold and pass for a disagreement.
    ordinary = model.chat.vocabulary_size // 8
    return [ModelInput(tuple(ordinary + token for token in ids)) for ids in _TRIAL_IDS]


def _trial_logits(model: LanguageModel) -> Tensor:
    positions = [range(len(ids)) for ids in _TRIAL_IDS]
    return model.logits(model.hidden_states(_trial_inputs(model), positions))


def _reproduces(model: LanguageModel, expected: Tensor) -> bool:
    tolerance = expected.std(-1).mean() / (2000 if model.dtype == torch.float32 else 12)
    return _error(model, expected) <= float(tolerance)


def _error(model: LanguageModel, expected: Tensor) -> float:
    try:
        found = _trial_logits(model)
    except (NotImplementedError, TypeError, AttributeError, ValueError, RuntimeError):
        return math.inf  # how an architecture says that it cannot be run this way
    if found.shape != expected.shape:
        return math.inf
    return float((found - expected).abs().mean(-1).max())
