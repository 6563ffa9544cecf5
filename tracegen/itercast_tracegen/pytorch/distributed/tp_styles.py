"""Applies a user's tensor-parallel styles with torch's `parallelize_module`."""

import copy
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from itercast_schemas.errors import ConfigError, unknown_name
from itercast_schemas.layout import TENSOR_PARALLEL
from itercast_tracegen.options import TensorParallelStyles
from itercast_tracegen.pytorch.distributed.rank import Sharder
from itercast_tracegen.pytorch.model.import_path import load_factory
from itercast_tracegen.pytorch.user_errors import some_of, user_code

_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise-gather": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise-split": lambda: RowwiseParallel(input_layouts=Replicate()),
}


def sharder_of(given: TensorParallelStyles) -> Sharder:
    source = load_factory(given) if isinstance(given, str) else given
    with user_code("making the --tp-plan"):
        styles = source() if callable(source) else source
    if not isinstance(styles, Mapping) or not styles:
        raise ConfigError("--tp-plan must be a dict from module patterns to styles, and not empty.")
    return partial(_apply, {str(key): _style(key, style) for key, style in styles.items()})


def _style(pattern: str, style: Any) -> ParallelStyle:
    if isinstance(style, ParallelStyle):
        # torch writes a setting into the style that it applies.
        return copy.copy(style)
    if not isinstance(style, str) or style not in _STYLES:
        raise ConfigError(f"--tp-plan {pattern}: {unknown_name('style', str(style), _STYLES)}")
    return _STYLES[style]()


def _apply(styles: dict[str, ParallelStyle], root: nn.Module) -> None:
    paths = [path for path, _ in root.named_modules()]
    for pattern in styles:
        # torch would only warn, and leave the module whole.
        if not any(_matches(path, pattern) for path in paths):
            raise ConfigError(
                f"--tp-plan {pattern!r} matches no module. The model has {some_of(paths[1:])}."
            )
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=(TENSOR_PARALLEL,))
    for pattern, style in styles.items():
        for path in paths:
            if _matches(path, pattern):
                parallelize_module(root.get_submodule(path), mesh, style, src_data_rank=None)


def _matches(path: str, pattern: str) -> bool:
    """As in torch, a `*` stays within one part of the path."""
    names, parts = path.split("."), pattern.split(".")
    if not path or len(names) != len(parts):
        return path == pattern
    return all(map(fnmatch, names, parts))
