"""Runs the simulator, so that an export has its times, its buckets and its order."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from itercast_schemas.errors import ConfigError
from itercast_schemas.limits import MAX_TASKS
from itercast_schemas.trace import Trace
from itercast_simulator.analysis.results import IterationFigures
from itercast_simulator.policies.policy import Policy, PolicyOptions, choose_policy
from itercast_simulator.program.placement import RankClass, place
from itercast_simulator.program.program import Program
from itercast_simulator.replay.runner import Outcome
from itercast_simulator.simulate import Detail, Replay, ReplayOptions
from itercast_simulator.system.model import System

# ASTRA-sim keeps every rank's file open, and gives every rank a copy of every group.
_MOST_RANKS = 2**16


class Exported(NamedTuple):
    trace: Trace
    """With its schedules set for the system's ranks."""
    policy: Policy
    """For `auto`, what the search chose."""
    program: Program
    outcome: Outcome
    figures: IterationFigures
    ranks: list[tuple[RankClass, int]]
    """Every rank with its own groups and peers, and its class in the program."""


def replay(trace: Trace, system: System, policy: Policy, options: ReplayOptions) -> Exported:
    check_node_count(system, (system.ranks * min(len(graph.nodes) for graph in trace.graphs),))
    whole = Replay(trace, system, options)
    figures, run, _ = whole.run(policy, Detail.EVERYTHING)
    class_of_rank = {each.rank: number for number, each in enumerate(run.program.classes)}
    class_of_colour: dict[int, int] = {}
    ranks = []
    for each in place(whole.trace, whole.grid, {}, fold=False):
        if each.folded not in class_of_colour:
            class_of_colour[each.folded] = class_of_rank[each.rank]
        ranks.append((each, class_of_colour[each.folded]))
    return Exported(whole.trace, run.policy, run.program, run.outcome, figures, ranks)


def check_node_count(system: System, counts: Iterable[int]) -> None:
    if system.ranks > _MOST_RANKS or sum(counts) > MAX_TASKS:
        raise ConfigError(
            f"a file for each of {system.ranks:,} ranks would be over the limit of "
            f"{_MOST_RANKS:,} files or {MAX_TASKS:,} nodes. Use fewer --ranks."
        )


def policy_for(trace: Trace, system: System, options: PolicyOptions) -> Policy:
    # What a runtime can run also fits in one iteration.
    policy = choose_policy(system, replace(options, runnable=options.fusion == "auto"), trace)
    if policy.fusion.launch.overlaps_forward:
        raise ConfigError(
            f"the fusion {policy.fusion_name} runs into the next iteration, and a Chakra set holds "
            "only one. Choose another, such as --fusion ddp."
        )
    return policy
