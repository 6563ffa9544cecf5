"""Gradient accumulation: micro-batches add up their gradients, and the last one reduces them."""

from msgspec.structs import replace

from itercast_schemas.nodes import Collective, Compute, Node, OperatorKind, Phase, TensorRole
from itercast_tracegen import costs
from itercast_tracegen.parallel.draft import Draft
from itercast_tracegen.parallel.passes import parameter_of


def accumulate_gradients(draft: Draft) -> None:
    updates = draft.update_of()
    totals: dict[int, int] = {}
    for own_part, nodes in enumerate(draft.backward):
        edited: list[Node] = []
        for node in nodes:
            parameter = parameter_of(node)
            if parameter is None:
                edited.append(node)
                continue
            assert isinstance(node, Collective)
            node = replace(node, once_per_step=True)
            # A layer table has no dtypes. Its times are taken to include the addition.
            if draft.tensors[parameter].dtype:
                addition = _addition(draft, node, updates.get(parameter))
                totals[node.reads[0]] = addition.writes[0]
                node = replace(node, deps=(addition.id,), reads=addition.writes)
                edited.append(addition)
            edited.append(node)
        draft.backward[own_part] = edited
    draft.redirect_updates(totals)


def _addition(draft: Draft, reduction: Collective, update: Compute | None) -> Compute:
    """Autograd makes a fresh gradient, adds it to the total and frees it."""
    fresh = draft.tensors[reduction.reads[0]]
    total = draft.add_tensor(fresh)
    draft.amend_tensor(fresh.id, role=TensorRole.ACTIVATION)
    cost = costs.streaming(
        OperatorKind.ELEMENTWISE, fresh.elements, fresh.dtype, 3 * fresh.size_bytes
    )
    measured_s = None
    # The measured step had nothing to add to, but its update streamed the same tensors.
    if update is not None and update.measured_s is not None:
        measured_s = update.measured_s * cost.moved_bytes / max(1, update.cost.moved_bytes)
    return Compute(
        id=draft.new_id(),
        name="accumulate",
        deps=reduction.deps,
        layer=reduction.layer,
        phase=Phase.BACKWARD,
        reads=(fresh.id,),
        writes=(total,),
        measured_s=measured_s,
        cost=cost,
        accumulates=True,
    )
