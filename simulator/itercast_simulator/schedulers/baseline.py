"""Every chunk goes from the innermost dimension to the outermost, and back."""

from itercast_simulator.network.routing import Routing
from itercast_simulator.schedulers.request import RoutingRequest


def baseline(request: RoutingRequest) -> Routing:
    count = request.chunk_count
    return Routing((request.chunk(request.size_bytes / count, request.span.dimensions),) * count)
