"""The stages that a chunk of a collective passes through, and what each one sends."""

from collections.abc import Sequence
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from itercast_schemas.nodes import CollectiveKind
from itercast_schemas.plan import Queue
from itercast_simulator.network.links import group_rate_bytes_per_s, link_share
from itercast_simulator.network.sharing import rate_bytes_per_s
from itercast_simulator.network.span import Span
from itercast_simulator.system.model import DEFAULT_ALGORITHM, Dimension

SCATTERING = (CollectiveKind.REDUCE_SCATTER, CollectiveKind.SCATTER)
GATHERING = (CollectiveKind.ALL_GATHER, CollectiveKind.GATHER)
BOTH_HALVES = (CollectiveKind.ALL_REDUCE, CollectiveKind.BARRIER)
# The kinds whose traffic on each dimension depends on the order of the dimensions.
REORDERABLE = SCATTERING + GATHERING + BOTH_HALVES


class FlatAlgorithm(StrEnum):
    """NCCL's ways to use all dimensions at once."""

    RING = "ring"
    TREE = "tree"
    IN_SWITCH = "in-switch"
    DIRECT = "direct"


class Stage(NamedTuple):
    size_bytes: float
    """The larger of its input and output."""
    loads: tuple[tuple[int, float], ...]
    """The bytes that each rank sends, by dimension. It holds all these ports at once."""
    latency_s: float
    """From the last byte sent to the end of the stage. The ports are free meanwhile."""
    slowdown: float = 1.0
    """How many times longer than its bytes need it holds the ports."""


class Chunk(NamedTuple):
    size_bytes: float
    stages: tuple[Stage, ...]
    order: tuple[int, ...] = ()
    """The dimensions, in the order of its reduce-scatter. Empty if it uses them all at once."""


class Schedule(NamedTuple):
    chunks: tuple[Chunk, ...]
    queue: Queue = Queue.FIFO
    algorithm: FlatAlgorithm | None = None

    @property
    def stage_count(self) -> int:
        return len(self.chunks) * len(self.chunks[0].stages)

    @property
    def is_flat(self) -> bool:
        """Its chunks use all dimensions at once, and so have no order."""
        return any(chunk.stages and not chunk.order for chunk in self.chunks)

    def priority(self, chunk: int, place: int) -> float:
        """Of a chunk's stage in its queue. The lowest goes first."""
        if self.queue is Queue.FIFO:
            return 0.0
        size_bytes, stages, _ = self.chunks[chunk]
        if self.queue is Queue.SMALLEST_FIRST:
            return stages[place].size_bytes
        if self.queue is Queue.MOST_REDUCED_FIRST:
            return -round(size_bytes / stages[place].size_bytes) if size_bytes else 0.0
        return len(self.chunks) if place == len(stages) - 1 else chunk


def route(
    kind: CollectiveKind,
    size_bytes: float,
    span: Span,
    dimensions: Sequence[Dimension],
    order: Sequence[int],
) -> Chunk:
    """A chunk that reduce-scatters over the dimensions in `order`, and all-gathers back."""
    if not span.is_grid:
        stages = [_flat_ring_stage(kind, size_bytes, span, dimensions)]
    else:
        stages = []
        inner_ranks = 1
        for index in order:
            # One division by an exact product, so that equal stages compare equal in a queue.
            stage_bytes = size_bytes / (1 if kind is CollectiveKind.ALL_TO_ALL else inner_ranks)
            stages.append(_stage(kind, stage_bytes, span, dimensions, index))
            inner_ranks *= span.sizes[index]
    if kind in GATHERING:
        stages.reverse()
    elif kind in BOTH_HALVES:
        stages += stages[::-1]
    return Chunk(size_bytes, tuple(stages), tuple(order))


def message_schedule(size_bytes: float, span: Span, dimensions: Sequence[Dimension]) -> Schedule:
    """A point-to-point message takes one step in each dimension in which its ends differ."""
    crossed = span.dimensions
    latency_s = sum(dimensions[index].latency_s for index in crossed)
    stage = _wide_stage(size_bytes, dict.fromkeys(crossed, 1.0), latency_s, span, dimensions)
    return Schedule((Chunk(size_bytes, (stage,)),))


def sent_bytes(schedule: Schedule, dimension_count: int) -> list[float]:
    """What each rank sends into each dimension."""
    totals = [0.0] * dimension_count
    for chunk, equal in groupby(schedule.chunks):
        count = len(list(equal))
        for stage in chunk.stages:
            for index, load_bytes in stage.loads:
                totals[index] += count * load_bytes
    return totals


def _stage(
    kind: CollectiveKind, size_bytes: float, span: Span, dimensions: Sequence[Dimension], index: int
) -> Stage:
    ranks, dimension = span.sizes[index], dimensions[index]
    algorithm = dimension.algorithm or DEFAULT_ALGORITHM[dimension.topology]
    steps = {"ring": ranks - 1, "direct": 1, "halving-doubling": (ranks - 1).bit_length()}[
        algorithm
    ]
    share, steps = _share_and_steps(kind, ranks, steps, on_ring=dimension.topology == "ring")
    slowdown = 1 / link_share(span, dimensions, index)
    return Stage(size_bytes, ((index, size_bytes * share),), steps * dimension.latency_s, slowdown)


def _flat_ring_stage(
    kind: CollectiveKind, size_bytes: float, span: Span, dimensions: Sequence[Dimension]
) -> Stage:
    """Rings through a group that is no sub-grid, as many as its poorest unit has ports.

    An all-to-all has no rings: each rank sends its own blocks to those outside its unit.
    """
    share, steps = _share_and_steps(kind, span.ranks, span.ranks - 1, on_ring=False)
    ports = {index: span.crossing(index).ports for index in span.dimensions}
    if kind is CollectiveKind.ALL_TO_ALL:
        shares = {index: 1 - count / span.ranks for index, count in ports.items()}
    else:
        shares = {index: share / count for index, count in ports.items()}
    latency_s = steps * max(dimensions[index].latency_s for index in span.dimensions)
    return _wide_stage(size_bytes, shares, latency_s, span, dimensions)


def _wide_stage(
    size_bytes: float,
    shares: dict[int, float],
    latency_s: float,
    span: Span,
    dimensions: Sequence[Dimension],
) -> Stage:
    """Sends these shares of its bytes into their dimensions, at the pace of the slowest."""
    on_ports_s = max(share / rate_bytes_per_s(dimensions[i], 1) for i, share in shares.items())
    on_links_s = max(s / group_rate_bytes_per_s(span, dimensions, i) for i, s in shares.items())
    loads = tuple((index, size_bytes * share) for index, share in shares.items())
    return Stage(size_bytes, loads, latency_s, on_links_s / on_ports_s)


def _share_and_steps(
    kind: CollectiveKind, ranks: int, steps: int, on_ring: bool
) -> tuple[float, int]:
    """The part of a stage's size that each rank sends, and in how many steps."""
    if kind in (CollectiveKind.BROADCAST, CollectiveKind.REDUCE):
        return 1.0, steps
    if kind is CollectiveKind.ALL_TO_ALL and on_ring:
        # Each block goes the shorter way round, and every rank on that way forwards it.
        return ranks**2 // 4 / ranks, ranks // 2
    return (ranks - 1) / ranks, steps
