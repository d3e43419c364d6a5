"""The filters that set a genotype call to missing. Every reader applies them, and counts removed calls."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from prs_spark.errors import format_option, require

# FORMAT fields in order of preference. Strelka writes GQX and DPI, and GATK writes RGQ at reference sites.
QUALITY_FIELDS = ("GQ", "GQX", "RGQ")
DEPTH_FIELDS = ("MIN_DP", "DP", "DPI")

# Values of FILTER and FT that do not indicate a failure. Minimac marks typed variants there, 1000 Genomes its
# MT calls, and DeepVariant a candidate that it calls 0/0.
_PASSING_VALUES = {"", ".", "PASS", "FA", "REFCALL"}
_PASSING_VALUES |= {"GENOTYPED", "GENOTYPED_ONLY", "TYPED", "TYPED_ONLY", "IMPUTED"}
_MIN_WHOLE_GENOME_RECORDS = 1000  # a genome has thousands on each chromosome


class CallFilter(StrEnum):
    """The reasons to remove a call, in order of precedence. The values are keys of the import's summary."""

    POLYPLOID = "ploidy above 2"
    FAILED_FILTER = "failed FILTER"
    FAILED_FT = "failed FT"
    LOW_QUALITY = "low GQ"
    LOW_DEPTH = "low depth"
    HEMIZYGOUS = "haploid under a deletion"
    CONTRADICTORY = "contradictory records"


type RemovedCalls = Counter[CallFilter]
type CallMask = np.ndarray | bool


@dataclass(frozen=True)
class CallEvidence:
    """What a reader knows about some calls. Each field has one value per call, or one for all."""

    is_called: np.ndarray
    quality: np.ndarray  # NaN if unknown
    depth: np.ndarray  # NaN if unknown
    is_reference: np.ndarray  # has no ALT allele
    is_imputed: CallMask = False  # is a dosage or is phased, so not based on the sample's reads alone
    is_polyploid: CallMask = False
    has_failed_filter: CallMask = False
    has_failed_ft: CallMask = False
    is_hemizygous: CallMask = False  # is haploid only because the sample's other copy is deleted


@dataclass(frozen=True)
class CallRules:
    """The import options that decide which calls are used, and what an absent call means."""

    absent_is_reference: bool = False
    min_gq: int | None = None
    min_dp: int | None = None
    keep_filtered: bool = False

    def __post_init__(self) -> None:
        for name in ("min_gq", "min_dp"):
            require(
                (getattr(self, name) or 0) >= 0,
                f"{format_option(name)} is negative. Give a non-negative integer.",
            )

    def validate_format_fields(self, path: str, field_names: Collection[str]) -> None:
        """Reject a threshold for which `field_names`, the FORMAT fields of `path`, hold no value."""
        for option, names in (("min_gq", QUALITY_FIELDS), ("min_dp", DEPTH_FIELDS)):
            require(
                not getattr(self, option) or any(name in field_names for name in names),
                f"{path} has no {', '.join(names[:-1])} or {names[-1]}. Omit {format_option(option)}.",
            )

    def apply_filters(self, calls: CallEvidence, removed_calls: RemovedCalls) -> np.ndarray:
        """Flag the calls that become missing, and count each in `removed_calls` under its first filter.

        Variant callers write 0/0 where they have no reads. So without a threshold, a call needs a depth above
        0, and a reference call a GQ above 0. The depth rule applies to every genotype, since exempting one
        would bias the allele frequencies.
        """
        is_observed = np.logical_not(calls.is_imputed)
        has_low_quality = (calls.quality == 0) & calls.is_reference & is_observed
        has_low_depth = (calls.depth == 0) & is_observed
        failure_masks: dict[CallFilter, CallMask] = {
            CallFilter.POLYPLOID: calls.is_polyploid,
            CallFilter.FAILED_FILTER: False if self.keep_filtered else calls.has_failed_filter,
            CallFilter.FAILED_FT: False if self.keep_filtered else calls.has_failed_ft,
            CallFilter.LOW_QUALITY: has_low_quality if self.min_gq is None else calls.quality < self.min_gq,
            CallFilter.LOW_DEPTH: has_low_depth if self.min_dp is None else calls.depth < self.min_dp,
            CallFilter.HEMIZYGOUS: calls.is_hemizygous,
        }
        is_removed = np.zeros(len(calls.is_called), bool)
        is_counted = calls.is_called | calls.is_polyploid
        for call_filter, has_failed in failure_masks.items():
            if np.any(has_failed):
                removed_calls[call_filter] += int(np.count_nonzero(has_failed & is_counted & ~is_removed))
                is_removed |= has_failed
        return is_removed


def coalesce_fields(
    names: Iterable[str], read_field: Callable[[str], np.ndarray | None], call_count: int
) -> np.ndarray:
    """Return each call's value of the first field in `names` that it has, or NaN."""
    values = np.full(call_count, np.nan, np.float32)
    for name in names:
        if (field_values := read_field(name)) is not None:
            np.copyto(values, field_values, where=np.isnan(values))
    return values


def is_failure(filter_value: str) -> bool:
    """Return whether a value of FILTER or FT names a failed test."""
    return not set(filter_value.strip().upper().split(";")) <= _PASSING_VALUES


def require_passing_record(path: str, has_passing_record: bool) -> None:
    """Reject the file at `path` unless one of its records passed FILTER, or --keep-filtered is set."""
    require(
        has_passing_record,
        f"Every record of {path} failed a FILTER. To use them anyway, import with --keep-filtered.",
    )


def infer_sequenced_chromosomes(
    listed_chromosomes: set[str], declared_chromosomes: set[str], record_count: int
) -> set[str]:
    """Return the chromosomes on which an absent site counts as a reference call.

    These are the `listed_chromosomes`, which have records. The `declared_chromosomes` of the header are added
    only if `record_count` is so small that a sequenced chromosome could have no record.
    """
    if record_count < _MIN_WHOLE_GENOME_RECORDS:
        return listed_chromosomes | declared_chromosomes
    return listed_chromosomes
