"""FLOPs and bytes of single operators, derived by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from itercast_schemas.errors import ConfigError, ExportError
from itercast_schemas.nodes import CollectiveKind
from tracegen.pytorch.helpers import Model, flops, gradient_sizes, gradients, kernels, trace


def test_linear():
    result = trace(nn.Linear(3, 5), torch.ones(2, 3))
    (product,) = kernels(result, "addmm")
    assert product.cost.gemm == (1, 2, 5, 3)
    assert product.cost.moved_bytes == 4 * (5 + 2 * 3 + 3 * 5 + 2 * 5)
    assert (product.input_shapes, product.output_shapes) == (((5,), (2, 3), (3, 5)), ((2, 5),))
    # The input needs no gradient, so backward has one product.
    assert flops(result, "forward") == flops(result, "backward") == 2 * 2 * 3 * 5


def test_depthwise_convolution_backward_is_twice_its_forward():
    x = torch.ones(2, 16, 8, 8, requires_grad=True)
    result = trace(nn.Conv2d(16, 16, 3, padding=1, groups=16), x)
    assert flops(result, "forward") == 2 * (2 * 16 * 8 * 8) * 9
    assert flops(result, "backward") == 2 * flops(result, "forward")


def test_grouped_transposed_convolution():
    result = trace(nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), torch.ones(1, 4, 5, 5))
    # Each input value is spread over 3 x 3 positions of its group's 3 output channels.
    assert flops(result, "forward") == flops(result, "backward") == 2 * (4 * 25) * 9 * 3


def test_bilinear():
    result = trace(nn.Bilinear(3, 4, 5), (torch.ones(2, 3), torch.ones(2, 4)))
    assert flops(result, "forward") == flops(result, "backward") == 2 * 2 * 3 * 4 * 5


def test_embedding_moves_the_rows_that_it_reads():
    result = trace(nn.Embedding(1000, 8), torch.tensor([1, 2, 3]))
    assert kernels(result, "embedding")[0].cost.moved_bytes == 2 * 3 * 8 * 4 + 3 * 8
    assert gradient_sizes(result) == [("weight", 1000 * 8 * 4)]


def test_embedding_bag_moves_the_rows_that_it_reads():
    result = trace(nn.EmbeddingBag(1000, 8), torch.ones(2, 3, dtype=torch.int64))
    rows, indices, offsets, output = 6 * 8 * 4, 6 * 8, 2 * 8, 2 * 8 * 4
    assert (
        kernels(result, "_embedding_bag")[0].cost.moved_bytes == rows + indices + offsets + output
    )


def test_an_index_outside_the_table_fails_as_it_would_for_real():
    with pytest.raises(ExportError, match="index 10 is outside an embedding table of 10 rows"):
        trace(nn.Embedding(10, 8), torch.tensor([10]))


@pytest.mark.parametrize("measure", [None, "cpu"])
@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: nn.Embedding(1000, 8, sparse=True), 6),
        (lambda: nn.Embedding(1000, 8, sparse=True, padding_idx=0), 4),
        (lambda: nn.EmbeddingBag(1000, 8, sparse=True), 6),
        (lambda: Model(lambda m, x: m.e(x) + m.e(x + 9), e=nn.Embedding(99, 8, sparse=True)), 12),
    ],
)
def test_sparse_gradients_hold_rows_and_indices(make, rows, measure):
    result = trace(make(), torch.tensor([[0, 1, 2], [0, 4, 5]]), measure=measure, optimizer="sgd")
    (gradient,) = gradients(result)
    assert (gradient.kind, gradient.gradient.sparse) == (CollectiveKind.ALL_GATHER, True)
    assert gradient.size_bytes == rows * (8 * 4 + 8)
    assert result.warnings == ()


@pytest.mark.parametrize("optimizer", [None, "adamw-mixed"])
def test_adamw_with_a_sparse_gradient_is_a_warning(optimizer):
    module, ids = nn.Embedding(50, 8, sparse=True), torch.tensor([1, 2])
    (warning,) = trace(module, ids, optimizer=optimizer).warnings
    assert "AdamW refuses sparse gradients, as of weight" in warning
    module(ids).sum().backward()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        torch.optim.AdamW(module.parameters()).step()


def test_a_sparse_table_tied_to_a_dense_head_has_a_dense_gradient():
    module = Model(lambda m, x: m.e(x) @ m.e.weight.T, e=nn.Embedding(50, 8, sparse=True))
    result = trace(module, torch.tensor([1, 2]))
    assert gradient_sizes(result) == [("e.weight", 50 * 8 * 4)]
    assert result.warnings == ()


def grouped_query_attention():
    def run(model, x):
        query = model.q(x).view(2, 16, 4, 8).transpose(1, 2)
        key, value = model.kv(x).view(2, 16, 4, 8).transpose(1, 2).chunk(2, 1)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    return Model(run, q=nn.Linear(32, 32), kv=nn.Linear(32, 32)), torch.ones(2, 16, 32)


ATTENTION_FLOPS = 2 * (2 * 4) * 16 * 16 * (8 + 8)


def test_fused_attention_never_stores_its_scores():
    result = trace(*grouped_query_attention())
    (forward,), (backward,) = kernels(result, "attention"), kernels(result, "attention_backward")
    assert (forward.cost.flops, backward.cost.flops) == (ATTENTION_FLOPS, 2 * ATTENTION_FLOPS)
    assert forward.cost.causal
    query, row_sums = 2 * 4 * 16 * 8, 2 * 4 * 16
    assert forward.cost.moved_bytes == 4 * (query + 2 * query // 2 + query + row_sums)


def test_eager_attention_has_the_same_flops_and_stores_its_scores():
    eager = trace(*grouped_query_attention(), attention="eager")
    assert flops(eager, layer="") == 3 * ATTENTION_FLOPS
    assert kernels(eager, "_softmax")[0].output_shapes == ((2, 4, 16, 16),)


@pytest.mark.parametrize("attention", ["fused", "eager"])
def test_selective_checkpointing_recomputes_only_attention(attention):
    result = trace(*grouped_query_attention(), attention=attention, checkpointing="selective")
    assert flops(result, "recompute") == ATTENTION_FLOPS


def test_attention_options_without_attention():
    assert "changed nothing" in trace(nn.Linear(2, 2), torch.ones(2), attention="eager").warnings[0]
    with pytest.raises(ConfigError, match="never calls"):
        trace(nn.Linear(2, 2), torch.ones(2), checkpointing="selective")


def test_attention_rejects_operands_that_do_not_fit():
    module = Model(lambda m, x: F.scaled_dot_product_attention(m.q(x), x, x), q=nn.Linear(4, 6))
    with pytest.raises(ExportError, match="do not fit"):
        trace(module, torch.ones(1, 3, 4))


def test_grouped_experts_in_fp32():
    def run(model, x):
        ends = model.gate(x).argmax(1).sort().values[:4].int()
        return F.grouped_mm(x, model.experts, offs=ends)

    module = Model(run, gate=nn.Linear(6, 4), experts=nn.Parameter(torch.ones(4, 6, 10)))
    result = trace(module, torch.ones(9, 6, requires_grad=True))
    assert [k.cost.flops for k in kernels(result, "_grouped_mm")] == [2 * 9 * 6 * 10] * 3
    assert gradient_sizes(result) == [("experts", 4 * 6 * 10 * 4)]


def test_an_update_in_place_moves_only_the_rows_that_it_addresses():
    module = Model(
        lambda m, x: torch.zeros(500, 4).index_add_(0, torch.arange(2), m.a(x)), a=nn.Linear(4, 4)
    )
    (update,) = kernels(trace(module, torch.ones(2, 4)), "index_add_")
    assert update.cost.moved_bytes == 3 * (2 * 4 * 4) + 2 * 8


def test_common_layers_all_have_rules():
    module = nn.Sequential(
        *(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.PReLU()),
        *(nn.InstanceNorm2d(4), nn.Upsample(scale_factor=2, mode="bilinear"), nn.MaxPool2d(2)),
        *(nn.Hardswish(), nn.Hardsigmoid(), nn.SiLU(True), nn.Mish(), nn.ELU(), nn.LeakyReLU()),
        *(nn.ReLU6(), nn.Softplus(), nn.LogSigmoid(), nn.SELU(), nn.CELU(), nn.Dropout2d()),
        *(nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(3), nn.PixelShuffle(2), nn.Unfold(2), nn.GLU(1)),
        *(
            nn.Threshold(0, 0),
            nn.LogSoftmax(1),
            nn.utils.parametrizations.weight_norm(nn.Linear(25, 2)),
        ),
    )
    assert trace(module, torch.ones(2, 4, 8, 8), loss="mse").warnings == ()


def test_a_product_of_mixed_types_fails_as_it_would_for_real():
    with pytest.raises(ExportError, match=r"mixes torch.float16 and torch.float32"):
        trace(nn.Linear(4, 4).half(), torch.ones(2, 4))


def test_complex_weights():
    module = nn.Linear(4, 4, bias=False, dtype=torch.complex64)
    assert gradient_sizes(trace(module, torch.ones(2, 4).cfloat())) == [("weight", 16 * 8)]


def test_ctc_loss_has_the_shapes_of_a_real_run():
    def run(model, x):
        labels, lengths = torch.ones(2, 3, dtype=torch.int64), torch.tensor([[9, 8], [3, 2]])
        return F.ctc_loss(model.a(x).log_softmax(-1), labels, *lengths)

    module, x = Model(run, a=nn.Linear(4, 5)), torch.ones(9, 2, 4)
    weightless, real = trace(module, x), trace(module, x, measure="cpu")
    assert [k.output_shapes for k in kernels(weightless)] == [
        k.output_shapes for k in kernels(real)
    ]
    assert weightless.warnings == ()


def test_higher_order_operators_are_refused():
    def run(model, x):
        return torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (model.a(x),))

    with pytest.raises(ExportError, match="higher-order operator cond cannot be traced"):
        trace(Model(run, a=nn.Linear(4, 4)), torch.ones(2, 4))
