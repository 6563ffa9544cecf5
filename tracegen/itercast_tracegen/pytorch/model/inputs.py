"""A model's example inputs, and what --input, --batch and --seq-len do to them."""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from itercast_schemas.errors import ConfigError, ExportError, unknown_name
from itercast_tracegen.options import ExportOptions, InputSpec
from itercast_tracegen.pytorch.model.synthetic_inputs import random_floats, random_indices
from itercast_tracegen.pytorch.tensors import TORCH_DTYPES, dtype_name, map_tensors, named_tensors


@dataclass(frozen=True)
class Inputs:
    values: dict[str, Any]
    """By the names of `forward`'s arguments, the positional ones first."""
    positional: int
    synthetic: frozenset[str] = frozenset()
    """The inputs for which --input gave only a shape."""
    repeated: frozenset[str] = frozenset()
    """The dotted paths of the examples that were repeated to fill a larger shape."""

    @classmethod
    def of(cls, module: nn.Module, example: Any) -> "Inputs":
        if example is None:
            return cls({}, 0)
        if isinstance(example, Mapping):
            return cls(dict(example), 0)
        args = example if type(example) in (tuple, list) else (example,)
        known = [p.name for p in _arguments(module) if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names = [known[i] if i < len(known) else f"input{i}" for i in range(len(args))]
        return cls(dict(zip(names, args, strict=True)), len(args))

    def call(self, module: nn.Module) -> Any:
        items = list(self.values.items())
        args = [value for _, value in items[: self.positional]]
        return module(*args, **dict(items[self.positional :]))

    def as_given(self) -> Any:
        """In the form of example inputs: a dict, a tuple or a single value."""
        if self.positional < len(self.values):
            return self.values
        values = tuple(self.values.values())
        return values[0] if len(values) == 1 else values

    def tensors(self) -> list[tuple[str, Tensor]]:
        return named_tensors(self.values)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Inputs":
        return replace(self, values=map_tensors(self.values, convert))

    def has_synthetic_integers(self) -> bool:
        return any(not self.values[name].is_floating_point() for name in self.synthetic)

    def describe(self) -> str:
        return ",".join(
            f"{name}={'x'.join(map(str, tensor.shape))}:{dtype_name(tensor.dtype)}"
            for name, tensor in self.tensors()
        )

    def batch(self, module: nn.Module) -> int | None:
        """The first dimension, if all inputs share it and no layer takes time first."""
        if any(getattr(part, "batch_first", True) is False for part in module.modules()):
            return None
        sizes = {len(tensor) for _, tensor in self.tensors() if tensor.dim()}
        return sizes.pop() if len(sizes) == 1 else None

    def seq_len(self, module: nn.Module) -> int | None:
        """The length of the token ids that come first, if every matrix of inputs shares it."""
        tensors = [tensor for _, tensor in self.tensors() if tensor.dim()]
        if self.batch(module) is None or tensors[0].dim() != 2 or tensors[0].is_floating_point():
            return None
        lengths = {tensor.shape[1] for tensor in tensors if tensor.dim() == 2}
        return lengths.pop() if len(lengths) == 1 else None


def apply_options(
    inputs: Inputs, module: nn.Module, options: ExportOptions, *, zeros: bool = False
) -> Inputs:
    """New integer inputs are random, or all `zeros`."""
    examples = dict(inputs.tensors())
    for name, spec in options.inputs.items():
        inputs = _with_input(inputs, module, name, spec, zeros)
    if options.batch is not None:
        if inputs.batch(module) is None:
            raise _cannot_resize("--batch", "which dimension is the batch", inputs)
        inputs = _resized(inputs, 0, options.batch)
    if options.seq_len is not None:
        has_more_dimensions = any(tensor.dim() > 2 for _, tensor in inputs.tensors())
        if inputs.seq_len(module) is None or has_more_dimensions:
            raise _cannot_resize("--seq-len", "which dimensions are the sequence", inputs)
        inputs = _resized(inputs, 1, options.seq_len)
    _check_complete(inputs, module)
    grown = (
        path
        for path, tensor in inputs.tensors()
        if path in examples and any(map(operator.gt, tensor.shape, examples[path].shape))
    )
    return replace(inputs, repeated=frozenset(grown) - inputs.synthetic)


def _arguments(module: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except ValueError:
        return []


def _with_input(
    inputs: Inputs, module: nn.Module, name: str, spec: InputSpec, zeros: bool
) -> Inputs:
    arguments = _arguments(module)
    known = [p.name for p in arguments if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if known and name not in known and name not in inputs.values:
        takes_any = any(p.kind is p.VAR_KEYWORD for p in arguments)
        # With named arguments beside it, **kwargs would swallow a misspelt name in silence.
        if not takes_any or len(known) > 1:
            raise ConfigError(unknown_name("--input", name, known))
    if spec.dtype is not None and spec.dtype not in TORCH_DTYPES:
        raise ConfigError(unknown_name(f"type of --input {name}", spec.dtype, TORCH_DTYPES))
    if not known and name == f"input{len(inputs.values)}" == f"input{inputs.positional}":
        # As `Inputs.of` names the arguments of a forward(*args).
        inputs = replace(inputs, positional=inputs.positional + 1)
    before = inputs.values.get(name)
    if spec.dtype is not None:
        dtype = TORCH_DTYPES[spec.dtype]
    elif isinstance(before, Tensor):
        dtype = before.dtype
    else:
        weights = (p.dtype for p in module.parameters() if p.is_floating_point())
        dtype = next(weights, torch.float32)
    if isinstance(before, Tensor) and (before.dtype, before.dim()) == (dtype, len(spec.shape)):
        tensor = before
        for dim, size in enumerate(spec.shape):
            tensor = _tiled(tensor, dim, size)
        return replace(inputs, values={**inputs.values, name: tensor})
    if dtype.is_floating_point or dtype.is_complex:
        tensor = random_floats(spec.shape, dtype)
    elif zeros or "mask" in name:
        # Index 0 is in every table, and a mask of ones hides nothing.
        tensor = torch.full(spec.shape, int("mask" in name), dtype=dtype)
    else:
        tensor = random_indices(spec.shape, dtype, module)
    return replace(
        inputs, values={**inputs.values, name: tensor}, synthetic=inputs.synthetic | {name}
    )


def _resized(inputs: Inputs, dim: int, size: int) -> Inputs:
    # A tensor that is passed twice, as ids and as labels, stays one tensor.
    resized = {id(t): _tiled(t, dim, size) if t.dim() > dim else t for _, t in inputs.tensors()}
    return inputs.converted(lambda tensor: resized[id(tensor)])


def _tiled(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Repeats or cuts the example's values, which are known to be valid."""
    positions = torch.arange(size, device=tensor.device) % tensor.shape[dim]
    return tensor.detach().index_select(dim, positions).requires_grad_(tensor.requires_grad)


def _cannot_resize(flag: str, unknown: str, inputs: Inputs) -> ConfigError:
    return ConfigError(
        f"{flag} cannot tell {unknown} of the inputs ({inputs.describe() or 'none'}). "
        "Give each input's shape with --input NAME=2x3x224x224[:DTYPE]."
    )


def _check_complete(inputs: Inputs, module: nn.Module) -> None:
    missing = [
        p.name
        for p in _arguments(module)
        if p.default is p.empty
        and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        and p.name not in inputs.values
    ]
    if missing:
        raise ExportError(
            f"the model's forward() has no example input for {', '.join(missing)}. Return "
            f"(module, example_inputs) from the factory, or use --input {missing[0]}=2x3x224x224."
        )
