"""Makes this process one rank of a world whose other ranks do not exist."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch.distributed as dist

from itercast_schemas.errors import ExportError
from itercast_tracegen.pytorch.distributed import internals
from itercast_tracegen.pytorch.distributed.torch_patches import torch_without_peers
from itercast_tracegen.pytorch.process_state import watching


@dataclass
class World:
    rank_was_read: bool = False
    """Code that never learns its rank does the same on all ranks."""


@contextmanager
def fake_world(rank: int, size: int) -> Iterator[World]:
    if dist.is_initialized():
        raise ExportError(
            "a sharded model is traced on a fake process group, and this process has a group of "
            "its own. Export before init_process_group(), or in another process."
        )
    world = World()

    def note_read(_owner: object, name: str = "RANK") -> None:
        world.rank_was_read |= name == "RANK"

    with ExitStack() as stack:
        # torch installs a hook that puts the rank before every traceback.
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        internals.forget_sharding_decisions()
        stack.callback(internals.forget_sharding_decisions)
        internals.start_fake_group(rank, size)
        stack.callback(_destroy_groups)
        stack.enter_context(internals.only_fake_groups())
        stack.enter_context(internals.hiding_sharding_decisions())
        stack.enter_context(torch_without_peers())
        stack.enter_context(_environment(RANK=rank, WORLD_SIZE=size, LOCAL_RANK=0))
        stack.enter_context(watching(dist.ProcessGroup, "rank", note_read))
        stack.enter_context(watching(type(os.environ), "__getitem__", note_read))
        yield world


def _destroy_groups() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _environment(**values: int) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
