"""Tests of `ancestry`, and of ancestry-adjusted scores."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from support import (
    impute_mean,
    make_variant_table,
    simulate_drifted_frequencies,
    write_bed,
    write_delimited,
    write_pheno,
    write_weights,
)

import prs_spark
from prs_spark import InputError
from prs_spark.formats.phenotypes.reader import read_labels

LABELLED_SAMPLES = pl.DataFrame({"fid": "0", "iid": list("abcde")})


def test_read_labels_normalises_case_and_missing_values(tmp_path):
    path = write_delimited(tmp_path / "l.csv", "IID Group", "c eur", "a EUR", "b EUR", "d NA", separator=";")

    actual_labels = read_labels(path, None, LABELLED_SAMPLES)

    assert actual_labels.to_list() == ["EUR", "EUR", "EUR", None, None]


def test_read_labels_raises_when_label_column_is_ambiguous(tmp_path):
    path = write_delimited(tmp_path / "two", "IID pop region", "a GBR EUR")

    with pytest.raises(InputError, match="with --label-column: pop, region"):
        read_labels(path, None, LABELLED_SAMPLES)


@pytest.fixture(scope="module")
def study(executor, tmp_path_factory):
    """A cohort of three ancestry groups, with the result of `ancestry`.

    The reference has variants 0 to 999. The cohort has variants 200 to 1099, and counts the other allele.
    Sample 0 is missing a third of its calls, and sample 1 all of them.
    """
    directory, rng = tmp_path_factory.mktemp("ancestry"), np.random.default_rng(5)
    frequencies = simulate_drifted_frequencies(rng, 1100, 0.1)
    variants = make_variant_table(1100)
    group_indices = np.arange(450) % 3
    reference_dosages, dosages = rng.binomial(2, frequencies[:, group_indices], (2, 1100, 450)).astype(float)
    dosages[rng.random(dosages.shape) < 0.01] = dosages[::3, 0] = dosages[200:, 1] = np.nan

    reference_ids = [f"r{index}" for index in range(450)]
    reference_path = write_bed(
        directory / "reference", reference_dosages[:1000], variants[:1000], reference_ids
    )
    labels_path = write_pheno(
        directory / "labels.tsv", reference_ids, group=np.array(["A", "B", "C"])[group_indices]
    )
    swapped_variants = variants.with_columns(a1="a2", a2="a1")
    bed_path = write_bed(directory / "cohort", 2 - dosages[200:], swapped_variants[200:])
    cohort = prs_spark.import_genotypes(executor, bed_path, out=directory / "cohort")
    ancestry_options = {"reference": reference_path, "labels": labels_path, "pcs": 4}
    return SimpleNamespace(
        variants=variants,
        group_indices=group_indices,
        reference_dosages=reference_dosages,
        dosages=dosages,
        cohort=cohort,
        ancestry_options=ancestry_options,
        ancestry=prs_spark.ancestry(executor, cohort, out=directory / "ancestry", **ancestry_options),
    )


def test_ancestry_assigns_true_group_to_each_sample_with_calls(study):
    actual_groups = study.ancestry.read("samples").sort("sample")["group"]

    expected_groups = np.array(["A", "B", "C"], object)[study.group_indices]
    expected_groups[1] = "unassigned"  # Sample 1 has no calls.
    assert actual_groups.to_list() == expected_groups.tolist()


def test_ancestry_projects_sample_near_group_centroid_when_calls_are_missing(study):
    samples = study.ancestry.read("samples").sort("sample")

    group_pcs = np.array(samples["pcs"][[0, *range(3, 450, 3)]].to_list())[:, :2]

    distance_to_centroid = np.linalg.norm(group_pcs[0] - group_pcs[1:].mean(axis=0))
    assert distance_to_centroid < 0.25 * np.linalg.norm(group_pcs[0])


def test_ancestry_of_sample_is_independent_of_other_samples(spark_backend, study, tmp_path):
    bed_path = write_bed(tmp_path / "single", study.dosages[200:, :1], study.variants[200:])

    prs_spark.ancestry(spark_backend, bed_path, out=tmp_path / "single.tsv", **study.ancestry_options)

    actual_table = pl.read_csv(tmp_path / "single.tsv", separator="\t")
    expected_pcs = study.ancestry.read("samples").sort("sample")["pcs"][0].to_list()
    assert actual_table["group"].item() == "A"
    np.testing.assert_allclose(actual_table.select("^PC.*$").row(0), expected_pcs, atol=2e-3)


@pytest.mark.parametrize("is_distributed", [False, True])
def test_z_scores_use_only_variants_shared_with_reference(
    executor, study, force_distributed_plan, is_distributed, tmp_path
):
    if is_distributed:
        force_distributed_plan()
    weights = np.random.default_rng(6).normal(size=900) + 1
    weight_paths = [
        write_weights(tmp_path / "shared.txt", study.variants[200:], weights),
        write_weights(tmp_path / "unshared.txt", study.variants[990:], weights[:110]),
    ]

    scores = prs_spark.score(
        executor, study.cohort, weights=weight_paths, ancestry=study.ancestry, out=tmp_path / "scores.tsv"
    )

    actual_table = pl.read_csv(tmp_path / "scores.tsv", separator="\t", null_values="NA")
    # Missing calls are imputed with the cohort mean only at variants that are absent from the reference.
    imputed_dosages = impute_mean(study.dosages)
    reference_means = study.reference_dosages[:1000].mean(axis=1, keepdims=True)
    imputed_dosages[:1000] = np.where(np.isnan(study.dosages[:1000]), reference_means, study.dosages[:1000])
    np.testing.assert_allclose(actual_table["shared"][2:], weights @ imputed_dosages[200:, 2:], rtol=1e-6)
    assert actual_table["shared"][:2].null_count() == 2  # The call rates of samples 0 and 1 are too low.

    z_moments = actual_table.group_by(pl.Series(study.group_indices)).agg(
        mean=pl.mean("shared_z"), sd=pl.std("shared_z")
    )
    assert z_moments["mean"].abs().max() < 0.3
    assert (z_moments["sd"] - 1).abs().max() < 0.2
    rank_correlation = pl.corr("shared_z", "shared_percentile", method="spearman")
    assert actual_table.drop_nulls("shared_z").select(rank_correlation).item() == pytest.approx(1)
    assert actual_table["shared_z"].null_count() == 2
    assert actual_table["unshared_z"].null_count() == 450
    assert "unshared has no z score" in scores.summary["problems"][0]


def test_public_1000_genomes_z_scores_are_calibrated_in_each_superpopulation(executor, public, tmp_path):
    directory = public / "1000g"
    pedigree = pl.read_csv(directory / "populations.psam", separator="\t", infer_schema=False)
    founders = (
        pedigree.rename({"#IID": "IID"}).filter(PAT="0", MAT="0").sample(fraction=1, shuffle=True, seed=0)
    )
    founders[::2].write_csv(tmp_path / "labels.tsv", separator="\t")
    founders[1::2].select("IID").write_csv(tmp_path / "target.tsv")
    cohort = prs_spark.import_genotypes(executor, directory / "tiny1000G.vcf.gz", out=tmp_path / "cohort")
    target_options = {"cohort": cohort, "keep": tmp_path / "target.tsv"}
    weights_path = directory / "PGS001229_hmPOS_GRCh38.normalised.txt.gz"

    ancestry = prs_spark.ancestry(
        executor,
        reference=cohort,
        labels=tmp_path / "labels.tsv",
        label_column="SuperPop",
        out=tmp_path / "a",
        **target_options,
    )
    scores = prs_spark.score(
        executor,
        weights=weights_path,
        ancestry=ancestry,
        out=tmp_path / "s",
        min_overlap=0.01,
        **target_options,
    )

    actual_statistics = (
        founders.join(ancestry.read("samples"), left_on="IID", right_on="iid")
        .join(scores.read("scores"), left_on="IID", right_on="iid")
        .group_by("SuperPop")
        .agg(accuracy=(pl.col("group") == pl.col("SuperPop")).mean(), mean=pl.mean("z"), sd=pl.std("z"))
    )
    print(actual_statistics)
    assert len(actual_statistics) == 5
    assert actual_statistics.filter(pl.col("SuperPop") != "AMR")["accuracy"].min() >= 0.97
    assert actual_statistics["mean"].abs().max() < 0.2
    assert (actual_statistics["sd"] - 1).abs().max() < 0.2
