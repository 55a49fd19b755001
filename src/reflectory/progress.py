"""Progress with time left: a bar on a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

SECONDS_BETWEEN_LINES = 15


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def note_counts(counts: Mapping[str, int]) -> None:
    note(", ".join(f"{name}: {count:,}" for name, count in counts.items()))


@contextmanager
def progress(label: str | None, total: int, done: int = 0) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes how many more units have finished. No label, no output."""
    if label is None:
        yield lambda _: None
    elif sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=_CONSOLE, speed_estimate_period=600, transient=True) as bar:
            task = bar.add_task(escape(label), total=total, completed=done)
            yield lambda count: bar.advance(task, count)
    else:
        yield _LogLines(label, total, done).advance


# Bars share one console so that validation's can appear inside training's.
_CONSOLE = Console(stderr=True)


class _LogLines:
    def __init__(self, label: str, total: int, done: int) -> None:
        self.label, self.total, self.done = label, total, float(done)
        self.printed = time.monotonic()
        # Pace is timed from the first advance, which also pays for starting up.
        self.paced_from: tuple[float, float] | None = None  # when, and how much was done then

    def advance(self, count: float) -> None:
        if not count:
            return
        self.done += count
        now = time.monotonic()
        if now - self.printed >= SECONDS_BETWEEN_LINES:
            self.printed = now
            note(f"{self.label}: {self.done:.0f}/{self.total}{self._time_left(now)}")
        self.paced_from = self.paced_from or (now, self.done)

    def _time_left(self, now: float) -> str:
        if not self.paced_from or self.done <= self.paced_from[1]:
            return ""
        since, done_then = self.paced_from
        pace = (now - since) / (self.done - done_then)
        return f", about {timedelta(seconds=round(pace * max(self.total - self.done, 0)))} left"
