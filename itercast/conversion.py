"""Writes a trace in our format or another team's."""

from collections.abc import Mapping
from pathlib import Path

from itercast.loading import FilePath, TraceSource, as_file, as_trace
from itercast.tabular import write_graphml, write_layers
from itercast_schemas.anonymizer import anonymized
from itercast_schemas.errors import ConfigError, unknown_name
from itercast_schemas.file_kinds import FileKind
from itercast_schemas.files import check_output
from itercast_schemas.plan import PlanSource, load_plan
from itercast_schemas.signals import clean_exit_on_signals
from itercast_simulator.compute.timer import ComputeTimer
from itercast_simulator.system_files.loader import SystemSource, load_system
from itercast_simulator.system_files.parser import parse_accelerator

_CHAKRA_FLAGS = ("--ranks", "--fusion", "--scheduler", "--streams", "--chunks", "--plan")
_TIMING_FLAGS = ("--system", "--astra-system", "--set", "--accelerator", "--compute")
_FLAGS_OF = {
    "etz": (),
    "chakra": (*_TIMING_FLAGS, *_CHAKRA_FLAGS, "--keep-metadata"),
    "layers": _TIMING_FLAGS,
    "graphml": (),
}
_FORMAT_OF_SUFFIX = {".csv": "layers", ".graphml": "graphml"}
_KIND_OF_FORMAT = {"etz": FileKind.TRACE, "layers": FileKind.LAYERS, "graphml": FileKind.GRAPHML}


@clean_exit_on_signals()
def convert(
    trace: TraceSource,
    output: FilePath,
    *,
    to: str | None = None,
    anonymize: bool = False,
    system: SystemSource | None = None,
    astra_system: FilePath | None = None,
    ranks: int | None = None,
    overrides: Mapping[str, object] | None = None,
    accelerator: str | None = None,
    compute: str | None = None,
    fusion: str | None = None,
    scheduler: str | None = None,
    streams: int | None = None,
    chunks: int | None = None,
    plan: PlanSource | None = None,
    keep_metadata: bool = False,
) -> list[str]:
    """Write `trace` as `etz`, `chakra`, `layers` or `graphml`, and return the warnings.

    `to` defaults to what the suffix `.csv` or `.graphml` says, and else to `etz`. The other
    keywords are the options of `itercast convert`.
    """
    path = Path(output)
    to = _FORMAT_OF_SUFFIX.get(path.suffix.lower(), "etz") if to is None else to
    if to not in _FLAGS_OF:
        raise ConfigError(unknown_name("format", to, _FLAGS_OF))
    timing = (system, astra_system, overrides or None, accelerator, compute)
    values = (*timing, ranks, fusion, scheduler, streams, chunks, plan, keep_metadata or None)
    flags = zip(_FLAGS_OF["chakra"], values, strict=True)
    if unused := [flag for flag, value in flags if value is not None and flag not in _FLAGS_OF[to]]:
        raise ConfigError(f"{', '.join(unused)} would do nothing for --to {to}.")
    if system is None and (to == "chakra" or astra_system or overrides):
        raise ConfigError(f"--to {to} needs --system here, for the ranks and the accelerator.")
    if anonymize and (plan is not None or keep_metadata):
        raise ConfigError(
            "--anonymize removes the names and metadata that --plan or --keep-metadata need."
        )
    file = as_file(trace)
    inputs = (*(file.files() if file else ()), system, astra_system, plan)
    if to == "chakra":
        from itercast.chakra_export import check_folder

        check_folder(path, *inputs)
    else:
        check_output(path, _KIND_OF_FORMAT[to], *inputs)
    cluster = None
    if system is not None:
        cluster = load_system(
            system,
            ranks=ranks,
            overrides=overrides,
            accelerator=accelerator,
            astra_system=astra_system,
        )
    loaded = as_trace(trace)
    written = anonymized(loaded) if anonymize else loaded
    warnings = [*loaded.warnings, *(cluster.warnings if cluster else ())]
    if to == "etz":
        written.save(path)
    elif to == "chakra":
        from itercast.chakra_export import write_chakra

        assert cluster is not None
        warnings += write_chakra(
            written,
            path,
            cluster,
            fusion=fusion,
            scheduler=scheduler,
            streams=streams,
            chunks=chunks,
            compute=compute,
            plan=None if plan is None else load_plan(plan),
            keep_metadata=keep_metadata,
        )
    elif to == "layers":
        device = (
            cluster.accelerator
            if cluster
            else parse_accelerator(accelerator)
            if accelerator
            else None
        )
        warnings += write_layers(written, path, ComputeTimer(device, compute, trace=loaded))
    else:
        write_graphml(written, path)
    return list(dict.fromkeys(warnings))
