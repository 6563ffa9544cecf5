"""Describes lists of ranks in the terms of a layout: axes, groups and peers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

from itercast_schemas.layout import Axis
from itercast_schemas.nodes import Peer

WORLD = "world"


@dataclass(frozen=True)
class Grid:
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    """Innermost first."""

    @classmethod
    def fitting(cls, ranks: int, groups: Iterable[tuple[int, ...]]) -> "Grid":
        """The coarsest grid along whose axes the groups run, or one axis if they disagree."""
        steps = sorted({1, ranks}.union(*map(_steps, set(groups))))
        if len(steps) < 3 or steps[-1] > ranks or any(b % a for a, b in pairwise(steps)):
            return cls((WORLD,), (ranks,))
        sizes = tuple(outer // inner for inner, outer in pairwise(steps))
        return cls(tuple(f"axis{number}" for number in range(len(sizes))), sizes)

    @property
    def ranks(self) -> int:
        return math.prod(self.sizes)

    def axes(self) -> tuple[Axis, ...]:
        return tuple(map(Axis, self.names, self.sizes))

    def place(self, rank: int, axes: Sequence[str] | None = None) -> tuple[int, ...]:
        axes = self.names if axes is None else axes
        return tuple(rank // self._stride(axis) % self.size_of(axis) for axis in axes)

    def size_of(self, axis: str) -> int:
        return self.sizes[self.names.index(axis)]

    def positions(self, axes: Sequence[str]) -> int:
        return math.prod(map(self.size_of, axes))

    def rank_at(self, axes: Sequence[str], place: Sequence[int]) -> int:
        """With 0 on the other axes."""
        return sum(self._stride(axis) * at for axis, at in zip(axes, place, strict=True))

    def ranks_along(self, axes: Sequence[str]) -> list[int]:
        """In the order of their positions, with 0 on the other axes."""
        places = product(*(range(self.size_of(axis)) for axis in axes))
        return sorted(self.rank_at(axes, place) for place in places)

    def ranks_beside(self, rank: int, kept: Sequence[str]) -> tuple[int, ...]:
        """All that have this rank's place on the axes `kept`."""
        first = self.rank_at(kept, self.place(rank, kept))
        return tuple(first + n for n in self.ranks_along([a for a in self.names if a not in kept]))

    def axes_spanned(self, members: Iterable[int]) -> tuple[str, ...]:
        columns = zip(*map(self.place, members), strict=True)
        return tuple(
            a for a, column in zip(self.names, columns, strict=True) if len(set(column)) > 1
        )

    def is_sub_grid(self, members: Sequence[int]) -> bool:
        return len(members) == self.positions(self.axes_spanned(members))

    def peer(self, rank: int, other: int) -> Peer | None:
        """None if they differ along several axes."""
        axes = self.axes_spanned((rank, other)) or self.names[:1]
        if len(axes) > 1:
            return None
        (here,), (there,) = self.place(rank, axes), self.place(other, axes)
        return Peer(axes[0], (there - here) % self.size_of(axes[0]))

    def _stride(self, axis: str) -> int:
        return math.prod(self.sizes[: self.names.index(axis)])


def disjoint_families(groups: Iterable[tuple[int, ...]]) -> list[list[tuple[int, ...]]]:
    """Sorts groups into few lists, within each of which no two share a rank."""
    families: dict[int, list[tuple[int, ...]]] = defaultdict(list)
    taken: dict[int, set[int]] = defaultdict(set)
    for members in sorted(set(groups)):
        number = next(n for n in range(len(taken) + 1) if taken[n].isdisjoint(members))
        families[number].append(members)
        taken[number].update(members)
    return list(families.values())


def _steps(members: Sequence[int]) -> set[int]:
    """The strides at which the axes of a group begin and end, if it is a sub-grid."""
    steps: set[int] = set()
    members = sorted(members)
    while len(members) > 1:
        stride = members[1] - members[0]
        breaks = (n for n, rank in enumerate(members) if rank != members[0] + n * stride)
        run = next(breaks, len(members))
        steps |= {stride, stride * run}
        members = members[::run]
    return steps
