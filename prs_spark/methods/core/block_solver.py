"""Solution of every LD block for every candidate, with stronger shrinkage where a solver diverges."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy

from prs_spark.errors import require
from prs_spark.methods.core import safeguards
from prs_spark.methods.core.aligned_gwas import AlignedGwas, LdBlock
from prs_spark.methods.core.annotations import VariantAnnotations
from prs_spark.methods.core.candidates import BlockSolution, CandidateSet
from prs_spark.spill import release_pages

MAX_CANDIDATES = 2000
# Takes a block, each candidate's options, and the shrinkage of the LD matrix.
BlockSolver = Callable[[LdBlock, Sequence[dict[str, Any]], float], BlockSolution]


def _flag_diverged(effects: np.ndarray, block: LdBlock, is_unregularised: bool) -> np.ndarray:
    """Flag the rows of `effects` (candidates, variants) whose sum of squares is too large or NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        return ~(np.square(effects).sum(axis=1) <= block.compute_divergence_limit(is_unregularised))


def solve_block(
    solver: BlockSolver,
    block: LdBlock,
    options: Sequence[dict[str, Any]],
    shrinkage: float,
    is_unregularised: bool,
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Solve `block` for each candidate in `options`, and retry those that diverge with stronger shrinkage.

    Returns:
        The fields of the `BlockSolution` by name, a mask of the retried candidates, and a mask of those that
            still diverge, whose results are set to 0. Nothing is retried if `is_unregularised`.
    """
    solution = {
        name: value for name, value in vars(solver(block, options, shrinkage)).items() if value is not None
    }
    diverged_mask = _flag_diverged(solution["effects"], block, is_unregularised)
    retried_mask = diverged_mask & (not is_unregularised)
    stronger_shrinkages = [level for level in safeguards.RETRY_SHRINKAGES if level > 1.5 * shrinkage]
    for retry_shrinkage in () if is_unregularised else stronger_shrinkages:
        retry_indices = np.flatnonzero(diverged_mask)
        if not len(retry_indices):
            break
        retry_solution = solver(block, [options[index] for index in retry_indices.tolist()], retry_shrinkage)
        for name, value in solution.items():
            value[retry_indices] = getattr(retry_solution, name)
        diverged_mask[retry_indices] = _flag_diverged(retry_solution.effects, block, is_unregularised)
    for value in solution.values():
        value[diverged_mask] = 0
    return solution, retried_mask, diverged_mask


def solve_blocks(
    gwas: AlignedGwas,
    solver: BlockSolver,
    options: list[dict[str, Any]],
    outputs: Sequence[str] = ("effects",),
    annotations: VariantAnnotations | None = None,
) -> CandidateSet:
    """Solve every block for every candidate in `options`.

    One task solves a block for all candidates, while its LD matrix is in the CPU cache. `outputs` names the
    per-variant fields of `BlockSolution` that the tasks return.
    """
    require(
        len(options) <= MAX_CANDIDATES,
        f"The grid has {len(options):,} points. Use at most {MAX_CANDIDATES:,}.",
    )
    shrinkage = gwas.shrinkage
    is_unregularised = gwas.is_unregularised
    shape = (len(gwas.marginals), len(options))

    def solve_and_summarise(block: LdBlock) -> tuple[Any, ...]:
        solution, retried, diverged = solve_block(solver, block, options, shrinkage, is_unregularised)
        effects = solution["effects"].astype(np.float32)
        ld_products = effects @ block.ld
        quadratic_forms = [
            (ld_products * effects).sum(axis=1),
            ld_products @ effects.mean(axis=0),
            np.square(effects).sum(axis=1),
        ]
        return (
            [solution[name].astype(np.float32) for name in outputs],
            solution["converged"],
            retried,
            diverged,
            quadratic_forms,
            solution.get("slopes", 0),
            solution.get("traces", 0),
        )

    arrays_by_output = {name: gwas.allocator.zeros(shape, np.float32) for name in outputs}
    result = CandidateSet.from_effects(options, arrays_by_output.get("effects", np.empty((0, len(options)))))
    result.extra_arrays = {name: arrays_by_output[name] for name in outputs if name != "effects"}
    block_results = gwas.map_regularised_blocks(
        solve_and_summarise,
        result_width=len(options) * len(outputs),
        candidate_count=len(options),
        annotations=annotations,
    )
    for row_slice, (
        block_arrays,
        converged,
        retried,
        diverged,
        quadratic_forms,
        prior_gradients,
        traces,
    ) in block_results:
        for genome_array, block_array in zip(arrays_by_output.values(), block_arrays, strict=True):
            genome_array[row_slice] = block_array.T
            release_pages(genome_array)
        result.converged &= converged
        result.diverged |= diverged
        result.retried_block_counts += retried
        result.score_variances += quadratic_forms[0]
        result.covariances_with_mean += quadratic_forms[1]
        result.squared_effect_sums += quadratic_forms[2]
        result.prior_gradients = result.prior_gradients + prior_gradients
        result.traces = result.traces + traces
    result.converged &= ~result.has_cancelling_effects
    return result


def find_maximum(positions: np.ndarray, gradients: np.ndarray) -> float:
    """Return the argmax of a function, by integrating its `gradients` at the increasing `positions`."""
    grid = np.linspace(positions[0], positions[-1], 500)
    # Gradients span orders of magnitude, and are closer to linear after arcsinh.
    interpolated_gradients = np.sinh(np.interp(grid, positions, np.arcsinh(gradients)))
    integral = scipy.integrate.cumulative_trapezoid(interpolated_gradients, grid, initial=0)
    return float(grid[integral.argmax()])
