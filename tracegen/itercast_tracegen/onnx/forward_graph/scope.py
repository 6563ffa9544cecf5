"""The names that one graph, function body or loop body can see."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import onnx

from itercast_schemas.errors import ExportError
from itercast_tracegen.onnx.program import Binding, Op, Value

if TYPE_CHECKING:
    from itercast_tracegen.onnx.forward_graph.shape_pass import ShapePass

MAX_OPERATORS = 1_000_000


class NodeError(ExportError):
    """An error that needs no further node to be named."""


class LimitError(NodeError):
    """The model unrolls to more than can be built."""


def check_operators(count: int) -> None:
    if count > MAX_OPERATORS:
        raise LimitError(
            f"its loops, functions and sequences unroll to more than {MAX_OPERATORS:,} operators. "
            "Export it with fewer rounds or a shorter sequence."
        )


@dataclass(frozen=True)
class Scope:
    opsets: Mapping[str, int]
    names: ChainMap[str, Binding | None] = field(default_factory=ChainMap)
    """None is an optional argument that the caller of a function left out."""
    declared: Mapping[str, onnx.ValueInfoProto] = field(default_factory=dict)
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    """The attributes with which the enclosing function was called."""
    site: tuple[int | str, ...] = ()
    """Where in the file it is. All rounds of a loop share their site, and so their weights."""
    layer: str = ""

    def look_up(self, name: str) -> Binding | None:
        if name and name not in self.names:
            raise ExportError(
                f"{name!r} is used before anything defines it; the graph is damaged or unsorted."
            )
        return self.names.get(name)


@dataclass(frozen=True)
class Call:
    """One node of the file, with its inputs resolved."""

    node: onnx.NodeProto
    inputs: Sequence[Binding | None]
    attributes: dict[str, Any]
    scope: Scope
    """Its `site` and `layer` are the node's own."""
    walker: ShapePass

    def optional(self, index: int) -> Value | None:
        value = self.inputs[index] if index < len(self.inputs) else None
        return None if value is None else as_tensor(value)

    def tensor(self, index: int) -> Value:
        return as_tensor(self.optional(index))

    def tensors(self) -> tuple[Value | None, ...]:
        return tuple(self.optional(index) for index in range(len(self.inputs)))

    def attribute(self, name: str) -> Any:
        if name not in self.attributes:
            raise ExportError(f"the attribute {name!r} is missing.")
        return self.attributes[name]

    def emit(
        self, op_type: str, inputs: Sequence[Value | None], *outputs: Value, **attributes: Any
    ) -> Value:
        """Append an operator that stands for this node or part of it. Returns its first output."""
        self.walker.append(Op(op_type, tuple(inputs), outputs, attributes, self.scope.layer))
        return outputs[0]


def label_of(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"


def as_tensor(binding: Binding | None) -> Value:
    if not isinstance(binding, Value):
        found = "nothing" if binding is None else "a sequence"
        raise ExportError(f"a tensor is needed where the graph has {found}.")
    return binding
