"""This rank's copy of the model: its parameters, under the names that the exporter gives them."""

from collections.abc import Iterable
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from itercast.runtime import internals
from itercast_schemas.errors import ConfigError

_T = TypeVar("_T", bound=Tensor)


class Replica:
    def __init__(self, model: nn.Module) -> None:
        _check_module(model)
        self.model = model
        self.parameters = _by_exported_name(model.named_parameters())
        self.aliases = _by_exported_name(model.named_parameters(remove_duplicate=False))
        """Has a tied parameter under each of its names."""
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        if not self.trainable:
            raise ConfigError("the model has no trainable parameter, so nothing is to be averaged.")
        devices = {each.device: name for name, each in self.tensors().items()}
        if len(devices) > 1:
            places = " and ".join(f"{name} on {device}" for device, name in devices.items())
            raise ConfigError(f"the model has {places}. The runtime needs it on one device a rank.")
        (self.device,) = devices
        self.sparse = _sparse_tables(model, self.trainable)
        self._forms = {name: _form(each) for name, each in self.trainable.items()}

    def tensors(self) -> dict[str, Tensor]:
        return {**self.parameters, **_by_exported_name(self.model.named_buffers())}

    def describe(self) -> list[str]:
        """What must be the same on every rank."""
        return [
            f"{name} of shape {list(each.shape)} in {each.dtype} on {each.device.type}"
            + (", trainable" if name in self.trainable else "")
            + (", sparse" if name in self.sparse else "")
            for name, each in self.tensors().items()
        ]

    def check_unchanged(self) -> None:
        """Ranks would drift apart unnoticed if a parameter had no place in the buckets."""
        for name, parameter in self.parameters.items():
            if parameter.requires_grad and self._forms.get(name) != _form(parameter):
                change = "moved, cast or resized" if name in self._forms else "unfrozen"
                raise ConfigError(
                    f"{name} was {change} after the plan was applied. "
                    "Call remove(), and apply a plan for the model as it is now."
                )


def _form(parameter: Tensor) -> tuple[object, ...]:
    return parameter.device, parameter.dtype, parameter.shape


def _by_exported_name(named: Iterable[tuple[str, _T]]) -> dict[str, _T]:
    wrapper = internals.COMPILED_WRAPPER_CHILD
    return {".".join(p for p in name.split(".") if p != wrapper): each for name, each in named}


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"the model must be a torch.nn.Module, not a {type(model).__name__}.")
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    if any(isinstance(part, wrappers) for part in model.modules()):
        raise ConfigError(
            "the model has a data-parallel wrapper, whose work the runtime takes over. "
            "Apply the plan to a model that was never wrapped."
        )
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ConfigError(
                f"{name} has no values yet. Run a lazy module once, or move the model off the "
                "meta device, before applying a plan."
            )
        if internals.has_own_dispatch(tensor) or tensor.layout is not torch.strided:
            raise ConfigError(
                f"{name} is a sharded, quantized or sparse tensor. The runtime needs a whole "
                "copy of the model on every rank, in plain tensors."
            )


def _sparse_tables(model: nn.Module, trainable: dict[str, nn.Parameter]) -> set[str]:
    """A table that is tied to any other kind of layer gets a dense gradient."""
    dense = {
        id(parameter)
        for part in model.modules()
        for name, parameter in part.named_parameters(recurse=False)
        if not (isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse)
        or name != "weight"
    }
    return {name for name, parameter in trainable.items() if id(parameter) not in dense}
