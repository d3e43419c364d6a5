"""The two encodings of genotypes, as uint8 arrays of the shape (variants, bytes).

A hard call takes 2 bits, with the first sample in the lowest bits. Its value is the number of copies of the
effect allele, or 3 if missing. Unused bits of the last byte read as missing. A dosage takes one byte: 127
times the number of copies, or 255 if missing.
"""

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.simd import count_bits, load_word, store

HARD_CALL_BITS = 2
DOSAGE_BITS = 8
DOSAGE_SCALE = 127
MISSING_DOSAGE = 255
HAPLOID_PADDING = -2  # in a VCF's GT, the filler after a haploid call; -1 is a missing allele

_EVEN_BITS = np.uint64(0x5555555555555555)
_DOSAGES_BY_PACKED_BYTE = (
    np.array([0, DOSAGE_SCALE, 2 * DOSAGE_SCALE, MISSING_DOSAGE], np.uint8)[
        (np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3
    ]
    .view(np.uint32)
    .ravel()
)


@kernel
def recode_from_bed(calls: np.ndarray, sample_count: int) -> None:
    """Recode PLINK .bed bytes (0: two copies, 1: missing, 2: one, 3: none) as hard calls, in place."""
    padding = np.uint8((0xFF00 >> 2 * (-sample_count % 4)) & 0xFF)
    for row in calls:
        for byte in range(len(row)):
            value = row[byte]
            row[byte] = (~value & 0xAA) | ((value ^ (value >> 1)) & 0x55)
        row[-1] |= padding


@kernel
def recode_to_bed(calls: np.ndarray, sample_count: int) -> None:
    """Recode hard calls as PLINK .bed bytes, in place. PLINK pads the last byte with zeros."""
    last_byte_mask = np.uint8(0xFF >> 2 * (-sample_count % 4))
    for variant in range(len(calls)):
        row = calls[variant]
        for byte in range(len(row)):
            value = row[byte]
            row[byte] = (~value & 0xAA) | (~(value ^ (value >> 1)) & 0x55)
        row[-1] &= last_byte_mask


@kernel
def copy_calls(calls: np.ndarray, row_indices: np.ndarray, sample_offset: int, out: np.ndarray) -> None:
    """Copy packed hard `calls` into the rows `row_indices` of `out`, starting at sample `sample_offset`.

    The destination samples must be missing (all bits set) beforehand.
    """
    shift = np.uint8(2 * (sample_offset % 4))
    for variant in range(len(calls)):
        source = calls[variant]
        target = out[row_indices[variant]][sample_offset // 4 :]
        for byte in range(len(source)):
            target[byte] &= ~np.uint8(np.uint8(~source[byte]) << shift)
        next_bytes = target[1:]
        for byte in range(min(len(source), len(next_bytes)) if shift else 0):
            next_bytes[byte] &= ~np.uint8(np.uint8(~source[byte]) >> np.uint8(8 - shift))


@kernel
def quantise_dosages(allele_counts: np.ndarray, out: np.ndarray) -> bool:
    """Encode `allele_counts` (samples,), which are NaN or -9 if missing, as dosage bytes in `out`.

    Return False if a value lies more than 0.01 outside the range 0 to 2.
    """
    out_of_range_count = 0
    for sample in range(len(out)):
        value = np.float32(allele_counts[sample])
        is_called = (value == value) & (value != np.float32(-9))
        out_of_range_count += is_called & ((value < np.float32(-0.01)) | (value > np.float32(2.01)))
        scaled_dosage = min(
            max(value if is_called else np.float32(0), np.float32(0)), np.float32(2)
        ) * np.float32(DOSAGE_SCALE)
        out[sample] = np.int32(scaled_dosage + np.float32(0.5)) if is_called else MISSING_DOSAGE
    return out_of_range_count == 0


@kernel
def count_alleles(allele_indices: np.ndarray, out: np.ndarray) -> bool:
    """Write the copies of each ALT allele to `out` (ALT alleles, samples), with NaN for missing calls.

    `allele_indices` (samples, 2) holds VCF GT values. A haploid call counts as homozygous. Return False if an
    allele index has no row in `out`.
    """
    max_allele_index = 0
    for allele in range(1, len(out) + 1):
        row = out[allele - 1]
        for sample in range(len(row)):
            first_allele = allele_indices[sample, 0]
            second_allele = (
                first_allele if allele_indices[sample, 1] == HAPLOID_PADDING else allele_indices[sample, 1]
            )
            copies = np.float32(first_allele == allele) + np.float32(second_allele == allele)
            row[sample] = copies if min(first_allele, second_allele) >= 0 else np.float32(np.nan)
            max_allele_index = max(max_allele_index, first_allele, second_allele)
    return max_allele_index <= len(out)


@kernel
def count_disagreements(
    first_dosages: np.ndarray, second_dosages: np.ndarray, het_tolerance: float, tolerance: float
) -> tuple[int, int, int, int]:
    """Compare the allele copies (alleles, samples) that two genotype fields give for the same calls.

    Returns:
        The numbers of calls that are non-missing in both fields, that carry an ALT allele in either or are
        discordant, that are discordant, and that differ by more than one copy. A call is discordant if the
        difference exceeds `tolerance`, or `het_tolerance` where the second field is heterozygous.
    """
    compared_count = carrier_count = discordant_count = opposite_count = 0
    for allele in range(len(first_dosages)):
        for sample in range(first_dosages.shape[1]):
            first_dosage = first_dosages[allele, sample]
            second_dosage = second_dosages[allele, sample]
            are_both_called = (first_dosage >= 0) & (second_dosage >= 0)
            difference = abs(first_dosage - second_dosage)
            is_discordant = are_both_called & (
                difference > (het_tolerance if second_dosage == 1 else tolerance)
            )
            compared_count += are_both_called
            carrier_count += is_discordant | (are_both_called & (max(first_dosage, second_dosage) > 0.5))
            discordant_count += is_discordant
            opposite_count += are_both_called & (difference > 1.05)
    return compared_count, carrier_count, discordant_count, opposite_count


@kernel
def are_hard_calls(dosages: np.ndarray) -> bool:
    """Return whether every dosage byte is 0, 1 or 2 copies, or missing."""
    for row in dosages:
        fractional_count = 0
        for sample in range(len(row)):
            fractional_count += (
                (row[sample] != 0) & (row[sample] != DOSAGE_SCALE) & (row[sample] < 2 * DOSAGE_SCALE)
            )
        if fractional_count:
            return False
    return True


@kernel
def _encode_hard_call(dosage: int) -> np.uint8:
    """Return the 2-bit code of a dosage byte that is an integer number of copies or missing."""
    return np.uint8(
        np.uint8(dosage >= DOSAGE_SCALE)
        + np.uint8(dosage >= 2 * DOSAGE_SCALE)
        + np.uint8(dosage == MISSING_DOSAGE)
    )


@kernel
def pack_hard_calls(dosages: np.ndarray) -> np.ndarray:
    """Pack dosage bytes (variants, samples), which must all be integer copies or missing, as hard calls."""
    sample_count = dosages.shape[1]
    calls = np.empty((len(dosages), (sample_count + 3) // 4), np.uint8)
    codes = np.full(4 * calls.shape[1], 3, np.uint8)
    words = codes.view(np.uint32)
    for variant in range(len(dosages)):
        row = dosages[variant]
        out = calls[variant]
        for sample in range(sample_count):
            codes[sample] = _encode_hard_call(row[sample])
        for byte in range(len(out)):
            word = words[byte]
            out[byte] = word | word >> 6 | word >> 12 | word >> 18
    return calls


@kernel
def unpack_hard_calls(calls: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the dosage bytes (variants, samples) of packed hard `calls`."""
    dosages = np.empty((len(calls), sample_count), np.uint8)
    for variant in range(len(calls)):
        row = calls[variant]
        out = dosages[variant]
        for byte in range(sample_count // 4):
            store(out, 4 * byte, _DOSAGES_BY_PACKED_BYTE[row[byte]])
        for sample in range(sample_count // 4 * 4, sample_count):
            out[sample] = _DOSAGES_BY_PACKED_BYTE[row[-1]] >> 8 * (sample & 3)
    return dosages


@kernel
def sum_call_moments(calls: np.ndarray) -> np.ndarray:
    """Return the called sample count, sum of copies and sum of squared copies, as (3, variants)."""
    out = np.empty((3, len(calls)))
    for variant in range(len(calls)):
        row = calls[variant]
        low_bit_count = high_bit_count = missing_count = 0
        for word_index in range(len(row) // 8):
            word = load_word(row, 8 * word_index)
            low_bit_count += count_bits(word & _EVEN_BITS)
            high_bit_count += count_bits(word & ~_EVEN_BITS)
            missing_count += count_bits(word & (word >> np.uint64(1)) & _EVEN_BITS)
        for byte in row[len(row) // 8 * 8 :]:
            low_bit_count += count_bits(byte & 0x55)
            high_bit_count += count_bits(byte & 0xAA)
            missing_count += count_bits(byte & (byte >> 1) & 0x55)
        out[0, variant] = 4 * len(row) - missing_count
        out[1, variant] = (low_bit_count - missing_count) + 2 * (high_bit_count - missing_count)
        out[2, variant] = (low_bit_count - missing_count) + 4 * (high_bit_count - missing_count)
    return out


@kernel
def sum_dosage_moments(dosages: np.ndarray) -> np.ndarray:
    """Return the called sample count, sum of copies and sum of squared copies, as (3, variants).

    The sums are accumulated in uint32, so `dosages` may have at most 65,536 samples.
    """
    out = np.empty((3, len(dosages)))
    for variant in range(len(dosages)):
        row = dosages[variant]
        called_count = dosage_sum = square_sum = np.uint32(0)
        for sample in range(len(row)):
            dosage = np.uint32(0 if row[sample] == MISSING_DOSAGE else row[sample])
            called_count = np.uint32(called_count + (row[sample] != MISSING_DOSAGE))
            dosage_sum = np.uint32(dosage_sum + dosage)
            square_sum = np.uint32(square_sum + dosage * dosage)
        out[0, variant] = called_count
        out[1, variant] = dosage_sum / DOSAGE_SCALE
        out[2, variant] = square_sum / DOSAGE_SCALE**2
    return out


@kernel
def centre_dosages(dosages: np.ndarray, means: np.ndarray, out: np.ndarray) -> None:
    """Write copies minus each variant's mean to float32 `out` (variants, samples), with 0 where missing."""
    dosage_unit = np.float32(1 / DOSAGE_SCALE)
    for variant in range(len(dosages)):
        row = dosages[variant]
        centred_row = out[variant]
        mean = np.float32(means[variant])
        for sample in range(len(row)):
            centred_row[sample] = (
                np.float32(0)
                if row[sample] == MISSING_DOSAGE
                else np.float32(row[sample]) * dosage_unit - mean
            )
