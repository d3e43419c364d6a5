"""Reading many traits in one pass over a table, stored as one byte per sample where that is lossless."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from prs_spark.errors import InputError
from prs_spark.formats.phenotypes.reader import (
    TraitValues,
    build_trait,
    get_column_index,
    open_phenotype_table,
    parse_trait_column,
)
from prs_spark.formats.samples import (
    find_id_columns,
    locate_samples_or_raise,
    normalise_sample_ids,
    validate_unique_samples,
)
from prs_spark.formats.text.limits import MAX_SAMPLE_ROWS
from prs_spark.formats.text.parsing import MISSING_TOKENS
from prs_spark.formats.text.table_source import cast_columns_to_float64, format_as_text
from prs_spark.prefetch import prefetch
from prs_spark.spill import MemmapAllocator, release_pages

_INT8_MISSING = -128


def read_many_traits(
    path: str, trait_names: list[str], samples: pl.DataFrame, numeric_names: Sequence[str]
) -> Iterator[TraitValues | InputError]:
    """Yield each of `trait_names` in order, as `read_traits` would return it.

    An invalid trait yields its InputError, so that the other traits are still read.
    """
    table = open_phenotype_table(path)
    id_indices = find_id_columns(table)
    trait_indices = {f"column {name}": get_column_index(table, name) for name in trait_names}
    allocator = MemmapAllocator()
    error_by_trait: dict[str, InputError] = {}
    sample_chunks = []
    value_chunks = []
    for frame in prefetch(
        table.iter_chunks(id_indices | trait_indices, max_rows=MAX_SAMPLE_ROWS, typed_columns=trait_indices)
    ):
        sample_chunks.append(normalise_sample_ids(path, frame).select("fid", "iid"))
        trait_columns = frame.select(list(trait_indices))
        values = np.array(cast_columns_to_float64(trait_columns).to_numpy().T, order="C")
        # Parse again only the traits in which a non-null value did not become a finite number.
        non_finite_counts = np.count_nonzero(~np.isfinite(values), axis=1)
        for trait_index in np.flatnonzero(non_finite_counts > trait_columns.null_count().row(0)):
            column = trait_columns.to_series(int(trait_index))
            non_finite_text = format_as_text(column.filter(~np.isfinite(values[trait_index]))).drop_nulls()
            if non_finite_text.is_in(MISSING_TOKENS).all():
                continue
            try:
                values[trait_index] = parse_trait_column(path, frame, trait_names[trait_index])
            except InputError as error:
                error_by_trait.setdefault(trait_names[trait_index], error)
        int8_values = np.nan_to_num(values, nan=_INT8_MISSING).clip(_INT8_MISSING, 127).astype(np.int8)
        fits_int8 = ((int8_values == values) & (int8_values != _INT8_MISSING)) | np.isnan(values)
        value_chunks.append(allocator.copy_array(int8_values if fits_int8.all() else values))
    listed_samples = pl.concat(sample_chunks)
    if listed_samples.is_duplicated().any():
        validate_unique_samples(path, _drop_identical_rows(listed_samples, value_chunks))
    sample_indices = locate_samples_or_raise(path, listed_samples, samples)
    for index, name in enumerate(trait_names):
        trait_chunks = [_to_float64(chunk[index]) for chunk in value_chunks]
        values = np.full(len(samples) + 1, np.nan)  # index -1 receives the rows that match no sample
        values[sample_indices] = np.concatenate(trait_chunks)
        release_pages(value_chunks[-1])
        try:
            yield error_by_trait.get(name) or build_trait(path, name, values[:-1], numeric_names)
        except InputError as error:
            yield error


def _to_float64(values: np.ndarray) -> np.ndarray:
    """Convert stored `values`, which may be int8 with `_INT8_MISSING`, to float64 with NaN."""
    return np.where(values == _INT8_MISSING, np.nan, values) if values.itemsize == 1 else values


def _drop_identical_rows(listed_samples: pl.DataFrame, value_chunks: list[np.ndarray]) -> pl.DataFrame:
    """Return the distinct rows of `listed_samples`, by their IDs and their values in `value_chunks`.

    Each chunk has the shape (traits, rows), and the chunks' rows together are those of `listed_samples`.
    """
    row_hashes = [hash(row.tobytes()) for chunk in value_chunks for row in _to_float64(chunk).T]
    return listed_samples.with_columns(row_hash=pl.Series(row_hashes)).unique(maintain_order=True)
