"""Greedy LD clumping for several parameter settings at once.

`thresholds` has one column per setting. Its rows are the r² threshold, the window in base pairs and the
minimum INFO score.
"""

import numpy as np

from prs_spark.kernels import kernel


@kernel
def clump_block(
    ld: np.ndarray,
    positions: np.ndarray,
    priority_order: np.ndarray,
    excluded_mask: np.ndarray,
    thresholds: np.ndarray,
) -> np.ndarray:
    """Return the mask (settings, variants) of the variants that clumping retains in one LD block.

    Variants are visited in `priority_order`. Each retained variant removes those within the window whose r²
    with it exceeds the threshold. Variants in `excluded_mask` (settings, variants) are not retained and
    remove no others. `positions` must be sorted.
    """
    eligible_mask = ~excluded_mask
    retained_mask = np.zeros(excluded_mask.shape, np.bool_)
    for variant in priority_order:
        ld_row = ld[variant]
        for setting in range(len(eligible_mask)):
            if eligible_mask[setting, variant]:
                retained_mask[setting, variant] = True
                start = np.searchsorted(positions, positions[variant] - thresholds[1, setting])
                stop = np.searchsorted(positions, positions[variant] + thresholds[1, setting], side="right")
                window_correlations = ld_row[start:stop]
                window_eligible_mask = eligible_mask[setting][start:stop]
                max_r2 = np.float32(thresholds[0, setting])
                for neighbour in range(len(window_correlations)):
                    window_eligible_mask[neighbour] &= (
                        window_correlations[neighbour] * window_correlations[neighbour] <= max_r2
                    )
    return retained_mask


@kernel
def exclude_across_blocks(
    stronger_indices: np.ndarray,
    weaker_indices: np.ndarray,
    r2: np.ndarray,
    positions: np.ndarray,
    retained_mask: np.ndarray,
    thresholds: np.ndarray,
    excluded_mask: np.ndarray,
) -> None:
    """Set `excluded_mask` for each variant that a retained, stronger variant in another LD block removes.

    `stronger_indices`, `weaker_indices` and `r2` describe the pairs of variants that span two blocks. Both
    masks have the shape (variants, settings).
    """
    for pair in range(len(r2)):
        is_stronger_retained = retained_mask[stronger_indices[pair]]
        is_weaker_excluded = excluded_mask[weaker_indices[pair]]
        distance = abs(positions[stronger_indices[pair]] - positions[weaker_indices[pair]])
        for setting in range(len(is_stronger_retained)):
            is_weaker_excluded[setting] |= (
                is_stronger_retained[setting]
                & (r2[pair] > thresholds[0, setting])
                & (distance <= thresholds[1, setting])
            )
