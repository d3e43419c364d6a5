"""The options of a genotype import, and opening its input as the genotype sources of one batch."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from prs_spark.engine.importers.single_sample_vcfs import SingleSampleVcfBatch
from prs_spark.errors import InputError, format_option, require
from prs_spark.formats import files
from prs_spark.formats.fasta import ReferenceGenome, infer_fasta_build
from prs_spark.formats.files import GenotypesInput
from prs_spark.formats.genotypes import open_genotypes
from prs_spark.formats.genotypes.base import GenotypeFile
from prs_spark.formats.genotypes.call_filters import CallRules
from prs_spark.formats.genotypes.single_sample_vcf import SingleSampleVcfReader
from prs_spark.formats.genotypes.vcf import VcfFile
from prs_spark.formats.sites import (
    HUMAN_AUTOSOME_COUNT,
    parse_build_option,
    resolve_build,
    validate_autosome_count,
)
from prs_spark.formats.text.parsing import expand_paths
from prs_spark.runtime.executor import Executor, is_spark_frame


@dataclass(frozen=True)
class GenotypeOptions:
    build: str | None = None
    sample: str | None = None
    sex: str | None = None
    field: str | None = None
    keep_filtered: bool = False
    compression: str = "zstd"
    fasta: str | None = None
    absent_is_reference: bool = False
    min_gq: int | None = None
    min_dp: int | None = None
    autosome_count: int = HUMAN_AUTOSOME_COUNT

    def __post_init__(self) -> None:
        require(
            self.compression in ("zstd", "none"),
            f"--compression {self.compression} is unknown. Use zstd or none.",
        )
        validate_autosome_count(self.autosome_count)
        _ = self.call_rules

    @property
    def call_rules(self) -> CallRules:
        return CallRules(self.absent_is_reference, self.min_gq, self.min_dp, self.keep_filtered)

    @property
    def sequencing_option_names(self) -> list[str]:
        """The names of the sequencing-only options that are set."""
        return [name for name in ("absent_is_reference", "min_gq", "min_dp") if getattr(self, name)]


def open_genotype_sources(
    executor: Executor, genotype_source: GenotypesInput, options: GenotypeOptions
) -> tuple[list[GenotypeFile], list[str], GenotypeOptions]:
    """Return the genotype sources, their paths for the provenance, and `options` with the resolved build.

    The name of a single-sample file is often the sample's ID, so only the number of such files is recorded.
    """
    build = parse_build_option(options.build)
    if options.fasta:
        build = resolve_build(options.fasta, infer_fasta_build(options.fasta), build)
        options = replace(options, fasta=files.to_absolute_path(options.fasta))
    if is_spark_frame(genotype_source):
        from prs_spark.engine.importers.dataframes import DataFrameGenotypes  # imports pyspark

        frame_source = DataFrameGenotypes(
            executor, cast(Any, genotype_source), options.field, options.call_rules
        )
        frame_source.autosome_count = options.autosome_count
        return [frame_source], [frame_source.path], replace(options, build=build)

    sources = open_genotypes(expand_paths(genotype_source), options.sample, options.field, options.call_rules)
    paths = [file.path for file in sources]
    for file in sources:
        file.autosome_count = options.autosome_count
        require(
            not (options.fasta and file.build and build) or file.build == build,
            f"{file.path} is on {file.build}, and {options.fasta} on {build}. Give --fasta the reference "
            "that it was called against.",
        )
        build = resolve_build(file.path, file.build, build)
        if not isinstance(file, VcfFile) and options.sequencing_option_names:
            option = format_option(options.sequencing_option_names[0])
            raise InputError(f"{option} is for VCFs, and {file.path} is not a VCF. Remove the option.")
    single_sample_vcfs = [
        file for file in sources if isinstance(file, VcfFile) and len(file.first_sample_names) == 1
    ]
    if len(single_sample_vcfs) == len(sources) or (
        not isinstance(sources[0], VcfFile) and len(sources[0].read_samples()) == 1
    ):
        paths = [f"<{len(sources):,} single-sample file{'s' * (len(sources) > 1)}>"]
    if len(single_sample_vcfs) == len(sources) and _are_sequenced_samples(single_sample_vcfs, options):
        require(
            options.field in (None, "GT", "DS"),
            f"--field {options.field} is not read from single-sample VCFs. Use GT or DS.",
        )
        reference = ReferenceGenome(options.fasta, options.autosome_count) if options.fasta else None
        create_reader = partial(
            SingleSampleVcfReader, options.call_rules, options.field, reference, build, options.autosome_count
        )
        sources = [SingleSampleVcfBatch(executor, single_sample_vcfs, create_reader)]
    return sources, paths, replace(options, build=build)


def _are_sequenced_samples(vcfs: list[VcfFile], options: GenotypeOptions) -> bool:
    """Return whether the single-sample `vcfs` are sequencing data, to be read as a `SingleSampleVcfBatch`.

    Otherwise they are one sample's chromosomes, with a call at each of a fixed list of sites.
    """
    has_several_samples = len({file.first_sample_names[0] for file in vcfs}) > 1
    return has_several_samples or bool(options.fasta) or options.absent_is_reference or vcfs[0].is_gvcf()
