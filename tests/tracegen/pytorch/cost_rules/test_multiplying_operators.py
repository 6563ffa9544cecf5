"""No operator that multiplies is costed at nothing. Each count is worked out beside its call."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn
from torch.utils.flop_counter import register_flop_formula

import itercast
from itercast_schemas.nodes import OperatorKind, Phase
from itercast_simulator.compute.peaks import matrix_peak
from tracegen.pytorch.helpers import Model, flops, kernels, trace

aten = torch.ops.aten
# Each takes a positive definite matrix of 6 x 6.
MATRIX_WORK = {
    # 2 steps of 3 samples, with 2 taps from 3 channels to 6.
    "conv_tbc": (
        lambda a: F.conv_tbc(a.flatten()[:27].view(3, 3, 3), a.view(2, 3, 6), a[0]),
        2 * 2 * 3 * 2 * 3 * 6,
    ),
    "slow convolution": (
        lambda a: aten.slow_conv_dilated2d(a.view(1, 1, 6, 6), a.view(4, 1, 3, 3), [3, 3]),
        2 * 16 * 36,
    ),
    "slow transposed convolution": (
        lambda a: aten.slow_conv_transpose2d(a.view(1, 4, 3, 3), a.view(4, 1, 3, 3), [3, 3]),
        2 * 9 * 36,
    ),
    "attention by its kernel's name": (
        lambda a: aten._scaled_dot_product_flash_attention_for_cpu(*[a.view(1, 2, 3, 6)] * 3)[0],
        2 * 2 * 3 * 3 * (6 + 6),
    ),
    "affine_grid": (lambda a: F.affine_grid(a.view(6, 2, 3), [6, 1, 4, 5], False), 2 * 120 * 3 * 2),
    "sparse @ dense": (lambda a: torch.eye(6).to_sparse() @ a, 2 * 6 * 6),
    "sparse.mm": (lambda a: torch.sparse.mm(torch.eye(6).to_sparse(), a[:, :2]), 2 * 6 * 2),
    "cholesky": (linalg.cholesky, 6**3 / 3),
    "inv": (linalg.inv, 2 * 6**3),
    "det of a batch": (lambda a: linalg.det(a.expand(5, 6, 6)), 5 * 2 * 6**3 / 3),
    "solve": (lambda a: linalg.solve(a, a[:, :2]), 2 * 6**3 / 3 + 2 * 6**2 * 2),
    "solve_triangular": (lambda a: linalg.solve_triangular(a, a[:, :2], upper=True), 6**2 * 2),
    "cholesky_solve": (lambda a: torch.cholesky_solve(a[:, :2], a), 2 * 6**2 * 2),
    "qr": (lambda a: linalg.qr(a[:, :3]).Q, 4 * 6 * 3**2 - 4 * 3**3 / 3),
    "eigh": (lambda a: linalg.eigh(a).eigenvalues, 9 * 6**3),
    "svd": (lambda a: linalg.svdvals(a[:, :3]), 14 * 6 * 3**2 + 8 * 3**3),
    "matrix_exp": (linalg.matrix_exp, 5 * 2 * 6**3),
}
VECTOR_WORK = {
    "_fft_r2c": (lambda a: torch.fft.rfft(a, 8).abs(), 6 * 2.5 * 8 * 3),
    "_fft_c2c": (lambda a: torch.fft.fft2(a * 1j, (4, 8)).abs(), 5 * 32 * 5),
    "_fft_c2r": (lambda a: torch.fft.irfft(a * 1j, 16), 6 * 2.5 * 16 * 4),
    "_cdist_forward": (lambda a: torch.cdist(a, a[:2], p=1), 3 * 6 * 2 * 6),
    "_pdist_forward": (F.pdist, 3 * 15 * 6),
}


def traced(operation):
    weight = nn.Parameter(torch.eye(6) * torch.arange(2, 8) + 0.1)
    result = trace(Model(lambda m: operation(m.a), a=weight), None)
    assert not [node.name for node in kernels(result) if node.cost.kind is OperatorKind.OTHER]
    return result


@pytest.mark.parametrize("name", MATRIX_WORK)
def test_matrix_work(name):
    operation, expected = MATRIX_WORK[name]
    assert flops(traced(operation), Phase.FORWARD) == expected


@pytest.mark.parametrize("name", VECTOR_WORK)
def test_vector_work(name):
    operation, expected = VECTOR_WORK[name]
    assert kernels(traced(operation), name, Phase.FORWARD)[0].cost.flops == expected


def test_a_solvers_time_is_called_a_lower_bound():
    assert "linalg_inv_ex is a lower bound" in traced(linalg.inv).warnings[0]


def own_operator(name, formula=None, **how):
    @torch.library.custom_op(f"cost_tests::{name}", mutates_args=())
    def gram(x: torch.Tensor, *, passes: int = 1) -> torch.Tensor:
        return x @ x.T

    gram.register_fake(lambda x, passes=1: x.new_empty(len(x), len(x)))
    gram.register_autograd(lambda _, gradient: gradient[:, :1].expand(-1, 5))
    if formula:
        register_flop_formula(getattr(torch.ops.cost_tests, name), **how)(formula)
    return Model(lambda m: gram(m.a, passes=7), a=nn.Parameter(torch.ones(3, 5)))


def test_a_registered_formula_gets_shapes_and_keywords():
    module = own_operator("shapes", lambda x, passes, out_shape: passes * out_shape.numel() * x[1])
    result = trace(module, None, dtype="bf16")
    (node,) = kernels(result, "cost_tests::shapes")
    assert (node.cost.kind, node.cost.dtype) == (OperatorKind.MATMUL, "bf16")
    assert (node.cost.flops, node.cost.moved_bytes) == (7 * 9 * 5, 2 * (15 + 9))
    assert result.warnings == ()


def test_a_raw_formula_gets_tensors():
    module = own_operator("raw", lambda x, out_val, **_: x.nbytes * len(out_val), get_raw=True)
    assert flops(trace(module, None), Phase.FORWARD) == 60 * 3


@pytest.mark.parametrize(("name", "count"), [("none", None), ("negative", -1), ("huge", 1e30)])
def test_a_formula_that_gives_no_count_is_refused(name, count):
    with pytest.raises(itercast.ExportError, match=f"formula .* cost_tests::{name} returned"):
        trace(own_operator(name, lambda *_, **__: count), None)


def test_an_operator_without_a_formula_is_named():
    (warning,) = trace(own_operator("unknown"), None).warnings
    assert "No cost rule for cost_tests::unknown (1x)" in warning
    assert "register_flop_formula" in warning


def test_a_complex_product_takes_four_real_ones():
    weight = nn.Parameter(torch.empty(4096, 4096, dtype=torch.complex64, device="meta"))
    (node,) = kernels(trace(Model(lambda m: m.a @ m.a, a=weight), None), "mm", Phase.FORWARD)
    accelerator = itercast.load_system("dgx-a100").accelerator
    assert node.cost.flops / matrix_peak(node.cost, accelerator) == 4 * 2 * 4096**3 / 19.5e12
