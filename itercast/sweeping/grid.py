"""The keys that a sweep varies, and its points by number."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product
from numbers import Integral
from typing import Any

from itercast_schemas.errors import ConfigError, unknown_name
from itercast_schemas.limits import MAX_SWEEP_POINTS
from itercast_simulator.system_files.keys import SYSTEM_KEYS

Value = int | str
PARALLEL_AXES = ("tp", "pp", "ep")
EXPORT_OPTIONS = (
    *("batch", "seq_len", "global_batch", "micro_batches", "zero", "shard_size"),
    *("dtype", "grad_dtype", "checkpointing", "pipeline"),
)
REPLAY_OPTIONS = (
    "system",
    "ranks",
    "accelerator",
    "compute",
    "fusion",
    "scheduler",
    "streams",
    "chunks",
)
_COUNTS = (*PARALLEL_AXES, *EXPORT_OPTIONS[:6], "ranks", "streams", "chunks")


def keyword_of(key: str) -> str:
    """An option may be spelt as on the command line."""
    return key if "." in key else key.replace("-", "_")


def changes_export(key: str) -> bool:
    return keyword_of(key) in (*PARALLEL_AXES, *EXPORT_OPTIONS)


def is_path(key: str) -> bool:
    return not changes_export(key) and keyword_of(key) not in REPLAY_OPTIONS


class Grid:
    """Points are numbered with the last key varying fastest."""

    def __init__(self, vary: Mapping[str, Iterable[object]]) -> None:
        if not isinstance(vary, Mapping) or not vary:
            raise ConfigError("name what to vary, as in --vary ranks=8,64,512.")
        self.values = {key: _checked_values(key, values) for key, values in vary.items()}
        if len(set(map(keyword_of, vary))) < len(vary):
            raise ConfigError("--vary gives a key twice.")
        self.size = math.prod(map(len, self.values.values()))
        if self.size > MAX_SWEEP_POINTS:
            raise ConfigError(f"{self.size:,} points are over the limit of {MAX_SWEEP_POINTS:,}.")
        self._places = {
            key: {str(value): place for place, value in enumerate(values)}
            for key, values in self.values.items()
        }

    def number_of(self, point: Mapping[str, Any]) -> int:
        """KeyError if it is not one of the grid's."""
        number = 0
        for key, places in self._places.items():
            number = number * len(places) + places[str(point[key])]
        return number

    def layouts(self) -> Iterator[dict[str, Value]]:
        return self._combinations(of_export=True)

    def points_of(self, layout: Mapping[str, Value]) -> Iterator[dict[str, Value]]:
        return ({**layout, **rest} for rest in self._combinations(of_export=False))

    def _combinations(self, of_export: bool) -> Iterator[dict[str, Value]]:
        """Of the keys that need an export of their own, or of the others."""
        keys = [key for key in self.values if changes_export(key) == of_export]
        for values in product(*(self.values[key] for key in keys)):
            yield dict(zip(keys, values, strict=True))


def _checked_values(key: str, given: Iterable[object]) -> list[Value]:
    if is_path(key) and keyword_of(key) not in SYSTEM_KEYS and "." not in key:
        known = (*REPLAY_OPTIONS, *PARALLEL_AXES, *EXPORT_OPTIONS, "dimensions.NAME.KEY")
        raise ConfigError(f"--vary: {unknown_name('key', key, (*known, 'launch_overhead'))}")
    if isinstance(given, str):
        given = given.split(",")
    if not isinstance(given, Iterable):
        raise ConfigError(f"--vary {key}: expected a list of values, not {given!r}.")
    values = [_value(key, each) for each in islice(given, MAX_SWEEP_POINTS + 1)]
    if not values or "" in values or len(set(values)) < len(values):
        raise ConfigError(f"--vary {key}: its values must be given, and all differ.")
    return values


def _value(key: str, given: object) -> Value:
    text = str(given).strip()
    if not text.isprintable():
        raise ConfigError(f"--vary {key}: the value {text!r} has a control character.")
    if keyword_of(key) not in _COUNTS:
        return text
    if not (isinstance(given, Integral | str) and text.isdecimal() and len(text) < 20):
        raise ConfigError(f"--vary {key}: expected whole numbers, not {given!r}.")
    return int(text)
