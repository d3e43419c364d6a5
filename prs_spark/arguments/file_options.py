"""The options for reading genotype files, scoring files and summary statistics, each declared once.

A command takes a group as `**file_options: Unpack[GROUP]`, which `@command` expands in its signature.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

from prs_spark.arguments.annotations import InputContent, InputFile, InputPath, SampleTable, SharedOption
from prs_spark.formats.files import PathInput, to_optional_path

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_PATH_OPTIONS = ("sample", "sex", "fasta", "chain")

_ChainFile = Annotated[PathInput, InputPath(InputContent.CHAIN)]


class GenomeOptions(TypedDict, total=False):
    build: Annotated[
        str | None,
        SharedOption(
            "The genome build of the genotype files, such as GRCh37 or GRCh38. Weights or summary statistics "
            "on another build are matched by variant ID only."
        ),
    ]
    autosome_count: Annotated[
        int,
        SharedOption(
            "The species' number of autosomes, such as 29 for cattle. The next four chromosome numbers are "
            "read as X, Y, the pseudo-autosomal regions and MT.",
            default=22,
        ),
    ]


class GenotypeCallOptions(GenomeOptions, total=False):
    """All options of genotype files but --sex, which has another meaning in `qc`."""

    sample: Annotated[
        InputFile | None,
        SharedOption(
            "The sample file with the IDs and sex: the .sample file of BGEN files, or the .psam or .fam of "
            "PLINK files that have none beside them."
        ),
    ]
    field: Annotated[
        Literal["DS", "HDS", "GP", "GT"] | None,
        SharedOption(
            "The VCF FORMAT field to read: dosages (DS), haploid dosages (HDS), genotype probabilities (GP) "
            "or hard calls (GT). Default: the first of these that is present, which must agree with the "
            "others."
        ),
    ]
    keep_filtered: Annotated[
        bool,
        SharedOption(
            "Also use the VCF or .pvar records that failed a FILTER, and the calls that failed their FT. "
            "They are otherwise excluded or set to missing.",
            default=False,
        ),
    ]
    fasta: Annotated[
        InputFile | None,
        SharedOption(
            "The reference genome, as a FASTA file. Indels are left-aligned against it, and scoring reads "
            "from it the reference allele of sites that sequencing data lack. For a cohort dataset, the new "
            "path of its reference genome."
        ),
    ]
    absent_is_reference: Annotated[
        bool,
        SharedOption(
            "Treat a site that a sample lacks as homozygous reference (0/0), in variant-only VCFs and their "
            "merges. Valid only if the samples were sequenced at every unlisted site, so not for exomes.",
            default=False,
        ),
    ]
    min_gq: Annotated[
        int | None,
        SharedOption(
            "The minimum Phred-scaled genotype quality (GQ, else GQX or RGQ). A call below it is set to "
            "missing. Default: only an unphased 0/0 with GQ 0 is set to missing."
        ),
    ]
    min_dp: Annotated[
        int | None,
        SharedOption(
            "The minimum read depth (MIN_DP, else DP or DPI). A call below it is set to missing. Default: "
            "only an unphased hard call with depth 0 is set to missing."
        ),
    ]


class GenotypeFileOptions(GenotypeCallOptions, total=False):
    sex: Annotated[
        SampleTable | None,
        SharedOption(
            "A table with the columns IID and sex, which sets each sample's ploidy on X and Y. It overrides "
            "the sex in the genotype files."
        ),
    ]


class ScoringFileOptions(GenomeOptions, total=False):
    column: Annotated[
        Mapping[str, str] | None,
        SharedOption(
            "Map a field to a column of the scoring files, as in weight=BETA, weight=height,bmi (one model "
            "each) or odds_ratio=OR. Repeat it for each field: id, chrom, pos, effect_allele, other_allele, "
            "frequency, weight, odds_ratio or model. Default: detected from the header."
        ),
    ]
    chain: Annotated[
        _ChainFile | None,
        SharedOption(
            "A UCSC chain file, which lifts the scoring files' positions over to the cohort's genome build."
        ),
    ]


class SumstatsFileOptions(GenomeOptions, total=False):
    n: Annotated[
        float | None,
        SharedOption(
            "The GWAS sample size, for all variants. It replaces the file's N column, and is required if the "
            "file neither has nor implies one."
        ),
    ]
    n_cases: Annotated[
        float | None,
        SharedOption(
            "The number of cases in the GWAS of a binary trait. With --n-controls, it gives the effective "
            "sample size, 4 / (1/cases + 1/controls)."
        ),
    ]
    n_controls: Annotated[
        float | None,
        SharedOption(
            "The number of controls in the GWAS of a binary trait. With --n-cases, it gives the effective "
            "sample size."
        ),
    ]
    trait_type: Annotated[
        Literal["binary", "quantitative"] | None,
        SharedOption(
            "Whether the GWAS's trait is binary, with effects in log odds, or quantitative. Needed where the "
            "file does not show it, as with some REGENIE output."
        ),
    ]
    column: Annotated[
        Mapping[str, str] | None,
        SharedOption(
            "Map a field to a column of the GWAS file, as in effect_allele=ALT. Repeat it for each field, "
            "such as chrom, pos, id, other_allele, beta, odds_ratio, se, p, n, frequency or info. An empty "
            "name excludes the field. Default: detected from the header."
        ),
    ]
    chain: Annotated[
        _ChainFile | None,
        SharedOption(
            "A UCSC chain file, which lifts the GWAS's positions over to the LD reference's genome build."
        ),
    ]


class GenotypeAndScoringFileOptions(GenotypeFileOptions, ScoringFileOptions):
    pass


class GenotypeAndSumstatsFileOptions(GenotypeFileOptions, SumstatsFileOptions):
    pass


def select_options[Options: "DataclassInstance"](
    options_class: type[Options], file_options: Mapping[str, Any], **overrides: Any
) -> Options:
    """Create an importer's `options_class` from its fields in `file_options` and from `overrides`."""
    values = {}
    for field in fields(options_class):
        if field.name in file_options:
            value = file_options[field.name]
            values[field.name] = to_optional_path(value) if field.name in _PATH_OPTIONS else value
    return options_class(**values | overrides)
