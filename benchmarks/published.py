"""The default fit compared with viprs at HapMap3's density, from one LD panel in viprs's published layout.

The panel repeats the thinned segments of sequence.py, in blocks of about the size of LDetect's. Each repeat
has independent effects, at any sequenced variant. Accuracy is R² as a fraction of h2.

`--dense` instead compares imported panels at sequence density with one computed from the same genotypes.
"""

from functools import partial
from itertools import pairwise
from pathlib import Path

import numcodecs
import numpy as np
import polars as pl
import zarr
from common import (
    CORE_COUNT,
    PeakMemoryMonitor,
    clear_directory,
    create_executor,
    get_size_bytes,
    parse_arguments,
    print_measurements,
    time_call,
    time_process,
    time_prs_spark,
)
from sequence import PANEL_SAMPLES, SEGMENT_LENGTH_BP, AnnotatedTrait, SequencedPopulation, make_gwas_table
from studies import standardise_dosages

import prs_spark
from prs_spark.kernels.ld import compute_boundary_costs
from prs_spark.methods.core.ld import choose_block_boundaries, compute_noise_r2

_VARIANT_SPACING_BP = 2500
_CHROMOSOME_COUNT = 22
_BLOSC = numcodecs.Blosc("zstd", 7)


def compute_thinned_ld(
    population: SequencedPopulation, max_block_size: int
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Thin the variants to HapMap3's density, and return their indices, panel frequencies and LD rows.

    An LD row holds a variant's int8 correlations with the later variants of its block.
    """
    rng = np.random.default_rng(0)
    retained_indices, frequencies, ld_rows = [], [], []
    for segment in population.segments:
        common_indices = segment.start + np.flatnonzero(abs(population.frequency[segment] - 0.5) < 0.47)
        retained_indices.append(
            np.sort(rng.choice(common_indices, SEGMENT_LENGTH_BP // _VARIANT_SPACING_BP, replace=False))
        )
        dosages = population.study.genotypes.slice_samples(
            PANEL_SAMPLES.start, PANEL_SAMPLES.stop, retained_indices[-1]
        ).to_float_dosages()
        frequencies.append(dosages.mean(axis=1) / 2)
        x = standardise_dosages(dosages)
        ld = x @ x.T / PANEL_SAMPLES.stop
        costs = compute_boundary_costs(ld, len(ld), len(ld), compute_noise_r2(PANEL_SAMPLES.stop))
        for start, stop in pairwise(choose_block_boundaries(costs, max_block_size, PANEL_SAMPLES.stop)):
            ld_rows += [np.rint(127 * ld[row, row + 1 : stop]).astype(np.int8) for row in range(start, stop)]
    return np.concatenate(retained_indices), np.concatenate(frequencies), ld_rows


def write_chromosome(directory: Path, sites: pl.DataFrame, ld_rows: list[np.ndarray]) -> None:
    """Write one chromosome of an LD panel as a Zarr group in the layout of viprs."""
    chrom = sites["chrom"][0]
    attributes = {
        "Chromosome": chrom,
        "Sample size": PANEL_SAMPLES.stop,
        "LD estimator": "block",
        "Genome build": "GRCh37",
    }
    block_ends = np.flatnonzero([not len(row) for row in ld_rows])
    attributes["Estimator properties"] = {
        "LD blocks": list(pairwise([0, *(sites["pos"].gather(block_ends) + 1)]))
    }
    group = zarr.open_group(directory / f"chr_{chrom}", mode="w", zarr_format=2, attributes=attributes)
    arrays = {"matrix/data": np.concatenate(ld_rows), "matrix/indptr": np.cumsum([0, *map(len, ld_rows)])}
    arrays |= {"metadata/bp": np.int32(sites["pos"]), "metadata/maf": np.float32(sites["frequency"])}
    arrays["metadata/ldscore"] = np.ones(len(sites), np.float32)
    for name, column in {"snps": "id", "a1": "a1", "a2": "a2"}.items():
        arrays[f"metadata/{name}"] = np.array(sites[column].to_list(), np.dtypes.StringDType())
    for name, values in arrays.items():
        group.create_array(name, data=values, chunks=(1 << 21,), compressors=_BLOSC)


def write_study(
    directory: Path, population: SequencedPopulation, variant_count: int, max_block_size: int, seed: int
) -> None:
    """Write an LD panel of about `variant_count` variants, a GWAS, and the true effects."""
    directory.mkdir(exist_ok=True)
    retained_indices, frequency, ld_rows = compute_thinned_ld(population, max_block_size)
    repeat_count = round(variant_count / len(retained_indices))
    effects = np.array(
        [
            AnnotatedTrait.simulate(population, seed + repeat_index, 5).effects
            for repeat_index in range(repeat_count)
        ],
        np.float32,
    )
    marginal_effects = population.simulate_marginal_effects(effects, seed)[:, retained_indices].ravel()
    segment_indices = np.arange(len(marginal_effects)) // (SEGMENT_LENGTH_BP // _VARIANT_SPACING_BP)
    chrom = 1 + segment_indices * _CHROMOSOME_COUNT // (segment_indices[-1] + 1)
    pos = np.tile((population.pos[retained_indices] - 1) % SEGMENT_LENGTH_BP + 1, repeat_count)
    pos += SEGMENT_LENGTH_BP * (segment_indices - segment_indices[np.searchsorted(chrom, chrom)])
    sites = pl.DataFrame({"chrom": chrom, "pos": pos, "frequency": np.tile(frequency, repeat_count)})
    sites = sites.with_row_index().with_columns(id=pl.format("rs{}", "index"), a1=pl.lit("A"), a2=pl.lit("G"))
    for chromosome_sites in sites.partition_by("chrom"):
        write_chromosome(
            directory / "panel",
            chromosome_sites,
            [ld_rows[index % len(retained_indices)] for index in chromosome_sites["index"]],
        )
    make_gwas_table(sites, marginal_effects, population, retained_indices).write_csv(
        directory / "gwas.tsv", separator="\t"
    )
    np.savez(directory / "truth.npz", kept=retained_indices, effects=effects)


def compute_model_accuracy(
    directory: Path, population: SequencedPopulation, ids: pl.Series, weights: pl.Series, per_allele: bool
) -> float:
    """Return the mean accuracy of `weights` over the repeats. They are standardised unless `per_allele`."""
    retained_indices, true_effects = np.load(directory / "truth.npz").values()
    fitted_effects = np.zeros(true_effects.shape)
    repeat_indices, offsets = np.divmod(
        ids.str.strip_prefix("rs").cast(int).to_numpy(), len(retained_indices)
    )
    fitted_effects[repeat_indices, retained_indices[offsets]] = weights
    return float(
        population.compute_accuracy(
            fitted_effects * population.sd if per_allele else fitted_effects, true_effects
        ).mean()
    )


def write_dense_panels(directory: Path, population: SequencedPopulation) -> None:
    """Write one LD block per segment: as int8 for viprs, and as eigenvectors (99.5% of variance) for GCTB."""
    (directory / "eigen").mkdir()
    ld_rows, frequencies = [], []
    for block, segment in enumerate(population.segments):
        dosages = population.study.genotypes.slice_samples(
            PANEL_SAMPLES.start, PANEL_SAMPLES.stop, segment
        ).to_float_dosages()
        frequencies.append(dosages.mean(axis=1) / 2)
        x = standardise_dosages(dosages) / np.float32(np.sqrt(PANEL_SAMPLES.stop))
        ld_rows += [
            np.rint(127 * correlations[row + 1 :]).astype(np.int8) for row, correlations in enumerate(x @ x.T)
        ]
        eigenvalues, eigenvectors = np.linalg.eigh(x.T @ x)
        is_retained = eigenvalues.cumsum() > 0.005 * eigenvalues.sum()
        header_arrays = (
            np.int32([len(x), is_retained.sum()]),
            np.float32([eigenvalues.sum(), 0.995, *eigenvalues[is_retained]]),
        )
        eigenvectors = eigenvectors[:, is_retained].T @ x.T / np.sqrt(eigenvalues[is_retained, None])
        (directory / f"eigen/block{block}.eigen.bin").write_bytes(
            b"".join(map(np.ndarray.tobytes, (*header_arrays, eigenvectors)))
        )
    sites = population.study.sites.with_columns(frequency=np.concatenate(frequencies))
    write_chromosome(directory / "int8", sites, ld_rows)
    table = sites.select(
        Chrom="chrom", ID="id", PhysPos="pos", A1="a1", A2="a2", A1Freq="frequency", N=PANEL_SAMPLES.stop
    )
    table.with_columns(Block=(pl.col("PhysPos") - 1) // SEGMENT_LENGTH_BP).write_csv(
        directory / "eigen/snp.info", separator="\t"
    )


def compare_dense_panels(data_directory: Path, segment_count: int, seed: int) -> None:
    population = SequencedPopulation.simulate(data_directory / f"sequence{segment_count}", segment_count)
    directory = clear_directory(population.study.directory / "imported")
    directory.mkdir()
    write_dense_panels(directory, population)
    effects = np.array([AnnotatedTrait.simulate(population, seed + index, 5).effects for index in range(10)])
    for index, marginal_effects in enumerate(population.simulate_marginal_effects(effects, seed)):
        make_gwas_table(population.study.sites, marginal_effects, population).write_csv(
            directory / f"{index}.tsv", separator="\t"
        )
    commands = {"genotypes": ["ld", population.study.write_bed("panel", PANEL_SAMPLES)]}
    commands |= {name: ["import-ld", directory / name] for name in ("eigen", "int8")}
    for name, command in commands.items():
        with PeakMemoryMonitor() as memory_monitor:
            elapsed_seconds = time_prs_spark(*command, "--out", clear_directory(directory / "ld"))
        time_prs_spark(
            "fit",
            "--all-traits",
            "--sumstats",
            directory / "*.tsv",
            "--ld",
            directory / "ld",
            "--out",
            clear_directory(directory / "w"),
        )
        fitted = pl.read_delta(directory / "w/weights")
        fitted_effects = np.zeros(effects.shape)
        fitted_effects[fitted["source"], np.searchsorted(population.pos, fitted["pos"])] = fitted[
            "weights"
        ].list.first()
        mean_accuracy = population.compute_accuracy(fitted_effects * population.sd, effects).mean()
        print_measurements(
            f"{len(population.pos):,} variants, {name}",
            seconds=elapsed_seconds,
            worker=memory_monitor.worker_gb,
            accuracy=mean_accuracy,
        )


def main() -> None:
    options = parse_arguments(
        __doc__, variants=1_100_000, largest=1000, stretches=19, seed=100, viprs="viprs_fit", dense=0
    )
    if options.dense:
        return compare_dense_panels(options.data, options.dense, options.seed)
    population = SequencedPopulation.simulate(
        options.data / f"sequence{options.stretches}", options.stretches
    )
    directory = options.data / f"published{options.variants}_{options.largest}"
    if not (directory / "truth.npz").exists():
        write_study(directory, population, options.variants, options.largest, options.seed)
    gwas = directory / "gwas.tsv"
    viprs_command = [
        options.viprs,
        "-l",
        directory / "panel/chr_*",
        "-s",
        gwas,
        "--sumstats-format",
        "fastgwa",
    ]
    viprs_command += ["--output-dir", directory / "viprs", "--temp-dir", directory / "viprs_temp"]
    for settings in (["--n-jobs", CORE_COUNT], ["--threads", CORE_COUNT]):
        elapsed_seconds = time_process(*viprs_command, *settings)
        (result_path,) = (directory / "viprs").glob("*.fit.gz")
        fitted = pl.read_csv(result_path, separator="\t")
        model_accuracy = compute_model_accuracy(
            directory, population, fitted["SNP"], fitted["BETA"], per_allele=False
        )
        print_measurements(
            f"viprs {' '.join(map(str, settings))}", seconds=elapsed_seconds, accuracy=model_accuracy
        )
    with PeakMemoryMonitor() as memory_monitor:
        elapsed_seconds = time_prs_spark(
            "import-ld", directory / "panel", "--out", clear_directory(directory / "ld")
        )
    print_measurements(
        "import-ld",
        seconds=elapsed_seconds,
        worker=memory_monitor.worker_gb,
        gigabytes=get_size_bytes(directory / "ld") / 1e9,
    )
    with PeakMemoryMonitor() as memory_monitor:
        elapsed_seconds = time_prs_spark(
            "fit",
            "--sumstats",
            gwas,
            "--ld",
            directory / "ld",
            "--out",
            clear_directory(directory / "weights"),
        )
    executor = create_executor()
    fit = partial(
        prs_spark.fit, executor, sumstats=gwas, ld=directory / "ld", out=directory / "weights", overwrite=True
    )
    step_seconds = [time_call(fit) for _ in range(2)][1]
    fitted = prs_spark.info(executor, directory / "weights").read("weights")
    model_accuracy = compute_model_accuracy(
        directory, population, fitted["id"], fitted["weights"].list.first(), per_allele=True
    )
    print_measurements(
        "fit",
        seconds=elapsed_seconds,
        step=step_seconds,
        accuracy=model_accuracy,
        worker=memory_monitor.worker_gb,
        driver=memory_monitor.driver_gb,
    )


if __name__ == "__main__":
    main()
