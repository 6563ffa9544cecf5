"""Times single kernels, with the host's clock or with CUDA events."""

import time
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import torch

_Result = TypeVar("_Result")
Elapsed: TypeAlias = Callable[[], float]
"""Gives a duration in seconds. It is read after the step, so that no kernel waits for the host."""


def timed(
    device: torch.device | None, work: Callable[[], _Result]
) -> tuple[_Result, Elapsed | None]:
    """Run `work`, and time it if a device is given."""
    if device is None:
        return work(), None
    if device.type == "cuda":
        return _timed_by_events(device, work)
    start_s = time.perf_counter()
    result = work()
    elapsed_s = time.perf_counter() - start_s
    return result, lambda: elapsed_s


def _timed_by_events(device: torch.device, work: Callable[[], _Result]) -> tuple[_Result, Elapsed]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.current_stream(device)
    start.record(stream)
    result = work()
    end.record(stream)

    def elapsed_s() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    return result, elapsed_s
