"""Selection of the best match for each row of a file, among the variants with its position or ID."""

import numpy as np

from prs_spark.kernels import kernel

# Allele codes: 0 is unknown, 1 to 4 are A, C, G and T, and anything longer is a hash above those.
MAX_BASE_CODE = 4
# The columns of an array of allele codes: the trimmed alleles, then the alleles as written.
EFFECT_COLUMN, OTHER_COLUMN, RAW_EFFECT_COLUMN, RAW_OTHER_COLUMN = range(4)
# The bit flags of a match.
SWAPPED = 1
FLIPPED = 2
TIED = 4
# An insertion and its reverse deletion both match. The tie was resolved by allele frequency, or else by
# assuming that ALT is the effect allele.
RESOLVED_BY_FREQUENCY = 8
RESOLVED_BY_ALLELE_ORDER = 16
# The variant has only a REF base, which equals neither of the row's alleles as written.
UNCONFIRMED_REF_ONLY = 32
_NO_CANDIDATE_RANK = 1 << 10
# The minimum difference in `_compute_frequency_distance` at which allele frequency resolves a tie.
_MIN_DISTANCE_GAP = 0.1


@kernel
def _get_orientation(effect_allele: int, other_allele: int, target_effect: int, target_other: int) -> int:
    """Return 0 if the allele codes match the target's in order, `SWAPPED` if in reverse order, or else -1.

    An unknown allele (code 0) matches any allele.
    """
    if (
        effect_allele == target_effect
        and (other_allele == target_other or other_allele == 0 or target_other == 0)
    ) or (target_effect == 0 and other_allele == target_other != 0):
        return 0
    if (
        effect_allele == target_other
        and (other_allele == target_effect or other_allele == 0 or target_effect == 0)
    ) or (target_other == 0 and other_allele == target_effect != 0):
        return SWAPPED
    return -1


@kernel
def _compute_frequency_distance(first_frequency: float, second_frequency: float) -> float:
    """Return |arcsin sqrt(p) - arcsin sqrt(q)| for two allele frequencies p and q.

    On this scale, genetic drift changes rare and common alleles equally.
    """
    return abs(np.arcsin(np.sqrt(first_frequency)) - np.arcsin(np.sqrt(second_frequency)))


@kernel
def select_best_candidates(
    query: tuple[np.ndarray, np.ndarray, np.ndarray],
    target: tuple[np.ndarray, np.ndarray, np.ndarray],
    site_ids: np.ndarray,
    exclusion_reasons: np.ndarray,
    sorted_indices: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return, per query row, the index of the best matching target variant (or -1) and the match's flags.

    Candidates are ranked by these criteria in turn: both alleles known, no strand flip, not excluded, and the
    same ID. Ties are broken by allele frequency (for indels), a match without trimming, and allele order.

    Args:
        query: The allele codes (rows, 4), ID hashes and effect allele frequencies of the file's rows.
        target: The same arrays for the target variants.
        site_ids: Per target variant. Equally good candidates with different site IDs set `TIED`.
        exclusion_reasons: Per target variant, a non-zero code if it is excluded from matching.
        sorted_indices: Target indices. Row i has the candidates `sorted_indices[starts[i] : stops[i]]`.
        starts: The start of each row's candidates.
        stops: The end of each row's candidates.
    """
    alleles, id_hashes, frequencies = query
    target_alleles, target_id_hashes, target_frequencies = target
    best_candidates = np.full(len(alleles), -1, np.int32)
    flags = np.zeros(len(alleles), np.uint8)
    for row in range(len(alleles)):
        best_rank = _NO_CANDIDATE_RANK
        best_tie_break = best_orientation = tie_flags = 0
        best_distance = np.nan
        for candidate in sorted_indices[starts[row] : stops[row]]:
            row_codes = alleles[row]
            target_codes = target_alleles[candidate]
            has_unknown_allele = target_codes[EFFECT_COLUMN] == 0 or target_codes[OTHER_COLUMN] == 0
            raw_orientation = _get_orientation(
                row_codes[RAW_EFFECT_COLUMN],
                row_codes[RAW_OTHER_COLUMN],
                target_codes[RAW_EFFECT_COLUMN],
                target_codes[RAW_OTHER_COLUMN],
            )
            orientation = raw_orientation
            if orientation < 0 and row_codes[OTHER_COLUMN] != 0 and not has_unknown_allele:
                orientation = _get_orientation(
                    row_codes[EFFECT_COLUMN],
                    row_codes[OTHER_COLUMN],
                    target_codes[EFFECT_COLUMN],
                    target_codes[OTHER_COLUMN],
                )
            are_single_bases = (
                max(
                    row_codes[EFFECT_COLUMN],
                    row_codes[OTHER_COLUMN],
                    target_codes[EFFECT_COLUMN],
                    target_codes[OTHER_COLUMN],
                )
                <= MAX_BASE_CODE
            )
            has_only_ref = target_codes[EFFECT_COLUMN] == 0 < target_codes[OTHER_COLUMN] <= MAX_BASE_CODE
            if (
                has_only_ref
                and not are_single_bases
                and (id_hashes[row] == 0 or id_hashes[row] != target_id_hashes[candidate])
            ):
                continue  # one base does not identify the REF allele of an indel
            if orientation < 0 and has_only_ref and are_single_bases and row_codes[OTHER_COLUMN] == 0:
                orientation = UNCONFIRMED_REF_ONLY
            elif orientation < 0 and are_single_bases and (has_only_ref or not has_unknown_allele):
                other_complement = 5 - row_codes[OTHER_COLUMN] if row_codes[OTHER_COLUMN] else 0
                orientation = _get_orientation(
                    5 - row_codes[EFFECT_COLUMN],
                    other_complement,
                    target_codes[EFFECT_COLUMN],
                    target_codes[OTHER_COLUMN],
                )
                orientation = (
                    orientation | FLIPPED | UNCONFIRMED_REF_ONLY * has_only_ref
                    if orientation >= 0
                    else orientation
                )
            if orientation < 0 or row_codes[EFFECT_COLUMN] == 0:
                continue
            target_frequency = (
                1 - target_frequencies[candidate] if orientation & SWAPPED else target_frequencies[candidate]
            )
            # An insertion has the same pair of alleles as a swapped deletion.
            is_indel_pair = not are_single_bases and row_codes[OTHER_COLUMN] != 0
            distance = (
                _compute_frequency_distance(frequencies[row], target_frequency) if is_indel_pair else np.nan
            )
            rank = (
                8 * has_unknown_allele
                + 4 * bool(orientation & FLIPPED)
                + 2 * (exclusion_reasons[candidate] != 0)
                + (id_hashes[row] == 0 or id_hashes[row] != target_id_hashes[candidate])
            )
            tie_break = 2 * (raw_orientation < 0) + (is_indel_pair and bool(orientation & SWAPPED))
            is_better = rank < best_rank
            if is_better:
                tie_flags = 0
            elif rank == best_rank and abs(distance - best_distance) > _MIN_DISTANCE_GAP:
                is_better = distance < best_distance
                tie_flags = RESOLVED_BY_FREQUENCY if is_better else tie_flags | RESOLVED_BY_FREQUENCY
            elif rank == best_rank:
                is_better = tie_break < best_tie_break
                tie_flags = 0 if is_better else tie_flags
                if tie_break ^ best_tie_break == 1:
                    tie_flags |= RESOLVED_BY_ALLELE_ORDER
                elif tie_break == best_tie_break and site_ids[candidate] != site_ids[best_candidates[row]]:
                    tie_flags |= TIED
            if is_better:
                best_rank = rank
                best_candidates[row] = candidate
                best_tie_break = tie_break
                best_orientation = orientation
                best_distance = distance
        flags[row] = best_orientation | tie_flags
    return best_candidates, flags
