"""Makes sure that Ctrl-C ends a command, wherever it lands.

Python drops what a finalizer raises, and an export runs one for every tensor. Libraries drop a
KeyboardInterrupt too, above all while they are imported, or turn it into an error of their own.
"""

import _thread
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_INTERRUPTED = 128 + signal.SIGINT
_REPEAT_AFTER_S = 0.01


@contextmanager
def ending_on_ctrl_c() -> Iterator[None]:
    """The block unwinds, and the process then exits with the status that a shell would show."""
    presses, has_ended, report_lost = 0, False, sys.unraisablehook

    class Press(KeyboardInterrupt):
        def __del__(self) -> None:
            if not has_ended:
                _thread.start_new_thread(press_again, ())  # `threading` would take locks.

    def press_again() -> None:
        time.sleep(_REPEAT_AFTER_S)
        if not has_ended:
            _thread.interrupt_main()

    def unwind(number: int, frame: object) -> None:
        nonlocal presses
        presses += 1
        if not has_ended and not _is_unwinding(sys.exception()):
            raise Press

    is_main = threading.current_thread() is threading.main_thread()
    # A job in the background ignores the signal, and goes on doing so.
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        sys.unraisablehook = lambda lost: None if lost.exc_type is Press else report_lost(lost)
        signal.signal(signal.SIGINT, unwind)
        yield
    finally:
        has_ended = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = report_lost
        if presses:
            raise SystemExit(_INTERRUPTED)


def _is_unwinding(error: BaseException | None) -> bool:
    """A second press must not cut short the clean-up that the first began."""
    if error is None:
        return False
    return isinstance(error, KeyboardInterrupt) or _is_unwinding(error.__context__)
