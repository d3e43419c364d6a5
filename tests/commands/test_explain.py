"""Tests of `explain`, which writes a report on the scores of one sample."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from browser import open_in_browser
from support import make_variant_table, simulate_drifted_frequencies, write_bed, write_pheno, write_weights

import prs_spark
from prs_spark import InputError
from prs_spark.datasets import shard_scan


@pytest.fixture(scope="module")
def study(executor, tmp_path_factory):
    """The results of `score` and `explain` for sample donor70, which is in the second of three shards.

    The other two shards are deleted before `explain` runs, so it fails if it reads them.
    """
    directory, rng = tmp_path_factory.mktemp("explain"), np.random.default_rng(4)
    frequencies = simulate_drifted_frequencies(rng, 600, 0.1)
    variants = make_variant_table(600)
    group_indices = np.arange(120) % 3
    reference_dosages, dosages = rng.binomial(2, frequencies[:, group_indices], (2, 600, 120)).astype(float)
    dosages[:30, 70] = np.nan
    sample_ids = [f"donor{index}" for index in range(120)]
    reference_ids = [f"volunteer{index}" for index in range(120)]
    bed_path = write_bed(directory / "c", dosages, variants, sample_ids)
    labels_path = write_pheno(
        directory / "labels.tsv", reference_ids, group=np.array(["A", "B", "C"])[group_indices]
    )
    reference_path = write_bed(directory / "reference", reference_dosages, variants, reference_ids)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(shard_scan, "MAX_SHARD_SAMPLES", 48)
        cohort = prs_spark.import_genotypes(executor, bed_path, out=directory / "c")
        ancestry = prs_spark.ancestry(
            executor, cohort, reference=reference_path, labels=labels_path, pcs=3, out=directory / "a"
        )

    weights = rng.normal(size=600)
    swapped_variants = variants.with_columns(a1="a2", a2="a1")
    weight_paths = [
        write_weights(
            directory / "cad.txt", swapped_variants, weights, allelefrequency_effect=np.full(600, 0.5)
        ),
        write_weights(
            directory / "unmatched.txt", make_variant_table(5, chrom="2", start_index=900), np.ones(5)
        ),
    ]
    options = {"weights": weight_paths, "ancestry": ancestry}
    scores = prs_spark.score(executor, cohort, out=directory / "s", **options)

    for shard_id in (0, 2):
        shard_directories = list((directory / "c/genotypes").glob(f"**/shard={shard_id}"))
        assert shard_directories
        for shard_directory in shard_directories:
            shutil.rmtree(shard_directory)
    explanation = prs_spark.explain(
        executor, directory / "c", sample_id="donor70", out=directory / "page", **options
    )
    return SimpleNamespace(
        variants=variants,
        sample_dosages=dosages[:, 70],
        contributions=np.nan_to_num(weights * (reference_dosages.mean(axis=1) - dosages[:, 70])),
        cohort=cohort,
        options=options,
        scores=scores,
        explanation=explanation,
        report_path=directory / "page/report.html",
    )


def test_explain_matches_score_and_reads_only_shard_of_sample(study):
    columns = ["score", "percentile", "coverage"]

    actual_row = study.explanation.table.select(columns).row(0)

    expected_row = study.scores.read("scores").filter(iid="donor70").select(columns).row(0)
    assert actual_row == pytest.approx(expected_row, rel=1e-5)


def test_explain_report_contains_no_other_sample_id(study):
    actual_ids = set(re.findall(r"(?:donor|volunteer)\d+", study.report_path.read_text()))

    assert actual_ids == {"donor70"}


def test_explain_report_shows_disclaimer_unscored_model_and_top_variant(study):
    top_index = int(abs(study.contributions).argmax())

    with open_in_browser(study.report_path) as page:
        disclaimer, model_table = page.inner_text(".box"), page.inner_text("table")
        top_row = page.locator("section tr").nth(1).inner_text().split()

    assert "For research only" in disclaimer
    assert "Not scored" in model_table
    assert (top_row[0], top_row[2]) == study.variants.select("id", "a2").row(top_index)
    assert float(top_row[3]) == 2 - study.sample_dosages[top_index]
    assert np.sign(float(top_row[4])) == np.sign(study.contributions[top_index])


def test_explain_rejects_unknown_sample_id(executor, study, tmp_path):
    with pytest.raises(InputError, match="has no sample unknown"):
        prs_spark.explain(executor, study.cohort, sample_id="unknown", out=tmp_path / "page", **study.options)
