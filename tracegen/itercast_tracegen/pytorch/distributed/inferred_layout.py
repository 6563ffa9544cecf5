"""Finds the axes and groups of a model that parallelizes itself, from the ranks recorded so far."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from itercast_schemas.layout import DATA_PARALLEL, Group
from itercast_schemas.nodes import CollectiveKind, Peer
from itercast_tracegen.pytorch.capture import Capture
from itercast_tracegen.pytorch.distributed.grid import WORLD, Grid, disjoint_families
from itercast_tracegen.pytorch.distributed.rank import DistributedRank
from itercast_tracegen.pytorch.graph import LOCAL
from itercast_tracegen.pytorch.recording.events import (
    DATA_RANKS,
    Communicator,
    Exchange,
    GradientReady,
)

_MESH_DIMENSION = "mesh_"


@dataclass(frozen=True)
class RecordedRank:
    capture: Capture
    rank: DistributedRank
    world: Communicator

    def resolved(self, group: Communicator) -> Communicator:
        return self.world if group == DATA_RANKS else group

    def gradient_group(self, event: GradientReady) -> Communicator | None:
        """Replicas sum their gradients, and an optimizer one that DTensor leaves partial."""
        partial = Communicator(event.partial_over) if event.partial_over else None
        return self.rank.replicas.get(event.parameter.name, partial)

    def communicators(self) -> list[Communicator]:
        recording = self.capture.recording
        used = [e.group for e in recording.exchanges() if isinstance(e.kind, CollectiveKind)]
        used += [self.world] if recording.uses_data_ranks() else []
        reducing = filter(None, map(self.gradient_group, recording.gradients().values()))
        return list(dict.fromkeys([*used, *reducing]))

    def data_ranks(self) -> tuple[int, ...]:
        """Those known to get different samples."""
        spans = [self.rank.fsdp_ranks, *(group.members for group in self.rank.replicas.values())]
        return tuple(sorted(max(spans, key=lambda members: len(members))))


class Groups:
    def __init__(self, ranks: int, recorded: Mapping[int, RecordedRank]) -> None:
        used = list(dict.fromkeys(c for each in recorded.values() for c in each.communicators()))
        self.grid = _named(_grid(ranks, recorded, used), used)
        self.known: dict[str, Group] = {}
        self._names: dict[Communicator, str] = {}
        self._data_axes = self._axes_of_data(recorded)
        if self._data_axes is not None:
            self._add(Group(DATA_PARALLEL, self._data_axes))
        irregular = [group for group in used if not self.grid.is_sub_grid(group.members)]
        self.lists_members = bool(irregular)
        self._name_irregular(irregular)
        for group in used:
            if group not in self._names:
                self._name_regular(group, used)

    def name(self, group: Communicator | None) -> str:
        return self._add(Group(LOCAL, ())) if group is None else self._names[group]

    def _axes_of_data(self, recorded: Mapping[int, RecordedRank]) -> tuple[str, ...] | None:
        found = {
            self.grid.axes_spanned(ranks) if ranks and self.grid.is_sub_grid(ranks) else None
            for ranks in (each.data_ranks() for each in recorded.values())
        }
        return found.pop() if len(found) == 1 else None

    def _name_regular(self, group: Communicator, used: list[Communicator]) -> None:
        axes = self.grid.axes_spanned(group.members)
        whole = WORLD if len(axes) == len(self.grid.names) else "+".join(axes)
        name = DATA_PARALLEL if axes == self._data_axes else whole or LOCAL
        # Each process group has its own order of calls, even if another has the same ranks.
        earlier = sum(other.members == group.members and other.twin < group.twin for other in used)
        self._names[group] = self._add(Group(f"{name}#{earlier + 1}" if earlier else name, axes))

    def _name_irregular(self, groups: list[Communicator]) -> None:
        for twin in sorted({group.twin for group in groups}):
            same = [group for group in groups if group.twin == twin]
            for family in disjoint_families(tuple(sorted(group.members)) for group in same):
                name = self._add(Group(f"group{len(self.known)}", self.grid.names, tuple(family)))
                self._names |= {g: name for g in same if tuple(sorted(g.members)) in family}

    def _add(self, group: Group) -> str:
        return self.known.setdefault(group.name, group).name


@dataclass(frozen=True)
class InferredNames:
    """Implements `graph.LayoutNames`."""

    groups: Groups
    number: int
    recorded: RecordedRank

    def group(self, exchange: Exchange) -> str:
        return self.groups.name(self.recorded.resolved(exchange.group))

    def peer(self, exchange: Exchange) -> Peer:
        assert exchange.peer is not None
        peer = self.groups.grid.peer(self.number, exchange.peer)
        assert peer is not None, "the grid was chosen to fit"
        return peer

    def gradient(self, event: GradientReady) -> tuple[str, int]:
        # With its padding, or FSDP's last ranks would be classes that differ in nothing else.
        is_padded = event.parameter.name in self.recorded.rank.padded
        elements = event.parameter.elements if is_padded else event.elements
        return self.groups.name(self.recorded.gradient_group(event)), elements


def _grid(ranks: int, recorded: Mapping[int, RecordedRank], used: list[Communicator]) -> Grid:
    spans = [group.members for group in used] + [each.data_ranks() for each in recorded.values()]
    grid = Grid.fitting(ranks, spans)
    reaches_peers = all(
        exchange.peer is None or grid.peer(number, exchange.peer) is not None
        for number, each in recorded.items()
        for exchange in each.capture.recording.exchanges()
    )
    return grid if reaches_peers else Grid.fitting(ranks, ())


def _named(grid: Grid, used: list[Communicator]) -> Grid:
    """After the dimensions of the model's device mesh, where it has names for them."""
    names = {axis: axis for axis in grid.names}
    for group in used:
        axes = grid.axes_spanned(group.members)
        name = group.description.replace(_MESH_DIMENSION, "mesh-", 1)
        if len(axes) == 1 < len(names) and name != group.description and name not in names.values():
            names[axes[0]] = name
    return replace(grid, names=tuple(names.values()))
