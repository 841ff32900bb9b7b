"""The RBF network: a layer and its linear readout."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rbf_torch import checks, distributed
from rbf_torch.batches import Source
from rbf_torch.cluster.placement import Method
from rbf_torch.distributed import Group
from rbf_torch.nn import residual, resizing, shapes
from rbf_torch.nn.fingerprint import check_fingerprint, compute_fingerprint
from rbf_torch.nn.layer import RBFLayer
from rbf_torch.nn.readout import (
    check_readout,
    compute_outputs,
    readout_problem,
    solve_readout,
    write_solution,
)
from rbf_torch.nn.rollback import restore_on_failure
from rbf_torch.nn.varpro import run_variable_projection
from rbf_torch.solvers import choice
from rbf_torch.solvers.solution import SolveReport
from rbf_torch.solvers.state import LeastSquares

Optimizers = Optimizer | Sequence[Optimizer] | None
# A state dict has this entry if its network has changed its number of centres.
RESIZED_KEY = "is_resized"


class RBFNetwork(nn.Module):
    """`y = Σ_i w_i · basis(‖x − c_i‖ / σ) + b`: an `RBFLayer`, `.rbf`, then `.linear`.

    The two run as one operation that stores no N × M matrix, in the backward pass either, unless
    one of them is replaced or has hooks.

    Args:
        in_features: D.
        n_centers: M.
        out_features: T.
        bias: Whether there is a `b`.
        layer_options: Those of `RBFLayer`.

    Shape:
        `(*, D)` to `(*, T)`.
    """

    _is_resized = False

    def __init__(
        self,
        in_features: int,
        n_centers: int,
        out_features: int = 1,
        *,
        bias: bool = True,
        **layer_options: Any,
    ) -> None:
        super().__init__()
        self.rbf = RBFLayer(in_features, n_centers, **layer_options)
        self.linear = nn.Linear(
            self.rbf.out_features,
            checks.check_integer("out_features", out_features),
            bias=bool(bias),
            device=self.rbf.centers.device,
            dtype=self.rbf.centers.dtype,
        )

    @classmethod
    def from_centers(cls, centers: Any, out_features: int = 1, **options: Any) -> Self:
        """A network on a copy of `centers`, as `RBFLayer.from_centers` takes them."""
        points, options = shapes.infer_layer_options(centers, options)
        rows = shapes.join_groups(points)
        network = cls(rows.shape[1], len(rows), out_features, **options)
        network.rbf.place(points, rows)
        return network

    def forward(self, x: Tensor) -> Tensor:
        """The outputs: `(*, D)` to `(*, T)`."""
        return compute_outputs(self.rbf, self.linear, x)

    def init_from_data(
        self, data: Any, method: Method = "kmeans", *, seed: int | None = None, group: Group = None
    ) -> Self:
        """Places the centres and automatic widths in `data`, `(*, D)`, as the layer does."""
        self.rbf.init_from_data(data, method, seed=seed, group=group)
        return self

    def solve(
        self,
        data: Any,
        y: Any = None,
        *,
        ridge: float | str = "auto",
        method: str = "auto",
        sample_weight: Any = None,
        group: Group = None,
    ) -> SolveReport:
        """Minimises `Σ weight · ‖Φw + b − y‖² + ridge · ‖w‖²`, and writes `.linear` in place.

        Args:
            data: Rows `(*, D)`, a loader of `(x, y)` or `(x, y, weight)`, or the state that
                `least_squares` returned.
            y: Targets, `(*, T)`, or `(*,)` for one output.
            ridge: The penalty. `"auto"` cross-validates; 0 is safe when Φ is rank-deficient.
            method: `"lstsq"` (QR, the reference), `"gram"`, `"cg"`, or `"auto"` for the fastest
                that passes its own check.
            sample_weight: `(*,)`.
            group: A process group, each rank of which passes its own rows.
        """
        group = distributed.bind_device(group, self.rbf.centers.device)
        if isinstance(data, LeastSquares):
            if y is not None or sample_weight is not None:
                raise checks.make_argument_error(
                    "y and sample_weight", "None beside a LeastSquares", "values"
                )
            return self._solve_state(data, ridge, group)
        source = self._source(data, y, sample_weight, group)
        return solve_readout(self.rbf, self.linear, source, ridge, method, group)

    @torch.no_grad()
    def least_squares(
        self, data: Any, y: Any = None, *, sample_weight: Any = None, group: Group = None
    ) -> LeastSquares:
        """The state of a solve on these rows: keep it, `merge` more in, and pass it to `solve`.

        The arguments are those of `solve`: rows `(*, D)` and targets `(*, T)`, or a loader. The
        state identifies the current centres and widths, and `solve` refuses it once they change.
        """
        group = distributed.bind_device(group, self.rbf.centers.device)
        source = self._source(data, y, sample_weight, group)
        state = readout_problem(self.rbf, self.linear, source, group).state("lstsq")
        state.fingerprint = compute_fingerprint(self.rbf).to(state.matrix.device)
        return state

    def refine(
        self,
        data: Any,
        y: Any = None,
        *,
        steps: int = 100,
        lr: float = 0.05,
        ridge: float | str = "auto",
        sample_weight: Any = None,
        group: Group = None,
    ) -> SolveReport:
        """Variable projection: gradient steps on the centres and widths, with a solve before each.

        It lowers the objective of `solve`, whose arguments these are, and keeps the best point
        that it saw. `lr` is the size of a step in widths. `"auto"` chooses the ridge once, first.
        """
        steps = checks.check_integer("steps", steps)
        lr = checks.check_number("lr", lr, positive=True)
        group = distributed.bind_device(group, self.rbf.centers.device)
        source = self._source(data, y, sample_weight, group)

        def solve(ridge: float | str) -> SolveReport:
            # The gradient pass that follows measures the residual of the stored weights.
            problem = readout_problem(self.rbf, self.linear, source, group)
            return write_solution(self.linear, choice.solve(problem, ridge, "auto", source.n_rows))

        with restore_on_failure(self):
            self.rbf.mark_trained()
            return run_variable_projection(self, solve, source, steps, lr, ridge, group)

    def add_centers(self, centers: Any, *, optimizer: Optimizers = None) -> Self:
        """Append `centers`, `(m, D)` or `(G, m, D / G)`, with readout weights of zero.

        Each takes the widths of its nearest centre. Without `normalize`, no prediction changes.
        `optimizer`, or each in a list, gets the new parameters and keeps its state for the others.
        """
        resizing.add_centers(self.rbf, self.linear, centers, optimizer)
        self._is_resized = True
        return self

    def remove_centers(self, mask: Any, *, optimizer: Optimizers = None) -> Self:
        """Remove the centres where the boolean `mask`, `(M,)`, is true, from every group.

        `optimizer`, or each in a list, gets the new parameters and keeps its state for the others.
        """
        resizing.remove_centers(self.rbf, self.linear, mask, optimizer)
        self._is_resized = True
        return self

    def revive_centers(
        self,
        data: Any,
        *,
        optimizer: Optimizers = None,
        threshold: float = 1e-3,
        seed: int | None = None,
    ) -> Tensor:
        """Move dead centres onto the rows that are covered worst, and return their mask.

        Their readout weights and their state in `optimizer` become zero. A centre stays if its
        term exceeds `threshold` times an output's standard deviation on any row of `data`, so
        that without `normalize` the predictions there do not change.
        """
        return resizing.revive_centers(self.rbf, self.linear, data, optimizer, threshold, seed)

    def options(self) -> dict[str, Any]:
        """Plain values from which a model file makes a module of the same shape."""
        if type(self.rbf) is not RBFLayer or type(self.linear) is not nn.Linear:
            received = f"{type(self.rbf).__name__} and {type(self.linear).__name__}"
            remedy = "Save its state_dict instead"
            raise checks.make_argument_error(
                "model", "an RBFLayer and an nn.Linear inside", received, remedy
            )
        readout_options = {
            "out_features": self.linear.out_features,
            "bias": self.linear.bias is not None,
        }
        return self.rbf.options() | readout_options

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._is_resized:
            destination[prefix + RESIZED_KEY] = torch.ones((), device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Another number of centres is a mistake, unless either network has been resized."""
        self._is_resized |= state_dict.pop(prefix + RESIZED_KEY, None) is not None
        centers = state_dict.get(prefix + "rbf.centers")
        if self._is_resized and centers is not None and centers.shape[-2] != self.rbf.n_centers:
            resizing.match_center_count(self.rbf, self.linear, centers.shape[-2])
        super()._load_from_state_dict(state_dict, prefix, *args)

    @torch.no_grad()
    def _solve_state(self, state: LeastSquares, ridge: float | str, group: Group) -> SolveReport:
        check_readout(self.linear)
        distributed.run_on_all_ranks(group, partial(check_fingerprint, state.fingerprint, self.rbf))
        state = state.reduced(group)
        with restore_on_failure(self):
            report = write_solution(self.linear, state.solve(ridge))
            self.rbf.mark_trained()
            return replace(report, residual=residual.estimate_residual(state, self.linear))

    def _source(self, data: Any, y: Any, weight: Any, group: Group) -> Source:
        count = self.rbf.in_features
        return distributed.run_on_all_ranks(
            group, lambda: Source(data, y, weight, n_features=count, targets=True)
        )
