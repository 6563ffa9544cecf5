"""Reads a text workload's heading and layers."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from itercast_schemas.errors import TraceError, unknown_name
from itercast_schemas.files import read_start
from itercast_schemas.layout import DATA_PARALLEL
from itercast_schemas.limits import MAX_COUNT, MAX_NODES, MAX_RANKS
from itercast_schemas.nodes import CollectiveKind
from itercast_tracegen.importers.astra_text import parallelisms
from itercast_tracegen.importers.astra_text.parallelisms import GROUPS, LAYER_GROUPS, Groups

_KINDS = {
    "NONE": None,
    "ALLREDUCE": CollectiveKind.ALL_REDUCE,
    "ALLGATHER": CollectiveKind.ALL_GATHER,
    "REDUCESCATTER": CollectiveKind.REDUCE_SCATTER,
    "ALLTOALL": CollectiveKind.ALL_TO_ALL,
}
_PASSES = ("forward", "input gradient", "weight gradient")
# Four passes with recomputation, each with its compute, its collective and a delay.
_MOST_LAYERS = MAX_NODES // 12
_LINE = re.compile(r"[^\r\n]+")
_ENDS_AT_COMMA = re.compile(r"[^\s,;]*,")
# The format has only whole numbers, so commas between threes of digits are thousands.
_WHOLE = re.compile(r"\+?([0-9]{1,19}|[0-9]{1,3}(?:,[0-9]{3}){1,6})(?:\.0{1,2})?")


class Pass(NamedTuple):
    compute_s: float
    kind: CollectiveKind | None
    size_bytes: int


class Layer(NamedTuple):
    name: str
    forward: Pass
    input_gradient: Pass
    weight_gradient: Pass
    delay_s: float
    groups: Groups


@dataclass
class Workload:
    parallelism: str
    layers: list[Layer] = field(default_factory=list)
    model_ranks: int = 1
    last_bottom_layer: int = 0
    recomputed_from: dict[int, int] = field(default_factory=dict)
    """For each layer that triggers recomputation, the checkpoint at which that starts."""
    warnings: list[str] = field(default_factory=list)


def is_astra_workload(path: Path) -> bool:
    if not os.path.isfile(path):  # noqa: PTH113 - never raises
        return False
    # Dropping the zeros and the mark makes ASCII of UTF-16 as well.
    start = read_start(path, 65536, TraceError).replace(b"\0", b"").decode("ascii", "ignore")
    first, count, layer = [*(row for _, row in islice(_rows(start), 3)), [""], [""], [""]][:3]
    name, has_count = first[0].upper(), len(count) == 1 and count[0].isdecimal()
    if name in GROUPS:
        return has_count or name.startswith("HYBRID_") or not _KINDS.keys().isdisjoint(count)
    return has_count and len(layer) >= 12 and layer[3] in _KINDS


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The fields of each line that has any, also if a spreadsheet saved them."""
    number, end = 1, 0
    for line in _LINE.finditer(text):
        number += text.count("\n", end, line.start())
        end, content = line.end(), line[0].strip()
        has_commas = _ENDS_AT_COMMA.match(content) or content.endswith(",")
        fields = re.split(r"[\s,;\"]+" if has_commas else r"[\s;\"]+", content)
        if any(fields) and not content.startswith(("#", "//")):
            yield number, [each for each in fields if each]


def parse_workload(text: str) -> Workload:
    rows = _rows(text)
    number, fields = next(rows, (1, [""]))
    try:
        workload = Workload(fields[0].upper())
        settings = _read_heading(workload, fields[1:])
        number, fields = next(rows, (number + 1, [""]))
        count = _whole("the number of layers", " ".join(fields), 1, _MOST_LAYERS)
        # A file with too few lines is only counted, which is far quicker than reading it.
        wanted = count if text.count("\n") > count else 0
        for number, fields in islice(rows, wanted):  # noqa: B007 - the handler names the line
            workload.layers.append(_layer(workload, fields))
    except TraceError as cause:
        raise TraceError(f"line {number}: {cause}") from None
    if len(workload.layers) < count:
        found = len(workload.layers) + sum(1 for _ in rows)
        raise TraceError(f"it announces {count:,} layers, and has {found:,}.")
    if extra := sum(1 for _ in rows):
        workload.warnings.append(
            f"The file announces {count:,} layers, so its last {extra:,} line(s) were ignored, "
            "as ASTRA-sim does. If they are layers, raise the number on the second line."
        )
    _apply_layer_numbers(workload, *settings)
    return workload


def _read_heading(workload: Workload, fields: list[str]) -> tuple[list[int], list[int]]:
    """Returns the checkpoints, and the layers that trigger recomputation."""
    name = workload.parallelism
    if name not in GROUPS:
        raise TraceError(unknown_name("parallelism", name, GROUPS))
    # ASTRA-sim skips the labels, whatever they say.
    values = iter([each for each in ":".join(fields).split(":") if each and not each[0].isalpha()])

    def take(what: str, least: int = 0, most: int = _MOST_LAYERS) -> int:
        return _whole(f"{name}'s {what}", next(values, ""), least, most)

    checkpoints, triggers = [], []
    if name in parallelisms.DLRM:
        workload.last_bottom_layer = take("last bottom layer")
    if name in parallelisms.TRANSFORMERS:
        workload.model_ranks = take("model_parallel_NPU_group", 1, MAX_RANKS)
    if name == parallelisms.RECOMPUTING:
        checkpoints = [take("checkpoint") for _ in range(take("number of checkpoints"))]
        triggers = [take("initiating layer") for _ in range(take("number of initiating layers"))]
    if (surplus := next(values, None)) is not None:
        raise TraceError(f"{name} has no use for {surplus!r:.40}.")
    return checkpoints, triggers


def _apply_layer_numbers(workload: Workload, checkpoints: list[int], triggers: list[int]) -> None:
    count = len(workload.layers)
    if (last := max([workload.last_bottom_layer, *checkpoints, *triggers])) >= count:
        raise TraceError(f"its first line names layer {last}, and the layers are 0 to {count - 1}.")
    starts, ends, start = set(checkpoints), set(triggers), None
    for number in range(count):
        if number in ends:
            if start is None or number in starts:
                raise TraceError(
                    f"layer {number} initiates recomputation, so it needs a checkpoint of its own "
                    "among the layers before it."
                )
            workload.recomputed_from[number], start = start, None
        elif number in starts:
            start = number


def _layer(workload: Workload, fields: list[str]) -> Layer:
    is_customized = workload.parallelism == parallelisms.CUSTOMIZED
    if len(fields) != 12 + is_customized:
        raise TraceError(
            f"a layer has {12 + is_customized} fields, and this one has {len(fields)}: a name "
            "without blanks, -1, then time, collective and bytes for each of three passes, "
            f"the update delay{', and its parallelism' * is_customized}."
        )
    groups = GROUPS[workload.parallelism]
    if is_customized:
        if fields[12].upper() not in LAYER_GROUPS:
            raise TraceError(unknown_name("parallelism of a layer", fields[12], LAYER_GROUPS))
        groups = LAYER_GROUPS[fields[12].upper()]
    elif workload.parallelism in parallelisms.DLRM and not workload.layers:
        groups = Groups(parallelisms.EMBEDDING, DATA_PARALLEL)
    forward, inputs, weights = (
        _pass(name, *fields[start : start + 3])
        for name, start in zip(_PASSES, (2, 5, 8), strict=True)
    )
    delay_s = _whole("the update delay", fields[11]) / 1e9
    return Layer(fields[0], forward, inputs, weights, delay_s, groups)


def _pass(name: str, time_ns: str, kind: str, size_bytes: str) -> Pass:
    if kind.upper() not in _KINDS:
        raise TraceError(unknown_name(f"{name} collective", kind[:40], _KINDS))
    compute_s = _whole(f"the {name} time", time_ns) / 1e9
    return Pass(compute_s, _KINDS[kind.upper()], _whole(f"the {name} size", size_bytes))


def _whole(what: str, text: str, least: int = 0, most: int = MAX_COUNT) -> int:
    match = _WHOLE.fullmatch(text)
    if not match or not least <= (value := int(match[1].replace(",", ""))) <= most:
        limit = "" if most == MAX_COUNT else f" to {most:,}"
        found = f"not {text!r:.40}" if text else "and is missing"
        raise TraceError(f"{what} must be a whole number from {least}{limit}, {found}.")
    return value
