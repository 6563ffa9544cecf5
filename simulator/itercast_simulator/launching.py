"""Turns buckets into the engine's operations, in the way that a policy sends them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from math import inf
from typing import Any, NamedTuple

from msgspec.structs import replace

from itercast_schemas.dtypes import DTYPE_BITS
from itercast_schemas.errors import ConfigError
from itercast_schemas.limits import MAX_PIECES
from itercast_schemas.nodes import CollectiveKind
from itercast_schemas.plan import Launch
from itercast_simulator.bucketing import Bundle, Gradients
from itercast_simulator.engine.tasks import Operation
from itercast_simulator.fusion.horovod import CYCLE_S
from itercast_simulator.policy import Policy
from itercast_simulator.program.program import Exchange, Program
from itercast_simulator.scheduling import Schedules

# As in ByteScheduler (Peng et al., SOSP 2019). Gradients of unknown dtype count as fp32.
_PIECE_ELEMENTS = 10**6


class Part(NamedTuple):
    """One operation, and the bundle that it carries all or some of."""

    bundle: Bundle
    kind: CollectiveKind | None
    size_bytes: int
    operation: Operation


class Launcher:
    def __init__(self, program: Program, gradients: Gradients, schedules: Schedules) -> None:
        self._program = program
        self._gradients = gradients
        self._schedules = schedules
        self._other_parts: dict[int, list[Part]] = {}

    def other_parts(self, streams: int) -> list[Part]:
        """Everything but the gradients."""
        if streams not in self._other_parts:
            others = (each for each in self._program.exchanges if not each.gradient)
            self._other_parts[streams] = [self._part(Bundle([each]), streams) for each in others]
        return self._other_parts[streams]

    def parts(self, buckets: Sequence[Bundle], policy: Policy) -> list[Part]:
        parts = self.other_parts(policy.streams).copy()
        if policy.fusion.launch is Launch.PRIORITY:
            _check_piece_count(buckets, policy)
        for bucket in buckets:
            parts += self._bucket_parts(bucket, policy, len(parts))
        return parts

    def recorded_parts(self) -> list[Part]:
        """The last member to come waited least, so the shortest time is the transfer's."""
        parts = []
        for each in self._program.exchanges:
            times_s = [
                call.node.measured_s for call in each.calls if call.node.measured_s is not None
            ]
            if not times_s:
                raise ConfigError(f"--recorded: {each.calls[0]} has no measured time.")
            part = self._part(Bundle([each]), streams=1)
            parts.append(part._replace(operation=replace(part.operation, lone_s=min(times_s))))
        return parts

    def _bucket_parts(self, bucket: Bundle, policy: Policy, number: int) -> Iterator[Part]:
        part, launch = partial(self._part, bucket, policy.streams), policy.fusion.launch
        first = bucket.exchanges[0]
        if launch is Launch.AFTER_BACKWARD:
            yield part(after=(*self._gradients.backward_tasks(first), *bucket.after))
        elif launch is Launch.CYCLE:
            yield part(cycle_s=CYCLE_S, after=bucket.after)
        elif launch is Launch.DECOUPLED and first.kind is CollectiveKind.ALL_REDUCE:
            yield part(CollectiveKind.REDUCE_SCATTER)
            yield part(
                CollectiveKind.ALL_GATHER,
                after=self._gradients.backward_tasks(first),
                after_operation=number,
                priority=self._urgency(bucket),
            )
        elif launch is Launch.PRIORITY:
            whole, rest_bytes = divmod(bucket.size_bytes, _piece_bytes(bucket, policy))
            if whole:
                piece = part(None, _piece_bytes(bucket, policy), priority=self._urgency(bucket))
                yield from [piece] * whole
            if rest_bytes or not whole:
                yield part(None, rest_bytes, priority=self._urgency(bucket))
        else:
            yield part(after=bucket.after)

    def _part(
        self,
        bundle: Bundle,
        streams: int,
        kind: CollectiveKind | None = None,
        size_bytes: int | None = None,
        **conditions: Any,
    ) -> Part:
        first, schedules = bundle.exchanges[0], self._schedules
        kind = kind or first.kind
        size_bytes = bundle.size_bytes if size_bytes is None else size_bytes
        group = first.communicator.number if first.communicator else None
        schedule: Any = bundle.schedule
        if schedule is None and kind and schedules.may_vary(kind, size_bytes, first.span):
            schedule = partial(schedules.afresh, kind, size_bytes, first.span)
        elif schedule is None and kind and streams == 1 and group in self._undisturbed:
            conditions["lone_s"] = schedules.lone_time_s(kind, size_bytes, first.span)
        elif schedule is None and kind and schedules.sees_in_flight:
            schedule = partial(schedules.with_backlog, kind, size_bytes, first.span)
        if len(bundle.exchanges) > 1:
            # Each half of a decoupled all-reduce makes one of the two copies.
            share = 1 if kind is first.kind else 0.5
            conditions["packing_s"] = share * bundle.packed_bytes * self._program.packing_s_per_byte
        elif first.packing_s:
            conditions["packing_s"] = first.packing_s
        operation = Operation(
            tasks=tuple(exchange.task for exchange in bundle.exchanges),
            schedule=schedule or schedules.of(kind, size_bytes, first.span),
            senders=first.senders,
            group=group,
            sequence=bundle.sequence,
            stream=bundle.stream,
            **conditions,
        )
        return Part(bundle, kind, size_bytes, operation)

    def _urgency(self, bucket: Bundle) -> int:
        return min(self._need_order[each.task] for each in bucket.exchanges)

    @cached_property
    def _need_order(self) -> dict[int, int]:
        """From 1, since other collectives have the priority 0 and hold up compute."""
        places = [
            {call.node.id: place for place, call in reversed(list(enumerate(calls)))}
            for calls in self._program.calls
        ]

        def need(each: Exchange) -> tuple[float, int]:
            first_use = each.gradient.first_use if each.gradient else None
            place = inf if first_use is None else places[each.members[0]].get(first_use, inf)
            return place, -each.sequence

        gradients = sorted((each for each in self._program.exchanges if each.gradient), key=need)
        return {each.task: place for place, each in enumerate(gradients, start=1)}

    @cached_property
    def _undisturbed(self) -> set[int | None]:
        """The groups that have their ports to themselves."""
        users: dict[tuple[int, int], set[int | None]] = defaultdict(set)
        routes = {(e.communicator, e.senders, e.span) for e in self._program.exchanges}
        for communicator, senders, span in routes:
            for port in ((sender, index) for sender in senders for index in span.dimensions):
                users[port].add(communicator.number if communicator else None)
        shared = [groups for groups in users.values() if len(groups) > 1]
        return set().union(*users.values()).difference(*shared)


def _piece_bytes(bucket: Bundle, policy: Policy) -> int:
    gradient = bucket.exchanges[0].gradient
    bits = DTYPE_BITS.get(gradient.dtype if gradient else "", 32)
    return policy.cap_bytes or _PIECE_ELEMENTS * bits // 8


def piece_count(buckets: Sequence[Bundle], policy: Policy) -> int:
    return sum(-(-bucket.size_bytes // _piece_bytes(bucket, policy)) or 1 for bucket in buckets)


def _check_piece_count(buckets: Sequence[Bundle], policy: Policy) -> None:
    if (count := piece_count(buckets, policy)) > MAX_PIECES:
        raise ConfigError(
            f"--fusion {policy.fusion_name} would cut the gradients into {count:,} pieces, over "
            f"the limit of {MAX_PIECES:,}. Choose larger ones, as in priority:256MB."
        )
