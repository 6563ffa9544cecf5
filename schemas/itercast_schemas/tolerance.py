"""Times that differ only by rounding are ties, or a change of units could change a decision."""

import math

TIE_FACTOR = 1 + 1e-11


def is_less(first: float, second: float) -> bool:
    """For quantities that are not negative."""
    return first * TIE_FACTOR < second


def next_multiple(time_s: float, cycle_s: float) -> int:
    """The number of the first tick at or after a time."""
    return math.ceil(time_s / TIE_FACTOR / cycle_s)
