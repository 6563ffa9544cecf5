"""Refuses, before any work, what could only give errors or a false ranking."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any

from itercast import exporting
from itercast.simulation import simulate
from itercast.sweeping.grid import Grid, is_path, keyword_of
from itercast.sweeping.points import Job
from itercast_schemas.errors import ConfigError, ItercastError, unknown_name
from itercast_simulator.compute.timer import COMPUTE_MODES
from itercast_simulator.policies.policy import choose_policy
from itercast_simulator.system.model import System
from itercast_simulator.system_files.loader import load_system
from itercast_simulator.system_files.parser import parse_accelerator
from itercast_tracegen.options import ExportOptions
from itercast_tracegen.parallel.options import ParallelOptions

_POLICY_OPTIONS = ("fusion", "scheduler", "streams", "chunks")
_ESTIMATES_NEED = "An export of the model itself has the FLOPs and bytes that an estimate needs."


def check_usage(
    grid: Grid, options: Mapping[str, Any], export: Mapping[str, Any], resumes_nothing: bool
) -> None:
    for key in grid.values:
        if options.get(keyword_of(key)) is not None or key in (options["overrides"] or ()):
            raise ConfigError(f"{key} is both given and varied. Leave out one of them.")
    if options["system"] is None and "system" not in grid.values:
        raise ConfigError("name a system with --system, or several with --vary system=A,B.")
    if resumes_nothing:
        raise ConfigError("--resume needs the --output of the earlier run.")
    known = list(inspect.signature(exporting.export).parameters)[1:]
    if unknown := [name for name in export if name not in known]:
        raise ConfigError(unknown_name("export option", unknown[0], known))


def check_values(grid: Grid, options: Mapping[str, Any], systems: list[System]) -> None:
    """Each value alone. One that only some of the others rule out is a failed point instead."""
    for keyword, value in options.items():
        if value is not None:
            _check_value(keyword, value, systems[0])
    for key, values in grid.values.items():
        with _named(f"--vary {key}"):
            for value in values:
                _check_value(keyword_of(key), value, systems[0])
    accelerator: Any = options["accelerator"] or grid.values.get("accelerator", [None])[0]
    fixed = options["overrides"] or {}
    _check_settings(fixed, systems, accelerator)
    for key in filter(is_path, grid.values):
        with _named(f"--vary {key}"):
            for value in grid.values[key]:
                _check_settings(fixed | {keyword_of(key): value}, systems, accelerator)


def _check_value(keyword: str, value: Any, system: System) -> None:
    if keyword in _POLICY_OPTIONS:
        choose_policy(system, **{keyword: value})
    elif keyword == "accelerator":
        parse_accelerator(value)
    elif keyword == "compute" and value not in COMPUTE_MODES:
        raise ConfigError(unknown_name("--compute", value, COMPUTE_MODES))
    elif keyword in ("dtype", "grad_dtype", "checkpointing"):
        ExportOptions(**{keyword: value})
    elif keyword == "pipeline":
        ParallelOptions(sizes={"pp": 2}, pipeline=value)


def _check_settings(settings: Mapping[str, object], systems: list[System], device: str) -> None:
    causes = []
    for system in systems:
        try:
            load_system(system, accelerator=device, overrides=settings)
            return
        except ConfigError as cause:
            causes.append(cause)
    raise causes[0]


@contextmanager
def _named(flag: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as cause:
        _, found, rest = str(cause).partition(f"{flag.replace('vary', 'set', 1)}: ")
        raise ConfigError(f"{flag}: {rest if found else cause}") from cause


def check_accelerators(grid: Grid, job: Job) -> list[str]:
    """Measured times are the same on every accelerator, so they cannot rank them.

    Systems still differ in their networks, so for those it returns a warning.
    """
    several = [key for key, values in grid.values.items() if len(values) > 1]
    keys = [
        k for k in several if k.partition(".")[0] == "accelerator" and k != "accelerator.memory"
    ]
    devices = {repr(system.accelerator) for system in job.systems.values()}
    if not (keys or len(devices) > 1) or not _is_always_measured(grid, job):
        return []
    if keys:
        raise ConfigError(
            f"--vary {keys[0]}: every compute time is a measured one, which no accelerator "
            f"changes. {_ESTIMATES_NEED}"
        )
    return [
        "Every compute time is a measured one, so the rows compare the systems' networks, and not "
        f"their accelerators. {_ESTIMATES_NEED}"
    ]


def _is_always_measured(grid: Grid, job: Job) -> bool:
    if all(node.measured_s is None for graph in job.trace.graphs for node in graph.nodes):
        return False
    first = {key: values[0] for key, values in grid.values.items()}
    keys = [key for key in ("system", "accelerator", "compute") if key in grid.values]
    has_result = False
    for values in product(*(grid.values[key] for key in keys)):
        with suppress(ItercastError):
            system, options = job.setting(first | dict(zip(keys, values, strict=True)))
            if simulate(job.trace, system, compute=options["compute"]).compute_source != "measured":
                return False
            has_result = True
    return has_result
