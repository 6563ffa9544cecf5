"""A model that looks for a GPU is traced as the model that assumes one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import itercast
from tracegen.pytorch.helpers import Model, kernels


def example(run=lambda m, x: m.a(x)):
    return Model(run, a=nn.Linear(8, 8)), torch.ones(4, 8)


def product_dtype(factory):
    trace = itercast.export(factory)
    assert trace.warnings == ()
    return kernels(trace, "addmm")[0].cost.dtype


def test_tf32_behind_the_question_is_on():
    def factory():
        if torch.cuda.is_available():
            torch.backends.cuda.matmul.allow_tf32 = True
        return example()

    assert product_dtype(factory) == "tf32"
    assert product_dtype(example) == "fp32"


@pytest.mark.parametrize("asks", [lambda x: torch.cuda.is_available(), lambda x: x.is_cuda])
def test_autocast_behind_the_question_is_on(asks):
    def run(m, x):
        with torch.autocast("cuda", torch.bfloat16, enabled=asks(x)):
            return m.a(x)

    assert product_dtype(lambda: example(run)) == "bf16"


@pytest.mark.parametrize("device", ["cuda", 0, torch.device("cuda:0")])
def test_moving_to_the_gpu_changes_nothing(device):
    def factory():
        return example()[0].to(device).cuda(), torch.ones(4, 8, device=device).to(device)

    assert itercast.export(factory).graphs == itercast.export(example).graphs


def test_a_rank_may_use_its_gpu():
    def factory():
        model, x = example()
        if dist.is_initialized():
            print(torch.cuda.get_device_name(), torch.cuda.current_device())
            torch.cuda.synchronize()
            rank = dist.get_rank()
            model = nn.parallel.DistributedDataParallel(model.to(rank), device_ids=[rank])
        return model, x

    plain = itercast.export(example).graphs
    assert itercast.export(factory).graphs == itercast.export(factory, world_size=2).graphs == plain


def test_gpu_code_that_cannot_be_traced_is_named():
    trace = itercast.export(*example(lambda m, x: 1 / 0 if x.is_cuda else m.a(x)))
    assert "cannot be traced at test_fake_cuda.py" in trace.warnings[0]
    assert not torch.ones(1).is_cuda
