"""Conditioning a fitted regression on new rows, as a Gaussian process of its residuals."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from rbf_torch import checks
from rbf_torch.cluster.seeding import greedy_seeds
from rbf_torch.fitting.centers import MAX_CENTERS, make_kernel
from rbf_torch.fitting.noise import invert_factor
from rbf_torch.nn.layer import RBFLayer
from rbf_torch.ops.neighbors.metrics import nearest
from rbf_torch.ops.precision import cast_like, cast_to_float64, get_float64_device
from rbf_torch.randomness import make_generator

# The fit's estimate of the amplitude counts as much as this many new rows.
PRIOR_ROWS = 4
# New rows get more noise than the training rows if that gains this much log-likelihood.
MIN_EVIDENCE = 4.0


class ResidualProcess(nn.Module):
    """A process that has seen a residual of 0 at the model's centres, and then the new rows'.

    Each centre stands for the training rows around it, so a new row counts for as much as one of
    those did. If every training row is a centre, this is the exact posterior.

    Shape:
        The network's inputs `(*, d)` to corrections of the scaled outputs `(*, T)`.
    """

    counts: Tensor  # (P,): the rows that each point stands for
    residuals: Tensor  # (P, T): their mean
    noise: Tensor  # the variance of one row, in the kernel's units
    extra_noise: Tensor  # that of a new row beyond it
    initial_amplitude: Tensor
    amplitude: Tensor  # (T,): the scaled `std` at a variance of 1
    weight: Tensor  # (P, T)
    whitening: Tensor  # (P, P), upper triangular; the model's own centres come first

    def __init__(self, layer: RBFLayer, initial_count: int, output_count: int) -> None:
        super().__init__()
        self.layer, self.initial_count, count = layer, initial_count, layer.n_centers
        shapes = {
            "counts": (count,),
            "residuals": (count, output_count),
            "extra_noise": (),
            "noise": (),
            "initial_amplitude": (output_count,),
            "amplitude": (output_count,),
            "weight": (count, output_count),
            "whitening": (count, count),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, layer.centers.new_zeros(shape))

    def forward(self, z: Tensor) -> Tensor:
        return cast_like(self._compute_covariances(z) @ self.weight, z)

    def adjust_std(self, z: Tensor, std: Tensor) -> Tensor:
        """Return the scaled `std`, `(*, T)`, of the model before the new rows, as it is after."""
        whitened = self._compute_covariances(z) @ self.whitening
        before, after = map(self._compute_variance, (whitened[..., : self.initial_count], whitened))
        # The calibrated `std` holds as far as the new rows leave the variance as it was.
        ratio = after / before
        calibrated, own = cast_to_float64(std) * ratio.sqrt(), self.amplitude * after.sqrt()
        mixed = calibrated**ratio * own ** (1 - ratio)
        return cast_like(torch.hypot(mixed, self.amplitude * self.extra_noise.sqrt()), std)

    def add_rows(self, z: Tensor, residuals: Tensor) -> "ResidualProcess":
        """Return the process with further rows."""
        points = torch.cat([self.layer.centers.detach(), cast_to_float64(z)])
        counts = torch.cat([self.counts, self.counts.new_ones(len(z))])
        columns = [counts, points, torch.cat([self.residuals, residuals])]
        if len(points) > (count := self.initial_count) + MAX_CENTERS:
            merged = _merge_points(*(part[count:] for part in columns))
            columns = [torch.cat([old[:count], new]) for old, new in zip(columns, merged)]
        layer = make_kernel(columns[1], self.layer.basis, self.layer.sigma.detach())
        result = ResidualProcess(layer, count, residuals.shape[1])
        result.counts, _, result.residuals = columns
        result.noise, result.initial_amplitude = self.noise, self.initial_amplitude
        result._factorize()
        return result

    def get_options(self) -> dict[str, Any]:
        sizes = {"initial_count": self.initial_count, "output_count": len(self.amplitude)}
        return {"layer": self.layer.options(), **sizes}

    @classmethod
    def from_options(cls, layer: Any, **sizes: int) -> Self:
        return cls(RBFLayer(**layer), **sizes)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # Its weights cancel heavily, so it follows a parent to the device, but stays in float64.
        device = fn(torch.empty(0, dtype=torch.float32, device=self.noise.device)).device
        return super()._apply(lambda tensor: tensor.to(get_float64_device(device)), recurse)

    def _factorize(self) -> None:
        kernel, count = self._compute_covariances(self.layer.centers), self.initial_count
        initial = _factorize_kernel(kernel[:count, :count], self.noise / self.counts[:count])
        cross = torch.linalg.solve_triangular(initial, kernel[:count, count:], upper=False).T
        # The covariance of the new points, given the model's centres.
        remainder = kernel[count:, count:] - cross @ cross.T
        noises = [self.noise]
        while len(remainder) and noises[-1] < 4:
            noises.append(8 * noises[-1])
        losses = [self._condition_points(remainder, noise)[2] for noise in noises]
        losses[0] -= MIN_EVIDENCE
        noise = noises[losses.index(min(losses))]
        factor, self.amplitude, _ = self._condition_points(remainder, noise)
        factor = torch.block_diag(initial, factor)
        factor[count:, :count], self.extra_noise = cross, noise - self.noise
        self.whitening, self.weight = (
            invert_factor(factor),
            torch.cholesky_solve(self.residuals, factor),
        )

    def _condition_points(self, covariance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, float]:
        """Return the new points' Cholesky factor, the amplitude and the negative log-likelihood."""
        factor = _factorize_kernel(covariance, noise / self.counts[self.initial_count :])
        # Each point's error, given the points before it, is a sample of the amplitude.
        errors = torch.linalg.solve_triangular(
            factor, self.residuals[self.initial_count :], upper=False
        )
        squares = PRIOR_ROWS * self.initial_amplitude.square() + errors.square().sum(0)
        amplitude = (squares / (PRIOR_ROWS + len(errors))).sqrt().clamp(min=1e-100)
        loss = factor.diagonal().log().sum() + (PRIOR_ROWS + len(errors)) * amplitude.log().mean()
        return factor, amplitude, float(loss)

    def _compute_covariances(self, z: Tensor) -> Tensor:
        # The constant is the prior of the bias.
        return self.layer(cast_to_float64(z)) + 1

    def _compute_variance(self, whitened: Tensor) -> Tensor:
        return (2 - whitened.square().sum(-1, keepdim=True)).clamp(min=0.0) + self.noise


def start_process(
    layer: RBFLayer, noise: float, row_count: int, outputs: Tensor, typical_std: Tensor
) -> ResidualProcess:
    """Return the process of a model of `row_count` rows, with `outputs` at `layer`'s centres."""
    process = ResidualProcess(layer, layer.n_centers, len(typical_std))
    process.noise.fill_(max(noise, 2 * layer.n_centers * torch.finfo(layer.centers.dtype).eps))
    process.counts.fill_(max(row_count / layer.n_centers, 1))
    process._factorize()
    kernel, whitening = process._compute_covariances(layer.centers), process.whitening
    from_noise = typical_std / process._compute_variance(kernel @ whitening).median().sqrt()
    # Without noise, only the function's norm for each degree of freedom shows the amplitude.
    freedom = len(kernel) - whitening.square().sum() * process.noise / process.counts[0]
    from_norm = (whitening.T @ outputs).norm(dim=0) / freedom.clamp(min=1).sqrt()
    process.initial_amplitude = from_noise.maximum(from_norm)
    return process


def _merge_points(counts: Tensor, points: Tensor, residuals: Tensor) -> list[Tensor]:
    """Return the totals and means of half of `MAX_CENTERS` groups of neighbouring points."""
    seeds = greedy_seeds(
        points[None], counts[None], MAX_CENTERS // 2, make_generator(0), rough=True
    )
    groups, ids = nearest(points[None], seeds)[0, 0].unique(return_inverse=True)
    totals = counts.new_zeros(len(groups)).index_add_(0, ids, counts)
    fractions = (counts / totals[ids])[:, None]
    return [totals] + [
        part.new_zeros(len(groups), part.shape[1]).index_add_(0, ids, part * fractions)
        for part in (points, residuals)
    ]


def _factorize_kernel(kernel: Tensor, noise: Tensor) -> Tensor:
    """Return the Cholesky factor, with the least extra noise that rounding requires."""
    jitter = 2 * (len(kernel) + 1) * torch.finfo(kernel.dtype).eps
    while jitter < 1:
        factor, info = torch.linalg.cholesky_ex(kernel + (noise + jitter).diag())
        if not info:
            return factor
        jitter *= 16
    raise checks.make_argument_error("X", "rows with finite activations", "an overflow")
