"""Lanes, streams, contention, groups, messages and rank classes, on timelines worked by hand.

On two ranks at 1 GB/s, an all-reduce takes 1 ms for each MB, and a reduce-scatter half of that.
"""

import pytest

import itercast
from itercast_schemas.layout import Axis, Group, Layout
from itercast_schemas.trace import Lane, Step
from small_traces import dimension, gradient, layout, receive, send, system, talk, trace, work

PAIR = system(dimension(2))


def time_ms(made, cluster=PAIR, **options):
    return pytest.approx(itercast.simulate(made, cluster, **options).iteration_s * 1e3)


def sent_mb(result):
    return [use.bytes / 1e6 for use in result.dimensions]


def test_a_lane_takes_the_earliest_ready_node_and_lanes_run_side_by_side():
    # Nodes 2 and 3 are both ready at 2 ms. Node 2 goes first, though 3 has waited longer.
    nodes = [work(0, 2), work(1, 1, lane=1), work(2, 3, 1), work(3, 1), work(4, 10, 3, lane=1)]
    assert time_ms(trace(nodes, lanes=2)) == 2 + 3 + 1 + 10


def test_nodes_may_come_in_any_order():
    assert time_ms(trace([work(7, 1, 9), talk(9, 2, 8), work(8, 4)])) == 7


def test_a_collective_blocks_only_through_edges():
    assert time_ms(trace([work(0, 1), talk(1, 3, 0), work(2, 5, 0)])) == 6
    assert time_ms(trace([work(0, 1), talk(1, 3, 0), work(2, 5, 0, 1)])) == 9


def test_streams_go_in_issue_order():
    nodes = [work(0, 2), work(1, 1, lane=1), gradient(2, 5), gradient(3, 1, 0), gradient(4, 1, 1)]
    result = itercast.simulate(trace(nodes, lanes=2), PAIR, fusion="wfbp")
    assert [(b.gradients, round(b.start_s * 1e3)) for b in result.buckets] == [
        (["w2"], 0),
        (["w4"], 5),
        (["w3"], 6),
    ]


def test_launch_overhead_holds_a_stream_and_no_port():
    both, cluster = trace([talk(0, 1), talk(1, 1)]), system(dimension(2), launch_overhead="3 ms")
    assert time_ms(both, cluster, streams=1) == 8
    assert time_ms(both, cluster, streams=2) == 5


@pytest.mark.parametrize(
    ("efficiency", "contention", "count", "due_ms"),
    [
        (1, 1, 2, 2),
        (0.5, 1, 2, 4),
        # Two take 1.5 times as long as one, as the ASC-WFBP authors measured.
        (0.5, 0.5, 2, 3),
        # Never faster than the wire.
        (0.9, 0.5, 2, 2),
        (0.25, 0, 3, 4),
    ],
)
def test_contention(efficiency, contention, count, due_ms):
    cluster = system(dimension(2, efficiency=efficiency, contention=contention))
    assert time_ms(trace([talk(n, 1) for n in range(count)]), cluster, streams=count) == due_ms


def test_rates_change_in_mid_stage():
    # The first sends 1 of its 4 MB alone, 1 beside the second's 1, and the last 2 alone.
    first, second = gradient(0, 8, kind="reduce-scatter"), gradient(2, 2, 1, kind="reduce-scatter")
    result = itercast.simulate(trace([first, work(1, 1), second]), PAIR, fusion="wfbp", streams=2)
    assert [bucket.end_s * 1e3 for bucket in result.buckets] == pytest.approx([5, 3])


def test_groups_on_sub_grids_use_reduced_sizes():
    cluster, ranks = system(dimension(8), dimension(4)), layout(tp=4, dp=None)
    tensor = itercast.simulate(trace([talk(0, 16, group="tp")], layout=ranks), cluster)
    assert sent_mb(tensor) == [2 * 16 * 3 / 4, 0]
    data = itercast.simulate(trace([talk(0, 16)], layout=ranks), cluster)
    assert sent_mb(data) == [2 * 16 / 2, 2 * 8 * 3 / 4]


def test_groups_contend_only_where_they_share_a_dimension():
    made = trace([talk(0, 4, group="tp"), talk(1, 4)], layout=layout(tp=2, dp=2))
    assert time_ms(made, system(dimension(4))) == 8
    assert time_ms(made, system(dimension(2), dimension(2))) == 4


def test_any_other_group_runs_a_ring_charged_to_every_dimension():
    # Ranks 0, 1, 2 and ranks 3, 4, 5 each straddle nodes of two.
    made = trace([talk(0, 3, group="tp")], layout=layout(tp=3, dp=2))
    result = itercast.simulate(made, system(dimension(2, 10, 0.1), dimension(3, 1, 0.5)), chunks=1)
    assert sent_mb(result) == [4, 4]
    assert result.iteration_s * 1e3 == pytest.approx(2 * (2 + 2 * 0.5))


def test_a_stage_moves_at_its_slowest_members_rate():
    # Rank 0 shares its port with a long message, so the collective runs at half speed for both.
    first = [send(0, 100, 1), gradient(1, 2, group="pp")]
    second = [receive(0, 100, -1), gradient(1, 2, group="pp")]
    result = itercast.simulate(trace(first, second, layout=layout(pp=2, by="pp")), PAIR)
    assert result.buckets[0].end_s * 1e3 == pytest.approx(4)
    assert result.iteration_s * 1e3 == pytest.approx(102)


def test_a_message_uses_every_dimension_in_which_its_ends_differ():
    idle = [work(0, 0)]
    graphs = [[work(0, 1), send(1, 6, 3, 0)], idle, idle, [receive(0, 6, -3), work(1, 1, 0)]]
    made = trace(*graphs, layout=layout(pp=4, by="pp"))
    assert time_ms(made, system(dimension(2, 2, 0.1), dimension(2, 3, 0.2))) == 1 + 3 + 0.3 + 1


def test_messages_match_in_order_for_each_tag():
    first = [send(0, 1, 1, tag=1), work(1, 10), send(2, 2, 1, 1, tag=2)]
    second = [receive(0, 2, -1, tag=2), receive(1, 1, -1, tag=1), work(2, 20, 1)]
    assert time_ms(trace(first, second, layout=layout(pp=2, by="pp"))) == 21


def test_waiting_for_a_late_member_is_idle_and_not_communication():
    late, early = [work(0, 5), talk(1, 2, 0, group="pp")], [talk(0, 2, group="pp"), work(1, 1, 0)]
    result = itercast.simulate(trace(late, early, layout=layout(pp=2, by="pp")), PAIR)
    assert result.pace_rank == 1
    parts_s = [result.compute_s, result.exposed_comm_s, result.idle_s]
    assert parts_s == pytest.approx([1e-3, 2e-3, 5e-3])


def test_host_time_is_idle_time_for_the_device():
    lanes = (Lane("device"), Lane("host", is_host=True))
    result = itercast.simulate(trace([work(0, 3, lane=1), work(1, 2, 0)], lanes=lanes), PAIR)
    assert [result.compute_s, result.idle_s] == pytest.approx([2e-3, 3e-3])


def test_a_schedule_repeats_segments():
    nodes = [
        work(0, 2),
        work(1, 0.5, 0, accumulates=True),
        talk(2, 4, 1, once_per_step=True),
        work(3, 6, 2, segment=1, divided_by="dp"),
    ]
    schedule = (Step(0, 0), Step(0, 1), Step(0, 2), Step(1))
    assert time_ms(trace(nodes, schedule=schedule)) == 3 * 2 + 2 * 0.5 + 4 + 6 / 2


def test_a_segment_that_runs_once_waits_for_every_micro_batch():
    nodes = [work(0, 1), talk(1, 4, 0), work(2, 1, 1, segment=1)]
    assert time_ms(trace(nodes, schedule=(Step(0, 0), Step(0, 1), Step(1)))) == 1 + 4 + 4 + 1


@pytest.mark.parametrize(("slow_ranks", "classes"), [({}, 1), ({5: 2}, 4), ({4: 2, 5: 2}, 2)])
def test_slow_ranks_split_only_the_classes_that_they_must(slow_ranks, classes):
    # With one slow rank: itself, its tp partner, the rest of its dp group, and all others.
    nodes = [work(0, 1), talk(1, 0, 0, group="tp"), talk(2, 0, 1)]
    made, cluster = (
        trace(nodes, layout=layout(tp=2, dp=None)),
        system(dimension(8), dimension(2**17)),
    )
    result = itercast.simulate(made, cluster, slow_ranks=slow_ranks)
    assert (result.ranks, result.simulated_ranks) == (2**20, classes)
    assert result.iteration_s == pytest.approx(2e-3 if slow_ranks else 1e-3)
    assert result.pace_rank == min(slow_ranks, default=0)


@pytest.mark.parametrize(
    ("first", "second", "phrases"),
    [
        ([talk(0, 1, group="pp")], [work(0, 1)], ["rank 0, node 0 (talk0)", "rank 1: has only 0"]),
        ([talk(0, 1, group="pp")], [talk(5, 2, group="pp")], ["rank 1, node 5", "2,000,000"]),
        ([send(3, 1, 1)], [work(0, 1)], ["from rank 0 to rank 1", "node 3 (send3)"]),
        ([work(0, 1)], [receive(4, 1, -1)], ["rank 0: has only 0", "rank 1, node 4"]),
        ([send(3, 1, 1)], [receive(4, 2, -1)], ["node 3 (send3)", "node 4 (receive4)"]),
        (
            [receive(0, 1, 1), send(1, 1, 1, 0)],
            [receive(2, 1, -1), send(3, 1, -1, 2)],
            ["deadlock", "rank 0, node 0 (receive0)\n  waits for rank 1, node 3 (send3)"],
        ),
        (
            [talk(0, 1, group="pp"), talk(1, 1, 0, group="also")],
            [talk(2, 1, group="also"), talk(3, 1, 2, group="pp")],
            ["deadlock", "rank 0, node 0 (talk0) with rank 1, node 3 (talk3)"],
        ),
        ([work(0, 1)], [talk(0, 1, group="first")], ["rank 1, node 0", "no member"]),
    ],
)
def test_ranks_that_do_not_match_are_named(first, second, phrases):
    ranks = layout(Group("also", ("pp",)), Group("first", ("pp",), ((0,),)), pp=2, by="pp")
    with pytest.raises(itercast.TraceError) as error:
        itercast.simulate(trace(first, second, layout=ranks), PAIR)
    for phrase in phrases:
        assert phrase in str(error.value)


@pytest.mark.parametrize(
    ("ranks", "advice"), [(layout(tp=4, dp=None), "--ranks 4 or 8"), (layout(dp=4), "exactly 4")]
)
def test_a_rank_count_that_the_trace_cannot_take(ranks, advice):
    with pytest.raises(itercast.ConfigError, match=advice):
        itercast.simulate(trace([work(0, 1)], layout=ranks), system(dimension(6)))


def test_recorded_communication_takes_the_shortest_measured_time():
    late = [
        work(0, 5),
        talk(1, 999, 0, group="pp", measured_s=0.002),
        send(2, 999, 1, 1, measured_s=0.001),
    ]
    early = [talk(0, 999, group="pp", measured_s=0.007), receive(1, 999, -1), work(2, 1, 0, 1)]
    made = trace(late, early, layout=layout(pp=2, by="pp"))
    assert (
        time_ms(made, system(dimension(2), launch_overhead="1 s"), recorded=True) == 5 + 2 + 1 + 1
    )
    with pytest.raises(itercast.ConfigError, match=r"talk0.*no measured time"):
        itercast.simulate(trace([talk(0, 1)]), PAIR, recorded=True)


def test_a_collective_without_a_size_can_only_be_replayed_as_recorded():
    made = trace([talk(0, 0, unsized=True, measured_s=0.004)])
    assert time_ms(made, recorded=True) == 4
    with pytest.raises(itercast.ConfigError, match="only --recorded"):
        itercast.simulate(made, PAIR)


def test_an_axis_can_follow_a_dimension_of_the_system():
    ranks = Layout(axes=(Axis("tp", 1, dimension=0), Axis("dp")), groups=(Group("tp", ("tp",)),))
    made = trace([talk(0, 6, group="tp")], layout=ranks)
    assert sent_mb(itercast.simulate(made, system(dimension(3), dimension(2)))) == [8, 0]
    assert sent_mb(itercast.simulate(made, system(dimension(2), dimension(3)))) == [6, 0]


def test_unfolding_a_huge_system_is_refused_at_once():
    with pytest.raises(itercast.ConfigError, match="--no-fold"):
        itercast.simulate(trace([work(0, 1), work(1, 1)]), system(dimension(2**24)), fold=False)
