"""Notices when a model's code asks whether it is one of several ranks."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from itercast_tracegen.pytorch.process_state import patched

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_MESSENGERS = (f"{__name__}.", "os.", "collections.abc.", "torch.distributed.")
_OWN_BUSINESS = ("torch.", "importlib.", "itercast_tracegen.")


@dataclass
class Queries:
    were_made: bool = False


@contextmanager
def world_queries() -> Iterator[Queries]:
    """`is_initialized`, `get_world_size` and their like all look at the default group."""
    queries = Queries()
    groups, environment = type(dist.group), type(os.environ)
    default_group, variable = vars(groups)["WORLD"], environment.__getitem__

    def note() -> None:
        frames = traceback.walk_stack(sys._getframe())
        modules = (f"{frame.f_globals.get('__name__')}." for frame, _ in frames)
        asker = next(module for module in modules if not module.startswith(_MESSENGERS))
        queries.were_made |= not asker.startswith(_OWN_BUSINESS)

    def read_group(owner: type) -> Any:
        note()
        return default_group.fget(owner)

    def read_variable(variables: Any, name: str) -> Any:
        if name in _VARIABLES:
            note()
        return variable(variables, name)

    with (
        patched(groups, "WORLD", default_group.getter(read_group)),
        patched(environment, "__getitem__", read_variable),
    ):
        yield queries
