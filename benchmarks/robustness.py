"""The default fit on GWAS that match their LD panel, and on GWAS that do not. It does not need Spark.

PRS_SPARK_PUBLIC_DATA names the directory of public files. Simulated traits use either real LD, from mosaics
of the real panel's samples, or the LD of `simulate`. Accuracy is R² as a fraction of h2.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from common import parse_arguments, print_measurements
from studies import (
    HeightStudy,
    InMemoryLdPanel,
    SimulatedPopulation,
    simulate_mosaic_dosages,
    simulate_population_dosages,
)

from prs_spark.methods import lassosum, prs_cs, ridge, sbayesrc
from prs_spark.methods.core import fit_checks, gwas_qc
from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.candidates import CandidateSet

VARIANT_COUNT = 5120
SAMPLE_COUNT = 10_000
# Each trait's h2, causal fraction and GWAS sample size.
TRAITS = [(0.004, 0.01, 400_000), (0.02, 0.002, 400_000), (0.02, 0.1, 400_000), (0.25, 0.01, 15_000)]


@dataclass(frozen=True)
class FitResult:
    effects: np.ndarray  # standardised, one per variant of the panel
    candidates: CandidateSet
    screening: gwas_qc.GwasScreening

    @staticmethod
    def from_gwas(gwas: AlignedGwas, method=sbayesrc, reject_outliers: bool = True) -> "FitResult":
        """Screen and fit `gwas`. `reject_outliers` omits variants that contradict their LD neighbours."""
        screening = gwas_qc.screen_gwas(gwas)
        method_input = (
            screening.gwas if reject_outliers else replace(screening.gwas, marginals=gwas.marginals)
        )
        candidates = method.fit(method_input, method.Options())
        effects = np.zeros(len(gwas.block_mapper.sd))
        effects[method_input.marginals.variant_ids] = candidates.effects[:, candidates.default_index or 0]
        return FitResult(effects, candidates, screening)

    def detect_problems(self, fst: float | None = None) -> dict[str, bool]:
        heritability = self.screening.heritability
        return {
            "panel": bool(fit_checks.check_panel_match(self.screening, fst, "", "")),
            "no_signal": not self.screening.gwas.has_signal,
            "impossible_h2": bool(fit_checks.check_heritability(self.candidates.h2, heritability, "")),
            "unconverged": not self.candidates.converged[self.candidates.default_index or 0],
        }


def print_summary(label: str, runs: list[dict[str, float]], **reducers: Callable) -> None:
    """Print the mean of each measurement in `runs`, and apply `reducers` to those that they name."""
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    extremes = {f"{reducer.__name__}_{name}": reducer(columns[name]) for name, reducer in reducers.items()}
    print_measurements(
        f"{label}, {len(runs)} runs",
        **{name: np.mean(values) for name, values in columns.items()},
        **extremes,
    )


def measure_reversed_signs(height: HeightStudy, seeds: range) -> None:
    """Compare fits of the height GWAS with and without a random fraction of its signs reversed."""
    panel = InMemoryLdPanel(height.dosages)
    scale = np.nan_to_num(height.scale)
    cases = [(sbayesrc, 0.03, True, seeds)]
    cases += [(sbayesrc, reversed_fraction, True, seeds[:5]) for reversed_fraction in (0.001, 0.01, 0.1)]
    cases += [(sbayesrc, 0.03, False, seeds[:3])]
    cases += [(method, 0.03, True, seeds[:3]) for method in (ridge, lassosum, prs_cs)]
    methods = dict.fromkeys(case[0] for case in cases)
    clean_fits = {
        method: FitResult.from_gwas(panel.align_gwas(height.z, height.n), method) for method in methods
    }
    for method, reversed_fraction, reject_outliers, case_seeds in cases:
        clean_weights = clean_fits[method].effects * scale
        runs = []
        for seed in case_seeds:
            signs = np.where(np.random.default_rng(seed).random(len(scale)) < reversed_fraction, -1, 1)
            fit = FitResult.from_gwas(panel.align_gwas(signs * height.z, height.n), method, reject_outliers)
            weights = fit.effects * scale
            runs.append(
                {
                    "r": np.corrcoef(weights @ height.dosages, clean_weights @ height.dosages)[0, 1],
                    "weight_ratio": abs(weights).max() / abs(clean_weights).max(),
                    "rejected": fit.screening.outlier_mask.mean() * reject_outliers,
                    "problem": any(fit.detect_problems().values()),
                }
            )
        method_name = method.__name__.split(".")[-1]
        label = f"{method_name}, {reversed_fraction:.1%} reversed{'' if reject_outliers else ', unchecked'}"
        print_summary(label, runs, r=min, weight_ratio=max)


def simulate_populations(height: HeightStudy, seed: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return, by type of LD, the dosages of a population and of 500 samples of another ancestry.

    The first 2,000 samples of the population are reserved for LD panels.
    """
    rng = np.random.default_rng(seed)
    region = replace(height, dosages=height.dosages[:VARIANT_COUNT], pos=height.pos[:VARIANT_COUNT])
    two_ancestry_dosages = simulate_population_dosages(
        VARIANT_COUNT, np.repeat([1, 0], [500, SAMPLE_COUNT]), seed, fst=0.1
    )
    return {
        "real LD": (
            simulate_mosaic_dosages(region, SAMPLE_COUNT, rng),
            simulate_mosaic_dosages(region, 500, rng, drift=0.1),
        ),
        "simulated LD": (two_ancestry_dosages[:, 500:], two_ancestry_dosages[:, :500]),
    }


def measure_clean_inputs(name: str, dosages: np.ndarray, seeds: range) -> None:
    """Print the accuracy and false alarm rate on valid GWAS, with panels of 378 and 2,000 samples."""
    with_large_panel = SimulatedPopulation.from_dosages(dosages, 2000)
    for population in (with_large_panel.with_panel(dosages[:, :378]), with_large_panel):
        runs = []
        for seed in seeds:
            for trait_index, (h2, causal_fraction, n) in enumerate(TRAITS):
                rng = np.random.default_rng([seed, trait_index])
                effects = population.simulate_effects(h2, causal_fraction, rng)
                gwas = population.panel.align_gwas(population.simulate_z_scores(effects, n, rng), n)
                fit = FitResult.from_gwas(gwas)
                unchecked = (
                    FitResult.from_gwas(gwas, reject_outliers=False)
                    if fit.screening.outlier_mask.any()
                    else fit
                )
                runs.append(
                    {
                        "accuracy": population.compute_accuracy(fit.effects, effects),
                        "unchecked": population.compute_accuracy(unchecked.effects, effects),
                        "rejected": fit.screening.outlier_mask.mean(),
                        "h2_over_truth": fit.candidates.h2 / h2,
                        "agreement": fit.candidates.summary["chain_agreement"],
                        "problem": any(fit.detect_problems(estimate_panel_fst(population)).values()),
                    }
                )
        print_summary(f"{name}, panel of {population.panel.sample_count}", runs, agreement=min)


def estimate_panel_fst(population: SimulatedPopulation) -> float | None:
    panel = population.panel
    sd = np.sqrt(2 * population.frequency * (1 - population.frequency))
    return gwas_qc.estimate_fst(
        sd[panel.polymorphic_indices], panel.frequency[panel.polymorphic_indices], panel.sample_count
    )


def measure_faulty_inputs(
    name: str, dosages: np.ndarray, other_ancestry_dosages: np.ndarray, seeds: range
) -> None:
    """Print the detection rates for a panel of another ancestry, a GWAS without signal, and a wrong N."""
    matched_population = SimulatedPopulation.from_dosages(dosages, 2000)
    n = 20_000
    cases = {
        "foreign panel": (matched_population.with_panel(other_ancestry_dosages), 0.2, n),
        "no signal": (matched_population, 0.0, n),
        "N divided by 10": (matched_population, 0.2, n / 10),
        "N multiplied by 10": (matched_population, 0.2, n * 10),
    }
    for label, (population, h2, reported_n) in cases.items():
        runs = []
        for seed in seeds:
            rng = np.random.default_rng(seed)
            effects = population.simulate_effects(h2, 0.02, rng)
            fit = FitResult.from_gwas(
                population.panel.align_gwas(population.simulate_z_scores(effects, n, rng), reported_n)
            )
            measurements = {"h2": fit.candidates.h2, "panel_by_ld_alone": fit.detect_problems()["panel"]}
            measurements |= {"accuracy": population.compute_accuracy(fit.effects, effects)} if h2 else {}
            runs.append(measurements | fit.detect_problems(estimate_panel_fst(population)))
        print_summary(f"{name}, {label}", runs)


def main() -> None:
    options = parse_arguments(__doc__, parts=["signs", "clean", "bad"], first=2000, runs=20)
    height = HeightStudy.read(Path(os.environ["PRS_SPARK_PUBLIC_DATA"]))
    seeds = range(options.first, options.first + options.runs)
    if "signs" in options.parts:
        measure_reversed_signs(height, seeds)
    for name, (dosages, other_ancestry_dosages) in simulate_populations(height, options.first).items():
        if "clean" in options.parts:
            measure_clean_inputs(name, dosages, seeds[:3])
        if "bad" in options.parts:
            measure_faulty_inputs(name, dosages, other_ancestry_dosages, seeds[:3])


if __name__ == "__main__":
    main()
