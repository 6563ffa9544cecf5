"""What collectives send, and how long a network takes to carry it."""

from itercast_simulator.network.model import NetworkModel
from itercast_simulator.network.ports.network import PortNetwork
from itercast_simulator.system.model import System


def network_of(system: System) -> NetworkModel:
    return PortNetwork(system)
