"""Tests of `evaluate` with separation, competing events, per-model problems and private input values."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from lifelines import AalenJohansenFitter, CoxPHFitter
from scipy.special import expit
from support import write_pheno

import prs_spark
from prs_spark import InputError, plots
from prs_spark.engine.combination.coefficients import fit_combination
from prs_spark.engine.evaluation.diagnostics import collect_input_issues
from prs_spark.engine.evaluation.score_source import ScoreSource, _decode_fits
from prs_spark.engine.phenotyped_cohort import PhenotypedCohort
from prs_spark.formats.phenotypes.reader import TraitValues
from prs_spark.report.evaluation import write_evaluation_report
from prs_spark.stats.accuracy import ScoreEvaluator
from prs_spark.stats.expected_accuracy import FitStatistics
from prs_spark.stats.hazards import HazardEvaluator

SCORING_PROBLEM = "Samples have no score: 3 for ldl_a, 2 for bmi_b. See their coverage."


def run_evaluate(directory, scores_by_model, pheno_columns, **options):
    """Write the scores and phenotypes to files in `directory`, and evaluate them into `directory`/out."""
    return prs_spark.evaluate(
        None,
        write_pheno(directory / "scores.tsv", **scores_by_model),
        pheno=write_pheno(directory / "pheno.tsv", **pheno_columns),
        out=directory / "out",
        **options,
    )


def get_metrics(evaluation, group="all"):
    """Return the value of each metric in `group`, by metric name."""
    return dict(evaluation.table.filter(group=group).select("metric", "value").rows())


@pytest.mark.parametrize("sample_count", [60, 20_000])
@pytest.mark.parametrize("scenario", ["complete", "quasi-complete", "cox", "cox, discrete"])
def test_evaluator_gives_no_ratio_when_score_separates_cases(scenario, sample_count):
    rng = np.random.default_rng(0)
    score, age = rng.normal(size=(2, sample_count))
    y = 1.0 * (score > 0.5)
    times = np.column_stack([np.zeros(sample_count), 10 - score])
    if scenario == "quasi-complete":  # All carriers are cases, and so are some non-carriers.
        score, y = y, np.maximum(y, rng.random(sample_count) < 0.2)
    if scenario == "cox, discrete":  # Only carriers have events.
        score, times[:, 1] = y, rng.uniform(1, 10, sample_count)
    if scenario.startswith("cox"):
        evaluator = HazardEvaluator(y, times, age[:, None])
    else:
        evaluator = ScoreEvaluator(y, age[:, None], True, None)

    assessment = evaluator(score)

    actual_ratios = np.array([value for name, value in assessment.metrics.items() if "_ratio_" in name])
    assert assessment.is_separated
    assert actual_ratios.shape == (1, 3)
    assert np.isnan(actual_ratios).all()
    assert assessment.z_score > 3


def test_evaluator_gives_odds_ratio_of_strong_score_when_only_covariate_separates():
    rng = np.random.default_rng(1)
    score = rng.normal(size=4000)
    is_male = np.arange(4000) % 2 == 0
    y = 1.0 * (is_male & (rng.random(4000) < expit(4 * score)))  # No female is a case.

    assessment = ScoreEvaluator(y, 1.0 * is_male[:, None], True, None)(score)

    expected_fit = sm.Logit(y[is_male], sm.add_constant(score[is_male] / score.std(ddof=1))).fit(disp=0)
    actual_log_odds_ratio = np.log(assessment.metrics["odds_ratio_per_sd"][0])
    assert actual_log_odds_ratio == pytest.approx(expected_fit.params[1], rel=1e-3)


def simulate_separated_traits():
    """Return a score and phenotype columns. It separates `derived`, and `disease` only where `group` is 1."""
    score, noise = np.random.default_rng(2).normal(size=(2, 300))
    is_in_group = np.arange(300) < 40
    return score, {
        "derived": 1 * (score > 0),
        "disease": 1 * (score + noise * ~is_in_group > 0),
        "group": 1 * is_in_group,
    }


def test_evaluate_reports_separation_of_single_trait(tmp_path):
    score, columns = simulate_separated_traits()

    evaluation = run_evaluate(tmp_path, {"pgs": score}, columns, trait="derived")

    assert get_metrics(evaluation)["odds_ratio_per_sd"] is None
    assert get_metrics(evaluation)["auc"] == 1
    assert "separation" in evaluation.summary["problems"][0]


def test_evaluate_omits_separated_trait_from_associations(tmp_path):
    score, columns = simulate_separated_traits()

    evaluation = run_evaluate(tmp_path, {"pgs": score}, columns, trait=["derived", "disease"])

    assert evaluation.associations["trait"].to_list() == ["disease"]
    assert "for derived, because of complete" in evaluation.summary["problems"][0]


def test_evaluate_only_warns_when_separation_is_within_one_group(tmp_path):
    score, columns = simulate_separated_traits()

    evaluation = run_evaluate(tmp_path, {"pgs": score}, columns, trait="disease", by="group")

    assert get_metrics(evaluation, "group=1")["odds_ratio_per_sd"] is None
    assert not evaluation.summary["problems"]
    assert "pgs in group=1 is empty" in evaluation.summary["warnings"][-1]


def test_fit_combination_raises_when_scores_separate_cases():
    score, _ = simulate_separated_traits()
    samples = pl.DataFrame({"iid": range(300)})
    trait = TraitValues("derived", 1.0 * (score > 0), True)
    tuning_cohort = PhenotypedCohort(SimpleNamespace(label="cohort"), samples, trait, np.empty((300, 0)), {})

    with pytest.raises(InputError, match="separate the cases of derived"):
        fit_combination(
            ScoreSource("scores", samples, ["pgs"], {"pgs": score}), ["pgs"], tuning_cohort, seed=0
        )


def simulate_competing_events(has_delayed_entry):
    """Return a score and phenotype columns. `status` is 0 for censoring, 1 for disease and 2 for death."""
    rng = np.random.default_rng(3)
    score = rng.normal(size=2000)
    entry = rng.uniform(0, 5, 2000) * (rng.random(2000) < 0.5) * has_delayed_entry
    durations = [
        rng.uniform(10, 40, 2000),
        rng.exponential(60 * np.exp(-score / 2)),
        rng.exponential(25, 2000),
    ]
    status = np.argmin(durations, axis=0)
    time = entry + np.min(durations, axis=0)
    has_died = (status == 2) | ((status == 1) & (rng.random(2000) < 0.5))  # Some cases die after onset.
    return score, {
        "status": status,
        "disease": 1 * (status == 1),
        "died": 1 * has_died,
        "time": time,
        "entry": entry,
    }


def assert_incidence_matches_aalen_johansen(evaluation, score, columns):
    """Check the cumulative incidence of the top quintile against lifelines, with its count and axis label."""
    time_grid, actual_incidence = evaluation.incidences["pgs"]["highest quintile"]
    top_indices = np.argsort(score)[-400:]
    time, status, entry = (columns[name][top_indices] for name in ("time", "status", "entry"))
    fitter = AalenJohansenFitter(calculate_variance=False).fit(time, status, 1, entry=entry)
    expected_incidence = fitter.cumulative_density_.iloc[:, 0].asof(time_grid[1:])
    np.testing.assert_allclose(actual_incidence[1:], expected_incidence, atol=1e-9)
    assert evaluation.summary["competing_events"] == (columns["status"] == 2).sum()
    assert plots.incidence(evaluation).axes[0].get_ylabel() == "Cumulative incidence"


@pytest.fixture(scope="module")
def competing_evaluation(tmp_path_factory):
    """The evaluation of `simulate_competing_events` without delayed entry, with death as competing event."""
    score, columns = simulate_competing_events(has_delayed_entry=False)
    directory = tmp_path_factory.mktemp("competing")
    return run_evaluate(directory, {"pgs": score}, columns, trait="disease", competing="died", time="time")


def test_cumulative_incidence_matches_aalen_johansen(competing_evaluation):
    score, columns = simulate_competing_events(has_delayed_entry=False)

    assert_incidence_matches_aalen_johansen(competing_evaluation, score, columns)


def test_cumulative_incidence_matches_aalen_johansen_when_entry_is_delayed(tmp_path):
    score, columns = simulate_competing_events(has_delayed_entry=True)

    evaluation = run_evaluate(
        tmp_path, {"pgs": score}, columns, trait="disease", competing="died", time="time", entry="entry"
    )

    assert_incidence_matches_aalen_johansen(evaluation, score, columns)


def test_hazard_ratio_is_cause_specific_when_events_compete(competing_evaluation):
    score, columns = simulate_competing_events(has_delayed_entry=False)
    frame = pl.DataFrame(
        {"pgs": score / score.std(ddof=1), "time": columns["time"], "disease": columns["status"] == 1}
    )

    actual_ratio = get_metrics(competing_evaluation)["hazard_ratio_per_sd"]

    expected_ratio = CoxPHFitter().fit(frame.to_pandas(), "time", "disease").hazard_ratios_["pgs"]
    assert actual_ratio == pytest.approx(expected_ratio, abs=1e-4)


def test_evaluate_accepts_both_events_in_one_status_column(competing_evaluation, tmp_path):
    score, columns = simulate_competing_events(has_delayed_entry=False)

    evaluation = run_evaluate(
        tmp_path, {"pgs": score}, columns, trait="status", competing="status", time="time"
    )

    _, actual_incidence = evaluation.incidences["pgs"]["highest quintile"]
    _, expected_incidence = competing_evaluation.incidences["pgs"]["highest quintile"]
    np.testing.assert_array_equal(actual_incidence, expected_incidence)


def test_incidence_plot_is_labelled_net_risk_without_competing_event(tmp_path):
    score, columns = simulate_competing_events(has_delayed_entry=False)

    evaluation = run_evaluate(tmp_path, {"pgs": score}, columns, trait="disease", time="time")

    assert plots.incidence(evaluation).axes[0].get_ylabel().startswith("Net risk")


@pytest.mark.parametrize(
    ("invalid_options", "expected_message"),
    [
        ({"trait": "status"}, "add --competing status"),
        ({"competing": "died", "time": ()}, "Add --time"),
        ({"competing": "entry", "covar_name": "entry"}, "--competing entry is also a covariate"),
        ({"competing": "time"}, "is not binary"),
        ({"competing": "died_or_missing"}, "is missing for"),
    ],
)
def test_evaluate_rejects_invalid_competing_event_options(tmp_path, invalid_options, expected_message):
    score, columns = simulate_competing_events(has_delayed_entry=False)
    columns["died_or_missing"] = np.where(columns["died"], 1, np.where(score > 0, 0, np.nan))
    options = {"trait": "disease", "time": "time"} | invalid_options

    with pytest.raises(InputError, match=expected_message):
        run_evaluate(tmp_path, {"pgs": score}, columns, **options)


@pytest.fixture
def score_source():
    """Two fits of two models each. The fit of bmi has a problem, and `SCORING_PROBLEM` names two models."""

    def encode_fit(*problems):
        return json.dumps({"facts": asdict(FitStatistics(problems=problems)), "summary": {}})

    fit_by_model = {"bmi_a": encode_fit("No signal."), "bmi_b": None, "ldl_a": encode_fit(), "ldl_b": None}
    reports = [
        {"model": name, "model_index": index, "origin": 7, "fit": fit}
        for index, (name, fit) in enumerate(fit_by_model.items())
    ]
    report_by_model = {report["model"]: report for report in _decode_fits(reports[::-1])}
    report_by_model["ldl_a_z"] = report_by_model["ldl_a"]
    dataset = SimpleNamespace(meta=SimpleNamespace(problems=[SCORING_PROBLEM]))
    return ScoreSource("scores", None, list(report_by_model), dataset=dataset, match_reports=report_by_model)


def test_fit_problem_applies_to_all_models_of_that_fit(score_source):
    actual_messages = score_source.get_fit_problem_messages(score_source.model_names)

    assert actual_messages == ["The fit of bmi_a, bmi_b has a problem: No signal."]


def test_collect_input_issues_assigns_scoring_problem_to_named_model(score_source):
    (problem,), _ = collect_input_issues(score_source, ["ldl_a_z", "ldl_b"])

    assert (problem.message, problem.model_names) == (SCORING_PROBLEM, ["ldl_a_z"])


def test_collect_input_issues_only_warns_when_problem_names_no_evaluated_model(score_source):
    assert collect_input_issues(score_source, ["ldl_b"]) == ([], [SCORING_PROBLEM])


def test_report_does_not_flag_results_when_only_another_model_has_problem(tmp_path):
    score, noise = np.random.default_rng(4).normal(size=(2, 300))

    evaluation = run_evaluate(tmp_path, {"valid": score, "flipped": -score}, {"y": score + noise}, trait="y")

    report_html = (tmp_path / "out/report.html").read_text()
    assert "flipped is negatively associated with y" in evaluation.summary["problems"][0]
    assert "are unreliable" not in report_html
    assert "Problems of other models" in report_html


def test_report_flags_results_when_featured_model_has_problem(tmp_path):
    score, noise = np.random.default_rng(4).normal(size=(2, 300))

    run_evaluate(tmp_path, {"flipped": -score}, {"y": score + noise}, trait="y")

    assert "The results of flipped are unreliable" in (tmp_path / "out/report.html").read_text()


def test_report_omits_phenotype_values_and_genotype_paths(tmp_path):
    score, noise = np.random.default_rng(5).normal(size=(2, 100))
    columns = {"y": score + noise, "surname": ["Lovelace"] * 100}
    report_path = tmp_path / "out/report.html"

    evaluation = run_evaluate(tmp_path, {"pgs": score}, columns, all_traits=True)

    assert "surname was not evaluated" in report_path.read_text()
    assert "Lovelace" not in report_path.read_text()

    cohort_label = "/data/Ada Lovelace/1000123.g.vcf.gz (and 1 more)"  # Older datasets store this form.
    evaluation.provenance["scores"] = {
        "inputs": [{"path": cohort_label}],
        "options": {"files": ["1000456.bcf"]},
    }
    evaluation.summary["problems"] += [
        f"cad is not scored: {cohort_label} has 10%.",
        "See 1000789.VCF: it is empty.",
    ]

    write_evaluation_report(evaluation, str(report_path))

    report_html = report_path.read_text()
    html_without_figures = report_html.split("base64")[0] + report_html.rsplit("</figure>")[-1]
    assert not any(text in html_without_figures for text in ("Ada", "1000123", "1000456", "1000789"))
    assert "cad is not scored: (genotype file) (and 1 more) has 10%." in html_without_figures
