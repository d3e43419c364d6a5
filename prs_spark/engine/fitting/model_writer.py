"""Conversion of fitted candidates to the rows of a weights dataset."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from prs_spark.datasets.weights import NULL_POSTERIOR_COLUMNS, WeightMatrixMetadata, WeightsDataset
from prs_spark.engine.fitting.method_runner import FittedTrait
from prs_spark.formats.weights.reader import to_list_series
from prs_spark.methods.core.candidates import POSTERIOR_DRAW_COUNT, CandidateRecord
from prs_spark.spill import MemmapAllocator, release_pages
from prs_spark.store.transaction import DatasetTransaction


def write_models(
    transaction: DatasetTransaction[WeightsDataset],
    fitted_traits: Sequence[FittedTrait],
    method_name: str,
    existing_matrices: Sequence[WeightMatrixMetadata],
) -> list[WeightMatrixMetadata]:
    """Write each trait's selected candidates as a weight matrix, and a `models` row for every candidate.

    The new matrices and their rows are numbered after `existing_matrices`. Returns their metadata.
    """
    row_counts = [0] * len(fitted_traits)

    def iter_numbered_frames() -> Iterator[pl.DataFrame]:
        next_row = sum(matrix.rows for matrix in existing_matrices)
        for trait_index, fitted in enumerate(fitted_traits):
            for frame in _iter_weight_frames(fitted):
                row_numbers = pl.int_range(next_row, next_row + len(frame))
                yield frame.with_columns(
                    source=len(existing_matrices) + trait_index, row=row_numbers, term=pl.lit("additive")
                )
                next_row += len(frame)
                row_counts[trait_index] += len(frame)

    transaction.write("weights", iter_numbered_frames())
    model_frames = (
        _build_models_frame(
            fitted, method_name, len(existing_matrices) + trait_index, row_counts[trait_index]
        )
        for trait_index, fitted in enumerate(fitted_traits)
    )
    transaction.write("models", model_frames)
    enrichments = ((fitted.candidates.enrichment, fitted.trait_input.model_name) for fitted in fitted_traits)
    transaction.write(
        "enrichment",
        (
            enrichment.with_columns(model=pl.lit(model_name))
            for enrichment, model_name in enrichments
            if enrichment is not None
        ),
    )
    return [
        WeightMatrixMetadata(
            row_count,
            len(fitted.selected_indices),
            0 if fitted.posterior_draws is None else POSTERIOR_DRAW_COUNT,
        )
        for fitted, row_count in zip(fitted_traits, row_counts, strict=True)
    ]


def _iter_weight_frames(fitted: FittedTrait) -> Iterator[pl.DataFrame]:
    """Yield the per-allele weights of the selected candidates, without the variants that are 0 in all."""
    fit_input = fitted.trait_input.fit_input
    draws = fitted.posterior_draws
    array_by_column = {"weights": fitted.candidates.effects, **fitted.candidates.extra_arrays}
    rows_per_frame = (1 << 23) // max(
        8, len(fitted.selected_indices), 0 if draws is None else POSTERIOR_DRAW_COUNT
    )
    for start in range(0, len(fit_input.weight_scale), rows_per_frame):
        row_slice = slice(start, start + rows_per_frame)
        scale = fit_input.weight_scale[row_slice, None]
        row_indices = np.arange(start, start + len(scale))
        columns = {
            name: MemmapAllocator().take_submatrix(values, row_indices, fitted.selected_indices)
            for name, values in array_by_column.items()
        }
        columns |= {} if draws is None else {"draws": draws[row_slice]}
        columns = {name: values * (1.0 if name == "inclusion" else scale) for name, values in columns.items()}
        frame = fit_input.read_sites(row_slice).with_columns(
            dosage_weights=None,
            **NULL_POSTERIOR_COLUMNS | {name: to_list_series(values) for name, values in columns.items()},
        )
        yield frame.filter(np.any([values.any(axis=1) for values in columns.values()], axis=0))
        if draws is not None:
            release_pages(draws)


def _build_models_frame(
    fitted: FittedTrait, method_name: str, matrix_index: int, variant_count: int
) -> pl.DataFrame:
    """Return a `models` row for every candidate. Only the selected ones refer to a weight matrix."""
    model_name = fitted.trait_input.model_name
    column_by_candidate = {
        int(candidate_index): model_column
        for model_column, candidate_index in enumerate(fitted.selected_indices)
    }
    records = [*fitted.candidates.to_records(method_name), *fitted.candidates.intermediate_records]
    rows = [
        _build_model_row(
            model_name, record, column_by_candidate.get(candidate_index), len(column_by_candidate) == 1
        )
        for candidate_index, record in enumerate(records)
    ]
    when_selected = pl.when(pl.col("element").is_not_null())
    return pl.DataFrame(rows, infer_schema_length=None).with_columns(
        source=when_selected.then(matrix_index),
        variants=variant_count,
        build=pl.lit(fitted.trait_input.fit_input.build, pl.String),
        metadata=when_selected.then(pl.lit(json.dumps(_build_scoring_file_header(fitted, method_name)))),
    )


def _build_scoring_file_header(fitted: FittedTrait, method_name: str) -> dict[str, str]:
    """Return the header fields of an exported scoring file. It may be published, so it names no directory."""
    studies = fitted.trait_input.fit_input.studies
    summary = fitted.record.summary
    qualifiers = [fitted.candidates.method] if fitted.candidates.method else []
    if fitted.trait_input.tuning_cohort:
        qualifiers.append("tuned")
    panel_descriptions = (
        f"{_get_basename(study.panel.label)} ({study.panel.meta.samples} samples)" for study in studies
    )
    header = {
        "trait_reported": fitted.trait_input.trait_name or (studies[0].trait.name if studies else None),
        "method": f"prs-spark {method_name}" + (f" ({', '.join(qualifiers)})" if qualifiers else ""),
        "gwas": "; ".join(_get_basename(study.label) for study in studies),
        "gwas_n": "; ".join(str(study.trait.n) for study in studies),
        "ld_panel": "; ".join(panel_descriptions),
        "training_n": summary.get("training", {}).get("samples"),
        "annotations": len(summary.get("enrichment", ())),
    }
    return {key: str(value) for key, value in header.items() if value}


def _get_basename(label: str) -> str:
    return os.path.basename(label.rstrip("/"))


def _build_model_row(
    model_name: str, record: CandidateRecord, model_column: int | None, has_single_selection: bool
) -> dict[str, Any]:
    """Return the `models` row of one candidate. `model_column` is None if it was not selected.

    The candidate's options are appended to `model_name`, unless it is the only selected candidate.
    """
    options_label = "_".join(f"{key}={value:.6g}" for key, value in record.options.items())
    is_tuned = not np.isnan(record.accuracy)
    return {
        "name": model_name
        if has_single_selection and model_column is not None
        else f"{model_name}_{options_label}",
        "element": model_column,
        "method": record.method,
        "options": json.dumps(record.options),
        "converged": record.converged,
        "retried_blocks": record.retried_block_count,
        "metric": "partial_r" if is_tuned else None,
        "tuning": float(record.accuracy) if is_tuned else None,
    }
