"""Every schedule sends exactly what its algorithm needs, and one that does not is refused."""

import random
import sys

import pytest

import itercast
from itercast_schemas.nodes import CollectiveKind
from itercast_simulator.policies.policy import PolicyOptions, choose_policy
from itercast_simulator.simulate import Replay, ReplayOptions
from random_cases import random_policy, random_system
from small_traces import dimension, gradient, layout, system, talk, trace, work

pytestmark = pytest.mark.usefixtures("short_search")


def all_reduce_share(algorithm, dimensions):
    """What a rank sends in all, for each byte. Each level shares it among the ranks inside."""
    total, inside = 0, 1
    crossed = [(index, each) for index, each in enumerate(dimensions) if each.size > 1]
    for index, each in crossed:
        if algorithm == "in-switch" and each.in_switch_reduction:
            # All its data up to the switch, and then its shard of the sum.
            share = 1 + 1 / each.size
        elif algorithm in ("tree", "in-switch") and index == crossed[-1][0]:
            # Up and down two trees of half the data, with two children in one of them.
            share = 1 if each.size == 2 and index else (1 + 2) / 2 + 1 / 2
        else:
            share = 2 * (each.size - 1) / each.size
        total, inside = total + share / inside, inside * each.size
    return total


def sent_and_due(seed):
    rng = random.Random(seed)
    cluster = itercast.load_system(random_system(rng, ranks := rng.choice([2, 6, 8, 30, 64])))
    sizes_mb = [rng.choice([9, 0.01]) * rng.random() for _ in range(6)]
    nodes = [work(2 * n, rng.random(), *([2 * n - 2] if n else [])) for n in range(6)]
    nodes += [gradient(2 * n + 1, size_mb, 2 * n) for n, size_mb in enumerate(sizes_mb)]
    policy = random_policy(rng) | ({"scheduler": "nccl"} if seed % 2 else {})
    chosen = choose_policy(cluster, PolicyOptions(**policy))
    simulated = Replay(trace(nodes), cluster, ReplayOptions()).run(chosen)
    outcome, due_bytes, reduced_bytes, algorithms = simulated.replayed.outcome, 0, 0, set()
    for number, operation in enumerate(
        outcome.one_iteration, start=outcome.shown * len(outcome.one_iteration)
    ):
        algorithm = outcome.routing_of(number).algorithm
        algorithms.add(algorithm)
        if operation.kind is CollectiveKind.ALL_REDUCE:
            due_bytes += operation.size_bytes * all_reduce_share(algorithm, cluster.dimensions)
            reduced_bytes += operation.size_bytes
        else:
            due_bytes += operation.size_bytes * (ranks - 1) / ranks
            reduced_bytes += operation.size_bytes / 2
    assert reduced_bytes == pytest.approx(sum(sizes_mb) * 1e6, abs=6)
    return sum(use.bytes for use in simulated.figures.dimensions), due_bytes, algorithms


def test_every_byte_is_sent_once():
    seen = set()
    for seed in range(120):
        sent_bytes, due_bytes, algorithms = sent_and_due(seed)
        assert sent_bytes == pytest.approx(due_bytes, abs=3), seed
        seen |= algorithms
    assert seen == {None, "ring", "tree", "in-switch"}


@pytest.mark.parametrize("group_size", [8, 6], ids=["grid", "uneven"])
@pytest.mark.parametrize(
    ("leg", "kind", "outer"),
    [
        ("_ring", "all-gather", {}),
        ("_tree", "all-reduce", {}),
        ("_in_switch", "all-reduce", {"in_switch_reduction": True}),
    ],
)
def test_a_flat_algorithm_that_loses_bytes_is_refused(monkeypatch, leg, kind, outer, group_size):
    module = sys.modules["itercast_simulator.schedulers.nccl"]
    right = getattr(module, leg)

    def lossy(*arguments):
        found = right(*arguments)
        return found._replace(sent_share=0.9 * found.sent_share, paced_share=0.1)

    monkeypatch.setattr(module, leg, lossy)
    made = trace([talk(0, 8, kind=kind, group="tp")], layout=layout(tp=group_size, dp=None))
    with pytest.raises(itercast.ConfigError, match="does not send every byte once"):
        itercast.simulate(made, system(dimension(4, 100), dimension(6, **outer)), scheduler="nccl")
