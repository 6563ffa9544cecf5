"""Follows each storage from its first use until torch frees it."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from itercast_schemas.nodes import TensorRole
from itercast_tracegen.pytorch.internals import local_part, sparse_values
from itercast_tracegen.pytorch.recording.events import Allocation
from itercast_tracegen.pytorch.tensors import dtype_name, is_sparse, sparse_index_bytes


class Storages:
    def __init__(self, on_free: Callable[[Allocation], None]) -> None:
        self.live_bytes = 0
        self._on_free = on_free
        # torch keeps a storage's Python object for exactly as long as the storage itself.
        self._live: dict[int, tuple[Allocation, weakref.ref[torch.UntypedStorage]]] = {}
        self._emptied: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def find(self, tensor: Tensor) -> Allocation | None:
        entry = self._live.get(id(_storage(tensor)))
        return entry[0] if entry else None

    def add(self, tensor: Tensor, role: TensorRole, name: str = "") -> Allocation:
        """The tensor's allocation, which gets `role` and `name` if it is new."""
        storage = _storage(tensor)
        key = id(storage)
        if key not in self._live:
            role = TensorRole.ACTIVATION if storage in self._emptied else role
            allocation = Allocation(role, 0, 0, dtype_name(tensor.dtype), name)
            self._live[key] = allocation, weakref.ref(storage, lambda _: self._free(key))
        allocation = self._live[key][0]
        size_bytes = storage.nbytes() + (sparse_index_bytes(tensor) if is_sparse(tensor) else 0)
        if size_bytes > allocation.size_bytes:
            self.live_bytes += size_bytes - allocation.size_bytes
            allocation.size_bytes = size_bytes
            allocation.elements = storage.nbytes() // tensor.element_size()
        return allocation

    def release(self, storage: torch.UntypedStorage) -> None:
        """It gives up its memory and lives on. What it holds later is a new activation."""
        self._emptied.add(storage)
        if id(storage) in self._live:
            self._free(id(storage))

    def close(self) -> None:
        self._live.clear()

    def _free(self, key: int) -> None:
        allocation, _ = self._live.pop(key)
        self.live_bytes -= allocation.size_bytes
        self._on_free(allocation)


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    return (sparse_values(tensor) if is_sparse(tensor) else local_part(tensor)).untyped_storage()
