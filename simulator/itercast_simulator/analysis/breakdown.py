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
    compute_s: float
    exposed_s: dict[str, float]
    """By group, or for messages by axis."""

    @property
    def exposed_comm_s(self) -> float:
        return fsum(self.exposed_s.values())


def last_to_end(program: Program, outcome: Outcome) -> list[Breakdown]:
    return [_breakdown(program, outcome, number) for number in outcome.windows]


def pace_setter(last: list[Breakdown], iteration_s: float) -> Breakdown:
    """Of the ranks that end last, the one that computes most, and then communicates most."""

    def share(time_s: float) -> float:
        return round(time_s / iteration_s, _TIE_DIGITS) if iteration_s else 0.0

    return max(last, key=lambda each: (share(each.compute_s), share(each.exposed_comm_s)))


def slack_s(program: Program, outcome: Outcome) -> list[float]:
    """How long before the iteration's end each class is done. Overlapping ones are never done."""
    if outcome.iterations > 1:
        return [0.0] * len(program.calls)
    ends_s = outcome.run.task_end_s
    return [outcome.iteration_s - max(ends_s[c.task] for c in calls) for calls in program.calls]


def idle_s(iteration_s: float, compute_s: float, exposed_comm_s: float) -> float:
    rest_s = iteration_s - compute_s - exposed_comm_s
    return rest_s if rest_s > iteration_s * 10**-_TIE_DIGITS else 0.0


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
    run, window = outcome.run, outcome.windows[number]
    busy, summarized = _busy_and_summarized(program, outcome, number)
    gaps = _gaps(busy, window)
    firsts = [operation.exchanges[0] for operation in outcome.one_iteration] * outcome.iterations
    communicating = [
        (run.operation_start_s[place], run.operation_end_s[place], first.group)
        for place, first in enumerate(firsts)
        if number in first.members
    ]
    # A window can hold several periods.
    scale = outcome.iteration_s / (window[1] - window[0]) if window[1] > window[0] else 1.0
    compute_s = scale * fsum(end_s - start_s for start_s, end_s in _gaps(gaps, window))
    exposed_s = {
        group: scale * time_s
        for group, time_s in _exposed_s(gaps, communicating + summarized).items()
    }
    return Breakdown(number, compute_s, exposed_s)


def _busy_and_summarized(
    program: Program, outcome: Outcome, number: int
) -> tuple[list[_Interval], list[tuple[float, float, str]]]:
    """When a class computes, and when the collectives of its summarized steps are under way."""
    lane_of, run, first_lane = program.tasks.lane, outcome.run, program.first_lanes[number]
    on_lane: dict[int, list[_Interval]] = defaultdict(list)
    collectives = []
    for first in (n * outcome.stride for n in range(outcome.iterations)):
        for task in (call.task for call in program.calls[number]):
            on_lane[lane_of[task]].append(
                (run.task_start_s[first + task], run.task_end_s[first + task])
            )
        for summary, anchors in program.summarized[number]:
            at_s = [run.task_end_s[first + task] for task in anchors]
            for anchor, start_s, end_s, lane in summary.compute:
                on_lane[first_lane + lane].append((at_s[anchor] + start_s, at_s[anchor] + end_s))
            collectives += [
                (at_s[n] + a, at_s[n] + b, group) for n, a, b, group in summary.collectives
            ]
    lanes = on_lane.keys() - {NO_LANE}
    # Host work leaves the device idle. It counts only where there is no device.
    return [
        each for lane in lanes - program.host_lanes or lanes for each in on_lane[lane]
    ], collectives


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
