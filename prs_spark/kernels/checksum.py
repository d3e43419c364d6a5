"""Checksums of table rows. Checksums are stored in datasets, so these functions must never change.

A row's checksum is the sum of its values' 64-bit words after bit mixing. The mixing function is a bijection,
so a change within one word always changes the sum.
"""

import numpy as np

from prs_spark.kernels import kernel, kernel_without_fastmath
from prs_spark.kernels.simd import load_word

_MIX_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SALT_INCREMENT = np.uint64(0xC2B2AE3D27D4EB4F)
_CANONICAL_NAN_BITS = np.uint64(0x7FF8000000000000)


@kernel
def _mix_bits(word: np.uint64) -> np.uint64:
    """Return a bijective hash of `word` (xorshift, multiply, xorshift)."""
    word ^= word >> np.uint64(29)
    word *= _MIX_MULTIPLIER
    return word ^ (word >> np.uint64(32))


@kernel
def add_column_checksums(
    words: np.ndarray, valid_mask: np.ndarray, salt: np.uint64, checksums: np.ndarray
) -> None:
    """Add the salted hashes of one column of integers, `words`, to the row `checksums`, in place.

    A null (false in `valid_mask`) adds nothing, so a table can gain columns without changing its checksums.
    """
    for row in range(len(checksums)):
        checksums[row] += _mix_bits(_mix_bits(np.uint64(words[row]) ^ salt)) * np.uint64(valid_mask[row])


@kernel
def hash_byte_ranges(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of `data[offsets[i] : offsets[i + 1]]` for each row i."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        row_bytes = data[offsets[row] : offsets[row + 1]]
        hash_sum = np.uint64(len(row_bytes))
        salt = _SALT_INCREMENT
        for word_index in range(len(row_bytes) // 8):
            hash_sum += _mix_bits(load_word(row_bytes, 8 * word_index) ^ salt)
            salt += _SALT_INCREMENT
        tail_word = np.uint64(0)
        for byte in row_bytes[len(row_bytes) // 8 * 8 :]:
            tail_word = tail_word << np.uint64(8) | np.uint64(byte)
        hashes[row] = hash_sum + _mix_bits(tail_word ^ salt)
    return hashes


@kernel_without_fastmath
def to_canonical_bits(values: np.ndarray) -> np.ndarray:
    """Return the bit patterns of float64 `values`, with a single representation of NaN and of zero.

    The JVM may normalise NaN payloads and negative zero, which must not change a checksum.
    """
    bits = values.view(np.uint64)
    words = np.empty(len(values), np.uint64)
    for row in range(len(values)):
        value = values[row]
        words[row] = _CANONICAL_NAN_BITS if value != value else np.uint64(0) if value == 0 else bits[row]
    return words
