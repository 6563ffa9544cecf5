"""Simulates one point. This is what runs on a worker."""

import pickle
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from itercast.failures import explained
from itercast.simulation import simulate
from itercast.sweeping.grid import Value, changes_export, is_path, keyword_of
from itercast.sweeping.identity import Code, Identity, identity_of, trace_identity
from itercast_schemas.trace import Trace
from itercast_simulator.fusion import FUSION_POLICIES, FusionPolicy
from itercast_simulator.schedulers import SCHEDULERS, Scheduler
from itercast_simulator.system.model import System
from itercast_simulator.system_files.loader import load_system

Row = dict[str, Any]
FIGURES = (
    *("iteration_s", "compute_s", "exposed_comm_s", "idle_s", "lower_bound_s", "samples_per_s"),
    *("tokens_per_s", "mfu", "peak_memory_bytes", "ranks", "micro_batches", "fusion", "scheduler"),
    *("streams", "collectives"),
)
SETTINGS_HASH = "settings_hash"
_SYSTEM_OPTIONS = ("ranks", "accelerator", "overrides")


@dataclass(frozen=True)
class Job:
    """All that the points of one trace share, so that a worker needs no file."""

    trace: Trace
    systems: dict[str | None, System]
    """By the value of the key `system`, or under None."""
    options: dict[str, Any]
    """Keywords of `simulate`."""
    fusions: dict[str, FusionPolicy]
    schedulers: dict[str, Scheduler]
    """Both hold what the user has registered, which another process lacks."""
    code: Code

    @cached_property
    def _trace_identity(self) -> str:
        return trace_identity(self.trace)

    def arguments(self, point: Mapping[str, Value]) -> tuple[System, dict[str, Any]]:
        """The system and the keywords to simulate a point with."""
        options: dict[str, Any] = self.options | {
            "overrides": dict(self.options["overrides"] or {})
        }
        for key, value in point.items():
            if is_path(key):
                options["overrides"][keyword_of(key)] = value
            elif not changes_export(key):
                options[keyword_of(key)] = value
        return self.systems[options.pop("system", None)], options

    def setting(self, point: Mapping[str, Value]) -> tuple[System, dict[str, Any]]:
        """As `arguments`, with the changes to the system made."""
        base, options = self.arguments(point)
        return load_system(base, **{name: options.pop(name) for name in _SYSTEM_OPTIONS}), options

    def identity(self, system: System, options: Mapping[str, Any]) -> Identity:
        return identity_of(self._trace_identity, system, options, self.code)


def run_point(job: Job, point: Mapping[str, Value]) -> Row:
    try:
        base, keywords = job.arguments(point)
        result = simulate(job.trace, base, **keywords)
        system, options = job.setting(point)
    except Exception as cause:
        return failed(point, cause)
    capacity_bytes = system.accelerator and system.accelerator.memory_bytes
    peak_bytes = result.peak_memory_bytes
    return {
        **{name: getattr(result, name) for name in FIGURES},
        **{f"utilization.{use.name}": use.utilization for use in result.dimensions},
        "fits_in_memory": peak_bytes <= capacity_bytes if peak_bytes and capacity_bytes else None,
        "warnings": " ".join(result.warnings) or None,
        SETTINGS_HASH: str(job.identity(system, options)),
        **point,
    }


def failed(point: Mapping[str, Value], cause: BaseException) -> Row:
    message = explained(cause) or f"internal error: {cause!r}"
    return {**point, "error": " ".join(message.split())}


_JOBS: dict[str, Job] = {}
_REGISTRIES_IN_USE = threading.Lock()


def keep_job(name: str, pickled: bytes) -> None:
    """Only ever given what the sweep's own client has pickled."""
    _JOBS[name] = pickle.loads(pickled)


def drop_job(name: str) -> None:
    _JOBS.pop(name, None)


def run_kept(name: str, point: Mapping[str, Value], pickled: bytes | None = None) -> Row:
    """With `pickled`, the worker serves this sweep alone, and keeps one job at a time."""
    if pickled is not None and name not in _JOBS:
        _JOBS.clear()
        keep_job(name, pickled)
    job = _JOBS[name]
    with (
        _REGISTRIES_IN_USE,
        _offered(job.fusions, FUSION_POLICIES),
        _offered(job.schedulers, SCHEDULERS),
    ):
        return run_point(job, point)


@contextmanager
def _offered(own: dict[str, Any], registry: dict[str, Any]) -> Iterator[None]:
    """For one point only, since a worker may serve another sweep with the same names."""
    before = dict(registry)
    registry.update(own)
    try:
        yield
    finally:
        for name in own.keys() - before.keys():
            del registry[name]
        registry.update(before)
