"""Sequences of tensors. Their lengths are static, so they dissolve into their members."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from itercast_schemas.errors import ExportError
from itercast_schemas.nodes import Shape
from itercast_tracegen.onnx.forward_graph.scope import Call, check_operators
from itercast_tracegen.onnx.program import Binding, Value


def known_integers(name: str, content: int | Shape) -> Value:
    data = np.array(content, np.int64)
    return Value(name, data.shape, TensorProto.INT64, data=data)


def unbind(call: Call, whole: Value, axis: int) -> tuple[Value, ...]:
    """The slices of `whole` along `axis`, without that axis."""
    axis %= len(whole.shape)
    check_operators(whole.shape[axis])
    shape = whole.shape[:axis] + whole.shape[axis + 1 :]
    parts = tuple(whole.like(shape) for _ in range(whole.shape[axis]))
    call.emit("Split", [whole], *parts)
    return parts


def stack(call: Call, parts: Sequence[Value], axis: int) -> Value:
    shapes = {part.shape for part in parts}
    if len(shapes) != 1:
        raise ExportError(f"it stacks tensors of the shapes {sorted(shapes)}; one is needed.")
    shape = shapes.pop()
    axis %= len(shape) + 1
    return call.emit("Concat", parts, parts[0].like((*shape[:axis], len(parts), *shape[axis:])))


def _resized(value: Value, axis: int, size: int) -> Value:
    shape = list(value.shape)
    shape[axis] = size
    return value.like(tuple(shape))


def members(call: Call) -> list[Value]:
    if not isinstance(sequence := call.inputs[0], tuple):
        raise ExportError("its first input must be a sequence.")
    return list(sequence)


def _position(call: Call, index: int, default: int) -> int:
    if (position := call.optional(index)) is None:
        return default
    if position.data is None:
        raise ExportError("the position in the sequence depends on the model's inputs.")
    return int(position.data.item())


def _split(call: Call) -> list[Binding]:
    whole, sizes, axis = call.tensor(0), call.optional(1), call.attributes.get("axis", 0)
    if sizes is None and not call.attributes.get("keepdims", 1):
        return [unbind(call, whole, axis)]
    given = np.array(1) if sizes is None else sizes.data
    if given is None:
        raise ExportError("the sizes of the parts depend on the model's inputs.")
    total, lengths = whole.shape[axis], given.tolist()
    if given.ndim == 0:
        check_operators(total // lengths)
        lengths = [min(lengths, total - start) for start in range(0, total, lengths)]
    if sum(lengths) != total:
        raise ExportError(f"the parts {lengths} do not add up to {total}.")
    parts = tuple(_resized(whole, axis, length) for length in lengths)
    call.emit("Split", [whole], *parts)
    return [parts]


def _concatenate(call: Call) -> list[Binding]:
    parts, axis = members(call), call.attribute("axis")
    if call.attributes.get("new_axis", 0):
        return [stack(call, parts, axis)]
    whole = _resized(parts[0], axis, sum(part.shape[axis] for part in parts))
    return [call.emit("Concat", parts, whole)]


def _insert(call: Call) -> list[Binding]:
    parts = members(call)
    parts.insert(_position(call, 2, len(parts)), call.tensor(1))
    return [tuple(parts)]


def _erase(call: Call) -> list[Binding]:
    parts = members(call)
    del parts[_position(call, 1, -1)]
    return [tuple(parts)]


def _at(call: Call) -> list[Binding]:
    return [members(call)[_position(call, 1, 0)]]


def _construct(call: Call) -> list[Binding]:
    return [tuple(call.tensor(index) for index in range(len(call.inputs)))]


def _length(call: Call) -> list[Binding]:
    return [known_integers(call.node.output[0], len(members(call)))]


LOWERINGS = {
    "SplitToSequence": _split,
    "ConcatFromSequence": _concatenate,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceAt": _at,
    "SequenceConstruct": _construct,
    "SequenceEmpty": _construct,
    "SequenceLength": _length,
}
