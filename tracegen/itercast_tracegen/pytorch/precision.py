"""torch's TF32 switches, which are read as each kernel runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from msgspec.structs import replace

from itercast_schemas.dtypes import FP32_WITHOUT_TF32, TF32
from itercast_schemas.nodes import Cost, OperatorKind

_BACKENDS: Any = torch.backends
# Parents first, since a switch that is not set reads as its parent does.
_SWITCHES = (
    *(_BACKENDS, _BACKENDS.cudnn, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn),
    *(_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul),
)
_CUDNN = {
    OperatorKind.CONVOLUTION: _BACKENDS.cudnn.conv,
    OperatorKind.RECURRENT: _BACKENDS.cudnn.rnn,
}


def at_current_precision(cost: Cost) -> Cost:
    """Fused attention has kernels of its own, which no switch reaches."""
    if cost.dtype != "fp32":
        return cost
    if cost.kind is OperatorKind.MATMUL and _may_use_tf32(cost.kind):
        return replace(cost, dtype=TF32)
    if cost.kind in _CUDNN and not _may_use_tf32(cost.kind):
        return replace(cost, dtype=FP32_WITHOUT_TF32)
    return cost


def has_default_precision() -> bool:
    return not _may_use_tf32(OperatorKind.MATMUL) and all(map(_may_use_tf32, _CUDNN))


@contextmanager
def keeping_precision() -> Iterator[None]:
    """Restores both of torch's interfaces: the older one raises if they disagree."""
    before = [switch.fp32_precision for switch in _SWITCHES]
    older, has_cudnn = None, _BACKENDS.cudnn.enabled
    with suppress(RuntimeError):
        older = torch.get_float32_matmul_precision(), _BACKENDS.cudnn.allow_tf32
    try:
        yield
    finally:
        if _BACKENDS.cudnn.enabled != has_cudnn:
            _BACKENDS.cudnn.enabled = has_cudnn
        if older and before != [switch.fp32_precision for switch in _SWITCHES]:
            torch.set_float32_matmul_precision(older[0])
            _BACKENDS.cudnn.allow_tf32 = older[1]
        for switch, value in zip(_SWITCHES, before, strict=True):
            if switch.fp32_precision != value:
                switch.fp32_precision = value


def _may_use_tf32(kind: OperatorKind) -> bool:
    # Without cuDNN, convolutions and recurrent cells are made of matrix products.
    switch = _CUDNN[kind] if kind in _CUDNN and _BACKENDS.cudnn.enabled else _BACKENDS.cuda.matmul
    return switch.fp32_precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
