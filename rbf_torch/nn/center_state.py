"""The centres of a layer, and the record of where they came from."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from rbf_torch import checks
from rbf_torch.conversion import convert_to_rows
from rbf_torch.nn.rollback import restore_on_failure
from rbf_torch.nn.sharding import copy_values, gather_shards

# Values of `pending_stage_count`. Random centres need data and then a readout; given ones need
# only a readout. It decreases until `reset_parameters`.
RANDOM, GIVEN, TRAINED = 2, 1, 0
# These buffers do not affect the activations. They are floating-point, because weight averaging
# does arithmetic on every buffer.
STATUS_BUFFER_NAMES = ("sigma_is_auto", "pending_stage_count", "centers_snapshot")


class CenterState(nn.Module):
    """The part of `RBFLayer` that writes its centres, and knows whether training has moved them."""

    centers: Tensor
    sigma_is_auto: Tensor
    pending_stage_count: Tensor
    # Entries of the centres as they were drawn or given. Any later write shows as a difference.
    centers_snapshot: Tensor

    @property
    def is_initialized(self) -> bool:
        """Whether the centres were given, placed in data or trained, rather than only drawn."""
        return self._get_pending_stage_count() < RANDOM

    @property
    def is_trained(self) -> bool:
        """Whether the centres have changed since they were set, or a readout was solved on them."""
        return self._get_pending_stage_count() == TRAINED

    def mark_trained(self) -> None:
        """Record that other weights depend on these centres, so that `InitFromData` keeps both."""
        self.pending_stage_count.fill_(TRAINED)

    def set_centers(self, centers: Any) -> None:
        """Copy `centers` in place, so that an optimizer keeps training them."""
        points = convert_to_rows("centers", centers, self.centers.shape[-1]).to(self.centers.dtype)
        if points.shape != self.centers.shape:
            expected, remedy = f"shape {tuple(self.centers.shape)}", "Use from_centers to resize"
            raise checks.make_argument_error("centers", expected, tuple(points.shape), remedy)
        if not self.centers.is_meta:
            checks.check_finite("centers", points)
            with restore_on_failure(self):
                self._write_centers(points, min(self._get_pending_stage_count(), GIVEN))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "pending_stage_count" not in self._buffers:
            self._buffers.update(_migrate_status(self.sigma_is_auto, self.centers))
            for name in ("_precision", "_is_loading"):
                self.__dict__.pop(name, None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        sigma_is_auto = state_dict.get(prefix + "sigma_is_auto")
        if sigma_is_auto is not None and prefix + "pending_stage_count" not in state_dict:
            centers = state_dict.get(prefix + "centers", self.centers)
            status = _migrate_status(sigma_is_auto, centers)
            state_dict.update({prefix + name: buffer for name, buffer in status.items()})
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _register_status(self) -> None:
        for name, buffer in _make_status_buffers(self.centers).items():
            self.register_buffer(name, buffer)

    def _get_pending_stage_count(self) -> int:
        # Pruning and parametrizations compute `centers` from a tensor under another name.
        stored = getattr(self, "centers_orig", self.centers)
        if parametrize.is_parametrized(self, "centers"):
            stored = getattr(self.get_submodule("parametrizations.centers"), "original", stored)
        entries = _sample_diagonal(gather_shards(stored))
        is_unchanged = torch.equal(entries, self.centers_snapshot.to(entries))
        return round(float(self.pending_stage_count)) if is_unchanged else TRAINED

    def _has_auto_sigma(self) -> bool:
        return bool(self.sigma_is_auto.round())

    def _write_centers(self, centers: Tensor, pending_stage_count: int) -> None:
        require_stored(self, "centers")
        copy_values(self.centers, centers)
        self._record_centers(pending_stage_count)

    def _record_centers(self, pending_stage_count: int) -> None:
        entries = _sample_diagonal(gather_shards(self.centers))
        if entries.shape != self.centers_snapshot.shape:
            self.centers_snapshot = entries
        self.centers_snapshot.copy_(entries)
        self.pending_stage_count.fill_(pending_stage_count)


def require_stored(module: nn.Module, name: str) -> None:
    """Raise if `name` is recomputed on each use, which would discard a write into it."""
    if name not in module._parameters and name not in module._buffers:
        raise checks.make_argument_error(
            name,
            "a parameter or buffer to write into",
            "a parametrized or pruned tensor",
            "Set it before you register the parametrization or prune",
        )


def _sample_diagonal(centers: Tensor) -> Tensor:
    """Return the wrapped diagonal, `(max(M, D),)`, which has an entry of every row and column."""
    centers = centers.flatten(0, -2)
    index = torch.arange(max(centers.shape), device=centers.device)
    return centers[index % centers.shape[0], index % centers.shape[1]]


def _make_status_buffers(centers: Tensor) -> dict[str, Tensor]:
    """Return the status of a trained layer with given widths."""
    shapes = ((), (), (max(centers.shape[:-1].numel(), centers.shape[-1]),))
    return {
        name: torch.zeros(shape, device=centers.device, dtype=centers.dtype)
        for name, shape in zip(STATUS_BUFFER_NAMES, shapes)
    }


def _migrate_status(sigma_is_auto: Tensor, centers: Tensor) -> dict[str, Tensor]:
    """Return the status of a layer of format 1 or 2, which stored only a bool `sigma_is_auto`.

    Such a layer counts as trained, so that its centres are never replaced implicitly.
    """
    return _make_status_buffers(centers) | {"sigma_is_auto": sigma_is_auto.to(centers.dtype)}
