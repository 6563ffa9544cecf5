"""Pairs up the ranks' collectives and messages, and names both sides where that fails."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from itercast_schemas.errors import TraceError
from itercast_schemas.nodes import Collective, Message, Node, label


class Call(NamedTuple):
    """One rank's run of a node."""

    rank: int
    node: Node
    micro_batch: int | None
    task: int

    def __str__(self) -> str:
        batch = "" if self.micro_batch is None else f" of micro-batch {self.micro_batch}"
        return f"rank {self.rank}, {label(self.node)}{batch}"


def check_same_calls(
    what: str, first_rank: int, first: Sequence[Call], second_rank: int, second: Sequence[Call]
) -> None:
    """Two ranks' calls must agree one by one, in program order."""
    for number, (ours, theirs) in enumerate(zip_longest(first, second), start=1):
        if ours is None or theirs is None or _signature(ours.node) != _signature(theirs.node):
            raise TraceError(
                f"{what}: number {number} does not match.\n"
                f"  {_describe(first_rank, ours, first)}\n"
                f"  {_describe(second_rank, theirs, second)}"
            )


def _signature(node: Node) -> tuple[object, ...]:
    if isinstance(node, Collective):
        gradient = node.gradient and (node.gradient.dtype, node.gradient.sparse)
        return (node.kind, node.size_bytes, node.per_member, node.divided_by, gradient)
    assert isinstance(node, Message)
    return (node.size_bytes,)


def _describe(rank: int, call: Call | None, calls: Sequence[Call]) -> str:
    if call is None:
        last = f", the last being {label(calls[-1].node)}" if calls else ""
        return f"rank {rank}: has only {len(calls)}{last}"
    node = call.node
    if isinstance(node, Collective):
        gradient = f"{node.gradient.dtype} gradient " if node.gradient else ""
        return f"{call}: {gradient}{node.kind} of {node.size_bytes:,} bytes"
    assert isinstance(node, Message)
    return f"{call}: {type(node).__name__.lower()} of {node.size_bytes:,} bytes"
