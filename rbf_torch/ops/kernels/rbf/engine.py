"""The Triton engine for activations and their readout, and its self-tests."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from rbf_torch.ops import dispatch
from rbf_torch.ops.kernels.rbf.design_matrix import (
    MAX_BLOCK_DEPTH,
    MAX_OUTPUT_BLOCK,
    DesignMatrix,
    get_output_block,
    get_variant,
)
from rbf_torch.ops.precision import full_precision
from rbf_torch.ops.rbf import direct
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.randomness import make_generator

# Offsets inside a tile, and indices of points, are 32-bit.
MAX_CENTER_COUNT = 2**23
MAX_ROW_COUNT = 2**30
# A readout prepares this many tiles of rows at a time, so that their copy does not grow with N.
CHUNK_TILE_COUNT = 4
# The length of a launch grid's last axis.
MAX_PROBLEM_COUNT = 65_535
# The self-test's rows and centres span more than one block, and end inside one.
TEST_ROW_COUNT, TEST_CENTER_COUNT = 70, 68


def get_row_size(parameters: RBFParameters, weight: Tensor | None, needs_grad: bool) -> int:
    if weight is None:
        return 0
    shape = parameters.centers.shape
    size = shape[:-2].numel() * -(-shape[-1] // CHUNK_TILE_COUNT)
    if needs_grad and _keeps_readout_tiles(parameters, weight):
        return max(size, parameters.total_center_count)
    return size


def _keeps_readout_tiles(parameters: RBFParameters, weight: Tensor) -> bool:
    """A program that holds only part of K or T would repeat the others' products."""
    return weight.shape[-2] > MAX_OUTPUT_BLOCK or get_variant(parameters).depth > MAX_BLOCK_DEPTH


def compute_outputs(
    x: Tensor, parameters: RBFParameters, weight: Tensor | None, needs_grad: bool
) -> tuple[Tensor, tuple[Any, ...]]:
    design = DesignMatrix(x, parameters)
    out = design.store_activations() if weight is None else design.multiply(weight.mT)
    saved = None
    if needs_grad and parameters.normalize:
        # The caller may write to a readout.
        saved = out if weight is None else out.clone()
    return out, (saved, *design.state)


def compute_gradients(
    x: Tensor,
    parameters: RBFParameters,
    weight: Tensor | None,
    state: tuple[Any, ...],
    grad: Tensor,
    needs_grad: tuple[bool, ...],
) -> tuple[Any, ...]:
    design, out = DesignMatrix(x, parameters, state[1:]), state[0]
    if weight is None:
        return *design.compute_gradients(grad, None, out, needs_grad), None
    if _keeps_readout_tiles(parameters, weight):
        activations = design.store_activations()
        with full_precision(x.device):
            grad_weight, grad = grad.mT @ activations if needs_grad[3] else None, grad @ weight
        return *design.compute_gradients(grad, None, activations, needs_grad), grad_weight
    grad_weight = design.multiply_transposed(grad).mT if needs_grad[3] else None
    return *design.compute_gradients(grad, weight.mT, out, needs_grad), grad_weight


def can_run(x: Tensor, parameters: RBFParameters, weight: Tensor | None, needs_grad: bool) -> bool:
    """Whether the kernels cover this call of `compute_outputs`, and pass its self-test."""
    centers, width = parameters.centers, parameters.width
    if not (0 < x.shape[-2] <= MAX_ROW_COUNT and centers.shape[-2] <= MAX_CENTER_COUNT):
        return False
    if x.ndim == 3 and x.shape[0] > MAX_PROBLEM_COUNT:
        return False
    # A kernel takes addresses on trust. Torch ops refuse mixed devices with their usual error.
    device = x.device
    if not (
        centers.device == device == width.device and (weight is None or weight.device == device)
    ):
        return False
    output_count = 0 if weight is None else weight.shape[-2]
    if weight is not None and not output_count:
        return False
    key = _get_key(x, parameters, output_count), needs_grad
    return dispatch.verify_kernel(
        "RBF", key, lambda: _test_engine(x, parameters, output_count, needs_grad)
    )


def can_solve(x: Tensor, parameters: RBFParameters, output_count: int) -> bool:
    """Whether a `DesignMatrix` passes its self-test for a solver: stored, or with outputs."""
    key = _get_key(x, parameters, output_count)
    return dispatch.verify_kernel(
        "design matrix", key, lambda: _test_design_matrix(x, parameters, output_count)
    )


def _get_key(x: Tensor, parameters: RBFParameters, output_count: int) -> tuple[Any, ...]:
    dtypes = x.dtype, parameters.centers.dtype, parameters.width.dtype
    outputs = output_count and get_output_block(output_count), output_count > MAX_OUTPUT_BLOCK
    return x.device, get_variant(parameters), dtypes, outputs


def _test_engine(
    like: Tensor, template: RBFParameters, output_count: int, needs_grad: bool
) -> None:
    generator = make_generator(0)
    for x, parameters in _make_test_inputs(like, template, generator):
        center_count = len(parameters.centers)
        weight = _sample_normal(generator, output_count, center_count) if output_count else None
        grad = _sample_normal(generator, len(x), output_count or center_count)
        results = []
        for forward, backward, convert in (
            (direct.compute_outputs, direct.compute_gradients, Tensor.double),
            (compute_outputs, compute_gradients, partial(Tensor.to, device=like.device)),
        ):
            arguments = (
                convert(x),
                _convert_parameters(parameters, convert),
                weight if weight is None else convert(weight),
            )
            out, state = forward(*arguments, needs_grad)
            results.append(
                (
                    out,
                    *(
                        backward(*arguments, state, convert(grad), (True,) * 4)
                        if needs_grad
                        else ()
                    ),
                )
            )
        for expected, actual in zip(*results):
            if expected is not None:
                dispatch.check_agreement(actual, expected)


def _test_design_matrix(like: Tensor, template: RBFParameters, output_count: int) -> None:
    generator = make_generator(0)
    for x, parameters in _make_test_inputs(like, template, generator):
        expected, _ = direct.compute_outputs(
            x.double(), _convert_parameters(parameters, Tensor.double), None, False
        )
        design = DesignMatrix(
            x.to(like.device), _convert_parameters(parameters, lambda t: t.to(like.device))
        )
        if not output_count:
            dispatch.check_agreement(design.store_activations(column_major=True), expected)
            continue
        for multiply, matrix in (
            (design.multiply, expected),
            (design.multiply_transposed, expected.T),
        ):
            values = _sample_normal(generator, matrix.shape[1], output_count)
            dispatch.check_agreement(multiply(values.to(like.device)), matrix @ values.double())


def _make_test_inputs(
    like: Tensor, template: RBFParameters, generator: Generator
) -> Iterator[tuple[Tensor, RBFParameters]]:
    """Yield CPU inputs of the same variant: one for its product and one for its differences."""
    feature_count = like.shape[-1]
    center_count = TEST_CENTER_COUNT + (not get_variant(template).is_aligned)
    typical_width = template.basis.width * feature_count**0.5 / 2
    for gap in (0.0, 64.0):
        x, centers = (
            _sample_normal(generator, count, feature_count)
            for count in (TEST_ROW_COUNT, center_count)
        )
        x[::2] += gap * template.basis.width
        centers[::2] += gap * template.basis.width
        sigma = (
            _sample_normal(generator, center_count, template.width.shape[-1]) / 10
        ).exp() * typical_width
        width = (sigma.log() if template.is_log_width else sigma).to(template.width.dtype)
        x = x if like.is_floating_point() else x.abs()
        yield (
            x.to(like.dtype),
            template._replace(centers=centers.to(template.centers.dtype), width=width),
        )


def _sample_normal(generator: Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _convert_parameters(parameters: RBFParameters, convert: Any) -> RBFParameters:
    return parameters._replace(centers=convert(parameters.centers), width=convert(parameters.width))
