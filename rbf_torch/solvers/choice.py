"""Picks the fastest method for a problem, checks its result, and steps down when it must."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from rbf_torch import checks, distributed
from rbf_torch.solvers import iterative
from rbf_torch.solvers.gram import Estimate
from rbf_torch.solvers.problem import Problem
from rbf_torch.solvers.solution import Solution
from rbf_torch.solvers.state import LeastSquares, require_room

METHODS = ("auto", "lstsq", "gram", "cg")

# Up to this N · (M + T)², the reference method takes a few milliseconds.
SMALL = 2**26
# With fewer rows a centre, the factorisation costs more than float32 products could save.
FLOAT32_ROWS_PER_COLUMN = 8
# From here on, an eigendecomposition or a full Gram matrix costs more than tens of passes.
MANY_COLUMNS = 8192
CG_ROWS_PER_COLUMN = 12
# For that many centres, the ridge is cross-validated on about this many of them.
RIDGE_COLUMNS = 2048

# A Gram solution stands unrefined while doubt and excess (see `Estimate`) are below these.
ACCEPTED = {torch.float32: (0.1, 1e-5), torch.float64: (1e-8, 1e-14)}
# Conjugate gradients need about √doubt steps for each digit.
REFINABLE_DOUBT = 16.0
REFINING_STEPS = 12
# Mean squares below this have lost digits to the underflow of float32.
MIN_SQUARE = 1e-24


def solve(problem: Problem, ridge: float | str, method: str, n_rows: int | None) -> Solution:
    """`n_rows` is this rank's count, or None where only a pass can tell."""
    ridge = checks.check_auto_or_number("ridge", ridge)
    checks.check_choice("method", method, METHODS)

    def prepare() -> int | None:
        require_room(problem.n_columns, "lstsq" if method == "lstsq" else "gram", problem.device)
        return n_rows

    counts = distributed.gather_results(problem.group, prepare)
    total = float("inf") if None in counts else sum(count or 0 for count in counts)
    solution = _solve(problem, ridge, method, total)
    return solution._replace(report=replace(solution.report, passes=problem.passes))


def _solve(problem: Problem, ridge: float | str, method: str, n_rows: float) -> Solution:
    count = problem.n_columns
    few_rows = SMALL / (count + problem.n_outputs) ** 2
    if method == "lstsq" or (method == "auto" and n_rows <= few_rows):
        return problem.state("lstsq").solve(ridge)
    if isinstance(ridge, str) and (count >= MANY_COLUMNS or method == "cg"):
        ridge = _ridge_from_fewer_columns(problem, n_rows)
    if method == "cg" or (
        method == "auto" and MANY_COLUMNS <= count <= n_rows / CG_ROWS_PER_COLUMN
    ):
        if solution := iterative.solve(problem, float(ridge)):
            return solution
        if method == "cg":
            raise RuntimeError(
                f"Conjugate gradients did not converge at ridge={ridge:g}. "
                "Raise the ridge, or use method='auto'."
            )
    if problem.dtype == torch.float32 and n_rows >= FLOAT32_ROWS_PER_COLUMN * count:
        state = problem.state("gram", float32=True)
        if method == "auto" and state.n_rows <= few_rows:
            return problem.state("lstsq").solve(ridge)
        if _fits_float32(state) and (solution := _checked(problem, state, ridge, False)):
            return solution
    state = problem.state("gram")
    if method == "gram":
        return _checked(problem, state, ridge, True) or state.solve(ridge)
    if state.n_rows > few_rows and (solution := _checked(problem, state, ridge, True)):
        return solution
    return problem.state("lstsq").solve(ridge)


def _fits_float32(state: LeastSquares) -> bool:
    """Whether the products behind the state neither overflowed nor vanished."""
    squares = state.matrix.diagonal()[int(state.bias) :] / state.n_rows
    design, targets = squares.split([len(state.design_shift), len(state.target_shift)])
    return bool(state.matrix.isfinite().all() and design.max().minimum(targets.min()) > MIN_SQUARE)


def _checked(
    problem: Problem, state: LeastSquares, ridge: float | str, is_float64: bool
) -> Solution | None:
    """The Gram solution if it is as good as the reference's, refined if it has to be."""
    normal = state.normal_equations()
    # Dropping directions is right only where the matrix resolves the cut-off.
    estimate = normal.solve(ridge, may_truncate=is_float64 and normal.noise < normal.floor)
    if estimate is None or (isinstance(ridge, str) and not estimate.ridge_is_sure):
        return None
    most_doubt, most_excess = ACCEPTED[problem.dtype]
    if estimate.doubt <= most_doubt and estimate.excess <= most_excess and estimate.ridge_is_sure:
        return estimate.solution
    return _refined(problem, state, estimate) if estimate.doubt <= REFINABLE_DOUBT else None


def _refined(problem: Problem, state: LeastSquares, estimate: Estimate) -> Solution | None:
    summary, (weight, _, report) = state.summary(), estimate.solution
    # Where float32 passes can see no further, the float64 matrix is the better judge.
    is_resolved = problem.dtype == torch.float32 and estimate.doubt <= ACCEPTED[problem.dtype][0]
    tolerance = 1e-2 if is_resolved and not estimate.ridge_is_sure else 0.0
    tolerance = max(tolerance, 10 * ACCEPTED[problem.dtype][1])
    found = iterative.conjugate_gradients(
        problem, summary, report.ridge, weight, estimate.precondition, tolerance, REFINING_STEPS
    )
    return found and summary.solution(found[0], "gram", report.ridge, report.rank, found[1])


def _ridge_from_fewer_columns(problem: Problem, n_rows: float) -> float:
    """The same prior over functions takes a ridge in proportion to the number of centres."""
    stride = max(problem.n_columns // RIDGE_COLUMNS, 1)

    def design(x: Tensor, least_rows: int) -> Iterator[tuple[slice, Tensor]]:
        return ((rows, tile[:, ::stride]) for rows, tile in problem.design(x, least_rows))

    fewer = Problem(
        problem.batches, design, problem.landmarks[::stride], problem.bias, problem.group
    )
    ridge = _solve(fewer, "auto", "gram", n_rows).report.ridge
    problem.passes += fewer.passes
    return ridge * problem.n_columns / fewer.n_columns
