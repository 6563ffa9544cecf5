"""Looks for what would make a trace unreadable, or its replay wrong."""

import os
from dataclasses import asdict, dataclass
from typing import Any

from itercast.formats import identify
from itercast.report.plain import counted, printable, sections, warning_lines
from itercast.sources import READ_OPTIONS, TraceSource, read_trace
from itercast_schemas.checks import check_recording
from itercast_schemas.errors import ExportError, TraceError
from itercast_schemas.options import takes
from itercast_simulator.analysis.audit import audit


@dataclass(frozen=True, kw_only=True, repr=False)
class Findings:
    """`ok` if there are none. The reader's warnings do not count as findings."""

    ok: bool
    findings: list[str]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)

    def __repr__(self) -> str:
        verdict = (
            "No faults found." if self.ok else f"{counted(len(self.findings), 'fault')} found:"
        )
        lines = [printable(line) for finding in self.findings for line in finding.split("\n")]
        return sections("\n".join([verdict, *lines]), warning_lines(self.warnings))


OPTIONS = READ_OPTIONS


@takes(OPTIONS)
def check(trace: TraceSource, **keywords: Any) -> Findings:
    """Damage, cycles, dangling edges, unmatched calls, deadlocks, and collectives nobody waits for.

    A file that is absent, or needs an option to be read, raises as it does in `load`.
    """
    path = trace if isinstance(trace, str | os.PathLike) else None
    is_model = path is not None and identify(path, TraceError).runs_code
    origin = "the trace" if path is None else os.fspath(path)
    try:
        loaded = read_trace(trace, keywords)
        check_recording(loaded, origin)
    except (TraceError, ExportError) as fault:
        if is_model:
            raise
        return Findings(ok=False, findings=[str(fault)], warnings=[])
    findings = [f"{origin}: {finding}" for finding in audit(loaded)]
    return Findings(ok=not findings, findings=findings, warnings=list(loaded.warnings))
