"""MG-WFBP and ASC-WFBP (Shi, Chu and Li, INFOCOM 2019 and 2021).

Both assume that no two buckets overlap. The open bucket would start at S, the later of its ready
time and the end of the bucket before. It takes in the next gradient if that is ready before S plus
some patience.
"""

from itercast_schemas.tolerance import is_less
from itercast_simulator.fusion.request import Buckets, FusionRequest, split_after


def asc_wfbp(request: FusionRequest) -> Buckets:
    """Never delays a bucket: the next one can run beside it, on another stream."""
    return _merge(request, patience_s=0.0)


def mg_wfbp(request: FusionRequest) -> Buckets:
    """Delays a bucket by less than the start-up time that a further collective would cost."""
    return _merge(request, patience_s=request.time_s(0))


def _merge(request: FusionRequest, patience_s: float) -> Buckets:
    ends = []
    open_bytes = 0
    previous_end_s = 0.0
    for place, next_ready_s in enumerate(request.ready_s[1:]):
        open_bytes += request.sizes_bytes[place]
        start_s = max(request.ready_s[place], previous_end_s)
        # A gradient that comes after the bucket's end also comes after this, as T(M) >= T(0).
        if not is_less(next_ready_s, start_s + patience_s):
            ends.append(place)
            previous_end_s = start_s + request.time_s(open_bytes)
            open_bytes = 0
    return split_after(ends, len(request.sizes_bytes))
