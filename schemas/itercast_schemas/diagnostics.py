"""Names that have moved to `cycles` and `nodes`."""

from itercast_schemas.cycles import describe_waiting, find_cycle
from itercast_schemas.nodes import label

__all__ = ["describe_waiting", "find_cycle", "label"]
