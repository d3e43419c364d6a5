"""Decoding of a VCF record's FORMAT fields into dosages of its ALT alleles."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import numpy as np

from prs_spark.errors import InputError
from prs_spark.formats.genotypes.base import (
    compute_phased_dosages,
    compute_unphased_dosages,
    has_haplotype_probabilities,
)
from prs_spark.formats.genotypes.call_filters import (
    DEPTH_FIELDS,
    QUALITY_FIELDS,
    CallEvidence,
    CallRules,
    RemovedCalls,
    coalesce_fields,
    is_failure,
)
from prs_spark.formats.genotypes.field_concordance import FieldConcordanceCheck
from prs_spark.formats.genotypes.haploid_dosages import (
    HaploidDosageScaler,
    get_haploid_chromosome,
    is_autosome,
)
from prs_spark.formats.genotypes.split_sites import fill_other_alleles
from prs_spark.kernels.genotype_codec import HAPLOID_PADDING, count_alleles

GENOTYPE_FIELDS = ("DS", "HDS", "GP", "GT")  # in order of preference

# GT is compared in every record. Comparing HDS and GP too would double the time, so those are sampled.
_FULLY_COMPARED_RECORDS = 1000
_COMPARISON_INTERVAL = 16
_MAX_RECORDS_PER_POSITION = 256  # the most records of one position that are decoded together
_POLYPLOID = -3
_MAX_DOSAGES_PER_RECORD = 1 << 27  # ALT alleles x samples


def _format_position(record: Any) -> str:
    return f"{record.CHROM}:{record.POS}"


def _has_values(record: Any, field_index: int) -> bool:
    """Return whether any sample of `record` has a value for the FORMAT field at `field_index`.

    htslib terminates the process when asked for a trailing GT that every sample omits.
    """
    return any(call.split(":")[field_index] != "." for call in str(record).rstrip("\n").split("\t")[9:])


@dataclass(frozen=True)
class CallFilterContext:
    """The settings and the counter that a decoder needs to filter the calls of one file."""

    rules: CallRules
    numeric_fields: set[str]  # the quality and depth fields that the header declares as numeric
    blanks_are_reference: bool
    autosome_count: int
    removed_calls: RemovedCalls


class _PhredScaledError(InputError):
    """A record's GP is not a probability. VCF 4.2 and older define it as Phred-scaled."""


class VcfRecordDecoder:
    """A decoder that reads the first available of `field_names`, and checks it against the others."""

    def __init__(
        self,
        path: str,
        sample_ids: list[str],
        field_names: list[str],
        haploid_scaler: HaploidDosageScaler,
        filter_context: CallFilterContext,
    ) -> None:
        self._filter_context = filter_context
        self._path = path
        self._sample_ids = sample_ids
        self._field_names = field_names
        self._haploid_scaler = haploid_scaler
        self._decoded_count = 0
        self._is_split_site = False  # the current record shares its position with another
        self._is_polyploid: np.ndarray | bool = False  # per sample, in the current record
        self._concordance_check = FieldConcordanceCheck(path, "Name the right one with --field.")

    def iter_dosages(self, records: Iterable[Any]) -> Iterator[np.ndarray]:
        """Yield the dosages (samples,) of each ALT allele of `records`, with NaN for a missing call."""
        for _, position_records in groupby(records, lambda record: (record.CHROM, record.POS)):
            while colocated_records := list(islice(position_records, _MAX_RECORDS_PER_POSITION)):
                calls_by_record = [self.read_calls(record) for record in colocated_records]
                self._is_split_site = len(colocated_records) > 1
                if self._is_split_site:
                    records_with_calls = [
                        (record.REF, ",".join(record.ALT), calls)
                        for record, calls in zip(colocated_records, calls_by_record, strict=True)
                        if calls is not None
                    ]
                    fill_other_alleles(records_with_calls)
                for record, calls in zip(colocated_records, calls_by_record, strict=True):
                    yield from self._decode_record(record, calls)
        self._concordance_check.validate_totals()

    def get_readable_fields(self, record: Any) -> list[str]:
        """Return the genotype fields of `record` that can be decoded, in order of preference.

        HDS is excluded at multiallelic records, for which it has no standard layout.
        """
        format_keys = record.FORMAT
        return [
            name
            for name in self._field_names
            if name in format_keys and (name != "HDS" or len(record.ALT) < 2)
        ]

    def read_calls(self, record: Any) -> np.ndarray | None:
        """Return GT as allele indices (samples, 2), or None if `record` has no GT.

        A missing allele is -1, the second allele of a haploid call is `HAPLOID_PADDING`, and both alleles of
        a polyploid call are `_POLYPLOID`.
        """
        format_keys = record.FORMAT
        if "GT" not in format_keys:
            return None
        if format_keys[0] != "GT" and not _has_values(record, format_keys.index("GT")):
            return np.full((len(self._sample_ids), 2), -1, np.int16)
        calls = record.genotype.array()[:, :-1]
        allele_pairs = np.full((len(self._sample_ids), 2), HAPLOID_PADDING, np.int16)
        allele_pairs[:, : calls.shape[1]] = calls[:, :2]
        if calls.shape[1] > 2:
            allele_pairs[calls[:, 2] != HAPLOID_PADDING] = _POLYPLOID
        return allele_pairs

    def read_numeric_field(self, record: Any, field: str) -> np.ndarray:
        """Return the FORMAT field `field` as float32 (samples, values), with NaN for a missing value."""
        values = record.format(field)
        if values is None:
            return np.full((len(self._sample_ids), 1), np.nan, np.float32)
        if values.dtype.kind == "i":  # htslib encodes missing values as the lowest integers
            return np.where(values < -(1 << 30), np.nan, values).astype(np.float32)
        if values.dtype.kind != "f":
            raise InputError(
                f"{self._path}: the header does not declare {field} as a number. Add the line "
                f'##FORMAT=<ID={field},Number=.,Type=Float,Description="{field}">.'
            )
        return values

    def _build_error(self, record: Any, description: str) -> InputError:
        return InputError(f"{self._path}: the variant at {_format_position(record)} {description}")

    def _decode_record(self, record: Any, calls: np.ndarray | None) -> np.ndarray:
        """Return the dosages (ALT alleles, samples) of `record`, whose GT is `calls`.

        Where the preferred field is missing for a sample, the next field supplies its value.
        """
        field_names = self.get_readable_fields(record)
        if not field_names:
            if "HDS" in record.FORMAT and record.ALT[1:]:
                advice = " Split it with bcftools norm -m-."
            elif len(self._field_names) == 1:
                advice = " Check --field."
            else:
                advice = " Call its genotypes first."
            raise self._build_error(
                record, f"has no {' or '.join(self._field_names)} that can be read.{advice}"
            )
        if len(record.ALT) * len(self._sample_ids) > _MAX_DOSAGES_PER_RECORD:
            raise self._build_error(
                record, f"has {len(record.ALT):,} ALT alleles. Split it with bcftools norm -m-."
            )
        self._is_polyploid = calls is not None and calls.min() == _POLYPLOID and calls[:, 0] == _POLYPLOID
        try:
            dosages = self._decode_field(record, field_names[0], calls)
        except _PhredScaledError:
            if len(field_names) == 1:
                raise
            field_names = field_names[1:]
            dosages = self._decode_field(record, field_names[0], calls)
        self._decoded_count += 1
        should_compare = (
            calls is None
            or self._decoded_count <= _FULLY_COMPARED_RECORDS
            or self._decoded_count % _COMPARISON_INTERVAL == 0
        )
        for field in field_names[1:]:
            is_missing = np.isnan(dosages)
            if not (should_compare or field == "GT" or is_missing.any()):
                continue
            other_dosages = self._decode_field(record, field, calls)
            self._concordance_check.compare_fields(
                (field_names[0], field),
                dosages,
                other_dosages,
                _format_position(record),
                is_hard_call=field == "GT",
            )
            np.copyto(dosages, other_dosages, where=is_missing)
        self._apply_call_filters(record, calls, dosages, is_hard_call=field_names[0] == "GT")
        return dosages

    def _apply_call_filters(
        self, record: Any, calls: np.ndarray | None, dosages: np.ndarray, is_hard_call: bool
    ) -> None:
        """Set the filtered calls in `dosages` to NaN, and the `./.` calls of a merged VCF to 0."""
        context = self._filter_context
        field_names = record.FORMAT
        is_hemizygous = self._find_hemizygous(record, calls)
        numeric_names = context.numeric_fields.intersection(field_names)
        has_flags = "FT" in field_names or is_hemizygous is not False or self._is_polyploid is not False
        if not (numeric_names or context.blanks_are_reference or has_flags):
            return

        def read_field(name: str) -> np.ndarray | None:
            return self.read_numeric_field(record, name)[:, 0] if name in numeric_names else None

        quality = coalesce_fields(QUALITY_FIELDS, read_field, len(self._sample_ids))
        depth = coalesce_fields(DEPTH_FIELDS, read_field, len(self._sample_ids))
        if context.blanks_are_reference and calls is not None:
            is_blank = (calls.max(axis=1) < 0) & np.isnan(dosages[0]) & np.isnan(quality) & np.isnan(depth)
            dosages[:, is_blank] = 0
        is_imputed: np.ndarray | bool = not is_hard_call
        if is_hard_call and calls is not None and ((quality == 0) | (depth == 0)).any():
            is_imputed = (record.genotype.array()[:, -1] == 1) & (calls[:, 1] >= 0)
        evidence = CallEvidence(
            is_called=~np.isnan(dosages[0]),
            quality=quality,
            depth=depth,
            is_reference=dosages.max(axis=0) == 0,
            is_imputed=is_imputed,
            is_polyploid=self._is_polyploid,
            has_failed_ft="FT" in field_names and _find_ft_failures(record),
            is_hemizygous=is_hemizygous,
        )
        dosages[:, context.rules.apply_filters(evidence, context.removed_calls)] = np.nan

    def _find_hemizygous(self, record: Any, calls: np.ndarray | None) -> np.ndarray | bool:
        """Flag the haploid calls of an autosomal record that also has diploid ones, or return False.

        Strelka writes such calls within a heterozygous deletion.
        """
        if calls is None or calls.min() > HAPLOID_PADDING:
            return False
        if not is_autosome(record.CHROM, self._filter_context.autosome_count):
            return False
        is_haploid = (calls[:, 0] >= 0) & (calls[:, 1] == HAPLOID_PADDING)
        return bool(is_haploid.any() and (calls[:, 1] >= -1).any()) and is_haploid

    def _decode_field(self, record: Any, field: str, calls: np.ndarray | None) -> np.ndarray:
        """Return the dosages (ALT alleles, samples) that the FORMAT field `field` of `record` encodes."""
        alt_count = len(record.ALT)
        dosages = np.empty((max(alt_count, 1), len(self._sample_ids)), np.float32)
        if field == "GT":
            assert calls is not None
            if not count_alleles(calls, dosages):
                raise self._build_error(
                    record, "has a call of an allele that ALT does not list. Correct or remove it."
                )
            return dosages
        values = self.read_numeric_field(record, field)
        if np.isnan(values[0, 0]) and np.isnan(values).all():
            dosages[:] = np.nan
        elif not alt_count:
            dosages[:] = np.where(np.isnan(values[:, 0]), np.nan, 0)
        elif field == "DS":
            self._decode_ds(record, values, calls, dosages)
        elif field == "HDS":
            dosages[:] = self._decode_hds(record, values, calls)
        else:
            dosages[:] = self._decode_gp(record, values)
        return dosages

    def _decode_ds(
        self, record: Any, values: np.ndarray, calls: np.ndarray | None, dosages: np.ndarray
    ) -> None:
        """Write the DS `values` (samples, ALT alleles) to `dosages`, with haploid ones scaled to 0 to 2."""
        if values.shape[1] != len(dosages):
            raise self._build_error(
                record,
                f"has {len(dosages)} ALT alleles but {values.shape[1]} DS values. Split it with bcftools "
                "norm -m-, or use --field GT.",
            )
        dosages[:] = values.T
        chrom = get_haploid_chromosome(record.CHROM, self._filter_context.autosome_count) or ""
        conflicting_sample_index = self._haploid_scaler.rescale_dosages(chrom, record.POS, calls, dosages)
        if conflicting_sample_index is not None:
            raise self._build_error(
                record,
                f"has a DS above 1 for {self._sample_ids[conflicting_sample_index]}, who should be haploid "
                "there, although haploid dosages are at most 1 elsewhere in the file. Check that sample's "
                "sex, and the build.",
            )

    def _decode_hds(self, record: Any, values: np.ndarray, calls: np.ndarray | None) -> np.ndarray:
        """Return the dosages (samples,) from the HDS `values` (samples, haplotypes)."""
        if values.shape[1] > 2:
            self._is_polyploid |= ~np.isnan(values[:, 2])
        if (values > 1.01).any():
            raise self._build_error(
                record, "has an HDS above 1, the maximum for a haplotype. Use --field DS or GT."
            )
        first_haplotype = values[:, 0]
        second_haplotype = values[:, 1] if values.shape[1] >= 2 else np.full_like(first_haplotype, np.nan)
        is_haploid = (
            np.isnan(second_haplotype)
            if calls is None
            else np.isnan(second_haplotype) & (calls[:, 1] == HAPLOID_PADDING)
        )
        return first_haplotype + np.where(is_haploid, first_haplotype, second_haplotype)

    def _decode_gp(self, record: Any, probabilities: np.ndarray) -> np.ndarray:
        """Return the dosages (ALT alleles, samples) from the GP `probabilities` (samples, values)."""
        allele_count = len(record.ALT) + 1
        ones = np.ones(probabilities.shape[1], np.float32)  # a product sums short rows fastest
        is_known = ~np.isnan(probabilities)
        value_counts = is_known @ ones
        probability_sums = np.where(is_known, probabilities, 0) @ ones
        if value_counts.max() == 2 * allele_count and has_haplotype_probabilities(
            probabilities, allele_count
        ):
            # QCTOOL writes probabilities per haplotype.
            return compute_phased_dosages(probabilities, value_counts == allele_count, allele_count)
        if (probability_sums > 1.05).any() or (probabilities < -0.01).any():
            if self.get_readable_fields(record)[0] != "GP":  # on another scale, it cannot be compared
                return np.full(len(probability_sums), np.nan)
            raise _PhredScaledError(
                f"{self._path}: the variant at {_format_position(record)} has a GP that does not add up to "
                "1, so it may be Phred-scaled. Import its GT or DS, with --field."
            )
        genotype_count = allele_count * (allele_count + 1) // 2
        if value_counts.max() > genotype_count:
            self._is_polyploid |= value_counts > genotype_count
            probability_sums[value_counts > genotype_count] = np.nan
            value_counts = value_counts.clip(max=genotype_count)
        if value_counts.max() not in (allele_count, genotype_count):
            raise self._build_error(
                record, f"has {allele_count} alleles but {value_counts.max():.0f} GP values. Correct it."
            )
        if self._is_split_site:
            # The absent probability belongs to genotypes with another record's allele, which may include
            # this record's allele too, so the dosage is unknown.
            probability_sums[probability_sums < 0.95] = np.nan
        with np.errstate(invalid="ignore", divide="ignore"):
            return compute_unphased_dosages(
                probabilities / probability_sums[:, None], value_counts == allele_count, allele_count
            )


def _find_ft_failures(record: Any) -> np.ndarray:
    """Flag the samples whose FT names a failed test."""
    ft_values = record.format("FT")
    if ft_values is None or ft_values.dtype.kind not in "SU":
        return np.zeros(1, bool)
    ft_values = ft_values.astype(str, copy=False)
    has_failed = (ft_values != "PASS") & (ft_values != ".")
    distinct_values, value_indices = np.unique(ft_values[has_failed], return_inverse=True)
    has_failed[has_failed] = np.array([is_failure(value) for value in distinct_values], bool)[value_indices]
    return has_failed
