"""Replays one trace on one system, under any number of policies."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from numbers import Real

import msgspec

from itercast_schemas.content_hash import content_hash
from itercast_schemas.errors import ConfigError, whole_number
from itercast_schemas.garbage_collector import collector_paused
from itercast_schemas.limits import MAX_RANKS
from itercast_schemas.nodes import Collective, CollectiveKind, Phase, label
from itercast_schemas.options import Choice, Flag, Options, Pairs, option
from itercast_schemas.pipeline_schedules import scheduled_for
from itercast_schemas.plan import Launch
from itercast_schemas.trace import Trace
from itercast_simulator.analysis.breakdown import by_parallelism, pace_setter
from itercast_simulator.analysis.memory import memory_warnings, peak_memory
from itercast_simulator.analysis.replayed import Replayed
from itercast_simulator.analysis.results import CollectiveFigures, IterationFigures, MemoryUse
from itercast_simulator.analysis.throughput import Work, work_of
from itercast_simulator.analysis.traffic import (
    buckets_of,
    dimension_use,
    operations_of,
    routings_by_sender,
)
from itercast_simulator.compute.timer import AS_IS, COMPUTE_MODES, ComputeTimer, Speeds
from itercast_simulator.network import network_of
from itercast_simulator.network.routing import sent_bytes
from itercast_simulator.network.span import Span
from itercast_simulator.planning.plans import plan_of, planned_buckets
from itercast_simulator.planning.search import Search, buckets_with_ends
from itercast_simulator.policies.policy import Policy
from itercast_simulator.program.builder import build_program
from itercast_simulator.program.grid import RankGrid
from itercast_simulator.program.overlap import relaxed
from itercast_simulator.program.placement import place
from itercast_simulator.program.program import Program
from itercast_simulator.replay.lower_bound import recorded_lower_bounds
from itercast_simulator.replay.routings import Routings
from itercast_simulator.replay.runner import Outcome, Runner
from itercast_simulator.system.model import System

_RECORDED = "Communication took its recorded times, so the system's network does not affect them."


def _slow_ranks(factors: Mapping[int, float], ranks: int = MAX_RANKS) -> dict[int, float]:
    checked: dict[int, float] = {}
    for rank, factor in factors.items():
        if not isinstance(factor, Real) or not 0 < float(factor) < math.inf:
            raise ConfigError(f"--slow-rank {rank}: the factor must be above 0, not {factor!r}.")
        checked[whole_number("the rank of --slow-rank", rank, ranks - 1, 0)] = float(factor)
    return dict(sorted(checked.items()))


class ReplayOptions(Options):
    compute: str | None = option(
        Choice(
            "Default: measured times where the trace has them.",
            "measured|model",
            choices=COMPUTE_MODES,
        )
    )
    slow_ranks: Mapping[int, float] = option(
        Pairs(
            "Multiply a rank's compute times.",
            "RANK:FACTOR",
            flag="--slow-rank",
            example="3:1.2",
            separator=":",
            read_key=int,
            read_value=float,
            check=_slow_ranks,
        )
    )
    fold: bool = option(Flag("Simulate every rank, not one of each class.", default=True))


class Replay:
    """Holds all that does not depend on the policy, so that a comparison does it once."""

    def __init__(
        self, trace: Trace, system: System, options: ReplayOptions, speeds: Speeds = AS_IS
    ) -> None:
        slow_ranks = _slow_ranks(options.slow_ranks, system.ranks)
        self._content_hash = content_hash(trace)
        layout = trace.layout.on([dimension.size for dimension in system.dimensions])
        trace = msgspec.structs.replace(trace, layout=layout)
        self.trace = scheduled_for(trace, system.ranks)
        self._system, self._network = system, network_of(system)
        self.timer = ComputeTimer(system.accelerator, options.compute, speeds, trace)
        self.grid = RankGrid(trace.layout, self._network)
        self._classes = place(self.trace, self.grid, slow_ranks, options.fold)
        self._routings = cache(partial(Routings, self._network))
        self._folded = None
        if not options.fold:
            self._folded = Replay(trace, system, replace(options, fold=True), speeds)

    @collector_paused()
    def run(self, policy: Policy) -> Replayed:
        routings = self._routings(policy.scheduler, policy.chunks)
        if policy.recorded:
            return self._replayed(policy, self._synchronous.run_as_recorded(routings), None)
        _check_sizes_known(self._runner_for(policy.fusion.launch).program)
        if policy.searches:
            return self._best_found(policy, routings)
        runner = self._runner_for(policy.fusion.launch)
        buckets = (
            planned_buckets(policy, runner, routings)
            if policy.plan
            else runner.buckets(policy, routings)
        )
        return self._replayed(policy, runner.run(buckets, policy, routings), None)

    def _best_found(self, policy: Policy, routings: Routings) -> Replayed:
        """The search always runs folded, or its budget would buy less without folding."""
        folded = self._folded or self
        chosen, ends, outcome = Search(folded._runner_for, routings, policy).run()
        if folded is not self:
            runner = self._runner_for(chosen.fusion.launch)
            if ends is None:
                buckets = runner.buckets(chosen, routings)
            else:
                buckets = buckets_with_ends(runner.fusible(routings, chosen.streams), ends)
            outcome = runner.run(buckets, chosen, routings)
        found_by = chosen.fusion_name if ends is None else "search"
        return self._replayed(replace(chosen, fusion_name=policy.fusion_name), outcome, found_by)

    def _runner_for(self, launch: Launch) -> Runner:
        return self._overlapping if launch.overlaps_forward else self._synchronous

    @cached_property
    def _synchronous(self) -> Runner:
        program = build_program(self.trace, self.grid, self._classes, self.timer)
        return Runner(program, self._network, overlap=None)

    @cached_property
    def _overlapping(self) -> Runner:
        """An update may come between any two forward nodes, so those are not merged."""
        overlap = [relaxed(graph) for graph in self.trace.graphs]
        trace = msgspec.structs.replace(self.trace, graphs=tuple(each.graph for each in overlap))
        program = build_program(trace, self.grid, self._classes, self.timer, Phase.FORWARD)
        return Runner(program, self._network, overlap)

    @cached_property
    def _work(self) -> Work:
        return work_of(self.trace, self._system)

    @cached_property
    def _memory(self) -> list[MemoryUse]:
        """Empty if a graph lists no tensors."""
        graphs, uses = self.trace.graphs, {}
        if not all(graph.tensors for graph in graphs):
            return []
        for each in self._classes:
            key = (each.graph, *each.group_sizes.items())
            if key not in uses:
                uses[key] = peak_memory(graphs[each.graph], each.rank, each.group_sizes)
        return list(uses.values())

    def _replayed(self, policy: Policy, outcome: Outcome, found_by: str | None) -> Replayed:
        runner, system, time_s = (
            self._runner_for(policy.fusion.launch),
            self._system,
            outcome.iteration_s,
        )
        pace = pace_setter(runner.program, outcome)
        own = operations_of(outcome, pace.rank_class)
        used = (
            (p.kind, p.size_bytes, p.exchanges[0].span)
            for p in outcome.one_iteration
            if not p.is_planned
        )
        bounds = (
            recorded_lower_bounds(runner.program) if policy.recorded else self._synchronous.bounds
        )
        model = self.trace.provenance.model
        figures = IterationFigures(
            iteration_s=time_s,
            compute_s=pace.compute_s,
            exposed_comm_s=pace.exposed_comm_s,
            idle_s=pace.idle_s,
            exposed_comm_by_parallelism_s=by_parallelism(pace.exposed_s, self.trace.layout),
            lower_bound_s=_at_most(bounds.any_policy_s, time_s),
            lower_bound_without_overlap_s=_at_most(bounds.without_overlap_s, time_s),
            micro_batches=self._work.micro_batches,
            samples_per_s=_rate(self._work.samples, time_s),
            tokens_per_s=_rate(self._work.tokens, time_s),
            mfu=_rate(self._work.at_peak_s, time_s),
            compute_source=self.timer.source,
            model=model,
            content_hash=self._content_hash,
            system=system.name,
            accelerator=system.accelerator.name if system.accelerator else None,
            ranks=system.ranks,
            simulated_ranks=len(self._classes),
            pace_rank=self._classes[pace.rank_class].rank,
            fusion=policy.fusion_name,
            found_by=found_by,
            scheduler=policy.scheduler,
            streams=policy.streams,
            chunks=policy.chunks,
            collectives=sum(outcome.operations[number].kind is not None for number in own),
            buckets=buckets_of(outcome, own),
            dimensions=dimension_use(system, routings_by_sender(outcome), time_s),
            peak_memory_bytes=max((use.peak_bytes for use in self._memory), default=None),
            memory=self._memory.copy(),
            plan=plan_of(outcome, runner, policy, system, model),
            warnings=[
                *self.trace.warnings,
                *system.warnings,
                *([_RECORDED] if policy.recorded else []),
                *self.timer.warnings(),
                *memory_warnings(self._memory, system.accelerator),
                *self._routings(policy.scheduler, policy.chunks).why_no_gain(used),
            ],
        )
        return Replayed(policy, self._network, runner.program, outcome, pace.rank_class, figures)


def time_collective(
    kind: CollectiveKind, size_bytes: int, system: System, policy: Policy
) -> CollectiveFigures:
    """One collective over all ranks of an idle system."""
    span = Span(tuple(dimension.size for dimension in system.dimensions), system.ranks)
    routings = Routings(network := network_of(system), policy.scheduler, policy.chunks)
    routing = routings.of(kind, size_bytes, span)
    time_s = routings.lone_time_s(kind, size_bytes, span) if system.ranks > 1 else 0.0
    capacity_bytes = time_s * sum(
        system.dimensions[i].bandwidth_bytes_per_s for i in span.dimensions
    )
    bound_s = size_bytes * network.least_s_per_byte(kind, span)
    total_bytes = sum(sent_bytes(routing, len(system.dimensions)))
    return CollectiveFigures(
        time_s=time_s,
        lower_bound_s=_at_most(bound_s, time_s),
        utilization=total_bytes / capacity_bytes if capacity_bytes else 0.0,
        kind=kind.value,
        bytes=size_bytes,
        system=system.name,
        ranks=system.ranks,
        scheduler=policy.scheduler,
        chunks=len(routing.chunks),
        dimensions=dimension_use(system, [[routing]], time_s),
        warnings=[*system.warnings, *routings.why_no_gain([(kind, size_bytes, span)])],
    )


def _check_sizes_known(program: Program) -> None:
    for node in (call.node for each in program.exchanges for call in each.calls):
        if isinstance(node, Collective) and node.unsized:
            raise ConfigError(
                f"{label(node)} has no size in the trace, so only --recorded can replay it. "
                "For sizes, profile with record_shapes=True."
            )


def _rate(amount: float | None, time_s: float) -> float | None:
    return amount / time_s if amount is not None and time_s else None


def _at_most(bound_s: float, time_s: float) -> float:
    """A bound that is met can exceed the time by rounding. Any more than that stays visible."""
    return time_s if time_s < bound_s < time_s * (1 + 1e-9) else bound_s
