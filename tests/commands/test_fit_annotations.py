"""Tests of `fit` with annotations in each file format, and with multiple traits."""

import gzip
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from pgscatalog.core import ScoringFile
from support import make_variant_table, simulate_linked_dosages, write_bed, write_delimited, write_pheno

import prs_spark
from prs_spark import InputError, plots
from prs_spark.cli import main
from prs_spark.engine.fitting.annotations import annotate_panel
from prs_spark.engine.fitting.block_runner import LdBlockRunner
from prs_spark.engine.fitting.panel import LoadedLdPanel
from prs_spark.engine.fitting.request_batching import run_batched, submit_request
from prs_spark.formats.annotations import open_annotations

TRAITS = ["a", "b", "c"]


@pytest.fixture(scope="module")
def study(executor, tmp_path_factory):
    """A cohort with an LD reference, annotations, and a GWAS of three traits in samples 1,000 to 6,999.

    The causal variants of a and b are all coding. Those of c are not, and c is missing for 500 samples.
    """
    directory, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    dosages = simulate_linked_dosages(1024, 7000)
    variants = pl.concat([make_variant_table(512), make_variant_table(512, "2", 512)])
    is_coding, depth = np.arange(1024) % 20 < 1, rng.normal(size=1024).round(3)
    genetic_values = (rng.normal(size=(3, 1024)) * [is_coding, is_coding, np.roll(is_coding, 7)]) @ dosages
    y = 0.7 * genetic_values / genetic_values.std(axis=1, keepdims=True) + rng.normal(
        size=genetic_values.shape
    )
    y[2, 3000:3500] = np.nan
    pheno_path = write_pheno(directory / "y.tsv", **dict(zip(TRAITS, y, strict=True)))
    bed_path = write_bed(directory / "c", dosages, variants)
    cohort = prs_spark.import_genotypes(executor, bed_path, out=directory / "cohort")
    training_ids_path = write_delimited(directory / "training", *(f"s{index}" for index in range(1000, 7000)))
    annotation_table = variants.select(
        CHR="chrom", BP="pos", SNP="id", CM=0, base=1, coding=1 * is_coding, depth=depth
    )
    annotation_table.write_csv(directory / "all.annot", separator="\t")
    return SimpleNamespace(
        dosages=dosages,
        variants=variants,
        is_coding=is_coding,
        depth=depth,
        genetic_values=genetic_values,
        y=y,
        pheno_path=pheno_path,
        test_ids_path=write_delimited(directory / "test", *(f"s{index}" for index in range(1000))),
        annotation_table=annotation_table,
        annotation_path=directory / "all.annot",
        cohort=cohort,
        ld=prs_spark.ld(executor, cohort, keep=training_ids_path, max_block_size=300, out=directory / "ld"),
        gwas=prs_spark.gwas(
            executor, cohort, pheno=pheno_path, trait=TRAITS, keep=training_ids_path, out=directory / "gwas"
        ),
    )


def load_annotations(ld, *paths):
    """Return each non-constant annotation in `paths` at the variants of `ld`, by name, and the summary."""
    panel = LoadedLdPanel(ld)
    annotate_panel(panel, open_annotations(list(paths)))
    annotations = panel.annotations
    values_by_name = dict(
        zip(annotations.names, annotations.values[:, annotations.varying_columns].T, strict=True)
    )
    return values_by_name, panel.annotation_summary


@pytest.fixture(scope="module")
def annotation_directory(study, tmp_path_factory):
    """A directory with the annotations of `study` in each supported table format."""
    directory, table = tmp_path_factory.mktemp("annotations"), study.annotation_table
    (directory / "ldsc").mkdir()
    write_delimited(directory / "ldsc/baseline.1.l2.M", "512 26")
    for chromosome_rows in table.partition_by("CHR"):
        chrom = chromosome_rows["CHR"][0]
        content = chromosome_rows.write_csv(separator="\t").encode()
        (directory / f"ldsc/baseline.{chrom}.annot.gz").write_bytes(gzip.compress(content))
        # The thin files are rotated and repeat some rows, so they align only through their .bim files.
        leading_rows = chromosome_rows[: int(chrom)]
        thin_rows = pl.concat([chromosome_rows[int(chrom) :], leading_rows, leading_rows])
        thin_rows.select("coding", "depth").write_csv(directory / f"thin.{chrom}.annot", separator="\t")
        bim_rows = thin_rows.select("CHR", "SNP", "CM", "BP", A1=pl.lit("A"), A2=pl.lit("G"))
        bim_rows.write_csv(directory / f"thin.{chrom}.bim", separator="\t", include_header=False)
    polyfun_rows = table.with_columns(SNP=pl.lit("."), A1=pl.lit("G"), A2=pl.lit("A"))
    other_allele_rows = polyfun_rows.with_columns(A1=pl.lit("T"), coding=1 - pl.col("coding"))
    pl.concat([polyfun_rows, other_allele_rows]).write_parquet(directory / "x.annot.parquet")
    table.select("SNP", "coding", "depth", Intercept=1).reverse().write_csv(
        directory / "by_id.txt", separator="\t"
    )
    table.with_columns(pl.col("BP") + 1000).write_csv(directory / "other_build.annot", separator=" ")
    table.drop("SNP").write_csv(directory / "by_position.csv", line_terminator="\r\n")
    return directory


@pytest.mark.parametrize(
    "file_name", ["ldsc", "thin.*", "x.annot.parquet", "by_id.txt", "other_build.annot", "by_position.csv"]
)
def test_annotate_panel_reads_same_values_from_every_table_format(study, annotation_directory, file_name):
    actual_values, summary = load_annotations(study.ld, annotation_directory / file_name)

    assert list(actual_values) == ["coding", "depth"]
    assert not summary["notes"]
    np.testing.assert_array_equal(list(actual_values.values()), np.float32([study.is_coding, study.depth]))


def test_annotate_panel_reads_bed_regions_as_zero_based_and_half_open(study, tmp_path):
    lines = [
        "track name=x",
        "chr1 999 1000 a",
        "chr1 2000 4000 b",
        "chr1 2500 2600 c",
        "chr2 0 513000 d",
        "chr9 0 9 e",
    ]
    bed_path = write_delimited(tmp_path / "exons.bed", *lines)

    actual_values, _ = load_annotations(study.ld, bed_path, study.annotation_path)

    assert np.flatnonzero(actual_values["exons"]).tolist() == [0, 2, 3, 512]
    assert len(actual_values) == 3


def test_annotate_panel_imputes_mean_and_reports_coverage_when_variants_are_unannotated(study, tmp_path):
    study.annotation_table[:512].write_csv(tmp_path / "half.annot", separator="\t")
    panel = LoadedLdPanel(study.ld)

    annotate_panel(panel, open_annotations(tmp_path / "half.annot"))

    actual_values = panel.annotations.get_standardised_values(slice(None))
    assert not actual_values[:, 512:].any()
    assert actual_values[1, :512].std() == pytest.approx(0.5, abs=0.01)
    assert "cover 50%" in panel.annotation_summary["notes"][0]
    assert panel.annotation_summary["constant"] == ["base"]


@pytest.mark.parametrize(
    ("file_name", "lines", "expected_message"),
    [
        ("x.annot", ["CHR BP x", "1 1001 1", "1 2001 0"], "Only 0 variants of .* are among the 2 annotated"),
        ("x.annot", ["SNP x", "rs1 1", "rs2 yes"], "line 3: its column x is 'yes'"),
        ("x.annot", ["SNP x x", "rs1 1 0"], "two columns with the same name"),
        ("x.annot", ["SNP CHR BP", "rs1 1 1000"], "no column of annotations"),
        ("x.annot", ["a b c", "0 1 1", "1 0 0"], "names no variants, and its 2 rows match none"),
        ("x.txt", ["gene", "BRCA1"], "neither a table of annotations"),
        ("x.bed", ["chr1 5 2"], "line 1: this region .* ends before it starts"),
        ("x.bed", ["chr1 NA 900", "chr1 5 9"], "line 1: this is not a chromosome"),
        ("x.bed", ["chr7 5 9"], "No annotation of .* varies"),
        (
            "x.annot",
            ["SNP " + " ".join(f"a{index}" for index in range(300)), "rs1" + " 1" * 300],
            "at most 256",
        ),
    ],
)
def test_annotate_panel_rejects_invalid_file(study, tmp_path, file_name, lines, expected_message):
    path = write_delimited(tmp_path / file_name, *lines)

    with pytest.raises(InputError, match=expected_message):
        load_annotations(study.ld, path)


def test_public_polyfun_annotations_keep_their_column_sums(executor, public, tmp_path):
    path = public / "annotations/annotations.22.annot.parquet"
    table = pl.read_parquet(path)
    variants = table.select(chrom=pl.lit("22"), pos="BP", id=pl.lit("."), a1="A2", a2="A1")
    bed_path = write_bed(tmp_path / "p", simulate_linked_dosages(len(table), 200), variants)
    ld = prs_spark.ld(executor, bed_path, out=tmp_path / "ld")

    values_by_name, _ = load_annotations(ld, path)

    actual_sums = {name: values.sum() for name, values in values_by_name.items()}
    assert actual_sums == table[:, 5:-1].sum().row(0, named=True)


def test_public_annot_file_lists_annotation_names(public):
    assert open_annotations(public / "annotations/test.annot")[0].names == ["C1", "C2", "C3"]


def compute_scores(study, fit):
    """Return the scores of all samples of `study` for each trait of `fit`."""
    return [
        weight_rows["weights"].list.first().to_numpy()
        @ study.dosages[weight_rows["pos"].to_numpy() // 1000 - 1]
        for weight_rows in fit.read("weights").sort("row").partition_by("source")
    ]


@pytest.fixture(scope="module")
def annotated_fits(executor, study, tmp_path_factory):
    """Annotated fits of all traits and of trait c alone, and the scores of the former.

    `batch_sizes` has the number of requests that each pass over the LD blocks served in the fit of all
    traits.
    """
    directory = tmp_path_factory.mktemp("fits")
    options = {"sumstats": study.gwas, "ld": study.ld, "annotations": study.annotation_path}
    batch_sizes, original_run_passes = [], LdBlockRunner._run_passes

    def record_batch_size(runner, requests):
        batch_sizes.append(len(requests))
        return original_run_passes(runner, requests)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(LdBlockRunner, "_run_passes", record_batch_size)
        multi_trait = prs_spark.fit(
            executor, all_traits=True, uncertainty=True, out=directory / "all", **options
        )
    return SimpleNamespace(
        batch_sizes=batch_sizes,
        multi_trait=multi_trait,
        single_trait=prs_spark.fit(executor, trait="c", out=directory / "c.txt", **options),
        single_trait_path=directory / "c.txt",
        scores=prs_spark.score(
            executor, study.cohort, weights=multi_trait, uncertainty=True, out=directory / "scores"
        ),
    )


def test_multi_trait_fit_shares_passes_between_traits(annotated_fits):
    assert annotated_fits.batch_sizes[:4] == [3] * 4
    assert annotated_fits.batch_sizes == sorted(annotated_fits.batch_sizes, reverse=True)


def test_multi_trait_fit_matches_single_trait_fit(study, annotated_fits):
    fit = annotated_fits.multi_trait

    actual_score = compute_scores(study, fit)[2]

    expected_score = compute_scores(study, annotated_fits.single_trait)[0]
    assert fit.read_models()["name"].to_list() == list(fit.summary["traits"]) == TRAITS
    assert np.corrcoef(actual_score, expected_score)[0, 1] > 0.999


def test_fit_finds_enrichment_only_for_traits_with_coding_causal_variants(annotated_fits):
    enrichment = annotated_fits.multi_trait.read("enrichment").filter(annotation="coding").sort("model")

    assert (enrichment["lower"][:2] > 1).all()
    assert enrichment["enrichment"][2] < 2


def test_enrichment_plot_shows_annotation_names(annotated_fits):
    assert "coding" in plots.enrichment(annotated_fits.multi_trait, "b")._repr_svg_()
    assert "coding" in plots.enrichment(annotated_fits.single_trait)._repr_svg_()


def test_scoring_file_header_records_method_and_inputs(annotated_fits):
    header = annotated_fits.single_trait_path.read_text().split("rsID")[0]

    for expected_line in (
        "method=prs-spark auto (sbayesrc)",
        "gwas=gwas",
        "gwas_n=5500",
        "ld_panel=ld (6000 samples)",
    ):
        assert f"#{expected_line}\n" in header
    assert ScoringFile(annotated_fits.single_trait_path).header.trait_reported == "c"


def test_score_credible_intervals_have_nominal_coverage(study, annotated_fits):
    sd = annotated_fits.scores.read("uncertainty").filter(model="c").sort("sample")["sd"].to_numpy()
    true_values = 0.7 * study.genetic_values[2] / study.genetic_values[2].std()
    errors = compute_scores(study, annotated_fits.multi_trait)[2] - true_values

    actual_coverage = np.mean(abs(errors - errors.mean()) < 1.96 * sd)

    assert actual_coverage == pytest.approx(0.95, abs=0.05)


def test_expected_r2_of_fit_matches_held_out_evaluation(executor, study, annotated_fits, tmp_path):
    options = {"pheno": study.pheno_path, "trait": "b", "model": "b", "keep": study.test_ids_path}

    metrics = prs_spark.evaluate(executor, annotated_fits.scores, out=tmp_path / "e", **options).table

    expected_r2 = annotated_fits.multi_trait.summary["traits"]["b"]["expected_r2"]
    assert metrics.filter(metric="r2max")["value"].item() == pytest.approx(expected_r2, abs=1e-3)
    # The tolerance is three standard errors of an R² in 1,000 samples.
    assert metrics.filter(metric="r2")["value"].item() == pytest.approx(expected_r2, abs=0.075)


def test_evaluate_rejects_gwas_samples_of_multi_trait_fit(executor, study, annotated_fits, tmp_path):
    options = {"pheno": study.pheno_path, "trait": "b", "model": "b"}

    with pytest.raises(InputError, match="are GWAS samples"):
        prs_spark.evaluate(executor, annotated_fits.scores, out=tmp_path / "e", **options)


def test_pooled_gwas_share_annotations_when_panels_index_variants_differently(executor, study, tmp_path):
    extract_path = write_delimited(tmp_path / "extract", *study.variants["id"][13:])
    second_ld = prs_spark.ld(
        executor, study.cohort, keep=study.test_ids_path, extract=extract_path, out=tmp_path / "ld"
    )
    second_gwas = prs_spark.gwas(
        executor,
        study.cohort,
        pheno=study.pheno_path,
        trait="b",
        keep=study.test_ids_path,
        out=tmp_path / "g",
    )
    inputs = {"sumstats": [second_gwas, study.gwas], "ld": [second_ld, study.ld], "trait": "b"}

    fit = prs_spark.fit(executor, annotations=study.annotation_path, out=tmp_path / "w", **inputs)

    assert fit.read("enrichment").filter(annotation="coding")["lower"].item() > 2
    assert np.corrcoef(compute_scores(study, fit)[0], study.genetic_values[1])[0, 1] > 0.95


def test_distributed_fit_of_trait_groups_matches_single_trait_fit(
    spark_backend, study, tmp_path, force_distributed_plan, monkeypatch
):
    options = {"method": "ridge", "sumstats": study.gwas, "ld": study.ld.path, "name": "m"}
    single_trait_fit = prs_spark.fit(spark_backend, trait="a", out=tmp_path / "a", **options)
    force_distributed_plan()
    monkeypatch.setattr("prs_spark.engine.fitting.workflow._MAX_TRAITS_PER_GROUP", 2)

    fit = prs_spark.fit(spark_backend, trait=["c", "a", "b"], out=tmp_path / "all", **options)

    expected_score = compute_scores(study, single_trait_fit)[0]
    assert fit.read_models()["name"].to_list() == ["m_c", "m_a", "m_b"]
    np.testing.assert_allclose(compute_scores(study, fit)[1], expected_score, atol=1e-3)


def test_all_traits_fits_remaining_files_when_one_has_no_matching_variants(executor, study, tmp_path, capsys):
    for trait in "ab":
        prs_spark.export(executor, study.gwas, trait=trait, out=tmp_path / f"{trait}.tsv")
    gwas_rows = pl.read_csv(tmp_path / "b.tsv", separator="\t")
    gwas_rows.with_columns(chromosome=9).drop("rsid").write_csv(tmp_path / "unmatched.tsv", separator="\t")
    gwas_paths = [str(tmp_path / f"{trait}.tsv") for trait in ("a", "unmatched", "b")]
    pheno_path = write_pheno(tmp_path / "y", a=study.y[0], b=study.y[1], unmatched=study.y[2])
    arguments = [
        *("fit", "--method", "ridge", "--all-traits", "--sumstats", *gwas_paths, "--ld", study.ld.path),
        *("--tune", study.cohort.path, "--keep", study.test_ids_path, "--pheno", pheno_path),
        *("--out", str(tmp_path / "w")),
    ]

    with pytest.raises(SystemExit, match="3"):
        main(arguments)

    assert "unmatched has no model: Only 0 variants" in capsys.readouterr().out
    fit = prs_spark.info(executor, tmp_path / "w")
    assert fit.read_models()["name"].to_list() == ["a", "b"]
    assert np.corrcoef(compute_scores(study, fit), study.genetic_values[:2]).diagonal(2).min() > 0.85


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"trait": ["a", "z"]}, "z is not among them"),
        ({"trait": ["a", "a"]}, "Two traits would give a model named a"),
        ({"trait": "a", "all_traits": True}, "replaces --trait"),
        ({"all_traits": True, "out": "w.tsv"}, "each trait gives one"),
        ({"all_traits": True, "method": "ldpred2-grid"}, "each trait takes one"),
        ({"trait": "a", "method": "ridge", "annotations": "x"}, "Choose auto or sbayesrc"),
    ],
)
def test_fit_rejects_incompatible_options(executor, study, tmp_path, monkeypatch, options, expected_message):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(InputError, match=expected_message):
        prs_spark.fit(executor, sumstats=study.gwas, ld=study.ld, **{"out": "w"} | options)


def test_run_batched_groups_concurrent_requests():
    batches = []

    def double_values(values):
        batches.append(values)
        return [2 * value for value in values]

    def double_repeatedly(value, request_count):
        for _ in range(request_count):
            value = submit_request(double_values, value)
        return value

    actual_results = run_batched(
        [lambda: double_repeatedly(1, 2), lambda: double_repeatedly(5, 0), lambda: double_repeatedly(3, 1)]
    )

    assert actual_results == [4, 5, 6]
    assert batches == [[1, 3], [2]]


def test_run_batched_unwinds_all_coroutines_when_one_raises():
    exit_order = []

    def submit_reciprocals(name, divisor):
        try:
            for _ in range(7):
                submit_request(list, 1 / divisor)
        finally:
            exit_order.append(name)

    with pytest.raises(ZeroDivisionError):
        run_batched([lambda: submit_reciprocals("waiting", 1), lambda: submit_reciprocals("failing", 0)])

    assert exit_order == ["failing", "waiting"]
