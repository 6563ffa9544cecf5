"""Streams of length-prefixed records, which is how Chakra stores its messages."""

from collections.abc import Iterator
from functools import lru_cache
from typing import IO

from itercast_schemas.errors import TraceError
from itercast_schemas.limits import MAX_RECORD_BYTES

_MAX_VARINT_BYTES = 10


def framed(record: bytes) -> bytes:
    """`record` behind its length as a varint."""
    return length_prefix(len(record)) + record


@lru_cache(maxsize=4096)
def length_prefix(length: int) -> bytes:
    _check_length(length)
    prefix = bytearray()
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return bytes(prefix)


def read_records(stream: IO[bytes]) -> Iterator[bytes]:
    """Each record of a buffered stream."""
    read = stream.read
    while first := read(1):
        length = first[0]
        if length >= 0x80:
            second = read(1)
            if second and second[0] < 0x80:
                length += (second[0] - 1) << 7
            else:
                length = _read_long_varint(length, second, stream)
                _check_length(length)
        record = read(length)
        if len(record) < length:
            raise TraceError(f"truncated: a record of {length} bytes ends after {len(record)}.")
        yield record


def _read_long_varint(first: int, second: bytes, stream: IO[bytes]) -> int:
    value = first & 0x7F
    for place in range(1, _MAX_VARINT_BYTES):
        byte = second if place == 1 else stream.read(1)
        if not byte:
            raise TraceError("truncated inside the length of a record.")
        value |= (byte[0] & 0x7F) << 7 * place
        if byte[0] < 0x80:
            return value
    raise TraceError("damaged: the length of a record does not end.")


def _check_length(length: int) -> None:
    if length > MAX_RECORD_BYTES:
        raise TraceError(
            f"a record of {length:,} bytes is over the limit of {MAX_RECORD_BYTES >> 20} MiB."
        )
