"""What the host was doing when: its outermost operators, backward passes and optimizer steps."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable

from itercast_schemas.nodes import Phase
from itercast_tracegen.importers.profiler.events import Event, Recording

STEP_MARK = re.compile(r"ProfilerStep#(\d{1,18})$", re.ASCII)
_ENGINE = "autograd::engine::evaluate_function: "
# Before PyTorch 1.10 the engine left no event of its own.
_BACKWARD_FUNCTION = re.compile(r"(Backward\d*|::AccumulateGrad)$")


class Outermost:
    """Of events in order of their starts, those that no other encloses."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.events: list[Event] = []
        for event in events:
            if not self.events or event.start_us >= self.events[-1].end_us:
                self.events.append(event)
        self._starts_us = [event.start_us for event in self.events]

    def at(self, time_us: float) -> Event | None:
        place = bisect_right(self._starts_us, time_us) - 1
        return self.events[place] if place >= 0 and time_us <= self.events[place].end_us else None


def by_lane(events: Iterable[Event]) -> dict[str, list[Event]]:
    lanes: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        lanes[event.lane].append(event)
    return lanes


def between(events: list[Event], start_us: float, end_us: float) -> list[Event]:
    """Of events in order of their starts, those that start in this time."""
    first, last = (bisect_left(events, t, key=lambda e: e.start_us) for t in (start_us, end_us))
    return events[first:last]


def unbroken_us(events: list[Event], others: list[Event]) -> list[tuple[float, float]]:
    """The spans of `events`, joined across each pause in which none of `others` starts."""
    spans: list[tuple[float, float]] = []
    for event in events:
        if spans and not between(others, spans[-1][1], event.start_us):
            spans[-1] = (spans[-1][0], max(spans[-1][1], event.end_us))
        else:
            spans.append((event.start_us, event.end_us))
    return spans


class Host:
    def __init__(self, recording: Recording) -> None:
        _rename_runtime_threads(recording)
        operators = recording.operators
        self.main_thread = _main_thread(recording)
        self.operators = {lane: Outermost(each) for lane, each in by_lane(operators).items()}
        backward = [event for event in operators if event.name.startswith(_ENGINE)]
        self._has_engine_events = bool(backward)
        backward = backward or [e for e in operators if _BACKWARD_FUNCTION.search(e.name)]
        self._backward = {lane: Outermost(each) for lane, each in by_lane(backward).items()}
        self.autograd_threads = set(self._backward) - {self.main_thread}
        # A pass lasts until the main thread runs something else.
        own = self._backward.get(self.main_thread, Outermost())
        others = [e for e in operators if e.lane == self.main_thread and not own.at(e.start_us)]
        self.passes_us = unbroken_us(backward, others)
        self.optimizer_steps = Outermost(
            label for label in recording.labels if label.name.startswith("Optimizer.step#")
        ).events

    def operator_name(self, thread: str, time_us: float) -> str:
        found = self.operators[thread].at(time_us) if thread in self.operators else None
        return found.name.removeprefix(_ENGINE) if found else ""

    def is_in_gradient_hook(self, call: Event) -> bool:
        """DDP sends a bucket from the hook that follows its last gradient's accumulation."""
        if call.lane not in self._backward:
            return False
        function = self._backward[call.lane].at(call.start_us)
        if self._has_engine_events:
            return function is not None and function.name.endswith("AccumulateGrad")
        return function is None and call.lane in self.autograd_threads

    def pass_end_us(self, time_us: float) -> float:
        """The end of the backward pass that is under way, or else that time."""
        place = bisect_right(self.passes_us, time_us, key=lambda span: span[0]) - 1
        return max(time_us, self.passes_us[place][1]) if place >= 0 else time_us

    def phase_at(self, time_us: float, last_pass_end_us: float | None) -> Phase:
        if last_pass_end_us is None:
            return Phase.UNKNOWN
        if time_us > last_pass_end_us:
            return Phase.OPTIMIZER
        place = bisect_left(self.passes_us, time_us, key=lambda span: span[0]) - 1
        is_backward = place >= 0 and time_us <= self.passes_us[place][1]
        return Phase.BACKWARD if is_backward else Phase.FORWARD


def _main_thread(recording: Recording) -> str:
    marks = [label for label in recording.labels if STEP_MARK.match(label.name)]
    optimizers = [label for label in recording.labels if label.name.startswith("Optimizer.")]
    if known := marks or optimizers or recording.operators[:1]:
        return known[0].lane
    launched = {event.correlation for event in recording.device_work}
    launches = Counter(c.lane for c in recording.runtime_calls if c.correlation in launched)
    return next(iter(launches), "thread")


def _rename_runtime_threads(recording: Recording) -> None:
    """Some versions number a thread in one way for operators, and another for runtime calls."""
    threads = {event.lane for event in recording.operators}
    strangers = [call for call in recording.runtime_calls if call.lane not in threads]
    if not strangers:
        return
    by_id = {event.external_id: event for event in recording.operators if event.external_id}
    names = {}
    for lane, calls in by_lane(strangers).items():
        votes = Counter(
            operator.lane
            for call in calls
            if (operator := by_id.get(call.external_id or 0))
            and operator.start_us <= call.start_us <= operator.end_us
        )
        if 2 * votes.total() > len(calls):
            names[lane] = votes.most_common(1)[0][0]
    for call in strangers:
        call.lane = names.get(call.lane, call.lane)
