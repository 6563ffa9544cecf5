"""What a user can ask of an export."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, TypeAlias

from itercast_schemas.dtypes import TRAINING_DTYPES
from itercast_schemas.errors import ConfigError, optional_count, unknown_name
from itercast_schemas.nodes import Shape
from itercast_tracegen.optimizers import OPTIMIZERS

Progress: TypeAlias = Callable[[str], None]
"""Receives a few words on what the export is doing now."""
TensorParallelStyles: TypeAlias = Mapping[str, Any] | str | Callable[[], Mapping[str, Any]]
"""Styles by module pattern, or a function that returns them, or its `file.py:function`."""

_CHOICES = {
    "dtype": TRAINING_DTYPES,
    "grad_dtype": TRAINING_DTYPES,
    "checkpointing": ("full", "selective"),
    "optimizer": tuple(OPTIMIZERS),
    "attention": ("fused", "eager"),
}
_LARGEST_SIZE = 2**31 - 1
_FLAGS = {"inputs": "--input", "dims": "--dim", "tp": "--parallel tp", "ep": "--parallel ep"}


@dataclass(frozen=True)
class InputSpec:
    shape: Shape
    dtype: str | None = None


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """None, False and empty mean that the user did not ask."""

    batch: int | None = None
    seq_len: int | None = None
    inputs: Mapping[str, InputSpec] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    dtype: str | None = None
    autocast: bool = False
    grad_dtype: str | None = None
    checkpointing: str | None = None
    optimizer: str | None = None
    attention: str | None = None
    loss: str | Callable[..., Any] | None = None
    freeze: tuple[str, ...] = ()
    measure: str | None = None
    trust_remote_code: bool = False
    tp: int | None = None
    """From 2, as is `ep`."""
    ep: int | None = None
    sequence_parallel: bool = False
    tp_plan: TensorParallelStyles | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                raise ConfigError(unknown_name(flag_of(name), value, choices))
        for name in ("batch", "seq_len"):
            count = optional_count(flag_of(name), getattr(self, name), _LARGEST_SIZE)
            object.__setattr__(self, name, count)
        for name in ("dims", "config"):
            values = {key: _plain(value) for key, value in getattr(self, name).items()}
            object.__setattr__(self, name, values)
        if self.tp_plan is not None and not self.tp_plan:
            raise ConfigError("--tp-plan is empty.")
        for name in ("sequence_parallel", "tp_plan"):
            if getattr(self, name) and not self.tp:
                raise ConfigError(f"{flag_of(name)} needs --parallel tp=N, with N from 2.")

    @property
    def is_sharded(self) -> bool:
        return bool(self.tp or self.ep)

    def given(self) -> dict[str, Any]:
        """The options that the user set."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return {name: value for name, value in values.items() if value}

    def refuse_all_but(self, source: str, *supported: str) -> None:
        """Raise for any option that would do nothing for this kind of `source`."""
        unused = [flag_of(name) for name in self.given() if name not in supported]
        if unused:
            raise ConfigError(f"{', '.join(unused)} cannot be applied to {source}.")


def _plain(value: Any) -> Any:
    """Python's own number for one of NumPy's."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def flag_of(option: str) -> str:
    return _FLAGS.get(option, "--" + option.replace("_", "-"))
