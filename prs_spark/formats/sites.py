"""Normalisation of the chromosomes, positions, alleles and genome builds of all file formats."""

import re

import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.text.parsing import MISSING_TOKENS, parse_numbers

HUMAN_AUTOSOME_COUNT = 22
_CHROMOSOME_ALIASES = {"M": "MT", "XY": "X", "PAR1": "X", "PAR2": "X"}
# The largest position that each numeric code has in any human build. 25 may mean PAR or MT.
_HUMAN_CODE_LENGTHS = {"24": 62_500_000, "26": 17_000}
_HUMAN_X_INTERIOR = (2_800_000, 154_500_000)
_X_TRANSPOSED_REGION = (88_000_000, 93_500_000)  # which some arrays also code as pseudo-autosomal
_NAME_PATTERN_BY_BUILD = {
    "NCBI36": r"ncbi36|hg18|b?36|grch36",
    "GRCh37": r"(grch|b|build|hg|ncbi)?37|hg19|hs37d5|hg19grch37|grch37hg19",
    "GRCh38": r"(grch|b|build|hg)?38|hg38grch38|grch38hg38",
    "CHM13": r"(t2t)?chm13(v2)?|hs1",
}
BUILD_BY_CHR1_LENGTH = {"249250621": "GRCh37", "248956422": "GRCh38", "247249719": "NCBI36"}
# Outside these bounds, chromosome X is pseudo-autosomal.
X_NON_PAR_BOUNDS = {"GRCh37": (2_699_521, 154_931_043), "GRCh38": (2_781_480, 155_701_382)}
_POSITIONAL_ID_PATTERN = (
    r"^(?i:chr)?(?<chrom>\d{1,2}|[XY]|MT?)[:_](?<pos>\d+)(?:[:_](?<first>[ACGT]+)[:_/](?<second>[ACGT]+))?$"
)


def _strip_chromosome_prefix(name: str) -> str:
    """Return `name` in upper case, without a prefix (chr1, LDpred's chrom_1) or redundant zeros.

    Oxford formats write a leading zero (01, 0X), and spreadsheets may write 1.0.
    """
    name = re.sub(r"^CHR(OM_?)?", "", name.upper())
    name = re.sub(r"^0+(?=\d|(X|Y|XY|MT?)$)", "", name)
    return re.sub(r"^(\d\d?)[.,]0+$", r"\1", name)


def normalise_chromosomes(
    contigs: pl.Series, code_25: str = "X", autosome_count: int = HUMAN_AUTOSOME_COUNT
) -> pl.Series:
    """Return each chromosome as an autosome's number, X, Y, MT or a contig's name, or null if unplaced.

    As in PLINK, the four numbers after `autosome_count` stand for X, Y, PAR and MT. Formats disagree on the
    third, which becomes `code_25`.
    """
    chromosome_by_number = {
        str(number): name for number, name in enumerate(("X", "Y", code_25, "MT"), autosome_count + 1)
    }
    chromosome_by_code = {
        **_CHROMOSOME_ALIASES,
        **chromosome_by_number,
        **dict.fromkeys([*MISSING_TOKENS, "0"]),
    }
    chromosome_by_contig = {}
    for name in contigs.drop_nulls().unique():
        stripped_name = _strip_chromosome_prefix(name)
        chromosome_by_contig[name] = chromosome_by_code.get(stripped_name, stripped_name)
    return (
        contigs.replace_strict(chromosome_by_contig, default=None, return_dtype=pl.String)
        if chromosome_by_contig
        else contigs
    )


def is_par_contig(contigs: pl.Series, autosome_count: int = HUMAN_AUTOSOME_COUNT) -> pl.Series:
    """Return a mask of the raw chromosome codes in `contigs` that denote a pseudo-autosomal region."""
    par_codes = (str(autosome_count + 3), "XY", "PAR1", "PAR2")
    par_contigs = [
        name for name in contigs.drop_nulls().unique() if _strip_chromosome_prefix(name) in par_codes
    ]
    return contigs.is_in(par_contigs).fill_null(False)


def validate_autosome_count(autosome_count: int) -> None:
    require(1 <= autosome_count <= 95, f"--autosome-count {autosome_count} is out of range. Give 1 to 95.")


def validate_chromosomes(path: str, contigs: pl.Series, pos: pl.Series, autosome_count: int) -> None:
    """Reject a file of a genome with more than `autosome_count` autosomes.

    Its numbered `contigs` would be misread as X, Y, PAR or MT. The evidence is a contig numbered directly
    after MT or, for the human autosome count, positions `pos` that mostly lie outside the PAR, Y or MT.
    """
    code_by_contig = {name: _strip_chromosome_prefix(name) for name in contigs.drop_nulls().unique()}
    non_autosome_codes = {
        name: code
        for name, code in code_by_contig.items()
        if code.isdecimal() and len(code) < 3 and int(code) > autosome_count
    }
    if not non_autosome_codes:
        return
    sites = pl.DataFrame(
        {"code": contigs.replace_strict(non_autosome_codes, default=None), "pos": pos}
    ).drop_nulls("code")
    # Some arrays code unplaced probes as 99 or similar, so only the number after MT's implies more autosomes.
    is_impossible = pl.col("code") == str(autosome_count + 5)
    if autosome_count == HUMAN_AUTOSOME_COUNT:
        is_outside_par = pl.col("pos").is_between(*_HUMAN_X_INTERIOR) & ~pl.col("pos").is_between(
            *_X_TRANSPOSED_REGION
        )
        is_impossible |= (pl.col("code") == "25") & is_outside_par
        is_impossible |= pl.col("pos") > pl.col("code").replace_strict(_HUMAN_CODE_LENGTHS, default=None)
    impossible_sites = sites.filter(
        pl.col("code").is_not_null(),
        (is_impossible.fill_null(False).mean() > 0.5).over("code"),
        is_impossible,
    )
    if len(impossible_sites):
        code, position = impossible_sites.row(0)
        raise InputError(
            f"{path} has a variant at {code}:{position}, which a genome with {autosome_count} autosomes "
            f"cannot have, and its chromosomes {autosome_count + 1} to {autosome_count + 4} would be read as "
            "X, Y, PAR and MT. Import it with --autosome-count, such as 29 for cattle."
        )


def parse_positions(text: pl.Series) -> pl.Series:
    """Return `text` as Int32 positions, with null for any value that is not a positive integer."""
    numbers = parse_numbers(text, is_count=True) if text.dtype in (pl.String, pl.Boolean) else text
    positions = numbers.cast(pl.Int32, strict=False)
    return positions.set(((positions != numbers) | (positions < 1)).fill_null(False), None)


def normalise_alleles(text: pl.Series) -> pl.Series:
    """Return the alleles in upper case, with null for a missing-value token or PLINK's 0."""
    alleles = text.str.to_uppercase()
    return alleles.set(alleles.is_in([*MISSING_TOKENS, "0"]).fill_null(False), None)


def normalise_variant_ids(text: pl.Series) -> pl.Series:
    """Return the variant IDs with null for a missing-value token."""
    return text.set(text.is_in([*MISSING_TOKENS, "nan", "NaN"]).fill_null(False), None)


def parse_positional_ids(ids: pl.Series) -> pl.DataFrame:
    """Parse IDs such as 1:1000 or chr1_1000_A_G into `chrom pos first second`. Other IDs give nulls."""
    return ids.str.extract_groups(_POSITIONAL_ID_PATTERN).struct.unnest()


def normalise_sites(
    frame: pl.DataFrame, code_25: str = "X", autosome_count: int = HUMAN_AUTOSOME_COUNT
) -> pl.DataFrame:
    """Normalise the columns `chrom pos id effect_allele other_allele`, and add those that are absent.

    A missing chromosome or position is taken from the row's ID, if that has the form 1:1000. `code_25` and
    `autosome_count` are as in `normalise_chromosomes`.
    """
    site_columns = ["chrom", "pos", "id", "effect_allele", "other_allele"]
    frame = frame.with_columns(
        pl.lit(None, pl.String).alias(name) for name in site_columns if name not in frame.columns
    )
    chrom = normalise_chromosomes(frame["chrom"], code_25, autosome_count)
    pos = parse_positions(frame["pos"])
    if pos.has_nulls() or chrom.has_nulls():
        id_parts = parse_positional_ids(frame["id"])
        chrom = chrom.fill_null(normalise_chromosomes(id_parts["chrom"], code_25, autosome_count))
        pos = pos.fill_null(parse_positions(id_parts["pos"]))
    return frame.with_columns(
        chrom=chrom,
        pos=pos,
        id=normalise_variant_ids(frame["id"]),
        effect_allele=normalise_alleles(frame["effect_allele"]),
        other_allele=normalise_alleles(frame["other_allele"]),
    )


def get_chromosome_sort_key(name: str) -> tuple[int, str]:
    """Return a key that sorts the autosomes numerically, then X, Y and MT, then other contigs by name."""
    if name.isdecimal() and len(name) < 10:
        return int(name), name
    return {"X": 100, "Y": 101, "MT": 102}.get(name, 103), name


def recognise_build(text: str | None) -> str | None:
    """Return the canonical name of the genome build `text`, such as GRCh37 for hg19, or None if unknown."""
    normalised_text = re.sub(r"\.p\d+|[\W_]", "", str(text).lower())
    return next(
        (name for name, pattern in _NAME_PATTERN_BY_BUILD.items() if re.fullmatch(pattern, normalised_text)),
        None,
    )


def parse_build_option(user_build: str | None) -> str | None:
    """Return the canonical name of the --build value, or None if it is not set. Reject an unknown build."""
    if user_build is not None and recognise_build(user_build) is None:
        raise InputError(
            f"--build {user_build} is not a known genome build. Use one of "
            f"{', '.join(_NAME_PATTERN_BY_BUILD)}."
        )
    return recognise_build(user_build)


def resolve_build(path: str, declared_build: str | None, user_build: str | None) -> str | None:
    """Return the build that the file `path` declares or the user specifies. Raise if they differ."""
    if declared_build and user_build and declared_build != user_build:
        raise InputError(
            f"{path} is on {declared_build}, but --build says {user_build}. Correct or omit --build."
        )
    return declared_build or user_build
