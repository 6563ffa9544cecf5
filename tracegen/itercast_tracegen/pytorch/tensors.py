"""Finds, replaces and sizes the tensors in nested values."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from itercast_schemas.errors import ExportError
from itercast_schemas.nodes import Shape
from itercast_tracegen.pytorch.internals import sparse_values

TORCH_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "complex128": torch.complex128,
    "complex64": torch.complex64,
    "int64": torch.int64,
    "int32": torch.int32,
    "int16": torch.int16,
    "int8": torch.int8,
    "uint64": torch.uint64,
    "uint32": torch.uint32,
    "uint16": torch.uint16,
    "uint8": torch.uint8,
    "bool": torch.bool,
}
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
SPARSE_INDEX_BYTES = 8


class TensorSpec(NamedTuple):
    """A tensor without its values."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def dense(
        cls, shape: Sequence[int], dtype: torch.dtype, like: Tensor | None = None
    ) -> "TensorSpec":
        """Without gaps, and with its dimensions in the memory order of `like`."""
        order = list(range(len(shape)))
        if like is not None and like.dim() == len(shape) and 0 not in like.stride():
            order.sort(key=like.stride().__getitem__, reverse=True)
        strides = {
            dim: math.prod(shape[inner] for inner in order[place + 1 :])
            for place, dim in enumerate(order)
        }
        return cls(tuple(shape), tuple(strides[dim] for dim in range(len(shape))), dtype)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def dtype_name(dtype: torch.dtype) -> str:
    if dtype in _NAMES:
        return _NAMES[dtype]
    if dtype.is_floating_point and dtype.itemsize == 1:
        return "fp8"
    raise ExportError(f"tensors of type {dtype} cannot be traced.")


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided


def touched_bytes(tensor: Tensor) -> int:
    """What one pass over it moves. A broadcast dimension is read once."""
    if is_sparse(tensor):
        return touched_bytes(sparse_values(tensor)) + sparse_index_bytes(tensor)
    strides = tensor.stride()
    if 0 not in strides:
        return tensor.numel() * tensor.element_size()
    sizes = (size for size, stride in zip(tensor.shape, strides, strict=True) if stride or not size)
    return math.prod(sizes) * tensor.element_size()


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(map(touched_bytes, tensors))


def sparse_index_bytes(tensor: Tensor) -> int:
    return len(sparse_values(tensor)) * tensor.sparse_dim() * SPARSE_INDEX_BYTES


def operands(values: Any) -> list[Tensor]:
    """The tensors among an operator's arguments or results, which nest only in lists."""
    if isinstance(values, Tensor):
        return [values]
    found = []
    if isinstance(values, list | tuple):
        for value in values:
            if isinstance(value, Tensor):
                found.append(value)
            elif isinstance(value, list | tuple):
                found += operands(value)
    return found


def named_tensors(value: Any, path: str = "") -> list[tuple[str, Tensor]]:
    """The tensors in sequences, mappings and dataclasses, each with its dotted path."""
    if isinstance(value, Tensor):
        return [(path, value)]
    return [
        found
        for key, part in _parts(value).items()
        for found in named_tensors(part, f"{path}.{key}" if path else str(key))
    ]


def map_tensors(value: Any, convert: Callable[[Tensor], Any]) -> Any:
    """`value` with each tensor converted. Only containers that hold tensors are copied."""
    if isinstance(value, Tensor):
        return convert(value)
    before = _parts(value)
    after = {key: map_tensors(part, convert) for key, part in before.items()}
    if all(after[key] is part for key, part in before.items()):
        return value
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(after.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return after
    result = copy.copy(value)
    for key, part in after.items():
        if isinstance(result, MutableMapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)
    return result


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {entry.name: getattr(value, entry.name, None) for entry in dataclasses.fields(value)}
    return {}
