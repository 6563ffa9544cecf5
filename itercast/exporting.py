"""Makes traces from models."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from itercast.built_ins import export_workload
from itercast.requirements import require
from itercast.sources import HUGGING_FACE_PREFIX, Source, identify
from itercast.version import __version__
from itercast_schemas.errors import ConfigError, ExportError
from itercast_schemas.layout import EXPERT_PARALLEL, TENSOR_PARALLEL
from itercast_schemas.trace import Trace
from itercast_tracegen.importers.layer_table import read_layer_table
from itercast_tracegen.options import ExportOptions, InputSpec, Progress, TensorParallelStyles
from itercast_tracegen.parallel.options import ParallelOptions
from itercast_tracegen.parallel.transform import parallelize

if TYPE_CHECKING:
    import torch

_INPUT_SPEC = re.compile(r"(?:scalar|([1-9]\d*(?:x[1-9]\d*)*))(?::(\w+))?")


def export(
    model: str | os.PathLike[str] | Callable[..., Any],
    example_inputs: Any = None,
    *,
    batch: int | None = None,
    seq_len: int | None = None,
    inputs: Mapping[str, str | Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    config: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    autocast: bool = False,
    grad_dtype: str | None = None,
    checkpointing: str | None = None,
    optimizer: str | None = None,
    attention: str | None = None,
    loss: str | Callable[..., Any] | None = None,
    freeze: str | Sequence[str] = (),
    measure: "str | torch.device | None" = None,
    trust_remote_code: bool = False,
    parallel: Mapping[str, int] | None = None,
    sequence_parallel: bool = False,
    tp_plan: TensorParallelStyles | None = None,
    world_size: int | None = None,
    zero: int | None = None,
    shard_size: int | None = None,
    micro_batches: int | None = None,
    global_batch: int | None = None,
    pipeline: str | None = None,
    split: str | Sequence[str] = (),
    placement: str | Sequence[str] = (),
    scatter_gather: bool = False,
    cache: bool = True,
    progress: Callable[[str], None] | None = None,
) -> Trace:
    """Trace one training iteration, without a GPU and without weights in memory.

    `model` is a `torch.nn.Module` with its `example_inputs`, a factory function, or anything that
    `itercast export` takes. The keywords are that command's options. `inputs` maps names to
    shapes such as `(2, 128)` or `"2x128:int64"`. `progress` is told what is being done.
    """
    mappings = {"inputs": inputs, "dims": dims, "config": config, "parallel": parallel}
    for keyword, given in mappings.items():
        if not isinstance(given, Mapping | None):
            raise ConfigError(f"{keyword} takes a dict of names and values, not {given!r:.60}.")
    plan = ParallelOptions(
        sizes=dict(parallel or {}),
        world_size=world_size,
        zero=zero,
        shard_size=shard_size,
        micro_batches=micro_batches,
        global_batch=global_batch,
        pipeline=pipeline,
        split=_listed(split),
        placement=_listed(placement),
        scatter_gather=scatter_gather,
    )
    if scatter_gather and sequence_parallel:
        raise ConfigError(
            "--sequence-parallel splits the messages already. Leave out --scatter-gather."
        )
    options = ExportOptions(
        batch=batch,
        seq_len=seq_len,
        inputs={name: _input_spec(name, spec) for name, spec in (inputs or {}).items()},
        dims=dict(dims or {}),
        config=dict(config or {}),
        dtype=dtype,
        autocast=autocast,
        grad_dtype=grad_dtype,
        checkpointing=checkpointing,
        optimizer=optimizer,
        attention=attention,
        loss=loss,
        freeze=(freeze,) if isinstance(freeze, str) else tuple(freeze),
        measure=str(measure) if measure else None,
        trust_remote_code=trust_remote_code,
        tp=_shards(plan, TENSOR_PARALLEL),
        ep=_shards(plan, EXPERT_PARALLEL),
        sequence_parallel=sequence_parallel,
        tp_plan=tp_plan,
    )
    if isinstance(model, str | os.PathLike):
        if example_inputs is not None:
            raise ConfigError("example_inputs go with a module. For a name or file, use inputs=.")
        trace = _export_named(model, options, plan, cache, progress)
    else:
        trace = _within_autocast(
            lambda asked: _export_object(model, example_inputs, asked, plan, progress), options
        )
    trace = parallelize(trace, plan)
    versions = trace.provenance.versions | {"itercast": __version__}
    return replace(trace, provenance=replace(trace.provenance, versions=versions))


def _within_autocast(make: Callable[[ExportOptions], Trace], options: ExportOptions) -> Trace:
    """A `torch.autocast` around the export counts, as it would around a training step."""
    if not sys.modules.get("torch"):
        return make(options)
    from itercast_tracegen.pytorch.autocast import with_enclosing_autocast

    options, warnings = with_enclosing_autocast(options)
    trace = make(options)
    return replace(trace, warnings=(*trace.warnings, *warnings))


def _shards(plan: ParallelOptions, axis: str) -> int | None:
    size = plan.sizes.get(axis, 1)
    return size if size > 1 else None


def _listed(names: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(name.strip() for name in (names.split(",") if isinstance(names, str) else names))


def _input_spec(name: str, spec: str | Sequence[int]) -> InputSpec:
    text = spec if isinstance(spec, str) else "x".join(map(str, spec)) or "scalar"
    match = _INPUT_SPEC.fullmatch(text.strip().lower())
    if match is None:
        raise ConfigError(
            f"--input {name}: expected a shape such as 2x3x224x224 or 2x128:int64, not {spec!r}."
        )
    return InputSpec(tuple(map(int, match[1].split("x"))) if match[1] else (), match[2])


def _export_named(
    model: str | os.PathLike[str],
    options: ExportOptions,
    plan: ParallelOptions,
    cache: bool,
    progress: Progress | None,
) -> Trace:
    source, text = identify(model, ExportError), os.fspath(model)
    if source is Source.ARCHIVE:
        raise ExportError(
            f"{text}: a trace or a file of weights, not a model. A trace needs no export. "
            "For a PyTorch model, name the function that builds it, as in model.py:build."
        )
    if source in (Source.CHAKRA, Source.PROFILER, Source.ASTRA_WORKLOAD):
        raise ExportError(
            f"{text} is {source.value}, which needs no export: every command takes it as TRACE. "
            f"To store it, run: itercast convert {shlex.quote(text)} -o model.etz"
        )
    if options.is_sharded and source in (Source.TABLE, Source.ONNX):
        raise ConfigError(
            f"--parallel {TENSOR_PARALLEL if options.tp else EXPERT_PARALLEL} cannot be applied "
            f"to {source.value}: shards are recorded by running them, which takes a PyTorch "
            "model. Pipelines and ZeRO work on any model."
        )
    if source is Source.TABLE:
        trace = read_layer_table(Path(text))
        options.refuse_all_but(source.value)
        return trace
    if source is Source.ONNX:
        from itercast_tracegen.onnx import trace_onnx

        return trace_onnx(Path(text), options, progress=progress)
    return _within_autocast(
        lambda asked: _export_named_module(source, text, asked, plan, cache, progress), options
    )


def _export_named_module(
    source: Source,
    text: str,
    options: ExportOptions,
    plan: ParallelOptions,
    cache: bool,
    progress: Progress | None,
) -> Trace:
    if source is Source.WORKLOAD:
        return export_workload(text, options, plan, cache, progress)
    require("torch", extra="hf" if source is Source.HUGGING_FACE else "torch")
    from itercast_tracegen import pytorch

    if source is Source.HUGGING_FACE:
        require("transformers", extra="hf")
        model_id = text.removeprefix(HUGGING_FACE_PREFIX)
        return pytorch.trace_hugging_face(
            model_id, options, world_size=plan.world_size, progress=progress
        )
    return pytorch.trace_factory(
        text, options, name=Path(text).name, world_size=plan.world_size, progress=progress
    )


def _export_object(
    model: Callable[..., Any],
    inputs: Any,
    options: ExportOptions,
    plan: ParallelOptions,
    progress: Progress | None,
) -> Trace:
    require("torch", extra="torch")
    import torch

    from itercast_tracegen import pytorch

    if isinstance(model, torch.nn.Module):
        return pytorch.trace_module(
            model, inputs, options, world_size=plan.world_size, progress=progress
        )
    if not callable(model):
        raise ExportError(f"expected a module, a factory or a name, not a {type(model).__name__}.")
    if inputs is not None:
        raise ConfigError("a factory returns its own example inputs: (module, example_inputs).")
    name = getattr(model, "__name__", "factory")
    return pytorch.trace_factory(
        model, options, name=name, world_size=plan.world_size, progress=progress
    )
