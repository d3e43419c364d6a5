"""The pattern encoding of a window of 32 variants: its distinct patterns, and each sample's pattern index.

A pattern is a sample's 32 calls as a 64-bit word, with the first variant in the lowest bits. Nearly every
pattern differs from a more frequent one, its parent, in one or two calls. It is therefore stored as those
changes, and its score follows from its parent's in as many delta steps. A dosage is stored as its nearest
hard call and a remainder, in units of 1/127.
"""

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE
from prs_spark.kernels.simd import count_bits

VARIANTS_PER_WINDOW = 32
MAX_PARENT_PATTERNS = 256  # only this many of the most frequent patterns can be parents
# The columns of a delta step: two pattern indices, and two calls encoded as 4 x variant + call.
STEP_SOURCE, STEP_TARGET, STEP_OLD_CALL, STEP_NEW_CALL = range(4)
EVEN_BITS = np.uint64(0x5555555555555555)

# Remainders are ordered by variant within tiles of this many samples, whose sums stay in the CPU cache.
_SAMPLES_PER_TILE = 256
_BLOCKS_PER_TRANSPOSE = 64  # blocks of 32 samples that are transposed at once
_LAST_DELTA_FLAG = 0x80  # marks a pattern's last change
_MAX_RANKED_COUNT = 1024  # patterns with more samples than this are ranked equally
_ONE = np.uint64(1)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# The masks 0x3333..., 0x0F0F... and so on, one per stage of the transpose.
_TRANSPOSE_MASKS = np.array([(2**64 - 1) // (2 ** (2 << stage) + 1) for stage in range(5)], np.uint64)


@kernel
def find_first_flagged_call(flags: np.uint64) -> int:
    """Return the index of the first 2-bit call that has a bit set in `flags`, or 32 if there is none."""
    return count_bits(~flags & (flags - _ONE)) >> 1


@kernel
def _transpose_calls(blocks: np.ndarray) -> None:
    """Transpose each column of `blocks` (32, blocks) in place, as a 32 x 32 matrix of 2-bit calls."""
    for stage in range(5):
        row_distance = 1 << stage
        shift = np.uint64(2 * row_distance)
        mask = _TRANSPOSE_MASKS[stage]
        for row in range(VARIANTS_PER_WINDOW):
            if not row & row_distance:
                upper = blocks[row]
                lower = blocks[row + row_distance]
                for block in range(len(upper)):
                    swap_bits = ((upper[block] >> shift) ^ lower[block]) & mask
                    lower[block] ^= swap_bits
                    upper[block] ^= swap_bits << shift


@kernel
def pack_sample_words(calls: np.ndarray, window_offsets: np.ndarray) -> np.ndarray:
    """Return one word per sample, which holds its packed hard `calls` at the variants of a window.

    `window_offsets` gives each variant's index within the window. The calls at other indices are 0.
    """
    row_bytes = calls.shape[1]
    sample_words = np.empty(
        -(-row_bytes // (8 * _BLOCKS_PER_TRANSPOSE)) * _BLOCKS_PER_TRANSPOSE * VARIANTS_PER_WINDOW, np.uint64
    )
    blocks = np.empty((VARIANTS_PER_WINDOW, _BLOCKS_PER_TRANSPOSE), np.uint64)
    for start_byte in range(0, row_bytes, 8 * _BLOCKS_PER_TRANSPOSE):
        blocks[:] = 0
        for row in range(len(calls)):
            source = calls[row][start_byte : start_byte + 8 * _BLOCKS_PER_TRANSPOSE]
            target = blocks[window_offsets[row]].view(np.uint8)
            for byte in range(len(source)):
                target[byte] = source[byte]
        _transpose_calls(blocks)
        out = sample_words[4 * start_byte :]
        for block in range(_BLOCKS_PER_TRANSPOSE):
            for sample in range(VARIANTS_PER_WINDOW):
                out[VARIANTS_PER_WINDOW * block + sample] = blocks[sample, block]
    return sample_words


@kernel
def expand_patterns(
    patterns: np.ndarray, pattern_indices: np.ndarray, row_indices: np.ndarray, calls: np.ndarray
) -> None:
    """Write each variant of a window to its row of packed hard `calls`, skipping row indices of -1."""
    blocks = np.empty((VARIANTS_PER_WINDOW, _BLOCKS_PER_TRANSPOSE), np.uint64)
    for start_byte in range(0, calls.shape[1], 8 * _BLOCKS_PER_TRANSPOSE):
        tile_patterns = pattern_indices[
            4 * start_byte : 4 * start_byte + VARIANTS_PER_WINDOW * _BLOCKS_PER_TRANSPOSE
        ]
        for block in range(len(tile_patterns) // VARIANTS_PER_WINDOW):
            for sample in range(VARIANTS_PER_WINDOW):
                blocks[sample, block] = patterns[tile_patterns[VARIANTS_PER_WINDOW * block + sample]]
        for sample in range(
            len(tile_patterns) // VARIANTS_PER_WINDOW * VARIANTS_PER_WINDOW,
            -(-len(tile_patterns) // VARIANTS_PER_WINDOW) * VARIANTS_PER_WINDOW,
        ):
            blocks[sample % VARIANTS_PER_WINDOW, sample // VARIANTS_PER_WINDOW] = (
                patterns[tile_patterns[sample]] if sample < len(tile_patterns) else ~np.uint64(0)
            )
        _transpose_calls(blocks)
        for variant in range(VARIANTS_PER_WINDOW):
            if row_indices[variant] >= 0:
                source = blocks[variant].view(np.uint8)
                target = calls[row_indices[variant]][start_byte : start_byte + 8 * _BLOCKS_PER_TRANSPOSE]
                for byte in range(len(target)):
                    target[byte] = source[byte]


@kernel
def find_patterns(sample_words: np.ndarray, max_pattern_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `sample_words`, most frequent first, and each sample's index among them.

    The array of patterns is empty if there are more than `max_pattern_count`.
    """
    hash_bits = 4
    while 1 << hash_bits < 4 * max_pattern_count:
        hash_bits += 1
    hash_table = np.full(1 << hash_bits, -1, np.int16)
    distinct_words = np.empty(max_pattern_count, np.uint64)
    counts = np.zeros(max_pattern_count, np.int32)
    pattern_indices = np.empty(len(sample_words), np.uint16)
    pattern_count = 0
    for sample in range(len(sample_words)):
        word = sample_words[sample]
        bucket = np.int64((word ^ (word >> np.uint64(29))) * _HASH_MULTIPLIER >> np.uint64(64 - hash_bits))
        while hash_table[bucket] >= 0 and distinct_words[hash_table[bucket]] != word:
            bucket = (bucket + 1) & (len(hash_table) - 1)
        if hash_table[bucket] < 0:
            if pattern_count == max_pattern_count:
                return distinct_words[:0], pattern_indices
            hash_table[bucket] = pattern_count
            distinct_words[pattern_count] = word
            pattern_count += 1
        pattern_indices[sample] = hash_table[bucket]
        counts[hash_table[bucket]] += 1
    ranks = _rank_by_count(counts[:pattern_count])
    patterns = np.empty(pattern_count, np.uint64)
    for pattern in range(pattern_count):
        patterns[ranks[pattern]] = distinct_words[pattern]
    for sample in range(len(pattern_indices)):
        pattern_indices[sample] = ranks[pattern_indices[sample]]
    return patterns, pattern_indices


@kernel
def _rank_by_count(counts: np.ndarray) -> np.ndarray:
    """Return each item's rank in descending order of `counts`, by a counting sort."""
    bucket_starts = np.zeros(_MAX_RANKED_COUNT + 2, np.int32)
    for count in counts:
        bucket_starts[max(_MAX_RANKED_COUNT - count, 0) + 1] += 1
    for bucket in range(_MAX_RANKED_COUNT):
        bucket_starts[bucket + 1] += bucket_starts[bucket]
    ranks = np.empty(len(counts), np.uint16)
    for item in range(len(counts)):
        bucket = max(_MAX_RANKED_COUNT - counts[item], 0)
        ranks[item] = bucket_starts[bucket]
        bucket_starts[bucket] += 1
    return ranks


@kernel
def delta_encode_patterns(patterns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each pattern's parent, and the changes from the parents to the patterns.

    The parent is the earlier pattern that differs in the fewest calls, and the first pattern's parent is all
    zeros. A change is one byte: 4 x variant + the XOR of the two calls, plus `_LAST_DELTA_FLAG` on a
    pattern's last change.
    """
    parents = np.zeros(len(patterns), np.uint8)
    changes = np.empty(VARIANTS_PER_WINDOW * len(patterns), np.uint8)
    change_count = 0
    for pattern in range(len(patterns)):
        word = patterns[pattern]
        nearest_key = MAX_PARENT_PATTERNS * (VARIANTS_PER_WINDOW + 1)
        for parent in range(min(pattern, MAX_PARENT_PATTERNS)):
            differing_bits = word ^ patterns[parent]
            nearest_key = min(
                nearest_key,
                MAX_PARENT_PATTERNS * count_bits((differing_bits | differing_bits >> _ONE) & EVEN_BITS)
                + parent,
            )
        parents[pattern] = nearest_key % MAX_PARENT_PATTERNS
        differing_bits = word ^ patterns[parents[pattern]] if pattern else word
        while True:
            variant = find_first_flagged_call(differing_bits) % VARIANTS_PER_WINDOW
            call_xor = differing_bits >> np.uint64(2 * variant) & np.uint64(3)
            differing_bits ^= call_xor << np.uint64(2 * variant)
            changes[change_count] = (
                4 * variant + np.int64(call_xor) + (0 if differing_bits else _LAST_DELTA_FLAG)
            )
            change_count += 1
            if not differing_bits:
                break
    return parents, changes[:change_count]


@kernel
def _delta_decode_patterns(
    parents: np.ndarray, changes: np.ndarray, patterns: np.ndarray, delta_steps: np.ndarray
) -> None:
    """Invert `delta_encode_patterns` into `patterns`, and write one row of `delta_steps` per change."""
    patterns[0] = 0
    target = 0
    starts_pattern = True
    for step in range(len(changes)):
        change = np.int64(changes[step])
        source = np.int64(parents[target]) if starts_pattern else target
        variant_code = change & 0x7C
        shift = np.uint64(variant_code >> 1)
        old_call = np.int64(patterns[source] >> shift) & 3
        patterns[target] = patterns[source] ^ (np.uint64(change & 3) << shift)
        delta_steps[step, STEP_SOURCE] = source
        delta_steps[step, STEP_TARGET] = target
        delta_steps[step, STEP_OLD_CALL] = variant_code + old_call
        delta_steps[step, STEP_NEW_CALL] = variant_code + (old_call ^ (change & 3))
        starts_pattern = bool(change >= _LAST_DELTA_FLAG)
        target += starts_pattern


@kernel
def gap_encode(dense: np.ndarray) -> np.ndarray:
    """Encode the non-zero bytes of `dense` as (2, entries): the gap from the previous entry, and the byte.

    A gap above 255 is split by entries whose byte is 0.
    """
    nonzero_indices = np.empty(len(dense) + 1, np.uint32)
    nonzero_count = 0
    for index in range(len(dense)):
        nonzero_indices[np.uint64(nonzero_count)] = index
        nonzero_count += dense[index] != 0
    entries = np.zeros((2, nonzero_count + len(dense) // 255), np.uint8)
    entry_count = 0
    previous_index = 0
    for index in nonzero_indices[:nonzero_count]:
        while index - previous_index > 255:
            entries[0, entry_count] = 255
            entry_count += 1
            previous_index += 255
        entries[0, entry_count] = index - previous_index
        entries[1, entry_count] = dense[index]
        entry_count += 1
        previous_index = int(index)
    return entries[:, :entry_count]


@kernel
def decode_window(
    encoded: np.ndarray,
    high_byte_count: int,
    pattern_count: int,
    pattern_indices: np.ndarray,
    patterns: np.ndarray,
    delta_steps: np.ndarray,
) -> None:
    """Decode one window into `pattern_indices`, `patterns` and `delta_steps`.

    `encoded` holds the low byte of each sample's pattern index, the gaps and then the values of
    `high_byte_count` gap-encoded high bytes, `pattern_count` parents, and the changes.
    """
    for sample in range(len(pattern_indices)):
        pattern_indices[sample] = encoded[sample]
    gaps = encoded[len(pattern_indices) :]
    after_gaps = gaps[high_byte_count:]
    sample_index = np.uint64(0)
    for entry in range(high_byte_count):
        sample_index += gaps[entry]
        pattern_indices[sample_index] += np.uint16(after_gaps[entry]) << 8
    _delta_decode_patterns(
        after_gaps[high_byte_count:], after_gaps[high_byte_count + pattern_count :], patterns, delta_steps
    )


@kernel
def split_dosages(dosages: np.ndarray, window_offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `dosages` (variants, samples) into dosages rounded to integer copies, and their remainders.

    The remainders are flattened in the order that `locate_remainder` decodes.
    """
    rounded_dosages = np.empty(dosages.shape, np.uint8)
    remainders = np.zeros(
        (-(-dosages.shape[1] // _SAMPLES_PER_TILE), VARIANTS_PER_WINDOW, _SAMPLES_PER_TILE), np.uint8
    )
    for row in range(len(dosages)):
        for tile in range(len(remainders)):
            tile_dosages = dosages[row][_SAMPLES_PER_TILE * tile : _SAMPLES_PER_TILE * (tile + 1)]
            tile_rounded = rounded_dosages[row][_SAMPLES_PER_TILE * tile :]
            tile_remainders = remainders[tile, window_offsets[row]]
            for sample in range(len(tile_dosages)):
                dosage = tile_dosages[sample]
                nearest = np.uint8(
                    DOSAGE_SCALE * (dosage > DOSAGE_SCALE // 2)
                    + DOSAGE_SCALE * (dosage > 3 * DOSAGE_SCALE // 2)
                )
                nearest = dosage if dosage == MISSING_DOSAGE else nearest
                tile_rounded[sample] = nearest
                tile_remainders[sample] = dosage - nearest
    return rounded_dosages, remainders.ravel()


@kernel
def locate_remainder(flat_index: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return the variant and sample of `flat_index` in an array of shape (tiles, 32, samples per tile)."""
    tile_size = np.uint64(_SAMPLES_PER_TILE)
    return flat_index // tile_size % np.uint64(VARIANTS_PER_WINDOW), flat_index // np.uint64(
        _SAMPLES_PER_TILE * VARIANTS_PER_WINDOW
    ) * tile_size + flat_index % tile_size


@kernel
def add_remainders(remainders: np.ndarray, row_indices: np.ndarray, dosages: np.ndarray) -> None:
    """Add a window's gap-encoded `remainders` to rounded `dosages` in place, skipping row indices of -1."""
    flat_index = np.uint64(0)
    for entry in range(remainders.shape[1]):
        flat_index += remainders[0, entry]
        variant, sample = locate_remainder(flat_index)
        if remainders[1, entry] and row_indices[variant] >= 0:
            dosages[row_indices[variant], sample] += remainders[1, entry]
