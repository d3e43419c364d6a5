"""Linear `gwas` compared with plink2 `--glm`, with 10 covariates. `--chromosomes` applies only to plink2."""

from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from cohorts import write_bed
from common import (
    clear_directory,
    create_executor,
    parse_arguments,
    print_measurements,
    time_call,
    time_plink2,
    time_prs_spark,
    warm_page_cache,
)

import prs_spark


def write_traits(directory: Path, sample_count: int) -> tuple[Path, Path]:
    """Write 16 quantitative traits, a binary trait with 10% cases, and 10 covariates. Return both paths."""
    rng = np.random.default_rng(0)
    ids = [f"s{n}" for n in range(sample_count)]
    traits = {f"y{k}": rng.normal(size=sample_count).round(5) for k in range(16)} | {
        "case": 1 * (rng.random(sample_count) < 0.1)
    }
    covariates = {f"c{k}": rng.normal(size=sample_count).round(5) for k in range(10)}
    for name, columns in (("pheno", traits), ("covar", covariates)):
        pl.DataFrame({"FID": ids, "IID": ids, **columns}).write_csv(directory / f"{name}.tsv", separator="\t")
    return directory / "pheno.tsv", directory / "covar.tsv"


def main() -> None:
    options = parse_arguments(__doc__, samples=131_072, variants=131_072, traits=[1, 16], chromosomes="1-22")
    bed = write_bed(
        options.data / f"{options.samples}x{options.variants}.bed", options.samples, options.variants
    )
    pheno, covar = write_traits(options.data, options.samples)
    trait_names = [f"y{k}" for k in range(16)]
    executor, cohort, output_path = create_executor(), bed.with_suffix(""), options.data / "gwas"
    if not cohort.exists():
        prs_spark.import_genotypes(executor, bed, out=cohort)
    warm_up_variants = options.data / "few.txt"
    warm_up_variants.write_text("".join(f"1:{1000 + 10 * n}\n" for n in range(2000)))
    run_gwas = partial(prs_spark.gwas, executor, cohort, pheno=pheno, covar=covar)
    run_gwas(trait="y0", extract=warm_up_variants, out=clear_directory(output_path))
    for trait_count in options.traits:
        warm_page_cache(cohort)
        measurements = {
            "step": time_call(
                partial(run_gwas, trait=trait_names[:trait_count], out=clear_directory(output_path))
            )
        }
        file_flags = ["--pheno", pheno, "--covar", covar]
        measurements["whole process"] = time_prs_spark(
            "gwas",
            cohort,
            *file_flags,
            "--trait",
            *trait_names[:trait_count],
            "--out",
            clear_directory(output_path),
        )
        print_measurements(f"{trait_count} traits", **measurements)
        warm_page_cache(bed)
        glm_flags = [
            "--pheno-name",
            *trait_names[:trait_count],
            "--glm",
            "hide-covar",
            "omit-ref",
            "--out",
            options.data / "peer",
        ]
        measurements = {
            "plink2": time_plink2(
                "--bfile", bed.with_suffix(""), "--chr", options.chromosomes, *file_flags, *glm_flags
            )
        }
        plink2_results = pl.read_csv(options.data / "peer.y0.glm.linear", separator="\t", null_values="NA")
        measurements["plink2 variants"] = len(plink2_results)
        joined = prs_spark.info(executor, output_path).read("variants", where={"trait_index": [0]})
        joined = joined.join(plink2_results, left_on="id", right_on="ID")
        measurements["largest difference in SEs"] = (
            (joined["beta"] - joined["BETA"]).abs() / joined["SE"]
        ).max()
        print_measurements(f"{trait_count} traits", **measurements)


if __name__ == "__main__":
    main()
