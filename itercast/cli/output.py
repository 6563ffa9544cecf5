"""Standard output carries the answer alone. Progress and warnings go to standard error."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, Protocol

from itercast.report.plain import printable, warning_lines

FOUND_SOMETHING = 1
_LOG_EVERY_S = 10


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
    """Shows a spinner on a terminal, and keeps what a model prints off standard output."""
    with redirect_stdout(sys.stderr):
        if not sys.stderr.isatty():
            yield lambda _: None
            return
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(printable(task))) as status:
            yield lambda words: status.update(Text(printable(f"{task}: {words}")))


@contextmanager
def counting(task: str) -> Iterator[Callable[[int, int], None]]:
    """As `working`, with a bar. In a log, a line every so often stands for it."""
    with redirect_stdout(sys.stderr):
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import MofNCompleteColumn, Progress

            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
                line = bar.add_task(task, total=None)
                yield lambda done, total: bar.update(line, completed=done, total=total)
            return
        told_s = time.monotonic()

        def tell(done: int, total: int) -> None:
            nonlocal told_s
            if time.monotonic() - told_s >= _LOG_EVERY_S:
                told_s = time.monotonic()
                print(f"{task}: {done:,} of {total:,}", file=sys.stderr)

        yield tell
