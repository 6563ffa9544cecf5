"""How transfers share a port."""

from itercast_simulator.system.model import Dimension


def rate_bytes_per_s(dimension: Dimension, transfers: int) -> float:
    """The rate of each of n transfers: together they move at B min(1 / r, e n / (1 + g (n - 1))).

    The form comes from Shi, Chu and Li (INFOCOM 2021), who measured two transfers. The `min`
    keeps their fit from beating the wire, or the uplinks of a switch oversubscribed r times.
    """
    share = dimension.efficiency / (1 + dimension.contention * (transfers - 1))
    return dimension.bandwidth_bytes_per_s * min(
        1 / (transfers * dimension.oversubscription), share
    )
