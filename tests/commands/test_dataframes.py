"""Tests of DataFrames, lists and Spark tables as inputs in place of files."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import (
    make_variant_table,
    read_cohort_dosages,
    read_score_matrix,
    simulate_dosages,
    write_bed,
    write_pheno,
)

import prs_spark
from prs_spark import InputError
from prs_spark.formats import files
from prs_spark.formats.frames import convert_to_table
from prs_spark.formats.phenotypes.reader import read_traits
from prs_spark.formats.samples import read_sample_list

TABLE_LABEL = "<table>"
# The placeholder is for one more genotype field.
GLOW_SCHEMA_TEMPLATE = (
    "contigName string, start long, names array<string>, referenceAllele string, "
    "alternateAlleles array<string>, filters array<string>, "
    "genotypes array<struct<sampleId: string, calls: array<int>, {}>>"
)
PANDAS_PHENOTYPES = pd.DataFrame(
    {
        "disease": [True, False, None],
        "y": [0.1 + 0.2, np.nan, -1e-300],
        "category": pd.Categorical(["a", "b", "a"]),
    },
    index=pd.Index([1001, 1002, 1003], name="eid"),
)
LONG_GENOTYPES = pl.DataFrame(
    [(7, "2:5:A:G", 1.0), (8, "2:5:A:G", None), (8, "chr1_9_C_T", 0.5), (7, "2:5:A:G", 1.0)],
    ["sample", "variant", "dosage"],
    orient="row",
)


def register_table(option_name, argument):
    """Return a context manager in which the readers find `argument` at the path `TABLE_LABEL`."""
    return files.register_in_memory_tables(
        {TABLE_LABEL: convert_to_table(TABLE_LABEL, option_name, argument)}
    )


@pytest.mark.parametrize(
    "sample_list",
    [
        ["007", "a b", 12],
        ("007", ("0", "a b"), 12.0),
        np.array(["007", "a b", "12"]),
        pd.Series(["007", "a b", "12"]),
        pl.Series(["007", "a b", "12"]),
        pl.DataFrame({"any_name": ["007", "a b", "12"]}).lazy(),
        pd.DataFrame({"age": [1, 2, 3], "x": 0, "eid": ["007", "a b", 12]}),
    ],
)
def test_read_sample_list_accepts_in_memory_collections(sample_list):
    with register_table("keep", sample_list):
        actual_ids = read_sample_list(TABLE_LABEL)["fid", "iid"].rows()

    assert actual_ids == [("0", "007"), ("0", "a b"), ("0", "12")]
    assert not files.exists(TABLE_LABEL)


def test_read_traits_accepts_pandas_frame_indexed_by_sample_id():
    samples = pl.DataFrame({"fid": "0", "iid": ["1003", "1002", "1001"]})

    with register_table("pheno", PANDAS_PHENOTYPES):
        disease, y = read_traits(TABLE_LABEL, ["disease", "y"], samples)

    np.testing.assert_array_equal([disease.values, y.values], [[np.nan, 0, 1], [-1e-300, np.nan, 0.1 + 0.2]])


def test_convert_to_table_rejects_duplicate_column_names():
    frame = pd.concat([PANDAS_PHENOTYPES, PANDAS_PHENOTYPES], axis=1)

    with pytest.raises(InputError, match="two columns with the same name"):
        convert_to_table(TABLE_LABEL, "pheno", frame)


@pytest.fixture(scope="module")
def study(spark, tmp_path_factory):
    """A cohort, its phenotypes as a file and as a polars frame, and the weights of two models."""
    directory, rng = tmp_path_factory.mktemp("dataframes"), np.random.default_rng(0)
    dosages = simulate_dosages(rng, 30, 80)
    cohort = prs_spark.import_genotypes(spark, write_bed(directory / "g", dosages), out=directory / "c")
    pheno_path = write_pheno(directory / "y.tsv", y=dosages[0] + rng.normal(size=80), age=rng.normal(size=80))
    return SimpleNamespace(
        directory=directory,
        dosages=dosages,
        cohort=cohort,
        pheno_path=pheno_path,
        pheno_frame=pl.read_csv(pheno_path, separator="\t"),
        weights=rng.normal(size=(2, 30)),
    )


@pytest.fixture(scope="module")
def catalog_table(spark, study):
    """The name of a Delta table in the Spark catalog that holds the phenotypes of `study`."""
    spark.createDataFrame(study.pheno_frame.to_pandas()).write.format("delta").saveAsTable("default.traits")
    yield "default.traits"
    spark.sql("DROP TABLE default.traits")


def test_gwas_gives_same_effects_for_every_phenotype_table_type(spark, study, catalog_table, tmp_path):
    pandas_frame = study.pheno_frame.to_pandas()
    spark_frame = spark.createDataFrame(pandas_frame)
    parquet_path = tmp_path / "y.parquet"
    spark_frame.repartition(3).write.parquet(str(parquet_path))
    pheno_sources = [
        study.pheno_path,
        study.pheno_frame,
        pandas_frame,
        spark_frame,
        parquet_path,
        catalog_table,
    ]
    options = {
        "trait": "y",
        "covar_name": "age",
        "keep": [f"s{index}" for index in range(60)],
        "extract": ["rs1", "rs2"],
    }

    betas_by_source = []
    for index, pheno in enumerate(pheno_sources):
        sumstats = prs_spark.gwas(spark, study.cohort, pheno=pheno, out=tmp_path / f"{index}", **options)
        betas_by_source.append(sumstats.read("variants").sort("row")["beta"].to_list())

    expected_betas = betas_by_source[0]
    assert len(expected_betas) == 2
    assert betas_by_source == [expected_betas] * len(pheno_sources)


def test_gwas_error_names_dataframe_when_trait_column_is_missing(spark, study, tmp_path):
    with pytest.raises(InputError, match="<pheno DataFrame> has no column height"):
        prs_spark.gwas(spark, study.cohort, pheno=study.pheno_frame, trait="height", out=tmp_path / "gwas")


def test_gwas_rejects_dict_as_phenotype_table(spark, study, tmp_path):
    with pytest.raises(InputError, match="pheno takes a file or a DataFrame, and not a dict"):
        prs_spark.gwas(spark, study.cohort, pheno={}, trait="y", out=tmp_path / "gwas")


def test_run_invalidates_only_dependent_step_when_catalog_table_changes(spark, study, catalog_table):
    pipeline_path = study.directory / "p.toml"
    pipeline_path.write_text(
        f'folder = "r"\n[steps.g]\ncommand = "gwas"\ncohort = "c"\npheno = "{catalog_table}"\ntrait = "y"\n'
        '[steps.q]\ncommand = "qc"\ncohort = "c"\n'
        '[steps.e]\ncommand = "export"\ndataset = "c"\nout = "exported.bed"'
    )

    def run_and_get_statuses(**options):
        return [step["status"] for step in prs_spark.run(spark, pipeline_path, **options).record["steps"]]

    assert run_and_get_statuses(dry_run=True) == ["to run"] * 3
    assert run_and_get_statuses() == ["done"] * 3
    assert run_and_get_statuses() == ["skipped"] * 3

    # Sample s70 is outside the `keep` list of the other test that reads this table.
    spark.sql(f"DELETE FROM {catalog_table} WHERE IID = 's70'")
    assert run_and_get_statuses(dry_run=True) == ["to run", "skipped", "skipped"]


@pytest.fixture(scope="module")
def scores(spark, study):
    """The scores of the two models of `study`, passed as a polars frame and as a pandas frame."""
    sites = make_variant_table(30).select(rsID="id", effect_allele="a1")
    first_model, second_model = (sites.with_columns(effect_weight=weights) for weights in study.weights)
    return prs_spark.score(
        spark, study.cohort, weights=[first_model, second_model.to_pandas()], out=study.directory / "s"
    )


def test_score_accepts_weights_as_dataframes(study, scores):
    np.testing.assert_allclose(read_score_matrix(scores), study.weights @ study.dosages)
    assert scores.meta.models == ["weights", "weights_2"]


def test_evaluate_gives_same_metrics_for_scores_dataset_and_dataframe(spark, study, scores, tmp_path):
    options = {"pheno": study.pheno_frame, "trait": "y", "out": tmp_path / "e", "overwrite": True}
    expected_table = prs_spark.evaluate(spark, scores, **options).table.sort("model", "metric")

    actual_table = prs_spark.evaluate(spark, scores.scores, **options).table.sort("model", "metric")

    np.testing.assert_allclose(actual_table["value"], expected_table["value"], atol=1e-5)


def build_glow_row(variant_index, variant_calls):
    """Return a row in Glow's schema for `variant_calls`, a list of one allele pair per sample.

    Variant 0 is multiallelic, 2 has a call of low quality, 3 has a haploid call, 4 lists its samples in
    reverse order without the last sample, and 5 fails a filter.
    """
    genotypes = [(f"s{sample_index}", call, 50) for sample_index, call in enumerate(variant_calls)]
    if variant_index == 2:
        genotypes[2] = ("s2", variant_calls[2], 3)
    elif variant_index == 3:
        genotypes[1] = ("s1", variant_calls[1][:1], 50)
    elif variant_index == 4:
        genotypes = genotypes[::-1][1:]
    alt_alleles = ["C", "T"] if variant_index == 0 else ["C"]
    filters = ["LowQual" if variant_index == 5 else "PASS"]
    return "chr1", 10 * variant_index, [f"rs{variant_index}"], "A", alt_alleles, filters, genotypes


def test_import_genotypes_reads_calls_in_glow_schema(spark, tmp_path, small_shards):
    rng = np.random.default_rng(1)
    calls = rng.integers(0, 2, (40, 50, 2))
    calls[0] = rng.integers(0, 3, (50, 2))
    calls[1, 0] = -1
    rows = [build_glow_row(index, variant_calls) for index, variant_calls in enumerate(calls.tolist())]
    frame = spark.createDataFrame(
        [*rows[::-1], rows[6]], GLOW_SCHEMA_TEMPLATE.format("conditionalQuality: int")
    )
    frame.repartition(3).write.format("delta").save(str(tmp_path / "glow"))

    cohort = prs_spark.import_genotypes(spark, tmp_path / "glow", min_gq=10, out=tmp_path / "c")

    dosages = (calls == 1).sum(axis=2).astype(float)
    dosages[3, 1] = np.nan  # A haploid call on an autosome is missing.
    dosages[1, 0] = dosages[2, 2] = dosages[4, 49] = dosages[5] = np.nan
    expected_dosages = np.vstack([dosages[0], (calls[0] == 2).sum(axis=1), dosages[1:7], dosages[6:]])
    sample_indices = [int(iid[1:]) for iid in cohort.read_samples()["iid"]]
    np.testing.assert_array_equal(read_cohort_dosages(cohort), expected_dosages[:, sample_indices])
    assert cohort.read("variants").sort("variant")["pos"][:3].to_list() == [1, 1, 11]
    assert cohort.summary["excluded"] == {"duplicate": 1, "failed filter": 1}


def test_import_genotypes_computes_dosages_from_glow_probabilities(spark, tmp_path):
    genotypes = [("a", [0, 1], [0.1, 0.8, 0.1]), ("b", [1, 1], [0.0, 0.25, 0.75]), ("c", [0, 0], None)]
    schema = GLOW_SCHEMA_TEMPLATE.format("posteriorProbabilities: array<double>")
    frame = spark.createDataFrame([("1", 5, [], "A", ["C"], [], genotypes)], schema)

    cohort = prs_spark.import_genotypes(spark, frame, out=tmp_path / "c")

    np.testing.assert_allclose(read_cohort_dosages(cohort), [[1, 1.75, 0]], atol=0.004)


def test_import_genotypes_reads_long_table(spark, tmp_path):
    cohort = prs_spark.import_genotypes(spark, LONG_GENOTYPES, out=tmp_path / "c")

    np.testing.assert_allclose(read_cohort_dosages(cohort), [[np.nan, 0.5], [1, np.nan]], atol=0.004)
    actual_variants = cohort.read("variants").sort("variant").select("chrom", "pos", "effect_allele")
    assert actual_variants.rows() == [("1", 9, "T"), ("2", 5, "G")]


def test_import_genotypes_fills_absent_rows_when_absent_is_reference(spark, tmp_path):
    cohort = prs_spark.import_genotypes(spark, LONG_GENOTYPES, absent_is_reference=True, out=tmp_path / "c")

    np.testing.assert_allclose(read_cohort_dosages(cohort), [[0, 0.5], [1, np.nan]], atol=0.004)


@pytest.mark.parametrize(
    ("frame", "expected_message"),
    [
        (LONG_GENOTYPES.with_columns(dosage=pl.Series([1, 1, 1, 2])), "two genotypes"),
        (LONG_GENOTYPES.with_columns(dosage=3), "outside 0 to 2"),
        (LONG_GENOTYPES.with_columns(variant=pl.lit("rs1")), "which allele the dosage of rs1 counts"),
        (LONG_GENOTYPES.drop("dosage"), "It needs Glow's schema"),
    ],
)
def test_import_genotypes_rejects_invalid_long_table(spark, tmp_path, frame, expected_message):
    with pytest.raises(InputError, match=expected_message):
        prs_spark.import_genotypes(spark, frame, out=tmp_path / "c")

    assert not (tmp_path / "c").exists()
