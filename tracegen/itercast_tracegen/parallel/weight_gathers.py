"""ZeRO-3 gathers each unit's weights before a pass uses them, one unit ahead as FSDP does."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from itercast_schemas.nodes import Collective, CollectiveKind, Compute, Node, Phase, TensorRole
from itercast_tracegen.parallel.draft import Draft
from itercast_tracegen.parallel.units import unit_name


@dataclass
class _Unit:
    """The places in a pass between which it must be whole, and its parameters by group."""

    name: str
    first: int
    last: int
    parameters: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))


def weight_gather(
    draft: Draft, unit: str, group: str, parameters: Sequence[int], phase: Phase
) -> Collective:
    return Collective(
        id=draft.new_id(),
        name=f"weights of {unit or 'the top level'}",
        layer=unit,
        phase=phase,
        kind=CollectiveKind.ALL_GATHER,
        group=group,
        size_bytes=sum(draft.tensors[parameter].size_bytes for parameter in parameters),
    )


def gather_before_use(draft: Draft, group_of: Mapping[int, str]) -> None:
    for own_part, (forward, backward) in enumerate(zip(draft.forward, draft.backward, strict=True)):
        # A tied weight belongs to the unit that uses it first, which then stays whole for longer.
        unit_of: dict[int, str] = {}
        for node in forward:
            for tensor in node.reads:
                if tensor in group_of:
                    unit_of.setdefault(tensor, unit_name(node))
        reads = {node.id: node.reads for node in forward}
        for nodes, phase in ((forward, Phase.FORWARD), (backward, Phase.BACKWARD)):
            units = _units(nodes, reads, unit_of)
            for parameter, name in unit_of.items():
                if name in units:
                    units[name].parameters[group_of[parameter]].append(parameter)
            edited = _with_gathers(draft, nodes, list(units.values()), phase)
            (draft.forward if phase is Phase.FORWARD else draft.backward)[own_part] = edited


def _units(
    nodes: list[Node], forward_reads: Mapping[int, tuple[int, ...]], unit_of: Mapping[int, str]
) -> dict[str, _Unit]:
    """In order of first use. As in FSDP, a backward counts as a use even if it reads no weight."""
    units: dict[str, _Unit] = {}
    for place, node in enumerate(nodes):
        if isinstance(node, Compute):
            used = node.reads + (() if node.origin is None else forward_reads.get(node.origin, ()))
            for name in (unit_of[tensor] for tensor in used if tensor in unit_of):
                units.setdefault(name, _Unit(name, place, place)).last = place
    return units


def _with_gathers(draft: Draft, nodes: list[Node], units: list[_Unit], phase: Phase) -> list[Node]:
    """A unit's gather is issued when the unit before it can start, or else with the pass."""
    inserted: dict[int, list[Node]] = defaultdict(list)
    place = 0
    deps: tuple[int, ...] = ()
    for unit in units:
        gathers = []
        for group, parameters in unit.parameters.items():
            gather = weight_gather(draft, unit.name, group, parameters, phase)
            whole = draft.add_tensor(
                draft.tensors[parameters[0]],
                name=gather.name,
                role=TensorRole.ACTIVATION,
                size_bytes=gather.size_bytes,
                elements=sum(draft.tensors[parameter].elements for parameter in parameters),
                divided_by="",
                last_use=nodes[unit.last].id,
            )
            gathers.append(replace(gather, deps=deps, reads=tuple(parameters), writes=(whole,)))
            draft.link(gather.id, nodes[unit.first].id)
        inserted[place] += gathers
        place = unit.first
        deps = (*(gather.id for gather in gathers), *_last_work_before(nodes, place))
    return [each for at, node in enumerate(nodes) for each in (*inserted[at], node)]


def _last_work_before(nodes: list[Node], place: int) -> tuple[int, ...]:
    earlier = (nodes[at] for at in range(place - 1, -1, -1))
    return next(((node.id,) for node in earlier if not isinstance(node, Collective)), ())
