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
        self.label, self.total = label, total
        self.done = self.done_at_start = float(done)
        self.started = self.printed = time.monotonic()

    def advance(self, count: float) -> None:
        self.done += count
        now = time.monotonic()
        if count and now - self.printed >= SECONDS_BETWEEN_LINES:
            self.printed = now
            pace = (now - self.started) / (self.done - self.done_at_start)
            left = timedelta(seconds=round(pace * max(self.total - self.done, 0)))
            note(f"{self.label}: {self.done:.0f}/{self.total}, about {left} left")
