"""Decoding of DataFrame rows in Glow's schema into dosages of their ALT alleles."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from prs_spark.errors import InputError, require
from prs_spark.formats.genotypes.base import (
    compute_phased_dosages,
    compute_unphased_dosages,
    flag_failed_filters,
    has_haplotype_probabilities,
)
from prs_spark.formats.genotypes.call_filters import (
    DEPTH_FIELDS,
    QUALITY_FIELDS,
    CallEvidence,
    CallRules,
    RemovedCalls,
    coalesce_fields,
)
from prs_spark.formats.genotypes.field_concordance import FieldConcordanceCheck
from prs_spark.formats.genotypes.haploid_dosages import is_autosome
from prs_spark.formats.genotypes.split_sites import fill_other_alleles
from prs_spark.kernels.genotype_codec import HAPLOID_PADDING, count_alleles, quantise_dosages
from prs_spark.kernels.genotype_matrix import PackedGenotypes

# Glow's names for a VCF's fields, in order of preference.
GLOW_FIELDS = {"DS": ("DS", "dosage"), "GP": ("posteriorProbabilities", "GP"), "GT": ("calls",)}
GLOW_QUALITY_FIELDS: dict[str, tuple[str, ...]] = {name: (name,) for name in (*QUALITY_FIELDS, *DEPTH_FIELDS)}
GLOW_QUALITY_FIELDS |= {"GQ": ("conditionalQuality", "GQ"), "DP": ("depth", "DP")}
GLOW_QUALITY_FIELDS |= {"FT": ("filters", "FT"), "phased": ("phased",)}


@dataclass(frozen=True)
class GenotypeRow:
    """One variant row of the DataFrame.

    `columns` holds per-sample arrays: `names` (the sample IDs), and the fields of `GLOW_FIELDS` and
    `GLOW_QUALITY_FIELDS` that are present.
    """

    variant_label: str  # contig:position, or the ID
    ref: str
    alt: str
    columns: dict[str, pa.Array]


def _to_allele_pairs(padded_calls: np.ndarray) -> np.ndarray:
    """Convert NaN-padded calls to allele indices (samples, 2), the input format of `count_alleles`."""
    allele_pairs = np.full((len(padded_calls), 2), HAPLOID_PADDING, np.int16)
    allele_pairs[:, 0] = np.nan_to_num(padded_calls[:, 0], nan=-1)
    if padded_calls.shape[1] > 1:
        allele_pairs[:, 1] = np.nan_to_num(padded_calls[:, 1], nan=HAPLOID_PADDING)
    return allele_pairs


def _find_ft_failures(filters: pa.Array) -> np.ndarray:
    """Flag the samples whose FT, a string or a list of strings in `filters`, names a failed test."""
    ft_values = pl.Series(filters)
    if ft_values.dtype == pl.List:
        ft_values = ft_values.cast(pl.List(pl.String)).list.join(";")
    return flag_failed_filters(ft_values.cast(pl.String)).to_numpy()


def _to_padded_matrix(values: pa.Array) -> np.ndarray:
    """Convert per-sample scalars or lists to float32 (samples, longest list), padded with NaN."""
    if not pa.types.is_nested(values.type):
        return values.cast(pa.float32()).to_numpy(zero_copy_only=False, writable=True)[:, None]
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    flat_values = values.flatten().cast(pa.float32()).to_numpy(zero_copy_only=False)
    matrix = np.full((len(values), lengths.max(initial=1)), np.nan, np.float32)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = flat_values
    return matrix


@dataclass
class GlowRowDecoder:
    """A decoder of rows that each list their samples, in any order and possibly only a subset."""

    path: str
    sample_names: pa.Array  # of all samples
    field_names: list[str]  # keys of `GLOW_FIELDS`: the first is read, and compared with the others
    rules: CallRules
    blanks_are_reference: bool
    autosome_count: int
    concordance_check: FieldConcordanceCheck = field(init=False)

    def __post_init__(self) -> None:
        self.concordance_check = FieldConcordanceCheck(self.path, "Name the right one with --field.")

    def decode_position(self, rows: list[GenotypeRow], removed_calls: RemovedCalls) -> list[PackedGenotypes]:
        """Return the genotypes of each of `rows`, which share one position.

        They are decoded together because Glow's splitter writes -1 for another row's ALT allele.
        """
        calls_by_row = [
            _to_allele_pairs(_to_padded_matrix(row.columns["GT"])) if "GT" in row.columns else None
            for row in rows
        ]
        if len(rows) > 1 and calls_by_row[0] is not None:
            self._fill_other_alleles(rows, calls_by_row)
        return [
            self._decode_row(row, calls, removed_calls) for row, calls in zip(rows, calls_by_row, strict=True)
        ]

    def _fill_other_alleles(self, rows: list[GenotypeRow], calls_by_row: list[Any]) -> None:
        """Apply `fill_other_alleles` to `calls_by_row` in place, after aligning the samples of `rows`."""
        sample_indices = [self._locate_samples(row.columns["names"]) for row in rows]
        aligned_calls = np.zeros((len(rows), len(self.sample_names), 2), np.int16)
        aligned_calls[:, :, 1] = HAPLOID_PADDING
        for aligned_row, indices, calls in zip(aligned_calls, sample_indices, calls_by_row, strict=True):
            aligned_row[indices] = calls
        fill_other_alleles(
            [(row.ref, row.alt, calls) for row, calls in zip(rows, aligned_calls, strict=True)]
        )
        for aligned_row, indices, calls in zip(aligned_calls, sample_indices, calls_by_row, strict=True):
            calls[:] = aligned_row[indices]

    def _locate_samples(self, names: pa.Array) -> np.ndarray:
        """Return the index of each of `names` in `sample_names`."""
        indices = pc.index_in(names, self.sample_names)
        require(not indices.null_count, f"{self.path} changed while it was read. Save it as a table first.")
        return indices.to_numpy()

    def _decode_row(
        self, row: GenotypeRow, calls: np.ndarray | None, removed_calls: RemovedCalls
    ) -> PackedGenotypes:
        """Return the genotypes of all samples at the ALT alleles of `row`, including those that it omits."""
        variant_label, columns = row.variant_label, row.columns
        row_dosages = self._decode_dosages(row, calls, removed_calls)
        alt_count = len(row_dosages)
        absent_dosage = 0 if self.rules.absent_is_reference else np.nan
        all_dosages = np.full((alt_count, len(self.sample_names)), absent_dosage, np.float32)
        if columns["names"].equals(self.sample_names):
            all_dosages = row_dosages
        elif len(columns["names"]):
            sample_indices = self._locate_samples(columns["names"])
            all_dosages[:, sample_indices] = row_dosages
            require(
                np.array_equal(all_dosages[:, sample_indices], row_dosages, equal_nan=True),
                f"{self.path} gives a sample two genotypes at {variant_label}. Keep one row for each.",
            )
        dosage_bytes = np.empty(all_dosages.shape, np.uint8)
        require(
            quantise_dosages(np.ascontiguousarray(all_dosages).ravel(), dosage_bytes.ravel()),
            f"{self.path} holds a dosage outside 0 to 2 at {variant_label}. Write null for a missing one.",
        )
        return PackedGenotypes.from_dosages(dosage_bytes)

    def _decode_dosages(
        self, row: GenotypeRow, calls: np.ndarray | None, removed_calls: RemovedCalls
    ) -> np.ndarray:
        """Return the filtered dosages (ALT alleles, samples) of the samples in `row`, in its order."""
        variant_label, alt_count = row.variant_label, row.alt.count(",") + 1
        values_by_field = {
            name: _to_padded_matrix(array)
            for name, array in row.columns.items()
            if name not in ("names", "FT")
        }
        is_haploid = is_polyploid = np.zeros(len(row.columns["names"]), bool)
        is_hemizygous: np.ndarray | bool = False
        if calls is not None:
            is_haploid = (calls[:, 0] >= 0) & (calls[:, 1] == HAPLOID_PADDING)
            is_polyploid = ~np.isnan(values_by_field["GT"][:, 2:]).all(axis=1)
            values_by_field["GT"] = np.where(is_polyploid[:, None], np.int16(-1), calls)
            if (calls[:, 1] >= -1).any() and is_autosome(
                variant_label.rpartition(":")[0], self.autosome_count
            ):
                is_hemizygous = is_haploid
        dosages, *dosages_of_other_fields = (
            self._decode_field(variant_label, alt_count, name, values_by_field[name], is_haploid)
            for name in self.field_names
        )
        is_imputed = ~np.isnan(dosages[0]) & (self.field_names[0] != "GT")
        if "phased" in values_by_field:
            is_imputed |= (values_by_field["phased"][:, 0] == 1) & ~is_haploid
        for name, other_dosages in zip(self.field_names[1:], dosages_of_other_fields, strict=True):
            self.concordance_check.compare_fields(
                (self.field_names[0], name), dosages, other_dosages, variant_label, is_hard_call=name == "GT"
            )
            np.copyto(dosages, other_dosages, where=np.isnan(dosages))

        def read_field(name: str) -> np.ndarray | None:
            return values_by_field[name][:, 0] if name in values_by_field else None

        quality = coalesce_fields(QUALITY_FIELDS, read_field, len(is_haploid))
        depth = coalesce_fields(DEPTH_FIELDS, read_field, len(is_haploid))
        if self.blanks_are_reference:
            dosages[:, np.isnan(dosages[0]) & np.isnan(quality) & np.isnan(depth)] = 0
        evidence = CallEvidence(
            is_called=~np.isnan(dosages[0]),
            quality=quality,
            depth=depth,
            is_reference=~dosages.any(axis=0),
            is_imputed=is_imputed,
            is_polyploid=is_polyploid,
            has_failed_ft="FT" in row.columns and _find_ft_failures(row.columns["FT"]),
            is_hemizygous=is_hemizygous,
        )
        dosages[:, self.rules.apply_filters(evidence, removed_calls)] = np.nan
        return dosages

    def _decode_field(
        self, variant_label: str, alt_count: int, field_name: str, values: np.ndarray, is_haploid: np.ndarray
    ) -> np.ndarray:
        """Return the dosages (ALT alleles, samples) that the `values` (samples, values) of a field encode."""
        dosages = np.full((alt_count, len(values)), np.nan, np.float32)
        if np.isnan(values).all():
            return dosages
        if field_name == "GT":
            require(
                count_alleles(values, dosages),
                f"{self.path}: {variant_label} has a call of an allele that it does not list. Correct or "
                "remove it.",
            )
        elif field_name == "DS" and values.shape[1] == alt_count:
            dosages[:] = values.T
            if "GT" in self.field_names:
                # A haploid dosage may range up to 1 or up to 2, so the hard call is used instead.
                dosages[:, is_haploid] = np.nan
        elif field_name == "GP" and has_haplotype_probabilities(values, alt_count + 1):
            dosages[:] = compute_phased_dosages(values, np.isnan(values[:, alt_count + 1]), alt_count + 1)
        elif field_name == "GP" and "GT" in self.field_names and (np.nansum(values, axis=1) > 1.05).any():
            pass  # GP is Phred-scaled, so the hard calls are used instead
        elif field_name == "GP" and values.shape[1] in (
            alt_count + 1,
            (alt_count + 1) * (alt_count + 2) // 2,
        ):
            with np.errstate(invalid="ignore", divide="ignore"):
                probabilities = values / np.nansum(values, axis=1, keepdims=True)
            has_haploid_layout = (~np.isnan(values)).sum(axis=1) == alt_count + 1
            dosages[:] = compute_unphased_dosages(probabilities, has_haploid_layout, alt_count + 1)
        else:
            raise InputError(
                f"{self.path}: {variant_label} has {alt_count + 1} alleles but {values.shape[1]} values of "
                f"{field_name}. Split it, or use --field GT."
            )
        return dosages
