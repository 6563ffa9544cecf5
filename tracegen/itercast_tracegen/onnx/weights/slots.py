"""The places in which operators take weights."""

from dataclasses import dataclass

from itercast_tracegen.onnx.program import Op

_ADDING = frozenset({"Add", "Sum", "BiasAdd", "BiasGelu", "FastGelu", "BiasSplitGelu"})
_MATRIX_SLOTS = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum"), (0, 1)),
    **dict.fromkeys(("Conv", "ConvTranspose", "DeformConv", "CausalConvWithState"), (1,)),
    "GroupedMatMul": (1,),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2)),
    "Gather": (0,),
}
_VECTOR_SLOTS = {
    **dict.fromkeys(("MatMul", "Gemm", "Conv", "ConvTranspose", "CausalConvWithState"), (2,)),
    **dict.fromkeys(("DeformConv", "GroupedMatMul"), (3,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (3, 7)),
    **dict.fromkeys(("PRelu", "BiasGelu", "FastGelu", "BiasAdd", "BiasSplitGelu"), (1,)),
    "GroupNorm": (1, 2),
    "MatMulNBits": (5,),
}


@dataclass(frozen=True)
class Use:
    op: Op
    slot: int

    @property
    def is_matrix(self) -> bool:
        return self.slot in _MATRIX_SLOTS.get(self.op.type, ())

    @property
    def is_weight(self) -> bool:
        slots = (1, 2) if "Normalization" in self.op.type else _VECTOR_SLOTS.get(self.op.type, ())
        return self.is_matrix or self.slot in slots

    @property
    def is_bias(self) -> bool:
        return not self.is_matrix and (self.slot > 1 or self.op.type in _ADDING)
