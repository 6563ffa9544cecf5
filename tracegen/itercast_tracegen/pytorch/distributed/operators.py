"""What the operators of torch.distributed read, write and return."""

from typing import NamedTuple

import torch
from torch import Tensor

from itercast_schemas.nodes import CollectiveKind, Receive, Send
from itercast_tracegen.pytorch.operators import Call
from itercast_tracegen.pytorch.recording.events import ExchangeKind
from itercast_tracegen.pytorch.tensors import TensorSpec

_ALL_REDUCE, _ALL_TO_ALL = CollectiveKind.ALL_REDUCE, CollectiveKind.ALL_TO_ALL
_ALL_GATHER, _REDUCE_SCATTER = CollectiveKind.ALL_GATHER, CollectiveKind.REDUCE_SCATTER


class Signature(NamedTuple):
    kind: ExchangeKind
    reads: str
    """An argument's name, or empty."""
    writes: str = ""
    returns_written: bool = False


# They return a handle, whose `wait` the caller uses.
WITH_HANDLE = {
    "c10d::allreduce_": Signature(_ALL_REDUCE, "tensors", "tensors", True),
    "c10d::allreduce_coalesced_": Signature(_ALL_REDUCE, "tensors", "tensors"),
    "c10d::broadcast_": Signature(CollectiveKind.BROADCAST, "tensors", "tensors", True),
    "c10d::reduce_": Signature(CollectiveKind.REDUCE, "tensors", "tensors"),
    "c10d::allgather_": Signature(_ALL_GATHER, "input_tensors", "output_tensors", True),
    "c10d::_allgather_base_": Signature(_ALL_GATHER, "input_tensor", "output_tensor", True),
    "c10d::allgather_coalesced_": Signature(_ALL_GATHER, "input_list", "output_lists"),
    "c10d::allgather_into_tensor_coalesced_": Signature(_ALL_GATHER, "inputs", "outputs"),
    "c10d::reduce_scatter_": Signature(_REDUCE_SCATTER, "input_tensors", "output_tensors", True),
    "c10d::_reduce_scatter_base_": Signature(
        _REDUCE_SCATTER, "input_tensor", "output_tensor", True
    ),
    "c10d::reduce_scatter_tensor_coalesced_": Signature(_REDUCE_SCATTER, "inputs", "outputs"),
    "c10d::alltoall_": Signature(_ALL_TO_ALL, "input_tensors", "output_tensors", True),
    "c10d::alltoall_base_": Signature(_ALL_TO_ALL, "input", "output"),
    "c10d::gather_": Signature(CollectiveKind.GATHER, "input_tensors", "output_tensors"),
    "c10d::scatter_": Signature(CollectiveKind.SCATTER, "input_tensors", "output_tensors", True),
    "c10d::barrier": Signature(CollectiveKind.BARRIER, ""),
    "c10d::send": Signature(Send, "tensors"),
    "c10d::recv_": Signature(Receive, "", "tensors"),
}
# They return their result, which is a new tensor unless `writes` names an argument.
FUNCTIONAL = {
    "_c10d_functional::all_reduce": Signature(_ALL_REDUCE, "input"),
    "_c10d_functional::all_reduce_": Signature(_ALL_REDUCE, "input", "input"),
    "_c10d_functional::all_reduce_coalesced": Signature(_ALL_REDUCE, "inputs"),
    "_c10d_functional::all_reduce_coalesced_": Signature(_ALL_REDUCE, "inputs", "inputs"),
    "_c10d_functional::broadcast": Signature(CollectiveKind.BROADCAST, "input"),
    "_c10d_functional::broadcast_": Signature(CollectiveKind.BROADCAST, "input", "input"),
    "_c10d_functional::all_gather_into_tensor": Signature(_ALL_GATHER, "input"),
    "_c10d_functional::all_gather_into_tensor_out": Signature(_ALL_GATHER, "input", "out"),
    "_c10d_functional::all_gather_into_tensor_coalesced": Signature(_ALL_GATHER, "inputs"),
    "_c10d_functional::reduce_scatter_tensor": Signature(_REDUCE_SCATTER, "input"),
    "_c10d_functional::reduce_scatter_tensor_out": Signature(_REDUCE_SCATTER, "input", "out"),
    "_c10d_functional::reduce_scatter_tensor_coalesced": Signature(_REDUCE_SCATTER, "inputs"),
    "_c10d_functional::all_to_all_single": Signature(_ALL_TO_ALL, "input"),
    "_dtensor::shard_dim_alltoall": Signature(_ALL_TO_ALL, "input"),
}


def result_spec(call: Call, kind: ExchangeKind, operand: Tensor, members: int) -> TensorSpec:
    """Of a functional collective."""
    shape = list(operand.shape)
    if kind is _ALL_GATHER:
        shape[:1] = [members * (shape or [1])[0]]
    elif kind is _REDUCE_SCATTER:
        shape[0] //= members
    elif call["gather_dim"] is not None:
        shape[call["gather_dim"]] *= members
        shape[call["shard_dim"]] //= members
    elif kind is _ALL_TO_ALL and call["output_split_sizes"]:
        shape[0] = sum(call["output_split_sizes"])
    return TensorSpec.dense(shape, operand.dtype)


def buffer_bytes(
    kind: ExchangeKind, reads: list[Tensor], writes: list[Tensor], members: int
) -> int:
    """The full buffer, as nccl-tests counts it. Only the root of a gather or scatter holds it."""
    if any(tensor.layout is not torch.strided for tensor in reads):
        raise NotImplementedError("a collective of a sparse tensor has a size that needs values")
    read_bytes, written_bytes = (sum(t.nbytes for t in side) for side in (reads, writes))
    if kind is CollectiveKind.GATHER:
        return members * read_bytes
    if kind is CollectiveKind.SCATTER:
        return members * written_bytes
    return max(read_bytes, written_bytes)
