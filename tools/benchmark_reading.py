"""Measure what reading a trace costs for each node, and exit 1 if a target is missed."""

import sys
import tempfile
from pathlib import Path

from peer_inputs import chains
from process_costs import cost_of, process_cost, report

COUNTS = (100, 10**5, 10**6)
LOAD = [sys.executable, "-c", "import sys, itercast; itercast.load(sys.argv[1])"]


def reading(what: str, paths: list[Path]) -> bool:
    """The smallest trace stands for the cost of starting, which is taken off."""
    (start_s, start_mb), *costs = (min(cost_of([*LOAD, str(p)]) for _ in range(3)) for p in paths)
    (small_s, small_mb), (large_s, large_mb) = ((s - start_s, mb - start_mb) for s, mb in costs)
    node_bytes = max(small_mb / COUNTS[1], large_mb / COUNTS[2]) * 1e6
    figures = (
        f"{small_s:.2f} CPU s for 100,000 nodes and {large_s:.1f} for a million, "
        f"{large_s / small_s:.1f} times as long (target 12); {node_bytes:.0f} bytes a node (500)"
    )
    return report(f"Reading {what}", figures, large_s <= 12 * small_s and node_bytes < 500)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sets = [Path(folder, str(count)) for count in COUNTS]
        archives = [each.with_suffix(".etz") for each in sets]
        for count, each, archive in zip(COUNTS, sets, archives, strict=True):
            chains((1,), count, 100, each)
            process_cost("convert", str(each), "-o", str(archive))
        met = [reading("Chakra", sets), reading(".etz", archives)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
