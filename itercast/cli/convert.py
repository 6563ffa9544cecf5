"""The command `itercast convert`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from itercast.api.convert import OPTIONS, convert
from itercast.cli.options import Json, TraceArgument, option, with_options
from itercast.cli.output import show_json, show_warnings, show_written, working
from itercast.report.plain import printable


@with_options(OPTIONS)
def command(
    trace: TraceArgument,
    output: Annotated[Path, option("--output", "OUT", "The file, or for chakra the folder.", "-o")],
    as_json: Json = False,
    **keywords: Any,
) -> None:
    """Write a trace in another format.

    \b
    Examples:
      itercast convert profile.json.gz -o run.etz --anonymize
      itercast convert resnet50.etz -o astra/ --to chakra --system dgx-a100 --ranks 16
    """
    with working("Converting"):
        warnings = convert(trace, output, **keywords)
    if as_json:
        show_json({"output": str(output), "warnings": warnings})
    show_warnings(warnings)
    show_written(output)
    if keywords.get("to") == "chakra":
        from itercast.chakra_export.writer import astra_command

        print(f"To run it: {printable(astra_command(output))}", file=sys.stderr)
