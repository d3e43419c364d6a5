"""`simulate`: a seeded cohort with LD and ancestries, and traits with known effects."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from prs_spark.arguments.annotations import OutputDataset, OutputPath, WorkDirectory
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, DataShape, PlannedStep
from prs_spark.errors import require
from prs_spark.formats.files import PathInput

if TYPE_CHECKING:
    from prs_spark.datasets.cohort import CohortDataset
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    return step.estimate_cohort_write(DataShape(step.options["samples"], step.options["variants"]))


@command(estimate_cost=estimate_cost)
def simulate(
    executor: "Executor",
    *,
    out: OutputDataset,
    samples: int = 10_000,
    variants: int = 20_000,
    chromosomes: int = 2,
    ancestries: int = 1,
    fst: float = 0.1,
    missing_rate: float = 0.0,
    pheno_out: Annotated[PathInput, OutputPath()] | None = None,
    weights_out: Annotated[PathInput, OutputPath()] | None = None,
    h2: Sequence[float] = (0.5,),
    polygenicity: Sequence[float] = (0.01,),
    prevalence: float | None = None,
    seed: int = 0,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
) -> "CohortDataset":
    r"""Simulate a cohort with LD and population structure, and traits with known effects.

    Tasks generate the genotypes, so the cohort can be as large as a biobank.

    Args:
        out: The cohort dataset to write.
        samples: The number of samples to simulate, at least 2.
        variants: The total number of variants to simulate.
        chromosomes: The maximum number of autosomes (1 to 22) that the variants are distributed over.
        ancestries: The number of ancestry groups (1 to 100), which are of equal size.
        fst: The fixation index Fst of each ancestry from the ancestral population, between 0 and 1. Larger
            values give more divergent allele frequencies.
        missing_rate: The fraction of genotype calls that are missing at random, from 0 to below 1.
        pheno_out: A phenotype file to write, with each sample's ancestry and the columns trait1, trait2 and
            so on.
        weights_out: A weights dataset or .tsv scoring file to write, with the true per-allele effects.
        h2: The heritability (0 to 1) of each trait, or one value for all traits.
        polygenicity: The fraction of variants that are causal (above 0, up to 1) for each trait, or one value
            for all traits.
        prevalence: The proportion of cases, between 0 and 1. It makes the traits binary by a liability
            threshold, and --h2 is then on the liability scale.
        seed: The random seed, a non-negative integer. The same seed gives the same cohort on any number of
            cores.
        overwrite: Replace an existing --out, --pheno-out or --weights-out, which is otherwise an error.

    Returns:
        The simulated cohort dataset.

    Example:
        prs-spark simulate --samples 5000 --variants 10000 --h2 0.3 0.6 \
            --pheno-out phenotypes.tsv --out simulated
    """
    import numpy as np

    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.cohort import CohortDataset
    from prs_spark.datasets.weights import WeightsDataset
    from prs_spark.engine.simulation import (
        SimulatedGenotypeFile,
        SimulatedTraits,
        broadcast_trait_parameters,
        simulate_cohort,
    )
    from prs_spark.formats.genotypes.base import MAX_SAMPLES, MAX_VARIANTS
    from prs_spark.formats.output import validate_output_path
    from prs_spark.simulation.population import PopulationModel

    require(
        2 <= samples <= MAX_SAMPLES and 1 <= variants <= MAX_VARIANTS,
        f"Give 2 to {MAX_SAMPLES:,} --samples and 1 to {MAX_VARIANTS:,} --variants.",
    )
    require(
        1 <= chromosomes <= 22 and 1 <= ancestries <= 100 and seed >= 0,
        "Give 1 to 22 --chromosomes, 1 to 100 --ancestries and a non-negative --seed.",
    )
    require(
        0 < fst < 1 and 0 <= missing_rate < 1 and (prevalence is None or 0 < prevalence < 1),
        "--fst, --missing-rate and --prevalence lie between 0 and 1.",
    )
    heritabilities, causal_fractions = broadcast_trait_parameters(h2, polygenicity)
    pheno_path = validate_output_path(os.fspath(pheno_out), overwrite) if pheno_out else None
    # Missing calls are drawn with replacement, so the draw rate is raised to allow for repeated indices.
    population = PopulationModel(
        variants, ancestries, fst, missing_rate=min(1.0, -np.log1p(-missing_rate)), seed=seed
    )
    genotype_file = SimulatedGenotypeFile(population, samples, chromosomes)
    with (
        CommandWorkspace(executor, workdir) as workspace,
        workspace.begin_dataset(out, CohortDataset, overwrite=overwrite) as transaction,
    ):
        weights_transaction = (
            workspace.begin_output(weights_out, WeightsDataset, overwrite=overwrite) if weights_out else None
        )
        cohort = simulate_cohort(transaction, genotype_file)
        if pheno_path or weights_transaction:
            traits = SimulatedTraits.simulate(cohort, heritabilities, causal_fractions, seed)
        if pheno_path:
            traits.write_phenotypes(pheno_path, genotype_file, prevalence)
        if weights_transaction:
            with weights_transaction:
                workspace.export_result(traits.commit_weights(weights_transaction))
        return cohort
