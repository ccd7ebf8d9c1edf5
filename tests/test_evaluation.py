"""Backtests, cross-validation and the report."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn import linear_model, metrics
from support import assert_same_forecast, build_frame, build_readings, build_training_tables

import jumpflow as jf
from jumpflow.evaluation import baselines, classes, forecasts, ridge
from jumpflow.formatting import format_cells
from jumpflow.prediction.backtest_cases import BacktestCases
from jumpflow.report import diagnostics
from jumpflow.tables.loader import InputTables

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def test_backtest_equals_forecast_from_truncated_history(default):
    readings, doses, static = build_training_tables()
    cases = jf.evaluate(readings, doses, static, models=default).cases
    subject_readings, start = readings.filter(id="s5"), readings.filter(id="s5")["time"][3]
    cases = cases.filter((pl.col("time") - pl.col("lead") - start).abs() < 1e-6, id="s5")
    backtest, last_value = (cases.filter(model=name) for name in ("imode", "last value"))
    assert_same_forecast(
        backtest,
        default.forecast(
            subject_readings[:4], doses, static, at=backtest.select("id", "time").unique(maintain_order=True)
        ),
    )
    np.testing.assert_allclose(last_value.filter(variable="x")["point"], subject_readings["x"][3], rtol=1e-6)
    np.testing.assert_allclose(
        backtest.filter(variable="y")["value"], subject_readings["y"][4:][: len(backtest) // 2], rtol=1e-6
    )


def test_backtest_omits_training_readings_if_the_tables_hold_others(default):
    readings, doses, static = build_training_tables()
    assert forecasts.TRAINING_DATA_WARNING in jf.evaluate(readings, doses, static, models=default).notes
    later_times = readings.filter(id="s5")["time"].max() + np.array([1, 2])
    readings = pl.concat([readings, build_readings("s5", later_times, x=2), build_readings("new")])
    cases = jf.evaluate(readings, doses, static, models=default).cases
    assert {*cases.select("id", "time").rows()} == {("new", 1), ("new", 2), *(("s5", time) for time in later_times)}


def test_crps_matches_gaussian_closed_form(default):
    cases = BacktestCases(default.read_records(InputTables(*build_training_tables()), None), default.scaler_, 4)
    moments = np.stack([np.zeros_like(cases.truth), np.ones_like(cases.truth)])
    table, scale = (
        cases.tabulate_forecasts("", baselines.NormalDistribution(cases.scaler, *moments), 0.9).filter(variable="x"),
        cases.scaler.variables[0].scale,
    )
    z_score = table["residual"].to_numpy()
    expected = scale * (z_score * (2 * stats.norm.cdf(z_score) - 1) + 2 * stats.norm.pdf(z_score) - np.pi**-0.5)
    np.testing.assert_allclose(table["crps"], expected, rtol=0.01)  # The discretisation error of 40 quantiles.


def test_ridge_matches_scikit_learn():
    rng = np.random.default_rng(0)
    inputs = stats.zscore(rng.normal(size=(40, 6)))
    targets = inputs[:, 0] + rng.normal(size=40)
    reference = linear_model.RidgeCV(40 * ridge.PENALTIES).fit(inputs, targets)
    np.testing.assert_allclose(ridge.fit_predict_ridge(inputs, targets, inputs[:5])[0], reference.predict(inputs[:5]))


@pytest.mark.parametrize("split", ["subject", "time"])
def test_train_and_test_folds_are_disjoint(default, split):
    records, tested_keys = default.read_records(InputTables(*build_training_tables()), None), []
    for train, test, window in forecasts.split_records(records, split, 3):
        cases = BacktestCases(test, default.scaler_, 4, window)
        rows = cases.tabulate_forecasts(
            "", baselines.NormalDistribution(cases.scaler, *np.ones((2, *cases.truth.shape))), 0.9
        )
        assert len(rows) and rows.join(train.readings, ["id", "time"]).is_empty()
        tested_keys += rows.filter("next", variable="x").select("id", "time").rows()
    assert len(tested_keys) == len(set(tested_keys)) == (23 * 9 if split == "subject" else 23 * 5)


def test_evaluate_warns_of_better_baseline_and_dose_leakage(cli):
    assert cli("simulate", "titration", "--series", 30, "--out", "t")[0] == 0
    table_options = ["--observations", "t/train/observations.csv", "--interventions", "t/train/interventions.csv"]
    status, stdout, _ = cli(
        "evaluate", *table_options, "--models", "gru-dt", "--steps", 1, "--folds", 2, "--horizon", 30, "--json"
    )
    result_json = json.loads(stdout)
    assert (status, [row["model"] for row in result_json["scores"]]) == (0, ["linear", "last value", "gru-dt"])
    assert 0.85 < result_json["scores"][0]["coverage"] < 0.95
    assert "No model beats" in result_json["notes"][0] and forecasts.LEAKAGE_WARNING in result_json["notes"]


def test_classification_scores_match_scikit_learn():
    rng, names = np.random.default_rng(0), ["a", "b", "c"]
    truth = rng.integers(3, size=200)
    probabilities = np.array([rng.dirichlet(1 + np.eye(3)[label]) for label in truth])
    labels = pl.DataFrame({"id": range(200), "label": np.take(names, truth)})
    result = labels.hstack(pl.DataFrame(probabilities, [f"p_{name}" for name in names]))
    evaluation = classes.Verdicts(classes.tabulate_cases({"m": result}, labels, labels, labels), [])
    model_scores, baseline_scores = evaluation.scores.rows(named=True)
    assert model_scores["accuracy"] == metrics.accuracy_score(truth, probabilities.argmax(1))
    assert model_scores["auroc"] == pytest.approx(metrics.roc_auc_score(truth, probabilities, multi_class="ovr"))
    assert model_scores["log_loss"] == pytest.approx(metrics.log_loss(truth, probabilities))
    assert (baseline_scores["auroc"], baseline_scores["accuracy"]) == (0.5, np.bincount(truth).max() / 200)
    matrix = metrics.confusion_matrix(truth, probabilities.argmax(1))
    assert evaluation.confusion.filter(model="m")["series"].to_list() == matrix.ravel().tolist()
    assert "as b" in repr(evaluation)


def test_predictive_check_does_not_condition_on_readings(default):
    readings, *other_tables = build_training_tables()
    checks = [
        diagnostics.compute_predictive_check(
            default, default.read_records(InputTables(table, *other_tables), None)
        ).filter(variable="x")
        for table in (readings, readings.with_columns(pl.col("x") + 5))
    ]
    assert_same_forecast(*checks)
    np.testing.assert_allclose(checks[1]["value"] - checks[0]["value"], 5, rtol=1e-5)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_report_renders_offline_in_browser(default, tmp_path):
    from playwright.sync_api import sync_playwright

    hostile_name, path = "</script><img src=x onerror=alert(1)> <b>é", tmp_path / "report.html"
    readings, doses, static = build_training_tables()
    plan = build_frame("time name amount", (0, "drug", 2.0))
    readings = pl.concat([readings, build_readings(hostile_name)])
    jf.write_report(
        default, path, readings, doses, static, plans={hostile_name: plan}, ids=["s3", hostile_name], stratify="sex"
    )
    with sync_playwright() as driver:
        page, page_errors = driver.chromium.launch(executable_path=CHROMIUM).new_page(offline=True), []
        for event in ("pageerror", "dialog", "requestfailed", "console"):
            page.on(event, lambda error: page_errors.append(error))
        page.goto(path.as_uri())
        assert page.locator(".js-plotly-plot").count() == 13
        check = page.locator("section", has=page.get_by_role("heading", name="Visual predictive check"))
        assert "x: sex = f" in check.locator(".js-plotly-plot").text_content()
        check.locator("select").select_option(index=1)
        assert "prediction-corrected" not in check.locator(".js-plotly-plot").text_content()
        check.locator(".updatemenu-button").last.click()
        plot = check.locator(".js-plotly-plot").evaluate("plot => [plot._fullLayout.yaxis.range, plot.data[3].y]")
        (log_low, log_high), observed = plot
        assert 10**log_low < min(observed) < max(observed) < 10**log_high < 100
        assert page.locator("#subject option").all_inner_texts() == ["s3", hostile_name]
        page.select_option("#subject", index=1)
        page.select_option("#plan", index=2)
        traces = page.evaluate("document.getElementById('outlook').data")
        expected = default.whatif(build_readings(hostile_name), plans={"": plan}, horizon=4).filter(variable="x")[
            "point"
        ][-1]
        assert traces[2]["y"][-1] == pytest.approx(expected, abs=1e-4)
        assert traces[3]["y"] == [1, 2, 3]
        page.locator("#outlook .point").nth(1).hover(force=True)
        assert "(1, 2)" in page.locator("#outlook .hovertext").text_content()
        assert not page_errors and not page.locator("img").count()


@pytest.mark.parametrize("arguments", [{"stpes": 3}, {"steps": 3}, {"split": "time"}, {"folds": 2}], ids=str)
def test_evaluate_rejects_arguments_that_would_have_no_effect(default, arguments):
    for models in (default, *[None, {"a": jf.Forecaster()}] * ("stpes" in arguments)):
        with pytest.raises(jf.JumpflowError, match=f"`{next(iter(arguments))}`"):
            jf.evaluate(*build_training_tables(), models=models, **arguments)


def test_printed_table_keeps_a_column_of_zeros():
    assert format_cells([{"name": "a", "errors": 0, "absent": None}], 3) == [["name", "errors"], ["a", "0"]]
