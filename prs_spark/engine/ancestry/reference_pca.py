"""LD pruning and PCA of a reference cohort, in passes over its genotypes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.errors import require
from prs_spark.stats import pca
from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.variants.keys import KEY_COLUMNS, VariantKeys

MIN_PCA_VARIANTS = 20
_MAX_CANDIDATE_VARIANTS = 500_000
_PRUNING_WINDOW_SIZE = 1024  # variants that are pruned together
_PRUNE_SECONDS_PER_GENOTYPE = 20e-9
_GENOTYPES_PER_CHUNK = 1 << 27


@dataclass(frozen=True)
class PrincipalComponents:
    sites: pl.DataFrame  # `variant` and KEY_COLUMNS, with `sd`
    loadings: np.ndarray  # (variants, PCs), each column with unit norm
    variances: np.ndarray


def _select_candidate_variants(reference: CohortDataset, extract: str | None) -> pl.DataFrame:
    """Return the biallelic autosomal SNPs outside long-range LD regions, in genome order.

    Rare variants are excluded, and more than `_MAX_CANDIDATE_VARIANTS` are thinned evenly.
    """
    allele_pair = pl.concat_str("effect_allele", "other_allele")
    is_candidate = (
        pl.col("chrom").str.contains(r"^\d+$")
        & allele_pair.str.contains("^[ACGT]{2}$")
        & pl.col("site").is_unique()
        & ((pl.col("frequency") - 0.5).abs() < 0.5 - pca.MIN_MAF / 4)
        & pl.col("pos").is_not_null()
        & (pl.col("batch") == 0)
    )
    columns = ["variant", *KEY_COLUMNS, "site", "batch"]
    usable_ids = reference.select_usable_variants(extract)
    frames = reference.iter_sorted("variants", columns)
    sites = pl.concat(
        frame.filter(is_candidate, np.isin(frame["variant"], usable_ids, kind="table")) for frame in frames
    )
    is_in_long_range_ld = pl.any_horizontal(
        (pl.col("chrom") == chrom) & pl.col("pos").is_between(start * 10**6, stop * 10**6)
        for chrom, start, stop in pca.LONG_RANGE_LD_REGIONS
    )
    sites = (
        sites.filter(~is_in_long_range_ld)
        .sort(pl.col("chrom").cast(pl.Int64), "pos", "variant")
        .drop("site", "batch")
    )
    return sites.gather_every(max(1, -(-len(sites) // _MAX_CANDIDATE_VARIANTS)))


def _sum_chunk_products(
    vectors: np.ndarray, indexed_chunks: Iterable[tuple[int, GenotypeChunk]]
) -> Iterator[np.ndarray | int]:
    """Yield the sum over a task's chunks of their Gram matrix times `vectors` (samples, vectors)."""
    yield sum(pca.multiply_by_gram(chunk, vectors) for _, chunk in indexed_chunks)


def compute_principal_components(
    reference: CohortDataset, samples: pl.DataFrame, pc_count: int, extract: str | None
) -> PrincipalComponents:
    """Prune the variants of `reference` for LD in `samples`, and compute their top `pc_count` PCs."""
    scanner = ChunkScanner.from_cohort(reference, samples)
    sites = _select_candidate_variants(reference, extract)
    windows = [frame.sort("variant") for frame in sites.iter_slices(_PRUNING_WINDOW_SIZE)]
    loci = [VariantKeys.from_frame(window).locus for window in windows]
    mask_by_window = dict[int, np.ndarray]()
    if windows:
        task_graph = scanner.scan_chunks(
            [window["variant"].to_numpy() for window in windows], _PRUNE_SECONDS_PER_GENOTYPE
        )
        mask_by_window |= dict(
            task_graph.map(lambda item: (item[0], pca.prune_variants(item[1], loci[item[0]]))).collect()
        )
    sites = pl.concat(
        [
            sites.clear(),
            *(
                windows[window_index].filter(retained_mask)
                for window_index, retained_mask in mask_by_window.items()
            ),
        ]
    )
    require(
        len(sites) >= max(MIN_PCA_VARIANTS, pc_count),
        f"{reference.label} has only {len(sites)} common autosomal SNPs in weak LD. "
        "Give a genome-wide reference, and check --extract.",
    )
    sites = sites.sort("variant")
    variant_ids = sites["variant"].to_numpy()
    variant_chunks = np.array_split(variant_ids, 1 + len(variant_ids) * len(samples) // _GENOTYPES_PER_CHUNK)

    def multiply_by_gram(vectors: np.ndarray) -> np.ndarray:
        return np.asarray(
            sum(
                scanner.scan_chunks(variant_chunks)
                .map_partitions(partial(_sum_chunk_products, vectors))
                .collect()
            )
        )

    vectors = pca.compute_top_eigenvectors(multiply_by_gram, len(samples), pc_count).astype(np.float32)
    chunk_results = scanner.map_chunks(variant_ids, partial(pca.compute_loadings, vectors), pc_count + 2)
    mean, sd, *loadings = np.concatenate([result for _, result in chunk_results]).T
    loading_norms = np.linalg.norm(loadings, axis=1)
    return PrincipalComponents(
        sites.with_columns(frequency=mean / 2, sd=sd),
        np.transpose(loadings) / loading_norms,
        loading_norms**2 / len(samples),
    )
