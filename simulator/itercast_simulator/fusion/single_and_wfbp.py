"""The two ends of the scale: merge everything, or nothing."""

from itercast_simulator.fusion.request import Buckets, FusionRequest


def single(request: FusionRequest) -> Buckets:
    return [range(len(request.sizes_bytes))]


def wfbp(request: FusionRequest) -> Buckets:
    return [[place] for place in range(len(request.sizes_bytes))]
