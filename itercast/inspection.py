"""Says what is in a trace."""

from dataclasses import asdict, dataclass
from typing import Any

from itercast.loading import TraceSource, as_trace
from itercast.report.traces import describe_trace
from itercast_schemas.errors import optional_count
from itercast_schemas.nodes import Compute
from itercast_simulator.analysis.totals import TraceTotals, layer_table, lowest_graph, total
from itercast_simulator.compute.timer import ACCELERATOR_UNUSED, ComputeTimer
from itercast_simulator.system_files.parser import parse_accelerator


@dataclass(frozen=True, kw_only=True, repr=False)
class Summary(TraceTotals):
    """A trace's provenance and totals."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)

    def __repr__(self) -> str:
        return describe_trace(self)


def inspect(
    trace: TraceSource,
    *,
    layers: bool = False,
    depth: int | None = None,
    accelerator: str | None = None,
    compute: str | None = None,
) -> Summary:
    """Totals and provenance, and with `layers` or any of the other options the table of layers.

    `depth` is how many parts of each module's path make a row. Layers have times if the trace
    has measured ones, or if an `accelerator` is named.
    """
    depth = optional_count("--depth", depth, 1000)
    device = None if accelerator is None else parse_accelerator(accelerator)
    loaded = as_trace(trace)
    timer = ComputeTimer(device, compute, trace=loaded)
    graph = lowest_graph(loaded)
    table = None
    if layers or depth or accelerator or compute:
        measured = all(n.measured_s is not None for n in graph.nodes if isinstance(n, Compute))
        table = layer_table(graph, depth, timer if measured or accelerator or compute else None)
    warnings = timer.warnings()
    if accelerator and timer.source == "measured":
        warnings.append(ACCELERATOR_UNUSED)
    return Summary(**vars(total(loaded, table, warnings)))
