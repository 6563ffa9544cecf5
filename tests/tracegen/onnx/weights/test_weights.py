"""Which stored tensors are parameters."""

import numpy as np
import pytest

from tracegen.onnx.graphs import export, gradients, parse


def test_statistics_scalars_and_masks_are_not_parameters(write):
    text = """g (float[2, 3, 4, 4] x) => (y) {
        n = BatchNormalization(x, s, b, m, v)
        scaled = Mul(n, half)
        hidden = Add(scaled, future)
        y = Mul(hidden, past)
    }"""
    lower = np.tril(np.ones((4, 4), np.float32))
    vectors = dict.fromkeys("sbmv", (3,))
    trace = export(
        write(text, **vectors, half=np.float32(0.5), future=(1 - lower) * -1e9, past=lower)
    )
    assert gradients(trace) == {"s": 12, "b": 12}
    assert trace.warnings == ()


def test_generated_weights_are_parameters_and_generated_masks_are_not(write):
    text = """g (float[2, 4] x) => (y) {
        w = ConstantOfShape(size)
        h = MatMul(x, w)
        like = Shape(h)
        zeros = ConstantOfShape(like)
        y = Add(h, zeros)
    }"""
    trace = export(write(text, size=np.array([4, 6])))
    assert gradients(trace) == {"w": 96}
    assert trace.warnings == ()


def test_the_bias_of_a_single_output_is_a_parameter(write):
    text = "g (float[2, 4] x) => (y) { h = MatMul(x, w) y = Add(h, b) }"
    assert gradients(export(write(text, w=(4, 1), b=(1,)))) == {"b": 4, "w": 16}


def test_a_doubtful_tensor_is_trained_and_named_until_it_is_frozen(write):
    text = "g (float[2, 3, 4] x) => (y) { h = Add(x, sinusoids) y = MatMul(h, w) }"
    path = write(text, sinusoids=(3, 4), w=(4, 4))
    assert set(gradients(export(path))) == {"sinusoids", "w"}
    assert "sinusoids. Use --freeze" in export(path).warnings[0]
    assert export(path, freeze=("sin*",)).warnings == ()


@pytest.mark.parametrize(
    ("body", "shape", "is_doubted"),
    [
        ("y = MatMul(t, h)", (4, 4), True),
        ("y = Mul(h, t)", (4,), True),
        ("r = Relu(h) y = Add(r, t)", (4,), True),
        ("y = MatMul(h, t)", (4, 4), False),
        ("y = Add(h, t)", (4,), False),
        ("n = LpNormalization(h) y = Mul(n, t)", (4,), False),
    ],
)
def test_only_a_layers_place_vouches_for_a_tensor(write, body, shape, is_doubted):
    text = f"g (float[4, 4] x) => (y) {{ h = MatMul(x, w) {body} }}"
    trace = export(write(text, w=(4, 4), t=shape))
    assert set(gradients(trace)) == {"w", "t"}
    assert ["does not say so: t." in warning for warning in trace.warnings] == [True] * is_doubted


def listing(model, parameters, **folded_from):
    """With the records that torch's current exporter leaves."""
    lines = "".join(f"p_{name}: PARAMETER target='{name}'\n" for name in parameters)
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value=lines
    )
    for name, sources in folded_from.items():
        info = model.graph.value_info.add(name=name)
        info.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=repr(sources))
    return model


@pytest.mark.parametrize(
    ("records", "sign"),
    [
        ({"val_0": ["w"], "val_1": ["w"]}, "folded the parameters w into"),
        ({"val_0": ["w", "slice_1"], "val_1": ["buffer"]}, "folded the parameters w into"),
        ({}, "holds 2 weights for the model's 1"),
    ],
    ids=["unequal pieces", "a part", "no records"],
)
def test_folded_tensors_that_are_no_copies_of_a_parameter_are_warned_of(write, records, sign):
    text = "g (float[2, 4] x) => (y) { h = MatMul(x, val_0) y = MatMul(h, val_1) }"
    model = listing(parse(text, val_0=(4, 4), val_1=(4, 4)), ["w"], **records)
    assert any(sign in warning for warning in export(write(model)).warnings)


def test_zeros_that_took_only_a_parameters_shape_are_not_trained(write):
    text = "g (float[2, 4] x) => (y) { y = Gemm(x, w, val_0) }"
    model = parse(text, w=(4, 4), val_0=np.zeros(4, np.float32))
    trace = export(write(listing(model, ["w"], val_0=["w", "val_9"])))
    assert (gradients(trace), trace.warnings) == ({"w": 64}, ())


def test_constant_nodes_are_weights_only_in_a_file_without_others(write):
    constant = "c = Constant<value = float[2, 2] {1, 2, 3, 4}>()"
    alone = export(write(f"g (float[3, 2] x) => (y) {{ {constant} y = MatMul(x, c) }}"))
    assert gradients(alone) == {"c": 16}
    text = f"g (float[3, 2] x) => (y) {{ {constant} h = MatMul(x, w) y = MatMul(h, c) }}"
    beside = export(write(text, w=(2, 2)))
    assert gradients(beside) == {"w": 16}
    assert "taken for fixed: c" in beside.warnings[0]


def test_anonymous_weights_are_named_after_their_layer(write):
    model = parse(
        'g (float[2, 4] x) => (y) { y = MatMul(x, "onnx::MatMul_7") }', **{"onnx::MatMul_7": (4, 4)}
    )
    model.graph.node[0].name = "/stage/stage.0/dense/MatMul"
    trace = export(write(model))
    assert list(gradients(trace)) == ["stage.0.dense.weight"]
    assert trace.graphs[0].nodes[0].layer == "stage.0.dense"


def test_a_bias_that_two_layers_use_is_suspected(write):
    model = parse(
        "g (float[2, 4] x) => (y) { h = Gemm(x, w1, b) y = Gemm(h, w2, b) }",
        w1=(4, 4),
        w2=(4, 4),
        b=(4,),
    )
    assert "Several layers use each of b" in export(write(model)).warnings[0]


def test_quantized_weights_are_not_trained(write):
    text = """g (float[2, 4] x) => (y) {
        h = MatMul(x, w)
        fixed = DequantizeLinear(packed, step)
        y = MatMul(h, fixed)
    }"""
    trace = export(write(text, w=(4, 4), packed=np.ones((4, 4), np.int8), step=np.float32(0.1)))
    assert list(gradients(trace)) == ["w"]
    assert "quantized" in trace.warnings[0]
