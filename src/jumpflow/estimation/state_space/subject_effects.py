"""The prior on a new series' offset and gain, where training had few series and held none out whole."""

__lazy_modules__ = ["scipy"]

from dataclasses import replace

import numpy as np
from scipy import special

from jumpflow.core.devices import map_in_threads
from jumpflow.core.parameters import stack_members, unstack_members
from jumpflow.data.splits import MIN_SUBJECTS_FOR_SUBJECT_FOLDS
from jumpflow.data.timeline import Timeline
from jumpflow.estimation.state_space.held_out_forecasts import build_history, filter_history
from jumpflow.estimation.state_space.noise_estimation import MIN_SERIES_FOR_EFFECTS
from jumpflow.models.state_space.model import GAIN, OFFSET, StateSpaceModel

MAX_ROWS_PER_SERIES = 2048
MAX_WIDENED_GAIN_SD = 0.5  # A wider normal prior would give real probability to a gain of the opposite sign.
MATCHED_QUANTILE = 0.95  # The upper bound of the default interval.


def adapt_to_new_series(
    ensemble: StateSpaceModel, timeline: Timeline, fold: np.ndarray, recenters: bool
) -> StateSpaceModel:
    """Return `ensemble` with the predictive distribution of a new series' offset and gain as their prior.

    Folds that are blocks of time leave every series in every member's training, so calibration cannot show how far a
    new one will differ. With folds of whole series it does, and `ensemble` is returned unchanged.

    Args:
        recenters: Whether to move the effects' mean into the plant. With few series, a fit leaves part of it in them.
    """
    series = np.unique(timeline.series[timeline.is_observed])
    if not (has_time_blocks(timeline, fold) and MIN_SERIES_FOR_EFFECTS <= len(series) < MIN_SUBJECTS_FOR_SUBJECT_FOLDS):
        return ensemble
    last_rows = timeline.starts[series] + np.minimum(timeline.lengths[series], MAX_ROWS_PER_SERIES) - 1
    history = build_history(timeline, last_rows)

    def estimate_effects(model: StateSpaceModel) -> np.ndarray:
        """Return the posterior means and variances, by series, offset or gain, and variable."""
        mean, covariance = filter_history(model, *history)
        moments = np.stack([mean, covariance.diagonal(0, 1, 2)])[..., model.find_subject_effects()]
        return moments.reshape(2, len(series), 2, -1)

    members = unstack_members(ensemble)
    mean, variance = np.stack(map_in_threads(estimate_effects, members), 1)
    if not np.isfinite(mean + variance).all():
        return ensemble
    if recenters:
        center = mean.mean(1, keepdims=True)
        ensemble = stack_members([_absorb_effects(model, *center.mean((0, 1))) for model in members])
        mean -= center
    offset_sd, gain_sd = np.sqrt((mean**2 + np.abs(variance)).mean((0, 1)))
    factor = _compute_prediction_factor(len(series))
    log_sd = np.array(ensemble.noise.log_sd)
    log_sd[:, OFFSET] = np.log(factor * offset_sd)
    log_sd[:, GAIN] = np.log(np.clip(MAX_WIDENED_GAIN_SD, gain_sd, factor * gain_sd))
    return replace(ensemble, noise=ensemble.noise._replace(log_sd=log_sd))


def _absorb_effects(model: StateSpaceModel, offset: np.ndarray, gain: np.ndarray) -> StateSpaceModel:
    """Return the model whose typical series is the one that has this `offset` and `gain` under `model`."""
    plant, factor = model.plant, 1 + gain[:, None]
    scaled = {name: factor * getattr(plant, name) for name in ("output_weight", "feedthrough", "readout_weight")}
    intercept = plant.intercept + offset + gain * plant.compute_center_response(model.scales)
    return replace(model, plant=plant._replace(intercept=intercept, **scaled))


def has_time_blocks(timeline: Timeline, fold: np.ndarray) -> bool:
    """Return whether `fold` divides some series, instead of assigning each one whole."""
    return bool((fold != fold[timeline.starts][timeline.series]).any())


def _compute_prediction_factor(series_count: int) -> float:
    """Return the width of Student's prediction interval over that of a normal with the maximum likelihood deviation.

    With two series it would be 6.6, which makes intervals useless, so those count as three.
    """
    count = max(series_count, 3)
    tail_ratio = special.stdtrit(count - 1, MATCHED_QUANTILE) / special.ndtri(MATCHED_QUANTILE)
    return float(tail_ratio * np.sqrt((count + 1) / (count - 1)))
