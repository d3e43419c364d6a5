"""The tables and metadata of a cohort: its samples, variants and encoded genotypes."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import polars as pl

from prs_spark.datasets.base import SAMPLE_COLUMNS, SITE_COLUMNS, WITHDRAWN_LAYOUT, Dataset, TableAttribute
from prs_spark.datasets.reference_calls import REFERENCE_CALLS_LAYOUT
from prs_spark.datasets.summary_types import QcFilterSummary
from prs_spark.datasets.variants import VariantArrays
from prs_spark.datasets.windows import GENOTYPES_LAYOUT
from prs_spark.errors import require
from prs_spark.formats.fasta import ReferenceGenome
from prs_spark.formats.regions import read_variant_list
from prs_spark.formats.samples import locate_samples_or_raise, read_sample_list
from prs_spark.formats.sites import HUMAN_AUTOSOME_COUNT
from prs_spark.kernels.genotype_codec import DOSAGE_BITS, HARD_CALL_BITS
from prs_spark.store.layout import BOOLEAN, DOUBLE, FORMAT_VERSION, INT, STRING, TableLayout, is_in_sorted
from prs_spark.variants.keys import KEY_COLUMNS
from prs_spark.variants.normalisation import left_align_sites

MIN_FREQUENCY_SAMPLES = 50  # allele frequencies from fewer samples are too imprecise to use
UNPLACED_CHROMOSOME = "0"  # the partition value of variants without a chromosome


@dataclass(frozen=True)
class ShardMetadata:
    """A shard: consecutive samples whose genotypes are stored together."""

    shard: int  # the shard ID
    samples: int  # the sample count
    batches: list[int]  # the import batches of its samples; several only if `upgrade` merged shards
    format_version: int = FORMAT_VERSION  # of its genotype rows


@dataclass(frozen=True)
class CohortMetadata:
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)  # unchanged by appends and removals
    variants: int = 0  # the variant count
    batches: list[int] = field(default_factory=list)  # the sample count of each batch at import
    shards: list[ShardMetadata] = field(default_factory=list)
    next_sample: int = 0  # the next unused sample index
    next_shard: int = 0  # the next unused shard ID
    compression: str = "zstd"
    dosages: bool = False  # whether any genotypes are stored as dosages instead of hard calls
    has_reference_calls: bool = True  # False if it was imported without detecting reference calls
    sequenced: list[int] = field(default_factory=list)  # the batches that imply reference calls
    merged: list[int] = field(default_factory=list)  # the sequenced batches from a multi-sample VCF
    fasta: str | None = None  # the reference FASTA of the last import that specified one
    autosome_count: int = HUMAN_AUTOSOME_COUNT

    @property
    def sample_count(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def shard_sizes(self) -> dict[int, int]:
        return {shard.shard: shard.samples for shard in self.shards}

    @property
    def bits_per_genotype(self) -> int:
        """The number of bits per call in the widest encoding that the cohort uses."""
        return DOSAGE_BITS if self.dosages else HARD_CALL_BITS


class CohortTables(Dataset):
    """A cohort's tables and driver-side reads. The scans take this class, and `CohortDataset` calls them."""

    kind = "cohort"
    extend_option_hint = ", or --append for more samples"
    layouts: ClassVar = {
        "samples": TableLayout({**SAMPLE_COLUMNS, "sex": INT, "batch": INT, "shard": INT, "slot": INT}),
        "variants": TableLayout(
            {"variant": INT, **SITE_COLUMNS, "site": INT, "par": BOOLEAN, "batch": INT}
            | {"frequency": DOUBLE, "missingness": DOUBLE, "info": DOUBLE, "excluded": STRING},
            skipping_columns=("variant",),
            row_index_column="variant",
        ),
        "genotypes": GENOTYPES_LAYOUT,
        "gaps": TableLayout({"batch": INT, "variant": INT, "stored": BOOLEAN}),
        "reference_calls": REFERENCE_CALLS_LAYOUT,
        "withdrawn": WITHDRAWN_LAYOUT,
    }

    samples = TableAttribute()
    variants = TableAttribute()
    genotypes = TableAttribute()
    gaps = TableAttribute()
    reference_calls = TableAttribute()
    withdrawn = TableAttribute()

    # Set under --qc: the sorted indices of the variants that failed, and the summary of the exclusions.
    failed_variant_indices = np.empty(0, np.int32)
    qc_filter_summary: QcFilterSummary = QcFilterSummary()

    @cached_property
    def meta(self) -> CohortMetadata:
        """The typed metadata of the dataset."""
        shards = [ShardMetadata(**shard) for shard in self.raw_metadata["shards"]]
        return replace(CohortMetadata(**self.raw_metadata), shards=shards)

    @cached_property
    def fasta_path(self) -> str | None:
        """The path of the reference FASTA that was recorded at import, unless a command overrides it."""
        return self.meta.fasta

    @cached_property
    def reference_genome(self) -> ReferenceGenome | None:
        """The reader of `fasta_path`, or None if the cohort has no reference FASTA."""
        return ReferenceGenome(self.fasta_path, self.meta.autosome_count) if self.fasta_path else None

    def iter_variant_frames(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Yield `columns` of the variants table in chunks, in variant order.

        With a `fasta_path`, indels are left-aligned, even if they were imported without a reference.
        """
        for frame in self.iter_sorted("variants", columns):
            yield left_align_sites(frame, self.reference_genome) if self.fasta_path else frame

    @property
    def has_implied_calls(self) -> bool:
        """Whether the cohort has reference intervals, which imply calls at sites without stored genotypes."""
        return "reference_calls" in self.manifest.live

    @cached_property
    def _samples(self) -> pl.DataFrame:
        return self.read("samples").sort("sample")

    @cached_property
    def first_batch_samples(self) -> pl.DataFrame:
        """The samples of the first import batch, which determine the variants that count in a score."""
        return self._samples.filter(batch=0)

    def get_sample_rows(self, samples: pl.DataFrame) -> pl.DataFrame:
        """Return this cohort's rows for the `sample` indices in `samples`.

        A temporary copy of a cohort keeps the sample indices of the original, but not their shards.
        """
        return self._samples.join(samples, "sample", "semi", maintain_order="left")

    @property
    def remaining_batches(self) -> list[int]:
        """The sorted indices of the import batches that still have samples."""
        return sorted(self._samples["batch"].unique())

    def read_samples(self, keep_path: str | None = None) -> pl.DataFrame:
        """Return all samples, or those listed in the file `keep_path`, in cohort order."""
        samples = self._samples
        if keep_path is None:
            return samples
        row_indices = locate_samples_or_raise(keep_path, read_sample_list(keep_path), samples)
        return samples[np.sort(row_indices[row_indices >= 0])]

    def read_variants(self) -> VariantArrays:
        """Read all variants into compact arrays on the driver.

        A variant's frequency is NaN if its first batch had fewer than `MIN_FREQUENCY_SAMPLES` samples.
        """
        small_batches = [
            batch_index
            for batch_index, sample_count in enumerate(self.meta.batches)
            if sample_count < MIN_FREQUENCY_SAMPLES
        ]
        frequency = pl.when(~pl.col("batch").is_in(small_batches)).then("frequency")
        frames = self.iter_variant_frames(["variant", *KEY_COLUMNS, "site", "par", "batch", "excluded"])
        return VariantArrays.from_frames(
            (frame.with_columns(frequency) for frame in frames), self.meta.variants, self.build
        )

    def select_usable_variants(self, extract_path: str | None) -> np.ndarray:
        """Return the sorted indices of the variants that were not excluded at import or by --qc.

        With `extract_path`, only variants listed in that file are returned. An empty result is an error.
        """
        is_listed = read_variant_list(extract_path, self.meta.autosome_count) if extract_path else True
        is_usable = pl.col("excluded").is_null() & is_listed
        frames = self.iter_sorted("variants", ["variant", "excluded", "chrom", "pos", "id"])
        variant_indices = np.concatenate([frame.filter(is_usable)["variant"].to_numpy() for frame in frames])
        require(
            len(variant_indices),
            f"{extract_path} lists no variant of {self.label}. Use the cohort's IDs."
            if extract_path
            else f"{self.label} has no variant with calls. Check its files.",
        )
        variant_indices = variant_indices[~is_in_sorted(self.failed_variant_indices, variant_indices)]
        require(
            len(variant_indices), f"Every selected variant of {self.label} failed in --qc. Check its summary."
        )
        return variant_indices


def get_sample_offsets_by_shard(samples: pl.DataFrame) -> dict[int, np.ndarray]:
    """Return the offsets of `samples` within their shards, for each shard that contains any of them."""
    return {rows["shard"][0]: rows["slot"].to_numpy() for rows in samples.partition_by("shard")}
