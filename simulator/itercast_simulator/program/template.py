"""Times a graph's nodes, and merges the runs of compute that nothing can come between."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeAlias

from msgspec import Struct, field

from itercast_schemas.nodes import Compute, Node, Phase
from itercast_schemas.trace import Graph
from itercast_simulator.program.edges import (
    awaited_communication,
    drop_early_launches,
    essential_deps,
)


class Item(Struct, gc=False):
    """One communication node, or a run of compute nodes on one lane."""

    nodes: list[Node]
    local_deps: list[int]
    """Places of items in the same segment."""
    outer_deps: list[tuple[int, int]]
    """Segment and place of items elsewhere."""
    times_s: list[float] = field(default_factory=list)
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
    """`times_s` times nodes of one lane."""
    nodes = graph.nodes
    segments: Template = {step.segment: [] for step in graph.schedule}
    awaited, each_s = awaited_communication(nodes), _each_s(nodes, times_s)
    each_deps, joins = essential_deps(graph, awaited, unmerged)
    if len(segments) == 1 and not unmerged and any(lane.is_host for lane in graph.lanes):
        drop_early_launches(graph, each_deps, each_s)
    successor_count = Counter(chain.from_iterable(each_deps))
    place_of: dict[int, int] = {}
    openers: list[tuple[Item, Sequence[int]]] = []
    for node, deps, may_join, time_s in zip(nodes, each_deps, joins, each_s, strict=True):
        items = segments[node.segment]
        if may_join and len(deps) == successor_count[deps[0]] == 1:
            place = place_of[node.id] = place_of[deps[0]]
            item = items[place]
            item.nodes.append(node)
        else:
            place_of[node.id] = len(items)
            items.append(item := Item([node], [], [], [], is_awaited=node.id in awaited))
            openers.append((item, deps))
        if type(node) is Compute:
            item.is_last_compute = True
            item.times_s.append(time_s)
            item.duration_s += time_s
            if not node.accumulates:
                item.first_duration_s += time_s
    _link(segments, openers, place_of)
    return segments


def _each_s(nodes: Sequence[Node], times_s: Callable[[list[Compute]], list[float]]) -> list[float]:
    on_lane: dict[int, list[Compute]] = defaultdict(list)
    for node in nodes:
        if type(node) is Compute:
            on_lane[node.lane].append(node)
    coming_s = {lane: iter(times_s(own)) for lane, own in on_lane.items()}
    return [next(coming_s[node.lane]) if type(node) is Compute else 0.0 for node in nodes]


def _link(
    segments: Template, openers: list[tuple[Item, Sequence[int]]], place_of: dict[int, int]
) -> None:
    """An item has the edges of its first node. They come from the last nodes of others."""
    lasts = (item.nodes[-1] for item, _ in openers) if len(segments) > 1 else ()
    segment_of = {node.id: node.segment for node in lasts}
    for item, deps in openers:
        node = item.nodes[0]
        items = segments[node.segment]
        for dep in deps:
            if segment_of and segment_of[dep] != node.segment:
                item.outer_deps.append((segment_of[dep], place_of[dep]))
                continue
            item.local_deps.append(place := place_of[dep])
            if type(node) is Compute:
                items[place].is_last_compute = False
