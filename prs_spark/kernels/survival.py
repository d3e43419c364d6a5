"""Risk-set sums for Cox regression, and O(n log n) counting of concordant pairs for Harrell's C."""

import numpy as np

from prs_spark.kernels import kernel


@kernel
def sum_by_bin(
    predictors: np.ndarray, weights: np.ndarray, bin_indices: np.ndarray, bin_count: int
) -> np.ndarray:
    """Return the weighted sums of `predictors` (predictors, samples) in each bin, as (bins, predictors)."""
    sums = np.zeros((bin_count, len(predictors)))
    for sample in range(len(bin_indices)):
        weight = weights[sample]
        for predictor in range(len(predictors) if weight else 0):
            sums[bin_indices[sample], predictor] += weight * predictors[predictor, sample]
    return sums


@kernel
def compute_linear_predictor(coefficients: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Return `coefficients @ predictors` in float64, where `predictors` is (predictors, samples).

    Samples with equal predictors get exactly equal results, which BLAS does not guarantee.
    """
    out = np.zeros(predictors.shape[1])
    for start in range(0, len(out), 2048):
        tile = out[start : start + 2048]
        for predictor in range(len(predictors)):
            values = predictors[predictor, start : start + 2048]
            for sample in range(len(tile)):
                tile[sample] += coefficients[predictor] * values[sample]
    return out


@kernel
def _count_lower_ranks(fenwick_tree: np.ndarray, rank: int) -> int:
    """Return the number of points in `fenwick_tree` whose rank is below `rank`."""
    total = 0
    while rank > 0:
        total += fenwick_tree[rank]
        rank &= rank - 1
    return total


@kernel
def count_net_concordant_pairs(
    times: np.ndarray, ranks: np.ndarray, query_times: np.ndarray, query_ranks: np.ndarray, rank_count: int
) -> np.ndarray:
    """Count, for each query, the earlier points of lower rank minus the earlier points of higher rank.

    `times` and `query_times` must be sorted, and all ranks must be below `rank_count`.
    """
    fenwick_tree = np.zeros(rank_count + 1, np.int32)  # a Fenwick tree of the counts by rank
    counts_by_rank = np.zeros(rank_count, np.int32)
    net_counts = np.empty(len(query_times), np.int64)
    added_count = 0
    for query in range(len(net_counts)):
        while added_count < len(times) and times[added_count] < query_times[query]:
            counts_by_rank[ranks[added_count]] += 1
            node = np.int64(ranks[added_count]) + 1
            while node <= rank_count:
                fenwick_tree[node] += 1
                node += node & -node
            added_count += 1
        net_counts[query] = (
            2 * _count_lower_ranks(fenwick_tree, int(query_ranks[query]))
            + counts_by_rank[query_ranks[query]]
            - added_count
        )
    return net_counts
