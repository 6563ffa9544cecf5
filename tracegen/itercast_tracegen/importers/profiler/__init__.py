"""PyTorch profiler (Kineto) traces. Only what tells them from other files is imported at once."""

from pathlib import Path

from itercast_schemas.trace import Trace
from itercast_tracegen.importers.profiler.file_set import is_profiler_trace, profiler_files

__all__ = ["is_profiler_trace", "profiler_files", "read_profiler_trace"]


def read_profiler_trace(path: Path, *, step: int | None = None) -> Trace:
    """One step of a file, or of the files in a folder or under a prefix: by default a typical."""
    from itercast_tracegen.importers.profiler.reader import read

    return read(path, step)
