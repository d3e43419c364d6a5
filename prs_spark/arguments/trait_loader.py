"""Lazy loading of the inputs of `fit`, one trait at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from prs_spark.arguments.fit_arguments import (
    GwasArguments,
    SampleArguments,
    as_list,
    flatten_entries,
    has_multiple_panels,
    pair_gwas_with_panels,
    unwrap_singleton,
)
from prs_spark.arguments.workspace import CommandWorkspace
from prs_spark.datasets import sample_hashes
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.engine.fitting.annotations import annotate_panel, list_annotation_names
from prs_spark.engine.fitting.gwas_input import prepare_gwas_input
from prs_spark.engine.fitting.method_runner import FitSpec, TraitInput
from prs_spark.engine.fitting.panel import LoadedLdPanel
from prs_spark.engine.fitting.pooled_gwas import prepare_pooled_input
from prs_spark.engine.fitting.training_input import prepare_training_input
from prs_spark.engine.fitting.workflow import MAX_TRAITS, PendingTrait
from prs_spark.engine.phenotyped_cohort import PhenotypedCohort
from prs_spark.errors import require
from prs_spark.formats.annotations import open_annotations
from prs_spark.formats.phenotypes.reader import list_data_columns
from prs_spark.formats.text.parsing import expand_paths
from prs_spark.formats.weights.reader import get_file_stem, sanitise_model_name
from prs_spark.methods.registry import format_method_names

GwasByAncestry = list[SumstatsDataset]  # one trait's GWAS in each ancestry


class _TraitSource(NamedTuple):
    """A trait whose model has no name yet. `load_input` takes the model's name and `trait`."""

    trait: str | None
    max_variant_count: int
    load_input: Callable[..., TraitInput]


@dataclass
class TraitLoader:
    """Opens the inputs that all traits of a fit share, and defers loading each trait's input."""

    workspace: CommandWorkspace
    fit_spec: FitSpec
    gwas_arguments: GwasArguments
    sample_arguments: SampleArguments

    def prepare_traits(self, name_option: str | None, output_path: str) -> dict[str, PendingTrait]:
        """Return the traits to fit by model name, which derives from --name (`name_option`) or `output_path`.

        Sample overlap is rejected before any long-running step.
        """
        if self.sample_arguments.train is not None:
            sources = list(self._iter_genotype_traits())
        else:
            sources = list(self._iter_gwas_traits())
        require(
            len(sources) <= MAX_TRAITS, f"There are {len(sources):,} traits. Fit {MAX_TRAITS:,} at a time."
        )
        if self.sample_arguments.has_multiple_traits:
            prefix = f"{name_option}_" if name_option else ""
            model_names = [sanitise_model_name(f"{prefix}{source.trait}") for source in sources]
        else:
            model_names = [sanitise_model_name(name_option or get_file_stem(output_path))]
        commonest_name, occurrence_count = Counter(model_names).most_common(1)[0]
        require(
            occurrence_count == 1,
            f"Two traits would give a model named {commonest_name}. Rename one, or leave it out.",
        )
        return {
            model_name: PendingTrait(
                source.max_variant_count, partial(source.load_input, model_name, source.trait)
            )
            for model_name, source in zip(model_names, sources, strict=True)
        }

    @cached_property
    def _tuning_cohort(self) -> CohortDataset | None:
        tune = self.sample_arguments.tune
        return None if tune is None else self.workspace.open_cohort_with_matching_qc(tune, self._qc)

    @cached_property
    def _qc(self) -> QcDataset | None:
        return self.workspace.open_qc(self.sample_arguments.qc)

    def _load_tuning_samples(
        self, trait: str | None, training_hashes_by_label: dict[str, pl.DataFrame]
    ) -> PhenotypedCohort | None:
        """Return the tuning samples with their values of `trait`, or None without --tune.

        `training_hashes_by_label` holds the ID hashes of the GWAS or training samples, by the label of their
        dataset. Unless --allow-overlap is set, an overlap with them is an error, and with --qc their
        relatives are excluded.
        """
        if self._tuning_cohort is None:
            return None
        arguments = self.sample_arguments
        keep_path = None if arguments.train else arguments.keep
        tuning = PhenotypedCohort.read(self._tuning_cohort, arguments.phenotypes, trait or "", keep_path)
        if arguments.allow_overlap:
            return tuning
        for label, training_hashes in training_hashes_by_label.items():
            sample_hashes.validate_no_overlap(training_hashes, tuning.samples, "tuning", label)
            if self._qc:
                relative_hashes = self._qc.find_relative_hashes(training_hashes)
                tuning = tuning.drop_samples(
                    sample_hashes.get_membership_mask(relative_hashes, tuning.samples)
                )
        return tuning

    def _iter_genotype_traits(self) -> Iterator[_TraitSource]:
        """Open the cohort of --train, and return a source for each trait of --trait."""
        arguments = self.sample_arguments
        assert arguments.train is not None
        cohort = self.workspace.open_cohort_across_batches(arguments.train, self._qc)

        def load_input(model_name: str, trait: str) -> TraitInput:
            training = PhenotypedCohort.read(cohort, arguments.phenotypes, trait, arguments.keep)
            tuning = self._load_tuning_samples(
                trait,
                {cohort.label: sample_hashes.hash_samples(training.samples, sample_hashes.TRAINING_ROLE)},
            )
            fit_input = prepare_training_input(
                training, self.fit_spec.method_options, arguments.extract, self.fit_spec.seed
            )
            return TraitInput(model_name, trait, fit_input, tuning)

        return (_TraitSource(trait, cohort.meta.variants, load_input) for trait in arguments.traits)

    def _iter_gwas_traits(self) -> Iterator[_TraitSource]:
        """Open the summary statistics, LD panels and annotations, and yield a source for each trait."""
        arguments = self.gwas_arguments
        method = self.fit_spec.method
        annotations = open_annotations(arguments.annotations) if arguments.annotations else []
        list_annotation_names(annotations)  # rejects invalid annotations before any long-running step
        gwas_groups, ld_entries = self._group_gwas_and_panels()
        require(
            len(ld_entries) == 1 or method.gwas_arity != "one",
            f"--method {method.name} takes one GWAS. "
            f"For several, use {format_method_names(lambda alternative: alternative.gwas_arity != 'one')}.",
        )
        import_options = arguments.sumstats_options
        require(
            sum(map(len, gwas_groups)) == 1 or not (import_options.n or import_options.n_cases),
            "--n and --n-cases would apply to every GWAS. Import each with its own, with import-sumstats.",
        )
        _ = self._qc, self._tuning_cohort  # opened first, so that an invalid one fails before a GWAS is read
        if import_options.chain:
            import_options = replace(import_options, build=None)
        dataset_groups = [
            [self.workspace.open_sumstats(entry, import_options) for entry in group] for group in gwas_groups
        ]
        trait_studies = self._split_gwas_by_trait(dataset_groups)

        def load_tuning(trait: str | None, studies: GwasByAncestry) -> PhenotypedCohort | None:
            if self._tuning_cohort is None:
                return None
            hashes_by_label = {
                study.label: study.read("seen", sample_hashes.ROLE_AND_HASH_COLUMNS) for study in studies
            }
            return self._load_tuning_samples(trait, hashes_by_label)

        # A single trait's tuning samples are validated now. Those of many traits would not fit in memory.
        preloaded_tuning = load_tuning(*trait_studies[0]) if len(trait_studies) == 1 else None
        panels = []
        for ld_entry in ld_entries:
            panel = self.workspace.open_ld_panel(ld_entry, arguments.blocks, self._qc)
            panels.append(LoadedLdPanel(panel, len(trait_studies) > 1, self._qc))
            if annotations:
                annotate_panel(panels[-1], annotations)

        def load_input(studies: GwasByAncestry, model_name: str, trait: str | None) -> TraitInput:
            tuning = preloaded_tuning or load_tuning(trait, studies)
            gwas_inputs = [
                prepare_gwas_input(study, panel, arguments.plain)
                for study, panel in zip(studies, panels, strict=True)
            ]
            fit_input = gwas_inputs[0] if len(gwas_inputs) == 1 else prepare_pooled_input(gwas_inputs)
            return TraitInput(model_name, trait, fit_input, tuning)

        for trait, studies in trait_studies:
            # Pooling and tuning need about four times as much memory per variant.
            memory_factor = 4 if len(studies) > 1 or self._tuning_cohort else 1
            variant_count = sum(study.trait_metadata.rows for study in studies)
            yield _TraitSource(trait, memory_factor * variant_count, partial(load_input, studies))

    def _group_gwas_and_panels(self) -> tuple[list[list[Any]], list[Any]]:
        """Return the entries of --sumstats in groups, and the entry of --ld for each ancestry.

        A group has one entry per ancestry, and holds one or more traits. With --all-traits and one panel,
        each file or dataset is a group, or each occurrence of a repeated --sumstats. Otherwise there is one.
        """
        gwas_entries = as_list(self.gwas_arguments.sumstats)
        ld_entries = as_list(self.gwas_arguments.ld)
        if self.sample_arguments.all_traits and not has_multiple_panels(self.workspace, ld_entries):
            is_option_repeated = len(gwas_entries) > 1 and all(
                isinstance(entry, list) for entry in gwas_entries
            )
            if is_option_repeated:
                trait_entries = [unwrap_singleton(entry) for entry in gwas_entries]
            else:
                trait_entries = []
                for entry in flatten_entries(gwas_entries):
                    trait_entries += expand_paths(entry) if isinstance(entry, str | Path) else [entry]
            return [[entry] for entry in trait_entries], [unwrap_singleton(flatten_entries(ld_entries))]
        pairs = pair_gwas_with_panels(
            self.workspace,
            self.gwas_arguments.sumstats,
            self.gwas_arguments.ld,
            requires_pairs=self.fit_spec.method.gwas_arity == "several",
        )
        return [[gwas_entry for gwas_entry, _ in pairs]], [ld_entry for _, ld_entry in pairs]

    def _split_gwas_by_trait(
        self, dataset_groups: list[GwasByAncestry]
    ) -> list[tuple[str | None, GwasByAncestry]]:
        """Return each requested trait's name, with the datasets of its group restricted to that trait."""
        arguments = self.sample_arguments
        pheno_columns = list_data_columns(arguments.phenotypes.pheno) if arguments.phenotypes.pheno else None
        if not arguments.has_multiple_traits:
            trait = next(iter(arguments.traits), None)
            return [(trait, [study.select_trait(trait, pheno_columns) for study in dataset_groups[0]])]
        trait_studies: list[tuple[str | None, GwasByAncestry]] = []
        for studies in dataset_groups:
            stored_traits = [trait_metadata.name for trait_metadata in studies[0].meta.traits]
            unnamed_labels = [study.label for study in studies if study.meta.traits[0].name is None]
            require(
                not unnamed_labels or (arguments.all_traits and len(stored_traits) == 1),
                f"{unnamed_labels and unnamed_labels[0]} is one GWAS, whose trait has no name. Give --trait "
                "once or, to fit each file as a trait of its own, --all-traits.",
            )
            for trait in arguments.traits or stored_traits:
                # The label of several files is "FIRST (and N more)".
                trait_name = trait or get_file_stem(studies[0].label.split(" (and")[0])
                trait_studies.append((trait_name, [study.select_trait(trait) for study in studies]))
        return trait_studies
