"""Autocast follows CUDA's rules. torch's own kernels for them run on fake CUDA tensors."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import itercast
from itercast_schemas.nodes import Phase
from itercast_tracegen.pytorch import autocast, internals
from itercast_tracegen.pytorch.process_state import isolated
from tracegen.pytorch.helpers import Model, gradients, kernels, trace

X = torch.ones(2, 4)
NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="torch keeps the block with a GPU")
# Each takes a 4 x 4 matrix in 16 bits, and one in fp32.
OPERATIONS = {
    "softmax": lambda h, _: h.softmax(-1),
    "softmax with a type": lambda h, _: h.softmax(-1, dtype=h.dtype),
    "sum": lambda h, _: h.sum(),
    "sum with a type": lambda h, _: h.sum(0, dtype=h.dtype),
    "sum of integers": lambda h, _: (h > 0).sum(),
    "mean": lambda h, _: h.mean(),
    "cumsum": lambda h, _: h.cumsum(0),
    "norm": lambda h, _: h.norm(),
    "old norm": lambda h, _: torch.ops.aten.norm(h),
    "old norm of rows": lambda h, _: torch.ops.aten.norm(h, 1, [1]),
    "pow": lambda h, _: h**2,
    "exp in fp64": lambda h, _: h.double().exp(),
    "layer_norm": lambda h, _: F.layer_norm(h, (4,)),
    "group_norm": lambda h, _: F.group_norm(h, 2),
    "upsample": lambda h, _: F.interpolate(h.view(1, 1, 4, 4), scale_factor=2),
    "reflection": lambda h, _: F.pad(h, (1, 1), "reflect"),
    "pool": lambda h, _: F.avg_pool3d(h.view(1, 1, 4, 4), 1),
    "trace": lambda h, _: h.trace(),
    "einsum": lambda _, w: torch.einsum("ij,ij->ij", w, w),
    "mv": lambda _, w: w.mv(w.select(0, 0)),
    "multi_dot": lambda h, w: torch.linalg.multi_dot([w, h, w]),
    "addcmul": lambda h, _: h.addcmul(h, h),
    "scatter_add": lambda h, w: w.scatter_add(0, torch.zeros_like(h, dtype=torch.int64), h),
    "cat": lambda h, w: torch.cat([h, w]),
}


def forward_types(result, name):
    return [node.cost.dtype for node in kernels(result, name, Phase.FORWARD)]


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", OPERATIONS)
def test_results_have_the_types_that_cuda_gives(name, narrow):
    def run(device):
        with torch.autocast("cuda", narrow):
            wide = torch.empty(4, 4, device=device)
            result = OPERATIONS[name](torch.empty(4, 4, device=device, dtype=narrow), wide)
        return result.dtype, result.shape

    with isolated():
        with FakeTensorMode():
            expected = run("cuda")
        with FakeTensorMode(), autocast.cuda_autocast_on_cpu():
            assert run("cpu") == expected


@pytest.mark.parametrize(
    ("macro", "listed"),
    [
        ("LOWER_PRECISION_FP", autocast.IN_16_BITS),
        ("FP32", autocast.IN_FP32),
        ("FP32_SET_OPT_DTYPE", autocast.WITH_FP32_RESULT - {"norm"}),
        ("PROMOTE", autocast.IN_WIDEST_TYPE),
    ],
)
def test_the_lists_are_those_of_torchs_header(macro, listed):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    body = header.partition(f"#define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0]
    assert set(re.findall(r" _\((\w+)", body)) == listed


def test_a_normalization_keeps_fp32_activations_for_backward():
    result = trace(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()), X, autocast=True)
    assert forward_types(result, "addmm") == ["bf16"]
    assert forward_types(result, "native_layer_norm") == ["fp32"]
    assert kernels(result, "gelu_backward")[0].cost.dtype == "fp32"
    assert result.warnings == ()


def test_a_weight_is_cast_once_however_often_it_is_used():
    def unroll(m, x):
        for _ in range(5):
            x = m.cell(x)
        return x

    result = trace(Model(unroll, cell=nn.RNNCell(4, 4, bias=False)), X, autocast=True)
    casts = kernels(result, "_to_copy", Phase.FORWARD)
    assert [node.input_shapes for node in casts].count(((4, 4),)) == 2


def test_gradients_come_in_the_order_of_torchs_own_casts():
    module, ready = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []
    result = trace(module, X, autocast=True)
    for name, parameter in module.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: ready.append(name))
    with torch.autocast("cpu"):
        loss = module(X).sum()
    loss.backward()
    assert [node.name for node in gradients(result)] == ready


def test_what_cuda_refuses_is_refused():
    module = Model(lambda m, x: F.binary_cross_entropy(m.a(x).sigmoid(), x), a=nn.Linear(4, 4))
    with pytest.raises(itercast.ExportError, match="unsafe to autocast"):
        trace(module, X, autocast=True)


@pytest.mark.parametrize(
    "decorator",
    [
        "torch.autocast('cuda', torch.bfloat16)",
        "torch.amp.autocast(device_type='cuda', dtype=torch.bfloat16)",
        "torch.cuda.amp.autocast(dtype=torch.bfloat16)",
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_decorator_in_a_factorys_file(tmp_path, decorator):
    (tmp_path / "model.py").write_text(
        f"import torch\nclass Net(torch.nn.Linear):\n    @{decorator}\n"
        "    def forward(self, x):\n        return super().forward(x).exp()\n"
        "def build():\n    return Net(4, 4), torch.ones(2, 4)\n"
    )
    result = itercast.export(f"{tmp_path}/model.py:build")
    assert forward_types(result, "addmm") + forward_types(result, "exp") == ["bf16", "fp32"]


def test_a_block_that_was_made_earlier_switches_it_off():
    in_fp32 = torch.autocast("cuda", enabled=False)(lambda layer, x: layer(x.float()))
    module = Model(lambda m, x: m.a(in_fp32(m.a, m.a(x))), a=nn.Linear(4, 4))
    assert forward_types(trace(module, X, autocast=True), "addmm") == ["bf16", "fp32", "bf16"]


def test_the_model_sees_cudas_state():
    seen = []

    def look(m, x):
        seen.append((torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")))
        return m.a(x)

    trace(Model(look, a=nn.Linear(4, 4)), X, autocast=True)
    assert seen == [(True, torch.bfloat16)]


def test_recomputation_has_the_same_types():
    block = nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1), nn.Linear(4, 4))
    result = trace(nn.Sequential(block), X, autocast=True, checkpointing="full")
    assert [node.cost.dtype for node in kernels(result, "_softmax")] == ["fp32", "fp32"]


class Sine(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, gradient):
        return gradient


@torch.library.custom_op("autocast_tests::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 1


shift.register_fake(torch.empty_like)
shift.register_autograd(lambda _, gradient: gradient)
shift.register_autocast("cuda", torch.float32)


@pytest.mark.parametrize(("own", "name"), [(Sine.apply, "sin"), (shift, "autocast_tests::shift")])
def test_the_rules_of_a_users_own_operators(own, name):
    result = trace(Model(lambda m, x: own(m.a(x)), a=nn.Linear(4, 4)), X, autocast=True)
    assert forward_types(result, name) == ["fp32"]


def test_the_cpus_own_rules_come_back():
    before = internals.autocast_operators("cpu")
    trace(nn.Linear(4, 4), X, autocast=True, dtype="fp16")
    assert internals.autocast_operators("cpu") == before
    with torch.autocast("cpu"):
        assert (X @ X.T).softmax(-1).dtype is torch.bfloat16
        assert not torch.is_autocast_enabled("cuda")


@pytest.mark.parametrize(("narrow", "dtype"), [(torch.bfloat16, None), (torch.float16, "fp16")])
def test_a_block_around_the_export_counts(narrow, dtype):
    module = nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1))
    with torch.autocast("cpu", narrow):
        inside = itercast.export(module, X)
        assert torch.is_autocast_enabled("cpu")
    assert inside == itercast.export(module, X, autocast=True, dtype=dtype)
    assert forward_types(inside, "addmm") == [dtype or "bf16"]


def test_a_dtype_overrules_the_block():
    with torch.autocast("cpu"):
        result = itercast.export(nn.Linear(4, 4), X, dtype="fp16")
    assert {node.gradient.dtype for node in gradients(result)} == {"fp16"}
    assert "pass autocast=True as well" in result.warnings[0]


@NO_GPU
def test_a_block_that_torch_switched_off_is_named():
    with pytest.warns(UserWarning, match="Disabling autocast"), torch.autocast("cuda"):
        lost, told = (itercast.export(nn.Linear(4, 4), X, autocast=on) for on in (False, True))
    assert "pass autocast=True" in lost.warnings[0]
    assert told.warnings == ()
