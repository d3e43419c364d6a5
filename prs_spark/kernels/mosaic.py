"""Simulated genotypes of samples whose two haplotypes each copy a founder haplotype."""

import numpy as np

from prs_spark.kernels import kernel


@kernel
def copy_founder_alleles(founder_indices: np.ndarray, clades: np.ndarray, out: np.ndarray) -> None:
    """Write the packed hard calls of the simulated samples to `out` (variants, bytes).

    `founder_indices` is (2, 4, bytes): per haplotype, the founder of each of a byte's four samples. The
    founders with `clades[variant, 0] <= founder < clades[variant, 1]` carry the variant's allele.
    """
    for variant in range(len(clades)):
        clade_start = np.uint16(clades[variant, 0])
        clade_size = np.uint16(clades[variant, 1] - clade_start)
        row = out[variant]
        row[:] = 0
        for sample_in_byte in range(4):
            one_copy = np.uint8(1 << 2 * sample_in_byte)
            first_founders = founder_indices[0, sample_in_byte]
            second_founders = founder_indices[1, sample_in_byte]
            for byte in range(len(row)):
                row[byte] += (
                    one_copy if np.uint16(first_founders[byte] - clade_start) < clade_size else np.uint8(0)
                ) + (one_copy if np.uint16(second_founders[byte] - clade_start) < clade_size else np.uint8(0))
