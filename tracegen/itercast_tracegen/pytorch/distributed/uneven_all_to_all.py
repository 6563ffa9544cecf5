"""Gives the members of an uneven all-to-all one size, since a collective has only one."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from itercast_schemas.nodes import CollectiveKind
from itercast_tracegen.pytorch.recording.events import Communicator, Exchange, Recording

_UNEVEN = "The ranks' buffers differ in an all-to-all. It is timed as if all had the largest."


def level_all_to_alls(recordings: Iterable[Recording]) -> list[str]:
    """Changes the recordings. Returns warnings."""
    calls: dict[tuple[Communicator, int], list[Exchange]] = defaultdict(list)
    for recording in recordings:
        seen: Counter[Communicator] = Counter()
        for exchange in recording.exchanges():
            if exchange.kind is CollectiveKind.ALL_TO_ALL:
                seen[exchange.group] += 1
                calls[exchange.group, seen[exchange.group]].append(exchange)
    uneven = [same for same in calls.values() if len({each.size_bytes for each in same}) > 1]
    for same in uneven:
        largest_bytes = max(each.size_bytes for each in same)
        for each in same:
            each.size_bytes = largest_bytes
    return [_UNEVEN] if uneven else []
