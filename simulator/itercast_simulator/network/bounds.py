"""The least time that traffic needs under any order of dimensions, without latency or losses."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

from itercast_schemas.nodes import CollectiveKind
from itercast_simulator.network.links import link_share
from itercast_simulator.network.span import Span
from itercast_simulator.network.stages import BOTH_HALVES, REORDERABLE, Schedule, route, sent_bytes
from itercast_simulator.system.model import Dimension


def subsets(indices: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Every non-empty subset."""
    for count in range(1, len(indices) + 1):
        yield from combinations(indices, count)


def forced_share(
    kind: CollectiveKind | None,
    span: Span,
    dimensions: Sequence[Dimension],
    subset: Collection[int],
) -> float:
    """The bytes that a rank must send into `subset`, per byte of a collective or (None) message.

    Dimensions carry the least when they come last, once the others have shrunk the data. Then
    they carry (the product of their sizes - 1) / N of it, in each half of the collective. A switch
    that reduces needs it only once. For a group that is no sub-grid, only what must leave its
    poorest outermost unit counts.
    """
    if kind is None:
        return sum(index in subset for index in span.dimensions)
    if kind in REORDERABLE:
        halves = 2 if kind in BOTH_HALVES else 1
        size, ranks = math.prod(span.sizes[index] for index in subset), span.ranks
        if not span.is_grid:
            outermost = span.dimensions[-1]
            size = span.sizes[outermost] if outermost in subset else 1
            ranks = size * span.crossing(outermost).ports
        if any(dimensions[index].in_switch_reduction for index in subset):
            return min(halves * (size - 1), size) / ranks
        return halves * (size - 1) / ranks
    only_route = Schedule((route(kind, 1.0, span, dimensions, span.dimensions),))
    loads = sent_bytes(only_route, len(dimensions))
    return sum(loads[index] for index in subset)


def bandwidth_bytes_per_s(dimensions: Sequence[Dimension], subset: Collection[int]) -> float:
    return sum(dimensions[index].bandwidth_bytes_per_s for index in subset)


def bound_s_per_byte(
    kind: CollectiveKind | None, span: Span, dimensions: Sequence[Dimension]
) -> float:
    """The lower bound is linear in the size: the worst ratio of forced bytes to bandwidth."""
    usable = {
        index: dimensions[index].bandwidth_bytes_per_s * link_share(span, dimensions, index)
        for index in span.dimensions
    }
    return max(
        (
            forced_share(kind, span, dimensions, subset) / sum(usable[index] for index in subset)
            for subset in subsets(span.dimensions)
        ),
        default=0.0,
    )
