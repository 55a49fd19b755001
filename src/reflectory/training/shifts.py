"""The difference between two views: what one believes and the other does not."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from reflectory.engine.scorer import View
from reflectory.training.batch import Batch


@dataclass(frozen=True)
class Shift:
    positive: View
    negative: View

    def __call__(self, batch: Batch) -> Callable[[Tensor | slice], Tensor]:
        """Some positions -> [positions, vocabulary] of ln positive - ln negative."""
        positive, negative = batch.scores(self.positive), batch.scores(self.negative)

        def at(positions: Tensor | slice) -> Tensor:
            shift = positive.at(positions).logprobs - negative.at(positions).logprobs
            for known in (positive.known, negative.known):
                if known is not None:
                    shift *= known  # a view has no opinion on a token that it lacks
            return shift

        return at

    def of_written(self, batch: Batch) -> Tensor:
        """[positions]: the shift of each token that the student wrote."""
        positive, negative = batch.scores(self.positive), batch.scores(self.negative)
        return (positive.sampled - negative.sampled) * positive.knows_token * negative.knows_token
