"""Replays one iteration under one policy."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from itercast.outputs import Outputs
from itercast.report import results as text
from itercast.run_options import RUN_OPTIONS, command_line
from itercast.sources import SOURCE_OPTIONS, Model, TraceSource, input_files, trace_of
from itercast_schemas.options import Flag, Options, option, takes
from itercast_simulator.analysis.results import IterationFigures
from itercast_simulator.compute.timer import ACCELERATOR_UNUSED, Speeds
from itercast_simulator.policies.policy import PolicyOptions, choose_policy
from itercast_simulator.simulate import Detail, Replay, ReplayOptions
from itercast_simulator.system.model import System
from itercast_simulator.system_files.loader import SystemOptions, SystemSource, system_of


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(IterationFigures):
    """One simulated iteration."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {key: value for key, value in asdict(self).items() if key != "plan"}

    def __repr__(self) -> str:
        return text.describe_iteration(self)


def result_of(figures: IterationFigures, changes: SystemOptions) -> Result:
    result = Result(**vars(figures))
    changed = changes.accelerator or any(p.startswith("accelerator") for p in changes.overrides)
    if changed and result.compute_source == "measured":
        return replace(result, warnings=[*result.warnings, ACCELERATOR_UNUSED])
    return result


class SimulateOptions(Options):
    explain: bool = option(Flag("Show the critical path, and what faster parts would gain."))


OPTIONS = RUN_OPTIONS | SimulateOptions.table | Outputs.without("output") | SOURCE_OPTIONS


@takes(OPTIONS)
def simulate(
    trace: TraceSource | Model, system: SystemSource, *, example_inputs: Any = None, **keywords: Any
) -> Result:
    """The time of one iteration under one policy.

    `trace` is what `load` or `export` takes or returns, and `system` what `load_system` does. The
    keywords are the options of `itercast simulate`; `overrides` is `--set`. A model takes those of
    `export` too. A `report` implies `explain`.
    """
    if outputs := Outputs.of(keywords):
        outputs.check([system, *input_files(trace, keywords)])
    changes, asked = SystemOptions.of(keywords), PolicyOptions.of(keywords)
    options, own = ReplayOptions.of(keywords), SimulateOptions.of(keywords)
    cluster = system_of(system, changes)
    loaded = trace_of(trace, keywords, example_inputs)
    policy = choose_policy(cluster, asked, loaded)
    replay = Replay(loaded, cluster, options)
    looks_closer = own.explain or outputs.report or outputs.timeline
    simulated = replay.run(policy, Detail.STEPS if looks_closer else Detail.FIGURES)
    result = result_of(simulated.figures, changes)
    if own.explain or outputs.report:
        from itercast_simulator.analysis.explanation import explain

        def time_on_s(other: System, speeds: Speeds) -> float:
            folded = Replay(loaded, other, replace(options, fold=True), speeds)
            return folded.run(policy).figures.iteration_s

        result = replace(result, explanation=explain(replay.trace, simulated, time_on_s))
    if outputs.timeline:
        from itercast.report.run_files import save_timeline

        notes = save_timeline(outputs.timeline, replay.trace, simulated)
        result = replace(result, warnings=[*result.warnings, *notes])
    if outputs.report:
        from itercast.report.run_files import report_timeline, save_report

        drawn = [(result, report_timeline(replay.trace, simulated, policies=1))]
        command = command_line("simulate", trace, system, OPTIONS, keywords)
        save_report(outputs.report, replay, cluster, drawn, result, command)
    if outputs.save_plan:
        result.plan.save(outputs.save_plan)
    return result
