"""What NCCL runs: one flat ring, a double binary tree or in-switch reduction, whichever is fastest.

Each is one hop that holds all its dimensions at once. The step counts and ratios follow NCCL's
own cost model, in `src/graph/tuning.cc`.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from itercast_schemas.nodes import CollectiveKind
from itercast_simulator.network.collectives import BOTH_HALVES, REORDERABLE
from itercast_simulator.network.routing import Chunk, FlatAlgorithm, Hop, Routing
from itercast_simulator.schedulers.request import RoutingRequest
from itercast_simulator.system.model import Dimension

# Half of what the low-latency protocol sends is flags. Across nodes, NCCL expects about an eighth
# of a node's bandwidth from it.
_FLAG_SLOWDOWN = 2
_FLAG_SLOWDOWN_ACROSS_NODES = 8
# NCCL reckons 25 us for a reduction in an NVSwitch, and 3.4 us for a step of a ring.
_NVSWITCH_STEPS = 7


class _Level(NamedTuple):
    """A dimension that the group crosses."""

    index_in_system: int
    dimension: Dimension
    size: int
    inner_ranks: int
    """They stripe the data over their ports into this dimension."""
    ring_steps: int
    rate_bytes_per_s: float
    """On the links that the group has."""
    full_rate_bytes_per_s: float
    is_outermost: bool


class _Leg(NamedTuple):
    """An algorithm's use of one level. Shares are of a stripe of the buffer."""

    sent_share: float
    paced_share: float
    """The port is held for as long as this takes to send."""
    steps: float


class _Candidate(NamedTuple):
    time_s: float
    hop: Hop
    algorithm: FlatAlgorithm


def nccl(request: RoutingRequest) -> Routing:
    count = request.chunks or 1
    size_bytes = request.size_bytes / count
    span = request.span
    if not span.dimensions or (request.kind is CollectiveKind.ALL_TO_ALL and not span.is_grid):
        return Routing((request.chunk(size_bytes, span.dimensions),) * count)
    best = min(_candidates(request, size_bytes), key=lambda each: each.time_s)
    return Routing((Chunk(size_bytes, (best.hop,)),) * count, algorithm=best.algorithm)


def _candidates(request: RoutingRequest, size_bytes: float) -> Iterator[_Candidate]:
    span, levels = request.span, []
    for index, rate in request.rates_bytes_per_s.items():
        crossing, is_outermost = span.crossing(index), index == span.dimensions[-1]
        shape = (crossing.joined, crossing.ports, crossing.ring_steps)
        rates = (rate, request.network.rate_bytes_per_s(index))
        levels.append(_Level(index, request.dimensions[index], *shape, *rates, is_outermost))
    candidate = partial(_candidate, size_bytes, levels)
    if request.kind is CollectiveKind.ALL_TO_ALL:
        yield candidate(FlatAlgorithm.DIRECT, _all_to_all(request, levels))
        return
    has_small_protocol = any(each.dimension.small_latency_s is not None for each in levels)
    has_nodes = len(request.dimensions) > 1
    for is_small in (False, True) if has_small_protocol else (False,):
        ring = [_ring(request.kind, span.ranks, level) for level in levels]
        yield candidate(FlatAlgorithm.RING, ring, is_small=is_small)
        if request.kind in BOTH_HALVES:
            tree = [_tree(level, has_nodes) for level in levels]
            yield candidate(FlatAlgorithm.TREE, tree, is_small=is_small, fills=True)
    if request.kind in BOTH_HALVES and any(each.dimension.in_switch_reduction for each in levels):
        legs = [
            _in_switch(level) if level.dimension.in_switch_reduction else _tree(level, has_nodes)
            for level in levels
        ]
        yield candidate(FlatAlgorithm.IN_SWITCH, legs, fills=len(levels) > 1)


def _ring(kind: CollectiveKind, ranks: int, level: _Level) -> _Leg:
    """A ring goes no faster for leaving its node, though one rank in each then sends elsewhere."""
    laps = 2 if kind in BOTH_HALVES else 1
    if kind not in REORDERABLE:
        return _Leg(1.0, 1.0, level.ring_steps)
    share = laps * (ranks - 1) / ranks
    paced_share = share + level.dimension.copy_out / ranks
    return _Leg(_own_part(share, level), paced_share, laps * level.ring_steps)


def _tree(level: _Level, has_nodes: bool) -> _Leg:
    """A chain inside a node, and two trees between nodes, up and down again.

    Each tree takes half the data. Of two nodes, each is the root of one and the leaf of the other,
    and so sends each half once. With more, some send three halves in one tree and one in the other.
    """
    is_node = has_nodes and level.index_in_system == 0
    depth = level.size - 1 if is_node else (level.size - 1).bit_length()
    if level.size == 2 and level.is_outermost and level.index_in_system > 0:
        return _Leg(1.0, 2 / level.dimension.two_node_gain, 2 * depth)
    return _Leg(_own_part(2.0, level), 2.0, 2 * depth)


def _in_switch(level: _Level) -> _Leg:
    """A rank sends all its data to be summed, and then its shard of the sum to be multicast."""
    share = 1 + 1 / level.size
    steps = _NVSWITCH_STEPS if level.index_in_system == 0 else 2
    return _Leg(share, share / level.dimension.in_switch_efficiency, steps)


def _all_to_all(request: RoutingRequest, levels: list[_Level]) -> list[_Leg]:
    """Blocks move to the right rail inside a node and then leave it, all at the same time."""
    legs = []
    for level, hop in zip(levels, request.chunk(1.0, request.span.dimensions).hops, strict=True):
        share = hop.loads[0][1] * level.inner_ranks
        legs.append(_Leg(share, share + level.dimension.copy_out / level.size, 1))
    return legs


def _own_part(share: float, level: _Level) -> float:
    return share if level.is_outermost else share * (1 - 1 / level.size)


def _candidate(
    size_bytes: float,
    levels: list[_Level],
    algorithm: FlatAlgorithm,
    legs: list[_Leg],
    *,
    is_small: bool = False,
    fills: bool = False,
) -> _Candidate:
    loads, latency_s, wire_s, sending_s = [], 0.0, 0.0, 0.0
    for level, leg in zip(levels, legs, strict=True):
        dimension, stripe_bytes = level.dimension, size_bytes / level.inner_ranks
        step_s, slowdown = dimension.latency_s, 1
        if is_small:
            step_s = step_s if dimension.small_latency_s is None else dimension.small_latency_s
            slowdown = _FLAG_SLOWDOWN if level.is_outermost else _FLAG_SLOWDOWN_ACROSS_NODES
        loads.append((level.index_in_system, leg.sent_share * stripe_bytes))
        latency_s += leg.steps * step_s
        wire_s = max(wire_s, leg.sent_share * stripe_bytes / level.full_rate_bytes_per_s)
        stripe_s = stripe_bytes / level.rate_bytes_per_s
        sending_s = max(sending_s, leg.paced_share * stripe_s * slowdown)
    if fills:
        # A tree is a pipeline. In its best number of slices it takes (√latency + √sending)².
        latency_s += 2 * math.sqrt(latency_s * sending_s)
    hop = Hop(size_bytes, tuple(loads), latency_s, sending_s / wire_s if wire_s else 1.0)
    return _Candidate(sending_s + latency_s, hop, algorithm)
