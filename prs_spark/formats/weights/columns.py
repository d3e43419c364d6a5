"""Identifying the columns of a scoring file. If the weight column is ambiguous, the user must name it."""

import re
from collections.abc import Mapping

from prs_spark.errors import InputError, require
from prs_spark.formats.text.parsing import MISSING_TOKENS, is_number
from prs_spark.formats.text.table_source import TableSource, normalise_column_name

MAX_MODELS = 20_000

HEADERS_BY_SITE_FIELD = {
    "id": (
        *("rsid", "rs_id", "id", "snp", "variant_id", "snpid", "snp_id"),
        *("markername", "marker", "varid", "variant", "predictor"),
    ),
    "chrom": ("chr_name", "chrom", "chr", "chromosome"),
    "pos": ("chr_position", "pos", "position", "bp", "base_pair_location"),
    "effect_allele": ("effect_allele", "ea", "risk_allele", "a1", "allele"),
    "other_allele": ("other_allele", "reference_allele", "oa", "nea", "non_effect_allele", "a2", "a0"),
    "frequency": ("allelefrequency_effect", "effect_allele_frequency", "eaf", "a1_freq", "af1", "a1frq"),
}
DOSAGE_WEIGHT_FIELDS = ("dosage_0_weight", "dosage_1_weight", "dosage_2_weight")
TERM_FLAG_FIELDS = ("is_dominant", "is_recessive", "is_haplotype", "is_diplotype", "is_interaction")
OPTIONAL_FIELDS = (
    *TERM_FLAG_FIELDS,
    *DOSAGE_WEIGHT_FIELDS,
    "effect_type",
    "inclusion_criteria",
    "hm_inferotherallele",
    "hm_rsid",
)
OVERRIDABLE_FIELDS = (*HEADERS_BY_SITE_FIELD, "weight", "odds_ratio", "model")  # the keys of `--column`

# Columns of a long table that name each row's model, in order of precedence.
_MODEL_HEADERS = (
    *("pgs_id", "omicspred_id", "accession", "score_id", "model_id", "prs_id"),
    *("pgs_name", "score_name", "model_name", "prs_name", "model", "pgs", "prs", "score"),
)
# Columns that name the model in some tables, and annotate the variants of a single model in others.
_POSSIBLE_MODEL_HEADERS = (
    "trait",
    "trait_name",
    "trait_reported",
    "phenotype",
    "pheno",
    "disease",
    "outcome",
)
_GENETIC_MODELS = {"additive", "dominant", "recessive"}

# Tools with non-standard column names: the required header of each field, and a pattern for the weight's.
_COLUMNS_BY_TOOL = {
    "GCTB": ({"id": "name", "effect_allele": "a1"}, "a1effect"),
    "LDpred": ({"id": "sid", "effect_allele": "nt1", "other_allele": "nt2"}, "ldpred(_inf)?_beta|upd_beta"),
    "BOLT-LMM": ({"id": "snp", "effect_allele": "allele1", "other_allele": "allele0"}, "beta"),
}
_WEIGHT_PATTERN = r"weight|beta|effect|b|effect_size|(log|ln)_?\(?(or|hr|odds|odds_?ratio|hazard_?ratio)\)?"
_RATIO_PATTERN = r"or|hr|odds_?ratio|hazard_?ratio"
# Statistics and annotations that often accompany the weights.
_NON_WEIGHT_PATTERN = (
    r"p|n|z|t|maf|af|info|cm|ref|alt|pip|betalast|centre|chisq|[zt]_?(score|stat)|n_?(eff|cases?|controls?)"
    r"|[lu]95|ci_.+|(neg_?|m)?log_?10_?p(_value)?|genpos|hm_.+|allelefrequency_.+"
    r"|(.+_)?(se|sd|stderr|std_err|standard_error|sebeta|pval|p_val|pvalue|p_value|freq|frq|frequency)"
)
# Statistics, or the traits atrial fibrillation, heart rate, blood pressure and cardiomyopathy.
_AMBIGUOUS_TRAIT_HEADERS = {"af", "hr", "bp", "cm"}
_SAMPLED_ROW_COUNT = 200


def is_scoring_file_header(column_names: list[str], column_overrides: Mapping[str, str]) -> bool:
    """Return whether the normalised `column_names` include an effect allele and at least two others."""
    if column_overrides.get("effect_allele"):
        effect_allele_headers = [normalise_column_name(column_overrides["effect_allele"])]
    else:
        effect_allele_headers = [*HEADERS_BY_SITE_FIELD["effect_allele"], "nt1"]
        if "allele0" in column_names:
            effect_allele_headers.append("allele1")
    return len(column_names) > 2 and any(name in column_names for name in effect_allele_headers)


def _is_allele(text: str) -> bool:
    return re.fullmatch(r"[ACGTNacgtn]+|[ID*]|<.+>", text) is not None


def infer_headerless_columns(fields: list[str]) -> dict[str, int] | None:
    """Return the column index of each site field, given a row's `fields`, or None if no layout matches.

    The layouts are PRS-CS's (chromosome, ID, position, A1, A2, weight), and an ID followed by one or two
    alleles and then weights.
    """
    is_numeric = [is_number(text) or text.upper() in MISSING_TOKENS for text in fields]
    if (
        len(fields) == 6
        and is_numeric[2]
        and is_numeric[5]
        and _is_allele(fields[3])
        and _is_allele(fields[4])
    ):
        return {"chrom": 0, "id": 1, "pos": 2, "effect_allele": 3, "other_allele": 4}
    if len(fields) >= 3 and _is_allele(fields[1]) and all(is_numeric[2:]):
        return {"id": 0, "effect_allele": 1}
    if len(fields) >= 4 and _is_allele(fields[1]) and _is_allele(fields[2]) and all(is_numeric[3:]):
        return {"id": 0, "effect_allele": 1, "other_allele": 2}
    return None


def find_columns(table: TableSource, column_overrides: Mapping[str, str]) -> tuple[dict[str, int], list[int]]:
    """Return the column index of each field, and the indices of the weight columns.

    `column_overrides` are the user's `--column` choices, which take precedence. The field `ratio` is a column
    of odds ratios that accompanies a single weight column.
    """
    for name, column in column_overrides.items():
        require(
            name in OVERRIDABLE_FIELDS,
            f"--column {name}={column}: {name} is not a field. Choose from: {', '.join(OVERRIDABLE_FIELDS)}.",
        )
    require(
        not (column_overrides.get("weight") and column_overrides.get("odds_ratio")),
        "--column weight and --column odds_ratio both name the weights. Choose one.",
    )
    user_weight_columns = column_overrides.get("weight") or column_overrides.get("odds_ratio")
    weight_indices = (
        [_resolve_column_index(table, column) for column in user_weight_columns.split(",")]
        if user_weight_columns
        else []
    )
    column_indices, tool_weight_indices = _find_standard_columns(table)
    if table.has_header and "model" not in column_overrides:
        column_indices = _find_model_columns(table) | column_indices
    override_indices = {
        name: _resolve_column_index(table, column)
        for name, column in column_overrides.items()
        if name in (*HEADERS_BY_SITE_FIELD, "model") and column
    }
    used_indices = {*weight_indices, *override_indices.values()}
    column_indices = {
        name: index
        for name, index in column_indices.items()
        if name not in column_overrides and index not in used_indices
    }
    column_indices |= override_indices
    if (
        table.has_header
        and "a1" in table.normalised_names
        and column_indices.get("effect_allele") != table.normalised_names.index("a1")
    ):
        # If another column is the effect allele, A1 and A2 are the variant's alleles in an unknown order.
        column_indices = {
            name: index
            for name, index in column_indices.items()
            if name in override_indices
            or not re.fullmatch("a[02]|a1_freq|af1|a1frq", table.normalised_names[index])
        }
    require(
        "effect_allele" in column_indices
        and ({"id", "hm_rsid"} & column_indices.keys() or {"chrom", "pos"} <= column_indices.keys()),
        f"{table.path} does not say which variants and alleles it weights. It needs rsID (or chr_name and "
        "chr_position) and effect_allele.",
    )
    if not table.has_header:
        weight_indices = weight_indices or [
            index for index in range(len(table.first_fields)) if index not in column_indices.values()
        ]
    elif not weight_indices:
        weight_indices = tool_weight_indices or _choose_weight_columns(table, column_indices)
        ratio_indices = [
            index for index, name in enumerate(table.normalised_names) if re.fullmatch(_RATIO_PATTERN, name)
        ]
        if len(weight_indices) == 1 and ratio_indices and ratio_indices[0] not in weight_indices:
            column_indices["ratio"] = ratio_indices[0]
    require(len(weight_indices) <= MAX_MODELS, f"{table.path} has over {MAX_MODELS:,} models. Split it.")
    return column_indices, weight_indices


def _resolve_column_index(table: TableSource, column: str) -> int:
    """Return the index of `column`, which is a header name or, without a header, a 1-based number."""
    column = column.strip()
    if table.has_header:
        index = (
            table.first_fields.index(column)
            if table.first_fields.count(column) == 1
            else table.find_column(column)
        )
        available_columns = " ".join(table.first_fields[:50])
    else:
        index = next((index for index in range(len(table.first_fields)) if str(index + 1) == column), None)
        available_columns = f"1 to {len(table.first_fields)}"
    if index is None:
        raise InputError(
            f"{table.path} has no column {column}, which --column names. It has: {available_columns}"
        )
    return index


def _find_standard_columns(table: TableSource) -> tuple[dict[str, int], list[int]]:
    """Return the index of each recognised field, and the weight index if a known tool wrote the header."""
    if not table.has_header:
        return infer_headerless_columns(table.first_fields) or {}, []
    indices = {name: table.find_column(*headers) for name, headers in HEADERS_BY_SITE_FIELD.items()}
    indices |= {name: table.find_column(name) for name in OPTIONAL_FIELDS}
    if table.find_column("hm_pos") is not None:  # the author's positions may be on another build
        indices |= {"chrom": table.find_column("hm_chr"), "pos": table.find_column("hm_pos")}
    if (
        indices["chrom"] is None
        and indices["pos"] is not None
        and table.normalised_names[indices["pos"]] == "bp"
    ):
        indices["pos"] = None  # without a chromosome, BP is not a position, but may be blood pressure
    weight_indices: list[int] = []
    for header_by_field, weight_pattern in _COLUMNS_BY_TOOL.values():
        matching_indices = [
            index for index, name in enumerate(table.normalised_names) if re.fullmatch(weight_pattern, name)
        ]
        tool_header = header_by_field["effect_allele"]
        effect_allele_index = table.find_column(*HEADERS_BY_SITE_FIELD["effect_allele"], tool_header)
        has_other_effect_allele = effect_allele_index != table.find_column(tool_header)
        if (
            len(matching_indices) == 1
            and set(header_by_field.values()) <= set(table.normalised_names)
            and not has_other_effect_allele
        ):
            indices |= {field: table.find_column(name) for field, name in header_by_field.items()}
            weight_indices = matching_indices
    return {name: index for name, index in indices.items() if index is not None}, weight_indices


def _find_model_columns(table: TableSource) -> dict[str, int]:
    """Return the indices of the fields `model`, `possible_model` and `effect_type` that `table` has.

    A column such as `score` or `model` may also contain weights or the genetic model, so it is classified by
    its leading values.
    """
    indices = {name: table.find_column(name) for name in (*_MODEL_HEADERS, *_POSSIBLE_MODEL_HEADERS)}
    candidates = {name: index for name, index in indices.items() if index is not None}
    if not candidates:
        return {}
    values_by_column = _read_leading_values(table)
    has_named_weight = any(
        re.fullmatch(f"effect_weight|{_WEIGHT_PATTERN}", name) for name in table.normalised_names
    )
    column_indices: dict[str, int] = {}
    for name, index in candidates.items():
        labels = {text.lower() for text in values_by_column[index]}
        is_integer = all(text.isdigit() for text in labels)
        may_be_labels = has_named_weight if is_integer else not any(map(is_number, labels))
        if labels and labels <= _GENETIC_MODELS:
            column_indices.setdefault("effect_type", index)
        elif may_be_labels:
            genetic_model_labels = labels & {*_GENETIC_MODELS, "add", "dom", "rec"}
            is_annotation = (is_integer and name == "score") or genetic_model_labels
            is_certain = name in _MODEL_HEADERS and not is_annotation
            column_indices.setdefault("model" if is_certain else "possible_model", index)
    if "model" in column_indices:
        column_indices.pop("possible_model", None)
    return column_indices


def _read_leading_values(table: TableSource) -> list[list[str]]:
    """Return the non-missing values of each column in the first rows of `table`."""
    row_count = min(_SAMPLED_ROW_COUNT, 1 + (1 << 19) // len(table.first_fields))
    values_by_column: list[list[str]] = [[] for _ in table.first_fields]
    for row in table.read_leading_rows(row_count):
        for column_values, text in zip(values_by_column, row, strict=False):
            if text.upper() not in MISSING_TOKENS:
                column_values.append(text)
    return values_by_column


def _choose_weight_columns(table: TableSource, column_indices: dict[str, int]) -> list[int]:
    """Return the indices of the weight columns among those that `column_indices` does not use.

    The PGS Catalog's `effect_weight` takes precedence, and a file with weights per dosage needs none.
    Otherwise columns are classified by name and leading values. Raise if no column qualifies, or if several
    do and they may not be separate models.
    """
    if (catalog_weight_index := table.find_column("effect_weight")) is not None:
        return [catalog_weight_index]
    if any(name in column_indices for name in DOSAGE_WEIGHT_FIELDS):
        return []
    values_by_column = _read_leading_values(table)
    site_headers = {
        name for names in HEADERS_BY_SITE_FIELD.values() for name in names
    } - _AMBIGUOUS_TRAIT_HEADERS
    named_weight_indices = []
    other_numeric_indices = []
    ambiguous_indices = []
    ratio_indices = []
    for index, name in enumerate(table.normalised_names):
        has_negative_values = any(
            is_number(text) and not text[0].isdigit() and text[0] not in "+.,"
            for text in values_by_column[index]
        )
        if not name or index in column_indices.values() or name in site_headers:
            continue
        if re.fullmatch(_WEIGHT_PATTERN, name):
            named_weight_indices.append(index)
        elif name in _AMBIGUOUS_TRAIT_HEADERS and has_negative_values:
            other_numeric_indices.append(index)
        elif re.fullmatch(_RATIO_PATTERN, name):
            ratio_indices.append(index)
        elif name in _AMBIGUOUS_TRAIT_HEADERS:
            ambiguous_indices.append(index)
        elif not re.fullmatch(_NON_WEIGHT_PATTERN, name) and (
            not values_by_column[index] or any(map(is_number, values_by_column[index]))
        ):
            other_numeric_indices.append(index)
    if (
        named_weight_indices
    ):  # empty columns, counts and row numbers do not compete with a column named as a weight
        other_numeric_indices = [
            index
            for index in other_numeric_indices
            if not all(_is_count(text) for text in values_by_column[index])
        ]
    elif ratio_indices and not any(
        not _is_count(text) for index in other_numeric_indices for text in values_by_column[index]
    ):
        raise InputError(
            f"{table.path} has no weight column: {table.first_fields[ratio_indices[0]]} contains ratios, "
            "which are not additive. Add their logarithms as effect_weight, or convert them with `--column "
            f"odds_ratio={table.first_fields[ratio_indices[0]]}`."
        )
    candidate_indices = sorted(named_weight_indices + other_numeric_indices)
    require(
        candidate_indices,
        f"{table.path} has no weight column. Name it effect_weight, or choose it with "
        "`--column weight=NAME`.",
    )
    # Several columns are read as separate models only if the header has no statistics of a single model.
    has_statistics = any(
        re.fullmatch(r"(.+_)?(se|sd|stderr|standard_error|p|pval|p_value)", name)
        for name in table.normalised_names
    )
    if len(candidate_indices) > 1 and (
        named_weight_indices or ratio_indices or ambiguous_indices or has_statistics
    ):
        names = [table.first_fields[index] for index in sorted(candidate_indices + ambiguous_indices)]
        names_text = ",".join(names[:20]) + ",..." * (len(names) > 20)
        raise InputError(
            f"{table.path} has several columns that could be the weight: {names_text.replace(',', ', ')}. "
            f"Name the one effect_weight, or choose with `--column weight={names_text}`, which makes a "
            "model of each."
        )
    return candidate_indices


def _is_count(text: str) -> bool:
    """Return whether `text` is a positive integer, possibly written as 1.0."""
    return re.fullmatch(r"[1-9]\d*+(\.0+)?", text) is not None
