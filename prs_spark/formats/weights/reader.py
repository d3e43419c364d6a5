"""Reading scoring files: those of the PGS Catalog and of plink2 --score, and the output of PGS methods."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.sites import (
    HUMAN_AUTOSOME_COUNT,
    normalise_sites,
    recognise_build,
    validate_chromosomes,
)
from prs_spark.formats.text.parsing import (
    LIST_SEPARATOR_PATTERN,
    MISSING_TOKENS,
    find_table,
    guess_header_line,
    parse_numbers,
    parse_numbers_strictly,
    sort_naturally,
)
from prs_spark.formats.text.table_source import (
    ALL_BLOCKS,
    LINE_COLUMN,
    BlockStride,
    TableSource,
    cast_columns_to_float64,
    normalise_column_name,
)
from prs_spark.formats.text.text_table import TextTable, split_fields
from prs_spark.formats.weights.checks import OddsRatioCheck, check_declared_row_count
from prs_spark.formats.weights.columns import (
    DOSAGE_WEIGHT_FIELDS,
    HEADERS_BY_SITE_FIELD,
    MAX_MODELS,
    OPTIONAL_FIELDS,
    TERM_FLAG_FIELDS,
    find_columns,
    infer_headerless_columns,
    is_scoring_file_header,
)

_SUFFIX_PATTERN = r"(\.(txt|tsv|csv|score|weights|snpres|gz|bgz|zst|zip|xlsx|parquet))+$"

ModelLabel = str | None  # a row's value in the model column of a long table


def get_file_stem(path: str) -> str:
    """Return the file name of `path` without its extensions or, for a DataFrame, the name of its option."""
    name = os.path.basename(re.sub(r"^<(.*?)( DataFrame)?>$", r"\1", path).rstrip("/"))
    return re.sub(_SUFFIX_PATTERN, "", name, flags=re.IGNORECASE)


def sanitise_model_name(text: str) -> str:
    """Return `text` as a model name that is safe in a TSV header and in a spreadsheet.

    Whitespace and quotes become underscores. FID, IID and a name that would start a formula get a leading
    underscore.
    """
    text = unicodedata.normalize("NFC", text)
    return re.sub(r"^(?=[=+\-@]|(FID|IID)$)", "_", re.sub(r'[\s"]+', "_", text.strip())) or "model"


def list_scoring_files(paths: list[str]) -> list[list[str]]:
    """Expand the directories in `paths`, and group the files that are read together.

    The per-chromosome files of one PRS-CS run form a group. Every other file is a group of one.
    """
    paths_by_group: dict[str, list[str]] = {}
    for path in paths:
        file_paths = [path]
        if files.is_directory(path):
            listed_paths = [
                file_path
                for file_path in files.list_files_recursively(path)
                if not file_path.endswith(".md5")
            ]
            require(
                listed_paths,
                f"{path} contains no files. Name a directory of scoring files, or a weights dataset.",
            )
            file_paths = sort_naturally(listed_paths)
        for file_path in file_paths:
            group_key = re.sub(r"(_pst_eff_.*)_chr\w+", r"\1", files.to_absolute_path(file_path))
            group = paths_by_group.setdefault(group_key, [])
            if file_path not in group:
                group.append(file_path)
    return list(paths_by_group.values())


def _read_metadata(table: TableSource) -> dict[str, str]:
    """Return the `#key=value` lines above the header of a text table, by normalised key."""
    if not isinstance(table, TextTable):
        return {}
    metadata = {}
    for line in table.preamble:
        if re.match(r'\s*"?#[^#].*=', line):
            # A spreadsheet pads these lines with separators, and may put them in quotes.
            text = (
                line if table.separator == " " else table.separator.join(split_fields(line, table.separator))
            )
            key, _, value = text.strip().strip('"').partition("=")
            metadata[normalise_column_name(key)] = value.strip()
    return metadata


def _validate_preamble(table: TableSource) -> None:
    """Reject a malformed first row of a headerless table, which would otherwise be skipped as a title."""
    for line_number, line in enumerate([] if table.has_header else table.preamble, 1):
        require(
            line.startswith("#") or not re.search(r"(?i)^\W*+(\w++\W++)?(rs\d+\b|\w++:\d)", line),
            f"{table.path}, line {line_number}: this is not a variant, an allele and numbers. Fix or remove "
            "the line.",
        )


@dataclass
class ScoringFileCounts:
    """The statistics of the rows that one reader of a scoring file has parsed."""

    ratio_checks_by_label: dict[ModelLabel, OddsRatioCheck] = field(default_factory=dict)
    row_count: int = 0
    has_unlabelled_rows: bool = False


@dataclass
class ScoringFile:
    """An opened scoring file: its metadata, the columns of its fields and weights, and its model names."""

    table: TableSource
    metadata: dict[str, str]
    column_indices: dict[str, int]
    weight_column_indices: list[int]
    column_overrides: Mapping[str, str]  # the user's `--column` choices
    build: str | None
    autosome_count: int = field(default=HUMAN_AUTOSOME_COUNT, kw_only=True)
    model_names: list[str] = field(default_factory=list)
    # `validate_totals` sets these three, after the rows have been read.
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    model_labels: list[str] = field(default_factory=list)  # empty unless a long table has several models

    @staticmethod
    def open(path: str, column_overrides: Mapping[str, str] | None = None) -> "ScoringFile":
        """Read the header of `path` and identify its columns, applying the `--column` overrides."""
        column_overrides = column_overrides or {}
        table = find_table(
            path,
            is_header=lambda names: is_scoring_file_header(names, column_overrides),
            is_row=lambda fields: infer_headerless_columns(fields) is not None,
        )
        if table is None:
            raise InputError(
                f"{path} is not a scoring file (it starts '{guess_header_line(path)}'). It needs the columns "
                "rsID (or chr_name and chr_position), effect_allele and effect_weight, or plink2's ID, "
                "allele and weight. Map other names with --column FIELD=NAME."
            )
        _validate_preamble(table)
        metadata = _read_metadata(table)
        if column_overrides.get("odds_ratio"):
            metadata["weight_type"] = "beta"
        column_indices, weight_indices = find_columns(table, column_overrides)
        build = metadata.get("genome_build", metadata.get("original_genome_build"))
        if "pos" in column_indices and table.normalised_names[column_indices["pos"]] == "hm_pos":
            build = metadata.get("hmpos_build")
        scoring_file = ScoringFile(
            table, metadata, column_indices, weight_indices, column_overrides, recognise_build(build)
        )
        scoring_file.model_names = scoring_file._derive_model_names()
        return scoring_file

    def _derive_model_names(self) -> list[str]:
        """Return a model name for each weight column.

        A single model is named by its PGS Catalog or OmicsPred ID, or else by the file. Several are named by
        their column headers or, without a header, numbered.
        """
        table = self.table
        stem = re.sub(r"(_pst_eff_.*)_chr\w+", r"\1", get_file_stem(table.path))
        names = [self.metadata.get("pgs_id") or self.metadata.get("omicspred_id") or stem]
        if len(self.weight_column_indices) > 1:
            numbered_indices = enumerate(self.weight_column_indices, 1)
            names = [
                table.first_fields[index] if table.has_header else f"{stem}_{number}"
                for number, index in numbered_indices
            ]
        names = [sanitise_model_name(name) for name in names]
        require(
            len(set(names)) == len(names),
            f"{table.path} has two weight columns with the same name. Rename one.",
        )
        return names

    def get_model_names(self, label: ModelLabel) -> list[str]:
        """Return the names of the models in the rows with `label`: one for each weight column."""
        if label is None:
            return self.model_names
        if len(self.model_names) == 1:
            return [sanitise_model_name(label)]
        return [sanitise_model_name(f"{label}_{name}") for name in self.model_names]

    def _get_column_label(self, index: int) -> str:
        """Return the column's name for `--column`: its header, or its 1-based number if there is none."""
        return self.table.first_fields[index] if self.table.has_header else str(index + 1)

    @property
    def columns_description(self) -> str:
        """A description of how the columns were interpreted, for the summary."""
        weight_columns = [self._get_column_label(index) for index in self.weight_column_indices]
        weight_columns_text = ", ".join(weight_columns[:5]) + f" and {len(weight_columns) - 5:,} more" * (
            len(weight_columns) > 5
        )
        weight_description = "logarithm of" if self.column_overrides.get("odds_ratio") else "weight in"
        parts = [f"effect allele in column {self._get_column_label(self.column_indices['effect_allele'])}"]
        if weight_columns:
            parts.append(
                f"{weight_description} column{'s' * (len(weight_columns) > 1)} {weight_columns_text}"
            )
        if DOSAGE_WEIGHT_FIELDS[0] in self.column_indices:
            parts.append("weights per dosage")
        if self.model_labels:
            parts.append(
                f"a model for each value of column {self._get_column_label(self.column_indices['model'])}"
            )
        return "; ".join(parts)

    def iter_chunks(self) -> Iterator[pl.DataFrame]:
        """Yield rows for the `weights` table. File-level errors are raised after the last chunk."""
        counts = ScoringFileCounts()
        for rows_by_label in self.iter_rows_by_model(counts, ALL_BLOCKS):
            yield from rows_by_label.values()
        self.validate_totals([counts])

    def iter_rows_by_model(
        self, counts: ScoringFileCounts, stride: BlockStride
    ) -> Iterator[dict[ModelLabel, pl.DataFrame]]:
        """Yield the converted rows of each block in `stride` by model label, and add them to `counts`."""
        weight_columns = [f"the weight in column {index + 1}" for index in self.weight_column_indices]
        column_indices = self.column_indices | dict(
            zip(weight_columns, self.weight_column_indices, strict=True)
        )
        typed_columns = {*weight_columns, *DOSAGE_WEIGHT_FIELDS, "pos", "frequency", "ratio"}
        for raw_rows in self.table.iter_chunks(column_indices, stride=stride, typed_columns=typed_columns):
            raw_rows = raw_rows.filter(~self._is_footer())
            counts.row_count += len(raw_rows)
            weights = self._parse_weights(raw_rows, weight_columns)
            odds_ratios = parse_numbers(raw_rows["ratio"]).to_numpy() if "ratio" in raw_rows.columns else None
            indices_by_label = self._group_by_model(raw_rows)
            counts.has_unlabelled_rows |= None in indices_by_label and len(raw_rows) > 0
            for label, row_indices in indices_by_label.items():
                check = counts.ratio_checks_by_label.setdefault(label, OddsRatioCheck(weights.shape[1]))
                check.add_weights(
                    weights[row_indices], None if odds_ratios is None else odds_ratios[row_indices]
                )
            self._validate_model_count(len(counts.ratio_checks_by_label))
            frame = self._convert_rows(raw_rows, weights)
            yield {label: frame[row_indices] for label, row_indices in indices_by_label.items()}

    def _group_by_model(self, raw_rows: pl.DataFrame) -> dict[ModelLabel, slice | np.ndarray]:
        """Return the row indices of `raw_rows` for each model label, in order of first occurrence."""
        label_column = next(
            (
                label_column
                for label_column in ("model", "possible_model")
                if label_column in raw_rows.columns
            ),
            None,
        )
        if label_column is None or raw_rows.is_empty():
            return {None: slice(None)}
        indexed_labels = raw_rows.select(label=pl.col(label_column).str.normalize("NFC")).with_row_index()
        groups = indexed_labels.group_by("label", maintain_order=True).agg("index")
        return {
            label: row_indices.to_numpy()
            for label, row_indices in zip(groups["label"], groups["index"], strict=True)
        }

    def _validate_model_count(self, label_count: int) -> None:
        require(
            label_count * len(self.model_names) <= MAX_MODELS,
            f"{self.table.path} has over {MAX_MODELS:,} models. Split it, or if it contains one model, "
            "specify that with `--column model=`.",
        )

    def validate_totals(self, counts_by_reader: Sequence[ScoringFileCounts]) -> None:
        """Validate the entire file from the counts of all its readers.

        This sets `model_labels`, `problems` and `notes`. The check for odds ratios is skipped if the user
        named the weight columns.
        """
        path = self.table.path
        row_count = sum(counts.row_count for counts in counts_by_reader)
        require(row_count, f"{path} has a header but no weights. Download it again.")
        self.model_labels = self._find_model_labels(counts_by_reader)
        self.problems = check_declared_row_count(path, row_count, self.metadata.get("variants_number", ""))
        if self.column_overrides.get("weight") or self.column_overrides.get("odds_ratio"):
            return
        checks_by_label: dict[ModelLabel, OddsRatioCheck] = {}
        for counts in counts_by_reader:
            for label, check in counts.ratio_checks_by_label.items():
                empty_check = OddsRatioCheck(max(len(self.weight_column_indices), 1))
                checks_by_label.setdefault(label if self.model_labels else None, empty_check).merge(check)
        weight_columns = [self._get_column_label(index) for index in self.weight_column_indices]
        ratio_index = self.column_indices.get("ratio")
        ratio_column = "" if ratio_index is None else self._get_column_label(ratio_index)
        for label, check in checks_by_label.items():
            notes = check.validate_totals(
                f"{path}, model {label}" if label else path,
                weight_columns,
                ratio_column,
                self.metadata.get("weight_type", ""),
            )
            self.notes += [f"model {label}: {note}" if label else note for note in notes]

    def _find_model_labels(self, counts_by_reader: Sequence[ScoringFileCounts]) -> list[str]:
        """Return the sorted labels of a long table's models, or an empty list if the file has one model."""
        path = self.table.path
        labels = sort_naturally(
            sorted({label for counts in counts_by_reader for label in counts.ratio_checks_by_label if label})
        )
        is_catalog_model = "model" not in self.column_indices and "pgs_id" in self.metadata
        if len(labels) < 2 or is_catalog_model:
            return []
        column = self._get_column_label(
            self.column_indices.get("model", self.column_indices.get("possible_model", 0))
        )
        require(
            "model" in self.column_indices,
            f"{path} has {len(labels):,} values in its column {column} ({', '.join(labels[:3])}), so it may "
            f"contain several models. `--column model={column}` makes a model of each, and "
            "`--column model=` one model of all rows.",
        )
        require(
            not any(counts.has_unlabelled_rows for counts in counts_by_reader),
            f"{path} contains several models, and some rows have no value in its column {column}. Fill it "
            "in.",
        )
        self._validate_model_count(len(labels))
        return labels

    def _is_footer(self) -> pl.Expr:
        """Return an expression that is true for a total or note below the table: no allele and no variant."""
        variant_columns = [name for name in ("id", "hm_rsid", "chrom") if name in self.column_indices]
        has_variant = pl.any_horizontal(
            pl.col(variant_columns).str.contains(r"^\S*\d\S*$|^[XY]$").fill_null(False)
        )
        return pl.col("effect_allele").is_null() & ~has_variant

    def _parse_weights(self, raw_rows: pl.DataFrame, weight_columns: list[str]) -> np.ndarray:
        """Return the weights as (rows, models), NaN where missing.

        Columns that the user named as odds ratios are converted to their logarithms. Without
        `weight_columns`, the result is one column of NaN.
        """
        if not weight_columns:
            return np.full((len(raw_rows), 1), np.nan)
        weights = cast_columns_to_float64(raw_rows.select(weight_columns)).to_numpy(order="c", writable=True)
        for model_index in np.flatnonzero(~np.isfinite(weights).all(axis=0)):
            weights[:, model_index] = parse_numbers_strictly(
                self.table.path, raw_rows, weight_columns[model_index]
            ).to_numpy()
        if not self.column_overrides.get("odds_ratio"):
            return weights
        if len(invalid_lines := raw_rows[LINE_COLUMN].gather(np.nonzero(weights <= 0)[0])):
            raise InputError(
                f"{self.table.path}, line {invalid_lines[0]}: an odds ratio is not positive. If the column "
                "contains logarithms already, name it with --column weight=NAME."
            )
        return np.log(weights)

    def _convert_rows(self, raw_rows: pl.DataFrame, weights: np.ndarray) -> pl.DataFrame:
        """Convert `raw_rows` and their `weights` (rows, models) to the columns of the `weights` table.

        `weights` is modified in place: a row with a weight for each dosage gets the weight 1.
        """
        path = self.table.path
        absent_columns = [
            name for name in (*HEADERS_BY_SITE_FIELD, *OPTIONAL_FIELDS) if name not in raw_rows.columns
        ]
        raw_rows = raw_rows.with_columns(pl.lit(None, pl.String).alias(name) for name in absent_columns)
        parse_numbers_strictly(path, raw_rows, "pos", is_count=True)  # only to reject invalid positions
        dosage_weights = np.stack(
            [parse_numbers_strictly(path, raw_rows, name).to_numpy() for name in DOSAGE_WEIGHT_FIELDS], axis=1
        )
        has_dosage_weights = ~np.isnan(dosage_weights).any(axis=1)
        weights[has_dosage_weights] = 1
        if (
            weights.shape[1] > 1
        ):  # with several models, a missing weight means that the model omits the variant
            weights[np.isnan(weights)] = 0
        lacks_weight = np.isnan(weights[:, 0])
        frequency = parse_numbers_strictly(path, raw_rows, "frequency")
        # If several other alleles are listed, any may be the cohort's, so only the effect allele is matched.
        single_alleles = [
            pl.when(~pl.col(name).str.contains(LIST_SEPARATOR_PATTERN)).then(name)
            for name in ("other_allele", "hm_inferotherallele")
        ]
        frame = normalise_sites(
            raw_rows.with_columns(id=pl.coalesce("hm_rsid", "id"), other_allele=pl.coalesce(single_alleles)),
            autosome_count=self.autosome_count,
        )
        validate_chromosomes(path, raw_rows["chrom"], frame["pos"], self.autosome_count)
        return frame.with_columns(
            frequency=frequency.set(~frequency.is_between(0, 1).fill_null(True), None),
            term=self._classify_terms(raw_rows, has_dosage_weights, lacks_weight),
            weights=to_list_series(weights),
            dosage_weights=pl.when(pl.Series(has_dosage_weights)).then(
                to_list_series(np.nan_to_num(dosage_weights))
            ),
        ).select(
            "chrom",
            "pos",
            "id",
            "effect_allele",
            "other_allele",
            "frequency",
            "term",
            "weights",
            "dosage_weights",
        )

    def _classify_terms(
        self, raw_rows: pl.DataFrame, has_dosage_weights: np.ndarray, lacks_weight: np.ndarray
    ) -> pl.Series:
        """Return each row's term type: the first special case that applies, or else its `effect_type`.

        The default is "additive".
        """
        flags = {name: self._parse_flag_column(raw_rows, name) for name in TERM_FLAG_FIELDS}
        declared_type = pl.col("effect_type").str.to_lowercase().str.strip_prefix("is_").fill_null("additive")
        allele = pl.col("effect_allele")
        condition_by_term: dict[str, pl.Expr | pl.Series] = {
            "interaction": flags["is_interaction"] | allele.str.contains("(?i)_x_"),
            "haplotype": flags["is_haplotype"]
            | flags["is_diplotype"]
            | allele.str.contains(r"(?i)^HLA|\w[*_;/,| ]"),
            "conditional": pl.col("inclusion_criteria").is_not_null()
            & ~pl.col("inclusion_criteria").is_in(MISSING_TOKENS),
            "no weight": pl.Series(lacks_weight),
            "dosage": pl.Series(has_dosage_weights),
            "unclear": flags["is_dominant"] & flags["is_recessive"],
            "dominant": flags["is_dominant"],
            "recessive": flags["is_recessive"],
        }
        return raw_rows.select(
            pl.coalesce(
                *(pl.when(condition).then(pl.lit(name)) for name, condition in condition_by_term.items()),
                declared_type,
            )
        ).to_series()

    def _parse_flag_column(self, raw_rows: pl.DataFrame, column: str) -> pl.Series:
        """Parse `column` as Booleans, with False for a missing value. Reject any other text."""
        if not raw_rows[column].count():
            return raw_rows[column].is_not_null()
        values = raw_rows[column].str.to_uppercase().fill_null("")
        is_true = values.is_in(["TRUE", "T", "1", "1.0", "YES", "Y"])
        invalid_rows = raw_rows.filter(
            ~is_true & ~values.is_in(["FALSE", "F", "0", "0.0", "NO", "N", *MISSING_TOKENS])
        )
        if len(invalid_rows):
            raise InputError(
                f"{self.table.path}, line {invalid_rows[LINE_COLUMN][0]}: {column} is "
                f"{invalid_rows[column][0]!r}. Write True or False."
            )
        return is_true


def to_list_series(matrix: np.ndarray) -> pl.Series:
    """Convert a 2-D `matrix` to a Series with one list per row."""
    return pl.Series(np.ascontiguousarray(matrix)).arr.to_list()
