"""Measure what reading a trace costs for each node, and exit 1 if a target is missed."""

import sys
import tempfile
from pathlib import Path

from peer_inputs import chains, converted
from process_costs import cost_of, process_cost, report

COUNTS = (100, 10**5, 10**6)
CONVERTED_COUNTS = (100, 20_000, 200_000)
LOAD = [sys.executable, "-c", "import sys, itercast; itercast.load(sys.argv[1])"]


def reading(what: str, counts: tuple[int, ...], paths: list[Path], most_bytes: int = 500) -> bool:
    """The smallest trace stands for the cost of starting, which is taken off."""
    (start_s, start_mb), *costs = (min(cost_of([*LOAD, str(p)]) for _ in range(3)) for p in paths)
    (small_s, small_mb), (large_s, large_mb) = ((s - start_s, mb - start_mb) for s, mb in costs)
    node_bytes = max(small_mb / counts[1], large_mb / counts[2]) * 1e6
    figures = (
        f"{small_s:.2f} CPU s for {counts[1]:,} nodes and {large_s:.1f} for {counts[2]:,}, "
        f"{large_s / small_s:.1f} times as long (target 12); "
        f"{node_bytes:.0f} bytes a node ({most_bytes})"
    )
    return report(f"Reading {what}", figures, large_s <= 12 * small_s and node_bytes < most_bytes)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sets = [Path(folder, str(count)) for count in COUNTS]
        archives = [each.with_suffix(".etz") for each in sets]
        for count, each, archive in zip(COUNTS, sets, archives, strict=True):
            chains((1,), count, 100, each)
            process_cost("convert", str(each), "-o", str(archive))
        recordings = [Path(folder, f"converted-{count}") for count in CONVERTED_COUNTS]
        for count, each in zip(CONVERTED_COUNTS, recordings, strict=True):
            converted((1,), count, 100, each)
        met = [
            reading("Chakra", COUNTS, sets),
            reading(".etz", COUNTS, archives),
            # Each of these nodes keeps about 400 bytes of tensors and attributes.
            reading("Chakra from PyTorch", CONVERTED_COUNTS, recordings, 1500),
        ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
