"""The command that fits a system to measurements."""

from pathlib import Path
from typing import Annotated

import typer

import itercast
from itercast.cli import options
from itercast.cli.options import option
from itercast.cli.output import show, working
from itercast_schemas.file_kinds import FileKind
from itercast_schemas.files import check_output


def calibrate(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Output of nccl-tests.")],
    system: options.SystemOption,
    output: Annotated[Path | None, option("--output", "FILE", "The system to write.", "-o")] = None,
    settings: options.Settings = None,
    kind: Annotated[str | None, option("--kind", "KIND", "For logs that name no test.")] = None,
    ranks: Annotated[int | None, option("--ranks", "N", "For logs that list no devices.")] = None,
    ranks_per_node: Annotated[
        int | None, option("--ranks-per-node", "N", "Default: the ranks of a host.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Fit a system to the output of nccl-tests.

    \b
    Example:
      itercast calibrate one_node.txt four_nodes.txt --system dgx-h100 -o ours.yaml
    """
    if output:
        check_output(output, FileKind.SYSTEM, *logs, system)
    with working("Fitting"):
        calibration = itercast.calibrate(
            logs,
            system,
            overrides=options.overrides(settings),
            kind=kind,
            ranks=ranks,
            ranks_per_node=ranks_per_node,
        )
    if output:
        calibration.save(output)
    show(calibration, as_json)
