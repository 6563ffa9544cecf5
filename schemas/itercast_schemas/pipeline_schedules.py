"""The order in which a pipeline stage runs its micro-batches.

A stage holds `parts_per_stage` parts of the model. Part v runs forward as segment 2v and backward
as segment 2v + 1, and the segment after those is the optimizer.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from itercast_schemas.errors import ConfigError
from itercast_schemas.layout import PIPELINE_PARALLEL, Layout
from itercast_schemas.limits import MAX_RANKS
from itercast_schemas.trace import Batching, Graph, Step, Trace

PIPELINES = ("gpipe", "1f1b", "interleaved")
_MOST_COUNTS_SHOWN = 12


def forward_segment(own_part: int) -> int:
    return 2 * own_part


def backward_segment(own_part: int) -> int:
    return 2 * own_part + 1


def optimizer_segment(parts_per_stage: int) -> int:
    return 2 * parts_per_stage


class StageSchedule(Sequence[Step]):
    """Some forward steps to warm up, then forward and backward in turn, then the rest.

    A step is worked out when it is asked for, so many micro-batches take no more room than few.
    Interleaving follows Narayanan et al. (SC 2021): rounds of `stages` micro-batches pass through
    one part after another, so their number must be a multiple of `stages`.
    """

    def __init__(self, rule: Batching, stage: int, stages: int) -> None:
        """The rule's micro-batches are those of one rank."""
        self.rule, self.stage, self.stages = rule, stage, stages
        self._turns = rule.micro_batches * rule.parts_per_stage
        later_stages = stages - 1 - stage
        warm_up = {
            "gpipe": self._turns,
            "1f1b": later_stages,
            "interleaved": 2 * later_stages + (rule.parts_per_stage - 1) * stages,
        }[rule.pipeline]
        self._warm_up = min(warm_up, self._turns)

    def __len__(self) -> int:
        return 2 * self._turns + 1

    def __iter__(self) -> Iterator[Step]:
        return map(self._step, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self))[index]
        return tuple(map(self._step, places)) if isinstance(places, range) else self._step(places)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StageSchedule) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.rule, self.stage, self.stages))

    def _step(self, place: int) -> Step:
        turns, warm_up, parts = self._turns, self._warm_up, self.rule.parts_per_stage
        if place == 2 * turns:
            return Step(optimizer_segment(parts))
        if place < warm_up:
            turn, is_backward = place, 0
        elif place < 2 * turns - warm_up:
            turn, is_backward = divmod(place - warm_up, 2)
            turn += 0 if is_backward else warm_up
        else:
            turn, is_backward = place - turns, 1
        rounds, rest = divmod(turn, self.stages * parts)
        first = rounds * self.stages
        own_part, later = divmod(rest, min(self.stages, self.rule.micro_batches - first))
        if is_backward:
            return Step(backward_segment(parts - 1 - own_part), first + later)
        return Step(forward_segment(own_part), first + later)


def with_rule(trace: Trace, rule: Batching) -> Trace:
    """Graph N is stage N, or all graphs are the only stage."""
    stages = stages_of(trace.layout)
    graphs = (
        replace(graph, schedule=StageSchedule(rule, n % stages, stages))
        for n, graph in enumerate(trace.graphs)
    )
    return replace(trace, graphs=tuple(graphs))


def rule_of(trace: Trace) -> Batching | None:
    """What `with_rule` was given. None where the schedules are lists."""
    first = trace.graphs[0].schedule
    if isinstance(first, StageSchedule) and with_rule(trace, first.rule).graphs == trace.graphs:
        return first.rule
    return None


def with_schedules(trace: Trace, pipeline: str, parts_per_stage: int, micro_batches: int) -> Trace:
    """With every step listed, for those who go through them often."""
    rule = Batching(micro_batches=micro_batches, pipeline=pipeline, parts_per_stage=parts_per_stage)
    graphs = with_rule(trace, rule).graphs
    return replace(trace, graphs=tuple(replace(g, schedule=tuple(g.schedule)) for g in graphs))


def runs_of_segments(graph: Graph, micro_batches: int | None = None) -> Counter[int]:
    """How often an iteration runs each segment: as scheduled, or with that many micro-batches."""
    schedule = graph.schedule
    if isinstance(schedule, StageSchedule):
        last = optimizer_segment(schedule.rule.parts_per_stage)
        return Counter(
            dict.fromkeys(range(last), micro_batches or schedule.rule.micro_batches) | {last: 1}
        )
    if micro_batches:
        return Counter({s.segment: 1 if s.micro_batch is None else micro_batches for s in schedule})
    return Counter(step.segment for step in schedule)


def micro_batches_at(batching: Batching, layout: Layout, ranks: int) -> int:
    """On each rank."""
    if (count := _shared_out(batching, layout, ranks)) is not None:
        return count
    need = (
        f"a multiple of {stages_of(layout)}"
        if batching.parts_per_stage > 1
        else "a whole number of"
    )
    raise ConfigError(
        f"the global batch of {batching.micro_batches:,} micro-batches does not give "
        f"{layout.replicas_at(ranks):,} model replicas {need} micro-batches each. "
        + _advice(batching, layout, ranks)
    )


def stages_of(layout: Layout) -> int:
    return next((axis.size or 1 for axis in layout.axes if axis.name == PIPELINE_PARALLEL), 1)


def _shared_out(batching: Batching, layout: Layout, ranks: int) -> int | None:
    count, rest = divmod(batching.micro_batches, layout.replicas_at(ranks) or 1)
    return None if rest or (batching.parts_per_stage > 1 and count % stages_of(layout)) else count


def _advice(batching: Batching, layout: Layout, ranks: int) -> str:
    total = batching.micro_batches
    small = [factor for factor in range(1, math.isqrt(total) + 1) if total % factor == 0]
    factors = {1} if layout.ranks else {*small, *(total // factor for factor in small)}
    counts = [factor * layout.fixed_ranks for factor in factors]
    fitting = [n for n in counts if n <= MAX_RANKS and _shared_out(batching, layout, n)]
    nearest = sorted(sorted(fitting, key=lambda n: abs(math.log(n / ranks)))[:_MOST_COUNTS_SHOWN])
    if not nearest:
        return "Choose another --global-batch or --batch."
    return f"Rank counts that work: {', '.join(map(str, nearest))}."
