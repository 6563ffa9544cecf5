"""Splits an iteration into compute, exposed communication and idle time, on the slowest rank."""

from collections import defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush
from math import fsum
from typing import NamedTuple

from itercast_schemas.layout import DATA_PARALLEL, SHARD, Layout
from itercast_simulator.engine.tasks import NO_LANE
from itercast_simulator.program.program import Program
from itercast_simulator.replay.runner import Outcome

_Interval = tuple[float, float]
# Shares of the iteration that agree to this many digits tie when the pace-setter is chosen.
_TIE_DIGITS = 9


class Breakdown(NamedTuple):
    rank_class: int
    iteration_s: float
    compute_s: float
    exposed_s: dict[str, float]
    """By group, or for messages by axis."""

    @property
    def exposed_comm_s(self) -> float:
        return fsum(self.exposed_s.values())

    @property
    def idle_s(self) -> float:
        idle_s = self.iteration_s - self.compute_s - self.exposed_comm_s
        return idle_s if idle_s > self.iteration_s * 10**-_TIE_DIGITS else 0.0


def pace_setter(program: Program, outcome: Outcome) -> Breakdown:
    """Of the ranks that end last, the one that computes most, and then communicates most."""
    iteration_s = outcome.iteration_s
    last = [_breakdown(program, outcome, number) for number in outcome.windows]

    def share(time_s: float) -> float:
        return round(time_s / iteration_s, _TIE_DIGITS) if iteration_s else 0.0

    return max(last, key=lambda each: (share(each.compute_s), share(each.exposed_comm_s)))


def by_parallelism(exposed_s: dict[str, float], layout: Layout) -> dict[str, float]:
    """Whatever involves data parallelism counts as `dp`, and a group on one axis as that axis."""
    kinds = {}
    for group in layout.groups:
        if DATA_PARALLEL in group.axes or SHARD in group.axes:
            kinds[group.name] = DATA_PARALLEL
        elif len(group.axes) == 1 and len(layout.axes) > 1:
            kinds[group.name] = group.axes[0]
    totals_s: dict[str, float] = defaultdict(float)
    for name, time_s in exposed_s.items():
        totals_s[kinds.get(name, name)] += time_s
    return dict(sorted(totals_s.items()))


def _breakdown(program: Program, outcome: Outcome, number: int) -> Breakdown:
    lane_of, run, window = program.tasks.lane, outcome.run, outcome.windows[number]
    tasks = [call.task for call in program.calls[number] if lane_of[call.task] != NO_LANE]
    # Host work leaves the device idle. It counts only where there is no device.
    tasks = [task for task in tasks if lane_of[task] not in program.host_lanes] or tasks
    tasks = [n * outcome.stride + task for n in range(outcome.iterations) for task in tasks]
    gaps = _gaps([(run.task_start_s[task], run.task_end_s[task]) for task in tasks], window)
    firsts = [operation.exchanges[0] for operation in outcome.one_iteration] * outcome.iterations
    communicating = [
        (run.operation_start_s[place], run.operation_end_s[place], first.group)
        for place, first in enumerate(firsts)
        if number in first.members
    ]
    # A window can hold several periods.
    scale = outcome.iteration_s / (window[1] - window[0]) if window[1] > window[0] else 1.0
    compute_s = scale * fsum(end_s - start_s for start_s, end_s in _gaps(gaps, window))
    exposed_s = {group: scale * time_s for group, time_s in _exposed_s(gaps, communicating).items()}
    return Breakdown(number, outcome.iteration_s, compute_s, exposed_s)


def _gaps(intervals: Iterable[_Interval], window: _Interval) -> list[_Interval]:
    """The parts of a window that no interval covers."""
    gaps = []
    reached_s, until_s = window
    for start_s, end_s in [*sorted(intervals), (until_s, until_s)]:
        if min(start_s, until_s) > reached_s:
            gaps.append((reached_s, min(start_s, until_s)))
        reached_s = max(reached_s, end_s)
    return gaps


def _exposed_s(
    gaps: list[_Interval], operations: list[tuple[float, float, str]]
) -> dict[str, float]:
    """Each moment of a gap is put down to the operation under way that ends first."""
    exposed_s = dict.fromkeys((group for _, _, group in operations), 0.0)
    coming = sorted(operations, reverse=True)
    under_way: list[tuple[float, str]] = []
    for now_s, gap_end_s in gaps:
        while now_s < gap_end_s:
            while coming and coming[-1][0] <= now_s:
                heappush(under_way, coming.pop()[1:])
            while under_way and under_way[0][0] <= now_s:
                heappop(under_way)
            until_s = min(gap_end_s, coming[-1][0]) if coming else gap_end_s
            if under_way:
                until_s = min(until_s, under_way[0][0])
                exposed_s[under_way[0][1]] += until_s - now_s
            now_s = until_s
    return exposed_s
