"""Encodes an unrolled graph as the Chakra files of the ranks that run it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError
from msgspec.structs import replace

from itercast_schemas.errors import TraceError
from itercast_schemas.layout import Axis, Group, Layout
from itercast_schemas.node_writer import CHAKRA_VERSION, encode_nodes
from itercast_schemas.nodes import Collective, Message, Node, Peer, Send
from itercast_schemas.proto import chakra_pb2
from itercast_schemas.records import framed
from itercast_schemas.trace import Graph

# These differ between the ranks of a class, or say the same in terms of our layout.
_PER_RANK = frozenset(
    (
        "pg_name",
        "comm_src",
        "comm_dst",
        "involved_dim",
        "itercast.peer_axis",
        "itercast.peer_offset",
    )
)


class RankNode(NamedTuple):
    node: Node
    duration_us: int = 0
    after: tuple[int, ...] = ()
    """Written as `ctrl_deps`: nodes that must have ended, though no data comes from them."""
    least_comm_bytes: int = 0
    """A smaller `comm_size` is raised to this."""


class RankFiles:
    """Encodes once what all ranks of a class have in common. Node ids run from 0."""

    def __init__(
        self,
        nodes: Sequence[RankNode],
        source: Graph,
        group_sizes: Mapping[str, int],
        keep_metadata: bool,
    ) -> None:
        """`source` gives the lanes, the header and the metadata nodes."""
        graph = Graph(
            nodes=tuple(replace(each.node, foreign=b"") for each in nodes), lanes=source.lanes
        )
        sized = Layout(
            axes=tuple(Axis(name, size) for name, size in group_sizes.items()),
            groups=tuple(Group(name, (name,)) for name in group_sizes),
        )
        records = encode_nodes(graph, sized)
        next(records)
        self._pieces: list[bytes | tuple[bytes, Collective | Message]] = []
        try:
            header = chakra_pb2.GlobalMetadata.FromString(source.header)
            header.version = CHAKRA_VERSION
            shared = [framed(header.SerializeToString(deterministic=True))]
            if keep_metadata:
                shared += _metadata(source, first_id=len(nodes))
            for each, plain in zip(nodes, records, strict=True):
                record = _completed(plain, each)
                if isinstance(each.node, Collective | Message):
                    self._pieces += (b"".join(shared), (record, each.node))
                    shared = []
                else:
                    shared.append(framed(record))
        except DecodeError as cause:
            raise TraceError(f"what the trace keeps for other tools is damaged: {cause}") from cause
        self._pieces.append(b"".join(shared))

    @property
    def least_size_bytes(self) -> int:
        return sum(len(each if isinstance(each, bytes) else each[0]) for each in self._pieces)

    def encode(self, rank: int, groups: Mapping[str, int], peers: Mapping[Peer, int]) -> bytes:
        """`groups` has the number of the rank's instance of each group."""
        # Protobuf reads two messages in a row as one, with the attributes of both.
        return b"".join(
            each
            if isinstance(each, bytes)
            else framed(each[0] + _addresses(each[1], rank, groups, peers))
            for each in self._pieces
        )


def _metadata(source: Graph, first_id: int) -> list[bytes]:
    records = []
    for node_id, record in enumerate(source.metadata, start=first_id):
        message = chakra_pb2.Node.FromString(record)
        message.id = node_id
        del message.data_deps[:], message.ctrl_deps[:]
        records.append(framed(message.SerializeToString(deterministic=True)))
    return records


def _completed(record: bytes, each: RankNode) -> bytes:
    """What came from another tool is kept, wherever this export has no value of its own."""
    ours, message = (
        chakra_pb2.Node.FromString(record),
        chakra_pb2.Node.FromString(each.node.foreign),
    )
    is_talk = isinstance(each.node, Collective | Message)
    taken = {attribute.name for attribute in ours.attr} | (_PER_RANK if is_talk else set())
    kept = [attribute for attribute in message.attr if attribute.name not in taken]
    own = [attribute for attribute in ours.attr if attribute.name not in _PER_RANK]
    for attribute in own if each.least_comm_bytes else ():
        if attribute.name == "comm_size":
            attribute.int64_val = max(attribute.int64_val, each.least_comm_bytes)
    ours.ClearField("attr")
    for field in ("id", "name", "attr", "data_deps", "ctrl_deps"):
        message.ClearField(field)
    message.MergeFrom(ours)
    message.attr.extend((*own, *kept))
    message.ctrl_deps.extend(each.after)
    message.duration_micros = each.duration_us
    return message.SerializeToString(deterministic=True)


def _addresses(
    node: Collective | Message, rank: int, groups: Mapping[str, int], peers: Mapping[Peer, int]
) -> bytes:
    message = chakra_pb2.Node()
    if isinstance(node, Collective):
        message.attr.add(name="pg_name", string_val=str(groups[node.group]))
    else:
        ends = (rank, peers[node.peer]) if isinstance(node, Send) else (peers[node.peer], rank)
        message.attr.add(name="comm_src", int32_val=ends[0])
        message.attr.add(name="comm_dst", int32_val=ends[1])
    return message.SerializeToString()
