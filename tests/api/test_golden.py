"""Files of each format version. They must open for good, so never rewrite them."""

import pytest

import itercast
from readers import GOLDEN


def test_a_version_1_trace_system_and_plan_replay_together():
    result = itercast.simulate(GOLDEN / "v1.etz", GOLDEN / "v1.yaml", plan=GOLDEN / "v1.plan.json")
    # A product of 3 ms and its overhead, 2 ms measured, the launch, and 1 ms to update. Between
    # them 2 MB go over the outer pair at 0.5 GB/s and 1 MB over the inner at 1 GB/s, twice.
    assert result.iteration_s * 1e3 == pytest.approx(4 + 2 + 2 + 1 + 2 * (4.25 + 1))
    assert [bucket.gradients for bucket in result.buckets] == [["w2", "w3"]]
    assert (result.peak_memory_bytes, result.warnings) == (4_000_500, [])
    assert result.samples_per_s == pytest.approx(4 * 8 / 0.0195)


def test_a_version_1_trace_keeps_the_hash_that_its_release_gave_it():
    assert itercast.inspect(GOLDEN / "v1.etz").content_hash == "4c41d4e4bb7fff2a"


def test_a_version_2_trace_replays_as_stored_and_in_another_layout():
    """24 rows of 1 ms forward and 2 ms backward, in two stages with 1,000 micro-batches."""
    ring = {"name": "net", "topology": "ring", "size": 2, "bandwidth": "1 GB/s", "latency": 0}
    pair = {"dimensions": [ring]}
    stored = itercast.simulate(GOLDEN / "v2.etz", pair)
    assert stored.iteration_s * 1e3 == pytest.approx((1000 + 2 - 1) * 12 * 3)
    # The last row's 1 MB of gradients take 1 ms after three whole passes.
    changed = itercast.simulate(
        GOLDEN / "v2.etz", pair, parallel={"pp": 1}, micro_batches=3, fusion="wfbp"
    )
    assert changed.iteration_s * 1e3 == pytest.approx(3 * 24 * 3 + 1)
