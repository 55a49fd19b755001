"""Putting off Ctrl-C and SIGTERM until the step in hand is finished and saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from reflectory.engine import distributed
from reflectory.errors import ReflectoryError
from reflectory.progress import note


class StopRequest:
    def __init__(self) -> None:
        self._signals: set[int] = set()

    def receive(self, number: int, _frame: object) -> None:
        """A second Ctrl-C stops at once. SIGTERM often comes twice, from several supervisors."""
        is_repeat = number in self._signals
        self._signals.add(number)
        if number == signal.SIGINT and is_repeat:
            raise KeyboardInterrupt
        if number == signal.SIGINT and not distributed.local_rank():
            with suppress(RuntimeError):  # the signal came in the middle of another write
                note("\nStopping once this step is saved. Press Ctrl-C again to stop at once.")

    def agreed(self) -> set[int]:
        """The signals that any process has had, since all must stop at the same step."""
        return set().union(*distributed.all_gather_object(set(self._signals)))


def stop(signals: set[int], saved_step: int) -> None:
    """Raise if there is a signal: KeyboardInterrupt for Ctrl-C, as Python itself would."""
    message = f"Stopped on request, with step {saved_step} saved. Run again to resume."
    if signal.SIGINT in signals:
        if not distributed.local_rank():
            note(message)
        raise KeyboardInterrupt
    if signals:
        raise ReflectoryError(message)


@contextmanager
def deferring_stops() -> Iterator[StopRequest]:
    request = StopRequest()
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():  # only it can handle signals
            for number in (signal.SIGINT, signal.SIGTERM):
                # A shell tells a job in the background to ignore Ctrl-C.
                if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    handlers.callback(signal.signal, number, previous)
                    signal.signal(number, request.receive)
        yield request
