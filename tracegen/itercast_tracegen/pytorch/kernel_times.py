"""Runs the step for real several times, and keeps each kernel's median time."""

from collections.abc import Callable, Iterable
from functools import partial
from statistics import median

import torch

from itercast_schemas.errors import ConfigError, ExportError
from itercast_tracegen.optimizers import OPTIMIZERS
from itercast_tracegen.pytorch.graph import MeasuredTimes
from itercast_tracegen.pytorch.recording.clocks import timed
from itercast_tracegen.pytorch.recording.events import GradientReady, Recording
from itercast_tracegen.pytorch.recording.memory_budget import MemoryBudget
from itercast_tracegen.pytorch.step import Step
from itercast_tracegen.pytorch.tensors import TORCH_DTYPES

WARM_UP_RUNS = 2
TIMED_RUNS = 5
_TORCH_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adamw-mixed": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
}
# A parameter or its master copy, its gradient and at most two states.
_COPIES_IN_AN_UPDATE = 4


def device_named(name: str) -> torch.device:
    kind, colon, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise ConfigError(f"--measure takes cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"--measure {name}: torch sees {torch.cuda.device_count()} CUDA device(s). "
            "Without --measure, times are estimated and no GPU is needed."
        )
    return torch.device(name)


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def measure(step: Step, device: torch.device, optimizer: str) -> tuple[Recording, MeasuredTimes]:
    runs = WARM_UP_RUNS + TIMED_RUNS
    samples_s, work = [], set()
    for run in range(runs):
        if step.progress is not None:
            step.progress(f"measuring: run {run + 1} of {runs}")
        recording = step.record(device)
        if run >= WARM_UP_RUNS:
            kernels = recording.kernels()
            samples_s.append([kernel.elapsed_s() for kernel in kernels if kernel.elapsed_s])
            work.add(tuple((kernel.name, kernel.input_shapes) for kernel in kernels))
    if len(work) > 1:
        raise ExportError(
            "--measure: the model runs different operators from one step to the next, even with "
            "the same inputs and seeds, so there are no medians to take."
        )
    kernels_s = [median(samples) for samples in zip(*samples_s, strict=True)]
    updates_s = _update_times(recording.gradients().values(), optimizer, device)
    return recording, MeasuredTimes(kernels_s, updates_s)


def _update_times(
    gradients: Iterable[GradientReady], optimizer: str, device: torch.device
) -> dict[str, float]:
    """A fused optimizer updates all parameters in one call, whose time is shared out by bytes."""
    if optimizer == "none":
        return {}
    sizes = {g.parameter.name: (g.elements, TORCH_DTYPES[g.dtype]) for g in gradients}
    if any(dtype.is_complex for _, dtype in sizes.values()):
        raise ExportError(
            "--measure: fused optimizers take no complex weights. Use --optimizer none."
        )
    shares = {name: elements * dtype.itemsize for name, (elements, dtype) in sizes.items()}
    total_bytes = sum(shares.values())
    if not total_bytes:
        return dict.fromkeys(shares, 0.0)
    update = _update(list(sizes.values()), optimizer, device)
    clocks = [timed(device, update)[1] for _ in range(WARM_UP_RUNS + TIMED_RUNS)]
    total_s = median(clock() for clock in clocks[WARM_UP_RUNS:] if clock)
    return {name: total_s * share / total_bytes for name, share in shares.items()}


def _update(
    sizes: list[tuple[int, torch.dtype]], optimizer: str, device: torch.device
) -> Callable[[], None]:
    """With master weights, it also copies the new values into the 16-bit parameters."""
    rule = OPTIMIZERS[optimizer]
    mixed = rule is not None and rule.mixed
    kept = [torch.promote_types(d, torch.float32) if mixed else d for _, d in sizes]
    needed_bytes = sum(
        count * (_COPIES_IN_AN_UPDATE * own.itemsize + (own != dtype) * dtype.itemsize)
        for (count, dtype), own in zip(sizes, kept, strict=True)
    )
    MemoryBudget.on(device).check(needed_bytes)
    weights, copies = [], []
    for (count, dtype), own in zip(sizes, kept, strict=True):
        weights.append(torch.ones(count, dtype=own, device=device))
        weights[-1].grad = torch.ones_like(weights[-1])
        if own != dtype:
            copies.append((weights[-1].to(dtype), weights[-1]))
    step = _TORCH_OPTIMIZERS[optimizer](weights, fused=True).step

    def update() -> None:
        step()
        for parameter, master in copies:
            parameter.copy_(master)

    return update
