"""Benchmarks of `combine`, Cox regression (compared with lifelines), many outcomes, and `explain`."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import psutil
from cohorts import make_variant_table, write_bed
from common import (
    PeakMemoryMonitor,
    clear_directory,
    create_executor,
    parse_arguments,
    print_measurements,
    time_call,
    time_prs_spark,
    warm_page_cache,
)
from lifelines import CoxPHFitter

import prs_spark
from prs_spark.engine.combination import workflow
from prs_spark.stats.survival import SurvivalData

_VARIANT_COUNT = 16_384
_TEST_SAMPLE_COUNT = 10_000
_LIFELINES_MODEL_COUNT = 3


def write_table(path: Path, **columns: np.ndarray) -> Path:
    """Write `columns` to `path` as a TSV file, with the sample IDs s0, s1 and so on."""
    ids = [f"s{n}" for n in range(len(next(iter(columns.values()))))]
    pl.DataFrame({"FID": ids, "IID": ids, **columns}).write_csv(path, separator="\t", float_precision=6)
    return path


def write_catalog(directory: Path, model_count: int, effects: np.ndarray, rng: np.random.Generator) -> Path:
    """Write scoring files for 30 traits, of which six are correlated with the target's `effects`.

    Each model retains the largest effects from one of ten simulated GWAS of its trait.
    """
    directory.mkdir()
    variants = make_variant_table(_VARIANT_COUNT)
    genetic_correlations = np.array([1, 0.7, 0.5, 0.5, 0.3, 0.3, *[0] * 24])[:, None]
    independent_effects = rng.permuted(np.tile(effects, (30, 1)), axis=1)
    independent_scale = np.sqrt(1 - genetic_correlations**2)
    trait_effects = genetic_correlations * effects + independent_scale * independent_effects
    gwas_noise = rng.normal(0, effects.std(), (10, *trait_effects.shape)) * rng.uniform(2.5, 5, (10, 30, 1))
    gwas_effects = trait_effects + gwas_noise
    for model_index in range(model_count):
        weights = gwas_effects[rng.integers(10), model_index % 30] + rng.normal(
            0, effects.std(), _VARIANT_COUNT
        )
        top_indices = np.sort(np.argsort(-abs(weights))[: int(10 ** rng.uniform(1.5, 3.5))])
        variants[top_indices].with_columns(effect_weight=weights[top_indices]).write_csv(
            directory / f"m{model_index}.txt", separator="\t"
        )
    return directory


def read_score_values(scores: prs_spark.Dataset) -> np.ndarray:
    return scores.read("scores").sort("model_index", "sample")["score"].to_numpy()


def measure_combine(data_directory: Path, sample_count: int, model_count: int, seed: int) -> None:
    """Time `combine`, and compare its reported gain in R² with the gain in held-out samples."""
    executor, rng = create_executor(), np.random.default_rng(seed)
    bed = write_bed(
        data_directory / f"tuning{sample_count}.bed", sample_count + _TEST_SAMPLE_COUNT, _VARIANT_COUNT
    )
    cohort = prs_spark.import_genotypes(executor, bed, out=clear_directory(data_directory / "tuning"))
    effects = rng.normal(size=_VARIANT_COUNT) * (rng.random(_VARIANT_COUNT) < 0.1)
    true_model = make_variant_table(_VARIANT_COUNT).with_columns(effect_weight=effects)
    genetic_values = read_score_values(
        prs_spark.score(executor, cohort, weights=true_model, out=clear_directory(data_directory / "truth"))
    )
    covariates = rng.normal(size=(10, len(genetic_values)))
    y = genetic_values / genetic_values.std() + rng.normal(0, 1.5, len(genetic_values))
    covariate_columns = {f"c{k}": values[:sample_count] for k, values in enumerate(covariates)}
    pheno = write_table(
        data_directory / "tuning.tsv", y=(y + covariates[0])[:sample_count], **covariate_columns
    )
    catalog_directory = write_catalog(clear_directory(data_directory / "catalog"), model_count, effects, rng)
    catalog = prs_spark.import_weights(
        executor, catalog_directory, out=clear_directory(data_directory / "models")
    )

    score_cohort = workflow.score_cohort
    memory_monitor = PeakMemoryMonitor(psutil.Process())
    timestamps = [time.perf_counter()]
    with ExitStack() as exit_stack:

        def score_then_monitor_memory(*args: object, **options: object) -> object:
            scores = score_cohort(*args, **options)
            timestamps.append(time.perf_counter())
            exit_stack.enter_context(memory_monitor)
            return scores

        with patch.object(workflow, "score_cohort", score_then_monitor_memory):
            arguments = {"tune": cohort, "pheno": pheno, "trait": "y", "covar_name": list(covariate_columns)}
            combined = prs_spark.combine(
                executor, weights=catalog, out=clear_directory(data_directory / "combined"), **arguments
            )
        scoring_seconds, fitting_seconds = np.diff([*timestamps, time.perf_counter()])
    compared_models = [combined, catalog_directory / f"{combined.summary['best_single_model']}.txt"]
    test_scores = read_score_values(
        prs_spark.score(
            executor, cohort, weights=compared_models, out=clear_directory(data_directory / "tested")
        )
    ).reshape(2, -1)
    r2 = np.corrcoef(y[sample_count:], test_scores[:, sample_count:])[0, 1:] ** 2
    print_measurements(
        "combine",
        scoring=scoring_seconds,
        after=fitting_seconds,
        total_gb=memory_monitor.total_gb,
        python_gb=memory_monitor.python_gb,
    )
    print_measurements(
        "R2", combined=r2[0], best=r2[1], ratio=r2[0] / r2[1], reported=combined.summary["gain_ratio"]
    )
    flags = [
        "--tune",
        data_directory / "tuning",
        "--pheno",
        pheno,
        "--trait",
        "y",
        "--covar-name",
        *covariate_columns,
    ]
    print_measurements(
        "combine",
        whole_process=time_prs_spark(
            "combine",
            "--weights",
            data_directory / "models",
            *flags,
            "--out",
            clear_directory(data_directory / "combined"),
        ),
    )


def measure_cox(data_directory: Path, sample_count: int, model_count: int) -> None:
    """Compare Cox regression with lifelines, which fits only a few models. Event times have ties."""
    rng = np.random.default_rng(0)
    covariates = {f"c{k}": rng.normal(size=sample_count).round(6) for k in range(10)}
    genetic_values = rng.normal(size=sample_count)
    scores = {f"m{k}": (genetic_values + rng.normal(size=sample_count)).round(6) for k in range(model_count)}
    onset = np.ceil(rng.exponential(50_000 * np.exp(-0.6 * genetic_values - 0.4 * covariates["c0"])))
    censoring_time = rng.integers(3000, 5500, sample_count)
    follow_up = {"event": 1 * (onset <= censoring_time), "days": np.minimum(onset, censoring_time)}
    paths = [
        write_table(data_directory / f"cox_{index}.tsv", **columns)
        for index, columns in enumerate([scores, follow_up, covariates])
    ]
    arguments = {"pheno": paths[1], "covar": paths[2], "trait": "event", "time": "days"}
    # This untimed call compiles the kernel.
    prs_spark.evaluate(None, paths[0], model="m0", out=clear_directory(data_directory / "cox"), **arguments)
    start = time.perf_counter()
    table = prs_spark.evaluate(None, paths[0], out=clear_directory(data_directory / "cox"), **arguments).table
    step_seconds = time.perf_counter() - start
    flags = [text for name, value in arguments.items() for text in (f"--{name}", value)]
    process_seconds = time_prs_spark(
        "evaluate", paths[0], *flags, "--out", clear_directory(data_directory / "cox")
    )
    lifelines_fit_seconds, lifelines_c_index_seconds, differences, prs_spark_fit_seconds = [], [], [], []
    times = np.column_stack([np.zeros(sample_count), follow_up["days"]])
    for name in list(scores)[:_LIFELINES_MODEL_COUNT]:
        frame = pd.DataFrame(follow_up | covariates | {"score": scores[name] / scores[name].std(ddof=1)})
        design = np.float32([*covariates.values(), scores[name]])
        prs_spark_fit_seconds.append(
            time_call(lambda design=design: SurvivalData(follow_up["event"], times).fit_cox(design))
        )
        fitter = CoxPHFitter()
        lifelines_fit_seconds.append(time_call(partial(fitter.fit, frame, "days", "event", batch_mode=True)))
        lifelines_c_index_seconds.append(time_call(lambda fitter=fitter: fitter.concordance_index_))
        estimates_by_metric = {
            row[0]: row[1:]
            for row in table.filter(model=name).select("metric", "value", "lower", "upper").rows()
        }
        hazard_ratio_with_interval = fitter.summary.loc["score"].filter(like="exp(coef)")
        differences.extend(hazard_ratio_with_interval - estimates_by_metric["hazard_ratio_per_sd"])
        differences += [fitter.concordance_index_ - estimates_by_metric["c_index"][0]]
    print_measurements(
        "cox", step=step_seconds, whole_process=process_seconds, difference=np.abs(differences).max()
    )
    print_measurements(
        "one fit from a cold start",
        prs_spark=median(prs_spark_fit_seconds),
        lifelines=median(lifelines_fit_seconds),
    )
    print_measurements(
        "lifelines, scaled to all models",
        fits=model_count * median(lifelines_fit_seconds),
        harrells_c=model_count * median(lifelines_c_index_seconds),
    )


def measure_many_outcomes(data_directory: Path, sample_count: int, trait_count: int) -> None:
    """Time `evaluate` on binary traits with 0.1% to 20% cases, of which the score affects one in twenty."""
    rng = np.random.default_rng(0)
    score = rng.normal(size=sample_count)
    covariates = {f"c{k}": rng.normal(size=sample_count) for k in range(10)}
    odds = [np.exp(0.3 * covariates["c0"] + effect * score) for effect in (0.2, 0)]
    columns = {
        f"t{k}": (rng.random(sample_count) < 10 ** rng.uniform(-3, -0.7) * odds[k % 20 > 0]).astype(np.int8)
        for k in range(trait_count)
    }
    file_flags = [
        "--pheno",
        write_table(data_directory / "many.tsv", **columns),
        "--covar",
        write_table(data_directory / "many_c.tsv", **covariates),
    ]
    del columns
    with PeakMemoryMonitor() as memory_monitor:
        elapsed_seconds = time_prs_spark(
            "evaluate",
            write_table(data_directory / "one.tsv", pgs=score),
            *file_flags,
            "--all-traits",
            "--out",
            clear_directory(data_directory / "many"),
        )
    table = pl.read_csv(data_directory / "many/metrics.tsv", separator="\t", null_values="NA")
    is_true_positive = (
        table.filter(pl.col("value") < 0.05, metric="fdr")["trait"].str.slice(1).cast(int) % 20 == 0
    )
    print_measurements(
        "outcomes",
        whole_process=elapsed_seconds,
        gb=memory_monitor.driver_gb,
        true_positives=is_true_positive.sum(),
        false_positives=(~is_true_positive).sum(),
    )
    (data_directory / "many.tsv").unlink()


def measure_explain(data_directory: Path, size: int) -> None:
    """Time `explain` for one dense model on `size` samples and variants, in shards of 32,768 samples."""
    executor, cohort = create_executor(), data_directory / f"{size}x{size}"
    if not cohort.exists():
        prs_spark.import_genotypes(executor, write_bed(cohort.with_suffix(".bed"), size, size), out=cohort)
    warm_page_cache(cohort)
    model_path = data_directory / "dense.txt"
    weights = np.random.default_rng(0).normal(size=size)
    make_variant_table(size).with_columns(effect_weight=weights).write_csv(model_path, separator="\t")
    write_report = partial(
        prs_spark.explain,
        executor,
        cohort,
        weights=model_path,
        sample_id="s7",
        out=data_directory / "page",
        overwrite=True,
    )
    step_seconds = median(time_call(write_report) for _ in range(3))
    process_seconds = time_prs_spark(
        "explain",
        cohort,
        "--weights",
        model_path,
        "--sample-id",
        "s7",
        "--out",
        clear_directory(data_directory / "page"),
    )
    print_measurements("explain", step=step_seconds, whole_process=process_seconds)


def main() -> None:
    options = parse_arguments(__doc__, parts=["cox", "outcomes", "combine", "explain"], scale=1.0, seed=1)
    sample_count = int(500_000 * options.scale)
    parts = {
        "cox": partial(measure_cox, options.data, sample_count, 100),
        "outcomes": partial(measure_many_outcomes, options.data, sample_count, 1000),
        "combine": partial(measure_combine, options.data, sample_count // 10, 3000, options.seed),
        "explain": partial(measure_explain, options.data, 131_072),
    }
    for name in options.parts:
        parts[name]()


if __name__ == "__main__":
    main()
