"""Removal of withdrawn participants from a cohort, or from its scores, QC or ancestry dataset."""

import json
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import polars as pl
import pyarrow.compute as pc

from prs_spark.datasets import sample_hashes, withdrawals
from prs_spark.datasets.ancestry import AncestryDataset, count_samples_by_group
from prs_spark.datasets.base import Dataset
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.loader import open_dataset, require_dataset_type
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.scores import ScoresDataset, drop_scores
from prs_spark.datasets.summary_types import RemovalSummary
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.engine.qc.summary import summarise_sample_qc
from prs_spark.engine.qc.workflow import add_unrelated_column
from prs_spark.engine.shard_rewrite import rewrite_shards
from prs_spark.engine.variant_erasure import erase_variant_traces
from prs_spark.errors import require
from prs_spark.formats.samples import NO_FAMILY, is_empty_list, locate_samples, read_sample_list
from prs_spark.store.redaction import SampleIdRedactor
from prs_spark.store.transaction import MANUAL_RUN, DatasetTransaction

_MAX_NAMED_SAMPLES = 30  # the most unknown samples that a summary names
# The summary keys that a removal makes obsolete.
_RUN_SPECIFIC_SUMMARY_KEYS = ("computed_scores", "changes", "coverage", "problems", "warnings")
# By dataset type: the table that quotes the labels of inputs, and its text and JSON columns that do.
_LABEL_COLUMNS = {"scores": ("matches", ["problem"], ["fit"]), "weights": ("models", [], ["metadata"])}


SampleDataset = CohortDataset | ScoresDataset | AncestryDataset | QcDataset


def read_withdrawal_list(path: str | None) -> pl.DataFrame:
    """Read the sample list at `path`. It may be empty, as a scheduled job's is until the first withdrawal."""
    if path is None or is_empty_list(path):
        return pl.DataFrame(schema={"fid": pl.String, "iid": pl.String})
    return read_sample_list(path)


def redact_label_table(dataset: Dataset, redactor: SampleIdRedactor) -> dict[str, pl.DataFrame]:
    """Return the redacted rows, by table name, if a table of `dataset` quotes an ID of `redactor`."""
    if dataset.kind not in _LABEL_COLUMNS or not redactor.iid_hashes:
        return {}
    table_name, text_columns, json_columns = _LABEL_COLUMNS[dataset.kind]

    def redact_encoded_json(text: str) -> str:
        value = json.loads(text)
        redacted = redactor.redact_json(value)
        return text if json.dumps(redacted) == json.dumps(value) else json.dumps(redacted)

    redact_by_column = dict.fromkeys(text_columns, redactor.redact_text) | dict.fromkeys(
        json_columns, redact_encoded_json
    )
    rows = dataset.read(table_name)
    redacted_rows = rows.with_columns(
        pl.Series(column, [text and redact(text) for text in rows[column]], pl.String)
        for column, redact in redact_by_column.items()
    )
    return {} if redacted_rows.equals(rows) else {table_name: redacted_rows}


def redact_labels(dataset: WeightsDataset, redactor: SampleIdRedactor) -> Dataset:
    """Commit the redacted `models` table of `dataset`, if it quotes an ID of `redactor`."""
    tables = redact_label_table(dataset, redactor)
    if not tables:
        return dataset
    with _start_transaction(dataset) as transaction:
        for table_name, rows in tables.items():
            transaction.overwrite_table(table_name, rows)
        return transaction.commit_with_provenance(
            dataset.build, dataset.meta, dataset.summary, dataset.manifest.provenance
        )


def _relink_inputs(result: Dataset, cohort: CohortDataset | None, detach: bool) -> list[dict[str, Any]]:
    """Return the provenance inputs of `result`, with its cohort at the path of `cohort`, or detached."""
    inputs = result.manifest.provenance["inputs"]
    if cohort:
        return [inputs[0] | {"path": cohort.path, "is_dataset": True, "is_detached": False}, *inputs[1:]]
    return [entry | {"is_detached": True} for entry in inputs] if detach else inputs


@dataclass(frozen=True)
class RemovalPlan:
    """The changes that removing a list of samples makes to a dataset."""

    dataset: SampleDataset
    sample_list_path: str | None
    allow_return: bool
    stored_samples: pl.DataFrame
    removed_samples: pl.DataFrame  # a subset of `stored_samples`
    reference_samples: pl.DataFrame  # of an ancestry dataset; the column `gone` flags the removed ones
    unknown_samples: pl.DataFrame  # listed, but neither stored nor previously withdrawn
    listed_count: int
    previous_hashes: pl.DataFrame  # the withdrawn samples' hashes before this removal
    updated_hashes: pl.DataFrame
    provenance_inputs: list[dict[str, Any]]

    @staticmethod
    def from_sample_list(
        dataset: SampleDataset,
        sample_list_path: str | None,
        allow_return: bool,
        cohort_path: str | None = None,
        detach: bool = False,
    ) -> "RemovalPlan":
        """Plan the removal of the samples in `sample_list_path`, and of those withdrawn from `cohort_path`.

        With `allow_return`, the samples are not recorded as withdrawn, so a later batch may include them.
        With `detach` and no `cohort_path`, the inputs in the dataset's provenance are marked as detached.
        """
        cohort = (
            require_dataset_type(open_dataset(dataset.executor, cohort_path), CohortDataset)
            if cohort_path
            else None
        )
        inherited_hashes = withdrawals.read_withdrawn_hashes(cohort)
        stored_samples = dataset.read_samples()
        listed_samples = read_withdrawal_list(sample_list_path)
        stored_indices = locate_samples(sample_list_path or "", listed_samples, stored_samples)
        inherited_indices = np.flatnonzero(
            sample_hashes.get_membership_mask(inherited_hashes, stored_samples)
        )
        removed_samples = stored_samples[np.union1d(stored_indices[stored_indices >= 0], inherited_indices)]
        require(
            len(removed_samples) < len(stored_samples),
            f"{sample_list_path or cohort_path} lists every sample of {dataset.label}. Delete the dataset "
            "instead.",
        )
        # IDs are hashed both as listed and as stored, since a later batch may include or omit the FID.
        hashes = pl.concat(
            [
                withdrawals.hash_sample_ids(listed_samples),
                withdrawals.hash_sample_ids(removed_samples),
                inherited_hashes,
            ]
        )
        reference_samples = (
            dataset.read("reference") if isinstance(dataset, AncestryDataset) else stored_samples.clear()
        )
        reference_samples = reference_samples.with_columns(
            gone=sample_hashes.get_membership_mask(hashes, reference_samples)
        )
        previous_hashes = withdrawals.read_withdrawn_hashes(dataset)
        known_hashes = pl.concat(
            [previous_hashes, withdrawals.hash_sample_ids(reference_samples.filter("gone"))]
        )
        unknown_samples = listed_samples.filter(
            (stored_indices < 0) & ~sample_hashes.get_membership_mask(known_hashes, listed_samples)
        )
        updated_hashes = (
            withdrawals.remove_returning_samples(previous_hashes, hashes)
            if allow_return
            else pl.concat([previous_hashes, hashes]).unique()
        )
        provenance_inputs = _relink_inputs(dataset, cohort, detach)
        return RemovalPlan(
            dataset,
            sample_list_path,
            allow_return,
            stored_samples,
            removed_samples,
            reference_samples,
            unknown_samples,
            len(listed_samples),
            previous_hashes,
            updated_hashes,
            provenance_inputs,
        )

    @cached_property
    def redactor(self) -> SampleIdRedactor:
        return SampleIdRedactor(self.updated_hashes["iid_hash"])

    @cached_property
    def redacted_tables(self) -> dict[str, pl.DataFrame]:
        return redact_label_table(self.dataset, self.redactor)

    @property
    def has_changes(self) -> bool:
        return bool(
            len(self.removed_samples)
            or self.reference_samples["gone"].any()
            or len(self.updated_hashes) != len(self.previous_hashes)
            or self.provenance_inputs != self.dataset.manifest.provenance["inputs"]
            or self.redacted_tables
        )

    @property
    def counts(self) -> dict[str, int]:
        return {"removed": len(self.removed_samples), "not_found": len(self.unknown_samples)}

    def build_summary(self) -> RemovalSummary:
        """Return the counts of the removal, with a warning or problem if some listed samples are unknown."""
        summary: RemovalSummary = {"last_removal": self.counts}
        if self.unknown_samples.is_empty():
            return summary
        named_samples = self.unknown_samples[:_MAX_NAMED_SAMPLES].select("fid", "iid")
        sample_names = [f"{fid} {iid}".removeprefix(f"{NO_FAMILY} ") for fid, iid in named_samples.rows()]
        summary["not_found"] = sample_names
        message = (
            f"{len(self.unknown_samples):,} of the samples in {self.sample_list_path} are not in "
            f"{self.dataset.label}."
        )
        if not self.allow_return:
            message += " They are kept out of later batches."
        # Lists often name participants who were never genotyped. If all are unknown, the ID type is wrong.
        severity: Literal["problems", "warnings"] = (
            "problems" if len(self.unknown_samples) == self.listed_count else "warnings"
        )
        summary[severity] = [f"{message} If an ID is mistyped, correct it and run this again."]
        return summary


def drop_run_specific_keys(summary: dict[str, Any]) -> dict[str, Any]:
    """Return `summary` without the keys that describe only the previous run, and with no problems."""
    retained = {key: value for key, value in summary.items() if key not in _RUN_SPECIFIC_SUMMARY_KEYS}
    return retained | {"problems": []}


def _start_transaction(dataset: Dataset) -> DatasetTransaction[Any]:
    """Return a transaction that extends `dataset`, which must still be the current dataset version."""
    transaction = DatasetTransaction(dataset.executor, dataset.path, type(dataset), extend=True)
    require(
        transaction.dataset_version == dataset.manifest.generation + 1,
        f"{dataset.label} was changed. Run this again.",
    )
    return transaction


def commit_removal(removal_plan: RemovalPlan, vacuum: bool) -> Dataset:
    """Apply `removal_plan` in one commit. With `vacuum`, the commit also purges the replaced data."""
    with _start_transaction(removal_plan.dataset) as transaction:
        transaction.purges_on_commit |= vacuum
        return _rewrite_without_samples(transaction, removal_plan)


def _rewrite_without_samples(transaction: DatasetTransaction[Any], plan: RemovalPlan) -> Dataset:
    """Rewrite the tables that hold the removed samples of `plan`, and commit `transaction`."""
    dataset = plan.dataset
    retained_samples = plan.stored_samples.join(plan.removed_samples, "sample", how="anti").sort("sample")
    summary = drop_run_specific_keys(dataset.summary) | {
        "samples": len(retained_samples),
        "last_removal": plan.counts,
    }
    metadata: object = dataset.meta
    if isinstance(dataset, AncestryDataset):
        reference = plan.reference_samples.filter(~pl.col("gone"))
        transaction.overwrite_table("samples", retained_samples)
        transaction.overwrite_table("reference", reference)
        summary |= {
            "groups": count_samples_by_group(retained_samples),
            "reference": count_samples_by_group(reference),
        }
    elif isinstance(dataset, QcDataset):
        removed_ids = plan.removed_samples["sample"].implode()
        relatives = dataset.read("relatives").filter(
            ~pl.any_horizontal(pl.col("sample1", "sample2").is_in(removed_ids))
        )
        retained_samples = add_unrelated_column(retained_samples, relatives)
        transaction.overwrite_table("samples", retained_samples)
        transaction.overwrite_table("relatives", relatives)
        summary |= summarise_sample_qc(retained_samples, relatives, dataset.meta.degrees)
    elif isinstance(dataset, ScoresDataset) and len(plan.removed_samples):
        drop_scores(transaction, plan.removed_samples["sample"].to_numpy())
        metadata = replace(dataset.meta, samples=len(retained_samples))
    elif isinstance(dataset, CohortDataset) and len(plan.removed_samples):
        shard_groups = [[shard] for shard in plan.removed_samples["shard"].unique().sort()]
        metadata = rewrite_shards(transaction, retained_samples, shard_groups)
        erase_variant_traces(transaction, metadata, plan.removed_samples)
        if dataset.has_implied_calls:
            is_retained = ~pc.field("sample").isin(plan.removed_samples["sample"].to_list())
            del transaction.active_partitions["reference_calls"]
            retained_calls = dataset.scan_in_tasks("reference_calls", 4096).map(
                lambda rows: rows.filter(is_retained)
            )
            transaction.write_from_tasks(
                "reference_calls", retained_calls.map_partitions(partial(filter, len))
            )
    for table_name, rows in {"withdrawn": plan.updated_hashes, **plan.redacted_tables}.items():
        transaction.overwrite_table(table_name, rows)
    # The provenance is retained. A pipeline may replace the dataset, unless that would undo the removal.
    provenance = dataset.manifest.provenance | {"inputs": plan.provenance_inputs}
    if plan.allow_return:
        provenance = provenance | {"steps": [*provenance["steps"], MANUAL_RUN]}
    return transaction.commit_with_provenance(dataset.build, metadata, summary, provenance)
