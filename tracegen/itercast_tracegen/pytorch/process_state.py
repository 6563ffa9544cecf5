"""Makes an export repeatable, and leaves the process as it was."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.cuda.amp import common as amp_common

from itercast_tracegen.pytorch.precision import keeping_precision

_SEED = 0
# Operator overrides and module hooks are global, so exports take turns.
_ONE_EXPORT = threading.RLock()
_IS_EXPORTING = ContextVar("is_exporting", default=False)
_AUTOCAST_DEVICES = ("cpu", "cuda")


@contextmanager
def isolated() -> Iterator[None]:
    """Run users' code with seeded generators and gradients on, printing to standard error."""
    with _ONE_EXPORT, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        # What a file sets as it is imported, in a block of its own, holds for the whole export.
        if not _IS_EXPORTING.get():
            stack.callback(_IS_EXPORTING.reset, _IS_EXPORTING.set(True))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            stack.enter_context(keeping_precision())
        for device in _AUTOCAST_DEVICES:
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        # Without a GPU, torch switches a CUDA autocast off as it is made, as in a decorator.
        if not torch.cuda.is_available():
            stack.enter_context(
                patch.object(amp_common, "amp_definitely_not_available", lambda: False)
            )
            stack.enter_context(
                patch.object(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
            )
        stack.callback(_restore_default_device, torch.get_default_device())
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        reseed()
        yield


def reseed() -> None:
    random.seed(_SEED)
    np.random.seed(_SEED)
    torch.default_generator.manual_seed(_SEED)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(_SEED)


def watching(owner: Any, name: str, watch: Callable[..., None]) -> AbstractContextManager[Any]:
    """Calls `watch` with the positional arguments of each call of a method, before it runs."""
    method = getattr(owner, name)

    def watched(*args: Any, **kwargs: Any) -> Any:
        watch(*args)
        return method(*args, **kwargs)

    return patch.object(owner, name, watched)


@contextmanager
def watching_value_reads(watch: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """These two ways to read a tensor's values bypass the dispatcher."""
    with watching(torch.Tensor, "tolist", watch), watching(torch.Tensor, "numpy", watch):
        yield


def _restore_default_device(device: torch.device) -> None:
    if torch.get_default_device() != device:
        torch.set_default_device(None if device.type == "cpu" else device)
