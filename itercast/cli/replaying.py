"""The commands that simulate."""

from pathlib import Path
from typing import Annotated

import typer

import itercast
from itercast.cli import options
from itercast.cli.options import option
from itercast.cli.output import show, working
from itercast.loading import TraceFile
from itercast.outputs import check_outputs
from itercast.simulation import COLLECTIVE_KINDS


def simulate(
    trace: options.TraceArgument,
    system: options.SystemOption,
    fusion: options.Fusion = None,
    scheduler: options.Scheduler = None,
    streams: options.Streams = None,
    chunks: options.Chunks = None,
    ranks: options.Ranks = None,
    settings: options.Settings = None,
    astra_system: options.AstraSystem = None,
    accelerator: options.Accelerator = None,
    compute: options.ComputeMode = None,
    slow_ranks: options.SlowRanks = None,
    no_fold: options.NoFold = False,
    runnable: options.Runnable = False,
    groups: options.Groups = None,
    element_bytes: options.ElementBytes = None,
    step: options.Step = None,
    plan: options.PlanFile = None,
    recorded: Annotated[
        bool, option("--recorded", None, "Collectives take their measured times.")
    ] = False,
    save_plan: Annotated[Path | None, option("--save-plan", "FILE", "Store the plan.")] = None,
    explain: Annotated[
        bool, option("--explain", None, "Show the critical path, and what faster parts would gain.")
    ] = False,
    timeline: Annotated[
        Path | None, option("--timeline", "OUT.json", "Write a timeline for Perfetto.")
    ] = None,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Predict the time of one iteration.

    \b
    Examples:
      itercast simulate resnet50.etz --system ethernet-10g --fusion asc-wfbp
      itercast simulate resnet50.etz --system dgx-h100 --ranks 512 --explain
    """
    file = TraceFile(trace, groups, element_bytes, step)
    if save_plan:
        outputs = {"--save-plan": save_plan, "--timeline": timeline, "--report": report}
        check_outputs(outputs, (*file.files(), system, astra_system, plan))
    with working("Simulating"):
        result = itercast.simulate(
            file,
            system,
            fusion=fusion,
            scheduler=scheduler,
            streams=streams,
            chunks=chunks,
            ranks=ranks,
            overrides=options.overrides(settings),
            astra_system=astra_system,
            accelerator=accelerator,
            compute=compute,
            slow_ranks=options.slow_ranks(slow_ranks),
            fold=not no_fold,
            plan=plan,
            recorded=recorded,
            explain=explain,
            timeline=timeline,
            report=report,
            runnable=runnable,
        )
    if save_plan:
        result.plan.save(save_plan)
    show(result, as_json)


def compare(
    trace: options.TraceArgument,
    system: options.SystemOption,
    fusion: Annotated[
        list[str] | None, option("--fusion", "P,...", "Or all. Default: five.")
    ] = None,
    scheduler: Annotated[
        list[str] | None, option("--scheduler", "P,...", "Or all. Default: baseline, nccl, Themis.")
    ] = None,
    streams: options.Streams = None,
    chunks: options.Chunks = None,
    ranks: options.Ranks = None,
    settings: options.Settings = None,
    astra_system: options.AstraSystem = None,
    accelerator: options.Accelerator = None,
    compute: options.ComputeMode = None,
    slow_ranks: options.SlowRanks = None,
    no_fold: options.NoFold = False,
    runnable: options.Runnable = False,
    groups: options.Groups = None,
    element_bytes: options.ElementBytes = None,
    step: options.Step = None,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Show fusion policies and schedulers side by side.

    \b
    Example:
      itercast compare resnet50.etz --system dgx-a100 --ranks 1024
    """
    with working("Simulating"):
        comparison = itercast.compare(
            TraceFile(trace, groups, element_bytes, step),
            system,
            fusion=",".join(fusion) if fusion else None,
            scheduler=",".join(scheduler) if scheduler else None,
            streams=streams,
            chunks=chunks,
            ranks=ranks,
            overrides=options.overrides(settings),
            astra_system=astra_system,
            accelerator=accelerator,
            compute=compute,
            slow_ranks=options.slow_ranks(slow_ranks),
            fold=not no_fold,
            runnable=runnable,
            report=report,
        )
    show(comparison, as_json)


def collective(
    kind: Annotated[str, typer.Argument(metavar="KIND", help=", ".join(COLLECTIVE_KINDS) + ".")],
    size: Annotated[str, typer.Argument(metavar="SIZE", help="The full buffer, as in 1GB.")],
    system: options.SystemOption,
    scheduler: options.Scheduler = None,
    chunks: options.Chunks = None,
    ranks: options.Ranks = None,
    settings: options.Settings = None,
    astra_system: options.AstraSystem = None,
    as_json: options.Json = False,
) -> None:
    """Predict the time of one collective over all ranks.

    \b
    Example:
      itercast collective all-reduce 1GB --system themis-2d-sw-sw --scheduler themis
    """
    result = itercast.collective(
        kind,
        size,
        system,
        scheduler=scheduler,
        chunks=chunks,
        ranks=ranks,
        overrides=options.overrides(settings),
        astra_system=astra_system,
    )
    show(result, as_json)
