"""Runs ASTRA-sim 2 and itercast in turn on the same Chakra files. Exits 1 if a target is missed.

ASTRA is its congestion-unaware binary, built for Release from commit 518bd51.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peer_inputs
from process_costs import ITERCAST, compile_sources, cost_of, report

REPEATS = 5
# A longer run of ASTRA-sim is not repeated.
LONG_S = 30


class Work(NamedTuple):
    label: str
    write: Callable[[Path], None]
    speedup: int
    """The target for a whole process."""
    memory_share: float | None = None
    replay_speedup: int | None = None


def works(resnet: Path | None, recorded: Path | None) -> dict[str, Work]:
    return {
        "resnet": Work(
            "ResNet-50, 1,024 ranks, 4 chunks",
            partial(peer_inputs.resnet50, rank_file=resnet),
            speedup=100,
            memory_share=0.5,
            replay_speedup=2000,
        ),
        "all-reduce": Work("1 GiB all-reduce, 4,096 ranks, 64 chunks", peer_inputs.all_reduce, 100),
        "wide": unlike("64 ranks of 3,000 nodes", peer_inputs.converted, (8, 8), 3000, 100),
        "long": unlike("8 ranks of 30,000 nodes", peer_inputs.converted, (8,), 30_000, 100),
        "recorded": unlike("A recorded rank, on 8", peer_inputs.recorded, recorded, (8,)),
    }


def unlike(label: str, write: Callable[..., None], *arguments: object) -> Work:
    return Work(f"{label}, no two alike", partial(write, *arguments), speedup=3, memory_share=0.5)


def run(command: list[str], folder: Path) -> tuple[float, float, str]:
    with tempfile.TemporaryFile("w+") as output:
        cost = cost_of(command, cwd=folder, stdout=output)
        output.seek(0)
        return *cost, output.read()


def run_astra(binary: Path, folder: Path) -> tuple[float, float, float]:
    """CPU seconds, peak MB and the simulated seconds."""
    files = {"workload": "w", "network": "network.yml", "system": "system.json"}
    files["remote-memory"] = "remote_memory.json"
    options = (f"--{kind}-configuration={name}" for kind, name in files.items())
    cpu_s, peak_mb, log = run([str(binary), *options], folder)
    ends_ns = [int(ns) for ns in re.findall(r"sys\[\d+\] finished, (\d+)", log)]
    if len(ends_ns) != len(list(folder.glob("w.*.et"))):
        sys.exit(f"ASTRA-sim ended only {len(ends_ns)} ranks.")
    return cpu_s, peak_mb, max(ends_ns) / 1e9


def run_ours(folder: Path) -> tuple[float, float, float]:
    options = ["--system", "network.yml", "--astra-system", "system.json", "--json"]
    cpu_s, peak_mb, answer = run([*ITERCAST, "simulate", "w", *options], folder)
    return cpu_s, peak_mb, json.loads(answer)["iteration_s"]


def print_replay_s(folder: Path) -> None:
    """In a process of its own, since a child's peak memory starts from that of its parent."""
    import itercast

    trace = itercast.load(folder)
    system = itercast.load_system(folder / "network.yml", astra_system=folder / "system.json")
    costs_s = []
    for _ in range(REPEATS):
        start_s = time.process_time()
        itercast.simulate(trace, system)
        costs_s.append(time.process_time() - start_s)
    print(statistics.median(costs_s))


def compare(work: Work, binary: Path, folder: Path) -> list[bool]:
    work.write(folder)
    theirs, ours = [], []
    for _ in range(REPEATS):
        if not theirs or theirs[0][0] < LONG_S:
            theirs.append(run_astra(binary, folder))
        ours.append(run_ours(folder))
    their_s, their_mb, their_time_s = sorted(theirs)[len(theirs) // 2]
    our_s, our_mb, our_time_s = sorted(ours)[REPEATS // 2]
    figures = (
        f"ASTRA-sim {their_s:.1f} CPU s, {their_mb:.0f} MB, simulated {their_time_s * 1e3:.3f} ms; "
        f"itercast {our_s:.2f} CPU s, {our_mb:.0f} MB, simulated {our_time_s * 1e3:.3f} ms; "
        f"{their_s / our_s:.1f} times as fast (target {work.speedup})"
    )
    if work.memory_share:
        figures += f", in {our_mb / their_mb:.0%} of the memory (target {work.memory_share:.0%})"
    is_small = work.memory_share is None or our_mb < work.memory_share * their_mb
    met = [report(work.label, figures, is_small and their_s >= work.speedup * our_s)]
    if work.replay_speedup:
        code = "import benchmark, pathlib; benchmark.print_replay_s(pathlib.Path.cwd())"
        os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent)
        replay_s = float(run([sys.executable, "-c", code], folder)[2])
        ratio = their_s / replay_s
        figures = f"{replay_s * 1e3:.1f} ms, {ratio:,.0f} times (target {work.replay_speedup:,})"
        met.append(report("  one replay in a process", figures, ratio >= work.replay_speedup))
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("astra", metavar="ASTRA")
    parser.add_argument("--only", choices=works(None, None), action="append")
    parser.add_argument("--resnet", type=Path, help="a rank's Chakra file, in place of our export")
    parser.add_argument("--recorded", type=Path, help="a folder of a real run's Chakra files")
    arguments = parser.parse_args()
    chosen = arguments.only or [
        n for n in works(None, None) if n != "recorded" or arguments.recorded
    ]
    if "recorded" in chosen and not (arguments.recorded and any(arguments.recorded.glob("*.et"))):
        parser.error("--recorded must name a folder with files such as trace.0.et.")
    if not (binary := shutil.which(arguments.astra)):
        parser.error(f"{arguments.astra} is no program.")
    compile_sources()
    peer_inputs.allow_many_open_files()
    met = []
    for name, work in works(arguments.resnet, arguments.recorded).items():
        if name in chosen:
            with tempfile.TemporaryDirectory() as folder:
                met += compare(work, Path(binary).resolve(), Path(folder, name))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
