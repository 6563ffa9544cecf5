"""Every standard operator that multiplies has a cost, and the rarer ones have the right one."""

import functools
import itertools
import math
import random

import numpy as np
import onnx
import pytest

from itercast_tracegen.onnx.cost_rules.operators import has_rule
from itercast_tracegen.onnx.forward_graph import shape_pass
from tracegen.onnx.graphs import export, gradients, kernel_names, kernels, matrix_flops

# They handle text, look up or compare values, or belong to a training step that is in the file.
NO_PRODUCTS = """StringConcat StringNormalizer StringSplit RegexFullMatch ImageDecoder Constant
    Optional OptionalGetElement OptionalHasElement ArrayFeatureExtractor Binarizer CastMap
    CategoryMapper DictVectorizer FeatureVectorizer Imputer LabelEncoder OneHotEncoder ZipMap
    TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor Adagrad Adam Gradient Momentum"""


def test_every_operator_that_multiplies_has_a_rule():
    without = {
        schema.name
        for schema in onnx.defs.get_all_schemas()
        if not has_rule(f"{schema.domain}.{schema.name}".lstrip("."))
        and schema.name not in shape_pass._LOWERINGS
        and (schema.domain, schema.name) not in shape_pass._DEFINED_AS_FUNCTIONS
    }
    assert without - set(NO_PRODUCTS.split()) == set()


def after_scaling(write, shape, body, opset=22, **weights):
    text = f"g (float{list(shape)} x) => (y) {{ h = Mul(x, weight) {body} }}"
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"needs an onnx with operator set {opset}")
    return export(write(text, opset=opset, weight=(1,), **weights))


@pytest.mark.parametrize(
    ("shape", "body", "weights", "multiply_adds", "backward_passes"),
    [
        (
            (2, 4, 7, 7),
            "y = DeformConv<group = 2>(h, w, offset_weight, b)",
            {"w": (6, 2, 3, 3), "offset_weight": (2, 18, 5, 5), "b": (6,)},
            2 * 25 * 6 * 2 * 9,
            2,
        ),
        ((2, 4, 7), "y, s = CausalConvWithState(h, w, b)", {"w": (4, 1, 3), "b": (4,)}, 168, 2),
        (
            (5, 4),
            "y = GroupedMatMul(h, w, choices, b)",
            {"w": (3, 4, 6), "choices": np.zeros((5, 2), np.int64), "b": (3, 6)},
            5 * 2 * 4 * 6,
            2,
        ),
        (
            (2, 7, 12),
            "y, s = LinearAttention"
            '<q_num_heads = 3, kv_num_heads = 3, update_rule = "linear">(h, h, h)',
            {},
            # An outer product into the state, and a product with it, for each token and head.
            2 * 7 * 3 * (16 + 16),
            2,
        ),
        ((2, 2, 3), "y = AffineGrid(h, size)", {"size": np.array([2, 1, 5, 7])}, 2 * 35 * 6, 1),
    ],
    ids=["deformable", "causal", "grouped", "linear attention", "grid"],
)
def test_rarer_products(write, shape, body, weights, multiply_adds, backward_passes):
    opset = 22 if "Deform" in body or "Affine" in body else 29
    trace = after_scaling(write, shape, body, opset, **weights)
    assert matrix_flops(trace) == (2 * multiply_adds, 2 * backward_passes * multiply_adds)
    trained = {name for name, given in weights.items() if isinstance(given, tuple)}
    assert (set(gradients(trace)), trace.warnings) == ({"weight", *trained}, ())


@pytest.mark.parametrize(
    ("shape", "body", "opset", "flops"),
    [
        ((3, 64, 2), "y = DFT(h)", 20, 3 * 5 * 64 * 6),
        ((3, 64, 4, 1), "y = DFT<onesided = 1>(h)", 17, 12 * 5 * 64 * 6 // 2),
        ((3, 48, 1), 'y = STFT(h, hop, "", hop)', 17, 3 * 3 * 5 * 16 * 4 // 2),
        ((5, 6, 6), "y = Det(h)", 22, 5 * 2 * 6**3 // 3),
    ],
)
def test_transforms_and_determinants(write, shape, body, opset, flops):
    trace = after_scaling(write, shape, body, opset, hop=np.int64(16))
    assert (kernels(trace, "forward")[1].cost.flops, trace.warnings) == (flops, ())


def test_flexible_attention_and_linear_models(write):
    text = """g (float[2, 3, 5, 4] x) => (y, float[30, 2] z) {
        h = MatMul(x, w)
        y = ai.onnx.preview.FlexAttention(h, h, h)
        rows = Flatten<axis = 3>(h)
        z = ai.onnx.ml.LinearRegressor
            <targets = 2, coefficients = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]>(rows)
    }"""
    if not onnx.defs.has("FlexAttention", "ai.onnx.preview"):
        pytest.skip("needs an onnx with FlexAttention")
    model = onnx.load(write(text, opset=26, w=(4, 4)))
    for domain in ("ai.onnx.preview", "ai.onnx.ml"):
        model.opset_import.add(domain=domain, version=1)
    trace = export(write(model))
    assert matrix_flops(trace)[0] == 2 * 30 * 4 * (4 + 2 * 5 + 2)
    assert "Attention" in kernel_names(trace)


def einsum(write, terms, output, sizes):
    shapes = [tuple(sizes[index] for index in term) for term in terms]
    weights = {f"w{n}": shape for n, shape in enumerate(shapes[1:])}
    body = f'y = Einsum<equation = "{",".join(terms)}->{output}">(h, {", ".join(weights)})'
    trace = after_scaling(write, shapes[0], body, **weights)
    assert set(gradients(trace)) == {"weight", *weights}
    return trace


def fewest_multiplications(terms, output, sizes):
    """Tries every order."""
    options = []
    for a, b in itertools.combinations(range(len(terms)), 2):
        both, rest = {*terms[a], *terms[b]}, [t for n, t in enumerate(terms) if n not in (a, b)]
        left = both & set(output).union(*rest)
        cost = math.prod(sizes[index] for index in both)
        options.append(cost + fewest_multiplications([*rest, left], output, sizes))
    return min(options, default=0)


@pytest.mark.parametrize("seed", range(12))
def test_einsum_takes_the_cheapest_order_of_pairs(write, seed):
    draw = random.Random(seed)
    sizes = {index: draw.randint(2, 9) for index in "abcdef"}
    terms = ["".join(draw.sample("abcdef", draw.randint(1, 3))) for _ in range(draw.randint(3, 5))]
    output = "".join(index for index in sizes if "".join(terms).count(index) == 1)
    products = [n.cost for n in kernels(einsum(write, terms, output, sizes), "forward")]
    products = products[1 : len(terms)]
    multiplications = sum(math.prod(cost.gemm) if cost.gemm else cost.flops for cost in products)
    assert multiplications == fewest_multiplications(terms, output, sizes)


def test_einsum_orders_a_long_chain_as_the_textbook_does(write):
    letters, draw = "abcdefghijklmnopqrstu", random.Random(0)
    widths = [draw.randint(2, 40) for _ in letters]

    @functools.cache
    def chain(first, last):
        splits = range(first + 1, last)
        ends = widths[first] * widths[last]
        return min((chain(first, k) + chain(k, last) + ends * widths[k] for k in splits), default=0)

    terms = [a + b for a, b in itertools.pairwise(letters)]
    trace = einsum(write, terms, "au", dict(zip(letters, widths, strict=True)))
    assert matrix_flops(trace) == (2 * chain(0, 20), 4 * chain(0, 20))
