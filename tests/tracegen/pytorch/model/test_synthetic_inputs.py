"""Inputs whose values the exporter makes up or repeats."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from itercast_tracegen.options import InputSpec
from tracegen.pytorch.helpers import Model, flops, kernels, trace

IDS = {"input0": InputSpec((64,), "int64")}
FLOATS = {"input0": InputSpec((64, 4))}


def looking_up(choose):
    return Model(lambda m, ids: m.table(choose(ids)), table=nn.Embedding(10_000, 4))


def rows(result, name):
    return kernels(result, name, "forward")[0].output_shapes[0][0]


@pytest.mark.parametrize("measure", [None, "cpu"])
def test_made_up_ids_differ_and_say_what_they_decided(measure):
    result = trace(looking_up(lambda ids: ids.unique()), None, inputs=IDS, measure=measure)
    # 64 draws from 10,000 rows have 0.2 collisions on average.
    assert rows(result, "embedding") > 60
    (warning,) = result.warnings
    assert "made-up values of the input input0 decided a shape" in warning
    assert " at test_synthetic_inputs.py:" in warning


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m.a(x[x[:, 0] > 0]),
        lambda m, x: m.a(m.a(x)[x[:, 0] > 0]),
        lambda m, x: m.a(x[(x[:, 0] > 0).nonzero()[:, 0]]),
        lambda m, x: m.a(x[: int((x[:, 0] > 0).sum())]),
        lambda m, x: m.a(x[: sum(value > 0 for value in x[:, 0].tolist())]),
        lambda m, x: m.a(x[m.a(x).argmax(1) < 2]),
    ],
)
def test_made_up_rows_do_not_all_go_one_way(run):
    module = Model(run, a=nn.Linear(4, 4, bias=False))
    module.a.weight.data = torch.eye(4)
    result = trace(module, None, inputs=FLOATS)
    # Half of 64, within four standard deviations.
    assert 16 <= kernels(result, "mm", "forward")[-1].output_shapes[0][0] <= 48
    assert "made-up values of the input input0" in result.warnings[-1]


def test_values_that_decide_nothing_are_no_warning():
    def run(model, ids):
        assert len(torch.arange(4).unique()) == 4
        return F.cross_entropy(model.head(model.table(ids)[ids]), ids)

    module = Model(run, table=nn.Embedding(99, 8), head=nn.Linear(8, 3))
    assert trace(module, None, inputs=IDS, measure="cpu").warnings == ()


def test_integers_that_the_model_rejects_become_zeros():
    module = Model(lambda m, ids: m.a(F.one_hot(ids, 2).float()), a=nn.Linear(2, 50))
    assert flops(trace(module, None, inputs=IDS), "forward") == 2 * 64 * 2 * 50


def test_repeated_examples_mislead_only_unique():
    ids = torch.arange(8)
    (warning,) = trace(looking_up(torch.unique), ids, batch=64).warnings
    assert "repeated values of the input input0" in warning
    assert trace(looking_up(torch.unique), ids, batch=4).warnings == ()
    assert trace(looking_up(lambda ids: ids[ids > 3]), ids, batch=64).warnings == ()


def test_a_huge_input_takes_no_memory():
    result = trace(
        nn.Linear(2**20, 1, device="meta"), None, inputs={"input": InputSpec((2**20,) * 2)}
    )
    assert flops(result, "forward") == 2 * 2**40
