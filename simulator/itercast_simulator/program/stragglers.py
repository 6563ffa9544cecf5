"""Stands a few slow model replicas in for many.

A replica runs by itself until it meets the others in a collective, which waits for the last of
them. So a replica does not matter if another is at least as slow in every stage. And the ranks
that share a stage wait for each other so often that all can count as the slowest. Neither holds
exactly, so both come with a limit on what they neglect.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import NamedTuple

from itercast_schemas.layout import DATA_PARALLEL, SHARD
from itercast_schemas.nodes import Collective, Compute, Node, Phase, Receive, Send
from itercast_schemas.trace import Graph, Trace
from itercast_simulator.compute.timer import ComputeTimer
from itercast_simulator.network.model import NetworkModel, NetworkUser
from itercast_simulator.program.grid import RankGrid
from itercast_simulator.program.placement import RankClass, place, telling_axes
from itercast_simulator.program.summaries import size_of

_FEW = 4
_MOST_NEGLECTED = 1e-3
_REPLICA_AXES = (DATA_PARALLEL, SHARD)


class FewerStragglers(NamedTuple):
    classes: list[RankClass]
    sharing_s: list[float]
    """For each graph, how long the replicas that are left out can hold up its gradients."""
    lead_s: float
    """How far the faster ranks of a stage can be ahead of its slowest, over an iteration."""

    def is_close(self, iteration_s: float, slack_s: list[float]) -> bool:
        """`slack_s` is how long before the iteration's end each class has ended."""
        pairs = zip(self.classes, slack_s, strict=True)
        sharing_s = max(0.0, *(self.sharing_s[each.graph] - own_s for each, own_s in pairs))
        return sharing_s + self.lead_s <= _MOST_NEGLECTED * iteration_s


def fewer_stragglers(
    trace: Trace,
    micro_batches: int,
    grid: RankGrid,
    timer: ComputeTimer,
    slow_ranks: Mapping[int, float],
) -> FewerStragglers | None:
    """None where they are few already, or where a slower rank need not end later."""
    if len(slow_ranks) <= _FEW or min(slow_ranks.values()) < 1 or not grid.is_nested:
        return None
    telling = telling_axes(trace)
    if not telling.isdisjoint(_REPLICA_AXES) or not all(map(_runs_in_order, trace.graphs)):
        return None
    across = [axis for axis in grid.sizes if axis in _REPLICA_AXES]
    within = [a for a, size in grid.sizes.items() if size > 1 and a not in (*telling, *across)]
    # The slowest rank of each replica and stage. The slowest replicas come first.
    replicas: dict[int, dict[int, int]] = defaultdict(dict)
    for rank in sorted(slow_ranks, key=lambda rank: (-slow_ranks[rank], rank)):
        replicas[grid.position(rank, across)].setdefault(grid.position(rank, telling), rank)
    kept: list[dict[int, int]] = []
    for own in replicas.values():
        if not any(_is_as_slow(other, own, slow_ranks) for other in kept):
            kept.append(own)
    offsets = grid.offsets(within, {axis: range(grid.sizes[axis]) for axis in within})
    slowest = {grid.origin(rank, within): rank for own in kept for rank in own.values()}
    widened = {at + offset: slow_ranks[rank] for at, rank in slowest.items() for offset in offsets}
    classes = place(trace, grid, widened, fold=True)
    for each in classes:
        each.rank = slowest.get(each.rank, each.rank)

    of_graph = {each.graph: each for each in classes}
    left_out, excess = len(replicas) - len(kept), max(slow_ranks.values()) - 1
    sharing_s = [
        left_out * _sharing_s(trace, of_graph[number], micro_batches, grid.network)
        for number in range(len(trace.graphs))
    ]
    stages = math.prod(grid.sizes[axis] for axis in telling)
    pair_excess = max(
        sum(
            min(slow_ranks[rank], slow_ranks[own[(at + 1) % stages]]) - 1
            for at, rank in own.items()
            if (at + 1) % stages in own
        )
        for own in kept
    )
    lead_s = 0.0
    # Stragglers that all have one place in their stages never wait for each other's leads.
    for axis in within if len({grid.position(rank, within) for rank in slow_ranks}) > 1 else ():
        leads = [_lead(trace, each, axis, micro_batches, timer) for each in of_graph.values()]
        at_meetings_s, before_send_s, after_receive_s = map(max, zip(*leads, strict=True))
        # Between two slow stages, each hides its stretch behind that of the other's slow rank.
        between_stages_s = 2 * micro_batches * min(before_send_s, after_receive_s)
        lead_s = max(lead_s, excess * at_meetings_s + pair_excess * between_stages_s)
    return FewerStragglers(classes, sharing_s, lead_s)


def _is_as_slow(first: dict[int, int], second: dict[int, int], slow: Mapping[int, float]) -> bool:
    return all(at in first and slow[first[at]] >= slow[rank] for at, rank in second.items())


def _runs_in_order(graph: Graph) -> bool:
    lanes: dict[tuple[int, int], list[Compute]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node, Compute):
            lanes[node.segment, node.lane].append(node)
    return all(a.id in b.deps for nodes in lanes.values() for a, b in pairwise(nodes))


def _groups_along(trace: Trace, axes: Collection[str]) -> set[str]:
    return {group.name for group in trace.layout.groups if set(group.axes) & set(axes)}


def _meetings(trace: Trace, nodes: Collection[Node]) -> int:
    """How often the replicas meet in each micro-batch."""
    across = _groups_along(trace, _REPLICA_AXES)
    return sum(
        isinstance(n, Collective) and n.group in across and not n.once_per_step for n in nodes
    )


def _sharing_s(trace: Trace, own: RankClass, micro_batches: int, network: NetworkModel) -> float:
    """The bandwidth that one replica's own traffic can take from what all replicas exchange."""
    nodes, sizes = trace.graphs[own.graph].nodes, own.group_sizes
    across = _groups_along(trace, _REPLICA_AXES)
    often = _meetings(trace, nodes)
    times_s: dict[NetworkUser, float] = defaultdict(float)
    for node in (node for node in nodes if often or node.phase is not Phase.FORWARD):
        if isinstance(node, Send):
            user = NetworkUser("own", (0,), own.neighbours[node.peer].span)
            times_s[user] += node.size_bytes * network.least_s_per_byte(None, user.span)
        elif isinstance(node, Collective):
            span = own.communicators[node.group].span
            user = NetworkUser("shared" if node.group in across else "own", (0,), span)
            times_s[user] += size_of(node, sizes) * network.least_s_per_byte(node.kind, span)
    return (micro_batches if often else 1) * sum(
        min(times_s[first], times_s[second])
        for first in times_s
        for second in times_s
        if (first.name, second.name) == ("own", "shared")
        and first.span.dimensions
        and "own" not in network.undisturbed([first, second])
    )


def _lead(
    trace: Trace, own: RankClass, axis: str, micro_batches: int, timer: ComputeTimer
) -> tuple[float, float, float]:
    """The compute that a rank does without waiting for the others along `axis`.

    That is the longest stretch, for each time that the replicas meet; the stretch at the end of a
    pass that sends; and the one at the start of a pass that receives.
    """
    nodes, groups = trace.graphs[own.graph].nodes, _groups_along(trace, [axis])
    segments: dict[int, list[Node]] = defaultdict(list)
    for node in (node for node in nodes if node.phase is not Phase.OPTIMIZER):
        segments[node.segment].append(node)
    sizes, longest_s, last_s, first_s = own.group_sizes, 0.0, 0.0, 0.0
    for segment in segments.values():
        issued_s: dict[int, float] = {}
        done_s = met_s = 0.0
        for node in segment:
            if isinstance(node, Compute):
                met_s = max([met_s, *(issued_s[dep] for dep in node.deps if dep in issued_s)])
                done_s += timer.times_s([node], sizes)[0]
                longest_s = max(longest_s, done_s - met_s)
            elif isinstance(node, Collective) and node.group in groups and not node.gradient:
                issued_s[node.id] = done_s
        if any(isinstance(node, Send) for node in segment):
            last_s = max(last_s, done_s - met_s)
        if any(isinstance(node, Receive) for node in segment):
            first_s = max(first_s, min(issued_s.values(), default=done_s))
    return longest_s * (1 + micro_batches * _meetings(trace, nodes)), last_s, first_s
