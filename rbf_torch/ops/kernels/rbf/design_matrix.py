"""The N × M activations as an object that the kernels store, multiply and differentiate."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from rbf_torch.basis_functions import BASES_AND_LOGARITHMS, LOG_PREFIX
from rbf_torch.ops.kernels.launcher import (
    BlockConfig,
    Kernel,
    align_tensor,
    count_blocks,
    pad_size,
    split_range,
)
from rbf_torch.ops.kernels.rbf import backward, forward, operands
from rbf_torch.ops.kernels.rbf.operands import Variant
from rbf_torch.ops.rbf.parameters import RBFParameters

MAX_BLOCK_DEPTH = 128
# Outputs that one program accumulates.
MAX_OUTPUT_BLOCK = 64
# A program that writes partial sums iterates over at least this many blocks, to keep them small.
MIN_SUMMED_BLOCKS = 8
POINT_ALIGNMENT = operands.POINT_ALIGNMENT.value
# The operand entries that one program prepares at a time.
PREPARED_ELEMENTS = 2048

# For K up to 32, 64, 128 and beyond. All fit the 99 KB of shared memory of a consumer GPU.
CONFIGS = {
    "store": ((64, 64, 4, 2), (128, 64, 8, 3), (64, 64, 4, 2), (128, 64, 4, 2)),
    "readout": ((256, 64, 8, 3), (256, 64, 8, 3), (128, 64, 8, 2), (128, 64, 4, 2)),
    "outputs": ((64, 32, 4, 3), (64, 32, 4, 3), (64, 32, 4, 2), (64, 64, 4, 2)),
    "grad_rows": ((64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 2), (128, 32, 8, 3)),
    "grad_centers": ((64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 2), (128, 32, 8, 3)),
}


@cache
def get_config(job: str, depth: int) -> BlockConfig:
    return BlockConfig(*CONFIGS[job][sum(depth > limit for limit in (32, 64, 128))])


def get_variant(parameters: RBFParameters) -> Variant:
    center_count, feature_count = parameters.centers.shape[-2:]
    is_anisotropic = parameters.width.shape[-1] > 1
    depth = pad_size(feature_count * (1 + is_anisotropic), MAX_BLOCK_DEPTH)
    options = bool(parameters.normalize), parameters.is_log_width, is_anisotropic
    return _make_variant(parameters.basis.name, options, center_count % 4 == 0, depth)


@cache
def _make_variant(
    name: str, options: tuple[bool, bool, bool], is_aligned: bool, depth: int
) -> Variant:
    basis = BASES_AND_LOGARITHMS[name]
    properties = basis.scale, basis.gain, basis.cusp, basis.log2 is not None, basis.decays
    block_depth = min(depth, MAX_BLOCK_DEPTH)
    return Variant(
        name.removeprefix(LOG_PREFIX),
        basis.is_logarithm,
        *properties,
        *options,
        is_aligned,
        depth,
        block_depth,
        PREPARED_ELEMENTS // block_depth,
    )


def get_output_block(output_count: int) -> int:
    return (
        1 if output_count == 1 else min(pad_size(output_count, MAX_OUTPUT_BLOCK), MAX_OUTPUT_BLOCK)
    )


class DesignMatrix:
    """The activations of `x`, `(N, D)`, or of a batch `(B, N, D)` with centres `(B, M, D)`.

    With a batch, the widths and every argument and result have the leading dimension B too.
    `state` is that of an earlier object with the same inputs, and saves its launches.
    """

    def __init__(self, x: Tensor, parameters: RBFParameters, state: tuple[Any, ...] = ()) -> None:
        centers, width = parameters.centers, parameters.width
        self.variant = variant = get_variant(parameters)
        *self._batch_shape, self._row_count, feature_count = x.shape
        self._batch_size = self._batch_shape[0] if self._batch_shape else 1
        self._center_count = centers.shape[-2]
        width_count, width_stride = width.shape[-2:]
        self._sizes = (
            self._row_count,
            self._center_count,
            feature_count,
            width_stride * (width_count > 1),
        )
        self._inputs = x.contiguous(), centers.contiguous(), width.contiguous()
        if state:
            self._parts, self._coefficients, self._normalizers = state
            return
        slot_blocks = count_blocks(self._row_count, POINT_ALIGNMENT)
        slot_count = (
            slot_blocks + count_blocks(self._center_count, POINT_ALIGNMENT)
        ) * POINT_ALIGNMENT
        self._parts = x.new_empty(
            self._batch_size * slot_count * 2 * variant.depth, dtype=torch.float16
        )
        self._coefficients = x.new_empty(
            self._batch_size * (3 * slot_count + variant.depth), dtype=torch.float32
        )
        self._normalizers = None
        config = BlockConfig(variant.point_block, variant.block_depth, 4, 1)
        self._launch(operands.prepare_operands, slot_count // config.outer, 1, config)

    @property
    def state(self) -> tuple[Any, ...]:
        return self._parts, self._coefficients, self._normalizers

    def store_activations(self, column_major: bool = False) -> Tensor:
        """Return `(N, M)`."""
        if column_major:
            out = self._allocate(self._center_count, count_blocks(self._row_count, 4) * 4)
            return self._store(out, False)[..., : self._row_count].mT
        return self._store(self._allocate(self._row_count, self._center_count), True)

    def multiply(self, weight: Tensor) -> Tensor:
        """Return `activations @ weight`: `(M, T)` to `(N, T)`."""
        return _add_splits(self._multiply(weight, True))

    def multiply_transposed(self, values: Tensor) -> Tensor:
        """Return `activations.T @ values`: `(N, T)` to `(M, T)`."""
        self._find_normalizers()
        return _add_splits(self._multiply(values, False))

    def compute_gradients(
        self, grad: Tensor, weight: Tensor | None, out: Any, needs_grad: tuple[bool, ...]
    ) -> tuple[Any, Any, Any]:
        """Return the gradients of the rows, the centres and the widths.

        `out` is the activations or, with `weight`, `(M, T)`, their readout. `grad` is its gradient.
        """
        if not any(needs_grad[:3]):
            return None, None, None
        grad, variant = align_tensor(grad), self.variant
        grad_means = torch.linalg.vecdot(grad, out) if variant.normalize else None
        self._find_normalizers()
        if variant.depth > variant.block_depth:
            grad = self._store(torch.empty_like(grad), True, grad, grad_means)
        upstream = (
            grad,
            weight if weight is None else align_tensor(weight),
            self._normalizers,
            grad_means,
        )
        grad_x = self._backpropagate(upstream, True)[0] if needs_grad[0] else None
        if not (needs_grad[1] or needs_grad[2]):
            return grad_x, None, None
        grad_centers, grad_width = self._backpropagate(upstream, False)
        return grad_x, grad_centers, grad_width.sum_to_size(self._inputs[2].shape)

    def _backpropagate(self, upstream: tuple[Any, ...], for_rows: bool) -> tuple[Tensor, Any]:
        variant, weight, feature_count = self.variant, upstream[1], self._sizes[2]
        output_count = 0 if weight is None else weight.shape[-1]
        job = "outputs" if output_count > 1 else "grad_rows" if for_rows else "grad_centers"
        config, depth_blocks = get_config(job, variant.depth), variant.depth // variant.block_depth
        outer_count, program_count, split_count, split_size = self._plan(
            config, for_rows, depth_blocks
        )
        grad_points = self._allocate(outer_count, feature_count, split_count)
        width_count = feature_count if variant.is_anisotropic else depth_blocks
        grad_width = None if for_rows else self._allocate(outer_count, width_count, split_count)
        self._launch(
            backward.compute_gradients,
            program_count,
            split_count,
            config,
            (*upstream, grad_points, grad_width),
            (split_size, output_count),
            (for_rows, output_count and get_output_block(output_count)),
        )
        return _add_splits(grad_points), grad_width

    def _store(
        self, out: Tensor, for_rows: bool, grad: Any = None, grad_means: Any = None
    ) -> Tensor:
        self._find_normalizers()
        config = get_config("store", self.variant.depth)
        _, program_count, split_count, split_size = self._plan(config, for_rows, min_blocks=1)
        tensors = self._normalizers, grad, grad_means, out
        self._launch(
            forward.store_activations,
            program_count,
            split_count,
            config,
            tensors,
            (split_size,),
            (for_rows,),
        )
        return out

    def _find_normalizers(self) -> None:
        if self.variant.normalize and self._normalizers is None:
            self._multiply(None, True)

    def _multiply(self, weight: Tensor | None, for_rows: bool) -> Any:
        output_count = 1 if weight is None else weight.shape[-1]
        output_block, min_blocks = get_output_block(output_count), MIN_SUMMED_BLOCKS
        if self.variant.normalize and for_rows:
            # The program that finds a row's total has to see every centre.
            self._normalizers = self._allocate(self._row_count, 2)
            min_blocks = count_blocks(self._center_count, 16)
        config = get_config("readout" if output_count == 1 else "outputs", self.variant.depth)
        outer_count, program_count, split_count, split_size = self._plan(
            config, for_rows, count_blocks(output_count, output_block), min_blocks
        )
        out = None if weight is None else self._allocate(outer_count, output_count, split_count)
        self._launch(
            forward.multiply_activations,
            program_count,
            split_count,
            config,
            (self._normalizers, weight if weight is None else align_tensor(weight), out),
            (split_size, output_count),
            (for_rows, output_block),
        )
        return out

    def _plan(
        self, config: BlockConfig, for_rows: bool, programs_per_block: int = 1, min_blocks: int = 0
    ) -> tuple[int, int, int, int]:
        """Return the counts of outer points, of programs and of splits, and the size of a split."""
        outer_count, inner_count = self._sizes[:2] if for_rows else self._sizes[1::-1]
        program_count = count_blocks(outer_count, config.outer) * programs_per_block
        splits = split_range(
            inner_count,
            config.inner,
            program_count * self._batch_size,
            min_blocks or MIN_SUMMED_BLOCKS,
        )
        return outer_count, program_count, *splits

    def _allocate(self, row_count: int, column_count: int, *split_count: int) -> Tensor:
        return self._coefficients.new_empty(
            (*split_count, *self._batch_shape, row_count, column_count)
        )

    def _launch(
        self,
        kernel: Kernel,
        program_count: int,
        split_count: int,
        config: BlockConfig,
        tensors: tuple[Any, ...] = (),
        scalars: tuple[int, ...] = (),
        constants: tuple[Any, ...] = (),
    ) -> None:
        kernel.launch(
            (program_count, split_count, self._batch_size),
            config,
            (*self._inputs, self._parts, self._coefficients, *tensors),
            (*self._sizes, *scalars),
            (self.variant, *constants),
        )


def _add_splits(splits: Tensor) -> Tensor:
    # Autograd refuses in-place writes to an output that is a view, so the squeeze is in place.
    return splits.squeeze_(0) if splits.shape[0] == 1 else splits.sum(0)
