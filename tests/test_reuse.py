"""Results that are reused between calls, plans and sizes must equal those computed afresh."""

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import assert_different_forecast, assert_same_forecast, build_doses, build_readings, fit_perturbed_model

from jumpflow.data.queries import build_horizon_query
from jumpflow.prediction import dose_optimizer, result_cache
from jumpflow.prediction import request as request_module
from jumpflow.prediction.forecast import predict_distribution
from jumpflow.prediction.request import PredictionRequest
from jumpflow.tables.loader import InputTables


def test_cache_compares_content_and_evicts_least_recently_used(monkeypatch):
    monkeypatch.setattr(result_cache, "_entries", OrderedDict())
    monkeypatch.setattr(result_cache, "MAX_TOTAL_BYTES", 16)
    model, computed = object(), []
    for value in (1.0, 2.0, 1.0, 3.0, 1.0, 2.0):
        inputs = np.array([value])
        result = result_cache.get_or_compute(model, inputs, lambda inputs=inputs: computed.append(inputs[0]) or -inputs)
        assert result[0] == -value
    assert computed == [1, 2, 3, 2]
    assert result_cache.get_or_compute(object(), inputs, lambda: "other model") == "other model"


@pytest.mark.parametrize("name", ["imode", "equations"])
@pytest.mark.parametrize("doses", [[(0, 3), (2, 1)], [(0, 1), (2, 3)]], ids=["earlier dose", "dose at last reading"])
def test_cached_history_does_not_hide_a_changed_dose(name, doses):
    model, readings = fit_perturbed_model(name), build_readings()
    original = model.forecast(readings, build_doses((0, 1), (2, 1)), horizon=3)
    changed = model.forecast(readings, build_doses(*doses), horizon=3)
    result_cache._entries.clear()
    assert_same_forecast(changed, model.forecast(readings, build_doses(*doses), horizon=3))
    assert_different_forecast(changed, original)


@pytest.mark.parametrize("model", ["imode", "equations", "average"], indirect=True)
def test_concurrent_whatifs_that_share_plans_equal_uncached_ones(model, monkeypatch):
    def compare_plans(amounts):
        plans = {f"plan {index}": build_doses((2, amount)) for index, amount in enumerate(amounts)}
        return model.whatif(build_readings(), build_doses((0, 1)), plans=plans, horizon=3)

    cases = [(1, 2), (1, 3), (3, 2), (2, 1, 3)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compare_plans, cases * 2))
    monkeypatch.setattr(request_module, "MAX_CACHED_QUERIES", 0)
    for actual, expected in zip(results, [*map(compare_plans, cases)] * 2, strict=True):
        assert_frame_equal(actual, expected, check_exact=True)


def test_longer_history_and_horizon_compile_nothing(default, caplog):
    default.forecast(build_readings(), build_doses((0, 1)), horizon=3)
    with jax.log_compiles():
        default.forecast(build_readings(times=range(1100), x=[1] * 1100), build_doses((0, 1), (1105, 1)), horizon=200)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_revised_forecast_equals_forecast_of_all_series(monkeypatch):
    monkeypatch.setattr(dose_optimizer, "MIN_REVISED_SERIES", 1)
    model, ids = fit_perturbed_model("equations"), "ABC"

    def build_request(amounts):
        doses = pl.concat(build_doses((2, amount), id=id) for id, amount in zip(ids, amounts, strict=True))
        records = model.read_records(InputTables(pl.concat(map(build_readings, ids)), doses))
        return PredictionRequest(records, build_horizon_query(records, 2, 1))

    before, after = np.array([[1.0, 2, 3], [1, 5, 3]])
    distribution = predict_distribution(model.predictor_, build_request(before))
    previous = dose_optimizer.PlanSolution(before[:, None], None, None, distribution, None)
    actual = dose_optimizer._revise_forecast(model.predictor_, build_request(after), after[:, None], previous)
    expected = predict_distribution(model.predictor_, build_request(after))
    assert actual.queries.tolist() == [2, 3]
    # Only the batch differs, so only rounding remains.
    np.testing.assert_allclose(actual.compute_quantile(0.9), expected.compute_quantile(0.9), rtol=1e-6)
    np.testing.assert_allclose(actual.compute_cdf(actual.point), expected.compute_cdf(expected.point), rtol=1e-6)
