"""Random values for inputs that have only a shape. It notices when they decide what a step does."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from itercast_schemas.nodes import Shape
from itercast_tracegen.pytorch.operators import Call
from itercast_tracegen.pytorch.process_state import watching_value_reads
from itercast_tracegen.pytorch.recording.events import Allocation
from itercast_tracegen.pytorch.user_errors import current_location

_MOST_REAL_FLOATS = 2**26
_MASK_DTYPES = (torch.bool, torch.uint8)


def random_floats(shape: Shape, dtype: torch.dtype | None) -> Tensor:
    """A very large one has no values, until a run on real tensors gives it some."""
    device = "cpu" if math.prod(shape) <= _MOST_REAL_FLOATS else "meta"
    return torch.randn(shape, device=device).to(dtype)


def random_indices(shape: Shape, dtype: torch.dtype, module: nn.Module) -> Tensor:
    """Below the rows of the module's smallest matrix, so that they fit each table and head."""
    if dtype is torch.bool:
        return torch.randint(2, shape, dtype=dtype)
    matrices = (p for p in module.parameters() if not nn.parameter.is_lazy(p) and p.dim() == 2)
    rows = min((len(matrix) for matrix in matrices if len(matrix) > 1), default=2)
    return torch.randint(min(rows, torch.iinfo(dtype).max), shape).to(dtype)


class SyntheticInputTracker:
    """Follows inputs whose values the user did not give into all that is computed from them."""

    def __init__(self, find: Callable[[Tensor], Allocation | None]) -> None:
        self._find = find
        self._sources: dict[Allocation | None, frozenset[str]] = {}
        self._synthetic: set[str] = set()
        self._decisions: dict[str, str] = {}
        """Where each input first decided something."""

    def follow(self, name: str, tensor: Tensor, *, synthetic: bool) -> None:
        """One that is not `synthetic` repeats an example, which misleads only `unique`."""
        if (allocation := self._find(tensor)) is not None:
            self._sources[allocation] = frozenset([name])
            self._synthetic.update([name] if synthetic else [])

    def spread(self, reads: Iterable[Allocation], writes: Iterable[Allocation]) -> None:
        if self._sources and (sources := self._sources_of(reads)):
            for allocation in writes:
                self._sources[allocation] = sources | self._sources_of([allocation])

    def check(self, call: Call) -> None:
        if self._sources:
            self._note(_deciding_operands(call), counts_distinct="unique" in call.info.name)

    def watching_reads(self) -> AbstractContextManager[None]:
        if not self._synthetic:
            return nullcontext()
        return watching_value_reads(lambda tensor: self._note([tensor], counts_distinct=False))

    def warnings(self) -> list[str]:
        return [
            f"The {'made-up' if name in self._synthetic else 'repeated'} values of the input "
            f"{name} decided a shape or a branch{where}. Real data may give another trace: pass "
            "example inputs of the full size."
            for name, where in sorted(self._decisions.items())
        ]

    def _note(self, tensors: list[Tensor], *, counts_distinct: bool) -> None:
        for name in self._sources_of(map(self._find, tensors)).difference(self._decisions):
            if counts_distinct or name in self._synthetic:
                self._decisions[name] = current_location()

    def _sources_of(self, allocations: Iterable[Allocation | None]) -> frozenset[str]:
        return frozenset(name for each in allocations for name in self._sources.get(each, ()))


def _deciding_operands(call: Call) -> list[Tensor]:
    """Those whose values set the result's shape, or are handed to Python."""
    name, tags = call.info.name, call.op.tags
    if name in ("index", "masked_select", "_pack_padded_sequence"):
        return [t for t in call.inputs[1:] if name != "index" or t.dtype in _MASK_DTYPES]
    if name == "_ctc_loss":
        return call.inputs[2:]
    if call["output_size"] is not None:
        return []
    is_tagged = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
    return call.inputs if is_tagged else []
