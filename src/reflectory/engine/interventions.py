"""Where the sampler lets decoding be changed."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from reflectory.engine.prefix_tree import Tokens

Replies = Mapping[int, Tokens]  # so far, by the index of their prompts, in the order of the rows


class Intervention:
    """This one changes nothing. Each serves a single call of the sampler, so it may keep state."""

    def reading(self, replies: Replies) -> AbstractContextManager[None]:
        """Around the pass in which the model reads each reply's last token."""
        return nullcontext()

    def adjust(self, logits: Tensor, replies: Replies) -> Tensor:
        """[rows, vocabulary], for each reply's next token."""
        return logits

    def pauses(self, index: int, reply: Tokens) -> bool:
        return False
