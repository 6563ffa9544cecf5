"""The order in which a pipeline stage runs its micro-batches.

A stage holds `parts_per_stage` parts of the model. Part v runs forward as segment 2v and backward
as segment 2v + 1, and the segment after those is the optimizer.
"""

import math

from msgspec.structs import replace

from itercast_schemas.errors import ConfigError
from itercast_schemas.layout import PIPELINE_PARALLEL, Layout
from itercast_schemas.limits import MAX_RANKS
from itercast_schemas.trace import Batching, Step, Trace

PIPELINES = ("gpipe", "1f1b", "interleaved")
_MOST_COUNTS_SHOWN = 12


def forward_segment(own_part: int) -> int:
    return 2 * own_part


def backward_segment(own_part: int) -> int:
    return 2 * own_part + 1


def optimizer_segment(parts_per_stage: int) -> int:
    return 2 * parts_per_stage


def stage_schedule(
    pipeline: str, stage: int, stages: int, parts_per_stage: int, micro_batches: int
) -> tuple[Step, ...]:
    """Some forward steps to warm up, then forward and backward in turn, then the rest.

    Interleaving follows Narayanan et al. (SC 2021): rounds of `stages` micro-batches pass through
    one part after another, so their number must be a multiple of `stages`.
    """
    rounds = [range(at, min(at + stages, micro_batches)) for at in range(0, micro_batches, stages)]
    turns = [
        (own_part, batch)
        for batches in rounds
        for own_part in range(parts_per_stage)
        for batch in batches
    ]
    forward = [Step(forward_segment(own_part), batch) for own_part, batch in turns]
    backward = [
        Step(backward_segment(parts_per_stage - 1 - own_part), batch) for own_part, batch in turns
    ]
    later_stages = stages - 1 - stage
    warm_up = {
        "gpipe": len(turns),
        "1f1b": later_stages,
        "interleaved": 2 * later_stages + (parts_per_stage - 1) * stages,
    }[pipeline]
    steady = list(zip(forward[warm_up:], backward, strict=False))
    return (
        *forward[:warm_up],
        *(step for pair in steady for step in pair),
        *backward[len(steady) :],
        Step(optimizer_segment(parts_per_stage)),
    )


def with_schedules(trace: Trace, pipeline: str, parts_per_stage: int, micro_batches: int) -> Trace:
    """Graph N is stage N, or all graphs are the only stage."""
    stages = _stages(trace.layout)
    graphs = (
        replace(
            graph,
            schedule=stage_schedule(pipeline, n % stages, stages, parts_per_stage, micro_batches),
        )
        for n, graph in enumerate(trace.graphs)
    )
    return replace(trace, graphs=tuple(graphs))


def scheduled_for(trace: Trace, ranks: int) -> Trace:
    """A trace whose global batch, if it has one, is shared out among `ranks` ranks."""
    batching, layout = trace.batching, trace.layout
    if batching is None:
        return trace
    count = _micro_batches_at(batching, layout, ranks)
    if count is not None:
        return with_schedules(trace, batching.pipeline, batching.parts_per_stage, count)
    need = (
        f"a multiple of {_stages(layout)}" if batching.parts_per_stage > 1 else "a whole number of"
    )
    raise ConfigError(
        f"the global batch of {batching.micro_batches:,} micro-batches does not give "
        f"{layout.replicas_at(ranks):,} model replicas {need} micro-batches each. "
        + _advice(batching, layout, ranks)
    )


def _stages(layout: Layout) -> int:
    return next((axis.size or 1 for axis in layout.axes if axis.name == PIPELINE_PARALLEL), 1)


def _micro_batches_at(batching: Batching, layout: Layout, ranks: int) -> int | None:
    count, rest = divmod(batching.micro_batches, layout.replicas_at(ranks) or 1)
    return None if rest or (batching.parts_per_stage > 1 and count % _stages(layout)) else count


def _advice(batching: Batching, layout: Layout, ranks: int) -> str:
    total = batching.micro_batches
    small = [factor for factor in range(1, math.isqrt(total) + 1) if total % factor == 0]
    factors = {1} if layout.ranks else {*small, *(total // factor for factor in small)}
    counts = [factor * layout.fixed_ranks for factor in factors]
    fitting = [n for n in counts if n <= MAX_RANKS and _micro_batches_at(batching, layout, n)]
    nearest = sorted(sorted(fitting, key=lambda n: abs(math.log(n / ranks)))[:_MOST_COUNTS_SHOWN])
    if not nearest:
        return "Choose another --global-batch or --batch."
    return f"Rank counts that work: {', '.join(map(str, nearest))}."
