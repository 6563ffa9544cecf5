"""Cycles of waiting: how one is found, and how an error tells of it."""

from collections.abc import Iterable

_MOST_LINKS_SHOWN = 8


def find_cycle(edges: Iterable[tuple[int, int]]) -> list[int]:
    """The vertices of one cycle in edge order, or none."""
    import networkx

    graph: networkx.DiGraph[int] = networkx.DiGraph(list(edges))
    # Searching one component keeps find_cycle from restarting at every vertex outside it.
    for component in networkx.strongly_connected_components(graph):
        vertex = min(component)
        if len(component) > 1 or graph.has_edge(vertex, vertex):
            return [edge[0] for edge in networkx.find_cycle(graph.subgraph(component), vertex)]
    return []


def describe_waiting(cycle: list[str]) -> str:
    """A cycle in which each waits for the next, shortened if it is long."""
    shown = cycle[:_MOST_LINKS_SHOWN]
    if len(cycle) > len(shown):
        shown.append(f"({len(cycle) - len(shown)} more in turn)")
    return "\n  waits for ".join([*shown, cycle[0]])
