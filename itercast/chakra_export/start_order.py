"""Puts the work of all rank classes in one order: that in which it started in the replay."""

from heapq import heapify, heappop, heappush

from itercast.chakra_export.replay import Exported
from itercast_schemas.nodes import Send
from itercast_simulator.engine.tasks import NO_LANE


class Ordering:
    """A unit is a task, or all the tasks of a bucket under the number of the first."""

    def __init__(self, replayed: Exported) -> None:
        program, parts = replayed.program, replayed.outcome.one_iteration
        self._replayed = replayed
        self.unit_of = list(range(len(program.tasks.lane)))
        self.operation_of: dict[int, int] = {}
        for number, operation in enumerate(parts):
            unit = min(operation.tasks)
            self.operation_of[unit] = number
            for task in operation.tasks:
                self.unit_of[task] = unit
        # A message's edge is the last that the program gives its send.
        self.send_of = {
            program.tasks.successors[call.task][-1]: call.task
            for calls in program.calls
            for call in calls
            if isinstance(call.node, Send)
        }
        self.waits_for: list[list[int]] = [[] for _ in self.unit_of]
        """The tasks before each unit, of all classes, without the sends of other ranks."""
        for task, successors in enumerate(program.tasks.successors):
            for successor in successors:
                self.waits_for[self.unit_of[successor]].append(task)
        self._add_launch_conditions()
        self.place = {unit: place for place, unit in enumerate(self._in_order())}
        for receive, send in self.send_of.items():
            if send in self.operation_of:
                self.waits_for[receive].remove(send)

    def _add_launch_conditions(self) -> None:
        outcome = self._replayed.outcome
        last_on_stream: dict[tuple[int | None, int], int] = {}
        for number in outcome.run.launch_order:
            operation = outcome.one_iteration[number]
            unit = min(operation.tasks)
            self.waits_for[unit] += operation.after
            if operation.stream is not None:
                stream = (operation.group, operation.stream)
                if stream in last_on_stream:
                    self.waits_for[unit].append(last_on_stream[stream])
                last_on_stream[stream] = unit

    def _in_order(self) -> list[int]:
        """By start time. The edges settle the order of what started at the same instant."""
        followers: list[list[int]] = [[] for _ in self.unit_of]
        for unit, tasks in enumerate(self.waits_for):
            for task in tasks:
                followers[self.unit_of[task]].append(unit)
        left = [len(tasks) for tasks in self.waits_for]
        ready = [self._key(unit) for unit in set(self.unit_of) if not left[unit]]
        heapify(ready)
        order = []
        while ready:
            order.append(heappop(ready)[-1])
            for follower in followers[order[-1]]:
                left[follower] -= 1
                if not left[follower]:
                    heappush(ready, self._key(follower))
        return order

    def _key(self, unit: int) -> tuple[float, float, int]:
        run, tasks = self._replayed.outcome.run, self._replayed.program.tasks
        if unit in self.operation_of:
            return run.operation_start_s[self.operation_of[unit]], 0.0, unit
        on_lane = tasks.lane[unit] != NO_LANE
        return run.task_start_s[unit], tasks.duration_s[unit] if on_lane else 0.0, unit
