import pytest

import itercast
from itercast_schemas.nodes import Phase
from itercast_simulator.fusion import FUSION_POLICIES, FusionPolicy
from itercast_simulator.fusion.merged_wfbp import asc_wfbp, mg_wfbp
from itercast_simulator.fusion.request import FusionRequest
from small_traces import dimension, gradient, system, trace, work

PAIR = system(dimension(2))
MIB = 2**20 / 1e6


def names(result):
    return [bucket.gradients for bucket in result.buckets]


@pytest.mark.parametrize(
    ("fusion", "buckets_mb", "iteration_ms"),
    [
        ("single", [8], 21.5),
        ("wfbp", [3, 2, 2, 1], 21.0),
        ("mg-wfbp", [7, 1], 19.5),
        ("asc-wfbp", [3, 4, 1], 15.0),
    ],
)
def test_worked_example(example, fusion, buckets_mb, iteration_ms):
    result = itercast.simulate(**example, fusion=fusion)
    assert [bucket.bytes / 1e6 for bucket in result.buckets] == buckets_mb
    assert result.iteration_s * 1e3 == pytest.approx(iteration_ms, rel=1e-12)
    assert result.compute_s * 1e3 == pytest.approx(11.5)
    # The first gradient is ready at 5 ms, and 8 MB follow at 1 MB a ms.
    assert result.lower_bound_without_overlap_s * 1e3 == pytest.approx(13)
    assert result.lower_bound_s * 1e3 == pytest.approx(11.5)


def test_worked_example_with_contention(example):
    changes = {"bandwidth": "2 GB/s", "efficiency": 0.5, "contention": 0.5}
    overrides = {f"dimensions.net.{key}": value for key, value in changes.items()}
    result = itercast.simulate(**example, fusion="asc-wfbp", overrides=overrides)
    assert names(result) == [["d"], ["c", "b"], ["a"]]
    assert result.iteration_s * 1e3 == pytest.approx(14.625, rel=1e-12)


@pytest.mark.parametrize(
    ("ready_s", "asc_merges", "mg_merges"),
    [
        (9, True, True),
        (10, False, True),
        (11.9, False, True),
        (12, False, False),
        (20, False, False),
    ],
)
def test_merge_rules_at_their_edges(ready_s, asc_merges, mg_merges):
    # The first bucket runs from 0 to 10, so the second has S = 10 and E = 15, with a = 2.
    request = FusionRequest([8, 3, 1], [0, 5, ready_s], lambda size: 2 + size)
    assert (len(asc_wfbp(request)) == 2) == asc_merges
    assert (len(mg_wfbp(request)) == 2) == mg_merges


@pytest.mark.parametrize(("fusion", "buckets_mib"), [("ddp", [4, 28, 8]), ("ddp:25MiB", [28, 12])])
def test_ddp_has_a_small_first_bucket_only_by_default(fusion, buckets_mib):
    result = itercast.simulate(
        trace([gradient(n, 4 * MIB) for n in range(10)]), PAIR, fusion=fusion
    )
    assert [bucket.bytes / 2**20 for bucket in result.buckets] == buckets_mib


def test_ddp_closes_a_bucket_that_just_reaches_its_cap():
    result = itercast.simulate(trace([gradient(n, 1) for n in range(3)]), PAIR, fusion="ddp:2MB")
    assert names(result) == [["w0", "w1"], ["w2"]]


def test_gradients_go_in_ready_order_and_not_in_program_order():
    nodes = [work(0, 5), work(1, 1, lane=1), gradient(2, 1, 0), gradient(3, 1, 1)]
    assert names(itercast.simulate(trace(nodes, lanes=2), PAIR, fusion="single")) == [["w3", "w2"]]


def test_dtypes_and_sparse_gradients_do_not_mix():
    nodes = [gradient(0, 1), gradient(1, 1, dtype="bf16"), gradient(2, 1)]
    nodes += [gradient(n, 1, sparse=True, kind="all-gather", per_member=True) for n in (3, 4)]
    result = itercast.simulate(trace(nodes), system(dimension(4)), fusion="single")
    assert names(result) == [["w0", "w2"], ["w1"], ["w3"], ["w4"]]
    assert result.buckets[-1].bytes == 4e6


def test_single_waits_for_backward_that_makes_no_gradient():
    nodes = [
        work(0, 1, phase=Phase.BACKWARD),
        gradient(1, 2, 0),
        work(2, 5, 0, phase=Phase.BACKWARD),
    ]
    assert itercast.simulate(trace(nodes), PAIR, fusion="single").iteration_s == pytest.approx(8e-3)


def test_a_gradient_that_depends_on_another_is_not_merged_with_it():
    nodes = [
        gradient(0, 1),
        work(1, 1, 0, phase=Phase.BACKWARD),
        gradient(2, 1, 1),
        gradient(3, 1, 1),
    ]
    result = itercast.simulate(trace(nodes), PAIR, fusion="single")
    assert names(result) == [["w0"], ["w2", "w3"]]
    assert result.iteration_s == pytest.approx(4e-3)


def test_the_bound_includes_the_optimizer_behind_the_gradients():
    nodes = [work(0, 1), gradient(1, 4, 0), gradient(2, 4, 0), work(3, 2, 0, 1, 2)]
    result = itercast.simulate(trace(nodes), PAIR)
    assert result.lower_bound_without_overlap_s == pytest.approx(11e-3)


@pytest.mark.parametrize("buckets", [[[0]], [[0, 1], [1]], [[0, 1], []]])
def test_a_policy_that_loses_or_repeats_a_gradient_is_refused(monkeypatch, buckets):
    monkeypatch.setitem(FUSION_POLICIES, "bad", FusionPolicy(lambda request: buckets, ""))
    with pytest.raises(itercast.ConfigError, match="exactly one bucket"):
        itercast.simulate(trace([gradient(0, 1), gradient(1, 1)]), PAIR, fusion="bad")


def test_planners_see_the_chosen_scheduler():
    # 256 MB take 8 ms under baseline and 7 under Themis, so only baseline still waits at 7.5.
    cluster = system(dimension(4, 48), dimension(4, 24))
    nodes = [gradient(0, 256), work(1, 1), gradient(2, 1, 1), work(3, 6.5, 1), gradient(4, 1, 3)]
    baseline, themis = itercast.compare(
        trace(nodes), cluster, fusion="asc-wfbp", scheduler="baseline,themis", chunks=4
    ).results
    assert names(baseline) == [["w0"], ["w2", "w4"]]
    assert names(themis) == [["w0"], ["w2"], ["w4"]]


def test_horovod_packs_what_is_ready_at_each_tick():
    nodes = [work(0, 0.2), work(1, 0.8, 0), work(2, 3.5, 1)]
    nodes += [gradient(3, 0.5, 0), gradient(4, 0.5, 1), gradient(5, 0.5, 1), gradient(6, 0.1, 2)]
    result = itercast.simulate(trace(nodes), PAIR, fusion="horovod:1.2MB")
    assert names(result) == [["w3", "w4"], ["w5"], ["w6"]]
    assert [bucket.start_s * 1e3 for bucket in result.buckets] == pytest.approx([1, 2, 5])


def test_dear_gathers_during_the_next_forward_pass(example):
    # From the start of backward, with 2 ms of overhead each: reduce-scatters end at 4.5, 8.5 and
    # 11 ms, and the all-gathers of a, of b and c, and of d at 13.5, 17.5 and 21. Then d takes 1 ms.
    result = itercast.simulate(**example, fusion="dear:4MB")
    assert names(result) == [["d"], ["c", "b"], ["a"]]
    assert (result.iteration_s * 1e3, result.compute_s * 1e3) == pytest.approx((22, 11.5))
    assert (result.collectives, result.dimensions[0].bytes) == (6, 8e6)


def test_priority_sends_the_first_layers_first(example):
    # From the start of backward, pieces of 2 ms leave from 1 ms on: d, c, b, b, a, c, d, d.
    # Forward runs a at 11 ms, b and c at once, and d at 17.
    slow = {"launch_overhead": 0, "dimensions.net.bandwidth": "0.5 GB/s"}
    result = itercast.simulate(**example, fusion="priority:1MB", overrides=slow)
    assert result.iteration_s * 1e3 == pytest.approx(18)
    assert result.collectives == 8
    assert result.lower_bound_s * 1e3 == pytest.approx(16)


@pytest.mark.parametrize(("dtype", "pieces"), [("fp32", 3), ("bf16", 5), ("", 3)])
def test_a_piece_has_a_million_elements(dtype, pieces):
    made = trace([work(0, 1), gradient(1, 9, 0, dtype=dtype, first_use=0)])
    assert itercast.simulate(made, PAIR, fusion="priority").collectives == pieces


@pytest.mark.parametrize(
    ("fusion", "zero", "period_ms"),
    [("priority", None, 9), ("priority", 1, 8.5), ("dear:1MB", 1, 8.5)],
)
def test_each_update_waits_only_for_its_own_gradient(tmp_path, fusion, zero, period_ms):
    # b's update fills the wait for a's gradient: after 6 ms of passes come 2 for a's 2 MB and 1 for
    # its update. Under ZeRO-1 a's update takes half as long, between the halves of its reduction.
    (tmp_path / "t.csv").write_text(
        "name,forward_ms,backward_ms,gradient_mb,update_ms\na,1,2,2,1\nb,1,2,0.002,1"
    )
    made = itercast.export(tmp_path / "t.csv", zero=zero)
    assert itercast.simulate(made, PAIR, fusion=fusion).iteration_s * 1e3 == pytest.approx(
        period_ms, abs=0.01
    )
