"""Keeps the exports of built-in workloads, which take seconds to make and never differ."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from itercast.fingerprints import installed_digest
from itercast.version import __version__
from itercast_schemas.errors import ItercastError
from itercast_schemas.etz import read_etz, write_etz
from itercast_schemas.trace import Trace

_PACKAGES_THAT_SHAPE_A_TRACE = ("itercast_schemas", "itercast_tracegen", "itercast_workloads")


def cached(name: str, settings: object, make: Callable[[], Trace]) -> Trace:
    """The cache only saves time, so a damaged entry or a read-only folder is no error."""
    try:
        path = _folder() / f"{name}-{_key(settings)}.etz"
    except (RuntimeError, metadata.PackageNotFoundError):  # No home folder, or no torch.
        return make()
    with suppress(ItercastError):
        return read_etz(path)
    trace = make()
    with suppress(ItercastError, OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # A damaged entry may no longer look like a trace.
        write_etz(trace, path)
    return trace


def _folder() -> Path:
    if chosen := os.environ.get("ITERCAST_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "itercast"


def _key(settings: object) -> str:
    sources = [installed_digest(package) for package in _PACKAGES_THAT_SHAPE_A_TRACE]
    key = (settings, metadata.version("torch"), __version__, sources)
    return hashlib.sha256(repr(key).encode()).hexdigest()[:24]
