"""Replays traces and single collectives."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from itercast.loading import FilePath, TraceSource, as_file, as_trace
from itercast.outputs import check_outputs
from itercast.results import CollectiveResult, Comparison, Result
from itercast_schemas.errors import ConfigError, unknown_name
from itercast_schemas.limits import MAX_COUNT
from itercast_schemas.nodes import CollectiveKind
from itercast_schemas.plan import PlanSource, load_plan
from itercast_schemas.units import parse_bytes
from itercast_simulator.analysis.results import IterationFigures
from itercast_simulator.compute.timer import ACCELERATOR_UNUSED, Speeds
from itercast_simulator.fusion import COMPARED_FUSIONS, FUSION_POLICIES
from itercast_simulator.policies.policy import (
    RUNNABLE_LAUNCHES,
    choose_policy,
    default_fusion,
    policy_of_plan,
    recorded_policy,
)
from itercast_simulator.policies.user_policies import load_entry_points
from itercast_simulator.schedulers import COMPARED_SCHEDULERS, SCHEDULERS
from itercast_simulator.simulate import Replay, time_collective
from itercast_simulator.system.model import System
from itercast_simulator.system_files.loader import SystemSource, load_system

COLLECTIVE_KINDS = ("all-reduce", "reduce-scatter", "all-gather", "all-to-all", "broadcast")
_NCCL = "nccl"


def simulate(
    trace: TraceSource,
    system: SystemSource,
    *,
    fusion: str | None = None,
    scheduler: str | None = None,
    streams: int | None = None,
    chunks: int | None = None,
    ranks: int | None = None,
    overrides: Mapping[str, object] | None = None,
    astra_system: FilePath | None = None,
    accelerator: str | None = None,
    compute: str | None = None,
    slow_ranks: Mapping[int, float] | None = None,
    fold: bool = True,
    plan: PlanSource | None = None,
    runnable: bool = False,
    recorded: bool = False,
    explain: bool = False,
    timeline: FilePath | None = None,
    report: FilePath | None = None,
) -> Result:
    """The time of one iteration under one policy.

    `trace` is what `load` takes or returns, and `system` what `load_system` does. The keywords
    are the options of `itercast simulate`; `overrides` is `--set`. A `report` implies `explain`.
    """
    _check_outputs({"--timeline": timeline, "--report": report}, trace, system, astra_system, plan)
    cluster = load_system(
        system, ranks=ranks, overrides=overrides, accelerator=accelerator, astra_system=astra_system
    )
    loaded = as_trace(trace)
    chosen = {"--fusion": fusion, "--streams": streams, "--runnable": runnable or None}
    if recorded:
        _refuse_beside(
            "--recorded", chosen | {"--scheduler": scheduler, "--chunks": chunks, "--plan": plan}
        )
        policy = recorded_policy(cluster)
    elif plan is not None:
        _refuse_beside("--plan", chosen)
        policy = policy_of_plan(load_plan(plan), scheduler, chunks)
    else:
        fusion = default_fusion(loaded) if fusion is None else fusion
        policy = choose_policy(cluster, fusion, scheduler, streams, chunks, runnable)
    replay_on = partial(Replay, loaded, compute=compute, slow_ranks=slow_ranks)
    replay = replay_on(cluster, fold=fold)
    replayed = replay.run(policy)
    result = _result(replayed.figures, accelerator, overrides)
    if explain or report is not None:
        from itercast_simulator.analysis.explanation import explain as explanation_of

        def time_on_s(other: System, speeds: Speeds) -> float:
            return replay_on(other, speeds=speeds).run(policy).figures.iteration_s

        result = replace(result, explanation=explanation_of(replay.trace, replayed, time_on_s))
    if timeline is not None:
        from itercast.pictures import save_timeline

        notes = save_timeline(timeline, replay.trace, replayed)
        result = replace(result, warnings=[*result.warnings, *notes])
    if report is not None:
        from itercast.pictures import report_timeline, save_report

        settings = {"fusion": result.fusion, "scheduler": result.scheduler}
        settings |= {"streams": str(result.streams)} | ({"plan": "stored"} if plan else {})
        drawn = [(result, report_timeline(replay.trace, replayed, policies=1))]
        others = _settings(result.chunks, compute, slow_ranks, runnable)
        save_report(report, replay, cluster, drawn, result, settings | others)
    return result


def compare(
    trace: TraceSource,
    system: SystemSource,
    *,
    fusion: str | Iterable[str] | None = None,
    scheduler: str | Iterable[str] | None = None,
    streams: int | None = None,
    chunks: int | None = None,
    ranks: int | None = None,
    overrides: Mapping[str, object] | None = None,
    astra_system: FilePath | None = None,
    accelerator: str | None = None,
    compute: str | None = None,
    slow_ranks: Mapping[int, float] | None = None,
    fold: bool = True,
    runnable: bool = False,
    report: FilePath | None = None,
) -> Comparison:
    """`simulate` for every pair of the fusion policies and schedulers named. `all` names every one.

    The defaults are single, wfbp, ddp, mg-wfbp and asc-wfbp; and baseline, themis, themis-fifo,
    nccl and the system's own scheduler. With `runnable`, `all` is what the runtime can run.
    """
    _check_outputs({"--report": report}, trace, system, astra_system)
    cluster = load_system(
        system, ranks=ranks, overrides=overrides, accelerator=accelerator, astra_system=astra_system
    )
    today = _scheduler_in_use(cluster)
    schedulers = _names("--scheduler", scheduler, SCHEDULERS, (*COMPARED_SCHEDULERS, _NCCL, today))
    fusions = _names(
        "--fusion",
        fusion,
        FUSION_POLICIES,
        COMPARED_FUSIONS,
        lambda name: not runnable or FUSION_POLICIES[name].launch in RUNNABLE_LAUNCHES,
    )
    policies = [
        choose_policy(cluster, fusion_name, scheduler_name, streams, chunks, runnable)
        for fusion_name in fusions
        for scheduler_name in schedulers
    ]
    loaded = as_trace(trace)
    replay = Replay(loaded, cluster, compute=compute, slow_ranks=slow_ranks, fold=fold)
    results, drawn = [], []
    for replayed in map(replay.run, policies):
        results.append(_result(replayed.figures, accelerator, overrides))
        if report is not None:
            from itercast.pictures import report_timeline

            drawn.append((results[-1], report_timeline(replay.trace, replayed, len(policies))))
    reference = max(
        results,
        key=lambda each: (
            each.fusion == default_fusion(loaded),
            each.scheduler == today,
            each.scheduler == cluster.scheduler,
        ),
    )
    if report is not None:
        from itercast.pictures import save_report

        settings = {"streams": streams} | _settings(chunks, compute, slow_ranks, runnable)
        save_report(report, replay, cluster, drawn, reference, settings)
    return Comparison(results=results, reference=reference)


def collective(
    kind: str,
    size: int | str,
    system: SystemSource,
    *,
    scheduler: str | None = None,
    chunks: int | None = None,
    ranks: int | None = None,
    overrides: Mapping[str, object] | None = None,
    astra_system: FilePath | None = None,
) -> CollectiveResult:
    """The time of one collective over all ranks. `size` is the full buffer: bytes, or "1 GB"."""
    if kind not in COLLECTIVE_KINDS:
        raise ConfigError(unknown_name("collective", kind, COLLECTIVE_KINDS))
    size_bytes = parse_bytes(size if isinstance(size, str) else f"{size} B")
    if size_bytes > MAX_COUNT:
        raise ConfigError(f"the size {size!r} is over the limit of 2^63 bytes.")
    cluster = load_system(system, ranks=ranks, overrides=overrides, astra_system=astra_system)
    policy = choose_policy(cluster, scheduler=scheduler, chunks=chunks)
    figures = time_collective(CollectiveKind(kind), size_bytes, cluster, policy)
    return CollectiveResult(**vars(figures))


def _check_outputs(
    outputs: Mapping[str, FilePath | None], trace: TraceSource, *inputs: object
) -> None:
    if any(path is not None for path in outputs.values()):
        file = as_file(trace)
        check_outputs(outputs, (*(file.files() if file else ()), *inputs))


def _settings(
    chunks: int | None, compute: str | None, slow_ranks: Mapping[int, float] | None, runnable: bool
) -> dict[str, object]:
    """For a report, with each default spelt out."""
    return {
        "chunks": chunks or "the system's, or else by each collective's size",
        "compute": compute or "measured where the trace has times",
        "slow ranks": dict(slow_ranks or {}) or "none",
        "runnable plans only": "yes" if runnable else "no",
    }


def _refuse_beside(flag: str, others: Mapping[str, object]) -> None:
    if given := [name for name, value in others.items() if value is not None]:
        raise ConfigError(
            f"{flag} settles what {' and '.join(given)} would. Leave out one of them."
        )


def _scheduler_in_use(system: System) -> str:
    """What jobs on the system run today, and so what a speed-up is measured against."""
    return system.scheduler if system.names_scheduler else _NCCL


def _names(
    flag: str,
    given: str | Iterable[str] | None,
    every: Iterable[str],
    usual: Iterable[str],
    is_in_all: Callable[[str], bool] = bool,
) -> list[str]:
    given = usual if given is None else given
    names = [name.strip() for name in (given.split(",") if isinstance(given, str) else given)]
    if not any(names):
        raise ConfigError(f"{flag} names nothing. Choices: {', '.join(every)}.")
    if "all" in names:
        load_entry_points()
        names = [*filter(is_in_all, every), *(name for name in names if name != "all")]
    return list(dict.fromkeys(filter(None, names)))


def _result(
    figures: IterationFigures, accelerator: str | None, overrides: Mapping[str, object] | None
) -> Result:
    result = Result(**vars(figures))
    changed = accelerator or any(path.startswith("accelerator") for path in overrides or ())
    if changed and result.compute_source == "measured":
        return replace(result, warnings=[*result.warnings, ACCELERATOR_UNUSED])
    return result
