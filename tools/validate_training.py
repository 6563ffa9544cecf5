"""Trains over a rate-limited link between two network namespaces, and compares with predictions.

It needs Linux, root, iproute2 and a quiet machine. Compute is replaced by sleeps, since real
products vary by 30% on shared cores. Nothing is fitted. It exits with 1 if a target is missed.
"""

import argparse
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from itertools import permutations
from pathlib import Path

import itercast
from process_costs import report
from validation import sleeping_model as model
from validation.link import INTERFACE, shaped_link

# The link's rate counts the Ethernet, IP and TCP headers of each segment.
PAYLOAD_SHARE = 1448 / 1514
DDP = {"ddp": None, "ddp:4MiB": 4, "ddp:1MiB": 1}
RUNTIME = ("single", "asc-wfbp")
TARGET = 0.05
# Closer predictions than this are within the spread of the measurements, and count as a tie.
TIE = 0.02
TIMEOUT_S = 900


def predictions(folder: Path, mbit_per_s: int, scale: float = 1) -> dict[str, itercast.Result]:
    rows = (
        f"{name},{scale * model.FORWARD_MS},{scale * model.BACKWARD_MS},{model.LAYER_BYTES}"
        for name in model.PARAMETERS
    )
    table = folder / "layers.csv"
    table.write_text("\n".join(["name,forward_ms,backward_ms,gradient_bytes", *rows]))
    link = {"name": "link", "topology": "ring", "size": 2, "latency": 0}
    link |= {"bandwidth": f"{mbit_per_s * PAYLOAD_SHARE} Mb/s"}
    return {
        fusion: itercast.simulate(table, {"dimensions": [link]}, fusion=fusion)
        for fusion in (*DDP, *RUNTIME)
    }


def measure(folder: Path, mbit_per_s: int, steps: int) -> dict[str, float]:
    plans = predictions(folder, mbit_per_s)
    for fusion in RUNTIME:
        plans[fusion].plan.save(folder / f"{fusion}.json")
    job = {"ddp": DDP, "plans": RUNTIME, "steps": steps, "interface": INTERFACE}
    (folder / "job.json").write_text(json.dumps(job))
    with shaped_link(mbit_per_s) as prefixes:
        workers = [
            subprocess.Popen([*prefix, sys.executable, model.__file__, str(folder), str(rank)])
            for rank, prefix in enumerate(prefixes)
        ]
        try:
            if any(worker.wait(TIMEOUT_S) for worker in workers):
                sys.exit("a rank failed.")
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    return json.loads((folder / "medians.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit-per-s", type=int, default=100)
    parser.add_argument("--steps", type=int, default=9, help="timed steps of each policy")
    arguments = parser.parse_args()
    if not (shutil.which("ip") and shutil.which("tc")):
        sys.exit("This needs iproute2's ip and tc.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated."))
    with tempfile.TemporaryDirectory() as folder:
        measured_s = measure(Path(folder), arguments.mbit_per_s, arguments.steps)
        # Sleeps overrun, so the layers get their share of a step without communication.
        scale = measured_s.pop("alone") / model.NOMINAL_STEP_S
        results = predictions(Path(folder), arguments.mbit_per_s, scale)
    predicted_s = {fusion: result.iteration_s for fusion, result in results.items()}
    met = []
    for fusion, real_s in measured_s.items():
        error = predicted_s[fusion] / real_s - 1
        figures = f"measured {real_s:.3f} s, predicted {predicted_s[fusion]:.3f} s, {error:+.1%}"
        who = "DDP" if fusion in DDP else "The runtime"
        met.append(report(f"{who} as {fusion}", figures, abs(error) < TARGET))
    pairs = [
        p for p in permutations(measured_s, 2) if predicted_s[p[0]] < predicted_s[p[1]] * (1 - TIE)
    ]
    right = sum(measured_s[faster] < measured_s[slower] for faster, slower in pairs)
    met.append(report("Order", f"{right} of {len(pairs)} pairs", 0 < right == len(pairs)))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
