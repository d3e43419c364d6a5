"""Genotype windows decode to their input, and `PatternGenotypes` agree with `PackedGenotypes`."""

import numpy as np
import pyarrow as pa
import pytest
from support import pack_dosages, round_trip_genotypes, simulate_dosages, simulate_shared_patterns

from prs_spark.datasets.windows import (
    ShardGenotypes,
    decode_genotype_counts,
    decode_genotype_rows,
    encode_genotype_rows,
)
from prs_spark.kernels.pattern_genotypes import PatternGenotypes
from prs_spark.kernels.projection import to_lane_groups


def compute_moments(dosages):
    """Return each variant's call count, dosage sum and sum of squared dosages."""
    return [np.isfinite(dosages).sum(1), np.nansum(dosages, 1), np.nansum(dosages**2, 1)]


def simulate_mixed_dosages(rng, sample_count):
    """Return dosages (variants, samples) whose segments vary in LD, fractional dosages and missingness."""
    segments = []
    for _ in range(rng.integers(1, 7)):
        variant_count = rng.integers(1, 100)
        missing_rate = rng.choice([0, 0.002, 0.3, 1], p=[0.3, 0.4, 0.2, 0.1])
        if rng.random() < 0.25:
            segments.append(simulate_dosages(rng, variant_count, sample_count, missing_rate=missing_rate))
            continue
        segments.append(
            simulate_shared_patterns(
                rng, 96, sample_count, missing_rate, rng.choice([0, 0, 0.0005, 0.1, 0.9])
            )
        )
    dosages = np.vstack(segments)
    dosages[rng.random(len(dosages)) < 0.05] = rng.choice([0, 2, np.nan])
    return dosages


@pytest.mark.parametrize("seed", range(40))
def test_encoded_genotypes_decode_to_input(seed):
    rng = np.random.default_rng(seed)
    sample_count = [1, 3, 4, 31, 61, 256, 1027, 2048, 2049, 4099][seed % 10]
    dosages = simulate_mixed_dosages(rng, sample_count)
    variant_indices = np.arange(len(dosages)) + [0, 64, 13][seed % 3]
    if seed % 4 == 3:  # as in an appended batch
        variant_indices = np.sort(rng.choice(len(dosages) * 5 // 4 + 1, len(dosages), replace=False))
    row_order = rng.permutation(len(dosages)) if seed % 8 == 7 else np.arange(len(dosages))
    indices_by_chunk = np.split(row_order, np.unique(rng.integers(1, len(row_order) + 1, 4))[:-1])
    chunks = [
        (str(indices[0] // 200), ShardGenotypes(5, variant_indices[indices], pack_dosages(dosages[indices])))
        for indices in indices_by_chunk
    ]
    rows = pa.concat_batches(
        list(
            encode_genotype_rows(
                chunks, seed % 5 > 0, isolated_variants=variant_indices[::50] if seed % 7 == 0 else None
            )
        )
    )

    decoded_chunks = list(decode_genotype_rows(rows, sample_count, rng.choice([1, 100, 512])))
    actual_indices = np.concatenate([chunk.variant_indices for chunk in decoded_chunks])

    assert sorted(actual_indices) == list(variant_indices)

    actual_dosages = np.vstack([chunk.genotypes.to_dense().to_float_dosages() for chunk in decoded_chunks])

    np.testing.assert_array_equal(actual_dosages[actual_indices.argsort()], dosages)

    actual_indices, _, actual_moments = decode_genotype_counts(rows)

    np.testing.assert_allclose(actual_moments[:, actual_indices.argsort()], compute_moments(dosages))


def test_full_shard_with_thousands_of_patterns_decodes():
    dosages = simulate_shared_patterns(np.random.default_rng(0), 32, 32_768, 0.01, 0.05)
    dosages[0] = 2

    (chunk,) = round_trip_genotypes(dosages)

    assert chunk.genotypes.pattern_indices.max() > 5000
    np.testing.assert_array_equal(chunk.genotypes.to_dense().to_float_dosages(), dosages)
    np.testing.assert_allclose(chunk.genotypes.sum_moments(), compute_moments(dosages))


@pytest.mark.parametrize("fractional_rate", [0, 0.001, 0.2])
@pytest.mark.parametrize("sample_count", [45, 1030, 3000])
def test_sample_reductions_equal_dense_results(sample_count, fractional_rate):
    rng = np.random.default_rng(sample_count)
    dosages = simulate_shared_patterns(rng, 160, sample_count, 0.02, fractional_rate)

    (chunk,) = round_trip_genotypes(dosages)

    assert isinstance(chunk.genotypes, PatternGenotypes)

    sample_mask = rng.random(sample_count) < 0.7
    values = rng.normal(1, 1, (sample_count, 20)).astype(np.float32)

    for row_indices in (np.arange(160), np.arange(40, 90), np.array([150, 3, 17, 70])):
        row_dosages = dosages[row_indices]
        centre = rng.uniform(0, 2, len(row_indices))
        for genotypes in (chunk.genotypes.select_rows(row_indices), pack_dosages(row_dosages)):
            np.testing.assert_allclose(
                genotypes.sum_moments(sample_mask), compute_moments(row_dosages[:, sample_mask]), atol=1e-9
            )
            bounds, missing_indices = genotypes.find_missing_calls()
            assert [list(missing_indices[start:stop]) for start, stop in bounds] == [
                list(np.flatnonzero(np.isnan(row))) for row in row_dosages
            ]
            actual_products = genotypes.project(
                centre, to_lane_groups(values, sample_count, slice(sample_count))
            )
            expected_products = np.nan_to_num(row_dosages - centre[:, None]) @ values
            np.testing.assert_allclose(actual_products[:, :20], expected_products, atol=2e-6 * sample_count)


def test_to_compact_releases_unselected_variants():
    (chunk,) = round_trip_genotypes(simulate_shared_patterns(np.random.default_rng(0), 320, 400))

    assert chunk.genotypes.to_compact() is chunk.genotypes
    assert chunk.genotypes.select_rows(slice(0, 320, 32)).to_compact().data.nbytes == 10 * 100


def test_window_is_one_row_when_input_is_fragmented():
    genotypes = pack_dosages(simulate_shared_patterns(np.random.default_rng(0), 96, 400))
    chunks = [
        ("1", ShardGenotypes(0, np.arange(96), genotypes).take_rows(slice(start, start + 7)))
        for start in range(0, 96, 7)
    ]

    (rows,) = encode_genotype_rows(chunks, compress=True)

    assert rows["variant"].to_pylist() == [0, 32, 64]
    assert rows["patterns"].null_count == 0


def test_window_is_stored_dense_when_patterns_save_no_space():
    rng = np.random.default_rng(0)

    for dosages in (
        simulate_dosages(rng, 32, 2000),
        simulate_shared_patterns(rng, 32, 2000, fractional_rate=0.9),
    ):
        assert not isinstance(round_trip_genotypes(dosages)[0].genotypes, PatternGenotypes)


def test_rare_variants_are_stored_in_under_8_percent_of_packed_size():
    for variant_count in (2, 32):
        frequency = np.resize([0.002, 0.998], (variant_count, 1))
        genotypes = pack_dosages(
            np.random.default_rng(0).binomial(2, frequency, (variant_count, 8000)).astype(float)
        )
        (rows,) = encode_genotype_rows(
            [("1", ShardGenotypes(0, np.arange(variant_count), genotypes))], compress=True
        )
        assert rows["patterns"].nbytes + rows["cells"].nbytes < 0.08 * genotypes.data.size
