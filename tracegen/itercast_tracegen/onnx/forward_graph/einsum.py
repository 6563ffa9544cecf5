"""An Einsum as products of pairs, in the order that needs the fewest multiplications."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from itercast_tracegen.onnx.program import Op, Value

# The search keeps this many groups of operands in all. That is every group of up to 10 operands,
# and every run of neighbours in a chain of up to 50.
_MOST_GROUPS = 2600

_Indices: TypeAlias = frozenset[str]


class _Group(NamedTuple):
    """The cheapest known way to multiply some of the operands."""

    outer_products: int
    multiplications: int
    members: int
    """One bit for each operand."""
    indices: _Indices
    """Those that the output or another operand still needs."""
    halves: tuple["_Group", ...] = ()


def in_pairs(op: Op) -> list[Op]:
    """Each has two operands, and the (batch, m, n, k) of their product as its attribute `gemm`."""
    terms, arrow, output = op.attributes["equation"].replace(" ", "").partition("->")
    operands = list(itertools.starmap(_sizes, zip(terms.split(","), op.operands, strict=True)))
    sizes = {index: size for operand in operands for index, size in operand.items()}
    kept = set(output) if arrow else {index for index, n in Counter(terms).items() if n == 1}
    if "..." in output or not arrow:
        kept |= {index for index in sizes if index.isdigit()}
    whole = _cheapest(tuple(map(frozenset, operands)), frozenset(kept), tuple(sizes.items()))
    values = {1 << position: value for position, value in enumerate(op.operands)}
    pairs, is_chain = [], len(op.operands) > 2
    for group in _products(whole):
        # A layer's weight is on the right.
        a, b = sorted(group.halves, key=lambda h: is_chain and values[h.members].stored is not None)
        shared = a.indices & b.indices
        parts = (shared & group.indices, a.indices - shared, b.indices - shared)
        gemm = [math.prod(map(sizes.__getitem__, p)) for p in (*parts, shared - group.indices)]
        shape = tuple(sizes[index] for index in sorted(group.indices))
        result = values[group.members] = op.result if group is whole else op.result.like(shape)
        inputs = (values[a.members], values[b.members])
        pairs.append(Op("Einsum", inputs, (result,), {"gemm": gemm}, op.layer))
    return pairs


def _sizes(term: str, value: Value) -> dict[str, int]:
    """By index, but for those that broadcast. An ellipsis's are numbered from the right."""
    before, _, after = term.partition("...")
    hidden = range(len(value.shape) - len(before) - len(after), 0, -1)
    indices = [*before, *map(str, hidden), *after]
    return {index: size for index, size in zip(indices, value.shape, strict=True) if size != 1}


def _products(whole: _Group) -> list[_Group]:
    """Each comes after its halves."""
    groups = [whole]
    for group in groups:
        groups.extend(half for half in reversed(group.halves) if half.halves)
    return groups[::-1]


@functools.lru_cache(maxsize=64)
def _cheapest(
    terms: Sequence[_Indices], kept: _Indices, sizes: Iterable[tuple[str, int]]
) -> _Group:
    """Builds the best groups of two operands, then of three, and so on."""
    size_of = dict(sizes)
    users = {i: sum(1 << n for n, term in enumerate(terms) if i in term) for i in size_of}

    def needed(indices: _Indices, members: int) -> _Indices:
        return frozenset(i for i in indices if i in kept or users[i] & ~members)

    def pairs(count: int) -> Iterator[tuple[_Group, _Group]]:
        for fewer in range(1, count // 2 + 1):
            yield from itertools.product(levels[fewer], levels[count - fewer])

    levels = {1: [_Group(0, 0, 1 << n, needed(term, 1 << n)) for n, term in enumerate(terms)]}
    for count in range(2, len(terms) + 1):
        best: dict[int, _Group] = {}
        for a, b in pairs(count):
            if a.members & b.members:
                continue
            members, indices = a.members | b.members, a.indices | b.indices
            cost = a.multiplications + b.multiplications + math.prod(size_of[i] for i in indices)
            if members not in best or cost < best[members].multiplications:
                outer = a.outer_products + b.outer_products + (a.indices & b.indices <= kept)
                halves = (a, b) if a.members < b.members else (b, a)
                best[members] = _Group(outer, cost, members, needed(indices, members), halves)
        levels[count] = sorted(best.values())[: max(_MOST_GROUPS // len(terms), 1)]
    return levels[len(terms)][0]
