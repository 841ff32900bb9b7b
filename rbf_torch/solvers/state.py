"""The mergeable least-squares state that serves memory, streams and ranks."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from rbf_torch import checks, distributed
from rbf_torch.batches import Batch, Source
from rbf_torch.distributed import Group
from rbf_torch.lazy_buffers import LazyBuffers
from rbf_torch.ops import allocation
from rbf_torch.ops.precision import cast_to_float64, full_precision, get_float64_device
from rbf_torch.ops.tiling import make_row_slices, require_memory
from rbf_torch.solvers import gram, row_counts, triangle
from rbf_torch.solvers.solution import Solution, Summary

# Float64 matrices of the state's size that are alive at once, workspace included.
LIVE_MATRICES = {"gram": 4, "lstsq": 12}


def least_tile_rows(n_columns: int, method: str) -> int:
    """Every tile costs a pass over the state, or a new QR of it, so it must outweigh that."""
    if method == "lstsq":
        return max(4096, 4 * n_columns)
    # Columns a power of two apart would compete for the same cache lines, and cost 8% more.
    return max(2048, min(2**20 // n_columns, 2**16) // 64 * 64) + 32


def require_room(n_columns: int, method: str, device: torch.device, what: str = "centres") -> None:
    job = f"A solve for {n_columns:,} {what}"
    remedy = "Memory grows with the square of their number: use fewer centres, or train by gradient"
    require_memory(
        LIVE_MATRICES[method] * 8 * n_columns**2, get_float64_device(device), job, remedy
    )


class LeastSquares(LazyBuffers):
    """Minimises `Σ weight · ‖design @ w + b − y‖² + ridge · ‖w‖²` over rows added at any time.

    It holds `(M + T + 1)²` float64 numbers however many rows it has seen, and can be saved.

    Args:
        bias: Whether to fit `b`, which is not penalised.
        method: `"lstsq"` keeps the triangle of a QR factorisation. `"gram"` keeps the Gram matrix,
            which is several times faster and resolves half as many digits.
        scale_columns: Whether rank is judged after scaling every column to length one.
            That suits columns in different units. It does not suit activations, where it would
            blow up a centre that hardly any row reaches.
        device: Where the state lives. By default, with the first rows.

    Shape:
        `design` is `(*, M)`, `y` is `(*, T)` or `(*,)`, and `weight` is `(*,)`.
    """

    # `matrix` describes the columns [1, design − design_shift, y − target_shift]. The shifts are
    # near the means, so that large offsets cost no digits. `tally` is rows, weight, ε and noise,
    # then the rows' `weight_counts`.
    # `fingerprint` identifies the layer that computed the design; it is empty if that is unknown.
    lazy_buffer_names = ("matrix", "design_shift", "target_shift", "tally", "fingerprint")
    matrix: Tensor
    design_shift: Tensor
    target_shift: Tensor
    tally: Tensor
    fingerprint: Tensor

    def __init__(
        self,
        *,
        bias: bool = True,
        method: str = "lstsq",
        scale_columns: bool = True,
        device: Any = None,
    ) -> None:
        super().__init__(device and get_float64_device(torch.device(device)), torch.float64)
        self.bias, self.scale_columns = bool(bias), bool(scale_columns)
        self.method = checks.check_choice("method", method, LIVE_MATRICES)

    def options(self) -> dict[str, Any]:
        """Plain values from which a model file makes a module of the same shape."""
        return {"bias": self.bias, "method": self.method, "scale_columns": self.scale_columns}

    @property
    def n_rows(self) -> int:
        """Rows added so far, not counting those of weight 0."""
        return int(self.tally[0]) if len(self.tally) else 0

    @torch.no_grad()
    def update(self, design: Any, y: Any, weight: Any = None) -> Self:
        """Adds rows. Bad ones are refused before anything changes."""
        source = Source(design, y, weight, n_features=len(self.design_shift) or None, targets=True)

        def tiles() -> Iterable[Batch]:
            for chunk in source:
                count, device = chunk.x.shape[1], chunk.x.device
                least = least_tile_rows(count, self.method)
                yield from map(
                    chunk.take, make_row_slices(len(chunk.x), count, torch.double, device, least)
                )

        return self.merge(self._blank().fill(tiles()))

    @torch.no_grad()
    def merge(self, other: "LeastSquares") -> Self:
        """Adds the rows that `other` has seen, and leaves `other` as it is."""
        if not isinstance(other, LeastSquares) or other.options() != self.options():
            received = other.options() if isinstance(other, LeastSquares) else type(other).__name__
            raise checks.make_argument_error(
                "other", f"a LeastSquares with {self.options()}", received
            )
        if not len(other.matrix):
            return self
        if not len(self.matrix):
            device = self._get_device_and_dtype(other.matrix)[0]
            for name in self.lazy_buffer_names:
                setattr(self, name, other.get_buffer(name).to(device, copy=True))
            return self
        if other._shape != self._shape:
            raise checks.make_argument_error(
                "rows", f"(columns, outputs) = {self._shape}", other._shape
            )
        self._merge_fingerprint(other.fingerprint)
        theirs = other._about(self.design_shift, self.target_shift).to(self.matrix.device)
        is_gram = self.method == "gram"
        self.matrix = self.matrix + theirs if is_gram else triangle.absorb(self.matrix, theirs)
        self.tally = _merged_tally(torch.stack([self.tally, other.tally.to(self.tally.device)]))
        return self

    def scale_weights(self, factor: float) -> Self:
        """Multiplies the weights of all the rows so far by `factor`."""
        factor = checks.check_number("factor", factor)
        if len(self.matrix):
            self.matrix = self.matrix * (factor if self.method == "gram" else factor**0.5)
            scalars = self.tally[:4] * self.tally.new_tensor([1, factor, 1, factor])
            self.tally = torch.cat([scalars, row_counts.scale_counts(self.tally[4:], factor)])
        return self

    @torch.no_grad()
    def solve(self, ridge: float | str = 0.0) -> Solution:
        """The weights `(M, T)`, the bias `(T,)` and a report. `ridge="auto"` cross-validates."""
        ridge = checks.check_auto_or_number("ridge", ridge)
        if self.method == "lstsq":
            summary, skipped = self.summary(), int(self.bias)
            return triangle.solve(
                self.matrix[skipped:, skipped:], summary, ridge, self.scale_columns
            )
        if self.scale_columns:
            return self.normal_equations().solve_equilibrated(ridge)
        estimate = self.normal_equations().solve(ridge)
        assert estimate is not None
        return estimate.solution

    def summary(self) -> Summary:
        """The number, weight and means of the rows so far, which a solver needs beside them."""
        checks.check_nonempty(self.n_rows)
        means = torch.cat([self.design_shift, self.target_shift])
        if self.bias:
            means += self.matrix[0, 1:] / self.matrix[0, 0]
        total_weight, eps = self.tally[1:3].tolist()
        counts = self.tally[4:].cpu()
        n_rows = row_counts.effective_rows(counts)
        mean_weight = total_weight / row_counts.count_significant_rows(counts)
        design_mean, target_mean = means.split(list(self._shape))
        return Summary(n_rows, total_weight, design_mean, target_mean, self.bias, eps, mean_weight)

    def normal_equations(self) -> gram.Normal:
        """The Gram matrix of a `"gram"` state, centred if there is a bias."""
        summary, matrix = self.summary(), self.matrix
        if self.bias:
            matrix = torch.addr(matrix[1:, 1:], matrix[0, 1:], -matrix[0, 1:] / matrix[0, 0])
        return gram.Normal(matrix, summary, float(self.tally[3]))

    def fill(
        self, tiles: Iterable[Batch], eps: float | None = None, directions: Tensor | None = None
    ) -> Self:
        """Adds checked tiles; a `"gram"` state must be blank. `directions` asks for float32."""
        total, tally = None, [0.0, 0.0, 0.0, 0.0]
        counts: Any = 0
        n_unweighted = 0
        for tile in tiles:
            if not len(self.matrix):
                if not tile.count_weighted_rows():
                    continue
                self._start(tile)
                design_rows = slice(int(self.bias), int(self.bias) + tile.x.shape[1])
                if self.method == "gram":
                    total = gram.GramSum(self.matrix, design_rows, directions)
            with full_precision(tile.x.device):
                if total is None:
                    self.matrix = triangle.absorb(self.matrix, self._columns(tile, None).T)
                else:
                    total.add(self._columns(tile, directions))
            # These stay tensors until the end, so that a tile costs no sync.
            weight: Any = None if tile.weight is None else cast_to_float64(tile.weight)
            tally[0] += len(tile.x) if weight is None else weight.count_nonzero()
            tally[1] += len(tile.x) if weight is None else weight.sum()
            if weight is None:
                n_unweighted += len(tile.x)
            else:
                counts += row_counts.weight_counts(weight).to(self.matrix.device)
            own_eps = torch.finfo(tile.x.dtype).eps if tile.x.is_floating_point() else 0.0
            tally[2] = max(tally[2], eps or own_eps)
        if total is not None:
            self.matrix, tally[3] = total.result()
        if len(self.matrix):
            counts += n_unweighted * row_counts.weight_counts(self.matrix.new_ones(1))
            added = torch.cat([self.matrix.new_tensor([float(n) for n in tally]), counts])
            self.tally = (
                _merged_tally(torch.stack([self.tally, added])) if len(self.tally) else added
            )
        return self

    def reduced(self, group: Group) -> "LeastSquares":
        """The state of all ranks' rows, the same on each. Its traffic does not depend on N."""
        if group is None:
            return self
        whole, is_gram = self._blank(), self.method == "gram"
        names = self.lazy_buffer_names[1:] if is_gram else self.lazy_buffer_names
        shares = distributed.gather_results(
            group, lambda: {n: self.get_buffer(n).cpu() for n in names}
        )
        shares = [share for share in shares if len(share["tally"])]
        if not is_gram or not shares:
            for share in shares:
                part = self._blank()
                part.load_state_dict(share)
                whole.merge(part)
            return whole
        shapes = {(len(share["design_shift"]), len(share["target_shift"])) for share in shares}
        if len(shapes) > 1:
            raise checks.make_argument_error(
                "rows", "the same (columns, outputs) on every rank", sorted(shapes)
            )
        shifts = [shares[0][name].to(self.matrix.device) for name in names[:2]]
        whole.design_shift, whole.target_shift = shifts
        for share in shares:
            whole._merge_fingerprint(share["fingerprint"])
        whole.tally = _merged_tally(torch.stack([s["tally"] for s in shares])).to(shifts[0].device)
        whole.matrix = shifts[0].new_zeros((sum(whole._shape) + self.bias,) * 2)
        with distributed.all_reduce_sum(group, whole.matrix):
            if len(self.matrix):
                whole.matrix += self._about(*shifts)
        return whole

    def _merge_fingerprint(self, fingerprint: Tensor) -> None:
        if not len(self.fingerprint):
            self.fingerprint = fingerprint.to(self.design_shift.device, copy=True)
        elif fingerprint.tolist() not in ([], self.fingerprint.tolist()):
            raise checks.make_argument_error(
                "other",
                "a state of the same centres, widths and basis",
                "a state of different ones",
                "Call least_squares on one network, and do not train it between the calls",
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if (matrix := state_dict.get(prefix + "matrix")) is not None:
            # Formats 1 and 2 have no `fingerprint`.
            state_dict.setdefault(prefix + "fingerprint", matrix.new_empty(0))
        super()._load_from_state_dict(state_dict, prefix, *args)
        if len(self.tally) == 4:
            # A state that was stored without `weight_counts` has its rows at their mean weight.
            counts = self.tally[0] * row_counts.weight_counts(self.tally[1:2] / self.tally[0])
            self.tally = torch.cat([self.tally, counts])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "fingerprint" not in self._buffers:
            self.register_buffer("fingerprint", self.matrix.new_empty(0))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # A parent's cast must not round the state, so it only follows to the device.
        device = fn(torch.empty(0, device=self.matrix.device)).device
        return super()._apply(lambda tensor: tensor.to(get_float64_device(device)), recurse)

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.design_shift), len(self.target_shift)

    def _blank(self) -> "LeastSquares":
        placed = self._device_is_set or len(self.matrix)
        return LeastSquares(**self.options(), device=self.matrix.device if placed else None)

    def _start(self, tile: Batch) -> None:
        device = get_float64_device(self._get_device_and_dtype(tile.x)[0])
        assert tile.y is not None
        require_room(tile.x.shape[1] + tile.y.shape[1], self.method, device, "centres and outputs")
        tile = tile if tile.weight is None else tile.take(tile.weight > 0)
        assert tile.y is not None
        # The design's shift is a float32 number, so that a float32 tile subtracts exactly it.
        means = cast_to_float64(tile.x).mean(0)
        means = means.float().double() if tile.x.dtype != torch.float64 else means
        self.design_shift = means.to(device) * self.bias
        self.target_shift = cast_to_float64(tile.y).mean(0).to(device) * self.bias
        self.matrix = self.design_shift.new_zeros((sum(self._shape) + self.bias,) * 2)
        self.fingerprint = self.matrix.new_empty(0)

    def _columns(self, tile: Batch, directions: Tensor | None) -> Tensor:
        """The tile's weighted columns as rows, with a spare row for each of `directions`."""
        assert tile.y is not None
        like, first = self.matrix if directions is None else directions, int(self.bias)
        size, last = len(self.matrix), first + tile.x.shape[1]
        n_spare = 0 if directions is None else like.shape[1]
        columns = allocation.empty(like, size + n_spare, len(tile.x))
        columns[:first] = 1
        shift = self.design_shift.to(like.dtype).to(like.device)
        if tile.x.dtype == like.dtype:
            torch.sub(tile.x.T.to(like.device), shift[:, None], out=columns[first:last])
        else:
            columns[first:last].copy_(tile.x.T).sub_(shift[:, None])
        columns[last:size] = (tile.y.to(self.matrix.device) - self.target_shift).to(like.dtype).T
        if tile.weight is not None:
            columns[:size] *= tile.weight.to(like.device).to(like.dtype).sqrt()
        return columns

    def _about(self, design_shift: Tensor, target_shift: Tensor) -> Tensor:
        """`matrix` as it would be with other shifts."""
        if not self.bias:
            return self.matrix
        own = torch.cat([self.design_shift, self.target_shift])
        change = own - torch.cat([design_shift, target_shift]).to(own.device)
        matrix = self.matrix.clone()
        matrix[:, 1:] += torch.outer(matrix[:, 0], change)
        if self.method == "gram":
            matrix[1:] += torch.outer(change, matrix[0])
        return matrix


def _merged_tally(tallies: Tensor) -> Tensor:
    total = tallies.sum(0)
    total[2], total[3] = tallies[:, 2].max(), tallies[:, 3].norm()
    return total
