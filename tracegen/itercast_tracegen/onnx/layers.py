"""Recovers the dotted module paths that exporters leave in names and metadata."""

import re

import onnx

from itercast_schemas.nodes import TensorRole
from itercast_tracegen.onnx.program import Op, Value

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_ANONYMOUS = re.compile(r"onnx::.*|val_\d+|\d+")
_WEIGHT_SUFFIX = re.compile(r"[._/](w|b|s|weights?|bias|scale|kernel|gamma|beta)(_\w{1,64}|:0)?$")


def layer_of(node: onnx.NodeProto) -> str:
    for entry in node.metadata_props:
        if entry.key == _SCOPES_KEY:
            # A list of module paths, outermost first, and then the operator's own name.
            scopes: list[str] = re.findall(r"'([^']*)'", entry.value)
            return scopes[-2] if len(scopes) > 1 else ""
    path: list[str] = []
    for part in filter(None, node.name.split("/")[:-1]):
        # A member of a Sequential repeats its parent's name: /stage/stage.0/conv.
        if path and part.startswith(path[-1] + "."):
            path.pop()
        path.append(part)
    return ".".join(path)


def is_anonymous(value: Value) -> bool:
    return _ANONYMOUS.fullmatch(value.name) is not None


def is_one_module(layers: set[str]) -> bool:
    """The TorchScript exporter calls the later calls of the module `a` a_1, a_2 and so on."""
    first = min(layers, key=len)
    return all(re.fullmatch(re.escape(first) + r"(_\d+)?", layer) for layer in layers)


def name_layers_after_weights(ops: list[Op]) -> None:
    """For a file without module paths: a weight starts a layer, which lasts until the next."""
    if any(op.layer for op in ops):
        return
    layer = ""
    for op in ops:
        weights = [value for value in op.operands if value.role is TensorRole.PARAMETER]
        adds_bias = op.type == "Add" and layer
        if weights and not adds_bias:
            layer = _WEIGHT_SUFFIX.sub("", weights[0].name).replace("/", ".")
        op.layer = layer
