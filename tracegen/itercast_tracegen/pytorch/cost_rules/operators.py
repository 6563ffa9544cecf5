"""Translates calls of torch operators into the cost rules that all exporters share."""

import functools
import math
from collections.abc import Callable
from typing import SupportsFloat

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from itercast_schemas.errors import ExportError
from itercast_schemas.nodes import Cost, OperatorKind
from itercast_tracegen import costs
from itercast_tracegen.pytorch import internals
from itercast_tracegen.pytorch.cost_rules.kinds import OVERWRITES, STREAMING_KINDS
from itercast_tracegen.pytorch.cost_rules.products import PRODUCT_RULES
from itercast_tracegen.pytorch.cost_rules.solvers import SOLVER_FLOPS
from itercast_tracegen.pytorch.internals import Op, sparse_values
from itercast_tracegen.pytorch.operators import Call, info_of, names
from itercast_tracegen.pytorch.precision import at_current_precision
from itercast_tracegen.pytorch.tensors import dtype_name, is_sparse, operands, total_bytes

_Rule = Callable[[Call, list[Tensor]], Cost]


def cost_of(call: Call, outputs: list[Tensor]) -> Cost:
    """`outputs` are the tensors that the call wrote. Its kind is OTHER if there is no rule."""
    name = call.info.name.removesuffix("_")
    if name in PRODUCT_RULES:
        return at_current_precision(PRODUCT_RULES[name](call, outputs, _moved_bytes(call, outputs)))
    if name in SOLVER_FLOPS:
        return _by_formula(call, outputs, SOLVER_FLOPS[name](call, outputs))
    if name in _RULES:
        return _RULES[name](call, outputs)
    if (flops := _registered_flops(call, outputs)) is None:
        return _streaming(call, outputs)
    if _kind_of(call.op) is not OperatorKind.OTHER:
        return replace(_streaming(call, outputs), flops=flops)
    return at_current_precision(_by_formula(call, outputs, flops))


def _registered_flops(call: Call, outputs: list[Tensor]) -> int | None:
    formula = flop_registry.get(call.op.overloadpacket)
    if formula is None:
        return None
    flops = formula(*call.args, **call.kwargs, out_val=internals.result_of(call.op, outputs))
    if not isinstance(flops, SupportsFloat) or not 0 <= float(flops) < 2**63:
        raise ExportError(
            f"the FLOP formula that is registered for {call.info.name} returned {flops!r:.60}. "
            "It must return a number from 0 to 2^63."
        )
    return round(float(flops))


def _moved_bytes(call: Call, outputs: list[Tensor]) -> int:
    read = {id(tensor): tensor for tensor in call.read()}
    if call.info.name in OVERWRITES or call.kwargs.get("out") is not None:
        for tensor in outputs:
            read.pop(id(tensor), None)
    return total_bytes(read.values()) + total_bytes(outputs)


@functools.cache
def _kind_of(op: Op) -> OperatorKind:
    name = info_of(op).name.removeprefix("_foreach_").removesuffix("_")
    if name in STREAMING_KINDS:
        return STREAMING_KINDS[name]
    # In-place and list variants often lack the tags of the operator that they are named after.
    family = getattr(torch.ops.aten, name, None) if op.namespace == "aten" else None
    variants = [getattr(family, overload) for overload in family.overloads()] if family else []
    for variant in (op, *variants):
        if torch.Tag.reduction in variant.tags:
            return OperatorKind.REDUCTION
        if torch.Tag.pointwise in variant.tags:
            return OperatorKind.ELEMENTWISE
    if name.startswith(("upsample_", "_upsample_")):
        return OperatorKind.ELEMENTWISE
    return OperatorKind.OTHER


def _streaming(call: Call, outputs: list[Tensor], kind: OperatorKind | None = None) -> Cost:
    tensors = [sparse_values(t) if is_sparse(t) else t for t in outputs + call.read()]
    largest = max(tensors, key=lambda tensor: (tensor.numel(), tensor.is_floating_point()))
    return costs.streaming(
        kind or _kind_of(call.op),
        largest.numel(),
        dtype_name(largest.dtype),
        _moved_bytes(call, outputs),
    )


def _by_formula(call: Call, outputs: list[Tensor], flops: float) -> Cost:
    """The factors decide the rate, and they are larger than any scale or bias."""
    tensors = call.inputs or outputs
    factor = max(tensors, key=lambda tensor: (tensor.is_floating_point(), tensor.numel()))
    return costs.counted(round(flops), dtype_name(factor.dtype), _moved_bytes(call, outputs))


def _fourier_transform(call: Call, outputs: list[Tensor]) -> Cost:
    """The usual count: 5 N log2 N for N complex points, and half of it for real ones."""
    signal = outputs[0] if call.info.name == "_fft_c2r" else call.args[0]
    points = math.prod(signal.shape[dim] for dim in call["dim"])
    flops = (5 if signal.is_complex() else 2.5) * signal.numel() * math.log2(points)
    return replace(_streaming(call, outputs, OperatorKind.REDUCTION), flops=round(flops))


def _distances(call: Call, outputs: list[Tensor]) -> Cost:
    """A difference, a power and a sum for each coordinate of each pair, on the vector units."""
    is_backward = call.info.name.endswith("_backward")
    pairs, points = call.args[:2] if is_backward else (outputs[0], call.args[0])
    flops = 3 * pairs.numel() * points.shape[-1]
    return replace(_streaming(call, outputs, OperatorKind.REDUCTION), flops=flops)


def _look_up(call: Call, outputs: list[Tensor], elements_read: int) -> Cost:
    table, *indices = call.inputs
    rows_bytes = elements_read * table.element_size()
    dtype = dtype_name(table.dtype)
    return costs.gather(rows_bytes, total_bytes(indices), total_bytes(outputs), dtype)


def _gather(call: Call, outputs: list[Tensor]) -> Cost:
    return _look_up(call, outputs, outputs[0].numel())


def _embedding_bag(call: Call, outputs: list[Tensor]) -> Cost:
    return _look_up(call, outputs[:1], call["indices"].numel() * call["weight"].shape[1])


def _picked_loss(call: Call, outputs: list[Tensor]) -> Cost:
    return _look_up(call, outputs, call["target"].numel())


def _picked_loss_backward(call: Call, outputs: list[Tensor]) -> Cost:
    """It takes the scores only for their shape."""
    moved_bytes = total_bytes([call["grad_output"], call["target"], *outputs])
    return costs.streaming(OperatorKind.GATHER, 0, dtype_name(outputs[0].dtype), moved_bytes)


def _scatter(call: Call, outputs: list[Tensor]) -> Cost:
    """In place, only the addressed elements are touched. Otherwise the rest is copied too."""
    target, *others = call.inputs
    if not call.info.written:
        return _streaming(call, outputs, OperatorKind.GATHER)
    addressed = max(tensor.numel() for tensor in others)
    if call["indices"] is not None:
        addressed = max(addressed, _elements_indexed(target, call["indices"]))
    elif call.info.name == "index_fill_":
        addressed *= target.numel() // max(target.shape[call["dim"]], 1)
    addressed_bytes = min(addressed, target.numel()) * target.element_size()
    dtype = dtype_name(target.dtype)
    return costs.gather(addressed_bytes, total_bytes(others), addressed_bytes, dtype)


def _elements_indexed(target: Tensor, indices: list[Tensor | None]) -> int:
    given = operands(indices)
    if any(index.dtype in (torch.bool, torch.uint8) for index in given):
        return target.numel()
    whole = [n for dim, n in enumerate(target.shape) if dim >= len(indices) or indices[dim] is None]
    return math.prod(whole) * math.prod(torch.broadcast_shapes(*(i.shape for i in given)))


_RULES: dict[str, _Rule] = {
    name: rule
    for text, rule in {
        "_fft_c2c _fft_r2c _fft_c2r": _fourier_transform,
        "_cdist_forward _cdist_backward _pdist_forward _pdist_backward": _distances,
        "embedding index _unsafe_index index_select gather take": _gather,
        "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
        "nll_loss_forward nll_loss2d_forward": _picked_loss,
        "nll_loss_backward nll_loss2d_backward": _picked_loss_backward,
        "index_put _index_put_impl _unsafe_index_put index_add index_copy index_fill": _scatter,
        "index_reduce scatter scatter_add scatter_reduce put embedding_renorm": _scatter,
    }.items()
    for name in names(text)
}
