"""Turns a system back into the contents of a system file."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import yaml

from itercast_simulator.system.model import Accelerator, Dimension, System
from itercast_simulator.system_files.keys import ACCELERATOR_KEYS, DIMENSION_KEYS, SYSTEM_KEYS, Key

# By the end of a field's name, longest first.
_UNITS = {
    "_bytes_per_s": (1e9, "GB/s"),
    "_flops_per_s": (1e12, "TFLOP/s"),
    "_bytes": (1, "B"),
    "_s": (1e-6, "us"),
}


def system_document(system: System) -> dict[str, Any]:
    """It names no preset, so it means the same when the presets change."""
    document = {"name": system.name} | _document(system, SYSTEM_KEYS)
    if system.names_scheduler:
        document["scheduler"] = system.scheduler
    if system.accelerator:
        document["accelerator"] = _document(system.accelerator, ACCELERATOR_KEYS)
    return document | {
        "dimensions": [_document(each, DIMENSION_KEYS) for each in system.dimensions]
    }


def system_yaml(system: System) -> str:
    return yaml.safe_dump(system_document(system), sort_keys=False, allow_unicode=True, width=100)


def written_value(field: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: written_value(field, each) for key, each in value.items()}
    for suffix, (factor, unit) in _UNITS.items():
        if field.endswith(suffix):
            return f"{value / factor:.15g} {unit}"
    return float(f"{value:.15g}") if isinstance(value, float) else value


def _document(part: System | Dimension | Accelerator, keys: Mapping[str, Key]) -> dict[str, Any]:
    defaults = {field.name: field.default for field in fields(part)}
    return {
        name: written_value(key.field, getattr(part, key.field))
        for name, key in keys.items()
        if getattr(part, key.field) != defaults[key.field]
    }
