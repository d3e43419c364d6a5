"""Accuracy and speed of the summary-statistic methods compared with bigsnpr, on coalescent genotypes.

Accuracy is the squared correlation of a score with the true genetic value in the test samples. It equals the
test R² as a fraction of h2, without environmental noise.
"""

from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from coalescent import CAUSAL_FRACTIONS_BY_TRAIT, CoalescentStudy
from common import (
    CORE_COUNT,
    Session,
    clear_directory,
    create_executor,
    parse_arguments,
    print_measurements,
    time_call,
    time_r_script,
)

import prs_spark

TUNED_METHODS = ("lassosum", "ct", "maxct", "sct", "ldpred2-grid", "auto")
BIGSNPR_METHODS = ["ridge", "lassosum", "sct", "ldpred2-grid", "ldpred2-auto"]


def fit_bigsnpr(rscript: str, directory: Path, methods: list[str], cache_path: Path) -> dict[str, np.ndarray]:
    """Return bigsnpr's weights by method. They are cached in `cache_path`; delete it to time them again."""
    if not cache_path.exists():
        times = time_r_script(rscript, "bigsnpr.R", directory, CORE_COUNT, *methods)
        print_measurements(f"{cache_path.stem}: seconds", **times)
        (directory / "bigsnpr.tsv").rename(cache_path)
    table = pl.read_csv(cache_path, separator="\t", null_values="NA", infer_schema_length=None)
    return {f"bigsnpr {name}": table[name].to_numpy() for name in table.columns}


def time_fit(executor: Session, study: CoalescentStudy, method: str) -> tuple[np.ndarray, float]:
    """Return the weights of `method`, and the seconds from stored inputs to commit, including tuning."""
    directory = study.directory
    tuning = (
        {"tune": directory / "tune", "pheno": directory / "pheno.tsv", "trait": "y"}
        if method in TUNED_METHODS
        else {}
    )
    output_path = clear_directory(directory / "weights")
    elapsed_seconds = time_call(
        lambda: prs_spark.fit(
            executor,
            method=method,
            sumstats=directory / "gwas",
            ld=directory / "ld",
            out=output_path,
            **tuning,
        )
    )
    return study.read_weights(prs_spark.info(executor, output_path)), elapsed_seconds


def main() -> None:
    options = parse_arguments(
        __doc__,
        variants=4000,
        chunk=10_000_000,
        gwas=20_000,
        panel=2000,
        h2=0.04,
        seeds=[1, 2, 3],
        traits=list(CAUSAL_FRACTIONS_BY_TRAIT),
        methods=["ridge", *TUNED_METHODS, "sbayesrc", "ldpred2-auto", "prs-cs"],
        peer=BIGSNPR_METHODS,
        rscript="Rscript",
    )
    executor, runs_by_trait = create_executor(), defaultdict(list)
    for seed in options.seeds:
        directory = options.data / f"study{options.variants}_{options.gwas}_{seed}"
        study = CoalescentStudy.simulate(directory, options.variants, options.gwas, seed, options.chunk)
        study.write_bed("panel", slice(0, options.panel))
        for stale_file in directory.glob("band.*"):
            stale_file.unlink()
        for name in ("panel", "tune"):
            prs_spark.import_genotypes(
                executor, directory / f"{name}.bed", out=clear_directory(directory / name)
            )
        ld_times = [
            time_call(
                partial(prs_spark.ld, executor, directory / "panel", out=clear_directory(directory / "ld"))
            )
            for _ in range(2)
        ]
        for trait in options.traits:
            genetic_values, y = study.simulate_trait(trait, options.h2, seed)
            study.write_pheno("pheno", y, study.get_sample_slice("tune"))
            prs_spark.import_sumstats(
                executor,
                study.write_gwas("gwas", y, study.get_sample_slice("gwas")),
                out=clear_directory(directory / "gwas"),
            )
            weights, seconds_by_step = {}, {"ld": ld_times[1]}
            for method in options.methods:
                weights[method], seconds_by_step[method] = time_fit(executor, study, method)
            print_measurements(f"seed {seed}, {trait}: seconds", **seconds_by_step)
            if bigsnpr_methods := [method for method in options.peer if method in BIGSNPR_METHODS]:
                weights |= fit_bigsnpr(
                    options.rscript,
                    directory,
                    bigsnpr_methods,
                    directory / f"bigsnpr-{trait}-{options.panel}.tsv",
                )
            accuracy_by_method = study.compute_accuracy(weights, genetic_values)
            print_measurements(f"seed {seed}, {trait}: accuracy", **accuracy_by_method)
            runs_by_trait[trait].append(accuracy_by_method)
    runs_by_trait["all"] = [run for runs in runs_by_trait.values() for run in runs]
    for trait, runs in runs_by_trait.items():
        print_measurements(f"mean accuracy, {trait}", **pl.DataFrame(runs).mean().row(0, named=True))


if __name__ == "__main__":
    main()
