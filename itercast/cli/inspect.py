"""The command `itercast inspect`."""

from typing import Any

from itercast.api.inspect import OPTIONS, inspect
from itercast.cli.options import Json, TraceArgument, with_options
from itercast.cli.output import show, working


@with_options(OPTIONS)
def command(trace: TraceArgument, as_json: Json = False, **keywords: Any) -> None:
    """Show a trace's totals, provenance and layers.

    \b
    Example:
      itercast inspect resnet50.etz --layers --accelerator a100-sxm
    """
    with working("Reading"):
        summary = inspect(trace, **keywords)
    show(summary, as_json)
