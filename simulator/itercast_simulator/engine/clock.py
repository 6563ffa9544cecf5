"""Simulated time."""

import math
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any

from itercast_schemas.tolerance import TIE_FACTOR

NEVER = math.inf


class Clock:
    """Calls back in time order. Events that differ only by rounding share one instant.

    A callback only records what has happened. Whoever starts new work waits until the instant is
    drained, so that the order of simultaneous events decides nothing.
    """

    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._serial = count()

    def next_s(self) -> float:
        return self._events[0][0] if self._events else NEVER

    def call_at(self, time_s: float, callback: Callable[[Any], None], argument: Any) -> None:
        heappush(self._events, (time_s, next(self._serial), callback, argument))

    def drain(self) -> None:
        """Run every event that is due now."""
        events, horizon_s = self._events, self.now_s * TIE_FACTOR
        while events and events[0][0] <= horizon_s:
            _, _, callback, argument = heappop(events)
            callback(argument)
