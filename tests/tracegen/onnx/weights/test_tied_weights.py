"""A matrix that the file stores twice has one gradient, and its clones have one each."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tracegen.onnx.graphs import export, gradients, matrix_flops
from tracegen.onnx.torch_files import UNFOLDED, to_onnx

TABLE = np.arange(400, dtype=np.float32).reshape(100, 4)
TEXT = "g (int64[2] ids) => (y) { h = Gather(table, ids) y = MatMul(h, val_3) }"


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("text", "head"), [(TEXT, TABLE.T), (TEXT.replace("MatMul", "Gemm<transB = 1>"), TABLE)]
)
def test_a_copy_of_a_table_is_the_table(write, text, head, external):
    path = write(text, table=TABLE, val_3=head)
    onnx.save(onnx.load(path), path, save_as_external_data=external, location="data")
    trace = export(path)
    assert (gradients(trace), trace.warnings) == ({"table": 1600}, ())
    assert matrix_flops(trace) == (1600, 3200)


def test_one_different_element_or_equal_zeros_make_two_parameters(write):
    head = TABLE.T.copy()
    head[2, 50] += 1
    for table, other in ((TABLE, head), (TABLE * 0, head * 0)):
        trace = export(write(TEXT, table=table, val_3=other))
        assert (gradients(trace), trace.warnings) == ({"val_3": 1600, "table": 1600}, ())


def test_freezing_either_name_freezes_both(write):
    text = TEXT.replace("y = MatMul(h,", "m = MatMul(h, w) y = MatMul(m,")
    path = write(text, table=TABLE, val_3=TABLE.T, w=(4, 4))
    for name in ("table", "val_3"):
        assert gradients(export(path, freeze=(name,))) == {"w": 64}


def test_a_copy_is_suspected_without_its_contents(write, tmp_path):
    path = write(TEXT, table=TABLE, val_3=TABLE.T)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data")
    (tmp_path / "data").unlink()
    assert "val_3 may be a copy of table" in export(path).warnings[0]


def test_equal_matrices_in_one_role_are_named(write):
    text = "g (float[2, 4] x) => (y) { h = MatMul(x, a) y = MatMul(h, b) }"
    trace = export(write(text, a=TABLE[:4], b=TABLE[:4]))
    assert set(gradients(trace)) == {"a", "b"}
    assert "b and a are equal" in trace.warnings[0]


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(12, 5)

    def forward(self, x):
        return self.encoder(x).relu() @ self.encoder.weight


def language_model(tied):
    model = nn.Sequential(nn.Embedding(30, 12), nn.Tanh(), nn.Linear(12, 30))
    model[2].weight = model[0].weight if tied else copy.deepcopy(model[0].weight)
    return model


def layers(tied):
    first = nn.Linear(12, 12)
    second = nn.Linear(12, 12) if tied else copy.deepcopy(first)
    second.weight = first.weight if tied else second.weight
    return nn.Sequential(first, nn.Tanh(), second)


FEATURES, TOKENS = torch.ones(2, 3, 12), torch.ones(2, 3, dtype=torch.long)
FOLDED = {"dynamo": False}


@pytest.mark.parametrize(
    ("model", "x", "arguments"),
    [
        (Autoencoder(), FEATURES, FOLDED),
        (language_model(tied=True), TOKENS, FOLDED),
        (language_model(tied=False), TOKENS, UNFOLDED["legacy"]),
        (layers(tied=True), FEATURES, FOLDED),
        (layers(tied=False), FEATURES, FOLDED),
        *(
            pytest.param(model, x, {}, marks=pytest.mark.slow)
            for model, x in [
                (Autoencoder(), FEATURES),
                (language_model(tied=True), TOKENS),
                (layers(tied=True), FEATURES),
            ]
        ),
    ],
)
def test_torchs_files_have_the_gradients_of_their_models(tmp_path, model, x, arguments):
    trace = export(to_onnx(model, (x,), tmp_path, **arguments))
    assert sorted(gradients(trace).values()) == sorted(4 * p.numel() for p in model.parameters())


def test_a_scaled_copy_of_the_table_is_tied(tmp_path):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(100, 8)

        def forward(self, tokens):
            return self.table(tokens) @ (self.table.weight * 0.125).T

    path = to_onnx(Scaled(), (torch.zeros(2, 4, dtype=torch.int64),), tmp_path, dynamo=False)
    assert gradients(export(path)) == {"table.weight": 100 * 8 * 4}
