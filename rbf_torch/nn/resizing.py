"""Adding, removing and reviving the centres of a network while an optimizer trains it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rbf_torch import checks
from rbf_torch.batches import Source
from rbf_torch.conversion import convert_to_rows, convert_to_tensor
from rbf_torch.nn import optimizer_state
from rbf_torch.nn.center_state import GIVEN, require_stored
from rbf_torch.nn.dead_centers import find_dead_centers, iterate_tiles
from rbf_torch.nn.layer import RBFLayer
from rbf_torch.nn.rollback import restore_on_failure
from rbf_torch.nn.sharding import is_sharded
from rbf_torch.ops.neighbors.metrics import nearest
from rbf_torch.ops.precision import cast_to_float64


class Selection(NamedTuple):
    """For each new centre of each group, `(G, M)`: the old one that it copies, and if it is new."""

    source_index: Tensor
    is_new: Tensor

    def select_entries(self, tensor: Tensor, axis: int, clears_new: bool) -> Tensor:
        """Resize `tensor`, whose `axis` runs over the old centres of all groups."""
        entries = tensor.detach().movedim(axis, 0).unflatten(0, (len(self.source_index), -1))
        group = torch.arange(len(self.source_index), device=tensor.device)[:, None]
        entries = entries[group, self.source_index.to(tensor.device)]
        if clears_new:
            entries[self.is_new.to(tensor.device)] = 0
        return entries.flatten(0, 1).movedim(0, axis).contiguous()


@torch.no_grad()
def add_centers(layer: RBFLayer, linear: nn.Linear, centers: Any, optimizer: Any) -> None:
    optimizers = _check_network(layer, linear, optimizer)
    old = layer.centers
    points = convert_to_rows("centers", centers, old.shape[-1]).to(old.dtype).to(old.device)
    points = points[None] if points.ndim == 1 else points
    if points.shape[:-2] != old.shape[:-2]:
        expected = f"shape ({f'{layer.groups}, ' * (old.ndim == 3)}new centres, {old.shape[-1]})"
        raise checks.make_argument_error("centers", expected, tuple(points.shape))
    checks.check_finite("centers", points)
    if not points.shape[-2]:
        return
    shape = layer.groups, -1, old.shape[-1]
    neighbors = nearest(points.reshape(shape), old.reshape(shape))[0].clamp(min=0)
    kept = torch.arange(old.shape[-2], device=old.device).expand(layer.groups, -1)
    index = torch.cat([kept, neighbors], 1)
    is_new = (torch.arange(index.shape[1], device=old.device) >= old.shape[-2]).expand_as(index)
    _apply_selection(
        layer, linear, Selection(index, is_new), optimizers, torch.cat([old, points], -2)
    )


@torch.no_grad()
def remove_centers(layer: RBFLayer, linear: nn.Linear, mask: Any, optimizer: Any) -> None:
    optimizers = _check_network(layer, linear, optimizer)
    center_count = layer.centers.shape[-2]
    # Integers are refused, since they might be indices.
    is_bool = str(getattr(mask, "dtype", "")).endswith("bool") or (
        isinstance(mask, list | tuple) and all(isinstance(entry, bool) for entry in mask)
    )
    values = convert_to_tensor("mask", mask).to(layer.centers.device)
    if not is_bool or values.shape != (center_count,):
        received = f"{'booleans' if is_bool else values.dtype} of shape {tuple(values.shape)}"
        remedy = "Mark each centre to remove with True" + ", in all groups alike" * (
            layer.groups > 1
        )
        expected = f"booleans of shape ({center_count},)"
        raise checks.make_argument_error("mask", expected, received, remedy)
    index = (values == 0).nonzero()[:, 0].expand(layer.groups, -1)
    if not index.numel():
        received = f"True for all {center_count}"
        raise checks.make_argument_error("mask", "at least one centre to keep", received)
    if values.any():
        _apply_selection(layer, linear, Selection(index, index < 0), optimizers)


@torch.no_grad()
def revive_centers(
    layer: RBFLayer,
    linear: nn.Linear,
    data: Any,
    optimizer: Any,
    threshold: float,
    seed: int | None,
) -> Tensor:
    optimizers = _check_network(layer, linear, optimizer)
    source = Source(data, n_features=layer.in_features)
    mask = find_dead_centers(source, layer.get_rbf_parameters(), threshold)
    if mask.any():
        mask &= _find_negligible_terms(layer, linear, source, threshold).view_as(mask)
    is_new = mask.view(layer.groups, -1)
    index = torch.arange(is_new.shape[1], device=mask.device).expand_as(is_new)
    with restore_on_failure(layer, linear):
        layer._reseed_centers(mask, source, seed)
        if mask.any():
            _apply_selection(layer, linear, Selection(index, is_new), optimizers)
    return mask


def _find_negligible_terms(
    layer: RBFLayer, linear: nn.Linear, source: Source, threshold: float
) -> Tensor:
    """Return a mask of the centres whose term stays below `threshold` of each output's spread.

    A far centre can matter through a large weight, or through a basis with heavy tails.
    """
    weight = cast_to_float64(linear.weight)
    peak, (total, squares) = weight.new_zeros(weight.shape[1]), weight.new_zeros(2, len(weight))
    row_count = 0
    for x in iterate_tiles(source, layer.centers):
        phi = cast_to_float64(layer(x))
        out = phi @ weight.T
        peak, row_count = peak.maximum(phi.abs().amax(0)), row_count + len(x)
        total += out.sum(0)
        squares += out.square().sum(0)
    spread = (squares / row_count - (total / row_count).square()).clamp(min=0).sqrt()
    is_negligible = (weight.abs() * peak <= threshold * spread[:, None]).all(0)
    # If no centre is active, the outputs have no spread to compare with.
    return (is_negligible | (peak.max() <= threshold)).to(linear.weight.device)


@torch.no_grad()
def match_center_count(layer: RBFLayer, linear: nn.Linear, center_count: int) -> None:
    """Give the tensors the shapes of a state dict that is about to overwrite them."""
    _check_network(layer, linear, None)
    index = torch.zeros(layer.groups, center_count, dtype=torch.long, device=layer.centers.device)
    _apply_selection(layer, linear, Selection(index, index == 0), [])


def _check_network(layer: RBFLayer, linear: nn.Linear, optimizer: Any) -> list[Optimizer]:
    """Return the optimizers."""
    require_stored(linear, "weight")
    tensors = [*layer._get_center_tensors().values(), linear.weight]
    if any(map(is_sharded, tensors)):
        remedy = "Resize the network before it is sharded"
        raise checks.make_argument_error("network", "unsharded parameters", "FSDP shards", remedy)
    return optimizer_state.list_optimizers(optimizer, tensors)


class _Change(NamedTuple):
    module: nn.Module
    name: str
    values: Tensor
    grad: Tensor | None
    states: list[dict[str, Any]]  # for each optimizer


# Tensors made in inference mode could not be trained.
@torch.inference_mode(False)
@torch.no_grad()
def _apply_selection(
    layer: RBFLayer,
    linear: nn.Linear,
    selection: Selection,
    optimizers: list[Optimizer],
    centers: Tensor | None = None,
) -> None:
    """Compute every new tensor first, so that a failure changes nothing."""
    is_meta = layer.centers.is_meta
    stage = GIVEN if is_meta else min(layer._get_pending_stage_count(), GIVEN)
    names = [(layer, name) for name in layer._get_center_tensors()] + [(linear, "weight")]
    changes = [_compute_change(module, name, selection, optimizers) for module, name in names]
    if centers is not None:
        changes[0].values.copy_(centers)
    is_resized = selection.source_index.shape[1] != layer.centers.shape[-2]
    for module, name, values, grad, states in changes:
        old = getattr(module, name)
        new = _replace_tensor(module, name, values) if is_resized else old.copy_(values)
        new.grad = grad
        for optimizer, state in zip(optimizers, states):
            optimizer_state.replace_parameter(optimizer, old, new, state)
    layer.n_centers = selection.source_index.shape[1]
    linear.in_features = layer.out_features
    if (
        is_resized
        and layer._initial_sigma is not None
        and layer._initial_sigma.ndim
        and not is_meta
    ):
        layer._initial_sigma = layer.sigma.cpu().double()
    layer._record_centers(stage)


def _compute_change(
    module: nn.Module, name: str, selection: Selection, optimizers: list[Optimizer]
) -> _Change:
    tensor, is_weight = getattr(module, name), isinstance(module, nn.Linear)
    has_groups = not is_weight and len(selection.source_index) > 1

    def select_entries(values: Tensor, clears_new: bool = True) -> Tensor:
        if not has_groups:
            return selection.select_entries(values, int(is_weight), clears_new)
        entries = selection.select_entries(values.flatten(0, 1), 0, clears_new)
        return entries.unflatten(0, selection.source_index.shape)

    axis = int(is_weight or has_groups)
    states = [optimizer_state.select_state(o, tensor, axis, select_entries) for o in optimizers]
    grad = None if tensor.grad is None else select_entries(tensor.grad)
    return _Change(module, name, select_entries(tensor, clears_new=is_weight), grad, states)


def _replace_tensor(module: nn.Module, name: str, values: Tensor) -> Tensor:
    old = getattr(module, name)
    if isinstance(old, nn.Parameter):
        values = nn.Parameter(values, old.requires_grad)
        # A backward pass through the old tensor must fail, since its gradient would be lost.
        torch.autograd.graph.increment_version(old)
        old.__class__ = optimizer_state.ReplacedParameter
    setattr(module, name, values)
    return values
