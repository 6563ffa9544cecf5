"""The best contiguous buckets for one stream, by dynamic programming."""

from collections.abc import Sequence
from itertools import accumulate

from itercast_schemas.tolerance import TIE_FACTOR
from itercast_simulator.fusion.request import FusionRequest

# Up to this many different buckets, each is simulated. Beyond it, their times are interpolated.
_MOST_EXACT_SIZES = 100
_GRID_RATIO = 2**0.5


class SplitFinder:
    def __init__(self, request: FusionRequest) -> None:
        self._ready_s = request.ready_s
        self._totals = [0, *accumulate(request.sizes_bytes)]
        self._known_sizes = _sizes_to_simulate(request.sizes_bytes, self._totals)
        self._known_s = [request.time_s(size) for size in self._known_sizes]

    def ends(self, start_up_share: float = 1.0, sending_share: float = 1.0) -> tuple[int, ...]:
        """The last gradient of each bucket but the final one, such that the final one ends soonest.

        With F(j) the soonest end for the first j gradients, F(j) is the least over i of
        max(F(i), ready(j)) + T(gradients i + 1 to j). The shares scale T's constant part and the
        rest, which mimics streams that hide some of either.
        """
        import numpy

        totals = numpy.array(self._totals, dtype=float)
        start_up_s = self._known_s[0]
        costs_s = start_up_share * start_up_s + sending_share * (
            numpy.array(self._known_s) - start_up_s
        )
        sizes = numpy.array(self._known_sizes, dtype=float)
        soonest_s = numpy.zeros(len(totals))
        starts = [0]
        for count, ready_s in enumerate(self._ready_s, start=1):
            times_s = numpy.interp(totals[count] - totals[:count], sizes, costs_s)
            ends_s = numpy.maximum(soonest_s[:count], ready_s) + times_s
            # The first of the ties is the largest bucket.
            starts.append(int(numpy.argmax(ends_s <= ends_s.min() * TIE_FACTOR)))
            soonest_s[count] = ends_s[starts[-1]]
        ends = []
        count = len(self._ready_s)
        while count := starts[count]:
            ends.append(count - 1)
        return tuple(reversed(ends))


def _sizes_to_simulate(sizes_bytes: Sequence[int], totals: list[int]) -> list[int]:
    if len(sizes_bytes) * (len(sizes_bytes) + 1) // 2 <= _MOST_EXACT_SIZES:
        return sorted({high - low for high in totals for low in totals if high >= low})
    grid = {0, totals[-1]}
    size = float(max(1024, min(sizes_bytes)))
    while size < totals[-1]:
        grid.add(round(size))
        size *= _GRID_RATIO
    return sorted(grid)
