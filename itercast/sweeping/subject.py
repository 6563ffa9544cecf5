"""What a sweep replays: one trace, or a model that is exported for each layout."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from itercast.exporting import export
from itercast.loading import TraceFile, TraceSource, as_file, as_trace
from itercast.sources import Source, identify
from itercast.sweeping.grid import PARALLEL_AXES, Grid, Value, changes_export, keyword_of
from itercast_schemas.errors import ConfigError, ItercastError, TraceError
from itercast_schemas.trace import Trace

_MODELS = (Source.WORKLOAD, Source.HUGGING_FACE, Source.FACTORY, Source.ONNX, Source.TABLE)


class Subject:
    def __init__(
        self, given: TraceSource | Callable[..., Any], options: Mapping[str, Any], grid: Grid
    ) -> None:
        """`options` are keywords of `export`."""
        self._options = dict(options)
        self._model: str | os.PathLike[str] | Callable[..., Any] | None = None
        if callable(given):
            self._model = given
        elif file := as_file(given):
            source = identify(file.path, TraceError)
            if source in _MODELS and file == TraceFile(file.path):
                self._model = file.path
        varied = [key for key in grid.values if changes_export(key)]
        self.has_layouts = bool(varied)
        self._last: tuple[Mapping[str, Value], Trace] | None = None
        if self._model is None:
            if unused := [*varied, *self._options]:
                raise ConfigError(
                    f"{', '.join(unused)}: a trace is exported already. Name the model instead."
                )
            assert not callable(given)
            self._last = {}, as_trace(given)
        self._refuse_twice(varied)
        self.first = self._first_trace(grid)

    def trace(self, layout: Mapping[str, Value]) -> Trace:
        if self._last is None or self._last[0] != layout:
            assert self._model is not None
            self._last = layout, export(self._model, **self._options_for(layout))
        return self._last[1]

    def _first_trace(self, grid: Grid) -> Trace:
        """If no layout can be exported, there is nothing to sweep."""
        causes = []
        for layout in grid.layouts():
            try:
                return self.trace(layout)
            except ItercastError as cause:
                causes.append(cause)
        raise causes[0]

    def _options_for(self, layout: Mapping[str, Value]) -> dict[str, Any]:
        """Options that need an axis apply only to the layouts that have it."""
        given = {keyword_of(key): value for key, value in layout.items()}
        varied = {axis: given.pop(axis) for axis in PARALLEL_AXES if axis in given}
        options: dict[str, Any] = self._options | given
        options["parallel"] = {**(options.get("parallel") or {}), **varied}
        for axis, needing in (("tp", ("sequence_parallel", "tp_plan")), ("pp", ("pipeline",))):
            for keyword in (*needing, "scatter_gather") if varied.get(axis) == 1 else ():
                options.pop(keyword, None)
        return options

    def _refuse_twice(self, varied: list[str]) -> None:
        fixed = (*self._options, *(self._options.get("parallel") or ()))
        if twice := [key for key in varied if keyword_of(key) in fixed]:
            raise ConfigError(f"{twice[0]} is both given and varied. Leave out one of them.")
