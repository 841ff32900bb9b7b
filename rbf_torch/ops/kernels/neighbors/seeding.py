"""Greedy k-means++ in two launches a round: the twin of `rbf_torch.cluster.seeding`."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rbf_torch.ops.kernels.launcher import BlockConfig, count_blocks, define_kernel
from rbf_torch.ops.kernels.neighbors import points

# A round has at most this many seeds, trials for each seed, and candidates in all.
MAX_SEEDS, MAX_TRIALS, MAX_CANDIDATES = map(tl.constexpr, (32, 32, 128))
# One program updates all the rows of a problem. With more, launches are not the limit.
MAX_ROW_COUNT = 2**16
SCORE_CONFIG, SELECT_CONFIG = BlockConfig(64, 16, 4, 1), BlockConfig(1024, 1, 8, 1)
FEATURE_BLOCK = tl.constexpr(8)


@define_kernel("x", "weight", "closest")
def score_candidates(
    x: tl.tensor,  # (B, N, D)
    weight: tl.tensor,  # (B, N)
    closest: tl.tensor,  # (B, N): the squared distance to the nearest seed so far
    candidates: tl.tensor,  # (B, MAX_CANDIDATES): indices of rows
    table: tl.tensor,  # (B, candidates, N): what `closest` would be with each candidate
    potentials: tl.tensor,  # (B, blocks of rows, MAX_CANDIDATES): its weighted sums
    row_count: tl.int32,
    feature_count: tl.int32,
    candidate_count: tl.int32,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    problem, row = points.locate_block(row_count, OUTER)
    slot = tl.program_id(1) * INNER + tl.arange(0, INNER)
    is_row, is_slot = row < row_count, slot < candidate_count
    candidate = tl.load(candidates + problem * MAX_CANDIDATES + slot, is_slot, 0)
    x += problem * row_count * feature_count
    squares = tl.zeros((INNER, OUTER, FEATURE_BLOCK), tl.float32)
    for start in range(0, feature_count, FEATURE_BLOCK):
        feature = start + tl.arange(0, FEATURE_BLOCK)
        rows = points.load_points(x, row, is_row, feature, feature_count)
        seeds = points.load_points(x, candidate, is_slot, feature, feature_count)
        difference = rows[None, :, :] - seeds[:, None, :]
        squares += difference * difference
    position = problem * row_count + row
    distances = tl.minimum(tl.sum(squares, 2), tl.load(closest + position, is_row, 0.0)[None, :])
    offsets = (problem * candidate_count + slot)[:, None] * row_count + row[None, :]
    tl.store(table + offsets, distances, is_slot[:, None] & is_row[None, :])
    potential = tl.sum(distances * tl.load(weight + position, is_row, 0.0)[None, :], 1)
    tl.store(potentials + tl.program_id(0).to(tl.int64) * MAX_CANDIDATES + slot, potential)


@triton.jit
def _select_trials(
    potentials: tl.tensor, block_count: tl.tensor, seed_count: tl.tensor, trial_count: tl.tensor
) -> tl.tensor:
    """Return the slot of each seed's candidate with the lowest potential."""
    slot, seed = tl.arange(0, MAX_CANDIDATES)[None, :], tl.arange(0, MAX_SEEDS)[:, None]
    totals = tl.zeros((32, MAX_CANDIDATES), tl.float32)
    for start in range(0, block_count, 32):
        block = start + tl.arange(0, 32)[:, None]
        mask = (block < block_count) & (slot < seed_count * trial_count)
        totals += tl.load(potentials + block * MAX_CANDIDATES + slot, mask, 0.0)
    is_trial = slot // trial_count == seed
    potential = tl.where(is_trial, tl.sum(totals, 0)[None, :], float("inf"))
    is_best = is_trial & (potential == tl.min(potential, 1)[:, None])
    return tl.min(tl.where(is_best, slot, (seed + 1) * trial_count - 1), 1)


@define_kernel("weight", "closest", "uniforms")
def select_seeds(
    weight: tl.tensor,
    closest: tl.tensor,
    candidates: tl.tensor,
    table: tl.tensor,
    potentials: tl.tensor,
    cumulative: tl.tensor,  # (B, N) float64 scratch
    uniforms: tl.tensor,  # (B, uniform_count): the random numbers of all rounds
    selected: tl.tensor,  # (B, selected_count)
    row_count: tl.int32,
    block_count: tl.int32,
    uniform_count: tl.int32,
    selected_count: tl.int32,
    first_seed: tl.int32,
    seed_count: tl.int32,
    trial_count: tl.int32,
    first_uniform: tl.int32,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Finish a round of `seed_count` seeds, and draw the candidates of the next."""
    problem, seed = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_SEEDS)
    candidates += problem * MAX_CANDIDATES
    best = _select_trials(
        potentials + problem * block_count * MAX_CANDIDATES, block_count, seed_count, trial_count
    )
    is_seed = seed < seed_count
    tl.store(
        selected + problem * selected_count + first_seed + seed,
        tl.load(candidates + best, is_seed, 0),
        is_seed,
    )
    table += (problem * seed_count * trial_count + best)[:, None] * row_count
    cumulative += problem * row_count
    total = tl.zeros((), tl.float64)
    for start in range(0, row_count, OUTER):
        row = start + tl.arange(0, OUTER)
        is_row, position = row < row_count, problem * row_count + row
        distances = tl.min(
            tl.load(table + row[None, :], is_seed[:, None] & is_row[None, :], float("inf")), 0
        )
        distances = tl.minimum(distances, tl.load(closest + position, is_row, 0.0))
        tl.store(closest + position, distances, is_row)
        # Before the first seed every distance is infinite, and the weights alone decide.
        mass = tl.where(distances < float("inf"), distances, 1.0) * tl.load(
            weight + position, is_row, 0.0
        )
        tl.store(cumulative + row, total + tl.cumsum(mass.to(tl.float64), 0), is_row)
        total += tl.sum(mass.to(tl.float64), 0)
    tl.debug_barrier()
    slot = tl.arange(0, MAX_CANDIDATES)
    uniform = tl.load(
        uniforms + problem * uniform_count + first_uniform + slot,
        first_uniform + slot < uniform_count,
        0.0,
    )
    target = (1 - uniform).to(tl.float64) * tl.load(cumulative + row_count - 1)
    low, high = tl.zeros_like(slot), tl.zeros_like(slot) + (row_count - 1)
    for _ in range(16):
        middle = (low + high) // 2
        is_below = tl.load(cumulative + middle) < target
        low, high = (
            tl.minimum(tl.where(is_below, middle + 1, low), high),
            tl.where(is_below, high, middle),
        )
    tl.store(candidates + slot, low)


def run_greedy_rounds(
    x: Tensor,
    weight: Tensor,
    uniforms: Tensor,
    rounds: Sequence[tuple[int, int]],
    closest: Tensor | None,
) -> Tensor:
    """Return the indices of the selected rows, `(B, count)`. `closest` is overwritten."""
    problem_count, row_count, feature_count = x.shape
    x, weight, block_count = (
        x.contiguous(),
        weight.contiguous(),
        count_blocks(row_count, SCORE_CONFIG.outer),
    )
    closest = x.new_full(weight.shape, torch.inf) if closest is None else closest
    candidates = x.new_empty(problem_count * MAX_CANDIDATES.value, dtype=torch.int32)
    table = x.new_empty(problem_count * max(seeds * trials for seeds, trials in rounds) * row_count)
    potentials = x.new_empty(problem_count * block_count * MAX_CANDIDATES.value)
    selected = x.new_empty(problem_count, sum(seeds for seeds, _ in rounds), dtype=torch.long)
    shared = weight, closest, candidates, table, potentials
    tensors = (*shared, x.new_empty(weight.shape, dtype=torch.float64), uniforms, selected)
    sizes = row_count, block_count, uniforms.shape[1], selected.shape[1]
    first_seed = first_uniform = 0
    # A round without seeds draws the first candidates.
    for seed_count, trial_count in ((0, 1), *rounds):
        if candidate_count := seed_count * trial_count:
            grid = problem_count * block_count, count_blocks(candidate_count, SCORE_CONFIG.inner), 1
            score_candidates.launch(
                grid, SCORE_CONFIG, (x, *shared), (row_count, feature_count, candidate_count)
            )
        first_uniform += candidate_count
        scalars = (*sizes, first_seed, seed_count, trial_count, first_uniform)
        select_seeds.launch((problem_count, 1, 1), SELECT_CONFIG, tensors, scalars)
        first_seed += seed_count
    return selected
