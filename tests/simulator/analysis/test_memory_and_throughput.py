import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import itercast
from small_traces import dimension, gradient, layout, system, talk, trace, work

ONE = system(dimension(1), accelerator="a100-sxm")


def mlp():
    layers = (layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.GELU()))
    return nn.Sequential(*layers), torch.randn(256, 256)


def convolutions():
    layers = (
        layer
        for _ in range(16)
        for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
    )
    return nn.Sequential(*layers), torch.randn(4, 16, 32, 32)


def transformer():
    layers = (nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(3))
    return nn.Sequential(*layers), torch.randn(4, 64, 128)


def real_peak_bytes(make, micro_batches):
    """The CPU allocator's peak, from building the model to the end of its second AdamW step."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        module, x = make()
        optimizer = torch.optim.AdamW(module.parameters(), fused=True)
        for _ in range(2):
            for _ in range(micro_batches):
                module(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held_bytes = peak_bytes = 0
    for event in sorted(events, key=lambda each: each.start_ns()):
        held_bytes += event.nbytes()
        peak_bytes = max(peak_bytes, held_bytes)
    return peak_bytes


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("make", [mlp, convolutions, transformer])
def test_peak_memory_is_that_of_a_real_run(make, micro_batches):
    estimate = itercast.simulate(
        itercast.export(make, micro_batches=micro_batches), ONE
    ).peak_memory_bytes
    assert estimate == pytest.approx(real_peak_bytes(make, micro_batches), rel=0.1)


def test_a_model_that_does_not_fit_gets_a_warning():
    made = itercast.export(mlp)
    assert not itercast.simulate(made, ONE).warnings
    (warning,) = itercast.simulate(made, ONE, overrides={"accelerator.memory": "1 MB"}).warnings
    assert "does not fit" in warning


def test_what_a_trace_does_not_tell_is_null():
    result = itercast.simulate(trace([work(0, 1)]), ONE)
    assert (result.peak_memory_bytes, result.samples_per_s, result.mfu) == (None, None, None)


def test_throughput_and_mfu_count_every_replica_and_no_recomputation():
    options = {
        "batch": 2,
        "seq_len": 16,
        "config": {"layers": 2, "hidden": 32, "heads": 2, "vocab": 64},
    }
    made = itercast.export(
        "gpt2", **options, dtype="bf16", checkpointing="full", micro_batches=3, parallel={"pp": 2}
    )
    result = itercast.simulate(made, "dgx-a100", ranks=8)
    samples = 2 * 3 * 4
    assert result.samples_per_s * result.iteration_s == pytest.approx(samples)
    assert result.tokens_per_s == pytest.approx(16 * result.samples_per_s)
    # Megatron's count for a token's forward pass: 24 h^2 + 4 s h a layer, and 2 h V for the head.
    flops = 3 * samples * 16 * (2 * (24 * 32**2 + 4 * 16 * 32) + 2 * 32 * 64)
    assert result.mfu == pytest.approx(flops / (8 * 312e12 * result.iteration_s))


def test_exposed_time_goes_to_what_the_rank_is_waiting_for():
    # The blocking all-reduce runs from 1 to 3 ms, inside the gradient's 0 to 10.
    nodes = [gradient(0, 10), work(1, 1), talk(2, 2, 1, group="tp"), work(3, 4, 1, 2)]
    result = itercast.simulate(
        trace(nodes, layout=layout(tp=2, dp=2)), system(dimension(2), dimension(2))
    )
    assert result.exposed_comm_by_parallelism_s == pytest.approx({"tp": 2e-3, "dp": 3e-3})
