"""One sample's scores, and the variants that contribute most to them. Only that sample's shard is read."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtr

from prs_spark.datasets.base import SITE_COLUMNS, Dataset
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.cohort_tables import get_sample_offsets_by_shard
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.datasets.shard_scan import scan_samples
from prs_spark.datasets.variants import Y_LINKED, VariantArrays
from prs_spark.datasets.weight_matrices import WeightMatrixInfo
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.engine.evaluation.score_source import ScoreSource
from prs_spark.engine.scoring.ancestry_adjustment import AncestryAdjuster
from prs_spark.engine.scoring.model_matcher import resolve_rows
from prs_spark.engine.scoring.target import ScoringTarget
from prs_spark.engine.scoring.weight_matrices import (
    MatchedWeightMatrix,
    list_named_matrices,
    prepare_cohort,
    read_matrices_for_models,
)
from prs_spark.engine.scoring.workflow import (
    ModelInputs,
    ScoreOptions,
    prepare_scoring_variants,
    score_cohort,
)
from prs_spark.errors import require
from prs_spark.formats.samples import MALE, NO_FAMILY, locate_samples
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE
from prs_spark.scoring.terms import align_frequency, build_genotype_coding
from prs_spark.spill import MemmapAllocator
from prs_spark.stats.accuracy import Z_95
from prs_spark.store.transaction import DatasetTransaction

MAX_DETAILED_MODELS = 20  # the most models whose top variants are shown
_TOP_VARIANT_COUNT = 10


def find_sample(cohort: CohortDataset, iid: str, fid: str | None) -> pl.DataFrame:
    """Return the row of the sample `iid` in the family `fid`, if given. Errors name no other sample."""
    samples = cohort.read_samples()
    matches = samples.filter(iid=iid, **({} if fid is None else {"fid": fid}))
    require(len(matches), f"{cohort.label} has no sample {iid}. Give --sample-id an IID of the cohort.")
    require(len(matches) == 1, f"{cohort.label} has the IID {iid} in several families. Add --family-id.")
    return matches


def explain_sample(
    scores_transaction: DatasetTransaction[ScoresDataset],
    cohort: CohortDataset,
    sample: pl.DataFrame,
    model_inputs: ModelInputs,
    options: ScoreOptions,
    adjuster: AncestryAdjuster | None,
    frequency_dataset: Dataset | None,
) -> tuple[pl.DataFrame, dict[str, pl.DataFrame], dict[str, Any]]:
    """Score the one-row frame `sample`, and find the variants that contribute most to its scores.

    Returns:
        A table with one row per model; the top variants by model name, for the `MAX_DETAILED_MODELS` models
        of largest absolute z; and the other details that the report shows.
    """
    stored_cohort = cohort
    cohort = prepare_cohort(stored_cohort, model_inputs.datasets, sample)
    sample = cohort.get_sample_rows(sample)
    with scores_transaction:
        scores = score_cohort(
            scores_transaction,
            stored_cohort,
            model_inputs,
            options,
            adjuster,
            frequency_dataset,
            sample,
            imputed_cohort=cohort,
        )
    named_matrices = list_named_matrices(model_inputs.datasets)
    model_table = _build_model_table(scores, named_matrices, adjuster, sample)
    score_source = ScoreSource.read(scores.label, scores)
    model_table = model_table.with_columns(
        fit_is_sound=pl.Series(score_source.get_fit(name).is_valid for name in model_table["model"])
    )
    problems = [*scores.summary["problems"], *score_source.get_fit_problem_messages(scores.meta.models)]
    scored_models = model_table.drop_nulls("score").sort(
        pl.col("z").abs(), descending=True, nulls_last=True, maintain_order=True
    )
    detailed_model_names = scored_models["model"].head(MAX_DETAILED_MODELS).to_list()
    prepared = prepare_scoring_variants(cohort, stored_cohort, options, adjuster, frequency_dataset)
    variants = prepared.variants
    cohort_target = ScoringTarget.from_cohort(cohort, variants, options.male_x)
    targets = [replace(cohort_target, frequency_flags=prepared.frequency_flags)]
    if adjuster and prepared.ancestry_variants:
        targets.append(
            ScoringTarget.from_cohort(adjuster.reference, prepared.ancestry_variants, options.male_x)
        )
    matched_matrices = []
    mean_frequencies = []
    for dataset, matrix_info, weight_matrix in read_matrices_for_models(named_matrices, detailed_model_names):
        resolved = resolve_rows(weight_matrix, targets)
        matched_matrices.append(MatchedWeightMatrix(dataset, matrix_info, weight_matrix, resolved.matches[0]))
        frequency = resolved.imputation_frequency
        for reference, reference_match in zip(targets[1:], resolved.matches[1:], strict=True):
            reference_frequency = align_frequency(
                reference_match, reference.variant_index, reference.variants.frequency
            )
            frequency = np.where(np.isnan(reference_frequency), frequency, reference_frequency)
        mean_frequencies.append(frequency)
    dosages = _read_sample_dosages(cohort, sample, variants, matched_matrices)
    top_variants_by_model: dict[str, pl.DataFrame] = {}
    for matched_matrix, frequency in zip(matched_matrices, mean_frequencies, strict=True):
        top_variants_by_model |= _find_top_variants(
            matched_matrix, detailed_model_names, dosages, variants, frequency, sample["sex"][0] == MALE
        )

    fid, iid = sample.select("fid", "iid").row(0)
    page_details: dict[str, Any] = {
        "sample": iid if fid in (NO_FAMILY, iid) else f"{fid} {iid}",
        "build": cohort.build,
    }
    if adjuster:
        ancestry_samples = adjuster.ancestry.read_samples()
        page_details["ancestry"] = ancestry_samples["group"][
            int(locate_samples(adjuster.ancestry.label, sample, ancestry_samples)[0])
        ]
        page_details["reference_samples"] = len(adjuster.reference_samples)
    return (
        model_table,
        {name: top_variants_by_model[name] for name in detailed_model_names},
        page_details | {"problems": problems},
    )


def _build_model_table(
    scores: ScoresDataset,
    named_matrices: Sequence[tuple[WeightsDataset, WeightMatrixInfo]],
    adjuster: AncestryAdjuster | None,
    sample: pl.DataFrame,
) -> pl.DataFrame:
    """Return one row per model, with the score of `sample` and the 95% interval of its percentile."""
    traits = []
    for dataset in dict.fromkeys(dataset for dataset, _ in named_matrices):
        for metadata_json in dataset.read_models()["metadata"]:
            traits.append(json.loads(metadata_json or "{}").get("trait_reported"))
    model_names = [name for _, matrix_info in named_matrices for name in matrix_info.model_names]
    table = pl.DataFrame(
        {"model": model_names, "trait": pl.Series(traits, dtype=pl.String).replace("NR", None)}
    )
    columns_by_table = {
        "matches": ["variants", "matched"],
        "scores": ["score", "z", "percentile", "coverage"],
        "uncertainty": ["sd"],
    }
    for table_name, columns in columns_by_table.items():
        table = table.join(
            scores.read(table_name, ["model", *columns]), "model", "left", maintain_order="left"
        )
    score_sd = np.full(len(model_names), np.nan)
    if adjuster and adjuster.adjustment:
        score_sd = adjuster.adjustment.predict_sd(
            np.arange(len(model_names)), adjuster.read_sample_pcs(sample)
        )[:, 0]
    # The posterior draws are of the true genetic value, whose variance between samples is the score's
    # variance plus the posterior variance.
    z, relative_uncertainty = table["z"].to_numpy(), table["sd"].to_numpy() / score_sd
    lower, upper = (
        100 * ndtr((z + sign * Z_95 * relative_uncertainty) / np.hypot(1, relative_uncertainty))
        for sign in (-1, 1)
    )
    return table.with_columns(lower=lower, upper=upper, spread=score_sd).fill_nan(None)


def _read_sample_dosages(
    cohort: CohortDataset,
    sample: pl.DataFrame,
    variants: VariantArrays,
    matched_matrices: list[MatchedWeightMatrix],
) -> np.ndarray:
    """Return the dosage byte of `sample` at each variant of `cohort`.

    Only the sites that `matched_matrices` use are read. All other variants are `MISSING_DOSAGE`.
    """
    dosages = np.full(cohort.meta.variants, MISSING_DOSAGE, np.uint8)
    if matched_matrices:
        site_ids = variants.index.site_ids
        matched_indices = np.concatenate(
            [matrix.match_result.target_indices[matrix.match_result.is_used] for matrix in matched_matrices]
        )
        is_required = np.isin(site_ids, site_ids[matched_indices])
        scan = scan_samples(cohort, np.flatnonzero(is_required), get_sample_offsets_by_shard(sample))
        decoded_chunks = scan.map(
            lambda chunk: (chunk.variant_indices, chunk.genotypes.to_dense().to_dosage_bytes()[:, 0])
        )
        for variant_indices, chunk_dosages in decoded_chunks.collect():
            dosages[variant_indices] = chunk_dosages
    return dosages


def _find_top_variants(
    matched_matrix: MatchedWeightMatrix,
    model_names: list[str],
    dosages: np.ndarray,
    variants: VariantArrays,
    frequency: np.ndarray,
    is_male: bool,
) -> dict[str, pl.DataFrame]:
    """Return, for each of `model_names` in `matched_matrix`, the variants with the largest contributions.

    The column `effect` is a variant's contribution relative to the population mean at its `frequency`, or
    relative to a heterozygote if that is NaN. `copies` counts the sample's effect alleles.
    """
    weight_matrix = matched_matrix.weight_matrix
    match_result = matched_matrix.match_result
    variant_indices, coding, weight_rows, is_sibling_term = build_genotype_coding(
        weight_matrix, match_result, variants.index, np.nan_to_num(frequency, nan=0.5), MemmapAllocator()
    )
    is_called = dosages[variant_indices] != MISSING_DOSAGE
    copies = np.where(is_called, dosages[variant_indices] / DOSAGE_SCALE, 0)
    coded_genotypes = (
        coding[:, 0]
        + np.minimum(copies, 1) * (coding[:, 1] - coding[:, 0])
        + np.maximum(copies - 1, 0) * (coding[:, 2] - coding[:, 1])
    )
    inheritance_modes = variants.inheritance_mode[variant_indices]
    ploidy_factors = np.where(inheritance_modes >= Y_LINKED, 0.5, 1) * (
        (inheritance_modes != Y_LINKED) | is_male
    )
    centred_genotypes = np.bincount(
        weight_rows, is_called * ploidy_factors * (coded_genotypes - coding[:, 3]), len(weight_matrix.keys)
    )
    effect_allele_copies = np.where(
        is_sibling_term,
        is_called * coded_genotypes,
        np.where(match_result.is_swapped[weight_rows], 2 - copies, copies),
    )
    effect_allele_copies = np.bincount(
        weight_rows, ploidy_factors * effect_allele_copies, len(centred_genotypes)
    )

    top_variants_by_model = {}
    for model_column, name in enumerate(matched_matrix.matrix_info.model_names):
        if name not in model_names:
            continue
        weights = np.nan_to_num(weight_matrix.weights[:, model_column].astype(np.float64))
        effects = centred_genotypes * weights
        top_rows = np.sort(np.argsort(-abs(effects), kind="stable")[:_TOP_VARIANT_COUNT])
        top_rows = top_rows[effects[top_rows] != 0]
        stored_rows = matched_matrix.matrix_info.row_range.row_indices.start + top_rows
        sites = matched_matrix.dataset.read("weights", ["row", *SITE_COLUMNS], {"row": stored_rows})
        sites = sites.sort("row").drop("row")
        sites = sites.with_columns(copies=effect_allele_copies[top_rows], effect=effects[top_rows])
        top_variants_by_model[name] = sites.sort(pl.col("effect").abs(), descending=True)
    return top_variants_by_model
