"""Reads the text that nccl-tests prints, as launchers and debug output leave it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from itercast_schemas.errors import ConfigError
from itercast_schemas.files import read_text
from itercast_schemas.limits import MAX_RANKS

_MOST_BYTES = 256 * 2**20
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# From mpirun --tag-output and --timestamp-output, srun --label, pdsh, torchrun and log collectors.
_PREFIX = re.compile(
    r"(?:\d{4}-\d\d-\d\d[T ][\d:.,]+Z? |(?:\w{3} +){2}\d+ [\d:]{8} \d{4}|\[[^\]\n]{1,80}\]:?"
    r"|<std(?:out|err)>:| {0,8}[\w.-]{1,80}: ){1,4}"
)
# NCCL writes these from other threads, so they can land in the middle of a row.
_DEBUG = re.compile(
    r"(?:[A-Za-z][\w.-]{0,80})?:\d+:\d+ \[\d+\] (?:\S+ ){0,2}NCCL (?:INFO|WARN|TRACE).*"
    r"|NCCL version.*"
)
_TEST = re.compile(r"Collective test starting: (\w+)")
_DEVICE = re.compile(r"#\s*Rank\s+(\d{1,9})\s.*?\bon\s+(\S+)\s+device\s")
_ROW_START = re.compile(r"\s*\d+\s+\d+\s+[a-z]\w*(\s|$)")
_NUMBER = r"\d{1,15}(?:\.\d+)?(?:e[-+]?\d\d?)?"
_ROW = re.compile(
    rf"\s*(?P<size>\d{{1,18}})\s+(?P<count>\d{{1,18}})\s+(?P<type>[a-z]\w*)(?:\s+(?P<op>[a-z]+))?"
    rf"(?:\s+(?P<root>-?\d{{1,9}}))?\s+(?P<time>{_NUMBER})\s+(?P<algbw>\d{{1,9}}\.\d\d)"
    rf"\s+(?P<busbw>\d{{1,9}}\.\d\d)\s+(?P<wrong>N/A|\d[\d.e+-]*)(?:\s|$)"
)


class Row(NamedTuple):
    """The out-of-place columns of one size."""

    size_bytes: int
    time_s: float
    elements: int
    dtype: str
    reduces: bool
    has_root: bool
    algorithm_gb_per_s: float
    bus_gb_per_s: float


@dataclass
class LoggedRun:
    source: str
    test: str = ""
    """The name of the program, where the log gives it."""
    host_of_rank: dict[int, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)


def read_log(path: Path) -> tuple[list[LoggedRun], list[str]]:
    text, warnings = read_text(path, _MOST_BYTES, ConfigError)
    runs, unreadable, wrong = [LoggedRun(path.name)], [], []
    for number, line in _clean_lines(text):
        test, device = _TEST.search(line), _DEVICE.match(line.lstrip())
        if runs[-1].rows and (test or device or "nThread" in line or "out-of-place" in line):
            runs.append(LoggedRun(path.name))
        if test:
            runs[-1].test = test[1]
        elif device and int(device[1]) < MAX_RANKS:
            runs[-1].host_of_rank[int(device[1])] = device[2]
        elif _ROW_START.match(line):
            match = _ROW.match(line)
            if match is None or not _is_consistent(row := _row(match)):
                unreadable.append(number)
            elif match["wrong"].isdecimal() and match["wrong"].strip("0"):
                wrong.append(number)
            elif row.size_bytes:
                runs[-1].rows.append(row)
    warnings += (
        f"{path.name}: {len(lines)} row(s) {reason} and are left out, the first on line {lines[0]}."
        for lines, reason in ((unreadable, "are damaged"), (wrong, "report wrong results"))
        if lines
    )
    if not (runs := [run for run in runs if run.rows]):
        raise ConfigError(" ".join([f"{path}: holds no results of nccl-tests.", *warnings]))
    for number, run in enumerate(runs if len(runs) > 1 else (), start=1):
        run.source += f", run {number}"
    return runs, warnings


def _clean_lines(text: str) -> list[tuple[int, str]]:
    lines, broken = [], ""
    for number, raw in enumerate(_COLOUR.sub("", text).replace("\xa0", " ").split("\n"), start=1):
        prefix = _PREFIX.match(raw)
        line = raw[prefix.end() if prefix else 0 :][:1000]
        if "NCCL" in line and (debug := _DEBUG.search(line)):
            broken += line[: debug.start()]
            continue
        if broken.strip() and (_ROW_START.match(line) or line.startswith("#")):
            lines.append((number - 1, broken))
            broken = ""
        if line.strip():
            lines.append((number, f"{broken} {line}"))
            broken = ""
    return [*lines, (len(lines), broken)]


def _row(match: re.Match[str]) -> Row:
    return Row(
        size_bytes=int(match["size"]),
        time_s=float(match["time"]) * 1e-6,
        elements=int(match["count"]),
        dtype=match["type"],
        reduces=match["op"] not in (None, "none"),
        has_root=int(match["root"] or -1) >= 0,
        algorithm_gb_per_s=float(match["algbw"]),
        bus_gb_per_s=float(match["busbw"]),
    )


def _is_consistent(row: Row) -> bool:
    """Its bandwidth is its size over its time, within the rounding of both."""
    if not row.size_bytes:
        return True
    if not 1e-8 < row.time_s < 1e6:
        return False
    gb_per_s = row.size_bytes / row.time_s / 1e9
    return abs(gb_per_s - row.algorithm_gb_per_s) <= 0.006 + 0.02 * gb_per_s
