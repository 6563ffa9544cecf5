"""Operators that a GPU runs as one kernel each way, and that torch splits up on the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from itercast_schemas.nodes import Cost
from itercast_tracegen.pytorch import internals
from itercast_tracegen.pytorch.recording.clocks import Elapsed, timed
from itercast_tracegen.pytorch.recording.recorder import Recorder
from itercast_tracegen.pytorch.tensors import TensorSpec, operands, total_bytes


@dataclass(frozen=True)
class FusedKernel:
    """Describes one call. It must hold no operand, or that would outlive its real lifetime."""

    name: str
    native: Callable[..., Any]
    """torch's own implementation, for a run on real tensors."""
    outputs: Sequence[TensorSpec]
    workspace: TensorSpec
    """What the forward kernel leaves for the backward kernel."""
    keeps_output: bool
    forward_cost: Callable[[int], Cost]
    """From the bytes moved."""
    backward_cost: Callable[[int, Sequence[bool]], Cost]
    """From the bytes moved, and which operands need a gradient."""

    def __call__(self, recorder: Recorder, *inputs: Tensor) -> tuple[Tensor, ...]:
        apply: Callable[..., tuple[Tensor, ...]] = _FusedFunction.apply
        return apply(recorder, self, *inputs)


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, fused: FusedKernel, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        place = recorder.tracker.locate(is_forward_kernel=True)
        elapsed_s = None
        with internals.outside_dispatch_modes():
            results = [recorder.new_tensor(f, inputs[0]) for f in (*fused.outputs, fused.workspace)]
            if recorder.weightless is None:
                needed = [tensor.requires_grad for tensor in inputs]
                _, values, elapsed_s = _run_native(fused, inputs, needed, recorder.timed_on)
                _fill(results[:-1], values)
            cost = fused.forward_cost(total_bytes([*inputs, *results]))
            recorder.add_kernel(fused.name, cost, place, inputs, results, elapsed_s)
        *outputs, workspace = results
        ctx.recorder, ctx.fused = recorder, fused
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, workspace, *outputs[: fused.keeps_output])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        recorder, fused, needed = ctx.recorder, ctx.fused, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():
            hint = ". Use --attention eager" if fused.name == "attention" else ""
            raise NotImplementedError(f"fused {fused.name} has no second derivative{hint}")
        saved = ctx.saved_tensors
        inputs = saved[: len(needed)]
        place = recorder.tracker.locate()
        elapsed_s = None
        with internals.outside_dispatch_modes():
            wanted = [tensor for tensor, needs in zip(inputs, needed, strict=True) if needs]
            gradients = [
                recorder.new_tensor(TensorSpec.dense(t.shape, t.dtype, t), inputs[0])
                for t in wanted
            ]
            if recorder.weightless is None:
                values, elapsed_s = _differentiate(fused, inputs, needed, incoming, recorder)
                _fill(gradients, values)
            reads = [*operands(incoming), *saved]
            cost = fused.backward_cost(total_bytes(reads + gradients), needed)
            recorder.add_kernel(f"{fused.name}_backward", cost, place, reads, gradients, elapsed_s)
        remaining = iter(gradients)
        return None, None, *(next(remaining) if needs else None for needs in needed)


def _fill(targets: Sequence[Tensor], values: Sequence[Tensor | None]) -> None:
    """Copying gives real runs the layouts, and so the kernels, of weightless ones."""
    for target, value in zip(targets, values, strict=True):
        if value is None:
            target.zero_()
        else:
            target.copy_(value.detach())


def _run_native(
    fused: FusedKernel,
    inputs: Sequence[Tensor],
    needed: Sequence[bool],
    timed_on: torch.device | None,
) -> tuple[list[Tensor], list[Tensor], Elapsed | None]:
    """Run it on a graph of its own, which a surrounding checkpoint does not see."""
    leaves = [t.detach().requires_grad_(needs) for t, needs in zip(inputs, needed, strict=True)]
    with (
        torch.enable_grad(),
        torch.autocast(inputs[0].device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        result, elapsed_s = timed(timed_on, lambda: fused.native(*leaves))
    return leaves, operands(result), elapsed_s


def _differentiate(
    fused: FusedKernel,
    inputs: Sequence[Tensor],
    needed: Sequence[bool],
    incoming: Sequence[Tensor | None],
    recorder: Recorder,
) -> tuple[Sequence[Tensor | None], Elapsed | None]:
    """The forward runs again, untimed, because keeping its graph would distort lifetimes."""
    leaves, outputs, _ = _run_native(fused, inputs, needed, None)
    used = [out for out, gradient in zip(outputs, incoming, strict=True) if gradient is not None]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return timed(
        recorder.timed_on,
        lambda: torch.autograd.grad(used, wanted, operands(incoming), allow_unused=True),
    )
