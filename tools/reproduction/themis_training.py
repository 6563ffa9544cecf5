"""The Themis paper's five workloads, end to end on its six systems."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from statistics import fmean
from typing import Any, NamedTuple

from msgspec.structs import replace

import itercast
from itercast_schemas.layout import EXPERT_PARALLEL, Group
from itercast_schemas.nodes import Collective, CollectiveKind, Node
from reproduction.page import speedup_cell, table
from reproduction.published import THEMIS_TRAINING, Speedup
from reproduction.retimed_traces import scaled, with_nodes
from reproduction.themis_all_reduce import CHUNKS, SYSTEMS, summary

WORKLOADS: dict[str, dict[str, Any]] = {
    "ResNet-50": {"model": "resnet50", "batch": 32},
    "ResNet-152": {"model": "resnet152", "batch": 32},
    "GNMT": {"model": "gnmt", "batch": 128},
    "DLRM": {"model": "dlrm", "batch": 512, "world_size": 1024},
    "Transformer-1T": {"model": "transformer-1t", "batch": 16, "parallel": {"tp": 128}, "zero": 2},
}
COMPUTE_SPEEDS = (1, 4, 16, 64)
_FUSION = "single"
# The paper is taken to assume peak rates, so this does not follow the preset `a100-sxm`.
_ROOFLINE = {
    "name": "an A100",
    "matrix_flops": {"fp16": "312 TFLOP/s", "fp32": "19.5 TFLOP/s"},
    "vector_flops": "19.5 TFLOP/s",
    "memory_bandwidth": "2039 GB/s",
    "memory": "80 GiB",
}
_MATRIX_ONLY = _ROOFLINE | {"vector_flops": "1e9 PFLOP/s", "memory_bandwidth": "1e9 TB/s"}


class Pair(NamedTuple):
    baseline: itercast.Result
    themis: itercast.Result

    @property
    def speedup(self) -> float:
        return self.baseline.iteration_s / self.themis.iteration_s


@cache
def trace_of(workload: str) -> itercast.Trace:
    return itercast.export(**WORKLOADS[workload], dtype="fp16")


def system_of(preset: str, accelerator: Mapping[str, object] = _ROOFLINE) -> itercast.System:
    """The preset's network, with nothing of the preset's accelerator."""
    link = {"name": "none", "topology": "ring", "size": 1, "bandwidth": "1 GB/s", "latency": 0}
    holder = itercast.load_system({"accelerator": accelerator, "dimensions": [link]})
    return dataclasses.replace(itercast.load_system(preset), accelerator=holder.accelerator)


def on_each_system(
    trace: itercast.Trace,
    fusion: str = _FUSION,
    chunks: int | None = CHUNKS,
    load: Callable[[str], itercast.System] = system_of,
) -> list[Pair]:
    options: dict[str, Any] = {"fusion": fusion, "scheduler": Pair._fields, "chunks": chunks}
    return [Pair(*itercast.compare(trace, load(name), **options).results) for name in SYSTEMS]


def speedup_of(pairs: Sequence[Pair]) -> Speedup:
    return summary([pair.speedup for pair in pairs])


@cache
def pairs_of(workload: str, compute_speed: int, /) -> list[Pair]:
    trace = trace_of(workload)
    return on_each_system(trace if compute_speed == 1 else faster(trace, compute_speed))


def faster(trace: itercast.Trace, speed: float) -> itercast.Trace:
    return scaled(trace, system_of(SYSTEMS[0]), forward=1 / speed, rest=1 / speed)


def without_all_to_alls(trace: itercast.Trace) -> itercast.Trace:
    """They go to a group of one rank, where they cost nothing, not even latency."""
    alone = Group("alone", axes=())

    def freed(node: Node) -> Node:
        is_exchange = isinstance(node, Collective) and node.kind is CollectiveKind.ALL_TO_ALL
        return replace(node, group=alone.name) if is_exchange else node

    layout = replace(trace.layout, groups=(*trace.layout.groups, alone))
    return replace(with_nodes(trace, freed), layout=layout)


def tables() -> dict[str, str]:
    return {
        "themis-training": table(
            ["", "itercast", *THEMIS_TRAINING, "Our lowest", "Compute", "All-to-all"],
            map(_training_row, WORKLOADS),
        ),
        "themis-what-if": _what_if_table(),
        "themis-dlrm": _dlrm_table(),
        "themis-warnings": "".join(
            f"- {name}: {warning}\n"
            for name in WORKLOADS
            for warning in pairs_of(name, 1)[0].baseline.warnings
        ),
    }


def _lowest_cell(pairs: Sequence[Pair]) -> str:
    return f"{min(pair.speedup for pair in pairs):.4f}"


def _training_row(workload: str) -> list[str]:
    pairs = pairs_of(workload, 1)
    baselines = [pair.baseline for pair in pairs]
    all_to_all_share = fmean(
        each.exposed_comm_by_parallelism_s.get(EXPERT_PARALLEL, 0) / each.iteration_s
        for each in baselines
    )
    return [
        workload,
        speedup_cell(speedup_of(pairs), digits=3),
        *(speedup_cell(version.get(workload)) for version in THEMIS_TRAINING.values()),
        _lowest_cell(pairs),
        f"{fmean(each.compute_s / each.iteration_s for each in baselines):.0%}",
        f"{all_to_all_share:.0%}",
    ]


def _what_if_table() -> str:
    def changed(**options: Any) -> Callable[[str], list[Pair]]:
        return lambda workload: on_each_system(trace_of(workload), **options)

    def sped_up(speed: int) -> Callable[[str], list[Pair]]:
        return lambda workload: pairs_of(workload, speed)

    cases = {
        "`ddp` buckets": changed(fusion="ddp"),
        "The preset `a100-sxm`": changed(load=itercast.load_system),
        "Matrix FLOPs only": changed(load=partial(system_of, accelerator=_MATRIX_ONLY)),
    } | {f"Compute {n}× as fast": sped_up(n) for n in COMPUTE_SPEEDS[1:]}
    return table(
        ["With", *WORKLOADS],
        (
            [label, *(speedup_cell(speedup_of(run(workload))) for workload in WORKLOADS)]
            for label, run in cases.items()
        ),
    )


def _dlrm_table() -> str:
    trace = trace_of("DLRM")
    free = without_all_to_alls(trace)
    speed = COMPUTE_SPEEDS[-1]
    cases = {
        "The default chunk count": on_each_system(trace, chunks=None),
        "Free all-to-alls": on_each_system(free),
        f"Free all-to-alls, compute {speed}× as fast": on_each_system(faster(free, speed)),
    }
    return table(
        ["DLRM with", "Speed-up", "Lowest"],
        (
            [label, speedup_cell(speedup_of(pairs), digits=3), _lowest_cell(pairs)]
            for label, pairs in cases.items()
        ),
    )
