"""A causal language model, split into a trunk and a head that can run in chunks."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from reflectory.engine.attention.backends import (
    IMPLEMENTATION,
    AttentionBackend,
    FusedTreeAttention,
    OnKeys,
    TreeAttention,
)
from reflectory.engine.attention.prefix_tree import PrefixTree
from reflectory.engine.chat.context_length import context_length
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.spelling import Spelling
from reflectory.engine.loading.multimodal import text_modules, text_trunk
from reflectory.engine.model_input import ModelInput, Tokens, has_images
from reflectory.engine.transfer import upload
from reflectory.engine.vision import Vision
from reflectory.engine.vocabulary import IMPOSSIBLE, TokenMap, share_ordinary_tokens

if TYPE_CHECKING:
    from reflectory.engine.cpu.training import ActivationCache
    from reflectory.engine.scorer import Scorer


class LanguageModel:
    """Wraps any transformers causal LM. A forward pass is `logits(hidden_states(...))`."""

    def __init__(
        self, network: Any, chat: Chat, name: str = "model", dtype: torch.dtype = torch.float32
    ) -> None:
        self.network = network.eval()  # dropout stays off: sampler and trainer must agree
        self.chat, self.name = chat, name
        self.dtype = dtype  # of computing; trained weights are float32 whatever it is
        self.config = network.config.get_text_config()
        self.device: torch.device = network.device
        self.max_length = context_length(self.config)
        self.adapter: Any = None  # peft's wrapper, when only an adapter is trained
        self.scorer: Scorer | None = None  # scores its views, if its own network does not
        self.activation_cache: ActivationCache | None = None  # only on a CPU, during a step
        self.vision = chat.images and Vision(self, chat.images)
        self.own_implementation = network.config._attn_implementation  # of attention
        self._token_maps: dict[Chat, TokenMap] = {}
        self._shares_tokens: dict[Chat, bool] = {}

        # loading/trials.py turns on each of these that gives the network's own results.
        self.has_separate_head = self.shares_prefixes = self.fuses_attention = False
        self.decodes_batched = False  # on its own cache, if it does not share prefixes
        self.decodes_unpadded = False  # with fused attention over the cache
        self.has_plain_attention = True  # no softcap, no sinks, and values as wide as keys
        self.logit_scale = 1.0
        self.can_use_cuda_graphs = True  # until recording one has failed
        self.most_decoding_tokens: int | None = None  # rows x length, once memory has run out

    def hidden_states(
        self, inputs: Sequence[ModelInput], positions: Sequence[Sequence[int]]
    ) -> Tensor:
        """[these positions of each input in turn, hidden size]

        If the head cannot be run separately, these are the logits already.
        """
        if self.shares_prefixes and not self.needs_plain_path(inputs):
            tree, cache = PrefixTree(inputs), self.activation_cache
            with cache.replaying(inputs, tree) if cache else nullcontext():
                hidden = self.run_trunk(tree.tokens, tree.positions, self.attention_backend(tree))
            nodes = [path[list(own)] for path, own in zip(tree.paths, positions, strict=True)]
            hidden = hidden.index_select(0, upload(np.concatenate(nodes), self.device))
        else:
            given = self.padded([one.ids for one in inputs])
            with self.plain_path(), self.autocast():
                output = self.body()(**given, use_cache=False)[0]
            hidden = torch.cat([output[row, list(own)] for row, own in enumerate(positions)])
        # A last norm with float32 weights gives float32, which the head would round anyway.
        return hidden.to(self.dtype) if self.has_separate_head else hidden

    def padded(self, rows: Sequence[Tokens]) -> dict[str, Any]:
        """For the network's own forward pass.

        Padding on the right cannot reach earlier tokens, so it needs no mask or positions.
        """
        if self.vision and any(map(has_images, rows)):
            return self.vision.arguments(self, rows)
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        return {"input_ids": ids.to(self.device)}

    def needs_plain_path(self, inputs: Sequence[ModelInput]) -> bool:
        """Whether they have images that only the network's own forward pass reads rightly."""
        if not self.vision or not any(has_images(one.ids) for one in inputs):
            return False
        return not self.vision.is_like_text

    def path_for(self, inputs: Sequence[ModelInput]) -> AbstractContextManager[None]:
        """Around several passes over these inputs, or a pass and its way back."""
        return self.plain_path() if self.needs_plain_path(inputs) else nullcontext()

    @contextmanager
    def plain_path(self) -> Iterator[None]:
        """For a while, it runs on its own attention, and decodes one row at a time."""
        shares, batches = self.shares_prefixes, self.decodes_batched
        self.shares_prefixes = self.decodes_batched = False
        if shares:
            self.network.set_attn_implementation(self.own_implementation)
        try:
            yield
        finally:
            self.shares_prefixes, self.decodes_batched = shares, batches
            if shares:
                self.network.set_attn_implementation(IMPLEMENTATION)

    def body(self) -> Any:
        """The part of the network whose output `logits` takes."""
        trunk = self.network.base_model  # the whole network, where it names none
        if not self.has_separate_head:
            return self.network
        return text_trunk(self.network) if trunk is self.network else trunk

    def attention_backend(
        self, tree: PrefixTree, on_keys: OnKeys | None = None
    ) -> AttentionBackend:
        backend = FusedTreeAttention if self.fuses_attention else TreeAttention
        return backend(tree, self.device, on_keys)

    def autocast(self) -> torch.autocast:
        lowered = self.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, lowered, cache_enabled=False)

    def run_trunk(self, tokens: Any, positions: Any, backend: AttentionBackend) -> Tensor:
        """[tokens, hidden size] for one flat row of tokens."""
        if self.vision and not isinstance(tokens, Tensor) and has_images(tokens):
            given = {"inputs_embeds": self.vision.embeddings(self, tokens)[None]}
        else:
            given = {"input_ids": upload(tokens, self.device)[None]}
        with self.autocast():
            output = self.network.base_model(
                **given,
                position_ids=upload(positions, self.device)[None],
                use_cache=False,
                attention_backend=backend,
            )
        hidden: Tensor = output[0][0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """[positions, vocabulary] in float32, from `hidden_states`."""
        logits = hidden
        if self.has_separate_head:
            with self.autocast():
                logits = self.network.get_output_embeddings()(hidden)
            if self.logit_scale != 1:
                logits = logits * self.logit_scale
            if cap := getattr(self.config, "final_logit_softcapping", None):
                logits = (logits / cap).tanh() * cap
        return self.fit_to_vocabulary(logits)

    def fit_to_vocabulary(self, logits: Tensor) -> Tensor:
        """Many heads are padded to a round size, with entries that are no token."""
        size = self.chat.vocabulary_size
        if images := self.chat.images:  # a placeholder in a reply would stand for nothing
            at = slice(images.placeholder_id, images.placeholder_id + 1)
            logits = logits.clone() if logits.requires_grad else logits
            logits[:, at] = IMPOSSIBLE
        if logits.shape[-1] < size:  # the tokenizer has tokens that the head cannot produce
            return nn.functional.pad(logits.float(), (0, size - logits.shape[-1]), value=IMPOSSIBLE)
        return (logits if logits.shape[-1] == size else logits[:, :size]).float()

    def shares_tokens_with(self, student: "LanguageModel") -> bool:
        """Whether it can read the student's ids. If not, it can score only chunks of its text."""
        chat = student.chat
        if chat is not self.chat and chat not in self._shares_tokens:
            self._shares_tokens[chat] = share_ordinary_tokens(chat.tokenizer, self.chat.tokenizer)
        return self._shares_tokens.get(chat, True)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.chat)

    def token_map(self, student: "LanguageModel") -> TokenMap | None:
        """How to read this model in the student's ids; None if it has the student's own chat."""
        chat = student.chat
        if chat is not self.chat and chat not in self._token_maps:
            self._token_maps[chat] = TokenMap(chat, self.chat, self.name, student.device)
        return self._token_maps.get(chat)

    def layers(self) -> list[nn.Module]:
        """The repeated blocks, which are the units of sharding and of recomputing."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        return [m for m in text_modules(self.network) if isinstance(m, GradientCheckpointingLayer)]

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


def plain_linears(network: nn.Module) -> list[nn.Linear]:
    # One with a `forward` of its own is offloaded, and has no weights at hand.
    return [m for m in text_modules(network) if type(m) is nn.Linear and "forward" not in vars(m)]


@contextmanager
def replacing_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Run these modules through other functions for a while."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            del vars(module)["forward"]
            if own:
                vars(module)["forward"] = own
