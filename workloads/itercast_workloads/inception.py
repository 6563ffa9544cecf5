"""Inception-v4 (Szegedy et al., 2017), without an auxiliary classifier."""

from functools import partial

import torch
from torch import Tensor, nn

from itercast_workloads.vision import ConvNorm, Size2d, classifier_example
from itercast_workloads.workload import Example

_ROW3, _COLUMN3, _ROW7, _COLUMN7 = (1, 3), (3, 1), (1, 7), (7, 1)
_trim = partial(ConvNorm, kernel=3, pad=False)
_halve = partial(_trim, stride=2)
_halve_by_pooling = partial(nn.MaxPool2d, 3, stride=2)


class Branches(nn.Module):
    """Runs every branch on the same input, and joins their channels."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        for index, branch in enumerate(branches):
            self.add_module(f"branch{index}", branch)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.children()], dim=1)


def _chain(channels: int, *steps: tuple[int, Size2d]) -> nn.Sequential:
    """Convolutions that keep the size, each given as (output channels, kernel)."""
    chain = nn.Sequential()
    for outputs, kernel in steps:
        chain.append(ConvNorm(channels, outputs, kernel))
        channels = outputs
    return chain


def _averaged(inputs: int, outputs: int) -> nn.Module:
    pool = nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False)
    return nn.Sequential(pool, ConvNorm(inputs, outputs, 1))


def _stem() -> nn.Module:
    return nn.Sequential(
        _halve(3, 32),
        _trim(32, 32),
        ConvNorm(32, 64, 3),
        Branches(_halve_by_pooling(), _halve(64, 96)),
        Branches(
            _chain(160, (64, 1)).append(_trim(64, 96)),
            _chain(160, (64, 1), (64, _ROW7), (64, _COLUMN7)).append(_trim(64, 96)),
        ),
        Branches(_halve(192, 192), _halve_by_pooling()),
    )


def _block_a() -> nn.Module:
    return Branches(
        ConvNorm(384, 96, 1),
        _chain(384, (64, 1), (96, 3)),
        _chain(384, (64, 1), (96, 3), (96, 3)),
        _averaged(384, 96),
    )


def _reduction_a() -> nn.Module:
    return Branches(
        _halve(384, 384),
        _chain(384, (192, 1), (224, 3)).append(_halve(224, 256)),
        _halve_by_pooling(),
    )


def _block_b() -> nn.Module:
    return Branches(
        ConvNorm(1024, 384, 1),
        _chain(1024, (192, 1), (224, _ROW7), (256, _COLUMN7)),
        _chain(1024, (192, 1), (192, _COLUMN7), (224, _ROW7), (224, _COLUMN7), (256, _ROW7)),
        _averaged(1024, 128),
    )


def _reduction_b() -> nn.Module:
    return Branches(
        _chain(1024, (192, 1)).append(_halve(192, 192)),
        _chain(1024, (256, 1), (256, _ROW7), (320, _COLUMN7)).append(_halve(320, 320)),
        _halve_by_pooling(),
    )


def _block_c() -> nn.Module:
    def fork(inputs: int) -> nn.Module:
        return Branches(ConvNorm(inputs, 256, _ROW3), ConvNorm(inputs, 256, _COLUMN3))

    return Branches(
        ConvNorm(1536, 256, 1),
        _chain(1536, (384, 1)).append(fork(384)),
        _chain(1536, (384, 1), (448, _COLUMN3), (512, _ROW3)).append(fork(512)),
        _averaged(1536, 256),
    )


def build(*, batch: int, image_size: int, classes: int, blocks: tuple[int, int, int]) -> Example:
    stages = {
        "stem": _stem(),
        "stage_a": nn.Sequential(*(_block_a() for _ in range(blocks[0]))),
        "reduction_a": _reduction_a(),
        "stage_b": nn.Sequential(*(_block_b() for _ in range(blocks[1]))),
        "reduction_b": _reduction_b(),
        "stage_c": nn.Sequential(*(_block_c() for _ in range(blocks[2]))),
    }
    return classifier_example(stages, 1536, classes=classes, batch=batch, image_size=image_size)
