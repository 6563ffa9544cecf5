"""Edges that keep ASTRA-sim from deadlocking, and delay nothing in our own replay.

In ASTRA-sim a rank has one slot for collectives and sends, which goes to the lowest id that is
ready. A collective holds it until all members have come, so it can shut out the very collective or
send that they are waiting for. That cannot happen if every collective goes after all that started
before it in our replay, since that order is the same on all ranks.
"""

from typing import NamedTuple


class _Turn(NamedTuple):
    node: int
    deps: tuple[int, ...]
    end_s: float
    is_collective: bool


class Turns:
    """Of one rank. Add its sends and collectives in the order of their start."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_send(self, node: int, deps: tuple[int, ...], end_s: float) -> None:
        self._turns.append(_Turn(node, deps, end_s, is_collective=False))

    def add_collective(
        self, node: int, deps: tuple[int, ...], start_s: float, end_s: float
    ) -> tuple[int, ...]:
        """Returns the further nodes that it must wait for."""
        after: set[int] = set()
        for turn in reversed(self._turns):
            if turn.end_s > start_s:
                # To be ready no sooner than that one is enough, for it has the lower id.
                after.update(turn.deps)
                continue
            after.add(turn.node)
            if turn.is_collective:
                break
        self._turns.append(_Turn(node, deps, end_s, is_collective=True))
        return tuple(sorted(after.difference(deps)))
