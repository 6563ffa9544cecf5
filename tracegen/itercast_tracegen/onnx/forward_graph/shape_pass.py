"""The one pass over a model that finds every shape, inlines functions and unrolls loops.

It follows the contents of small tensors too, because shapes are computed from them.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from itercast_schemas.errors import ExportError, ItercastError
from itercast_schemas.nodes import TensorRole
from itercast_tracegen.onnx.cost_rules.operators import FAKE_QUANTIZE
from itercast_tracegen.onnx.forward_graph import (
    control_flow,
    onnxruntime_ops,
    operator_results,
    sequences,
)
from itercast_tracegen.onnx.forward_graph.einsum import in_pairs
from itercast_tracegen.onnx.forward_graph.scope import (
    Call,
    NodeError,
    Scope,
    as_tensor,
    check_operators,
    label_of,
)
from itercast_tracegen.onnx.inputs import declared_shape, dim_flags
from itercast_tracegen.onnx.layers import layer_of
from itercast_tracegen.onnx.model_file import external_file, read_tensor
from itercast_tracegen.onnx.program import Binding, Op, Value, present
from itercast_tracegen.onnx.quantization import is_quantized, refusal
from itercast_tracegen.options import Progress

_MAX_NESTING = 64
_VISITS_PER_REPORT = 2000
# Larger floating-point tensors are weights, from which no shape is computed.
_MAX_KNOWN_FLOATS = 64

Lowering = Callable[[Call], Sequence[Binding | None]]


class ShapePass:
    only_counts = False
    """Whether rounds that repeat an earlier one are counted and not run."""

    def __init__(
        self,
        model: onnx.ModelProto,
        folder: Path,
        dims: Mapping[str, int],
        progress: Progress | None = None,
    ) -> None:
        self.ops: list[Op] = []
        self.warnings: list[str] = []
        self._model, self._folder, self._dims, self._progress = model, folder, dims, progress
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._stored: dict[tuple[int | str, ...], Value] = {}
        self._missing_files: dict[str, None] = {}
        self.opsets = _opsets(model.opset_import)
        self.visits = 0

    def run(self, inputs: Sequence[Value]) -> dict[str, Binding]:
        """Fill `ops`, and return the model's outputs by name."""
        graph = self._model.graph
        scope = Scope(self.opsets, ChainMap({v.name: v for v in inputs}))
        if (version := scope.opsets.get("", 0)) > onnx.defs.onnx_opset_version():
            self.warnings.append(
                f"The file's operator set {version} is newer than the installed onnx, so its "
                "operators were read by older definitions. Upgrade onnx."
            )
        outputs = self.run_graph(graph, scope, ())
        return {info.name: value for info, value in zip(graph.output, outputs, strict=True)}

    def append(self, op: Op) -> None:
        self.ops += in_pairs(op) if op.type == "Einsum" and len(op.operands) > 1 else [op]

    def count(self, visits: int) -> None:
        before, self.visits = self.visits, self.visits + visits
        check_operators(self.visits)
        if self._progress and before // _VISITS_PER_REPORT < self.visits // _VISITS_PER_REPORT:
            self._progress(f"finding shapes: {self.visits:,} operators")

    def run_graph(
        self, graph: onnx.GraphProto, scope: Scope, inputs: Sequence[Binding | None]
    ) -> list[Binding]:
        if graph.sparse_initializer:
            raise ExportError("sparse initializers are not supported. Store the weights densely.")
        names = scope.names.new_child()
        for tensor in graph.initializer:
            value = names[tensor.name] = self._store(tensor, tensor.name, scope)
            value.is_initializer = True
        names.update(zip((info.name for info in graph.input), inputs, strict=False))
        declared = {info.name: info for info in (*graph.value_info, *graph.output)}
        scope = replace(scope, names=names, declared=declared)
        return self._run_nodes(graph.node, scope, [info.name for info in graph.output])

    def _run_nodes(
        self, nodes: Sequence[onnx.NodeProto], scope: Scope, outputs: Iterable[str]
    ) -> list[Binding]:
        if len(scope.site) > _MAX_NESTING:
            raise ExportError("functions or subgraphs nest too deeply; does one call itself?")
        check_operators(len(nodes))
        self.count(not nodes)
        for position, node in enumerate(nodes):
            self._visit(_with_arguments(node, scope.arguments), position, scope)
        found = (scope.look_up(name) for name in outputs)
        return [value if isinstance(value, tuple) else as_tensor(value) for value in found]

    def _visit(self, node: onnx.NodeProto, position: int, scope: Scope) -> None:
        self.count(1)
        own = replace(scope, site=(*scope.site, position), layer=layer_of(node) or scope.layer)
        inputs = [scope.look_up(name) for name in node.input]
        try:
            call = Call(node, inputs, operator_results.attributes_of(node), own, self)
            outputs = self._lowering(node)(call)
            if any(node.output[len(outputs) :]):
                raise ExportError(f"only its first {len(outputs)} output(s) are supported.")
        except NodeError:
            raise
        except (ItercastError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            # onnx has no schema for some operators, so their malformed operands surface here.
            shapes = ", ".join(str(v.shape) for v in inputs if isinstance(v, Value))
            raise NodeError(
                f"at {label_of(node)} with inputs {shapes or 'none'}: {error}"
            ) from error
        scope.names.update((n, v) for n, v in zip(node.output, outputs, strict=False) if n)

    def _lowering(self, node: onnx.NodeProto) -> Lowering:
        if (node.domain, node.op_type, node.overload) in self._functions:
            return self._inline
        if (node.domain, node.op_type) in onnxruntime_ops.LOWERINGS:
            return onnxruntime_ops.LOWERINGS[node.domain, node.op_type]
        if (node.domain, node.op_type) in _DEFINED_AS_FUNCTIONS:
            return self._inline
        if node.domain:
            return self._ordinary
        if node.op_type == "Constant":
            return self._constant
        return _LOWERINGS.get(node.op_type, self._ordinary)

    def _inline(self, call: Call) -> list[Binding]:
        node = call.node
        function = self._functions.get((node.domain, node.op_type, node.overload))
        function = function or _definition(call)
        names: dict[str, Binding | None] = dict.fromkeys(function.input)
        names.update(zip(function.input, call.inputs, strict=False))
        scope = replace(
            call.scope,
            opsets={**call.scope.opsets, **_opsets(function.opset_import)},
            names=ChainMap(names),
            declared={info.name: info for info in function.value_info},
            arguments={entry.name: entry for entry in (*function.attribute_proto, *node.attribute)},
        )
        return self._run_nodes(function.node, scope, function.output)

    def _constant(self, call: Call) -> list[Value]:
        ((kind, content),) = call.attributes.items()
        if kind.startswith(("value_int", "value_float")):
            dtype = np.int64 if "int" in kind else np.float32
            content = numpy_helper.from_array(np.array(content, dtype))
        elif kind != "value":
            raise ExportError(f"constants given as {kind} are not supported.")
        return [self._store(content, call.node.output[0], call.scope)]

    def _store(self, tensor: onnx.TensorProto, name: str, scope: Scope) -> Value:
        if (key := (*scope.site, name)) not in self._stored:
            value = Value(name, tuple(tensor.dims), tensor.data_type, TensorRole.BUFFER)
            value.stored = tensor
            most = _MAX_KNOWN_FLOATS if value.is_float else operator_results.MAX_KNOWN_ELEMENTS
            if value.elements <= most:
                value.data = read_tensor(tensor, self._folder)
                if value.data is None:
                    self._missing_files[external_file(tensor) or name] = None
            self._stored[key] = value
        return self._stored[key]

    def _ordinary(self, call: Call) -> list[Value | None]:
        node, inputs = call.node, call.tensors()
        results: dict[str, Value] = {}
        if schema := operator_results.find_schema(node, call.scope.opsets):
            results = operator_results.infer_results(schema, node, inputs, call.scope.opsets)
        elif is_quantized(node.op_type):
            raise NodeError(refusal([node.op_type]))
        outputs = [
            results.get(name) or self._declared(name, call, known_type=schema is not None)
            if name
            else None
            for name in node.output
        ]
        if node.op_type == "DFT" and schema and schema.since_version < 20:
            call.attributes.setdefault("axis", 1)
        op_type = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        # Training with quantization in mind rounds a tensor, and turns it back at once.
        rounding = call.tensor(0).producer if op_type == "DequantizeLinear" else None
        if rounding and rounding.type == "QuantizeLinear":
            op_type, inputs = FAKE_QUANTIZE, rounding.inputs[:1]
        if present(outputs):
            self.append(Op(op_type, inputs, tuple(outputs), call.attributes, call.scope.layer))
        return outputs

    def _declared(self, name: str, call: Call, *, known_type: bool) -> Value:
        """The shape that the file itself declares, for an output that cannot be inferred."""
        info = call.scope.declared.get(name)
        shape = declared_shape(info) if info else None
        unbound = [s for s in shape or () if isinstance(s, str) and s not in self._dims]
        if info and shape is not None and not unbound:
            sizes = tuple(self._dims[s] if isinstance(s, str) else s for s in shape)
            self.warnings.append(
                f"The shapes of {call.node.op_type}'s results cannot be inferred; "
                "those that the file declares were taken on trust. Check that they are training's."
            )
            return Value(name, sizes, info.type.tensor_type.elem_type)
        if not known_type:
            cause = "the operator is unknown"
        elif self._missing_files:
            cause = f"it may depend on constants in the unreadable {', '.join(self._missing_files)}"
        else:
            cause = "it depends on the contents of a tensor"
        remedy = (
            f"Give {dim_flags(unbound)}." if unbound else "Declare it in the file's value_info."
        )
        raise ExportError(f"the shape of {name!r} is unknown, because {cause}. {remedy}")


def _definition(call: Call) -> onnx.FunctionProto:
    """The function by which ONNX defines a standard operator, for this node's attributes."""
    if (schema := operator_results.find_schema(call.node, call.scope.opsets)) is None:
        raise ExportError("the operator is unknown. Upgrade onnx.")
    types = [
        onnx.helper.make_tensor_type_proto(value.elem_type, value.shape).SerializeToString()
        for value in present(call.tensors())
    ]
    define = schema.get_context_dependent_function  # type: ignore[attr-defined]
    return onnx.FunctionProto.FromString(define(call.node.SerializeToString(), types))


def _shape(call: Call) -> list[Value]:
    start, end = call.attributes.get("start", 0), call.attributes.get("end")
    return [sequences.known_integers(call.node.output[0], call.tensor(0).shape[start:end])]


def _size(call: Call) -> list[Value]:
    return [sequences.known_integers(call.node.output[0], call.tensor(0).elements)]


def _cast_like(call: Call) -> list[Value]:
    """A Cast, since it needs only the type of its second input."""
    source, elem_type = call.tensor(0), call.tensor(1).elem_type
    result = Value(call.node.output[0], source.shape, elem_type)
    if source.data is not None:
        result.data = source.data.astype(onnx.helper.tensor_dtype_to_np_dtype(elem_type))
    return [call.emit("Cast", [source], result)]


def _identity(call: Call) -> list[Binding]:
    if isinstance(source := call.inputs[0], tuple):
        return [source]
    source = as_tensor(source)
    result = Value(call.node.output[0], source.shape, source.elem_type, data=source.data)
    return [call.emit("Identity", [source], result)]


_DEFINED_AS_FUNCTIONS = frozenset({("ai.onnx.preview", "FlexAttention")})
_LOWERINGS: Mapping[str, Lowering] = {
    "Shape": _shape,
    "Size": _size,
    "CastLike": _cast_like,
    "Identity": _identity,
    **control_flow.LOWERINGS,
    **sequences.LOWERINGS,
}


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


def _with_arguments(
    node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """The node with its references to the enclosing function's attributes filled in."""
    if node.domain != "ai.onnx" and not any(entry.ref_attr_name for entry in node.attribute):
        return node
    resolved = onnx.NodeProto()
    resolved.CopyFrom(node)
    resolved.domain = "" if node.domain == "ai.onnx" else node.domain
    del resolved.attribute[:]
    for entry in node.attribute:
        source = arguments.get(entry.ref_attr_name) if entry.ref_attr_name else entry
        if source is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = entry.name
    return resolved
