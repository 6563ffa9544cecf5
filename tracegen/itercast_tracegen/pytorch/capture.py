"""Records one step of a model: weightless where possible, else on real tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import nn

from itercast_schemas.errors import ExportError
from itercast_schemas.layout import Group, Layout
from itercast_schemas.trace import Graph, Provenance, Trace
from itercast_tracegen.optimizers import DEFAULT_OPTIMIZER
from itercast_tracegen.options import ExportOptions, Progress
from itercast_tracegen.pytorch.cost_rules.solvers import solver_warnings
from itercast_tracegen.pytorch.graph import (
    LOCAL,
    GraphAssembler,
    LayoutNames,
    MeasuredTimes,
    coverage_warnings,
)
from itercast_tracegen.pytorch.kernel_times import describe_device, device_named, measure
from itercast_tracegen.pytorch.model.borrowed_module import without_wrappers
from itercast_tracegen.pytorch.model.inputs import Inputs, apply_options
from itercast_tracegen.pytorch.model.losses import resolve_loss
from itercast_tracegen.pytorch.process_state import reseed
from itercast_tracegen.pytorch.provenance import provenance_of
from itercast_tracegen.pytorch.recording.events import Recording
from itercast_tracegen.pytorch.recording.memory_budget import MemoryBudget, OverBudgetError
from itercast_tracegen.pytorch.recording.weightless_mode import ValuesNeededError
from itercast_tracegen.pytorch.step import Step
from itercast_tracegen.pytorch.user_errors import short_location, some_of, source_lines, user_code

if TYPE_CHECKING:
    from itercast_tracegen.pytorch.distributed.rank import DistributedRank

_CPU = torch.device("cpu")
ModelSource: TypeAlias = Callable[[MemoryBudget | None], tuple[nn.Module, Any]]
"""Gives the module and its example inputs; with real weights if it is given a budget."""


@dataclass(frozen=True)
class Capture:
    """One rank's step. It holds no tensor."""

    recording: Recording
    times: MeasuredTimes | None
    options: ExportOptions
    provenance: Provenance
    warnings: tuple[str, ...]

    def graph(self, naming: LayoutNames | None = None) -> Graph:
        optimizer = self.options.optimizer or DEFAULT_OPTIMIZER
        return GraphAssembler(self.recording, self.options.grad_dtype, self.times, naming).run(
            optimizer
        )

    def data_parallel(self) -> Trace:
        layout = Layout()
        if not all(reduction.group for reduction in self.recording.wrapped.values()):
            layout = Layout(groups=(*layout.groups, Group(LOCAL, ())))
        return Trace(
            graphs=(self.graph(),),
            layout=layout,
            provenance=self.provenance,
            warnings=self.warnings,
        )


@dataclass
class StepTracer:
    source: ModelSource
    options: ExportOptions
    name: str
    progress: Progress | None
    rank: "DistributedRank | None" = None

    def __post_init__(self) -> None:
        self._optimizer = self.options.optimizer or DEFAULT_OPTIMIZER
        self._loss = resolve_loss(self.options.loss)
        self._warnings: list[str] = []
        # On a GPU, an index that is out of range ends all further work in the process.
        self._zeros = (self.options.measure or "").startswith("cuda")
        self._drew_integers = False

    def run(self) -> Capture:
        try:
            return self._attempt()
        except ExportError:
            if not self._drew_integers:
                raise
        # Random integers are no valid offsets, for one, and may exceed a limit in the code.
        self._zeros = True
        return self._attempt()

    def _attempt(self) -> Capture:
        if self.options.measure:
            return self._measured(device_named(self.options.measure))
        step = None
        try:
            step = self._step(None)
            return self._capture(step, step.record())
        except ValuesNeededError as needed:
            return self._on_real_tensors(step, needed)

    def _on_real_tensors(self, weightless: Step | None, needed: ValuesNeededError) -> Capture:
        try:
            step = self._real_step(weightless, _CPU)
            recording = step.record(_CPU)
        except OverBudgetError as error:
            raise ExportError(
                f"the model cannot be traced without weights, because {needed}:"
                f"{source_lines(needed)}\nNor can it run here: {error}. Make that line depend on "
                "shapes or inputs only, or export a smaller model or batch."
            ) from needed
        if recording.exchanges():
            raise ExportError(
                f"the model communicates and cannot be traced without weights, because {needed}:"
                f"{source_lines(needed)}\nOne rank alone does not have the values that the others "
                "would send. Make that line depend on shapes or inputs only."
            ) from needed
        self._warnings.append(
            f"Traced on real tensors, because {needed}{short_location(needed)}. "
            "Other weights or inputs may take another path."
        )
        return self._capture(step, recording)

    def _measured(self, device: torch.device) -> Capture:
        try:
            weightless = self._step(None)
        except ValuesNeededError:
            weightless = None
        try:
            step = self._real_step(weightless, device)
            recording, times = measure(step, device, self._optimizer)
        except (OverBudgetError, torch.OutOfMemoryError) as error:
            raise ExportError(
                f"--measure {device}: {error}. Measure a smaller model or batch, or leave it out."
            ) from error
        return self._capture(step, recording, times, describe_device(device))

    def _real_step(self, weightless: Step | None, device: torch.device) -> Step:
        """The weightless model tells whether the real one fits, before any memory is spent."""
        if weightless is not None:
            MemoryBudget.on(device).check(weightless.weight_and_gradient_bytes())
        return self._step(MemoryBudget.on(_CPU))

    def _step(self, budget: MemoryBudget | None) -> Step:
        self._report("building the model")
        reseed()
        with user_code(f"building {self.name}", ValuesNeededError, OverBudgetError):
            module, example = self.source(budget)
            inner = without_wrappers(module)
            inputs = apply_options(
                Inputs.of(inner, example), inner, self.options, zeros=self._zeros
            )
        self._drew_integers = inputs.has_synthetic_integers() and not self._zeros
        self._report("tracing")
        return Step(module, inputs, self._loss, self.options, self.progress, self.rank)

    def _capture(
        self,
        step: Step,
        recording: Recording,
        times: MeasuredTimes | None = None,
        measured_on: str = "",
    ) -> Capture:
        warnings = [*self._warnings, *recording.warnings, *coverage_warnings(recording)]
        warnings += _sparse_updates(recording, self._optimizer)
        if times is None:
            warnings += solver_warnings(recording)
        return Capture(
            recording=recording,
            times=times,
            options=self.options,
            provenance=provenance_of(self.name, step, recording, measured_on),
            warnings=tuple(dict.fromkeys(warnings)),
        )

    def _report(self, doing: str) -> None:
        if self.progress is not None:
            self.progress(doing)


def _sparse_updates(recording: Recording, optimizer: str) -> list[str]:
    gradients = recording.gradients().values()
    sparse = [g.parameter.name for g in gradients if g.sparse_index_bytes is not None]
    if not sparse or not optimizer.startswith("adamw"):
        return []
    return [
        f"torch's AdamW refuses sparse gradients, as of {some_of(sparse)}. Their update is costed "
        "as SparseAdam's, on the rows that were looked up. --optimizer sgd takes them."
    ]
