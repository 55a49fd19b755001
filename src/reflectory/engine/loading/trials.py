"""Finding the faster paths that suit an architecture.

Each is tried on a few tokens, and is kept only if it gives the logits of the model's own forward
pass. So an architecture that nobody has tested here is slow at worst, and never wrong.
A path that is dropped is named, with the reason.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reflectory.engine.attention.backends import IMPLEMENTATION, TreeAttention, attention_forward
from reflectory.engine.attention.prefix_tree import PrefixTree
from reflectory.engine.generation.batched_decoder import BatchedDecoder
from reflectory.engine.generation.decoders import Decoder
from reflectory.engine.generation.flash_cache import FlashSlotCache
from reflectory.engine.generation.static_decoder import StaticDecoder
from reflectory.engine.model import LanguageModel, replacing_forwards
from reflectory.engine.model_input import ModelInput, Tokens
from reflectory.engine.vocabulary import IMPOSSIBLE
from reflectory.progress import note

_TRIAL_IDS = ((3, 4, 5, 6, 7, 8), (3, 4, 5, 9, 10), (11, 12, 13))
# Three rows for a decoder, and the positions at which `_decoded_logits` gets logits for each.
_DECODED_IDS = tuple(
    tuple(3 + (step * n + row) % 11 for n in range(15)) for row, step in enumerate((1, 4, 7))
)
_DECODED_POSITIONS = ((12, 13, 14), (2, 3, 9, 10), (5, 8, 9))
_FLASH_CAPACITY = 512  # enough for the kernel to divide a row's keys, as it does for long rows
_LOGIT_CONSTANTS = ("logits_scaling", "logit_scale", "lm_head_multiplier", "output_multiplier")


@torch.no_grad()
def try_fast_paths(model: LanguageModel) -> None:
    expected = _trial_logits(model)
    if fault := _try_separate_head(model, expected) or _try_sharing_prefixes(model, expected):
        _note_dropped(model, "prefix sharing", fault)
        _try_batched_decoding(model)
    try_fused_attention(model)
    if model.vision:
        model.vision.find_fault = partial(_image_fault, model)


@torch.no_grad()
def _image_fault(model: LanguageModel, image: Tokens) -> str | None:
    """Why the shared path misreads a prompt with this image, if it does."""
    text = _trial_inputs(model)[0]
    whole = text.extended([*image, *text.ids])
    with model.plain_path(), model.autocast():
        hidden = model.body()(**model.padded([whole.ids]), use_cache=False)[0][0]

    def shared() -> Tensor:
        tree = PrefixTree([whole])
        found = model.run_trunk(tree.tokens, tree.positions, model.attention_backend(tree))
        return model.logits(found[-len(text) :])

    return _fault(model, model.logits(hidden[-len(text) :]), shared)


def _note_dropped(model: LanguageModel, path: str, fault: str) -> None:
    note(f"{model.name} runs without {path}, and so more slowly: {fault}.")


def _try_separate_head(model: LanguageModel, expected: Tensor) -> str | None:
    model.has_separate_head = True
    # Some families multiply their logits by a constant, and others divide them by one.
    constants = filter(None, (getattr(model.config, key, None) for key in _LOGIT_CONSTANTS))
    errors = {}
    for scale in (scale for constant in constants for scale in (constant, 1 / constant)):
        model.logit_scale = scale
        errors[scale], _ = _error(lambda: _trial_logits(model), expected)
    model.logit_scale = min(errors, key=errors.__getitem__, default=1.0)
    fault = _fault(model, expected)
    model.has_separate_head = not fault
    return fault and f"its head cannot run apart from its layers, as {fault}"


def _try_sharing_prefixes(model: LanguageModel, expected: Tensor) -> str | None:
    from transformers import AttentionInterface

    if not model.network.is_backend_compatible():
        return "transformers cannot replace its attention"
    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    model.network.set_attn_implementation(IMPLEMENTATION)
    model.shares_prefixes = True
    fault = _fault(model, expected) or _attention_fault(model)
    if fault:
        model.network.set_attn_implementation(model.own_implementation)
        model.shares_prefixes = False
    return fault


def _attention_fault(model: LanguageModel) -> str | None:
    """What the logits of a forward pass that is shorter than any sliding window would not show."""
    tree, layers = PrefixTree(_trial_inputs(model)), []
    backend = TreeAttention(tree, model.device, lambda layer, *_: layers.append(layer))
    model.run_trunk(tree.tokens, tree.positions, backend)
    model.has_plain_attention = backend.was_plain
    if len(set(layers)) < len(layers):  # a decoder's cache has one place for each layer's keys
        return "a layer attends more than once in a pass"
    if set(backend.masks) != model.windows:
        return "its layers do not all attend to a window that they name"
    return None


def _try_batched_decoding(model: LanguageModel) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError("its layers take positions from the cache, which has padding")

    def guarded(forward: Callable[..., Any], *given: Any, **named: Any) -> Any:
        # Llama 4 does so, with an effect that shows only after thousands of tokens.
        caches = [one for one in (*given, *named.values()) if hasattr(one, "get_seq_length")]
        for cache in caches:
            vars(cache)["get_seq_length"] = refuse
        output = forward(*given, **named)
        for cache in caches:
            vars(cache).pop("get_seq_length", None)
        return output

    with replacing_forwards({layer: partial(guarded, layer.forward) for layer in model.layers()}):
        fault = _decoding_fault(model, BatchedDecoder(model))
    model.decodes_batched = not fault
    if fault:
        _note_dropped(model, "batched decoding", fault)


@torch.no_grad()
def try_fused_attention(model: LanguageModel) -> None:
    """Call it again after moving the model to another device."""
    model.fuses_attention = model.decodes_unpadded = False
    if not model.shares_prefixes or model.device.type != "cuda" or model.dtype == torch.float32:
        return
    expected = _trial_logits(model)
    model.fuses_attention = True
    if fault := _fault(model, expected):
        model.fuses_attention = False
        _note_dropped(model, "fused attention", fault)
        return
    cache = FlashSlotCache(len(_DECODED_IDS), model.device, _FLASH_CAPACITY)
    fault = _decoding_fault(model, StaticDecoder(model, cache))
    model.decodes_unpadded = not fault
    if fault:
        _note_dropped(model, "fused attention in decoding", fault)


def _decoding_fault(model: LanguageModel, decoder: Decoder) -> str | None:
    inputs = _trial_inputs(model, _DECODED_IDS)
    expected = model.logits(model.hidden_states(inputs, _DECODED_POSITIONS))
    return _fault(model, expected, partial(_decoded_logits, decoder, *inputs))


def _decoded_logits(decoder: Decoder, a: ModelInput, b: ModelInput, c: ModelInput) -> Tensor:
    """Rows of unlike lengths come, read several tokens at once, and go."""
    a12, b2 = decoder.admit([a.prefix(13), b.prefix(3)])
    a13, b3 = decoder.advance([a.ids[13], b.ids[3]])
    [c5] = decoder.admit([c.prefix(6)])
    decoder.read({1: b.ids[4:9], 2: c.ids[6:8]})
    a14, b9, c8 = decoder.advance([a.ids[14], b.ids[9], c.ids[8]])
    decoder.remove(0)
    c9, b10 = decoder.advance([c.ids[9], b.ids[10]])
    return torch.stack([a12, a13, a14, b2, b3, b9, b10, c5, c8, c9])


def _trial_inputs(model: LanguageModel, rows: Sequence[Tokens] = _TRIAL_IDS) -> list[ModelInput]:
    # The lowest ids are often special tokens that were never trained. On those, rounding can
    # grow a hundredfold and pass for a disagreement.
    ordinary = model.chat.vocabulary_size // 8
    return [ModelInput(tuple(ordinary + token for token in ids)) for ids in rows]


def _trial_logits(model: LanguageModel) -> Tensor:
    positions = [range(len(ids)) for ids in _TRIAL_IDS]
    return model.logits(model.hidden_states(_trial_inputs(model), positions))


def _fault(
    model: LanguageModel, expected: Tensor, trial: Callable[[], Tensor] | None = None
) -> str | None:
    """Why the trial, by default a forward pass, does not give these logits. None if it does."""
    spread = expected.where(expected > IMPOSSIBLE / 2, expected.median()).std(-1).mean()
    tolerance = float(spread) / (2000 if model.dtype == torch.float32 else 12)
    error, cause = _error(trial or partial(_trial_logits, model), expected)
    if error <= tolerance:
        return None
    return cause or f"a trial's logits were off by {error:.2g}, where {tolerance:.2g} is allowed"


def _error(trial: Callable[[], Tensor], expected: Tensor) -> tuple[float, str | None]:
    """The largest mean error of a position's logits, and the cause if there are none to compare."""
    try:
        found = trial()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # how an architecture says that it cannot be run this way
        first_sentence = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        return math.inf, f"a trial raised {type(error).__name__} ({first_sentence})"
    if found.shape != expected.shape:
        return math.inf, "a trial's logits had another shape"
    return float((found - expected).abs().mean(-1).max()), None
