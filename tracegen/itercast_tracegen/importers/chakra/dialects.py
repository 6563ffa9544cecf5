"""Tells from a file's first records which tool wrote it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from itercast_schemas.chakra_records import decode_header, is_header, is_proto2
from itercast_schemas.errors import TraceError
from itercast_schemas.etz import PARTIAL
from itercast_tracegen.importers.chakra.record_stream import opened_records

_TEXT_WORKLOAD = re.compile(r"\s*(MICRO|DATA|MODEL|HYBRID_\w+)\s")
_FIRST_CONVERTED_LAYER = re.compile(rb"COMP_NODE_[^\x00-\x1f]{1,256}_FWD\x18\x04")
OLD_SCHEMA = (
    "written in Chakra's old proto2 schema (0.0.3 or earlier, 2023), which numbers its types "
    "differently. Generate or convert it again with Chakra 0.0.4 or later."
)


@dataclass(frozen=True)
class Dialect:
    header: bytes | None = None
    """None for a file without one."""
    version: str = ""
    is_stage: bool = False
    from_pytorch: bool = False
    from_text: str = ""
    """The parallelism of the text workload that it was converted from, or `?`."""


def read_dialect(records: Iterator[bytes]) -> tuple[Dialect, Iterator[bytes]]:
    """The dialect, and the records of the nodes."""
    first = next(records, None)
    if first is None:
        raise TraceError("the file is empty.")
    if not is_header(first):
        records = _refusing_old(chain([first], records))
        return Dialect(from_text="?" if _FIRST_CONVERTED_LAYER.search(first) else ""), records
    if first.startswith(b"\n") and is_header(b"\x12" + first[1:]):
        # Until late 2023 a header's attributes were field 1, where the version is now.
        return Dialect(header=b"", from_pytorch=b"start_ts" in first), _refusing_old(records)
    values, header = decode_header(first)
    if PARTIAL in values:
        raise TraceError(
            "it is a member of an .etz file, and lacks the blocks that repeat. Give the .etz file."
        )
    workload = _TEXT_WORKLOAD.match(str(values.get("input_file", "")))
    return Dialect(
        header=header,
        version=str(values.get("schema") or values.get("version", "")),
        is_stage=values.get("schema") == "symbolic_tensor_network",
        from_pytorch="start_ts" in values,
        from_text=workload[1] if workload else "",
    ), records


def _refusing_old(records: Iterator[bytes]) -> Iterator[bytes]:
    """Each record of a file that is old enough to be proto2."""
    for record in records:
        if is_proto2(record):
            raise TraceError(OLD_SCHEMA)
        yield record


def is_old(path: Path) -> bool:
    """Whether a file's first node is proto2."""
    try:
        with opened_records(path) as records:
            next(read_dialect(records)[1], None)
    except TraceError as fault:
        return str(fault) == OLD_SCHEMA
    return False
