"""Private random generators, and draws that work at any size."""

import torch
from torch import Generator, Tensor

from rbf_torch import checks


def check_seed(seed: int | None) -> int | None:
    return None if seed is None else checks.check_integer("seed", seed, minimum=0)


def make_generator(seed: int | None) -> Generator:
    """A private generator. It lives on the CPU, so a seed means the same on every device."""
    seed = check_seed(seed)
    return Generator("cpu").manual_seed(draw_seed(None) if seed is None else seed)


def draw_seed(generator: Generator | None) -> int:
    # The CPU generator keeps only the low 32 bits of a seed.
    return int(torch.randint(2**31, (), generator=generator, device="cpu"))


def sample_uniform(generator: Generator, *shape: int, like: Tensor) -> Tensor:
    """Numbers in [0, 1) with the dtype and device of `like`."""
    return torch.rand(shape, generator=generator, dtype=like.dtype, device="cpu").to(like.device)


def sample_permutation(generator: Generator, count: int, device: torch.device) -> Tensor:
    return torch.randperm(count, generator=generator, device="cpu").to(device)


def sample_indices(mass: Tensor, points: Tensor) -> Tensor:
    """Indices into `mass`, `(B, N)`, in proportion to it, for uniform `points`, `(B, S)`.

    `torch.multinomial` stops at 2²⁴ rows, and a float32 running sum stops growing there.
    """
    # A running sum of floats is refused on CUDA in deterministic mode, and MPS has no float64.
    if not mass.is_cpu and (mass.is_mps or torch.are_deterministic_algorithms_enabled()):
        return sample_indices(mass.cpu(), points.cpu()).to(mass.device)
    running = mass.cumsum(-1, dtype=torch.float64)
    # Searching for 1 − point from the left never lands on a row without mass.
    targets = (1 - points) * running[:, -1:]
    return torch.searchsorted(running, targets).clamp_max_(mass.shape[-1] - 1)
