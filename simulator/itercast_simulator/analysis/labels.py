"""What to call a run's operations, and the layers within its tasks."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from itercast_schemas.nodes import CollectiveKind, Compute, Node
from itercast_simulator.program.template import Item
from itercast_simulator.replay.operations import TraceOperation


class Stretch(NamedTuple):
    """Consecutive nodes of one layer."""

    node: Node
    share: float
    """Of their task's time."""


def stretches(item: Item, is_first_batch: bool) -> Iterator[Stretch]:
    """Nodes without a layer go by their own names. The host's dispatch is one stretch."""
    total_s = item.first_duration_s if is_first_batch else item.duration_s
    if not (item.times_s and total_s):
        yield Stretch(item.nodes[0], 1.0)
        return
    timed = (
        (node, time_s)
        for node, time_s in zip(item.nodes, item.times_s, strict=True)
        if time_s and not (is_first_batch and isinstance(node, Compute) and node.accumulates)
    )
    for _, group in groupby(timed, key=lambda pair: pair[0].layer or pair[0].name):
        nodes, times_s = zip(*group, strict=True)
        yield Stretch(nodes[0], sum(times_s) / total_s)


def kind_of(operation: TraceOperation) -> str:
    return operation.kind.value if operation.kind else "message"


def name_of(operation: TraceOperation) -> str:
    """A bucket goes by its first gradient, and the number of the others."""
    first, *others = operation.exchanges
    if first.gradient:
        bucket = first.parameter + f" +{len(others)}" * bool(others)
        return (
            bucket
            if operation.kind is CollectiveKind.ALL_REDUCE
            else f"{bucket} {kind_of(operation)}"
        )
    node = first.calls[0].node
    return f"{node.layer} {kind_of(operation)}" if node.layer else node.name
