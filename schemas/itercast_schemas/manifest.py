"""Encodes and decodes an .etz file's manifest and tensor records."""

import sys
from typing import Any, NamedTuple

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from msgspec.structs import asdict, replace

from itercast_schemas.errors import TraceError
from itercast_schemas.layout import Axis, Group, Layout
from itercast_schemas.nodes import Tensor, TensorRole
from itercast_schemas.proto import manifest_pb2
from itercast_schemas.trace import Batching, Graph, Lane, Provenance, Step, Trace
from itercast_schemas.unknown_fields import keep_only_unknown, restore_unknown

MAJOR_VERSION = 1
MINOR_VERSION = 1


class Outline(NamedTuple):
    """A trace whose graphs lack their nodes and tensors, and how many of those to expect."""

    trace: Trace
    node_counts: list[int]
    tensor_counts: list[int]
    metadata_counts: list[int]


def encode_manifest(trace: Trace) -> bytes:
    layout = trace.layout
    manifest = manifest_pb2.Manifest(
        major_version=MAJOR_VERSION,
        minor_version=MINOR_VERSION,
        provenance=asdict(trace.provenance),
        layout={
            "axes": [asdict(axis) for axis in layout.axes],
            "groups": [
                asdict(group) | {"subsets": [{"members": subset} for subset in group.subsets]}
                for group in layout.groups
            ],
            "class_axes": layout.class_axes,
            "graph_of": layout.graph_of,
        },
        graphs=[
            {
                "node_count": len(graph.nodes),
                "tensor_count": len(graph.tensors),
                "metadata_count": len(graph.metadata),
                "lanes": [asdict(lane) for lane in graph.lanes],
                "schedule": [asdict(step) for step in graph.schedule],
            }
            for graph in trace.graphs
        ],
        warnings=trace.warnings,
        batching=asdict(trace.batching) if trace.batching else None,
    )
    if trace.foreign:
        later = manifest_pb2.Manifest.FromString(trace.foreign)
        manifest.minor_version = max(MINOR_VERSION, later.minor_version)
        restore_unknown(manifest, later)
    return manifest.SerializeToString(deterministic=True)


def decode_manifest(record: bytes) -> Outline:
    manifest = manifest_pb2.Manifest.FromString(record)
    if manifest.major_version == 0:
        raise TraceError("the manifest has no format version.")
    if manifest.major_version > MAJOR_VERSION:
        raise TraceError(
            f"written in format version {manifest.major_version}, and this itercast reads up to "
            f"version {MAJOR_VERSION}. Upgrade itercast."
        )
    graphs = tuple(
        Graph(
            nodes=(),
            lanes=tuple(Lane(lane.name, lane.is_host) for lane in graph.lanes),
            schedule=tuple(Step(s.segment, _optional(s, "micro_batch")) for s in graph.schedule),
        )
        for graph in manifest.graphs
    )
    trace = Trace(
        graphs=graphs,
        layout=_decode_layout(manifest.layout),
        batching=_decode_batching(manifest.batching) if manifest.HasField("batching") else None,
        provenance=_decode_provenance(manifest.provenance),
        warnings=tuple(manifest.warnings),
    )
    counts = (
        [graph.node_count for graph in manifest.graphs],
        [graph.tensor_count for graph in manifest.graphs],
        [graph.metadata_count for graph in manifest.graphs],
    )
    minor_version = manifest.minor_version
    if keep_only_unknown(manifest) or minor_version > MINOR_VERSION:
        manifest.minor_version = minor_version
        trace = replace(trace, foreign=manifest.SerializeToString(deterministic=True))
    return Outline(trace, *counts)


def encode_tensor(tensor: Tensor) -> bytes:
    fields: dict[str, Any] = {**asdict(tensor), "role": tensor.role.value}
    del fields["foreign"]
    return manifest_pb2.Tensor(**fields).SerializeToString(deterministic=True) + tensor.foreign


def decode_tensor(record: bytes) -> Tensor:
    message = manifest_pb2.Tensor.FromString(record)
    try:
        role = TensorRole(message.role)
    except ValueError:
        raise TraceError(f"tensor {message.id} has the unknown role {message.role!r}.") from None
    tensor = Tensor(
        id=message.id,
        role=role,
        size_bytes=message.size_bytes,
        elements=message.elements,
        dtype=sys.intern(message.dtype),
        name=message.name,
        requires_grad=message.requires_grad,
        producer=_optional(message, "producer"),
        last_use=_optional(message, "last_use"),
        divided_by=sys.intern(message.divided_by),
    )
    if UnknownFieldSet(message) and keep_only_unknown(message):
        return replace(tensor, foreign=message.SerializeToString())
    return tensor


def _decode_layout(layout: manifest_pb2.Layout) -> Layout:
    return Layout(
        axes=tuple(
            Axis(axis.name, _optional(axis, "size"), _optional(axis, "dimension"))
            for axis in layout.axes
        ),
        groups=tuple(
            Group(group.name, tuple(group.axes), tuple(tuple(s.members) for s in group.subsets))
            for group in layout.groups
        ),
        class_axes=tuple(layout.class_axes),
        graph_of=tuple(layout.graph_of),
    )


def _decode_batching(batching: manifest_pb2.Batching) -> Batching:
    return Batching(
        micro_batches=batching.micro_batches,
        pipeline=batching.pipeline,
        parts_per_stage=batching.parts_per_stage,
    )


def _decode_provenance(provenance: manifest_pb2.Provenance) -> Provenance:
    return Provenance(
        model=provenance.model,
        source=provenance.source,
        options=dict(sorted(provenance.options.items())),
        versions=dict(sorted(provenance.versions.items())),
        measured_on=provenance.measured_on,
        bucketed=provenance.bucketed,
        samples=_optional(provenance, "samples"),
        tokens=_optional(provenance, "tokens"),
    )


def _optional(message: Message, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None
