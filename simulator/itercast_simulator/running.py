"""Runs a program's buckets: for one iteration, or for as many as it takes the period to settle."""

from collections.abc import Sequence
from dataclasses import replace as replace_fields
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from itercast_schemas.errors import ConfigError
from itercast_simulator.analysis.lower_bound import LowerBounds, lower_bounds
from itercast_simulator.bucketing import Bundle, Fusible, Gradients
from itercast_simulator.engine.loop import NEVER, run
from itercast_simulator.engine.tasks import Operation, Run, TaskGraph
from itercast_simulator.launching import Launcher, Part
from itercast_simulator.network.stages import Schedule
from itercast_simulator.policy import Policy
from itercast_simulator.program.overlap import Relaxed, repeated
from itercast_simulator.program.program import Program
from itercast_simulator.results import IterationFigures
from itercast_simulator.scheduling import Schedules
from itercast_simulator.system.model import System

_FIRST_ITERATIONS = 3
_MOST_ITERATIONS = 10
_AVERAGED_PERIODS = 4
_SETTLED = 1e-3


class Outcome(NamedTuple):
    iteration_s: float
    parts: list[Part]
    tasks: TaskGraph
    operations: list[Operation]
    run: Run
    windows: dict[int, tuple[float, float]]
    """The classes that set the pace, each with the stretch of the run that stands for it."""
    iterations: int = 1
    """The run holds the program's tasks, `stride` apart, and the parts, this many times."""
    stride: int = 0
    shown: int = 0
    """The iteration whose operations are reported."""
    shown_from_s: float = 0.0

    def part_of(self, operation: int) -> Part:
        return self.parts[operation % len(self.parts)]

    def schedule_of(self, operation: int) -> Schedule:
        schedule = self.run.late_schedules.get(
            operation, self.part_of(operation).operation.schedule
        )
        assert isinstance(schedule, Schedule)
        return schedule


class Runner:
    """One program on one system. `overlap` is given if its iterations run into each other."""

    def __init__(self, program: Program, system: System, overlap: list[Relaxed] | None) -> None:
        self.program = program
        self.gradients = Gradients(program)
        self._system = system
        self._overlap = overlap
        self._launcher = cache(lambda schedules: Launcher(program, self.gradients, schedules))
        self.fusible = cache(self._fusible)

    @cached_property
    def bounds(self) -> LowerBounds:
        return lower_bounds(self.program, self._system)

    @property
    def lower_bound_s(self) -> float:
        """For the policies that run this program."""
        return self.bounds.any_policy_s if self._overlap else self.bounds.without_overlap_s

    def buckets(self, policy: Policy, schedules: Schedules) -> list[Bundle]:
        """As the policy's own rule makes them."""
        plan = policy.fusion.plan
        assert plan is not None
        return [
            bundle
            for each in self.fusible(schedules, policy.streams)
            for bundle in each.bundles(
                plan(replace_fields(each.request, cap_bytes=policy.cap_bytes)), policy.fusion_name
            )
        ]

    def run(self, buckets: Sequence[Bundle], policy: Policy, schedules: Schedules) -> Outcome:
        parts = self._launcher(schedules).parts(buckets, policy)
        if self._overlap is not None:
            return self._steady_state(parts, policy.streams, self._overlap)
        return self._once(parts, policy.streams)

    def run_as_recorded(self, schedules: Schedules) -> Outcome:
        return self._once(self._launcher(schedules).recorded_parts(), streams=1)

    def _once(self, parts: list[Part], streams: int) -> Outcome:
        operations = [part.operation for part in parts]
        done = run(self.program.tasks, operations, self._system, streams)
        iteration_s = _checked_end_s(done, parts)
        windows = {
            number: (0.0, iteration_s)
            for number, calls in enumerate(self.program.calls)
            if max(done.task_end_s[call.task] for call in calls) == iteration_s
        }
        return Outcome(iteration_s, parts, self.program.tasks, operations, done, windows)

    def _fusible(self, schedules: Schedules, streams: int) -> list[Fusible]:
        """Ready times come from a pass in which gradient collectives cost nothing."""
        if not any(each.gradient for each in self.program.exchanges):
            return []
        others = [part.operation for part in self._launcher(schedules).other_parts(streams)]
        free = run(self.program.tasks, others, self._system, streams)
        return self.gradients.fusible(free.task_start_s, schedules)

    def _steady_state(self, parts: list[Part], streams: int, overlap: list[Relaxed]) -> Outcome:
        for iterations in (_FIRST_ITERATIONS, _MOST_ITERATIONS):
            tasks, stride, ends = repeated(self.program, overlap, iterations)
            operations = [
                _shifted(part.operation, number * stride, number * len(parts))
                for number in range(iterations)
                for part in parts
            ]
            done = run(tasks, operations, self._system, streams)
            _checked_end_s(done, parts)
            ends_s = [
                [done.task_end_s[n * stride + end] for end in ends] for n in range(iterations)
            ]
            last = _settled_at(ends_s)
            if last is not None:
                break
        first, last = (
            (last - 1, last) if last else (iterations - 1 - _AVERAGED_PERIODS, iterations - 1)
        )
        periods_s = [
            (b - a) / (last - first) for a, b in zip(ends_s[first], ends_s[last], strict=True)
        ]
        windows = {
            number: (ends_s[first][number], ends_s[last][number])
            for number, period_s in enumerate(periods_s)
            if period_s >= max(periods_s) * (1 - 1e-9)
        }
        shown = (iterations, stride, last - 1, min(ends_s[last - 2]))
        return Outcome(max(periods_s), parts, tasks, operations, done, windows, *shown)


class Replayed(NamedTuple):
    """A run with all that it was made from, for those who look closer than its figures."""

    policy: Policy
    """For `auto`, what the search chose."""
    system: System
    program: Program
    outcome: Outcome
    pace_class: int
    figures: IterationFigures


def _settled_at(ends_s: list[list[float]]) -> int | None:
    """The first iteration whose period, on the slowest class, agrees with the one before."""
    periods_s = [
        max(end_s - start_s for start_s, end_s in zip(before, after, strict=True))
        for before, after in pairwise(ends_s)
    ]
    for number, (before_s, period_s) in enumerate(pairwise(periods_s), start=2):
        if abs(period_s - before_s) <= _SETTLED * period_s:
            return number
    return None


def _shifted(operation: Operation, tasks: int, operations: int) -> Operation:
    if not tasks:
        return operation
    before = operation.after_operation
    return replace(
        operation,
        tasks=tuple(task + tasks for task in operation.tasks),
        after=tuple(task + tasks for task in operation.after),
        after_operation=None if before is None else before + operations,
    )


def _checked_end_s(done: Run, parts: list[Part]) -> float:
    """The program has no cycle, so only the order of a stored plan's streams can stop it."""
    end_s = max(done.task_end_s)
    if end_s == NEVER:
        stuck = zip(parts, done.operation_end_s, strict=False)
        first = next(p.bundle for p, at in stuck if at == NEVER and p.bundle.exchanges[0].gradient)
        raise ConfigError(
            f"the plan deadlocks: the bucket of {first.exchanges[0].parameter} waits for one "
            "that comes after it on its stream."
        )
    return end_s
