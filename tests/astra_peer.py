"""Runs a real ASTRA-sim 2, for the tests that are given one in ITERCAST_ASTRA_SIM."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from itercast.chakra_export.writer import astra_command

needs_astra = pytest.mark.skipif(
    not os.environ.get("ITERCAST_ASTRA_SIM"),
    reason="needs ASTRA-sim 2's congestion-unaware binary in ITERCAST_ASTRA_SIM",
)


def astra_time_s(folder, *, allows_critical=False):
    """When the last rank ends. A deadlock exits with 0, so every rank must report its end."""
    _, _, _, _, *options = shlex.split(astra_command(folder))
    binary = Path(os.environ["ITERCAST_ASTRA_SIM"]).resolve()
    done = subprocess.run(
        [binary, *options], cwd=folder, capture_output=True, text=True, timeout=300
    )
    log = done.stdout + done.stderr
    may_abort = "frees some memory twice" in (folder / "README.txt").read_text()
    assert may_abort or done.returncode == 0, log[-2000:]
    assert allows_critical or "critical" not in log, log[-2000:]
    ends_ns = {int(rank): int(ns) for rank, ns in re.findall(r"sys\[(\d+)\] finished, (\d+)", log)}
    assert sorted(ends_ns) == list(range(len(list(folder.glob("trace.*.et"))))), log[-2000:]
    return max(ends_ns.values()) / 1e9
