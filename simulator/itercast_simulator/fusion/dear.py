"""The buckets of DeAR (Zhang et al., ICDCS 2023). Each is sent in two halves."""

from itercast_simulator.fusion.request import Buckets, FusionRequest, pack

_CAP_BYTES = 25 * 2**20


def dear(request: FusionRequest) -> Buckets:
    return pack(request, request.cap_bytes or _CAP_BYTES)
