"""SyncBatchNorm, which refuses the CPU: the kernels of BatchNorm, and its own collectives."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from itercast_schemas.nodes import CollectiveKind
from itercast_tracegen.pytorch.recording.events import DATA_RANKS, Communicator, Exchange, Wait
from itercast_tracegen.pytorch.recording.recorder import Recorder


def synchronized_norms(
    recorder: Recorder, group_of: Callable[[Any], Communicator]
) -> AbstractContextManager[Any]:
    """The sizes are those of `torch.nn.modules._functions.SyncBatchNorm`."""

    def exchange(kind: CollectiveKind, group: Communicator, size_bytes: int) -> None:
        layer, phase = recorder.tracker.locate()
        gathers = kind is CollectiveKind.ALL_GATHER
        event = Exchange(
            kind=kind,
            group=group,
            size_bytes=size_bytes * (len(group.members) or 1) if gathers else size_bytes,
            per_member=gathers and group == DATA_RANKS,
            layer=layer,
            phase=phase,
            autograd_number=None if gathers else recorder.tracker.autograd_number(),
            stream=recorder.current_stream(),
        )
        recorder.recording.events += event, Wait(event.stream, event)

    def forward(norm: nn.SyncBatchNorm, tensor: Tensor) -> Tensor:
        plain: Callable[[Any, Tensor], Tensor] = nn.BatchNorm1d.forward
        if not norm.training:
            return plain(norm, tensor)
        group = group_of(norm.process_group)
        value_bytes = torch.promote_types(tensor.dtype, torch.float32).itemsize
        sums_bytes = 2 * norm.num_features * value_bytes
        # A mean and a deviation for each channel, and the number of samples.
        exchange(CollectiveKind.ALL_GATHER, group, sums_bytes + value_bytes)
        result = plain(norm, tensor)
        if tensor.requires_grad and result.grad_fn is not None:
            result.grad_fn.register_prehook(
                lambda _: exchange(CollectiveKind.ALL_REDUCE, group, sums_bytes)
            )
        return result

    return patch.object(nn.SyncBatchNorm, "forward", forward)
