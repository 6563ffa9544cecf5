"""Takes the names out of a trace. Sizes, shapes, times and structure stay, and so do results."""

import re
from typing import Any

from msgspec.structs import replace

from itercast_schemas.layout import Layout
from itercast_schemas.nodes import Collective, Compute, Node
from itercast_schemas.trace import UNDISCLOSED_DEVICE, Graph, Lane, Provenance, Trace

# The names that itercast itself gives to axes and groups.
_OUR_NAMES = re.compile(r"(?:tp|ep|dp|pp|shard|world|expert|local|replicas|tied|[\d-])*+")


def anonymized(trace: Trace) -> Trace:
    names, provenance = _Names(trace.layout), trace.provenance
    device = provenance.measured_on
    warnings = [
        f"The original had {len(trace.warnings)} warning(s), which were removed with the names."
    ]
    return Trace(
        graphs=tuple(names.graph(graph) for graph in trace.graphs),
        layout=names.layout,
        batching=trace.batching,
        provenance=Provenance(
            model="anonymous",
            source="anonymized",
            measured_on=device if device in ("", "cpu") else UNDISCLOSED_DEVICE,
            bucketed=provenance.bucketed,
            samples=provenance.samples,
            tokens=provenance.tokens,
        ),
        warnings=tuple(warnings if trace.warnings else ()),
    )


class _Names:
    def __init__(self, layout: Layout) -> None:
        self._words: dict[str, str] = {}
        given = sorted({each.name for each in layout.axes} | {each.name for each in layout.groups})
        self._groups = {"": ""} | {
            name: name if _OUR_NAMES.fullmatch(name) else f"g{number:04}"
            for number, name in enumerate(given)
        }
        rename = self._groups.__getitem__
        self.layout = replace(
            layout,
            axes=tuple(replace(axis, name=rename(axis.name)) for axis in layout.axes),
            groups=tuple(
                replace(group, name=rename(group.name), axes=tuple(map(rename, group.axes)))
                for group in layout.groups
            ),
            class_axes=tuple(map(rename, layout.class_axes)),
        )

    def graph(self, graph: Graph) -> Graph:
        """Built afresh, so that whatever else a graph holds is left behind."""
        return Graph(
            nodes=tuple(map(self._node, graph.nodes)),
            tensors=tuple(
                replace(
                    each,
                    name=self._path(each.name),
                    divided_by=self._groups[each.divided_by],
                    foreign=b"",
                )
                for each in graph.tensors
            ),
            lanes=tuple(Lane(f"lane {n}", lane.is_host) for n, lane in enumerate(graph.lanes)),
            schedule=graph.schedule,
        )

    def _path(self, path: str) -> str:
        """Indices stay, so that layers still group into blocks."""
        return ".".join(
            word
            if not word or (word.isdecimal() and len(word) < 5)
            else self._words.setdefault(word, f"n{len(self._words)}")
            for word in path.split(".")
        )

    def _node(self, node: Node) -> Node:
        changes: dict[str, Any] = {"layer": self._path(node.layer), "foreign": b""}
        if isinstance(node, Compute):
            changes |= {"name": node.cost.kind.value, "divided_by": self._groups[node.divided_by]}
        elif isinstance(node, Collective):
            gradient = node.gradient
            changes |= {
                "name": node.kind.value,
                "group": self._groups[node.group],
                "divided_by": self._groups[node.divided_by],
                "gradient": gradient
                and replace(gradient, parameter=self._path(gradient.parameter)),
            }
        else:
            peer = replace(node.peer, axis=self._groups[node.peer.axis])
            changes |= {"name": type(node).__name__.lower(), "peer": peer}
        return replace(node, **changes)
