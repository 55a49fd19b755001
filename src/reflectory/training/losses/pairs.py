"""Losses that are functions of whole replies, such as DPO's.

Such a loss is no sum over tokens, and a chunk of positions may hold only a part of a reply. So the
replies are scored in a pass without gradients, and each token gets its part of the loss and of the
gradient. Pair n has its chosen reply in row 2n, and its rejected one in the next.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from reflectory.engine.scorer import Distribution, View
from reflectory.training.batch import Batch, logprobs_under
from reflectory.training.losses.signals import Loss, Signal, sequence_sum

PairLoss = Callable[[Tensor], Tensor]  # the log-ratios of [pairs, 2] replies -> [pairs]


def of_each_reply(batch: Batch, values: Tensor) -> Tensor:
    """[positions] -> [pairs, 2]: the sum over each reply's tokens."""
    return values.new_zeros(len(batch.trajectories)).index_add(0, batch.rows, values).view(-1, 2)


def pair_margins(log_ratios: Tensor) -> Tensor:
    """[pairs, 2] -> [pairs]"""
    return log_ratios[:, 0] - log_ratios[:, 1]


def pair_term(batch: Batch, reference: View, beta: float, loss_of: PairLoss) -> Signal:
    """The mean over pairs. `beta` only scales the margins that are logged."""
    then, pairs = batch.scores(reference).sampled, batch.rows // 2  # [positions]

    @torch.enable_grad()
    def shares(logprobs: Tensor) -> tuple[Tensor, Tensor]:
        """[positions]: each token's part of the loss, and minus the loss's derivative by it."""
        log_ratios = of_each_reply(batch, logprobs - then).requires_grad_()
        losses = loss_of(log_ratios)
        [slopes] = torch.autograd.grad(-losses.sum(), log_ratios)
        # Doubled, since the mean is taken over replies and not over pairs.
        return 2 * (losses.detach() / pairs.bincount())[pairs], 2 * slopes.flatten()[batch.rows]

    def recompute_loss(in_update: Sequence[int]) -> Loss:
        return partial(token_loss, *shares(logprobs_now(batch, in_update)))

    now = batch.scores(View(batch.step.policy)).sampled
    margins = beta * pair_margins(of_each_reply(batch, now - then))
    batch.step.log("preference/margin", *margins.tolist())
    batch.step.log("preference/weight", *torch.sigmoid(-margins).tolist())
    values, slopes = shares(now)
    return Signal(
        "preference",
        partial(token_loss, values, slopes),
        batch.mask,
        sequence_sum,
        rewards=lambda: slopes / 2,
        from_grader=True,
        recompute_loss=recompute_loss,
    )


def token_loss(values: Tensor, slopes: Tensor, policy: Distribution, at: Tensor) -> Tensor:
    """Summed over a reply's tokens, it has the value and the gradient of the reply's loss."""
    return values[at] - slopes[at] * (policy.sampled - policy.sampled.detach())


def logprobs_now(batch: Batch, in_update: Sequence[int]) -> Tensor:
    """[positions]: the policy's, with these replies scored again after the step's last update."""
    policy, replies = View(batch.step.policy), [batch.trajectories[r] for r in sorted(in_update)]
    mask = torch.isin(batch.rows, batch.rows.new_tensor(in_update))
    now = logprobs_under(policy, batch.step, replies)
    return batch.scores(policy).sampled.masked_scatter(mask, now)
