"""What of a quantized model can be trained, and the refusal of the rest."""

import re
from collections.abc import Iterable

from itercast_schemas.errors import ExportError
from itercast_schemas.name_lists import some_of
from itercast_tracegen.onnx.cost_rules.operators import FAKE_QUANTIZE
from itercast_tracegen.onnx.program import Op

# ONNX's and onnxruntime's names, such as QLinearAdd, QGemm, MatMulInteger and DynamicQuantizeLSTM.
_QUANTIZED = re.compile(r"^Q[A-Z]|Integer|[Qq]uantize|NBits|Bnb4|FpQ4")
_WEIGHTS_ONLY = frozenset({"DequantizeLinear", "DequantizePacked", "MatMulNBits"})
_REMEDY = "Give itercast the floating-point model from which this one was made."


def is_quantized(op_type: str) -> bool:
    return _QUANTIZED.search(op_type.rpartition(".")[2]) is not None


def refusal(op_types: Iterable[str]) -> str:
    return (
        f"the model is quantized for inference ({some_of(op_types)}), and cannot be trained: "
        f"integer weights and results have no gradient. {_REMEDY}"
    )


def check_trainable(ops: list[Op], *, has_gradients: bool) -> list[str]:
    """Floating-point weights can be trained beside integer ones, as in QLoRA. Gives the warning."""
    # Small weights were dequantized ahead of time, so their operators are no longer in `ops`.
    makers = [value.producer for op in ops for value in op.operands if value.producer]
    types = [op.type for op in (*ops, *makers)]
    if not (quantized := list(filter(is_quantized, types))):
        return []
    rounds_activations = FAKE_QUANTIZE in types or not _WEIGHTS_ONLY.issuperset(quantized)
    if rounds_activations or not has_gradients:
        raise ExportError(refusal(quantized))
    return [
        "The model is quantized, so only its floating-point weights are trained. To train them "
        "all, give itercast the floating-point model."
    ]
