"""The command `itercast simulate`."""

from typing import Any

from itercast.api.simulate import OPTIONS, simulate
from itercast.cli.options import Json, SystemOption, TraceOrModel, with_options
from itercast.cli.output import show, working


@with_options(OPTIONS)
def command(
    trace: TraceOrModel, system: SystemOption, as_json: Json = False, **keywords: Any
) -> None:
    """Predict the time of one iteration.

    \b
    Examples:
      itercast simulate resnet50.etz --system ethernet-10g --fusion asc-wfbp
      itercast simulate resnet50.etz --system dgx-h100 --ranks 512 --explain
      itercast simulate llama3-8b --zero 3 --seq-len 8192 --system dgx-h100
    """
    with working(f"Simulating {trace}"):
        result = simulate(trace, system, **keywords)
    show(result, as_json)
