"""Builds a program: unrolls each class's schedule, and joins the classes where they talk."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import compress

from itercast_schemas.cycles import describe_waiting, find_cycle
from itercast_schemas.errors import ConfigError, TraceError
from itercast_schemas.limits import MAX_TASKS
from itercast_schemas.nodes import (
    Collective,
    CollectiveKind,
    Compute,
    Message,
    Node,
    Peer,
    Phase,
    Send,
    label,
)
from itercast_schemas.trace import Graph, Step, Trace
from itercast_simulator.compute.timer import ComputeTimer
from itercast_simulator.engine.tasks import TaskGraph
from itercast_simulator.program.calls import Call, check_same_calls
from itercast_simulator.program.dispatch import add_dispatch
from itercast_simulator.program.grid import RankGrid
from itercast_simulator.program.placement import Communicator, RankClass
from itercast_simulator.program.program import Exchange, Program
from itercast_simulator.program.sparse_rows import with_gathered_rows
from itercast_simulator.program.template import Item, build_template

_Template = dict[int, list[Item]]
# Sending class, receiving class, the way from the one to the other, tag.
_Channel = tuple[int, int, Peer, int]


def build_program(
    trace: Trace,
    grid: RankGrid,
    classes: list[RankClass],
    timer: ComputeTimer,
    unmerged: Phase | None = None,
) -> Program:
    """The nodes of the phase `unmerged` each keep a task of their own."""
    templates = _templates(trace, classes, timer, unmerged)
    task_count = sum(
        len(template[step.segment])
        for template, rank_class in zip(templates, classes, strict=True)
        for step in trace.graphs[rank_class.graph].schedule
    )
    if task_count > MAX_TASKS:
        raise ConfigError(
            f"{len(classes):,} simulated ranks would run {task_count:,} tasks, "
            f"over the limit of {MAX_TASKS:,}."
        )
    unroller = _Unroller(grid, classes)
    for number, template in enumerate(templates):
        unroller.add_class(number, trace.graphs[classes[number].graph], template)
    unroller.join_collectives()
    unroller.join_messages()
    unroller.program.packing_s_per_byte = timer.packing_s_per_byte
    unroller.program.order = _topological_order(unroller.program)
    return unroller.program


def _templates(
    trace: Trace, classes: list[RankClass], timer: ComputeTimer, unmerged: Phase | None
) -> list[_Template]:
    known: dict[Hashable, _Template] = {}

    def template_of(rank_class: RankClass) -> _Template:
        sizes, graph = rank_class.group_sizes, trace.graphs[rank_class.graph]
        speeds = [
            timer.speeds.host if lane.is_host else timer.speeds.device for lane in graph.lanes
        ]

        def times_s(nodes: list[Compute]) -> list[float]:
            try:
                found_s, speed = timer.times_s(nodes, sizes), speeds[nodes[0].lane]
            except KeyError:
                for node in (node for node in nodes if node.divided_by):
                    _communicator(rank_class, node.divided_by, node)
                raise
            return found_s if speed == 1 else [time_s / speed for time_s in found_s]

        key = (rank_class.graph, *sizes.items())
        if key not in known:
            known[key] = build_template(with_gathered_rows(graph, sizes), times_s, unmerged)
            if timer.has_host(graph):
                add_dispatch(known[key], graph, timer.launch_times_s)
        return known[key]

    return [template_of(rank_class) for rank_class in classes]


def _communicator(rank_class: RankClass, group: str, node: Node) -> Communicator:
    if group not in rank_class.communicators:
        raise TraceError(
            f"rank {rank_class.rank}, {label(node)} uses the group {group!r}, "
            "of which that rank is no member."
        )
    return rank_class.communicators[group]


class _Unroller:
    def __init__(self, grid: RankGrid, classes: list[RankClass]) -> None:
        self._grid = grid
        self._classes = classes
        self._tasks = TaskGraph()
        self.program = Program(classes, self._tasks)
        # The members of a group share one task for each of its collectives.
        self._shared_tasks: dict[int, list[int]] = defaultdict(list)
        self._collectives: dict[tuple[int, int], list[Call]] = defaultdict(list)
        self._sends: dict[_Channel, list[Call]] = defaultdict(list)
        self._receives: dict[_Channel, list[Call]] = defaultdict(list)
        self._channel_ranks: dict[_Channel, tuple[int, int]] = {}

    def add_class(self, number: int, graph: Graph, template: _Template) -> None:
        first_lane = self._tasks.lane_count
        # The last lane is for the host's dispatch.
        on_host = [*(lane.is_host for lane in graph.lanes), True]
        self._tasks.lane_count += len(on_host)
        self.program.host_lanes.update(compress(range(first_lane, self._tasks.lane_count), on_host))
        last_batch = max(step.micro_batch or 0 for step in graph.schedule)
        calls: list[Call] = []
        tasks_of: dict[int, dict[int | None, list[int]]] = defaultdict(dict)
        for step in graph.schedule:
            is_last = step.micro_batch in (None, last_batch)
            step_calls = [
                self._add_item(number, item, step, first_lane, is_last)
                for item in template[step.segment]
            ]
            tasks_of[step.segment][step.micro_batch] = [call.task for call in step_calls]
            calls += step_calls
        self.program.calls.append(calls)
        self.program.steps.append([template[step.segment] for step in graph.schedule])
        self._link_steps(graph, template, tasks_of)

    def _add_item(
        self, number: int, item: Item, step: Step, first_lane: int, is_last: bool
    ) -> Call:
        rank_class, node = self._classes[number], item.nodes[0]
        rank, batch = rank_class.rank, step.micro_batch
        if isinstance(node, Compute):
            duration_s = item.duration_s if batch else item.first_duration_s
            task = self._tasks.add(first_lane + node.lane, duration_s * rank_class.slowdown)
            return Call(rank, node, batch, task)
        if isinstance(node, Message):
            return self._add_message(number, node, batch)
        if node.once_per_step and not is_last:
            return Call(rank, node, batch, self._tasks.add())
        if node.divided_by:
            _communicator(rank_class, node.divided_by, node)
        communicator = _communicator(rank_class, node.group, node).number
        shared, calls = self._shared_tasks[communicator], self._collectives[communicator, number]
        if len(calls) == len(shared):
            shared.append(self._tasks.add())
        calls.append(Call(rank, node, batch, shared[len(calls)]))
        return calls[-1]

    def _add_message(self, number: int, node: Message, batch: int | None) -> Call:
        rank, other = self._classes[number].rank, self._classes[number].neighbours[node.peer]
        axis, size = node.peer.axis, self._grid.sizes[node.peer.axis]
        call = Call(rank, node, batch, self._tasks.add())  # type: ignore[arg-type]
        if isinstance(node, Send):
            channel = (number, other.rank_class, Peer(axis, node.peer.offset % size), node.tag)
            self._sends[channel].append(call)
            self._channel_ranks[channel] = (rank, other.rank)
        else:
            channel = (other.rank_class, number, Peer(axis, -node.peer.offset % size), node.tag)
            self._receives[channel].append(call)
            self._channel_ranks.setdefault(channel, (other.rank, rank))
        return call

    def _link_steps(
        self, graph: Graph, template: _Template, tasks_of: dict[int, dict[int | None, list[int]]]
    ) -> None:
        link = self._tasks.link
        gate = self._tasks.add()
        self.program.starts.append(gate)
        for step in graph.schedule:
            tasks = tasks_of[step.segment][step.micro_batch]
            next_gate = self._tasks.add()
            link(gate, next_gate)
            for item, task in zip(template[step.segment], tasks, strict=True):
                for place in item.local_deps:
                    link(tasks[place], task)
                if not item.local_deps:
                    link(gate, task)
                if item.is_last_compute:
                    link(task, next_gate)
                for segment, place in item.outer_deps:
                    runs = tasks_of[segment]
                    same_batch = runs.get(step.micro_batch)
                    for other in runs.values() if same_batch is None else [same_batch]:
                        link(other[place], task)
            gate = next_gate

    def join_collectives(self) -> None:
        communicators = {c.number: c for each in self._classes for c in each.communicators.values()}
        for number in self._shared_tasks:
            communicator = communicators[number]
            first, *others = communicator.members
            calls = self._collectives[number, first]
            for other in others:
                check_same_calls(
                    f"the collectives of the group {communicator.group!r}",
                    *(self._classes[first].rank, calls),
                    *(self._classes[other].rank, self._collectives[number, other]),
                )
            # A rank that is alone in its group has nothing to exchange.
            if communicator.span.ranks > 1:
                sizes = self._classes[first].group_sizes
                each_members = [self._collectives[number, each] for each in communicator.members]
                self.program.exchanges += (
                    _collective_exchange(matched, sequence, communicator, sizes)
                    for sequence, matched in enumerate(zip(*each_members, strict=True))
                )

    def join_messages(self) -> None:
        for channel, (source, destination) in self._channel_ranks.items():
            sender, receiver, peer, tag = channel
            sends, receives = self._sends[channel], self._receives[channel]
            what = f"the messages from rank {source} to rank {destination} with tag {tag}"
            check_same_calls(what, source, sends, destination, receives)
            for send, receive in zip(sends, receives, strict=True):
                self._tasks.link(send.task, receive.task)
                assert isinstance(send.node, Send)
                span = self._classes[sender].neighbours[send.node.peer].span
                if span.dimensions:
                    exchange = Exchange(
                        task=send.task,
                        kind=None,
                        size_bytes=send.node.size_bytes,
                        span=span,
                        senders=(sender,),
                        members=tuple({sender, receiver}),
                        group=peer.axis,
                        calls=(send,),
                    )
                    self.program.exchanges.append(exchange)


def _collective_exchange(
    calls: tuple[Call, ...], sequence: int, communicator: Communicator, group_sizes: dict[str, int]
) -> Exchange:
    call = calls[0]
    node = call.node
    assert isinstance(node, Collective)
    return Exchange(
        task=call.task,
        kind=node.kind,
        size_bytes=0 if node.kind is CollectiveKind.BARRIER else node.buffer_bytes(group_sizes),
        span=communicator.span,
        senders=communicator.members,
        members=communicator.members,
        group=node.group,
        communicator=communicator,
        sequence=sequence,
        gradient=node.gradient,
        micro_batch=call.micro_batch,
        packing_s=node.packing_s or 0.0,
        calls=calls,
    )


def _topological_order(program: Program) -> list[int]:
    """All ranks are in one graph, so a deadlock is a cycle, and is found before anything runs."""
    successors, deps_left = program.tasks.successors, program.tasks.dep_count.copy()
    order = [task for task, count in enumerate(deps_left) if not count]
    for task in order:
        for successor in successors[task]:
            deps_left[successor] -= 1
            if not deps_left[successor]:
                order.append(successor)
    if len(order) == len(deps_left):
        return order
    stuck = [task for task, count in enumerate(deps_left) if count]
    cycle = find_cycle((successor, task) for task in stuck for successor in successors[task])
    callers: dict[int, list[str]] = {task: [] for task in cycle}
    for call in (call for calls in program.calls for call in calls if call.task in callers):
        callers[call.task].append(str(call))
    waiting = describe_waiting([" with ".join(names[:4]) for names in callers.values() if names])
    raise TraceError(f"the ranks deadlock: {waiting}")
