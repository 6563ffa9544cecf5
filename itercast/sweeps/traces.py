"""What a sweep replays: one trace, or a model that is exported for each layout."""

from typing import Any

from itercast.sources import Model, TraceSource, trace_of
from itercast.sweeps.grid import Grid
from itercast.sweeps.keys import Point, keywords_at
from itercast_schemas.errors import ItercastError
from itercast_schemas.options import Keywords
from itercast_schemas.trace import Trace


class Traces:
    """It keeps the last one only."""

    def __init__(
        self, source: TraceSource | Model, keywords: Keywords, example_inputs: Any
    ) -> None:
        self._source, self._keywords, self._example_inputs = source, keywords, example_inputs
        self._last: tuple[Point, Trace] | None = None

    def of(self, layout: Point) -> Trace:
        if self._last is None or self._last[0] != layout:
            keywords = keywords_at(layout, self._keywords)
            self._last = layout, trace_of(self._source, keywords, self._example_inputs)
        return self._last[1]

    def first(self, grid: Grid) -> Trace:
        """If no layout can be exported, there is nothing to sweep."""
        causes = []
        for layout in grid.layouts():
            try:
                return self.of(layout)
            except ItercastError as cause:
                causes.append(cause)
        raise causes[0]
