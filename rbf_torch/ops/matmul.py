"""Matrix products by the fastest route that the processor offers."""

import math
from functools import cache, reduce
from itertools import starmap

import torch
from torch import Tensor

from rbf_torch.ops import dispatch
from rbf_torch.ops.precision import are_products_reduced

# With a side shorter than this, a product is bound by memory, not by arithmetic.
DEEP = 48
# With fewer columns, oneDNN leaves most of a vector register empty.
ONEDNN_COLUMNS = 14
# Below this many multiplications the plain call wins.
LARGE = 2**23
# oneDNN compiles for each shape, which takes 2 ms and 1 MB. So it gets the round row counts that
# whole tiles have, and others only from this many multiplications up.
REGULAR_ROWS = 32
WORTH_COMPILING = 2**29
# oneDNN keeps one running sum for each entry, whose error grows with the depth: 14ε at 16,416.
# Longer products are added up from slices.
MAX_ONEDNN_DEPTH = 1088
# From this size up, a matrix is worth keeping in the caches of the threads that wrote it.
SHARED_CELLS = 2**17
# A Gram matrix is made in bands of a multiple of this many rows, which fills the registers.
# Narrower bands skip more of the unused half, and wider ones multiply faster.
GRAM_BAND = 64
# With fewer columns a Gram matrix is bound by memory, and the kernel gains nothing.
MIN_KERNEL_COLUMNS = 256


@cache
def _mkl_is_held_back() -> bool:
    """MKL uses no AVX-512 on AMD chips, where oneDNN does and so doubles float32 throughput."""
    if not (torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    name = str(torch.cpu.get_capabilities())
    return "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"


def prefers_onednn(a: Tensor, m: int, n_rows: int) -> bool:
    """Whether to multiply `a`, `(n, K)`, with `m` other rows through oneDNN.

    `n_rows` is whichever of the three sizes counts rows of data, and so may change with each call.
    """
    least = LARGE if n_rows % REGULAR_ROWS == 0 else WORTH_COMPILING
    return (
        a.numel() * m >= least
        and m >= ONEDNN_COLUMNS
        and a.is_cpu
        and a.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and _mkl_is_held_back()
        and not are_products_reduced("cpu")
    )


def _by_onednn(a: Tensor, b: Tensor) -> Tensor:
    if (slice_count := -(-a.shape[1] // MAX_ONEDNN_DEPTH)) > 1:
        slices = zip(a.tensor_split(slice_count, 1), b.tensor_split(slice_count, 1))
        return reduce(Tensor.add_, starmap(_by_onednn, slices))
    b = b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    # `conv2d`, the public way in, falls back to a slow route on small images or one thread.
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b, None, "none", [], "")


def product(a: Tensor, b: Tensor, out: Tensor | None = None, n_rows: int | None = None) -> Tensor:
    """`a @ b.T` for `(n, K)` and `(m, K)`, outside autograd. May or may not be written in `out`.

    Pass `n_rows` where the rows of data are not those of `a`. Both may have a batch dimension.
    """
    if a.ndim == 3:
        return torch.bmm(a, b.mT, out=out)
    (n, depth), m = a.shape, b.shape[0]
    if prefers_onednn(a, m, n_rows or n):
        return _by_onednn(a, b)
    is_thin = a.is_cpu and min(depth, m) < DEEP and n * max(depth, m) >= SHARED_CELLS
    if not is_thin or (shares := _shares(n)) == 1:
        return torch.mm(a, b.T, out=out)
    parts = a.unflatten(0, (shares, -1))
    if m < depth:
        return torch.bmm(b.expand(shares, -1, -1), parts.mT).mT.reshape(n, m)
    blocks = None if out is None else out.view(shares, -1, m)
    return torch.bmm(parts, b.T.expand(shares, -1, -1), out=blocks).view(n, m)


def contraction(thin: Tensor, b: Tensor, n_rows: int | None = None) -> Tensor:
    """`thin.T @ b` for `(n, K)` and a much wider `(n, m)`, or for batches of them."""
    if b.ndim == 3:
        return torch.bmm(thin.mT, b)
    if prefers_onednn(thin, b.shape[1], n_rows or b.shape[0]):
        return _by_onednn(thin.T, b.T)
    if not _is_worth_sharing(thin, b):
        return thin.T @ b
    shares = _shares(len(b))
    return torch.bmm(thin.unflatten(0, (shares, -1)).mT, b.unflatten(0, (shares, -1))).sum(0)


def subtract_product(b: Tensor, thin: Tensor, other: Tensor) -> None:
    """`b -= thin @ other` for `(m, n)`, `(m, K)` and `(K, n)`, with n rows of data."""
    if prefers_onednn(thin, b.shape[1], b.shape[1]):
        b.sub_(_by_onednn(thin, other.T))
        return
    shares = _shares(len(b)) if _is_worth_sharing(thin, b) else 1
    parts = thin.unflatten(0, (shares, -1))
    b.unflatten(0, (shares, -1)).baddbmm_(parts, other.expand(shares, -1, -1), alpha=-1)


def _is_worth_sharing(thin: Tensor, b: Tensor) -> bool:
    return b.is_cpu and thin.shape[1] < b.shape[1] and b.numel() >= SHARED_CELLS


def _shares(n_rows: int) -> int:
    """Blocks of rows for a thin product: one a thread.

    Elementwise ops divide rows that way, so each thread keeps to the rows in its own cache. BLAS
    would divide the columns, which took up to three times as long.
    """
    return math.gcd(n_rows, torch.get_num_threads())


def add_lower_gram(total: Tensor, columns: Tensor, count: int) -> None:
    """Adds `columns @ columns[:count].T` to the lower triangle of `total`, and perhaps above it."""
    if _uses_gram_kernel(columns):
        from rbf_torch.ops.kernels import gram

        return gram.add_lower_gram(total, columns, count)
    step = -(-count // (GRAM_BAND * (12 if columns.is_cpu else 4))) * GRAM_BAND
    for start in range(0, count, step):
        stop = min(start + step, count)
        band = product(columns[start:], columns[start:stop], n_rows=columns.shape[1])
        total[start:, start:stop] += band.to(total.device)


def is_gram_rounding_biased(columns: Tensor) -> bool:
    """Whether the errors of `add_lower_gram` add up over tiles instead of averaging out."""
    # Tensor cores round towards zero.
    return _uses_gram_kernel(columns)


def _uses_gram_kernel(columns: Tensor) -> bool:
    is_covered = columns.dtype == torch.float32 and len(columns) >= MIN_KERNEL_COLUMNS
    if not (is_covered and dispatch.are_kernels_enabled(columns.device)):
        return False
    from rbf_torch.ops.kernels import gram

    def test_kernel() -> None:
        vectors = (
            torch.arange(150 * 200, dtype=torch.float32, device="cpu").view(150, 200).square().sin()
        )
        total = columns.new_zeros(150, 150, dtype=torch.float64)
        gram.add_lower_gram(total, vectors.to(columns.device), 150)
        dispatch.check_agreement(total.tril(), (vectors.double() @ vectors.double().T).tril())

    return dispatch.verify_kernel("Gram", columns.device, test_kernel)


def mirrored(lower: Tensor) -> Tensor:
    """The symmetric matrix with the lower triangle of `lower`, which is overwritten."""
    return lower.tril_().add_(lower.tril(-1).T)
