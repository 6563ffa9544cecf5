"""Buckets leave in the order that a policy or a plan gives. A MB takes 1 ms."""

import pytest
from msgspec.structs import replace

import itercast
from itercast_simulator.fusion import FUSION_POLICIES
from small_traces import dimension, gradient, system, trace, work

PAIR = system(dimension(2))
# Gradients of 1 MB that are ready at 2, 4 and 6 ms.
THREE = trace(
    [
        *(work(0, 2), gradient(1, 1, 0)),
        *(work(2, 2, 0), gradient(3, 1, 2)),
        *(work(4, 2, 2), gradient(5, 1, 4)),
    ]
)


@pytest.fixture
def listed():
    def replay(buckets, streams=1):
        itercast.register_fusion("listed", lambda _: buckets, streams=streams)
        return itercast.simulate(THREE, PAIR, fusion="listed")

    yield replay
    del FUSION_POLICIES["listed"]


def starts_ms(result):
    return [(each.gradients, round(each.start_s * 1e3, 6)) for each in result.buckets]


@pytest.mark.parametrize(
    ("buckets", "streams", "expected"),
    [
        ([[2], [1], [0]], 1, [(["w5"], 6), (["w3"], 7), (["w1"], 8)]),
        ([[1], [0], [2]], 1, [(["w3"], 4), (["w1"], 5), (["w5"], 6)]),
        ([[2], [0], [1]], 3, [(["w5"], 6), (["w1"], 6), (["w3"], 6)]),
        ([[0, 2], [1]], 1, [(["w1", "w5"], 6), (["w3"], 8)]),
    ],
)
def test_a_policys_order_runs_and_so_does_its_plan(listed, buckets, streams, expected):
    result = listed(buckets, streams)
    assert starts_ms(result) == expected
    assert starts_ms(itercast.simulate(THREE, PAIR, plan=result.plan)) == expected


def test_a_plan_without_streams_keeps_its_order(listed):
    plan = listed([[0], [1], [2]]).plan
    backwards = tuple(replace(bucket, stream=None) for bucket in reversed(plan.buckets))
    result = itercast.simulate(THREE, PAIR, plan=replace(plan, buckets=backwards), explain=True)
    assert starts_ms(result) == [(["w5"], 6), (["w3"], 7), (["w1"], 8)]
