"""The linear model: sections are added one at a time, for as long as the data support them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jumpflow.estimation.state_space.least_squares import LeastSquaresProblem, PlantFit
from jumpflow.estimation.state_space.noise_estimation import (
    MIN_SERIES_FOR_EFFECTS,
    MIN_SERIES_FOR_INITIAL_STATE,
    build_rollout_noise,
    disable_subject_gain,
    estimate_noise,
    initialize_noise,
    restart_noise,
)
from jumpflow.estimation.state_space.prediction_errors import compute_scores, run_filter, simulate_sections
from jumpflow.estimation.state_space.rows import Rows
from jumpflow.models.spec import Spec
from jumpflow.models.state_space.model import StateSpaceModel
from jumpflow.models.state_space.plant import Plant, PlantScales

SECTION_CAPACITIES = (4, 6)
FREQUENCY_COUNT = 14
DAMPING_RATIOS = (0.1, 0.4, 1.0, 2.0)
MIN_SECTION_GAIN = 0.005
MIN_FEEDTHROUGH_GAIN = 0.02  # Improving the approximation of a dead time gains up to 0.01.
LARGE_GAIN, MIN_GAIN_FOR_NETWORK, COST_PER_PARAMETER = 0.15, 0.015, 1.5  # In nats.
MAX_FIXED_GAIN_OPTIMISM = 0.3  # In nats per reading.
MIN_ALTERNATION_GAIN = 2.0  # In nats, over all the readings.
MIN_LOSS_DECREASE = 0.002
MAX_ITERATIONS = 20
UNUSED_SCALE = 1e-9


class LinearFit(NamedTuple):
    """The sections after the first `section_count` are unused. They stay in the arrays, so that little is compiled.

    Attributes:
        extended: A model with one more section, if that narrowly failed. A nonlinearity can mask a real one.
    """

    model: StateSpaceModel
    section_count: int
    extended: StateSpaceModel | None


def fit_linear_model(
    problem: LeastSquaresProblem, spec: Spec, series_count: int, max_order: int | None, max_alternations: int
) -> LinearFit:
    """Add sections for as long as each lowers the loss by more than its parameters cost."""
    rows = problem.rows
    max_sections = max(max_order // 2, 1) if max_order else SECTION_CAPACITIES[-1]
    model = build_empty_model(rows, spec, min(SECTION_CAPACITIES[0], max_sections), series_count)
    piece_length = rows.piece_length
    frequencies = np.geomspace(min(3 / max(piece_length, 1), 0.1), 2.5, FREQUENCY_COUNT)
    grid = np.log(np.stack(np.meshgrid(frequencies, DAMPING_RATIOS)).reshape(2, -1))
    if count := spec.clock_feature_count:  # Otherwise the first section would try to explain the daily rhythm.
        for weights, seen, values in zip(model.plant.feedthrough, rows.seen.T, rows.reading.T, strict=True):
            features = rows.covariates[seen, -count:]
            weights[-count:] = np.linalg.solve(features.T @ features + np.eye(count), values[seen] @ features)
    if problem.horizon:
        model = replace(model, noise=build_rollout_noise(np.ones(len(spec.variables)), problem.horizon, series_count))

    def refine_model(model: StateSpaceModel, count: int, estimates_noise: bool) -> PlantFit:
        model = measure_states(model, rows, count)
        if estimates_noise and not problem.horizon:
            model = restart_noise(model, rows, series_count, 5)
        return problem.minimize_errors(
            problem.rescale_noise(model),
            build_prior(model, spec, count, series_count),
            MAX_ITERATIONS,
            MIN_LOSS_DECREASE,
        )

    def add_section(model: StateSpaceModel, count: int) -> PlantFit:
        model = _add_section(problem, model, count - 1, grid, count == 1)
        prior = build_prior(model, spec, count, series_count)
        fit = problem.minimize_errors(model, prior, MAX_ITERATIONS, MIN_LOSS_DECREASE)
        if series_count < MIN_SERIES_FOR_EFFECTS or not _exploits_fixed_gains(problem, fit):
            return fit
        start = replace(model, noise=disable_subject_gain(model.noise))
        plant = problem.minimize_errors(start, prior, MAX_ITERATIONS, MIN_LOSS_DECREASE).model.plant
        refits = map(problem.evaluate_model, (fit.model, replace(model, plant=plant)))
        return min(refits, key=lambda refit: refit.training_loss)

    def alternate_with_noise(fit: PlantFit, count: int) -> PlantFit:
        """Under feedback the plant and its noise are nearly collinear, and stopping early understates the gain."""
        for _ in range(0 if problem.horizon else max_alternations):
            previous = fit
            fit = refine_model(estimate_noise(fit.model, rows, series_count, 4), count, False)
            if (previous.training_loss - fit.training_loss) * fit.effective_count < MIN_ALTERNATION_GAIN:
                break
        return fit

    first = add_section(model, 1)
    if series_count >= MIN_SERIES_FOR_EFFECTS and model.scales.input_center.any():
        # The series may start at the mean rates, from rest, or each in its own state.
        from_rest = replace(model, scales=model.scales._replace(initial_rate=0 * model.scales.input_center))
        first = min(first, add_section(from_rest, 1), key=lambda fit: fit.training_loss)
        if problem.horizon and series_count >= MIN_SERIES_FOR_INITIAL_STATE:  # Other noise already allows any state.
            scales = model.scales._replace(initial_rate=first.model.scales.initial_rate)
            trial = add_section(
                StateSpaceModel(model.plant, model.noise._replace(log_initial_sd=np.array(0.0)), scales), 1
            )
            if trial.training_loss < first.training_loss - MAX_FIXED_GAIN_OPTIMISM:
                first = trial
    best, count, gain = refine_model(first.model, 1, True), 1, 0.0
    best = alternate_with_noise(best, 1)
    while count < max_sections:
        model = best.model
        if count == model.order // 2:
            if gain < LARGE_GAIN:
                break
            model = resize_model(model, spec, count, max_sections, 0)
        fit = add_section(model, count + 1)
        previous = replace(model, noise=fit.model.noise)
        gain = problem.evaluate_model(previous).training_loss - fit.training_loss
        added_count = 2 * (len(spec.interventions) + len(spec.variables))
        if not gain > _compute_min_gain(fit, added_count, MIN_SECTION_GAIN):
            if gain > MIN_GAIN_FOR_NETWORK and fit.effective_count > 10 * added_count:
                return LinearFit(
                    best.model,
                    count,
                    resize_model(measure_states(fit.model, rows, count + 1), spec, count + 1, count + 1, 0),
                )
            break
        count += 1
        best = refine_model(fit.model, count, gain > LARGE_GAIN)
    best = alternate_with_noise(best, count) if count > 1 else best
    return LinearFit(measure_states(best.model, rows, count), count, None)


def remove_feedthrough(problem: LeastSquaresProblem, linear: LinearFit, prior_sd: Plant) -> LinearFit | None:
    """Return `linear` refitted without the rates' direct effect on the outputs, or `None` if the data need it.

    Where rates change only at readings, such an effect and a fast section can cancel each other by the next reading.
    The pair is then unidentified, and gives a false spike between readings.
    """
    model, plant = linear.model, linear.model.plant
    if not (parameter_count := np.count_nonzero(plant.feedthrough[:, : plant.input_weight.shape[1]])):
        return None
    start = replace(model, plant=clear_rate_feedthrough(plant))
    fit = problem.minimize_errors(start, clear_rate_feedthrough(prior_sd), MAX_ITERATIONS, MIN_LOSS_DECREASE)
    loss_increase = fit.training_loss - problem.evaluate_model(replace(model, noise=fit.model.noise)).training_loss
    if not loss_increase <= _compute_min_gain(fit, parameter_count, MIN_FEEDTHROUGH_GAIN):
        return None
    refitted = measure_states(replace(model, plant=fit.model.plant), problem.rows, linear.section_count)
    return linear._replace(model=refitted)


def clear_rate_feedthrough(plant: Plant) -> Plant:
    is_covariate = np.arange(plant.feedthrough.shape[1]) >= plant.input_weight.shape[1]
    return plant._replace(feedthrough=plant.feedthrough * is_covariate)


def _compute_min_gain(fit: PlantFit, parameter_count: int, floor: float) -> float:
    """Return the decrease in the loss per reading that justifies `parameter_count` parameters."""
    return max(COST_PER_PARAMETER * parameter_count / (fit.effective_count + 2), floor)


def _exploits_fixed_gains(problem: LeastSquaresProblem, fit: PlantFit) -> bool:
    """Return whether the loss of `fit` is much lower than under its own Kalman gains.

    A subject's gain multiplies the response. So under fixed Kalman gains, a plant with an excessive response follows
    the readings faster, and a fit from a poor start can converge to one.
    """
    return problem.evaluate_model(fit.model).training_loss > fit.training_loss + MAX_FIXED_GAIN_OPTIMISM


def build_empty_model(rows: Rows, spec: Spec, section_count: int, series_count: int) -> StateSpaceModel:
    """Return a model whose sections are all unused."""
    noise = initialize_noise(np.ones(len(spec.variables)), series_count, rows.piece_length)
    return StateSpaceModel(
        StateSpaceModel.build(spec, 2 * section_count, 0).plant, noise, _measure_inputs(rows, 2 * section_count)
    )


def resize_model(
    model: StateSpaceModel, spec: Spec, kept_count: int, section_count: int, width: int
) -> StateSpaceModel:
    """Return a model's first `kept_count` sections in arrays of other sizes."""
    resized, old = StateSpaceModel.build(spec, 2 * section_count, width), model.plant
    source, target = (
        np.append(np.arange(kept_count), offset + np.arange(kept_count)) for offset in (model.order // 2, section_count)
    )
    plant = resized.plant._replace(feedthrough=old.feedthrough, intercept=old.intercept)
    state_scale = np.full(resized.order, UNUSED_SCALE)
    for new, values in ((plant.log_frequency, old.log_frequency), (plant.log_damping, old.log_damping)):
        np.put(new, range(kept_count), values[:kept_count])
    for new, values in (
        (plant.input_weight, old.input_weight),
        (plant.output_weight.T, old.output_weight.T),
        (plant.initial_state, old.initial_state),
        (state_scale, model.scales.state_scale),
    ):
        new[target] = values[source]
    if old.hidden_bias.size:
        plant.feedback_weight[target] = old.feedback_weight[source]
        plant.hidden_weight[:, target] = old.hidden_weight[:, source]
        plant.hidden_weight[:, resized.order :] = old.hidden_weight[:, model.order :]
        plant = plant._replace(hidden_bias=old.hidden_bias, readout_weight=old.readout_weight)
    return StateSpaceModel(plant, model.noise, model.scales._replace(state_scale=state_scale))


def build_prior(model: StateSpaceModel, spec: Spec, section_count: int, series_count: int) -> Plant:
    """Return the prior deviations of the linear parameters of the first `section_count` sections."""
    sd = Plant(*map(np.zeros_like, model.plant))
    is_used = np.arange(model.order // 2) < section_count
    state_sd, input_count = 20.0 * np.tile(is_used, 2), sd.input_weight.shape[1]
    column = np.arange(sd.feedthrough.shape[1])
    is_covariate = (column >= input_count) & (column < len(column) - spec.clock_feature_count)
    return sd._replace(
        log_frequency=10.0 * is_used,
        log_damping=1.0 * is_used,
        input_weight=sd.input_weight + state_sd[:, None],
        output_weight=sd.output_weight + state_sd / 10,
        feedthrough=sd.feedthrough + np.where(is_covariate, 0.15, 1),
        intercept=sd.intercept + 100,
        # Under rates, a free initial state could explain the response to them, and leave the gain unidentified.
        initial_state=state_sd
        / 4
        * (series_count >= MIN_SERIES_FOR_INITIAL_STATE and not model.scales.input_center.any()),
    )


def _measure_inputs(rows: Rows, order: int) -> PlantScales:
    duration = rows.elapsed.sum() + 1e-9
    center = rows.elapsed @ rows.rate / duration
    variance = (rows.elapsed @ (rows.rate - center) ** 2 + (rows.impulse**2).sum(0) / 10) / duration
    return PlantScales(
        center,
        np.where(variance > 1e-10 * center**2, np.sqrt(variance), np.abs(center) + 1),
        np.full(order, UNUSED_SCALE),
        center,
    )


def _add_section(
    problem: LeastSquaresProblem,
    model: StateSpaceModel,
    index: int,
    grid: np.ndarray,
    is_first: bool,
) -> StateSpaceModel:
    """Start the section at the point of `grid` whose responses best explain one variable's remaining error."""
    rows, plant = problem.rows, Plant(*map(np.array, model.plant))
    rate, impulse = (
        values / model.scales.input_scale for values in (rows.rate - model.scales.initial_rate, rows.impulse)
    )
    responses = simulate_sections(grid[0], grid[1], rows, rate, impulse) if rate.size else None
    gains = problem.compute_gains(model)[0]
    open_loop = gains._replace(gain=0 * gains.gain, whitening=np.eye(rows.seen.shape[1]) * rows.seen[:, None])
    residuals, piece = compute_scores(model, rows, open_loop)[0], rows.is_start.cumsum()
    candidates = [(0.0, grid.shape[1] // 2 + FREQUENCY_COUNT // 2, 0, np.zeros(2 * plant.input_weight.shape[1]))]
    for variable, seen in enumerate(rows.seen.T if responses is not None else []):
        assert responses is not None
        columns = np.concatenate(
            [
                responses[seen].reshape(seen.sum(), -1, grid.shape[1]),
                residuals[seen, variable, None, None] + np.zeros(grid.shape[1]),
            ],
            1,
        )
        # Partial differences within each series discount offsets and drifts, as the filter does.
        is_continued = np.diff(piece[seen]) == 0
        columns = (columns[1:] - (0.5 if is_first and problem.horizon else 0.9) * columns[:-1])[is_continued].transpose(
            2, 0, 1
        )
        if columns.shape[1] > columns.shape[2]:
            columns = columns - columns.mean(1, keepdims=True)
            products = columns.mT @ columns
            gram = products[:, :-1, :-1] * (1 + 1e-3 * np.eye(products.shape[1] - 1)) + 1e-9 * np.eye(
                products.shape[1] - 1
            )
            weights = np.linalg.solve(gram, products[:, :-1, -1:])[..., 0]
            explained = np.vecdot(weights, products[:, -1, :-1]) / (products[:, -1, -1] + 1e-30)
            candidates.append((explained.max(), explained.argmax(), variable, weights[explained.argmax()]))
    _, point, variable, weights = max(candidates, key=lambda candidate: candidate[0])
    states, state_scale = [index, index + model.order // 2], np.array(model.scales.state_scale)
    size = (
        1.0 if responses is None else float((responses[..., point].reshape(len(responses), -1) @ weights).std()) or 1.0
    )
    plant.log_frequency[index], plant.log_damping[index] = grid[:, point]
    plant.input_weight[states] = weights.reshape(2, -1) / size
    plant.output_weight[variable, index] = size
    state_scale[states] = 1
    weak = plant._replace(
        output_weight=plant.output_weight * np.where(np.isin(np.arange(model.order), states), 0.03, 1)
    )
    starts = [
        replace(model, plant=start, scales=model.scales._replace(state_scale=state_scale)) for start in (plant, weak)
    ]
    return min(starts, key=lambda start: problem.evaluate_model(start).training_loss)


def measure_states(model: StateSpaceModel, rows: Rows, section_count: int) -> StateSpaceModel:
    states = run_filter(model, rows)[2][rows.seen.any(1), : model.order]
    scale = np.sqrt(np.nan_to_num(states**2).mean(0)).reshape(2, -1)
    scale = np.where(
        np.arange(model.order // 2) < section_count, np.maximum(scale, 0.02 * scale.max(0)) + 1e-6, UNUSED_SCALE
    )
    return replace(model, scales=model.scales._replace(state_scale=scale.ravel()))
