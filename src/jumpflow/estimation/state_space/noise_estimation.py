"""The noise model of a fixed plant, by maximum likelihood."""

from dataclasses import replace

import numpy as np

from jumpflow.core.devices import map_in_threads
from jumpflow.estimation.state_space.parameter_vector import flatten_tuple, unflatten_tuple
from jumpflow.estimation.state_space.prediction_errors import run_filter
from jumpflow.estimation.state_space.rows import Rows
from jumpflow.models.state_space.model import DISTURBANCE_COUNT, GAIN, OFFSET, NoiseModel, StateSpaceModel

MAX_ROWS = 3072
MIN_SERIES_FOR_EFFECTS = 2  # Without effects, a network would learn the differences between runs as dynamics.
MIN_SERIES_FOR_INITIAL_STATE = 3
OFF = -12.0
PRIOR_PRECISION, DIFFERENCE_STEP = 0.1, 1e-4


def initialize_noise(sd: np.ndarray, series_count: int, series_length: float) -> NoiseModel:
    """Share the residual deviation `sd` between the components. One series does not identify subject-level effects."""
    log_sd, has_effects = np.log(sd), series_count >= MIN_SERIES_FOR_EFFECTS
    effects = [np.minimum(log_sd + 1, -0.3), np.full(len(sd), -1.8)] if has_effects else [np.full(len(sd), OFF)] * 2
    time_constants = np.log([[5], [max(series_length / 5, 15)]]) + 0 * sd
    return NoiseModel(
        log_sd - 1,
        np.stack([log_sd - 1, log_sd - 1, *effects]),
        time_constants,
        np.array(min(log_sd.min(), 0) - 2),
        np.array(0.0),
    )


def estimate_noise(model: StateSpaceModel, rows: Rows, series_count: int, iteration_count: int) -> StateSpaceModel:
    """Take Fisher scoring steps, with a weak pull towards the present values."""
    has_effects = series_count >= MIN_SERIES_FOR_EFFECTS
    rows = rows.select_rows(slice(2 * MAX_ROWS if has_effects else MAX_ROWS))
    start = flatten_tuple(model.noise)
    is_free = NoiseModel(*(np.ones(np.shape(leaf), bool) for leaf in model.noise))._replace(
        log_initial_sd=np.array(series_count >= MIN_SERIES_FOR_INITIAL_STATE)
    )
    is_free.log_sd[OFFSET:] = has_effects
    free = np.flatnonzero(flatten_tuple(is_free))
    low = flatten_tuple(
        NoiseModel(*(np.full(np.shape(leaf), OFF) for leaf in model.noise))._replace(
            log_time_constant=0 * model.noise.log_time_constant + 1,
            log_initial_sd=np.array(-1.5 - np.log(series_count)),
        )
    )

    def evaluate_vector(vector: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        gains, scores, _ = run_filter(replace(model, noise=unflatten_tuple(model.noise, vector)), rows)
        scores, log_sd = scores[rows.seen], gains.log_sd[rows.seen]
        loss = scores @ scores / 2 + log_sd.sum() + PRIOR_PRECISION * ((vector - start) ** 2).sum() / 2
        return float(np.nan_to_num(loss, nan=np.inf)), scores, log_sd

    vector = start
    loss, scores, log_sd = evaluate_vector(vector)
    for _ in range(iteration_count if np.isfinite(loss) else 0):
        moved = map_in_threads(evaluate_vector, vector + DIFFERENCE_STEP * np.eye(len(vector))[free])
        gradient = (np.array([part[0] for part in moved]) - loss) / DIFFERENCE_STEP
        sd_slopes = (np.array([part[2] for part in moved]) - log_sd) / DIFFERENCE_STEP
        mean_slopes = (np.array([part[1] for part in moved]) - scores) / DIFFERENCE_STEP + scores * sd_slopes
        information = mean_slopes @ mean_slopes.T + 2 * sd_slopes @ sd_slopes.T
        previous_loss = loss
        for damping in PRIOR_PRECISION * 4.0 ** np.arange(10):
            step = -np.linalg.solve(information + damping * np.eye(len(free)), gradient)
            if not np.abs(step).max() <= 2:
                continue
            trial = vector.copy()
            trial[free] = np.maximum(trial[free] + step, low[free])
            if (result := evaluate_vector(trial))[0] < loss:
                vector = trial
                loss, scores, log_sd = result
                break
        if previous_loss - loss < 0.5 + len(scores) / 3000:
            break
    return replace(model, noise=unflatten_tuple(model.noise, vector))


def scale_noise(noise: NoiseModel, factor: np.ndarray) -> NoiseModel:
    """Multiply each variable's white noise and disturbances by `factor`."""
    change = np.log(factor)
    log_sd = noise.log_sd + change * (np.arange(len(noise.log_sd)) < DISTURBANCE_COUNT)[:, None]
    return noise._replace(
        log_white_sd=noise.log_white_sd + change, log_sd=log_sd, log_process_sd=noise.log_process_sd + change.mean()
    )


def build_rollout_noise(sd: np.ndarray, horizon: float, series_count: int) -> NoiseModel:
    """Return the noise under which prediction errors are about those of forecasts `horizon` ahead.

    It is white noise of deviation `sd`, and a random walk that the filter follows with a memory of `horizon` readings.
    """
    noise, time_constant = initialize_noise(sd, series_count, 1), 20 * horizon
    log_sd = np.array(noise.log_sd)
    log_sd[:DISTURBANCE_COUNT] = np.log(sd) + np.array([[OFF], [np.log(time_constant / 2) / 2 - np.log(horizon)]])
    log_sd[OFFSET] = np.where(series_count >= MIN_SERIES_FOR_EFFECTS, -1, OFF)
    return noise._replace(
        log_white_sd=np.log(sd),
        log_sd=log_sd,
        log_time_constant=0 * noise.log_time_constant + np.log(time_constant),
        log_process_sd=np.array(2 * OFF),
        log_initial_sd=np.array(-2.0 * (series_count >= MIN_SERIES_FOR_INITIAL_STATE)),
    )


def restart_noise(model: StateSpaceModel, rows: Rows, series_count: int, iteration_count: int) -> StateSpaceModel:
    """Estimate the noise afresh, since a component that a poorer plant drove to 0 cannot recover."""
    gains, scores, _ = run_filter(model, rows)
    sd = np.sqrt(((scores * np.exp(gains.log_sd)) ** 2).sum(0) / (rows.seen.sum(0) + 1e-9)) + 1e-6
    return estimate_noise(
        replace(model, noise=initialize_noise(1.5 * sd, series_count, rows.piece_length)),
        rows,
        series_count,
        iteration_count,
    )


def disable_subject_gain(noise: NoiseModel) -> NoiseModel:
    log_sd = np.array(noise.log_sd)
    log_sd[GAIN] = OFF
    return noise._replace(log_sd=log_sd)


def restrain_noise(noise: NoiseModel) -> NoiseModel:
    """Return noise under which readings hardly move the plant's state or gain. Leading axes are allowed."""
    log_sd = np.array(noise.log_sd)
    log_sd[..., GAIN, :] -= 3
    return noise._replace(
        log_sd=log_sd, log_process_sd=noise.log_process_sd - 3, log_initial_sd=np.minimum(noise.log_initial_sd, -5)
    )
