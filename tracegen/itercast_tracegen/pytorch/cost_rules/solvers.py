"""The FLOPs of factorizations and solvers: the leading terms, as in Golub and Van Loan."""

import math
from collections.abc import Callable

from torch import Tensor

from itercast_tracegen.pytorch.operators import Call, names
from itercast_tracegen.pytorch.recording.events import Recording

_Count = Callable[[Call, list[Tensor]], float]
# torch's polynomial of degree 18 takes five products. Squarings depend on the values.
_PRODUCTS_IN_AN_EXPONENTIAL = 5


def solver_warnings(recording: Recording) -> list[str]:
    used = sorted({kernel.name for kernel in recording.kernels()} & SOLVER_FLOPS.keys())
    if not used:
        return []
    return [
        f"The time of {', '.join(used)} is a lower bound: it counts FLOPs and bytes, and a solver "
        "also waits for its own steps. --measure cuda gives the real time."
    ]


def _sides(matrices: Tensor) -> tuple[int, int, int]:
    """How many there are, the longer side and the shorter."""
    return math.prod(matrices.shape[:-2]), max(matrices.shape[-2:]), min(matrices.shape[-2:])


def _cubic(factor: float) -> _Count:
    return lambda call, _outputs: factor * call.args[0].numel() * call.args[0].shape[-1]


def _lu(call: Call, _outputs: list[Tensor]) -> float:
    batch, m, n = _sides(call.args[0])
    return batch * (m * n**2 - n**3 / 3)


def _reflections(call: Call, outputs: list[Tensor]) -> float:
    return 2 * _lu(call, outputs)


def _qr(call: Call, outputs: list[Tensor]) -> float:
    """Forming Q takes as much as finding its reflections."""
    return _reflections(call, outputs) * (2 if outputs[0].numel() else 1)


def _substitutions(triangles: int, matrix: int) -> _Count:
    """Each triangle takes n FLOPs for an element of the solution."""
    return lambda call, outputs: triangles * outputs[0].numel() * call.args[matrix].shape[-1]


def _solve(call: Call, outputs: list[Tensor]) -> float:
    return _lu(call, outputs) + _substitutions(2, 0)(call, outputs)


def _least_squares(call: Call, outputs: list[Tensor]) -> float:
    rows: int = call.args[0].shape[-2]
    return _reflections(call, outputs) + 4 * outputs[0].numel() * rows


def _singular_values(call: Call, _outputs: list[Tensor]) -> float:
    """With the vectors, as for eigenvalues: torch computes them wherever it may need a gradient."""
    batch, m, n = _sides(call.args[0])
    return batch * (14 * m * n**2 + 8 * n**3)


SOLVER_FLOPS: dict[str, _Count] = {
    name: count
    for text, count in {
        "cholesky linalg_cholesky_ex linalg_ldl_factor_ex": _cubic(1 / 3),
        "cholesky_inverse": _cubic(2 / 3),
        "linalg_inv_ex": _cubic(2),
        "linalg_matrix_exp": _cubic(2 * _PRODUCTS_IN_AN_EXPONENTIAL),
        "_linalg_eigh": _cubic(9),
        "_linalg_eigvals": _cubic(10),
        "linalg_eig": _cubic(25),
        "linalg_lu linalg_lu_factor_ex _linalg_det _linalg_slogdet": _lu,
        "geqrf linalg_householder_product": _reflections,
        "linalg_qr": _qr,
        "ormqr": _substitutions(4, 1),
        "linalg_solve_triangular": _substitutions(1, 0),
        "triangular_solve": _substitutions(1, 1),
        "linalg_lu_solve linalg_ldl_solve": _substitutions(2, 0),
        "cholesky_solve _cholesky_solve_helper": _substitutions(2, 1),
        "_linalg_solve_ex": _solve,
        "linalg_lstsq": _least_squares,
        "_linalg_svd linalg_pinv": _singular_values,
    }.items()
    for name in names(text)
}
