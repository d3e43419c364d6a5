"""Combining models, from their scores in a tuning cohort to the commit."""

import json
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from prs_spark.datasets import sample_hashes
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.datasets.summary_types import CombineSummary
from prs_spark.datasets.weight_matrices import WeightMatrixInfo
from prs_spark.datasets.weights import NULL_FIT_COLUMNS, WeightMatrixMetadata, WeightsDataset, WeightsMetadata
from prs_spark.engine.combination.coefficients import TunedCombination, fit_combination
from prs_spark.engine.combination.model_merge import write_merged_model
from prs_spark.engine.combination.overlap import find_overlapping_models
from prs_spark.engine.evaluation.score_source import ScoreSource
from prs_spark.engine.phenotyped_cohort import PhenotypedCohort
from prs_spark.engine.scoring.weight_matrices import list_named_matrices, prepare_cohort
from prs_spark.engine.scoring.workflow import ModelInputs, ScoreOptions, score_cohort
from prs_spark.engine.structure import create_structure_test
from prs_spark.errors import require
from prs_spark.stats.expected_accuracy import FitStatistics
from prs_spark.stats.overlap import StructureTest, is_overlap_detectable
from prs_spark.store.transaction import DatasetTransaction

MAX_MODELS = 20_000
MAX_SCORE_COUNT = 1 << 31

_MAX_SUMMARY_MODELS = 16
_MIN_HELD_OUT_Z = 2  # below this, the combination is reported as having no signal


@dataclass(frozen=True)
class CombineOptions:
    name: str
    leave_out: list[str]
    min_overlap: float
    allow_overlap: bool
    seed: int


def combine_models(
    transaction: DatasetTransaction[WeightsDataset],
    create_temporary_scores: Callable[[], DatasetTransaction[ScoresDataset]],
    model_inputs: ModelInputs,
    tuning_cohort: PhenotypedCohort,
    qc: QcDataset | None,
    options: CombineOptions,
    provenance: dict[str, Any],
) -> WeightsDataset:
    """Score the models in `tuning_cohort`, fit their coefficients, and commit the weighted sum as one model.

    Models that were trained on the tuning samples are excluded, unless `options.allow_overlap`.
    `create_temporary_scores` opens a transaction for each intermediate scores dataset.
    """
    named_matrices = list_named_matrices(model_inputs.datasets)
    model_names = [name for _, matrix_info in named_matrices for name in matrix_info.model_names]
    require(
        len(model_names) <= MAX_MODELS and len(model_names) * len(tuning_cohort.samples) <= MAX_SCORE_COUNT,
        f"{len(model_names):,} models in {len(tuning_cohort.samples):,} samples are too many. The limits are "
        f"{MAX_MODELS:,} models and {MAX_SCORE_COUNT:,} scores: choose fewer samples with --keep.",
    )
    for name in options.leave_out:
        require(
            name in model_names,
            f"--leave-out {name} is not a model of --weights. Choose from: {', '.join(model_names[:10])}",
        )
    reason_by_excluded_model = dict.fromkeys(options.leave_out, "named in --leave-out")
    hashes_by_dataset = {
        dataset: dataset.read("seen", sample_hashes.ROLE_AND_HASH_COLUMNS)
        for dataset in model_inputs.datasets
    }
    for dataset, training_hashes in () if options.allow_overlap else hashes_by_dataset.items():
        overlap_count = int(sample_hashes.get_membership_mask(training_hashes, tuning_cohort.samples).sum())
        if overlap_count:
            trained_names = [
                name
                for owner, matrix_info in named_matrices
                if owner is dataset
                for name in matrix_info.model_names
            ]
            reason_by_excluded_model |= dict.fromkeys(
                trained_names, f"trained on {overlap_count:,} of the tuning samples"
            )
        elif qc:
            relative_hashes = qc.find_relative_hashes(training_hashes)
            is_relative = sample_hashes.get_membership_mask(relative_hashes, tuning_cohort.samples)
            tuning_cohort = tuning_cohort.drop_samples(is_relative)
    require(
        len(reason_by_excluded_model) < len(model_names),
        f"No model is left: {model_names[0]} was {reason_by_excluded_model.get(model_names[0])}. Choose "
        "other samples with --keep. If they are different individuals with the same IDs, add "
        "--allow-overlap.",
    )

    cohort = prepare_cohort(tuning_cohort.cohort, model_inputs.datasets, tuning_cohort.samples)
    named_matrices = list_named_matrices(model_inputs.datasets)  # now left-aligned
    with create_temporary_scores() as temporary_transaction:
        score_options = ScoreOptions(min_overlap=options.min_overlap, match_log="none")
        scores = score_cohort(
            temporary_transaction, cohort, model_inputs, score_options, selected_samples=tuning_cohort.samples
        )
    unscored_models = scores.read("matches").filter(pl.col("model_index").is_null())
    reason_by_excluded_model = (
        dict(unscored_models.select("model", "problem").rows()) | reason_by_excluded_model
    )
    score_source = ScoreSource.read(scores.label, scores)
    combination = fit_combination(
        score_source,
        [name for name in score_source.model_names if name not in reason_by_excluded_model],
        tuning_cohort,
        options.seed,
    )
    structure_test = create_structure_test(
        cohort,
        cohort.read_variants(),
        replace(tuning_cohort, samples=cohort.get_sample_rows(tuning_cohort.samples)),
    )
    overlap_problems = []
    suspect_names = (
        []
        if options.allow_overlap
        else _select_overlap_suspects(score_source, combination, named_matrices, structure_test)
    )
    if suspect_names:
        overlap_by_model = find_overlapping_models(
            create_temporary_scores(),
            cohort,
            model_inputs,
            score_source,
            suspect_names,
            tuning_cohort,
            structure_test,
        )
        overlap_problems = [_describe_overlap(name, fraction) for name, fraction in overlap_by_model.items()]
        reason_by_excluded_model |= dict.fromkeys(
            overlap_by_model, "its scores show overlap with the tuning samples"
        )
        if overlap_by_model:
            remaining_names = [
                name for name in combination.contributions["model"] if name not in overlap_by_model
            ]
            require(remaining_names, f"No model is left: {overlap_problems[0]}")
            combination = fit_combination(score_source, remaining_names, tuning_cohort, options.seed)
    reason_by_excluded_model = {
        name: reason_by_excluded_model.get(name, "its score does not vary")
        for name in set(model_names) - set(combination.contributions["model"])
    }
    contributing = combination.contributions.filter(pl.col("factor") != 0).sort(
        "share", "model", descending=True
    )
    coefficient_by_model = dict(contributing.select("model", "factor").rows())
    contributing_matrices = [
        (dataset, matrix_info)
        for dataset, matrix_info in named_matrices
        if coefficient_by_model.keys() & matrix_info.model_names
    ]

    variant_count = write_merged_model(transaction, cohort, contributing_matrices, coefficient_by_model)
    exclusions = pl.DataFrame(
        {"model": list(reason_by_excluded_model), "left_out": list(reason_by_excluded_model.values())},
        dict.fromkeys(["model", "left_out"], pl.String),
    )
    transaction.write(
        "contributions",
        pl.concat(
            [combination.contributions.sort("share", descending=True), exclusions.sort("model")],
            how="diagonal",
        ),
    )
    contributing_datasets = list(dict.fromkeys(dataset for dataset, _ in contributing_matrices))
    all_hashes = pl.concat(
        [
            sample_hashes.hash_samples(combination.tuning_cohort.samples, sample_hashes.TUNING_ROLE),
            *(hashes_by_dataset[dataset] for dataset in contributing_datasets),
        ]
    )
    transaction.write("seen", all_hashes.unique())
    header = {
        "trait_reported": tuning_cohort.trait.name,
        "method": f"prs-spark combine ({len(coefficient_by_model)} models)",
    }
    model_row = {
        "name": options.name,
        "source": 0,
        "element": 0,
        "variants": variant_count,
        "build": cohort.build,
        "method": "combine",
        "options": json.dumps(combination.summary["chosen"]),
        "converged": True,
        "metadata": json.dumps(header | _collect_licences(contributing_datasets, contributing_matrices)),
    }
    transaction.write("models", pl.DataFrame([NULL_FIT_COLUMNS | model_row]))

    problems = [] if combination.held_out_z > _MIN_HELD_OUT_Z else [_format_no_signal_problem(combination)]
    problems += _check_confounding(score_source, coefficient_by_model, structure_test)
    problems += score_source.get_fit_problem_messages(list(coefficient_by_model))
    unchecked_names = [
        name for name in _iter_unknown_sample_models(contributing_matrices) if name in coefficient_by_model
    ]
    fit = FitStatistics(samples_known=not unchecked_names, problems=problems)
    summary: CombineSummary = {
        "method": "combine",
        "models": 1,
        "variants": variant_count,
        "tuning": {"samples": len(combination.tuning_cohort.samples), **tuning_cohort.summary},
        "candidates": len(combination.contributions),
        "contributing": len(coefficient_by_model),
        **combination.summary,
        "shares": {
            name: round(fraction, 4)
            for name, fraction in contributing.select("model", "share").head(_MAX_SUMMARY_MODELS).rows()
        },
        "left_out": [
            reason if reason.startswith(f"{name} ") else f"{name}: {reason}"
            for name, reason in sorted(reason_by_excluded_model.items())
        ],
        "warnings": model_inputs.problems
        + ([] if options.allow_overlap else _build_overlap_warnings(unchecked_names)),
        "converged": True,
        "problems": problems + overlap_problems,  # the fit itself excludes the overlapping models
    }
    return transaction.commit(
        build=cohort.build,
        metadata=WeightsMetadata(
            [WeightMatrixMetadata(variant_count, 1)],
            fit,
            {"contributions": contributing.head(_MAX_SUMMARY_MODELS).to_dicts()},
        ),
        summary=summary,
        options=provenance | vars(options),
        inputs=[tuning_cohort.cohort, *model_inputs.datasets],
    )


def _select_overlap_suspects(
    score_source: ScoreSource,
    combination: TunedCombination,
    named_matrices: Sequence[tuple[WeightsDataset, WeightMatrixInfo]],
    test: StructureTest,
) -> list[str]:
    """Return the candidates whose training samples are unknown, and whose overlap `test` could detect."""
    unchecked_names = set(_iter_unknown_sample_models(named_matrices))
    candidates = combination.contributions.filter(pl.col("model").is_in(unchecked_names))
    model_names = candidates["model"].to_list()
    partial_r = candidates["partial_r"].to_numpy()
    if model_names and test.has_components:  # structure can dominate a score, and hide its overfitted part
        batches = score_source.map_model_batches(
            model_names,
            lambda batch: {
                name: test.structure_model.compute_partial_r(np.nan_to_num(scores)[None])[0]
                for name, scores in batch.items()
            },
            seconds_per_score=0,
        )
        adjusted_r = ChainMap(*batches)
        partial_r = np.array([adjusted_r[name] for name in model_names])
    is_detectable = is_overlap_detectable(partial_r, len(combination.tuning_cohort.samples))
    return candidates.filter(is_detectable)["model"].to_list()


def _describe_overlap(model_name: str, r2_fraction: float) -> str:
    return (
        f"{model_name} was excluded, as it appears to be trained on the tuning samples: its scores on the "
        f"two halves of the genome are correlated, which accounts for at least {r2_fraction:.0%} of its R². "
        f"Confirm that with --leave-out {model_name}, or choose other samples with --keep. "
        "--allow-overlap uses the model anyway."
    )


def _check_confounding(
    score_source: ScoreSource, coefficient_by_model: dict[str, float], test: StructureTest
) -> list[str]:
    """Return a problem if genetic structure accounts for most of the R² of the weighted sum of the models."""
    if not coefficient_by_model:
        return []
    partial_sums = score_source.map_model_batches(
        list(coefficient_by_model),
        lambda batch: sum(
            coefficient_by_model[name] * np.nan_to_num(scores) for name, scores in batch.items()
        ),
        seconds_per_score=0,
    )
    r2_pair = test.find_confounded_r2(np.array(partial_sums, np.float64).sum(axis=0))
    if r2_pair is None:
        return []
    return [
        "The combination is confounded by ancestry or relatedness in the tuning samples: its partial R² is "
        f"{r2_pair[0]:.3f}, but {r2_pair[1]:.3f} after adjusting for their genetic structure. Add PCs as "
        "covariates, and --qc to exclude relatives."
    ]


def _format_no_signal_problem(combination: TunedCombination) -> str:
    return (
        f"No combination predicts {combination.tuning_cohort.trait.name} in held-out samples (z = "
        f"{combination.held_out_z:.1f}), so these weights are noise. Give models of this trait, or more "
        "samples."
    )


def _iter_unknown_sample_models(
    named_matrices: Sequence[tuple[WeightsDataset, WeightMatrixInfo]],
) -> Iterator[str]:
    """Yield the names of the models whose training samples are not all recorded."""
    for dataset, matrix_info in named_matrices:
        record = dataset.get_fit_record(matrix_info.row_range.matrix_index)
        if not (record and record.fit.samples_known):
            yield from matrix_info.model_names


def _build_overlap_warnings(unchecked_names: list[str]) -> list[str]:
    """Return one warning if there are `unchecked_names`: models whose training samples are unknown."""
    return [
        f"A model from a scoring file or from a GWAS file, such as {name}, does not list its training "
        "samples, and its scores reveal only a large overlap. Name any that used this cohort with "
        "--leave-out."
        for name in unchecked_names[:1]
    ]


def _collect_licences(
    datasets: Sequence[WeightsDataset], named_matrices: Sequence[tuple[WeightsDataset, WeightMatrixInfo]]
) -> dict[str, str]:
    """Return the header field `license` with the distinct licences of `named_matrices`, if they have any.

    Some published scores forbid commercial use or derived scores, so the result must carry their terms.
    """
    licences: dict[str | None, None] = {}
    for dataset in datasets:
        matrix_indices = [
            matrix_info.row_range.matrix_index for owner, matrix_info in named_matrices if owner is dataset
        ]
        for metadata in (
            dataset.read_models().filter(pl.col("source").is_in(matrix_indices))["metadata"].drop_nulls()
        ):
            licences[json.loads(metadata).get("license")] = None
    return {"license": " | ".join(filter(None, licences))} if any(licences) else {}
