"""A communication policy: fusion, scheduler, streams and chunks, checked."""

from dataclasses import dataclass, replace

from itercast_schemas.errors import ConfigError, inside, optional_count
from itercast_schemas.limits import MAX_CHUNKS, MAX_STREAMS
from itercast_schemas.plan import Launch, Plan
from itercast_schemas.trace import Trace
from itercast_schemas.units import parse_bytes
from itercast_simulator.fusion import DEFAULT_FUSION, FUSION_POLICIES, FusionPolicy
from itercast_simulator.policies.user_policies import find
from itercast_simulator.schedulers import SCHEDULERS
from itercast_simulator.system.model import System

RUNNABLE_LAUNCHES = (Launch.READY, Launch.AFTER_BACKWARD)


@dataclass(frozen=True, kw_only=True)
class Policy:
    fusion_name: str
    """As the user wrote it, with its size."""
    fusion: FusionPolicy
    cap_bytes: int | None
    scheduler: str
    chunks: int | None
    asked_streams: int | None
    plan: Plan | None = None
    """Its buckets stand in for the fusion policy's."""
    keeps_routes: bool = False
    """The plan's chunk orders stand in for the scheduler's."""
    runnable: bool = False
    """For `auto`: only what `itercast.runtime` can run."""
    recorded: bool = False
    """Collectives and messages take their measured times."""

    @property
    def streams(self) -> int:
        return self.asked_streams or self.fusion.streams

    @property
    def searches(self) -> bool:
        return self.plan is None and self.fusion.merge is None


def choose_policy(
    system: System,
    fusion: str | None = None,
    scheduler: str | None = None,
    streams: int | None = None,
    chunks: int | None = None,
    runnable: bool = False,
) -> Policy:
    """None stands for a default."""
    fusion = DEFAULT_FUSION if fusion is None else fusion
    scheduler = system.scheduler if scheduler is None else scheduler
    if not (isinstance(fusion, str) and isinstance(scheduler, str)):
        raise ConfigError("fusion and scheduler take one name each. `compare` takes several.")
    name, has_cap, cap = fusion.partition(":")
    policy = find("fusion policy", name, FUSION_POLICIES)
    find("scheduler", scheduler, SCHEDULERS)
    streams = optional_count("--streams", streams, MAX_STREAMS)
    chunks = optional_count("--chunks", chunks, MAX_CHUNKS) or system.chunks
    if runnable and policy.launch not in RUNNABLE_LAUNCHES:
        raise ConfigError(f"--runnable: itercast.runtime cannot run {name}. Try --fusion auto.")
    return Policy(
        fusion_name=fusion,
        fusion=policy,
        cap_bytes=_parse_cap(fusion, policy, cap) if has_cap else None,
        scheduler=scheduler,
        chunks=chunks,
        asked_streams=streams,
        runnable=runnable,
    )


def default_fusion(trace: Trace) -> str:
    """Gradients that are buckets already stay as they are."""
    return "wfbp" if trace.provenance.bucketed else DEFAULT_FUSION


def recorded_policy(system: System) -> Policy:
    return replace(
        choose_policy(system, "wfbp", "baseline", chunks=1), fusion_name="recorded", recorded=True
    )


def policy_of_plan(plan: Plan, scheduler: str | None = None, chunks: int | None = None) -> Policy:
    """A scheduler or a chunk count that is given routes the plan's buckets afresh."""
    keeps_routes = scheduler is None and chunks is None
    scheduler = plan.scheduler if scheduler is None else scheduler
    find("scheduler", scheduler, SCHEDULERS)
    chunks = optional_count("--chunks", chunks, MAX_CHUNKS)
    return Policy(
        fusion_name=plan.fusion or "plan",
        fusion=FusionPolicy(None, "", launch=plan.launch),
        cap_bytes=plan.piece_bytes,
        scheduler=scheduler,
        chunks=chunks or plan.chunks,
        asked_streams=plan.streams,
        plan=plan,
        keeps_routes=keeps_routes,
    )


def _parse_cap(fusion: str, policy: FusionPolicy, text: str) -> int:
    with inside(f"--fusion {fusion}"):
        if not policy.takes_cap:
            sized = ", ".join(name for name, other in FUSION_POLICIES.items() if other.takes_cap)
            raise ConfigError(f"this policy takes no size. These do: {sized}.")
        if not (cap_bytes := parse_bytes(text)):
            raise ConfigError("the size must be above 0.")
        return cap_bytes
