"""Times a graph's nodes, and merges the runs of compute that nothing can come between."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain, compress, count, pairwise
from operator import attrgetter
from typing import TypeAlias, cast

from msgspec import Struct
from msgspec.structs import replace

from itercast_schemas.nodes import Compute, Node, Phase
from itercast_schemas.trace import Graph


class Item(Struct):
    """One communication node, or a run of compute nodes on one lane."""

    nodes: list[Node]
    local_deps: list[int]
    """Places of items in the same segment."""
    outer_deps: list[tuple[int, int]]
    """Segment and place of items elsewhere."""
    times_s: Sequence[float] = ()
    """Of each of its compute nodes."""
    duration_s: float = 0.0
    first_duration_s: float = 0.0
    """In the first micro-batch, which has nothing to accumulate into."""
    is_last_compute: bool = False
    """No compute item of its segment waits for it directly."""
    is_awaited: bool = False
    """Some compute item of its segment waits for it, so it ends within its step."""


Template: TypeAlias = dict[int, list[Item]]
"""The items of each segment, in program order."""


def build_template(
    graph: Graph, times_s: Callable[[list[Compute]], list[float]], unmerged: Phase | None
) -> Template:
    runs = _plain_runs(graph.nodes, unmerged)
    # From here on a run is one node, with the edges into its first and out of its last.
    nodes = [run[0] if len(run) == 1 else replace(run[0], id=run[-1].id) for run in runs]
    awaited = _awaited(nodes)
    deps, chained = _essential_deps(replace(graph, nodes=tuple(nodes)), awaited)
    successor_count = Counter(chain.from_iterable(deps.values()))
    segments: Template = {step.segment: [] for step in graph.schedule}
    place_of: dict[int, tuple[int, int]] = {}
    openers: list[tuple[Node, Item]] = []
    for node, run in zip(nodes, runs, strict=True):
        items = segments[node.segment]
        before = chained.get(node.id)
        if (
            before is not None
            and len(deps[node.id]) == successor_count[before.id] == 1
            and before.phase is node.phase is not unmerged
        ):
            place_of[node.id] = place_of[before.id]
            items[place_of[node.id][1]].nodes += run
        else:
            place_of[node.id] = (node.segment, len(items))
            is_compute, is_awaited = isinstance(node, Compute), node.id in awaited
            items.append(Item(run, [], [], is_last_compute=is_compute, is_awaited=is_awaited))
            openers.append((node, items[-1]))
    for node, item in openers:
        is_compute = isinstance(node, Compute)
        if is_compute:
            _set_durations(item, times_s)
        for segment, place in map(place_of.__getitem__, deps[node.id]):
            if segment != node.segment:
                item.outer_deps.append((segment, place))
                continue
            item.local_deps.append(place)
            if is_compute:
                segments[segment][place].is_last_compute = False
    return segments


def _plain_runs(nodes: Sequence[Node], unmerged: Phase | None) -> list[list[Node]]:
    """Cuts the nodes wherever anything but a plain chain of compute might come in or go out.

    A node that its lane has passed over may come between any later two, so those stay apart.
    """
    starts = []
    awaited: set[int] = set()
    last_on: dict[tuple[int, int], int] = {}
    unordered: set[tuple[int, int]] = set()
    last_id, lane, segment, phase, may_grow = -1, -1, 0, Phase.UNKNOWN, False
    for place, node in enumerate(nodes):
        if type(node) is not Compute:
            may_grow = False
        elif (
            may_grow
            and node.deps == (last_id,)
            and node.lane == lane
            and node.segment == segment
            and node.phase is phase is not unmerged
        ):
            last_id = node.id
            continue
        else:
            last_on[segment, lane] = last_id
            last_id, lane, segment, phase = node.id, node.lane, node.segment, node.phase
            if (segment, lane) in last_on and last_on[segment, lane] not in node.deps:
                unordered.add((segment, lane))
            may_grow = (segment, lane) not in unordered
        starts.append(place)
        awaited.update(node.deps)
    after_awaited = compress(count(1), map(awaited.__contains__, map(attrgetter("id"), nodes)))
    cuts = sorted({*starts, *after_awaited, len(nodes)})
    return [list(nodes[start:end]) for start, end in pairwise(cuts)]


def _set_durations(item: Item, times_s: Callable[[list[Compute]], list[float]]) -> None:
    nodes = cast("list[Compute]", item.nodes)
    item.times_s = each_s = times_s(nodes)
    item.duration_s = item.first_duration_s = sum(each_s)
    if any(map(attrgetter("accumulates"), nodes)):
        pairs = zip(nodes, each_s, strict=True)
        item.first_duration_s = sum(time_s for node, time_s in pairs if not node.accumulates)


def _awaited(nodes: Sequence[Node]) -> dict[int, int]:
    """The segments of the collectives and messages that compute of the same segment waits for."""
    segment_of = {node.id: node.segment for node in nodes if type(node) is not Compute}
    awaited: dict[int, int] = {}
    for node in reversed(nodes):
        if node.id in awaited or type(node) is Compute:
            for dep in node.deps:
                if segment_of.get(dep) == node.segment:
                    awaited[dep] = node.segment
    return awaited


def _essential_deps(
    graph: Graph, awaited: dict[int, int]
) -> tuple[dict[int, list[int]], dict[int, Compute]]:
    """Each node's edges without those that others imply, and its forerunner on a chained lane."""
    computes = {node.id: node for node in graph.nodes if isinstance(node, Compute)}
    chained = _chained_forerunners(graph)
    runs_before = _segment_order(graph)
    deps = {}
    for node in graph.nodes:
        before = chained.get(node.id)
        kept = []
        for dep in dict.fromkeys(node.deps):
            other = computes.get(dep)
            if other is None:
                segment = awaited.get(dep, node.segment)
                implied = segment != node.segment and runs_before(segment, node.segment)
            elif other is before:
                implied = False
            elif other.segment != node.segment:
                implied = runs_before(other.segment, node.segment)
            else:
                implied = before is not None and other.lane == before.lane
            if not implied:
                kept.append(dep)
        deps[node.id] = kept
    return deps, chained


def _chained_forerunners(graph: Graph) -> dict[int, Compute]:
    """For lanes on which every node of a segment waits for the one before: that one."""
    last: dict[tuple[int, int], Compute] = {}
    forerunners: dict[int, Compute] = {}
    broken = set()
    for node in graph.nodes:
        if isinstance(node, Compute):
            key = (node.segment, node.lane)
            if key in last:
                forerunners[node.id] = last[key]
                if last[key].id not in node.deps:
                    broken.add(key)
            last[key] = node
    return {
        node_id: before
        for node_id, before in forerunners.items()
        if (before.segment, before.lane) not in broken
    }


def _segment_order(graph: Graph) -> Callable[[int, int], bool]:
    """Tells whether the schedule alone makes one segment wait for the compute of another."""
    steps: dict[int, dict[int | None, int]] = {}
    for number, step in enumerate(graph.schedule):
        steps.setdefault(step.segment, {})[step.micro_batch] = number

    @cache
    def runs_before(first: int, second: int) -> bool:
        latest = max(steps[first].values())
        return all(steps[first].get(batch, latest) < at for batch, at in steps[second].items())

    return runs_before
