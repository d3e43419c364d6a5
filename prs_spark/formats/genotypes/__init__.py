"""Selection of the reader for each genotype file."""

import os

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.genotypes.base import GenotypeFile
from prs_spark.formats.genotypes.bgen import BgenFile
from prs_spark.formats.genotypes.call_filters import CallRules
from prs_spark.formats.genotypes.plink import PgenFile, PlinkBedFile, find_sample_file, read_psam
from prs_spark.formats.genotypes.vcf import VcfFile

_VCF_SUFFIXES = (".vcf", ".vcf.gz", ".vcf.bgz", ".bcf", ".gvcf", ".gvcf.gz")
_MAIN_SUFFIXES = (".bed", ".pgen", ".bgen", *_VCF_SUFFIXES)
_MAIN_SUFFIX_BY_COMPANION = {
    ".bim": ".bed",
    ".fam": ".bed",
    ".pvar": ".pgen",
    ".pvar.zst": ".pgen",
    ".psam": ".pgen",
    ".bgen.bgi": ".bgen",
    ".sample": ".bgen",
}


def resolve_main_file(path: str) -> str | None:
    """Return the genotype file that `path` denotes, or None. `path` may be a companion file or prefix."""
    if path.lower().endswith(_MAIN_SUFFIXES) and not os.path.isdir(path):
        return path
    for companion_suffix, main_suffix in _MAIN_SUFFIX_BY_COMPANION.items():
        if path.endswith(companion_suffix) and files.is_file(path):
            return path.removesuffix(companion_suffix) + main_suffix
    if not files.exists(path):
        return next((path + suffix for suffix in (".pgen", ".bed") if files.is_file(path + suffix)), None)
    return None


def find_companion_files(main_path: str) -> list[str]:
    """Return the variant and sample files that exist beside the genotype file `main_path`."""
    suffixes = [".bim.zst", ".bim.gz", ".pvar.gz", *_MAIN_SUFFIX_BY_COMPANION]
    candidate_paths = [
        os.path.splitext(main_path)[0] + suffix for suffix in suffixes if not suffix.endswith(".bgi")
    ]
    return list(filter(files.is_file, candidate_paths))


def open_genotypes(
    paths: list[str], sample_file: str | None, field: str | None, rules: CallRules | None = None
) -> list[GenotypeFile]:
    """Return a reader for each distinct genotype file that `paths` denote.

    Args:
        paths: Genotype files, their companion files, or PLINK prefixes.
        sample_file: The sample list for BGEN files, and for PLINK files that have none.
        field: The FORMAT field to read from VCFs, or None for the preferred available one.
        rules: The call filters to apply to VCFs.
    """
    main_paths: dict[str, None] = {}
    for input_path in paths:
        if input_path.endswith((".tbi", ".csi", ".log", ".idx", ".md5")) and len(paths) > 1:
            continue  # an index, log or checksum file that a wildcard matched
        main_path = resolve_main_file(input_path)
        require(
            files.exists(main_path or input_path),
            f"{main_path or input_path} does not exist. Check the path.",
        )
        if main_path is None:
            raise InputError(f"{input_path} is not a genotype file. Name a {', '.join(_MAIN_SUFFIXES)} file.")
        require(
            files.is_remote(main_path) or os.access(main_path, os.R_OK),
            f"{main_path} is not readable. Check its permissions.",
        )
        main_paths[files.to_absolute_path(main_path)] = None
    require(main_paths, "No genotype file was given. Name at least one.")
    plink_sample_file = sample_file or _find_shared_sample_file(list(main_paths))
    genotype_files: list[GenotypeFile] = []
    for path in main_paths:
        if path.lower().endswith(_VCF_SUFFIXES):
            genotype_files.append(VcfFile(path, field, rules or CallRules()))
        elif path.lower().endswith(".bgen"):
            genotype_files.append(BgenFile(path, sample_file))
        else:
            reader_class = PlinkBedFile if path.lower().endswith(".bed") else PgenFile
            genotype_files.append(reader_class(path, plink_sample_file))
    return genotype_files


def _find_shared_sample_file(paths: list[str]) -> str | None:
    """Return the sample file for the PLINK files among `paths` that have none, as in All of Us.

    All sample files of the others must list the same samples in the same order.
    """
    sample_files = [find_sample_file(path) for path in paths if path.lower().endswith((".bed", ".pgen"))]
    existing_files = list(filter(None, sample_files))
    if not 0 < len(existing_files) < len(sample_files):
        return None
    first_ids = read_psam(existing_files[0]).select("fid", "iid")
    is_shared = all(read_psam(path).select("fid", "iid").equals(first_ids) for path in existing_files[1:])
    return existing_files[0] if is_shared else None
