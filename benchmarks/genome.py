"""The default fit on 7 million variants at sequence density with 96 annotations, and on many traits.

The genome repeats the LD panel from annotated.py, which must run first. Each repeat has independent effects.
The benchmark needs 40 GB of disk.
"""

from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from annotated import write_annotations
from common import (
    PeakMemoryMonitor,
    clear_directory,
    create_executor,
    get_machine_cpu_seconds,
    get_size_bytes,
    parse_arguments,
    print_measurements,
    time_call,
    time_prs_spark,
)
from sequence import AnnotatedTrait, SequencedPopulation, make_gwas_table

import prs_spark
from prs_spark.datasets.ld_panel import LdMetadata, LdPanel, assemble_triangles, encode_ld_block
from prs_spark.methods.core.ld import LINK_DTYPE
from prs_spark.store.table_io import ScanSplit, TaskSpec
from prs_spark.store.transaction import DatasetTransaction


def relocate_variants(variants: pl.DataFrame, repeat_index: int) -> pl.DataFrame:
    """Return `variants` with the coordinates and IDs of `repeat_index`. A chromosome has two repeats."""
    ids = pl.format("rs{}", pl.col("pos").cast(pl.Int64) + repeat_index * 10**9)
    return variants.with_columns(
        chrom=pl.lit(str(repeat_index // 2 + 1)), pos=pl.col("pos") + repeat_index % 2 * 10**8, id=ids
    )


def write_ld(executor, source: LdPanel, repeat_count: int, output_path: Path) -> None:
    """Write an LD panel that consists of `repeat_count` copies of `source`."""
    variants = source.read("variants").sort("variant")
    block_sizes = np.bincount(variants["block"])
    scan, projection = source.create_triangle_scan(np.arange(len(block_sizes)))

    def copy_blocks(task_input):
        repeat_index = task_input.parameters
        for _, batches in task_input.streamed_inputs:
            for block, triangle in assemble_triangles(projection, batches):
                yield encode_ld_block(
                    str(repeat_index // 2 + 1),
                    repeat_index * len(block_sizes) + block,
                    block_sizes[block],
                    triangle,
                    np.empty(0, LINK_DTYPE),
                )

    tasks = [
        TaskSpec(repeat_index, streamed_inputs=[ScanSplit(scan, {})]) for repeat_index in range(repeat_count)
    ]
    with DatasetTransaction(executor, output_path, LdPanel) as transaction:
        transaction.write_from_tasks(
            "blocks", source.io.assign_tasks(tasks, 64).flat_map(copy_blocks), "none"
        )
        for repeat_index in range(repeat_count):
            offset_columns = (
                pl.col("variant", "site") + repeat_index * len(variants),
                pl.col("block") + repeat_index * len(block_sizes),
            )
            transaction.write(
                "variants", relocate_variants(variants, repeat_index).with_columns(offset_columns)
            )
        metadata = LdMetadata(repeat_count * len(variants), source.meta.samples)
        transaction.commit(build=None, metadata=metadata, summary={}, options={})


def measure_whole_genome(
    population: SequencedPopulation, directory: Path, repeat_count: int, annotation_count: int
) -> None:
    """Print the time and memory of a `fit` process on `repeat_count` copies of the population's variants."""
    if not (directory / "annotations.txt").exists():
        clear_directory(directory).mkdir()
        traits = [
            AnnotatedTrait.simulate(population, 200 + index, annotation_count)
            for index in range(repeat_count)
        ]
        marginal_effects = population.simulate_marginal_effects(
            np.array([trait.effects for trait in traits]), 200
        )
        sites = pl.concat(relocate_variants(population.study.sites, index) for index in range(repeat_count))
        make_gwas_table(sites, marginal_effects.ravel(), population).write_csv(
            directory / "gwas.tsv", separator="\t"
        )
        executor = create_executor()
        write_ld(
            executor,
            prs_spark.info(executor, population.study.directory / "ld"),
            repeat_count,
            directory / "ld",
        )
        write_annotations(
            directory / "annotations.txt", sites, np.vstack([trait.annotations for trait in traits])
        )
    arguments = [
        "--sumstats",
        directory / "gwas.tsv",
        "--ld",
        directory / "ld",
        "--annotations",
        directory / "annotations.txt",
    ]
    cpu_before = get_machine_cpu_seconds()
    with PeakMemoryMonitor() as memory_monitor:
        elapsed_seconds = time_prs_spark("fit", *arguments, "--out", clear_directory(directory / "weights"))
    memory = {
        "worker": memory_monitor.worker_gb,
        "python": memory_monitor.python_gb,
        "driver": memory_monitor.driver_gb,
    }
    label = f"{repeat_count * len(population.pos):,} variants"
    print_measurements(
        label,
        seconds=elapsed_seconds,
        cpu=get_machine_cpu_seconds() - cpu_before,
        **memory,
        ld_gigabytes=get_size_bytes(directory / "ld") / 1e9,
    )


def measure_many_traits(population: SequencedPopulation, trait_count: int) -> None:
    """Compare `fit --all-traits` with single fits. Each GWAS omits a different 0.1% of the variants."""
    directory, rng, executor = population.study.directory, np.random.default_rng(0), create_executor()
    effects = np.array(
        [AnnotatedTrait.simulate(population, 300 + index, 5).effects for index in range(trait_count)]
    )
    sumstats_datasets = []
    for index, marginal_effects in enumerate(population.simulate_marginal_effects(effects, 300)):
        table = make_gwas_table(population.study.sites, marginal_effects, population).filter(
            rng.random(len(marginal_effects)) > 0.001
        )
        table.write_csv(directory / "trait.tsv", separator="\t")
        sumstats_datasets.append(
            prs_spark.import_sumstats(
                executor, directory / "trait.tsv", out=clear_directory(directory / f"trait{index}")
            )
        )
    fit = partial(prs_spark.fit, executor, ld=directory / "ld", out=directory / "weights", overwrite=True)
    single_trait_seconds = np.median(
        [time_call(partial(fit, sumstats=sumstats)) for sumstats in sumstats_datasets[:5]]
    )
    all_traits_seconds = time_call(partial(fit, sumstats=sumstats_datasets, all_traits=True))
    with PeakMemoryMonitor() as memory_monitor:
        process_seconds = time_prs_spark(
            "fit",
            "--all-traits",
            "--sumstats",
            *(sumstats.path for sumstats in sumstats_datasets),
            "--ld",
            directory / "ld",
            "--out",
            clear_directory(directory / "weights"),
        )
    print_measurements(
        f"{trait_count} traits",
        single_trait=single_trait_seconds,
        all_traits=all_traits_seconds,
        whole_process=process_seconds,
        ratio=all_traits_seconds / single_trait_seconds,
        worker=memory_monitor.worker_gb,
        python=memory_monitor.python_gb,
    )


def main() -> None:
    options = parse_arguments(__doc__, stretches=19, repeats=31, annotations=96, traits=50)
    population = SequencedPopulation.simulate(
        options.data / f"sequence{options.stretches}", options.stretches
    )
    if options.repeats:
        measure_whole_genome(
            population, options.data / f"genome{options.repeats}", options.repeats, options.annotations
        )
    if options.traits:
        measure_many_traits(population, options.traits)


if __name__ == "__main__":
    main()
