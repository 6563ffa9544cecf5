"""How much of a dimension's bandwidth a group can use, where links join particular ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from itercast_simulator.network.span import Span
from itercast_simulator.system.model import Dimension


def link_share(dimensions: Sequence[Dimension], span: Span, index: int) -> float:
    """The part of a rank's links into the dimension that lead to others of `span`."""
    dimension = dimensions[index]
    if dimension.topology == "fully-connected":
        links = dimension.links or max(1, dimension.size - 1)
        return min(1.0, (span.crossing(index).joined - 1) / links)
    if dimension.topology == "ring" and dimension.wraps_at:
        # An open ring has to run both ways along one line of links.
        is_whole = span.crossing(index).joined == dimension.size
        return 1.0 if is_whole and _wraps_around(dimensions) else 0.5
    return 1.0


def _wraps_around(dimensions: Sequence[Dimension]) -> bool:
    """A torus has its wraparound links only if it consists of whole blocks."""
    return not any(each.size % each.wraps_at for each in dimensions if each.wraps_at)


def with_usable_links(dimensions: Sequence[Dimension]) -> Iterator[Dimension]:
    """The same network, with the links that lead to no rank left out of its bandwidths."""
    sizes = tuple(each.size for each in dimensions)
    for index, each in enumerate(dimensions):
        share = link_share(dimensions, Span(sizes, math.prod(sizes)), index)
        usable = share * each.bandwidth_bytes_per_s
        wraps_at = each.wraps_at if share == 1 else None
        yield replace(each, bandwidth_bytes_per_s=usable, links=None, wraps_at=wraps_at)
