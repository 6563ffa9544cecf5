"""The keys of a system file, which follow from the fields in `system/model.py`."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, Field, fields, replace
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

from msgspec import Meta, ValidationError, convert

from itercast_schemas.dtypes import DTYPE_BITS
from itercast_schemas.errors import ConfigError, inside, unknown_name
from itercast_schemas.units import parse_bytes, parse_bytes_per_s, parse_flops_per_s, parse_seconds
from itercast_simulator.policies.user_policies import find
from itercast_simulator.schedulers import SCHEDULERS
from itercast_simulator.system.model import Accelerator, Dimension, System

_Part = TypeVar("_Part", System, Dimension, Accelerator)
_Parse = Callable[[object], Any]
# A value in a file carries its unit, so its key does not.
_UNIT = re.compile(r"(_bytes)?(_per)?_s$|_bytes$")


class Key(NamedTuple):
    field: str
    parse: _Parse


def as_mapping(value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"expected `key: value` pairs, found {shown(value)}.")
    return {str(key): item for key, item in value.items()}


def as_text(value: object) -> str:
    if not isinstance(value, str | int) or value == "":
        raise ConfigError(f"expected text, found {shown(value)}.")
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


def shown(value: object) -> str:
    return "nothing" if value is None else repr(value)[:60]


def _choice(what: str, choices: Collection[str], value: object) -> str:
    name = as_text(value).lower()
    if name not in choices:
        raise ConfigError(unknown_name(what, value, choices))
    return name


def _scalar(kind: type, meta: Meta, value: object) -> Any:
    # msgspec reads JSON's numbers, which have no bare leading point.
    text = f"0{value}" if str(value).startswith(".") else str(value)
    try:
        return convert(text, Annotated[kind, meta], strict=False)
    except ValidationError:
        raise ConfigError(f"expected {_wanted(kind, meta)}, found {shown(value)}.") from None


def _wanted(kind: type, meta: Meta) -> str:
    if kind is bool:
        return "true or false"
    if meta.gt is not None:
        return f"above {meta.gt} and at most {meta.le}"
    return f"{'a whole number,' if kind is int else 'from'} {meta.ge} to {meta.le:,}"


def _positive(parse: _Parse, value: object) -> Any:
    if not (amount := parse(value)):
        raise ConfigError("must be above 0.")
    return amount


def _scheduler(value: object) -> str:
    name = as_text(value).lower()
    find("scheduler", name, SCHEDULERS)
    return name


def _peaks(value: object) -> dict[str, float]:
    peaks = {}
    for dtype, peak in as_mapping(value).items():
        name = _choice("dtype", ("tf32", *DTYPE_BITS), dtype)
        with inside(dtype):
            peaks[name] = _positive(parse_flops_per_s, peak)
    if not peaks:
        raise ConfigError("needs a peak for at least one dtype, as in {bf16: 312 TFLOP/s}.")
    return peaks


# By the end of a field's name. The first that fits counts.
_PARSERS: dict[str, _Parse] = {
    "scheduler": _scheduler,
    "matrix_flops_per_s": _peaks,
    "_flops_per_s": partial(_positive, parse_flops_per_s),
    "_bytes_per_s": partial(_positive, parse_bytes_per_s),
    "_bytes": partial(_positive, parse_bytes),
    "_s": parse_seconds,
}


def _key(field: Field[Any]) -> tuple[str, Key]:
    declared = get_args(field.type)[0] if field.default is None else field.type
    kind, meta = get_args(declared) if get_origin(declared) is Annotated else (declared, Meta())
    name = meta.title or _UNIT.sub("", field.name)
    if meta.extra:
        by_type: _Parse = partial(_choice, name, meta.extra["choices"])
    else:
        by_type = as_text if kind is str else partial(_scalar, kind, meta)
    by_name = (parse for end, parse in _PARSERS.items() if field.name.endswith(end))
    return name, Key(field.name, next(by_name, by_type))


DIMENSION_KEYS = dict(map(_key, fields(Dimension)))
ACCELERATOR_KEYS = dict(map(_key, fields(Accelerator)))
# The parser adds the two keys that hold parts. The other two fields are its own findings.
_NO_PLAIN_KEYS = ("dimensions", "accelerator", "names_scheduler", "warnings")
SYSTEM_KEYS = dict(_key(field) for field in fields(System) if field.name not in _NO_PLAIN_KEYS)
