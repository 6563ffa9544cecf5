"""Attaches a plan to a model on all ranks together, and takes it off again."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from itercast.runtime import agreement, internals
from itercast.runtime.bucket_layout import BucketLayout, lay_out_buckets
from itercast.runtime.hooks import Hooks
from itercast.runtime.reducer import Reducer, Streams, backend_for
from itercast.runtime.replica import Replica
from itercast_schemas.errors import ConfigError, ItercastError
from itercast_schemas.name_lists import some_of
from itercast_schemas.plan import Plan, load_plan

_PARAMETERS_UNDER_A_PLAN = WeakIdKeyDictionary()


class Runtime:
    """A plan at work on a model, as `apply` returns it. It stays at work until `remove`."""

    def __init__(self, hooks: Hooks, undo: ExitStack) -> None:
        self._hooks: Hooks | None = hooks
        self._undo = undo

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes inside it add up locally, until one outside is averaged."""
        if (hooks := self._hooks) is None:
            raise ConfigError("this runtime was removed. Apply the plan again.")
        before, hooks.syncing = hooks.syncing, False
        try:
            yield
        finally:
            hooks.syncing = before

    def remove(self) -> None:
        """Take the hooks off the model and close the streams. Every rank must call it."""
        self._hooks = None
        self._undo.close()


def apply(
    model: nn.Module,
    plan: Plan | str | os.PathLike[str],
    *,
    process_group: dist.ProcessGroup | None = None,
    grad_dtype: torch.dtype | str | None = None,
    sync_buffers: bool = True,
) -> Runtime:
    """Make `backward()` average the model's gradients over the ranks, as the plan says.

    Every member of `process_group`, by default the whole world, calls it, and receives the first
    member's parameters and buffers. `grad_dtype` is the type to send gradients in, as in `export`.
    With `sync_buffers`, each averaging also hands out the first member's buffers again.

    Raises ConfigError on every member if the plan cannot be run on one, or if they differ.
    """
    group = _group_or_world(process_group)
    with _on_device_of(model):
        try:
            replica, layout = _prepare(model, plan, grad_dtype, group)
        except ItercastError as problem:
            agreement.raise_together(str(problem), group)
            raise
        agreement.raise_together(None, group)
        agreement.check_same("model", replica.describe(), group)
        options = [f"sync_buffers={bool(sync_buffers)}"]
        agreement.check_same("plan", options + layout.describe(), group)
        if names := [name for bucket in layout.unplanned for name in bucket.parameters]:
            warnings.warn(
                f"The plan lacks the trainable {some_of(names)}. That is right if they got no "
                "gradient in the export. If they get one, it is averaged after backward, without "
                "overlap.",
                stacklevel=2,
            )
        internals.broadcast_from_first(list(replica.tensors().values()), group)
        numbers = (bucket.stream for bucket in layout.planned)
        streams = Streams(numbers, group, replica.device, agreement.fresh_name(group))
    undo = ExitStack()
    undo.callback(streams.close)
    hooks = Hooks(replica, Reducer(replica, layout, streams, group, sync_buffers))
    undo.callback(hooks.remove)
    for parameter in replica.trainable.values():
        _PARAMETERS_UNDER_A_PLAN[parameter] = True
        undo.callback(_PARAMETERS_UNDER_A_PLAN.pop, parameter)
    return Runtime(hooks, undo)


def _group_or_world(group: object) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise ConfigError("call torch.distributed.init_process_group before applying a plan.")
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, dist.ProcessGroup):
        raise ConfigError(
            f"process_group must be a process group that this rank belongs to, not {group!r}. "
            "Ranks outside the group do not call apply()."
        )
    return chosen


def _on_device_of(model: object) -> torch.cuda.device:
    """Under NCCL, Python objects travel through the current device. -1 leaves it as it is."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    return torch.cuda.device(next((each.device.index for each in parameters if each.is_cuda), -1))


def _prepare(
    model: nn.Module, plan: object, grad_dtype: torch.dtype | str | None, group: dist.ProcessGroup
) -> tuple[Replica, BucketLayout]:
    if not isinstance(plan, Plan | str | os.PathLike):
        raise ConfigError(
            f"the plan must be a Plan, such as simulate(...).plan, or the path of its file, "
            f"not a {type(plan).__name__}."
        )
    replica = Replica(model)
    if taken := [n for n, each in replica.trainable.items() if each in _PARAMETERS_UNDER_A_PLAN]:
        raise ConfigError(f"a plan is already applied to {some_of(taken)}. Call remove() first.")
    if backend_for(group, replica.device) == "nccl" and replica.sparse:
        raise ConfigError(
            f"NCCL cannot sum the sparse gradients of {some_of(sorted(replica.sparse))}. "
            "Set sparse=False, or use gloo."
        )
    return replica, lay_out_buckets(load_plan(plan), replica, grad_dtype)
