"""Finding the stored and the reference-implied variants of a sequenced cohort that given sites may match."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from prs_spark.datasets.base import SITE_COLUMNS
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.orientation import require_fasta_path
from prs_spark.errors import require
from prs_spark.formats.fasta import ReferenceCheck, get_bases, read_contigs
from prs_spark.kernels.match_candidates import SWAPPED
from prs_spark.prefetch import prefetch
from prs_spark.spill import FrameSpillBuffer
from prs_spark.variants.intervals import decode_locus, encode_locus
from prs_spark.variants.keys import VariantKeys
from prs_spark.variants.normalisation import left_align_sites, trim_alleles

# Frames of normalised sites, each with its declared genome build.
RequestedSites = Iterable[tuple[pl.DataFrame, str | None]]

VARIANT_COLUMNS = ["variant", *SITE_COLUMNS, "site", "par", "batch", "frequency", "info", "excluded"]
_ALLELE_COLUMNS = ["effect_allele", "other_allele"]
_MAX_VALIDATED_SITES = 20_000
_MIN_COMMON_FREQUENCY = 0.05
_MAX_PENDING_ROWS = 1 << 22


class _SiteSearch:
    """Flags in `matched_mask` the stored variants that sites may match, and collects the unmatched sites."""

    def __init__(self, cohort: CohortDataset) -> None:
        variants = cohort.read_variants()
        self._variant_index = index = variants.index
        self._may_have_opposite_indel = np.isin(variants.first_batch, cohort.meta.sequenced) & bool(
            cohort.fasta_path
        )
        self.matched_mask = np.zeros(len(index.keys), bool)
        self._absent_snp_loci = [pl.Series("locus", [], pl.Int64)]
        self._absent_non_snps = [
            pl.DataFrame(schema={"locus": pl.Int64} | dict.fromkeys(_ALLELE_COLUMNS, pl.String))
        ]

    def _mark_matches(self, query_values: np.ndarray, sorted_column: tuple[np.ndarray, np.ndarray]) -> None:
        """Flag the first stored variant that has each nonzero value of `query_values`.

        `sorted_column` is the sort order of the stored IDs or loci, and their sorted values.
        """
        sort_order, sorted_values = sorted_column
        query_values = np.sort(query_values[query_values != 0])
        indices = sorted_values.searchsorted(query_values).clip(max=len(sorted_values) - 1)
        self.matched_mask[sort_order[indices[sorted_values[indices] == query_values]]] = True

    def build_keys(self, frame: pl.DataFrame) -> VariantKeys:
        """Return the variant keys of the sites in `frame`, without IDs if the cohort has none."""
        ids = pl.col("id") if self._variant_index.has_ids else pl.lit(None, pl.String)
        return VariantKeys.from_frame(frame.with_columns(frequency=None, id=ids))

    def add_sites(self, frame: pl.DataFrame, keys: VariantKeys, build: str | None) -> None:
        """Flag the stored variants that the sites in `frame` may match, and record the absent sites.

        If `build` differs from the cohort's, the sites are matched only by ID.
        """
        index = self._variant_index
        if index.has_ids:
            self._mark_matches(keys.id_hash, index.sorted_by_id)
        if build and index.build and build != index.build:
            return
        best_candidates, match_flags, has_locus_match = index.find_candidates(
            keys, np.ones(len(keys), bool), by_id=False
        )
        self.matched_mask[best_candidates[best_candidates >= 0]] = True
        self._mark_matches(keys.locus[has_locus_match & (best_candidates < 0)], index.sorted_by_locus)
        # Whether an insertion or its deletion is meant must not depend on which of them some sample has. So
        # both are offered to the matcher, unless the cohort's frequency shows that the stored one is
        # common.
        frequency = index.keys.frequency[best_candidates]
        is_unambiguous = np.where(
            match_flags & SWAPPED, frequency >= _MIN_COMMON_FREQUENCY, ~np.isnan(frequency)
        )
        needs_opposite_indel = ~keys.is_snp & self._may_have_opposite_indel[best_candidates] & ~is_unambiguous
        absent_rows = frame.filter((best_candidates < 0) | needs_opposite_indel).select(
            encode_locus(pl.col("chrom"), pl.col("pos")).alias("locus"), *_ALLELE_COLUMNS
        )
        absent_rows = absent_rows.drop_nulls(["locus", "effect_allele"])
        is_snp = pl.max_horizontal(pl.col(_ALLELE_COLUMNS).str.len_bytes()) == 1
        self._absent_snp_loci.append(absent_rows.filter(is_snp)["locus"])
        self._absent_non_snps.append(
            absent_rows.filter(~is_snp, pl.all_horizontal(pl.col(_ALLELE_COLUMNS).str.contains("^[ACGT]+$")))
        )
        if sum(map(len, self._absent_snp_loci[1:])) > _MAX_PENDING_ROWS:
            self._absent_snp_loci = [pl.concat(self._absent_snp_loci).unique()]
            self._absent_non_snps = [pl.concat(self._absent_non_snps).unique()]

    def flag_required_variants(self) -> np.ndarray:
        """Return a mask of the matched variants, and of all that share an ID, a locus or a site with one."""
        keys = self._variant_index.keys
        is_required = self.matched_mask.copy()
        is_required[0] = True  # a variant index must not be empty
        for values in (keys.id_hash, keys.locus, self._variant_index.site_ids + 1):
            is_required |= (
                pl.Series(values).is_in(pl.Series(values[is_required & (values != 0)]).implode()).to_numpy()
            )
        return is_required

    def get_absent_sites_by_chrom(self) -> dict[str, pl.DataFrame]:
        """Return the absent sites by chromosome: `pos`, and the trimmed alleles, which are null for a SNP."""
        non_snps = pl.concat(self._absent_non_snps).unique()
        is_padded = pl.min_horizontal(pl.col(_ALLELE_COLUMNS).str.len_bytes()) > 1
        trimmed_rows: list[tuple[int, str | None, str | None]] = []
        for locus, *alleles in non_snps.filter(is_padded).iter_rows():
            first_allele, second_allele, position_shift = trim_alleles(*alleles)
            is_snp = len(first_allele + second_allele) == 2
            trimmed_rows.append(
                (locus + position_shift, None, None)
                if is_snp
                else (locus + position_shift, first_allele, second_allele)
            )
        trimmed_sites = pl.concat(
            [non_snps.filter(~is_padded), pl.DataFrame(trimmed_rows, non_snps.schema, orient="row")]
        )
        snp_loci = pl.concat(
            [*self._absent_snp_loci, trimmed_sites.filter(pl.col("effect_allele").is_null())["locus"]]
        ).unique()
        sites = pl.concat([trimmed_sites.drop_nulls(), snp_loci.to_frame()], how="diagonal").select(
            *_ALLELE_COLUMNS, **decode_locus(pl.col("locus"))
        )
        return {
            str(chrom): chrom_sites
            for (chrom,), chrom_sites in sites.partition_by("chrom", as_dict=True, include_key=False).items()
        }


def _build_implied_variants(bases: bytearray, absent_sites: pl.DataFrame) -> pl.DataFrame:
    """Build a variant for each of `absent_sites`, with its REF allele from the chromosome's `bases`.

    A SNP's ALT allele stays null, so that it matches every model's allele. Within a repeat, either allele of
    an indel may be REF. Both variants are then built, and matching chooses between them as between any
    insertion and its deletion.
    """
    snp_positions = absent_sites.filter(pl.col("effect_allele").is_null())["pos"]
    base_by_code = {ord(base): base for base in "ACGT"}
    ref_alleles = pl.Series(get_bases(bases, snp_positions.to_numpy())).replace_strict(
        base_by_code, default=None, return_dtype=pl.String
    )
    snps = pl.DataFrame({"pos": snp_positions, "other_allele": ref_alleles}).drop_nulls()
    indels = {
        (start, alt, ref)
        for start, first_allele, second_allele in absent_sites.drop_nulls()
        .select("pos", *_ALLELE_COLUMNS)
        .iter_rows()
        for alt, ref in ((first_allele, second_allele), (second_allele, first_allele))
        if bases.startswith(ref.encode(), start - 1)
    }
    schema = {"pos": pl.Int32} | dict.fromkeys(_ALLELE_COLUMNS, pl.String)
    return pl.concat([pl.DataFrame(list(indels), schema, orient="row"), snps], how="diagonal")


def _assign_variant_ids(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Sort each chromosome's frame by position, and assign consecutive variant IDs and new site IDs.

    The cohort's variant ID moves to the column `stored`. An implied allele joins the site of the stored
    alleles with the same position, REF and type.
    """
    variant_count = 0
    for frame in frames:
        frame = frame.sort("pos", "variant", *_ALLELE_COLUMNS, nulls_last=True).rename({"variant": "stored"})
        frame = frame.with_columns(
            pl.col("par").fill_null(False), variant=pl.int_range(variant_count, variant_count + len(frame))
        )
        ref_length, alt_length = (pl.col(name).str.len_bytes() for name in ("other_allele", "effect_allele"))
        frame = frame.with_columns(is_substitution=ref_length == alt_length.fill_null(1))
        site_key = ["pos", "other_allele", "is_substitution"]
        stored_sites = frame.drop_nulls(["site", "effect_allele"]).unique(site_key, keep="first")
        frame = frame.join(
            stored_sites.select(*site_key, stored_site="site"), site_key, "left", maintain_order="left"
        )
        frame = frame.with_columns(site=pl.coalesce("site", "stored_site")).drop("is_substitution")
        site_id = (
            pl.when(pl.col("site").is_null()).then("variant").otherwise(pl.col("variant").min().over("site"))
        )
        yield frame.with_columns(site=site_id).drop("stored_site")
        variant_count += len(frame)


def find_required_variants(cohort: CohortDataset, requested_sites: RequestedSites) -> FrameSpillBuffer:
    """Return the rows of a `variants` table with every variant that `requested_sites` may match.

    The column `stored` has each variant's ID in `cohort`, and is null for one that the reference implies.
    """
    search = _SiteSearch(cohort)
    aligned_frames = (
        (left_align_sites(frame, cohort.reference_genome), build) for frame, build in requested_sites
    )
    for frame, keys, build in prefetch(
        (frame, search.build_keys(frame), build) for frame, build in aligned_frames
    ):
        search.add_sites(frame, keys, build)
    is_required = search.flag_required_variants()
    absent_by_chrom = search.get_absent_sites_by_chrom()
    del search
    required_frames = []
    validation_frames = []
    for frame in cohort.iter_variant_frames(VARIANT_COLUMNS):
        required_frames.append(frame.filter(is_required[frame["variant"].to_numpy()]))
        # Only sequenced batches report which allele is REF.
        sequenced_variants = frame.filter(pl.col("batch").is_in(cohort.meta.sequenced))
        validation_frames.append(
            sequenced_variants.gather_every(1 + len(is_required) // _MAX_VALIDATED_SITES)
        )
    stored_by_chrom = {
        chrom: frame
        for (chrom,), frame in pl.concat(required_frames).partition_by("chrom", as_dict=True).items()
    }
    empty_frame = required_frames[0].clear()
    del required_frames

    def iter_chromosome_frames() -> Iterator[pl.DataFrame]:
        if absent_by_chrom:
            fasta_path = _require_fasta_path(cohort, absent_by_chrom)
            reference_check = ReferenceCheck(fasta_path, cohort.label, pl.concat(validation_frames))
            for chrom, bases in prefetch(read_contigs(fasta_path, cohort.meta.autosome_count)):
                reference_check.compare_contig(chrom, bases)
                if chrom in absent_by_chrom:
                    implied_variants = _build_implied_variants(
                        bases, absent_by_chrom.pop(chrom)
                    ).with_columns(chrom=pl.lit(chrom))
                    stored_variants = stored_by_chrom.pop(chrom, empty_frame)
                    implied_variants = implied_variants.join(
                        stored_variants, ["pos", *_ALLELE_COLUMNS], "anti"
                    )
                    yield pl.concat([stored_variants, implied_variants], how="diagonal")
            reference_check.validate_totals()
        yield from stored_by_chrom.values()

    variant_buffer = FrameSpillBuffer()
    for frame in _assign_variant_ids(prefetch(iter_chromosome_frames())):
        variant_buffer.append(frame)
    return variant_buffer


def _require_fasta_path(cohort: CohortDataset, absent_by_chrom: dict[str, pl.DataFrame]) -> str:
    """Return the cohort's FASTA path. If it has none, raise an error that cites an absent site."""
    chrom, sites = next(iter(absent_by_chrom.items()))
    require(
        cohort.fasta_path,
        f"{cohort.label} has no record of {sum(map(len, absent_by_chrom.values())):,} of the variants, such "
        f"as that at {chrom}:{sites['pos'][0]}. Its samples have the reference allele there, which only a "
        "FASTA identifies. Add --fasta.",
    )
    return require_fasta_path(cohort)
