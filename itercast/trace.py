"""The trace as users hold it: the plain data, and the ways to take it elsewhere."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import asdict

from itercast_schemas import trace as plain
from itercast_schemas.errors import ConfigError
from itercast_schemas.nodes import Collective, Compute, Node, Send

if TYPE_CHECKING:
    import networkx


class Trace(plain.Trace, frozen=True):
    """One training iteration of a model, independent of cluster and policy."""

    @classmethod
    def of(cls, data: plain.Trace) -> Self:
        """Internal: the same trace with these methods. It shares the graphs, so it is cheap."""
        return cls(**asdict(data))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.etz` file, whole or not at all. Equal traces give equal bytes."""
        from itercast_schemas.etz import write_etz

        write_etz(self, path)

    def to_networkx(self, rank_class: int = 0) -> networkx.DiGraph[int]:
        """The dependency graph of one rank class, keyed by node id, with scalar attributes."""
        import networkx

        if not 0 <= rank_class < len(self.graphs):
            raise ConfigError(f"rank_class must be 0 to {len(self.graphs) - 1}, not {rank_class}.")
        nodes = self.graphs[rank_class].nodes
        graph: networkx.DiGraph[int] = networkx.DiGraph(name=self.provenance.model)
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
