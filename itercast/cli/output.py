"""Standard output carries the answer alone. Progress and warnings go to standard error."""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, Protocol, TypeAlias

from itercast.report.plain import printable, warning_lines
from itercast_schemas.signals import signals_blocked

FOUND_SOMETHING = 1
_QUIET_S = 2
_LOG_EVERY_S = 10
_Update: TypeAlias = Callable[[str, float | None], None]
"""Takes what is being done, and the share of the work that is done if that is known."""


class Answer(Protocol):
    @property
    def warnings(self) -> list[str]: ...

    def to_dict(self) -> dict[str, Any]: ...


def show(answer: Answer, as_json: bool) -> None:
    warnings = warning_lines(answer.warnings)
    if as_json:
        show_json(answer.to_dict())
    else:
        show_text(repr(answer).removesuffix(warnings).rstrip())
    show_warnings(answer.warnings)


def show_warnings(warnings: list[str]) -> None:
    if warnings:
        print(warning_lines(warnings), file=sys.stderr)


def show_written(path: object) -> None:
    print(f"Wrote {printable(str(path))}", file=sys.stderr)


def show_json(document: dict[str, Any]) -> None:
    show_text(json.dumps(document, indent=2, allow_nan=False))


def show_text(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as cause:
        cause.filename = "standard output"
        raise


@contextmanager
def working(task: str) -> Iterator[Callable[[str], None]]:
    """Shows what is being done and for how long. What a model prints stays off standard output."""
    display = _spinner if sys.stderr.isatty() else _log
    with redirect_stdout(sys.stderr), display(printable(task)) as update:
        yield lambda words: update(printable(f"{task}: {words}"), None)


@contextmanager
def counting(task: str) -> Iterator[Callable[[int, int], None]]:
    """As `working`, with how many are done of how many."""
    display = _spinner if sys.stderr.isatty() else _log
    with redirect_stdout(sys.stderr), display(task) as update:
        yield lambda done, total: update(f"{task}: {done:,} of {total:,}", done / max(total, 1))


@contextmanager
def _spinner(text: str) -> Iterator[_Update]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeElapsedColumn(),
        progress.BarColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as display:
        line = display.add_task(text, total=None)
        yield lambda text, share: display.update(
            line, description=text, completed=share, total=None if share is None else 1
        )


@contextmanager
def _log(text: str) -> Iterator[_Update]:
    """A thread writes the lines, so that they also come from work that reports nothing."""
    stream, start_s, ended = sys.stderr, time.monotonic(), threading.Event()

    def write_lines() -> None:
        wait_s = _QUIET_S
        with suppress(OSError):
            while not ended.wait(wait_s):
                stream.write(f"{text} ({time.monotonic() - start_s:.0f} s)\n")
                stream.flush()
                wait_s = _LOG_EVERY_S

    def update(new_text: str, _share: float | None) -> None:
        nonlocal text
        text = new_text

    writer = threading.Thread(target=write_lines, daemon=True)
    with signals_blocked():
        writer.start()
    try:
        yield update
    finally:
        ended.set()
        writer.join()
