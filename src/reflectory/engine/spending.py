"""What running models costs, in tokens and in floating-point operations (FLOP).

A token costs 2 FLOP for each weight that multiplies it, and a trained token costs 6, or 4 where the
weight is frozen. Prompts and observations count, and a prefix that one call's sequences share
counts once.

The count is worked out from the tokens of a whole call, and not from the passes that ran. So it is
the same in every process, for any size of batch and on any back end, as a budget needs.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, Self

from torch import nn

from reflectory.engine.attention.prefix_tree import distinct_tokens
from reflectory.engine.loading.multimodal import text_trunk
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput

FLOPS = "flops"
TOKEN_COSTS = ("tokens/sampled", "tokens/scored", "tokens/trained")
COSTS = (*TOKEN_COSTS, FLOPS)
# What this process has spent, under each of `COSTS`. The tokens are those of replies alone.
SPENT: Counter[str] = Counter()
_IS_COUNTED = ContextVar("is_counted", default=True)
# What configs call the number of experts that a token visits.
_EXPERTS_VISITED = ("num_experts_per_tok", "top_k_experts", "moe_topk")


def experts_visited(config: object) -> int:
    """By each token. It is 0 for a model that is no mixture of experts."""
    return next(filter(None, (getattr(config, key, 0) for key in _EXPERTS_VISITED)), 0)


@dataclass(frozen=True)
class Size:
    """The FLOP that a model takes for one token."""

    trunk: int  # to read it
    head: int  # to predict it

    @classmethod
    def of(cls, model: LanguageModel, training: bool = False) -> Self:
        """Embeddings are only looked up, and an adapter is too small to count."""
        network, config = model.network, model.config
        head = network.get_output_embeddings()
        of_text = network if config is network.config else text_trunk(network)
        visited = experts_visited(config)

        def flops(module: nn.Module) -> int:
            total = 0
            for weight in module.parameters(recurse=False):
                count = weight.numel() if weight.ndim > 1 else 0
                if visited and weight.ndim == 3 and "Experts" in type(module).__name__:
                    count = count // len(weight) * visited  # [experts, inputs, outputs]
                # Going backward takes one product for the inputs, and one for a trained weight.
                total += 2 * count * (2 + weight.requires_grad if training else 1)
            return total

        layers = (
            module
            for name, module in of_text.named_modules()
            if module is not head and not isinstance(module, nn.Embedding) and "lora_" not in name
        )
        return cls(sum(map(flops, layers)), flops(head))


def spend(kind: Literal["sampled", "scored", "trained"], tokens: int, flops: int = 0) -> None:
    if _IS_COUNTED.get():
        SPENT.update({f"tokens/{kind}": tokens, FLOPS: flops})


def spend_steps(**counts: int) -> None:
    """Turns of episodes, each kind under its name: `real` or `simulated`."""
    if _IS_COUNTED.get():
        SPENT.update({f"steps/{kind}": count for kind, count in counts.items()})


def pass_flops(size: Size, inputs: Sequence[ModelInput], predicted: int) -> int:
    """To read these inputs together, and to predict so many of their tokens."""
    return size.trunk * distinct_tokens(inputs) + size.head * predicted


def decoding_flops(
    size: Size, prompts: Sequence[ModelInput], lengths: Sequence[int], sampled: int
) -> int:
    """`lengths` are those of what followed each prompt, with any observations.

    Replies share nothing with each other, and the last token of each is never read.
    """
    return pass_flops(size, prompts, sampled) + size.trunk * (sum(lengths) - len(lengths))


@contextmanager
def uncounted() -> Iterator[None]:
    """Around work that only some processes do, or that a cache may spare."""
    token = _IS_COUNTED.set(False)
    try:
        yield
    finally:
        _IS_COUNTED.reset(token)
