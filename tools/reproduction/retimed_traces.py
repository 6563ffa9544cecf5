"""Changes the compute times of a trace, and keeps its graph."""

from collections.abc import Callable

from msgspec.structs import replace

from itercast import System, Trace
from itercast_schemas.nodes import Compute, Node, Phase
from itercast_simulator.compute.timer import ComputeTimer


def scaled(trace: Trace, system: System, *, forward: float, rest: float) -> Trace:
    """Multiply the times on `system` of the forward pass, and those of all other compute."""
    timer = ComputeTimer(system.accelerator)

    def retimed(node: Node) -> Node:
        if not isinstance(node, Compute):
            return node
        factor = forward if node.phase is Phase.FORWARD else rest
        return replace(node, measured_s=factor * timer.time_s(node))

    return with_nodes(trace, retimed)


def with_compute_time(
    trace: Trace, system: System, compute_s: float, forward_share: float
) -> Trace:
    """For a data-parallel trace. Within each pass the nodes keep their proportions."""
    (graph,), timer = trace.graphs, ComputeTimer(system.accelerator)
    nodes = [node for node in graph.nodes if isinstance(node, Compute)]
    forward_s = sum(timer.time_s(node) for node in nodes if node.phase is Phase.FORWARD)
    rest_s = sum(timer.time_s(node) for node in nodes if node.phase is not Phase.FORWARD)
    return scaled(
        trace,
        system,
        forward=compute_s * forward_share / forward_s,
        rest=compute_s * (1 - forward_share) / rest_s,
    )


def with_nodes(trace: Trace, changed: Callable[[Node], Node]) -> Trace:
    graphs = (replace(graph, nodes=tuple(map(changed, graph.nodes))) for graph in trace.graphs)
    return replace(trace, graphs=tuple(graphs))
