"""Selects the torch or the Triton search for a set of rows, after the kernels' self-tests."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rbf_torch.ops import dispatch
from rbf_torch.ops.neighbors.cluster_sums import sum_by_label, summands
from rbf_torch.ops.neighbors.search import Search, squared_distances
from rbf_torch.ops.neighbors.top_k import by_differences
from rbf_torch.ops.precision import get_compute_dtype
from rbf_torch.ops.tiling import has_memory_for
from rbf_torch.randomness import make_generator

if TYPE_CHECKING:
    from rbf_torch.ops.kernels.neighbors.search import ClusterSums, KernelSearch

# Indices of rows are 32-bit.
MAX_KERNEL_ROW_COUNT = 2**30
# Beside its float16 operand, a row takes this many bytes of coefficients, labels and candidates.
BYTES_PER_ROW = 48
# The self-tests' rows and centres span more than one block, and end inside one.
TEST_ROW_COUNT, TEST_CENTER_COUNT = 300, 70


def make_search(x: Tensor, origin: Tensor, reused: bool = True) -> "Search | KernelSearch":
    """Return a search for the nearest centre of the rows `x`, `(B, N, D)`."""
    return make_kernel_search(x, origin) or Search(x, origin, reused)


def make_kernel_search(x: Tensor, origin: Tensor, excludes: bool = False) -> "KernelSearch | None":
    """Return None where torch ops have to search. `excludes` allows for a second-nearest centre."""
    is_covered = get_compute_dtype(origin.dtype) == torch.float32 and x.device == origin.device
    if not (
        is_covered
        and x.numel()
        and x.shape[1] <= MAX_KERNEL_ROW_COUNT
        and dispatch.are_kernels_enabled(x.device)
    ):
        return None
    from rbf_torch.ops.kernels.neighbors.search import KernelSearch, get_variant

    variant = get_variant(x.shape[2])
    copy_count = 1 if x.stride(0) == 0 else x.shape[0]
    size = x.shape[1] * (copy_count * 2 * variant.depth + x.shape[0] * BYTES_PER_ROW)
    key = x.device, x.dtype, variant, excludes
    if has_memory_for(size, x.device) and dispatch.verify_kernel(
        "search", key, lambda: _test_search(x, excludes)
    ):
        return KernelSearch(x, origin.float())
    return None


def make_cluster_sums(
    search: Any, weight: Tensor | None, origin: Tensor, center_count: int
) -> "ClusterSums | None":
    """Return the kernel's sums for the rows of `search`, or None where torch ops have to sum."""
    # Atomic additions have no fixed order.
    if search is None or isinstance(search, Search) or torch.are_deterministic_algorithms_enabled():
        return None
    from rbf_torch.ops.kernels.neighbors.search import ClusterSums

    key = get_variant_key(search, weight)
    if dispatch.verify_kernel("cluster sums", key, lambda: _test_sums(search.x, weight)):
        return ClusterSums(search, weight, origin, center_count)
    return None


def get_variant_key(search: "KernelSearch", weight: Tensor | None) -> tuple[Any, ...]:
    return (
        search.x.device,
        search.x.dtype,
        search.variant,
        weight if weight is None else weight.dtype,
    )


def make_test_rows(like: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor, Any]:
    """Return CPU rows with the dtype and the features of `like`, centres, and weights or None.

    Each centre has a near copy, so that most rows need the exact comparison.
    """
    options: dict[str, Any] = {
        "generator": make_generator(0),
        "dtype": torch.float32,
        "device": "cpu",
    }
    x = (torch.rand(1, TEST_ROW_COUNT, like.shape[2], **options) * 100).to(like.dtype)
    centers = torch.rand(1, TEST_CENTER_COUNT // 2, like.shape[2], **options).repeat(1, 2, 1) * 100
    centers += torch.rand(centers.shape, **options) / 100
    return (
        x,
        centers,
        weight if weight is None else torch.rand(x.shape[:2], **options).to(weight.dtype),
    )


def _test_search(like: Tensor, excludes: bool) -> None:
    from rbf_torch.ops.kernels.neighbors.search import KernelSearch

    x, centers, _ = make_test_rows(like)
    expected = by_differences(x[0].double(), centers[0].double(), 1 + excludes)[:, None]
    distances = squared_distances(x, centers.double(), expected[0])
    centers = centers.to(like.device)
    search = KernelSearch(x.to(like.device), centers.mean(1, keepdim=True))
    labels = search.exact(centers, 1 + excludes)
    dispatch.check_agreement(labels, expected)
    dispatch.check_agreement(search.compute_distances(centers, labels[0]), distances)


def _test_sums(like: Tensor, like_weight: Tensor | None) -> None:
    from rbf_torch.ops.kernels.neighbors.search import ClusterSums, KernelSearch

    x, centers, weight = make_test_rows(like, like_weight)
    origin, device = centers.mean(1, keepdim=True), like.device
    search = KernelSearch(x.to(device), origin.to(device))
    sums = ClusterSums(
        search, weight if weight is None else weight.to(device), search.origin, TEST_CENTER_COUNT
    )
    for period in (TEST_CENTER_COUNT, TEST_CENTER_COUNT - 1):
        labels = torch.arange(TEST_ROW_COUNT, device="cpu")[None] % period
        sums.update(labels.to(device))
    expected = sum_by_label(summands(x, weight, origin.double()), labels, TEST_CENTER_COUNT)
    dispatch.check_agreement(torch.cat(sums.compute_totals(), 2), expected)
