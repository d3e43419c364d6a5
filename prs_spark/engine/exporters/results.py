"""Export of a result in its standard format. Rows pass through the driver, a bounded number at a time."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from datetime import date

import numpy as np
import polars as pl
import yaml

from prs_spark.datasets import sample_hashes, withdrawals
from prs_spark.datasets.ancestry import AncestryDataset
from prs_spark.datasets.base import Dataset
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.datasets.shard_scan import MAX_SHARD_SAMPLES
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.output import (
    format_catalog_preamble,
    open_atomic_writer,
    validate_output_path,
    write_table,
)
from prs_spark.scoring.terms import TERM_TYPES
from prs_spark.spill import MemmapAllocator, iter_row_slices, release_pages
from prs_spark.variants.keys import KEY_COLUMNS

_SAMPLE_ID_COLUMN_PAIRS = [("FID", "IID"), ("fid", "iid"), ("FID1", "IID1"), ("FID2", "IID2")]
# Extensions that imply a format other than tab-separated text, uncompressed or gzipped.
_NON_TSV_EXTENSION_PATTERN = re.compile(
    r"\.(html?|pdf|png|svg|json|ya?ml|xml|csv|xlsx?|parquet|feather|arrow|delta|rds|h5|hdf5|npy|npz"
    r"|bed|pgen|bgen|vcf|bcf|zip|zst|bz2|xz|bgz|tar)(\.gz)?$",
    re.IGNORECASE,
)
_SCORES_PER_READ = 1 << 23
_COVERAGE_DECIMALS = 6  # coverage is stored in float32
_SSF_CHROMOSOMES = {str(number): number for number in range(1, 23)} | {"X": 23, "Y": 24, "MT": 25}
_CATALOG_KEYS = ("pgs_id", "pgs_name", "trait_reported", "weight_type", "citation", "license")
_FIT_KEYS = ("method", "gwas", "gwas_n", "ld_panel", "training_n", "annotations")


def validate_export_path(path: str, dataset_type: type[Dataset], overwrite: bool) -> str:
    """Return the validated `path`, rejecting it before any computation if it could not be written."""
    path = validate_output_path(path, overwrite)
    if dataset_type in (ScoresDataset, WeightsDataset, AncestryDataset, SumstatsDataset) and (
        extension := _NON_TSV_EXTENSION_PATTERN.search(path)
    ):
        raise InputError(
            f"{path} ends in {extension[0]}, but the {dataset_type.kind} export is tab-separated text. End "
            "--out in .tsv or .txt, with or without .gz. --table writes Parquet, and `evaluate` an HTML "
            "report."
        )
    if dataset_type is SumstatsDataset:
        validate_output_path(f"{path}-meta.yaml", overwrite)
    return path


def export_dataset(
    dataset: Dataset,
    path: str,
    model_name: str | None = None,
    trait_name: str | None = None,
    include_coverage: bool = False,
) -> None:
    """Write `dataset` to `path` in the standard format of its type.

    `model_name` selects a model of scores or weights, and `trait_name` a trait of summary statistics.
    """
    if isinstance(dataset, ScoresDataset):
        write_table(
            path, drop_withdrawn_samples(dataset, _iter_score_frames(dataset, model_name, include_coverage))
        )
    elif isinstance(dataset, WeightsDataset):
        _write_weights(dataset, path, model_name)
    elif isinstance(dataset, AncestryDataset):
        write_table(path, drop_withdrawn_samples(dataset, [_build_ancestry_table(dataset)]))
    elif isinstance(dataset, SumstatsDataset):
        _write_sumstats(dataset.select_trait(trait_name), path)
    elif isinstance(dataset, QcDataset) and path.lower().endswith(".html"):
        from prs_spark.report.qc import write_qc_report  # loads matplotlib

        write_qc_report(dataset, path)
    else:
        html_hint = ", or end --out in .html for its report" if isinstance(dataset, QcDataset) else ""
        raise InputError(
            f"{dataset.label} has no default export format. Choose a table with --table "
            f"({', '.join(dataset.layouts)}){html_hint}."
        )


def _iter_then_verify_unchanged(dataset: Dataset, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    yield from frames
    dataset.verify_unchanged()


def drop_withdrawn_samples(
    dataset: Dataset, frames: Iterable[pl.DataFrame], input_index: int = 0
) -> Iterator[pl.DataFrame]:
    """Yield `frames` without the samples since withdrawn from the cohort that is input `input_index`."""
    withdrawn_hashes = withdrawals.find_unapplied_withdrawals(dataset, input_index)
    excluded_count = 0
    for frame in _iter_then_verify_unchanged(dataset, frames):
        is_withdrawn = np.zeros(len(frame), bool)
        for fid_column, iid_column in _SAMPLE_ID_COLUMN_PAIRS:
            if iid_column in frame.columns:
                is_withdrawn |= sample_hashes.get_membership_mask(
                    withdrawn_hashes, frame.select(fid=fid_column, iid=iid_column)
                )
        excluded_count += int(is_withdrawn.sum())
        yield frame.filter(~is_withdrawn)
    if excluded_count:
        warning = (
            f"{excluded_count:,} samples were withdrawn from the cohort, and are excluded from the file. "
            f"{dataset.label} still contains them: run remove-samples on it too."
        )
        dataset.summary = dataset.summary | {"warnings": [warning]}


def _resolve_model_index(dataset: Dataset, model_names: list[str], model_name: str | None) -> int:
    """Return the index of `model_name` in `model_names`. It may be None only if there is a single model."""
    choices = ", ".join(model_names[:10]) + (", ..." if len(model_names) > 10 else "")
    require(
        model_name or len(model_names) == 1,
        f"{dataset.label} holds {len(model_names)} models. Name one with --model: {choices}",
    )
    require(
        model_name is None or model_name in model_names,
        f"{dataset.label} has no model {model_name}. Choose from: {choices}",
    )
    return model_names.index(model_name) if model_name else 0


def _iter_score_frames(
    scores: ScoresDataset, model_name: str | None, include_coverage: bool
) -> Iterator[pl.DataFrame]:
    """Yield the scores with a row per sample and a column per model and statistic."""
    model_names = scores.meta.models
    model_indices = (
        np.arange(len(model_names))
        if model_name is None
        else np.array([_resolve_model_index(scores, model_names, model_name)])
    )
    fields = ["score", *(["z", "percentile"] if scores.meta.settings.ancestry else [])]
    fields += ["coverage"] if include_coverage else []
    for samples in scores.read_samples().iter_slices(
        max(MAX_SHARD_SAMPLES, _SCORES_PER_READ // len(model_indices))
    ):
        matrices = _read_score_matrices(scores, fields, samples["sample"].to_numpy(), model_indices)
        column_names = [
            model_names[model_index] + suffix
            for suffix, matrix_models, _ in matrices
            for model_index in matrix_models
        ]
        require(
            len({"FID", "IID", *column_names}) == len(column_names) + 2,
            f"Two columns of {scores.label} would have the same name. Export its models separately, with "
            "--model.",
        )
        for sample_slice in iter_row_slices(*(matrix.T for *_, matrix in matrices)):
            # Adding 0.0 converts -0.0 to 0.0.
            values = np.vstack([matrix[:, sample_slice] for *_, matrix in matrices]) + 0.0
            columns = [
                pl.Series(column_name, row, nan_to_null=True)
                for column_name, row in zip(column_names, values, strict=True)
            ]
            yield samples[sample_slice].select(FID="fid", IID="iid").hstack(columns)


def _read_score_matrices(
    scores: ScoresDataset, fields: list[str], sample_ids: np.ndarray, model_indices: np.ndarray
) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Return (column suffix, model indices, values (models, samples)) for each type of output column.

    The values may be memory-mapped. They are buffered because the table is ordered by model within a shard,
    and the file by sample.
    """
    values = MemmapAllocator().zeros((len(fields), len(model_indices), len(sample_ids)), np.float64)
    models_per_read = max(1, _SCORES_PER_READ // len(sample_ids))
    sd_matrices = []
    for start in range(0, len(model_indices), models_per_read):
        model_slice = slice(start, start + models_per_read)
        values[:, model_slice] = scores.read_matrices(
            "scores", fields, sample_ids, model_indices[model_slice]
        )[1]
        if fields[-1] == "coverage":
            values[-1, model_slice] = values[-1, model_slice].round(_COVERAGE_DECIMALS)
        release_pages(values)
        sd_model_indices, (sd,) = scores.read_matrices(
            "uncertainty", ["sd"], sample_ids, model_indices[model_slice]
        )
        sd_matrices.append(("_sd", sd_model_indices, sd))
    other_matrices = [
        (f"_{field}", model_indices, matrix) for field, matrix in zip(fields[1:], values[1:], strict=True)
    ]
    return [("", model_indices, values[0]), *sd_matrices, *other_matrices]


def _build_ancestry_table(ancestry: AncestryDataset) -> pl.DataFrame:
    samples = ancestry.read_samples().rename({"fid": "FID", "iid": "IID"})
    return samples.select(
        "FID", "IID", "group", "nearest", "probability", "distance", "called", *ancestry.get_pc_expressions()
    )


def _write_weights(weights: WeightsDataset, path: str, model_name: str | None) -> None:
    """Write the model `model_name` of `weights` as a PGS Catalog scoring file."""
    models = weights.read_models()
    model = models.row(_resolve_model_index(weights, models["name"].to_list(), model_name), named=True)

    def iter_nonzero_weights(columns: list[str]) -> Iterator[pl.DataFrame]:
        for frame in weights.iter_matrix_frames(model["source"], [*columns, "term", "weights"]):
            weight = pl.col("weights").list.get(model["element"])
            yield frame.with_columns(weight=weight.fill_nan(None)).filter(weight != 0)

    term_counts = pl.concat(frame["term"].value_counts() for frame in iter_nonzero_weights([]))
    term_types = set(term_counts["term"])
    term = pl.col("term")
    columns = {
        "rsID": pl.col("id"),
        "chr_name": pl.col("chrom"),
        "chr_position": pl.col("pos"),
        "effect_allele": pl.col("effect_allele"),
        "other_allele": pl.col("other_allele"),
        "effect_weight": pl.when(term != "dosage").then("weight"),
        "allelefrequency_effect": pl.col("frequency"),
    }
    for term_type in ("dominant", "recessive", "haplotype", "interaction"):
        if term_type in term_types:
            columns[f"is_{term_type}"] = (
                pl.when(term == term_type).then(pl.lit("True")).otherwise(pl.lit("False"))
            )
    if "dosage" in term_types:
        columns |= {
            f"dosage_{copies}_weight": pl.col("dosage_weights").list.get(copies) for copies in range(3)
        }
    if unsupported_types := term_types - {*TERM_TYPES, "haplotype", "interaction", "no weight"}:
        columns["inclusion_criteria"] = pl.when(term.is_in(unsupported_types)).then(term)
    stored_metadata = json.loads(model["metadata"] or "{}")
    metadata = {
        "pgs_id": model["name"],
        "pgs_name": model["name"],
        "trait_reported": "NR",
        "weight_type": "beta",
    }
    metadata |= {
        key: stored_metadata[key] for key in (*_CATALOG_KEYS[1:], *_FIT_KEYS) if key in stored_metadata
    }
    metadata |= {"genome_build": model["build"] or "NR", "variants_number": term_counts["count"].sum()}
    rows = (frame.select(**columns) for frame in iter_nonzero_weights([*KEY_COLUMNS, "dosage_weights"]))
    write_table(
        path, _iter_then_verify_unchanged(weights, rows), format_catalog_preamble(metadata), null_text=""
    )


def _write_sumstats(sumstats: SumstatsDataset, path: str) -> None:
    """Write `sumstats` in GWAS-SSF format, with its metadata in `{path}-meta.yaml`."""

    def iter_ssf_frames() -> Iterator[pl.DataFrame]:
        for frame in sumstats.iter_sorted("variants"):
            rows = frame.select(
                chromosome=pl.col("chrom").replace_strict(_SSF_CHROMOSOMES, default=None),
                base_pair_location="pos",
                effect_allele="effect_allele",
                other_allele="other_allele",
                beta="beta",
                standard_error="se",
                effect_allele_frequency="frequency",
                neg_log_10_p_value="neg_log10_p",
                rsid=pl.when(pl.col("id").str.contains(r"^rs\d+$")).then("id"),
                info="info",
                n=pl.col("n").round().cast(pl.Int64),
            )
            for name in ("base_pair_location", "chromosome", "other_allele", "beta"):
                require(
                    not rows[name].has_nulls(),
                    f"{sumstats.label} has rows without {name}, which GWAS-SSF requires. Import the file "
                    "with --cohort or --ld, which fills it in from the matching variant.",
                )
            yield rows

    write_table(path, _iter_then_verify_unchanged(sumstats, iter_ssf_frames()), null_text="#NA")
    digest = hashlib.md5(usedforsecurity=False)
    with files.open_for_reading(path) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    metadata = {
        "date_metadata_last_modified": date.today(),
        "genome_assembly": sumstats.build or "NR",
        "coordinate_system": "1-based",
        "samples": [{"sample_size": sumstats.trait_metadata.n}],
        "data_file_name": os.path.basename(path),
        "file_type": "GWAS-SSF v1.0",
        "data_file_md5sum": digest.hexdigest(),
        "is_harmonised": False,
        "is_sorted": False,
    }
    with open_atomic_writer(f"{path}-meta.yaml") as stream:
        stream.write(yaml.safe_dump(metadata, sort_keys=False).encode())
