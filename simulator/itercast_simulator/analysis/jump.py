"""Jumps over a steady state, from three short runs to one with any number of micro-batches.

Once a pipeline has settled, each further cycle of micro-batches adds the same to every total. The
runs are a cycle apart, so they show whether that holds, and what a cycle adds.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import msgspec

from itercast_schemas.plan import PlannedBucket
from itercast_simulator.analysis.measures import Measures, Replayed
from itercast_simulator.analysis.results import Bucket

# Of what a cycle adds to the iteration. It is a tenth of what a jump may be off by.
_TOLERANCE = 1e-4

_Item = TypeVar("_Item")


class Jump(NamedTuple):
    """Two runs that are a cycle apart, and how many more cycles the whole iteration has."""

    shorter: Replayed
    longer: Replayed
    cycles: int

    def extended(self, shorter: float, longer: float) -> float:
        return longer + self.cycles * (longer - shorter)

    @property
    def added_s(self) -> float:
        return self.cycles * (self.longer.outcome.iteration_s - self.shorter.outcome.iteration_s)


def is_steady(runs: Sequence[Replayed], cool_down_steps: int) -> bool:
    """Whether three runs differ by equal steps, and nothing in them falls behind.

    A stage or a replica that is slightly slower can hide for long in its slack. It shows in that
    its last steps move further from run to run than the iteration's end does.
    """
    first, second, third = (run.measures for run in runs)
    cycle_s = third.iteration_s - second.iteration_s
    margin_s = _TOLERANCE * cycle_s
    if first.shape != second.shape or second.shape != third.shape:
        return False
    for a, b, c in zip(first.times_s, second.times_s, third.times_s, strict=True):
        if abs(c - 2 * b + a) > margin_s:
            return False
    before_s, after_s = (_last_starts_s(run, cool_down_steps) for run in runs[1:])
    return all(b - a <= cycle_s + margin_s for a, b in zip(before_s, after_s, strict=True)) and all(
        _repeats(*(_labels(run, place) for run in runs)) for place in _places(third)
    )


def jumped(jump: Jump) -> Measures:
    shorter, longer = jump.shorter.measures, jump.longer.measures
    extended = jump.extended

    def bucket(old: Bucket, moved: Callable[[Callable[[Bucket], float]], float]) -> Bucket:
        return replace(old, start_s=moved(lambda b: b.start_s), end_s=moved(lambda b: b.end_s))

    def planned(
        old: PlannedBucket, moved: Callable[[Callable[[PlannedBucket], float]], float]
    ) -> PlannedBucket:
        if old.micro_batch is None:
            return old
        return msgspec.structs.replace(old, micro_batch=round(moved(lambda b: b.micro_batch or 0)))

    plan_buckets = (
        each
        for place in _places(longer)
        if place
        for each in _tiled(_planned(shorter, place), _planned(longer, place), jump.cycles, planned)
    )
    return replace(
        longer,
        iteration_s=extended(shorter.iteration_s, longer.iteration_s),
        compute_s=extended(shorter.compute_s, longer.compute_s),
        exposed_s={
            key: max(0.0, extended(shorter.exposed_s[key], s))
            for key, s in longer.exposed_s.items()
        },
        bounds=longer.bounds._make(map(extended, shorter.bounds, longer.bounds)),
        collectives=round(extended(shorter.collectives, longer.collectives)),
        sent_bytes=list(map(extended, shorter.sent_bytes, longer.sent_bytes)),
        buckets=list(_tiled(shorter.buckets, longer.buckets, jump.cycles, bucket)),
        plan=msgspec.structs.replace(longer.plan, buckets=tuple(plan_buckets)),
    )


def _last_starts_s(run: Replayed, steps: int) -> Iterator[float]:
    outcome = run.outcome
    first = outcome.shown * outcome.stride
    for gates in run.program.gates:
        for gate in gates[-steps - 1 :]:
            yield outcome.run.task_end_s[first + gate] - outcome.shown_from_s


def _places(measures: Measures) -> list[tuple[str, int] | None]:
    """The lists of buckets: the pace rank's (None), and the plan's for each group and graph."""
    return [None, *dict.fromkeys((each.group, each.graph) for each in measures.plan.buckets)]


def _planned(measures: Measures, place: tuple[str, int]) -> list[PlannedBucket]:
    return [each for each in measures.plan.buckets if (each.group, each.graph) == place]


def _labels(run: Replayed, place: tuple[str, int] | None) -> list[Hashable]:
    if place is None:
        return [tuple(each.gradients) for each in run.measures.buckets]
    return [(b.gradients, b.stream, b.chunks) for b in _planned(run.measures, place)]


def _repeats(first: list[Hashable], second: list[Hashable], third: list[Hashable]) -> bool:
    """Whether one more cycle in the middle of the second list gives the third."""
    if not len(first) >= len(second) - len(first) == len(third) - len(second) >= 0:
        return False
    return list(_tiled(first, second, 1, lambda item, _: item)) == third


def _tiled(
    shorter: Sequence[_Item],
    longer: Sequence[_Item],
    cycles: int,
    copy: Callable[[_Item, Callable[[Callable[[_Item], float]], float]], _Item],
) -> Iterator[_Item]:
    """`longer`, with the items that it has more repeated in its middle.

    `copy` gets a function that gives a quantity of the copy, such as its time. The cycles before
    an item move it as its place from the end shows, and those after it as its place from the
    start does. The latter is not 0 where all forward passes come before any backward pass.
    """
    more = len(longer) - len(shorter)
    middle = (len(longer) + more) // 2

    def moved(place: int, before: int) -> _Item:
        def quantity(of: Callable[[_Item], float]) -> float:
            own = of(longer[place])
            by_earlier = before * (own - of(shorter[place - more])) if before else 0.0
            by_later = (cycles - before) * (own - of(shorter[place])) if before < cycles else 0.0
            return own + by_earlier + by_later

        return copy(longer[place], quantity)

    yield from (moved(place, 0) for place in range(middle))
    for before in range(1, cycles + 1) if more else ():
        yield from (moved(place, before) for place in range(middle - more, middle))
    yield from (moved(place, cycles) for place in range(middle, len(longer)))
