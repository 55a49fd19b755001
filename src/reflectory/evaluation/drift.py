"""Drift: how far training has moved a model on prompts that have nothing to do with its task.

    drift = the mean over prompts and tokens of KL(start || trained), along the start's own replies

Of each of the start's distributions only the likeliest tokens are kept, and all others count as
one. So the two models never have to be in memory together, and the figure is a lower bound.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Self

import torch
from pydantic import Field, PositiveInt, StringConstraints
from torch import Tensor

from reflectory.engine.chat.context_length import UNLIMITED
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import without_system_prompt
from reflectory.engine.cpu.products import fast_products
from reflectory.engine.forward import ForwardInput, forward_hidden, micro_batches
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput
from reflectory.engine.spending import Size, pass_flops, spend
from reflectory.evaluation.everyday_prompts import EVERYDAY_PROMPTS
from reflectory.evaluation.statistics import mean_score
from reflectory.progress import note
from reflectory.settings import Settings
from reflectory.storage import atomic_write, read_json

DRIFT = "drift.json"  # beside a trained model's responses
KEPT_TOKENS = 256
MICRO_BATCH_TOKENS = 512


@dataclass(frozen=True)
class StartReplies:
    """What a start wrote, and what it predicted on the way. Each list has an entry for a prompt."""

    prompts: list[list[int]]
    replies: list[list[int]]
    likeliest: list[Tensor]  # [reply's tokens, kept]: ids, with the likeliest first
    logprobs: list[Tensor]  # [reply's tokens, kept + 1]: of those, and then of all others
    is_readable: bool  # false if most prompts have words that the tokenizer cannot spell

    def save(self, path: Path) -> None:
        with atomic_write(path) as scratch:
            torch.save(asdict(self), scratch)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**torch.load(path, weights_only=True))

    def drift_of(self, model: LanguageModel) -> dict[str, Any]:
        """By prompt: the mean `kl`, and the share of places whose likeliest token `changed`."""
        kl, changed = [0.0] * len(self.prompts), [0.0] * len(self.prompts)
        for row, predicted in _predictions(model, self.prompts, self.replies):
            likeliest, start = self.likeliest[row].to(model.device), self.logprobs[row]
            trained = _coarse(predicted, likeliest)
            kl[row] = max(float((start.exp() * (start - trained)).sum(-1).mean()), 0.0)
            # Not by `argmax`, which may break a tie differently.
            changed[row] = float((trained[:, 0] < predicted.amax(-1).cpu()).float().mean())
        return {"kl": kl, "changed": changed, "is_readable": self.is_readable}


class Drift(Settings):
    """How each trained model's drift from its start is measured."""

    prompts: tuple[Annotated[str, StringConstraints(min_length=1)], ...] = Field(
        default=EVERYDAY_PROMPTS, min_length=2
    )
    """Requests on which the model should stay as it was. By default, they are 24 everyday ones in
    seven languages. They are asked without `chat.system`."""
    max_new_tokens: PositiveInt = 24
    """How many tokens of each of the start's replies the two models are compared on."""

    def replies_of(self, start: LanguageModel) -> StartReplies | None:
        """None if the start's context is too short to measure anything."""
        chat, length = _without_task(start.chat), min(self.max_new_tokens, start.max_length // 2)
        encoded = [chat.prompt(text, UNLIMITED) for text in self.prompts]
        prompts = [ids for ids in encoded if len(ids) + length <= start.max_length]
        if left_out := len(encoded) - len(prompts):
            note(
                f"{left_out} of the prompts for drift do not fit in the context, and are left out."
            )
        if len(prompts) < 2:
            return None
        # At a temperature of 1, the sum along a reply estimates the KL between whole replies.
        inputs, sampling = (
            [ModelInput(tuple(ids)) for ids in prompts],
            Sampling(max_new_tokens=length),
        )
        replies = [one.tokens for one in LocalGenerator(start).generate(inputs, sampling, seed=0)]
        kept: dict[int, tuple[Tensor, Tensor]] = {}
        for row, predicted in _predictions(start, prompts, replies):
            ids = predicted.topk(min(KEPT_TOKENS, predicted.shape[-1] - 1)).indices
            kept[row] = ids.cpu(), _coarse(predicted, ids)
        likeliest, logprobs = ([kept[row][part] for row in sorted(kept)] for part in (0, 1))
        unknown = fmean(chat.tokenizer.unk_token_id in chat.encode(text) for text in self.prompts)
        return StartReplies(prompts, replies, likeliest, logprobs, unknown < 0.5)


def read_drifts(runs: Sequence[Path]) -> list[dict[str, Any]]:
    """From the responses of an arm's runs. It is empty unless all of them were measured."""
    paths = [run / DRIFT for run in runs]
    return [*map(read_json, paths)] if all(map(Path.exists, paths)) else []


def summarise_drift(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """With a 95% interval over the prompts and the runs."""
    values = [value for run in runs for value in run["kl"]]
    found = mean_score([run["kl"] for run in runs], max(values) - min(values))
    return {
        "value": found.value,
        "low": max(found.low, 0.0),
        "high": found.high,
        "changed": fmean(share for run in runs for share in run["changed"]),
        "prompts": len(runs[0]["kl"]),
        "is_readable": runs[0]["is_readable"],
    }


def _without_task(chat: Chat) -> Chat:
    """A model that was saved here has its task's system prompt in its template."""
    tokenizer = copy.copy(chat.tokenizer)
    tokenizer.chat_template = without_system_prompt(chat.template.texts["default"])
    return Chat(tokenizer, chat.settings.model_copy(update={"system": None}), chat.stop_ids)


@torch.no_grad()
def _predictions(
    model: LanguageModel, prompts: Sequence[list[int]], replies: Sequence[list[int]]
) -> Iterator[tuple[int, Tensor]]:
    """Each reply's index, and the log-probabilities along it: [its tokens, vocabulary]"""
    inputs = [
        ForwardInput(
            ModelInput((*prompt, *reply[:-1])), [len(prompt) - 1 + n for n in range(len(reply))]
        )
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    tokens = sum(map(len, replies))
    spend("scored", tokens, pass_flops(Size.of(model), [one.input for one in inputs], tokens))
    with fast_products(model):
        for rows in micro_batches(model, inputs, MICRO_BATCH_TOKENS):
            hidden = forward_hidden(model, [inputs[row] for row in rows])
            for row, own in zip(rows, hidden.split([len(replies[n]) for n in rows]), strict=True):
                yield row, model.logits(own).log_softmax(-1)


def _coarse(logprobs: Tensor, ids: Tensor) -> Tensor:
    """[positions, ids + 1] on the CPU: those of these tokens, and then of all others together."""
    others = logprobs.scatter(-1, ids, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.cat([logprobs.gather(-1, ids), others], -1).cpu()
