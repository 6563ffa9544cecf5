"""Infers the form of an operator's results, once for each distinct call."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from itercast_tracegen.pytorch.internals import Fakes
from itercast_tracegen.pytorch.operators import Call, names
from itercast_tracegen.pytorch.tensors import TensorSpec, is_sparse, map_tensors

CTC_LOSS_FROM_LISTS = torch.ops.aten._ctc_loss.default
_PRODUCTS = names("mm addmm bmm baddbmm mv addmv convolution")


class Operand(NamedTuple):
    """A result that is the call's own input at `position`, in the form that the call leaves it."""

    position: int
    spec: TensorSpec


class ShapeInference:
    """Works on copies of the operands, so that torch's caches never keep a traced tensor alive."""

    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._known: dict[Hashable, Any] = {}

    def results(self, call: Call) -> Any:
        """The call's result, with a TensorSpec or an Operand in the place of each tensor."""
        key = (
            call.op,
            _key(call.args),
            _key(tuple(call.kwargs.items())),
            torch.get_default_dtype(),
        )
        if key not in self._known:
            self._known[key] = self._infer(call)
        return self._known[key]

    def _infer(self, call: Call) -> Any:
        if call.info.name == "_grouped_mm":
            return _grouped_product(call)
        if call.info.name in _PRODUCTS:
            _check_one_dtype(call)
        if call.op is CTC_LOSS_FROM_LISTS:
            return _ctc_loss(call)
        if call.info.name == "_ctc_loss_backward":
            return TensorSpec.dense(call["log_probs"].shape, call["log_probs"].dtype)
        args, kwargs = map_tensors((call.args, call.kwargs), self._stand_in)
        copies = Call(call.op, args, kwargs).inputs
        positions = {id(tensor): position for position, tensor in enumerate(copies)}

        def describe(result: Tensor) -> TensorSpec | Operand:
            if call.info.written and id(result) in positions:
                return Operand(positions[id(result)], TensorSpec.of(result))
            return TensorSpec.of(result)

        return map_tensors(self._fakes.infer(call.op, args, kwargs), describe)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        return self._fakes.from_meta(_dense_spec(tensor).empty("meta"))


def _dense_spec(tensor: Tensor) -> TensorSpec:
    return (
        TensorSpec.dense(tensor.shape, tensor.dtype) if is_sparse(tensor) else TensorSpec.of(tensor)
    )


def _key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return _dense_spec(value)
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    # 1, 1.0 and True are equal, and promote differently.
    return value.__class__.__name__, value


def _grouped_product(call: Call) -> TensorSpec:
    """torch's own rule accepts only what its Hopper kernel does: aligned bf16 operands."""
    left, right = call.args[:2]
    shape: tuple[int, ...] = (left.shape[-2], right.shape[-1])
    if left.dim() == right.dim():
        shape = (len(left) if left.dim() == 3 else len(call["offs"]), *shape)
    if left.shape[-1] != right.shape[-2]:
        raise RuntimeError(f"grouped_mm cannot multiply {list(left.shape)} by {list(right.shape)}")
    return TensorSpec.dense(shape, call["out_dtype"] or left.dtype)


def _ctc_loss(call: Call) -> tuple[TensorSpec, TensorSpec]:
    """The losses, and a table of each time step against each label and the blanks around them."""
    (steps, batch, _), dtype = call["log_probs"].shape, call["log_probs"].dtype
    table = (batch, steps, 2 * max(call["target_lengths"]) + 1)
    return TensorSpec.dense((batch,), dtype), TensorSpec.dense(table, dtype)


def _check_one_dtype(call: Call) -> None:
    """Real kernels insist on this, and torch's shape rules do not."""
    dtypes = list(dict.fromkeys(str(tensor.dtype) for tensor in call.inputs))
    if len(dtypes) > 1:
        raise RuntimeError(
            f"{call.info.name} mixes {' and '.join(dtypes)}. Cast an operand, or use --autocast"
        )
