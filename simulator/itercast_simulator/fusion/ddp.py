"""The buckets that PyTorch's DistributedDataParallel settles on after its first iteration."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from itercast_schemas.dtypes import DTYPE_BITS
from itercast_schemas.nodes import Gradient
from itercast_simulator.fusion.request import Buckets, FusionRequest

_DEFAULT_CAPS_BYTES = (2**20, 25 * 2**20)


def ddp(request: FusionRequest) -> Buckets:
    """Each wrapper has buckets for each type of parameter, and launches them in their order."""
    marks = request._marks or [Gradient(parameter="")] * len(request.sizes_bytes)
    families: dict[tuple[int, str], list[int]] = defaultdict(list)
    for place, mark in enumerate(marks):
        families[mark.ddp.wrapper, mark.parameter_dtype].append(place)
    launches: list[tuple[int, list[int]]] = []
    for places in families.values():
        buckets = _buckets(request, marks, places)
        launches += zip(accumulate(map(max, buckets), max), buckets, strict=True)
    return [bucket for _, bucket in sorted(launches, key=lambda launch: launch[0])]


def _buckets(
    request: FusionRequest, marks: Sequence[Gradient], places: list[int]
) -> list[list[int]]:
    """A bucket closes once it has reached its cap. An explicit cap holds for the first one too.

    Under `find_unused_parameters`, they are filled in the model's order and sent in reverse.
    """
    settings = marks[places[0]].ddp
    caps_bytes = (request.cap_bytes,) if request.cap_bytes else settings.caps_bytes
    caps_bytes = caps_bytes or _DEFAULT_CAPS_BYTES
    buckets: list[list[int]] = []
    room_bytes = 0
    for place in sorted(places, key=lambda place: marks[place].ddp.place or 0):
        if room_bytes <= 0:
            room_bytes = caps_bytes[min(len(buckets), len(caps_bytes) - 1)]
            buckets.append([])
        buckets[-1].append(place)
        room_bytes -= _parameter_bytes(marks[place], request.sizes_bytes[place])
    return buckets if settings.place is None else [sorted(each) for each in reversed(buckets)]


def _parameter_bytes(mark: Gradient, sent_bytes: int) -> int:
    """The caps count these, because a hook compresses a bucket only once it is full."""
    if mark.parameter_dtype in DTYPE_BITS and mark.dtype in DTYPE_BITS:
        return sent_bytes * DTYPE_BITS[mark.parameter_dtype] // DTYPE_BITS[mark.dtype]
    return sent_bytes
