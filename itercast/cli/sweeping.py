"""The command that simulates a grid of settings."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

import itercast
from itercast.cli import model_options, options
from itercast.cli.options import option
from itercast.cli.output import counting, show
from itercast.loading import TraceFile
from itercast.report.plain import printable


def sweep(
    trace: Annotated[
        str, typer.Argument(metavar="TRACE", help="A trace, or a model to export for each layout.")
    ],
    vary: Annotated[
        list[str],
        option(
            "--vary", "KEY=V1,V2...", "An option's name, a --set path, tp, pp or ep. Repeatable."
        ),
    ],
    output: Annotated[
        Path, option("--output", "OUT.csv", "The rows; .jsonl for JSON Lines.", "-o")
    ],
    system: Annotated[
        str | None, option("--system", "S", "A YAML file, or a preset's name.")
    ] = None,
    resume: Annotated[bool, option("--resume", None, "Keep OUT's rows that still hold.")] = False,
    workers: Annotated[
        int | None, option("--workers", "N", "Local processes. Default: one for each core.")
    ] = None,
    cluster: Annotated[
        str | None, option("--cluster", "ADDRESS", "A Dask scheduler to use.")
    ] = None,
    report: options.Report = None,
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
    runnable: options.Runnable = False,
    groups: options.Groups = None,
    element_bytes: options.ElementBytes = None,
    step: options.Step = None,
    batch: model_options.Batch = None,
    seq_len: model_options.SeqLen = None,
    inputs: model_options.Inputs = None,
    dims: model_options.Dims = None,
    config: model_options.Config = None,
    dtype: model_options.Dtype = None,
    autocast: model_options.Autocast = False,
    grad_dtype: model_options.GradDtype = None,
    checkpointing: model_options.Checkpointing = None,
    optimizer: model_options.Optimizer = None,
    attention: model_options.Attention = None,
    trust_remote_code: model_options.TrustRemoteCode = False,
    parallel: model_options.Parallel = None,
    sequence_parallel: model_options.SequenceParallel = False,
    tp_plan: model_options.TpPlan = None,
    zero: model_options.Zero = None,
    shard_size: model_options.ShardSize = None,
    micro_batches: model_options.MicroBatches = None,
    global_batch: model_options.GlobalBatch = None,
    pipeline: model_options.Pipeline = None,
    placement: model_options.Placement = None,
    scatter_gather: model_options.ScatterGather = False,
    as_json: options.Json = False,
) -> None:
    """Simulate every combination of some settings.

    \b
    Examples:
      itercast sweep resnet50.etz --system dgx-a100 -o scaling.csv \\
          --vary ranks=8,64,512 --vary dimensions.ib.bandwidth=50Gb/s,200Gb/s
      itercast sweep llama3-8b --system dgx-h100 --global-batch 256 \\
          --vary tp=1,2,4,8 --vary pp=1,2,4 -o layouts.csv
    """
    export = model_options.keywords(
        batch=batch,
        seq_len=seq_len,
        inputs=inputs,
        dims=dims,
        config=config,
        dtype=dtype,
        autocast=autocast,
        grad_dtype=grad_dtype,
        checkpointing=checkpointing,
        optimizer=optimizer,
        attention=attention,
        trust_remote_code=trust_remote_code,
        parallel=parallel,
        sequence_parallel=sequence_parallel,
        tp_plan=tp_plan,
        zero=zero,
        shard_size=shard_size,
        micro_batches=micro_batches,
        global_batch=global_batch,
        pipeline=pipeline,
        placement=placement,
        scatter_gather=scatter_gather,
    )
    if cluster:
        # Dask logs tracebacks of the failures that the sweep reports in its own words.
        logging.disable(logging.ERROR)
    try:
        with counting("Sweeping") as progress:
            summary = itercast.sweep(
                TraceFile(trace, groups, element_bytes, step),
                system,
                options.pairs("--vary", "ranks=8,64,512", vary, lambda text: text.split(",")),
                output=output,
                resume=resume,
                workers=workers,
                cluster=cluster,
                report=report,
                export=export,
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
                runnable=runnable,
                progress=progress,
            )
    except KeyboardInterrupt:
        print("Stopped. The finished points are saved, and --resume goes on.", file=sys.stderr)
        raise
    show(summary, as_json)
    print(f"Wrote {printable(str(output))}", file=sys.stderr)
    if not summary.best:
        raise itercast.ConfigError("every point failed.")
