"""Study-level metadata of a GWAS, from the lines above its header or from a GWAS-SSF metadata file."""

import re
from dataclasses import dataclass
from typing import Any

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.genotypes.vcf import infer_build_from_header
from prs_spark.formats.sites import recognise_build
from prs_spark.formats.text.documents import read_yaml


@dataclass
class StudyMetadata:
    """The genome build, sample counts and coordinate system that a GWAS declares outside its rows."""

    build: str | None = None
    sample_size: float | None = None
    case_count: float | None = None
    control_count: float | None = None
    is_zero_based: bool = False


def read_study_metadata(
    path: str, header: list[str], preamble: list[str], column_indices: dict[str, int]
) -> StudyMetadata:
    """Return the metadata from the GWAS-SSF file next to `path`, or else from `preamble` and `header`.

    In a GWAS-VCF with several traits, only the lines of the selected trait are used.
    """
    trait = header[column_indices["trait"]] if "trait" in column_indices else None
    trait_id_pattern = re.compile(f"ID={re.escape(trait or '')}[,>]")
    lines = [
        line for line in preamble if not re.match("##(SAMPLE|trait)=", line) or trait_id_pattern.search(line)
    ]
    text = "\n".join([*lines, " ".join(header)])

    def find_number(pattern: str) -> float | None:
        match = re.search(pattern + r'"?(\d{1,10}(?:\.\d+)?)(?!\d)', text, re.IGNORECASE)
        return float(match[1]) if match else None

    contig_lines = [line[:1000] for line in lines if line.startswith("##contig=")]
    build_lines = [line for line in contig_lines if re.match("##contig=<ID=(chr)?1,", line)][
        :1
    ] + contig_lines[:100]
    reference_match = re.search(r'##genomeReference="?([\w.]+)', text)
    study = StudyMetadata(
        build=recognise_build(reference_match[1])
        if reference_match
        else infer_build_from_header("\n".join(build_lines)),
        sample_size=find_number("TotalSamples?="),
        case_count=find_number(r"(?:TotalCases=|##nCase=|FRQ_A_)"),
        control_count=find_number(r"(?:TotalControls=|##nControl=|FRQ_U_)"),
    )
    if trait and not (study.sample_size or study.case_count):
        # GWAS-VCF counts all samples of a quantitative study as controls.
        study.sample_size = study.control_count
        study.control_count = None
    for metadata_path in (f"{path}-meta.yaml", re.sub(r"\.(b?gz|zst|zip)$", "", path) + "-meta.yaml"):
        if files.exists(metadata_path):
            return _read_ssf_metadata(metadata_path)
    return study


def _read_ssf_metadata(path: str) -> StudyMetadata:
    """Read the GWAS-SSF YAML file `path`, and sum the sample counts over its sample groups."""
    metadata = read_yaml(path)
    require(isinstance(metadata, dict), f"{path} is empty, or not GWAS-SSF metadata. Fix or remove it.")
    try:
        sample_groups = metadata.get("samples") or [metadata]
        sample_size, case_count, control_count = (
            sum(_parse_count(group.get(key)) for group in sample_groups) or None
            for key in ("sample_size", "case_count", "control_count")
        )
        if sample_size and case_count and not control_count and sample_size > case_count:
            control_count = sample_size - case_count
        is_zero_based = str(metadata.get("coordinate_system")).strip().lower() == "0-based"
        return StudyMetadata(
            recognise_build(metadata.get("genome_assembly")),
            sample_size,
            case_count,
            control_count,
            is_zero_based,
        )
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} is not GWAS-SSF metadata ({str(error)[:200]}). Fix or remove it."
        ) from error


def _parse_count(value: Any) -> float:
    """Parse a sample count, which may have thousands separators. A missing `value` gives 0."""
    count = float(re.sub(r",(?=\d{3}\b)", "", value) if isinstance(value, str) and value else value or 0)
    if not 0 <= count < 1e10:
        raise ValueError(f"{value} is not a valid sample size")
    return count
