"""The nodes of the benchmarks' ranks, as Chakra's converter writes them from a run of PyTorch."""

import random
from collections.abc import Iterator
from itertools import count, cycle, islice

from itercast_schemas.proto import chakra_pb2

_SCHEMAS = {
    "linear": "(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
    "t": "(Tensor(a) self) -> Tensor(a)",
    "as_strided": "(Tensor(a) self, SymInt[] size, SymInt[] stride) -> Tensor(a)",
    "addmm": "(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
    "relu": "(Tensor self) -> Tensor",
    "clamp_min": "(Tensor self, Scalar min) -> Tensor",
    "add": "(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
    "empty": "(SymInt[] size, *, ScalarType? dtype=None, Device? device=None) -> Tensor",
}
_ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::{}<float> >(int)"
# The host's calls for each operator, and the kernel that the last of them launches.
_OPERATORS = (
    (("linear", "t", "as_strided", "addmm"), "ampere_sgemm_128x64_tn"),
    (("relu", "empty", "clamp_min"), _ELEMENTWISE.format("ClampMin")),
    (("empty", "add"), _ELEMENTWISE.format("CUDAFunctor_add")),
)
_ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def converted_nodes(rank: int, nodes: int, period: int) -> Iterator[chakra_pb2.Node]:
    """A host thread that launches kernels on a stream, with an all-reduce every `period` nodes."""
    return islice(_endless(rank, period), nodes)


def _endless(rank: int, period: int) -> Iterator[chakra_pb2.Node]:
    rng, ids = random.Random(rank), count(1)
    calls: list[int] = []
    kernels: list[int] = []
    reductions: list[int] = []
    for names, kernel in cycle(_OPERATORS):
        parent: list[int] = []
        for name in names:
            # Besides the node before it, each one waits for those that made its operands.
            node = _node(rank, next(ids), f"aten::{name}", parent, [*calls[-1:], *calls[-5:-4]])
            node.duration_micros = rng.randint(0, 12)
            yield _described(node, f"aten::{name}{_SCHEMAS[name]}", stream=0)
            calls.append(node.id)
            parent = parent or [node.id]
        operands = [*kernels[-1:], *kernels[-3:-2], *reductions[-2:-1]]
        node = _node(rank, next(ids), kernel, calls[-1:], [calls[-1], *operands])
        node.duration_micros = rng.randint(20, 200)
        yield _described(node, "", stream=7)
        kernels.append(node.id)
        if node.id // period > len(reductions):
            node = _node(rank, next(ids), _ALL_REDUCE, calls[-1:], [calls[-1], kernels[-1]])
            _described(node, "", stream=20).type = chakra_pb2.COLLECTIVE
            node.attr.add(name="comm_type", int64_val=0)
            node.attr.add(name="comm_size", int64_val=4 * 2**20)
            yield node
            reductions.append(node.id)


def _node(rank: int, number: int, name: str, parent: list[int], deps: list[int]) -> chakra_pb2.Node:
    """No two nodes of any ranks have the same tensors."""
    node = chakra_pb2.Node(
        id=number, name=name, type=chakra_pb2.COMPUTE, ctrl_deps=parent, data_deps=deps
    )
    for info, numbers in ((node.inputs, (number + 5, number + 9)), (node.outputs, (number + 10,))):
        info.values = str([[each, each + 1, 0, 2**22, 4, f"cuda:{rank}"] for each in numbers])
        info.shapes = str([[1024, 4096]] * len(numbers))
        info.types = str(["Tensor(float)"] * len(numbers))
    return node


def _described(node: chakra_pb2.Node, schema: str, stream: int) -> chakra_pb2.Node:
    numbers = {"rf_id": node.id, "fw_parent": 0, "seq_id": node.id // 4, "scope": 0, "tid": 1}
    for name, value in (numbers | {"fw_tid": 0}).items():
        node.attr.add(name=name, int64_val=value)
    node.attr.add(name="op_schema", string_val=schema)
    node.attr.add(name="is_cpu_op", bool_val=not stream)
    node.attr.add(name="stream", int64_val=stream)
    return node


def recorded_nodes(rank: int, recorded: list[chakra_pb2.Node]) -> Iterator[chakra_pb2.Node]:
    """A recorded rank with a device and times of its own, and without what ASTRA-sim stops at."""
    rng = random.Random(rank)
    for original in recorded:
        node = chakra_pb2.Node()
        node.CopyFrom(original)
        node.duration_micros = round(node.duration_micros * rng.uniform(0.9, 1.1))
        for info in (node.inputs, node.outputs):
            info.values = info.values.replace("cuda:0", f"cuda:{rank}")
        # It takes a call's parent for an edge, even where the file lacks that node.
        node.ClearField("ctrl_deps")
        attributes = {each.name: each for each in node.attr}
        if "pg_name" in attributes:
            node.attr.remove(attributes["pg_name"])
        if node.type == chakra_pb2.COLLECTIVE and "comm_type" not in attributes:
            node.type = chakra_pb2.COMPUTE
        yield node
