"""Writes the benchmarks' Chakra sets, with the configuration files of ASTRA-sim 2."""

import json
import math
import random
import resource
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from itercast_schemas.proto import chakra_pb2
from itercast_schemas.records import framed, read_records
from process_costs import process_cost
from pytorch_nodes import converted_nodes, recorded_nodes

# In ASTRA-sim's units: 200, 100 and 50 GB/s, and ns a hop.
_SWITCHES = {
    "topology": ["Switch"] * 3,
    "bandwidth": [rate * 1e9 / 2**30 for rate in (200, 100, 50)],
    "latency": [350, 350, 850],
}
_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all")


def allow_many_open_files() -> None:
    """ASTRA-sim keeps every rank's file open."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))


def resnet50(folder: Path, rank_file: Path | None) -> None:
    _configure(folder, _SWITCHES | {"npus_count": [16, 8, 8]}, "halvingDoubling", chunks=4)
    with tempfile.TemporaryDirectory() as scratch:
        if rank_file is None:
            options = ["--system", "themis-3d-sw-sw-sw-hetero", "--fusion", "ddp:1MiB"]
            process_cost("convert", "resnet50", "--to", "chakra", "-o", scratch, *options)
            rank_file = Path(scratch, "trace.0.et")
            _drop_groups(rank_file)
        for rank in range(1024):
            shutil.copy(rank_file, folder / f"w.{rank}.et")


def all_reduce(folder: Path) -> None:
    _configure(folder, _SWITCHES | {"npus_count": [16, 16, 16]}, "halvingDoubling", chunks=64)
    for rank in range(4096):
        _write(folder / f"w.{rank}.et", [_all_reduce(_node(0, []), 2**30)])


def chains(sizes: tuple[int, ...], nodes: int, period: int, folder: Path) -> None:
    """No two ranks are alike. Every `period`th node is an all-reduce beside a chain of compute."""
    _on_rings(sizes, folder, lambda rank: _chain(random.Random(rank), nodes, period))


def converted(sizes: tuple[int, ...], nodes: int, period: int, folder: Path) -> None:
    """The same, with nodes as Chakra's converter writes them from a run of PyTorch."""
    _on_rings(sizes, folder, lambda rank: converted_nodes(rank, nodes, period))


def recorded(source: Path, sizes: tuple[int, ...], folder: Path) -> None:
    """The first rank of a recorded set, made into ranks that all differ."""
    nodes = _read(min(source.glob("*.et")))
    _on_rings(sizes, folder, lambda rank: recorded_nodes(rank, nodes))


def _on_rings(
    sizes: tuple[int, ...], folder: Path, nodes_of: Callable[[int], Iterable[chakra_pb2.Node]]
) -> None:
    ring = {"topology": "Ring", "bandwidth": 100, "latency": 700}
    network = {key: [value] * len(sizes) for key, value in ring.items()}
    _configure(folder, network | {"npus_count": list(sizes)}, "ring", chunks=4)
    for rank in range(math.prod(sizes)):
        _write(folder / f"w.{rank}.et", nodes_of(rank))


def _chain(rng: random.Random, nodes: int, period: int) -> Iterator[chakra_pb2.Node]:
    before: list[int] = []
    for number in range(nodes):
        node = _node(number, before)
        if (number + 1) % period:
            node.type, node.duration_micros = chakra_pb2.COMPUTE, rng.randint(20, 200)
            before = [number]
            yield node
        else:
            yield _all_reduce(node, 4 * 2**20)


def _node(number: int, deps: list[int]) -> chakra_pb2.Node:
    node = chakra_pb2.Node(id=number, name=f"node_{number}", data_deps=deps)
    node.attr.add(name="is_cpu_op", bool_val=False)
    return node


def _all_reduce(node: chakra_pb2.Node, size_bytes: int) -> chakra_pb2.Node:
    node.type = chakra_pb2.COLLECTIVE
    node.attr.add(name="comm_type", int64_val=0)
    node.attr.add(name="comm_size", int64_val=size_bytes)
    return node


def _read(path: Path) -> list[chakra_pb2.Node]:
    with path.open("rb") as file:
        return [chakra_pb2.Node.FromString(record) for record in list(read_records(file))[1:]]


def _write(path: Path, nodes: Iterable[chakra_pb2.Node]) -> None:
    with path.open("wb") as file:
        file.write(framed(chakra_pb2.GlobalMetadata(version="0.0.4").SerializeToString()))
        file.writelines(framed(node.SerializeToString()) for node in nodes)


def _drop_groups(path: Path) -> None:
    """Without a name, a collective spans all ranks, and needs no file of groups."""
    nodes = _read(path)
    for node in nodes:
        for attribute in [each for each in node.attr if each.name == "pg_name"]:
            node.attr.remove(attribute)
    _write(path, nodes)


def _configure(folder: Path, network: dict[str, list], algorithm: str, chunks: int) -> None:
    settings = {
        "scheduling-policy": "FIFO",
        "endpoint-delay": 10,
        "active-chunks-per-dimension": 1,
        "preferred-dataset-splits": chunks,
        "collective-optimization": "localBWAware",
        "local-mem-bw": 1600,
    }
    settings |= {
        f"{kind}-implementation": [algorithm] * len(network["topology"]) for kind in _KINDS
    }
    folder.mkdir()
    (folder / "network.yml").write_text(json.dumps(network))
    (folder / "system.json").write_text(json.dumps(settings))
    (folder / "remote_memory.json").write_text('{"memory-type": "NO_MEMORY_EXPANSION"}')
