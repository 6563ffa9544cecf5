"""Which values of a forward graph need a gradient."""

from collections.abc import Iterable

from itercast_tracegen.onnx.cost_rules.operators import kernels_of
from itercast_tracegen.onnx.program import Op, Value


def _differentiable_inputs(op: Op) -> list[Value]:
    return [value for step in kernels_of(op).backward for value in step.targets if value.is_float]


def reached_from(losses: Iterable[Value], ops: list[Op]) -> set[Value]:
    """The values that a gradient of `losses` can reach."""
    reached = set(losses)
    for op in reversed(ops):
        if not reached.isdisjoint(op.results):
            reached.update(_differentiable_inputs(op))
    return reached


def spread_from_parameters(ops: list[Op]) -> None:
    """What is computed from a weight is not constant, and needs a gradient if the weight does."""
    for op in ops:
        varies = any(value.data is None for value in op.operands)
        trains = any(value.requires_grad for value in _differentiable_inputs(op))
        for result in op.results:
            result.requires_grad = trains and result.is_float
            if varies:
                result.data = None
