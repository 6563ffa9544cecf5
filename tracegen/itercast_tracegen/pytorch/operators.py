"""What an operator's schema says about the memory that a call reads and writes."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from itercast_tracegen.pytorch import internals
from itercast_tracegen.pytorch.internals import Op
from itercast_tracegen.pytorch.tensors import operands


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These return aliases, although their schemas do not say so.
_UNDECLARED_VIEWS = names("""
    _unsafe_view unsafe_split unsafe_split_with_sizes _sparse_coo_tensor_with_dims_and_tensors
""")
_ALLOCATIONS = names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_SHAPE_ONLY = _ALLOCATIONS | names("""
    zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full
""")
_BATCH_NORMS = names("native_batch_norm cudnn_batch_norm miopen_batch_norm")


@dataclass(frozen=True)
class OperatorInfo:
    name: str
    """Without the overload, and without the namespace if that is `aten`."""
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    is_view: bool
    changes_shape: bool
    """It changes a tensor's shape or strides in place, and no values."""
    only_allocates: bool
    reads_only_shapes: bool
    is_composite: bool


@functools.cache
def info_of(op: Op) -> OperatorInfo:
    name = op.name().partition(".")[0].removeprefix("aten::")
    return OperatorInfo(
        name=name,
        arguments=internals.argument_names(op),
        written=internals.written_argument_names(op),
        is_view=op.is_view or name in _UNDECLARED_VIEWS,
        changes_shape=torch.Tag.inplace_view in op.tags,
        only_allocates=name in _ALLOCATIONS,
        reads_only_shapes=name in _SHAPE_ONLY,
        is_composite=internals.is_composite(op),
    )


class Call:
    """One call of an operator."""

    __slots__ = ("args", "info", "inputs", "kwargs", "op")

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.info = info_of(op)
        self.inputs = operands((*args, *kwargs.values()) if kwargs else args)

    def __getitem__(self, name: str) -> Any:
        """An argument by its name in the schema; None if it is absent or left at its default."""
        if name in self.info.arguments[: len(self.args)]:
            return self.args[self.info.arguments.index(name)]
        return self.kwargs.get(name)

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def read(self) -> list[Tensor]:
        return [] if self.info.reads_only_shapes else self.inputs

    def mutated(self) -> list[Tensor]:
        if self.info.name in _BATCH_NORMS and self["training"]:
            return operands([self["running_mean"], self["running_var"]])
        return operands([self[name] for name in self.info.written])
