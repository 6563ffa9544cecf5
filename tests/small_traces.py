"""Small traces and systems, built by hand. Times are in ms and sizes in MB, so GB/s is MB/ms."""

from itercast import Trace, load_system
from itercast_schemas.layout import Axis, Group, Layout
from itercast_schemas.nodes import (
    Collective,
    CollectiveKind,
    Compute,
    Cost,
    Gradient,
    OperatorKind,
    Peer,
    Receive,
    Send,
)
from itercast_schemas.trace import Graph, Lane
from itercast_simulator.system_files.writer import system_document

# The worked example of docs/reference/timing-model.md, with its layers in forward order.
EXAMPLE_TABLE = """\
name,forward_ms,backward_ms,gradient_bytes
a,1,4,1000000
b,1,1,2000000
c,1,1.5,2000000
d,1,1,3000000
"""
EXAMPLE_SYSTEM = """\
launch_overhead: 2 ms
dimensions:
  - {name: net, topology: ring, size: 2, bandwidth: 1 GB/s, latency: 0}
"""


def dimension(size, gb_per_s=1, latency_ms=0, topology="switch", **more):
    return {
        "topology": topology,
        "size": size,
        "bandwidth": f"{gb_per_s} GB/s",
        "latency": f"{latency_ms} ms",
        **more,
    }


def system(*dimensions, **more):
    return {"dimensions": [{"name": f"d{n}", **d} for n, d in enumerate(dimensions)], **more}


def at_peaks(name):
    """A preset's data sheet, without any of its efficiencies and overheads."""
    figures = system_document(load_system("dgx-a100", accelerator=name))["accelerator"]
    kept = ("name", "reported_as", "matrix_flops", "vector_flops", "memory_bandwidth")
    return {key: figures[key] for key in kept}


def work(node_id, time_ms, *deps, **more):
    cost = Cost(kind=OperatorKind.OPAQUE)
    return Compute(
        id=node_id, name=f"work{node_id}", deps=deps, cost=cost, measured_s=time_ms / 1e3, **more
    )


def talk(node_id, size_mb, *deps, kind="all-reduce", group="dp", **more):
    return Collective(
        id=node_id,
        name=f"talk{node_id}",
        deps=deps,
        kind=CollectiveKind(kind),
        group=group,
        size_bytes=round(size_mb * 1e6),
        **more,
    )


def gradient(node_id, size_mb, *deps, dtype="fp32", sparse=False, first_use=None, **more):
    mark = Gradient(parameter=f"w{node_id}", dtype=dtype, sparse=sparse, first_use=first_use)
    return talk(node_id, size_mb, *deps, gradient=mark, **more)


def _message(kind):
    def make(node_id, size_mb, offset, *deps, axis="pp", **more):
        return kind(
            id=node_id,
            name=f"{kind.__name__.lower()}{node_id}",
            deps=deps,
            peer=Peer(axis, offset),
            size_bytes=round(size_mb * 1e6),
            **more,
        )

    return make


send, receive = _message(Send), _message(Receive)


def layout(*more_groups, by=None, **sizes):
    """Axes innermost first, each with a group of its name. Every position on `by` is a class."""
    return Layout(
        axes=tuple(Axis(name, size) for name, size in sizes.items()),
        groups=(*(Group(name, (name,)) for name in sizes), *more_groups),
        class_axes=(by,) if by else (),
        graph_of=tuple(range(sizes[by])) if by else (0,),
    )


def trace(*node_lists, layout=None, lanes=1, **more):
    lanes = tuple(Lane(f"lane{n}") for n in range(lanes)) if isinstance(lanes, int) else lanes
    graphs = tuple(Graph(nodes=tuple(nodes), lanes=lanes, **more) for nodes in node_lists)
    return Trace(graphs=graphs, layout=layout or Layout())
