"""Import of genotypes from a Spark DataFrame, in Glow's schema or with one row per sample and variant.

The driver collects only the samples and the variants. Tasks pack each variant's calls, which are then
shuffled into genome order.
"""

import pickle
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, IntegralType, NumericType, StructType

from prs_spark.engine.importers.shuffled_source import DATAFRAME_LABEL, ShuffledGenotypeSource
from prs_spark.errors import InputError, require
from prs_spark.formats.genotypes.base import LISTING_SCHEMA, RecordRange, flag_failed_filters
from prs_spark.formats.genotypes.call_filters import CallRules, RemovedCalls
from prs_spark.formats.genotypes.glow_rows import (
    GLOW_FIELDS,
    GLOW_QUALITY_FIELDS,
    GenotypeRow,
    GlowRowDecoder,
)
from prs_spark.formats.samples import NO_FAMILY
from prs_spark.formats.sites import (
    get_chromosome_sort_key,
    normalise_chromosomes,
    parse_positional_ids,
    parse_positions,
)
from prs_spark.formats.text.table_source import normalise_column_name
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.runtime.executor import Executor, TaskGraph
from prs_spark.runtime.record_batches import RecordBatches
from prs_spark.runtime.spark_executor import SparkTaskGraph
from prs_spark.store.catalog import quote_identifier

_SITE_COLUMNS = ["contig", "pos", "id", "ref", "alt", "filter"]
_GLOW_COLUMNS = {"contigName", "start", "referenceAllele", "alternateAlleles", "genotypes"}
_LONG_FORMAT_ALIASES = {
    "fid": ("fid", "family_id"),
    "iid": ("iid", "sample_id", "sampleid", "eid", "person_id", "participant_id", "sample"),
    "contig": ("chrom", "chromosome", "chr", "contig", "contigname"),
    "pos": ("pos", "position"),
    "id": ("variant_id", "rsid", "snp", "id", "variant"),
    "ref": ("ref", "other_allele"),
    "alt": ("alt", "effect_allele"),
    "DS": ("dosage", "ds", "copies", "genotype"),
}
# `job` is the index of the import split. `payload` is a pickle of the packed genotypes and the removed calls,
# or of the undecoded row if another record has the same position.
_PACKED_ROW_SCHEMA = pa.schema({"job": pa.int32(), "record": pa.int32(), "payload": pa.binary()})
_MAX_SAMPLED_GENOTYPES = 1 << 20


def _parse_glow_format(frame: DataFrame) -> tuple[DataFrame, DataFrame, DataFrame]:
    """Split a `frame` in Glow's schema into sites, genotype rows and samples.

    The genotype rows have the site columns, an array of sample `names`, and an array for each genotype field.
    The samples have a `name`, and its index in those arrays as `place`.
    """
    genotypes_type = frame.schema["genotypes"].dataType
    genotype_fields = (
        genotypes_type.elementType.names
        if isinstance(genotypes_type, ArrayType) and isinstance(genotypes_type.elementType, StructType)
        else []
    )
    require(
        "sampleId" in genotype_fields,
        f"{DATAFRAME_LABEL} has no sampleId in its genotypes. Read it with includeSampleIds on.",
    )

    def join_array_column(name: str, separator: str) -> Column:
        return F.array_join(name, separator) if name in frame.columns else F.lit(None).cast("string")

    site_columns = {
        "contig": F.col("contigName").cast("string"),
        "pos": (F.col("start") + 1).cast("string"),
        "id": join_array_column("names", ";"),
        "ref": F.col("referenceAllele"),
        "alt": join_array_column("alternateAlleles", ","),
        "filter": join_array_column("filters", ";"),
    }
    array_columns = {"names": F.col("genotypes.sampleId").cast("array<string>")}
    for name, spellings in (GLOW_FIELDS | GLOW_QUALITY_FIELDS).items():
        if present_spellings := [spelling for spelling in spellings if spelling in genotype_fields]:
            array_columns[name] = F.col(f"genotypes.{present_spellings[0]}")
    rows = frame.select(*(column.alias(name) for name, column in (site_columns | array_columns).items()))
    samples = rows.select("names").distinct().select(F.posexplode("names").alias("place", "name"))
    return rows.select(*_SITE_COLUMNS), rows, samples


def _parse_long_format(frame: DataFrame) -> tuple[DataFrame, DataFrame, DataFrame]:
    """Convert a `frame` with one row per sample and variant to the three frames of `_parse_glow_format`."""
    column_by_normalised_name = {normalise_column_name(name): name for name in frame.columns}
    column_by_field = {
        field: next(
            (column_by_normalised_name[alias] for alias in aliases if alias in column_by_normalised_name),
            None,
        )
        for field, aliases in _LONG_FORMAT_ALIASES.items()
    }
    require(
        column_by_field["iid"]
        and column_by_field["DS"]
        and (
            column_by_field["id"]
            or (column_by_field["contig"] and column_by_field["pos"] and column_by_field["alt"])
        ),
        f"{DATAFRAME_LABEL} has the columns {', '.join(frame.columns[:20])}. It needs Glow's schema, or a "
        "row per sample and variant with sample, dosage, and either chrom, pos, ref and alt, or a variant "
        "such as 1:1000:A:G.",
    )
    require(
        isinstance(frame.schema[str(column_by_field["DS"])].dataType, NumericType),
        f"{DATAFRAME_LABEL}: {column_by_field['DS']} is not numeric. Give the ALT allele dosage, from 0 to "
        "2.",
    )

    def get_string_column(field: str) -> Column:
        if (name := column_by_field.get(field)) is None:
            return F.lit(None).cast("string")
        data_type = frame.schema[name].dataType
        column = F.col(quote_identifier(name))
        # pandas stores integer IDs and positions as floats if any is missing.
        is_fractional_type = isinstance(data_type, NumericType) and not isinstance(data_type, IntegralType)
        return (column.cast("decimal(38)") if is_fractional_type else column).cast("string")

    sample_name = get_string_column("iid")
    if column_by_field["fid"]:
        family_id = F.coalesce(get_string_column("fid"), F.lit(NO_FAMILY))
        sample_name = F.concat(family_id, F.lit("\t"), sample_name)
    dosage = F.col(quote_identifier(str(column_by_field["DS"]))).cast("float")
    rows = frame.select(
        *(get_string_column(field).alias(field) for field in _SITE_COLUMNS),
        sample_name.alias("name"),
        dosage.alias("DS"),
    )
    calls = rows.groupBy(*_SITE_COLUMNS).agg(F.collect_list(F.struct("name", "DS")).alias("calls"))
    genotype_rows = calls.select(
        *_SITE_COLUMNS, F.col("calls.name").alias("names"), F.col("calls.DS").alias("DS")
    )
    return rows.select(*_SITE_COLUMNS).distinct(), genotype_rows, rows.select("name", F.lit(0).alias("place"))


def _build_site_hash_column() -> Column:
    """Return the column `key`: a 64-bit hash of the site columns, which identifies a record."""
    return F.xxhash64(F.to_json(F.struct(*_SITE_COLUMNS))).alias("key")


class DataFrameGenotypes(ShuffledGenotypeSource):
    """A genotype source backed by a Spark DataFrame."""

    path = DATAFRAME_LABEL

    def __init__(
        self, executor: Executor, frame: DataFrame, field: str | None, call_rules: CallRules
    ) -> None:
        self._executor = executor
        is_glow = set(frame.columns) >= _GLOW_COLUMNS
        parse_frame = _parse_glow_format if is_glow else _parse_long_format
        self._sites, self._genotype_rows, samples = parse_frame(frame)
        self._fields = [
            name for name in GLOW_FIELDS if name in self._genotype_rows.columns and field in (None, name)
        ]
        require(
            self._fields,
            f"{DATAFRAME_LABEL} has no {field or 'calls, dosage or posteriorProbabilities'}. Check its "
            "genotypes.",
        )
        call_rules.validate_format_fields(DATAFRAME_LABEL, self._genotype_rows.columns)
        self._call_rules = call_rules
        # In the long format, a row with a null dosage is a missing call. Only an absent row can be reference.
        self._treats_missing_as_reference = (
            call_rules.absent_is_reference and is_glow and not self._is_called_jointly()
        )
        sample_names = pl.DataFrame(samples.groupBy("name").agg(F.min("place").alias("place")).toArrow())
        require(
            not sample_names["name"].has_nulls(),
            f"{DATAFRAME_LABEL} has genotypes without a sample ID. Fix or remove them.",
        )
        self._sample_names = sample_names.sort("place", "name")["name"]
        self._site_hashes = np.empty(0, np.int64)  # of the listing's records
        self._shared_position_mask = np.empty(0, bool)

    def _is_called_jointly(self) -> bool:
        """Return whether reference calls outnumber missing calls, as they do after joint calling.

        Missing calls are then truly missing, and must not be treated as reference calls.
        """
        if "GT" not in self._genotype_rows.columns:
            return True
        calls = self._genotype_rows.select(F.explode("GT").alias("call")).limit(_MAX_SAMPLED_GENOTYPES)
        counts = calls.selectExpr(
            "count_if(array_max(call) = 0)", "count_if(coalesce(array_max(call), -1) < 0)"
        )
        reference_count, missing_count = counts.collect()[0]
        return bool(reference_count > missing_count)

    def read_samples(self) -> pl.DataFrame:
        ids = self._sample_names.str.extract_groups(r"(?s)^(?:(?<fid>[^\t]*)\t)?(?<iid>.*)$").struct.unnest()
        return ids.with_columns(pl.col("fid").fill_null(NO_FAMILY), sex=pl.lit(None, pl.Int32))

    def inspect_fields(self, records: RecordRange) -> dict[str, str]:
        return {"field": self._fields[0]}

    def list_records(self, region: str | None) -> pl.DataFrame:
        """Return the records in genome order, filling absent fields from IDs such as 1:1000:A:G.

        It also stores each record's hash and whether it shares its position, for `build_read_tasks`.
        """
        sites = pl.DataFrame(
            self._sites.select(*_SITE_COLUMNS, _build_site_hash_column()).toArrow()
        ).with_columns(pl.col(_SITE_COLUMNS).replace("", None))
        parsed_ids = parse_positional_ids(sites["id"])
        id_field_by_column = {"contig": "chrom", "pos": "pos", "ref": "first", "alt": "second"}
        lacks_alleles = sites["ref"].is_null() & sites["alt"].is_null()
        sites = sites.with_columns(
            sites[name].fill_null(
                parsed_ids[id_field]
                if name in ("contig", "pos")
                else parsed_ids[id_field].set(~lacks_alleles, None)
            )
            for name, id_field in id_field_by_column.items()
        )
        sites_without_alleles = sites.filter(pl.col("ref").is_null(), pl.col("alt").is_null())
        if len(sites_without_alleles):
            raise InputError(
                f"{DATAFRAME_LABEL} does not say which allele the dosage of {sites_without_alleles['id'][0]} "
                "counts. Add the columns ref and alt, or name the variants as CHROM:POS:REF:ALT."
            )
        chroms = normalise_chromosomes(sites["contig"], autosome_count=self.autosome_count)
        chrom_order = pl.Enum(sorted(chroms.drop_nulls().unique(), key=get_chromosome_sort_key))
        sites = sites.with_columns(
            pos=parse_positions(sites["pos"]).cast(pl.Int64), order=chroms.cast(chrom_order)
        )
        sites = sites.sort("order", "contig", "pos", "ref", "alt", "id", "key")
        self._site_hashes = sites["key"].to_numpy()
        shares_position = pl.struct("contig", "pos").is_duplicated() & pl.col("pos").is_not_null()
        self._shared_position_mask = sites.select(shares_position).to_series().to_numpy() & (
            "GT" in self._fields
        )
        sites = sites.with_columns(
            locator=pl.int_range(pl.len()), failed=flag_failed_filters(sites["filter"])
        )
        return sites.select(*LISTING_SCHEMA.names(), "failed")

    def build_read_tasks(
        self, task_specs: Sequence[tuple[RecordRange, Any]], rows_per_chunk: int
    ) -> TaskGraph:
        """Return tasks that pack the DataFrame's rows, shuffle them by import split, and unpack them."""
        hash_order = np.argsort(self._site_hashes, kind="stable").astype(np.int32)
        split_starts = np.array([records.locators[0] for records, _ in task_specs])
        sample_names = self._sample_names.to_arrow().cast(pa.string())
        create_decoder = partial(
            GlowRowDecoder,
            DATAFRAME_LABEL,
            sample_names,
            self._fields,
            self._call_rules,
            self._treats_missing_as_reference,
            self.autosome_count,
        )
        array_columns = [
            name
            for name in self._genotype_rows.columns
            if name in ("names", "GT", *self._fields, *GLOW_QUALITY_FIELDS)
        ]
        variant_label = F.coalesce(F.nullif(F.concat_ws(":", "contig", "pos"), F.lit("")), "id").alias(
            "where"
        )
        genotype_rows = self._genotype_rows.select(
            _build_site_hash_column(), variant_label, "ref", "alt", *array_columns
        )
        pack_rows = partial(
            _pack_genotype_rows,
            create_decoder,
            self._site_hashes[hash_order],
            hash_order,
            split_starts,
            self._shared_position_mask,
        )
        packed_rows = SparkTaskGraph(self._executor, pack_rows, genotype_rows)
        serialised_parameters = [zlib.compress(pickle.dumps(parameters), 1) for _, parameters in task_specs]
        unpack_rows = partial(_unpack_genotype_rows, create_decoder, serialised_parameters, rows_per_chunk)
        return packed_rows.group_by_key(
            _PACKED_ROW_SCHEMA, "job", ["record"], len(task_specs), len(task_specs)
        ).map(unpack_rows)


def _pack_genotype_rows(
    create_decoder: Any,
    sorted_site_hashes: np.ndarray,
    record_indices: np.ndarray,
    split_starts: np.ndarray,
    shares_position: np.ndarray,
    batches: RecordBatches,
) -> Iterator[pa.RecordBatch]:
    """Yield one row of `_PACKED_ROW_SCHEMA` for each genotype row of `batches`.

    Duplicates of a site all get the record index of the first.

    Args:
        record_indices: The index in the listing of the record of each of `sorted_site_hashes`.
        split_starts: The index of the first record of each import split.
        shares_position: By record, whether it must be decoded together with others at the same position.
    """
    decoder = create_decoder()
    for batch in batches:
        hash_indices = sorted_site_hashes.searchsorted(batch["key"].to_numpy()).clip(
            max=len(sorted_site_hashes) - 1
        )
        require(
            (sorted_site_hashes[hash_indices] == batch["key"].to_numpy()).all(),
            f"{DATAFRAME_LABEL} changed while it was read. Save it as a table first.",
        )
        payloads = []
        for row_index, site in enumerate(batch.select(["where", "ref", "alt"]).to_pylist()):
            # `take` copies, since a pickled slice would hold the whole batch.
            columns = {name: batch[name].take([row_index]).flatten() for name in batch.schema.names[4:]}
            columns["names"] = columns["names"].cast(pa.string())
            row = GenotypeRow(site["where"], site["ref"] or "", site["alt"] or "", columns)
            if shares_position[record_indices[hash_indices[row_index]]]:
                payloads.append(pickle.dumps(row))
            else:
                removed_calls: RemovedCalls = Counter()
                payloads.append(pickle.dumps((decoder.decode_position([row], removed_calls), removed_calls)))
        split_indices = split_starts.searchsorted(record_indices[hash_indices], "right") - 1
        yield pa.record_batch(
            [split_indices, record_indices[hash_indices], payloads], names=_PACKED_ROW_SCHEMA.names
        )
    decoder.concordance_check.validate_totals()


def _unpack_genotype_rows(
    create_decoder: Any,
    serialised_parameters: list[bytes],
    rows_per_chunk: int,
    keyed_batches: tuple[int, RecordBatches],
) -> tuple[Any, Iterator[PackedGenotypes], RemovedCalls]:
    """Return one import split's task parameters, its genotypes in chunks, and its removed calls.

    The removed calls are complete only after the genotypes have been consumed.
    """
    split_index, batches = keyed_batches
    removed_calls: RemovedCalls = Counter()

    def iter_variant_genotypes() -> Iterator[PackedGenotypes]:
        decoder = create_decoder()
        payloads = (pickle.loads(payload.as_buffer()) for batch in batches for payload in batch["payload"])
        for variant_label, group in groupby(
            payloads, lambda payload: getattr(payload, "variant_label", None)
        ):
            if variant_label:
                yield from decoder.decode_position(list(group), removed_calls)
                continue
            for genotypes, record_removed_calls in group:
                removed_calls.update(record_removed_calls)
                yield from genotypes
        decoder.concordance_check.validate_totals()

    variant_genotypes = iter_variant_genotypes()
    chunks = iter(lambda: list(islice(variant_genotypes, rows_per_chunk)), [])
    return (
        pickle.loads(zlib.decompress(serialised_parameters[split_index])),
        map(PackedGenotypes.concat_variants, chunks),
        removed_calls,
    )
