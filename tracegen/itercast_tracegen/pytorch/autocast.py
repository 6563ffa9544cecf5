"""CUDA's autocast, for tensors that are on the CPU. Its rules are those of ATen/autocast_mode.h."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from itercast_tracegen.options import ExportOptions
from itercast_tracegen.pytorch import internals
from itercast_tracegen.pytorch.internals import Op
from itercast_tracegen.pytorch.operators import Call, info_of, names

IN_16_BITS = names("""
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention
""")
IN_FP32 = names("""
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus
    layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
""")
WITH_FP32_RESULT = names("""
    prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum norm
""")
IN_WIDEST_TYPE = names("""
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
""")
_SWITCHED_OFF = (
    "The torch.autocast around this export is off, and the trace has none. Without a GPU, torch "
    "switches a CUDA block off and keeps no sign of it. If you train under it, pass autocast=True."
)
_TWO_TYPES = (
    "dtype={0!r} casts the whole model, in the place of the torch.autocast around this export. "
    "For {0} products with the weights as they are, pass autocast=True as well."
)


def with_enclosing_autocast(options: ExportOptions) -> tuple[ExportOptions, list[str]]:
    """The options that the caller's own `torch.autocast` block amounts to, and warnings."""
    device = next(filter(torch.is_autocast_enabled, ("cuda", "cpu")), None)
    if device is None:
        depth = torch.autocast_increment_nesting() - 1
        torch.autocast_decrement_nesting()
        is_lost = depth and not options.autocast and not torch.cuda.is_available()
        return options, [_SWITCHED_OFF] if is_lost else []
    if options.dtype in ("fp16", "bf16"):
        return options, [] if options.autocast else [_TWO_TYPES.format(options.dtype)]
    is_fp16 = torch.get_autocast_dtype(device) is torch.float16
    return replace(options, autocast=True, dtype="fp16" if is_fp16 else options.dtype), []


@contextmanager
def cuda_autocast_on_cpu() -> Iterator[None]:
    """The CPU stands for the GPU: the two have one autocast state, and CUDA's rules."""
    rules = _CudaRules()
    on_cuda, on_cpu = map(internals.autocast_operators, ("cuda", "cpu"))
    kernels: dict[Op, Callable[..., Any]] = {op: partial(rules.run, op) for op in on_cuda}
    for op in on_cpu:
        if op.namespace != "aten":
            # An extension's rule for CUDA may be compiled, and then passes over CPU tensors.
            kernels.pop(op, None)
        elif op not in on_cuda:
            kernels[op] = torch.library.fallthrough_kernel
    with ExitStack() as stack:
        stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
        for name in ("set_autocast_enabled", "set_autocast_dtype"):
            stack.enter_context(patch.object(torch, name, partial(_set_both, getattr(torch, name))))
        for module, name in internals.CAST_HELPERS:
            stack.enter_context(patch.object(module, name, partial(_on_cpu, getattr(module, name))))
        stack.enter_context(patch.object(torch, "clear_autocast_cache", rules.forget_weights))
        stack.enter_context(internals.overriding(kernels, ("AutocastCPU",)))
        stack.callback(rules.forget_weights)
        yield


def _set_both(setter: Callable[[str, Any], None], *args: Any) -> None:
    """Without a device, torch means CUDA."""
    *device, value = args
    for each in ("cpu", "cuda") if device in ([], ["cpu"], ["cuda"]) else device:
        setter(each, value)


def _on_cpu(cast: Callable[..., Any], value: Any, _device_type: str, dtype: torch.dtype) -> Any:
    return cast(value, "cpu", dtype)


class _CudaRules:
    def __init__(self) -> None:
        self._weights: dict[Tensor, Tensor] = {}
        """The 16-bit copy of each weight, which all of its uses share."""

    def forget_weights(self) -> None:
        self._weights.clear()

    def run(self, op: Op, *args: Any, **kwargs: Any) -> Any:
        name, narrow = info_of(op).name, torch.get_autocast_dtype("cpu")
        with internals.without_cpu_autocast():
            if name in WITH_FP32_RESULT:
                return _with_fp32_result(Call(op, args, kwargs))
            if name in IN_WIDEST_TYPE:
                is_wide = any(t.dtype is torch.float32 for t in Call(op, args, kwargs).inputs)
                return op(*self._cast(args, torch.float32 if is_wide else narrow), **kwargs)
            if name in IN_FP32 or name in IN_16_BITS:
                return op(*self._cast(args, torch.float32 if name in IN_FP32 else narrow), **kwargs)
            # The rule of a custom operator, or the refusal of `binary_cross_entropy`.
            return internals.run_cuda_autocast(op, *args, **kwargs)

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, tuple):
            # torch casts the last argument first, and that decides the order of the gradients.
            return [self._cast(part, dtype) for part in reversed(value)][::-1]
        if isinstance(value, list):
            return [self._cast(part, dtype) for part in value]
        if not _is_eligible(value) or value.dtype is dtype:
            return value
        if not internals.is_cacheable_cast(value):
            return value.to(dtype)
        if value not in self._weights:
            self._weights[value] = value.to(dtype)
        return self._weights[value]


def _with_fp32_result(call: Call) -> Any:
    if not _is_eligible(call.args[0]) or call["dtype"] is not None:
        return call.run()
    if call.info.name == "norm":
        # These overloads take no type, and their twins have no defaults.
        order, dims = call["p"], call["dim"] or []
        arguments = call.args[0], 2 if order is None else order, dims, bool(call["keepdim"])
        return torch.ops.aten.norm.ScalarOpt_dim_dtype(*arguments, dtype=torch.float32)
    return call.op(*call.args, **call.kwargs | {"dtype": torch.float32})


def _is_eligible(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and value.dtype is not torch.float64
