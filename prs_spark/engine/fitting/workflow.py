"""Fitting one trait or many, and committing their weights as one dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import polars as pl

from prs_spark.datasets import sample_hashes
from prs_spark.datasets.base import Dataset
from prs_spark.datasets.summary_types import MultiTraitFitSummary, TraitFitSummary
from prs_spark.datasets.weights import FitRecord, WeightMatrixMetadata, WeightsDataset, WeightsMetadata
from prs_spark.engine.fitting.method_runner import FitSpec, FittedTrait, TraitInput, run_method
from prs_spark.engine.fitting.model_writer import write_models
from prs_spark.engine.fitting.request_batching import run_batched
from prs_spark.errors import CorruptDatasetError, InputError
from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.runtime.progress import track_task_progress
from prs_spark.spill import MemmapAllocator
from prs_spark.store.transaction import DatasetTransaction

MAX_TRAITS = 2000
_MAX_VARIANTS_PER_GROUP = 14_000_000  # summed over the traits fitted together, to bound driver memory
_MAX_TRAITS_PER_GROUP = 64
_MAX_TRAITS_WITH_FIGURES = 16  # limited because the figure data is stored in the manifest


@dataclass(frozen=True)
class PendingTrait:
    """A trait whose inputs have not yet been loaded and matched."""

    max_variant_count: int
    load_input: Callable[[], TraitInput]


def _try_fit_trait(
    fit_spec: FitSpec, pending_trait: PendingTrait, allocator: MemmapAllocator, is_only_trait: bool
) -> FittedTrait | InputError:
    """Fit `pending_trait`, or return its `InputError` so that the other traits can continue.

    The error is raised instead if `is_only_trait`, or if it reports a corrupt dataset.
    """
    try:
        return run_method(fit_spec, pending_trait.load_input(), allocator)
    except InputError as error:
        if is_only_trait or isinstance(error, CorruptDatasetError):
            raise
        return error.with_traceback(None)


def _group_traits(traits: Mapping[str, PendingTrait]) -> list[list[str]]:
    """Partition the names of `traits` into groups of similar size that the driver can fit together."""
    names = list(traits)
    max_variant_count = max(trait.max_variant_count for trait in traits.values())
    max_group_size = min(_MAX_TRAITS_PER_GROUP, max(1, _MAX_VARIANTS_PER_GROUP // max_variant_count))
    group_count = -(-len(names) // max_group_size)
    group_size = -(-len(names) // group_count)
    return [names[start : start + group_size] for start in range(0, len(names), group_size)]


class _FitWriter:
    """Writes the models of each group of traits, and accumulates the metadata for the commit."""

    def __init__(self, transaction: DatasetTransaction[WeightsDataset], method_name: str) -> None:
        self.transaction = transaction
        self.method_name = method_name
        self.matrix_metadata: list[WeightMatrixMetadata] = []
        self.records: list[FitRecord] = []
        self.failures: dict[str, InputError] = {}
        self.datasets_by_path: dict[str, Dataset] = {}
        self.training_sample_hashes: list[pl.DataFrame] = []
        self.build: str | None = None
        self.provenance_options: dict[str, Any] = {}

    def write_results(self, outcomes: Mapping[str, FittedTrait | InputError]) -> None:
        """Write the fitted traits among `outcomes`, keyed by model name, and record the failures."""
        self.failures |= {
            name: outcome for name, outcome in outcomes.items() if isinstance(outcome, InputError)
        }
        fitted_traits = [outcome for outcome in outcomes.values() if isinstance(outcome, FittedTrait)]
        self.matrix_metadata += write_models(
            self.transaction, fitted_traits, self.method_name, self.matrix_metadata
        )
        rejected_rows = (
            frames for fitted in fitted_traits for frames in fitted.trait_input.fit_input.rejected_rows
        )
        self.transaction.write("rejected", chain(*rejected_rows))
        for fitted in fitted_traits:
            fit_input = fitted.trait_input.fit_input
            tuning_cohort = fitted.trait_input.tuning_cohort
            keeps_figures = len(self.records) < _MAX_TRAITS_WITH_FIGURES
            self.records.append(fitted.record if keeps_figures else replace(fitted.record, figures={}))
            hashes = list(fit_input.training_sample_hashes)
            datasets = list(fit_input.input_datasets)
            if tuning_cohort:
                hashes.append(sample_hashes.hash_samples(tuning_cohort.samples, sample_hashes.TUNING_ROLE))
                datasets.append(tuning_cohort.cohort)
            self.training_sample_hashes = [
                pl.concat([*self.training_sample_hashes, *hashes]).unique(maintain_order=True)
            ]
            self.datasets_by_path |= {dataset.path: dataset for dataset in datasets}
            self.build = self.build or fit_input.build
            gwas = fit_input.method_input if isinstance(fit_input.method_input, AlignedGwas) else None
            self.provenance_options = {
                "plain": bool(gwas and gwas.is_unregularised),
                "shrinkage": gwas and gwas.shrinkage,
            }


def _summarise_traits(
    method_name: str, records: Sequence[FitRecord], failures: Mapping[str, InputError]
) -> MultiTraitFitSummary:
    """Return the summary of a fit of several traits, in which `failures` are reported as problems."""

    def summarise_trait(record: FitRecord) -> TraitFitSummary:
        return {
            "variants": record.summary["variants"],
            "h2": record.fit.h2,
            "expected_r2": record.summary.get("expected_r2"),
            "enrichment": record.summary.get("enrichment"),
            "converged": record.summary["converged"],
            "tuning_partial_r": (record.summary["tuning"] or {}).get("partial_r"),
        }

    return {
        "method": method_name,
        "models": len(records),
        "candidates": sum(record.summary["candidates"] for record in records),
        "annotations": records[0].summary.get("annotations"),
        "traits": {record.model: summarise_trait(record) for record in records},
        "converged": all(record.fit.converged for record in records),
        "problems": [f"{name} has no model: {error}" for name, error in failures.items()]
        + [f"{record.model}: {problem}" for record in records for problem in record.fit.problems],
    }


def fit_traits(
    transaction: DatasetTransaction[WeightsDataset],
    fit_spec: FitSpec,
    pending_traits: Mapping[str, PendingTrait],
    provenance_options: dict[str, Any],
) -> WeightsDataset:
    """Fit `pending_traits`, which are keyed by model name, and commit their weights as one dataset.

    A trait with invalid input is reported in the summary. If all traits fail, the first error is raised.
    """
    method_name = fit_spec.method.name
    is_only_trait = len(pending_traits) == 1
    writer = _FitWriter(transaction, method_name)
    with track_task_progress(transaction.executor, f"Fitting {method_name}"):
        for group in _group_traits(pending_traits):
            allocator = MemmapAllocator()
            fit_functions = [
                partial(_try_fit_trait, fit_spec, pending_traits[name], allocator, is_only_trait)
                for name in group
            ]
            writer.write_results(dict(zip(group, run_batched(fit_functions), strict=True)))
    records = writer.records
    if not records:
        raise next(iter(writer.failures.values()))
    transaction.write("seen", writer.training_sample_hashes)
    first_record = records[0]
    return transaction.commit(
        build=writer.build,
        metadata=WeightsMetadata(writer.matrix_metadata, first_record.fit, first_record.figures)
        if is_only_trait
        else WeightsMetadata(writer.matrix_metadata, traits=records),
        summary=first_record.summary
        if is_only_trait
        else _summarise_traits(method_name, records, writer.failures),
        options={
            "method": method_name,
            "seed": fit_spec.seed,
            **provenance_options,
            **writer.provenance_options,
            **asdict(fit_spec.method_options),
        },
        inputs=list(writer.datasets_by_path.values()),
    )
