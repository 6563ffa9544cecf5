"""Lets SIGTERM and SIGHUP run `finally` blocks, as Ctrl-C does. Batch systems end jobs so."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ENDING = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def clean_exit_on_signals() -> Iterator[None]:
    """The block unwinds, and the process then exits with the status that a shell would show.

    A signal that the program handles or ignores itself, as under `nohup`, is left to it.
    """
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        # A second signal must not cut short the clean-up that the first began.
        if len(received) == 1 or sys.exception() is None:
            raise KeyboardInterrupt

    may_handle = threading.current_thread() is threading.main_thread()
    taken = [each for each in _ENDING if may_handle and signal.getsignal(each) is signal.SIG_DFL]
    try:
        for each in taken:
            signal.signal(each, unwind)
        yield
    finally:
        for each in taken:
            signal.signal(each, signal.SIG_DFL)
        if received:
            raise SystemExit(128 + received[0])


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A process that is started in the block stays deaf to them. This one gets them after it."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
