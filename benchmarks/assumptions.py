"""False alarms and power of the checks for overlap, confounding, separation and cumulative incidence.

Usage: python benchmarks/assumptions.py [BED ...]. Each BED adds real genotypes to the overlap check.
"""

import sys
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from scipy.sparse.linalg import svds
from scipy.special import expit

from prs_spark.engine.subsampling import MAX_SAMPLES, MAX_VARIANTS, draw_subset
from prs_spark.formats.incidence import may_be_cumulative
from prs_spark.stats.accuracy import ScoreEvaluator
from prs_spark.stats.hazards import HazardEvaluator
from prs_spark.stats.overlap import (
    StructureTest,
    estimate_residual_structure,
    find_shared_loadings,
    is_overlap_detectable,
)
from prs_spark.stats.regression import NullModel

REPLICATES = 300
HERITABILITY = 0.3
RNG = np.random.default_rng(0)


def read_bed(path: Path) -> np.ndarray:
    """Return the standardised genotypes (variants, samples) of the common variants in `path`."""
    sample_count = len(path.with_suffix(".fam").read_text().splitlines())
    packed = np.fromfile(path, np.uint8, offset=3).reshape(-1, -(-sample_count // 4))
    codes = (packed[:, :, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3).reshape(len(packed), -1)
    dosages = np.array([2, np.nan, 1, 0], np.float32)[codes[:, :sample_count]]
    centred = np.nan_to_num(dosages - np.nanmean(dosages, axis=1, keepdims=True))
    centred = centred[centred.std(axis=1) > 0.2]
    return centred / centred.std(axis=1, keepdims=True)


def measure_overlap(label: str, genotypes: np.ndarray, pc_count: int) -> None:
    variant_count, sample_count = genotypes.shape
    pcs = svds(genotypes, max(pc_count, 1), rng=RNG)[2].T
    covariates = pcs[:, :pc_count]
    variant_indices = draw_subset(np.arange(variant_count), MAX_VARIANTS)
    sample_indices = draw_subset(np.arange(sample_count), MAX_SAMPLES)
    dosages = genotypes[np.ix_(variant_indices, sample_indices)]
    dosage_halves = tuple(np.split(dosages, [np.searchsorted(variant_indices, variant_count // 2)]))
    components = genotypes[variant_indices].T @ find_shared_loadings(dosage_halves)
    structure = estimate_residual_structure(
        dosage_halves, covariates[sample_indices], components[sample_indices]
    )
    print(f"overlap, {label}, {pc_count} PCs: {components.shape[1]} shared components, {structure}")

    effects = RNG.standard_normal((REPLICATES, variant_count), np.float32)
    genetic_values = effects @ genotypes
    genetic_values *= HERITABILITY**0.5 / genetic_values.std(axis=1, keepdims=True)
    traits = genetic_values + (1 - HERITABILITY) ** 0.5 * RNG.normal(size=genetic_values.shape)
    designs = covariates, np.hstack([covariates, components])
    null_models = [NullModel.from_trait(traits[0], design, False) for design in designs]

    def create_test(y: np.ndarray) -> StructureTest:
        covariate_model, structure_model = (
            replace(model, residuals=model.residualise_scores(y[None])[0]) for model in null_models
        )
        return StructureTest(covariate_model, structure_model, structure)

    noise = RNG.standard_normal(effects.shape, np.float32)
    cases = {
        "true effects": (traits, effects),
        "independent GWAS": (traits, effects + noise),
        "GWAS of these samples": (
            traits,
            null_models[0].residualise_scores(traits).astype(np.float32) @ genotypes.T,
        ),
    }
    if components.size and not pc_count:  # an environmental effect along PC1, in the GWAS too
        # The loadings come from these samples, so with far more variants than samples this is overlap too.
        ancestry = pcs[:, 0] / pcs[:, 0].std()
        loadings = genotypes @ ancestry
        cases["stratified GWAS"] = (traits + ancestry, effects + 3 * noise + 3 * loadings / loadings.std())
    halves = (slice(variant_count // 2), slice(variant_count // 2, None))
    for case, (case_traits, weights) in cases.items():
        scores = np.stack([weights[:, half] @ genotypes[half] for half in halves], axis=1).astype(float)
        alarms = Counter(overlap=0, confounding=0)
        for half_scores, test in zip(scores, map(create_test, case_traits), strict=True):
            partial_r = test.structure_model.compute_partial_r(half_scores.sum(axis=0)[None])
            is_detectable = is_overlap_detectable(partial_r, sample_count)[0]
            if is_detectable and test.estimate_overlap_fraction(half_scores, 1):
                alarms["overlap"] += 1
            elif test.find_confounded_r2(half_scores.sum(axis=0)):
                alarms["confounding"] += 1
        print(f"  {case}, of {REPLICATES}: {dict(alarms)}")


def measure_separation() -> None:
    alarms: Counter[str] = Counter()
    settings = list(product([200, 2000], [-1, -3], [0, 0.5, 1.5], range(25)))
    for sample_count, intercept, log_ratio, _ in settings:
        score, *covariates = RNG.normal(size=(6, sample_count))
        y = 1.0 * (RNG.random(sample_count) < expit(intercept + log_ratio * score + covariates[0] / 2))
        y[:5] = np.maximum(y[:5], y.sum() < 5)
        times = np.column_stack([np.zeros(sample_count), RNG.uniform(1, 10, sample_count)])
        alarms["logistic"] += ScoreEvaluator(y, np.transpose(covariates), True, None)(score).is_separated
        alarms["Cox"] += HazardEvaluator(y, times, np.transpose(covariates))(score).is_separated
    print(f"separation, of {len(settings)} fits each: {dict(alarms)}")


def create_rates(family: str) -> np.ndarray:
    """Return random yearly rates from birth to 80, with a lifetime risk of 0.3% to 50%."""
    ages = np.arange(80) + 0.5
    rates = {
        "Gompertz": 2 ** (ages / RNG.uniform(5, 30)),
        "Weibull": ages ** RNG.uniform(1, 6),
        "logistic": expit((ages - RNG.uniform(45, 75)) / RNG.uniform(4, 12)),
        "peaked": np.exp(-(((ages - RNG.uniform(30, 80)) / RNG.uniform(15, 30)) ** 2) / 2),
    }[family]
    return rates * -np.log1p(-np.exp(RNG.uniform(np.log(0.003), np.log(0.5)))) / rates.sum()


def measure_cumulative() -> None:
    for family, first_age in product(["Gompertz", "Weibull", "logistic", "peaked"], [0, 20, 30, 40, 50]):
        alarms: Counter[str] = Counter()
        for band_years in [1, 5, 10] * 50:
            rates = create_rates(family).reshape(-1, band_years).mean(axis=1)
            first_band = first_age // band_years
            ages = np.arange(first_age, 80, band_years)
            for label, values in {
                "rates": rates[first_band:],
                "rates with 2% noise": rates[first_band:] * RNG.normal(1, 0.02, len(ages)),
                "accumulated from the first age": -np.expm1(-band_years * rates[first_band:].cumsum()),
                "accumulated from birth": -np.expm1(-band_years * rates.cumsum())[first_band:],
            }.items():
                alarms[label] += may_be_cumulative(ages, values)
        print(f"cumulative incidence, of 150 {family} tables from age {first_age}: {dict(alarms)}")


if __name__ == "__main__":
    measure_overlap("unlinked variants", RNG.standard_normal((2000, 2000), np.float32), 0)
    for bed in map(Path, sys.argv[1:]):
        real_genotypes = read_bed(bed)
        for pc_count in (0, 10):
            measure_overlap(bed.stem, real_genotypes, pc_count)
    measure_separation()
    measure_cumulative()
