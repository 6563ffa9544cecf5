"""The keys of a system file: which field each one sets, and how its value is read."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, fields, replace
from typing import Any, NamedTuple, TypeVar

import msgspec

from itercast_schemas.dtypes import DTYPE_BITS
from itercast_schemas.errors import ConfigError, inside, unknown_name
from itercast_schemas.limits import MAX_CHUNKS, MAX_RANKS
from itercast_schemas.units import parse_bytes, parse_bytes_per_s, parse_flops_per_s, parse_seconds
from itercast_simulator.policies.user_policies import find
from itercast_simulator.schedulers import SCHEDULERS
from itercast_simulator.system.model import DEFAULT_ALGORITHM, Accelerator, Dimension, System

_Part = TypeVar("_Part", System, Dimension, Accelerator)
_Parse = Callable[[object], Any]


class Key(NamedTuple):
    field: str
    parse: _Parse


def as_mapping(value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"expected `key: value` pairs, found {_shown(value)}.")
    return {str(key): item for key, item in value.items()}


def as_text(value: object) -> str:
    if not isinstance(value, str | int) or value == "":
        raise ConfigError(f"expected text, found {_shown(value)}.")
    return str(value)


def build(
    kind: type[_Part], keys: Mapping[str, Key], given: Mapping[str, object], base: _Part | None
) -> _Part:
    """`base` with the given keys changed or, without one, a new part from them."""
    if unknown := [name for name in given if name not in keys]:
        raise ConfigError(unknown_name("key", unknown[0], keys))
    values = {}
    for name, value in given.items():
        with inside(name):
            if value is None:
                raise ConfigError("has no value.")
            values[keys[name].field] = keys[name].parse(value)
    if base is not None:
        return replace(base, **values)
    required = {field.name for field in fields(kind) if field.default is MISSING} - set(values)
    if missing := [name for name, key in keys.items() if key.field in required]:
        raise ConfigError(f"missing: {', '.join(missing)}.")
    return kind(**values)


def _shown(value: object) -> str:
    return "nothing" if value is None else repr(value)[:60]


def _choice(what: str, choices: Collection[str]) -> _Parse:
    def parse(value: object) -> str:
        name = as_text(value).lower()
        if name not in choices:
            raise ConfigError(unknown_name(what, value, choices))
        return name

    return parse


def _number(kind: type[float], accepts: Callable[[float], bool], wanted: str) -> _Parse:
    def parse(value: object) -> float:
        # msgspec reads JSON's numbers, which have no bare leading point.
        text = f"0{value}" if str(value).startswith(".") else str(value)
        try:
            number = msgspec.convert(text, kind, strict=False)
        except msgspec.ValidationError:
            number = None
        if number is None or not accepts(number):
            raise ConfigError(f"expected {wanted}, found {_shown(value)}.")
        return number

    return parse


def _flag(value: object) -> bool:
    if (text := str(value).lower()) not in ("true", "false"):
        raise ConfigError(f"expected true or false, found {_shown(value)}.")
    return text == "true"


def _positive(parse: _Parse) -> _Parse:
    def checked(value: object) -> Any:
        if not (amount := parse(value)):
            raise ConfigError("must be above 0.")
        return amount

    return checked


def _scheduler(value: object) -> str:
    name = as_text(value).lower()
    find("scheduler", name, SCHEDULERS)
    return name


def _peaks(value: object) -> dict[str, float]:
    peaks = {}
    for dtype, peak in as_mapping(value).items():
        name = _choice("dtype", ("tf32", *DTYPE_BITS))(dtype)
        with inside(dtype):
            peaks[name] = _positive(parse_flops_per_s)(peak)
    if not peaks:
        raise ConfigError("needs a peak for at least one dtype, as in {bf16: 312 TFLOP/s}.")
    return peaks


_SHARE = _number(float, lambda e: 0 < e <= 1, "above 0 and at most 1")
_TILE_COST = _number(float, lambda cost: 0 <= cost <= 10**4, "from 0 to 10,000")
_RANK_COUNT = _number(int, lambda n: 1 <= n <= MAX_RANKS, f"a whole number, 1 to {MAX_RANKS:,}")
DIMENSION_KEYS = {
    "name": Key("name", as_text),
    "topology": Key("topology", _choice("topology", DEFAULT_ALGORITHM)),
    "size": Key("size", _RANK_COUNT),
    "bandwidth": Key("bandwidth_bytes_per_s", _positive(parse_bytes_per_s)),
    "latency": Key("latency_s", parse_seconds),
    "algorithm": Key("algorithm", _choice("algorithm", DEFAULT_ALGORITHM.values())),
    "links": Key("links", _RANK_COUNT),
    "wraps_at": Key("wraps_at", _RANK_COUNT),
    "efficiency": Key("efficiency", _SHARE),
    "contention": Key("contention", _number(float, lambda g: 0 <= g <= 1000, "from 0 to 1000")),
    "oversubscription": Key(
        "oversubscription", _number(float, lambda r: 1 <= r <= 1000, "from 1 to 1000")
    ),
    "in_switch_reduction": Key("in_switch_reduction", _flag),
    "in_switch_efficiency": Key("in_switch_efficiency", _SHARE),
    "small_latency": Key("small_latency_s", parse_seconds),
    "copy_out": Key("copy_out", _number(float, lambda c: 0 <= c <= 1, "from 0 to 1")),
    "two_node_gain": Key("two_node_gain", _number(float, lambda g: 1 <= g <= 2, "from 1 to 2")),
}
ACCELERATOR_KEYS = {
    "name": Key("name", as_text),
    "description": Key("description", as_text),
    "matrix_flops": Key("matrix_flops_per_s", _peaks),
    "tf32_convolutions": Key("tf32_convolutions", _flag),
    "vector_flops": Key("vector_flops_per_s", _positive(parse_flops_per_s)),
    "memory_bandwidth": Key("memory_bytes_per_s", _positive(parse_bytes_per_s)),
    "memory": Key("memory_bytes", _positive(parse_bytes)),
    "reported_as": Key("reported_as", as_text),
    "matrix_efficiency": Key("matrix_efficiency", _SHARE),
    "memory_efficiency": Key("memory_efficiency", _SHARE),
    "attention_efficiency": Key("attention_efficiency", _SHARE),
    "multiprocessors": Key(
        "multiprocessors", _number(int, lambda n: 1 <= n <= 10**6, "a whole number, 1 to a million")
    ),
    "tile_setup": Key("tile_setup", _TILE_COST),
    "tile_loading": Key("tile_loading", _TILE_COST),
    "kernel_overhead": Key("kernel_overhead_s", parse_seconds),
    "dispatch": Key("dispatch_s", parse_seconds),
    "pass_overhead": Key("pass_overhead_s", parse_seconds),
    "fusion_copies": Key("fusion_copies", _number(int, lambda n: 0 <= n <= 2, "0, 1 or 2")),
}
SYSTEM_KEYS = {
    "name": Key("name", as_text),
    "description": Key("description", as_text),
    "launch_overhead": Key("launch_overhead_s", parse_seconds),
    "scheduler": Key("scheduler", _scheduler),
    "chunks": Key(
        "chunks", _number(int, lambda n: 1 <= n <= MAX_CHUNKS, f"a whole number, 1 to {MAX_CHUNKS}")
    ),
}
