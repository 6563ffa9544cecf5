"""Leaves out the edges that can never hold a node up. Recorded graphs have mostly such edges."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import filterfalse, islice

from msgspec import Struct

from itercast_schemas.nodes import Collective, Compute, Node, Phase
from itercast_schemas.trace import Graph

# Dropping an edge only saves time, so it must not cost a look at every lane for every node.
_MOST_SEARCHED = 16
# A time under this share of another is earlier by more than rounding.
_CLEARLY_EARLIER = 1 - 1e-6


class _Chain(Struct, gc=False):
    """The latest nodes of a lane and segment, of which each waits for the one before."""

    last: Node
    ended: set[int]
    """Nodes that are sure to have ended before `last` starts."""
    is_whole: bool
    """The lane has passed over no node, which could come between any later two."""


def awaited_communication(nodes: Sequence[Node]) -> dict[int, int]:
    """The segments of the collectives and messages that compute of the same segment waits for."""
    segment_of = {node.id: node.segment for node in nodes if type(node) is not Compute}
    has_none = set(segment_of).isdisjoint
    awaited: dict[int, int] = {}
    for node in reversed(nodes):
        if not has_none(node.deps) and (node.id in awaited or type(node) is Compute):
            for dep in node.deps:
                if segment_of.get(dep) == node.segment:
                    awaited[dep] = node.segment
    return awaited


def essential_deps(
    graph: Graph, awaited: dict[int, int], unmerged: Phase | None
) -> tuple[list[Sequence[int]], list[bool]]:
    """Each node's edges without those that others imply, and whether it may continue a run.

    Edges from what may be deferred all stay, since policies and bounds ask who waits for it.
    """
    nodes, is_implied = graph.nodes, _implied_by_schedule(graph, awaited)
    deferrable = {
        node.id
        for node in nodes
        if type(node) is Collective and (node.gradient or node.phase is Phase.OPTIMIZER)
    }
    chains: dict[tuple[int, int], _Chain] = {}
    # Where iterations overlap, each update is deferred or not by itself.
    apart = (unmerged, Phase.OPTIMIZER) if unmerged else ()
    each_deps: list[Sequence[int]] = []
    joins = []
    for node in nodes:
        deps: Sequence[int] = node.deps
        own = before = None
        if type(node) is Compute:
            own = chains.get((node.segment, node.lane))
            if own is not None and own.last.id in deps:
                before = own.last
        if len(deps) > 1:
            known = own if before else _chain_before(node, chains)
            deps = (*filterfalse(known.ended.__contains__, deps),) if known else deps
        if is_implied and (before is None or len(deps) > 1):
            deps = [dep for dep in deps if not is_implied(dep, node.segment)]
        each_deps.append(deps)
        if own and before:
            own.last = node
            if len(deps) == 1:
                own.ended.add(before.id)
            else:
                own.ended.update(filterfalse(deferrable.__contains__, deps))
            joins.append(own.is_whole and before.phase is node.phase not in apart)
            continue
        if type(node) is Compute:
            ended = {*filterfalse(deferrable.__contains__, deps)}
            chains[node.segment, node.lane] = _Chain(node, ended, own is None)
        joins.append(False)
    return each_deps, joins


def _chain_before(node: Node, chains: dict[tuple[int, int], _Chain]) -> _Chain | None:
    """One that a compute node follows, as a kernel follows the call that launches it."""
    if type(node) is Compute:
        for (segment, _), each in islice(chains.items(), _MOST_SEARCHED):
            if segment == node.segment and each.last.id in node.deps:
                return each
    return None


def _implied_by_schedule(
    graph: Graph, awaited: dict[int, int]
) -> Callable[[int, int], bool] | None:
    """Tells whether the schedule alone makes a segment wait for a node. None with one segment."""
    steps: dict[int, dict[int | None, int]] = {}
    for number, step in enumerate(graph.schedule):
        steps.setdefault(step.segment, {})[step.micro_batch] = number
    if len(steps) == 1:
        return None
    ends_in = {node.id: node.segment for node in graph.nodes if type(node) is Compute} | awaited

    @cache
    def runs_before(first: int, second: int) -> bool:
        latest = max(steps[first].values())
        return all(steps[first].get(batch, latest) < at for batch, at in steps[second].items())

    def is_implied(dep: int, segment: int) -> bool:
        first = ends_in.get(dep, segment)
        return first != segment and runs_before(first, segment)

    return is_implied


def drop_early_launches(graph: Graph, each_deps: list[Sequence[int]], each_s: list[float]) -> None:
    """In a graph of one segment: the edges from a host that is sure to be ahead of the device.

    A host thread's times are exact until it first waits. Any other node's are at least those of
    the compute before it.
    """
    # The last node of each thread that has not waited yet.
    lasts: dict[int, Sequence[int]] = {n: () for n, lane in enumerate(graph.lanes) if lane.is_host}
    hosts, optimizer = set(lasts), Phase.OPTIMIZER
    exact: set[int] = set()
    least_ends_s: dict[int, float] = {}
    for place, (node, deps, time_s) in enumerate(zip(graph.nodes, each_deps, each_s, strict=True)):
        if type(node) is not Compute:
            continue
        start_s = 0.0
        for dep in deps:
            if (end_s := least_ends_s.get(dep, 0.0)) > start_s:
                start_s = end_s
        # The lower bounds follow no path through the optimizer.
        is_certain = not node.accumulates and node.phase is not optimizer
        if is_certain:
            least_ends_s[node.id] = start_s + time_s
        if node.lane in hosts:
            if lasts.pop(node.lane, None) == deps and is_certain:
                lasts[node.lane] = (node.id,)
                exact.add(node.id)
        elif len(deps) > 1:
            early_s = start_s * _CLEARLY_EARLIER
            each_deps[place] = [d for d in deps if d not in exact or least_ends_s[d] >= early_s]
