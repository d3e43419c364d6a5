"""The degrees of kinship that a set of variants can distinguish from sampling noise.

With few variants, or those of one chromosome only, many unrelated pairs have the kinship of cousins.
"""

import numpy as np
from scipy.special import ndtri

# The minimum kinship coefficients of duplicates and of first-, second- and third-degree relatives.
MIN_KINSHIP_BY_DEGREE = 2 ** -np.arange(1.5, 5)

_SAMPLED_PAIR_COUNT = 128
_MAX_FALSE_PAIRS_PER_SAMPLE = 0.01  # the tolerated number of false positive pairs


def estimate_kinship_se(planes: np.ndarray) -> float:
    """Estimate the median standard error of a pair's kinship, from the bit `planes` of `kernels.kinship`.

    Kinship is k = sum(a) / sum(h), and its standard error is |a - k h| / sum(h). For each word of a stage,
    which holds one segment of the genome, a is hethet - 2 ibs0 and h counts the heterozygous calls of both
    samples. The variation between segments includes LD, but not the effect of ancestry, which they all share.
    """
    half_count = len(planes) // 2
    sample_indices = np.linspace(0, half_count - 1, min(half_count, _SAMPLED_PAIR_COUNT)).astype(int)
    hom1, carriers1 = np.moveaxis(planes[sample_indices], 2, 0)
    hom2, carriers2 = np.moveaxis(planes[sample_indices + half_count], 2, 0)
    het1 = carriers1 & ~hom1
    het2 = carriers2 & ~hom2

    def count_by_segment(bits: np.ndarray) -> np.ndarray:
        return np.bitwise_count(bits).sum(axis=1, dtype=np.int64)

    numerators = count_by_segment(het1 & het2) - 2 * count_by_segment(hom1 & hom2 & (carriers1 ^ carriers2))
    het_counts = count_by_segment(het1 & (hom2 | carriers2)) + count_by_segment(het2 & (hom1 | carriers1))
    total_hets = np.maximum(het_counts.sum(axis=1, keepdims=True), 1)
    kinship = numerators.sum(axis=1, keepdims=True) / total_hets
    standard_errors = np.linalg.norm((numerators - kinship * het_counts) / total_hets, axis=1)
    return float(np.median(standard_errors)) if half_count else 0.0


def count_resolvable_degrees(kinship_se: float, sample_count: int) -> int:
    """Count the thresholds in `MIN_KINSHIP_BY_DEGREE` that unrelated pairs rarely exceed by chance.

    `kinship_se` is the standard error of a pair's kinship, and pairs are formed from `sample_count` samples.
    """
    critical_z = -ndtri(2 * _MAX_FALSE_PAIRS_PER_SAMPLE / sample_count)
    return int(np.count_nonzero(critical_z * kinship_se <= MIN_KINSHIP_BY_DEGREE))
