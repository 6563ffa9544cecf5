"""The results of the public functions. Each prints as the command line would show it."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from itercast.report import results as text
from itercast_simulator.analysis.results import CollectiveFigures, IterationFigures
from itercast_simulator.compute.timer import ACCELERATOR_UNUSED
from itercast_simulator.system_files.loader import SystemOptions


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


@dataclass(frozen=True, kw_only=True, repr=False)
class CollectiveResult(CollectiveFigures):
    """One collective on an idle system."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)

    def __repr__(self) -> str:
        return text.describe_collective(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """One trace on one system, under several policies."""

    results: list[Result]
    reference: Result
    """What speed-ups are measured against: what jobs run today if that was run, else the first."""

    @property
    def best(self) -> Result:
        return text.fastest(self.results)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(each for result in self.results for each in result.warnings))

    def speedup(self, result: Result) -> float:
        return text.speedup(result, self.reference)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "results": [each.to_dict() | {"speedup": self.speedup(each)} for each in self.results],
            "reference": {"fusion": self.reference.fusion, "scheduler": self.reference.scheduler},
            "warnings": self.warnings,
        }

    def __repr__(self) -> str:
        return text.describe_comparison(self.results, self.reference, self.warnings)

    def _repr_html_(self) -> str:
        from itercast.report.html.markup import element, joined, note, table

        rows = table(text.comparison_rows(self.results, self.reference), labels=2)
        legend = note(text.comparison_legend(self.results, self.reference))
        answer = element("p", repr(self).partition("\n\n")[0])
        return str(joined([answer, rows, legend, *(element("p", w) for w in self.warnings)]))
