"""A model that unrolls to too much is refused from its counts, and one that does not is built."""

import numpy as np
import pytest

from itercast_schemas.errors import ExportError
from itercast_tracegen.onnx.forward_graph.shape_pass import ShapePass
from tracegen.onnx.graphs import export, kernel_names


@pytest.fixture(autouse=True)
def builds_little(monkeypatch):
    append = ShapePass.append

    def limited(self, op):
        assert len(self.ops) < 500
        append(self, op)

    monkeypatch.setattr(ShapePass, "append", limited)


def loops(depth, condition="Identity(go{n})", count="n"):
    """Each is the body of the next. The innermost takes h0 and gives out0."""
    body = "out0 = MatMul(h0, w)"
    for n in range(depth):
        body = f"""out{n + 1} = Loop({count}, yes, h{n + 1}) <body = b{n} (int64 i{n}, bool go{n},
            float[2, 4] h{n}) => (bool again{n}, float[2, 4] out{n}) {{
                below{n} = Less(i{n}, n)
                total{n} = ReduceSum<keepdims = 0>(h{n})
                again{n} = {condition.format(n=n)}
                {body}
            }}>"""
    return f"g (float[2, 4] h{depth}) => (out{depth}) {{ {body} }}"


def looped(write, text, rounds):
    return export(write(text, w=(4, 4), n=np.int64(rounds), yes=np.bool_(True), huge=2**62))


@pytest.mark.parametrize(
    ("text", "rounds"),
    [
        (loops(2), 2000),
        (loops(21), 2),
        (loops(2, "IsNaN(total{n})"), 2000),
        (loops(2, "Identity(below{n})", '""'), 2000),
        (loops(2, "And(go{n}, below{n})", "huge"), 2000),
    ],
    ids=["counted", "deep", "data decide", "counter", "joined conditions"],
)
def test_nested_loops(write, text, rounds):
    with pytest.raises(ExportError, match="more than 1,000,000 operators"):
        looped(write, text, rounds)


@pytest.mark.parametrize("text", [loops(1), loops(1, count='""'), loops(1, "Less(i0, n)", '""')])
def test_one_endless_loop(write, text):
    with pytest.raises(ExportError, match="within 100,000 rounds"):
        looped(write, text, 10**9)


def test_a_huge_count_that_a_condition_cuts_short_is_built(write):
    trace = looped(write, loops(2, "Identity(below{n})", "huge"), 4)
    assert kernel_names(trace) == ["MatMul"] * 25


@pytest.mark.parametrize("steps", [[10**9, 1], [1500, 1500]])
def test_nested_scans(write, steps):
    text = f"""g (float{[*steps, 4]} x) => (y) {{
        y = Scan<num_scan_inputs = 1, body = outer (rows) => (all) {{
            all = Scan<num_scan_inputs = 1, body = inner (r) => (z) {{ z = MatMul(r, w) }}>(rows)
        }}>(x)
    }}"""
    with pytest.raises(ExportError, match="more than 1,000,000 operators"):
        export(write(text, w=(4, 4)))


def test_a_split_into_too_many_parts(write):
    text = """g (float[1000000000] x) => (y) {
        h = Mul(x, weight) parts = SplitToSequence(h) y = ConcatFromSequence<axis = 0>(parts)
    }"""
    with pytest.raises(ExportError, match="more than 1,000,000 operators"):
        export(write(text, weight=(1,)))


def doubling(levels):
    head = '<domain: "local", opset_import: ["" : 20, "local" : 1]>'
    functions = "".join(
        f"{head} F{n + 1} (x, w) => (y) {{ h = local.F{n}(x, w) y = local.F{n}(h, w) }}"
        for n in range(levels)
    )
    return f"""g (float[2, 4] x) => (y) {{ y = local.F{levels}(x, w) }}
        {head} F0 (x, w) => (y) {{ y = MatMul(x, w) }} {functions}"""


def test_functions_that_double_at_each_level(write):
    assert kernel_names(export(write(doubling(5), w=(4, 4)))) == ["MatMul"] * 32
    with pytest.raises(ExportError, match="more than 1,000,000 operators"):
        export(write(doubling(40), w=(4, 4)))
