"""Adds to a recording what the model's DistributedDataParallel wrappers would send."""

import inspect
import shlex
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from itercast_schemas.errors import ExportError
from itercast_schemas.nodes import CollectiveKind, DdpSettings, Phase, TensorRole
from itercast_tracegen.pytorch.recording.events import (
    Allocation,
    Communicator,
    DdpReduction,
    Exchange,
    GradientReady,
    Kernel,
    Recording,
    Wait,
)

_SENT_DTYPES: dict[Any, str | None] = {
    default_hooks.allreduce_hook: None,
    default_hooks.fp16_compress_hook: "fp16",
    default_hooks.bf16_compress_hook: "bf16",
    "BuiltinCommHookType.ALLREDUCE": None,
    "BuiltinCommHookType.FP16_COMPRESS": "fp16",
}
_WRAPPED_DTYPES = {"fp16_compress_wrapper_hook": "fp16", "bf16_compress_wrapper_hook": "bf16"}
_USED_FLAG_BYTES = 4


def add_wrappers(
    recording: Recording,
    wrappers: list[DistributedDataParallel],
    root: nn.Module,
    group_of: Callable[[Any], Communicator],
) -> None:
    """`root` is the model without them. Both hold the tensors that were recorded."""
    names: dict[Tensor, str] = {each: name for name, each in root.named_parameters()}
    for number, wrapper in enumerate(wrappers):
        _check_traceable(wrapper)
        ignored = wrapper.parameters_to_ignore
        own = {name: each for name, each in wrapper.module.named_parameters() if each.requires_grad}
        reduced = [names[each] for name, each in own.items() if name not in ignored]
        recording.wrapped |= {names[own[name]]: DdpReduction(None) for name in own.keys() & ignored}
        group, (sent_dtype, hook_group) = group_of(wrapper.process_group), _hook_of(wrapper)
        summing = group if hook_group is None else group_of(hook_group)
        settings = _settings(wrapper, number)
        searches = wrapper.find_unused_parameters and not wrapper.static_graph
        for place, name in enumerate(reduced):
            placed = replace(settings, place=place) if searches else settings
            recording.wrapped[name] = DdpReduction(summing, placed, sent_dtype)
        if searches or wrapper.static_graph:
            _add_unused(recording, wrapper, reduced)
        collective = partial(Exchange, group=group, layer="", once_per_step=True)
        if searches:
            size_bytes = _USED_FLAG_BYTES * len(reduced)
            flags = collective(
                kind=CollectiveKind.ALL_REDUCE, size_bytes=size_bytes, phase=Phase.BACKWARD
            )
            recording.events.append(flags)
        for size_bytes in reversed(_broadcasts_bytes(wrapper)):
            buffers = collective(
                kind=CollectiveKind.BROADCAST, size_bytes=size_bytes, phase=Phase.FORWARD
            )
            recording.events[:0] = buffers, Wait(0, buffers)


def _check_traceable(wrapper: DistributedDataParallel) -> None:
    if wrapper.mixed_precision is not None:
        raise ExportError(
            "DistributedDataParallel's mixed_precision cannot be traced. Use --autocast for the "
            "type of the products, and --grad-dtype for that of the gradients."
        )
    if wrapper._delay_all_reduce_params:
        raise ExportError(
            "DistributedDataParallel's delay_all_reduce_named_params cannot be traced. Leave it "
            "out, and give those parameters a bucket of their own in a --plan."
        )


def _settings(wrapper: DistributedDataParallel, number: int) -> DdpSettings:
    config = wrapper._bucket_config
    has_cap = config.first_bucket_bytes_cap == config.bucket_bytes_cap
    return DdpSettings(
        wrapper=number,
        caps_bytes=config.per_bucket_bytes_caps or ((config.bucket_bytes_cap,) if has_cap else ()),
        bucket_view=bool(wrapper.gradient_as_bucket_view),
    )


def _hook_of(wrapper: DistributedDataParallel) -> tuple[str | None, Any]:
    """The type in which its communication hook sends, and the process group that it was given."""
    if not wrapper._comm_hooks:
        # Only the log remembers a hook that is written in C++.
        logged = wrapper._get_ddp_logging_data() if wrapper.logger else {}
        return _SENT_DTYPES.get(logged.get("comm_hook")), None
    hook, group = wrapper._comm_hooks[0]
    dtype = None
    while (name := getattr(hook, "__name__", repr(hook))) in _WRAPPED_DTYPES:
        dtype, hook = _WRAPPED_DTYPES[name], inspect.getclosurevars(hook).nonlocals["hook"]
    if hook not in _SENT_DTYPES:
        raise ExportError(
            f"the communication hook {name} cannot be traced: only torch's hooks for a plain, "
            "fp16 or bf16 all-reduce can. --grad-dtype sends gradients in another type."
        )
    return _SENT_DTYPES[hook] or dtype, group


def _add_unused(recording: Recording, wrapper: DistributedDataParallel, names: list[str]) -> None:
    """A search finds them as backward starts. A static graph puts them in its last buckets."""
    unused = set(names) - {parameter.name for parameter in recording.gradients()}
    if unused and wrapper.skip_all_reduce_unused_params:
        raise ExportError(
            "DistributedDataParallel's skip_all_reduce_unused_params cannot be traced. Freeze the "
            f"parameters that get no gradient, as with --freeze {shlex.quote(min(unused))}."
        )
    events = recording.events
    backward = (n for n, e in enumerate(events) if isinstance(e, Kernel) and e.phase != "forward")
    start = len(events) if wrapper.static_graph else next(backward, len(events))
    events[start:start] = (
        GradientReady(
            parameter=each,
            gradient=Allocation(TensorRole.GRADIENT, each.elements, each.size_bytes, each.dtype),
            dtype=each.dtype,
            elements=each.elements,
            sparse_index_bytes=None,
            is_unused=True,
        )
        for each in recording.resident
        if each.name in unused
    )


def _broadcasts_bytes(wrapper: DistributedDataParallel) -> list[int]:
    """Before the forward pass, the first rank hands out its buffers, those of one type together."""
    by_dtype: Counter[object] = Counter()
    for name, buffer in wrapper.module.named_buffers() if wrapper.forward_sync_buffers else ():
        if name not in wrapper.parameters_to_ignore:
            by_dtype[buffer.dtype] += buffer.nbytes
    return list(by_dtype.values())
