"""The command `itercast compare`."""

from typing import Any

from itercast.api.compare import OPTIONS, compare
from itercast.cli.options import Json, SystemOption, TraceOrModel, with_options
from itercast.cli.output import counting, show


@with_options(OPTIONS)
def command(
    trace: TraceOrModel, system: SystemOption, as_json: Json = False, **keywords: Any
) -> None:
    """Show fusion policies and schedulers side by side.

    \b
    Example:
      itercast compare resnet50.etz --system dgx-a100 --ranks 1024
    """
    with counting("Comparing policies") as progress:
        comparison = compare(trace, system, progress=progress, **keywords)
    show(comparison, as_json)
