"""Published FSDP runs of today's stacks, as nearly as itercast's options can state them."""

import csv
from pathlib import Path

import itercast

SOURCES = ("torchtitan", "llm-foundry", "fms-fsdp")
_ROWS_EACH = 5
_NOT_MODELLED = ("compile", "matmul_dtype", "parallel")
_CHECKPOINTING = {"none": None, "full": "full", "ops": "selective"}


def rows(path: Path) -> list[dict[str, str]]:
    """A few of the eager bf16 runs, evenly spread over the file."""
    with path.open(encoding="utf-8") as file:
        plain = [
            row
            for row in csv.DictReader(file)
            if row["checkpointing"] in _CHECKPOINTING and not any(map(row.get, _NOT_MODELLED))
        ]
    return plain[:: -(-len(plain) // _ROWS_EACH)]


def error(row: dict[str, str]) -> float:
    counts = ("batch", "global_batch", "seq_len", "zero", "shard_size")
    trace = itercast.export(
        row["model"],
        config={key: int(value) for key, value in _pairs(row, "config").items()},
        **{name: int(row[name]) for name in counts if row.get(name)},
        **{name: row[name] for name in ("dtype", "grad_dtype", "optimizer")},
        checkpointing=_CHECKPOINTING[row["checkpointing"]],
    )
    overrides = {path: value for path, value in _pairs(row, "set").items() if "power" not in path}
    result = itercast.simulate(trace, row["system"], ranks=int(row["ranks"]), overrides=overrides)
    return result.iteration_s / float(row["iteration_s"]) - 1


def _pairs(row: dict[str, str], column: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in row.get(column, "").split(";") if pair)
