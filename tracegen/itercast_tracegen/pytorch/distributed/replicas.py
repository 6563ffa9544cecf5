"""Finds the ranks that sum each gradient of a model that is traced as it stands."""

from collections.abc import Callable
from dataclasses import replace

from itercast_schemas.errors import ExportError
from itercast_schemas.nodes import CollectiveKind
from itercast_tracegen.pytorch.distributed.data_flow import reduced_by_model, sign_of_sharding
from itercast_tracegen.pytorch.distributed.grid import Grid
from itercast_tracegen.pytorch.distributed.inferred_layout import RecordedRank
from itercast_tracegen.pytorch.recording.events import Communicator, Exchange, Recording
from itercast_tracegen.pytorch.user_errors import some_of

_ALSO_DATA_PARALLEL = (CollectiveKind.ALL_GATHER, CollectiveKind.ALL_REDUCE)


def find_replicas(
    recorded: RecordedRank, number: int, sizes_alone: Callable[[], dict[str, int]]
) -> dict[str, Communicator]:
    """A gradient that nothing reduces is data parallel, unless its parameter may be a shard.

    `sizes_alone` gives the elements of each parameter in a world of one rank.
    """
    recording, rank = recorded.capture.recording, recorded.rank
    replicas = {
        name: recorded.resolved(reduction.group)
        for name, reduction in recording.wrapped.items()
        if reduction.group is not None
    }
    settled = {*recording.wrapped, *rank.padded, *(rank.local or ()), *reduced_by_model(recording)}
    left = {p.name: event for p, event in recording.gradients().items() if p.name not in settled}
    if not left:
        return replicas
    doubt, is_clear = "", False
    if rank.local is None:
        doubt, is_clear = _sharding_evidence(recorded, set(left), sizes_alone)
    if is_clear and (replicas or rank.fsdp_ranks):
        # What the wrappers leave out is sharded then, as DLRM's tables are.
        return replicas
    if doubt:
        raise ExportError(
            f"nothing reduces the gradients of {some_of(list(left))}, and it looks as if the code "
            f"sharded them by hand: {doubt}. Give the module an attribute local_parameters, with "
            'the patterns of those that no rank sums: ["experts"], ["*"] for all, or [] for none. '
            "The others are data parallel. For fewer ranks, wrap them in DistributedDataParallel."
        )
    grid = Grid.fitting(len(recorded.world.members), rank.mesh_ranks)
    # The ranks of a DTensor's mesh work on the same samples.
    sharing = {axis for mesh in rank.mesh_ranks for axis in grid.axes_spanned(mesh)}
    for partial_over in {event.partial_over for event in left.values()}:
        kept = list(sharing.difference(grid.axes_spanned(partial_over or (number,))))
        members = grid.ranks_beside(number, kept)
        if len(members) > 1 and set(members) != set(partial_over):
            names = (name for name, event in left.items() if event.partial_over == partial_over)
            replicas |= dict.fromkeys(names, Communicator(members))
    return replicas


def _sharding_evidence(
    recorded: RecordedRank, names: set[str], sizes_alone: Callable[[], dict[str, int]]
) -> tuple[str, bool]:
    """Why `names` may be shards, and whether a data-parallel model would hardly do the same."""
    recording, meshes = recorded.capture.recording, recorded.rank.mesh_ranks

    def is_explained(event: object) -> bool:
        """DTensor's placements say what its collectives mean, and FSDP's are for its weights."""
        if not isinstance(event, Exchange):
            return False
        gathers = event.kind is CollectiveKind.ALL_GATHER
        spans = [*meshes, recorded.rank.fsdp_ranks] if gathers else meshes
        return any(set(span).issuperset(event.group.members) for span in spans)

    events = [event for event in recording.events if not is_explained(event)]
    call = sign_of_sharding(replace(recording, events=events))
    if call is None or call.kind in _ALSO_DATA_PARALLEL:
        alone = sizes_alone() if recording.exchanges() and not meshes else {}
        for name, size in sizes_of(recording).items():
            if name in names and alone.get(name, size) != size:
                return f"the size of {name} depends on the number of ranks", True
    if call is None:
        return "", False
    kind = call.kind.value if isinstance(call.kind, CollectiveKind) else "message"
    reason = f"the {kind} in {call.layer or 'its forward pass'} carries weights or activations"
    return reason, call.kind not in _ALSO_DATA_PARALLEL


def sizes_of(recording: Recording) -> dict[str, int]:
    return {parameter.name: parameter.elements for parameter in recording.gradients()}
