"""The default fit at sequence density, compared with oracle samplers that receive the true prior.

Accuracy is R² as a fraction of h2, in the 20,000 population samples of sequence.py. Both oracles use the same
LD panel as the fit. The "plain" oracle is six standard Gibbs chains of 300 sweeps, implemented here. The
"long" oracle is the sampler of prs-spark with more sweeps than a fit uses.
"""

from functools import partial
from pathlib import Path

import numba
import numpy as np
import polars as pl
from common import (
    PeakMemoryMonitor,
    clear_directory,
    create_executor,
    get_machine_cpu_seconds,
    parse_arguments,
    print_measurements,
    time_call,
    time_prs_spark,
)
from sequence import PANEL_SAMPLES, AnnotatedTrait, SequencedPopulation, make_gwas_table

import prs_spark
from prs_spark.arguments.workspace import CommandWorkspace
from prs_spark.engine.fitting.gwas_input import prepare_gwas_input
from prs_spark.engine.fitting.panel import LoadedLdPanel
from prs_spark.methods.core.mixture import ChainSchedule, run_chains


@numba.njit(fastmath=True)
def _run_gibbs_chain(ld, b, n, off_diagonal_scale, log_odds, variances, burn_in, sweep_count, seed):
    """Return the posterior mean effects from one Gibbs chain with a normal mixture prior.

    `b` holds the standardised marginal effects, and `n` their sample sizes. `log_odds` (against a zero
    effect) and `variances` define the prior, and have the shape (classes, variants).
    """
    np.random.seed(seed)
    effects, posterior_sums = np.zeros(len(b)), np.zeros(len(b))
    ld_times_effects = np.zeros(len(b), np.float32)
    shrinkage_factors = (n * variances / (1 + n * variances)).T.copy()
    logits = (log_odds - np.log1p(n * variances) / 2).T.copy()
    class_weights = np.zeros(len(variances))
    for sweep in range(burn_in + sweep_count):
        for j in range(len(b)):
            residual = b[j] - off_diagonal_scale * (ld_times_effects[j] - effects[j])
            half_chi2 = n[j] * residual**2 / 2
            max_logit = max(logits[j, -1] + half_chi2 * shrinkage_factors[j, -1], 0)
            total_weight = np.exp(-max_logit)
            for k in range(len(class_weights)):
                class_weights[k] = np.exp(logits[j, k] + half_chi2 * shrinkage_factors[j, k] - max_logit)
                total_weight += class_weights[k]
            sampled_effect, remaining_weight = 0.0, np.random.random() * total_weight
            for k in range(len(class_weights)):
                posterior_sums[j] += (
                    (sweep >= burn_in) * class_weights[k] / total_weight * shrinkage_factors[j, k] * residual
                )
                if 0 <= remaining_weight < class_weights[k]:
                    sampled_effect = np.random.normal(
                        shrinkage_factors[j, k] * residual, np.sqrt(shrinkage_factors[j, k] / n[j])
                    )
                remaining_weight -= class_weights[k]
            if sampled_effect != effects[j]:
                effect_change = np.float32(sampled_effect - effects[j])
                for other_index in range(len(b)):
                    ld_times_effects[other_index] += effect_change * ld[j, other_index]
                effects[j] = sampled_effect
    return posterior_sums / sweep_count


def _fit_oracle_block(shrinkage: float, block) -> np.ndarray:
    """Return the effects (4, variants) of the plain and long oracles, without and then with annotations."""
    marginals, oracle_effects = block.marginals, []
    *priors, variances = np.ascontiguousarray(block.variant_data.transpose(1, 2, 0))
    for log_odds in priors:
        chain_arguments = (
            block.ld,
            marginals.marginal_effects,
            marginals.sample_sizes,
            1 - shrinkage,
            log_odds,
            variances,
            50,
            250,
        )
        oracle_effects.append(
            np.mean(
                [_run_gibbs_chain(*chain_arguments, 6 * block.block_index + chain) for chain in range(6)],
                axis=0,
            )
        )
        chain_priors = (np.tile(parameter, (8, 1, 1)) for parameter in (log_odds, variances))
        oracle_effects.append(
            run_chains(block, *chain_priors, shrinkage, ChainSchedule(30, 220, (7,))).effects.mean(axis=0)
        )
    return np.array(oracle_effects)


def fit_oracles(executor, directory: Path, trait: AnnotatedTrait) -> dict[str, np.ndarray]:
    """Return the per-allele weights of each oracle sampler, by name."""
    mean_probabilities = np.broadcast_to(
        trait.class_probabilities.mean(axis=1, keepdims=True), trait.class_probabilities.shape
    )
    priors = [
        np.log(probabilities / (1 - probabilities.sum(axis=0)))
        for probabilities in (mean_probabilities, trait.class_probabilities)
    ]
    weights = np.zeros((4, len(trait.effects)))
    with CommandWorkspace(executor, None):
        sumstats, panel = (prs_spark.info(executor, directory / name) for name in ("gwas", "ld"))
        gwas = prepare_gwas_input(sumstats, LoadedLdPanel(panel), is_unregularised=False).method_input
        marginals = gwas.marginals
        variant_data = np.float32([*priors, trait.variances]).transpose(2, 0, 1)[marginals.variant_ids]
        for rows, block_effects in gwas.map_regularised_blocks(
            partial(_fit_oracle_block, gwas.shrinkage), variant_data=variant_data, candidate_count=50
        ):
            weights[:, marginals.variant_ids[rows]] = block_effects * marginals.per_allele_scale[rows]
    return dict(zip(["plain", "long", "plain annotated", "long annotated"], weights, strict=True))


def write_annotations(path: Path, sites: pl.DataFrame, values: np.ndarray) -> Path:
    """Write `values` (variants, annotations) to `path`, with binary columns as integers."""
    columns = pl.DataFrame(values).select(
        column.cast(pl.UInt8) if column.is_in([0.0, 1.0]).all() else column for column in pl.DataFrame(values)
    )
    sites.select(SNP="id", Intercept=1).hstack(columns).write_csv(path, separator="\t", float_precision=3)
    return path


def measure_fit_process(directory: Path) -> None:
    """Print the time and memory of three `fit` processes with the true annotations."""
    arguments = [
        "--sumstats",
        directory / "gwas.tsv",
        "--ld",
        directory / "ld",
        "--annotations",
        directory / "true.txt",
    ]
    for _ in range(3):
        cpu_before = get_machine_cpu_seconds()
        with PeakMemoryMonitor() as memory_monitor:
            elapsed_seconds = time_prs_spark(
                "fit", *arguments, "--out", clear_directory(directory / "weights")
            )
        print_measurements(
            "whole process",
            seconds=elapsed_seconds,
            cpu=get_machine_cpu_seconds() - cpu_before,
            worker=memory_monitor.worker_gb,
            driver=memory_monitor.driver_gb,
        )


def main() -> None:
    options = parse_arguments(__doc__, stretches=19, seeds=list(range(101, 111)), strength=1.6)
    directory = options.data / f"sequence{options.stretches}"
    population = SequencedPopulation.simulate(directory, options.stretches)
    study, executor, runs = population.study, create_executor(), []
    if not (directory / "ld").exists():
        print_measurements(
            "ld",
            seconds=time_call(
                partial(prs_spark.ld, executor, study.write_bed("panel", PANEL_SAMPLES), out=directory / "ld")
            ),
        )
    for seed in options.seeds:
        trait = AnnotatedTrait.simulate(population, seed, strength=options.strength)
        table = make_gwas_table(
            study.sites, population.simulate_marginal_effects(trait.effects[None], seed)[0], population
        )
        table.write_csv(directory / "gwas.tsv", separator="\t")
        prs_spark.import_sumstats(executor, directory / "gwas.tsv", out=clear_directory(directory / "gwas"))
        annotations = {
            "none": None,
            "useless": write_annotations(
                directory / "useless.txt",
                study.sites,
                AnnotatedTrait.simulate(population, seed + 1000).annotations,
            ),
            "true": write_annotations(directory / "true.txt", study.sites, trait.annotations),
        }
        weights, seconds_by_fit = fit_oracles(executor, directory, trait), {}
        for name, path in annotations.items():
            arguments = {"sumstats": directory / "gwas", "ld": directory / "ld", "annotations": path}
            cpu_before = get_machine_cpu_seconds()
            seconds_by_fit[name] = time_call(
                partial(prs_spark.fit, executor, out=clear_directory(directory / "weights"), **arguments)
            )
            seconds_by_fit[f"{name}, CPU"] = get_machine_cpu_seconds() - cpu_before
            fitted = prs_spark.info(executor, directory / "weights")
            weights[name] = study.read_weights(fitted)
        effects = [model_weights * population.sd for model_weights in weights.values()]
        metrics = dict(
            zip(weights, population.compute_accuracy(effects, [trait.effects] * len(effects)), strict=True)
        )
        expected_h2 = (trait.class_probabilities * trait.variances).sum(axis=0)
        is_annotated = trait.annotations > trait.annotations.mean(axis=0)
        true_enrichment = expected_h2 @ is_annotated / is_annotated.sum(axis=0) / expected_h2.mean()
        is_covered = (
            fitted.read("enrichment").select(pl.lit(true_enrichment).is_between("lower", "upper")).to_series()
        )
        metrics |= {"covered, 5 informative": is_covered[:5].mean(), "covered, others": is_covered[5:].mean()}
        metrics["expected over true R2"] = fitted.summary["expected_r2"] / (
            metrics["true"] * population.compute_h2(trait.effects)
        )
        runs.append(metrics | {f"seconds, {name}": seconds for name, seconds in seconds_by_fit.items()})
        print_measurements(
            f"seed {seed}",
            **runs[-1],
            rounds=fitted.summary["rounds"],
            problems=len(fitted.summary["problems"]),
        )
    table = pl.DataFrame(runs)
    print_measurements("mean", **table.mean().row(0, named=True))
    pairs = [("none", "plain"), ("none", "long"), ("true", "plain annotated"), ("true", "long annotated")]
    for name, baseline in [*pairs, ("useless", "none")]:
        ratios = table[name] / table[baseline]
        print_measurements(
            f"{name} over {baseline}",
            mean=ratios.mean(),
            standard_error=ratios.to_numpy().std() / len(ratios) ** 0.5,
            min=ratios.min(),
        )
    measure_fit_process(directory)


if __name__ == "__main__":
    main()
