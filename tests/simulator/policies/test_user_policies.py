"""A user's scheduler is asked for every collective, and its answers are what runs."""

import json

import pytest

import itercast
from small_traces import dimension, gradient, system, trace, work

pytestmark = pytest.mark.usefixtures("own_policies")
SQUARE = system(dimension(2), dimension(2))
EQUAL_GRADIENTS = trace([work(0, 0), *(gradient(n, 8, 0) for n in range(1, 5))])


@pytest.fixture
def asked():
    sizes_bytes = []

    def alternate(request):
        sizes_bytes.append(request.size_bytes)
        return [(request.size_bytes, [0, 1] if len(sizes_bytes) % 2 else [1, 0])]

    itercast.register_scheduler("alternate", alternate)
    return sizes_bytes


# An all-reduce of 8 MB sends 4, 2, 2 and 4 MB. Two in opposite orders never meet on a port.
@pytest.mark.parametrize(("streams", "time_ms"), [(1, 4 * 12), (2, 2 * 12)])
def test_equal_collectives_each_get_their_own_answer(asked, streams, time_ms):
    policy = {"fusion": "wfbp", "scheduler": "alternate", "streams": streams}
    result = itercast.simulate(EQUAL_GRADIENTS, SQUARE, **policy)
    assert asked == [8e6] * 4
    assert [bucket.chunks[0].order[0] for bucket in result.plan.buckets] == ["d0", "d1"] * 2
    assert result.iteration_s * 1e3 == pytest.approx(time_ms)


def test_a_timeline_shows_the_answers_that_were_given(asked, tmp_path):
    policy = {"fusion": "wfbp", "scheduler": "alternate", "streams": 2}
    itercast.simulate(EQUAL_GRADIENTS, SQUARE, **policy, timeline=tmp_path / "t.json")
    assert len(asked) == 4
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert max(each["ts"] + each["dur"] for each in events if "dur" in each) == pytest.approx(24e3)
