"""Makes this process one rank of a world whose other ranks do not exist."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from itercast_schemas.errors import ExportError
from itercast_tracegen.pytorch.distributed import internals
from itercast_tracegen.pytorch.distributed.torch_patches import substitutes
from itercast_tracegen.pytorch.process_state import patched


@dataclass
class World:
    rank: int
    size: int
    rank_was_read: bool = False
    """Code that never learns its rank does the same on all ranks."""


@contextmanager
def fake_world(rank: int, size: int) -> Iterator[World]:
    if dist.is_initialized():
        raise ExportError(
            "a sharded model is traced on a fake process group, and this process has a group of "
            "its own. Export before init_process_group(), or in another process."
        )
    world = World(rank, size)
    with ExitStack() as stack:
        # torch installs a hook that puts the rank before every traceback.
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        internals.forget_sharding_decisions()
        stack.callback(internals.forget_sharding_decisions)
        internals.start_fake_group(rank, size)
        stack.callback(_destroy_groups)
        stack.enter_context(internals.only_fake_groups())
        stack.enter_context(internals.hiding_sharding_decisions())
        stack.enter_context(substitutes())
        stack.enter_context(_environment(RANK=rank, WORLD_SIZE=size, LOCAL_RANK=0))
        stack.enter_context(_watching_rank(world))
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


@contextmanager
def _watching_rank(world: World) -> Iterator[None]:
    environment = type(os.environ)
    group_rank, variable = dist.ProcessGroup.rank, environment.__getitem__

    def read_group(group: dist.ProcessGroup) -> int:
        world.rank_was_read = True
        return group_rank(group)

    def read_variable(variables: Any, name: str) -> Any:
        world.rank_was_read |= name == "RANK"
        return variable(variables, name)

    with (
        patched(dist.ProcessGroup, "rank", read_group),
        patched(environment, "__getitem__", read_variable),
    ):
        yield
