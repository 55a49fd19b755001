"""What a person sees of training: a line of metrics, and on request a few replies."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from reflectory.engine import distributed
from reflectory.progress import note, progress
from reflectory.training.checkpoints import Progress
from reflectory.training.replies import reply_lines
from reflectory.training.settings import Logging

SECONDS_BETWEEN_LINES = 10
PACE_STEPS = 20  # the time left is estimated from so many recent steps
# A step shows those of these metrics that it has.
COLUMNS = {
    "reward": "reward {:.3f}",
    "loss": "loss {:.3g}",
    "length": "length {:.0f}",
    "entropy": "entropy {:.3f}",
    "kl/teacher": "KL to teacher {:.3g}",
    "loss/kl": "KL to reference {:.3g}",
    "kl/sampler": "KL to sampler {:.2g}",
    "clipped_share": "clipped {:.1%}",
}


@contextmanager
def showing_steps(
    method: str, state: Progress, first: int, total: Callable[[], int], settings: Logging
) -> Iterator[Callable[[], None]]:
    """Around a phase that began at step `first`. Call what it yields after each step."""
    if distributed.local_rank():
        yield lambda: None
        return
    printed_at = -math.inf
    # A bar needs a total that stays as it is.
    has_bar = sys.stderr.isatty() and not state.phases[-1].get("limits")
    with progress(f"Training {method}" if has_bar else None, total(), state.step) as advance:

        def show() -> None:
            nonlocal printed_at
            advance(1)
            if settings.every_steps:
                is_due = state.step % settings.every_steps == 0 or printed_at == -math.inf
            else:
                is_due = time.monotonic() - printed_at >= SECONDS_BETWEEN_LINES
            replies = [reply for reply in state.replies if reply["step"] == state.step]
            if is_due or replies or state.step == total():
                note(f"Training {method}: {_metrics_line(state.history, first, total())}")
                printed_at = time.monotonic()
            for reply in replies:
                note(reply_lines(reply))

        yield show


def _metrics_line(history: Sequence[Mapping[str, float]], first: int, total: int) -> str:
    row, done = history[-1], len(history)
    pace = fmean(step.get("seconds", 0) for step in history[max(first, done - PACE_STEPS) :])
    left = timedelta(seconds=round(pace * (total - done)))
    shown = {name: column.format(row[name]) for name, column in COLUMNS.items() if name in row}
    parts = [f"{n.partition('/')[2]} {v:.3g}" for n, v in row.items() if n.startswith("reward/")]
    if parts and "reward" in shown:
        shown["reward"] += f" ({', '.join(parts)})"
    return ", ".join([f"step {done}/{total}", *shown.values(), f"about {left} left"])
