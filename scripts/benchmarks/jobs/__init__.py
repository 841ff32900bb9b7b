"""The sweep's jobs. Each maps the index of a size, and a dtype, to a `Case` or to None."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

SIZES = ("tiny", "usual", "large")


class Case(NamedTuple):
    shape: str
    ours: dict[str, Callable]
    peers: dict[str, Callable]
    # Of a contender's result, in float64. Lower is better.
    error: Callable = float
    # Errors up to here count as equal.
    rounding: float = 0.0


def shape(*sizes):
    return " × ".join(f"{size:,}" for size in sizes)


def curved_rows(count, features, dtype, seed=0):
    """Noisy clumps on a curved sheet of up to six dimensions, with columns of variance one."""
    fixed, own = (torch.Generator().manual_seed(s) for s in (0, seed + 1))
    hidden = min(features, 6)
    clumps = torch.randn(40, hidden, generator=fixed)
    turn = torch.randn(hidden, features, generator=fixed) / hidden**0.5
    z = clumps[(40 * torch.rand(count, generator=own) ** 2).long()]
    z = (z + 0.5 * torch.randn(count, hidden, generator=own)) @ turn
    x = z + (2 * z.roll(1, 1)).sin() / 2 + 0.2 * torch.randn(count, features, generator=own)
    return (x / 1.2).to(dtype)


def noisy_targets(x):
    signal = x[:, 0].sin() * x[:, -1] + (x[:, 1] / 2).cos()
    return signal + 0.1 * torch.randn_like(signal)


def rmse(predicted, truth):
    return float(np.sqrt(np.mean((np.ravel(predicted).astype(float) - np.ravel(truth)) ** 2)))


def deviation_from(exact):
    """The largest error in the first rows of a result, as a share of the largest value."""
    return lambda out: float(
        (torch.as_tensor(out).detach()[: len(exact)].reshape(exact.shape) - exact).abs().max()
        / exact.abs().max()
    )
