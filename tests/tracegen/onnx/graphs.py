"""Small ONNX files from their text form, and questions to ask of a trace."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from itercast_schemas.checks import check_trace
from itercast_schemas.nodes import MATRIX_KINDS, Collective, Compute
from itercast_tracegen.onnx import trace_onnx
from itercast_tracegen.onnx.forward_graph.shape_pass import ShapePass
from itercast_tracegen.onnx.inputs import bind_inputs
from itercast_tracegen.options import ExportOptions


def parse(text, opset=20, **weights):
    """Each weight is an array, or the shape of a random one."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    random = np.random.default_rng(0)
    for name, given in weights.items():
        array = random.random(given, np.float32) if isinstance(given, tuple) else given
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def export(path, **options):
    trace = trace_onnx(path, ExportOptions(**options))
    check_trace(trace)
    return trace


def kernels(trace, phase):
    return [n for n in trace.graphs[0].nodes if isinstance(n, Compute) and n.phase == phase]


def kernel_names(trace, phase="forward"):
    return [node.name for node in kernels(trace, phase) if not node.name.startswith("Loss")]


def matrix_flops(trace):
    """Forward and backward."""
    return tuple(
        sum(node.cost.flops for node in kernels(trace, phase) if node.cost.kind in MATRIX_KINDS)
        for phase in ("forward", "backward")
    )


def gradients(trace):
    """Bytes by parameter, in ready order."""
    nodes = [node for node in trace.graphs[0].nodes if isinstance(node, Collective)]
    sizes = {node.name: node.size_bytes for node in nodes}
    assert len(sizes) == len(nodes)
    return sizes


def assert_shapes_equal_onnxruntimes(path, feeds=None, **options):
    """Of every tensor of the main graph. Inputs that are not in `feeds` are all ones."""
    model = onnx.load(path)
    declared = {info.name for info in model.graph.output}
    names = [name for node in model.graph.node for name in node.output if name]
    model.graph.output.extend(
        helper.make_empty_tensor_value_info(name) for name in names if name not in declared
    )
    inputs = bind_inputs(model.graph, ExportOptions(**options))
    ours = ShapePass(model, path.parent, inputs.dims).run(inputs.values)
    ones = {
        value.name: np.ones(value.shape, helper.tensor_dtype_to_np_dtype(value.elem_type))
        for value in inputs.values
    }
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level, settings.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    theirs = session.run(list(ours), ones | (feeds or {}))

    def shape_of(x):
        return [part.shape for part in x] if isinstance(x, tuple | list) else x.shape

    assert {name: shape_of(value) for name, value in ours.items()} == {
        name: shape_of(array) for name, array in zip(ours, theirs, strict=True)
    }
