"""A finished run with all that it was made from, for those who look closer than its figures."""

from typing import NamedTuple

from itercast_simulator.analysis.results import IterationFigures
from itercast_simulator.network.model import NetworkModel
from itercast_simulator.policies.policy import Policy
from itercast_simulator.program.program import Program
from itercast_simulator.replay.runner import Outcome


class Replayed(NamedTuple):
    policy: Policy
    """For `auto`, what the search chose."""
    network: NetworkModel
    program: Program
    outcome: Outcome
    pace_class: int
    figures: IterationFigures
