"""Predict the time of a distributed training iteration.

What this module offers is the whole public API. The modules behind it may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Bucket",
    "Calibration",
    "ChunkRequest",
    "CollectiveResult",
    "CollectiveTerms",
    "CollectiveTotal",
    "Comparison",
    "ConfigError",
    "Differences",
    "DimensionUse",
    "Explanation",
    "ExportError",
    "Findings",
    "FusionRequest",
    "ItercastError",
    "Layer",
    "LayerDifference",
    "MemoryUse",
    "PathPart",
    "Plan",
    "Residual",
    "Result",
    "Summary",
    "Sweep",
    "System",
    "Trace",
    "TraceError",
    "WhatIf",
    "__version__",
    "calibrate",
    "check",
    "collective",
    "compare",
    "convert",
    "diff",
    "export",
    "inspect",
    "load",
    "load_plan",
    "load_system",
    "register_fusion",
    "register_scheduler",
    "simulate",
    "sweep",
]

# Each name is imported on first use, since importing them all takes longer than most replays.
_NAMES_IN = {
    "itercast.calibration": ("Calibration", "Residual", "calibrate"),
    "itercast.checking": ("Findings", "check"),
    "itercast.conversion": ("convert",),
    "itercast.differences": ("Differences", "LayerDifference", "diff"),
    "itercast.exporting": ("export",),
    "itercast.inspection": ("Summary", "inspect"),
    "itercast.loading": ("load",),
    "itercast.results": ("CollectiveResult", "Comparison", "Result"),
    "itercast.simulation": ("collective", "compare", "simulate"),
    "itercast.version": ("__version__",),
    "itercast_schemas.errors": ("ConfigError", "ExportError", "ItercastError", "TraceError"),
    "itercast_schemas.plan": ("Plan", "load_plan"),
    "itercast_schemas.trace": ("Trace",),
    "itercast_simulator.analysis.totals": ("CollectiveTotal", "Layer"),
    "itercast_simulator.policies.user_policies": (
        "ChunkRequest",
        "register_fusion",
        "register_scheduler",
    ),
    "itercast_simulator.fusion.request": ("FusionRequest",),
    "itercast.sweeping.running": ("sweep",),
    "itercast.sweeping.summary": ("Sweep",),
    "itercast_simulator.analysis.results": (
        "CollectiveTerms",
        "Explanation",
        "PathPart",
        "WhatIf",
        "Bucket",
        "DimensionUse",
        "MemoryUse",
    ),
    "itercast_simulator.system_files.loader": ("load_system",),
    "itercast_simulator.system.model": ("System",),
}

if TYPE_CHECKING:
    from itercast import runtime as runtime
    from itercast.calibration import Calibration, Residual, calibrate
    from itercast.checking import Findings, check
    from itercast.conversion import convert
    from itercast.differences import Differences, LayerDifference, diff
    from itercast.exporting import export
    from itercast.inspection import Summary, inspect
    from itercast.loading import load
    from itercast.results import CollectiveResult, Comparison, Result
    from itercast.simulation import collective, compare, simulate
    from itercast.sweeping.running import sweep
    from itercast.sweeping.summary import Sweep
    from itercast.version import __version__
    from itercast_schemas.errors import ConfigError, ExportError, ItercastError, TraceError
    from itercast_schemas.plan import Plan, load_plan
    from itercast_schemas.trace import Trace
    from itercast_simulator.analysis.results import (
        Bucket,
        CollectiveTerms,
        DimensionUse,
        Explanation,
        MemoryUse,
        PathPart,
        WhatIf,
    )
    from itercast_simulator.analysis.totals import CollectiveTotal, Layer
    from itercast_simulator.fusion.request import FusionRequest
    from itercast_simulator.policies.user_policies import (
        ChunkRequest,
        register_fusion,
        register_scheduler,
    )
    from itercast_simulator.system.model import System
    from itercast_simulator.system_files.loader import load_system
else:

    def __getattr__(name):
        if name == "runtime":
            return import_module("itercast.runtime")
        for module, names in _NAMES_IN.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(module), name))
        raise AttributeError(f"module 'itercast' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "runtime"]
