"""Reading a table of scores: sample IDs, and one column per model or one row per sample and model."""

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.samples import (
    find_id_columns,
    has_sample_id_column,
    normalise_sample_ids,
    validate_unique_samples,
)
from prs_spark.formats.text.limits import MAX_SAMPLE_ROWS, MAX_VARIANT_ROWS
from prs_spark.formats.text.parsing import (
    MISSING_TOKENS,
    find_table,
    guess_header_line,
    parse_numbers_strictly,
)
from prs_spark.formats.text.table_source import TableSource

# The columns that prs-spark and plink2 write in addition to the scores.
_AUXILIARY_SUFFIXES = ("_sd", "_percentile", "_coverage")
_NON_SCORE_COLUMNS = (
    "sid",
    "allele_ct",
    "nmiss_allele_ct",
    "denom",
    "named_allele_dosage_sum",
    "pheno",
    "pheno1",
)


def _find_text_columns(table: TableSource) -> set[int]:
    """Return the indices of the columns whose leading rows contain words and no digits."""
    word_indices: set[int] = set()
    digit_indices: set[int] = set()
    for row in table.leading_rows:
        for index, text in enumerate(row):
            if any(map(str.isdigit, text)):
                digit_indices.add(index)
            elif text.upper() not in MISSING_TOKENS and not text.startswith("#"):
                word_indices.add(index)
    return word_indices - digit_indices


def _read_long_rows(table: TableSource, value_column: str) -> pl.DataFrame:
    """Return `fid iid model` and `value_column` from a table with one row per sample and model."""
    path = table.path
    column_indices = find_id_columns(table) | {
        name: table.normalised_names.index(name) for name in ("model", value_column)
    }
    rows = normalise_sample_ids(
        path, table.read(column_indices, max_rows=MAX_VARIANT_ROWS, typed_columns=[value_column])
    ).drop_nulls("model")
    require(len(rows), f"{path} has a header but no scores. Run `score` again.")
    require(
        rows.select("fid", "iid", "model").is_unique().all(),
        f"{path} has two scores for the same sample and model. Give each one row.",
    )
    return rows.select("fid", "iid", "model", parse_numbers_strictly(path, rows, value_column))


def read_long_z_scores(path: str) -> pl.DataFrame | None:
    """Return `fid iid model z` if `path` has one row per sample and model, and otherwise None.

    `z` is null if the table has only raw scores.
    """
    table = _open_score_table(path)
    if "model" not in table.normalised_names or not {"score", "z"} & set(table.normalised_names):
        return None
    if "z" in table.normalised_names:
        return _read_long_rows(table, "z")
    return _read_long_rows(table, "score").select("fid", "iid", "model", z=pl.lit(None, pl.Float64))


def _pivot_long_scores(table: TableSource) -> tuple[pl.DataFrame, list[str], np.ndarray]:
    """Return the result of `read_scores` for a table with one row per sample and model."""
    rows = _read_long_rows(table, "score")
    model_names = rows["model"].unique(maintain_order=True).to_list()
    rows = rows.with_columns(
        pl.col("model").cast(pl.Enum(model_names)).to_physical(),
        pl.col("score") - pl.col("score").max().over("model"),
    )
    wide_scores = rows.pivot("model", index=["fid", "iid"], values="score")
    return (
        wide_scores.select("fid", "iid"),
        model_names,
        wide_scores.drop("fid", "iid").to_numpy().T.astype(np.float32),
    )


def _open_score_table(path: str) -> TableSource:
    """Locate the table in `path`, whose header must have a sample ID column and at least one other."""
    table = find_table(
        path, is_header=lambda names: len(names) > 1 and ("iid" in names or has_sample_id_column(names[:2]))
    )
    if table is None:
        raise InputError(
            f"{path} has no header with a sample ID column (it starts '{guess_header_line(path)}'). Give "
            "the output of `score`, or a table with the columns FID, IID and one per model."
        )
    return table


def read_scores(path: str) -> tuple[pl.DataFrame, list[str], np.ndarray]:
    """Return the samples (`fid iid`), the model names, and the scores as float32 (models, samples).

    Missing scores are NaN. One of each model's scores is subtracted from all of them, so that float32
    preserves their differences.
    """
    table = _open_score_table(path)
    id_indices = find_id_columns(table)
    if {"model", "score"} <= set(table.normalised_names):
        return _pivot_long_scores(table)
    auxiliary_names = {name + suffix for name in table.normalised_names for suffix in _AUXILIARY_SUFFIXES}
    text_indices = _find_text_columns(table)
    score_indices = [
        index
        for index, name in enumerate(table.first_fields)
        if name
        and index not in id_indices.values()
        and index not in text_indices
        and table.normalised_names[index] not in auxiliary_names
        and table.normalised_names[index] not in _NON_SCORE_COLUMNS
    ]
    model_names = [table.first_fields[index] for index in score_indices]
    require(
        model_names and len(set(model_names)) == len(model_names),
        f"{path} needs a column per model, each with a unique name.",
    )
    index_by_label = {f"column {table.first_fields[index]}": index for index in score_indices}
    sample_chunks = []
    score_chunks = []
    offsets = np.full((len(model_names), 1), np.nan)
    for frame in table.iter_chunks(
        id_indices | index_by_label, max_rows=MAX_SAMPLE_ROWS, typed_columns=index_by_label
    ):
        sample_chunks.append(normalise_sample_ids(path, frame).select("fid", "iid"))
        values = np.array([parse_numbers_strictly(path, frame, label).to_numpy() for label in index_by_label])
        require(not (abs(values) > 1e30).any(), f"{path} has scores above 1e30. Check its columns.")
        offsets = np.where(
            np.isnan(offsets), np.fmax.reduce(values, axis=1, keepdims=True, initial=np.nan), offsets
        )
        score_chunks.append((values - offsets).astype(np.float32))  # so that float32 keeps the differences
    samples = pl.concat(sample_chunks)
    require(len(samples), f"{path} has a header but no scores. Run `score` again.")
    validate_unique_samples(path, samples)
    return samples, model_names, np.hstack(score_chunks)
