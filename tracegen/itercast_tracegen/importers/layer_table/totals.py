"""Finds a row of a table that sums up other rows, by its values."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import accumulate
from typing import NamedTuple

# Rounding explains no more than this share of a total. Else 1 would pass for the sum of 1 and 1.
_MOST_ROUNDING = 0.1
# A whole that was timed on its own is this near to the sum of its parts' times.
_TIME_TOLERANCE = 0.1
_SIZE_TOLERANCE = 0.01


class Total(NamedTuple):
    place: int
    parts: range
    """The rows that it sums up. It is among them if they lie on both its sides."""


class _Column:
    def __init__(self, cells: Sequence[Decimal]) -> None:
        self.values = [float(cell) for cell in cells]
        self.sums = [0.0, *accumulate(self.values)]
        self._last_digits = [10.0 ** min(int(cell.as_tuple().exponent), 300) for cell in cells]
        self._finest_digit = min(self._last_digits)

    def slack(self, place: int, parts: int) -> float:
        """How far a total can be from its parts' sum, if all were rounded for display."""
        rounding = (self._last_digits[place] + parts * self._finest_digit) / 2
        return min(rounding, _MOST_ROUNDING * self.values[place]) + 1e-12 * self.sums[-1]


def find_totals(rows: Sequence[Sequence[Decimal]]) -> Iterator[Total]:
    """Each row has two times and a size, then optional values, for which 0 stands for none."""
    columns = [_Column(cells) for cells in zip(*rows, strict=True)]
    places = range(len(rows))
    if len(rows) > 3:
        yield from (Total(place, places) for place in places if _sums_all_others(columns, place))
        yield from (
            Total(place, places) for place in (0, places[-1]) if _roughly_sums_up(columns, place)
        )
    runs = (Total(place, _run(columns, place, side)) for place in places for side in (-1, 1))
    totals = [total for total in runs if total.parts]
    # Among many rows, some add up by chance. Then there are others like them that add nothing up.
    involved = bytearray(len(rows))
    for place, parts in totals:
        involved[parts.start : parts.stop] = b"\1" * len(parts)
        involved[place] = 1
    fingerprints = [_fingerprint(row) for row in rows]
    ordinary, alike = (
        {fingerprints[place] for place in places if not involved[place]},
        Counter(fingerprints),
    )
    for total in totals:
        fingerprint = fingerprints[total.place]
        if fingerprint not in ordinary or len(total.parts) + alike[fingerprint] >= len(rows):
            yield total


def _fingerprint(row: Sequence[Decimal]) -> tuple[Decimal, int]:
    """Equal for most measurements of one kind of layer."""
    return row[2], round(2 * math.log2(float(row[0] + row[1]) or 1e-30))


def _sums_all_others(columns: list[_Column], place: int) -> bool:
    return all(
        (value := column.values[place]) > 0
        and abs(column.sums[-1] - 2 * value) <= column.slack(place, len(column.values))
        for column in columns[:3]
    ) and _exceeds_each(columns, place, [n for n in range(len(columns[0].values)) if n != place])


def _roughly_sums_up(columns: list[_Column], place: int) -> bool:
    """Its bytes are the others' and its times nearly so, or it sums up only their times."""
    *times, size = columns[:3]

    def gap(column: _Column) -> float:
        return abs(column.sums[-1] - 2 * column.values[place])

    others = [n for n in range(len(size.values)) if n != place]
    if not all(time.values[place] for time in times) or not _exceeds_each(columns, place, others):
        return False
    if not size.values[place]:
        return all(gap(time) <= time.slack(place, len(others)) for time in times)
    are_near = all(gap(time) <= _TIME_TOLERANCE * time.values[place] for time in times)
    return are_near and gap(size) <= _SIZE_TOLERANCE * size.values[place]


def ends_in_mean(rows: Sequence[Sequence[Decimal]]) -> bool:
    """Whether the last row is the mean of three or more others, none of which is like it."""
    if len(rows) < 4 or _fingerprint(rows[-1]) in map(_fingerprint, rows[:-1]):
        return False
    columns = [_Column(cells) for cells in zip(*rows, strict=True)][:3]
    means = ((column, column.sums[-2] / (len(rows) - 1)) for column in columns)
    return all(mean > 0 and abs(mean - c.values[-1]) <= c.slack(-1, 0) for c, mean in means)


def find_parents(names: Sequence[str], rows: Sequence[Sequence[Decimal]]) -> Iterator[Total]:
    """A row `a` that takes as long as the rows `a.b` and `a.c`, as hooks on modules measure it."""
    children: dict[str, list[int]] = defaultdict(list)
    for place, name in enumerate(names):
        children[name.rpartition(".")[0]].append(place)
    for place, name in enumerate(names):
        parts = children.get(name, [])
        parts_time = sum(float(rows[part][0] + rows[part][1]) for part in parts)
        if len(parts) > 1 and rows[place][0] + rows[place][1] >= (1 - _TIME_TOLERANCE) * parts_time:
            yield Total(place, range(parts[0], parts[-1] + 1))


def _run(columns: list[_Column], place: int, side: int) -> range:
    """The rows just above (-1) or below (1) that add up to this one, if there are any."""
    near = place + (side > 0)
    # The run's far end, as an index of the running sums, lies from `low` to before `high`.
    low, high = (0, near - 1) if side < 0 else (near + 2, len(columns[0].sums))
    stated = columns[:3] + [column for column in columns[3:] if column.values[place]]
    # The slack shrinks with the run, so a second round narrows it further.
    for column in stated * 2:
        if low >= high:
            return range(0)
        far_sum = column.sums[near] + side * column.values[place]
        slack = column.slack(place, max(near - low, high - 1 - near))
        low = bisect_left(column.sums, far_sum - slack, low, high)
        high = bisect_right(column.sums, far_sum + slack, low, high)
    parts = range(low, near) if side < 0 else range(near, high - 1)
    return parts if low < high and _exceeds_each(columns, place, parts) else range(0)


def _exceeds_each(columns: list[_Column], place: int, parts: Sequence[int]) -> bool:
    """Two equal layers are no sum, also with next to nothing between them."""
    return not any(
        all(c.values[place] - c.values[part] <= c.slack(place, 1) for c in columns[:3])
        for part in parts
    )
