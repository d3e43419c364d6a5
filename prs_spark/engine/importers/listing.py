"""The driver's part of a genotype import: listing samples and variants, and planning the import splits."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import polars as pl

from prs_spark.datasets.cohort_tables import UNPLACED_CHROMOSOME
from prs_spark.engine.importers.shuffled_source import ShuffledGenotypeSource
from prs_spark.errors import require
from prs_spark.formats.files import is_remote
from prs_spark.formats.genotypes import sexes as sex_sources
from prs_spark.formats.genotypes.allele_map import AlleleMap, normalise_listing
from prs_spark.formats.genotypes.base import (
    LISTING_SCHEMA,
    MAX_SAMPLES,
    MAX_VARIANTS,
    GenotypeFile,
    RecordRange,
)
from prs_spark.formats.genotypes.call_filters import require_passing_record
from prs_spark.formats.genotypes.haploid_dosages import get_x_non_par_bounds
from prs_spark.formats.genotypes.reference_calls import (
    MISSING_REFERENCE_ADVICE,
    diagnose_from_calls,
    validate_not_gvcf,
)
from prs_spark.formats.genotypes.sexes import SampleSexes
from prs_spark.formats.samples import locate_samples, validate_unique_samples
from prs_spark.formats.sites import (
    is_par_contig,
    normalise_alleles,
    normalise_chromosomes,
    normalise_variant_ids,
    parse_positions,
    validate_chromosomes,
)
from prs_spark.runtime.executor import Executor
from prs_spark.runtime.progress import track_task_progress
from prs_spark.spill import FrameSpillBuffer
from prs_spark.variants.keys import VariantKeys
from prs_spark.variants.normalisation import FetchBases

logger = logging.getLogger(__name__)

_MARKER_COLUMNS = ["site", "joined", "failed"]
_MAX_SAMPLED_GENOTYPES = 1 << 20
_MAX_VALIDATED_VARIANTS = 1 << 19
_MIN_GENOTYPES_FOR_PROCESSES = 1 << 27  # decoding these takes longer than starting a worker process
_RECORD_OVERHEAD_GENOTYPES = 500  # the cost of decoding a record's other fields, in genotypes
_MAX_ALT_ALLELES = 30_000
_MAX_GENOTYPES_PER_TASK = 1 << 33
_MIN_RECORDS_PER_TASK = 1024  # a task writes one file per shard, and small files slow every later scan
_MIN_GENOTYPES_PER_TASK = 1 << 24  # fewer do not justify a second task

SexInference = Callable[[GenotypeFile, str, RecordRange, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class ImportSplit:
    """The records of one file that one task reads. Their variants start at `first_row` of the listing."""

    file_index: int
    records: RecordRange
    first_row: int
    allele_map: AlleleMap
    chrom_run_lengths: list[tuple[str, int]]  # (chromosome, variant count) of consecutive variants

    @property
    def row_slice(self) -> slice:
        """The rows of the split's variants in the listing."""
        return slice(self.first_row, self.first_row + len(self.allele_map.first_sources))


@dataclass(frozen=True)
class BatchListing:
    """The samples and normalised variants of one batch's files, and the splits in which tasks read them."""

    samples: pl.DataFrame
    sample_order_by_file: list[np.ndarray | None]  # each sample's row in the file; None if in order
    variants: FrameSpillBuffer  # a row per canonical variant
    keys: VariantKeys
    site_indices: np.ndarray  # the row of the first ALT allele of each row's site
    merged_site_mask: np.ndarray  # the site's first allele is in another record
    failed_filter_mask: np.ndarray  # by the file's FILTER
    row_slice_by_path: dict[str, slice]
    splits: list[ImportSplit]
    read_summary: dict[str, str]  # how the files were interpreted, for the import's summary

    def drop_samples(self, excluded_mask: np.ndarray) -> "BatchListing":
        """Return the listing without the samples in `excluded_mask`."""
        if not excluded_mask.any():
            return self
        retained_indices = np.flatnonzero(~excluded_mask)
        sample_orders = [
            retained_indices if sample_order is None else sample_order[retained_indices]
            for sample_order in self.sample_order_by_file
        ]
        return replace(self, samples=self.samples[retained_indices], sample_order_by_file=list(sample_orders))

    def validate_reference_calls(
        self,
        get_genotype_counts: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
        usable_mask: np.ndarray,
    ) -> None:
        """Raise if any file, or all files together, appear to omit their reference calls.

        Args:
            get_genotype_counts: Returns the first two arguments of `diagnose_from_calls` for row indices of
                the listing.
            usable_mask: The rows of the listing that may be checked.
        """
        row_slices = dict(self.row_slice_by_path)
        if len(row_slices) > 1:
            row_slices[f"{next(iter(row_slices))}, with the other files,"] = slice(0, len(usable_mask))
        for label, row_slice in row_slices.items():
            row_indices = row_slice.start + np.flatnonzero(usable_mask[row_slice])
            site_stride = 1 + len(row_indices) // _MAX_VALIDATED_VARIANTS
            row_indices = row_indices[self.site_indices[row_indices] % site_stride == 0]
            _, site_indices = np.unique(self.site_indices[row_indices], return_inverse=True)
            diagnosis = diagnose_from_calls(
                *get_genotype_counts(row_indices), site_indices, len(self.samples)
            )
            require(
                not diagnosis,
                f"{label} {diagnosis}. Scores need the reference calls too. {MISSING_REFERENCE_ADVICE}",
            )


def build_batch_listing(
    executor: Executor,
    files: list[GenotypeFile],
    build: str | None,
    sex_path: str | None,
    keep_filtered: bool,
    fetch_bases: FetchBases | None,
) -> BatchListing:
    """List the records of `files`, in tasks where possible, and merge them with `merge_file_listings`."""
    return merge_file_listings(
        files,
        _iter_file_listings(executor, files),
        executor.parallelism,
        build,
        sex_path,
        keep_filtered,
        partial(_infer_sex_in_task, executor),
        fetch_bases,
    )


def _infer_sex_in_task(
    executor: Executor, file: GenotypeFile, chrom: str, records: RecordRange, reported_sex: np.ndarray
) -> np.ndarray:
    """Call `file.infer_sex`, in a task if `file` is remote, because the call may download all of it.

    The call also records the file's coding of haploid calls, so the task's state is copied back to `file`.
    """
    if not is_remote(file.path) or isinstance(file, ShuffledGenotypeSource):
        return file.infer_sex(chrom, records, reported_sex)
    ((inferred_sex, updated_file),) = (
        executor.map_tasks([file])
        .map(lambda task_file: (task_file.infer_sex(chrom, records, reported_sex), task_file))
        .collect()
    )
    vars(file).update(vars(updated_file))
    return inferred_sex


def merge_file_listings(
    files: list[GenotypeFile],
    file_listings: Iterable[pl.DataFrame],
    core_count: int,
    build: str | None = None,
    sex_path: str | None = None,
    keep_filtered: bool = False,
    infer_sex: SexInference = lambda file, *arguments: file.infer_sex(*arguments),
    fetch_bases: FetchBases | None = None,
) -> BatchListing:
    """Validate and normalise the records of `files`, and merge them into the listing of one batch.

    All files must have the same samples, except that a file of only X, Y and MT may have a subset.

    Args:
        file_listings: The records of each of `files`, as `GenotypeFile.list_records` returns them.
        core_count: The number of cores for which to plan the import splits.
        sex_path: The path of a table of the samples' sexes.
        keep_filtered: Whether to use the records that failed FILTER.
        fetch_bases: Reads the reference genome, to left-align indels.
    """
    samples_by_file = [file.read_samples() for file in files]
    largest_file_index = max(range(len(files)), key=lambda file_index: len(samples_by_file[file_index]))
    samples = samples_by_file[largest_file_index]
    require(
        0 < len(samples) <= MAX_SAMPLES,
        f"{files[largest_file_index].path} must hold 1 to {MAX_SAMPLES:,} samples.",
    )
    for file, file_samples in zip(files, samples_by_file, strict=True):
        validate_unique_samples(file.path, file_samples)
    sample_orders = [
        _find_sample_order(file, file_samples, samples)
        for file, file_samples in zip(files, samples_by_file, strict=True)
    ]
    sexes = SampleSexes.from_sex_table(samples, sex_path)
    for file, file_samples, sample_order in zip(files, samples_by_file, sample_orders, strict=True):
        sexes.add_source(
            sex_sources.SOURCE_SAMPLE_FILE,
            file.path,
            _reorder_sex_codes(file_samples["sex"].fill_null(0).to_numpy(), sample_order),
        )

    variant_buffer = FrameSpillBuffer()
    key_chunks = []
    marker_frames = []
    splits = []
    descriptions = []
    row_slice_by_path = {}
    for file_index, records in enumerate(file_listings):
        if records.is_empty():  # as are some shards of UK Biobank's VCFs
            continue
        file = files[file_index]
        sample_order = sample_orders[file_index]
        sample_count = len(samples_by_file[file_index])
        records = _prepare_records(file, records, sample_count, variant_buffer.row_count, keep_filtered)
        shared_sample_count = sample_count if sample_order is None else (sample_order >= 0).sum()
        require(
            shared_sample_count == sample_count
            and (sample_count == len(samples) or records["chrom"].is_in(["X", "Y", "MT"]).all()),
            f"{file.path} and {files[largest_file_index].path} hold different samples. Files imported "
            "together are chromosomes of the same samples: import other samples afterwards, with --append, "
            "unless each has a separate VCF.",
        )
        file.build = build or file.build
        file.contigs = records["contig"].drop_nulls().unique().to_list()
        _infer_ploidy_and_sex(infer_sex, file, records, sample_order, sexes)
        descriptions.append(_describe_file(file, records, sample_count))
        first_row = variant_buffer.row_count
        variants, allele_map = normalise_listing(_list_alleles(records), fetch_bases, file.is_normalised)
        cores_per_file = -(-core_count // len(files))
        splits += _plan_import_splits(
            cores_per_file,
            file_index,
            file,
            records,
            len(samples),
            first_row,
            allele_map,
            variants["chrom"],
        )
        for variant_chunk in variants.iter_slices(1 << 19):
            frame = variant_chunk.select(
                *("chrom", "pos", "id", "joined", "failed"),
                site=pl.col("site") + first_row,
                effect_allele="alt",
                other_allele="ref",
                par=is_par_contig(variant_chunk["contig"], file.autosome_count),
            )
            variant_buffer.append(frame.drop(_MARKER_COLUMNS))
            marker_frames.append(frame.select(_MARKER_COLUMNS))
            key_chunks.append(VariantKeys.from_frame(frame.with_columns(frequency=None)))
        row_slice_by_path[file.path] = slice(first_row, variant_buffer.row_count)
        del records, variants, variant_chunk  # a gigabyte for eleven million variants
    require(
        row_slice_by_path,
        f"{files[0].path} holds no variants{', nor does any other file' * (len(files) > 1)}. Check the "
        "input.",
    )
    if len(row_slice_by_path) < len(files):
        empty_file_count = len(files) - len(row_slice_by_path)
        descriptions.append(
            {"skipped": f"{empty_file_count:,} of {len(files):,} files, which hold no record"}
        )
    site_indices, merged_site_mask, failed_filter_mask = (
        pl.concat(marker_frames)[name].to_numpy() for name in _MARKER_COLUMNS
    )
    require_passing_record(files[0].path, not failed_filter_mask.all())
    samples = samples.with_columns(sex=pl.Series(sexes.codes).replace(0, None))
    read_summary = _merge_descriptions(descriptions) | {"sex": sexes.format_summary()}
    return BatchListing(
        samples,
        sample_orders,
        variant_buffer,
        VariantKeys.concat(key_chunks),
        site_indices,
        merged_site_mask,
        failed_filter_mask,
        row_slice_by_path,
        splits,
        read_summary,
    )


def _find_sample_order(
    file: GenotypeFile, file_samples: pl.DataFrame, samples: pl.DataFrame
) -> np.ndarray | None:
    """Return the row in `file_samples` of each of `samples` (-1 if absent), or None if they are identical."""
    if file_samples.select("fid", "iid").equals(samples.select("fid", "iid")):
        return None
    return locate_samples(file.path, samples, file_samples)


def _reorder_sex_codes(sex: np.ndarray, sample_order: np.ndarray | None) -> np.ndarray:
    """Reorder `sex` from a file's sample order to the batch's. Samples that the file lacks get 0."""
    return sex if sample_order is None else np.append(sex, 0)[sample_order]


def _prepare_records(
    file: GenotypeFile, records: pl.DataFrame, sample_count: int, first_row: int, keep_filtered: bool
) -> pl.DataFrame:
    """Validate a file's `records`, and add the columns `chrom`, `alts` (the ALT count) and `failed`.

    `first_row` is the number of variants in the preceding files.
    """
    validate_chromosomes(file.path, records["contig"], records["pos"], file.autosome_count)
    validate_not_gvcf(file.path, records["alt"], sample_count)
    records = records.with_columns(
        chrom=normalise_chromosomes(records["contig"], autosome_count=file.autosome_count),
        alts=pl.col("alt").str.count_matches(",").fill_null(0) + 1,
    )
    require(
        first_row + records["alts"].cast(pl.Int64).sum() <= MAX_VARIANTS,
        f"{file.path} takes the cohort past {MAX_VARIANTS:,} variants. Filter them.",
    )
    require(
        (records["alts"] <= _MAX_ALT_ALLELES).all(),
        f"{file.path} has a record with over {_MAX_ALT_ALLELES:,} ALT alleles. Remove it.",
    )
    return records.with_columns(
        failed=pl.col("failed") if "failed" in records.columns and not keep_filtered else False,
    )


def _describe_file(file: GenotypeFile, records: pl.DataFrame, sample_count: int) -> dict[str, str]:
    """Return how `file`'s genotype fields are read, from the first records of its first contig."""
    first_contigs = records["contig"][: 1 + _MAX_SAMPLED_GENOTYPES // (sample_count + 1000)]
    record_count = int((first_contigs.rle_id() == 0).sum())
    return file.inspect_fields(_slice_records(records, 0, record_count))


def _merge_descriptions(descriptions: list[dict[str, str]]) -> dict[str, str]:
    """Merge the files' `descriptions`, joining the distinct values of each key with semicolons."""
    keys = dict.fromkeys(key for description in descriptions for key in description)
    return {
        key: "; ".join(dict.fromkeys(description[key] for description in descriptions if key in description))
        for key in keys
    }


def needs_processes(file: GenotypeFile, variant_count: float, sample_count: int) -> bool:
    """Return whether a pass over files like `file` holds the GIL for longer than processes take to start."""
    return (
        file.holds_gil
        and variant_count * (sample_count + _RECORD_OVERHEAD_GENOTYPES) > _MIN_GENOTYPES_FOR_PROCESSES
    )


def _list_region_records(
    task_spec: tuple[int, tuple[int, GenotypeFile, str | None]],
) -> tuple[int, int, pl.DataFrame]:
    """Return the task's index, its file's index, and the records of its region of that file."""
    task_index, (file_index, file, region) = task_spec
    return task_index, file_index, file.list_records(region)


def _iter_file_listings(executor: Executor, files: list[GenotypeFile]) -> Iterator[pl.DataFrame]:
    """Yield the records of each of `files`. Files that support it are listed in tasks, by region."""
    regions = [
        (file_index, file, region)
        for file_index, file in enumerate(files)
        if file.is_listed_in_tasks
        for region in file.list_regions()
    ]
    region_listings: list[tuple[int, int, pl.DataFrame]] = []
    if regions:
        listed_files = [file for file in files if file.is_listed_in_tasks]
        holds_gil = False
        if len(regions) > 1:
            # The import that follows reuses the processes, so the same threshold applies to both.
            sample_count = len(listed_files[0].read_samples())
            variant_count = sum(file.estimate_variant_count(sample_count) for file in listed_files)
            holds_gil = needs_processes(listed_files[0], variant_count, sample_count)
        with track_task_progress(executor, "Listing variants"):
            logger.info("Listing the variants of %d files in %d tasks", len(listed_files), len(regions))
            task_graph = executor.map_tasks(list(enumerate(regions)), holds_gil)
            region_listings = sorted(task_graph.map(_list_region_records).collect())
    for file_index, file in enumerate(files):
        if file.is_listed_in_tasks:
            yield pl.concat(
                [frame for _, listed_file_index, frame in region_listings if listed_file_index == file_index]
                or [LISTING_SCHEMA.to_frame()]
            )
            region_listings = [listing for listing in region_listings if listing[1] != file_index]
        else:
            yield file.list_records(None)


def _list_alleles(records: pl.DataFrame) -> pl.DataFrame:
    """Return one row per ALT allele of `records`, as `normalise_listing` takes them."""
    frame = records.with_row_index("record")
    if (frame["alts"] > 1).any():
        frame = frame.with_columns(pl.col("alt").fill_null(".").str.split(",")).explode("alt")
    return frame.select(
        *("record", "chrom", "contig", "failed"),
        pos=parse_positions(frame["pos"]),
        id=normalise_variant_ids(frame["id"]),
        ref=normalise_alleles(frame["ref"]),
        alt=normalise_alleles(frame["alt"]),
    )


def _slice_records(listing: pl.DataFrame, start: int, stop: int) -> RecordRange:
    """Return the records from `start` to `stop` of a file's `listing`, as a range that a task can read."""
    records = listing[start:stop]
    next_locator = listing["locator"][stop] if stop < len(listing) else None
    locators = records["locator"].to_numpy()
    alt_counts = records["alts"].cast(pl.UInt16).to_numpy()
    return RecordRange(
        locators, alt_counts, records["contig"][0], records["pos"][0], records["pos"][-1], next_locator
    )


def _infer_ploidy_and_sex(
    infer_sex: SexInference,
    file: GenotypeFile,
    records: pl.DataFrame,
    sample_order: np.ndarray | None,
    sexes: SampleSexes,
) -> None:
    """Infer how `file` codes haploid calls on X, Y and MT, and add the sexes that X implies to `sexes`.

    The ploidy on X determines the sex of the samples that have no reported sex.
    """
    reported_sex = sexes.codes
    if sample_order is not None:
        reported_sex = np.zeros(np.count_nonzero(sample_order >= 0), np.int32)
        reported_sex[sample_order[sample_order >= 0]] = sexes.codes[sample_order >= 0]
    non_autosomal_records = records.select("chrom", "contig", "pos").with_row_index("row")
    non_autosomal_records = non_autosomal_records.filter(
        pl.col("chrom").is_in(["X", "Y", "MT"]), ~is_par_contig(records["contig"], file.autosome_count)
    )
    for chrom in ("X", "Y", "MT"):
        chrom_records = non_autosomal_records.filter(chrom=chrom)
        if chrom == "X":
            non_par_records = chrom_records.filter(
                pl.col("pos").is_between(*get_x_non_par_bounds(file.build, in_every_build=True))
            )
            chrom_records = non_par_records if len(non_par_records) else chrom_records
        if chrom_records.is_empty():
            continue
        record_indices = (
            chrom_records.filter(pl.col("contig") == pl.col("contig").first())["row"].to_numpy().astype(int)
        )
        record_range = _slice_records(records, int(record_indices[0]), int(record_indices[-1]) + 1)
        selected_records = replace(
            record_range,
            locators=record_range.locators[record_indices - record_indices[0]],
            alt_counts=record_range.alt_counts[record_indices - record_indices[0]],
        )
        inferred_sex = infer_sex(file, chrom, selected_records, reported_sex)
        if chrom == "X":
            sexes.add_source(
                sex_sources.SOURCE_X_CALLS, file.path, _reorder_sex_codes(inferred_sex, sample_order)
            )


def _plan_import_splits(
    core_count: int,
    file_index: int,
    file: GenotypeFile,
    records: pl.DataFrame,
    sample_count: int,
    first_row: int,
    allele_map: AlleleMap,
    variant_chroms: pl.Series,
) -> list[ImportSplit]:
    """Partition one file's `records` into import splits of similar size.

    A split never starts inside a position, or inside a group of alleles that `allele_map` merges.

    Args:
        first_row: The row of the file's first variant in the batch's listing.
        variant_chroms: The chromosome of each of the file's normalised variants.
    """
    allele_offsets = np.append(0, records["alts"].to_numpy().cumsum(dtype=np.int64))
    boundaries = np.array([0, len(records)])
    if file.is_splittable:
        genotype_count = len(records) * (sample_count + _RECORD_OVERHEAD_GENOTYPES)
        task_count = min(
            core_count * -(-genotype_count // (core_count * _MAX_GENOTYPES_PER_TASK)),
            -(-genotype_count // _MIN_GENOTYPES_PER_TASK),
        )
        task_count = min(task_count, max(2, len(records) // _MIN_RECORDS_PER_TASK))
        positions = records["pos"].fill_null(0).to_numpy()
        starts_contig = (records["contig"].rle_id().diff() != 0).fill_null(False)
        # An index finds records by position, so a split must start at a position's first record.
        allowed_starts = np.append(
            np.flatnonzero((np.diff(positions, prepend=-1) != 0) | starts_contig.to_numpy()), len(records)
        )
        allowed_starts = allowed_starts[allele_map.can_split[allele_offsets[allowed_starts]]]
        boundaries = allowed_starts[
            np.searchsorted(allowed_starts, np.linspace(0, len(records), task_count + 1))
        ]
        boundaries = np.union1d(
            [0, *boundaries], np.flatnonzero(starts_contig) if file.needs_single_contig_reads else boundaries
        )
    splits = []
    for start, stop in pairwise(boundaries):
        allele_range = int(allele_offsets[start]), int(allele_offsets[stop])
        variant_rows = allele_map.find_variants(*allele_range)
        chrom_runs = (
            variant_chroms[variant_rows]
            .fill_null(UNPLACED_CHROMOSOME)
            .rle()
            .struct.unnest()
            .select("value", "len")
        )
        split_records = _slice_records(records, int(start), int(stop))
        splits.append(
            ImportSplit(
                file_index,
                split_records,
                first_row + variant_rows.start,
                allele_map.select_range(*allele_range),
                chrom_runs.rows(),
            )
        )
    return splits
