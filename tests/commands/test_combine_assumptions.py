"""Tests of `combine` with sex chromosomes, sample overlap and confounding by ancestry."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from support import (
    compute_marginal_effects,
    make_variant_table,
    read_score_matrix,
    simulate_dosages,
    write_bed,
    write_delimited,
    write_pheno,
    write_vcf,
    write_weights,
)

import prs_spark
from prs_spark import InputError
from prs_spark.stats.overlap import ResidualStructure, StructureTest
from prs_spark.stats.regression import NullModel

SAMPLE_COUNT = 400
SITES = [  # chromosome, position, ALT alleles; REF is A
    ("1", 100, "G"),
    ("1", 200, "G,C"),
    *(("X", 5_000_000 + index, "G") for index in range(4)),
    ("X", 6_000_000, "G,C"),
    *(("Y", 5_000_000 + index, "G") for index in range(3)),
    ("Y", 6_000_000, "G,C"),
    *(("MT", 100 + index, "G") for index in range(2)),
]
TERMS_BY_MODEL = {  # index in SITES, effect allele, other allele, inheritance mode
    "first": ["0 G A add", "1 A G add", "2 A G add", "3 G A add", "4 A G add", "5 G A dom", "6 A G add"],
    "second": ["0 A G dom", "1 C A add", "3 A G add", "4 G A rec", "5 G A rec", "7 A G add", "8 G A add"],
    "third": ["4 G A add", "8 A G add", "9 A G dom", "10 A G add", "11 A G add", "12 G A add"],
    "fourth": ["2 A G rec", "6 C A add", "10 C A add", "12 A G dom"],
}


def simulate_vcf_record(rng, site, is_male):
    """Return a record for `write_vcf` with random calls at `site`, of the ploidy of each sample's sex."""
    chromosome, position, alts = site
    alleles = rng.integers(alts.count(",") + 2, size=(SAMPLE_COUNT, 2))
    ploidies_by_chromosome = {"X": 2 - is_male, "Y": 1 * is_male, "MT": np.ones(SAMPLE_COUNT, int)}
    ploidies = ploidies_by_chromosome.get(chromosome, np.full(SAMPLE_COUNT, 2))
    calls = ["/".join(map(str, pair[:ploidy])) or "." for pair, ploidy in zip(alleles, ploidies, strict=True)]
    return f"{chromosome} {position} . A {alts} GT {' '.join(calls)}"


def write_model(path, rng, terms):
    """Write a scoring file with a random weight for each of `terms`, a value of `TERMS_BY_MODEL`."""
    rows = [
        f"{SITES[int(index)][0]} {SITES[int(index)][1]} {effect_allele} {other_allele} "
        f"{rng.uniform(1, 3) * rng.choice([-1, 1])} {mode == 'dom'} {mode == 'rec'}"
        for index, effect_allele, other_allele, mode in map(str.split, terms)
    ]
    header = "chr_name chr_position effect_allele other_allele effect_weight is_dominant is_recessive"
    return write_delimited(path, header, *rows)


def test_combined_score_is_weighted_sum_plus_one_constant_for_both_sexes(executor, tmp_path):
    rng = np.random.default_rng(0)
    is_male = np.arange(SAMPLE_COUNT) % 2
    sample_ids = [f"s{index}" for index in range(SAMPLE_COUNT)]
    records = [simulate_vcf_record(rng, site, is_male) for site in SITES]
    cohort = prs_spark.import_genotypes(
        executor,
        write_vcf(tmp_path / "cohort.vcf", " ".join(sample_ids), *records),
        sex=pl.DataFrame({"IID": sample_ids, "sex": 2 - is_male}),
        build="GRCh37",
        out=tmp_path / "cohort",
    )
    model_paths = [
        write_model(tmp_path / f"{name}.txt", rng, terms) for name, terms in TERMS_BY_MODEL.items()
    ]
    models = prs_spark.import_weights(executor, model_paths, out=tmp_path / "models")
    model_scores = read_score_matrix(
        prs_spark.score(executor, cohort, weights=models, out=tmp_path / "model_scores")
    )
    pheno = pl.DataFrame({"IID": sample_ids, "y": model_scores.sum(axis=0) + rng.normal(size=SAMPLE_COUNT)})

    combined = prs_spark.combine(
        executor,
        weights=models,
        tune=cohort,
        pheno=pheno,
        trait="y",
        allow_overlap=True,
        out=tmp_path / "sum",
    )
    prs_spark.export(executor, combined, out=tmp_path / "exported.txt")

    factor_by_model = dict(combined.read("contributions").select("model", "factor").rows())
    assert min(factor_by_model.values()) > 0.5
    for male_x in (1, 2):
        scores = prs_spark.score(
            executor,
            cohort,
            weights=[models, combined, tmp_path / "exported.txt"],
            male_x=male_x,
            out=tmp_path / f"scores{male_x}",
        )
        scores_by_model = dict(zip(scores.meta.models, read_score_matrix(scores), strict=True))
        expected_score = sum(factor * scores_by_model.pop(name) for name, factor in factor_by_model.items())
        assert len(scores_by_model) == 2
        for actual_score in scores_by_model.values():
            assert np.ptp(actual_score - expected_score) < 1e-6


@pytest.fixture(scope="module")
def overlap_study(executor, tmp_path_factory):
    """A tuning cohort of 1,000 samples, a model trained on them, and a model trained on 2,000 others."""
    directory = tmp_path_factory.mktemp("overlap")
    rng = np.random.default_rng(1)
    dosages = simulate_dosages(rng, 1000, 3000)
    genetic_values = rng.normal(size=1000) @ dosages
    y = 0.3**0.5 * genetic_values / genetic_values.std() + 0.7**0.5 * rng.normal(size=3000)
    variants = pl.concat([make_variant_table(500), make_variant_table(500, chrom="2", start_index=500)])
    overlapping_effects, _ = compute_marginal_effects(dosages[:, :1000], y[:1000])
    independent_effects, _ = compute_marginal_effects(dosages[:, 1000:], y[1000:])
    bed_path = write_bed(directory / "cohort", dosages[:, :1000], variants)
    return SimpleNamespace(
        overlapping_path=write_weights(directory / "overlapping.txt", variants, overlapping_effects),
        independent_path=write_weights(directory / "independent.txt", variants, independent_effects),
        independent_r2=np.corrcoef(independent_effects @ dosages[:, :1000], y[:1000])[0, 1] ** 2,
        tuning_options={
            "tune": prs_spark.import_genotypes(executor, bed_path, out=directory / "cohort"),
            "pheno": write_pheno(directory / "y.tsv", y=y),
            "trait": "y",
        },
    )


def test_combine_excludes_model_trained_on_tuning_samples(executor, overlap_study, tmp_path):
    model_paths = [overlap_study.overlapping_path, overlap_study.independent_path]

    combined = prs_spark.combine(
        executor, weights=model_paths, out=tmp_path / "sum", **overlap_study.tuning_options
    )

    actual_r2 = float(combined.summary["cross_validated_r2"]["combined"].split()[0])
    assert actual_r2 == pytest.approx(overlap_study.independent_r2, abs=0.01)
    (problem,) = combined.summary["problems"]
    assert problem.startswith("overlapping was excluded")
    assert combined.meta.fit.is_valid


def test_combine_raises_when_all_models_were_trained_on_tuning_samples(executor, overlap_study, tmp_path):
    with pytest.raises(InputError, match="No model is left: overlapping"):
        prs_spark.combine(
            executor,
            weights=overlap_study.overlapping_path,
            out=tmp_path / "sum",
            **overlap_study.tuning_options,
        )


@pytest.mark.parametrize(
    ("correlation", "unlinked_r2"), [(0, 0), (0.06, 0), (0.25, 0.01)], ids=["none", "mating", "relatedness"]
)
def test_structure_test_detects_no_overlap_when_accurate_model_is_independent(correlation, unlinked_r2):
    rng = np.random.default_rng(2)
    for _ in range(50):
        half_scores = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 5000).T
        y = half_scores.sum(axis=0) + 1.7 * rng.normal(size=5000)
        null_model = NullModel.from_trait(y, np.empty((5000, 0)), False)
        structure_test = StructureTest(null_model, null_model, ResidualStructure(unlinked_r2))

        assert structure_test.estimate_overlap_fraction(half_scores, 1) is None


@pytest.mark.parametrize("environmental_shift", [0, 3])
def test_combine_reports_ancestry_only_when_it_confounds_score(executor, tmp_path, environmental_shift):
    rng = np.random.default_rng(3)
    # The cohort is larger than the subsample in which population structure is estimated.
    ancestry = np.arange(2500) % 2
    frequency_differences = rng.normal(0, 0.1, 400).clip(-0.25, 0.25)
    dosages = rng.binomial(2, 0.5 + np.outer(frequency_differences, ancestry - 0.5))
    weights = rng.normal(size=400) + 2 * frequency_differences
    scores = weights @ dosages
    first_half_scores = weights[:200] @ dosages[:200]
    assert np.corrcoef(first_half_scores, scores - first_half_scores)[0, 1] > 0.2
    genetic_effect = 0.1 if environmental_shift else 0.7
    y = genetic_effect * scores / scores.std() + environmental_shift * ancestry + rng.normal(size=2500)
    variants = pl.concat([make_variant_table(200), make_variant_table(200, chrom="2", start_index=200)])

    combined = prs_spark.combine(
        executor,
        weights=write_weights(tmp_path / "model.txt", variants, weights),
        tune=write_bed(tmp_path / "cohort", dosages, variants),
        pheno=write_pheno(tmp_path / "y.tsv", y=y),
        trait="y",
        out=tmp_path / "sum",
    )

    if not environmental_shift:
        assert combined.summary["problems"] == []
        return
    (problem,) = combined.summary["problems"]
    assert problem.startswith("The combination is confounded by ancestry")
    assert f"its partial R² is {np.corrcoef(scores, y)[0, 1] ** 2:.3f}, but 0.0" in problem
