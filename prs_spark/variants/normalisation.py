"""The canonical form of a variant: trimmed, left-aligned, and decomposed into SNPs and at most one indel."""

from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

# Returns the reference bases of a chromosome from a 1-based start to an exclusive stop, or fewer at its end.
FetchBases = Callable[[str, int, int], str]
Allele = tuple[int, str, str]  # position, REF and ALT

_BASES_PATTERN = "^[ACGTN]+$"
_FETCH_LENGTH = 64
# Longer alleles, and complex ones with more mismatches, are structural variants and are not decomposed.
_MAX_DECOMPOSED_LENGTH = 64
_MAX_COMPLEX_MISMATCHES = 4
_ALLELE_SCHEMA = pl.Schema({"row": pl.UInt32, "pos": pl.Int64, "ref": pl.String, "alt": pl.String})


def _count_shared_prefix(first: str, second: str) -> int:
    """Return the index of the first mismatch between two strings, or the length of `first` without one."""
    mismatch_indices = (
        index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right
    )
    return next(mismatch_indices, len(first))


def trim_alleles(ref: str, alt: str) -> tuple[str, str, int]:
    """Return the shortest spelling of an allele pair, and the number of bases that its position advances."""
    if not set(ref + alt) <= set("ACGTN"):
        return ref, alt, 0
    removable_length = min(len(ref), len(alt)) - 1
    suffix_length = min(_count_shared_prefix(ref[::-1], alt[::-1]), removable_length)
    prefix_length = min(_count_shared_prefix(ref, alt), removable_length - suffix_length)
    return (
        ref[prefix_length : len(ref) - suffix_length],
        alt[prefix_length : len(alt) - suffix_length],
        prefix_length,
    )


def left_align_allele(chrom: str, allele: Allele, fetch_bases: FetchBases | None) -> Allele:
    """Trim `allele`, and shift an indel to the start of its repeat if there is a reference.

    The result is the same whichever of the two alleles is REF. An indel of which neither allele is in the
    reference is only trimmed.
    """
    pos, ref, alt = allele
    ref, alt, offset = trim_alleles(ref, alt)
    pos += offset
    if fetch_bases is None or len(ref) == len(alt) or ref[-1] != alt[-1]:
        return pos, ref, alt
    if not fetch_bases(chrom, pos, pos + max(len(ref), len(alt))).startswith((ref, alt)):
        return pos, ref, alt
    upstream = ""
    while ref[-1] == alt[-1] and pos > 1:
        upstream = upstream or fetch_bases(chrom, max(1, pos - _FETCH_LENGTH), pos)
        upstream, base = upstream[:-1], upstream[-1]
        if base not in "ACGT":
            break
        pos, ref, alt = pos - 1, base + ref[:-1], base + alt[:-1]
    return pos, ref, alt


def decompose_allele(allele: Allele) -> list[Allele]:
    """Return the SNPs, and the indel if any, that make up a trimmed MNP or complex allele.

    A complex allele is aligned with one gap, at the leftmost offset that leaves the fewest mismatches. The
    list is empty for a SNP, a pure indel or a structural variant.
    """
    pos, ref, alt = allele
    aligned_length = min(len(ref), len(alt))
    gap_length = abs(len(ref) - len(alt))
    is_simple = aligned_length == 1 and (not gap_length or ref[0] == alt[0] or ref[-1] == alt[-1])
    if is_simple or aligned_length + gap_length > _MAX_DECOMPOSED_LENGTH or "N" in ref + alt:
        return []
    if not gap_length:
        return list(_find_mismatches(allele, aligned_length))

    def count_mismatches(offset: int) -> int:
        return len(list(_find_mismatches(allele, offset)))

    gap_offset = min(range(1, aligned_length + 1), key=count_mismatches)
    snps = list(_find_mismatches(allele, gap_offset))
    if len(snps) > _MAX_COMPLEX_MISMATCHES:
        return []
    anchor = ref[gap_offset - 1]
    gap_bases = max(ref, alt, key=len)[gap_offset : gap_offset + gap_length]
    indel = (anchor + gap_bases, anchor) if len(ref) > len(alt) else (anchor, anchor + gap_bases)
    return [*snps, (pos + gap_offset - 1, *indel)]


def _find_mismatches(allele: Allele, gap_offset: int) -> Iterator[Allele]:
    """Yield the SNPs of an alignment whose gap follows the first `gap_offset` bases."""
    pos, ref, alt = allele
    aligned_length = min(len(ref), len(alt))
    for offset in range(aligned_length):
        ref_index = offset if offset < gap_offset else offset + len(ref) - aligned_length
        alt_index = offset if offset < gap_offset else offset + len(alt) - aligned_length
        if ref[ref_index] != alt[alt_index]:
            yield pos + ref_index, ref[ref_index], alt[alt_index]


def _select_sequence_alleles(variants: pl.DataFrame, condition: pl.Expr) -> pl.DataFrame:
    """Return `row chrom pos ref alt` of the positioned, non-symbolic `variants` that meet `condition`."""
    candidates = variants.select("chrom", "pos", "ref", "alt").with_row_index("row").filter(condition)
    return candidates.drop_nulls().filter(
        pl.all_horizontal(pl.col("ref", "alt").str.contains(_BASES_PATTERN))
    )


def find_realignments(variants: pl.DataFrame, fetch_bases: FetchBases | None) -> pl.DataFrame:
    """Return `row pos ref alt` for each of `variants` that trimming or left-alignment changes.

    An indel can shift left only if its alleles end in the same base. So the reference is never read for a
    file that is already normalised.
    """
    allele_lengths = pl.col("ref", "alt").str.len_bytes()
    is_candidate = pl.min_horizontal(allele_lengths) > 1
    if fetch_bases:
        is_candidate |= (pl.max_horizontal(allele_lengths) > 1) & (
            pl.col("ref").str.tail(1) == pl.col("alt").str.tail(1)
        )
    realignments = []
    for row, chrom, pos, ref, alt in _select_sequence_alleles(variants, is_candidate).iter_rows():
        aligned = left_align_allele(chrom, (pos, ref, alt), fetch_bases)
        if aligned != (pos, ref, alt):
            realignments.append((row, *aligned))
    return pl.DataFrame(realignments, _ALLELE_SCHEMA, orient="row")


def left_align_variants(variants: pl.DataFrame, fetch_bases: FetchBases | None) -> pl.DataFrame:
    """Trim and left-align the columns `pos ref alt` of `variants`, which also has `chrom`."""
    realignments = find_realignments(variants, fetch_bases)
    if realignments.is_empty():
        return variants
    return variants.with_columns(
        variants[name].clone().scatter(realignments["row"], realignments[name].cast(variants[name].dtype))
        for name in ("pos", "ref", "alt")
    )


def left_align_sites(sites: pl.DataFrame, fetch_bases: FetchBases | None) -> pl.DataFrame:
    """Apply `left_align_variants` to a frame with `effect_allele` and `other_allele`."""
    aligned = left_align_variants(sites.rename({"other_allele": "ref", "effect_allele": "alt"}), fetch_bases)
    return aligned.rename({"ref": "other_allele", "alt": "effect_allele"})


def find_components(variants: pl.DataFrame, fetch_bases: FetchBases | None) -> pl.DataFrame:
    """Return `row pos ref alt` for each SNP and indel within the MNPs and complex alleles of `variants`."""
    allele_lengths = pl.col("ref", "alt").str.len_bytes()
    is_candidate = (pl.max_horizontal(allele_lengths) > 1) & (
        pl.col("ref").str.head(1) != pl.col("alt").str.head(1)
    )
    components = [
        (row, *left_align_allele(chrom, component, fetch_bases))
        for row, chrom, pos, ref, alt in _select_sequence_alleles(variants, is_candidate).iter_rows()
        for component in decompose_allele((pos, ref, alt))
    ]
    return pl.DataFrame(components, _ALLELE_SCHEMA, orient="row")


def normalise_variants(
    variants: pl.DataFrame, fetch_bases: FetchBases | None, is_decomposable: np.ndarray | None = None
) -> pl.DataFrame:
    """Return `variants` in canonical form, each followed by the components that it decomposes into.

    An MNP also remains as a row, since a weight may name the whole haplotype.

    Args:
        variants: One ALT allele per row, as `chrom pos id ref alt`. Components copy all other columns.
        fetch_bases: The reference genome. Without it, indels are trimmed but not shifted.
        is_decomposable: Flags the rows that may yield components. Default: all.

    Returns:
        The input columns, `source` (the input row) and `is_component`. A component has no ID.
    """
    variants = left_align_variants(variants, fetch_bases).with_row_index("source")
    variants = variants.with_columns(is_component=False)
    components = find_components(variants, fetch_bases)
    if is_decomposable is not None:
        components = components.filter(is_decomposable[components["row"].to_numpy()])
    if components.is_empty():
        return variants
    component_rows = variants[components["row"]].with_columns(
        components["pos"].cast(variants["pos"].dtype),
        components["ref"],
        components["alt"],
        id=pl.lit(None, pl.String),
        is_component=True,
    )
    return pl.concat([variants, component_rows]).sort("source", maintain_order=True)
