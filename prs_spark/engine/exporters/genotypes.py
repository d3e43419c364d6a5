"""Export of a cohort as bed, pgen or bgzipped VCF.

Tasks encode the genotypes, and write those of a bed file directly if they can access it.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.cohort_tables import UNPLACED_CHROMOSOME, CohortTables
from prs_spark.datasets.summary_types import GenotypeExportSummary
from prs_spark.engine.variant_erasure import IS_ERASED
from prs_spark.errors import InputError, require
from prs_spark.formats.files import is_remote
from prs_spark.formats.genotypes import writers
from prs_spark.formats.genotypes.plink import PGEN_RECORDS_PER_BLOCK
from prs_spark.formats.genotypes.vcf import BGZF_EOF_MARKER
from prs_spark.formats.output import open_atomic_writer, validate_output_path
from prs_spark.formats.regions import read_variant_list
from prs_spark.formats.sites import get_chromosome_sort_key
from prs_spark.runtime.executor import TaskGraph
from prs_spark.runtime.progress import track_task_progress
from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.store.checksums import VerifiedProjection
from prs_spark.store.exchange import stream_results
from prs_spark.store.location import supports_arrow_backend
from prs_spark.store.snapshot import batches_to_frame
from prs_spark.store.table_io import ScanSplit, TaskInput

# By extension: the extensions of its companion files, and the seconds and bytes per encoded genotype.
GENOTYPE_EXPORT_FORMATS = {
    ".bed": ((".bim", ".fam"), 0.2e-9, 0.25),
    ".pgen": ((".pvar", ".psam"), 2e-9, 0.1),
    ".vcf.gz": ((), 6e-9, 0.3),
}
_SITE_COLUMNS = ["variant", *writers.SITE_COLUMNS]
_BYTES_PER_SITE = 200
_SEQUENTIAL_MOUNTS = ("/Volumes/", "/dbfs/")  # Databricks supports no random writes there
_SITES_PER_READ = 1 << 19


def list_genotype_output_paths(path: str) -> list[str]:
    """Return `path` and its companion files, or an empty list if it has no genotype file extension."""
    extensions = [extension for extension in GENOTYPE_EXPORT_FORMATS if path.endswith(extension)]
    return [
        path.removesuffix(extension) + suffix
        for extension in extensions
        for suffix in (extension, *GENOTYPE_EXPORT_FORMATS[extension][0])
    ]


def validate_genotype_export(path: str, overwrite: bool) -> list[str]:
    """Return the paths that an export to `path` writes, after checking that each can be written."""
    output_paths = [
        validate_output_path(output_path, overwrite) for output_path in list_genotype_output_paths(path)
    ]
    if not output_paths:
        raise InputError(
            f"{path} is not a genotype file. Give --out one of the extensions "
            f"{', '.join(GENOTYPE_EXPORT_FORMATS)}, or choose one of the cohort's tables with --table."
        )
    return output_paths


def _read_sorted_sites(cohort: CohortDataset, extract: str | None) -> tuple[pl.DataFrame, list[str]]:
    """Return the variants to export and their chromosomes, both in genome order.

    The variants must be sorted here because those of later batches are stored last.
    """
    is_listed = read_variant_list(extract, cohort.meta.autosome_count) if extract else pl.lit(True)
    chrom = pl.col("chrom").fill_null(UNPLACED_CHROMOSOME).cast(pl.Categorical)
    frames = cohort.iter_sorted("variants", ["variant", "chrom", "pos", "id", "par", "excluded"])
    sites = pl.concat(
        frame.filter(is_listed, ~IS_ERASED).select("variant", chrom, "pos", "par") for frame in frames
    )
    require(len(sites), f"{extract} lists no variant of {cohort.label}. Use the cohort's IDs.")
    chromosomes = sorted(sites["chrom"].unique().cast(pl.String), key=get_chromosome_sort_key)
    return sites.with_columns(pl.col("chrom").cast(pl.Enum(chromosomes))).sort(
        "chrom", "pos", "variant"
    ), chromosomes


def _reorder_by_variant_ids(frame: pl.DataFrame, variant_ids: np.ndarray) -> pl.DataFrame:
    """Return the rows of `frame`, one for each of `variant_ids`, in the order of `variant_ids`."""
    return frame.sort("variant")[variant_ids.argsort().argsort()]


@dataclass(frozen=True)
class _GenotypeExporter:
    """Encodes a cohort's genotypes in tasks, one chunk of variants at a time."""

    scanner: ChunkScanner
    variant_ids: np.ndarray  # in the file's order
    seconds_per_genotype: float
    bytes_per_genotype: float

    def iter_site_frames(self) -> Iterator[pl.DataFrame]:
        """Yield the site columns of the variants in file order, a bounded number at a time."""
        for start in range(0, len(self.variant_ids), _SITES_PER_READ):
            variant_ids = self.variant_ids[start : start + _SITES_PER_READ]
            yield _reorder_by_variant_ids(
                self.scanner.cohort.read("variants", _SITE_COLUMNS, {"variant": np.sort(variant_ids)}),
                variant_ids,
            )

    def compute_chunk_boundaries(self) -> np.ndarray:
        """Return each chunk's first variant index, then the variant count. No chunk spans two pgen blocks."""
        extra_bytes_per_variant = (
            int(3 * self.bytes_per_genotype * self.scanner.sample_count) + _BYTES_PER_SITE
        )
        chunk_size = len(
            self.scanner.split_into_chunks(
                self.variant_ids, extra_bytes_per_variant, self.seconds_per_genotype
            )[0]
        )
        variant_count = len(self.variant_ids)
        return np.union1d(
            [*range(0, variant_count, chunk_size), variant_count],
            range(0, variant_count, PGEN_RECORDS_PER_BLOCK),
        )

    def build_task_graph(self, encode: Callable[..., Any], with_sites: bool = False) -> TaskGraph:
        """Return tasks that yield (chunk index, `encode(chunk)`).

        With `with_sites`, `encode` gets the chunk's site columns as a second argument.
        """
        cohort = self.scanner.cohort
        variant_chunks = np.split(self.variant_ids, self.compute_chunk_boundaries()[1:-1])
        projection = cohort.create_projection("variants", _SITE_COLUMNS) if with_sites else None
        scan = cohort.create_scan("variants", projection.scan_columns if projection else [])
        tasks = []
        for task in self.scanner.plan_tasks(list(map(np.sort, variant_chunks)), self.seconds_per_genotype):
            task_chunks = [variant_chunks[chunk_index] for chunk_index, *_ in task.parameters]
            site_splits = (
                [ScanSplit(scan, {"variant": np.sort(np.concatenate(task_chunks))})] if with_sites else []
            )
            tasks.append(
                replace(
                    task,
                    parameters=(task.parameters, task_chunks),
                    random_access_inputs=[*task.random_access_inputs, *site_splits],
                )
            )
        return self.scanner.assign_tasks(tasks).flat_map(
            partial(_encode_chunks, self.scanner.create_chunk_reader(), projection, encode)
        )

    def iter_results(self, encode: Callable[..., Any], with_sites: bool = False) -> Iterator[Any]:
        """Yield the encoded chunks of `build_task_graph` in order, on the driver."""
        return stream_results(self.build_task_graph(encode, with_sites), self.estimate_chunk_bytes())

    def estimate_chunk_bytes(self) -> np.ndarray:
        return np.diff(self.compute_chunk_boundaries()) * (
            self.bytes_per_genotype * self.scanner.sample_count + 10
        )


def _encode_chunks(
    read_chunks: Callable[[TaskInput], Iterator[tuple[int, GenotypeChunk]]],
    projection: VerifiedProjection | None,
    encode: Callable[..., Any],
    task_input: TaskInput,
) -> Iterator[tuple[int, Any]]:
    """Yield the index and encoding of each chunk of a task, with its variants in file order.

    `projection` reads the site columns for `encode`, and is None if that needs only the genotypes.
    """
    scan_parameters, variant_chunks = task_input.parameters
    for (chunk_index, chunk), variant_ids in zip(
        read_chunks(replace(task_input, parameters=scan_parameters)), variant_chunks, strict=True
    ):
        chunk = chunk.reindex_variants(variant_ids.argsort())
        if projection is None:
            yield chunk_index, encode(chunk)
            continue
        batches = projection.verify_checksums(
            task_input.random_access_inputs[1]({"variant": np.sort(variant_ids)})
        )
        schema = pa.schema({name: CohortDataset.layouts["variants"].columns[name] for name in _SITE_COLUMNS})
        yield (
            chunk_index,
            encode(chunk, _reorder_by_variant_ids(batches_to_frame(batches, schema), variant_ids)),
        )


def _can_tasks_write(cohort: CohortTables, path: str, temporary_path: str) -> bool:
    """Return whether tasks can write at offsets in `temporary_path`, which will be renamed to `path`."""
    if (
        is_remote(path)
        or not supports_arrow_backend(cohort.executor, path)
        or os.path.realpath(path).startswith(_SEQUENTIAL_MOUNTS)
    ):
        return False
    return (
        cohort.executor.has_shared_local_disk
        or cohort.executor.map_tasks([temporary_path]).map(os.path.exists).collect()[0]
    )


def _write_at_offset(path: str, offsets: np.ndarray, item: tuple[int, np.ndarray]) -> int:
    """Write a chunk's records at its entry of `offsets` in `path`, and return the number of bytes written."""
    chunk_index, records = item
    with open(path, "r+b") as file:
        with suppress(OSError):  # over NFS, locking prevents two tasks from overwriting a shared page
            fcntl.lockf(file, fcntl.LOCK_EX, records.size, int(offsets[chunk_index]))
        file.seek(offsets[chunk_index])
        return file.write(records.data)


def _write_bed(exporter: _GenotypeExporter, path: str, stream: BinaryIO) -> None:
    """Write a bed file to `stream`: from the tasks if they can access its file, otherwise from the driver."""
    stream.write(writers.BED_MAGIC)
    temporary_path = os.path.abspath(stream.name)
    if not _can_tasks_write(exporter.scanner.cohort, path, temporary_path):
        stream.writelines(records.data for records in exporter.iter_results(writers.encode_bed_records))
        return
    bytes_per_variant = -(-exporter.scanner.sample_count // 4)
    offsets = len(writers.BED_MAGIC) + exporter.compute_chunk_boundaries() * bytes_per_variant
    stream.truncate(int(offsets[-1]))
    task_graph = exporter.build_task_graph(writers.encode_bed_records).map(
        partial(_write_at_offset, temporary_path, offsets)
    )
    written_bytes = sum(task_graph.collect())
    assert written_bytes == offsets[-1] - offsets[0]


def _write_pgen(exporter: _GenotypeExporter, stream: BinaryIO, include_dosages: bool) -> None:
    """Write `stream` sequentially: every chunk's index entries are fetched before any chunk's records."""
    chunk_bytes = exporter.estimate_chunk_bytes()
    chunk_count = len(chunk_bytes)

    def split_index_from_records(item: tuple[int, Any]) -> list[tuple[int, Any]]:
        chunk_index, encoded = item
        return [(chunk_index, encoded[:2]), (chunk_count + chunk_index, encoded[2])]

    encode = partial(writers.encode_pgen_records, include_dosages=include_dosages)
    task_graph = exporter.build_task_graph(encode).flat_map(split_index_from_records)
    results = stream_results(
        task_graph, np.concatenate([9 * np.diff(exporter.compute_chunk_boundaries()), chunk_bytes])
    )
    record_types, record_lengths = map(np.concatenate, zip(*islice(results, chunk_count), strict=True))
    stream.write(writers.build_pgen_header(exporter.scanner.sample_count, record_types, record_lengths))
    stream.writelines(results)


def export_genotypes(
    cohort: CohortDataset, output_paths: list[str], keep: str | None, extract: str | None
) -> GenotypeExportSummary:
    """Write `cohort` to `output_paths`, as listed by `list_genotype_output_paths`, and return a summary.

    `keep` and `extract` are the paths of files that list the samples and the variants to export.
    """
    path = output_paths[0]
    extension = next(extension for extension in GENOTYPE_EXPORT_FORMATS if path.endswith(extension))
    samples = cohort.read_samples(keep)
    sites, chromosomes = _read_sorted_sites(cohort, extract)
    if extension != ".vcf.gz":  # PLINK needs each of its chromosomes, including the PARs, to be contiguous
        sites = sites.sort("chrom", "par", maintain_order=True)
    has_dosages = cohort.meta.dosages
    _, seconds_per_genotype, bytes_per_genotype = GENOTYPE_EXPORT_FORMATS[extension]
    bytes_per_genotype *= 4 if has_dosages and extension != ".bed" else 1
    exporter = _GenotypeExporter(
        ChunkScanner.from_cohort(cohort, samples),
        sites["variant"].to_numpy(),
        seconds_per_genotype,
        bytes_per_genotype,
    )
    with ExitStack() as stack, track_task_progress(cohort.executor, "Exporting"):
        stream, *companion_streams = (
            stack.enter_context(open_atomic_writer(output_path, compress=False))
            for output_path in output_paths
        )
        if extension == ".bed":
            companion_streams[1].write(writers.format_fam_lines(output_paths[2], samples))
            companion_streams[0].writelines(map(writers.format_bim_lines, exporter.iter_site_frames()))
            _write_bed(exporter, path, stream)
        elif extension == ".pgen":
            companion_streams[1].write(writers.format_psam_lines(output_paths[2], samples))
            companion_streams[0].writelines(
                writers.format_pvar_lines(frame, frame_index == 0)
                for frame_index, frame in enumerate(exporter.iter_site_frames())
            )
            _write_pgen(exporter, stream, has_dosages)
        else:
            stream.write(writers.encode_vcf_header(path, samples, chromosomes, cohort.build))
            stream.writelines(
                exporter.iter_results(
                    partial(writers.encode_vcf_records, include_dosages=has_dosages), with_sites=True
                )
            )
            stream.write(BGZF_EOF_MARKER)
        cohort.verify_unchanged()
    dosage_description = "dosages, rounded to hard calls" if extension == ".bed" else "dosages"
    return {
        "samples": len(samples),
        "variants": len(sites),
        "calls": dosage_description if has_dosages else "hard calls",
    }
