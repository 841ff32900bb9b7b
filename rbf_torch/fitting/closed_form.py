"""The closed-form fit: centres, a basis and width, and a cross-validated solve."""

import copy
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from rbf_torch import basis_functions
from rbf_torch.batches import Batch
from rbf_torch.distributed import Group
from rbf_torch.fitting import centers, kernel_search, tasks
from rbf_torch.fitting.centers import MAX_CENTERS, ROWS_PER_CENTER
from rbf_torch.fitting.kernel_objective import BLOCK_ROWS
from rbf_torch.fitting.kernel_search import Kernel
from rbf_torch.fitting.options import Options, is_auto
from rbf_torch.fitting.splits import Split
from rbf_torch.nn import widths
from rbf_torch.nn.layer import WIDTH_ROWS
from rbf_torch.nn.network import RBFNetwork
from rbf_torch.nn.readout import readout_problem, write_solution
from rbf_torch.ops.precision import cast_like, cast_to_float64
from rbf_torch.solvers import choice, greedy, leave_one_out
from rbf_torch.solvers.gaussian_process import compute_likelihood_terms
from rbf_torch.solvers.problem import Problem
from rbf_torch.solvers.whitening import Whitening

# Greedy growth is for small models, so it keeps this many centres unless it is given a goal.
GREEDY_CENTERS = 64


class Trial(NamedTuple):
    network: RBFNetwork
    ridge: float
    outputs: Tensor  # for each validation row, from a fit without its fold
    loss: float


@dataclass
class Solver:
    """Solves networks on `rows`, which are transformed, encoded, and in the order of `split`."""

    rows: Batch
    split: Split
    task: tasks.Task
    options: Options

    def solve_network(self, points: Tensor, basis: Any, sigma: float) -> Trial:
        probes = self.rows.take(slice(self.split.validation_count))
        network = self.make_network(points, basis, sigma)
        whitening = _make_whitening(network, [self.rows], self.options, None)
        solution, outputs = leave_one_out.solve(
            whitening.problem, probes, len(self.rows.x), self.options.ridge, self.split.folds
        )
        write_solution(network.linear, whitening.restore_solution(solution))
        outputs = outputs.to(points.dtype).to(points.device)
        loss = self.task.compute_validation_loss(outputs, probes)
        return Trial(network, solution.report.ridge, outputs, loss)

    def solve_process(self, kernel: Kernel) -> Trial:
        """Return the Gaussian process of the kernel search itself, with every row as a centre.

        It keeps that search's noise, which may be too small for normal equations to resolve.
        """
        x, y, weight = self.rows
        assert y is not None
        network, y = self.make_network(x, kernel.basis, kernel.sigma), cast_to_float64(y)
        weight = torch.ones_like(y[:, 0]) if weight is None else cast_to_float64(weight)
        ridge, points = kernel.noise * float(weight.mean()), cast_to_float64(x)
        covariance = self.make_network(points, kernel.basis, kernel.sigma).rbf(points) + 1
        covariance.diagonal().add_((ridge / weight).clamp(max=1e30))
        coefficients, precisions, log_determinant = compute_likelihood_terms(covariance, y)
        if log_determinant.isnan():
            return self.solve_network(x, kernel.basis, kernel.sigma)
        network.linear.weight.copy_(coefficients.T)
        network.linear.bias.copy_(coefficients.sum(0))
        return Trial(network, ridge, cast_like(y - coefficients / precisions[:, None], x), 0.0)

    def make_network(self, points: Tensor, basis: Any, sigma: float) -> RBFNetwork:
        options = {"basis": basis, "sigma": sigma, "sigma_per": "layer", "bias": self.options.bias}
        return centers.make_network(points, len(self.task.outputs.unit), **options)

    def estimate_width(self, points: Tensor, basis: Any) -> float:
        if not is_auto(self.options.sigma):
            return self.options.sigma
        width = widths.from_data(points, self.rows.x[:WIDTH_ROWS], "layer")
        return float(width) * basis_functions.resolve_basis(basis).width

    def search_width(self, points: Tensor, basis: Any) -> Trial:
        """Double or halve the width while the loss falls, then try half a step to each side."""
        sigma = self.estimate_width(points, basis)
        best = self.solve_network(points, basis, sigma)
        for factor, step_count in ((2, 6), (0.5, 6), (2**0.5, 1), (0.5**0.5, 1)):
            for _ in range(step_count * is_auto(self.options.sigma)):
                trial = self.solve_network(points, basis, sigma * factor)
                # Of equal losses the wider basis wins, since it reaches rows farther away.
                if trial.loss > best.loss + (1e-3 if factor > 1 else -1e-3):
                    break
                best, sigma = trial, sigma * factor
        return best

    def grow_network(self, pool: Tensor, count: int, bases: list[Any]) -> Trial:
        """Return the best greedy selection from `pool` at a few widths, or the smallest to reach
        the goal."""
        goal = self.options.goal**2 / float(self.task.outputs.unit.square().mean())
        # Few centres want a wider basis than many, and a goal may need many.
        powers = range(-3 if goal else 0, 3) if is_auto(self.options.sigma) else [0.5]
        trials, reached = [], []
        for basis in bases:
            width = self.estimate_width(
                pool[: min(count, GREEDY_CENTERS) if goal else count], basis
            )
            for sigma in (width * 2 ** (power - 0.5) for power in powers):
                network = self.make_network(pool, basis, sigma)
                state = readout_problem(network.rbf, network.linear, [self.rows], None).state(
                    "gram"
                )
                selected = greedy.select(state.normal_equations(), count, goal)
                trials.append(trial := self.solve_network(pool[selected], basis, sigma))
                # The ridge may not allow the huge weights that the selection counted on.
                if (
                    goal
                    and tasks.compute_squared_error(trial.network(self.rows.x), self.rows) <= goal
                ):
                    reached.append(trial)
        if reached:
            return min(reached, key=lambda trial: (trial.network.rbf.n_centers, trial.loss))
        if goal:
            message = (
                f"Greedy growth did not reach goal={self.options.goal:g}. Raise goal or n_centers."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return min(trials, key=lambda trial: trial.loss)


def count_centers(row_count: int, options: Options) -> int:
    if not is_auto(options.n_centers):
        return options.n_centers
    if options.is_greedy and not options.goal:
        return min(row_count, GREEDY_CENTERS)
    # Beside a fine-tuned network, twice the centres double the time to predict and gain about 1%.
    is_halved = row_count > MAX_CENTERS and options.solver == "auto" and options.has_automatic_size
    return MAX_CENTERS // 2 if is_halved else min(row_count, MAX_CENTERS)


def make_solver(rows: Batch, split: Split, task: tasks.Task, options: Options) -> Solver:
    """Return a solver on as many of the transformed, shuffled `rows` as the ridge needs."""
    row_count = ROWS_PER_CENTER * max(count_centers(len(rows.x), options), MAX_CENTERS)
    return Solver(split.select_solved_rows(rows).take(slice(row_count)), split, task, options)


def fit_closed_form(
    rows: Batch, times: Tensor, solver: Solver, kernel: Kernel, generator: Generator
) -> Trial:
    """Return the best network on centres among `rows`, which were at `times` in the data."""
    options, count = solver.options, count_centers(len(rows.x), solver.options)
    bases = list(kernel_search.AUTOMATIC_BASES[::2]) if is_auto(options.basis) else [options.basis]
    if options.is_greedy:
        return solver.grow_network(rows.x[: max(MAX_CENTERS // 2, 2 * count)], count, bases)
    grouping = solver.split.grouping
    points = centers.select_centers(
        rows, times, grouping, count, options, solver.task, kernel, generator
    )
    # The kernel search assumed a Gaussian process, which fewer centres or a given ridge are not.
    is_process = is_auto(options.ridge) and count >= min(len(rows.x), MAX_CENTERS // 2)
    if is_process and options.adapts_inputs and options.basis in ("auto", kernel.basis):
        if (
            solver.split.folds is None
            and options.bias
            and len(rows.x) <= BLOCK_ROWS
            and torch.equal(points, rows.x)
        ):
            return solver.solve_process(kernel)
        return solver.solve_network(points, kernel.basis, kernel.sigma)
    pilot, pilot_points = copy.copy(solver), points[:: -(-len(points) // BLOCK_ROWS)]
    if len(pilot_points) < len(points):
        pilot.rows = solver.rows.take(slice(solver.split.validation_count))
    best = min((pilot.search_width(pilot_points, basis) for basis in bases), key=lambda t: t.loss)
    if len(pilot_points) == len(points):
        return best
    return solver.solve_network(points, best.network.rbf.basis, float(best.network.rbf.sigma))


def solve_all_rows(
    network: RBFNetwork,
    batches: Iterable[Batch],
    ridge: float,
    options: Options,
    row_count: int | None,
    process_group: Group,
) -> None:
    """Solve the readout of a closed-form `network` again, on every rank's `batches`."""
    whitening = _make_whitening(network, batches, options, process_group)
    solution = choice.solve(whitening.problem, ridge, "auto", row_count)
    write_solution(network.linear, whitening.restore_solution(solution))


def _make_whitening(
    network: RBFNetwork, batches: Iterable[Batch], options: Options, process_group: Group
) -> Whitening:
    """An automatic ridge penalises the function's norm under the kernel, where there is one."""
    problem: Problem = readout_problem(network.rbf, network.linear, batches, process_group)
    has_norm = network.rbf.sigma_per == "layer" and kernel_search.is_positive_definite(
        network.rbf.basis
    )
    return Whitening(problem, is_enabled=has_norm and is_auto(options.ridge))
