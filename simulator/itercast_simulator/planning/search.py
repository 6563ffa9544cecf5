"""`--fusion auto`: the named policies, the dynamic program, and a local search from the best.

Every candidate is judged by a full replay. The budget counts simulated work and not seconds, so the
answer is the same on every machine.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from itercast_schemas.limits import MAX_PIECES
from itercast_schemas.plan import Launch
from itercast_schemas.tolerance import is_less
from itercast_simulator.fusion import FUSION_POLICIES
from itercast_simulator.fusion.request import split_after
from itercast_simulator.planning.optimal_splits import SplitFinder
from itercast_simulator.policies.policy import RUNNABLE_LAUNCHES, Policy
from itercast_simulator.replay.buckets import Bucket, Fusible
from itercast_simulator.replay.operations import piece_count
from itercast_simulator.replay.routings import Routings
from itercast_simulator.replay.runner import Outcome, Runner

_Ends = tuple[tuple[int, ...], ...]
"""For each fusible set, the last gradient of every bucket but the final one."""

Ends = dict[Hashable, tuple[int, ...]]
"""The same by the key of each set."""

_STREAM_COUNTS = (1, 2, 4)
# Further streams hide some of a bucket's start-up time and, below full efficiency, of its sending.
_MIMICKED_SHARES = ((0.5, 1.0), (0.1, 1.0), (0.5, 0.75), (1.0, 1.0))
_BUDGET = 300_000
_CLOSE_ENOUGH = 1 + 1e-4


class Found(NamedTuple):
    policy: Policy
    ends: Ends | None
    """None if the policy's own rule makes the buckets."""
    iteration_s: float


def buckets_with_ends(fusible: list[Fusible], ends: Ends) -> list[Bucket]:
    return [
        bucket
        for each in fusible
        for bucket in each.buckets(split_after(ends[each.key], len(each.gradients)), "auto")
    ]


def named_policies(asked: Policy) -> list[Policy]:
    return [
        replace(asked, fusion_name=name, fusion=fusion)
        for name, fusion in FUSION_POLICIES.items()
        if fusion.merge and (fusion.launch in RUNNABLE_LAUNCHES or not asked.runnable)
    ]


def is_within_limits(
    policy: Policy, runner_for: Callable[[Launch], Runner], routings: Routings
) -> bool:
    if policy.fusion.launch is not Launch.PRIORITY:
        return True
    return piece_count(runner_for(Launch.PRIORITY).buckets(policy, routings), policy) <= MAX_PIECES


class Search:
    def __init__(
        self, runner_for: Callable[[Launch], Runner], routings: Routings, policy: Policy
    ) -> None:
        self._runner_for = runner_for
        self._runner = runner_for(Launch.READY)
        self._routings = routings
        self._policy = policy
        self._best: Found | None = None

    def run(self) -> Found:
        asked = self._policy.asked_streams
        stream_counts = (asked,) if asked else _STREAM_COUNTS
        seeds: dict[int, list[_Ends]] = {streams: [] for streams in stream_counts}
        named = named_policies(self._policy)
        for policy in (each for each in named if not each.fusion.launch.overlaps_forward):
            buckets = self._runner.buckets(policy, self._routings)
            self._judge(policy, self._runner.time_by_rule_s(policy, self._routings))
            if policy.streams in seeds:
                seeds[policy.streams].append(_ends_of(buckets, self._fusible(policy.streams)))
        overlapping = [
            (each, self._runner_for(each.fusion.launch).time_by_rule_s(each, self._routings))
            for each in named
            if each.fusion.launch.overlaps_forward
            and is_within_limits(each, self._runner_for, self._routings)
        ]
        least_s = self._runner.least_for_any_buckets_s(self._routings)
        # A user's scheduler may answer otherwise than it does for a lone collective.
        is_settled = any(is_less(time_s, least_s) for _, time_s in overlapping)
        if not (is_settled and self._routings.is_stateless):
            self._search_buckets(seeds)
        for policy, time_s in overlapping:
            self._judge(policy, time_s)
        assert self._best is not None
        return self._best

    def _search_buckets(self, seeds: dict[int, list[_Ends]]) -> None:
        """`seeds` has the named policies' buckets, for each count of streams to try."""
        finders = [SplitFinder(each.request) for each in self._fusible(min(seeds))]
        for streams, named in seeds.items():
            mimicked = [(1.0, 1.0)] if streams == 1 else _MIMICKED_SHARES
            programmed = [tuple(finder.ends(*shares) for finder in finders) for shares in mimicked]
            self._improve(streams, programmed + named, _BUDGET // len(seeds))

    def _fusible(self, streams: int) -> list[Fusible]:
        """Of the sets that share a key, and so their buckets, the one that is ready last."""
        every = self._runner.fusible(self._routings, streams)
        last = {each.key: each for each in sorted(every, key=lambda f: f.request.ready_s[-1])}
        return [last[key] for key in dict.fromkeys(each.key for each in every)]

    def _judge(self, policy: Policy, iteration_s: float, ends: Ends | None = None) -> None:
        """A later candidate must be faster, so ties go to simpler plans on fewer streams."""
        if self._best is None or is_less(iteration_s, self._best.iteration_s):
            self._best = Found(policy, ends, iteration_s)

    def _improve(self, streams: int, seeds: Sequence[_Ends], budget: int) -> None:
        """Best first: always try the next neighbour of the fastest plan that has any left."""
        policy, fusible = replace(self._policy, asked_streams=streams), self._fusible(streams)
        every = self._runner.fusible(self._routings, streams)
        frontier: list[tuple[float, int, Iterator[_Ends]]] = []
        seen: set[_Ends] = set()
        serial = count()

        def visit(ends: _Ends) -> int:
            seen.add(ends)
            by_key = {each.key: its_ends for each, its_ends in zip(fusible, ends, strict=True)}
            known = self._routings.routed_hops
            outcome = self._runner.run(buckets_with_ends(every, by_key), policy, self._routings)
            self._judge(policy, outcome.iteration_s, by_key)
            # Rounded, so that the order of ties does not depend on the units.
            key = round(outcome.iteration_s / (self._runner.lower_bound_s or 1), 9)
            heappush(frontier, (key, next(serial), _neighbours(ends, fusible)))
            return _work_of(outcome) + self._routings.routed_hops - known

        for seed in dict.fromkeys(seeds):
            budget -= visit(seed) if budget > 0 else 0
        while frontier and budget > 0 and not self._is_at_bound():
            ends = next(frontier[0][2], None)
            if ends is None:
                heappop(frontier)
            elif ends not in seen:
                budget -= visit(ends)

    def _is_at_bound(self) -> bool:
        assert self._best is not None
        return self._best.iteration_s <= self._runner.lower_bound_s * _CLOSE_ENOUGH


def _ends_of(buckets: list[Bucket], fusible: list[Fusible]) -> _Ends:
    last = {bucket.exchanges[-1].task for bucket in buckets}
    return tuple(
        tuple(place for place, each in enumerate(found.gradients[:-1]) if each.task in last)
        for found in fusible
    )


def _neighbours(ends: _Ends, fusible: list[Fusible]) -> Iterator[_Ends]:
    """One change to one set, the sets in turn, each from its end, where a change matters most."""
    changes = {
        number: _changes(ends[number], len(each.gradients)) for number, each in enumerate(fusible)
    }
    while changes:
        for number in list(changes):
            if (changed := next(changes[number], None)) is None:
                del changes[number]
            else:
                yield (*ends[:number], changed, *ends[number + 1 :])


def _changes(ends: tuple[int, ...], gradients: int) -> Iterator[tuple[int, ...]]:
    """Halve a bucket, merge two, or move the edge between them; then any one new edge."""
    edges = [-1, *ends, gradients - 1]
    for place in range(len(edges) - 1, 0, -1):
        low, high = edges[place - 1], edges[place]
        if high - low > 1:
            yield tuple(sorted({*ends, (low + high) // 2}))
        if place > 1:
            others = {*ends} - {low}
            yield tuple(sorted(others))
            for moved in (low + step for step in (-1, 1, -4, 4, -16, 16)):
                if edges[place - 2] < moved < high:
                    yield tuple(sorted({*others, moved}))
    for edge in range(gradients - 2, -1, -1):
        yield tuple(sorted({*ends, edge}))


def _work_of(outcome: Outcome) -> int:
    """In tasks and hops, which take the engine about equally long."""
    hops = 0
    for number, operation in enumerate(outcome.one_iteration):
        if operation.lone_s is None:
            hops += outcome.routing_of(number).hop_count
    return len(outcome.run.task_end_s) + len(outcome.one_iteration) + hops
