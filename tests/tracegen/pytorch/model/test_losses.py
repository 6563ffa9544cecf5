"""Which of a model's outputs the backward pass starts from."""

import pytest
import torch
from torch import nn

from tracegen.pytorch.helpers import Model, gradients, kernels, trace

X = torch.ones(2, 4)


def with_outputs(arrange):
    def run(model, x):
        hidden = model.body(x)
        logits = model.head(hidden)
        return arrange(logits.logsumexp(1).mean(), logits, hidden.square().mean())

    return Model(run, body=nn.Linear(4, 4), head=nn.Linear(4, 9))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda loss, logits, _: (loss, logits),
        lambda loss, logits, _: (logits.view(-1), loss),
        lambda loss, logits, _: {"total": loss, "logits": logits},
    ],
)
def test_a_scalar_among_the_outputs_is_the_loss(arrange):
    result = trace(with_outputs(arrange), X)
    alone = trace(with_outputs(lambda loss, *_: loss), X)
    assert [k.cost for k in kernels(result)] == [k.cost for k in kernels(alone)]
    assert "is taken for the loss" in result.warnings[0]


def test_an_auxiliary_loss_is_not_the_whole_loss():
    result = trace(with_outputs(lambda _, logits, auxiliary: (logits, auxiliary)), X)
    assert {node.layer for node in gradients(result)} == {"body", "head"}
    assert "output 1 trains only part" in result.warnings[0]
