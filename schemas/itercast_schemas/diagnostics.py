"""Graph questions that networkx answers. It is imported only when one is asked."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from itercast_schemas.cycles import describe_waiting, find_cycle
from itercast_schemas.errors import ConfigError
from itercast_schemas.nodes import Collective, Compute, Node, Send, label

if TYPE_CHECKING:
    import networkx

    from itercast_schemas.trace import Trace

__all__ = ["describe_waiting", "find_cycle", "label", "to_networkx"]


def to_networkx(trace: Trace, rank_class: int) -> networkx.DiGraph[int]:
    import networkx

    if not 0 <= rank_class < len(trace.graphs):
        raise ConfigError(f"rank_class must be 0 to {len(trace.graphs) - 1}, not {rank_class}.")
    nodes = trace.graphs[rank_class].nodes
    graph: networkx.DiGraph[int] = networkx.DiGraph(name=trace.provenance.model)
    graph.add_nodes_from((node.id, _attributes(node)) for node in nodes)
    graph.add_edges_from((dep, node.id) for node in nodes for dep in node.deps)
    return graph


def _attributes(node: Node) -> dict[str, Any]:
    values: dict[str, Any] = {"name": node.name, "layer": node.layer, "phase": node.phase.value}
    if node.measured_s is not None:
        values["measured_s"] = node.measured_s
    if isinstance(node, Compute):
        cost = node.cost
        return values | {
            "type": "compute",
            "kind": cost.kind.value,
            "dtype": cost.dtype,
            "flops": cost.flops,
            "bytes": cost.moved_bytes,
            "lane": node.lane,
        }
    values["bytes"] = node.size_bytes
    if isinstance(node, Collective):
        values |= {"type": "collective", "kind": node.kind.value, "group": node.group}
        return values | ({"parameter": node.gradient.parameter} if node.gradient else {})
    return values | {
        "type": "send" if isinstance(node, Send) else "receive",
        "peer_axis": node.peer.axis,
        "peer_offset": node.peer.offset,
        "tag": node.tag,
    }
