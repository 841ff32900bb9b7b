"""Keeping optimizers in step with parameters whose entries are selected or replaced."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from rbf_torch import checks

# Adafactor averages these statistics over an axis of their parameter.
REDUCED_AXES = {"row_var": -1, "col_var": -2}


class ReplacedParameter(nn.Parameter):
    """A parameter that a resize has replaced. An optimizer that still holds it would skip it."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "This parameter was replaced when its network changed its number of centres. Pass "
            "optimizer= to add_centers and remove_centers, or create the optimizer afterwards."
        )


def list_optimizers(optimizer: Any, tensors: Iterable[Tensor]) -> list[Optimizer]:
    """Return a user's `optimizer` as a list, of which at least one trains any of `tensors`."""
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for entry in optimizers:
        if not isinstance(entry, Optimizer):
            expected = "a torch.optim.Optimizer, a list of them or None"
            raise checks.make_argument_error("optimizer", expected, type(entry).__name__)
    groups = [group for entry in optimizers for group in entry.param_groups]
    if {id(tensor) for group in groups for tensor in group["params"]}.isdisjoint(map(id, tensors)):
        received = "one without its centres, widths or weights"
        raise checks.make_argument_error("optimizer", "one that trains this network", received)
    return optimizers


def select_state(
    optimizer: Optimizer, parameter: Tensor, axis: int, select: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """Return the state of `parameter`, with `select` applied to each tensor that has its `axis`."""
    state = dict(optimizer.state.get(parameter, {}))
    for key, value in state.items():
        has_axis = REDUCED_AXES.get(key) != axis - parameter.ndim
        if isinstance(value, Tensor) and value.ndim == parameter.ndim and has_axis:
            state[key] = select(value.expand_as(parameter))
            if key in REDUCED_AXES:
                state[key] = state[key].narrow(REDUCED_AXES[key], 0, 1).clone()
    return state


def replace_parameter(
    optimizer: Optimizer, old: Tensor, new: Tensor, state: dict[str, Any]
) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [new if tensor is old else tensor for tensor in group["params"]]
    if optimizer.state.pop(old, None):
        optimizer.state[new] = state
    # Lightning wraps its optimizers.
    if isinstance(inner := getattr(optimizer, "optimizer", optimizer), LBFGS):
        # Its history is of all parameters as one vector.
        inner.state.clear()
        inner._numel_cache = None
