"""Writes the forward pass into a trace, and derives the backward pass from it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from itercast_schemas.nodes import OperatorKind, Phase, TensorRole
from itercast_tracegen.builder import GraphBuilder
from itercast_tracegen.onnx.cost_rules.kernels import BackwardStep, Kernel, streaming
from itercast_tracegen.onnx.cost_rules.operators import JOINED_WEIGHTS, kernels_of
from itercast_tracegen.onnx.program import Op, Value


def _differentiable_inputs(op: Op) -> list[Value]:
    return [value for step in kernels_of(op).backward for value in step.targets if value.is_float]


def reached_from(losses: Iterable[Value], ops: list[Op]) -> set[Value]:
    """The values that a gradient of `losses` can reach."""
    reached = set(losses)
    for op in reversed(ops):
        if not reached.isdisjoint(op.results):
            reached.update(_differentiable_inputs(op))
    return reached


def spread_from_parameters(ops: list[Op]) -> None:
    """What is computed from a weight is not constant, and needs a gradient if the weight does."""
    for op in ops:
        varies = any(value.data is None for value in op.operands)
        trains = any(value.requires_grad for value in _differentiable_inputs(op))
        for result in op.results:
            result.requires_grad = trains and result.is_float
            if varies:
                result.data = None


def in_order_of_need(ops: list[Op]) -> list[Op]:
    """Moves the work on weights alone to just before its first use.

    Exporters may put it at the very start, which would make those gradients ready last.
    """
    position = {op: index for index, op in enumerate(ops)}
    waiting: dict[Op, None] = {}
    ordered: list[Op] = []
    for op in ops:
        follows_inputs = any(
            v.role is TensorRole.INPUT or (v.producer in position and v.producer not in waiting)
            for v in op.operands
        )
        if not follows_inputs:
            waiting[op] = None
            continue
        needed, pending = [], [op]
        while pending:
            needed.append(pending.pop())
            for value in needed[-1].operands:
                if value.producer in waiting:
                    del waiting[value.producer]
                    pending.append(value.producer)
        ordered += sorted(needed, key=position.__getitem__)
    return ordered + list(waiting)


class TrainingStep:
    """One forward and backward pass. A value's gradient is a value of its own."""

    def __init__(self, builder: GraphBuilder, ops: list[Op], grad_dtype: str | None) -> None:
        self._builder, self._grad_dtype = builder, grad_dtype
        self._kernels = {op: kernels_of(op) for op in ops}
        self._tensors: dict[Value, int] = {}
        self._parts: dict[Value, Sequence[Value]] = {}
        """Joined weights and their gradients have no tensor of their own, but one for each part."""
        self._gradients: dict[Value, Value] = {}
        self._shared: set[int] = set()
        """Gradient tensors that several values alias, so that no parameter can own them."""
        self._forward_nodes: dict[Op, int] = {}
        self._origin: int | None = None
        """The forward node that the backward pass has got back to."""

    def declare(self, values: Iterable[Value]) -> None:
        for value in values:
            self._allocate(value, value.role)

    def forward(self) -> None:
        for op, kernels in self._kernels.items():
            if kernels.forward is None:
                parts = op.operands if op.type == JOINED_WEIGHTS else self._parts_of(op.input(0))
                if len(parts) > 1:
                    self._parts.update(dict.fromkeys(op.results, parts))
                else:
                    self._tensors.update(dict.fromkeys(op.results, self._tensor_of(parts[0])))
                continue
            writes = [*op.results, *(kernels.stash if op.result.requires_grad else ())]
            self._forward_nodes[op] = len(self._builder.nodes)
            self._run(op.type, kernels.forward, op.layer, Phase.FORWARD, op.operands, writes)

    def backward(self, losses: Sequence[Value]) -> None:
        self._start_from(losses)
        reached = reached_from(losses, list(self._kernels))
        work = [
            (op, step, targets)
            for op, kernels in reversed(self._kernels.items())
            if any(value in reached and value.requires_grad for value in op.results)
            for step in kernels.backward
            if (targets := [v for v in step.targets if v.requires_grad]) or not step.targets
        ]
        remaining = Counter(target for _, _, targets in work for target in targets)
        views = Counter(op for op, step, targets in work for _ in targets if step.kernel is None)
        for op, step, targets in work:
            self._origin = self._forward_nodes.get(op, self._origin)
            self._step_back(op, step, targets, shares=views[op] > 1)
            for target in targets:
                remaining[target] -= 1
                if target.role is TensorRole.PARAMETER and not remaining[target]:
                    self._reduce(target, op.layer)

    def _start_from(self, losses: Sequence[Value]) -> None:
        totals = {loss: loss if loss.elements == 1 else loss.like(()) for loss in losses}
        for loss, total in totals.items():
            if total is not loss:
                kernel = streaming(OperatorKind.REDUCTION, loss)
                self._run("Loss", kernel, "", Phase.FORWARD, [loss], [total])
        for loss, total in totals.items():
            seed = self._gradients[loss] = loss.like()
            kernel = streaming(OperatorKind.COPY, loss)
            self._run("LossGrad", kernel, "", Phase.BACKWARD, [total], [seed])

    def _step_back(self, op: Op, step: BackwardStep, targets: list[Value], *, shares: bool) -> None:
        incoming = [self._gradients[value] for value in op.results if value in self._gradients]
        if step.kernel is None and incoming[0] in self._parts:
            by_weight = dict(zip(op.operands, self._parts[incoming[0]], strict=True))
            outgoing = [by_weight[target] for target in targets]
        elif step.kernel is None:
            outgoing = [target.like() for target in targets]
            tensor = self._tensors[incoming[0]]
            self._tensors.update(dict.fromkeys(outgoing, tensor))
            if shares:
                self._shared.add(tensor)
        else:
            reads, outgoing = [*incoming, *step.saved], list(map(self._new_gradient, targets))
            self._run(f"{op.type}Grad", step.kernel, op.layer, Phase.BACKWARD, reads, outgoing)
        for target, gradient in zip(targets, outgoing, strict=True):
            self._accumulate(target, gradient, op.layer)

    def _new_gradient(self, target: Value) -> Value:
        gradient = target.like()
        if target.producer and target.producer.type == JOINED_WEIGHTS:
            self._parts[gradient] = [weight.like() for weight in target.producer.operands]
        return gradient

    def _accumulate(self, target: Value, gradient: Value, layer: str) -> None:
        if earlier := self._gradients.get(target):
            parts, gradient = [earlier, gradient], self._new_gradient(target)
            kernel = streaming(OperatorKind.ELEMENTWISE, target)
            self._run("AccumulateGrad", kernel, layer, Phase.BACKWARD, parts, [gradient])
        self._gradients[target] = gradient

    def _reduce(self, parameter: Value, layer: str) -> None:
        gradient = self._gradients[parameter]
        tensor = self._builder.tensors[self._tensors[gradient]]
        if tensor.id in self._shared or tensor.elements != parameter.elements:
            view, gradient = gradient, parameter.like()
            kernel = streaming(OperatorKind.COPY, parameter)
            self._run("CopyGrad", kernel, layer, Phase.BACKWARD, [view], [gradient])
        self._builder.add_gradient(
            self._tensors[parameter], self._tensors[gradient], layer=layer, dtype=self._grad_dtype
        )

    def _run(
        self,
        name: str,
        kernel: Kernel,
        layer: str,
        phase: Phase,
        reads: Sequence[Value],
        writes: Sequence[Value],
    ) -> None:
        # Known numbers, such as axes and scales, are a kernel's arguments and not its traffic.
        reads = [v for v in dict.fromkeys(reads) if v.data is None or (v.is_float and v.shape)]
        # A broadcast view is larger than the memory behind it.
        moved_bytes = sum(value.size_bytes for value in writes) + sum(
            min(value.size_bytes, self._bytes_behind(value)) for value in reads
        )
        reads = [part for value in reads for part in self._parts_of(value)]
        writes = [part for value in writes for part in self._parts_of(value)]
        self._builder.add_compute(
            name,
            kernel(moved_bytes),
            layer=layer,
            phase=phase,
            origin=self._origin,
            reads=[self._tensor_of(value) for value in reads],
            writes=[self._allocate(value, TensorRole.ACTIVATION) for value in writes],
            input_shapes=tuple(value.shape for value in reads),
            output_shapes=tuple(value.shape for value in writes),
        )

    def _parts_of(self, value: Value) -> Sequence[Value]:
        return self._parts.get(value, [value])

    def _bytes_behind(self, value: Value) -> int:
        tensors = [self._tensor_of(part) for part in self._parts_of(value)]
        return sum(self._builder.tensors[tensor].size_bytes for tensor in tensors)

    def _tensor_of(self, value: Value) -> int:
        """What no operator has written is a constant."""
        if value in self._tensors:
            return self._tensors[value]
        return self._allocate(value, TensorRole.BUFFER)

    def _allocate(self, value: Value, role: TensorRole) -> int:
        self._tensors[value] = self._builder.add_tensor(
            role,
            value.elements,
            value.dtype,
            name="" if role is TensorRole.ACTIVATION else value.trace_name,
            requires_grad=value.requires_grad,
        )
        return self._tensors[value]
