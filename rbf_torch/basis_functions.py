"""Radial functions of r = ‖x − c‖ / σ.

Each starts from u = scale · r², which is what one matrix product yields, or from its root. The
functions work in place where they can, but only in ways that autograd can follow.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rbf_torch import checks

Function = Callable[[Tensor], Tensor]

LN2 = math.log(2)
LOG2E = 1 / LN2
LOG_PREFIX = "log_"


@dataclass(frozen=True)
class Basis:
    name: str
    # Of s, which is √u if `rooted` and u if not. It overwrites s unless the slope reads s.
    value: Function
    scale: float = 1.0
    rooted: bool = False
    # d value / du = gain · slope(s, value, out). It may write in `out`, and gets None for an s
    # that it does not read.
    slope: Callable[..., Tensor] | None = None
    gain: float = 1.0
    slope_reads_s: bool = False
    # log2(value(s)), where the value underflows far away. The slope is then linear in the value.
    log2: Function | None = None
    # Value and d value / du at u = 0, where a root or logarithm hides them from autograd.
    at_center: tuple[float, float] | None = None
    # Near u = 0, autograd would get the second derivative as a difference of huge terms.
    cancels: bool = False
    # The value changes like r at a centre, so an error of ε in u shows as √ε.
    cusp: bool = False
    # The value tends to zero as r grows.
    decays: bool = False
    # Multiplies automatic widths, so that every bump falls off about as fast as the Gaussian.
    width: float = 1.0
    # The value is zero at some finite r; for a logarithm, the value of its basis is.
    has_zeros: bool = False
    is_logarithm: bool = False

    def argument(self, u: Tensor) -> Tensor:
        """s, written over u."""
        return u.sqrt_() if self.rooted else u


def _zero_at_center(quotient: Tensor) -> Tensor:
    # A NaN row still shows in the gradients, through the row itself.
    return quotient.nan_to_num_(0.0, 0.0, 0.0)


def _decay(r: Tensor) -> Tensor:
    return (r * -LOG2E).exp2_()


def _matern32(r: Tensor) -> Tensor:
    decay = _decay(r)
    return torch.addcmul(decay, decay, r)


def _matern52_polynomial(r: Tensor) -> Tensor:
    return torch.addcmul(r, r, r, value=1 / 3).add_(1)


def _matern52_slope(r: Tensor, value: Tensor, out: Tensor) -> Tensor:
    return torch.add(r, 1, out=out).div_(_matern52_polynomial(r)).mul_(value)


def _inverse(value: Tensor, out: Tensor) -> Tensor:
    # `reciprocal` takes three times as long on a CPU.
    return torch.div(value.new_ones(()), value, out=out)


def _wendland(r: Tensor) -> Tensor:
    rest = (1 - r).clamp(min=0)
    return torch.rsub(rest, 5, alpha=4).mul_(rest.square().square_())


def _rooted(name: str, value: Function, slope: Any, gain: float, **rest: Any) -> Basis:
    return Basis(name, value, rooted=True, slope=slope, gain=gain, slope_reads_s=True, **rest)


# exp2 throughout: it is faster than exp, and does not slow down where it underflows.
_BUILT_IN = (
    Basis(
        "gaussian",
        lambda u: u.exp2_(),
        scale=-LOG2E / 2,
        slope=lambda _, value, out: value,
        gain=LN2,
        log2=lambda u: u,
        decays=True,
    ),
    _rooted(
        "laplacian",
        lambda r: r.neg().exp2_(),
        lambda r, value, out: _zero_at_center(torch.div(value, r, out=out)),
        -LN2 / 2,
        scale=LOG2E**2,
        log2=torch.neg,
        decays=True,
        at_center=(1.0, 0.0),
        cusp=True,
        width=1.5,
    ),
    _rooted(
        "matern32",
        _matern32,
        lambda r, value, out: torch.div(value, torch.add(r, 1, out=out), out=out),
        -1 / 2,
        scale=3.0,
        log2=lambda r: (r.log1p() - r) * LOG2E,
        at_center=(1.0, -1 / 2),
        cancels=True,
        decays=True,
        width=1.3,
    ),
    _rooted(
        "matern52",
        lambda r: _matern52_polynomial(r).mul_(_decay(r)),
        _matern52_slope,
        -1 / 6,
        scale=5.0,
        log2=lambda r: (_matern52_polynomial(r).log() - r) * LOG2E,
        at_center=(1.0, -1 / 6),
        cancels=True,
        decays=True,
        width=1.2,
    ),
    Basis(
        "inverse_quadratic",
        lambda u: u.add_(1).reciprocal_(),
        slope=lambda _, value, out: torch.mul(value, value, out=out),
        gain=-1.0,
        decays=True,
    ),
    Basis(
        "multiquadric",
        lambda u: u.add_(1).sqrt_(),
        slope=lambda _, value, out: _inverse(value, out),
        gain=1 / 2,
    ),
    Basis(
        "inverse_multiquadric",
        lambda u: u.add_(1).rsqrt_(),
        slope=lambda _, value, out: torch.pow(value, 3, out=out),
        gain=-1 / 2,
        decays=True,
    ),
    # r² log r = u log 2u for u = r² / 2.
    Basis(
        "thin_plate",
        lambda u: torch.add(u.new_full((), torch.finfo(u.dtype).tiny), u, alpha=2).log_().mul_(u),
        scale=1 / 2,
        slope=lambda u, value, out: _zero_at_center(torch.div(value, u, out=out)).add_(1),
        slope_reads_s=True,
        at_center=(0.0, 0.0),
        width=1.5,
    ),
    Basis(
        "linear",
        lambda u: u.sqrt_(),
        slope=lambda _, value, out: _zero_at_center(_inverse(value, out)),
        gain=1 / 2,
        at_center=(0.0, 0.0),
        has_zeros=True,
        cusp=True,
        width=1.5,
    ),
    _rooted(
        "cubic",
        lambda r: r.pow(3),
        lambda r, *_: r,
        3 / 2,
        at_center=(0.0, 0.0),
        has_zeros=True,
        width=2.0,
    ),
    _rooted(
        "quintic",
        lambda r: r.square().square_().mul_(r),
        lambda r, _, out: torch.pow(r, 3, out=out),
        5 / 2,
        at_center=(0.0, 0.0),
        has_zeros=True,
        width=2.0,
    ),
    _rooted(
        "wendland",
        _wendland,
        lambda r, _, out: torch.clamp_max(r, 1, out=out).sub_(1).pow_(3),
        10.0,
        at_center=(1.0, -10.0),
        has_zeros=True,
        cancels=True,
        decays=True,
        width=4.0,
    ),
)


def _take_logarithm(basis: Basis) -> Basis:
    """Return log(basis), as a basis that every route can evaluate and differentiate."""
    log2, slope = basis.log2, basis.slope
    assert slope is not None

    def compute_value(s: Tensor) -> Tensor:
        if log2 is not None:
            return log2(s) * LN2
        value = basis.value(s)
        if not basis.has_zeros:
            return value.log()
        # The input is masked too, so that the gradient is zero and not NaN.
        return torch.where(value == 0, -math.inf, torch.where(value == 0, 1.0, value).log())

    def compute_slope(s: Tensor, log_value: Tensor, out: Tensor) -> Tensor:
        if log2 is not None:
            return slope(s, log_value.new_ones(()).expand_as(log_value), out)
        value = log_value.exp()
        return _zero_at_center(torch.div(slope(s, value, out), value, out=out))

    is_zero_at_center = basis.at_center == (0.0, 0.0)
    return replace(
        basis,
        name=LOG_PREFIX + basis.name,
        value=compute_value,
        slope=compute_slope,
        log2=None,
        at_center=basis.at_center and (-math.inf if is_zero_at_center else 0.0, basis.at_center[1]),
        cusp=basis.cusp or is_zero_at_center,
        is_logarithm=True,
    )


BASES = {basis.name: basis for basis in _BUILT_IN}
# Thin-plate values are negative for r < 1.
_LOGARITHMS = {name: _take_logarithm(BASES[name]) for name in BASES if name != "thin_plate"}
BASES_AND_LOGARITHMS = BASES | {basis.name: basis for basis in _LOGARITHMS.values()}
_registered: dict[str, Function] = {}


def register_basis(name: str, function: Function) -> None:
    """Names a radial function, so that layers can ask for it and model files can refer to it.

    `function` maps a tensor of r = ‖x − c‖ / σ to a tensor of the same shape. A file stores only
    the name: register it again before loading.
    """
    if not isinstance(name, str) or not name or name in BASES or name == "auto":
        raise checks.make_argument_error("name", "a name that no built-in basis has", repr(name))
    if not callable(function):
        raise checks.make_argument_error("function", "a callable", repr(function))
    if isinstance(function, torch.nn.Module) and function.state_dict():
        remedy = "Pass the module itself as basis, and save the layer's state_dict"
        raise checks.make_argument_error(
            "function", "one without parameters", "a module with some", remedy
        )
    _registered[name] = function


def resolve_basis(basis: str | Function, log_output: bool = False) -> Basis:
    if log_output:
        if isinstance(basis, str) and basis in _LOGARITHMS:
            return _LOGARITHMS[basis]
        expected = "for log_output=True, one that is never negative: " + ", ".join(_LOGARITHMS)
        raise checks.make_argument_error(
            "basis", expected, repr(basis), "Choose one of those, or pass log_output=False"
        )
    if isinstance(basis, str) and basis in BASES:
        return BASES[basis]
    if callable(basis):
        function = basis
    elif isinstance(basis, str) and basis in _registered:
        function = _registered[basis]
    else:
        expected = "a callable or one of " + ", ".join([*BASES, *_registered])
        raise checks.make_argument_error(
            "basis", expected, repr(basis), "Name your own with register_basis"
        )
    # Nothing is known about a user's function, so it is treated as the hardest kind.
    return Basis("custom", function, rooted=True, cusp=True)


def get_basis_label(basis: str | Function) -> str:
    """A plain string that tells a reader which basis this is."""
    return str(basis) if isinstance(basis, str) else "custom"


def get_basis_name(basis: str | Function) -> str:
    """The name under which `basis` can be stored."""
    if isinstance(basis, str):
        return str(basis)
    for name, function in _registered.items():
        if function is basis:
            return name
    remedy = "Call rbf_torch.register_basis(name, function) first, since a file holds no code"
    raise checks.make_argument_error("basis", "a registered function", repr(basis), remedy)
