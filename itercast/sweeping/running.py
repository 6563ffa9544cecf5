"""The function `sweep`."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from itercast.loading import FilePath, TraceSource, as_file
from itercast.outputs import check_outputs
from itercast.requirements import require
from itercast.sweeping.earlier import Layout
from itercast.sweeping.grid import Grid
from itercast.sweeping.identity import code_of
from itercast.sweeping.points import FIGURES, SETTINGS_HASH, Job, Row, failed
from itercast.sweeping.row_format import RowFormat
from itercast.sweeping.slips import check_accelerators, check_usage, check_values
from itercast.sweeping.store import Store
from itercast.sweeping.subject import Subject
from itercast.sweeping.summary import Sweep, headline, merit, summarize
from itercast.sweeping.workers import RunPoints, local_workers
from itercast_schemas.errors import ConfigError, ItercastError, optional_count
from itercast_schemas.signals import clean_exit_on_signals
from itercast_simulator.fusion import FUSION_POLICIES
from itercast_simulator.policies.user_policies import BUILT_IN
from itercast_simulator.schedulers import SCHEDULERS
from itercast_simulator.system.model import System
from itercast_simulator.system_files.loader import SystemSource, load_system

_MOST_WORKERS = 4096


def sweep(
    trace: TraceSource | Callable[..., Any],
    system: SystemSource | None,
    vary: Mapping[str, Iterable[object]],
    *,
    output: FilePath | None = None,
    resume: bool = False,
    workers: int | None = None,
    cluster: str | None = None,
    report: FilePath | None = None,
    export: Mapping[str, Any] | None = None,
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
    runnable: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Sweep:
    """`simulate` at every combination of the values in `vary`, as in `{"ranks": [8, 64]}`.

    `trace` may be a model, which is then exported with the keywords in `export`. `system` may be
    None if it is varied. `progress` is told how many points are done, of how many.
    """
    grid = Grid(vary)
    options = {
        "fusion": fusion,
        "scheduler": scheduler,
        "streams": streams,
        "chunks": chunks,
        "ranks": ranks,
        "overrides": dict(overrides or {}) or None,
        "accelerator": accelerator,
        "compute": compute,
        "slow_ranks": dict(slow_ranks or {}) or None,
        "runnable": runnable,
    }
    check_usage(grid, options | {"system": system}, export or {}, resume and output is None)
    systems = _systems(system, grid, astra_system)
    check_values(grid, options, list(systems.values()))
    pool = _workers(workers, cluster)
    file = None if callable(trace) else as_file(trace)
    inputs = (*(file.files() if file else ()), system, *grid.values.get("system", ()), astra_system)
    check_outputs({"--output": output, "--report": report}, inputs)
    path = None if output is None else Path(output)
    store = Store(path, RowFormat(path, _columns(grid, systems), grid), grid)
    tell = progress or (lambda *_: None)
    fusions = {name: each for name, each in FUSION_POLICIES.items() if name not in BUILT_IN}
    schedulers = {name: each for name, each in SCHEDULERS.items() if name not in BUILT_IN}
    code = code_of(fusions, schedulers)
    with clean_exit_on_signals(), store.owned():
        subject = Subject(trace, export or {}, grid)
        first = Job(subject.first, systems, options, fusions, schedulers, code)
        notes = check_accelerators(grid, first)

        def job_for(layout: Layout) -> Job:
            return replace(first, trace=subject.trace(layout))

        if store.earlier and resume:
            notes += store.earlier.resume(job_for, code.release)
        elif store.earlier:
            store.earlier.refuse_if_unfinished(job_for, code.release)
        with (
            pool(grid.size - store.resumed) as run_points,
            # Closed first, since it needs the workers to take its job back from them.
            closing(_missing_rows(grid, store, job_for, run_points)) as rows,
        ):
            tell(store.resumed, grid.size)
            notes += store.fill(rows, lambda count: tell(count, grid.size))
        store.finish(merit if subject.has_layouts else None)
        summary = summarize(grid, store, notes)
        if report is not None:
            _write_report(Path(report), summary, grid, store, subject, first)
    return summary


def _write_report(
    path: Path, summary: Sweep, grid: Grid, store: Store, subject: Subject, job: Job
) -> None:
    from itercast.report.html.sweep import write_sweep

    made, systems = subject.first.provenance, job.systems.values()
    varied = {f"--vary {key}": ", ".join(map(str, each)) for key, each in grid.values.items()}
    about = {"trace": made.model, "exported with": made.options or None, **varied}
    fixed = {k: v for k, v in job.options.items() if k not in grid.values}
    write_sweep(
        path,
        f"{made.model or 'A trace'} on {', '.join(each.name for each in systems)}",
        headline(summary),
        grid.values,
        store.rows(),
        subject.has_layouts,
        summary.warnings,
        about | fixed,
        systems,
    )


def _systems(
    system: SystemSource | None, grid: Grid, astra: FilePath | None
) -> dict[str | None, System]:
    sources: dict[str | None, SystemSource] = {
        str(s): str(s) for s in grid.values.get("system", ())
    }
    if system is not None:
        sources[None] = system
    return {key: load_system(source, astra_system=astra) for key, source in sources.items()}


def _columns(grid: Grid, systems: Mapping[str | None, System]) -> list[str]:
    uses = (f"utilization.{d.name}" for each in systems.values() for d in each.dimensions)
    rest = ("fits_in_memory", *uses, "warnings", "error", SETTINGS_HASH)
    return list(dict.fromkeys((*grid.values, *FIGURES, *rest)))


def _workers(
    count: int | None, cluster: str | None
) -> Callable[[int], AbstractContextManager[RunPoints]]:
    """What it returns starts them, for a number of points."""
    if cluster is None:
        return partial(local_workers, optional_count("--workers", count, _MOST_WORKERS))
    if count is not None:
        raise ConfigError("--workers is for local processes. Leave it out with --cluster.")
    require("distributed", "cluster", "--cluster", ConfigError)
    from itercast.sweeping.cluster import cluster_workers

    return lambda points: cluster_workers(cluster)


def _missing_rows(
    grid: Grid, store: Store, job_for: Callable[[Layout], Job], run_points: RunPoints
) -> Generator[Row, None, None]:
    for layout in grid.layouts():
        missing = (p for p in grid.points_of(layout) if not store.is_resumed(grid.number_of(p)))
        if (first := next(missing, None)) is None:
            continue
        try:
            job = job_for(layout)
        except ItercastError as cause:
            yield from [failed(point, cause) for point in chain([first], missing)]
        else:
            yield from run_points(job, chain([first], missing))
