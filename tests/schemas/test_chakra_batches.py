"""The decoder of recordings, against parsing every record by itself."""

import random

import pytest

from itercast import TraceError
from itercast_schemas.chakra_batches import BatchDecoder
from itercast_schemas.proto import chakra_pb2


def random_node(rng, number):
    node = chakra_pb2.Node(
        id=number,
        name=rng.choice(["a", "é" * 70]),
        type=rng.choice([chakra_pb2.COMPUTE, chakra_pb2.COLLECTIVE]),
        data_deps=range(rng.choice([0, 1, 40])),
        ctrl_deps=range(rng.randrange(2)),
        start_time_micros=rng.choice([0, number]),
        duration_micros=rng.randrange(300),
    )
    for info in (node.inputs, node.outputs):
        if rng.random() < 0.9:
            info.values = rng.choice([f"[{number}]" * 40, f"[{number}]", "group 1", "group 2"])
    node.attr.add(name="rf_id", int64_val=number)
    node.attr.add(name="is_cpu_op", bool_val=rng.random() < 0.5)
    node.attr.add(name="tid", int64_val=rng.randrange(2))
    return node


def decoded(records, interpret=lambda content: None, decoder=None):
    batches = (decoder or BatchDecoder(["tid"], ["group"])).decode(iter(records), interpret, True)
    return [(*each[:4], list(each[4]), *each[5:]) for batch in batches for each in batch]


def test_each_node_keeps_its_own_fields_and_shares_a_meaning():
    rng, calls = random.Random(0), []
    nodes = [random_node(rng, number) for number in range(1000)]
    unknown = [rng.choice([b"", b"", b"\x78\x05"]) for _ in nodes]

    def interpret(content):
        calls.append(content)
        values = (content.attributes[name].value for name in ("is_cpu_op", "tid"))
        return content.type, *values, content.input_values * ("group" in content.input_values)

    records = [node.SerializeToString() + more for node, more in zip(nodes, unknown, strict=True)]
    for node, more, found in zip(nodes, unknown, decoded(records, interpret), strict=True):
        _, number, name, deps, controls, micros, foreign, meaning = found
        assert (number, name, micros) == (node.id, node.name, node.duration_micros)
        assert (list(deps), controls) == (list(node.data_deps), list(node.ctrl_deps))
        group = node.inputs.values * ("group" in node.inputs.values)
        assert meaning == (node.type, node.attr[1].bool_val, node.attr[2].int64_val, group)
        del node.attr[1]
        for field in ("id", "name", "type", "data_deps", "ctrl_deps", "duration_micros"):
            node.ClearField(field)
        assert foreign == node.SerializeToString() + more
    # Two types, two sides, two threads, and two groups or none.
    assert len(calls) == 24


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (b"\x30", "a record is not a Chakra node"),
        (b"\x42\x03\x0a\x01\xff", r"node 200 \(.*\): its attributes are damaged"),
        (b"\x4a\x02\x0a\x05", r"node 200 \(.*\): its attributes are damaged"),
        (b"\x52\x02\x0a\x05", r"node 200 \(.*\): its attributes are damaged"),
    ],
)
def test_damage_is_put_down_to_its_own_node(damage, message):
    rng = random.Random(0)
    records = [random_node(rng, number).SerializeToString() for number in range(300)]
    records[200] += damage
    with pytest.raises(TraceError, match=message):
        decoded(records)


def rank_nodes(rank):
    """The same program on every rank, with its own times and tensors."""
    program, own = random.Random(0), random.Random(rank)
    nodes = [random_node(program, number) for number in range(1, 400)]
    for node in nodes:
        node.start_time_micros = 0
        node.duration_micros = own.randrange(2 ** own.choice([0, 7, 8, 14, 15, 64]))
        node.inputs.values, node.outputs.values = f"[{own.random()}]", f"[{rank}]"
    return nodes


def meaning_of(content):
    values = (content.attributes[name].value for name in ("is_cpu_op", "tid"))
    return content.type, *values, content.input_shapes, "group" in content.input_values


CHANGES = {
    "none": lambda node: None,
    "another edge": lambda node: node.data_deps.append(7),
    "another thread": lambda node: setattr(node.attr[2], "int64_val", 9),
    "one more attribute": lambda node: node.attr.insert(0, chakra_pb2.Attribute(name="scope")),
    "a start": lambda node: setattr(node, "start_time_micros", 5),
    "a marker": lambda node: setattr(node.inputs, "values", "group 1"),
    "only shapes": lambda node: node.inputs.CopyFrom(chakra_pb2.IOInfo(shapes="[[2]]")),
    "no outputs": lambda node: node.ClearField("outputs"),
    "an unknown field": lambda node: node.inputs.MergeFromString(b"\x78\x05"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_rank_decodes_as_it_would_alone(change):
    first, second = rank_nodes(0), rank_nodes(1)
    CHANGES[change](next(node for node in second[200:] if node.type == chakra_pb2.COMPUTE))
    decoder = BatchDecoder(["tid"], ["group"])
    before = decoded([node.SerializeToString() for node in first], meaning_of, decoder)
    records = [node.SerializeToString() for node in second]
    after = decoded(records, meaning_of, decoder)
    assert after == decoded(records, meaning_of)
    # Edges that are the first rank's very own show that its pattern was used.
    assert all(a[3] is b[3] for a, b in zip(before[300:], after[300:], strict=True))
