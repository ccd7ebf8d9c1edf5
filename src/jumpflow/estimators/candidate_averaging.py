"""Choosing between a structured model, `imode` and their averages, by their forecasts of the same held-out cases."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow.data.splits import MIN_SUBJECTS_FOR_SUBJECT_FOLDS
from jumpflow.estimators.fit_result import Candidate, ComparedModel
from jumpflow.prediction.averaged_predictor import AveragedPredictor
from jumpflow.prediction.holdout import CASE_KEYS, HeldOutForecasts

NEURAL_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)
MIN_CASES_FOR_CRPS = 20
MIN_RELATIVE_GAIN = 0.005
MIN_GAIN_UNDER_FEEDBACK = 0.05
MIN_SCORE_RATIO_FOR_EQUATIONS = 0.7
CLUSTER_COUNT = 32  # Of consecutive cases, for the standard error of a gain where series are few.


class WeightChoice(NamedTuple):
    """The chosen weight of the neural model.

    Attributes:
        score_ratios: By weight, the CRPS over the structured model's. It is empty if the cases are too few.
    """

    weight: float
    score_ratios: dict[float, float]


def join_forecasts(structured: HeldOutForecasts, neural: HeldOutForecasts) -> pl.DataFrame:
    """Return the cases that both forecast, with the moments of `neural` as `mean_right` and `sd_right`."""
    return structured.table.join(neural.table.select(*CASE_KEYS, "mean", "sd"), CASE_KEYS, maintain_order="left")


def average_forecasts(weight: float, cases: pl.DataFrame) -> pl.DataFrame:
    """Return the joined `cases` with the moments of the average in which the neural model has `weight`."""
    mean, sd = (pl.col(name) * (1 - weight) + pl.col(f"{name}_right") * weight for name in ("mean", "sd"))
    disagreement = weight * (1 - weight) * (pl.col("mean") - pl.col("mean_right")) ** 2
    return cases.with_columns(mean=mean, sd=(sd**2 + disagreement).sqrt())


def choose_neural_weight(structured: Candidate, neural: Candidate) -> WeightChoice:
    """Compare `NEURAL_WEIGHTS` by CRPS. Leaving the preferred model must gain a standard error."""
    cases = join_forecasts(structured.forecasts, neural.forecasts)
    is_confounded = structured.result.profile.spec.confounded
    if is_confounded:  # Later doses reveal the readings in between, which would reward a biased effect.
        cases = cases.filter(pl.col("time") == pl.col("time").min().over("series", "origin"))
    if len(cases) < MIN_CASES_FOR_CRPS:
        return WeightChoice(float(neural.result.compute_error_ratio() < structured.result.compute_error_ratio()), {})

    scores = np.stack([HeldOutForecasts(average_forecasts(weight, cases)).compute_crps() for weight in NEURAL_WEIGHTS])
    means, variable = scores.mean(1), cases["variable"].to_numpy()
    # Each variable counts equally, whatever its unit and its number of readings.
    scores /= np.bincount(variable, scores.min(0) + 1e-30)[variable]
    totals = scores.sum(1)
    best, last = int(totals.argmin()), len(totals) - 1
    # Where doses answer readings, an imperfect noise model biases a state-space model's effects, and no score shows it.
    prefers_neural = is_confounded and not structured.predictor.can_extrapolate
    preferred, min_gain = (last, MIN_GAIN_UNDER_FEEDBACK) if prefers_neural else (0, MIN_RELATIVE_GAIN)
    standard_error = _estimate_standard_error(scores[preferred] - scores[best], cases["series"].to_numpy())
    if totals[preferred] - totals[best] < max(standard_error, min_gain * totals[preferred]):
        best = preferred
    elif totals[last] < (1 + MIN_RELATIVE_GAIN) * totals[best]:
        best = last
    if structured.predictor.can_extrapolate and totals[last] > MIN_SCORE_RATIO_FOR_EQUATIONS * totals[0]:
        best = min(best, last - 1)  # Only the equations answer a new regimen.
    return WeightChoice(NEURAL_WEIGHTS[best], dict(zip(NEURAL_WEIGHTS, (means / means[0]).tolist(), strict=True)))


def combine_candidates(structured: Candidate, neural: Candidate) -> tuple[Candidate, str]:
    """Return the better of the two or an average, and a note on the choice."""
    weight, ratios = choose_neural_weight(structured, neural)
    if not ratios:
        winner, name = (neural, "it") if weight else (structured, "the former")
        return winner, f"Also tried imode, and chose {name} by the held-out RMSE."
    if weight in (0, 1):
        winner, verdict = (neural, "Chose imode.") if weight else (structured, "Kept the structured model.")
    else:
        winner = _build_average(structured, neural, weight)
        verdict = f"Chose an average with {weight:.0%} of imode, whose CRPS is {_describe_ratio(ratios[weight])}."
    metric = "held-out CRPS over that of the structured model, on standardised values"
    comparisons = [
        ComparedModel("Averages", f"{each:.0%} imode", metric, ratio, each == weight) for each, ratio in ratios.items()
    ]
    note = f"Also tried imode, whose held-out CRPS is {_describe_ratio(ratios[1])}. {verdict}"
    return winner._replace(result=replace(winner.result, comparisons=comparisons)), note


def _describe_ratio(ratio: float) -> str:
    """Describe the `ratio` of a score to the structured model's as a percentage."""
    if abs(ratio - 1) < 0.001:
        return "within 0.1% of the structured model's"
    return f"{abs(ratio - 1):.1%} {'above' if ratio > 1 else 'below'} the structured model's"


def _estimate_standard_error(differences: np.ndarray, series: np.ndarray) -> float:
    """Return the cluster-robust standard error of the sum of `differences`."""
    has_many_series = len(set(series)) >= MIN_SUBJECTS_FOR_SUBJECT_FOLDS
    cluster = series if has_many_series else np.arange(len(series)) * CLUSTER_COUNT // len(series)
    return float(np.linalg.norm(np.bincount(cluster, differences - differences.mean())))


def _build_average(structured: Candidate, neural: Candidate, weight: float) -> Candidate:
    """Scale the intervals by the average's standardised errors, relative to those of its parts."""
    cases = join_forecasts(structured.forecasts, neural.forecasts)
    tables = [average_forecasts(each, cases) for each in (weight, 0, 1)]
    width, structured_width, neural_width = (
        np.quantile(np.abs((table["truth"] - table["mean"]) / table["sd"]), 0.9) for table in tables
    )
    width_factor = float(width / ((1 - weight) * structured_width + weight * neural_width))
    predictor = AveragedPredictor(structured.predictor, neural.predictor, weight, width_factor)
    forecasts = HeldOutForecasts(tables[0])
    result = replace(neural.result, held_out=forecasts.compute_errors(predictor.profile.scaler))
    return Candidate(predictor, result, forecasts)
