"""A causal language model, split into a trunk and a head that can run in chunks."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from reflectory.engine.attention.fused_attention import FusedTreeAttention
from reflectory.engine.attention.prefix_tree import PrefixTree, Tokens
from reflectory.engine.attention.tree_attention import (
    IMPLEMENTATION,
    AttentionBackend,
    OnKeys,
    TreeAttention,
    attention_forward,
)
from reflectory.engine.chat.context_length import context_length
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.cpu.activation_cache import ActivationCache
from reflectory.engine.loading.multimodal import text_trunk
from reflectory.engine.vocabulary import TokenMap
from reflectory.progress import note

# Tokens "sampled", "scored" and "trained" by this process: the cost of a stage.
TOKENS_SPENT: Counter[str] = Counter()
TOKEN_COSTS = {f"tokens/{kind}": kind for kind in ("sampled", "scored", "trained")}  # by metric

_TRIAL_SEQUENCES = ((3, 4, 5, 6, 7, 8), (3, 4, 5, 9, 10), (11, 12, 13))
_LOGIT_CONSTANTS = ("logits_scaling", "logit_scale", "lm_head_multiplier", "output_multiplier")


class LanguageModel:
    """Wraps any transformers causal LM.

    Each shortcut is tried against the model's own forward pass when the model is wrapped, and
    is used only if the two agree.
    """

    def __init__(
        self, network: Any, chat: Chat, name: str = "model", dtype: torch.dtype = torch.float32
    ) -> None:
        self.network = network.eval()  # dropout stays off: sampler and trainer must agree
        self.chat, self.name = chat, name
        self.dtype = dtype  # of computing; trained weights are float32 whatever it is
        self.adapter: Any = None  # peft's wrapper, when only an adapter is trained
        self.activation_cache: ActivationCache | None = (
            None  # of its rollouts since the weights last changed
        )
        self.can_be_recorded = True  # as a CUDA graph, until that has failed
        self.config = network.config.get_text_config()
        self.device: torch.device = network.device
        self.max_length = context_length(self.config)
        self._token_maps: dict[Chat, TokenMap] = {}

        self.logit_scale = 1.0
        self.has_separate_head = self.shares_prefixes = self.fuses_attention = False
        with torch.no_grad():
            expected = self._trial()
            self.has_separate_head = True
            self._choose_logit_scale(expected)
            self.has_separate_head = self._reproduces(expected)
            self.shares_prefixes = self.has_separate_head and self._switch_attention(expected)
        self.choose_attention()
        if not self.shares_prefixes:
            note(f"{name}: this architecture runs on the plain path, without prefix sharing.")

    @torch.no_grad()
    def choose_attention(self) -> None:
        """Call again after moving the model to another device."""
        self.fuses_attention = False
        if self.shares_prefixes and self.device.type == "cuda" and self.dtype != torch.float32:
            expected, self.fuses_attention = self._trial(), True
            self.fuses_attention = self._reproduces(expected)

    def features(self, sequences: Sequence[Tokens], wanted: Sequence[Sequence[int]]) -> Tensor:
        """[wanted positions of each sequence in turn, width]: what `logits` takes."""
        if self.shares_prefixes:
            tree = PrefixTree(sequences)
            with (
                self.activation_cache.replaying(sequences, tree)
                if self.activation_cache
                else nullcontext()
            ):
                hidden = self.run_trunk(tree.tokens, tree.positions, self.layout(tree))
            nodes = [path[list(chosen)] for path, chosen in zip(tree.paths, wanted, strict=True)]
            return hidden.index_select(0, torch.from_numpy(np.concatenate(nodes)).to(self.device))
        # Padding on the right cannot reach earlier tokens, so it needs no mask or positions.
        padded = pad_sequence([torch.tensor(tokens) for tokens in sequences], batch_first=True)
        body = self._trunk() if self.has_separate_head else self.network
        with self.autocast():
            output = body(input_ids=padded.to(self.device), use_cache=False)[0]
        return torch.cat([output[row, list(chosen)] for row, chosen in enumerate(wanted)])

    def layout(self, tree: PrefixTree, on_keys: OnKeys | None = None) -> AttentionBackend:
        return (FusedTreeAttention if self.fuses_attention else TreeAttention)(
            tree, self.device, on_keys
        )

    def autocast(self) -> torch.autocast:
        lowered = self.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, lowered, cache_enabled=False)

    def run_trunk(self, tokens: Any, positions: Any, layout: AttentionBackend) -> Tensor:
        """[tokens, hidden size] for one flat row of tokens."""
        with self.autocast():
            output = self.network.base_model(
                input_ids=torch.as_tensor(tokens, device=self.device)[None],
                position_ids=torch.as_tensor(positions, device=self.device)[None],
                use_cache=False,
                layout=layout,
            )
        hidden: Tensor = output[0][0]
        return hidden

    def logits(self, features: Tensor) -> Tensor:
        """[positions, vocabulary]. Rows that only pad the head to a round size are cut off."""
        logits = features
        if self.has_separate_head:
            with self.autocast():
                logits = self.network.get_output_embeddings()(features)
            if self.logit_scale != 1:
                logits = logits * self.logit_scale
            if cap := getattr(self.config, "final_logit_softcapping", None):
                logits = (logits / cap).tanh() * cap
        return self.real_tokens(logits)

    def real_tokens(self, logits: Tensor) -> Tensor:
        size = self.chat.vocabulary_size
        if logits.shape[-1] < size:  # the tokenizer has tokens that the head cannot produce
            return torch.nn.functional.pad(logits.float(), (0, size - logits.shape[-1]), value=-1e4)
        return (logits if logits.shape[-1] == size else logits[:, :size]).float()

    def token_map(self, student: "LanguageModel") -> TokenMap | None:
        """How to read this model in the student's ids; None if it has the student's own chat."""
        chat = student.chat
        if chat is not self.chat and chat not in self._token_maps:
            self._token_maps[chat] = TokenMap(chat, self.chat, self.name, student.device)
        return self._token_maps.get(chat)

    def layers(self) -> list[nn.Module]:
        """The repeated blocks, which are the units of sharding and of recomputing."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        return [m for m in self.network.modules() if isinstance(m, GradientCheckpointingLayer)]

    def frozen_copy(self) -> "LanguageModel":
        """Weights that are not being trained cannot change, so the copy shares them."""
        twin = copy.copy(self)
        shared = {id(p): p for p in self.network.parameters() if not p.requires_grad}
        twin.network = copy.deepcopy(self.network, shared).requires_grad_(False)
        return twin

    @cached_property
    def windows(self) -> set[str | int | None]:
        """The attention spans that the config asks for. Other kinds of layer keep their names."""
        window = getattr(self.config, "sliding_window", None)
        spans = {"full_attention": None, "sliding_attention": window}
        kinds = getattr(self.config, "layer_types", None)
        return {spans.get(kind, kind) for kind in kinds} if kinds else {window}

    def _trunk(self) -> Any:
        trunk = self.network.base_model  # the whole network, where it names none
        return text_trunk(self.network) if trunk is self.network else trunk

    def _choose_logit_scale(self, expected: Tensor) -> None:
        """Some families multiply their logits by a constant, and others divide them by one."""
        constants = filter(None, (getattr(self.config, key, None) for key in _LOGIT_CONSTANTS))
        errors = {}
        for scale in (scale for constant in constants for scale in (constant, 1 / constant)):
            self.logit_scale = scale
            errors[scale] = self._error(expected)
        self.logit_scale = min(errors, key=errors.__getitem__, default=1.0)

    def _switch_attention(self, expected: Tensor) -> bool:
        from transformers import AttentionInterface

        if not self.network.is_backend_compatible():
            return False
        AttentionInterface.register(IMPLEMENTATION, attention_forward)
        own = self.network.config._attn_implementation
        self.network.set_attn_implementation(IMPLEMENTATION)
        self.shares_prefixes = True
        if self._reproduces(expected):
            # The trial is shorter than any window, so check that the layers announce theirs.
            tree = PrefixTree(self._trial_sequences())
            layout = TreeAttention(tree, self.device)
            self.run_trunk(tree.tokens, tree.positions, layout)
            if set(layout.masks) == self.windows:
                return True
        self.network.set_attn_implementation(own)
        return False

    def _trial_sequences(self) -> list[list[int]]:
        # The lowest ids are often special tokens that were never trained. On those, rounding can
        # grow a hundredfold and pass for a disagreement.
        ordinary = self.chat.vocabulary_size // 8
        return [[ordinary + token for token in tokens] for tokens in _TRIAL_SEQUENCES]

    def _trial(self) -> Tensor:
        wanted = [range(len(tokens)) for tokens in _TRIAL_SEQUENCES]
        return self.logits(self.features(self._trial_sequences(), wanted))

    def _reproduces(self, expected: Tensor) -> bool:
        tolerance = expected.std(-1).mean() / (2000 if self.dtype == torch.float32 else 12)
        return self._error(expected) <= float(tolerance)

    def _error(self, expected: Tensor) -> float:
        try:
            found = self._trial()
        except (NotImplementedError, TypeError, AttributeError, ValueError, RuntimeError):
            return math.inf  # how an architecture says that it cannot be run this way
        if found.shape != expected.shape:
            return math.inf
        return float((found - expected).abs().mean(-1).max())
