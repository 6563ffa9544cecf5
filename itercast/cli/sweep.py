"""The command `itercast sweep`."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any

from itercast.api.sweep import OPTIONS, sweep
from itercast.cli.options import SYSTEM, Json, TraceOrModel, option, with_options
from itercast.cli.output import counting, show, show_written
from itercast_schemas.errors import ConfigError
from itercast_schemas.options import Pairs

_VARY = Pairs(
    "An option's name, a --set path, tp, pp or ep. A flag takes on and off. Repeatable.",
    "KEY=V1,V2...",
    flag="--vary",
    example="ranks=8,64,512",
    takes_commas=False,
)
_OUTPUT = OPTIONS["output"]


@with_options(OPTIONS)
def command(
    trace: TraceOrModel,
    vary: Annotated[list[str], option(_VARY.flag, _VARY.metavar, _VARY.help)],
    output: Annotated[Path, option(_OUTPUT.flag, _OUTPUT.metavar, _OUTPUT.help, "-o")],
    system: Annotated[str | None, SYSTEM] = None,
    as_json: Json = False,
    **keywords: Any,
) -> None:
    """Simulate every combination of some settings.

    \b
    Examples:
      itercast sweep resnet50.etz --system dgx-a100 -o scaling.csv \\
          --vary ranks=8,64,512 --vary dimensions.ib.bandwidth=50Gb/s,200Gb/s
      itercast sweep llama3-8b --system dgx-h100 --global-batch 256 \\
          --vary tp=1,2,4,8 --vary pp=1,2,4 -o layouts.csv
    """
    if "cluster" in keywords:
        # Dask logs tracebacks of the failures that the sweep reports in its own words.
        logging.disable(logging.ERROR)
    values = _VARY.parsed(vary)
    try:
        with counting("Sweeping") as progress:
            summary = sweep(trace, system, values, output=output, progress=progress, **keywords)
    except KeyboardInterrupt:
        print("Stopped. The finished points are saved, and --resume goes on.", file=sys.stderr)
        raise
    show(summary, as_json)
    show_written(output)
    if not summary.best:
        raise ConfigError("every point failed.")
