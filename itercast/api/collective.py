"""Times one collective on an idle system."""

from dataclasses import asdict, dataclass
from typing import Any

from itercast.report import results as text
from itercast_schemas.errors import ConfigError, unknown_name
from itercast_schemas.limits import MAX_COUNT
from itercast_schemas.nodes import CollectiveKind
from itercast_schemas.options import takes
from itercast_schemas.units import parse_bytes
from itercast_simulator.analysis.results import CollectiveFigures
from itercast_simulator.policies.policy import PolicyOptions, choose_policy
from itercast_simulator.simulate import time_collective
from itercast_simulator.system_files.loader import SystemOptions, SystemSource, system_of

COLLECTIVE_KINDS = ("all-reduce", "reduce-scatter", "all-gather", "all-to-all", "broadcast")
OPTIONS = PolicyOptions.only("scheduler", "chunks") | SystemOptions.without("accelerator")


@dataclass(frozen=True, kw_only=True, repr=False)
class CollectiveResult(CollectiveFigures):
    """One collective on an idle system."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)

    def __repr__(self) -> str:
        return text.describe_collective(self)


@takes(OPTIONS)
def collective(
    kind: str, size: int | str, system: SystemSource, **keywords: Any
) -> CollectiveResult:
    """The time of one collective over all ranks. `size` is the full buffer: bytes, or "1 GB"."""
    if kind not in COLLECTIVE_KINDS:
        raise ConfigError(unknown_name("collective", kind, COLLECTIVE_KINDS))
    size_bytes = parse_bytes(size if isinstance(size, str) else f"{size} B")
    if size_bytes > MAX_COUNT:
        raise ConfigError(f"the size {size!r} is over the limit of 2^63 bytes.")
    cluster = system_of(system, SystemOptions.of(keywords))
    policy = choose_policy(cluster, PolicyOptions.of(keywords))
    figures = time_collective(CollectiveKind(kind), size_bytes, cluster, policy)
    return CollectiveResult(**vars(figures))
