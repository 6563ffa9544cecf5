"""Opens a trace in any format that itercast reads."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from itercast.sources import Source, identify
from itercast_schemas.checks import check_trace
from itercast_schemas.errors import ConfigError, TraceError, optional_count, whole_number
from itercast_schemas.etz import read_etz
from itercast_schemas.garbage_collector import collector_paused
from itercast_schemas.trace import Trace

FilePath: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class TraceFile:
    """A TRACE argument with the options that say how to read it."""

    path: FilePath
    groups: FilePath | None = None
    element_bytes: int | None = None
    step: int | None = None

    @collector_paused()
    def read(self) -> Trace:
        source, path = identify(self.path, TraceError), Path(self.path)
        self._refuse_unused(source)
        if source is Source.ARCHIVE:
            return read_etz(path)
        if source is Source.CHAKRA:
            from itercast_tracegen.importers.chakra import read_chakra

            return read_chakra(
                path,
                groups=None if self.groups is None else Path(self.groups),
                element_bytes=optional_count("--element-bytes", self.element_bytes, 1024),
            )
        if source is Source.PROFILER:
            from itercast_tracegen.importers.profiler import read_profiler_trace

            step = None if self.step is None else whole_number("--step", self.step, 2**62, least=0)
            return read_profiler_trace(path, step=step)
        if source is Source.ASTRA_WORKLOAD:
            from itercast_tracegen.importers.astra_text import read_astra_workload

            return read_astra_workload(path)
        if source in (Source.FACTORY, Source.HUGGING_FACE):
            raise TraceError(
                f"{self.path} is {source.value}, not a trace. "
                f"First run: itercast export {shlex.quote(str(self.path))} -o model.etz"
            )
        from itercast.exporting import export

        return export(self.path)

    def files(self) -> list[Path]:
        """All that reading it opens, which no output may replace."""
        source, path = identify(self.path, TraceError), Path(self.path)
        found = [path] if self.groups is None else [path, Path(self.groups)]
        if source is Source.CHAKRA:
            from itercast_tracegen.importers.chakra import chakra_files

            found += chakra_files(path)
        elif source is Source.PROFILER:
            from itercast_tracegen.importers.profiler import profiler_files

            found += profiler_files(path)
        elif source is Source.ONNX:
            from itercast_tracegen.onnx import external_files

            found += external_files(path)
        return found

    def _refuse_unused(self, source: Source) -> None:
        for flag, value, kind in (
            ("--groups", self.groups, Source.CHAKRA),
            ("--element-bytes", self.element_bytes, Source.CHAKRA),
            ("--step", self.step, Source.PROFILER),
        ):
            if value is not None and source is not kind:
                raise ConfigError(f"{flag} is for {kind.value}, and {self.path} is {source.value}.")


TraceSource: TypeAlias = Trace | TraceFile | FilePath


def load(
    path: FilePath,
    *,
    groups: FilePath | None = None,
    element_bytes: int | None = None,
    step: int | None = None,
) -> Trace:
    """Open whatever the commands take as TRACE. It runs no code from the file.

    `groups` and `element_bytes` are for Chakra sets, and `step` is for profiler traces.
    """
    return TraceFile(path, groups, element_bytes, step).read()


def as_file(source: TraceSource) -> TraceFile | None:
    """None for a trace that is in memory already."""
    if isinstance(source, Trace):
        return None
    if not isinstance(source, TraceFile | str | os.PathLike):
        raise ConfigError(
            f"expected a Trace or a path, not a {type(source).__name__}. Call export() on it first."
        )
    return source if isinstance(source, TraceFile) else TraceFile(source)


def as_trace(source: TraceSource) -> Trace:
    if file := as_file(source):
        return file.read()
    assert isinstance(source, Trace)
    check_trace(source)
    return source
