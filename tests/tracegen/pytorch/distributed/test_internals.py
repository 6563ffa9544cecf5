"""What the exporter assumes about private parts of torch.distributed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode

from itercast_tracegen.pytorch import internals as torch_internals
from itercast_tracegen.pytorch.cost_rules.kinds import STREAMING_KINDS
from itercast_tracegen.pytorch.distributed import internals, operators
from itercast_tracegen.pytorch.distributed.world import fake_world
from tracegen.pytorch.distributed import models


def schema(name):
    namespace, operator = name.split("::")
    return getattr(getattr(torch.ops, namespace), operator).default._schema


@pytest.mark.parametrize("name", [*operators.WITH_HANDLE, *operators.FUNCTIONAL])
def test_the_signatures_are_torchs(name):
    signature = (operators.WITH_HANDLE | operators.FUNCTIONAL)[name]
    arguments = [argument.name for argument in schema(name).arguments]
    group = "process_group" if name in operators.WITH_HANDLE else "group_name"
    assert {signature.reads, signature.writes, group} - {""} <= set(arguments)
    assert len(schema(name).returns) == 1 + signature.returns_written
    if name in ("c10d::send", "c10d::recv_"):
        assert arguments[2:] in (["dst", "tag"], ["src", "tag"])


def test_fsdps_operators():
    assert all(schema(name).is_mutable for name in STREAMING_KINDS if "::" in name)
    arguments = [argument.name for argument in schema("fsdp::all_gather_copy_in").arguments]
    assert arguments[:2] + arguments[3:] == [
        *("all_gather_inputs", "all_gather_output", "all_gather_input_numel", "rank")
    ]


def test_groups_are_fake_and_known_by_their_ranks():
    with fake_world(2, 4):
        first, second = (dist.new_group([0, 2], backend="gloo") for _ in range(2))
        assert dist.get_backend(first) == "nccl"
        found = [internals.communicator_of(g) for g in (first, second.group_name, second.boxed())]
    assert [(each.members, each.twin) for each in found] == [((0, 2), 0), ((0, 2), 1), ((0, 2), 1)]


def test_a_boxed_handle_comes_back_as_the_same_object():
    handle = internals.FakeWork()
    assert dist.Work.unbox(internals.boxed(handle)) is handle


def test_dtensor_shows_only_local_operators_and_forgets_other_ranks():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(map(torch_internals.is_distributed, types)):
                return NotImplemented
            seen.append((func, args[0].shape))
            return func(*args, **(kwargs or {}))

    for rank in (0, 1):
        with fake_world(rank, 2):
            local, seen = torch.ones(3, 5), []
            whole = DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)])
            with Log():
                result = whole.exp()
            assert seen == [(torch.ops.aten.exp.default, (3, 5))]
            assert list(result.device_mesh.get_coordinate()) == [rank]
            assert torch_internals.local_part(whole).data_ptr() == local.data_ptr()
            assert torch_internals.local_part(internals.pending(local)) is local


def test_a_fake_mode_shows():
    with torch._subclasses.FakeTensorMode():
        assert torch_internals.is_inferring_shapes()
    assert not torch_internals.is_inferring_shapes()


def test_fsdps_state():
    with fake_world(0, 2):
        model, _ = models.fsdp()
        internals.start_fsdp(model)
        assert set(internals.fsdp_parameters(model)) == set(model.parameters())
        assert [mesh.size() for mesh in internals.fsdp_meshes(model)] == [2] * (1 + models.LAYERS)


def test_a_parameters_hooks_are_found():
    layer = nn.Linear(2, 2)
    layer.weight.register_hook(abs_hook := lambda gradient: gradient.abs())
    layer.weight.register_post_accumulate_grad_hook(later := lambda _: None)
    assert internals.gradient_hooks(layer.weight) == ([abs_hook], [later])
