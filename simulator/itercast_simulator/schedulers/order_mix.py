"""The linear program that evens out the loads of the dimensions."""

from functools import lru_cache
from itertools import permutations

_Order = tuple[int, ...]
# Above this many dimensions, a sample of the orders stands in for the 720 and more.
_MOST_PERMUTED = 5
_NEGLIGIBLE_SHARE = 1e-6


@lru_cache(maxsize=4096)
def best_mix(
    sizes: tuple[int, ...], slowness: tuple[float, ...], head_starts: tuple[float, ...]
) -> dict[_Order, float]:
    """The share of the bytes for each order that lets the busiest dimension end soonest.

    `slowness` is each dimension's time for a byte, and `head_starts` the time for which it is busy
    already, in the time that the whole buffer takes at a slowness of 1. Among equal mixes, the one
    with the least total sending time leaves the most slack.
    """
    import numpy
    from scipy.optimize import linprog

    orders = _orders(slowness)
    loads = numpy.array([_loads(order, sizes, slowness) for order in orders]).T
    room = -numpy.array(head_starts)
    with_end = numpy.hstack([loads, -numpy.ones((len(sizes), 1))])
    whole = numpy.array([[1.0] * len(orders) + [0.0]])
    end = linprog(1 - whole[0], A_ub=with_end, b_ub=room, A_eq=whole, b_eq=[1.0]).x
    assert end is not None
    slack = room + end[-1] * (1 + 1e-7)
    lean = linprog(loads.sum(axis=0), A_ub=loads, b_ub=slack, A_eq=whole[:, :-1], b_eq=[1.0]).x
    shares = zip(orders, end if lean is None else lean, strict=False)
    return {order: float(share) for order, share in shares if share > _NEGLIGIBLE_SHARE}


def _orders(slowness: tuple[float, ...]) -> list[_Order]:
    fastest_first = sorted(range(len(slowness)), key=slowness.__getitem__)
    length = len(slowness) if len(slowness) <= _MOST_PERMUTED else 3
    return [
        (*start, *(index for index in fastest_first if index not in start))
        for start in permutations(fastest_first, length)
    ]


def _loads(order: _Order, sizes: tuple[int, ...], slowness: tuple[float, ...]) -> list[float]:
    loads = [0.0] * len(sizes)
    left = 1.0
    for index in order:
        loads[index] = left * (1 - 1 / sizes[index]) * slowness[index]
        left /= sizes[index]
    return loads
