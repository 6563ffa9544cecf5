"""Finds the values that are stored weights in another order, which training reads in place.

Exporters cut and join weights to suit an operator's layout, such as the gate order of an LSTM.
"""

from collections import Counter

from itercast_schemas.nodes import TensorRole
from itercast_tracegen.onnx.cost_rules.operators import JOINED_WEIGHTS, RESHAPES
from itercast_tracegen.onnx.program import Op, Value, needed_ops

_REORDERING = RESHAPES | {"Transpose", "Cast", "Slice", "Split", "Concat"}


def read_weights_in_place(ops: list[Op], outputs: list[Value]) -> list[Op]:
    """Turns each value that holds whole weights, and nothing else, into a view of them.

    A mere part of a weight stays as it is, because its gradient must be padded to the whole.
    """
    contents: dict[Value, Counter[Value]] = {}
    rewritten = []
    for op in ops:
        contents.update(_contents_of_results(op, contents))
        held = contents.get(op.result) if len(op.results) == 1 else None
        if held and all(count == weight.elements for weight, count in held.items()):
            view = "Identity" if len(held) == 1 else JOINED_WEIGHTS
            rewritten.append(Op(view, tuple(held), op.outputs, {}, op.layer))
        else:
            rewritten.append(op)
    return needed_ops(rewritten, outputs)


def _contents_of_results(
    op: Op, contents: dict[Value, Counter[Value]]
) -> dict[Value, Counter[Value]]:
    """How many elements of which weights each result holds, if it holds nothing else."""
    if op.type not in _REORDERING:
        return {}
    held = Counter[Value]()
    for source in op.operands if op.type == "Concat" else op.operands[:1]:
        if source.dtype != op.result.dtype:
            return {}
        if source.role is TensorRole.PARAMETER or source.stored is not None:
            held[source] += source.elements
        elif source in contents:
            held += contents[source]
        else:
            return {}
    if len(held) == 1:
        return {result: Counter(dict.fromkeys(held, result.elements)) for result in op.results}
    return {op.result: held} if op.result.elements == held.total() else {}
