"""Each notebook runs from top to bottom in the shared session, and its results agree with its text."""

from pathlib import Path
from types import SimpleNamespace

import nbformat
import polars as pl
import pytest

import prs_spark


def execute_notebook(name, schema_prefix=None):
    """Run a notebook's code cells and return its variables.

    Datasets are written under the catalog `schema_prefix` if given, or else in the notebook's directory.
    """
    notebook = nbformat.read(Path(__file__).parents[1] / f"notebooks/{name}.ipynb", 4)
    nbformat.validate(notebook)
    variables = {}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(cell.source, variables)
            variables["dataset_prefix"] = schema_prefix or variables["dataset_prefix"]
    return SimpleNamespace(**variables)


@pytest.fixture
def run_notebook(spark, tmp_path, monkeypatch):
    """Return `execute_notebook`, with a Spark session running and a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    return execute_notebook


def test_gwas_notebook_reaches_r2max_and_rejects_overlap(run_notebook):
    notebook = run_notebook("1_gwas_to_scores")

    actual_metrics = {
        row[:2]: row[2] for row in notebook.evaluation.table.select("model", "metric", "value").rows()
    }

    assert 0.15 < actual_metrics["ct", "r2"] < actual_metrics["auto", "r2"]
    assert actual_metrics["auto", "r2"] == pytest.approx(actual_metrics["auto", "r2max"], abs=0.06)
    assert Path(notebook.evaluation.summary["report"]).read_text().count("<img") == 14
    assert notebook.evaluation.metrics.count() == len(notebook.evaluation.table)
    assert ".genotypes" in notebook.cohort._repr_html_()
    with pytest.raises(
        prs_spark.InputError, match=r"10,000 of the 12,000 test samples, .* GWAS or tuning samples"
    ):
        prs_spark.evaluate(
            notebook.spark, notebook.scores, pheno=notebook.phenotype_path, trait="trait1", out="all_samples"
        )


def test_infinitesimal_notebook_matches_closed_form(run_notebook):
    notebook = run_notebook("2_infinitesimal_model")

    assert notebook.distances["numpy"] < 1e-5
    assert notebook.distances["truth"] < 0.5 * notebook.distances["marginal to truth"]
    assert 0.005 < notebook.tuned_weights.summary["chosen"]["h2"] < 0.3


def test_growing_cohort_notebook_computes_only_new_scores(run_notebook):
    notebook = run_notebook("3_growing_cohort")

    assert notebook.changed_count == 0
    assert len(notebook.joined_scores) == 600
    assert notebook.scores.summary["computed_scores"] == 900
    assert "elsewhere is not scored" in notebook.initial_scores.summary["problems"][0]


def test_ancestry_notebook_standardises_scores_and_gains_from_second_gwas(run_notebook):
    notebook = run_notebook("4_across_ancestries")

    assert notebook.score_moments["z_mean"].abs().max() < 0.15
    assert (notebook.score_moments["z_sd"] - 1).abs().max() < 0.1
    r2_by_model = dict(
        notebook.evaluation.table.filter(pl.col("group") == "POP2", metric="r2")
        .select("model", "value")
        .rows()
    )
    assert r2_by_model["both"] > r2_by_model["single"] > r2_by_model["single_z"] - 0.005


def test_panel_notebook_recovers_enriched_annotations(run_notebook):
    notebook = run_notebook("5_published_panel")

    assert (notebook.accuracy["with"] > 1.003 * notebook.accuracy["without"]).all()
    assert notebook.accuracy["expected"].to_list() == pytest.approx(
        notebook.accuracy["with"].to_list(), rel=0.1
    )
    enriched_annotations = (
        notebook.weights.read("enrichment").filter(pl.col("lower") > 2).select("model", "annotation")
    )
    assert sorted(enriched_annotations.rows()) == [("height", "coding"), ("ldl", "enhancer")]


def test_dataframe_notebook_detects_simulated_qc_failures(run_notebook):
    notebook = run_notebook("6_from_dataframes")

    assert notebook.qc.read("samples").drop_nulls("failed")["iid"].to_list() == ["p1"]
    assert notebook.qc.read("variants").drop_nulls("failed")["id"].to_list() == ["rs0"]
    assert notebook.related_pairs.rows() == [("p0", "p400", 0.5, 0)]
    assert (notebook.sumstats.summary["samples"], notebook.sumstats.summary["rows"]) == (349, 7999)
    assert notebook.evaluation.summary["samples"] == 149
    assert notebook.evaluation.summary["left_out"] == {"an overlap": 1}
    assert 0.4 < notebook.evaluation.table.filter(metric="r2")["value"].item() < 0.75
    assert not notebook.weights.summary["problems"]
    assert not notebook.evaluation.summary["problems"]
    with pytest.raises(prs_spark.InputError, match=r"such as p400, .* relatives of GWAS"):
        prs_spark.evaluate(notebook.spark, notebook.scores, out="rejected", **notebook.evaluation_options)
    lead_index = int(notebook.lead_variant_id.removeprefix("rs"))
    expected_dosages = [
        None if min(call) < 0 else sum(call) for call in notebook.allele_codes[lead_index].tolist()
    ]
    assert dict(notebook.dosages.select("iid", "dosage").rows()) == dict(
        zip(notebook.sample_ids, expected_dosages, strict=True)
    )
    assert lead_index in notebook.causal_indices
    assert notebook.height_by_genotype["height"].is_sorted()


def test_catalog_notebook_improves_on_best_single_model(run_notebook):
    notebook = run_notebook("7_catalog_to_one_person")

    hazard_ratio_by_model = dict(notebook.hazard_ratios.select("model", "value").rows())

    assert (
        hazard_ratio_by_model["combined"]
        > 1.1 * hazard_ratio_by_model[notebook.combined.summary["best_single_model"]]
        > 1.3
    )
    assert set(list(notebook.combined.summary["shares"])[:3]) < {f"model{index}" for index in range(6)}
    assert notebook.sample_report.table["percentile"][0] == pytest.approx(
        notebook.risks.table["percentile"].sort()[-100], abs=1e-3
    )
    assert notebook.sample_id in Path(notebook.sample_report.summary["report"]).read_text()


# tests/cluster/test_connect.py also runs these on Spark Connect.
NOTEBOOK_TESTS = [
    test_gwas_notebook_reaches_r2max_and_rejects_overlap,
    test_infinitesimal_notebook_matches_closed_form,
    test_growing_cohort_notebook_computes_only_new_scores,
    test_ancestry_notebook_standardises_scores_and_gains_from_second_gwas,
    test_panel_notebook_recovers_enriched_annotations,
    test_dataframe_notebook_detects_simulated_qc_failures,
    test_catalog_notebook_improves_on_best_single_model,
]
