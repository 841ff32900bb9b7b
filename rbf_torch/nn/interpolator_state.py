"""The buffers of an interpolator: how they are moved, saved and loaded."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from rbf_torch import basis_functions
from rbf_torch.ops.precision import get_float64_device

# Formats 1 and 2 lack these, which are then empty.
_FORMAT3_STATE = ("smoothing", "diagonal_terms", "point_ids", "fractions", "is_sigma_auto")
BUFFER_NAMES = ("points", "sigma", "frame", "weight", "tail", *_FORMAT3_STATE)


class InterpolatorState(nn.Module):
    """Everything but `like` is in float64, whatever the module is cast to."""

    points: Tensor
    sigma: Tensor
    frame: Tensor
    weight: Tensor  # (T, P); with `neighbors`, the values themselves
    tail: Tensor
    smoothing: Tensor
    diagonal_terms: Tensor  # the factor that scales `smoothing` to `sigma`, and the jitter
    point_ids: Tensor
    fractions: Tensor
    is_sigma_auto: (
        Tensor  # with `neighbors`, `sigma` is then in units of each neighbourhood's radius
    )
    like: Tensor  # empty; it holds the dtype of the result
    basis: str | basis_functions.Function
    degree: int
    neighbors: int | None = None
    # A `SpatialIndex` or a `Factorization`, which is compared with the buffers before each use.
    _cache: Any = None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the results."""
        return self.like.dtype

    def options(self) -> dict[str, Any]:
        """Plain values from which a model file makes a module of the same shape."""
        shapes = {name: tuple(self.get_buffer(name).shape) for name in BUFFER_NAMES}
        return {
            "basis": basis_functions.get_basis_name(self.basis),
            "degree": self.degree,
            "shapes": shapes,
            "neighbors": self.neighbors,
        }

    @classmethod
    def from_options(
        cls,
        basis: str,
        degree: int,
        shapes: dict[str, tuple[int, ...]],
        neighbors: int | None = None,
    ) -> Self:
        """An interpolator that is ready for a state dict."""
        self = cls.__new__(cls)
        self._set_up(
            torch.float64, {name: torch.empty(shapes.get(name, 0)) for name in BUFFER_NAMES}
        )
        self.basis, self.degree = basis, degree
        self.neighbors = neighbors
        return self

    def extra_repr(self) -> str:
        text = f"points={tuple(self.points.shape)}, basis={self.basis!r}, degree={self.degree}"
        return text + f", neighbors={self.neighbors}" * bool(self.neighbors)

    def _set_up(self, dtype: torch.dtype, buffers: dict[str, Tensor]) -> None:
        """Give the module these buffers, and no others or hooks."""
        nn.Module.__init__(self)
        for name, tensor in (
            buffers | {"like": buffers["points"].new_empty(0, dtype=dtype)}
        ).items():
            self.register_buffer(name, tensor)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # A cast changes the dtype of the result. The solution itself stays in float64.
        self.like = fn(self.like)
        for name in BUFFER_NAMES:
            setattr(self, name, self.get_buffer(name).to(get_float64_device(self.like.device)))
        self._cache = None
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name in _FORMAT3_STATE if prefix + "points" in state_dict else ():
            stored = state_dict.setdefault(prefix + name, torch.empty(0, device="cpu"))
            self.register_buffer(name, torch.empty_like(stored, device=self.points.device))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in _FORMAT3_STATE:
            self._buffers.setdefault(name, self.points.new_empty(0))
