"""Element types, by the names that traces use."""

DTYPE_BITS = {
    "fp64": 64,
    "fp32": 32,
    "fp16": 16,
    "bf16": 16,
    "fp8": 8,
    "fp4": 4,
    "complex128": 128,
    "complex64": 64,
    "int64": 64,
    "int32": 32,
    "int16": 16,
    "int8": 8,
    "int4": 4,
    "uint64": 64,
    "uint32": 32,
    "uint16": 16,
    "uint8": 8,
    "uint4": 4,
    "bool": 8,
}
TRAINING_DTYPES = ("fp32", "fp16", "bf16")
# A matrix operator in plain "fp32" computes as torch does by default. These two say otherwise.
TF32 = "tf32"
"""The dtype of a product of fp32 matrices that may use TF32."""
FP32_WITHOUT_TF32 = "fp32-ieee"
"""The dtype of an fp32 convolution or recurrent cell that may not."""


def size_bytes(elements: int, dtype: str) -> int:
    return (elements * DTYPE_BITS[dtype] + 7) // 8
