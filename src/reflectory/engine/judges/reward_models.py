"""A sequence classifier with one output, which reads a conversation as it does in TRL."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from reflectory.engine.attention.prefix_tree import cut_by_tokens
from reflectory.engine.chat.context_length import context_length
from reflectory.engine.chat.histories import (
    StandIns,
    with_tools_in_words,
)
from reflectory.engine.chat.templates import CANNOT_RENDER
from reflectory.engine.loading.placement import Placement, home
from reflectory.engine.loading.pretrained import load_tokenizer, loading, pick_device
from reflectory.engine.model_input import ModelInput
from reflectory.errors import ReflectoryError
from reflectory.images.references import images_in
from reflectory.tasks.graders.local_models import Unread
from reflectory.tasks.messages import Message, with_loose_results_as_users


def description_of(folder: Path) -> tuple[Any, Any]:
    """Its config and its tokenizer, if they are those of a reward model."""
    tokenizer = load_tokenizer(folder)
    with loading("a reward model", folder) as transformers:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.num_labels != 1:
            raise ValueError(
                "it must be a sequence classifier with one label. For a model that writes text, "
                "use the grader `rubric`."
            )
        if not tokenizer.chat_template:
            raise ValueError("it has no chat template. Put a chat_template.jinja in its folder.")
        # The network gives its output at the last token that is not this one.
        padding = tokenizer.pad_token_id
        if (padding := tokenizer.eos_token_id if padding is None else padding) is None:
            raise ValueError("its tokenizer has no token to pad with.")
        config.get_text_config().pad_token_id = padding
    return config, tokenizer


class Classifier:
    def __init__(self, folder: Path, name: str, dtype: torch.dtype, placement: Placement) -> None:
        config, self.tokenizer = description_of(folder)
        with loading("a reward model", folder) as transformers:
            network, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
            )
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"{len(missing)} of its weights are missing, such as {missing[0]}")
        self.name, self.device = name, home(placement)
        self.network = network.eval().to(self.device)
        if placement == "offload":
            from accelerate import cpu_offload

            self.device = pick_device()
            cpu_offload(self.network, self.device)
        self.padding: int = config.get_text_config().pad_token_id
        self.max_length = context_length(config)
        special = (t.content for t in self.tokenizer.added_tokens_decoder.values() if t.special)
        self._controls = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def encode(self, messages: Sequence[Message], tools: str) -> ModelInput:
        """Only the template adds control tokens. One that is spelt out in a message stays text."""
        if any(images_in(message["content"]) for message in messages):
            raise ReflectoryError(f"The reward model {self.name} cannot be shown an image.")
        if "tool" not in str(self.tokenizer.chat_template):  # it would drop them and their calls
            messages, tools = with_tools_in_words(messages, tools), ""
        messages, stand_ins = with_loose_results_as_users(messages), StandIns(self._controls)
        given = stand_ins.put_in([messages, json.loads(tools) if tools else None])
        try:
            text = self.tokenizer.apply_chat_template(*given, tokenize=False)
        except CANNOT_RENDER as error:
            raise ReflectoryError(
                f"The chat template of {self.name} refuses the conversation that begins "
                f"{messages[0]['content'][:60]!r}: {error}"
            ) from error
        options = {"add_special_tokens": False, "verbose": False}
        parts = (
            self.tokenizer.encode(part, split_special_tokens=n % 2 == 1, **options)
            for n, part in enumerate(stand_ins.taken_out(text))
        )
        return ModelInput(tuple(token for part in parts for token in part))

    def rewards(
        self, conversations: Sequence[tuple[Sequence[Message], str]], budget: int
    ) -> tuple[list[float | Unread], int]:
        """The output for each conversation, and how many tokens they came to."""
        inputs = [self.encode(*conversation) for conversation in conversations]
        fitting = [one for one in dict.fromkeys(inputs) if len(one) <= self.max_length]
        found: dict[ModelInput, float | Unread] = {}
        for chosen in cut_by_tokens(fitting, budget, shared=False):
            batch = [fitting[index] for index in chosen]
            for one, reward in zip(batch, self._outputs(batch), strict=True):
                is_finite = math.isfinite(reward)
                found[one] = reward if is_finite else Unread(f"{self.name} gave {reward}")
        too_long = Unread(f"it does not fit in the {self.max_length:,} tokens of {self.name}")
        return [found.get(one, too_long) for one in inputs], sum(map(len, fitting))

    @torch.no_grad()
    def _outputs(self, batch: Sequence[ModelInput]) -> list[float]:
        """Padding on the right moves no token, and the mask hides it from an encoder."""
        rows = [torch.tensor(one.ids, device=self.device) for one in batch]
        ids = pad_sequence(rows, batch_first=True, padding_value=self.padding)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        outputs: list[float] = self.network(ids, attention_mask=mask).logits[:, 0].tolist()
        return outputs
