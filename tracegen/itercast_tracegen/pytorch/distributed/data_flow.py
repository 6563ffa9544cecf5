"""Reads off a recording what a model's own collectives carry."""

from itercast_schemas.nodes import (
    MATRIX_KINDS,
    CollectiveKind,
    OperatorKind,
    Phase,
    Receive,
    Send,
    TensorRole,
)
from itercast_tracegen.pytorch.recording.events import Allocation, Exchange, Kernel, Recording

_SUMMING = MATRIX_KINDS | {OperatorKind.REDUCTION}
_COPYING = (OperatorKind.COPY, OperatorKind.ELEMENTWISE)
_SPREADING = (CollectiveKind.ALL_TO_ALL, CollectiveKind.SCATTER, Receive)
_GATHERING = (CollectiveKind.ALL_GATHER, CollectiveKind.GATHER)


def reduced_by_model(recording: Recording) -> set[str]:
    """The parameters whose gradients go into a collective or come out of one, or copies of them."""
    steps = [
        event
        for event in recording.events
        if isinstance(event, Exchange)
        or (isinstance(event, Kernel) and event.cost.kind in _COPYING)
        if event.phase is Phase.BACKWARD
    ]
    arrived: set[Allocation] = set()
    for step in steps:
        if isinstance(step, Exchange) or not arrived.isdisjoint(step.reads):
            arrived.update(step.writes)
    sent: set[Allocation] = set()
    for step in reversed(steps):
        if isinstance(step, Exchange) or not sent.isdisjoint(step.writes):
            sent.update(step.reads)
    travelled = arrived | sent
    return {p.name for p, event in recording.gradients().items() if event.gradient in travelled}


def sign_of_sharding(recording: Recording) -> Exchange | None:
    """A call in the forward pass that ranks would make if they held different weights.

    Data-parallel ranks share statistics, logged values, and features for their loss. Shards
    exchange weights or activations, and train on what arrives.
    """
    weights = {each for each in recording.resident if each.role is TensorRole.PARAMETER}
    activations: set[Allocation] = set()
    parts: dict[Allocation, Exchange] = {}
    gathered: dict[Allocation, Exchange] = {}
    arrived: dict[Allocation, Exchange] = {}
    for event in recording.events:
        if not isinstance(event, Exchange | Kernel) or event.phase is not Phase.FORWARD:
            continue
        of_weights = not weights.isdisjoint(event.reads)
        of_activations = not activations.isdisjoint(event.reads)
        if isinstance(event, Exchange):
            if event.kind is Send and of_activations:
                return event
            if event.kind in _GATHERING and not of_weights:
                parts = dict.fromkeys(event.writes if of_activations else (), event)
                gathered |= parts
            elif event.kind in _SPREADING or of_weights or of_activations:
                arrived |= dict.fromkeys(event.writes, event)
            continue
        if gather := _spread(gathered, event):
            is_layer = of_weights and event.cost.kind in MATRIX_KINDS
            if is_layer or (_joins_features(event) and parts.keys() & event.reads):
                arrived |= dict.fromkeys(event.writes, gather)
        _spread(arrived, event)
        if of_weights and weights.issuperset(event.reads):
            weights.update(event.writes)
        elif of_weights or (of_activations and event.cost.kind not in _SUMMING):
            activations.update(each for each in event.writes if each.elements > 1)
    return next((call for tensor, call in arrived.items() if tensor.requires_grad), None)


def _spread(sources: dict[Allocation, Exchange], kernel: Kernel) -> Exchange | None:
    source = next((sources[each] for each in kernel.reads if each in sources), None)
    if source is not None:
        sources |= dict.fromkeys(kernel.writes, source)
    return source


def _joins_features(kernel: Kernel) -> bool:
    """Other ranks' samples would be joined along the first dimension."""
    parts = kernel.input_shapes
    return kernel.name == "cat" and len(parts) > 1 and parts[0][:1] == kernel.output_shapes[0][:1]
