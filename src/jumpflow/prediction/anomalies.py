"""Anomaly scores: how far each reading lies from its prediction by the series' other readings."""

__lazy_modules__ = ["scipy"]

from dataclasses import replace

import numpy as np
import polars as pl
from scipy import special

from jumpflow.data.queries import QueryTable
from jumpflow.data.records import READINGS, Records, encode_names
from jumpflow.prediction.forecast import clip_distribution
from jumpflow.prediction.predictor import PredictiveDistribution, Predictor
from jumpflow.prediction.request import PredictionRequest, compute_query_times
from jumpflow.prediction.smoothing import smooth_unclipped
from jumpflow.prediction.state_space_predictor import StateSpacePredictor
from jumpflow.prediction.state_space_smoothing import smooth_state_space

FOLD_COUNT = 12  # Readings of one variable that are left out together lie this many readings apart.
ANOMALY_THRESHOLD, MAX_SCORE, MAX_RESCORING_COUNT = 4.0, 30.0, 2
_COURSE_KEYS = "id", "variable"


def score_readings(predictor: Predictor, records: Records) -> tuple[pl.DataFrame, Records]:
    """Score every reading, including `records.outliers`.

    An anomaly distorts its neighbours' predictions. So a reading whose score exceeds `ANOMALY_THRESHOLD` and those of
    its neighbours is set aside, and its series is scored again.

    Returns:
        The readings with `is_set_aside`, `expected` and `anomaly_score`, and `records` with the anomalies as outliers.
    """
    parts = records.readings.with_columns(is_set_aside=False), records.outliers.with_columns(is_set_aside=True)
    scored = _score_once(predictor, records, pl.concat(parts).sort(*_COURSE_KEYS, "time", "order"))
    # Without its first positive reading, the posterior of a lag time has several modes, of which one is sampled.
    concentrations = [variable.name for variable in predictor.profile.scaler.variables if variable.concentration]
    is_before_onset = pl.col("variable").is_in(concentrations) & (pl.col("expected") <= 0)
    score = pl.when(~pl.col("is_set_aside") & ~is_before_onset).then("anomaly_score").fill_null(0)
    neighborhood_max = score.rolling_max(2 * FOLD_COUNT - 1, min_samples=1, center=True).over(_COURSE_KEYS)
    for _ in range(MAX_RESCORING_COUNT):
        scored = scored.with_columns(is_anomaly=(score > ANOMALY_THRESHOLD) & (score == neighborhood_max))
        is_affected = pl.col("id").is_in(scored.filter("is_anomaly")["id"].unique().implode())
        scored = scored.with_columns(pl.col("is_set_aside") | pl.col("is_anomaly")).drop("is_anomaly")
        if (affected := scored.filter(is_affected)).is_empty():
            break
        rescored = _score_once(predictor, records.filter_series(is_affected), affected)
        scored = pl.concat([scored.filter(~is_affected), rescored])
    return scored, _set_readings_aside(records, scored, pl.col("is_set_aside"))


def _set_readings_aside(records: Records, rows: pl.DataFrame, is_excluded: pl.Expr) -> Records:
    readings, outliers = (rows.filter(mask).select(READINGS.names()) for mask in (~is_excluded, is_excluded))
    return replace(records, readings=readings, outliers=outliers, extra_ids=[records.ids])


def _score_once(predictor: Predictor, records: Records, rows: pl.DataFrame) -> pl.DataFrame:
    """`rows` holds all the readings of `records`, sorted by id, variable and time."""
    # A Kalman smoother leaves each reading out exactly, but a query cannot name one of several rows at one time.
    is_exact = isinstance(predictor, StateSpacePredictor) and not (
        (rows["order"] != 0).any() or len(records.steady_states)
    )
    fold = pl.int_range(pl.len()).over(_COURSE_KEYS) % (1 if is_exact else FOLD_COUNT)
    query_times = compute_query_times(records, rows, predictor.profile.scaler.median_interval)
    indexed = rows.with_row_index().with_columns(fold=fold, query_time=query_times)
    expected, score = np.full((2, len(rows)), np.nan)
    for (number,), part in indexed.partition_by("fold", as_dict=True).items():
        is_excluded = pl.col("is_set_aside") | ((pl.col("fold") == number) & (not is_exact))
        others = _set_readings_aside(records, indexed, is_excluded)
        times = part.select("id", "query_time").with_row_index()
        unique_times = times.drop("index").unique(maintain_order=True).with_row_index("query")
        query = times.join(unique_times, ["id", "query_time"], maintain_order="left")["query"].to_numpy()
        request = PredictionRequest(others, QueryTable(unique_times["id"], unique_times["query_time"], pl.DataFrame()))
        if is_exact and isinstance(predictor, StateSpacePredictor):
            distribution: PredictiveDistribution = smooth_state_space(predictor, request, is_leave_one_out=True)
        else:
            distribution = smooth_unclipped(predictor, request)
        cell = query, encode_names(part["variable"], predictor.profile.scaler.variable_names)
        expected[part["index"]] = clip_distribution(predictor.profile, request, distribution).point[cell]
        score[part["index"]] = _compute_scores(predictor, distribution, cell, part)
    return rows.with_columns(expected=pl.Series(expected).fill_nan(None), anomaly_score=pl.Series(score).fill_nan(None))


@np.errstate(all="ignore")
def _compute_scores(
    predictor: Predictor, distribution: PredictiveDistribution, cell: tuple[np.ndarray, np.ndarray], rows: pl.DataFrame
) -> np.ndarray:
    """Return the magnitude of each reading's normal score. For a censored reading, the smallest that it allows."""
    variables = predictor.profile.scaler.variables
    floor = np.array([variable.floor or -np.inf for variable in variables])[cell[1]]
    value, censored = rows["value"].to_numpy(), rows["censored"].to_numpy()
    is_floored = (value <= 0) & np.isfinite(floor)  # On a log scale, 0 means below the smallest reading.
    value, censored = np.where(is_floored, floor, value), np.where(is_floored, 1, censored)
    margin = 1e-9 * np.array([variable.high - variable.low for variable in variables])[cell[1]]
    median, inner, outer = (distribution.compute_quantile(special.ndtr(z_score))[cell] for z_score in (0, 4, 5))

    def compute_normal_scores(values: np.ndarray) -> np.ndarray:
        table = np.zeros(distribution.point.shape)
        table[cell] = values
        z_score = special.ndtri(distribution.compute_cdf(table)[cell])
        # The distribution function rounds to 1 in the upper tail.
        return np.where(values > outer, 5 + (values - outer) / (outer - inner), z_score)

    # The margin makes a reading on an atom of the distribution, such as 0 before the first dose, score 0.
    excess = np.where(censored == 1, 0, compute_normal_scores(value - margin))
    deficit = np.where(censored == -1, 0, -compute_normal_scores(value + margin))
    score = np.maximum(excess, deficit).clip(0, MAX_SCORE)
    return np.where((outer > median) | (score == 0), score, np.nan)  # A point mass gives no scale for a deviation.
