"""Measure how good and how fast the planners are, and exit 1 if a target is missed."""

import itertools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import itercast
from process_costs import report

NAMED = "single,wfbp,ddp,horovod,mg-wfbp,asc-wfbp,dear,priority"


def random_table(rng: random.Random, rows: int, most_ms: float, most_mb: float) -> itercast.Trace:
    """Sizes are spread evenly over three orders of magnitude, as biases and matrices are."""
    lines = ["name,forward_ms,backward_ms,gradient_bytes"]
    for row in range(rows):
        time_ms, size_bytes = rng.uniform(0, most_ms), most_mb * 1e6 / 1000 ** rng.random()
        lines.append(f"l{row},{time_ms / 2:.6f},{time_ms:.6f},{round(size_bytes)}")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "layers.csv").write_text("\n".join(lines))
        return itercast.load(Path(folder) / "layers.csv")


def random_system(rng: random.Random) -> dict[str, object]:
    dimensions = [
        {
            "name": f"d{place}",
            "topology": rng.choice(["ring", "switch", "fully-connected"]),
            "size": rng.choice([2, 4, 8, 16]),
            "bandwidth": f"{rng.choice([12.5, 25, 50, 100, 200, 450])} GB/s",
            "latency": f"{rng.choice([100, 700, 1700])} ns",
        }
        for place in range(rng.randint(2, 4))
    ]
    return {"dimensions": dimensions}


def schedulers_against_the_bound(count: int = 200) -> bool:
    systems = [random_system(random.Random(5000 + seed)) for seed in range(count)]
    gaps = {}
    for name in ("themis", "balanced"):
        results = [
            itercast.collective("all-reduce", "1 GB", s, scheduler=name, chunks=64) for s in systems
        ]
        gaps[name] = [result.time_s / result.lower_bound_s - 1 for result in results]
    behind = max((1 + b) / (1 + t) - 1 for t, b in zip(*gaps.values(), strict=True))
    figures = "; ".join(
        f"{n} {statistics.mean(g):.2%} mean, {max(g):.1%} worst" for n, g in gaps.items()
    )
    met = statistics.mean(gaps["balanced"]) < 0.02 and behind < 0.01
    return report(
        f"above the bound on {count} systems",
        f"{figures}; behind themis by {behind:.2%} at most",
        met,
    )


def auto_against_brute_force(streams: int, count: int = 30) -> bool:
    """Every second case has two dimensions, where the budget does not cover all 256 splits."""
    gaps: dict[str, list[float]] = {"auto": [], "asc-wfbp" if streams > 1 else "mg-wfbp": []}
    for seed in range(count):
        rng = random.Random(seed)
        trace = random_table(rng, 9, most_ms=6, most_mb=20)
        system = itercast.load_system(
            "ethernet-10g",
            ranks=32,
            overrides={
                "dimensions.pcie.size": 4 if seed % 2 else 1,
                "dimensions.ethernet.efficiency": rng.choice([0.5, 0.9, 1]),
                "launch_overhead": f"{rng.uniform(0.2, 3):.2f} ms",
            },
        )
        best_s = min(
            itercast.simulate(trace, system, plan=plan).iteration_s
            for plan in every_plan(itercast.simulate(trace, system, fusion="wfbp").buckets, streams)
        )
        for name, found in gaps.items():
            result = itercast.simulate(trace, system, fusion=name, streams=streams, runnable=True)
            found.append(result.iteration_s / best_s - 1)
    figures = "; ".join(f"{name} {max(found):.2%} at worst" for name, found in gaps.items())
    return report(
        f"above brute force, {count} cases, {streams} stream(s)", figures, max(gaps["auto"]) < 0.005
    )


def every_plan(singles: list[itercast.Bucket], streams: int) -> Iterator[dict[str, object]]:
    for cuts in itertools.product((False, True), repeat=len(singles) - 1):
        edges = [0, *itertools.compress(range(1, len(singles)), cuts), len(singles)]
        buckets = [
            {
                "gradients": [each.gradients[0] for each in singles[start:end]],
                "bytes": sum(each.bytes for each in singles[start:end]),
            }
            for start, end in itertools.pairwise(edges)
        ]
        yield {"format": "itercast-plan", "version": 1, "streams": streams, "buckets": buckets}


def auto_on_a_thousand_tensors(system: str, scheduler: str, most_ms: float) -> bool:
    trace = random_table(random.Random(1), 1000, most_ms, most_mb=16)
    start_s = time.process_time()
    auto = itercast.simulate(trace, system, fusion="auto", scheduler=scheduler)
    cpu_s = time.process_time() - start_s
    named = itercast.compare(trace, system, fusion=NAMED, scheduler=scheduler).best
    figures = (
        f"{cpu_s:.1f} CPU s (target 10); {auto.iteration_s / named.iteration_s:.3f} of "
        f"{named.fusion}'s time, {auto.iteration_s / auto.lower_bound_s - 1:.1%} above the bound"
    )
    met = cpu_s < 10 and auto.iteration_s <= named.iteration_s
    return report(f"1,000 tensors on {system}, {scheduler}", figures, met)


def main() -> None:
    met = [
        auto_on_a_thousand_tensors("ethernet-10g", "baseline", most_ms=4),
        auto_on_a_thousand_tensors("dgx-a100", "baseline", most_ms=0.04),
        auto_on_a_thousand_tensors("themis-4d-ring-sw-sw-sw", "themis", most_ms=0.02),
        schedulers_against_the_bound(),
        auto_against_brute_force(streams=1),
        auto_against_brute_force(streams=2),
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
