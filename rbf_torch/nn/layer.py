"""The RBF layer."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from rbf_torch import basis_functions, checks, distributed
from rbf_torch.batches import Source, move_to_device
from rbf_torch.cluster.placement import Method, place_centers
from rbf_torch.distributed import Group
from rbf_torch.nn import covariances, dead_centers, shapes, widths
from rbf_torch.nn.center_state import RANDOM, CenterState, require_stored
from rbf_torch.nn.random_centers import draw_centers
from rbf_torch.nn.rollback import restore_on_failure
from rbf_torch.nn.sharding import copy_values, gather_shards
from rbf_torch.ops.precision import get_compute_dtype, without_autocast
from rbf_torch.ops.rbf.activations import compute_activations
from rbf_torch.ops.rbf.parameters import RBFParameters, convert_log_sigma, get_log_sigma_range
from rbf_torch.randomness import make_generator
from rbf_torch.sampling import sample_rows

# Rows that widths are measured on.
WIDTH_ROWS = 2048


class RBFLayer(CenterState):
    """Activations `basis(‖x − c‖ / σ)` of M centres; the Gaussian is `exp(−‖x − c‖² / (2σ²))`.

    Args:
        in_features: D.
        n_centers: M.
        basis: The name of a built-in or registered basis, or a function of `r = ‖x − c‖ / σ`.
        sigma: A width or tensor of widths, which is kept. `None` suits unit-variance inputs, and
            lets `init_from_data` set the widths.
        sigma_per: One width per `"layer"`, `"center"`, `"feature"` or `"center_feature"`, or a
            full covariance for each centre with `"center_covariance"`.
        learn_centers: Whether the centres are a parameter or a buffer.
        learn_sigma: Likewise for the widths, `log_sigma`, and for the `shear` of a covariance.
        normalize: Whether each row's activations are divided by their sum, within each group.
        groups: G. Each of G consecutive groups of D / G features has M centres of its own.
        log_output: Whether to return the logarithm of the activations, which does not underflow.

    Shape:
        `(*, D)` to `(*, G · M)`, group by group. `centers` is `(M, D)`, and `sigma` is `()`,
        `(M,)`, `(D,)` or `(M, D)`. With G > 1 they have a leading G, and D / G in place of D.
    """

    log_sigma: Tensor
    shear: Tensor
    # Layers that were pickled before format 3 lack these attributes.
    groups, log_output = 1, False

    def __init__(
        self,
        in_features: int,
        n_centers: int,
        *,
        basis: str | basis_functions.Function = "gaussian",
        sigma: Any = None,
        sigma_per: str = "center",
        learn_centers: bool = True,
        learn_sigma: bool = True,
        normalize: bool = False,
        groups: int = 1,
        log_output: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = checks.check_integer("in_features", in_features)
        self.n_centers = checks.check_integer("n_centers", n_centers)
        self.groups = checks.check_integer("groups", groups)
        if self.in_features % self.groups:
            raise checks.make_argument_error(
                "groups", f"a divisor of in_features={self.in_features}", self.groups
            )
        self.sigma_per = checks.check_choice("sigma_per", sigma_per, widths.SIGMA_PER)
        self.basis, self.normalize, self.log_output = basis, bool(normalize), bool(log_output)
        basis_functions.resolve_basis(basis, self.log_output)
        center_shape = self._get_center_shape(self.n_centers)
        tensors = {
            "centers": (center_shape, learn_centers),
            "log_sigma": (widths.get_shape(self.sigma_per, center_shape), learn_sigma),
        }
        if self._has_covariances:
            covariances.check_size(center_shape)
            tensors["shear"] = (*center_shape, center_shape[-1]), learn_sigma
        for name, (shape, is_learned) in tensors.items():
            tensor = torch.empty(shape, device=device, dtype=checks.check_floating_dtype(dtype))
            if is_learned:
                self.register_parameter(name, nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)
        self._initial_sigma = None if sigma is None else self._convert_sigma(sigma)
        self._register_status()
        self.reset_parameters()

    @classmethod
    def from_centers(cls, centers: Any, **options: Any) -> Self:
        """A layer on a copy of `centers`, `(M, D)` or `(G, M, D / G)`, with their dtype and device.

        Unless `sigma` is given, the widths follow from the centres' spacing.
        """
        points, options = shapes.infer_layer_options(centers, options)
        rows = shapes.join_groups(points)
        layer = cls(rows.shape[1], len(rows), **options)
        layer.place(points, rows)
        return layer

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws random centres of unit variance, and restores the constructor's widths."""
        # Arithmetic on the meta device gains nothing, and takes seconds to import.
        if self.centers.is_meta:
            return
        like = self.centers
        centers = torch.empty(like.shape, device=like.device, dtype=like.dtype)
        draw_centers(centers)
        self._write_centers(centers, RANDOM)
        given, basis = self._initial_sigma, basis_functions.resolve_basis(self.basis)
        self.sigma = widths.default_width(like.shape[-1]) * basis.width if given is None else given
        self.sigma_is_auto.fill_(given is None)

    @property
    def out_features(self) -> int:
        """G · M."""
        return self.groups * self.n_centers

    @property
    def sigma(self) -> Tensor:
        """The widths. Assign to set them in place, which also makes a covariance diagonal."""
        return convert_log_sigma(self.log_sigma).to(self.log_sigma.dtype)

    @sigma.setter
    def sigma(self, value: Any) -> None:
        self._write_widths(self._convert_sigma(value))
        self.sigma_is_auto.fill_(False)

    @property
    def covariance(self) -> Tensor:
        """Each centre's Σ, `(M, D, D)`, for r² = (x − c)ᵀ Σ⁻¹ (x − c). Assign to set it."""
        if not self._has_covariances:
            return self.get_rbf_parameters().sigma.square().expand_as(self.centers).diag_embed()
        with without_autocast(self.shear.device):
            return covariances.compute_covariance(convert_log_sigma(self.log_sigma), self.shear)

    @covariance.setter
    def covariance(self, value: Any) -> None:
        checks.check_choice("sigma_per", self.sigma_per, ("center_covariance",))
        self._write_widths(*covariances.decompose_covariance(value, tuple(self.shear.shape)))
        self.sigma_is_auto.fill_(False)

    def forward(self, x: Tensor) -> Tensor:
        """The activations: `(*, D)` to `(*, G · M)`."""
        checks.check_feature_count("x", x, self.in_features)
        rows = shapes.split_groups(shapes.flatten_rows(x), self.groups)
        out = shapes.join_groups(compute_activations(rows, self.get_rbf_parameters()))
        return shapes.restore_leading_shape(out, x, self.centers.dtype)

    def init_from_data(
        self, data: Any, method: Method = "kmeans", *, seed: int | None = None, group: Group = None
    ) -> Self:
        """Places the centres in `data` and, unless `sigma` was given, sets the widths from it.

        `method` is `"random"`, `"kmeans"`, `"online_kmeans"`, `"som"`, or a configured `KMeans`,
        `OnlineKMeans` or `SOM`, of which a copy is fitted. `data` is `(*, D)` or a loader.
        """
        require_stored(self, "centers")
        generator = make_generator(seed)
        group = distributed.bind_device(group, self.centers.device)
        source = distributed.run_on_all_ranks(
            group, lambda: Source(data, n_features=self.in_features)
        )
        centers = place_centers(source, gather_shards(self.centers), method, generator, group)
        self.place(centers, sample_rows(source, WIDTH_ROWS, generator, group).rows.x)
        return self

    @torch.no_grad()
    def place(self, centers: Tensor, x: Tensor) -> None:
        """Sets the centres, and automatic widths that suit them among the rows `x`, `(N, D)`."""
        centers = centers.to(self.centers.dtype).to(self.centers.device)
        with restore_on_failure(self):
            self.set_centers(centers)
            if not centers.is_meta and self._has_auto_sigma():
                rows = shapes.split_groups(move_to_device(x, centers.device), self.groups)
                sigma = widths.from_data(centers, rows, self.sigma_per)
                self._write_widths(sigma * basis_functions.resolve_basis(self.basis).width)

    def dead_centers(self, data: Any, *, threshold: float = 1e-3) -> Tensor:
        """A mask, `(M,)` or `(G, M)`, of the centres that no row of `data` reaches.

        A row reaches a centre when a Gaussian of the centre's width would exceed `threshold` there.
        """
        source = Source(data, n_features=self.in_features)
        return dead_centers.find_dead_centers(source, self.get_rbf_parameters(), threshold)

    def revive_centers(
        self, data: Any, *, threshold: float = 1e-3, seed: int | None = None
    ) -> Tensor:
        """Moves dead centres onto the rows that are covered worst, and returns their mask.

        A readout keeps its weights for them, so in a network call its own `revive_centers`.
        """
        source = Source(data, n_features=self.in_features)
        is_dead = dead_centers.find_dead_centers(source, self.get_rbf_parameters(), threshold)
        self._reseed_centers(is_dead, source, seed)
        return is_dead

    def get_rbf_parameters(self) -> RBFParameters:
        """The layer's tensors and options, as the operations take them."""
        centers, width = self.centers, self.log_sigma
        shape = self._get_center_shape(centers.shape[-2] if centers.ndim > 1 else 0)
        if centers.shape != shape or width.shape != widths.get_shape(self.sigma_per, shape):
            shape = self._get_center_shape(self.n_centers)
            raise checks.make_argument_error(
                "centers and log_sigma",
                f"shapes {shape} and {widths.get_shape(self.sigma_per, shape)}",
                f"{tuple(centers.shape)} and {tuple(width.shape)}",
                "Use from_centers to resize a layer",
            )
        basis = basis_functions.resolve_basis(self.basis, self.log_output)
        if self._has_covariances:
            whitening = covariances.compute_whitening(convert_log_sigma(width), self.shear)
            return RBFParameters(centers, whitening, basis, self.normalize)
        if width.ndim == 0:
            width = width.expand(*shape[:-2], 1, 1)
        elif width.ndim < centers.ndim:
            width = width.unsqueeze(-2 if self.sigma_per == "feature" else -1)
        return RBFParameters(centers, width, basis, self.normalize, is_log_width=True)

    def options(self) -> dict[str, Any]:
        """The constructor's arguments as plain values, apart from those that the tensors hold."""
        return {
            "in_features": self.in_features,
            "n_centers": self.n_centers,
            "basis": basis_functions.get_basis_name(self.basis),
            "sigma_per": self.sigma_per,
            "learn_centers": isinstance(self.centers, nn.Parameter),
            "learn_sigma": isinstance(self.log_sigma, nn.Parameter),
            "normalize": self.normalize,
            "groups": self.groups,
            "log_output": self.log_output,
        }

    def extra_repr(self) -> str:
        basis = getattr(self.basis, "__name__", self.basis)
        text = f"in_features={self.in_features}, n_centers={self.n_centers}, basis={basis!r}, "
        text += f"sigma_per={self.sigma_per!r}, normalize={self.normalize}"
        text += f", groups={self.groups}" * (self.groups > 1)
        return text + ", log_output=True" * self.log_output

    def __setattr__(self, name: str, value: Any) -> None:
        """Also accept values for the widths and `centers` that `nn.Module` would refuse."""
        if name in ("sigma", "covariance"):
            # `nn.Module` would try to register a Parameter under the name of the property.
            object.__setattr__(self, name, value)
            return
        try:
            super().__setattr__(name, value)
            return
        except TypeError:
            if name != "centers":
                raise
        self.set_centers(value)

    @property
    def _has_covariances(self) -> bool:
        return self.sigma_per == "center_covariance"

    def _get_center_shape(self, center_count: int) -> tuple[int, ...]:
        shape = center_count, self.in_features // self.groups
        return shape if self.groups == 1 else (self.groups, *shape)

    def _get_center_tensors(self) -> dict[str, Tensor]:
        """Return the stored tensors that have an entry for each centre."""
        names = ["centers"] + ["log_sigma"] * ("center" in self.sigma_per)
        names += ["shear"] * self._has_covariances
        for name in names:
            require_stored(self, name)
        return {name: getattr(self, name) for name in names}

    @torch.no_grad()
    def _reseed_centers(self, mask: Tensor, source: Source, seed: int | None) -> None:
        generator = make_generator(seed)
        if not mask.any():
            return
        centers = dead_centers.reseed_centers(self.centers, mask, source, generator)
        with restore_on_failure(self):
            self.set_centers(centers)
            if self._has_auto_sigma() and not mask.all():
                for name, tensor in self._get_center_tensors().items():
                    if name != "centers":
                        tensor[mask] = tensor[~mask].mean(0)

    def _convert_sigma(self, value: Any) -> Tensor:
        return widths.convert_sigma(value, self.sigma_per, self._get_center_shape(self.n_centers))

    def _write_widths(self, sigma: Tensor, shear: Tensor | None = None) -> None:
        require_stored(self, "log_sigma")
        low, high = get_log_sigma_range(get_compute_dtype(self.log_sigma.dtype))
        if not bool(((sigma.log() >= low) & (sigma.log() <= high)).all()):
            expected = f"widths from {math.exp(low):.0e} to {math.exp(high):.0e}"
            received = f"{float(sigma.min()):.0e} to {float(sigma.max()):.0e}"
            raise checks.make_argument_error(
                "sigma", expected, received, "Rescale the data, or use float64"
            )
        if self._has_covariances:
            require_stored(self, "shear")
            copy_values(self.shear, sigma.new_zeros(()) if shear is None else shear)
        copy_values(self.log_sigma, sigma.log())
