"""Subsampled inputs and results of a fit, which are stored with its weights and scores for the report."""

from typing import Any

import numpy as np

from prs_spark.methods.core.aligned_gwas import MarginalStatistics
from prs_spark.methods.core.candidates import CandidateSet

_PLOT_POINT_COUNT = 1000
_TRACE_POINT_COUNT = 70


def _round_values(values: np.ndarray) -> list[float]:
    """Round `values` to four significant digits, replacing NaN with 0."""
    return [float(f"{value:.4g}") for value in np.nan_to_num(values).tolist()]


def _subsample_evenly(rows: np.ndarray, max_count: int = _PLOT_POINT_COUNT) -> np.ndarray:
    """Return at most `max_count` evenly spaced elements of `rows`."""
    return rows[:: max(1, -(-len(rows) // max_count))]


def _subsample_with_peaks(values: np.ndarray) -> np.ndarray:
    """Return the index of the maximum in each bin of `values`, and as many evenly spaced indices."""
    bin_size = -(-len(values) // _PLOT_POINT_COUNT)
    bins = np.pad(values, (0, -len(values) % bin_size), constant_values=-np.inf).reshape(-1, bin_size)
    return np.union1d(
        bins.argmax(axis=1) + bin_size * np.arange(len(bins)), _subsample_evenly(np.arange(len(values)))
    )


def build_sd_plot_data(
    panel_sds: np.ndarray, implied_sds: np.ndarray, failed_mask: np.ndarray
) -> dict[str, list[Any]]:
    """Subsample the panel's and the implied genotype SDs, separately for passing and failing variants."""
    row_indices = np.concatenate(
        [
            _subsample_evenly(np.flatnonzero(~failed_mask)),
            _subsample_evenly(np.flatnonzero(failed_mask), _PLOT_POINT_COUNT // 4),
        ]
    )
    return {
        "panel": _round_values(panel_sds[row_indices]),
        "implied": _round_values(implied_sds[row_indices]),
        "failed": failed_mask[row_indices].tolist(),
    }


def build_manhattan_data(
    chromosomes: list[str], chrom: np.ndarray, pos: np.ndarray, neg_log10_p: np.ndarray
) -> dict[str, Any]:
    """Subsample variants in genome order for a Manhattan plot, retaining the peaks.

    `chrom` holds codes that increase with the chromosome, and `chromosomes` their names.
    """
    row_indices = _subsample_with_peaks(neg_log10_p)
    return {
        "chromosomes": chromosomes,
        "chrom": np.searchsorted(np.unique(chrom), chrom[row_indices]).tolist(),
        "pos": pos[row_indices].tolist(),
        "neg_log10_p": _round_values(neg_log10_p[row_indices]),
    }


def build_marginal_diagnostics(
    marginals: MarginalStatistics, chromosomes: list[str], effects: np.ndarray
) -> dict[str, Any]:
    """Build the data of the Manhattan plot, and of the plot of fitted `effects` against marginal ones."""
    row_indices = _subsample_with_peaks(abs(effects))
    return {
        "manhattan": build_manhattan_data(chromosomes, marginals.chrom, marginals.pos, marginals.neg_log10_p),
        "effects": {
            "marginal": _round_values(marginals.marginal_effects[row_indices]),
            "fitted": _round_values(effects[row_indices]),
        },
    }


def _round_options(options: dict[str, Any]) -> dict[str, float]:
    rounded_values = _round_values(np.array([*options.values()], float))
    return dict(zip(options, rounded_values, strict=True))


def build_candidate_diagnostics(method: str, candidates: CandidateSet) -> dict[str, Any]:
    """Build the data of the plots of tuning accuracy, annotation enrichment and MCMC traces."""
    records = [
        record
        for record in (*candidates.to_records(method), *candidates.intermediate_records)
        if np.isfinite(record.accuracy)
    ]
    sweep_indices = _subsample_evenly(np.arange(candidates.traces.shape[1]), _TRACE_POINT_COUNT)
    chain_traces = _subsample_evenly(candidates.traces[:, sweep_indices], 16)
    traces = (
        {"sweeps": sweep_indices.tolist(), "chains": list(map(_round_values, chain_traces))}
        if len(sweep_indices) > 1
        else {}
    )
    return {
        "tuning": [
            {
                "method": record.method,
                "options": _round_options(record.options),
                "r": round(float(record.accuracy), 5),
            }
            for record in records[:1500]
        ],
        "enrichment": [] if candidates.enrichment is None else candidates.enrichment.to_dicts(),
        "traces": traces,
    }
