"""Detecting the dialect of a GWAS from its header, and the column of each field."""

import re
from collections.abc import Mapping

from prs_spark.errors import InputError, require
from prs_spark.formats.sumstats.dialects import DIALECTS, HEADER_PATTERN_BY_FIELD, SumstatsDialect
from prs_spark.formats.text.table_source import normalise_column_name


def is_sumstats_header(column_names: list[str]) -> bool:
    """Return whether at least three distinct normalised `column_names` are known GWAS fields."""
    known_pattern = "|".join(
        [*filter(None, HEADER_PATTERN_BY_FIELD.values()), "a1|a2|ref|alt|allele[012]|ac|ytx"]
    )
    return len({name for name in column_names if re.fullmatch(known_pattern, name)}) >= 3


def _find_column_index(patterns: str, column_names: list[str]) -> int | None:
    """Return the index of the first column that matches the earliest of the `|`-separated `patterns`."""
    for pattern in filter(None, patterns.split("|")):
        for index, name in enumerate(column_names):
            if re.fullmatch(pattern, name):
                return index
    return None


def _select_study(
    path: str, dialect: SumstatsDialect, column_names: list[str], user_beta_column: str | None
) -> str:
    """Return the regex-escaped name of the study to read from a multi-study file.

    This is the study of `user_beta_column`, or else the dialect's preferred meta-analysis, or else the only
    study.
    """
    pattern = dialect.column_patterns["beta"].replace("{x}", "(.+)")
    beta_names = [user_beta_column] if user_beta_column else column_names
    available_studies = [match[1] for name in beta_names if (match := re.fullmatch(pattern, name))]
    study = next(
        (study for study in dialect.preferred_studies if study in available_studies),
        available_studies[0] if len(available_studies) == 1 else None,
    )
    if study is None:
        example = dialect.column_patterns["beta"].replace(
            "{x}", available_studies[0] if available_studies else "NAME"
        )
        raise InputError(
            f"{path} contains several studies and no meta-analysis. Choose one, as in --column beta={example}"
        )
    return re.escape(study)


def resolve_dialect_and_columns(
    path: str, header: list[str], column_overrides: Mapping[str, str]
) -> tuple[SumstatsDialect, dict[str, int]]:
    """Return the dialect of `header`, and the column index of each field that it has.

    `column_overrides` are the user's `--column` choices by field. An empty value disables a field.
    """
    column_names = [normalise_column_name(name) for name in header]
    dialect = next(dialect for dialect in DIALECTS if dialect.matches_header(column_names))
    study_pattern = ""
    if dialect.preferred_studies:
        user_beta_column = normalise_column_name(column_overrides.get("beta", "")) or None
        study_pattern = _select_study(path, dialect, column_names, user_beta_column)
    index_by_field = {
        name: _find_column_index(patterns.replace("{x}", study_pattern), column_names)
        for name, patterns in (HEADER_PATTERN_BY_FIELD | dict(dialect.column_patterns)).items()
    }
    default_indices = dict(index_by_field)
    for name, column in column_overrides.items():
        require(
            name in HEADER_PATTERN_BY_FIELD,
            f"--column {name}={column}: {name} is not a field. Choose from: "
            f"{', '.join(HEADER_PATTERN_BY_FIELD)}.",
        )
        require(
            not column or normalise_column_name(column) in column_names,
            f"{path} has no column {column}, which --column {name} names. Its columns are: "
            f"{' '.join(header)}",
        )
        if not column:
            index = None
        elif column in header:
            index = header.index(column)
        else:
            index = column_names.index(normalise_column_name(column))
        # The column no longer serves a field to which it was assigned automatically.
        for other_field in index_by_field:
            if index_by_field[other_field] == index and other_field not in column_overrides:
                index_by_field[other_field] = None
        index_by_field[name] = index
    # An effect column that the user names is not cross-checked against the other effect column.
    for name, alternative_field in (("odds_ratio", "beta"), ("beta", "odds_ratio")):
        if column_overrides.get(name) and alternative_field not in column_overrides:
            index_by_field[alternative_field] = None
    if (
        index_by_field["beta"] is not None
        and "beta" not in column_overrides
        and "beta" not in dialect.column_patterns
    ):
        unassigned_names = [
            "" if index in index_by_field.values() else name for index, name in enumerate(column_names)
        ]
        index_by_field["second_beta"] = _find_column_index(HEADER_PATTERN_BY_FIELD["beta"], unassigned_names)
    if (
        index_by_field["effect_allele"] is not None
        and index_by_field["other_allele"] is None
        and "other_allele" not in column_overrides
    ):
        index_by_field["other_allele"] = (
            _find_other_allele_column(column_names, index_by_field["effect_allele"], default_indices)
            if "ref" not in index_by_field
            else None
        )
    if dialect.name == "GWAS-VCF" and index_by_field["trait"] is None:
        traits = header[column_names.index("format") + 1 :]
        require(
            len(traits) == 1,
            f"{path} contains {len(traits)} traits. Choose one with --column trait=NAME: "
            f"{' '.join(traits[:10])}",
        )
        index_by_field["trait"] = len(header) - 1
    column_indices = {name: index for name, index in index_by_field.items() if index is not None}
    for index in column_indices.values():
        require(
            header.count(header[index]) == 1,
            f"{path} has two columns named {header[index]}. Remove or rename one.",
        )
    _validate_required_columns(path, header, column_indices)
    return dialect, column_indices


def _find_other_allele_column(
    column_names: list[str], effect_allele_index: int, default_indices: dict[str, int | None]
) -> int | None:
    """Return the index of the other allele's column if the user named only the effect allele's, or None.

    `default_indices` are the columns of the fields before the user's overrides were applied.
    """
    if effect_allele_index == default_indices["other_allele"]:
        return default_indices["effect_allele"]
    for pair_pattern in ("a[012]", "allele_?[012]", "ref|alt"):
        pair_indices = [index for index, name in enumerate(column_names) if re.fullmatch(pair_pattern, name)]
        if effect_allele_index in pair_indices and len(pair_indices) == 2:
            return sum(pair_indices) - effect_allele_index
    return None


def _validate_required_columns(path: str, header: list[str], column_indices: dict[str, int]) -> None:
    """Require an effect allele, an ID or a position, an effect, and a measure of its precision.

    The last two are not checked for GWAS-VCF, which stores them in its `trait` column.
    """
    allele_columns = [
        name for name in header if re.fullmatch("a[012]|allele_?[012]|ref|alt", normalise_column_name(name))
    ]
    if not {"effect_allele", "variant"} & column_indices.keys():
        if allele_columns:
            raise InputError(
                f"{path} does not say which of {' and '.join(allele_columns)} is the effect allele, and "
                "tools disagree. Check the study's notes, then add "
                f"{' or '.join(f'--column effect_allele={name}' for name in allele_columns)}"
            )
        raise InputError(
            f"{path} has no effect allele column, which is required to interpret the effects. Add such a "
            "column (for PLINK's .qassoc, A1 of the .bim) and name it with --column effect_allele=NAME"
        )
    require(
        {"chrom", "pos"} <= column_indices.keys() or "id" in column_indices,
        f"{path} has no variant IDs or positions. Name them with --column id=NAME, or chrom=NAME and "
        "pos=NAME",
    )
    if "trait" in column_indices:
        return
    effect_size_fields = {"beta", "odds_ratio"} & column_indices.keys()
    require(
        effect_size_fields or "z" in column_indices,
        f"{path} has no effect column. Name it with --column beta=NAME, odds_ratio=NAME or z=NAME",
    )
    require(
        {"se", "z", "p", "neg_log10_p", "log10_p", "ci_upper"} & column_indices.keys(),
        f"{path} has no standard error or P value. Name one with --column se=NAME or --column p=NAME",
    )
