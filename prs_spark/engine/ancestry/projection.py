"""Projecting a cohort onto a reference's components, and finding each sample's group."""

import hashlib
from dataclasses import asdict, dataclass, replace

import numpy as np
import polars as pl

from prs_spark.datasets import sample_hashes, withdrawals
from prs_spark.datasets.ancestry import AncestryDataset, AncestryMetadata, count_samples_by_group
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.summary_types import AncestrySummary
from prs_spark.datasets.variants import VariantArrays
from prs_spark.engine.ancestry.reference_pca import (
    MIN_PCA_VARIANTS,
    PrincipalComponents,
    compute_principal_components,
)
from prs_spark.engine.reference_imputation.imputed_cohort import impute_reference_calls
from prs_spark.engine.scoring.reference_frequencies import build_call_independent_index
from prs_spark.engine.scoring.summation import ScoreSummation
from prs_spark.errors import require
from prs_spark.formats.phenotypes.reader import read_labels
from prs_spark.formats.weights.reader import to_list_series
from prs_spark.runtime.progress import track_task_progress
from prs_spark.scoring.terms import ScoreTerms
from prs_spark.stats import pca
from prs_spark.stats.ancestry import UNASSIGNED, classify_samples
from prs_spark.store.transaction import DatasetTransaction
from prs_spark.variants.keys import VariantKeys
from prs_spark.variants.matching import ExclusionReason, MatchResult, count_exclusion_reasons, match_variants

MAX_REFERENCE_SAMPLES = 50_000
_MIN_GROUP_SIZE = 5
_MIN_OVERLAP = 0.02
_MIN_CALL_RATE = 0.5


@dataclass(frozen=True)
class AncestryOptions:
    labels: str
    label_column: str | None
    pcs: int
    keep: str | None
    extract: str | None

    def __post_init__(self) -> None:
        require(1 <= self.pcs <= 50, "--pcs must be between 1 and 50.")


@dataclass(frozen=True)
class AncestryReference:
    cohort: CohortDataset
    paths: list[str]  # of its dataset or its files, where `score` will look for it
    labelled_samples: pl.DataFrame  # with the column `group`


def infer_ancestry(
    transaction: DatasetTransaction[AncestryDataset],
    cohort: CohortDataset,
    reference: AncestryReference,
    options: AncestryOptions,
) -> AncestryDataset:
    """Project `cohort` onto the PCs of `reference`, assign each sample to a group, and commit the result."""
    reference_cohort = reference.cohort
    withdrawn_hashes = withdrawals.inherit_withdrawals(transaction, cohort)
    transaction.purges_on_commit |= (
        transaction.previous_dataset is not None
        and len(withdrawals.read_withdrawn_hashes(reference_cohort)) > 0
    )
    reference_samples = reference.labelled_samples.filter(
        ~sample_hashes.get_membership_mask(withdrawn_hashes, reference.labelled_samples)
    )
    selected_samples = withdrawals.exclude_withdrawn_samples(
        withdrawn_hashes, cohort, cohort.read_samples(options.keep)
    )
    with track_task_progress(cohort.executor, "Finding principal components"):
        components = compute_principal_components(
            reference_cohort, reference_samples, options.pcs, options.extract
        )
    imputed_cohort = impute_reference_calls(
        cohort, [(components.sites, reference_cohort.build)], selected_samples
    )
    samples = imputed_cohort.get_sample_rows(selected_samples)
    variants = imputed_cohort.read_variants()
    match_result = _match_pca_variants(components, reference_cohort, cohort, variants)
    # The reference is projected from the same variants, so that its PCs are as noisy as the cohort's.
    reference_match = replace(
        match_result,
        target_indices=components.sites["variant"].to_numpy(),
        is_swapped=np.zeros_like(match_result.is_swapped),
    )
    with track_task_progress(cohort.executor, "Projecting"):
        reference_pcs, _ = _project_samples(
            ScoreSummation(reference_cohort, reference_cohort.read_variants()),
            reference_samples,
            components,
            reference_match,
        )
        sample_pcs, call_rates = _project_samples(
            ScoreSummation(imputed_cohort, variants), samples, components, match_result
        )
    shrinkage = pca.estimate_projection_shrinkage(
        components.variances, len(reference_samples), len(components.sites)
    )
    samples = _assign_ancestry_groups(
        samples.with_columns(called=call_rates),
        sample_pcs / shrinkage,
        reference_samples,
        reference_pcs,
        components,
    )

    transaction.write("samples", samples)
    transaction.write("reference", reference_samples.with_columns(pcs=to_list_series(reference_pcs)))
    transaction.write(
        "loadings",
        components.sites.with_columns(
            loadings=to_list_series(components.loadings), used=match_result.is_used
        ),
    )
    summary: AncestrySummary = {
        "samples": len(samples),
        "groups": count_samples_by_group(samples),
        "reference": count_samples_by_group(reference_samples),
        "pcs": options.pcs,
        "pruned_variants": len(components.sites),
        "in_the_cohort": int(match_result.is_used.sum()),
        "least_shrinkage_factor": round(float(shrinkage.min()), 3),
    }
    samples_csv = reference_samples.select("fid", "iid", "group").write_csv()
    sites_csv = components.sites.filter(match_result.is_used).select("chrom", "pos").write_csv()
    fingerprint = hashlib.sha256(f"{options.pcs} {samples_csv}{sites_csv}".encode()).hexdigest()[:16]
    metadata = AncestryMetadata(
        options.pcs, components.variances.tolist(), reference.paths, reference_cohort.build, fingerprint
    )
    return transaction.commit(
        build=cohort.build,
        metadata=metadata,
        summary=summary,
        options=asdict(options),
        inputs=[cohort, reference_cohort],
    )


def _assign_ancestry_groups(
    samples: pl.DataFrame,
    sample_pcs: np.ndarray,
    reference_samples: pl.DataFrame,
    reference_pcs: np.ndarray,
    components: PrincipalComponents,
) -> pl.DataFrame:
    """Add each sample's group, nearest group, probability, distance and PCs to `samples`.

    `sample_pcs` and `reference_pcs` are (samples, PCs). A sample is unassigned if it is too far from its
    nearest group. If its call rate is below `_MIN_CALL_RATE`, its other columns are null too.
    """
    group_names, group_indices = np.unique(reference_samples["group"].to_numpy(), return_inverse=True)
    informative_pc_count = pca.count_informative_pcs(
        components.variances, len(reference_samples), len(components.sites)
    )
    pc_count = max(informative_pc_count, min(len(group_names), 5) - 1, 1)
    nearest_indices, probability, distance, is_within_group = classify_samples(
        reference_pcs[:, :pc_count], group_indices, sample_pcs[:, :pc_count]
    )
    has_enough_calls = samples["called"] >= _MIN_CALL_RATE
    return samples.with_columns(
        group=pl.Series(
            np.where(
                is_within_group & has_enough_calls.to_numpy(), group_names[nearest_indices], UNASSIGNED
            ).tolist()
        ),
        nearest=pl.when(has_enough_calls).then(pl.Series(group_names[nearest_indices].tolist())),
        probability=pl.when(has_enough_calls).then(pl.Series(probability)),
        distance=pl.when(has_enough_calls).then(pl.Series(distance)),
        pcs=pl.when(has_enough_calls).then(to_list_series(sample_pcs)),
    )


def read_labelled_samples(
    reference: CohortDataset, labels_path: str, label_column: str | None, pc_count: int
) -> pl.DataFrame:
    """Return the samples of `reference` that have a label, as `group`, after validating the group sizes."""
    samples = reference.read_samples()
    samples = samples.with_columns(group=read_labels(labels_path, label_column, samples)).drop_nulls("group")
    count_by_group = count_samples_by_group(samples)
    min_sample_count = max(20, 2 * pc_count)
    require(
        min_sample_count <= len(samples) <= MAX_REFERENCE_SAMPLES,
        f"{labels_path} labels {len(samples):,} samples of {reference.label}. Label {min_sample_count} to "
        f"{MAX_REFERENCE_SAMPLES:,}.",
    )
    smallest_group = min(count_by_group, key=lambda name: count_by_group[name])
    require(
        count_by_group[smallest_group] >= _MIN_GROUP_SIZE,
        f"{labels_path}: the group {smallest_group} has {count_by_group[smallest_group]} samples, and needs "
        f"{_MIN_GROUP_SIZE}. Remove it, or choose broader groups with --label-column.",
    )
    require(
        UNASSIGNED not in count_by_group,
        f"{labels_path} has a group named {UNASSIGNED}. Rename it, or write NA.",
    )
    return samples


def _match_pca_variants(
    components: PrincipalComponents, reference: CohortDataset, cohort: CohortDataset, variants: VariantArrays
) -> MatchResult:
    """Match the PCA variants to `cohort`, and raise InputError if too few match.

    Matching ignores frequencies and missingness, so that a sample's result does not depend on other samples.
    """
    index, _ = build_call_independent_index(cohort, variants, all_variants=False)
    keys = VariantKeys.from_frame(components.sites.with_columns(frequency=None))
    match_result = match_variants(keys, index, reference.build)
    match_result.exclude_rows(
        variants.index.is_multiallelic_ref(match_result), ExclusionReason.UNSUPPORTED_TERM
    )
    min_match_count = max(MIN_PCA_VARIANTS, 2 * len(components.variances), _MIN_OVERLAP * len(keys))
    require(
        match_result.is_used.sum() >= min_match_count,
        f"{cohort.label} has only {match_result.is_used.sum():,} of the {len(keys):,} variants selected from "
        f"{reference.label} ({count_exclusion_reasons(match_result.exclusion_reasons)}). Check the genome "
        "builds, or list the cohort's variants with --extract.",
    )
    return match_result


def _project_samples(
    summation: ScoreSummation,
    samples: pl.DataFrame,
    components: PrincipalComponents,
    match_result: MatchResult,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the PCs (samples, PCs), and each sample's leverage-weighted call rate.

    The PCs are divided by the call rate, so that missing calls do not shrink them towards 0.
    """
    row_indices = np.flatnonzero(match_result.is_used)
    row_indices = row_indices[np.argsort(match_result.target_indices[row_indices], kind="stable")]
    loadings = components.loadings[row_indices]
    sites = components.sites[row_indices]
    pc_count = len(components.variances)
    weights = pca.compute_projection_weights(loadings)
    variant_indices = match_result.target_indices[row_indices].astype(np.int32)
    centred_dosages = (
        np.where(match_result.is_swapped[row_indices, None], [2.0, 1, 0], [0.0, 1, 2])
        - 2 * sites[["frequency"]].to_numpy()
    )
    coding = np.pad(centred_dosages / sites[["sd"]].to_numpy(), ((0, 0), (0, 1)))
    summation.add_terms(ScoreTerms(variant_indices, coding, weights, np.arange(pc_count)))
    # One additional model sums the leverage of each sample's missing calls.
    leverage = (weights * loadings).mean(axis=1, keepdims=True)
    summation.add_terms(
        ScoreTerms(
            variant_indices, np.tile([0.0, 0, 0, 1], (len(row_indices), 1)), leverage, np.array([pc_count])
        )
    )
    *pc_sums, missing_fraction = summation.collect_scores(samples, pc_count + 1)
    call_rates = (1 - missing_fraction).clip(0, 1)
    return np.transpose(pc_sums) / np.maximum(call_rates, 0.01)[:, None], call_rates
