"""One iteration as tracks of spans, from 0, in a bounded size."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from itercast_schemas.trace import Trace
from itercast_simulator.engine.loop import run
from itercast_simulator.engine.tasks import NO_LANE, Operation, Sending, TaskGraph
from itercast_simulator.insight.naming import name_of, stretches
from itercast_simulator.insight.spans import Span, coalesced, in_rows, joined, utilization
from itercast_simulator.network.stages import Schedule
from itercast_simulator.running import Replayed

BINS = 400
_MOST_ARROWS = 1000


class Track(NamedTuple):
    kind: str
    """`compute`, `host`, `stream` or `dimension`."""
    name: str
    spans: list[Span]
    """In order, and none overlaps another."""


class Arrow(NamedTuple):
    """From a gradient to its collective."""

    name: str
    ready_s: float
    track: str
    start_s: float


class RankTimeline(NamedTuple):
    rank: int
    tracks: list[Track]
    arrows: list[Arrow]
    utilization: dict[str, list[float]]
    """By dimension, in BINS equal parts of the iteration."""


class Timeline(NamedTuple):
    iteration_s: float
    ranks: list[RankTimeline]
    notes: list[str]
    """What was done to bound its size."""


def timeline_of(
    trace: Trace,
    replayed: Replayed,
    most_ranks: int,
    most_spans: int,
    most_in_full: int | None = None,
) -> Timeline:
    """`most_spans` is over all tracks.

    It always has the rank that sets the pace. Beside more than `most_in_full` ranks, only that one
    has all its tracks, and the others their compute.
    """
    count, pace, notes = len(replayed.program.classes), replayed.pace_class, []
    shown = list(range(count))
    if count > most_ranks:
        shown = sorted(
            {pace, *(place * count // (most_ranks - 1) for place in range(most_ranks - 1))}
        )
        notes.append(f"The timeline shows {len(shown)} of {count:,} rank classes.")
    drawer, time_s = _Drawer(trace, replayed), replayed.outcome.iteration_s
    if most_in_full is None or len(shown) <= most_in_full:
        drawn = ((drawer.rank_timeline(number), 1 / len(shown)) for number in shown)
    else:
        drawn = (
            (drawer.rank_timeline(n), 0.5)
            if n == pace
            else (drawer.compute_only(n), 0.5 / len(shown))
            for n in shown
        )
    ranks, is_coarse = [], False
    for rank, share in drawn:
        tracks = _thinned(rank.tracks, time_s, int(share * most_spans))
        is_coarse |= tracks is not rank.tracks
        ranks.append(rank._replace(tracks=tracks))
    notes += ["The timeline merges short spans, and keeps their total time."] * is_coarse
    return Timeline(time_s, ranks, notes)


def _thinned(tracks: list[Track], time_s: float, most_spans: int) -> list[Track]:
    """In the finest steps that leave few enough spans."""
    thinned, step_s = tracks, time_s / max(1, most_spans) / 2
    while sum(len(track.spans) for track in thinned) > max(most_spans, len(tracks)):
        thinned = [track._replace(spans=coalesced(track.spans, step_s)) for track in tracks]
        step_s *= 1.5
    return thinned


class _Drawer:
    def __init__(self, trace: Trace, replayed: Replayed) -> None:
        self._trace, self._replayed = trace, replayed
        self._outcome = outcome = replayed.outcome
        self._from_s = outcome.windows[replayed.pace_class][1] - outcome.iteration_s
        self._lone_sendings = cache(self._simulate_alone)
        self._sendings: dict[int, list[Sending]] = defaultdict(list)
        if any(each.lone_s is None for each in outcome.operations):
            log: list[Sending] = []
            # A user's scheduler might answer differently if it were asked again.
            operations = outcome.operations.copy()
            for number, schedule in outcome.run.late_schedules.items():
                operations[number] = replace(operations[number], schedule=schedule)
            run(outcome.tasks, operations, replayed.system, replayed.policy.streams, log)
            for each in log:
                self._sendings[each.operation].append(each)

    def compute_only(self, number: int) -> RankTimeline:
        tracks = [track for track in self._lane_tracks(number) if track.kind == "compute"]
        return RankTimeline(self._replayed.program.classes[number].rank, tracks, [], {})

    def rank_timeline(self, number: int) -> RankTimeline:
        streams: dict[str, list[Span]] = defaultdict(list)
        dimensions = self._replayed.system.dimensions
        ports: list[list[Span]] = [[] for _ in dimensions]
        arrows: list[Arrow] = []
        outcome, run, time_s = self._outcome, self._outcome.run, self._outcome.iteration_s
        for place, operation in enumerate(outcome.operations):
            if number not in operation.senders:
                continue
            part, stream = outcome.part_of(place), run.operation_stream[place]
            start_s, end_s = run.operation_start_s[place], run.operation_end_s[place]
            first = part.bundle.exchanges[0]
            category = "gradients" if first.gradient else "collective" if part.kind else "message"
            whole = Span(start_s, end_s, name_of(part), category, part.size_bytes)
            if not (visible := self._clipped([whole])):
                continue
            track = f"{first.group} " + ("messages" if stream is None else f"stream {stream}")
            streams[track] += visible
            for index, spans in self._port_spans(place, whole).items():
                ports[index] += self._clipped(joined(spans))
            for task, each in zip(operation.tasks, part.bundle.exchanges, strict=True):
                if each.gradient and (ready_s := run.task_start_s[task] - self._from_s) > 0:
                    arrows.append(Arrow(each.parameter, ready_s, track, visible[0].start_s))
        used = [
            (each, spans) for each, spans in zip(dimensions, ports, strict=True) if each.size > 1
        ]
        return RankTimeline(
            rank=self._replayed.program.classes[number].rank,
            tracks=[
                *self._lane_tracks(number),
                *(t for name in sorted(streams) for t in _tracks("stream", name, streams[name])),
                *(t for each, spans in used for t in _tracks("dimension", each.name, spans)),
            ],
            arrows=arrows[:: len(arrows) // _MOST_ARROWS + 1],
            utilization={
                each.name: utilization(spans, time_s, BINS, each.bandwidth_bytes_per_s)
                for each, spans in used
            },
        )

    def _lane_tracks(self, number: int) -> Iterator[Track]:
        program, outcome = self._replayed.program, self._outcome
        lanes: dict[int, list[Span]] = defaultdict(list)
        for call, item in program.items(number):
            if program.tasks.lane[call.task] == NO_LANE:
                continue
            parts = list(stretches(item, not call.micro_batch))
            for task in (n * outcome.stride + call.task for n in range(outcome.iterations)):
                start_s, spans = (
                    outcome.run.task_start_s[task],
                    lanes[getattr(call.node, "lane", 0)],
                )
                for node, share in parts:
                    end_s = start_s + share * program.tasks.duration_s[call.task]
                    spans.append(Span(start_s, end_s, node.layer or node.name, node.phase.value))
                    start_s = end_s
        own = self._trace.graphs[program.classes[number].graph].lanes
        for lane, spans in sorted(lanes.items()):
            is_host = lane == len(own) or own[lane].is_host
            name = "host" if lane == len(own) else own[lane].name if len(own) > 1 else "compute"
            yield Track("host" if is_host else "compute", name, sorted(self._clipped(spans)))

    def _port_spans(self, place: int, whole: Span) -> dict[int, list[Span]]:
        operation, sendings, offset_s = self._outcome.operations[place], self._sendings[place], 0.0
        if operation.lone_s is not None and not self._replayed.policy.recorded:
            sendings = self._lone_sendings(self._outcome.schedule_of(place))
            offset_s = whole.start_s + operation.packing_s
        found = defaultdict(list)
        for _, start_s, end_s, stage in sendings:
            for index, load_bytes in stage.loads:
                times_s = (offset_s + start_s, offset_s + end_s)
                found[index].append(Span(*times_s, whole.name, whole.category, load_bytes))
        return found

    def _simulate_alone(self, schedule: Schedule) -> list[Sending]:
        graph, log = TaskGraph(rank_count=1), list[Sending]()
        operation = Operation(tasks=(graph.add(),), schedule=schedule, senders=(0,), group=0)
        run(graph, [operation], self._replayed.system, 1, log)
        return log

    def _clipped(self, spans: list[Span]) -> list[Span]:
        cut = (span.between(self._from_s, self._outcome.iteration_s) for span in spans)
        return [span for span in cut if span]


def _tracks(kind: str, name: str, spans: list[Span]) -> Iterator[Track]:
    """Spans that overlap go on further tracks."""
    for number, row in enumerate(in_rows(spans) or [[]], start=1):
        yield Track(kind, name if number == 1 else f"{name} ({number})", row)
