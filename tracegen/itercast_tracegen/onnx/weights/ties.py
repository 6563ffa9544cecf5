"""Finds the matrices that a model ties and its file stores twice, as they are or transposed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from itercast_schemas.name_lists import some_of
from itercast_tracegen.onnx.layers import is_anonymous
from itercast_tracegen.onnx.model_file import read_ends, read_tensor
from itercast_tracegen.onnx.program import Value
from itercast_tracegen.onnx.weights.evidence import Use

_COMPARED_ROWS = 256


class TiedWeights:
    """Equal matrices in different roles are tied. In one role, their layers may be clones."""

    def __init__(self, uses: Mapping[Value, list[Use]], folder: Path, *, from_torch: bool) -> None:
        self.originals: dict[Value, Value] = {}
        """For each copy, the parameter that it is."""
        self.warnings: list[str] = []
        self._folder = folder
        self._roles = {
            value: {use.op.type for use in places}
            for value, places in uses.items()
            if len(value.shape) > 1 and not value.is_vector
        }
        unreadable, alike = [], defaultdict[object, list[Value]](list)
        for value in sorted(self._roles, key=is_anonymous):
            if value.stored is None:
                continue
            if (ends := read_ends(value.stored, folder)) is None:
                unreadable.append(value)
            else:
                alike[value.elements, ends].append(value)
        for candidates in alike.values():
            # torch stores a tied parameter under one name, so a second name is a second parameter.
            while len(candidates) > 1 and (not from_torch or is_anonymous(candidates[-1])):
                candidates = self._tie_to_first(candidates, from_torch)
        for head, table in self._heads_and_tables():
            if table in unreadable:
                self.warnings.append(
                    f"{head.trace_name} may be a copy of {table.trace_name}, and then "
                    f"{head.elements:,} parameters are counted twice. Put the model's external "
                    "data beside it, so that they can be compared."
                )
            elif self.originals.keys().isdisjoint((head, table)) and self._is_scaled(head, table):
                self.originals[head] = table

    def _tie_to_first(self, candidates: list[Value], from_torch: bool) -> list[Value]:
        """Returns the candidates that differ from the first."""
        first, *others = candidates
        matrix = self._matrix(first)
        if matrix is None or (matrix == matrix[0, 0]).all():
            # Weights that start as zeros are equal without being tied.
            return others
        copies, turned = [], False
        for other in others:
            if (content := self._matrix(other)) is None or (from_torch and not is_anonymous(other)):
                continue
            if np.array_equal(matrix, content):
                copies.append(other)
            elif np.array_equal(matrix, content.T):
                copies.append(other)
                turned = True
        if turned or any(self._roles[copy] != self._roles[first] for copy in copies):
            self.originals.update(dict.fromkeys(copies, first))
        elif twins := [copy.trace_name for copy in copies if copy.stored is not first.stored]:
            self.warnings.append(
                f"{some_of(twins)} and {first.trace_name} are equal, and are counted apart, as "
                "in cloned layers. If the model ties them, export it with one tensor for both."
            )
        return [other for other in others if other not in copies]

    def _matrix(self, value: Value) -> np.ndarray | None:
        content = None if value.stored is None else read_tensor(value.stored, self._folder)
        return None if content is None else content.reshape(len(content), -1)

    def _heads_and_tables(self) -> Iterator[tuple[Value, Value]]:
        """A nameless last matrix, with each embedding table of its size."""
        products = [v for v in self._roles if self._roles[v] <= {"MatMul", "Gemm"}]
        for head in filter(is_anonymous, products[-1:]):
            for table, roles in self._roles.items():
                if roles == {"Gather"} and sorted(table.shape) == sorted(head.shape):
                    yield head, table

    def _is_scaled(self, head: Value, table: Value) -> bool:
        """Exporters fold a constant factor into the transposed copy of a tied table."""
        copy, original = self._matrix(head), self._matrix(table)
        if copy is None or original is None or copy.T.shape != original.shape:
            return False
        # Some rows are enough, and keep the memory of a large vocabulary low.
        copy, original = (each[:_COMPARED_ROWS].astype(float) for each in (copy.T, original))
        if not (np.ptp(copy) and np.ptp(original)):
            return False
        factor = np.abs(copy).max() / np.abs(original).max()
        # Without a factor, a copy would have been equal. The tolerance is that of 16-bit rounding.
        return abs(factor - 1) > 0.01 and np.allclose(copy, factor * original, rtol=0.02, atol=1e-7)
