"""Pooling of several GWAS, each aligned to its own LD panel, into one GWAS on common blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import polars as pl

from prs_spark.datasets.ld_panel import LdPanel, assemble_triangles
from prs_spark.datasets.summary_types import FitInputSummary
from prs_spark.engine.fitting.block_runner import (
    MISSING_BLOCKS_MESSAGE,
    BlockRequest,
    LdBlockFactory,
    LdBlockReader,
    LdBlockRunner,
    LdTaskSpec,
)
from prs_spark.engine.fitting.inputs import FitInput
from prs_spark.engine.fitting.panel import unpack_triangle
from prs_spark.errors import InputError, require
from prs_spark.formats.sites import get_chromosome_sort_key
from prs_spark.kernels.ld import compute_boundary_costs
from prs_spark.methods.core.aligned_gwas import (
    AlignedGwas,
    AncestryStatistics,
    GwasMember,
    LdBlock,
    MarginalStatistics,
)
from prs_spark.methods.core.annotations import VariantAnnotations
from prs_spark.methods.core.concordance import correlate_members
from prs_spark.methods.core.fit_checks import check_effect_correlation
from prs_spark.methods.core.ld import choose_block_boundaries, compute_noise_r2
from prs_spark.methods.core.pooled_gwas import build_pooled_block, find_valid_boundaries, pool_marginals
from prs_spark.spill import MemmapAllocator, iter_row_slices, release_pages
from prs_spark.store.checksums import VerifiedProjection
from prs_spark.store.table_io import ScanSplit, SelectionReader, TaskInput, TaskSpec
from prs_spark.variants.keys import VariantKeys
from prs_spark.variants.matching import (
    ExclusionReason,
    VariantIndex,
    exclude_duplicate_matches,
    match_variants,
)

MAX_GWAS_COUNT = 8
_MAX_VALUES_PER_BLOCK = 48_000_000  # in a common block's matrices: one per panel, and the pooled one


def _build_site_keys(sites: pl.DataFrame) -> VariantKeys:
    """Return keys without frequencies, which differ between ancestries and so cannot resolve the strand."""
    return VariantKeys.from_frame(sites.with_columns(frequency=None))


def _merge_sites(fit_inputs: Sequence[FitInput]) -> tuple[pl.DataFrame, list[np.ndarray], list[np.ndarray]]:
    """Merge the variants of all `fit_inputs`.

    Returns:
        The union of their sites, in genome order.
        For each GWAS, its variants' indices in those sites, or -1 where the match is ambiguous.
        For each GWAS, a mask of the variants whose alleles are swapped relative to those sites.
    """
    first_input, *other_inputs = fit_inputs
    merged_sites = first_input.read_sites(slice(None))
    build = first_input.build
    indices_by_gwas = [np.arange(len(merged_sites))]
    swap_masks = [np.zeros(len(merged_sites), bool)]
    for fit_input in other_inputs:
        gwas_sites = fit_input.read_sites(slice(None))
        panel_labels = f"{fit_input.studies[0].panel.label} and {first_input.studies[0].panel.label}"
        keys = _build_site_keys(gwas_sites)
        match_result = match_variants(
            keys,
            VariantIndex(_build_site_keys(merged_sites), np.arange(len(merged_sites), dtype=np.int32), build),
            fit_input.build,
        )
        require(
            not match_result.has_build_mismatch,
            f"{panel_labels} are on different genome builds. Use panels of one build.",
        )
        match_result.exclude_rows(match_result.is_matched_by_id, ExclusionReason.NOT_FOUND)
        exclude_duplicate_matches(match_result, keys, np.arange(len(keys)))
        require(
            match_result.is_used.any(),
            f"{panel_labels} share no fitted variant. Check their builds and chromosomes.",
        )
        is_new = np.isin(
            match_result.exclusion_reasons, [ExclusionReason.NOT_FOUND, ExclusionReason.ALLELES_DIFFER]
        )
        merged_indices = np.where(match_result.is_used, match_result.target_indices, -1)
        merged_indices[is_new] = len(merged_sites) + np.arange(is_new.sum())
        merged_sites = pl.concat([merged_sites, gwas_sites.filter(is_new)])
        build = build or fit_input.build
        indices_by_gwas.append(merged_indices)
        swap_masks.append(match_result.is_swapped & match_result.is_used)
    rank_by_chrom = {
        chrom: rank
        for rank, chrom in enumerate(sorted(merged_sites["chrom"].unique(), key=get_chromosome_sort_key))
    }
    sort_order = np.lexsort(
        [merged_sites["pos"].to_numpy(), merged_sites["chrom"].replace_strict(rank_by_chrom).to_numpy()]
    )
    sorted_index = np.append(np.argsort(sort_order), -1)  # the last entry maps -1 to itself
    return merged_sites[sort_order], [sorted_index[indices] for indices in indices_by_gwas], swap_masks


def _compute_block_split_costs(noise_r2: float, block: LdBlock) -> np.ndarray:
    """Return the r² above `noise_r2` that a boundary before each variant of `block` would discard."""
    return compute_boundary_costs(block.ld, len(block.ld), len(block.ld), noise_r2)


def _find_common_boundaries(
    members: Sequence[GwasMember], gwas_weights: np.ndarray, variant_count: int, panel_sample_count: int
) -> np.ndarray:
    """Return the block boundaries of the pooled GWAS, as indices of its `variant_count` variants.

    These are the boundaries that all panels share. A block that is still too large is split where the least
    LD is lost, summed over the panels with `gwas_weights`.
    """
    max_block_size = int(np.sqrt(_MAX_VALUES_PER_BLOCK / (len(members) + 1)))
    boundary_masks = [
        find_valid_boundaries(member.pooled_indices, member.gwas.marginals.block_indices, variant_count)
        for member in members
    ]
    shared_boundaries = np.flatnonzero(np.all(boundary_masks, axis=0))
    oversized_blocks = [
        (start, stop) for start, stop in pairwise(shared_boundaries) if stop - start > max_block_size
    ]
    split_costs = np.zeros(variant_count)
    for member, gwas_weight in zip(members, gwas_weights, strict=True) if oversized_blocks else ():
        noise_r2 = compute_noise_r2(member.gwas.panel_sample_count)
        member_costs = np.zeros(len(member.pooled_indices) + 1)
        for row_slice, block_costs in member.gwas.map_blocks(partial(_compute_block_split_costs, noise_r2)):
            member_costs[row_slice] = block_costs
        split_costs += (
            gwas_weight
            * member_costs[np.searchsorted(np.sort(member.pooled_indices), np.arange(variant_count))]
        )
    added_boundaries = (
        start + choose_block_boundaries(split_costs[start:stop], max_block_size, panel_sample_count)
        for start, stop in oversized_blocks
    )
    return np.unique(np.concatenate([shared_boundaries, *added_boundaries]))


def _pool_annotations(members: Sequence[GwasMember], variant_count: int) -> VariantAnnotations | None:
    """Return the annotations of the pooled variants, or None if there are none.

    All panels were annotated from the same files, so each value comes from the first panel that has it.
    """
    if (first_annotations := members[0].gwas.annotations) is None:
        return None
    values = MemmapAllocator().zeros((variant_count, len(first_annotations.input_names)), np.float32)
    for row_slice in iter_row_slices(values):
        chunk = values[row_slice]
        chunk[:] = np.nan
        for member in members:
            assert member.gwas.annotations
            member_values = member.gwas.annotations.values
            member_rows = np.flatnonzero(
                (member.pooled_indices >= row_slice.start) & (member.pooled_indices < row_slice.stop)
            )
            chunk_rows = member.pooled_indices[member_rows] - row_slice.start
            chunk[chunk_rows] = np.where(
                np.isnan(chunk[chunk_rows]),
                member_values[member.gwas.marginals.variant_ids[member_rows]],
                chunk[chunk_rows],
            )
            release_pages(member_values)
    return VariantAnnotations.from_values(first_annotations.input_names, values)


def prepare_pooled_input(fit_inputs: Sequence[FitInput]) -> FitInput:
    """Pool `fit_inputs`, each of one GWAS and its LD panel, into one input on the union of their variants."""
    sites, indices_by_gwas, swap_masks = _merge_sites(fit_inputs)
    first_input = fit_inputs[0]
    members = []
    ld_scores = []
    for fit_input, pooled_indices, is_swapped in zip(fit_inputs, indices_by_gwas, swap_masks, strict=True):
        gwas = fit_input.method_input
        retained_indices = np.flatnonzero(pooled_indices >= 0)
        study_ld_scores = fit_input.studies[0].ld_scores
        assert isinstance(gwas, AlignedGwas) and study_ld_scores is not None
        ld_scores.append(study_ld_scores[retained_indices])
        # The GWAS may measure the trait in different units. Weights take the first one's.
        unit_factor = (
            1 if gwas.is_unregularised else first_input.studies[0].trait_sd / fit_input.studies[0].trait_sd
        )
        members.append(
            GwasMember(
                gwas.select_variants(retained_indices),
                pooled_indices[retained_indices],
                np.where(is_swapped[retained_indices], -unit_factor, unit_factor),
            )
        )
    correlations = list(correlate_members(members, ld_scores))
    labels = [fit_input.label for fit_input in fit_inputs]
    median_sample_sizes = np.array([np.median(member.gwas.marginals.sample_sizes) for member in members])
    gwas_weights = median_sample_sizes / median_sample_sizes.sum()
    panels = [fit_input.studies[0].panel for fit_input in fit_inputs]
    effective_panel_size = round(
        1 / (gwas_weights**2 @ [1 / member.gwas.panel_sample_count for member in members])
    )
    block_sizes = np.diff(_find_common_boundaries(members, gwas_weights, len(sites), effective_panel_size))
    variant_locations = (
        np.repeat(np.arange(len(block_sizes)), block_sizes),
        sites["chrom"].rle_id().to_numpy(),
        sites["pos"].to_numpy(),
    )
    marginals, ancestry_statistics, members = pool_marginals(members, *variant_locations)
    h2 = float(gwas_weights @ [member.gwas.h2 for member in members])
    is_unregularised = members[0].gwas.is_unregularised
    block_runner = PooledBlockRunner(panels, members, ancestry_statistics, marginals.block_indices)
    has_signal = any(member.gwas.has_signal for member in members)
    gwas = AlignedGwas(
        marginals,
        block_runner,
        effective_panel_size,
        h2,
        is_unregularised,
        members=members,
        has_signal=has_signal,
        annotations=_pool_annotations(members, len(sites)),
    )
    sites = sites.with_columns(frequency=marginals.frequency)
    summary: FitInputSummary = {
        "ancestries": {
            f"GWAS {gwas_number}": fit_input.summary for gwas_number, fit_input in enumerate(fit_inputs, 1)
        },
        "variants": len(sites),
        "shared_variants": int((ancestry_statistics.sample_sizes > 0).all(axis=0).sum()),
        "common_blocks": len(block_sizes),
        "effect_correlation": {
            " and ".join(f"GWAS {index + 1}" for index in pair.gwas_indices): round(pair.estimate, 2)
            for pair in correlations
        },
    }
    return FitInput(
        method_input=gwas,
        read_sites=lambda indices: sites[indices],
        weight_scale=marginals.per_allele_scale,
        build=next((fit_input.build for fit_input in fit_inputs if fit_input.build), None),
        label=" and ".join(labels),
        input_datasets=[dataset for fit_input in fit_inputs for dataset in fit_input.input_datasets],
        summary=summary,
        training_sample_hashes=[
            hashes for fit_input in fit_inputs for hashes in fit_input.training_sample_hashes
        ],
        studies=[study for fit_input in fit_inputs for study in fit_input.studies],
        rejected_rows=[frames for fit_input in fit_inputs for frames in fit_input.rejected_rows],
        sd_plot_data=first_input.sd_plot_data,
        pooling_problems=[
            problem for pair in correlations for problem in check_effect_correlation(pair, labels)
        ],
        unverified_regions=first_input.unverified_regions,
    )


class PooledBlockRunner(LdBlockRunner):
    """Maps a function over common blocks, whose matrices a task assembles from each panel's stored blocks."""

    def __init__(
        self,
        panels: Sequence[LdPanel],
        members: Sequence[GwasMember],
        ancestry_statistics: AncestryStatistics,
        block_by_variant: np.ndarray,
    ) -> None:
        super().__init__(panels, block_by_variant)
        self.panels = panels
        self.ancestry_statistics = ancestry_statistics
        # (3, panels, pooled variants): the stored block index or -1, the row in that block, and the sign.
        self.stored_locations = np.full((3, *ancestry_statistics.sample_sizes.shape), -1, np.int32)
        for panel_index, member in enumerate(members):
            marginals = member.gwas.marginals
            assert isinstance(member.gwas.block_mapper, LdBlockRunner)
            rows_in_block = marginals.variant_ids - np.searchsorted(
                member.gwas.block_mapper.block_by_variant, marginals.block_indices
            )
            self.stored_locations[:, panel_index, member.pooled_indices] = (
                marginals.block_indices,
                rows_in_block,
                np.sign(member.pooled_scale_factors),
            )

    def _get_reader_data(
        self, block_index: int, block_marginals: MarginalStatistics
    ) -> tuple[AncestryStatistics, np.ndarray]:
        """Return the per-GWAS statistics and the `stored_locations` of the block's variants."""
        variant_ids = block_marginals.variant_ids
        return self.ancestry_statistics[variant_ids], self.stored_locations[:, :, variant_ids]

    def _build_tasks(self, task_specs: list[LdTaskSpec]) -> tuple[list[TaskSpec], LdBlockReader]:
        """Return tasks with random access to each panel's stored blocks that overlap their common blocks."""
        panel_scans = (
            panel.create_triangle_scan(np.setdiff1d(stored_blocks, -1))
            for panel, stored_blocks in zip(self.panels, self.stored_locations[0], strict=True)
        )
        scans, projections = zip(*panel_scans, strict=True)
        tasks = []
        for task_spec in task_specs:
            variant_slice = self.get_variant_slice(task_spec.block_indices[0], task_spec.block_indices[-1])
            required_blocks = [
                np.setdiff1d(stored_blocks, -1)
                for stored_blocks in self.stored_locations[0][:, variant_slice]
            ]
            block_ranges = [
                range(stored_blocks[0], stored_blocks[-1] + 1) if len(stored_blocks) else range(0)
                for stored_blocks in required_blocks
            ]
            splits = [
                ScanSplit(scan, {"block": block_range})
                for scan, block_range in zip(scans, block_ranges, strict=True)
            ]
            tasks.append(TaskSpec(task_spec, random_access_inputs=splits))
        return tasks, partial(_read_pooled_blocks, projections)

    def get_cross_block_links(
        self, marginals: MarginalStatistics, min_r2: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        raise InputError("Clumping takes one GWAS. Give --sumstats and --ld once.")


def _read_pooled_blocks(
    projections: Sequence[VerifiedProjection], task_input: TaskInput
) -> Iterator[tuple[int, LdBlockFactory]]:
    """Return the index of each common block of the task, with a factory for its `LdBlock`s."""

    def build_ld_blocks(block_index: int, requests: dict[int, BlockRequest]) -> Iterator[tuple[int, LdBlock]]:
        for pass_index, request in requests.items():
            ancestry_statistics, stored_locations = request.reader_data
            ld = np.zeros((len(projections), len(request.marginals), len(request.marginals)), np.float32)
            for panel_index, projection in enumerate(projections):
                _fill_panel_matrix(
                    ld[panel_index],
                    projection,
                    task_input.random_access_inputs[panel_index],
                    *stored_locations[:, panel_index],
                )
            yield (
                pass_index,
                build_pooled_block(
                    block_index, request.marginals, replace(ancestry_statistics, ld=ld), request.variant_data
                ),
            )
            del ld

    return (
        (block_index, partial(build_ld_blocks, block_index))
        for block_index in task_input.parameters.block_indices
    )


def _fill_panel_matrix(
    ld: np.ndarray,
    projection: VerifiedProjection,
    read_selection: SelectionReader,
    stored_blocks: np.ndarray,
    stored_rows: np.ndarray,
    signs: np.ndarray,
) -> None:
    """Fill `ld` (variants, variants) with one panel's correlations.

    For each variant, `stored_blocks` holds its block in that panel (-1 if absent), `stored_rows` its row in
    that block, and `signs` is -1 if its alleles are swapped.
    """
    filled_count = 0
    for block_index, triangle in assemble_triangles(
        projection, read_selection({"block": np.setdiff1d(stored_blocks, -1)})
    ):
        indices = np.flatnonzero(stored_blocks == block_index)
        indices = indices[np.argsort(stored_rows[indices])]
        block_signs = signs[indices].astype(np.float32)
        submatrix = unpack_triangle(triangle, stored_rows[indices])
        submatrix *= block_signs
        submatrix *= block_signs[:, None]
        ld[np.ix_(indices, indices)] = submatrix
        filled_count += len(indices)
    require(filled_count == (stored_blocks >= 0).sum(), MISSING_BLOCKS_MESSAGE)
