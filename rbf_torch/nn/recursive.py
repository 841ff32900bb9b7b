"""Online least squares for the readout of an `RBFNetwork`."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from rbf_torch import checks
from rbf_torch.batches import Batch, Source, concatenate_batches, move_to_device
from rbf_torch.conversion import convert_to_tensor
from rbf_torch.nn.fingerprint import compute_fingerprint
from rbf_torch.nn.network import RBFNetwork
from rbf_torch.nn.readout import check_readout, write_weights
from rbf_torch.ops.precision import cast_to_float64, get_float64_device, without_autocast
from rbf_torch.ops.tiling import make_row_slices
from rbf_torch.solvers.inverse_factor import InverseFactor
from rbf_torch.solvers.state import LeastSquares, least_tile_rows


class RecursiveLeastSquares(nn.Module):
    """Keeps `network.linear` at the least-squares solution for all the rows so far.

    After n rows it minimises `Σ_i λ^(n − i) · ‖network(x_i) − y_i‖² + ridge · ‖w‖²`, as
    `network.solve` would with those weights. The readout's earlier values play no part. A row costs
    O(M²), and memory does not grow with n. `rbf_torch.save` stores it together with the network.

    Args:
        network: Its centres and widths have to stay as they are from the first update on.
        ridge: The penalty on the weights, but not on the bias. It is never forgotten.
        forgetting_factor: λ, in (0, 1]. About the last `1 / (1 − λ)` rows count.
    """

    def __init__(
        self, network: RBFNetwork, *, ridge: float = 1e-3, forgetting_factor: float = 1.0
    ) -> None:
        super().__init__()
        if not isinstance(network, RBFNetwork):
            raise checks.make_argument_error("network", "an RBFNetwork", type(network).__name__)
        check_readout(network.linear)
        self.network, self.ridge = network, checks.check_number("ridge", ridge)
        self.forgetting_factor = checks.check_number(
            "forgetting_factor", forgetting_factor, positive=True, maximum=1.0
        )
        self.state = LeastSquares(bias=network.linear.bias is not None, scale_columns=False)
        # Activations and targets that `_factor` has seen and `state` has not.
        self._pending: list[Batch] = []
        self._factor: InverseFactor | None = None
        self._settings: tuple[Any, list[Tensor]] = None, []

    def forward(self, x: Tensor) -> Tensor:
        """The network's outputs: `(*, D)` to `(*, T)`."""
        return self.network(x)

    @torch.no_grad()
    def update_weights(self, x: Any, y: Any) -> Self:
        """Add rows `x`, `(*, D)`, with targets `y`, `(*, T)` or `(*,)`, in their order.

        If it fails, neither the state nor the network changes.
        """
        network, layer = self.network, self.network.rbf
        if layer.in_features == 1 and y is not None:
            # With one feature, `x` of shape (1,) is a column, so its targets need that axis.
            y = convert_to_tensor("y", y)
            y = y.reshape(1, -1) if y.numel() == network.linear.out_features else y
        rows = Source(x, y, n_features=layer.in_features, targets=True).full_batch
        if rows is None or rows.y is None or rows.weight is not None:
            raise checks.make_argument_error("x", "a tensor or an array of rows", type(x).__name__)
        if rows.y.shape[1] != (output_count := network.linear.out_features):
            raise checks.make_argument_error("y", f"{output_count} outputs", rows.y.shape[1])
        if not len(rows.x):
            return self
        with without_autocast(layer.centers.device):
            settings = self._get_settings()
            if self._factor and self._factor.can_add(len(rows.x)) and self._is_unchanged(settings):
                self._update_factor(self._factor, rows)
            else:
                self._rebuild_factor(rows)
                self._settings = settings[0], [t.clone() for t in settings[1]]
        return self

    def options(self) -> dict[str, Any]:
        """Plain values from which a model file makes a module of the same shape."""
        options = {"ridge": self.ridge, "forgetting_factor": self.forgetting_factor}
        return {"network": self.network.options(), **options}

    @classmethod
    def from_options(cls, network: dict[str, Any], **options: Any) -> Self:
        """A module that is ready for a state dict."""
        return cls(RBFNetwork(**network), **options)

    def extra_repr(self) -> str:
        return f"ridge={self.ridge}, forgetting_factor={self.forgetting_factor}"

    def _get_settings(self) -> tuple[Any, list[Tensor]]:
        """Return all that `_factor` depends on beside the rows."""
        layer = self.network.rbf
        options = self.ridge, self.forgetting_factor, layer.normalize, layer.log_output, layer.basis
        return options, list(layer.get_rbf_parameters()[:2])

    def _is_unchanged(self, settings: tuple[Any, list[Tensor]]) -> bool:
        options, tensors = self._settings
        return settings[0] == options and all(map(torch.equal, settings[1], tensors))

    def _compute_design(self, rows: Batch) -> Batch:
        layer = self.network.rbf
        design = layer(move_to_device(rows.x, layer.centers.device))
        # A copy, since the caller may reuse its buffer of targets.
        y = (
            None
            if rows.y is None
            else rows.y.to(get_float64_device(design.device)).to(torch.double, copy=True)
        )
        return Batch(design, y)

    @torch.inference_mode()
    def _update_factor(self, factor: InverseFactor, rows: Batch) -> None:
        try:
            design, y, _ = self._compute_design(rows)
            factor.add_rows(design, y)  # type: ignore[arg-type]
            write_weights(self.network.linear, *factor.solve())
            self._pending.append(Batch(design, y))
        except BaseException:
            self._factor = None
            raise

    @torch.inference_mode(False)
    @torch.no_grad()
    def _rebuild_factor(self, rows: Batch) -> None:
        layer, column_count = self.network.rbf, self.network.linear.in_features
        fingerprint = compute_fingerprint(layer)
        if self.state.n_rows and self.state.fingerprint.tolist() != fingerprint.tolist():
            expected = "the centres, widths and basis of the earlier updates"
            remedy = "Freeze them, or make a new RecursiveLeastSquares"
            raise checks.make_argument_error("network", expected, "changed ones", remedy)
        min_rows = least_tile_rows(column_count, "lstsq")
        slices = make_row_slices(len(rows.x), column_count, torch.double, rows.x.device, min_rows)
        state, pending = LeastSquares(**self.state.options()).merge(self.state), self._pending
        for tile in slices:
            self._add_rows(state, [*pending, self._compute_design(rows.take(tile))])
            pending = []
        state.fingerprint = fingerprint.to(state.matrix.device)
        factor = InverseFactor.from_state(state, self.ridge, self.forgetting_factor)
        write_weights(
            self.network.linear, *(factor.solve() if factor else state.solve(self.ridge)[:2])
        )
        self.state, self._pending, self._factor = state, [], factor
        layer.mark_trained()

    def _add_rows(self, state: LeastSquares, batches: list[Batch]) -> None:
        design, y, _ = concatenate_batches(batches)
        ages = torch.arange(len(design) - 1, -1, -1, device=design.device)
        weight = self.forgetting_factor ** cast_to_float64(ages)
        state.scale_weights(self.forgetting_factor ** len(ages)).fill([Batch(design, y, weight)])

    def _flush_rows(self) -> None:
        if self._pending:
            with torch.inference_mode(False):
                self._add_rows(self.state, self._pending)
        self._pending, self._factor = [], None

    def _save_to_state_dict(self, *args: Any) -> None:
        self._flush_rows()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._flush_rows()
        super()._load_from_state_dict(*args)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._flush_rows()
        return super()._apply(fn, recurse)
