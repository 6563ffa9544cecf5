"""The command `itercast check`."""

from typing import Any

import typer

from itercast.api.check import OPTIONS, check
from itercast.cli.options import Json, TraceArgument, with_options
from itercast.cli.output import FOUND_SOMETHING, show, working


@with_options(OPTIONS)
def command(trace: TraceArgument, as_json: Json = False, **keywords: Any) -> None:
    """Look for damage, cycles, and calls that do not match. Exits 1 if it finds any.

    \b
    Example:
      itercast check their_traces/
    """
    with working("Checking"):
        findings = check(trace, **keywords)
    show(findings, as_json)
    raise typer.Exit(0 if findings.ok else FOUND_SOMETHING)
