"""What a dimension scheduler is asked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from itercast_schemas.nodes import CollectiveKind
from itercast_schemas.tolerance import is_less
from itercast_simulator.network.collectives import REORDERABLE, route
from itercast_simulator.network.model import NetworkModel
from itercast_simulator.network.routing import Chunk, Routing
from itercast_simulator.network.span import Span
from itercast_simulator.system.model import Dimension

DEFAULT_CHUNKS = 64
# Chunks cost nothing in the model, so without a floor tiny ones would look free.
MIN_CHUNK_BYTES = 256 * 2**10


@dataclass(frozen=True)
class RoutingRequest:
    kind: CollectiveKind
    size_bytes: float
    span: Span
    network: NetworkModel
    chunks: int | None = None
    """The count that the user asked for."""
    most_chunks: int | None = None
    """The count that a planner tries in place of the default."""
    in_flight_bytes: tuple[float, ...] = ()
    """What others have yet to send into each dimension. Empty if that is nothing, or unknown."""

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        """All the system's, at their full sizes. `span` has the group's sizes."""
        return self.network.system.dimensions

    @property
    def chunk_count(self) -> int:
        if self.chunks is not None:
            return self.chunks
        most = self.most_chunks or (DEFAULT_CHUNKS if len(self.span.dimensions) > 1 else 1)
        return max(1, min(most, int(self.size_bytes // MIN_CHUNK_BYTES)))

    @property
    def has_choice(self) -> bool:
        """Whether chunks can take different orders at all."""
        return self.kind in REORDERABLE and self.span.is_grid and len(self.span.dimensions) > 1

    @property
    def rates_bytes_per_s(self) -> dict[int, float]:
        """What the group reaches alone, on each dimension that it crosses."""
        return {i: self.network.rate_bytes_per_s(i, self.span) for i in self.span.dimensions}

    def chunk(self, size_bytes: float, order: Sequence[int]) -> Chunk:
        """A chunk that reduce-scatters in `order`, which lists `span.dimensions`."""
        return route(self.kind, size_bytes, self.span, self.network, order)

    def fastest(self, candidates: Iterable[Routing]) -> Routing:
        """The one after which this collective and all that is in flight are done soonest."""
        best, *rest = dict.fromkeys(candidates)
        best_s = self.network.time_alone_s(best, self.in_flight_bytes) if rest else 0.0
        for candidate in rest:
            if is_less(
                time_s := self.network.time_alone_s(candidate, self.in_flight_bytes), best_s
            ):
                best, best_s = candidate, time_s
        return best
