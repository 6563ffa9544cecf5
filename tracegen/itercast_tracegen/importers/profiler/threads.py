"""Host threads: runs of work, cut where they issue something, without the times they waited."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from itercast_schemas.trace import Lane
from itercast_tracegen.importers.profiler.events import Event
from itercast_tracegen.importers.profiler.host import between, unbroken_us
from itercast_tracegen.importers.profiler.nodes import Done, Nodes, latest_us


class Thread:
    def __init__(self, nodes: Nodes, lane: Lane, start: Done) -> None:
        self.handed_over = 0
        """How many threads it is waiting for."""
        self._nodes, self._lane = nodes, lane
        self._last = start
        self._now_us = start.end_us
        self._awaited: list[Done] = []

    def run_until(self, time_us: float, operator: str = "") -> Done:
        if time_us > self._now_us or self._awaited:
            span_us = (self._now_us, max(time_us, self._now_us))
            layer = "(host)" if self._lane.is_host or not operator else operator
            deps = [self._last, *self._awaited]
            self._last = self._nodes.compute(operator or "host", layer, self._lane, deps, span_us)
            self._now_us, self._awaited = span_us[1], []
        return self._last

    def reached_at(self, time_us: float) -> Done:
        """The last that it had done by then, for another thread to follow."""
        return self._last if self.handed_over or time_us < self._now_us else self.run_until(time_us)

    def wait(self, deps: Iterable[Done], start_us: float, end_us: float) -> None:
        """It stood still from `start_us` until `deps` had ended, and at most until `end_us`."""
        if deps := list(deps):
            if start_us > self._now_us:
                self.run_until(start_us)
            self.resume(deps, min(end_us, latest_us(deps, start_us)))

    def resume(self, deps: Iterable[Done], time_us: float) -> None:
        self._awaited += deps
        self._now_us = max(self._now_us, time_us)


class Burst(NamedTuple):
    """A stretch of another thread's activity."""

    start_us: float
    end_us: float
    alone_from_us: float
    """From then on, the main thread started nothing."""


def bursts(own: list[Event], main: list[Event]) -> Iterator[Burst]:
    """One lasts until the thread pauses while the main thread starts something."""
    for start_us, end_us in unbroken_us(own, main):
        beside = between(main, start_us, end_us)
        yield Burst(start_us, end_us, min(end_us, beside[-1].end_us) if beside else start_us)


class Pauses:
    """The times between one thread's events, in which it may have waited for gloo."""

    def __init__(self, events: list[Event], step_end_us: float) -> None:
        self._starts_us = [*(event.start_us for event in events), step_end_us]
        self._ends_us = sorted(event.end_us for event in events)

    def next_start_us(self, time_us: float) -> float:
        return self._starts_us[min(bisect_left(self._starts_us, time_us), len(self._starts_us) - 1)]

    def idle_since_us(self, time_us: float, least_us: float) -> float:
        """The last start or end of an event before that time."""
        places = (
            (times, bisect_left(times, time_us)) for times in (self._starts_us, self._ends_us)
        )
        return max([least_us, *(times[place - 1] for times, place in places if place)])
