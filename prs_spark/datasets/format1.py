"""Conversion of a format 1 manifest to the current structure, when its dataset is opened.

Format 1 recorded no row counts, and kept in `summary` some values that now belong to `details`. The stored
manifest is never rewritten. Genotype rows of format 1 are decoded by `windows.py`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import numpy as np
import polars as pl

from prs_spark.datasets.ld_fragments import count_block_fragments
from prs_spark.stats.expected_accuracy import FitStatistics
from prs_spark.store.manifest import DatasetManifest
from prs_spark.store.snapshot import DatasetSnapshot

type RawMetadata = dict[str, Any]
type GroupRowCounts = dict[int, int]
type RowCounters = dict[str, Callable[[], GroupRowCounts]]  # by table

_GWAS_COMMAND_DIALECT = "prs-spark gwas"


def convert_manifest(dataset: DatasetSnapshot) -> DatasetManifest:
    """Return the manifest of `dataset` with the `details` and `rows` of the current format.

    `format_version` keeps its stored value. A manifest that needs no conversion is returned unchanged.
    """
    manifest = dataset.stored_manifest
    if manifest.rows is not None:
        return manifest
    metadata, row_counters = _CONVERTERS[manifest.kind](dataset)
    return replace(manifest, details=metadata, rows=_LazyRowCounts(manifest, row_counters))


def convert_fit_summary(summary: dict[str, Any]) -> FitStatistics:
    """Return the `FitStatistics` that format 1 recorded only in the `summary` of `fit`."""
    studies = [study for study in summary.get("ancestries", {"": summary}).values() if "gwas" in study]
    estimates = summary.get("ldpred2_auto") or summary.get("chosen", {})
    has_estimates = "gwas" in summary and estimates.keys() >= {"h2", "p", "alpha"}
    return FitStatistics(
        n=summary.get("gwas", {}).get("n"),
        h2=estimates["h2"] if has_estimates else None,
        causal=estimates["p"] * summary["variants"] if has_estimates else None,
        regressions=[(study["ldsc"]["h2"], study["ldsc"]["h2_se"]) for study in studies],
        samples_known=all(study["gwas"]["dialect"] == _GWAS_COMMAND_DIALECT for study in studies),
        converged=summary["converged"],
        problems=summary.get("problems", []),
    )


class _LazyRowCounts(Mapping[str, list[list[int]]]):
    """`DatasetManifest.rows`, derived on first access because some counters must read another table."""

    def __init__(self, manifest: DatasetManifest, row_counters: RowCounters) -> None:
        self._active_partitions = manifest.live
        self._counters = {
            table: cache(counter)
            for table, counter in row_counters.items()
            if table in self._active_partitions
        }

    def __getitem__(self, table: str) -> list[list[int]]:
        """Return a [write ID, group, row count] entry for each group of `table`, such as a shard."""
        row_counts = self._counters[table]()
        # All writes of a format 1 table are retained or replaced together, so the first ID represents all.
        write_id = self._active_partitions[table]["part"][0]
        return [[write_id, group, row_count] for group, row_count in row_counts.items()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._counters)

    def __len__(self) -> int:
        return len(self._counters)


def _create_ungrouped_counters(**row_counts: int) -> RowCounters:
    """Return counters that report the known `row_counts` of tables, each as the single group 0."""
    return {table: partial(dict, {0: row_count}) for table, row_count in row_counts.items()}


def _convert_cohort(dataset: DatasetSnapshot) -> tuple[RawMetadata, RowCounters]:
    """Return the current metadata and the per-table row counters of a format 1 cohort."""
    stored_metadata = dataset.manifest.details
    shards = [
        {
            "shard": shard["shard"],
            "samples": shard["samples"],
            "batches": [shard["batch"]],
            "format_version": 1,
        }
        for shard in stored_metadata["shards"]
    ]
    has_dosages = dataset.manifest.summary["calls"] == "dosages"
    metadata = stored_metadata | {"shards": shards, "dosages": has_dosages, "has_reference_calls": False}
    row_counters = _create_ungrouped_counters(
        samples=sum(shard["samples"] for shard in shards), variants=stored_metadata["variants"]
    )
    return metadata, row_counters | {"genotypes": partial(_count_genotype_rows, dataset, stored_metadata)}


def _count_genotype_rows(dataset: DatasetSnapshot, stored_metadata: RawMetadata) -> GroupRowCounts:
    """Return the expected number of format 1 genotype rows in each shard.

    A shard has one row per variant that the cohort had when its batch was imported, except for the variants
    that the `gaps` table lists as not stored for that batch.
    """
    batch_count = len(stored_metadata["batches"])
    variant_counts = np.array([stored_metadata["variants"]])
    if batch_count > 1:
        first_batches = dataset.read("variants", ["batch"])["batch"].to_numpy()
        variant_counts = np.bincount(first_batches, minlength=batch_count).cumsum()
    gap_batches = dataset.read("gaps").filter(~pl.col("stored"))["batch"].to_numpy()
    row_counts = variant_counts - np.bincount(gap_batches, minlength=batch_count)
    return {shard["shard"]: int(row_counts[shard["batch"]]) for shard in stored_metadata["shards"]}


def _convert_sumstats(dataset: DatasetSnapshot) -> tuple[RawMetadata, RowCounters]:
    """Return the current metadata and the per-table row counters of format 1 summary statistics."""
    manifest = dataset.manifest
    traits = [
        _convert_trait(trait, trait.get("summary", manifest.summary)) for trait in manifest.details["traits"]
    ]
    trait_row_counts = {
        "variants": [trait["rows"] for trait in traits],
        "rejected": [sum(trait["rejected"].values()) for trait in traits],
        "seen": [trait["samples"] or 0 for trait in traits],
    }

    def count_rows(table: str) -> GroupRowCounts:
        return dict(zip(manifest.live[table].get("trait_index", [0]), trait_row_counts[table], strict=True))

    return {"traits": traits}, {table: partial(count_rows, table) for table in trait_row_counts}


def _convert_trait(trait: RawMetadata, summary: dict[str, Any]) -> RawMetadata:
    """Return the `TraitMetadata` fields of a format 1 `trait`, some of which were only in its `summary`."""
    return {
        "name": trait["name"],
        **trait["details"],
        **{key: summary[key] for key in ("dialect", "effect_allele", "n", "rejected", "notes")},
        "problems": [],
        "samples": summary.get("samples"),
        "summary": summary,
    }


def _convert_ld_panel(dataset: DatasetSnapshot) -> tuple[RawMetadata, RowCounters]:
    """Return the current metadata and the per-table row counters of a format 1 LD panel."""

    def count_block_rows() -> GroupRowCounts:
        block_sizes = np.bincount(dataset.read("variants", ["block"])["block"].to_numpy())
        return {0: sum(map(count_block_fragments, block_sizes.tolist()))}

    metadata = dataset.manifest.details
    return metadata, _create_ungrouped_counters(variants=metadata["variants"]) | {"blocks": count_block_rows}


def _convert_weights(dataset: DatasetSnapshot) -> tuple[RawMetadata, RowCounters]:
    """Return the current metadata and the per-table row counters of format 1 weights."""
    metadata, summary = dataset.manifest.details, dataset.manifest.summary
    if metadata.get("figures"):
        metadata = metadata | {"fit": asdict(convert_fit_summary(summary))}
    return metadata, _create_ungrouped_counters(
        weights=sum(matrix["rows"] for matrix in metadata["sources"]),
        models=summary.get("candidates", summary["models"]),
    )


def _convert_scores(dataset: DatasetSnapshot) -> tuple[RawMetadata, RowCounters]:
    """Return the current metadata and the per-table row counters of format 1 scores."""
    summary = dataset.manifest.summary
    metadata = dataset.manifest.details | {"samples": summary["samples"], "problems": summary["problems"]}
    return metadata, _create_ungrouped_counters(scores=metadata["samples"] * len(metadata["models"]))


def _convert_ancestry(dataset: DatasetSnapshot) -> tuple[RawMetadata, RowCounters]:
    """Return the current metadata and the per-table row counters of a format 1 ancestry dataset."""
    summary = dataset.manifest.summary
    return dataset.manifest.details, _create_ungrouped_counters(
        samples=summary["samples"],
        reference=sum(summary["reference"].values()),
        loadings=summary["pruned_variants"],
    )


_CONVERTERS = {
    "cohort": _convert_cohort,
    "sumstats": _convert_sumstats,
    "ld": _convert_ld_panel,
    "weights": _convert_weights,
    "scores": _convert_scores,
    "ancestry": _convert_ancestry,
}
