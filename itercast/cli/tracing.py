"""The commands that make and show traces."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import itercast
from itercast.cli import model_options, options
from itercast.cli.options import option
from itercast.cli.output import show, working
from itercast.loading import TraceFile
from itercast.report.plain import printable
from itercast_schemas.file_kinds import FileKind
from itercast_schemas.files import check_output


def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A workload's name, file.py:factory, package.module:factory, hf:ID_OR_FOLDER, "
            "an ONNX file, or a layer table.",
        ),
    ],
    output: Annotated[Path, option("--output", "OUT.etz", "The trace to write.", "-o")],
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
    loss: model_options.Loss = None,
    freeze: model_options.Freeze = None,
    measure: model_options.Measure = None,
    trust_remote_code: model_options.TrustRemoteCode = False,
    parallel: model_options.Parallel = None,
    sequence_parallel: model_options.SequenceParallel = False,
    tp_plan: model_options.TpPlan = None,
    world_size: model_options.WorldSize = None,
    zero: model_options.Zero = None,
    shard_size: model_options.ShardSize = None,
    micro_batches: model_options.MicroBatches = None,
    global_batch: model_options.GlobalBatch = None,
    pipeline: model_options.Pipeline = None,
    split: model_options.Split = None,
    placement: model_options.Placement = None,
    scatter_gather: model_options.ScatterGather = False,
    no_cache: Annotated[bool, option("--no-cache", None, "Trace a workload afresh.")] = False,
    as_json: options.Json = False,
) -> None:
    """Trace one training iteration of a model.

    \b
    Examples:
      itercast export resnet50 --batch 32 -o resnet50.etz
      itercast export my_model.py:build --autocast -o mine.etz
    """
    keywords = model_options.keywords(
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
        loss=loss,
        freeze=freeze,
        measure=measure,
        trust_remote_code=trust_remote_code,
        parallel=parallel,
        sequence_parallel=sequence_parallel,
        tp_plan=tp_plan,
        world_size=world_size,
        zero=zero,
        shard_size=shard_size,
        micro_batches=micro_batches,
        global_batch=global_batch,
        pipeline=pipeline,
        split=split,
        placement=placement,
        scatter_gather=scatter_gather,
    )
    check_output(output, FileKind.TRACE, model, model.rpartition(":")[0])
    with working(f"Exporting {model}") as progress:
        trace = itercast.export(model, **keywords, cache=not no_cache, progress=progress)
        progress("writing")
        trace.save(output)
    show(itercast.inspect(trace), as_json)
    print(f"Wrote {printable(str(output))}", file=sys.stderr)


def inspect(
    trace: options.TraceArgument,
    layers: Annotated[bool, option("--layers", None, "Show the table of layers.")] = False,
    depth: Annotated[int | None, option("--depth", "N", "Parts of a path that make a row.")] = None,
    accelerator: options.Accelerator = None,
    compute: options.ComputeMode = None,
    groups: options.Groups = None,
    element_bytes: options.ElementBytes = None,
    step: options.Step = None,
    as_json: options.Json = False,
) -> None:
    """Show a trace's totals, provenance and layers.

    \b
    Example:
      itercast inspect resnet50.etz --layers --accelerator a100-sxm
    """
    with working("Reading"):
        summary = itercast.inspect(
            TraceFile(trace, groups, element_bytes, step),
            layers=layers,
            depth=depth,
            accelerator=accelerator,
            compute=compute,
        )
    show(summary, as_json)
