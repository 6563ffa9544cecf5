"""Dropping edges and merging runs, against a scheduler that keeps every node and edge."""

import random

import pytest

from itercast_schemas.nodes import Compute, Cost, OperatorKind
from itercast_schemas.trace import Graph, Lane
from itercast_simulator.program.template import build_template

LANES = (Lane("thread 1", True), Lane("thread 2", True), Lane("stream 1"), Lane("stream 2"))


def node(number, lane, time_s, deps):
    cost = Cost(kind=OperatorKind.OPAQUE)
    return Compute(id=number, name="", cost=cost, lane=lane, measured_s=time_s, deps=tuple(deps))


def items_of(nodes):
    graph = Graph(nodes=tuple(nodes), lanes=LANES)
    return build_template(graph, lambda run: [each.measured_s for each in run], None)[0]


def ends_s(tasks):
    """Of (lane, time, deps): a free lane takes the first of its tasks that is ready."""
    ends, now_s = {}, 0
    while len(ends) < len(tasks):
        busy = {tasks[place][0] for place, end_s in ends.items() if end_s > now_s}
        for place, (lane, time_s, deps) in enumerate(tasks):
            is_ready = all(dep in ends and ends[dep] <= now_s for dep in deps)
            if place not in ends and lane not in busy and is_ready:
                ends[place] = now_s + time_s
                busy.add(lane)
        now_s = min(end_s for end_s in ends.values() if end_s > now_s)
    return ends


def random_nodes(rng):
    nodes, lasts = [], {}
    chained, crossing = rng.choice([1, 1, 0.9, 0.5]), rng.choice([0, 0.05, 0.3])
    for number in range(30):
        lane = rng.choice([0, 0, 0, 1, 2, 2, 3])
        deps = [lasts[lane]] if lane in lasts and rng.random() < chained else []
        deps += [lasts[0]] if lane > 1 and 0 in lasts else []
        for other in rng.sample(nodes, min(number, 3)):
            if rng.random() < (0.5 if other.lane == lane or lane > 1 else crossing):
                deps.append(other.id)
        nodes.append(node(number, lane, rng.randint(1, rng.choice([2, 12])), deps))
        lasts[lane] = number
    return nodes


@pytest.mark.parametrize("seed", range(4))
def test_every_node_ends_when_it_would_with_all_its_edges(seed):
    rng, given, kept = random.Random(seed), 0, 0
    for _ in range(100):
        nodes = random_nodes(rng)
        items, found = items_of(nodes), {}
        item_ends_s = ends_s([(it.nodes[0].lane, it.duration_s, it.local_deps) for it in items])
        for place, item in enumerate(items):
            for at, each in enumerate(item.nodes):
                found[each.id] = item_ends_s[place] - sum(item.times_s[at + 1 :])
        assert found == ends_s([(each.lane, each.measured_s, each.deps) for each in nodes])
        given += sum(len(each.deps) for each in nodes)
        kept += sum(len(item.local_deps) for item in items)
    assert kept < 0.7 * given


@pytest.mark.parametrize(("kernel_s", "runs"), [(5, [1, 3, 2]), (1, [1] * 6)])
def test_only_a_host_that_is_ahead_lets_its_kernels_merge(kernel_s, runs):
    """Calls end at 2, 4 and 6 s. The first two kernels end at 7 and 12 s, or at 3 and 5 s."""
    nodes = []
    for call in (0, 2, 4):
        nodes.append(node(call, 0, 2, [call - 2] * bool(call)))
        nodes.append(node(call + 1, 2, kernel_s, [call, *[call - 1] * bool(call)]))
    assert [len(item.nodes) for item in items_of(nodes)] == runs
