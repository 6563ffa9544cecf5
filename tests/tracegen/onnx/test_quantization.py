"""Models that onnxruntime's quantizer wrote, and training with quantization in mind."""

import numpy as np
import pytest
from onnxruntime import quantization

from itercast_schemas.errors import ExportError
from tracegen.onnx.graphs import export, gradients, kernel_names, matrix_flops

MODEL = """g (float[2, 8] x) => (float[2, 8] y) {
    a = MatMul(x, w1) b = Add(a, bias) c = Sigmoid(b) d = MatMul(c, w2) y = Add(d, c)
}"""


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.rows = iter([{"x": np.ones((2, 8), np.float32)}])

    def get_next(self):
        return next(self.rows, None)


@pytest.mark.parametrize("kind", ["QOperator", "QDQ", "dynamic"])
def test_a_model_quantized_for_inference_is_refused(write, tmp_path, kind):
    source, path = write(MODEL, w1=(8, 8), w2=(8, 8), bias=(8,)), tmp_path / "small.onnx"
    if kind == "dynamic":
        quantization.quantize_dynamic(source, path)
    else:
        quantization.quantize_static(source, path, Samples(), quantization.QuantFormat[kind])
    with pytest.raises(ExportError, match=r"quantized for inference .* floating-point model"):
        export(path)


def test_rounding_to_integers_and_back_passes_the_gradient(write):
    text = """g (float[2, 4] x) => (y) {
        h = MatMul(x, w1)
        hq = QuantizeLinear(h, step) rounded = DequantizeLinear(hq, step)
        wq = QuantizeLinear(w2, step) w = DequantizeLinear(wq, step)
        y = MatMul(rounded, w)
    }"""
    trace = export(write(text, w1=(4, 4), w2=(4, 4), step=np.float32(0.1)))
    assert (gradients(trace), trace.warnings) == ({"w2": 64, "w1": 64}, ())
    assert matrix_flops(trace) == (2 * 64, 3 * 64)
    assert kernel_names(trace).count("FakeQuant") == 2
