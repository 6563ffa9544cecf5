"""The most memory that a rank's tensors hold at once, following its schedule in program order."""

from collections import defaultdict
from collections.abc import Mapping
from operator import add
from typing import NamedTuple

from itercast_schemas.nodes import Tensor, TensorRole
from itercast_schemas.trace import Graph
from itercast_schemas.units import format_bytes
from itercast_simulator.analysis.results import MemoryUse
from itercast_simulator.program.sparse_rows import sparse_gathers
from itercast_simulator.system.model import Accelerator

# Weights, gradients, optimizer state, activations.
_Held = tuple[int, ...]
_NOTHING: _Held = (0, 0, 0, 0)
_COLUMN = {
    TensorRole.PARAMETER: 0,
    TensorRole.BUFFER: 0,
    TensorRole.GRADIENT: 1,
    TensorRole.OPTIMIZER_STATE: 2,
    TensorRole.INPUT: 3,
    TensorRole.ACTIVATION: 3,
}


class _Profile(NamedTuple):
    """One run of a segment, relative to what was held at its start."""

    peak: _Held
    end: _Held


def peak_memory(graph: Graph, rank: int, group_sizes: Mapping[str, int]) -> MemoryUse:
    segment_of = {node.id: node.segment for node in graph.nodes}
    runs_once = {step.segment for step in graph.schedule if step.micro_batch is None}
    held = _NOTHING
    # By node. Tensors that outlive a micro-batch are allocated in the first one only.
    always: dict[int, _Held] = defaultdict(lambda: _NOTHING)
    first_time: dict[int, _Held] = defaultdict(lambda: _NOTHING)
    freed: dict[int, _Held] = defaultdict(lambda: _NOTHING)
    for tensor in graph.tensors:
        size = _size(tensor, group_sizes)
        if tensor.producer is None:
            held = _sum(held, size)
        elif tensor.last_use is None or (
            segment_of[tensor.last_use] in runs_once
            and segment_of[tensor.producer] not in runs_once
        ):
            first_time[tensor.producer] = _sum(first_time[tensor.producer], size)
        else:
            always[tensor.producer] = _sum(always[tensor.producer], size)
            freed[tensor.last_use] = _sum(freed[tensor.last_use], tuple(-part for part in size))
    for node in sparse_gathers(graph):
        if group_sizes.get(node.group, 1) > 1:
            gathered = (0, node.buffer_bytes(group_sizes), 0, 0)
            first_time[node.id] = _sum(first_time[node.id], gathered)

    profiles = _profiles(graph, [always], freed)
    first_profiles = _profiles(graph, [always, first_time], freed)
    peak = held
    for step in graph.schedule:
        profile = first_profiles.pop(step.segment, None) or profiles[step.segment]
        peak = max(peak, _sum(held, profile.peak), key=sum)
        held = _sum(held, profile.end)
    weights, gradients, optimizer, activations = peak
    return MemoryUse(
        rank=rank,
        peak_bytes=sum(peak),
        weights_bytes=weights,
        gradients_bytes=gradients,
        optimizer_bytes=optimizer,
        activations_bytes=activations,
    )


def fits_in_memory(peak_bytes: int | None, accelerator: Accelerator | None) -> bool | None:
    """None where either size is unknown."""
    if not (peak_bytes and accelerator and accelerator.memory_bytes):
        return None
    return peak_bytes <= accelerator.memory_bytes


def memory_warnings(uses: list[MemoryUse], accelerator: Accelerator | None) -> list[str]:
    worst = max(uses, key=lambda use: use.peak_bytes, default=None)
    if not (worst and accelerator) or fits_in_memory(worst.peak_bytes, accelerator) is not False:
        return []
    return [
        f"This does not fit in memory: rank {worst.rank} needs {format_bytes(worst.peak_bytes)}, "
        f"and {accelerator.name} has {format_bytes(accelerator.memory_bytes or 0)}. A smaller "
        "--batch, --checkpointing, --zero or --parallel would lower it."
    ]


def _size(tensor: Tensor, group_sizes: Mapping[str, int]) -> _Held:
    size = [0, 0, 0, 0]
    size[_COLUMN[tensor.role]] = -(-tensor.size_bytes // group_sizes.get(tensor.divided_by, 1))
    return tuple(size)


def _sum(first: _Held, second: _Held) -> _Held:
    return tuple(map(add, first, second))


def _profiles(
    graph: Graph, allocations: list[dict[int, _Held]], freed: dict[int, _Held]
) -> dict[int, _Profile]:
    profiles = {step.segment: _Profile(_NOTHING, _NOTHING) for step in graph.schedule}
    for node in graph.nodes:
        peak, held = profiles[node.segment]
        for allocated in allocations:
            if node.id in allocated:
                held = _sum(held, allocated[node.id])
        peak = max(peak, held, key=sum)
        profiles[node.segment] = _Profile(
            peak, _sum(held, freed[node.id]) if node.id in freed else held
        )
    return profiles
