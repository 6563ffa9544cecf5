"""Writes a trace for graph tools."""

from pathlib import Path

import networkx

from itercast.formats import Conversion
from itercast.report.plain import printable
from itercast.trace import Trace as PublicTrace
from itercast_schemas.files import write_atomically
from itercast_schemas.trace import Trace


def write_graphml(trace: Trace, path: Path, conversion: Conversion) -> None:
    """All rank classes in one graph, with ids such as `0:17` for node 17 of class 0."""
    whole: networkx.DiGraph[str] = networkx.DiGraph(name=printable(trace.provenance.model))
    for number in range(len(trace.graphs)):
        graph = PublicTrace.of(trace).to_networkx(number)
        for node, values in graph.nodes.items():
            # XML cannot hold control characters.
            safe = {key: printable(v) if isinstance(v, str) else v for key, v in values.items()}
            whole.add_node(f"{number}:{node}", rank_class=number, **safe)
        whole.add_edges_from((f"{number}:{a}", f"{number}:{b}") for a, b in graph.edges)
    with write_atomically(path) as file:
        networkx.write_graphml(whole, file)
