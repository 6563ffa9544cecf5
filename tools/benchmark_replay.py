"""Measure what a replay costs, and exit 1 if a target is missed. Needs the `torch` extra."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from peer_inputs import chains
from process_costs import compile_sources, process_cost, report

REPEATS = 9


def whole_process(trace: Path) -> bool:
    options = ("--system", "dgx-a100", "--ranks", "1024")
    costs = [process_cost("simulate", str(trace), *options) for _ in range(REPEATS)]
    cpu_s, peak_mb = (statistics.median(column) for column in zip(*costs, strict=True))
    figures = f"{cpu_s:.2f} CPU s (target 1), {peak_mb:.0f} MB (target 150)"
    return report("ResNet-50, whole simulate process", figures, cpu_s < 1 and peak_mb < 150)


def independent_of_ranks(trace: Path, fusion: str, scheduler: str) -> bool:
    """Two dimensions and 64 chunks at both sizes. The runs alternate, so drift hits both."""
    import itercast

    loaded = itercast.load(trace)
    costs_s: dict[int, list[float]] = {64: [], 2**20: []}
    for _ in range(REPEATS):
        for ranks, found_s in costs_s.items():
            start_s = time.process_time()
            itercast.simulate(
                loaded, "dgx-a100", ranks=ranks, fusion=fusion, scheduler=scheduler, chunks=64
            )
            found_s.append(time.process_time() - start_s)
    small_s, large_s = (statistics.median(found_s) for found_s in costs_s.values())
    figures = (
        f"{small_s * 1e3:.1f} ms on 64 ranks, {large_s * 1e3:.1f} ms on 1,048,576; "
        f"ratio {large_s / small_s:.2f} (target 0.8 to 1.2)"
    )
    return report(
        f"ResNet-50 replay, {fusion} and {scheduler}", figures, 0.8 < large_s / small_s < 1.2
    )


def llama_at_scale(folder: Path) -> bool:
    model = "llama3-405b --seq-len 8192 --dtype bf16"
    layout = "--parallel tp=8,pp=16 --sequence-parallel --zero 1 --pipeline 1f1b"
    costs = []
    for batches in (16, 160):
        trace = folder / f"llama{batches}.etz"
        process_cost(
            "export", *f"{model} {layout} --micro-batches {batches}".split(), "-o", str(trace)
        )
        cost = process_cost("simulate", str(trace), "--system", "dgx-h100", "--ranks", "16384")
        costs.append((*cost, trace.stat().st_size / 1e6))
    (cpu_s, peak_mb, file_mb), (more_s, more_mb, _) = costs
    figures = (
        f"{cpu_s:.1f} CPU s (target 10), {peak_mb:.0f} MB (1,000), "
        f"a file of {file_mb:.2f} MB (10); "
        f"ten times the micro-batches take {more_s / cpu_s:.1f} times the time and "
        f"{more_mb / peak_mb:.1f} times the memory (12)"
    )
    scales = max(more_s / cpu_s, more_mb / peak_mb) <= 12
    met = cpu_s < 10 and peak_mb < 1000 and file_mb < 10 and scales
    return report("Llama 3 405B on 16,384 ranks, whole simulate process", figures, met)


def heavy_cases(folder: Path) -> list[bool]:
    four = "--system themis-4d-ring-sw-sw-sw"
    met = []
    for model, command in (
        ("densenet201", f"simulate {four} --fusion wfbp --scheduler themis"),
        ("llama3-70b", "compare --system dgx-h100"),
        ("llama3-70b", f"compare {four}"),
    ):
        process_cost("export", model, "-o", trace := str(folder / f"{model}.etz"))
        cpu_s, peak_mb = process_cost(*command.split(), trace)
        figures = f"{cpu_s:.1f} CPU s (target 10), {peak_mb:.0f} MB"
        met.append(report(f"{model}, {command}", figures, cpu_s < 10))
    return met


def linear_in(what: str, folder: Path, *sizes: tuple[int, int]) -> bool:
    """Of two sets on 4 ranks, each with its nodes a rank and the period of its all-reduces."""
    costs = []
    for nodes, period in sizes:
        chains((2, 2), nodes, period, own := folder / f"{nodes}-{period}")
        system = ("--system", str(own / "network.yml"), "--astra-system", str(own / "system.json"))
        costs.append(process_cost("simulate", str(own), *system))
    (few_s, few_mb), (many_s, many_mb) = costs
    figures = (
        f"{few_s:.1f} to {many_s:.1f} CPU s, {few_mb:.0f} to {many_mb:.0f} MB: "
        f"{many_s / few_s:.1f} and {many_mb / few_mb:.1f} times (target 12)"
    )
    return report(f"Ten times the {what}", figures, max(many_s / few_s, many_mb / few_mb) <= 12)


def main() -> None:
    compile_sources()
    with tempfile.TemporaryDirectory() as folder:
        resnet = Path(folder) / "resnet50.etz"
        process_cost("export", "resnet50", "--batch", "32", "-o", str(resnet))
        # Processes come first: a child's peak memory starts from that of its parent.
        met = [
            whole_process(resnet),
            llama_at_scale(Path(folder)),
            *heavy_cases(Path(folder)),
            linear_in("nodes", Path(folder), (50_000, 100), (500_000, 1000)),
            linear_in("collectives", Path(folder), (20_000, 2), (200_000, 2)),
            independent_of_ranks(resnet, "ddp", "baseline"),
            independent_of_ranks(resnet, "wfbp", "themis"),
        ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
