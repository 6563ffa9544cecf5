"""The `nccl` scheduler against closed forms. Sizes are in MB and times in ms."""

from math import sqrt

import pytest

import itercast
from small_traces import dimension, system


def collective(kind, size_mb, *dimensions):
    return itercast.collective(kind, f"{size_mb} MB", system(*dimensions), scheduler="nccl")


@pytest.mark.parametrize(
    ("kind", "laps"), [("all-reduce", 2), ("all-gather", 1), ("reduce-scatter", 1)]
)
def test_a_ring_in_one_node(kind, laps):
    result = collective(kind, 800, dimension(8, latency_ms=0.01))
    assert result.time_s * 1e3 == pytest.approx(laps * (700 + 7 * 0.01))


@pytest.mark.parametrize(("network_gb_per_s", "time_ms"), [(1, 30), (10, 120 / 8)])
def test_one_ring_crosses_all_nodes_at_the_pace_of_its_slowest_link(network_gb_per_s, time_ms):
    # 15/16 of 128 MB pass every rank, and a node's four ports share what leaves it.
    result = collective("all-gather", 128, dimension(4, 8), dimension(4, network_gb_per_s))
    assert result.time_s * 1e3 == pytest.approx(time_ms)
    assert [use.bytes for use in result.dimensions] == [90e6, 30e6]


@pytest.mark.parametrize(
    ("size_mb", "time_ms"),
    [
        # Up and down 10 levels, pipelined; a ring would take 2,046 steps.
        (1, (sqrt(20) + sqrt(2)) ** 2),
        (10**6, 2046 + 2e6 * 1023 / 1024),
    ],
)
def test_small_all_reduces_take_the_tree_and_large_ones_the_ring(size_mb, time_ms):
    result = collective("all-reduce", size_mb, dimension(1024, latency_ms=1))
    assert result.time_s * 1e3 == pytest.approx(time_ms)


def test_a_switch_that_reduces_beats_every_ring_and_not_the_bound():
    result = collective("all-reduce", 800, dimension(8, in_switch_reduction=True))
    assert result.time_s * 1e3 == pytest.approx(800 + 100)
    assert result.lower_bound_s <= result.time_s


def test_the_low_latency_protocol_pays_with_half_the_bandwidth():
    ring = dimension(4, latency_ms=1, small_latency="0.1 ms")
    assert collective("all-gather", 1, ring).time_s * 1e3 == pytest.approx(2 * 0.75 + 0.3)
    assert collective("all-gather", 100, ring).time_s * 1e3 == pytest.approx(75 + 3)


@pytest.mark.parametrize("scheduler", ["nccl", "baseline"])
def test_oversubscription_caps_the_rate(scheduler):
    def time_ms(ratio):
        cluster = system(dimension(4, efficiency=0.5, oversubscription=ratio))
        return 1e3 * itercast.collective("all-gather", "4 MB", cluster, scheduler=scheduler).time_s

    assert [time_ms(ratio) for ratio in (1, 2, 4)] == pytest.approx([6, 6, 12])
