"""Themis (Rashidi et al., ISCA 2022): each chunk starts on the least loaded dimension."""

from functools import cache, cmp_to_key

from itercast_schemas.plan import Queue
from itercast_schemas.tolerance import is_less
from itercast_simulator.network.routing import Routing
from itercast_simulator.schedulers.baseline import baseline
from itercast_simulator.schedulers.request import RoutingRequest

# Loads count as even while they differ by less than this part of a chunk takes to send.
_THRESHOLD_SHARE = 1 / 16


def themis(request: RoutingRequest) -> Routing:
    return themis_fifo(request)._replace(queue=Queue.SMALLEST_FIRST)


def themis_fifo(request: RoutingRequest) -> Routing:
    if not request.has_choice:
        return baseline(request)
    chunk_bytes = request.size_bytes / request.chunk_count
    chunk_in = cache(lambda order: request.chunk(chunk_bytes, order))
    return Routing(tuple(chunk_in(order) for order in chunk_orders(request)))


def chunk_orders(request: RoutingRequest) -> list[tuple[int, ...]]:
    natural, sizes = request.span.dimensions, request.span.sizes
    # Every term is proportional to the chunk's size, so loads are kept per byte of a chunk.
    sending_s = {
        index: (1 - 1 / sizes[index]) / rate for index, rate in request.rates_bytes_per_s.items()
    }
    load_s = dict.fromkeys(natural, 0.0)

    def compare_loads(first: int, second: int) -> int:
        return is_less(load_s[second], load_s[first]) - is_less(load_s[first], load_s[second])

    orders = []
    for _ in range(request.chunk_count):
        order = tuple(sorted(natural, key=cmp_to_key(compare_loads)))
        least, most = order[0], order[-1]
        if is_less(load_s[most], load_s[least] + _THRESHOLD_SHARE * sending_s[least]):
            order = natural
        inner_ranks = 1
        for index in order:
            load_s[index] += sending_s[index] / inner_ranks
            inner_ranks *= sizes[index]
        orders.append(order)
    return orders
