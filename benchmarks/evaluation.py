"""Whole-process time and memory of `evaluate`, with 10 covariates and by sex, and of `export`."""

import numpy as np
import polars as pl
from cohorts import make_variant_table, write_bed
from common import (
    PeakMemoryMonitor,
    clear_directory,
    get_size_bytes,
    parse_arguments,
    print_measurements,
    time_prs_spark,
)


def main() -> None:
    options = parse_arguments(__doc__, samples=500_000, models=100, traits=["y", "ill"])
    data_directory, rng, ids = (
        options.data,
        np.random.default_rng(0),
        [f"s{n}" for n in range(options.samples)],
    )
    scores = data_directory / f"scores{options.samples}x{options.models}"
    if not scores.exists():
        bed = write_bed(data_directory / f"bed{options.samples}x1024.bed", options.samples, 1024)
        # Without a shared signal, some models would correlate negatively with the trait by chance.
        weights = rng.normal(size=(1024, 1)) + rng.normal(size=(1024, options.models))
        make_variant_table(1024).hstack(pl.DataFrame(weights)).write_csv(
            data_directory / "models.tsv", separator="\t"
        )
        time_prs_spark("score", bed, "--weights", data_directory / "models.tsv", "--out", scores)
    first_model_scores = (
        pl.scan_delta(scores / "scores").filter(model_index=0).sort("sample").collect()["score"].to_numpy()
    )
    y, id_columns = (
        0.4 * first_model_scores / first_model_scores.std() + rng.normal(size=len(ids)),
        {"FID": ids, "IID": ids},
    )
    covariates = {f"c{k}": rng.normal(size=len(ids)).round(4) for k in range(9)}
    pl.DataFrame({**id_columns, "y": y, "ill": 1 * (y > np.quantile(y, 0.9))}).write_csv(
        data_directory / "y.tsv", separator="\t"
    )
    pl.DataFrame({**id_columns, "sex": rng.choice(["F", "M"], len(ids)), **covariates}).write_csv(
        data_directory / "c.tsv", separator="\t"
    )
    for trait in options.traits:
        file_flags = [
            "--pheno",
            data_directory / "y.tsv",
            "--covar",
            data_directory / "c.tsv",
            "--out",
            clear_directory(data_directory / "evaluation"),
        ]
        with PeakMemoryMonitor() as memory_monitor:
            elapsed_seconds = time_prs_spark("evaluate", scores, "--trait", trait, "--by", "sex", *file_flags)
        print_measurements(
            trait,
            seconds=elapsed_seconds,
            worker=memory_monitor.worker_gb,
            driver=memory_monitor.driver_gb,
            report_mb=get_size_bytes(data_directory / "evaluation/report.html") / 1e6,
        )
    with PeakMemoryMonitor() as memory_monitor:
        elapsed_seconds = time_prs_spark(
            "export", scores, "--out", data_directory / "scores.tsv", "--overwrite"
        )
    print_measurements(
        "export",
        seconds=elapsed_seconds,
        driver=memory_monitor.driver_gb,
        file_gb=get_size_bytes(data_directory / "scores.tsv") / 1e9,
    )
    (data_directory / "scores.tsv").unlink()


if __name__ == "__main__":
    main()
