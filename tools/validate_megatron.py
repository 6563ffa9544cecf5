"""Exports and simulates each measured Megatron run of a CSV file, and prints the error.

The file has vTrain's columns. The system is the preset `dgx-a100` with its network halved to
100 Gb/s a GPU, as on vTrain's cluster, whatever the file. The preset's host costs were fitted to
vTrain's runs of 12 layers on one node, so such rows are counted apart.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import itercast
from validation import megatron

NETWORK = f"that of dgx-a100, halved to {megatron.VTRAIN_BANDWIDTH} for each GPU"
LABELS = ("that no fit has seen", "of the kind that was fitted")


def summary(results: list[dict]) -> dict:
    errors = [abs(each["error"]) for each in results]
    mean = statistics.fmean(errors) if errors else None
    return {"rows": len(errors), "mean_error": mean, "max_error": max(errors, default=None)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    results = []
    try:
        for run in megatron.vtrain_runs(arguments.file):
            predicted_s = megatron.predict_s(run, megatron.export(run))
            error = predicted_s / run.measured_s - 1
            times = {"measured_s": run.measured_s, "predicted_s": predicted_s}
            results.append(times | {"error": error, "fitted": run.is_for_fitting})
            seen = "  (seen by the fit)" * run.is_for_fitting
            print(f"{error:+7.1%}  {run}{seen}", file=sys.stderr if arguments.json else sys.stdout)
    except itercast.ItercastError as cause:
        parser.exit(2, f"error: {cause}\n")
    parts = {
        "held_out": summary([each for each in results if not each["fitted"]]),
        "fitted": summary([each for each in results if each["fitted"]]),
    }
    if arguments.json:
        whole = summary(results) | parts | {"network": NETWORK, "results": results}
        print(json.dumps(whole, indent=2))
        return
    print(f"The network is {NETWORK}.")
    for part, label in zip(parts.values(), LABELS, strict=True):
        if part["rows"]:
            figures = f"mean error {part['mean_error']:.1%}, worst {part['max_error']:.1%}"
            print(f"{part['rows']} rows {label}: {figures}")


if __name__ == "__main__":
    main()
