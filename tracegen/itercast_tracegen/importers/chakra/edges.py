"""Makes a rank's edges sound, and its order one in which the nodes can run."""

from collections.abc import Iterable, Mapping, Sequence
from heapq import heappop, heappush
from typing import Any

from msgspec.structs import replace

from itercast_schemas.cycles import describe_waiting, find_cycle
from itercast_schemas.errors import TraceError
from itercast_schemas.nodes import Collective, Node, label


def in_running_order(nodes: list[Node]) -> list[Node]:
    """As near to the given order as the edges allow. Repeated ids and bad edges are errors."""
    earlier: set[int] = set()
    for node in nodes:
        if not earlier.issuperset(node.deps):
            break
        earlier.add(node.id)
    if len(earlier) == len(nodes):
        return nodes
    del earlier
    places = _places(nodes)
    waiting_for: dict[int, list[int]] = {}
    done: set[int] = set()
    ordered = []
    for place in range(len(nodes)):
        ready = [place]
        while ready:
            node = nodes[at := heappop(ready)]
            if not done.issuperset(node.deps):
                # The last one in the file will mostly be the last to be done.
                missing = max(_missing_places(node, done, places))
                waiting_for.setdefault(missing, []).append(at)
                continue
            done.add(node.id)
            ordered.append(node)
            for follower in waiting_for.pop(at, ()):
                heappush(ready, follower)
    if waiting_for:
        cycle = find_cycle((at, dep) for dep, stuck in waiting_for.items() for at in stuck)
        waiting = describe_waiting([label(nodes[at]) for at in cycle])
        raise TraceError(f"its dependencies form a cycle: {waiting}")
    return ordered


def _places(nodes: Sequence[Node]) -> dict[int, int]:
    places: dict[int, int] = {}
    for place, node in enumerate(nodes):
        if places.setdefault(node.id, place) != place:
            first = nodes[places[node.id]]
            raise TraceError(f"{label(first)} and {label(node)} have the same id.")
    return places


def _missing_places(node: Node, done: set[int], places: Mapping[int, int]) -> list[int]:
    try:
        return [places[dep] for dep in node.deps if dep not in done]
    except KeyError as dep:
        raise TraceError(f"{label(node)} refers to node {dep}, which does not exist.") from None


def with_edges(nodes: Iterable[Node], more: Mapping[int, Sequence[int]]) -> list[Node]:
    return [
        replace(node, deps=tuple(dict.fromkeys((*node.deps, *more[node.id]))))
        if node.id in more
        else node
        for node in nodes
    ]


def without(ordered: Iterable[Node], ids: set[int]) -> list[Node]:
    """Whatever waited for one of those nodes now waits for what that one did."""
    kept = []
    bypass: dict[int, tuple[int, ...]] = {}
    for node in ordered:
        if not ids.isdisjoint(node.deps):
            deps = (each for dep in node.deps for each in bypass.get(dep, (dep,)))
            node = replace(node, deps=tuple(dict.fromkeys(deps)))
        if node.id in ids:
            bypass[node.id] = node.deps
        else:
            kept.append(node)
    return kept


def renumbered(node: Node, ids: Mapping[int, int]) -> Node:
    """A reference that is no edge is dropped if `ids` lacks it."""
    changes: dict[str, Any] = {}
    if node.origin is not None:
        changes["origin"] = ids.get(node.origin)
    if isinstance(node, Collective) and (gradient := node.gradient):
        update, first_use = (
            None if n is None else ids.get(n) for n in (gradient.update, gradient.first_use)
        )
        changes["gradient"] = replace(gradient, update=update, first_use=first_use)
    return replace(node, id=ids[node.id], deps=tuple(map(ids.__getitem__, node.deps)), **changes)
