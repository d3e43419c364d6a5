"""Speed and accuracy of `fit --method plr` compared with bigstatsr, on coalescent genotypes.

Accuracy is defined in methods.py. `--alphas` applies to bigstatsr; prs-spark always tries its three defaults.
"""

from functools import partial

import numpy as np
import polars as pl
from coalescent import CoalescentStudy
from common import (
    CORE_COUNT,
    clear_directory,
    create_executor,
    parse_arguments,
    print_measurements,
    time_call,
    time_prs_spark,
    time_r_script,
)

import prs_spark


def main() -> None:
    options = parse_arguments(
        __doc__,
        samples=20_000,
        variants=100_000,
        h2=0.4,
        traits=["2%"],
        alphas=[1.0],
        rscript="Rscript",
        whole=0,
    )
    directory = options.data / f"study{options.variants}_20000_1"
    study = CoalescentStudy.simulate(directory, options.variants, 20_000, 1, 10_000_000)
    executor = create_executor()
    sample_slice = slice(
        study.get_sample_slice("gwas").start, study.get_sample_slice("gwas").start + options.samples
    )
    cohort = prs_spark.import_genotypes(
        executor, study.write_bed("train", sample_slice), out=clear_directory(directory / "train")
    )
    inputs = {"method": "plr", "train": cohort.path, "pheno": directory / "train.tsv", "trait": "y"}
    for trait in options.traits:
        genetic_values, y = study.simulate_trait(trait, options.h2, 1)
        study.write_pheno("train", y, sample_slice)
        if trait == options.traits[0]:  # starts the workers, and loads the kernels
            study.sites["id"][:500].to_frame().write_csv(directory / "few.txt")
            prs_spark.fit(
                executor,
                lambda_=1e-2,
                extract=directory / "few.txt",
                out=clear_directory(directory / "weights"),
                **inputs,
            )
        times = {
            "step": time_call(
                partial(prs_spark.fit, executor, out=clear_directory(directory / "weights"), **inputs)
            )
        }
        fitted = prs_spark.info(executor, directory / "weights")
        weights = {"accuracy": study.read_weights(fitted)}
        if options.whole:
            flags = [argument for name, value in inputs.items() for argument in (f"--{name}", value)]
            times["whole process"] = time_prs_spark(
                "fit", *flags, "--out", clear_directory(directory / "weights")
            )
        if any(options.alphas):
            times |= time_r_script(options.rscript, "bigstatsr.R", directory, CORE_COUNT, *options.alphas)
            weights["bigstatsr's"] = pl.read_csv(directory / "bigstatsr.tsv", infer_schema_length=None)[
                "weight"
            ].to_numpy()
        accuracy_by_tool = study.compute_accuracy(weights, genetic_values)
        nonzero_count = np.count_nonzero(weights["accuracy"])
        print_measurements(
            trait, **times, **accuracy_by_tool, alpha=fitted.summary["chosen"]["alpha"], weights=nonzero_count
        )


if __name__ == "__main__":
    main()
