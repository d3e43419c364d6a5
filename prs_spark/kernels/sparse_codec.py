"""A sparse encoding that removes a genotype row's most frequent byte before zstd compression.

Most bytes of a row encode zero copies. zstd spends most of its time on those runs, so removing them first
makes it about twice as fast at the same size. An encoded row consists of the fill byte, a bitmap of the
positions that hold another byte, those bytes XOR the fill byte, and 8 zero bytes. A row whose stored length
equals its full width is not encoded.
"""

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.simd import (
    HAS_FAST_BYTE_EXPAND,
    count_bits,
    expand_bytes,
    load_word,
    shuffle_bytes,
    store,
)

_BITS_BY_BYTE = (np.arange(256)[:, None] >> np.arange(8)) & 1
_GATHER_SHUFFLES = np.sort(np.where(_BITS_BY_BYTE, np.arange(8), 8)).astype(np.uint8).view(np.uint64).ravel()
_SCATTER_SHUFFLES = (
    np.where(_BITS_BY_BYTE, np.cumsum(_BITS_BY_BYTE, axis=1) - 1, 8).astype(np.uint8).view(np.uint64).ravel()
)
_BYTE_LOW_BITS = np.uint64(0x0101010101010101)
_LOW_SEVEN_BITS = np.uint64(0x7F7F7F7F7F7F7F7F)
_MOVEMASK_MULTIPLIER = np.uint64(0x0002040810204081)
_MAX_SIZE_RATIO = 0.85  # a row is stored unencoded if its encoding exceeds this fraction of its width


@kernel
def sparse_encode(packed_rows: np.ndarray, fill_bytes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets (rows + 1,) and bytes of the encoded `packed_rows`, given each row's fill byte."""
    width = packed_rows.shape[1]
    word_count = (width + 7) // 8
    offsets = np.zeros(len(packed_rows) + 1, np.int32)
    data = np.empty(packed_rows.size + word_count + 32, np.uint8)
    for row_index in range(len(packed_rows)):
        row = packed_rows[row_index]
        out = data[offsets[row_index] :]
        out[0] = fill_bytes[row_index]
        fill_word = np.uint64(fill_bytes[row_index]) * _BYTE_LOW_BITS
        end = 1 + word_count
        for word_index in range(word_count):
            if 8 * word_index + 8 <= width:
                word = load_word(row, 8 * word_index) ^ fill_word
            else:
                word = np.uint64(0)
                for byte in range(8 * word_index, width):
                    word |= np.uint64(row[byte] ^ fill_bytes[row_index]) << np.uint64(8 * (byte & 7))
            non_fill_bits = (
                (((word & _LOW_SEVEN_BITS) + _LOW_SEVEN_BITS) | word) & ~_LOW_SEVEN_BITS
            ) * _MOVEMASK_MULTIPLIER >> np.uint64(56)
            out[1 + word_index] = non_fill_bits
            store(out, end, shuffle_bytes(word, _GATHER_SHUFFLES[non_fill_bits]))
            end += count_bits(non_fill_bits)
        store(out, end, np.uint64(0))
        end += 8
        if end > _MAX_SIZE_RATIO * width:
            end = width
            for byte in range(width):
                out[byte] = row[byte]
        offsets[row_index + 1] = offsets[row_index] + end
    return offsets, data[: offsets[-1]]


@kernel
def sparse_decode(data: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray) -> bool:
    """Decode each `data[start:stop]` into a row of `out`. Return False if a row is corrupt."""
    width = out.shape[1]
    word_count = (width + 7) // 8
    for row_index in range(len(out)):
        encoded_row = data[starts[row_index] : stops[row_index]]
        row = out[row_index]
        if len(encoded_row) == width:
            for byte in range(width):
                row[byte] = encoded_row[byte]
            continue
        bitmap = encoded_row[1 : 1 + word_count]
        non_fill_count = 0
        for word_index in range(len(bitmap)):
            non_fill_count += count_bits(bitmap[word_index])
        if len(encoded_row) != 1 + word_count + non_fill_count + 8:
            return False
        fill_word = np.uint64(encoded_row[0]) * _BYTE_LOW_BITS
        read_offset = 1 + word_count
        vectorised_word_count = width // 64 * 8 if HAS_FAST_BYTE_EXPAND else 0
        for word_index in range(0, vectorised_word_count, 8):
            mask = load_word(bitmap, word_index)
            expand_bytes(encoded_row, read_offset, mask, encoded_row[0], row, 8 * word_index)
            read_offset += count_bits(mask)
        for word_index in range(vectorised_word_count, width // 8):
            non_fill_bits = bitmap[word_index]
            store(
                row,
                8 * word_index,
                shuffle_bytes(load_word(encoded_row, read_offset), _SCATTER_SHUFFLES[non_fill_bits])
                ^ fill_word,
            )
            read_offset += count_bits(non_fill_bits)
        last_word = (
            shuffle_bytes(load_word(encoded_row, read_offset), _SCATTER_SHUFFLES[bitmap[-1]]) ^ fill_word
        )
        for byte in range(width // 8 * 8, width):
            row[byte] = last_word >> np.uint64(8 * (byte & 7))
    return True
