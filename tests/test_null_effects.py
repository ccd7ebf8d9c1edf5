"""Feedback that is charted late, and drugs that do nothing."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import stats
from support import NAN, build_doses, build_query, build_readings, build_scaled_timeline, replace_predictor

from jumpflow.data.confounding import ConfoundingTestResult, detect_confounding
from jumpflow.experiments.titration_control import VARIANTS
from jumpflow.models import Intervention, Spec, Variable
from jumpflow.models.spec import EffectConstraint
from jumpflow.simulators.doc_examples import simulate_glucose
from jumpflow.training.effect_priors import mark_effect_evidence


@pytest.mark.parametrize("is_confounded", [True, False])
def test_rare_rate_changes_that_follow_readings_are_detected(is_confounded):
    """The rate changes at 1 reading in 80, and is charted 0.9 intervals late, with gaps that look like stops."""
    rng, times = np.random.default_rng(0), np.arange(12_000)
    values = rng.normal(size=len(times))
    change_times = times[40::80]
    cause = values[change_times] + values[change_times - 1] if is_confounded else rng.normal(size=len(change_times))
    rates = 10 - 0.2 * np.sign(cause + rng.normal(size=len(cause))).cumsum()
    stop_times = change_times + rng.uniform(10, 30, len(rates))
    rows = [*zip(change_times + 0.9, rates, strict=True), *((time, 0) for time in stop_times)]
    rows += zip(stop_times + rng.uniform(10, 30, len(rates)), rates, strict=True)
    doses = build_doses(*((time, NAN, rate) for time, rate in sorted(rows)))
    result = detect_confounding(build_scaled_timeline(build_readings(times=times, x=values).drop("y"), doses))
    assert result.is_significant == is_confounded


@pytest.mark.parametrize(
    ("variant", "series", "size", "is_null"),
    [
        ("the drug does nothing", 400, None, True),
        ("the drug does nothing", 400, 1.0, False),
        ("the drug does nothing", 10, None, False),
        ("usual", 400, None, False),
        ("the drug lowers pressure", 400, None, False),
    ],
    ids=["null", "size declared", "too few data", "effective", "opposite sign"],
)
def test_size_prior_is_removed_only_if_data_show_no_effect(variant, series, size, is_null):
    timeline = build_scaled_timeline(*VARIANTS[variant].simulate_dataset(series=series).train.values())
    spec = Spec([Variable()], [Intervention()], effects=[EffectConstraint(0, 0, 1, 6.0, size)])
    (effect,) = mark_effect_evidence(spec, timeline).effects
    assert effect.is_null == is_null
    assert effect.is_contradicted == (variant == "the drug lowers pressure")


def test_unlogged_meals_contradict_only_the_effect_of_insulin():
    timeline = build_scaled_timeline(*simulate_glucose().train.values())
    effects = [EffectConstraint(0, 0, -1, 8.0), EffectConstraint(1, 0, 1, 8.0)]
    spec = mark_effect_evidence(Spec([Variable()], [Intervention()] * 2, effects=effects), timeline)
    assert [effect.is_contradicted for effect in spec.effects] == [True, False]


def test_interval_of_contradicted_effect_spans_zero_to_five_times_its_size(default):
    profile, plans = default.fit_.profile, {"wait": None, "dose": build_doses((2, 3))}
    spec = replace(profile.spec, effects=[EffectConstraint(0, 0, 1, 1.0, is_contradicted=True)])
    plain, widened = (
        model.whatif(build_readings(), plans=plans, at=build_query(3)).filter(plan="dose")
        for model in (default, replace_predictor(default, profile=replace(profile, spec=spec)))
    )
    bounds = np.abs([widened["difference_lower"][0], widened["difference_upper"][0]]) / abs(widened["difference"][0])
    assert sorted(bounds) == pytest.approx([0, stats.lognorm.ppf(0.95, 1)])
    assert widened.row(1) == plain.row(1)


def test_interval_includes_regression_error_if_members_agree(default):
    """Dose innovations of `sd` in n readings give a slope with the standard error deviation / (sd sqrt(n))."""
    profile, ensemble = default.fit_.profile, jax.tree.map(lambda leaf: leaf[[0] * 4], default.ensemble_)
    plans, margins = {"wait": None, "dose": build_doses((2, 3))}, []
    for sd in (0.01, 0.02):
        confounding = ConfoundingTestResult(dose_innovation_sds=[sd])
        changed = replace(profile, confounding=confounding, spec=replace(profile.spec, readings=2e6))
        model = replace_predictor(default, ensemble=ensemble, profile=changed)
        result = model.whatif(build_readings(), plans=plans, at=build_query(3)).filter(plan="dose")
        margins.append((result["difference_upper"] - result["difference_lower"]).to_numpy() / 2)
    forecast_margin = (result["upper"] - result["lower"]).to_numpy() / 2
    expected = forecast_margin * 3 / default.scaler_.dose_units[0] / (0.01 * np.sqrt(1e6))
    # The forecast's interval is calibrated, which rescales it. The subject's variance cancels between the two margins.
    np.testing.assert_allclose(np.sqrt((margins[0] ** 2 - margins[1] ** 2) * 4 / 3), expected, rtol=0.5)
