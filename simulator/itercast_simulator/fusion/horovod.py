"""Horovod's tensor fusion, with the defaults of its versions from 0.21.3."""

from itercast_schemas.tolerance import next_multiple
from itercast_simulator.fusion.request import Buckets, FusionRequest, pack

CYCLE_S = 1e-3
_CAP_BYTES = 128 * 2**20


def horovod(request: FusionRequest) -> Buckets:
    """At each tick, what has become ready since the last one is packed up to the cap."""
    ticks = [next_multiple(ready_s, CYCLE_S) for ready_s in request.ready_s]
    return pack(request, request.cap_bytes or _CAP_BYTES, ticks)
