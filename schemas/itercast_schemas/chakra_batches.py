"""Takes the records of recordings apart, many to a call of protobuf's parser."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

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
_MOST_ATTRIBUTES = 2**11

_Meaning = TypeVar("_Meaning")
Decoded: TypeAlias = tuple[bytes, int, str, tuple[int, ...], Sequence[int], int, bytes, _Meaning]
"""A record, and its id, name, data_deps, ctrl_deps, microseconds, `foreign` and meaning."""
# Each meaning comes with the `foreign`, input shapes and output shapes of its first node.
_Meanings: TypeAlias = dict[tuple[Any, ...], tuple[_Meaning, bytes, object, object]]
# Ranks that run one program differ only in the middle of each record. These are a batch's columns:
# the encoded fields before and after that, the key of the meaning, the attributes that are kept,
# and the id, name, data_deps and ctrl_deps.
_Pattern: TypeAlias = tuple[tuple[Any, ...], ...]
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
        self._patterns: dict[int, _Pattern | None] = {}
        self._keys: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def decode(
        self, records: Iterator[bytes], interpret: Callable[[Content], _Meaning], has_more: bool
    ) -> Iterator[Iterable[Decoded[_Meaning]]]:
        """One file's nodes, batch by batch. `has_more` says that other ranks' files may follow."""
        meanings: _Meanings[_Meaning] = {}
        makes_patterns = has_more and not self._patterns
        for number, batch in enumerate(iter(lambda: list(islice(records, _BATCH_RECORDS)), [])):
            pattern = self._patterns.get(number) if has_more else self._patterns.pop(number, None)
            if pattern and (decoded := self._by_pattern(batch, pattern, meanings)):
                yield decoded
                continue
            yield (whole := list(self._in_full(batch, interpret, meanings)))
            if makes_patterns:
                self._patterns[number] = self._pattern(whole)

    def _by_pattern(
        self, records: list[bytes], pattern: _Pattern, meanings: _Meanings[_Meaning]
    ) -> Iterable[Decoded[_Meaning]] | None:
        """None unless the records differ from the pattern's in durations and tensors alone."""
        heads, tails, keys, kept, ids, names, deps, controls = pattern
        if len(records) != len(heads) or not all(map(bytes.startswith, records, heads)):
            return None
        rests = list(map(bytes.removeprefix, records, heads))
        found = list(map(meanings.get, keys))
        if not (all(map(bytes.endswith, rests, tails)) and all(found)):
            return None
        middles = list(map(bytes.removesuffix, rests, tails))
        if (durations := _durations(middles, self._markers)) is None:
            return None
        # A duration takes a tag and a byte for every seven bits, and the tensors follow it.
        foreign = [
            middle[micros and (micros.bit_length() + 13) // 7 :] + attributes
            for middle, micros, attributes in zip(middles, durations, kept, strict=True)
        ]
        meant = map(itemgetter(0), filter(None, found))
        return zip(records, ids, names, deps, controls, durations, foreign, meant, strict=True)

    def _pattern(self, decoded: list[Decoded[Any]]) -> _Pattern | None:
        rows = []
        for record, number, name, deps, controls, *_ in decoded:
            node = chakra_pb2.FlatNode.FromString(record)
            if not (node.inputs and node.outputs):
                return None
            attributes, encoded = self._attributes_on[node.type], node.attr[:]
            kept = b"".join(map(attributes.__getitem__, encoded))
            key = (node.type, b"", b"", *map(attributes.key_of.__getitem__, encoded))
            node.DiscardUnknownFields()
            for field in ("start_time_micros", "duration_micros", "inputs", "outputs"):
                node.ClearField(field)
            both = node.SerializeToString()
            node.ClearField("attr")
            ends = (head := node.SerializeToString()), both.removeprefix(head)
            shared_key = self._keys.setdefault(key, key)
            rows.append(
                (*ends, shared_key, kept, number, sys.intern(name), deps, tuple(controls[:]))
            )
        return tuple(zip(*rows, strict=True))

    def _in_full(
        self,
        records: list[bytes],
        interpret: Callable[[Content], _Meaning],
        meanings: _Meanings[_Meaning],
    ) -> Iterator[Decoded[_Meaning]]:
        attributes_on, join = self._attributes_on, b"".join
        # Most edges come from nodes nearby, and can share their ids' memory.
        ids: dict[int, int] = {}
        last_content = None
        for record, node, inputs, outputs, input_key, output_key in self._parsed(records):
            kind, encoded = node.type, node.attr[:]
            if (content := (kind, input_key, output_key, encoded)) != last_content:
                attributes = attributes_on.get(kind)
                if attributes is None or len(attributes) > _MOST_ATTRIBUTES:
                    attributes = attributes_on[kind] = _Attributes(kind, self._also_read)
                try:
                    kept = join(map(attributes.__getitem__, encoded))
                    key = (
                        kind,
                        input_key,
                        output_key,
                        *map(attributes.key_of.__getitem__, encoded),
                    )
                    if (found := meanings.get(key)) is None:
                        new = self._contents.of(kind, 0, inputs, outputs, b"", *encoded)
                        found = (interpret(new), new.foreign, new.input_shapes, new.output_shapes)
                        cached(meanings, key, found)
                except (TraceError, DecodeError) as cause:
                    raise node_fault(node, cause) from None
                last_content = content
                meaning, first_foreign, input_shapes, output_shapes = found
            foreign = kept
            if outputs and not output_shapes:
                foreign = join((OUTPUTS_TAG, length_prefix(len(outputs)), outputs, foreign))
            if inputs and not input_shapes:
                foreign = join((INPUTS_TAG, length_prefix(len(inputs)), inputs, foreign))
            if start_us := node.start_time_micros:
                foreign = start_time_field(start_us) + foreign
            if UnknownFieldSet(node):
                foreign += unknown_fields(node)
            listed, number = node.data_deps[:], node.id
            ids[number] = number
            yield (
                record,
                number,
                node.name,
                tuple(map(ids.get, listed, listed)),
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


def _durations(middles: list[bytes], markers: Collection[str]) -> list[int] | None:
    """None unless each is just a duration, and inputs and outputs with values and no marker."""
    try:
        parsed = chakra_pb2.Measurements.FromString(listed := _listed(middles))
    except ProtobufError:
        return None
    parsed.DiscardUnknownFields()
    if parsed.SerializeToString() != listed:
        return None
    found = chakra_pb2.AllValues.FromString(b"".join(middles))
    if not len(found.inputs.values) == len(found.outputs.values) == len(middles):
        return None
    if any(map("".join(found.inputs.values[:]).__contains__, markers)):
        return None
    return [each.duration_micros for each in parsed.each[:]]
