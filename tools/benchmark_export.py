"""Checks that exporting Llama 3 405B costs little more than exporting four of its layers.

    python tools/benchmark_export.py

Each figure is the least of a few whole commands, from the start of Python to the written file.
"""

import sys
import tempfile
from pathlib import Path

from process_costs import compile_sources, process_cost, report

MOST_RATIO = 1.5
MOST_MEMORY_MB = 1000
RUNS = 3
LAYOUTS = ((), ("--parallel", "tp=8,pp=4", "--sequence-parallel"))


def least_costs(output: Path, *variants: tuple[str, ...]) -> list[tuple[float, float]]:
    """CPU seconds and peak MB. The variants take turns, so that a busy spell slows them alike."""
    command = ("export", "llama3-405b", "--no-cache", "-o", str(output))
    rounds = [[process_cost(*command, *variant) for variant in variants] for _ in range(RUNS)]
    return [min(runs) for runs in zip(*rounds, strict=True)]


def check_layout(output: Path, layout: tuple[str, ...]) -> bool:
    (shallow_s, _), (whole_s, whole_mb) = least_costs(
        output, (*layout, "--config", "layers=4"), layout
    )
    return report(
        " ".join(("126 layers over 4", *layout)),
        f"{whole_s:.1f} s / {shallow_s:.1f} s = {whole_s / shallow_s:.2f}x, {whole_mb:.0f} MB",
        whole_s <= MOST_RATIO * shallow_s and whole_mb <= MOST_MEMORY_MB,
    )


def check_growth(output: Path) -> bool:
    (whole_s, whole_mb), (deep_s, deep_mb) = least_costs(output, (), ("--config", "layers=1260"))
    return report(
        "ten times the layers",
        f"{deep_s / whole_s:.1f}x the time, {deep_mb / whole_mb:.1f}x the memory",
        deep_s <= 10 * whole_s and deep_mb <= 10 * whole_mb,
    )


def main() -> int:
    compile_sources()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "llama.etz"
        met = [*(check_layout(output, layout) for layout in LAYOUTS), check_growth(output)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
