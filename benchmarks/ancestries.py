"""Accuracy in African samples of fits on a European GWAS, an African GWAS of 20% of its size, and both.

Genotypes come from a coalescent model with a population split and a European bottleneck. `--shared` is the
genetic correlation between the European and African traits; at 1, their per-allele effects are equal.
Accuracy is defined in methods.py. Fits are tuned on African samples unless labelled as untuned.
"""

from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import msprime
import numpy as np
import polars as pl
from coalescent import CoalescentStudy, simulate_packed_calls, simulate_recombination_map
from common import clear_directory, create_executor, parse_arguments, print_measurements, time_call

import prs_spark
from prs_spark.kernels.genotype_matrix import PackedGenotypes

_SEGMENT_LENGTH_BP, _VARIANTS_PER_SEGMENT = 2_500_000, 1000
SAMPLE_SLICES_BY_GROUP = {
    "EUR panel": slice(0, 2000),
    "EUR gwas": slice(2000, 22_000),
    "AFR panel": slice(22_000, 24_000),
    "AFR gwas": slice(24_000, 28_000),
    "tune": slice(28_000, 30_000),
    "test": slice(30_000, 34_000),
}


def _simulate_segment(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed calls and positions of one independent segment in both populations."""
    rng, demography = np.random.default_rng(seed), msprime.Demography()
    demography.add_population(name="EUR", initial_size=30_000, growth_rate=0.0035)
    demography.add_population(name="AFR", initial_size=14_000, initially_active=True)
    demography.add_population_parameters_change(time=900, population="EUR", initial_size=2000, growth_rate=0)
    demography.add_population_split(time=2000, derived=["EUR"], ancestral="AFR")
    trees = msprime.sim_ancestry(
        {"EUR": 22_000, "AFR": 12_000},
        demography=demography,
        recombination_rate=simulate_recombination_map(rng, _SEGMENT_LENGTH_BP),
        random_seed=seed,
    )
    return simulate_packed_calls(
        trees, rng, _VARIANTS_PER_SEGMENT, seed, [trees.samples(0), trees.samples(1)]
    )


def simulate_study(directory: Path, variant_count: int, seed: int) -> CoalescentStudy:
    directory.mkdir(exist_ok=True)
    with get_context("spawn").Pool() as pool:
        calls, pos = zip(
            *pool.map(_simulate_segment, 1 + 1000 * seed + np.arange(variant_count // _VARIANTS_PER_SEGMENT)),
            strict=True,
        )
    pos = np.concatenate(
        [segment_pos + 1 + _SEGMENT_LENGTH_BP * index for index, segment_pos in enumerate(pos)]
    )
    sites = pl.DataFrame({"chrom": 1, "cm": 0, "pos": pos, "a1": "A", "a2": "G"})
    return CoalescentStudy(
        directory,
        sites.with_columns(id=pl.format("rs{}", "pos")),
        PackedGenotypes(np.vstack(calls), 2, 34_000),
    )


def main() -> None:
    options = parse_arguments(
        __doc__,
        variants=8000,
        h2=0.08,
        seeds=[1, 2],
        traits=["0.2%", "2%"],
        shared=[1.0, 0.5],
        methods=["auto", "prs-cs"],
    )
    executor, runs, ancestries = create_executor(), [], ["EUR", "AFR"]
    for seed in options.seeds:
        directory = options.data / f"ancestries{seed}"
        study = simulate_study(directory, options.variants, seed)
        tuning_cohort = prs_spark.import_genotypes(
            executor,
            study.write_bed("tune", SAMPLE_SLICES_BY_GROUP["tune"]),
            out=clear_directory(directory / "tune"),
        )
        panels = {
            name: prs_spark.ld(
                executor,
                study.write_bed(name, SAMPLE_SLICES_BY_GROUP[f"{name} panel"]),
                min_maf=0.005,
                out=clear_directory(directory / name),
            )
            for name in ancestries
        }
        for trait, genetic_correlation in product(options.traits, options.shared):
            genetic_values, y = study.simulate_trait(trait, options.h2, seed)
            tuning = {
                "tune": tuning_cohort,
                "pheno": study.write_pheno("pheno", y, SAMPLE_SLICES_BY_GROUP["tune"]),
                "trait": "y",
            }
            independent_y = study.simulate_trait(trait, options.h2, seed + 1000)[1]
            traits = {
                "EUR": genetic_correlation * y + np.sqrt(1 - genetic_correlation**2) * independent_y,
                "AFR": y,
            }
            gwas = {
                name: study.write_gwas(f"{name}_gwas", traits[name], SAMPLE_SLICES_BY_GROUP[f"{name} gwas"])
                for name in ancestries
            }
            fits = {
                f"{method} on {name}": (method, [name], tuning)
                for method in options.methods
                for name in ancestries
            }
            joint_methods = [method.replace("prs-cs", "prs-csx") for method in options.methods]
            fits |= {method: (method, ancestries, tuning) for method in joint_methods}
            fits |= {"auto, untuned": ("auto", ancestries, {})}
            weights, seconds_by_fit = {}, {}
            for label, (method, fit_ancestries, tuning_options) in fits.items():
                inputs = {
                    "sumstats": [gwas[name] for name in fit_ancestries],
                    "ld": [panels[name] for name in fit_ancestries],
                }
                fit = partial(
                    prs_spark.fit, executor, method=method, out=clear_directory(directory / "weights")
                )
                seconds_by_fit[label] = time_call(partial(fit, **inputs, **tuning_options))
                weights[label] = study.read_weights(prs_spark.info(executor, directory / "weights"))
            runs.append(study.compute_accuracy(weights, genetic_values, SAMPLE_SLICES_BY_GROUP["test"]))
            runs[-1]["best single"] = max(value for label, value in runs[-1].items() if " on " in label)
            print_measurements(
                f"seed {seed}, {trait}, correlation {genetic_correlation}",
                **runs[-1],
                seconds=seconds_by_fit["auto"],
            )
            runs[-1]["case"] = f"{trait}, correlation {genetic_correlation}"
    for case in pl.DataFrame(runs).group_by("case", maintain_order=True).mean().iter_rows(named=True):
        print_measurements(f"mean, {case.pop('case')}", **case)


if __name__ == "__main__":
    main()
