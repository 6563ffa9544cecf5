"""The report of `simulate` and `compare`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from itercast.report import explanation as explained
from itercast.report import results as text
from itercast.report.html.markup import Markup, element, folded, joined, note, section, table
from itercast.report.html.page import inputs_section, plot, write_page
from itercast.report.plain import counted, printable
from itercast.report.traces import layer_rows
from itercast_schemas.trace import Trace
from itercast_schemas.units import format_bytes, format_seconds
from itercast_simulator.analysis.results import IterationFigures
from itercast_simulator.analysis.timeline import Timeline
from itercast_simulator.analysis.totals import Layer
from itercast_simulator.system.model import System

# A browser draws about this many bars without a wait.
MOST_SPANS = 8000
MOST_RANKS = 32
MOST_IN_FULL = 3
_SHOWN_AT_FIRST = 4
_EXPLAINED_ROWS = 15
_HOW_TO_READ = "Drag to zoom, and double-click to return. A pale bar is a port that is mostly idle."


def write_runs(
    path: Path,
    runs: Sequence[tuple[IterationFigures, Timeline]],
    reference: IterationFigures,
    trace: Trace,
    system: System,
    layers: Sequence[Layer],
    command: str,
) -> None:
    results = [figures for figures, _ in runs]
    best = text.fastest(results)
    notes = dict.fromkeys(each for _, timeline in runs for each in timeline.notes)
    sections = [
        section("Where the time goes", plot("breakdown"), _figures_table(results, reference)),
        section(
            "Timelines",
            element("div", id="choices"),
            plot("timeline"),
            note(" ".join([_HOW_TO_READ, *notes])),
        ),
        section("Utilization over time", plot("utilization")),
        *_explanation_sections(best),
        section("Gradient buckets", joined(map(_buckets, results))),
        section("Layers on rank 0", table(layer_rows(layers))),
        inputs_section(command, _settings(trace, best), [system]),
    ]
    at_first = _telling(results, reference, best)
    data = [_run_data(figures, timeline, figures in at_first) for figures, timeline in runs]
    answer = f"{format_seconds(best.iteration_s)} an iteration under {_label(best)}"
    answer += f", the fastest of {len(results)} policies" * (len(results) > 1)
    warnings = list(dict.fromkeys(each for result in results for each in result.warnings))
    answer += f" ({text.compute_source(best)})."
    write_page(path, text.setting(best), answer, warnings, sections, "runs.js", {"runs": data})


def _label(result: IterationFigures) -> str:
    return f"{result.fusion} with {result.scheduler}"


def _telling(
    results: Sequence[IterationFigures], reference: IterationFigures, best: IterationFigures
) -> list[IterationFigures]:
    """The reference, the best, and the reference with each paper's policy."""
    if len(results) <= _SHOWN_AT_FIRST:
        return list(results)
    papers = ((reference.fusion, "themis"), ("asc-wfbp", reference.scheduler))
    return [reference, best, *(r for r in results if (r.fusion, r.scheduler) in papers)]


def _figures_table(results: Sequence[IterationFigures], reference: IterationFigures) -> Markup:
    if len(results) > 1:
        return joined(
            [
                table(text.comparison_rows(results, reference), labels=2),
                note(text.comparison_legend(results, reference)),
            ]
        )
    (result,) = results
    rows = [*text.time_rows(result), *((*row, "") for row in text.throughput_and_memory(result))]
    tables = table([("", "", "Share"), *rows]), table(text.dimension_rows(result.dimensions))
    return element("div", *tables, class_="beside")


def _explanation_sections(result: IterationFigures) -> Iterator[Markup]:
    if why := result.explanation:
        yield section(
            "What would help",
            element("p", explained.verdict(why)),
            table(explained.what_if_rows(why)),
        )
        yield section(
            "Critical path",
            element("p", explained.path_summary(why, result.iteration_s)),
            table(explained.path_rows(why, result.iteration_s, _EXPLAINED_ROWS), labels=2),
            table(explained.term_rows(why, _EXPLAINED_ROWS)),
        )


def _buckets(result: IterationFigures) -> Markup:
    rows = [
        (
            bucket.gradients[0],
            bucket.gradients[-1],
            f"{len(bucket.gradients):,}",
            format_bytes(bucket.bytes),
            *map(format_seconds, (bucket.start_s, bucket.end_s)),
        )
        for bucket in result.buckets
    ]
    header = ("From", "To", "Gradients", "Size", "Start", "End")
    return folded(f"{_label(result)}: {counted(len(rows), 'bucket')}", table([header, *rows], 2))


def _settings(trace: Trace, result: IterationFigures) -> dict[str, object]:
    made = trace.provenance
    return {
        "trace": f"{made.model or 'unnamed'}, from {made.source or 'an unknown source'}",
        "content hash": result.content_hash,
        "exported with": made.options,
        "exported by": made.versions,
        "best policy": f"{_label(result)}, on {counted(result.streams, 'stream')}",
        "chunks": result.chunks or "by each collective's size",
    }


def _run_data(result: IterationFigures, timeline: Timeline, is_shown: bool) -> dict[str, Any]:
    """Times are in ms. A span is its start, time, name, category, bytes and count."""

    def ms(time_s: float) -> float:
        return float(f"{time_s * 1e3:.9g}")

    ranks = [
        {
            "rank": rank.rank,
            "utilization": [
                [printable(name), [round(100 * share, 1) for share in shares]]
                for name, shares in rank.utilization.items()
            ],
            "tracks": [
                {
                    "kind": track.kind,
                    "name": printable(track.name),
                    "spans": [
                        (
                            ms(s.start_s),
                            ms(s.time_s),
                            printable(s.name),
                            s.category,
                            round(s.size_bytes),
                            s.merged,
                        )
                        for s in track.intervals
                    ],
                }
                for track in rank.tracks
            ],
        }
        for rank in timeline.ranks
    ]
    return {
        "label": printable(_label(result)),
        "shown": is_shown,
        "time": ms(result.iteration_s),
        "parts": [ms(each) for each in (result.compute_s, result.exposed_comm_s, result.idle_s)],
        "pace": result.pace_rank,
        "ranks": ranks,
    }
