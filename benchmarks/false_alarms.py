"""How often the checks of `gwas`, `fit` and `score` report a problem, on clean and on faulty input.

PRS_SPARK_PUBLIC_DATA names the directory of public files. The part `ukb` needs --ukb_panel: genotypes of
Europeans at the variants of its `ukb_gwas`.
"""

import os
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path

import numpy as np
import polars as pl
from common import create_executor, parse_arguments, print_measurements
from robustness import simulate_populations
from scipy import stats
from studies import (
    HeightStudy,
    InMemoryLdPanel,
    SimulatedPopulation,
    simulate_population_dosages,
    standardise_dosages,
)

import prs_spark
from prs_spark.engine.fitting.gwas_qc import GwasRows, MatchedGwasRows, check_against_panel, match_gwas
from prs_spark.engine.fitting.panel import LoadedLdPanel
from prs_spark.methods.core import fit_checks, gwas_qc, safeguards
from prs_spark.methods.core.concordance import estimate_effect_correlation
from prs_spark.stats.significance import estimate_df_ratio

ARCHITECTURES = [(h2, causal) for h2 in (0.0, 0.3, 0.8) for causal in (0.002, 0.02, 0.5)]
MAX_SHIFT = 0.05  # in SDs of a score: the documented limit for variants without a call


def count_gwas_problems(executor, label: str, cohort, phenotypes: pl.DataFrame, directory: Path, **options):
    traits = [name for name in phenotypes.columns if name.startswith("trait")]
    result = prs_spark.gwas(
        executor, cohort, pheno=phenotypes, trait=traits, out=directory / "gwas", overwrite=True, **options
    )
    summaries = [trait.summary for trait in result.meta.traits]
    print_measurements(
        f"gwas, {label}",
        traits=len(traits),
        problems=sum(bool(summary["problems"]) for summary in summaries),
        max_lambda_gc=max(summary["lambda_gc"] for summary in summaries),
        max_confounding=max(summary["confounding"] or 0 for summary in summaries),
    )


def measure_gwas(
    executor, public_data_directory: Path, height: HeightStudy, directory: Path, run_count: int
) -> None:
    h2, polygenicity = map(list, zip(*ARCHITECTURES * run_count, strict=True))
    cases = {
        "simulated, 500 samples": {"samples": 500},
        "simulated, 8,000 samples": {"samples": 8000},
        "simulated, binary": {"samples": 4000, "prevalence": 0.2},
        "simulated, two ancestries": {"samples": 4000, "ancestries": 2},
    }
    for label, options in cases.items():
        pheno_path = directory / "pheno.tsv"
        cohort = prs_spark.simulate(
            executor,
            out=directory / "cohort",
            variants=6000,
            h2=h2,
            polygenicity=polygenicity,
            missing_rate=0.01,
            pheno_out=pheno_path,
            overwrite=True,
            **options,
        )
        phenotypes = pl.read_csv(pheno_path, separator="\t")
        if "ancestries" in options:
            shift = 0.5 * (pl.col("ancestry") == phenotypes["ancestry"][0])
            phenotypes = phenotypes.with_columns(pl.col("^trait.*$") + shift)
            count_gwas_problems(
                executor, f"{label}, adjusted", cohort, phenotypes, directory, covar_name="ancestry"
            )
        count_gwas_problems(executor, label, cohort, phenotypes, directory)

    rng = np.random.default_rng(0)
    population = SimulatedPopulation(
        standardise_dosages(height.dosages),
        height.dosages.mean(axis=1) / 2,
        InMemoryLdPanel(height.dosages[:2]),
    )
    traits = {
        f"trait{index}": population.simulate_effects(h2, causal, rng) @ population.x
        + rng.normal(0, np.sqrt(1 - h2), population.x.shape[1])
        for index, (h2, causal) in enumerate(ARCHITECTURES * run_count)
    }
    sample_ids = [
        line.split()[1] for line in (public_data_directory / "height_chr22/eur.fam").read_text().splitlines()
    ]
    phenotypes = pl.DataFrame({"IID": sample_ids, **traits})
    count_gwas_problems(
        executor, "378 real Europeans", public_data_directory / "height_chr22/eur.bed", phenotypes, directory
    )


def has_low_correlation(first_z: np.ndarray, second_z: np.ndarray, ld_scores: np.ndarray) -> bool:
    result = estimate_effect_correlation(first_z, second_z, ld_scores.clip(1).astype(float))
    return bool(result and result[1] < safeguards.MIN_EFFECT_CORRELATION)


def measure_simulated_fits(height: HeightStudy, run_count: int) -> None:
    rng = np.random.default_rng(1)
    dosages = simulate_population_dosages(5120, np.repeat([0, 1], 4000), 1, fst=0.1)
    ancestries = [
        SimulatedPopulation.from_dosages(ancestry_dosages, 1000) for ancestry_dosages in np.hsplit(dosages, 2)
    ]
    studies = {
        name: SimulatedPopulation.from_dosages(dosages, 378)
        for name, (dosages, _) in simulate_populations(height, 1).items()
    }
    pairs = {name: (population, population) for name, population in studies.items()} | {
        "two ancestries": ancestries
    }
    for name, (population, other_population) in pairs.items():
        counts = dict.fromkeys(["intercept", "same_trait", "unrelated_trait"], 0)
        settings = [(h2, causal, n) for h2, causal in ARCHITECTURES[3:] for n in (2000, 20_000)] * run_count
        for h2, causal, n in settings:
            effects = population.simulate_effects(h2, causal, rng)
            z = population.simulate_z_scores(effects, n, rng)
            screening = gwas_qc.screen_gwas(population.panel.align_gwas(z, n))
            counts["intercept"] += len(fit_checks.check_intercept(screening, ""))
            rows = screening.gwas.marginals.variant_ids
            for key, other_effects in (
                ("same_trait", effects),
                ("unrelated_trait", population.simulate_effects(h2, causal, rng)),
            ):
                other_z = other_population.simulate_z_scores(other_effects, n, rng)
                counts[key] += has_low_correlation(z[rows], np.nan_to_num(other_z[rows]), screening.ld_scores)
        print_measurements(f"fit, {name}", runs=len(settings), **counts)


def measure_ukb_fits(executor, public_data_directory: Path, panel_path: str, directory: Path) -> None:
    panel = prs_spark.ld(executor, panel_path, out=directory / "ld", overwrite=True)
    variants = panel.read_variants()
    results_by_file = {}
    for path in sorted((public_data_directory / "ukb_gwas").glob("*.tsv.gz")):
        options = {"column": {"effect_allele": "A1"}, "out": directory / "sumstats", "overwrite": True}
        rows = GwasRows.from_sumstats(prs_spark.import_sumstats(executor, path, **options))
        match = match_gwas(rows, panel, variants)
        result = check_against_panel(
            MatchedGwasRows.from_match(rows, match, variants), match, LoadedLdPanel(panel), False
        )
        results_by_file[path.name] = result
        thinned = gwas_qc.screen_gwas(replace(result.gwas, marginals=result.gwas.marginals[::4]))
        print_measurements(
            f"fit, {path.name}",
            intercept=result.heritability.intercept,
            problems=len(result.problems),
            problems_at_a_quarter_of_the_variants=len(fit_checks.check_intercept(thinned, "")),
        )
    for (first_name, first), (second_name, second) in combinations(results_by_file.items(), 2):
        left, right = first.gwas.marginals, second.gwas.marginals
        _, left_rows, right_rows = np.intersect1d(left.variant_ids, right.variant_ids, return_indices=True)
        is_low = has_low_correlation(
            left.z_scores[left_rows], right.z_scores[right_rows], first.ld_scores[left_rows]
        )
        print_measurements(f"pooled, {first_name} and {second_name}", problem=is_low)


def measure_sample_sizes() -> None:
    """Count the GWAS whose N is corrected more than twofold, by statistical test and file precision."""
    rng = np.random.default_rng(0)
    for digits in (2, 3, 6):
        counts = dict.fromkeys(["t_test", "normal", "genomic_control", "tenfold_n"], 0)
        for n in (300, 3000, 30_000, 300_000):
            t = rng.normal(0, 1.3, 5000)
            p_values = {"t_test": stats.t.sf(abs(t), n - 12), "normal": stats.norm.sf(abs(t))}
            p_values |= {"genomic_control": stats.norm.sf(abs(t) / 1.02), "tenfold_n": p_values["t_test"]}
            for name, p in p_values.items():
                rounded_t, rounded_p = (
                    np.char.mod(f"%.{digits}g", array).astype(float) for array in (t, 2 * p)
                )
                reported_n = np.full(len(t), n * (10 if name == "tenfold_n" else 1))
                counts[name] += (
                    abs(np.log2(estimate_df_ratio(rounded_t, -np.log10(rounded_p), reported_n))) > 1
                )
        print_measurements(f"N changed in 4 files with {digits} digits", **counts)


def measure_no_calls(executor, height: HeightStudy, directory: Path, run_count: int) -> None:
    """Count the alarms of `score` for variants without any call, against the true shift of the score."""
    rng = np.random.default_rng(2)
    model_count = 25 * run_count
    for variant_count, sample_count, uncalled_fraction in product((100, 5000), (1, 49), (0, 0.001, 0.01)):
        uncalled_count = round(uncalled_fraction * variant_count)
        if uncalled_fraction and not uncalled_count:
            continue
        population = height.dosages[np.sort(rng.choice(len(height.dosages), variant_count, replace=False))]
        calls = np.array(["0/0", "0/1", "1/1"])[population[:, :sample_count].astype(int)]
        calls[:uncalled_count] = "./."
        sample_columns = "\t".join(f"s{index}" for index in range(sample_count))
        (directory / "cohort.vcf").write_text(
            '##fileformat=VCFv4.2\n##contig=<ID=22>\n##FORMAT=<ID=GT,Number=1,Type=String,Description="GT">\n'
            f"#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\t{sample_columns}\n"
            + "".join(
                f"22\t{index + 1}\trs{index + 1}\tA\tG\t.\t.\t.\tGT\t{'\t'.join(row)}\n"
                for index, row in enumerate(calls)
            )
        )
        weights = rng.normal(size=(model_count, variant_count))
        omitted_terms = weights[:, :uncalled_count] @ population[:uncalled_count]
        true_shifts = np.sqrt(np.mean(omitted_terms**2, axis=1)) / (weights @ population).std(axis=1)
        table = pl.DataFrame(
            {"ID": [f"rs{index + 1}" for index in range(variant_count)], "A1": "G"}
            | {f"model{index}": row for index, row in enumerate(weights)}
        )
        for has_frequencies in (False, True) if uncalled_count else (False,):
            frequency_column = (
                {"allelefrequency_effect": population.mean(axis=1) / 2} if has_frequencies else {}
            )
            table.with_columns(**frequency_column).write_csv(directory / "models.tsv", separator="\t")
            scores = prs_spark.score(
                executor,
                directory / "cohort.vcf",
                weights=directory / "models.tsv",
                out=directory / "scores",
                overwrite=True,
            )
            flagged_models = {text.split()[0] for text in scores.summary["problems"] if " omits " in text}
            is_flagged = np.array([name in flagged_models for name in scores.meta.models])
            shifts = np.zeros(model_count) if has_frequencies else true_shifts
            print_measurements(
                f"score, {sample_count} samples, {uncalled_count} of {variant_count} variants without a call",
                has_frequencies=has_frequencies,
                models=model_count,
                alarms=int(is_flagged.sum()),
                shifts_over_limit=int((shifts > MAX_SHIFT).sum()),
                false_alarms=int((is_flagged & (shifts <= MAX_SHIFT)).sum()),
                false_alarms_under_half_the_limit=int((is_flagged & (shifts <= MAX_SHIFT / 2)).sum()),
                max_unflagged_shift=float(shifts[~is_flagged].max(initial=0)),
            )


def main() -> None:
    options = parse_arguments(__doc__, parts=["gwas", "fit", "n", "score"], runs=4, ukb_panel="")
    public_data_directory = Path(os.environ["PRS_SPARK_PUBLIC_DATA"])
    height = HeightStudy.read(public_data_directory)
    directory = options.data / "false_alarms"
    directory.mkdir(exist_ok=True)
    if "n" in options.parts:
        measure_sample_sizes()
    if "gwas" in options.parts:
        measure_gwas(create_executor(), public_data_directory, height, directory, options.runs)
    if "fit" in options.parts:
        measure_simulated_fits(height, options.runs)
    if "score" in options.parts:
        measure_no_calls(create_executor(), height, directory, options.runs)
    if "ukb" in options.parts:
        measure_ukb_fits(create_executor(), public_data_directory, options.ukb_panel, directory)


if __name__ == "__main__":
    main()
