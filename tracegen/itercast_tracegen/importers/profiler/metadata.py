"""What a file says of its rank, its process groups and its device."""

import re
from dataclasses import dataclass
from typing import Any

from itercast_schemas.errors import TraceError
from itercast_schemas.limits import MAX_RANKS
from itercast_tracegen.importers.profiler.events import Recording, printable, whole

_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_]?(\d{1,7})(?!\d)", re.IGNORECASE | re.ASCII)
Members = tuple[int, ...] | None
"""None for all ranks."""


@dataclass(frozen=True)
class World:
    rank: int | None
    size: int | None
    groups: dict[str, Members]
    """Those of this rank, by name."""
    base_time_ns: int
    device_name: str
    versions: dict[str, str]

    def members(self, args: dict[str, Any]) -> tuple[Members, bool]:
        """The group in a collective's arguments, and whether it had to be guessed."""
        name, size = printable(args.get("Process Group Name", "")), whole(args.get("Group size"))
        if size is not None and size == self.size:
            return None, False
        if name in self.groups:
            return self.groups[name], False
        if not size or self.size is None or self.rank is None or size > self.size:
            return None, True
        # Long lists are printed with their middle left out.
        listed = [int(n) for n in re.findall(r"\d{1,8}", str(args.get("Process Group Ranks")))]
        start, stride = whole(args.get("Global rank start")), whole(args.get("Global rank stride"))
        if len(listed) != size and start is not None and stride:
            listed = list(range(start, min(start + size * stride, self.size), stride))
        if len(set(listed)) == size and self.rank in listed and max(listed) < self.size:
            return tuple(listed), False
        first = min(self.rank // size * size, self.size - size)
        return tuple(range(first, first + size)), size > 1


def world_of(recording: Recording) -> World:
    info = recording.header.get("distributedInfo")
    info = info if isinstance(info, dict) else {}
    rank, size = whole(info.get("rank")), whole(info.get("world_size"))
    if "rank" not in info and (named := _RANK_IN_NAME.search(recording.path.name)):
        rank = int(named[1])
    if "world_size" in info and not (rank is not None and size and rank < size <= MAX_RANKS):
        given = printable(f"rank {info.get('rank')!r} of {info['world_size']!r}")
        raise TraceError(
            f"{recording.path}: distributedInfo gives {given}. The rank must be below the world "
            f"size, and that at most {MAX_RANKS:,}."
        )
    version = info.get("nccl_version", "unknown")
    return World(
        rank=rank,
        size=size,
        groups=_groups(info.get("pg_config"), rank, size or 0),
        base_time_ns=whole(recording.header.get("baseTimeNanoseconds")) or 0,
        device_name=_device_name(recording),
        versions={} if version == "unknown" else {"nccl": printable(version)},
    )


def _mappings(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _groups(configs: object, rank: int | None, size: int) -> dict[str, Members]:
    groups: dict[str, Members] = {}
    for config in _mappings(configs):
        name, listed = printable(config.get("pg_name")), config.get("ranks")
        if not isinstance(listed, list):
            continue
        ranks = tuple(n for n in map(whole, listed) if n is not None and n < size)
        if config.get("pg_size", len(ranks) or size) == size:
            groups[name] = None
        elif rank in ranks and len(set(ranks)) == len(listed) == config.get("pg_size", len(ranks)):
            groups[name] = ranks
    return groups


def _device_name(recording: Recording) -> str:
    if not recording.device_work:
        return "CPU"
    devices = _mappings(recording.header.get("deviceProperties"))
    own = [device for device in devices if device.get("id") == recording.device] or devices
    return printable(own[0].get("name", "")) if own else ""
