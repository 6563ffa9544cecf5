import random
import zipfile

import networkx
import pytest
from msgspec.structs import replace

import itercast
from itercast_schemas import etz, manifest
from itercast_schemas.layout import Axis, Group, Layout
from itercast_schemas.nodes import Compute, Cost, Gradient, OperatorKind, Phase, Tensor, TensorRole
from itercast_schemas.proto import chakra_pb2
from itercast_schemas.records import framed, read_records
from itercast_schemas.trace import Lane, Provenance, Step
from random_cases import random_case
from readers import GOLDEN
from small_traces import layout, receive, send, talk, trace, work

EVERY_FIELD = replace(
    trace(
        [
            Compute(
                id=0,
                name="atención",
                layer="blocks.0",
                phase=Phase.RECOMPUTE,
                segment=1,
                reads=(0,),
                writes=(1, 0),
                measured_s=0.0,
                cost=Cost(
                    kind=OperatorKind.ATTENTION,
                    dtype="bf16",
                    flops=2**62,
                    moved_bytes=7,
                    gemm=(1, 2, 3, 4),
                    causal=True,
                ),
                lane=1,
                input_shapes=((2, 3), ()),
                output_shapes=((0,),),
                divided_by="dp",
                accumulates=True,
            ),
            talk(
                2**40,
                3,
                0,
                kind="all-gather",
                per_member=True,
                once_per_step=True,
                gradient=Gradient(
                    parameter="w", dtype="fp16", tensor=0, update=0, first_use=0, sparse=True
                ),
            ),
            send(2, 1, -1, tag=4),
            receive(3, 0, 1),
        ],
        layout=layout(Group("ends", ("pp",), ((0, 2), (1,))), dp=None, pp=3),
        lanes=(Lane("device"), Lane("host", is_host=True)),
        schedule=(Step(1, 0), Step(1, 1), Step(0)),
        tensors=(
            Tensor(
                id=0,
                role=TensorRole.PARAMETER,
                size_bytes=8,
                elements=2,
                dtype="fp32",
                name="w",
                requires_grad=True,
                divided_by="dp",
            ),
            Tensor(id=1, role=TensorRole.ACTIVATION, size_bytes=0, producer=0, last_use=0),
        ),
    ),
    provenance=Provenance(
        model="m",
        source="s",
        options={"b": "1", "a": ""},
        versions={"x": "2"},
        measured_on="cpu",
        samples=2,
        tokens=0,
    ),
    warnings=("careful",),
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.etz"


def rewrite_nodes(path, change):
    """Edit the node messages of a saved trace, as another program might."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
        header, *records = read_records(archive.open("graph.0.et"))
    nodes = [chakra_pb2.Node.FromString(record) for record in records]
    change(nodes)
    members["graph.0.et"] = framed(header) + b"".join(framed(n.SerializeToString()) for n in nodes)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("made", [EVERY_FIELD, *(random_case(seed)["trace"] for seed in range(10))])
def test_round_trip(made, path):
    made.save(path)
    assert itercast.load(path) == made


def test_bytes_depend_on_neither_the_time_nor_the_order_of_options(path, monkeypatch):
    EVERY_FIELD.save(path)
    first = path.read_bytes()
    monkeypatch.setattr("time.time", lambda: 1e9)
    reordered = replace(EVERY_FIELD.provenance, options={"a": "", "b": "1"})
    replace(EVERY_FIELD, provenance=reordered).save(path)
    assert path.read_bytes() == first


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    path.write_bytes(b"old")
    with pytest.raises(itercast.TraceError, match="cannot be stored"):
        trace([work(0, 1), work(-1, 1)]).save(path)
    assert [(each.name, each.read_bytes()) for each in path.parent.iterdir()] == [
        (path.name, b"old")
    ]


def test_every_field_of_version_1_still_opens():
    assert itercast.load(GOLDEN / "v1-every-field.etz") == EVERY_FIELD


def test_every_truncation_is_refused(path):
    EVERY_FIELD.save(path)
    data = path.read_bytes()
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(itercast.TraceError, match="truncated"):
            itercast.load(path)


def test_no_flipped_bit_changes_a_trace_unnoticed(path):
    EVERY_FIELD.save(path)
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    for place in range(len(data)):
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            loaded = itercast.load(path)
        except itercast.ItercastError:
            refused += 1
        else:
            assert loaded == EVERY_FIELD
    assert refused > len(data) / 2


def _set_flops_as_text(nodes):
    next(each for each in nodes[0].attr if each.name == "num_ops").string_val = "7"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda nodes: nodes[0].data_deps.append(1),
            r"cycle: node 0 \(work0\)\n  waits for node 1",
        ),
        (lambda nodes: nodes[0].data_deps.append(0), "cycle"),
        (lambda nodes: nodes[0].data_deps.append(9), "refers to node 9"),
        (lambda nodes: nodes[0].ClearField("attr"), "node 0 .* is missing"),
        (lambda nodes: nodes[0].ClearField("type"), "its type 0"),
        (lambda nodes: nodes[1].ClearField("id"), "node id 0 appears 2 times"),
        (lambda nodes: nodes.pop(), "lists 2 records, found only 1"),
        (lambda nodes: nodes.append(nodes[0]), "found more"),
        (_set_flops_as_text, "'num_ops' holds string_val"),
    ],
)
def test_graph_faults_are_found_on_load(path, change, message):
    trace([work(0, 1), work(1, 1, 0)]).save(path)
    rewrite_nodes(path, change)
    with pytest.raises(itercast.TraceError, match=message) as error:
        itercast.load(path)
    assert str(path) in str(error.value)


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (trace([]), "no nodes"),
        (trace([work(0, -1)]), "measured time"),
        (trace([work(0, float("nan"))]), "measured time"),
        (trace([work(0, 1, lane=1)]), "lane 1"),
        (trace([work(0, 1, reads=(4,))]), "tensor 4"),
        (trace([work(0, 1, segment=1)]), "never runs"),
        (trace([talk(0, 1, group="tp")]), "unknown group"),
        (trace([talk(0, -1)]), "size"),
        (trace([send(0, 1, 1)]), "unknown axis"),
        (trace([work(0, 1)], schedule=(Step(0, 0), Step(0, 2))), "every micro-batch"),
        (trace([work(0, 1)], layout=Layout(axes=(Axis("dp"), Axis("tp")))), "at most one"),
        (
            trace([work(0, 1)], layout=layout(Group("g", ("dp",), ((0, 2),)), dp=2)),
            "outside 0 to 1",
        ),
        (trace([work(0, 1)], layout=layout(pp=2, by="pp")), "class rule"),
    ],
)
def test_a_faulty_trace_is_not_saved(path, made, message):
    with pytest.raises(itercast.TraceError, match=message):
        made.save(path)
    assert not path.exists()


def test_unknown_attributes_survive(path):
    trace([work(0, 1)]).save(path)
    rewrite_nodes(path, lambda nodes: nodes[0].attr.add(name="theirs", sint32_val=-5))
    itercast.load(path).save(path)
    found = []
    rewrite_nodes(path, lambda nodes: found.extend(nodes[0].attr))
    assert [each.sint32_val for each in found if each.name == "theirs"] == [-5]


def test_whole_microseconds_keep_their_sum(path):
    trace([work(n, 0.0004) for n in range(10)]).save(path)
    found = []
    rewrite_nodes(path, found.extend)
    assert sum(node.duration_micros for node in found) == 4


def test_a_newer_major_version_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "MAJOR_VERSION", 3)
        EVERY_FIELD.save(path)
    with pytest.raises(itercast.TraceError, match=r"format version 3.*Upgrade"):
        itercast.load(path)


@pytest.mark.parametrize("limit", ["MAX_NODES", "MAX_UNPACKED_BYTES", "MAX_RECORD_BYTES"])
def test_limits(path, monkeypatch, limit):
    EVERY_FIELD.save(path)
    monkeypatch.setattr(etz, limit, 3)
    with pytest.raises(itercast.TraceError, match="over the limit"):
        itercast.load(path)


def test_to_networkx():
    graph = trace([work(0, 1), talk(1, 2, 0), work(2, 1, 0, 1)]).to_networkx()
    assert networkx.dag_longest_path(graph) == [0, 1, 2]
    assert (graph.nodes[1]["kind"], graph.nodes[1]["bytes"]) == ("all-reduce", 2_000_000)
