"""Notices when a model's code asks whether it is one of several ranks."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from itercast_tracegen.pytorch.process_state import watching

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_MESSENGERS = (
    f"{__name__}.",
    f"{watching.__module__}.",
    "os.",
    "collections.abc.",
    "torch.distributed.",
)
_OWN_BUSINESS = ("torch.", "importlib.", "itercast_tracegen.")


@contextmanager
def world_queries() -> Iterator[set[str]]:
    """The modules that ask. `is_initialized` and its like all look at the default group."""
    askers: set[str] = set()
    groups = type(dist.group)
    default_group = vars(groups)["WORLD"]

    def note() -> None:
        frames = traceback.walk_stack(sys._getframe())
        modules = (f"{frame.f_globals.get('__name__')}." for frame, _ in frames)
        asker = next(module for module in modules if not module.startswith(_MESSENGERS))
        if not asker.startswith(_OWN_BUSINESS):
            askers.add(asker)

    def read_group(owner: type) -> Any:
        note()
        return default_group.fget(owner)

    def read_variable(_variables: object, name: str) -> None:
        if name in _VARIABLES:
            note()

    with (
        patch.object(groups, "WORLD", default_group.getter(read_group)),
        watching(type(os.environ), "__getitem__", read_variable),
    ):
        yield askers
