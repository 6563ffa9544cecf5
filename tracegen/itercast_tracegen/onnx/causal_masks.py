"""Finds the attention whose mask hides the future, by the mask's values and not by its spelling."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from itercast_schemas.name_lists import some_of
from itercast_tracegen.onnx.cost_rules import products
from itercast_tracegen.onnx.mask_values import Array, MaskValues, flat_positions
from itercast_tracegen.onnx.program import Op, Value

# Softmax gives a score this low no weight. A mask of -10,000 stays below it after scaling.
_HIDDEN = -100
_SAMPLES = 4096


def mark_causal(ops: list[Op], folder: Path, opsets: Mapping[str, int]) -> list[str]:
    """A causal kernel needs no mask, so one without a gradient is dropped. Gives the warning."""
    trials = [MaskValues(folder, opsets, padded=padded) for padded in (False, True)]
    corners = MaskValues(folder, opsets, padded=False)
    for op in ops:
        if op.type != "Attention" or op.attributes.get("is_causal"):
            continue
        past = op.optional(4)
        square = (op.result.shape[-2], op.input(2).shape[-2] + (past.shape[-2] if past else 0))
        mask = op.attributes.get("masked_scores") or op.optional(3)
        if mask and (mask.shape[-2:] != square or min(square) < 2):
            mask = None
        if op.attributes.get("right_window_size") == 0 or (mask and _hides_future(mask, trials)):
            op.attributes["is_causal"] = True
            op.inputs = tuple(
                value if slot in (0, 1, 2, 4, 5) or (value and value.requires_grad) else None
                for slot, value in enumerate(op.inputs)
            )
        elif mask:
            corners.at(mask, np.array([0, 1, square[1]]))
    unknown = [value.name for value, read in corners.guessed if _may_be_causal(value, read)]
    if not unknown:
        return []
    return [
        f"The attention mask depends on {some_of(unknown)}, whose contents are not at "
        "hand, so it is costed over the full square. If it is causal, export the model with "
        "is_causal=True, and keep its external data beside it."
    ]


def _may_be_causal(value: Value, corner: Array) -> bool:
    """Whether it differs by query and by key, as padding does not, and is no score or weight."""
    is_product = value.producer is not None and value.producer.type in products.RULES
    is_square = len(corner) == len(set(corner)) == 3 < value.elements
    return is_square and not (value.requires_grad or is_product)


def _hides_future(mask: Value, trials: list[MaskValues]) -> bool:
    """With padding and without. One of the two may hide everything, since 1 can mean either."""
    *batch, queries, keys = mask.shape
    cached = max(keys - queries, 0)
    rows = np.linspace(0, min(queries, keys) - 2, _SAMPLES).astype(np.int64)
    random = np.random.default_rng(0)
    square = random.integers(math.prod(batch), size=_SAMPLES)
    own, later = rows + cached, random.integers(rows + cached + 1, keys)

    def hidden(trial: MaskValues, *columns: Array) -> Array:
        where = [np.tile(square, len(columns)), np.tile(rows, len(columns)), np.hstack(columns)]
        found = trial.at(mask, flat_positions(where, (math.prod(batch), queries, keys)))
        return found.astype(float) <= _HIDDEN if mask.is_float else found == 0

    if not all(hidden(trial, own + 1, later).all() for trial in trials):
        return False
    return not all(hidden(trial, rows, own).all() for trial in trials)
