"""Starting values for the population fit, from a multi-start least-squares fit without random effects."""

import numpy as np

from jumpflow.estimation.design import select_subjects
from jumpflow.estimation.marginal_likelihood import MarginalLikelihood
from jumpflow.estimation.modes import solve_positive
from jumpflow.estimation.residuals import ADDITIVE, PROPORTIONAL, list_residual_parameters
from jumpflow.estimation.study import Study

MAX_SUBJECTS = 16
SCREENED_COUNT = 128
START_COUNT = 8
ITERATION_COUNT = 25
PULL_PRECISION = 0.05
NEAR_DISTANCE = 1.2  # In units of `Study.scales`.


def find_starting_values(
    problem: MarginalLikelihood, theta: np.ndarray, is_searched: np.ndarray, spread: float
) -> np.ndarray:
    """Return `theta` with other values for the parameters that are `is_searched`.

    Random starts, up to `spread` units away on the transformed scale, are screened, and the best are refined together
    with `theta` itself. If the best is far away, the search repeats around it.

    Absorption and elimination can swap rates without changing a curve. Of such equivalent optima,
    one near `theta` is chosen, and otherwise the one whose dosed states empty fastest.
    """
    elements = np.flatnonzero(is_searched)
    if not len(elements):
        return theta
    subjects = np.unique(problem.study.readings.subject)
    subjects = subjects[:: -(-len(subjects) // MAX_SUBJECTS)]
    means, scales = problem.mean_map[subjects] @ theta[: problem.mean_map.shape[2]], problem.study.scales[elements]
    rng, study = np.random.default_rng(0), _select_study(problem.study, subjects)
    criterion = _PooledCriterion(study)

    def search_around(center: np.ndarray, radii: tuple[float, float], count: int) -> tuple[np.ndarray, np.ndarray]:
        offsets = np.zeros((SCREENED_COUNT, means.shape[1]))
        shape = SCREENED_COUNT - 1, len(elements)
        offsets[1:, elements] = rng.uniform(-1, 1, shape) * rng.uniform(*radii, (shape[0], 1)) * spread * scales
        costs = criterion.compute_costs(
            criterion.compute_residuals(study.predict_draws((means + center)[:, None] + offsets).T)
        )
        offsets = offsets[[0, *(1 + np.argsort(costs[1:])[: count - 1])]]
        offsets, costs = _refine_starts(
            _select_study(problem.study, np.tile(subjects, count)), criterion, means + center, offsets, elements
        )
        return offsets + center, costs

    offsets, costs = search_around(np.zeros(means.shape[1]), (0.2, 1), START_COUNT)
    if np.abs((center := offsets[costs.argmin()])[elements] / scales).max() > spread / 2 > NEAR_DISTANCE * 2:
        offsets, costs = map(
            np.concatenate, zip((offsets, costs), search_around(center, (0.5, 1), 4 * START_COUNT), strict=True)
        )
    distances = np.abs(offsets[:, elements] / scales).max(1)
    amounts = _compute_dosed_amounts(study, means[:, None] + offsets)
    is_equivalent = costs <= costs.min() + 0.5
    is_near = is_equivalent & (distances < NEAR_DISTANCE)
    is_eligible = is_near if is_near.any() else is_equivalent & ~(amounts > 2 * amounts[is_equivalent].min())
    best = np.argmin(np.where(is_eligible, costs + 0.02 * distances, np.inf))
    return theta + np.pad(offsets[best, : len(is_searched)], (0, len(theta) - len(is_searched)))


def _compute_dosed_amounts(study: Study, vectors: np.ndarray) -> np.ndarray:
    """Return, by draw, the sum over the readings' times of the dosed states that no output reads."""
    structure = study.design.structure
    dosed = [structure.states[index] for index in np.unique(study.design.doses.state)]
    depots = set(dosed) - structure.find_dependencies(*structure.outputs)
    return study.simulator.simulate_states(vectors)[..., np.isin(structure.states, list(depots))].sum((0, 2))


def estimate_residual_parameters(
    problem: MarginalLikelihood, theta: np.ndarray, is_estimated: np.ndarray
) -> np.ndarray:
    """Return `theta` with the deviations that are `is_estimated` set from the errors of the typical predictions."""
    layout, readings, theta = problem.layout, problem.study.readings, theta.copy()
    prediction = problem.study.predict_draws((problem.mean_map @ theta[: problem.mean_map.shape[2]])[:, None])[:, 0]
    components = list_residual_parameters(layout.model.outputs)
    share = 0.6 if len(problem.random_elements) else 1
    for entry, (output, component) in zip(layout.find_entries("residual"), components, strict=True):
        is_known = (readings.output == output) & np.isfinite(prediction)
        if is_estimated[entry] and component in (ADDITIVE, PROPORTIONAL) and is_known.any():
            values = np.abs(readings.value[is_known])
            errors = np.abs(readings.value - prediction)[is_known]
            relative = np.clip(1.5 * share * np.median(errors / (values + layout.floors[output])), 1e-3, 0.5)
            absolute = (
                relative * max(np.quantile(values, 0.1), layout.floors[output])
                if (output, PROPORTIONAL) in components
                else share * np.sqrt(np.mean(errors**2))
            )
            theta[entry] = np.log(max(absolute, 1e-6 * layout.floors[output]) if component == ADDITIVE else relative)
    return theta


def _select_study(study: Study, subjects: np.ndarray) -> Study:
    return Study(
        study.design.select_subjects(subjects),
        select_subjects(study.readings, subjects)[0],
        study.network_scales,
        study.scales,
    )


class _PooledCriterion:
    """The profile likelihood of residuals on an arcsinh scale, which is logarithmic for large values."""

    def __init__(self, study: Study):
        readings = study.readings
        self.is_output = (readings.output[:, None] == np.unique(readings.output)).astype(float)
        typical = [np.quantile(np.abs(readings.value[column > 0]), 0.5) for column in self.is_output.T]
        self.scale = self.is_output @ (
            0.3 * np.array(typical) + 1e-3 * np.abs(readings.value) @ self.is_output / self.is_output.sum(0) + 1e-100
        )
        self.target = np.arcsinh(readings.value / self.scale)

    def compute_residuals(self, prediction: np.ndarray) -> np.ndarray:
        return np.arcsinh(prediction / self.scale) - self.target

    def compute_variances(self, residuals: np.ndarray) -> np.ndarray:
        return residuals**2 @ self.is_output / self.is_output.sum(0) + 1e-14

    def compute_costs(self, residuals: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.log(self.compute_variances(residuals)) @ self.is_output.sum(0) / 2, nan=np.inf)


def _refine_starts(
    study: Study, criterion: _PooledCriterion, means: np.ndarray, offsets: np.ndarray, elements: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run Levenberg-Marquardt from each start. `study` holds one copy of the subjects for each."""
    scales, count = study.scales[elements], len(offsets)

    def evaluate_offsets(offsets: np.ndarray) -> list[np.ndarray]:
        prediction, jacobian = study.compute_jacobian((offsets[:, None] + means).reshape(-1, means.shape[1]), elements)
        prediction = prediction.reshape(count, -1)
        jacobian = jacobian.reshape(count, -1, len(elements))
        residuals = criterion.compute_residuals(prediction)
        jacobian = np.nan_to_num(
            jacobian * scales / np.hypot(prediction, criterion.scale)[..., None], posinf=0, neginf=0
        )
        weighted = np.nan_to_num(jacobian / (criterion.compute_variances(residuals) @ criterion.is_output.T)[..., None])
        # A weak pull towards the initial values keeps poorly determined parameters finite.
        pull = PULL_PRECISION * offsets[:, elements] / scales
        cost = criterion.compute_costs(residuals) + (pull * offsets[:, elements] / scales).sum(1) / 2
        return [offsets, cost, np.vecmat(np.nan_to_num(residuals), weighted) + pull, weighted.mT @ jacobian]

    best, damping = evaluate_offsets(offsets), np.ones(count)
    for _ in range(ITERATION_COUNT):
        offsets, cost, gradient, hessian = best
        step = -solve_positive(hessian + (PULL_PRECISION + damping[:, None, None]) * np.eye(len(elements)), gradient)
        if (-np.vecdot(gradient, step) < 0.02).all():
            break
        moved = offsets.copy()
        moved[:, elements] += step * scales / np.maximum(np.abs(step).max(1, keepdims=True) / 2, 1)
        trial = evaluate_offsets(moved)
        is_better = trial[1] < cost
        for old, new in zip(best, trial, strict=True):
            old[is_better] = new[is_better]
        damping = np.where(is_better, damping / 4, damping * 8 + 1)
    return best[0], best[1] - PULL_PRECISION * ((best[0][:, elements] / scales) ** 2).sum(1) / 2
