"""How one operator runs in training: its forward kernel and the kernels of its backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from itercast_schemas.nodes import Cost, OperatorKind
from itercast_tracegen import costs
from itercast_tracegen.onnx.program import Op, Value

Kernel: TypeAlias = Callable[[int], Cost]
"""Gives a kernel's cost from the bytes of the tensors that it reads and writes."""


@dataclass(frozen=True)
class BackwardStep:
    """Turns the gradients of an operator's results into those of some of its inputs."""

    targets: Sequence[Value]
    """It runs if one of these needs a gradient, or always if there are none."""
    kernel: Kernel | None = None
    """None if the targets' gradients are views of the result's."""
    saved: Sequence[Value] = ()
    """The forward values that it reads, which stay in memory until then."""


@dataclass(frozen=True)
class OpKernels:
    forward: Kernel | None
    """None if the results are views of the first input, or of joined weights."""
    backward: Sequence[BackwardStep] = ()
    stash: Sequence[Value] = ()
    """What the forward kernel writes only for the backward pass, such as a dropout mask."""


Rule: TypeAlias = Callable[[Op], OpKernels]


def streaming(kind: OperatorKind, over: Value) -> Kernel:
    return lambda moved_bytes: costs.streaming(kind, over.elements, over.dtype, moved_bytes)
