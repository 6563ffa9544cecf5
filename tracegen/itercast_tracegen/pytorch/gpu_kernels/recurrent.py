"""A stack of recurrent layers as one kernel each way, which is how torch calls cuDNN."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from itercast_schemas.nodes import Cost
from itercast_tracegen import costs
from itercast_tracegen.pytorch import internals
from itercast_tracegen.pytorch.gpu_kernels.fused import FusedKernel
from itercast_tracegen.pytorch.internals import Op
from itercast_tracegen.pytorch.operators import Call
from itercast_tracegen.pytorch.precision import at_current_precision
from itercast_tracegen.pytorch.recording.recorder import Recorder
from itercast_tracegen.pytorch.tensors import TensorSpec, dtype_name, map_tensors, operands

RECURRENT = [
    getattr(getattr(torch.ops.aten, cell), overload)
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload in ("input", "data")
]


@dataclass(frozen=True)
class _Stack:
    steps: int
    batch: int
    tokens: int
    """Less than steps times batch for a packed sequence."""
    directions: int
    states: int
    matrices: list[list[tuple[int, int]]]
    """For each layer and direction: (operand position, elements) of the input's matrix, the
    state's and, if there is one, the projection's."""
    gate_rows: int
    dtype: str

    def forward_cost(self, moved_bytes: int) -> Cost:
        elements = sum(size for cell in self.matrices for _, size in cell)
        return self._cost(self.tokens * elements, moved_bytes)

    def backward_cost(self, moved_bytes: int, needed: Sequence[bool]) -> Cost:
        """A product for each matrix's gradient, and one for each gradient that passes through."""
        products = 0
        # The first step passes a gradient on only if the initial state wants it.
        passing_back = self.tokens - (0 if needed[1] else self.batch)
        for index, cell in enumerate(self.matrices):
            (_, of_input), (_, of_state), *projection = cell
            products += self.tokens * sum(size for position, size in cell if needed[position])
            products += passing_back * of_state + self.tokens * sum(size for _, size in projection)
            if index >= self.directions or needed[0]:
                products += self.tokens * of_input
        return self._cost(products, moved_bytes)

    def _cost(self, multiply_adds: int, moved_bytes: int) -> Cost:
        steps = self.steps * len(self.matrices)
        columns = max(1, round(multiply_adds / (steps * self.batch * self.gate_rows)))
        cost = costs.recurrent(steps, self.batch, self.gate_rows, columns, self.dtype, moved_bytes)
        return at_current_precision(replace(cost, flops=2 * multiply_adds))


def run_recurrent(recorder: Recorder, op: Op, *args: Any) -> tuple[Tensor, ...]:
    """Takes the place of `op`, one of RECURRENT."""
    call = Call(op, args, {})
    inputs = operands([args[0], call["hx"], call["params"]])
    device_type = inputs[0].device.type
    if torch.is_autocast_enabled(device_type):
        inputs = [tensor.to(torch.get_autocast_dtype(device_type)) for tensor in inputs]
    stack = _describe(call, inputs)
    sequence, states = inputs[0], inputs[1 : 1 + stack.states]
    dtype = sequence.dtype
    output = (*sequence.shape[:-1], stack.directions * states[0].shape[-1])
    # Each cell keeps its gates and its states for every token.
    kept = stack.gate_rows + sum(state.shape[-1] for state in states)
    fused = FusedKernel(
        name=call.info.name,
        native=_native(call),
        outputs=[TensorSpec.dense(s, dtype) for s in (output, *(state.shape for state in states))],
        workspace=TensorSpec.dense((len(stack.matrices), stack.tokens, kept), dtype),
        keeps_output=True,
        forward_cost=stack.forward_cost,
        backward_cost=stack.backward_cost,
    )
    return fused(recorder, *inputs)


def _describe(call: Call, inputs: list[Tensor]) -> _Stack:
    sequence, batch = inputs[0], inputs[1].shape[1]
    states = len(operands(call["hx"]))
    directions = 2 if call["bidirectional"] else 1
    per_cell = len(call["params"]) // (call["num_layers"] * directions)
    tokens = sequence.shape[:-1].numel()
    return _Stack(
        steps=tokens // batch if call["batch_sizes"] is None else len(call["batch_sizes"]),
        batch=batch,
        tokens=tokens,
        directions=directions,
        states=states,
        matrices=[
            [
                (at, inputs[at].numel())
                for at in range(start, start + per_cell)
                if inputs[at].dim() == 2
            ]
            for start in range(1 + states, len(inputs), per_cell)
        ],
        gate_rows=len(inputs[1 + states]),
        dtype=dtype_name(sequence.dtype),
    )


def _native(call: Call) -> Any:
    """The same call on other operands. Only a packed sequence's batch sizes stay."""
    op, batch_sizes, blank = call.op, call["batch_sizes"], torch.empty(0)
    template = map_tensors(call.args, lambda tensor: tensor if tensor is batch_sizes else blank)

    def native(*inputs: Tensor) -> Any:
        remaining = iter(inputs)
        args = map_tensors(template, lambda tensor: next(remaining) if tensor is blank else tensor)
        return internals.run_composite(op, *args)

    return native
