"""Validation of the arguments of `fit`, and the pairing of each GWAS with its LD panel."""

import os
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from typing import Any

from prs_spark.arguments.file_options import GenomeOptions
from prs_spark.arguments.workspace import CommandWorkspace
from prs_spark.engine.fitting.method_runner import FitSpec
from prs_spark.engine.fitting.pooled_gwas import MAX_GWAS_COUNT
from prs_spark.engine.importers.sumstats import SumstatsOptions
from prs_spark.errors import InputError, format_option, require
from prs_spark.formats.files import GenotypesInput, PathInput, PathsInput, TablesInput
from prs_spark.formats.genotypes import open_genotypes
from prs_spark.formats.output import is_table_file
from prs_spark.formats.phenotypes.reader import PhenotypeFiles
from prs_spark.formats.text.parsing import expand_paths
from prs_spark.methods.core.method import FitMethod
from prs_spark.methods.registry import format_method_names


@dataclass(frozen=True)
class GwasArguments:
    """The arguments of `fit` that describe the summary statistics and their LD reference."""

    sumstats: TablesInput | None
    ld: PathsInput | None
    blocks: str | None
    annotations: PathsInput | None
    plain: bool
    sumstats_options: SumstatsOptions

    @property
    def specified_option_names(self) -> list[str]:
        """The names of the options that are set, except those of the genome, which any file may need."""
        options = {"sumstats": self.sumstats, "ld": self.ld, "blocks": self.blocks, "plain": self.plain}
        options |= {"annotations": self.annotations} | asdict(self.sumstats_options)
        return [
            name
            for name, value in options.items()
            if value is not None and value is not False and name not in GenomeOptions.__optional_keys__
        ]


@dataclass(frozen=True)
class SampleArguments:
    """The arguments of `fit` that describe the training and tuning samples, and their traits."""

    train: GenotypesInput | None
    extract: str | None
    tune: GenotypesInput | None
    phenotypes: PhenotypeFiles  # its `pheno` is an empty string without --pheno
    traits: list[str]
    all_traits: bool
    keep: str | None
    allow_overlap: bool
    qc: PathInput | None

    @property
    def has_multiple_traits(self) -> bool:
        """Whether several traits may be fitted, in which case models are named after their traits."""
        return self.all_traits or len(self.traits) > 1


def validate_fit_inputs(
    method: FitMethod[Any], gwas_arguments: GwasArguments, sample_arguments: SampleArguments
) -> None:
    """Raise `InputError` if an input that `method` needs is missing, or if one does not apply to it."""
    phenotypes = sample_arguments.phenotypes
    has_tuning_cohort = sample_arguments.tune is not None
    require(
        not (sample_arguments.traits and sample_arguments.all_traits),
        "--all-traits replaces --trait. Give one of them.",
    )
    require(
        has_tuning_cohort or not method.needs_tuning,
        f"--method {method.name} needs a tuning cohort. Add --tune, --pheno and --trait.",
    )
    if method.uses_genotypes:
        require(
            sample_arguments.train is not None and phenotypes.pheno and sample_arguments.traits,
            f"--method {method.name} learns from genotypes. Give --train, --pheno and --trait.",
        )
        for option_name in gwas_arguments.specified_option_names:
            raise InputError(
                f"{format_option(option_name)} is for a GWAS, and {method.name} learns from --train. Leave "
                "it out."
            )
        return
    require(
        sample_arguments.train is None and sample_arguments.extract is None,
        "--train and --extract are for penalised regression. "
        f"Add --method {format_method_names(lambda alternative: alternative.uses_genotypes)}.",
    )
    require(
        gwas_arguments.sumstats is not None and gwas_arguments.ld is not None,
        f"--method {method.name} needs a GWAS and an LD panel. Give --sumstats and --ld.",
    )
    require(
        not gwas_arguments.annotations or method.uses_annotations,
        f"--method {method.name} does not use --annotations. Choose "
        f"{format_method_names(lambda alternative: alternative.uses_annotations)}.",
    )
    require(
        (has_tuning_cohort and phenotypes.pheno and (sample_arguments.traits or sample_arguments.all_traits))
        or not (has_tuning_cohort or phenotypes.pheno),
        "--tune, --pheno and --trait go together. Give all three.",
    )
    require(
        has_tuning_cohort or not (sample_arguments.keep or any(astuple(phenotypes))),
        "--covar, its options and --keep describe the tuning cohort. Add --tune, --pheno and --trait.",
    )


def validate_fit_output(fit_spec: FitSpec, sample_arguments: SampleArguments, output_path: str) -> None:
    """Raise `InputError` if `output_path` cannot hold the models and posterior draws of `fit_spec`."""
    require(
        not fit_spec.needs_posterior_draws
        or (fit_spec.method.draw_posterior and not is_table_file(output_path)),
        f"--uncertainty needs --method {format_method_names(lambda method: method.draw_posterior)}, and a "
        "directory as --out.",
    )
    require(
        not (sample_arguments.has_multiple_traits and is_table_file(output_path)),
        f"{output_path} takes one model, and each trait gives one. Give a directory as --out, and export "
        "from that.",
    )
    if sample_arguments.tune is not None or not fit_spec.method.is_grid(fit_spec.method_options):
        return
    grid_message = f"--method {fit_spec.method.name} gives a grid of models with these options"
    require(
        not sample_arguments.has_multiple_traits,
        f"{grid_message}, and each trait takes one. Choose with --tune, or give one value of each option.",
    )
    require(
        not is_table_file(output_path),
        f"{grid_message}, and {output_path} takes one. Choose with --tune, or keep them all in a directory.",
    )
    require(
        not fit_spec.needs_posterior_draws,
        f"{grid_message}, and --uncertainty takes one. Choose with --tune, or give one value of each option.",
    )


def as_list(argument: Any) -> list[Any]:
    """Return the items of a sequence other than a string, or else `argument` as the only item."""
    return list(argument) if isinstance(argument, Sequence) and not isinstance(argument, str) else [argument]


def flatten_entries(entries: list[Any]) -> list[Any]:
    """Flatten `entries` by one level. An entry that is not a sequence is kept as it is."""
    return [item for entry in entries for item in as_list(entry)]


def unwrap_singleton(entries: list[Any]) -> Any:
    """Return the only item of `entries`, or else the list itself."""
    return entries[0] if len(entries) == 1 else entries


def has_multiple_panels(workspace: CommandWorkspace, ld_entries: list[Any]) -> bool:
    """Return whether `ld_entries` names several LD panels, as opposed to the files of one.

    Genotype files are the chromosomes of one panel if the first two entries have a sample in common.
    """
    if len(ld_entries) == 1 or any(workspace.find_dataset(entry) for entry in ld_entries):
        return len(ld_entries) > 1
    options = workspace.genotype_options
    first_samples, second_samples = (
        open_genotypes(expand_paths(entry)[:1], options.sample, options.field)[0].read_samples()
        for entry in ld_entries[:2]
    )
    return first_samples.join(second_samples, ["fid", "iid"]).is_empty()


def pair_gwas_with_panels(
    workspace: CommandWorkspace, sumstats: Any, ld: Any, requires_pairs: bool
) -> list[tuple[Any, Any]]:
    """Return one (GWAS, LD panel) pair per ancestry, from the arguments `sumstats` and `ld`.

    The entries of a list are separate ancestries if the panels differ, or if the lists are equally long
    and `requires_pairs` is set or --sumstats was repeated. Otherwise they are the files of one GWAS or panel.
    """
    gwas_entries = as_list(sumstats)
    ld_entries = as_list(ld)
    is_option_repeated = len(gwas_entries) > 1 and all(isinstance(entry, list) for entry in gwas_entries)
    if len(gwas_entries) == len(ld_entries) == 1:
        gwas_entries = flatten_entries(gwas_entries)
        ld_entries = flatten_entries(ld_entries)
    is_paired = (requires_pairs or is_option_repeated) and len(gwas_entries) == len(ld_entries)
    if not is_paired and not has_multiple_panels(workspace, ld_entries):
        gwas_entries = flatten_entries(gwas_entries)
        ld_entries = flatten_entries(ld_entries)
        is_single_gwas = len(gwas_entries) == 1 or all(
            isinstance(entry, str | os.PathLike) and not workspace.find_dataset(entry)
            for entry in gwas_entries
        )
        require(
            is_single_gwas,
            f"There are {len(gwas_entries)} GWAS and one panel. Give an --ld for each --sumstats, in the "
            "same order.",
        )
        return [(unwrap_singleton(gwas_entries), unwrap_singleton(ld_entries))]
    require(
        len(gwas_entries) == len(ld_entries) <= MAX_GWAS_COUNT,
        f"There are {len(gwas_entries)} GWAS and {len(ld_entries)} panels. Give an --ld for each --sumstats, "
        f"in the same order, up to {MAX_GWAS_COUNT}.",
    )
    return list(zip(gwas_entries, ld_entries, strict=True))
