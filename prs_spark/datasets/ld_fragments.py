"""The split of an LD block's correlation triangle into fragments, each a row of the `blocks` table."""

FRAGMENT_BYTES = 1 << 16


def count_block_fragments(variant_count: int) -> int:
    """Return the number of rows that store an LD block of `variant_count` variants."""
    triangle_bytes = variant_count * (variant_count - 1)  # n(n - 1) / 2 correlations of 2 bytes each
    return max(1, -(-triangle_bytes // FRAGMENT_BYTES))
