"""A finished run, and the totals that are read off it."""

from dataclasses import dataclass
from typing import NamedTuple

from itercast_schemas.plan import Plan
from itercast_simulator.analysis.breakdown import pace_setter
from itercast_simulator.analysis.results import Bucket
from itercast_simulator.analysis.traffic import buckets_of, most_sent_bytes, operations_of
from itercast_simulator.network.model import NetworkModel
from itercast_simulator.planning.plans import plan_of
from itercast_simulator.policies.policy import Policy
from itercast_simulator.program.program import Program
from itercast_simulator.replay.lower_bound import LowerBounds
from itercast_simulator.replay.routings import Routings
from itercast_simulator.replay.runner import Outcome


@dataclass(frozen=True, kw_only=True)
class Measures:
    """All that grows with the number of micro-batches."""

    pace_class: int
    iteration_s: float
    compute_s: float
    exposed_s: dict[str, float]
    """By group, or for messages by axis."""
    bounds: LowerBounds
    collectives: int
    sent_bytes: list[float]
    """For each dimension, by the rank that sends the most."""
    buckets: list[Bucket]
    plan: Plan

    @property
    def shape(self) -> tuple[object, ...]:
        return self.pace_class, *sorted(self.exposed_s)

    @property
    def times_s(self) -> list[float]:
        return [self.iteration_s, self.compute_s, *dict(sorted(self.exposed_s.items())).values()]


class Replayed(NamedTuple):
    policy: Policy
    """For `auto`, what the search chose."""
    network: NetworkModel
    program: Program
    outcome: Outcome
    measures: Measures

    @property
    def pace_class(self) -> int:
        return self.measures.pace_class


def measured(
    policy: Policy, routings: Routings, program: Program, outcome: Outcome, bounds: LowerBounds
) -> Replayed:
    pace = pace_setter(program, outcome)
    own = operations_of(outcome, pace.rank_class)
    run_collectives = sum(outcome.operations[number].kind is not None for number in own)
    measures = Measures(
        pace_class=pace.rank_class,
        iteration_s=outcome.iteration_s,
        compute_s=pace.compute_s,
        exposed_s=pace.exposed_s,
        bounds=bounds,
        collectives=run_collectives + program.summarized_sent(pace.rank_class).total(),
        sent_bytes=most_sent_bytes(program, outcome, routings),
        buckets=buckets_of(outcome, own),
        plan=plan_of(outcome, program, policy, routings.network.system),
    )
    return Replayed(policy, routings.network, program, outcome, measures)
