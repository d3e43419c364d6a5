"""Quality control of a cohort, from its statistics to the commit."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import polars as pl

from prs_spark.datasets import withdrawals
from prs_spark.datasets.ancestry import AncestryDataset
from prs_spark.datasets.base import SITE_COLUMNS
from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.qc import QcDataset, QcMetadata
from prs_spark.engine.qc import filters
from prs_spark.engine.qc.filters import QcThresholds
from prs_spark.engine.qc.kinship import MAX_KINSHIP_VARIANTS, find_relatives
from prs_spark.engine.qc.summary import build_qc_histograms, summarise_qc
from prs_spark.errors import require
from prs_spark.formats.genotypes.haploid_dosages import get_x_non_par_bounds
from prs_spark.formats.phenotypes.reader import list_data_columns, read_columns, read_labels
from prs_spark.formats.samples import FEMALE, MALE, locate_samples_or_raise, parse_sex_codes
from prs_spark.planning import rates
from prs_spark.runtime.progress import track_task_progress
from prs_spark.runtime.reduction import reduce_sum
from prs_spark.stats import qc
from prs_spark.stats.ancestry import UNASSIGNED
from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.stats.unrelated_set import select_unrelated_samples
from prs_spark.store.transaction import DatasetTransaction

_STATISTIC_COLUMNS = ["call_rate", "frequency", "info", "hom_other", "het", "hom_effect", "hwe_p"]
_MAX_GROUPS = 50
_BYTES_PER_CHUNK = 192 << 20  # large, since little else is in memory and each chunk reopens the files
_ROWS_PER_FRAME = 1 << 19
# Expected heterozygous calls per sample. With fewer, sampling noise gives most samples a third-degree
# relative.
_MIN_KINSHIP_HETS = 250
_MIN_KINSHIP_CALL_RATE = 0.5


@dataclass(frozen=True)
class QcOptions:
    keep: str | None
    extract: str | None
    ancestry: str | None
    sex: str | None
    relatives: bool
    thresholds: QcThresholds


def run_qc(
    transaction: DatasetTransaction[QcDataset],
    cohort: CohortDataset,
    ancestry: AncestryDataset | None,
    options: QcOptions,
) -> QcDataset:
    """Flag the samples and variants of `cohort` that fail QC, find relatives, and commit the result.

    `ancestry` is the dataset that `options.ancestry` names, or None if that is a table.
    """
    withdrawn_hashes = withdrawals.inherit_withdrawals(transaction, cohort)
    samples = withdrawals.exclude_withdrawn_samples(
        withdrawn_hashes, cohort, cohort.read_samples(options.keep)
    )
    samples = _add_group_and_sex(samples, ancestry, options)
    group_names = samples["group"].drop_nulls().unique().sort().to_list()
    group_names = [name for name in group_names if name != UNASSIGNED]
    require(
        len(group_names) <= _MAX_GROUPS,
        f"{options.ancestry} has {len(group_names):,} groups. Give up to {_MAX_GROUPS}.",
    )
    variant_ids = cohort.select_usable_variants(options.extract)
    inheritance_modes = _read_inheritance_modes(cohort, variant_ids)
    with track_task_progress(cohort.executor, "Counting genotypes"):
        sample_sums, variant_statistics = _compute_qc_statistics(
            cohort, samples, group_names, variant_ids, inheritance_modes
        )
        samples = _apply_sample_qc(
            samples, sample_sums, inheritance_modes, variant_statistics[0, 0], options.thresholds
        )
        variants = _apply_variant_qc(
            cohort, samples, variant_ids, inheritance_modes, variant_statistics, options.thresholds
        )

    relatives = None
    degree_count = 0
    warnings = []
    if options.relatives:
        kinship_variants = _select_kinship_variants(variants.filter(inheritance_modes == qc.AUTOSOME))
        # A contaminated sample has excess heterozygosity, and appears related to all others.
        is_contaminated = (pl.col("failed") == filters.HETEROZYGOSITY_FAILURE) & (pl.col("excess") < 0)
        kinship_samples = samples.filter(
            ~(is_contaminated | (pl.col("judged_call_rate") < _MIN_KINSHIP_CALL_RATE)).fill_null(False)
        )
        if kinship_variants["information"].sum() < _MIN_KINSHIP_HETS:
            warnings.append(
                f"Relatives were not inferred: {len(kinship_variants):,} autosomal variants passed, and "
                "kinship needs a thousand common ones or more, from the whole genome."
            )
        elif len(kinship_samples):
            with track_task_progress(cohort.executor, "Finding relatives"):
                relatives, degree_count = find_relatives(
                    cohort, kinship_samples, kinship_variants["variant"].to_numpy()
                )
            transaction.write("relatives", relatives)
    samples = add_unrelated_column(samples, relatives)
    transaction.write("samples", samples)
    transaction.write("variants", _add_site_columns(cohort, variants))
    for name, group_statistics in zip(group_names, variant_statistics[1:], strict=True):
        transaction.write(
            "group_variants",
            _add_site_columns(
                cohort, _to_statistics_frame(variant_ids, group_statistics).with_columns(group=pl.lit(name))
            ),
        )

    figures = build_qc_histograms(samples, variants, relatives, options.thresholds)
    summary = summarise_qc(samples, variants, relatives, degree_count)
    settings: dict[str, Any] = asdict(options)
    return transaction.commit(
        build=cohort.build,
        metadata=QcMetadata(cohort.meta.identity, cohort.meta.variants, degree_count, figures),
        summary=summary | {"warnings": warnings + summary["warnings"]},
        options=settings.pop("thresholds") | settings,
        inputs=[cohort, *([ancestry] if ancestry else [])],
    )


def add_unrelated_column(samples: pl.DataFrame, relatives: pl.DataFrame | None) -> pl.DataFrame:
    """Add the column `unrelated`, which flags a maximal unrelated set among the samples that passed."""
    has_passed = samples["failed"].is_null().to_numpy()
    pair_sample_ids = (
        np.empty((0, 2)) if relatives is None else relatives.select("sample1", "sample2").to_numpy()
    )
    pair_indices = samples["sample"].to_numpy().searchsorted(pair_sample_ids)
    is_unrelated = select_unrelated_samples(
        pair_indices[has_passed[pair_indices].all(axis=1)], samples["call_rate"].to_numpy()
    )
    return samples.with_columns(unrelated=has_passed & is_unrelated)


def _add_group_and_sex(
    samples: pl.DataFrame, ancestry: AncestryDataset | None, options: QcOptions
) -> pl.DataFrame:
    """Add each sample's ancestry `group`, and override its reported `sex` from the file `options.sex`."""
    groups = pl.Series([None] * len(samples), dtype=pl.String)
    if ancestry:
        ancestry_samples = ancestry.read_samples()
        sample_indices = locate_samples_or_raise(ancestry.label, ancestry_samples, samples)
        groups = groups.scatter(
            sample_indices[sample_indices >= 0], ancestry_samples["group"].filter(sample_indices >= 0)
        )
    elif path := options.ancestry:
        groups = read_labels(path, "group" if len(list_data_columns(path)) > 1 else None, samples)
    if options.sex:
        reported_sex = parse_sex_codes(read_columns(options.sex, samples, ["sex"])["column sex"])
        require(
            reported_sex.count(), f"{options.sex} gives no sample's sex. Write 1 or male, and 2 or female."
        )
        samples = samples.with_columns(sex=reported_sex.fill_null(samples["sex"]))
    return samples.with_columns(group=groups)


def _read_inheritance_modes(cohort: CohortDataset, variant_ids: np.ndarray) -> np.ndarray:
    """Return the inheritance mode of each of `variant_ids`, as a code from `stats.qc`.

    If the build is unknown, a variant near either end of X counts as pseudo-autosomal.
    """
    chrom = pl.col("chrom")
    inheritance_mode = (
        pl.when(chrom.str.contains(r"^\d+$"))
        .then(qc.AUTOSOME)
        .when((chrom == "X") & ~pl.col("par"))
        .then(qc.MALE_HAPLOID)
        .when(chrom == "Y")
        .then(qc.MALE_ONLY)
        .when(chrom == "MT")
        .then(qc.HAPLOID)
        .otherwise(qc.OTHER_DIPLOID)
    )
    is_outside_par = (
        pl.col("pos").is_between(*get_x_non_par_bounds(cohort.build, in_every_build=True)).fill_null(True)
    )
    frames = cohort.iter_sorted("variants", ["variant", "chrom", "pos", "par"])
    sites = pl.concat(
        frame.select(kind=inheritance_mode.cast(pl.UInt8), proper=is_outside_par) for frame in frames
    )[variant_ids]
    inheritance_modes = sites["kind"].to_numpy(writable=True)
    is_x_linked = inheritance_modes == qc.MALE_HAPLOID
    if cohort.build or (is_x_linked & sites["proper"].to_numpy()).any():
        inheritance_modes[is_x_linked & ~sites["proper"].to_numpy()] = qc.OTHER_DIPLOID
    return inheritance_modes


def _compute_qc_statistics(
    cohort: CohortDataset,
    samples: pl.DataFrame,
    group_names: list[str],
    variant_ids: np.ndarray,
    inheritance_modes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the statistics of samples and variants in one pass over the genotypes.

    Returns the sums (`qc.SAMPLE_SUM_NAMES`, samples) and the statistics (1 + groups, `_STATISTIC_COLUMNS`,
    variants), whose first entry is for all samples.
    """
    scanner = ChunkScanner.from_cohort(cohort, samples)
    seconds_per_genotype = rates.QC_COUNT_SECONDS * (2 + len(group_names))
    chunks = scanner.split_into_chunks(variant_ids, 1024, seconds_per_genotype, _BYTES_PER_CHUNK)
    sex = samples["sex"].fill_null(0).to_numpy()
    group_indices = samples["group"].replace_strict(
        group_names, range(len(group_names)), default=-1, return_dtype=pl.Int8
    )
    calculator = qc.QcCalculator(
        inheritance_modes,
        len(chunks[0]),
        sex == MALE,
        sex == FEMALE,
        group_indices.fill_null(-1).to_numpy(),
        cohort.meta.dosages,
    )
    task_graph = scanner.scan_chunks(chunks, seconds_per_genotype).map_partitions(
        lambda items: [calculator(items)]
    )
    sample_sums, results = reduce_sum(
        task_graph, len(qc.SAMPLE_SUM_NAMES) * len(samples), cohort.io.cluster.core_count
    )
    statistics_by_chunk = {
        chunk_index: chunk_statistics
        for result in results
        for chunk_index, chunk_statistics in result.items()
    }
    variant_statistics = np.concatenate(
        [statistics_by_chunk[chunk_index] for chunk_index in range(len(chunks))], axis=2
    )
    return sample_sums.reshape(len(qc.SAMPLE_SUM_NAMES), -1).astype(np.float64), variant_statistics


def _apply_sample_qc(
    samples: pl.DataFrame,
    sample_sums: np.ndarray,
    inheritance_modes: np.ndarray,
    variant_call_rates: np.ndarray,
    thresholds: QcThresholds,
) -> pl.DataFrame:
    """Add the QC statistics and the failure reason to `samples`.

    `call_rate` counts Y only for males. `judged_call_rate`, to which the threshold applies, counts only the
    well-called variants outside Y.
    """
    is_y_linked = inheritance_modes == qc.MALE_ONLY
    is_male = (pl.col("sex") == MALE).fill_null(False)
    samples = samples.with_columns(**dict(zip(qc.SAMPLE_SUM_NAMES, sample_sums, strict=True)))
    samples = samples.with_columns(
        call_rate=(pl.col("called") + is_male * pl.col("y_called"))
        / (int((~is_y_linked).sum()) + is_male * int(is_y_linked.sum())),
        judged_call_rate=(
            pl.col("well_called") / int((variant_call_rates[~is_y_linked] >= qc.MIN_WELL_CALLED_RATE).sum())
        ).fill_nan(None),
    )
    return filters.classify_samples(samples, thresholds)


def _to_statistics_frame(variant_ids: np.ndarray, statistics: np.ndarray) -> pl.DataFrame:
    return pl.DataFrame(
        {"variant": variant_ids, **dict(zip(_STATISTIC_COLUMNS, statistics, strict=True))}
    ).fill_nan(None)


def _apply_variant_qc(
    cohort: CohortDataset,
    samples: pl.DataFrame,
    variant_ids: np.ndarray,
    inheritance_modes: np.ndarray,
    statistics: np.ndarray,
    thresholds: QcThresholds,
) -> pl.DataFrame:
    """Return the QC statistics and the failure reason of each of `variant_ids`.

    Missing calls of samples that failed on call rate do not count against a variant, so the variants that
    could pass without those samples are read again. Hardy-Weinberg equilibrium is tested in each group.
    """
    call_rate = statistics[0, 0].copy()
    well_called_samples = samples.filter(pl.col("failed").ne_missing(filters.CALL_RATE_FAILURE))
    needs_recount = (call_rate < thresholds.min_call_rate) & (inheritance_modes != qc.MALE_ONLY)
    needs_recount &= call_rate * len(samples) >= thresholds.min_call_rate * len(well_called_samples)
    if needs_recount.any() and len(well_called_samples):
        chunk_moments = ChunkScanner.from_cohort(cohort, well_called_samples).map_chunks(
            variant_ids[needs_recount], GenotypeChunk.sum_moments, 6
        )
        call_rate[needs_recount] = np.concatenate([moments[0] for _, moments in chunk_moments]) / len(
            well_called_samples
        )
    hwe_statistics = statistics[1:] if len(statistics) > 1 else statistics
    variants = _to_statistics_frame(variant_ids, statistics[0]).with_columns(
        hwe_p=pl.Series(np.fmin.reduce(hwe_statistics[:, -1]), nan_to_null=True),
        judged_call_rate=pl.Series(call_rate, nan_to_null=True),
        departs=np.any(
            [filters.flag_hwe_failures(group[3:6], group[6], thresholds.hwe) for group in hwe_statistics],
            axis=0,
        ),
    )
    return variants.with_columns(failed=filters.build_variant_failure_expr(thresholds))


def _select_kinship_variants(variants: pl.DataFrame) -> pl.DataFrame:
    """Select the variants that passed QC, or failed only on MAF, with 2p(1 - p) as `information`.

    Of more than `MAX_KINSHIP_VARIANTS`, an evenly spaced subset of the common ones is returned.
    """
    eligible = variants.filter(pl.col("failed").fill_null(filters.LOW_MAF_FAILURE) == filters.LOW_MAF_FAILURE)
    eligible = eligible.with_columns(information=2 * pl.col("frequency") * (1 - pl.col("frequency")))
    if len(eligible) <= MAX_KINSHIP_VARIANTS:
        return eligible
    min_heterozygosity = min(
        0.18, float(np.sort(eligible["information"].fill_null(0))[-MAX_KINSHIP_VARIANTS])
    )
    common_variants = eligible.filter(pl.col("information").fill_null(0) >= min_heterozygosity)
    return common_variants[np.linspace(0, len(common_variants) - 1, MAX_KINSHIP_VARIANTS).astype(int)]


def _add_site_columns(cohort: CohortDataset, variants: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield `variants` in frames of bounded size, with their `SITE_COLUMNS` from `cohort`."""
    for frame in variants.iter_slices(_ROWS_PER_FRAME):
        sites = cohort.read("variants", ["variant", *SITE_COLUMNS], {"variant": frame["variant"].to_numpy()})
        yield frame.hstack(sites.sort("variant").drop("variant"))
