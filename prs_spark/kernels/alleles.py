"""Kernels that merge and reconcile the dosages of alleles that several records of a file describe.

Dosages are bytes in units of 1 / `DOSAGE_SCALE` copies, with the shape (variants, samples).
"""

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE

_TWO_COPIES = 2 * DOSAGE_SCALE
# Independently imputed records may sum to slightly more than 2 copies, so the limit is 2.5.
_IMPOSSIBLE_DOSAGE = _TWO_COPIES + DOSAGE_SCALE // 2
_MIN_CARRIERS = 5


@kernel
def _is_redundant(first_dosages: np.ndarray, second_dosages: np.ndarray) -> bool:
    """Return whether two records count the same haplotypes, as when a file lists an MNP and also its SNPs.

    They do if a sample's dosages sum to more than 2.5 copies, or if both alleles are minor and at least 90%
    of the carriers of the rarer one also carry the other.
    """
    called_count = first_carriers = second_carriers = shared_carriers = 0
    for sample in range(len(first_dosages)):
        if first_dosages[sample] == MISSING_DOSAGE or second_dosages[sample] == MISSING_DOSAGE:
            continue
        if np.int32(first_dosages[sample]) + second_dosages[sample] > _IMPOSSIBLE_DOSAGE:
            return True
        has_first, has_second = (
            first_dosages[sample] > DOSAGE_SCALE // 2,
            second_dosages[sample] > DOSAGE_SCALE // 2,
        )
        called_count += 1
        first_carriers += has_first
        second_carriers += has_second
        shared_carriers += has_first and has_second
    is_nested = shared_carriers >= max(_MIN_CARRIERS, 0.9 * min(first_carriers, second_carriers))
    return is_nested and 2 * max(first_carriers, second_carriers) <= called_count


@kernel
def merge_dosages(total: np.ndarray, addend: np.ndarray, is_same_record: bool) -> None:
    """Add the dosages `addend` (samples,) to the dosages `total` of the same allele, in place.

    A missing call in either makes the sum missing, unless the other has two copies. If the two count the same
    haplotypes, the maximum is used instead of the sum. `is_same_record` skips that check.
    """
    is_redundant = not is_same_record and _is_redundant(total, addend)
    for sample in range(len(total)):
        current_dosage, added_dosage = np.int32(total[sample]), np.int32(addend[sample])
        if current_dosage == _TWO_COPIES or added_dosage == _TWO_COPIES:
            total[sample] = _TWO_COPIES
        elif current_dosage == MISSING_DOSAGE or added_dosage == MISSING_DOSAGE:
            total[sample] = MISSING_DOSAGE
        else:
            total[sample] = (
                max(current_dosage, added_dosage)
                if is_redundant
                else min(current_dosage + added_dosage, _TWO_COPIES)
            )


@kernel
def reconcile_site(dosages: np.ndarray, row_indices: np.ndarray, shares_ref: bool) -> int:
    """Adjust the ALT dosages of one site in place, so that the implied REF dosage is never negative.

    `row_indices` are the rows of `dosages` that hold the site's ALT alleles. ALT dosages that sum to slightly
    more than 2 are scaled to 2, and those that sum to more than 2.5 become missing. If a sample has one or
    two called copies of other alleles, its missing alleles become 0. A fractional dosage together with a
    missing call leaves REF unknown, and becomes missing too. A site whose mean total exceeds 2.1 is not
    changed, since its records cannot share a REF allele, unless `shares_ref` is set.

    Returns:
        The number of samples that became missing.
    """
    totals = np.zeros(dosages.shape[1], np.int32)
    has_missing = np.zeros(len(totals), np.bool_)
    for row in row_indices:
        for sample in range(len(totals)):
            has_missing[sample] |= dosages[row, sample] == MISSING_DOSAGE
            totals[sample] += 0 if dosages[row, sample] == MISSING_DOSAGE else dosages[row, sample]
    if not shares_ref and totals.mean() > 1.05 * _TWO_COPIES and len(totals) >= _MIN_CARRIERS:
        return 0
    removed_count = 0
    for sample in range(len(totals)):
        total = totals[sample]
        if total == 0 or (total <= _TWO_COPIES and not has_missing[sample]):
            continue
        is_removed = total > _IMPOSSIBLE_DOSAGE or (total < _TWO_COPIES and total != DOSAGE_SCALE)
        removed_count += is_removed
        for row in row_indices:
            if is_removed:
                dosages[row, sample] = MISSING_DOSAGE
            elif dosages[row, sample] == MISSING_DOSAGE:
                dosages[row, sample] = 0
            elif total > _TWO_COPIES:
                dosages[row, sample] = np.int32(dosages[row, sample]) * _TWO_COPIES // total
    return removed_count


@kernel
def derive_unlisted_dosages(
    listed: np.ndarray, offsets: np.ndarray, is_absent: np.ndarray, relative_frequency: np.ndarray
) -> np.ndarray:
    """Return the dosages (alleles, samples) of ALT alleles that a file omits from sites that it lists.

    A sample that is called with another ALT allele has 0 copies. One with an uncertain dosage gets the
    expected copies on its remaining haplotypes. One without an ALT allele is missing, unless `is_absent`.

    Args:
        listed: The dosages of the listed ALT alleles, in rows `offsets[i]` to `offsets[i + 1]` for allele i.
        offsets: The row boundaries in `listed`, with the shape (alleles + 1,).
        is_absent: Per allele, whether the file would have listed it if any sample had it.
        relative_frequency: Per allele, its frequency among the haplotypes without a listed ALT allele.
    """
    dosages = np.full((len(is_absent), listed.shape[1]), MISSING_DOSAGE, np.uint8)
    for allele in range(len(is_absent)):
        for sample in range(listed.shape[1]):
            total, has_missing = 0, False
            for row in range(offsets[allele], offsets[allele + 1]):
                has_missing |= listed[row, sample] == MISSING_DOSAGE
                total += 0 if listed[row, sample] == MISSING_DOSAGE else int(listed[row, sample])
            if total % DOSAGE_SCALE:
                dosages[allele, sample] = int(max(_TWO_COPIES - total, 0) * relative_frequency[allele])
            elif total or (is_absent[allele] and not has_missing):
                dosages[allele, sample] = 0
    return dosages


@kernel
def reconcile_duplicates(dosages: np.ndarray, row_indices: np.ndarray, is_swapped: np.ndarray) -> int:
    """Assign the same calls to the rows `row_indices` of `dosages`, which duplicate one variant, in place.

    A sample gets its first non-missing call among those rows, or becomes missing if another call differs from
    it by more than half a copy. `is_swapped` flags the rows that count the other allele.

    Returns:
        The number of samples that became missing.
    """
    conflict_count = 0
    for sample in range(dosages.shape[1]):
        call, has_conflict = MISSING_DOSAGE, False
        for index in range(len(row_indices)):
            dosage = int(dosages[row_indices[index], sample])
            if dosage == MISSING_DOSAGE:
                continue
            dosage = _TWO_COPIES - dosage if is_swapped[index] else dosage
            call = dosage if call == MISSING_DOSAGE else call
            has_conflict |= abs(dosage - call) > DOSAGE_SCALE // 2
        conflict_count += has_conflict
        for index in range(len(row_indices)):
            if has_conflict or call == MISSING_DOSAGE:
                dosages[row_indices[index], sample] = MISSING_DOSAGE
            else:
                dosages[row_indices[index], sample] = _TWO_COPIES - call if is_swapped[index] else call
    return conflict_count
