"""Walks back from the end of an iteration, always to whatever ended last before."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

from itercast_schemas.tolerance import TIE_FACTOR, is_less
from itercast_simulator.engine.tasks import NO_LANE
from itercast_simulator.replay.runner import Outcome

_Kind: TypeAlias = Literal["task", "operation", "tick"]
_Work: TypeAlias = tuple[_Kind, int]


class PathStep(NamedTuple):
    kind: _Kind
    """A tick is an operation's wait for its cycle."""
    number: int
    start_s: float
    end_s: float


def issued_s(outcome: Outcome, number: int) -> float:
    """When all that an operation needs had ended."""
    operation, run = outcome.operations[number], outcome.run
    before = operation.after_operation
    return max(
        *(run.task_start_s[task] for task in operation.tasks),
        *(run.task_end_s[task] for task in operation.after),
        0.0 if before is None else run.operation_end_s[before],
    )


def critical_path(outcome: Outcome, window: tuple[float, float]) -> Iterator[PathStep]:
    """From the window's end to its start, without a gap. The last step may begin before it."""
    walker = _Walker(outcome)
    ends_s = outcome.run.task_end_s
    work: _Work | None = ("task", ends_s.index(window[1]))
    reached_s = window[1]
    while work and reached_s > window[0]:
        start_s, before = walker.step(*work)
        if start_s < reached_s:
            yield PathStep(*work, start_s, reached_s)
            reached_s = start_s
        work = before


class _Walker:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome, self._run = outcome, outcome.run
        self._before: list[list[int]] = [[] for _ in outcome.tasks.lane]
        # What held each lane and each group's streams, by its end.
        self._on_lane: dict[int, list[tuple[float, int]]] = defaultdict(list)
        self._in_group: dict[int | None, list[tuple[float, int]]] = defaultdict(list)
        self._operations_of: dict[int, list[int]] = defaultdict(list)
        for task, successors in enumerate(outcome.tasks.successors):
            for successor in successors:
                self._before[successor].append(task)
            if outcome.tasks.duration_s[task]:
                self._on_lane[outcome.tasks.lane[task]].append((self._run.task_end_s[task], task))
        for number, operation in enumerate(outcome.operations):
            for task in operation.tasks:
                self._operations_of[task].append(number)
            if self._run.operation_end_s[number] > self._run.operation_start_s[number]:
                self._in_group[operation.group].append((self._run.operation_end_s[number], number))
        for holders in (*self._on_lane.values(), *self._in_group.values()):
            holders.sort()

    def step(self, kind: _Kind, number: int) -> tuple[float, _Work | None]:
        """When the work started, and what let it."""
        if kind == "task":
            return self._task(number)
        ready_s = issued_s(self._outcome, number)
        if kind == "tick":
            return ready_s, self._issuer(number)
        start_s = self._run.operation_start_s[number]
        if not is_less(ready_s, start_s):
            return start_s, self._issuer(number)
        holder = _ended_at(self._in_group[self._outcome.operations[number].group], start_s, number)
        return start_s, ("tick", number) if holder is None else ("operation", holder)

    def _task(self, task: int) -> tuple[float, _Work | None]:
        run, lane = self._run, self._outcome.tasks.lane[task]
        if task in self._operations_of:
            last = max(self._operations_of[task], key=run.operation_end_s.__getitem__)
            return run.task_end_s[task], ("operation", last)
        start_s, before = run.task_start_s[task], self._latest(self._before[task])
        if lane != NO_LANE and is_less(run.task_end_s[before[1]] if before else 0.0, start_s):
            holder = _ended_at(self._on_lane[lane], start_s, task)
            before = before if holder is None else ("task", holder)
        return start_s, before

    def _issuer(self, number: int) -> _Work | None:
        operation, run = self._outcome.operations[number], self._run
        earlier = operation.after_operation
        if earlier is not None and run.operation_end_s[earlier] == issued_s(self._outcome, number):
            return "operation", earlier
        needed = [before for task in operation.tasks for before in self._before[task]]
        return self._latest([*needed, *operation.after])

    def _latest(self, tasks: list[int]) -> _Work | None:
        return ("task", max(tasks, key=self._run.task_end_s.__getitem__)) if tasks else None


def _ended_at(holders: list[tuple[float, int]], time_s: float, other_than: int) -> int | None:
    place = bisect_right(holders, time_s * TIE_FACTOR, key=lambda each: each[0])
    for end_s, holder in reversed(holders[max(0, place - 2) : place]):
        if holder != other_than and not is_less(end_s, time_s):
            return holder
    return None
