"""What a user can ask of a parallel layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from itercast_schemas.errors import ConfigError, optional_count, unknown_name, whole_number
from itercast_schemas.layout import (
    DATA_PARALLEL,
    EXPERT_PARALLEL,
    PIPELINE_PARALLEL,
    TENSOR_PARALLEL,
)
from itercast_schemas.limits import MAX_MICRO_BATCHES, MAX_RANKS, MAX_TASKS

DEFAULT_PLACEMENT = (TENSOR_PARALLEL, EXPERT_PARALLEL, DATA_PARALLEL, PIPELINE_PARALLEL)


@dataclass(frozen=True, kw_only=True)
class ParallelOptions:
    """None and empty mean that the user did not ask."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    world_size: int | None = None
    zero: int | None = None
    shard_size: int | None = None
    micro_batches: int | None = None
    global_batch: int | None = None
    pipeline: str | None = None
    split: tuple[str, ...] = ()
    placement: tuple[str, ...] = ()
    scatter_gather: bool = False

    def __post_init__(self) -> None:
        for axis in (*self.sizes, *self.placement):
            if axis not in DEFAULT_PLACEMENT:
                raise ConfigError(unknown_name("kind of parallelism", axis, DEFAULT_PLACEMENT))
        sizes = {a: whole_number(f"--parallel {a}", n, MAX_RANKS) for a, n in self.sizes.items()}
        object.__setattr__(self, "sizes", sizes)
        limits = {
            "world_size": MAX_RANKS,
            "zero": 3,
            "shard_size": MAX_RANKS,
            "micro_batches": MAX_MICRO_BATCHES // self.parts_per_stage,
            "global_batch": 2**40,
        }
        for name, most in limits.items():
            count = optional_count("--" + name.replace("_", "-"), getattr(self, name), most)
            object.__setattr__(self, name, count)
        for is_wrong, message in self._conflicts():
            if is_wrong:
                raise ConfigError(message)
        self.check_steps(self.micro_batches or 1)

    def check_steps(self, micro_batches: int) -> None:
        """Before the schedules are listed. Each of their steps is a task at least."""
        steps = 2 * self.stages * self.parts_per_stage * micro_batches
        if steps > MAX_TASKS:
            raise ConfigError(
                f"{self.stages:,} stages with {micro_batches:,} micro-batches would run {steps:,} "
                f"passes, over the limit of {MAX_TASKS:,} tasks. Use fewer of either."
            )

    @property
    def stages(self) -> int:
        return self.sizes.get(PIPELINE_PARALLEL, 1)

    @property
    def schedule(self) -> str:
        return (self.pipeline or "1f1b").partition(":")[0]

    @property
    def parts_per_stage(self) -> int:
        """Parts of the model on each stage."""
        if self.pipeline in (None, "gpipe", "1f1b"):
            return 1
        count = str(self.pipeline).removeprefix("interleaved:")
        if self.schedule != "interleaved" or not count.isdecimal() or int(count) < 2:
            raise ConfigError(
                f"--pipeline takes gpipe, 1f1b or interleaved:V with V > 1, not {self.pipeline!r}."
            )
        return int(count)

    @property
    def senders(self) -> int:
        """The ranks that share each message between stages."""
        return self.sizes.get(TENSOR_PARALLEL, 1) if self.scatter_gather else 1

    @property
    def changes_graph(self) -> bool:
        return bool(self.stages > 1 or self.zero or self.global_batch or self.accumulates)

    @property
    def accumulates(self) -> bool:
        return bool(self.global_batch or (self.micro_batches or 1) > 1)

    def as_options(self) -> dict[str, str]:
        """For a trace's provenance."""
        values = vars(self) | {
            "sizes": None,
            "parallel": ",".join(f"{axis}={size}" for axis, size in sorted(self.sizes.items())),
            "pipeline": self.pipeline or (self.schedule if self.stages > 1 else None),
            "split": ",".join(self.split),
            "placement": ",".join(self.placement),
        }
        return {name: str(value) for name, value in values.items() if value}

    def _conflicts(self) -> list[tuple[bool, str]]:
        cuts = self.stages * self.parts_per_stage - 1
        return [
            (
                bool(self.shard_size and not self.zero),
                "--shard-size needs --zero 1, 2 or 3.",
            ),
            (
                bool(self.micro_batches and self.global_batch),
                "--global-batch sets the micro-batches. Leave --micro-batches out.",
            ),
            (
                self.stages == 1 and bool(self.split or self.parts_per_stage > 1),
                "--split and --pipeline interleaved:V need stages. Add --parallel pp=N.",
            ),
            (
                bool(self.split) and len(self.split) != cuts,
                f"--split names {len(self.split)} layer(s), and {cuts + 1} parts need {cuts}: "
                "the first layer of each part but the first.",
            ),
            (
                self.parts_per_stage > 1
                and not self.global_batch
                and (self.micro_batches or 1) % self.stages != 0,
                f"--pipeline {self.pipeline} needs --micro-batches in a multiple of {self.stages}.",
            ),
            (
                self.scatter_gather and 1 in (self.stages, self.senders),
                "--scatter-gather needs --parallel with both tp and pp.",
            ),
            (
                len(set(self.placement)) != len(self.placement),
                "--placement names a kind of parallelism twice.",
            ),
        ]
