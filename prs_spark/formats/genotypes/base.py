"""The interface of genotype file readers, and the decoding functions that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import polars as pl

from prs_spark.errors import InputError
from prs_spark.formats import files
from prs_spark.formats.genotypes.call_filters import RemovedCalls, is_failure
from prs_spark.formats.samples import FEMALE, MALE
from prs_spark.formats.sites import HUMAN_AUTOSOME_COUNT
from prs_spark.kernels.genotype_codec import quantise_dosages
from prs_spark.kernels.genotype_matrix import PackedGenotypes

MAX_SAMPLES = 20_000_000
MAX_VARIANTS = 200_000_000
PLOIDY_RECORD_COUNT = 300  # the number of records from which each sample's ploidy is inferred

# A file's listing has one row per record. `alt` is a comma-separated list, and `locator` is the record's
# index or byte offset in the file. A format with a FILTER column adds the column `failed`.
LISTING_SCHEMA = pl.Schema(
    {
        "contig": pl.String,
        "pos": pl.Int64,
        "id": pl.String,
        "ref": pl.String,
        "alt": pl.String,
        "locator": pl.Int64,
    }
)


@dataclass(frozen=True)
class RecordRange:
    """Records of a file, each of which yields one variant per ALT allele.

    They are consecutive, except when they are sampled to infer sex.
    """

    locators: np.ndarray
    alt_counts: np.ndarray
    contig: str  # of the first record
    first_pos: int
    last_pos: int
    stop_locator: int | None = None  # the locator of the record that follows, if one does


class GenotypeFile(ABC):
    """A small, picklable description of a file. Tasks open the file themselves."""

    path: str
    build: str | None = None
    contigs: Sequence[str] = ()  # those in its listing; set before `infer_sex` or `read_genotypes`
    declared_contigs: Sequence[str] = ()  # the contigs that its header names
    autosome_count = HUMAN_AUTOSOME_COUNT
    has_known_ref = False  # the format guarantees that `ref` is the reference allele
    is_normalised = False  # the reader left-aligns and decomposes each sample's variants
    holds_gil = True  # the reader decodes records in a Python loop
    is_splittable = True
    needs_single_contig_reads = False
    is_listed_in_tasks = True  # listing takes a pass over the genotype file itself

    @abstractmethod
    def read_samples(self) -> pl.DataFrame:
        """Return the columns `fid iid sex`, in file order."""

    def estimate_variant_count(self, sample_count: int) -> float:
        """Estimate the number of variants in the file without scanning it."""
        bytes_per_call = 4 if self.path.lower().endswith(".vcf") else 0.15
        return files.get_size(self.path) / (sample_count * bytes_per_call + 50)

    def list_regions(self) -> list[str | None]:
        """Return the regions that can be listed independently. None denotes the entire file."""
        return [None]

    @abstractmethod
    def list_records(self, region: str | None) -> pl.DataFrame:
        """Return the records of `region` in file order, with the columns of `LISTING_SCHEMA`."""

    def infer_sex(self, chrom: str, records: RecordRange, reported_sex: np.ndarray) -> np.ndarray:
        """Return each sample's sex code, or 0 if unknown, from the ploidy of `records` on X, Y or MT.

        This is called before `read_genotypes`, which may depend on state derived here from `records` and
        `reported_sex`.
        """
        return np.zeros_like(reported_sex)

    def inspect_fields(self, records: RecordRange) -> dict[str, str]:
        """Describe the fields that `read_genotypes` uses, for the summary, from the file's first `records`.

        This is called before `read_genotypes`, which may depend on state set here.
        """
        return {}

    @abstractmethod
    def read_genotypes(
        self, records: RecordRange, rows_per_chunk: int, removed_calls: RemovedCalls
    ) -> Iterator[PackedGenotypes]:
        """Yield one row of genotypes per ALT allele of `records`, at most `rows_per_chunk` at a time.

        A haploid call counts as 0 or 2 copies. Calls that a filter sets to missing are counted in
        `removed_calls`.
        """

    def _encode_dosages(
        self, variant_dosages: Iterable[np.ndarray], sample_count: int, rows_per_chunk: int
    ) -> Iterator[PackedGenotypes]:
        """Pack `variant_dosages`, one array (samples,) per variant, into chunks of `rows_per_chunk` rows."""
        dosage_iterator = iter(variant_dosages)
        while True:
            dosages = np.empty((rows_per_chunk, sample_count), np.uint8)
            row_count = 0
            for row_count, alt_dosages in enumerate(islice(dosage_iterator, rows_per_chunk), 1):
                if not quantise_dosages(np.ascontiguousarray(alt_dosages), dosages[row_count - 1]):
                    raise InputError(
                        f"{self.path} holds a dosage outside 0 to 2. Correct or remove that variant."
                    )
            if not row_count:
                return
            yield PackedGenotypes.from_dosages(dosages[:row_count])


def flag_failed_filters(filter_values: pl.Series) -> pl.Series:
    """Flag the FILTER values that name a failed test."""
    failing_values = list(filter(is_failure, filter_values.drop_nulls().unique()))
    return filter_values.is_in(failing_values).fill_null(False)


def infer_sex_from_ploidy(haploid_counts: np.ndarray, diploid_counts: np.ndarray) -> np.ndarray:
    """Return each sample's sex code (1, 2, or 0 for unknown) from its haploid and diploid call counts on X.

    If no sample is haploid, the file may code males as diploid, so every sex is unknown.
    """
    is_male = haploid_counts > diploid_counts
    return np.select([is_male, is_male.any() & (diploid_counts > haploid_counts)], [MALE, FEMALE], 0)


def has_haplotype_probabilities(probabilities: np.ndarray, allele_count: int) -> bool:
    """Return whether `probabilities` (samples, values) are per haplotype, as in phased BGEN."""
    ones = np.ones(probabilities.shape[1], np.float32)  # a product sums short rows fastest
    is_known = ~np.isnan(probabilities)
    value_counts = is_known @ ones
    if value_counts.max() != 2 * allele_count:
        return False
    return bool((abs(np.where(is_known, probabilities, 0) @ ones - value_counts / allele_count) < 0.1).all())


def compute_phased_dosages(
    probabilities: np.ndarray, is_haploid: np.ndarray, allele_count: int
) -> np.ndarray:
    """Compute dosages (ALT alleles, samples) from phased `probabilities` (samples, haplotypes x alleles)."""
    first_haplotype = probabilities[:, 1:allele_count]
    second_haplotype = (
        probabilities[:, allele_count + 1 : 2 * allele_count]
        if probabilities.shape[1] > allele_count
        else first_haplotype
    )
    return (first_haplotype + np.where(is_haploid[:, None], first_haplotype, second_haplotype)).T


def compute_unphased_dosages(
    probabilities: np.ndarray, is_haploid: np.ndarray, allele_count: int
) -> np.ndarray:
    """Compute dosages (ALT alleles, samples) from `probabilities` (samples, genotypes) in VCF order."""
    dosages = np.full((len(probabilities), allele_count - 1), np.nan, np.float32)
    if probabilities.shape[1] >= allele_count * (allele_count + 1) // 2:
        second_alleles, first_alleles = np.tril_indices(allele_count)
        alt_alleles = np.arange(1, allele_count)
        copies_by_genotype = (first_alleles[:, None] == alt_alleles).astype(np.float32) + (
            second_alleles[:, None] == alt_alleles
        )
        dosages = probabilities[:, : len(first_alleles)] @ copies_by_genotype
    if is_haploid.any():
        dosages[is_haploid] = 2 * probabilities[is_haploid, 1:allele_count]
    return dosages.T
