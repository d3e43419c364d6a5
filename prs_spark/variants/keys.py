"""Variants encoded as a few integers each, so that eleven million can be matched in little memory."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np
import polars as pl

from prs_spark.kernels.match_candidates import EFFECT_COLUMN, MAX_BASE_CODE, OTHER_COLUMN
from prs_spark.variants.normalisation import trim_alleles

KEY_COLUMNS = ["chrom", "pos", "id", "effect_allele", "other_allele", "frequency"]
# The low bits of `id_hash` flag an ID that is only a number, or that is made from a position.
NUMERIC_ID_FLAG = 1
POSITIONAL_ID_FLAG = 2


def _encode_alleles(alleles: pl.Series) -> np.ndarray:
    """Return a code per allele: 0 if null, 1 to 4 for A, C, G and T, and otherwise a hash of at least 8."""
    allele_codes = alleles.hash().to_numpy().astype(np.uint32) | 8
    base_hashes = pl.Series(list("ACGT")).hash().to_numpy().astype(np.uint32) | 8
    for code, base_hash in enumerate(base_hashes, 1):
        allele_codes[allele_codes == base_hash] = code
    allele_codes[alleles.is_null().to_numpy()] = 0
    return allele_codes


@dataclass(frozen=True)
class VariantKeys:
    """The matching keys of variants. They are never stored, since hashes vary with the polars version."""

    locus: np.ndarray  # chromosome and position; 0 if unknown
    id_hash: np.ndarray  # of the ID; 0 if none
    allele_codes: np.ndarray  # (rows, 4), with the columns of `kernels.match_candidates`
    frequency: np.ndarray  # of the effect allele; NaN if unknown

    @staticmethod
    def from_frame(frame: pl.DataFrame) -> "VariantKeys":
        """Build the keys from the normalised columns `KEY_COLUMNS` of `frame`."""
        effect_alleles = frame["effect_allele"]
        other_alleles = frame["other_allele"]
        allele_codes = np.tile(
            np.stack([_encode_alleles(effect_alleles), _encode_alleles(other_alleles)], axis=1), 2
        )
        pos = frame["pos"].fill_null(0).to_numpy().astype(np.int64)
        trimmable_rows = np.flatnonzero(
            ((effect_alleles.str.len_bytes() > 1) & (other_alleles.str.len_bytes() > 1)).fill_null(False)
        )
        if len(trimmable_rows):
            trimmed_effect, trimmed_other, position_offsets = zip(
                *map(trim_alleles, effect_alleles[trimmable_rows], other_alleles[trimmable_rows]), strict=True
            )
            allele_codes[trimmable_rows, EFFECT_COLUMN] = _encode_alleles(pl.Series(trimmed_effect))
            allele_codes[trimmable_rows, OTHER_COLUMN] = _encode_alleles(pl.Series(trimmed_other))
            pos[trimmable_rows] += position_offsets
        has_position = (frame["chrom"].is_not_null() & frame["pos"].is_not_null()).to_numpy()
        locus = np.where(
            has_position, (frame["chrom"].hash().to_numpy() >> 33 << 32).astype(np.int64) | pos, 0
        )
        ids = frame["id"]
        if ids.str.contains("[;,]|^R[Ss]").any():
            ids = ids.str.extract(r"(?i)(?:^|[;,])(rs\d+)(?:[;,]|$)").str.to_lowercase().fill_null(ids)
        is_numeric = ids.str.contains(r"^\d+$").fill_null(False).to_numpy()
        is_positional = ids.str.contains(r"^(?i:chr)?(\d\d?|[XY]|MT?)[:_-]\d").fill_null(False).to_numpy()
        id_flags = (NUMERIC_ID_FLAG * is_numeric + POSITIONAL_ID_FLAG * is_positional).astype(np.uint64)
        id_hash = np.where(ids.is_null().to_numpy(), 0, ids.hash().to_numpy() << 2 | id_flags)
        return VariantKeys(
            locus, id_hash, allele_codes, frame["frequency"].cast(pl.Float32).to_numpy(writable=True)
        )

    @staticmethod
    def allocate(row_count: int) -> "VariantKeys":
        """Return uninitialised keys. Filling them by chunk takes half the memory of concatenating chunks."""
        allele_codes = np.empty((row_count, 4), np.uint32)
        frequency = np.empty(row_count, np.float32)
        return VariantKeys(
            np.empty(row_count, np.int64), np.empty(row_count, np.uint64), allele_codes, frequency
        )

    @staticmethod
    def concat(chunks: Iterable["VariantKeys"]) -> "VariantKeys":
        field_names = [field.name for field in fields(VariantKeys)]
        columns = list(
            zip(*([getattr(chunk, name) for name in field_names] for chunk in chunks), strict=True)
        )
        # Popping a column releases its chunks as soon as they are concatenated.
        return VariantKeys(*(np.concatenate(columns.pop(0)) for _ in field_names))

    def __len__(self) -> int:
        return len(self.locus)

    def __getitem__(self, rows: np.ndarray | slice) -> "VariantKeys":
        return VariantKeys(
            self.locus[rows], self.id_hash[rows], self.allele_codes[rows], self.frequency[rows]
        )

    def __setitem__(self, rows: slice, keys: "VariantKeys") -> None:
        for field in fields(VariantKeys):
            getattr(self, field.name)[rows] = getattr(keys, field.name)

    @property
    def is_snp(self) -> np.ndarray:
        return (
            np.maximum(self.allele_codes[:, EFFECT_COLUMN], self.allele_codes[:, OTHER_COLUMN])
            <= MAX_BASE_CODE
        )

    @property
    def is_palindromic(self) -> np.ndarray:
        return self.is_snp & (self.allele_codes[:, EFFECT_COLUMN] + self.allele_codes[:, OTHER_COLUMN] == 5)

    def find_duplicates(self, excluded_mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return, per row, the first row of the same variant, and whether their alleles are swapped.

        A SNP's alleles may come in either order, but an insertion and its deletion are distinct. Rows flagged
        in `excluded_mask` are never duplicates.
        """
        effect_codes = self.allele_codes[:, EFFECT_COLUMN]
        other_codes = self.allele_codes[:, OTHER_COLUMN]
        is_reversed = self.is_snp & (effect_codes > other_codes) & (other_codes != 0)
        allele_pairs = np.where(is_reversed, other_codes, effect_codes).astype(np.uint64) << 32 | np.where(
            is_reversed, effect_codes, other_codes
        )
        site_keys = np.where(self.locus != 0, self.locus.view(np.uint64), self.id_hash)
        if excluded_mask is not None:
            site_keys[excluded_mask] = 0
        first_indices = find_first_occurrences(
            site_keys * np.uint64(0x9E3779B97F4A7C15) + allele_pairs * np.uint64(0xC2B2AE3D27D4EB4F)
        )
        first_indices = np.where(site_keys == 0, np.arange(len(self), dtype=np.int32), first_indices)
        return first_indices, is_reversed != is_reversed[first_indices]


def find_first_occurrences(values: np.ndarray) -> np.ndarray:
    """Return, for each of `values`, the index of the first element that equals it."""
    first_indices = np.arange(len(values), dtype=np.int32)
    sorted_values = np.sort(values)
    repeated_values = np.unique(sorted_values[1:][sorted_values[1:] == sorted_values[:-1]])
    if len(repeated_values):
        repeated_indices = np.flatnonzero(pl.Series(values).is_in(pl.Series(repeated_values).implode()))
        _, group_starts, group_indices = np.unique(
            values[repeated_indices], return_index=True, return_inverse=True
        )
        first_indices[repeated_indices] = repeated_indices[group_starts][group_indices]
    return first_indices


def is_duplicated(first_indices: np.ndarray) -> np.ndarray:
    """Flag the rows that share their value of `first_indices` with another row."""
    return np.bincount(first_indices, minlength=len(first_indices))[first_indices] > 1
