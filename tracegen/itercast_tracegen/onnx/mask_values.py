"""Computes chosen elements of a mask. All of one would take gigabytes for a long sequence."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from itercast_schemas.nodes import Shape, TensorRole
from itercast_tracegen.onnx.cost_rules import products
from itercast_tracegen.onnx.cost_rules.operators import RESHAPES
from itercast_tracegen.onnx.forward_graph.operator_results import evaluate
from itercast_tracegen.onnx.model_file import read_tensor
from itercast_tracegen.onnx.program import Op, Value

Array: TypeAlias = NDArray[Any]

_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Max", "Min", "Tanh", "Clip", "Log", "Mod", "Where"}
    | {"Sum", "And", "Or", "Xor", "Not", "BitwiseAnd", "BitwiseOr", "BitwiseNot", "IsInf", "IsNaN"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Relu", "Sign", "Floor"}
)
_INDEXING = ("Gather", "GatherND", "ScatterND")
# Other operators are run on whole tensors, up to this size.
_MAX_WHOLE_ELEMENTS = 2**22
_MAX_DEPTH = 100


def flat_positions(coordinates: list[Array], shape: Shape) -> Array:
    """In a tensor of `shape` that is broadcast or tiled to reach `coordinates`."""
    positions = np.zeros_like(coordinates[0])
    for along, size in zip(coordinates[len(coordinates) - len(shape) :], shape, strict=True):
        positions = positions * size + along % size
    return positions


class MaskValues:
    """What the file does not determine is 1. If `padded`, it is 0 after each row's first place."""

    def __init__(self, folder: Path, opsets: Mapping[str, int], *, padded: bool) -> None:
        self._folder, self._opsets, self._padded = folder, opsets, padded
        self._known: dict[tuple[Value, bytes], Array] = {}
        self.guessed: list[tuple[Value, Array]] = []
        """The reads that the file did not determine."""

    def at(self, value: Value, positions: Array, depth: int = 0) -> Array:
        """`positions` index the flattened tensor."""
        if (key := (value, positions.tobytes())) not in self._known:
            found = self._find(value, positions, depth + 1) if positions.size else positions
            if found is None:
                self.guessed.append((value, positions))
                places: Array = positions % (value.shape or (1,))[-1]
                is_position = value.role is TensorRole.INPUT and "position" in value.name
                found = places if is_position else np.asarray(places * self._padded == 0)
            with np.errstate(all="ignore"):
                self._known[key] = found.astype(helper.tensor_dtype_to_np_dtype(value.elem_type))
        return self._known[key]

    def _find(self, value: Value, positions: Array, depth: int) -> Array | None:
        content, op = value.data, value.producer
        if content is None and value.stored is not None and not value.requires_grad:
            content = read_tensor(value.stored, self._folder)
        if content is not None:
            return content.reshape(-1).take(positions)
        if op is None or op.type in products.RULES or depth > _MAX_DEPTH:
            return None
        if op.type in RESHAPES or op.type == "Cast":
            return self.at(op.input(0), positions, depth)
        if op.type == "ConstantOfShape":
            filler = op.attributes.get("value")
            return np.resize(0 if filler is None else numpy_helper.to_array(filler), len(positions))
        found = None
        if value.shape and op.operands and len(op.results) == 1:
            follow = self._follow_indices if op.type in _INDEXING else self._follow
            found = follow(op, positions, depth)
        return self._from_whole(op, value, positions, depth) if found is None else found

    def _follow(self, op: Op, positions: Array, depth: int) -> Array | None:
        """For the operators whose every element comes from one element of each operand."""
        shape, x = op.result.shape, op.input(0)
        where = list(np.unravel_index(positions, shape))

        def read(operand: Value, coordinates: list[Array] = where) -> Array:
            return self.at(operand, flat_positions(coordinates, operand.shape), depth)

        if op.type in _ELEMENTWISE:
            # Clip takes its bounds as scalars only.
            arrays = {v: read(v) if v.shape else read(v)[0, ...] for v in op.operands}
            return next(iter(self._run(op, arrays)), None)
        if op.type in ("Expand", "Tile"):
            return read(x)
        if op.type == "Transpose":
            order = op.attributes.get("perm") or range(len(shape))[::-1]
            return read(x, [where[axis] for axis in np.argsort(order)])
        if op.type == "Trilu":
            shift = read(diagonal) if (diagonal := op.optional(1)) else 0
            above = where[-1] - where[-2] - shift
            return np.where(above >= 0 if op.attributes.get("upper", 1) else above <= 0, read(x), 0)
        if op.type == "Slice" and (ranges := _sliced_ranges(op)):
            return read(x, [r.start + r.step * i for r, i in zip(ranges, where, strict=True)])
        if op.type == "Concat" and "axis" in op.attributes:
            axis, found = op.attributes["axis"], np.zeros(len(positions))
            for part in (part for part in op.operands if part.elements):
                found = np.where(where[axis] >= 0, read(part), found)
                where[axis] = where[axis] - part.shape[axis]
            return found
        return None

    def _follow_indices(self, op: Op, positions: Array, depth: int) -> Array | None:
        x, indices, shape = op.input(0), op.input(1), op.result.shape
        where = list(np.unravel_index(positions, shape))
        if op.type == "Gather":
            axis = op.attributes.get("axis", 0) % len(x.shape)
            end = axis + len(indices.shape)
            place = flat_positions([positions, *where[axis:end]], indices.shape)
            source = [*where[:axis], self.at(indices, place, depth), *where[end:]]
            return self.at(x, flat_positions(source, x.shape), depth)
        axes = indices.shape[-1]
        run = math.prod(x.shape[axes:])
        if op.attributes.get("batch_dims") or indices.elements // axes * run != math.prod(shape):
            return None
        picked = [self.at(indices, positions // run * axes + n, depth) for n in range(axes)]
        places = flat_positions(picked, x.shape[:axes]) * run + positions % run
        if op.type == "GatherND":
            return self.at(x, places, depth)
        # Exporters write `mask[..., :length] = other` as a ScatterND, even of the whole mask.
        return self.at(op.input(2), positions, depth) if (places == positions).all() else None

    def _from_whole(self, op: Op, value: Value, positions: Array, depth: int) -> Array | None:
        if value.requires_grad or any(
            v.elements > _MAX_WHOLE_ELEMENTS for v in (*op.operands, *op.results)
        ):
            return None
        arrays = {v: self.at(v, np.arange(v.elements), depth).reshape(v.shape) for v in op.operands}
        whole = dict(zip(op.results, self._run(op, arrays), strict=False)).get(value)
        return whole.take(positions) if whole is not None and whole.shape == value.shape else None

    def _run(self, op: Op, arrays: Mapping[Value, Array]) -> list[Array]:
        names = ["" if value is None else f"in{n}" for n, value in enumerate(op.inputs)]
        outputs = [f"out{n}" for n in range(len(op.results))]
        attributes = {name: given for name, given in op.attributes.items() if given != []}
        node = helper.make_node(op.type, names, outputs, **attributes)
        feeds = {name: arrays[value] for name, value in zip(names, op.inputs, strict=True) if value}
        return evaluate(node, feeds, self._opsets)


def _sliced_ranges(op: Op) -> list[range] | None:
    """The indices that a Slice takes along each axis. Old operator sets give attributes."""
    if any(bound.data is None for bound in op.operands[1:]):
        return None
    given = dict(op.attributes)
    for name, bound in zip(("starts", "ends", "axes", "steps"), op.inputs[1:], strict=False):
        if bound and bound.data is not None:
            given[name] = bound.data.tolist()
    ranges, count = list(map(range, op.input(0).shape)), len(given["starts"])
    axes, steps = given.get("axes", range(count)), given.get("steps", [1] * count)
    for axis, *bounds in zip(axes, given["starts"], given["ends"], steps, strict=True):
        ranges[axis] = ranges[axis][slice(*bounds)]
    return ranges
