"""KING-robust kinship (Manichaikul et al. 2010) on bit planes, with a sequential screen.

Bit planes are uint64 arrays of the shape (samples, stages, 2, 32). A stage holds 2,048 variants, in random
order. The first plane flags homozygous calls. The second flags carriers of the counted allele, which
distinguishes the two homozygotes, and a heterozygous call from a missing one.
"""

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE
from prs_spark.kernels.simd import count_bits, count_vector_bits, load_words

WORDS_PER_STAGE = 32  # in each plane
VARIANTS_PER_STAGE = 64 * WORDS_PER_STAGE
PAIR_COUNT_NAMES = ("hethet", "ibs0", "het1_hom2", "het2_hom1", "variants")

# The screen rejects a pair once its estimate is this many standard errors below the threshold. Over all
# stages, a pair exactly at the threshold is missed with a probability of about 1e-5.
_SCREEN_STANDARD_ERRORS = 4.5
_SAMPLES_PER_TILE = 8  # samples whose planes stay in the cache, while the others stream past


@kernel
def to_bit_planes(dosages: np.ndarray, bit_offsets: np.ndarray, stage_count: int) -> np.ndarray:
    """Return one word of each plane, as (stages, 2, samples), from `dosages` rounded to hard calls.

    `dosages` is (variants, samples). Each variant's entry of `bit_offsets` is 64 x its stage + its bit.
    """
    planes = np.zeros((stage_count, 2, dosages.shape[1]), np.uint64)
    for variant in range(len(dosages)):
        row = dosages[variant]
        homozygous_plane = planes[bit_offsets[variant] // 64, 0]
        carrier_plane = planes[bit_offsets[variant] // 64, 1]
        bit = np.uint64(bit_offsets[variant] % 64)
        for sample in range(len(row)):
            is_carrier = (row[sample] > DOSAGE_SCALE // 2) & (row[sample] != MISSING_DOSAGE)
            has_two_copies = (row[sample] > 3 * DOSAGE_SCALE // 2) & (row[sample] != MISSING_DOSAGE)
            homozygous_plane[sample] |= np.uint64(has_two_copies | (row[sample] <= DOSAGE_SCALE // 2)) << bit
            carrier_plane[sample] |= np.uint64(is_carrier) << bit
    return planes


@kernel
def compute_cumulative_counts(planes: np.ndarray) -> np.ndarray:
    """Count the heterozygous and missing calls up to the end of each stage, as (samples, stages, 2)."""
    out = np.empty((len(planes), planes.shape[1], 2), np.float32)
    for sample in range(len(planes)):
        het_count = missing_count = 0
        for stage in range(planes.shape[1]):
            for word in range(WORDS_PER_STAGE):
                homozygous = planes[sample, stage, 0, word]
                het_count += count_bits(~homozygous & planes[sample, stage, 1, word])
                missing_count += count_bits(~homozygous & ~planes[sample, stage, 1, word])
            out[sample, stage, 0] = het_count
            out[sample, stage, 1] = missing_count
    return out


@kernel
def count_pair_genotypes(first_planes: np.ndarray, second_planes: np.ndarray, out: np.ndarray) -> None:
    """Write the counts `PAIR_COUNT_NAMES` of two samples to `out`, over the variants called in both."""
    out[:] = 0
    for stage in range(len(first_planes)):
        hethet = ibs0 = het_hom = hom_het = called_in_both = 0
        for word in range(WORDS_PER_STAGE):
            hom1 = first_planes[stage, 0, word]
            hom2 = second_planes[stage, 0, word]
            het1 = ~hom1 & first_planes[stage, 1, word]
            het2 = ~hom2 & second_planes[stage, 1, word]
            hethet += count_bits(het1 & het2)
            ibs0 += count_bits(hom1 & hom2 & (first_planes[stage, 1, word] ^ second_planes[stage, 1, word]))
            het_hom += count_bits(het1 & hom2)
            hom_het += count_bits(hom1 & het2)
            called_in_both += count_bits((hom1 | het1) & (hom2 | het2))
        for count_index, count in enumerate((hethet, ibs0, het_hom, hom_het, called_in_both)):
            out[count_index] += count


@kernel
def compute_king_kinship(
    hethet: np.ndarray, ibs0: np.ndarray, het_hom: np.ndarray, hom_het: np.ndarray
) -> np.ndarray:
    """Compute 1/2 - (4 ibs0 + het_hom + hom_het) / (4 (hethet + min(het_hom, hom_het))).

    This is KING's between-family estimator, which population structure does not inflate. The arguments count
    the variants at which both samples are heterozygous (`hethet`), they are opposite homozygotes (`ibs0`),
    only the first is heterozygous (`het_hom`), and only the second is (`hom_het`).
    """
    return 0.5 - (4 * ibs0 + het_hom + hom_het) / (4 * (hethet + np.minimum(het_hom, hom_het)))


@kernel
def _passes_kinship_screen(
    row_planes: np.ndarray,
    column_planes: np.ndarray,
    cumulative_counts: tuple[np.ndarray, np.ndarray],
    row: int,
    column: int,
    min_kinship: float,
    variant_count: int,
) -> bool:
    """Return whether the kinship of the samples `row` and `column` may reach `min_kinship`.

    The screen uses the within-family estimator, (hethet - 2 ibs0) / (het1 + het2), where het1 and het2 count
    each sample's heterozygous calls. It is never lower than the between-family estimator. The pair is
    rejected after the first stage at which it falls significantly short of the threshold.
    """
    stage_count = row_planes.shape[1]
    stage_fraction = np.float32(1 / stage_count)
    # The unused bits of the planes read as missing calls.
    unused_bit_count = np.float32(VARIANTS_PER_STAGE * stage_count - variant_count)
    hethet = ibs0 = 0
    for stage in range(stage_count):
        row_offset = 2 * WORDS_PER_STAGE * (row * stage_count + stage)
        column_offset = 2 * WORDS_PER_STAGE * (column * stage_count + stage)
        hom1 = load_words(row_planes, row_offset)
        hom2 = load_words(column_planes, column_offset)
        carriers1 = load_words(row_planes, row_offset + WORDS_PER_STAGE)
        carriers2 = load_words(column_planes, column_offset + WORDS_PER_STAGE)
        hethet += count_vector_bits(carriers1 & carriers2 & ~(hom1 | hom2))
        ibs0 += count_vector_bits(hom1 & hom2 & (carriers1 ^ carriers2))

        processed_fraction = np.float32(stage + 1) * stage_fraction
        het1 = cumulative_counts[0][row, stage, 0]
        het2 = cumulative_counts[1][column, stage, 0]
        # At worst, each missing call of one sample coincides with a heterozygous call of the other.
        max_masked_hets = max(
            cumulative_counts[0][row, stage, 1]
            + cumulative_counts[1][column, stage, 1]
            - (processed_fraction + processed_fraction) * unused_bit_count,
            np.float32(0),
        )
        shortfall = np.float32(min_kinship) * max(het1 + het2 - max_masked_hets, np.float32(0)) - np.float32(
            hethet - 2 * ibs0
        )
        if shortfall > 0 and shortfall * shortfall > np.float32(_SCREEN_STANDARD_ERRORS**2) * (
            np.float32(hethet + 4 * ibs0) * (1 - processed_fraction) + 16
        ):
            return False
    return True


@kernel
def find_related_pairs(
    row_planes: np.ndarray,
    column_planes: np.ndarray,
    cumulative_counts: tuple[np.ndarray, np.ndarray],
    column_offset: int,
    min_kinship: float,
    variant_count: int,
    out: np.ndarray,
) -> int:
    """Find the pairs of a row sample and a later column sample whose kinship is at least `min_kinship`.

    Args:
        row_planes: The bit planes of the row samples.
        column_planes: The bit planes of the column samples.
        cumulative_counts: The results of `compute_cumulative_counts` for the rows and for the columns.
        column_offset: The sample index of the first column minus that of the first row.
        min_kinship: The threshold on the kinship coefficient.
        variant_count: The number of variants in the planes.
        out: Receives the row, the column and the counts `PAIR_COUNT_NAMES` of as many pairs as fit.

    Returns:
        The number of pairs, which may exceed `len(out)`.
    """
    pair_count = 0
    genotype_counts = np.empty(len(PAIR_COUNT_NAMES), np.int64)
    for tile_start in range(0, len(row_planes), _SAMPLES_PER_TILE):
        for column in range(max(0, tile_start + 1 - column_offset), len(column_planes)):
            for row in range(
                tile_start, min(tile_start + _SAMPLES_PER_TILE, len(row_planes), column + column_offset)
            ):
                if not _passes_kinship_screen(
                    row_planes, column_planes, cumulative_counts, row, column, min_kinship, variant_count
                ):
                    continue
                count_pair_genotypes(row_planes[row], column_planes[column], genotype_counts)
                if (
                    compute_king_kinship(
                        genotype_counts[0], genotype_counts[1], genotype_counts[2], genotype_counts[3]
                    )
                    >= min_kinship
                ):
                    if pair_count < len(out):
                        out[pair_count, 0] = row
                        out[pair_count, 1] = column
                        out[pair_count, 2:] = genotype_counts
                    pair_count += 1
    return pair_count
