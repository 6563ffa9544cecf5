"""Measure how a sweep scales with cores and points, and exit 1 if a target is missed."""

import sys
import tempfile
import time
from pathlib import Path

from process_costs import compile_sources, process_cost, report

REPEATS = 3
# Ten rank counts and five policies, at each bandwidth.
GRID = [
    *("--vary", f"ranks={','.join(str(8 << power) for power in range(1, 11))}"),
    *("--vary", "fusion=single,wfbp,ddp,mg-wfbp,asc-wfbp"),
]


def sweep(trace: Path, points: int, workers: int) -> tuple[float, float]:
    """Seconds on the clock, and the peak MB of its largest process."""
    rates = ",".join(f"{10 + step}Gb/s" for step in range(points // 50))
    output = trace.with_name(f"{points}-{workers}.csv")
    options = ["--system", "dgx-a100", "-o", str(output), "--workers", str(workers), *GRID]
    start_s = time.perf_counter()
    cost = process_cost("sweep", str(trace), *options, "--vary", f"dimensions.ib.bandwidth={rates}")
    return time.perf_counter() - start_s, cost[1]


def main() -> None:
    compile_sources()
    with tempfile.TemporaryDirectory() as folder:
        process_cost("export", "resnet50", "-o", str(trace := Path(folder, "resnet50.etz")))
        # In turn, so that drift hits both.
        runs = [[sweep(trace, 1000, workers) for workers in (1, 2)] for _ in range(REPEATS)]
        (one_s, _), (two_s, few_mb) = (
            sorted(each)[REPEATS // 2] for each in zip(*runs, strict=True)
        )
        many_mb = sweep(trace, 5000, workers=2)[1]
    speed = f"{one_s:.1f} s on one core, {two_s:.1f} on two: {one_s / two_s:.2f} (target 1.7)"
    memory = f"{few_mb:.0f} MB for 1,000 points, {many_mb:.0f} for 5,000"
    met = [
        report("1,000 points of ResNet-50", speed, one_s >= 1.7 * two_s),
        report("Memory of a sweep", memory, many_mb < 1.1 * few_mb),
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
