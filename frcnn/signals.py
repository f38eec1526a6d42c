"""The signals that ask a run to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGINT", "SIGUSR1")]


@dataclass
class StopRequest:
    signal: int = 0  # the one that came; 0 until then


@contextmanager
def noting_stop_signals() -> Iterator[StopRequest]:
    """Note a stop signal for the loop to act on between steps."""
    request = StopRequest()

    def note(number: int, _frame: object) -> None:
        request.signal = number

    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in STOP_SIGNALS if in_main_thread}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Put them off for a moment. A process started meanwhile cannot be hit while it sets up."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
