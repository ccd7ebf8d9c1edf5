"""The search for doses: Gauss-Newton on simulated trajectories, for many series at once.

The simulator is fast, and the forecast is exact. So the search runs on the simulator, against *limits* that the
forecast corrects: the targets, narrowed by its interval and shifted by the simulator's error.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from jumpflow.errors import cite_parameter
from jumpflow.limits import check_limit
from jumpflow.prediction.forecast import predict_distribution
from jumpflow.prediction.plan_objective import InputObjective, OutputObjective
from jumpflow.prediction.predictor import (
    PLANNING_DRAW_COUNT,
    DoseSimulator,
    DoseVariables,
    PredictiveDistribution,
    Predictor,
)
from jumpflow.prediction.quadratic_program import solve_quadratic_programs
from jumpflow.prediction.request import PredictionRequest

INTERVAL_LEVEL = 0.95  # A target is met where the forecast's interval at this level lies within it.
MAX_CORRECTIONS, MAX_ITERATIONS, MAX_MATRIX_SIZE = 4, 12, 4_000_000
MAX_BLOCK_OUTPUTS = 200_000  # Of one call of the simulator, summed over the candidates.
MIN_REVISED_SERIES = 64
DIFFERENCE_STEP, DOSE_TOLERANCE, ROUNDING_TOLERANCE = 0.02, 2e-3, 1e-4  # As fractions of a dose's scale.
OUTPUT_TOLERANCE, MIN_OUTPUT_TOLERANCE = 0.025, 1e-3  # As a fraction of the interval's width, and where it has none.
MIN_FLOOR_FRACTION = 1e-3  # Of a log-scaled variable's floor: what a smaller value counts as.
TIE_BREAK_WEIGHT = 1e-6  # On changes to the recorded moves, relative to the objective's mean curvature.

DAMPING_WEIGHT = 0.1  # The default cost of a move, relative to the mean squared step response of its input.


class Correction(NamedTuple):
    """By series and output: the forecast minus the simulator's output, and its interval's extent below and above."""

    offset: np.ndarray
    below: np.ndarray
    above: np.ndarray


class PlanSolution(NamedTuple):
    """The doses by series and dose, as a table, and the request and forecast under them."""

    doses: np.ndarray
    plan: pl.DataFrame
    request: PredictionRequest
    distribution: PredictiveDistribution
    correction: Correction


class _RevisedDistribution(NamedTuple):
    """The `PredictiveDistribution` `base`, with `revision` in place of its `queries`."""

    base: PredictiveDistribution
    queries: np.ndarray
    revision: PredictiveDistribution

    @property
    def point(self) -> np.ndarray:
        return self._merge_values(self.base.point, self.revision.point)

    def compute_quantile(self, probability: float) -> np.ndarray:
        return self._merge_values(self.base.compute_quantile(probability), self.revision.compute_quantile(probability))

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        return self._merge_values(self.base.compute_cdf(values), self.revision.compute_cdf(values[self.queries]))

    def _merge_values(self, values: np.ndarray, revised: np.ndarray) -> np.ndarray:
        merged = values.copy()
        merged[self.queries] = revised
        return merged


class _Limits(NamedTuple):
    """On the simulator's outputs, by series and output. An error within `tolerance` is negligible."""

    low: np.ndarray
    high: np.ndarray
    tolerance: np.ndarray


def optimize_doses(
    predictor: Predictor,
    request: PredictionRequest,
    variables: DoseVariables,
    outputs: OutputObjective,
    inputs: InputObjective,
    start: np.ndarray | None = None,
    correction: Correction | None = None,
) -> PlanSolution:
    """Minimise the objective that docs/planning.md states, from the doses `start` or else the recorded ones.

    With an earlier solution's `correction`, one step is tried first. It is the result if its forecast confirms the
    correction and the linearisation.
    """
    scaler, series = predictor.profile.scaler, np.arange(len(request.records.ids))
    floor = np.array([scaler.variables[index].floor or 0 for index in outputs.variable])
    typical = np.array([each.impulse or each.rate or np.inf for each in scaler.interventions])[variables.kind]
    scale = np.where(variables.high > variables.low, np.minimum(variables.high - variables.low, 3 * typical), 1)
    value_count = len(request.time) * (len(scale) + 1) * PLANNING_DRAW_COUNT
    remedy = f"Shorten {cite_parameter('dose_at')}, raise {cite_parameter('step')}, or plan for fewer series at once."
    check_limit("simulated values", value_count, remedy)
    problem = _Problem(predictor.build_dose_simulator(request, variables), variables, outputs, inputs, floor, scale)
    if start is None:  # The logarithm of a concentration has no derivative without a dose.
        start = np.where((inputs.recorded == 0) & floor.any(), 0.3 * scale, inputs.recorded)
    doses = inputs.clip_doses(variables, series, start)

    def forecast_doses(doses: np.ndarray, simulated: np.ndarray, previous: PlanSolution | None = None) -> PlanSolution:
        plan = variables.build_plan(request.records, scaler.intervention_names, doses)
        distribution = _revise_forecast(predictor, planned := request.apply_plan(plan), doses, previous)
        return PlanSolution(
            doses.copy(), plan, planned, distribution, problem.compute_correction(distribution, simulated)
        )

    output_count = outputs.low[0].size
    if correction is not None and correction.offset.shape == (len(series), output_count):
        limits = problem.compute_limits(correction)
        step = problem.take_step(series, doses, None, limits, np.full((len(series), 1), np.inf))
        solution = forecast_doses(*step)
        if (
            np.isfinite(correction).all()
            and not problem.find_changed_limits(step[1], limits, solution.correction).any()
        ):
            return solution
    simulated = problem.simulate_outputs(series, doses)
    solution = forecast_doses(doses, simulated)
    chunk_size = max(MAX_MATRIX_SIZE // ((2 * output_count + 4 * len(scale)) * len(scale)), 1)
    for _ in range(MAX_CORRECTIONS):
        limits = problem.compute_limits(solution.correction)
        for chunk in np.split(series, range(chunk_size, len(series), chunk_size)):
            doses[chunk], simulated[chunk] = problem.minimize_cost(chunk, doses[chunk], simulated[chunk], limits)
        solution = forecast_doses(doses, simulated, solution)
        if not len(series := series[problem.find_changed_limits(simulated, limits, solution.correction)[series]]):
            break
    return solution


def _revise_forecast(
    predictor: Predictor, request: PredictionRequest, doses: np.ndarray, previous: PlanSolution | None
) -> PredictiveDistribution:
    """Return the forecast for `request`. Only the series whose `doses` differ from `previous` are predicted again."""
    if previous is None or (is_changed := (doses != previous.doses).any(1)).all():
        return predict_distribution(predictor, request)
    if not is_changed.any():
        return previous.distribution
    # A few series would run in a smaller batch than the rest, which costs a compilation.
    is_changed[np.flatnonzero(~is_changed)[: max(MIN_REVISED_SERIES - is_changed.sum(), 0)]] = True
    revision = predict_distribution(predictor, request.select_series(np.flatnonzero(is_changed)))
    return _RevisedDistribution(previous.distribution, np.flatnonzero(is_changed[request.series]), revision)


@dataclass(frozen=True)
class _Problem:
    """*Outputs* are point forecasts by query and term, flattened, and logarithms where a term has a `floor`.

    Attributes:
        scale: By dose, the unit of the search.
    """

    simulator: DoseSimulator
    variables: DoseVariables
    outputs: OutputObjective
    inputs: InputObjective
    floor: np.ndarray
    scale: np.ndarray

    def simulate_outputs(self, series: np.ndarray, doses: np.ndarray) -> np.ndarray:
        block_size, outputs = max(MAX_BLOCK_OUTPUTS // self.outputs.low[0].size, 1), []
        for start in range(0, len(series), block_size):
            rows = slice(start, start + block_size)
            values = self.simulator(series[rows], doses[rows])[..., self.outputs.variable]
            outputs.append(self._transform_values(values, MIN_FLOOR_FRACTION).mean(1))
        return np.concatenate(outputs).reshape(len(series), -1)

    @np.errstate(invalid="ignore")
    def compute_correction(self, distribution: PredictiveDistribution, simulated: np.ndarray) -> Correction:
        bounds = [distribution.compute_quantile((1 + sign * INTERVAL_LEVEL) / 2) for sign in (-1, 1)]
        values = np.stack([distribution.point, *bounds])[..., self.outputs.variable]
        point, lower, upper = self._transform_values(values, 1).reshape(3, *simulated.shape)
        offset = self._transform_values(values[0], MIN_FLOOR_FRACTION).reshape(simulated.shape) - simulated
        return Correction(offset, np.maximum(point - lower, 0), np.maximum(upper - point, 0))

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_limits(self, correction: Correction) -> _Limits:
        """Narrow each range by the forecast's interval, at most to one value, and shift it to the simulator."""
        offset, below, above = correction
        low, high = (
            self._transform_values(bound, MIN_FLOOR_FRACTION) for bound in (self.outputs.low, self.outputs.high)
        )
        low = np.where((self.outputs.low <= 0) & (self.floor > 0), -np.inf, low)
        low, high = (bound.reshape(offset.shape) - offset for bound in (low, high))
        fraction, width = np.fmin((high - low) / (below + above), 1), below + above
        return _Limits(
            low + fraction * below,
            high - fraction * above,
            OUTPUT_TOLERANCE * width + MIN_OUTPUT_TOLERANCE * (width == 0),
        )

    @np.errstate(invalid="ignore")
    def minimize_cost(
        self, series: np.ndarray, doses: np.ndarray, simulated: np.ndarray, limits: _Limits
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take steps within a trust region, until the outputs are as linearised. Return the doses and outputs."""
        radius, active = np.full((len(series), 1), np.inf), np.arange(len(series))
        for _ in range(MAX_ITERATIONS):
            rows, current, outputs = series[active], doses[active], simulated[active]
            active_limits = _Limits(*(part[rows] for part in limits))
            proposal, linearized = self.take_step(rows, current, outputs, active_limits, radius[active])
            step, new_outputs = (proposal - current) / self.scale, self.simulate_outputs(rows, proposal)
            is_linear = (np.abs(new_outputs - linearized) <= active_limits.tolerance).all(1)
            old_cost, new_cost = (
                self._compute_cost(rows, *point, active_limits)
                for point in ((current, outputs), (proposal, new_outputs))
            )
            is_accepted = is_linear | (new_cost <= old_cost + active_limits.tolerance**2 @ self._output_weight)
            doses[active[is_accepted]], simulated[active[is_accepted]] = proposal[is_accepted], new_outputs[is_accepted]
            distance = np.abs(step).max(1)
            is_converged = (distance < DOSE_TOLERANCE) | (is_linear & (distance < 0.99 * radius[active, 0]))
            radius[active, 0] = np.where(is_accepted, radius[active, 0] * (1 + is_linear), distance / 3)
            if not len(active := active[~is_converged]):
                break
        return doses, simulated

    @np.errstate(invalid="ignore")
    def take_step(
        self, series: np.ndarray, doses: np.ndarray, outputs: np.ndarray | None, limits: _Limits, radius: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the best doses within `radius`, and their outputs, if those were linear in the doses.

        The derivatives are finite differences, away from the nearer bound. `outputs` are those of `doses`, if known.
        """
        count, low, high = len(self.scale), self.variables.low, self.variables.high
        steps = np.where(doses > (low + high) / 2, -DIFFERENCE_STEP, DIFFERENCE_STEP)
        directions = np.eye(count + (outputs is None), count)
        candidates = doses[:, None] + (steps * self.scale * (high > low))[:, None] * directions
        shifted = self.simulate_outputs(np.repeat(series, len(directions)), candidates.reshape(-1, count))
        shifted = shifted.reshape(len(series), len(directions), -1)
        outputs = shifted[:, -1] if outputs is None else outputs
        jacobian = (shifted[:, :count] - outputs[:, None]).mT / steps[:, None]
        jacobian = np.where(np.isfinite(jacobian), jacobian, 0)
        step = self._solve_linearized(series, doses, outputs, jacobian, limits, radius)
        proposal = self._round_doses(series, doses + step * self.scale)
        return proposal, outputs + np.matvec(jacobian, (proposal - doses) / self.scale)

    @np.errstate(invalid="ignore")
    def find_changed_limits(self, outputs: np.ndarray, previous: _Limits, correction: Correction) -> np.ndarray:
        """Return, by series, whether `correction` moves a limit that binds, or did, by more than the tolerance."""
        current, is_changed = self.compute_limits(correction), np.zeros(outputs.shape, bool)
        for sign, old, new in ((-1, previous.low, current.low), (1, previous.high, current.high)):
            is_binding = np.maximum(sign * (outputs - old), sign * (outputs - new)) > -current.tolerance
            is_changed |= is_binding & (np.abs(new - old) > current.tolerance)
        return is_changed.any(1)

    @property
    def _output_weight(self) -> np.ndarray:
        return np.tile(self.outputs.weight, self.outputs.low.shape[1])

    @np.errstate(invalid="ignore", divide="ignore")
    def _transform_values(self, values: np.ndarray, floor_factor: float) -> np.ndarray:
        """The last axis is the term. On a log scale, values are first raised to `floor_factor` times the floor."""
        if not self.floor.any():
            return values
        return np.where(self.floor > 0, np.log(np.maximum(values, floor_factor * self.floor)), values)

    def _compute_cost(self, series: np.ndarray, doses: np.ndarray, outputs: np.ndarray, limits: _Limits) -> np.ndarray:
        inputs = self.inputs
        moves = doses @ inputs.difference.T - inputs.previous[series]
        cost = (outputs - np.clip(outputs, limits.low, limits.high)) ** 2 @ self._output_weight
        return cost + moves**2 @ inputs.move_cost + doses**2 @ inputs.input_cost

    def _solve_linearized(
        self,
        series: np.ndarray,
        doses: np.ndarray,
        outputs: np.ndarray,
        jacobian: np.ndarray,
        limits: _Limits,
        radius: np.ndarray,
    ) -> np.ndarray:
        """Return the best step, per `scale`, if the outputs were linear in the doses."""
        inputs, scale, difference = self.inputs, self.scale, self.inputs.difference
        moves = doses @ difference.T - inputs.previous[series]
        hessian = (difference.T * inputs.move_cost * scale**2) @ difference + np.diag(inputs.input_cost * scale**2)
        gradient = ((inputs.move_cost * moves) @ difference + inputs.input_cost * doses) * scale
        curvature = (self._output_weight @ jacobian**2 + hessian.diagonal()).mean(1, keepdims=True)
        curvature[curvature == 0] = 1
        step_response = jacobian @ (self.variables.kind[:, None] == self.variables.kind)
        damping = (
            DAMPING_WEIGHT * inputs.is_damped * (self._output_weight @ step_response**2) / self.outputs.low.shape[1]
        )
        # Both penalties are on the changes to the recorded moves.
        penalty = (difference.T * (TIE_BREAK_WEIGHT + damping / curvature)[:, None]) @ difference
        factor, is_limited = np.sqrt(self._output_weight / curvature), np.isfinite(inputs.move_limit)
        hard_rows = np.vstack([np.eye(len(scale)), difference[is_limited]])
        rows = np.hstack([factor[..., None] * jacobian, np.broadcast_to(hard_rows, (len(series), *hard_rows.shape))])
        bounds = [
            part
            for sign, limit, bound in ((1, limits.high, self.variables.high), (-1, limits.low, self.variables.low))
            for part in (
                sign * factor * (limit - outputs),
                np.minimum(sign * (bound - doses) / scale, radius),
                ((inputs.move_limit - sign * moves) / scale)[:, is_limited],
            )
        ]
        return solve_quadratic_programs(
            hessian / curvature[..., None] + penalty,
            gradient / curvature + np.matvec(penalty, (doses - inputs.recorded[series]) / scale),
            np.hstack([rows, -rows]),
            np.hstack(bounds),
            np.tile(np.arange(rows.shape[1]) < outputs.shape[1], 2),
        )

    def _round_doses(self, series: np.ndarray, doses: np.ndarray) -> np.ndarray:
        """An interior-point method only approaches a bound or a recorded dose. Return these exactly."""
        for exact in (self.variables.low, self.variables.high, self.inputs.recorded[series]):
            doses = np.where(np.abs(doses - exact) < ROUNDING_TOLERANCE * self.scale, exact, doses)
        return self.inputs.clip_doses(self.variables, series, doses)
