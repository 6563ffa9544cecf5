"""Refuses a model that unrolls to too many operators, before they are built."""

from collections.abc import Hashable
from functools import cached_property
from pathlib import Path

import onnx

from itercast_schemas.errors import ExportError
from itercast_tracegen.onnx.forward_graph.scope import Call, LimitError
from itercast_tracegen.onnx.forward_graph.shape_pass import ShapePass
from itercast_tracegen.onnx.inputs import BoundInputs
from itercast_tracegen.onnx.program import Binding


def check_size(model: onnx.ModelProto, folder: Path, inputs: BoundInputs) -> None:
    has_bodies = any(entry.HasField("g") for node in model.graph.node for entry in node.attribute)
    if not (has_bodies or model.functions):
        return
    try:
        _CountingPass(model, folder, inputs.dims).run(inputs.values)
    except LimitError:
        raise
    except ExportError:
        # Skipped rounds can leave a tensor in the wrong shape. The full pass reports real faults.
        return


class _CountingPass(ShapePass):
    """Runs one round of each loop, and each function once for operands that are alike."""

    only_counts = True

    @cached_property
    def _calls(self) -> dict[Hashable, tuple[int, list[Binding]]]:
        return {}

    def _inline(self, call: Call) -> list[Binding]:
        node = call.node
        attributes = tuple(entry.SerializeToString() for entry in node.attribute)
        key = (node.domain, node.op_type, node.overload, attributes, *map(_call_key, call.inputs))
        if key in self._calls:
            self.count(self._calls[key][0])
        else:
            before, outputs = self.visits, super()._inline(call)
            self._calls[key] = (self.visits - before, outputs)
        return self._calls[key][1]


def _call_key(binding: Binding | None) -> Hashable:
    """What can decide how often something runs: shapes, and known integers and booleans."""
    if binding is None or isinstance(binding, tuple):
        return binding and tuple(map(_call_key, binding))
    content = None if binding.data is None or binding.is_float else binding.data.tobytes()
    return binding.shape, binding.elem_type, content
