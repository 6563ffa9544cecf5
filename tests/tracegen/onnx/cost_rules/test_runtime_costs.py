"""The costs of onnxruntime's operators, counted from their operands. All are fp32."""

import math

import numpy as np
import pytest

from itercast_schemas.nodes import OperatorKind
from tracegen.onnx.graphs import (
    assert_shapes_equal_onnxruntimes,
    export,
    gradients,
    kernel_names,
    kernels,
    matrix_flops,
)

SHAPE = (2, 6, 32)
SIZE = math.prod(SHAPE)


def after_scaling(body, shape=SHAPE):
    """The scale is trained, so a gradient must pass through `body`."""
    return f"g (float{list(shape)} x) => (y) {{ h = Mul(x, weight) y = {body} }}"


def test_a_quantized_product_passes_the_gradient_on_and_trains_its_bias(write):
    body = "com.microsoft.MatMulNBits<K = 32, N = 512, bits = 4, block_size = 16>"
    path = write(
        after_scaling(f'{body}(h, packed, scales, "", "", b)'),
        weight=(32,),
        packed=np.ones((512, 2, 8), np.uint8),
        scales=(512, 2),
        b=(512,),
    )
    trace = export(path)
    assert matrix_flops(trace) == (2 * 12 * 32 * 512, 2 * 12 * 32 * 512)
    assert gradients(trace) == {"b": 4 * 512, "weight": 4 * 32}
    # Half a byte for each weight.
    moved = 4 * (SIZE + 512 * 2 + 512 + 12 * 512) + 32 * 512 // 2
    assert kernels(trace, "forward")[1].cost.moved_bytes == moved
    assert ["quantized" in warning for warning in trace.warnings] == [True]
    assert_shapes_equal_onnxruntimes(path)


def test_a_product_with_its_activation(write):
    body = 'com.microsoft.FusedGemm<activation = "Relu", transA = 1, transB = 1>(h, w, b)'
    path = write(after_scaling(body, (7, 3)), weight=(3,), w=(5, 7), b=(5,))
    trace = export(path)
    assert kernel_names(trace) == ["Mul", "Gemm", "Activation"]
    assert matrix_flops(trace) == (2 * 3 * 5 * 7, 4 * 3 * 5 * 7)
    assert (gradients(trace), trace.warnings) == ({"b": 20, "w": 140, "weight": 12}, ())
    assert_shapes_equal_onnxruntimes(path)


@pytest.mark.parametrize(
    "body",
    [
        "com.microsoft.RotaryEmbedding<num_heads = 4>(h, places, cos, sin)",
        "RotaryEmbedding<num_heads = 4>(h, cos, sin, places)",
    ],
)
def test_rotary_tables_are_read_and_not_trained(write, body):
    tables = {"cos": (6, 4), "sin": (6, 4), "places": np.tile(np.arange(6), (2, 1))}
    path = write(after_scaling(body), opset=23, weight=(32,), **tables)
    trace = export(path)
    cost = kernels(trace, "forward")[1].cost
    assert (cost.kind, cost.moved_bytes) == (OperatorKind.ELEMENTWISE, 4 * (2 * SIZE + 2 * 6 * 4))
    assert kernel_names(trace, "backward") == ["RotaryEmbeddingGrad", "MulGrad"]
    assert (gradients(trace), trace.warnings) == ({"weight": 4 * 32}, ())
    assert_shapes_equal_onnxruntimes(path)


# onnxruntime has these only for GPUs. The shapes are those that its operator schemas describe.
# Each row ends with the elements that forward and backward read and write.
@pytest.mark.parametrize(
    ("body", "x", "y", "kind", "forward", "backward"),
    [
        (
            "GroupNorm<groups = 4, activation = 0>(h, gamma, bias)",
            (2, 2, 3, 32),
            (2, 2, 3, 32),
            OperatorKind.NORMALIZATION,
            2 * SIZE + 2 * 32,
            3 * SIZE + 4 * 32,
        ),
        (
            "BiasSplitGelu(h, bias)",
            SHAPE,
            (2, 6, 16),
            OperatorKind.ELEMENTWISE,
            SIZE + 32 + SIZE // 2,
            SIZE // 2 + 2 * (SIZE + 32),
        ),
        ("BiasAdd(h, bias, x)", SHAPE, SHAPE, OperatorKind.ELEMENTWISE, 3 * SIZE + 32, SIZE + 32),
        (
            "BiasSoftmax<axis = 2, is_inner_broadcast = 0>(h, bias)",
            SHAPE,
            SHAPE,
            OperatorKind.NORMALIZATION,
            2 * SIZE + 32,
            3 * SIZE + 32,
        ),
    ],
)
def test_operators_that_the_cpu_provider_lacks(write, body, x, y, kind, forward, backward):
    vectors = {name: (32,) for name in ("weight", "gamma", "bias") if name in f"weight {body}"}
    trace = export(write(after_scaling(f"com.microsoft.{body}", x), **vectors))
    node = kernels(trace, "forward")[1]
    assert (node.output_shapes, node.cost.kind, node.cost.moved_bytes) == ((y,), kind, 4 * forward)
    steps = [step for step in kernels(trace, "backward") if step.origin == node.id]
    assert [step.cost.moved_bytes for step in steps] == [4 * backward]
    assert (gradients(trace), trace.warnings) == (dict.fromkeys(vectors, 4 * 32), ())
