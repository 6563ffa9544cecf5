"""A sparse gradient is gathered, so every rank updates the rows that any rank has read."""

from collections.abc import Mapping

from msgspec.structs import replace

from itercast_schemas.nodes import Collective, Compute, Node
from itercast_schemas.trace import Graph


def sparse_gathers(graph: Graph) -> list[Collective]:
    return [n for n in graph.nodes if type(n) is Collective and n.gradient and n.gradient.sparse]


def with_gathered_rows(graph: Graph, group_sizes: Mapping[str, int]) -> Graph:
    """A trace has the update of one rank's rows, since it does not know the number of ranks."""
    ranks_of = {
        node.gradient.update: group_sizes.get(node.group, 1)
        for node in sparse_gathers(graph)
        if node.gradient
    }

    def grown(node: Node) -> Node:
        if node.id not in ranks_of or not isinstance(node, Compute):
            return node
        ranks, cost = ranks_of[node.id], node.cost
        cost = replace(cost, flops=cost.flops * ranks, moved_bytes=cost.moved_bytes * ranks)
        return replace(node, cost=cost, measured_s=node.measured_s and node.measured_s * ranks)

    return replace(graph, nodes=tuple(map(grown, graph.nodes))) if ranks_of else graph
