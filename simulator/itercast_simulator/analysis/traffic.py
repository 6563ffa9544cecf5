"""Reads a run's buckets and traffic off its outcome."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import fsum

from itercast_simulator.analysis.results import Bucket, DimensionUse
from itercast_simulator.network.routing import Routing, sent_bytes
from itercast_simulator.replay.runner import Outcome
from itercast_simulator.system.model import System


def operations_of(outcome: Outcome, rank_class: int) -> list[int]:
    """What a class sends in the iteration that is shown, in launch order."""
    first = outcome.shown * len(outcome.one_iteration)
    own = [
        first + n
        for n, operation in enumerate(outcome.one_iteration)
        if rank_class in operation.senders
    ]
    launched = {number: place for place, number in enumerate(outcome.run.launch_order)}

    # Groups that launch at one instant are listed by name, which folding cannot change.
    def launch_key(number: int) -> tuple[float, str, int]:
        group = outcome.operations[number].exchanges[0].group
        return outcome.run.operation_start_s[number], group, launched.get(number, 0)

    return sorted(own, key=launch_key)


def buckets_of(outcome: Outcome, operations: list[int]) -> list[Bucket]:
    """A bucket that is sent in parts lasts from its first to its last."""
    numbers: dict[int, list[int]] = {}
    for number in operations:
        first = outcome.operations[number].exchanges[0]
        if first.gradient:
            numbers.setdefault(first.task, []).append(number)
    buckets = []
    for parts in numbers.values():
        exchanges = outcome.operations[parts[0]].exchanges
        buckets.append(
            Bucket(
                bytes=sum(each.size_bytes for each in exchanges),
                gradients=[each.parameter for each in exchanges],
                start_s=outcome.run.operation_start_s[parts[0]] - outcome.shown_from_s,
                end_s=max(outcome.run.operation_end_s[n] for n in parts) - outcome.shown_from_s,
            )
        )
    return buckets


def routings_by_sender(outcome: Outcome) -> Iterable[list[Routing]]:
    """What each class sends in the iteration that is shown."""
    found: dict[int, list[Routing]] = defaultdict(list)
    for number, operation in enumerate(
        outcome.one_iteration, start=outcome.shown * len(outcome.one_iteration)
    ):
        routing = outcome.routing_of(number)
        for sender in operation.senders:
            found[sender].append(routing)
    return found.values()


def dimension_use(
    system: System, by_sender: Iterable[list[Routing]], time_s: float
) -> list[DimensionUse]:
    """Each dimension's load on the rank that sends the most into it."""
    distinct: dict[int, Routing] = {}
    counts = []
    for routings in by_sender:
        distinct.update(zip(map(id, routings), routings, strict=True))
        counts.append(Counter(map(id, routings)))
    sent = {key: sent_bytes(routing, len(system.dimensions)) for key, routing in distinct.items()}
    uses = []
    for index, dimension in enumerate(system.dimensions):
        totals = (fsum(count * sent[key][index] for key, count in own.items()) for own in counts)
        total_bytes = max(totals, default=0.0)
        capacity_bytes = time_s * dimension.bandwidth_bytes_per_s
        uses.append(
            DimensionUse(
                name=dimension.name,
                size=dimension.size,
                bytes=round(total_bytes),
                utilization=total_bytes / capacity_bytes if capacity_bytes else 0.0,
            )
        )
    return uses
