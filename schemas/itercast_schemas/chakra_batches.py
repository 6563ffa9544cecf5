"""Takes the records of recordings apart, many to a call of protobuf's parser."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

from google.protobuf.message import DecodeError
from google.protobuf.message import Error as ProtobufError
from google.protobuf.unknown_fields import UnknownFieldSet

from itercast_schemas.attributes import KNOWN_ON, NodeType
from itercast_schemas.chakra_records import (
    ATTRIBUTE_TAG,
    INPUTS_TAG,
    NOT_A_NODE,
    OUTPUTS_TAG,
    Content,
    Contents,
    cached,
    node_fault,
    start_time_field,
    unknown_fields,
)
from itercast_schemas.errors import TraceError
from itercast_schemas.proto import chakra_pb2
from itercast_schemas.records import framed, length_prefix

# Small enough to stay in the processor's cache.
_BATCH_RECORDS = 128
# Enough for the counters of a long rank, which come again on the next one.
_MOST_ATTRIBUTES = 2**16

_Meaning = TypeVar("_Meaning")
# A record, its node, its inputs and outputs, and those two again where they can affect its meaning.
_Parsed = tuple[bytes, chakra_pb2.FlatNode, bytes, bytes, bytes, bytes]


class _Attributes(dict[bytes, bytes]):
    """For nodes of one type: each encoded attribute's part of `foreign`."""

    def __init__(self, kind: int, also_read: Collection[str]) -> None:
        self._known = KNOWN_ON.get(kind, KNOWN_ON[NodeType.COMPUTE])
        self._also_read = also_read
        self.key_of: dict[bytes, bytes | str] = {}
        """The attribute itself where its value is read, and otherwise its name."""

    def __missing__(self, encoded: bytes) -> bytes:
        message = chakra_pb2.Attribute.FromString(encoded)
        name, kept = message.name, b""
        if name not in self._known:
            kept = ATTRIBUTE_TAG + framed(message.SerializeToString(deterministic=True))
        self.key_of[encoded] = sys.intern(name) if kept and name not in self._also_read else encoded
        self[encoded] = kept
        return kept


class BatchDecoder:
    """Counters and tensor ids make each recorded node's content its own, but not its meaning.

    So `interpret` may depend only on the values of known attributes and of those in `also_read`,
    on the names of the others, and on input values that contain one of `markers`.
    """

    def __init__(self, also_read: Collection[str], markers: Collection[str]) -> None:
        self._also_read, self._markers = also_read, markers
        self._contents = Contents()
        self._attributes_on: dict[int, _Attributes] = {}

    def decode(
        self, records: Iterator[bytes], interpret: Callable[[Content], _Meaning]
    ) -> Iterator[tuple[bytes, int, str, list[int], Sequence[int], int, bytes, _Meaning]]:
        """Each record, id, name, data_deps, ctrl_deps, microseconds, `foreign` and meaning."""
        meanings: dict[tuple[Any, ...], tuple[_Meaning, bytes, object, object]] = {}
        batches = iter(lambda: list(islice(records, _BATCH_RECORDS)), [])
        parsed = chain.from_iterable(map(self._parsed, batches))
        attributes_on, join = self._attributes_on, b"".join
        for record, node, inputs, outputs, input_key, output_key in parsed:
            kind, encoded = node.type, node.attr[:]
            attributes = attributes_on.get(kind)
            if attributes is None or len(attributes) > _MOST_ATTRIBUTES:
                attributes = attributes_on[kind] = _Attributes(kind, self._also_read)
            try:
                foreign = join(map(attributes.__getitem__, encoded))
                key = (kind, input_key, output_key, *map(attributes.key_of.__getitem__, encoded))
                if (found := meanings.get(key)) is None:
                    new = self._contents.of(kind, 0, inputs, outputs, b"", *encoded)
                    found = (interpret(new), new.foreign, new.input_shapes, new.output_shapes)
                    cached(meanings, key, found)
            except (TraceError, DecodeError) as cause:
                raise node_fault(node, cause) from None
            meaning, first_foreign, input_shapes, output_shapes = found
            if outputs and not output_shapes:
                foreign = join((OUTPUTS_TAG, length_prefix(len(outputs)), outputs, foreign))
            if inputs and not input_shapes:
                foreign = join((INPUTS_TAG, length_prefix(len(inputs)), inputs, foreign))
            if start_us := node.start_time_micros:
                foreign = start_time_field(start_us) + foreign
            if UnknownFieldSet(node):
                foreign += unknown_fields(node)
            yield (
                record,
                node.id,
                node.name,
                node.data_deps[:],
                node.ctrl_deps,
                node.duration_micros,
                first_foreign if foreign == first_foreign else foreign,
                meaning,
            )

    def _parsed(self, records: list[bytes]) -> Iterable[_Parsed]:
        nodes = []
        try:
            nodes = chakra_pb2.FlatNodes.FromString(_listed(records)).each[:]
            inputs, outputs = [node.inputs for node in nodes], [node.outputs for node in nodes]
            input_keys, output_keys = _keys(inputs, self._markers), _keys(outputs, ())
        except ProtobufError as cause:
            if len(records) > 1:
                return chain.from_iterable(self._parsed([record]) for record in records)
            raise (node_fault(nodes[0], cause) if nodes else TraceError(NOT_A_NODE)) from None
        return zip(records, nodes, inputs, outputs, input_keys, output_keys, strict=True)


def _listed(messages: list[bytes]) -> bytes:
    return chakra_pb2.Encoded(each=messages).SerializeToString()


def _keys(tensors: list[bytes], markers: Collection[str]) -> list[bytes]:
    """Each one, or nothing where it has values and no marker, and so is only kept."""
    if not any(tensors):
        return tensors
    values = [info.values for info in chakra_pb2.IOInfos.FromString(_listed(tensors)).each[:]]
    joined = "".join(values)
    for marker in (each for each in markers if each in joined):
        values = ["" if marker in text else text for text in values]
    return [b"" if text else encoded for text, encoded in zip(values, tensors, strict=True)]
