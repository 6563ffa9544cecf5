"""Scaled dot-product attention, as one fused kernel or as its separate steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from itercast_schemas.nodes import Cost, Shape
from itercast_tracegen import costs
from itercast_tracegen.pytorch import internals
from itercast_tracegen.pytorch.gpu_kernels.fused import FusedKernel
from itercast_tracegen.pytorch.recording.recorder import Recorder
from itercast_tracegen.pytorch.tensors import TensorSpec, dtype_name

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


@dataclass(frozen=True)
class _Settings:
    dropout: float
    causal: bool
    scale: float | None
    grouped: bool


@dataclass
class Attention:
    """Takes the place of `scaled_dot_product_attention`."""

    recorder: Recorder
    eager: bool
    recomputed: bool
    calls: int = 0

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        self.calls += 1
        settings = _Settings(dropout_p, is_causal, scale, enable_gqa)
        attend = (
            partial(_eager, settings) if self.eager else partial(_fused, self.recorder, settings)
        )
        inputs = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
        if self.recomputed and torch.is_grad_enabled():
            output: Tensor = checkpoint(attend, *inputs, use_reentrant=False, early_stop=False)
            return output
        return attend(*inputs)


def _eager(
    settings: _Settings, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    if settings.grouped and key.shape[-3] != query.shape[-3]:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scale = query.shape[-1] ** -0.5 if settings.scale is None else settings.scale
    scores = (query * scale) @ key.mT
    if settings.causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if mask is not None and mask.dtype is torch.bool:
        scores = torch.where(mask, scores, torch.finfo(scores.dtype).min)
    elif mask is not None:
        scores = scores + mask
    return F.dropout(scores.softmax(-1).to(value.dtype), settings.dropout) @ value


def _fused(recorder: Recorder, settings: _Settings, *inputs: Tensor) -> Tensor:
    query, key, value = inputs[:3]
    batch = _checked_batch_shape(settings, *inputs)
    queries, key_size = query.shape[-2:]
    keys, value_size = value.shape[-2:]
    sizes = (math.prod(batch), queries, keys, key_size, value_size)
    cost = partial(costs.attention, *sizes, dtype_name(key.dtype), causal=settings.causal)

    def backward_cost(moved_bytes: int, needed: Sequence[bool]) -> Cost:
        for_query, for_key, for_value, *for_mask = needed
        return costs.attention_backward(
            cost(moved_bytes),
            key_size,
            query=for_query,
            key=for_key,
            value=for_value,
            mask=any(for_mask),
        )

    def native(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Any:
        args = (q, k, v, mask, settings.dropout, settings.causal)
        return internals.run_composite(
            ATTENTION, *args, scale=settings.scale, enable_gqa=settings.grouped
        )

    fused = FusedKernel(
        name="attention",
        native=native,
        outputs=[TensorSpec.dense((*batch, queries, value_size), query.dtype, like=query)],
        # The log of each row's sum, from which the backward kernel rebuilds the probabilities.
        workspace=TensorSpec.dense((*batch, queries), torch.float32),
        keeps_output=True,
        forward_cost=cost,
        backward_cost=backward_cost,
    )
    return fused(recorder, *inputs)[0]


def _checked_batch_shape(
    settings: _Settings, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Shape:
    """The dimensions before the last two. It rejects what the real operator would."""
    found = ", ".join(f"{list(t.shape)} {dtype_name(t.dtype)}" for t in (query, key, value))
    problem = RuntimeError(f"attention's query, key and value do not fit together: {found}")
    if not query.dtype == key.dtype == value.dtype:
        raise problem
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise problem
    shapes = [tuple(tensor.shape[:-2]) for tensor in (query, key, value)]
    if settings.grouped:
        heads = query.shape[-3]
        if any(heads % shape[-1] for shape in shapes):
            raise problem
        shapes = [(*shape[:-1], heads) for shape in shapes]
    batch = tuple(torch.broadcast_shapes(*shapes))
    scores = (*batch, query.shape[-2], key.shape[-2])
    if mask is not None and torch.broadcast_shapes(mask.shape, scores) != scores:
        raise RuntimeError(f"the mask {list(mask.shape)} does not fit the scores {list(scores)}")
    return batch
