"""The geometry of a map: where its units lie, and how far each one's pull spreads."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.ops.tiling import make_row_slices

# Each takes the squared grid distance and σ.
NEIGHBORHOODS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "gaussian": lambda d2, sigma: (d2 * (-0.5 / math.log(2) / sigma**2)).exp2_(),
    "bubble": lambda d2, sigma: (d2 <= sigma**2 * (1 + 1e-9)).to(d2.dtype),
    "triangle": lambda d2, sigma: (1 - d2.sqrt() / (2 * sigma)).clamp_(min=0),
    # It turns negative at 2σ. Turning at σ, it would push as hard as it pulls on a plane.
    "mexican_hat": lambda d2, sigma: (1 - d2 / (4 * sigma**2)) * (d2 / (-2 * sigma**2)).exp_(),
}
HEXAGON_PITCH = math.sqrt(3) / 2
# Smoothing an axis at a time needs a matrix of its length squared, so longer axes go by tiles.
LONGEST_SEPARABLE = 1024
MAX_UNITS = 2**22


class Grid:
    """`rows × cols` units one apart, numbered row by row.

    On a hexagonal grid odd rows sit half a unit to the right, and rows are √3 / 2 apart.
    """

    def __init__(self, shape: Any, topology: str = "rectangular", periodic: bool = False) -> None:
        shape = shape.tolist() if hasattr(shape, "tolist") else shape
        sides = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        if len(sides) not in (1, 2):
            raise checks.make_argument_error("shape", "a chain's length or (rows, cols)", shape)
        self.shape = tuple(checks.check_integer("shape", side) for side in sides)
        self.rows, self.cols = (1, *self.shape)[-2:]
        self.size = self.rows * self.cols
        if self.size > MAX_UNITS:
            raise checks.make_argument_error(
                "shape", f"at most {MAX_UNITS:,} units", f"{self.size:,}"
            )
        self.topology = checks.check_choice("topology", topology, ("rectangular", "hexagonal"))
        self.periodic = bool(periodic)
        self.is_hexagonal = self.topology == "hexagonal"
        if self.periodic and self.is_hexagonal and self.rows % 2 and self.rows > 1:
            remedy = "Shifted and unshifted rows must alternate across the seam"
            raise checks.make_argument_error(
                "shape", "an even number of rows on a hexagonal torus", shape, remedy
            )
        self._pitch = HEXAGON_PITCH if self.is_hexagonal else 1.0

    def coordinates(self, units: Tensor) -> Tensor:
        """Row and column of each unit: `(*,)` to `(*, 2)`. Unit −1 gives (−1, −1)."""
        cells = torch.stack([units // self.cols, units % self.cols], -1)
        return torch.where(units.unsqueeze(-1) < 0, -1, cells)

    def positions(self, device: Any = "cpu") -> Tensor:
        """Each unit's (x, y) in the plane, `(units, 2)`, in float64."""
        return torch.stack(self._position(torch.arange(self.size, device=device)), 1)

    def squared_distances(self, a: Tensor, b: Tensor) -> Tensor:
        """Between the units `a` and `b`, which broadcast; the short way round if periodic."""
        (ax, ay), (bx, by) = self._position(a), self._position(b)
        return self._across(ax - bx) + self._down(ay - by)

    def diameter(self) -> float:
        """The distance from a corner to the farthest unit."""
        units = torch.arange(self.size, device="cpu")
        return float(self.squared_distances(units[:1], units).max().sqrt())

    def are_adjacent(self, a: Tensor, b: Tensor) -> Tensor:
        """Whether units touch. On a rectangular grid, touching at a corner counts."""
        return self.squared_distances(a, b) < 2.5

    def edges(self) -> Tensor:
        """Each pair of units that are one apart, `(pairs, 2)`, on the CPU."""
        units = torch.arange(self.size, device="cpu")
        row, col = self.coordinates(units).T
        others = [
            (row + down) % self.rows * self.cols + (col + across) % self.cols
            for down, across in ((0, 1), (1, -1), (1, 0), (1, 1))
        ]
        pairs = torch.stack([units.repeat(4), torch.cat(others)], 1)
        pairs = pairs[(self.squared_distances(*pairs.T) - 1).abs() < 1e-6]
        return pairs.sort(1).values.unique(dim=0)

    def smooth(self, values: Tensor, neighborhood: str, sigma: float) -> Tensor:
        """`out[j] = Σ_i h(i, j) · values[i]` for float64 `values`, `(units, C)`."""
        if neighborhood == "gaussian" and max(self.rows, self.cols) <= LONGEST_SEPARABLE:
            return self._smooth_by_axes(values, sigma)
        units, out = torch.arange(self.size, device=values.device), torch.empty_like(values)
        used = values.any(1).nonzero()[:, 0]
        sources = values[used]
        for tile in make_row_slices(self.size, len(used), values.dtype, values.device):
            distances = self.squared_distances(units[tile, None], used)
            out[tile] = NEIGHBORHOODS[neighborhood](distances, sigma) @ sources
        return out

    def distances_from(self, device: torch.device) -> Callable[[int], Tensor]:
        """Maps a unit to its squared distances, `(rows, cols)`, which are views of one table."""
        row = torch.arange(1 - self.rows, self.rows, dtype=torch.float64, device=device)[:, None]
        col = torch.arange(1 - self.cols, self.cols, dtype=torch.float64, device=device)
        down, shift = self._down(row * self._pitch), row % 2 / 2 * self.is_hexagonal
        tables = [down + self._across(col + side * shift) for side in (1, -1)]

        def distances(unit: int) -> Tensor:
            own_row, own_col = divmod(unit, self.cols)
            first = (self.rows - 1 - own_row) * len(col) + self.cols - 1 - own_col
            return tables[own_row % 2].as_strided((self.rows, self.cols), (len(col), 1), first)

        return distances

    def _smooth_by_axes(self, values: Tensor, sigma: float) -> Tensor:
        """A Gaussian is a product over the axes; on hexagons, one for each pair of row parities."""
        gaussian, step = NEIGHBORHOODS["gaussian"], 2 if self.is_hexagonal else 1
        row, col = (
            torch.arange(n, dtype=values.dtype, device=values.device)
            for n in (self.rows, self.cols)
        )
        down = gaussian(self._down((row[:, None] - row) * self._pitch), sigma)
        values = values.view(self.rows, self.cols, -1)
        out = torch.zeros_like(values)
        for target in range(min(step, self.rows)):
            for source in range(min(step, self.rows)):
                across = gaussian(self._across(col[:, None] - col + (target - source) / 2), sigma)
                spread = (across @ values[source::step]).flatten(1)
                out[target::step] += (down[target::step, source::step] @ spread).view(
                    -1, *out.shape[1:]
                )
        return out.view(self.size, -1)

    def _position(self, units: Tensor) -> tuple[Tensor, Tensor]:
        row, col = (units // self.cols).double(), (units % self.cols).double()
        return col + row % 2 / 2 * self.is_hexagonal, row * self._pitch

    def _across(self, offset: Tensor) -> Tensor:
        return self._squared(offset, self.cols)

    def _down(self, offset: Tensor) -> Tensor:
        return self._squared(offset, self.rows * self._pitch)

    def _squared(self, offset: Tensor, period: float) -> Tensor:
        return (offset - period * (offset / period).round() if self.periodic else offset).square()
