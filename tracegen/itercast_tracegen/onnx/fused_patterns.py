"""Finds the kernels that exporters spell out as several operators, and joins them again.

Training runs attention, layer normalization, GELU and a linear layer's bias as one kernel each.
Costing their parts would count several times the memory traffic.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from itercast_schemas.nodes import TensorRole
from itercast_tracegen.onnx.program import Op, Value, consumers_of

_LONGEST_PATTERN = 14
_KEEPING = frozenset({"Cast", "Identity", "Reshape"})
_BEFORE_SOFTMAX = _KEEPING | {"Add", "Sub", "Mul", "Div", "Where", "Max", "Tanh"}
_AFTER_SOFTMAX = _KEEPING | {"Dropout"}
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Cast"})
_CURVES = frozenset({"Erf", "Tanh", "Sigmoid"})


@dataclass(frozen=True)
class _Match:
    parts: list[Op]
    """The last one gives the result, and the joined operator takes its place."""
    type: str
    inputs: tuple[Value | None, ...]
    attributes: dict[str, Any] = field(default_factory=dict)


class _Graph:
    def __init__(self, ops: list[Op], outputs: Iterable[Value]) -> None:
        self.consumers = consumers_of(ops)
        self.outputs = set(outputs)
        self.position = {op: index for index, op in enumerate(ops)}

    def only_consumer(self, value: Value) -> Op | None:
        consumers = self.consumers[value]
        return consumers[0] if len(consumers) == 1 and value not in self.outputs else None

    def private_producer(self, value: Value) -> Op | None:
        """Its producer, if nothing but one operator needs it."""
        op = value.producer
        return op if op in self.position and self.only_consumer(value) else None


_Finder: TypeAlias = Callable[[_Graph, Op], _Match | None]


def join_kernels(ops: list[Op], outputs: list[Value]) -> list[Op]:
    """Normalizations, activations and biases."""
    for finder in (_function_of_one_tensor, _linear):
        ops = _join(ops, outputs, finder)
    return ops


def join_attention(ops: list[Op], outputs: list[Value]) -> list[Op]:
    return _join(ops, outputs, _attention)


def _join(ops: list[Op], outputs: list[Value], finder: _Finder) -> list[Op]:
    graph = _Graph(ops, outputs)
    matches: list[_Match] = []
    used: set[Op] = set()
    for op in reversed(ops):
        if op not in used and (match := finder(graph, op)) and used.isdisjoint(match.parts):
            matches.append(match)
            used.update(match.parts)
    joined = {
        last: Op(match.type, match.inputs, (last.result,), match.attributes, last.layer)
        for match in matches
        for last in match.parts[-1:]
    }
    return [joined.get(op, op) for op in ops if op in joined or op not in used]


def _variables(op: Op) -> list[Value]:
    """Its operands, without the literals."""
    operands = op.operands[:1] if op.type in ("ReduceMean", "Reshape") else op.operands
    return [value for value in operands if value.elements != 1 or value.data is None]


def _vector_operand(op: Op | None, op_type: str, x: Value) -> Value | None:
    """The weight that `op` applies to each channel of `x`, if that is what it does."""
    if op is None or op.type != op_type or op.result.shape != x.shape:
        return None
    weights = [v for v in op.operands if v.role is TensorRole.PARAMETER and v.is_vector]
    return weights[0] if weights else None


def _linear(graph: _Graph, op: Op) -> _Match | None:
    if op.type != "MatMul" or len(op.inputs) > 2 or len(op.input(1).shape) != 2:
        return None
    add = graph.only_consumer(op.result)
    if add is None or (bias := _vector_operand(add, "Add", op.result)) is None:
        return None
    return _Match([op, add], "MatMul", (*op.inputs, bias))


def _function_of_one_tensor(graph: _Graph, end: Op) -> _Match | None:
    """Grows backwards from `end`, and keeps the largest region that has a single input."""
    if end.type not in ("Mul", "Div"):
        return None
    parts, frontier, found = [end], set(_variables(end)), None
    while frontier and len(parts) < _LONGEST_PATTERN:
        latest = max(
            frontier, key=lambda v: graph.position.get(v.producer, -1) if v.producer else -1
        )
        op = latest.producer
        if op not in graph.position or op.type not in _ARITHMETIC | _CURVES | {"ReduceMean"}:
            break
        if latest in graph.outputs or not set(graph.consumers[latest]) <= set(parts):
            break
        parts = [op, *parts]
        frontier = (frontier - {latest}) | set(_variables(op))
        if len(frontier) == 1 and (x := next(iter(frontier))).shape == end.result.shape:
            found = _name_function(graph, parts, x) or found
    return found


def _name_function(graph: _Graph, parts: list[Op], x: Value) -> _Match | None:
    types = [op.type for op in parts]
    means, curves = types.count("ReduceMean"), sum(name in _CURVES for name in types)
    if curves == 1 and not means:
        return _Match(parts, "Activation", (x,))
    if curves or means not in (1, 2) or "Sqrt" not in types:
        return None
    inputs: list[Value | None] = [x]
    after = graph.only_consumer(parts[-1].result)
    if after and after.type == "Cast":
        parts = [*parts, after]
    for op_type in ("Mul", "Add"):
        after = graph.only_consumer(parts[-1].result)
        inputs.append(_vector_operand(after, op_type, parts[-1].result))
        if after and inputs[-1]:
            parts = [*parts, after]
    return _Match(parts, "LayerNormalization" if means == 2 else "RMSNormalization", tuple(inputs))


def _attention(graph: _Graph, softmax: Op) -> _Match | None:
    rank = len(softmax.result.shape)
    if softmax.type != "Softmax" or softmax.attributes.get("axis", -1) not in (-1, rank - 1):
        return None
    before = _path_from_scores(graph, softmax.input(0), _LONGEST_PATTERN // 2)
    after = _path_to_values(graph, softmax.result)
    if before is None or after is None:
        return None
    (query, key), value = before[0].operands, after[-1].input(1)
    if min(len(x.shape) for x in (query, key, value)) < 3:
        return None
    inner = {op.result for op in before}
    masks = [x for op in before[1:] for x in _variables(op) if x not in inner]
    query, scaling = _without_scaling(graph, query, ("Mul", "Div"))
    key, turning = _without_scaling(graph, key, ("Mul", "Div", "Transpose", "Reshape"))
    # The fifth and sixth inputs of Attention are its cache.
    inputs = (query, key, value, None, None, None, *masks)
    parts = [*scaling, *turning, *before, softmax, *after]
    return _Match(parts, "Attention", inputs, {"masked_scores": softmax.input(0)})


def _path_from_scores(graph: _Graph, value: Value, most_ops: int) -> list[Op] | None:
    """The product of queries and keys, and the scaling and masking that lead to `value`."""
    op = graph.private_producer(value)
    if op is None or most_ops == 0:
        return None
    if op.type == "MatMul" and len(op.operands) == 2:
        return [op]
    for operand in op.operands if op.type in _BEFORE_SOFTMAX else ():
        if _same_squares(operand, value) and (
            path := _path_from_scores(graph, operand, most_ops - 1)
        ):
            return [*path, op]
    return None


def _same_squares(a: Value, b: Value) -> bool:
    """Equal in shape, but for whether the batch and the heads are one axis or two."""
    return a.elements == b.elements and a.shape[-2:] == b.shape[-2:]


def _path_to_values(graph: _Graph, weights: Value) -> list[Op] | None:
    """The operators from the attention weights to their product with the values."""
    path: list[Op] = []
    while weights not in graph.outputs:
        consumers = graph.consumers[weights]
        types = [op.type for op in consumers]
        path += consumers
        if types == ["MatMul"] and consumers[0].inputs[0] is weights:
            return path if len(consumers[0].operands) == 2 else None
        zeroes_nans = types == ["IsNaN", "Where"] and graph.only_consumer(consumers[0].result)
        if not zeroes_nans and not (len(types) == 1 and types[0] in _AFTER_SOFTMAX):
            break
        if not _same_squares(weights, consumers[-1].result):
            break
        weights = consumers[-1].result
    return None


def _without_scaling(graph: _Graph, value: Value, types: tuple[str, ...]) -> tuple[Value, list[Op]]:
    """The operand before the scaling, and turning, that a fused kernel does as it reads it."""
    parts = []
    while (op := graph.private_producer(value)) and op.type in types:
        sources = _variables(op)
        if len(sources) != 1 or sources[0].elements != value.elements:
            break
        parts.append(op)
        value = sources[0]
    return value, parts
