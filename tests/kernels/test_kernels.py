"""Kernels on packed genotypes equal dense NumPy computations."""

import json
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from support import pack_dosages, round_trip_genotypes, simulate_shared_patterns

from prs_spark.kernels.pattern_genotypes import PatternGenotypes
from prs_spark.scoring.accumulators import KernelPlan, ScoreAccumulator, SparseTerms, allocate_score_arrays
from prs_spark.scoring.terms import ScoreTerms


def add_dosage_noise(rng, dosages):
    """Perturb 30% of the hard calls, and round the result to the stored precision of 1/127."""
    noise = rng.normal(0, 0.2, dosages.shape) * (rng.random(dosages.shape) < 0.3)
    return np.rint(np.clip(dosages + noise, 0, 2) * 127) / 127


@pytest.mark.parametrize("sample_count", [1, 3, 4, 61, 1027])
@pytest.mark.parametrize("is_fractional", [False, True])
def test_packed_genotype_operations_match_dense_dosages(sample_count, is_fractional):
    rng = np.random.default_rng(sample_count)
    frequencies = np.array([0, 0.002, 0.05, 0.5, 0.99, 1, 0.3])
    dosages = rng.binomial(2, frequencies[:, None], (7, sample_count)).astype(float)
    dosages[rng.random(dosages.shape) < 0.02] = dosages[-1] = np.nan
    dosages = add_dosage_noise(rng, dosages) if is_fractional else dosages
    genotypes = pack_dosages(dosages)
    sample_order = rng.permutation(sample_count)
    swap_mask = rng.random(7) < 0.5

    np.testing.assert_allclose(
        genotypes.select_samples(sample_order).to_float_dosages(), dosages[:, sample_order]
    )
    np.testing.assert_allclose(
        genotypes.swap_alleles(swap_mask).to_float_dosages(),
        np.where(swap_mask[:, None], 2 - dosages, dosages),
        atol=1e-12,
    )
    np.testing.assert_allclose(
        genotypes.sum_moments(),
        [np.isfinite(dosages).sum(1), np.nansum(dosages, 1), np.nansum(dosages**2, 1)],
    )


def make_random_terms(rng, variant_count, term_count, model_indices, is_additive=True):
    """Draw `term_count` terms with random variants, allele orientations, imputed values and weights."""
    coding = np.tile([0.0, 1, 2], (term_count, 1)) if is_additive else rng.normal(size=(term_count, 3))
    coding = np.where(rng.random((term_count, 1)) < 0.5, coding, coding[:, ::-1])
    variant_ids = np.sort(rng.choice(variant_count, term_count)).astype(np.int32)
    return ScoreTerms(
        variant_ids,
        np.column_stack([coding, rng.uniform(0, 2, term_count)]),
        rng.normal(size=(term_count, len(model_indices))),
        np.array(model_indices),
    )


def compute_dense_scores(term_sets, dosages):
    """Compute the expected scores (models, samples) in NumPy."""
    scores = np.zeros((max(terms.model_indices.max() for terms in term_sets) + 1, dosages.shape[1]))
    for terms in term_sets:
        coded_dosages = [
            np.where(np.isnan(variant_dosages), coding[3], np.interp(variant_dosages, [0, 1, 2], coding[:3]))
            for variant_dosages, coding in zip(dosages[terms.variant_ids], terms.coding, strict=True)
        ]
        scores[terms.model_indices] += terms.weights.T @ np.array(coded_dosages)
    return scores


def compute_packed_scores(term_sets, chunks, split_points=()):
    """Compute the scores (models, samples) with the kernels, one range of variant IDs at a time.

    As in a task, small models are passed as `SparseTerms`, and large ones as several sets of terms.
    """
    model_indices = np.arange(max(terms.model_indices.max() for terms in term_sets) + 1)
    totals, missing_variance = allocate_score_arrays(len(model_indices), chunks[0][1].sample_count)
    for start, stop in pairwise([0, *split_points, 1 << 30]):
        range_term_sets = [
            terms[(terms.variant_ids >= start) & (terms.variant_ids < stop)] for terms in term_sets
        ]
        task_term_sets = [
            SparseTerms.from_dense(terms) for terms in range_term_sets if len(terms.variant_ids) < 100
        ]
        task_term_sets += [
            terms[np.arange(parity, len(terms.variant_ids), 2)]
            for terms in range_term_sets
            if len(terms.variant_ids) >= 100
            for parity in (0, 1)
        ]
        accumulator = ScoreAccumulator(
            KernelPlan.from_terms(task_term_sets, model_indices), totals, missing_variance
        )
        for variant_ids, genotypes in chunks:
            accumulator.add_genotypes(variant_ids, genotypes)
        accumulator.finalise_scores()
    return totals[:, : chunks[0][1].sample_count]


def split_into_chunks(rng, dosages, chunk_size, uses_patterns):
    """Return (variant IDs, genotypes) chunks, with the chunks and their variants in random order."""
    if not uses_patterns:
        genotypes, variant_order = pack_dosages(dosages), rng.permutation(len(dosages)).astype(np.int32)
        return [
            (variant_ids, genotypes.select_rows(variant_ids))
            for variant_ids in np.split(variant_order, range(chunk_size, len(variant_order), chunk_size))
        ]
    chunks = [
        chunk.take_rows(rng.permutation(len(chunk.variant_indices)))
        for chunk in round_trip_genotypes(dosages, variants_per_chunk=chunk_size)
    ]
    assert all(isinstance(chunk.genotypes, PatternGenotypes) for chunk in chunks)
    return [
        (chunks[chunk_index].variant_indices, chunks[chunk_index].genotypes)
        for chunk_index in rng.permutation(len(chunks))
    ]


@pytest.mark.parametrize("uses_patterns", [False, True])
@pytest.mark.parametrize("is_fractional", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_dense_sum_for_any_variant_order_and_partitioning(uses_patterns, is_fractional, seed):
    rng = np.random.default_rng(seed)
    dosages = simulate_shared_patterns(rng, 6000, [37, 530, 64][seed], 0.03, 0.25 * is_fractional)
    term_sets = [
        make_random_terms(rng, 6000, 5000, range(21)),
        make_random_terms(rng, 6000, 4000, [21]),
        make_random_terms(rng, 6000, 3000, [22, 23]),
        make_random_terms(rng, 6000, 3000, [24], is_additive=False),
        *(make_random_terms(rng, 6000, term_count, [25 + term_count]) for term_count in range(1, 40)),
    ]
    expected_scores = compute_dense_scores(term_sets, dosages)
    chunks = split_into_chunks(rng, dosages, [256, 1000, 77][seed], uses_patterns)

    actual_scores = compute_packed_scores(term_sets, chunks, [1000, 1100, 4000] if seed == 2 else [])

    tolerances = (6e-6 if is_fractional else 3e-6) * expected_scores.std(axis=1)
    assert (abs(actual_scores - expected_scores).max(axis=1) <= tolerances).all()


@pytest.mark.parametrize("model_count", [1, 16])
def test_rounding_error_is_below_1e_5_sd_for_a_million_positive_weights(model_count):
    rng = np.random.default_rng(1)
    dosages = rng.binomial(2, rng.uniform(0.05, 0.5, (1 << 20, 1)), (1 << 20, 24)).astype(np.uint8)
    weights = rng.exponential(size=(len(dosages), model_count))
    coding = np.column_stack([np.tile([0.0, 1, 2], (len(dosages), 1)), dosages.mean(axis=1)])
    terms = [ScoreTerms(np.arange(len(dosages), dtype=np.int32), coding, weights, np.arange(model_count))]
    expected_scores = weights.T @ dosages

    actual_scores = compute_packed_scores(terms, split_into_chunks(rng, dosages, 4096, uses_patterns=False))

    assert abs(actual_scores - expected_scores).max() < 1e-5 * expected_scores.std(axis=1).min()


CACHE_SCRIPT = """
import json, sys
import numpy as np
from prs_spark.kernels import kernel

@kernel
def double_values(values):
    return 2 * values

@kernel
def sum_doubled_values(values):
    return double_values(values).sum()

results = [double_values(np.arange(4.0)).tolist()]
if "--sum" in sys.argv:
    results.append(sum_doubled_values(np.arange(4.0)))
print(json.dumps([results, len(double_values.stats.cache_hits)]))
"""


def test_an_uncached_kernel_compiles_with_a_callee_from_the_cache(tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(CACHE_SCRIPT)

    outputs = [subprocess.check_output([sys.executable, script_path, *flags]) for flags in ([], ["--sum"])]

    assert list(map(json.loads, outputs)) == [[[[0, 2, 4, 6]], 0], [[[0, 2, 4, 6], 12], 1]]


THREAD_LIMIT_SCRIPT = """
import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits
from prs_spark.kernels.blas import add_product

with threadpool_limits(1):
    add_product(np.ones((2, 2)), np.ones((2, 2)), np.zeros((2, 2), order="F"))
    print(max((library["num_threads"] for library in threadpool_info()), default=1))
"""


def test_thread_limit_applies_to_scipy_blas_before_its_first_call(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")

    assert int(subprocess.check_output([sys.executable, "-c", THREAD_LIMIT_SCRIPT])) == 1
