"""Reading the weight matrices of a weights dataset, a bounded number of weights at a time."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import polars as pl

from prs_spark.datasets.weights import MatrixRowRange, WeightRowReader, WeightsDataset, iter_row_range_frames
from prs_spark.prefetch import prefetch
from prs_spark.scoring.terms import DOSAGE_WEIGHTS, TERM_TYPES, UNSUPPORTED, WeightMatrix
from prs_spark.spill import MemmapAllocator, iter_with_row_slices, release_pages
from prs_spark.store.checksums import hash_rows
from prs_spark.variants.keys import KEY_COLUMNS, VariantKeys
from prs_spark.variants.normalisation import FetchBases, left_align_sites

_ALIGNED_COLUMNS = ["pos", "effect_allele", "other_allele"]
# A large matrix with at least this many models is loaded as float32, the precision in which it is summed.
_MIN_FLOAT32_MODEL_COUNT = 8

WEIGHT_MATRIX_COLUMNS = [*KEY_COLUMNS, "term", "weights", "dosage_weights"]


@dataclass(frozen=True)
class WeightMatrixInfo:
    """A description of a stored weight matrix, or of a chunk of its rows, before those rows are read."""

    row_range: MatrixRowRange
    model_names: list[str]
    build: str | None
    total_row_count: int  # of the full matrix
    row_offset: int = 0  # the index of a chunk's first row in the full matrix
    realignments: pl.DataFrame | None = field(default=None, compare=False)  # see `WeightsDataset`

    @property
    def is_full_matrix(self) -> bool:
        return len(self.row_range.row_indices) == self.total_row_count


@dataclass(frozen=True)
class ModelFingerprints:
    """Content hashes of a matrix's models, which detect that a model differs from a stored one of its name.

    A fingerprint depends neither on row order nor on the other models of the matrix. The hashes of row chunks
    add up to those of the full matrix.
    """

    term_hashes: np.ndarray  # (models,), of positions and weights; format 1 stored only these
    label_hashes: np.ndarray  # (models,), of weights with their sites, alleles and frequencies
    build: str | None

    def __add__(self, other: "ModelFingerprints") -> "ModelFingerprints":
        return ModelFingerprints(
            self.term_hashes + other.term_hashes, self.label_hashes + other.label_hashes, self.build
        )

    def __getitem__(self, model_column: int) -> str:
        """Return the fingerprint of one model, as 32 hexadecimal digits."""
        term_digest = _format_digest(self.term_hashes[model_column])
        return term_digest + _format_digest(self.label_hashes[model_column], self.build)


def list_weight_matrices(dataset: WeightsDataset) -> list[WeightMatrixInfo]:
    """Describe each weight matrix of `dataset`, without reading its weights."""
    models_by_matrix = dataset.read_models().partition_by("source", as_dict=True)
    return [
        WeightMatrixInfo(
            row_range,
            models_by_matrix[matrix_index,]["name"].to_list(),
            models_by_matrix[matrix_index,]["build"][0],
            len(row_range.row_indices),
            realignments=dataset.realignments.get(matrix_index),
        )
        for matrix_index, row_range in enumerate(dataset.meta.row_ranges)
    ]


def left_align_weights(dataset: WeightsDataset, cohort_build: str | None, fetch_bases: FetchBases) -> None:
    """Set `dataset.realignments`, so that its indels are read left-aligned against a cohort's reference.

    `fetch_bases` reads that reference. Matrices that declare a build other than `cohort_build` are skipped.
    """
    # No weights are read, so the models do not count towards the size of a read.
    row_ranges = [
        replace(matrix_info.row_range, model_count=0)
        for matrix_info in list_weight_matrices(dataset)
        if None in (matrix_info.build, cohort_build) or matrix_info.build == cohort_build
    ]
    changes_by_matrix = defaultdict[int, list[pl.DataFrame]](list)
    columns = ["chrom", *_ALIGNED_COLUMNS]
    for frame, range_slices in iter_row_range_frames(dataset.read_rows, row_ranges, columns):
        aligned = left_align_sites(frame, fetch_bases)
        is_changed = (
            aligned.select(pl.struct(_ALIGNED_COLUMNS)).to_series()
            != frame.select(pl.struct(_ALIGNED_COLUMNS)).to_series()
        )
        if not is_changed.any():
            continue
        for range_index, row_slice in range_slices:
            changed_rows = aligned[row_slice].filter(is_changed[row_slice]).select("row", *_ALIGNED_COLUMNS)
            changes_by_matrix[row_ranges[range_index].matrix_index].append(changed_rows)
    dataset.realignments = {
        matrix_index: pl.concat(frames) for matrix_index, frames in changes_by_matrix.items()
    }


def read_posterior_draws(
    dataset: WeightsDataset, matrix_index: int, allocator: MemmapAllocator
) -> np.ndarray:
    """Read the posterior draws of the single model of a weight matrix, as float32 (rows, draws)."""
    metadata = dataset.meta.sources[matrix_index]
    draws = allocator.zeros((metadata.rows, metadata.draws), np.float32)
    frames = dataset.iter_matrix_frames(matrix_index, ["draws"], metadata.draws)
    for row_slice, frame in iter_with_row_slices(frames):
        draws[row_slice] = list_column_to_matrix(frame["draws"], metadata.draws)
        release_pages(draws)
    return draws


def get_variant_labels(dataset: WeightsDataset, row_indices: Sequence[int]) -> dict[int, str]:
    """Return a label for each of the weight rows `row_indices`: its ID, else chrom:pos, else its allele."""
    frame = dataset.read("weights", ["row", *KEY_COLUMNS], {"row": np.unique(row_indices)})
    return {
        row["row"]: row["id"] or (f"{row['chrom']}:{row['pos']}" if row["pos"] else row["effect_allele"])
        for row in frame.iter_rows(named=True)
    }


def list_column_to_matrix(list_column: pl.Series, column_count: int) -> np.ndarray:
    """Convert a series of lists, each of length `column_count`, to a (rows, column_count) array."""
    return list_column.list.to_array(column_count).to_numpy().reshape(len(list_column), column_count)


@dataclass(frozen=True)
class _WeightMatrixChunk:
    """Consecutive rows of one weight matrix, with the arrays derived from their text columns."""

    matrix_index: int  # an index into the `matrix_infos` that are being read
    frame: pl.DataFrame
    keys: VariantKeys
    term_types: np.ndarray
    row_hashes: np.ndarray


def _iter_matrix_chunks(
    read_rows: WeightRowReader, matrix_infos: Sequence[WeightMatrixInfo]
) -> Iterator[_WeightMatrixChunk]:
    """Yield the rows of `matrix_infos` in order, as chunks of bounded size.

    Small matrices share one read, so that keys, term types and hashes are computed for many at once.
    """
    row_ranges = [matrix_info.row_range for matrix_info in matrix_infos]
    for frame, range_slices in iter_row_range_frames(read_rows, row_ranges, WEIGHT_MATRIX_COLUMNS):
        realignments = [matrix_infos[info_index].realignments for info_index, _ in range_slices]
        realigned_rows = [rows for rows in realignments if rows is not None]
        keys = VariantKeys.from_frame(
            frame.update(pl.concat(realigned_rows), "row") if realigned_rows else frame
        )
        term_types = (
            frame["term"].replace_strict(TERM_TYPES, range(len(TERM_TYPES)), default=UNSUPPORTED).to_numpy()
        )
        row_hashes = _hash_row_labels(frame)
        for info_index, row_slice in range_slices:
            yield _WeightMatrixChunk(
                info_index, frame[row_slice], keys[row_slice], term_types[row_slice], row_hashes[row_slice]
            )


def read_weight_matrices(
    read_rows: WeightRowReader,
    matrix_infos: Sequence[WeightMatrixInfo],
    allocator: MemmapAllocator,
    use_prefetch: bool = False,
) -> Iterator[tuple[WeightMatrix, ModelFingerprints]]:
    """Load each of `matrix_infos` in turn, and yield it with the fingerprints of its models.

    Args:
        read_rows: Reads rows of the `weights` table.
        matrix_infos: The matrices, or row chunks of matrices, to load.
        allocator: Allocates the weights of large float32 matrices, which may spill to disk.
        use_prefetch: Whether to read the next chunk in a background thread.
    """
    chunks = _iter_matrix_chunks(read_rows, matrix_infos)
    if use_prefetch:
        chunks = prefetch(chunks)
    for info_index, matrix_chunks in groupby(chunks, lambda chunk: chunk.matrix_index):
        matrix_info = matrix_infos[info_index]
        row_indices = matrix_info.row_range.row_indices
        model_count = matrix_info.row_range.model_count
        shape = (len(row_indices), model_count)
        is_large = matrix_info.total_row_count * model_count > 1 << 20
        if is_large and model_count >= _MIN_FLOAT32_MODEL_COUNT:
            weights = allocator.zeros(shape, np.float32)
        else:
            weights = np.empty(shape)
        keys = VariantKeys.allocate(len(row_indices))
        frequency = np.empty(len(row_indices))
        term_types = np.empty(len(row_indices), np.uint8)
        dosage_weight_chunks = [np.empty((0, 3))]
        label_hashes = np.zeros(model_count, np.uint64)
        for chunk in matrix_chunks:
            frame = chunk.frame
            row_slice = slice(frame["row"][0] - row_indices.start, frame["row"][-1] + 1 - row_indices.start)
            weights[row_slice] = list_column_to_matrix(frame["weights"], model_count)
            label_hashes += chunk.row_hashes @ _to_float32_bits(weights[row_slice])
            release_pages(weights)
            keys[row_slice] = chunk.keys
            frequency[row_slice] = frame["frequency"].to_numpy()
            term_types[row_slice] = chunk.term_types
            has_dosage_weights = chunk.term_types == DOSAGE_WEIGHTS
            if has_dosage_weights.any():
                dosage_weight_chunks.append(
                    list_column_to_matrix(frame["dosage_weights"].filter(has_dosage_weights), 3)
                )
        weight_matrix = WeightMatrix(
            matrix_info.model_names,
            matrix_info.build,
            keys,
            frequency,
            term_types,
            weights,
            np.concatenate(dosage_weight_chunks),
        )
        yield weight_matrix, ModelFingerprints(_hash_terms(weight_matrix), label_hashes, matrix_info.build)


def _to_float32_bits(weights: np.ndarray) -> np.ndarray:
    """Return the float32 bit patterns of `weights` as uint32. Adding 0 converts -0.0 to 0.0."""
    return (weights.astype(np.float32) + 0).view(np.uint32)


def _format_digest(hash_sum: np.uint64, suffix: str | None = None) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `hash_sum` followed by `suffix`."""
    return hashlib.sha256(hash_sum.tobytes() + (suffix or "").encode()).hexdigest()[:16]


def _hash_row_labels(frame: pl.DataFrame) -> np.ndarray:
    """Return an odd uint64 hash of each row's site, alleles and frequency, before any left-alignment."""
    (batch,) = frame.select(KEY_COLUMNS).rechunk().to_arrow().to_batches()
    return hash_rows(batch, KEY_COLUMNS) | np.uint64(1)


def _hash_terms(weight_matrix: WeightMatrix) -> np.ndarray:
    """Return a uint64 hash of each model's positions, alleles, genotype codings and weights.

    It sums a row hash times the weight's bits over all rows, so row order and zero weights have no effect.
    """
    hash_sums = np.zeros(len(weight_matrix.model_names), np.uint64)
    for row_slice in weight_matrix.iter_row_slices():
        keys = weight_matrix.keys[row_slice]
        allele_bits = np.minimum(keys.allele_codes[:, :2], 5) @ np.array([8, 64])
        packed_terms = (keys.locus & 0xFFFFFFFF) * 512 + allele_bits + weight_matrix.term_types[row_slice] + 1
        row_hashes = packed_terms.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        coding_hashes = (
            weight_matrix.get_genotype_coding(row_slice)
            .astype(np.float32)
            .view(np.uint32)
            .sum(axis=1, dtype=np.uint64)
        )
        hash_sums += (row_hashes ^ coding_hashes | np.uint64(1)) @ _to_float32_bits(
            weight_matrix.weights[row_slice]
        )
    return hash_sums
