"""A set of variant IDs as a bitmap, which is small enough to send to tasks."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class VariantBitmap:
    """A set in which bit i of `bits`, in little-endian order, stands for the ID `first_variant_id` + i."""

    first_variant_id: int  # a multiple of 8
    bits: np.ndarray

    @staticmethod
    def from_variant_ids(variant_ids: np.ndarray) -> "VariantBitmap":
        first_id = int(variant_ids.min()) // 8 * 8 if len(variant_ids) else 0
        is_member = np.zeros(int(variant_ids.max(initial=0)) - first_id + 1, bool)
        is_member[variant_ids - first_id] = True
        return VariantBitmap(first_id, np.packbits(is_member, bitorder="little"))

    def to_variant_ids(self) -> np.ndarray:
        """Return the variant IDs in ascending order."""
        offsets = np.flatnonzero(np.unpackbits(self.bits, bitorder="little"))
        return (offsets + self.first_variant_id).astype(np.int32)

    def intersects(self, other: "VariantBitmap") -> bool:
        first_id = max(self.first_variant_id, other.first_variant_id)
        bits, other_bits = (
            bitmap.bits[(first_id - bitmap.first_variant_id) // 8 :] for bitmap in (self, other)
        )
        return bool((bits[: len(other_bits)] & other_bits[: len(bits)]).any())

    def contains(self, variant_ids: np.ndarray) -> np.ndarray:
        """Flag the `variant_ids` that are in the set."""
        offsets = variant_ids - self.first_variant_id
        is_in_range = (offsets >= 0) & (offsets < 8 * len(self.bits))
        return is_in_range & (self.bits.take(offsets >> 3, mode="clip") >> (offsets & 7) & 1 == 1)
