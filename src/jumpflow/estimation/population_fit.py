"""Fitting one set of equations to records by marginal likelihood."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from jumpflow.data.records import Records
from jumpflow.errors import TrainingError
from jumpflow.estimation.design import Design, Points, Readings, convert_readings, filter_rows
from jumpflow.estimation.initial_values import estimate_residual_parameters, find_starting_values
from jumpflow.estimation.marginal_likelihood import MarginalLikelihood
from jumpflow.estimation.modes import stabilize_matrix
from jumpflow.estimation.optimizer import COARSE_TOLERANCE, Optimum, compute_mode_tolerance, minimize_objective
from jumpflow.estimation.population import PopulationLayout
from jumpflow.estimation.simulator import Simulator
from jumpflow.estimation.study import Study
from jumpflow.models.mechanistic.binding import BoundModel, summarize_covariates
from jumpflow.models.mechanistic.equations import Equations
from jumpflow.models.mechanistic.expressions import MAX_NETWORK_INPUTS
from jumpflow.models.mechanistic.structure import HIDDEN_UNITS

FINE_TOLERANCE = 3e-3
MAX_ITERATIONS = 150
MAX_RESTARTS = 4
PRIOR_SUBJECT_COUNT = 5
SUBJECTS_PER_TOLERANCE = 100
MAX_TOLERANCE_PER_PARAMETER = 0.02
SEARCH_SPREAD, MIN_NETWORK_GAIN_NATS = 7.0, 2.0


@dataclass(frozen=True)
class PopulationFit:
    problem: MarginalLikelihood
    optimum: Optimum

    @property
    def layout(self) -> PopulationLayout:
        return self.problem.layout

    @property
    def theta(self) -> np.ndarray:
        return self.optimum.evaluation.theta

    @property
    def estimates(self) -> dict[str, float]:
        """The elements of `theta` by name."""
        return {entry.name: value for entry, value in zip(self.layout.entries, self.theta.tolist(), strict=True)}

    @cached_property
    def evidence_loss(self) -> float:
        """Laplace's approximation of the negative log evidence, by which models are compared.

        An element without a prior counts as one with a wide prior, so models must share those.
        """
        is_free, precision = self.layout.is_free, self.layout.prior[1]
        scale = np.where(precision > 0, precision, 0.1)[is_free] ** -0.5
        information = self.optimum.derivatives.information - np.diag(precision)
        relative = information[np.ix_(is_free, is_free)] * scale * scale[:, None]
        return (
            self.optimum.evaluation.objective + float(np.log1p(np.maximum(np.linalg.eigvalsh(relative), 0)).sum()) / 2
        )

    @np.errstate(all="ignore")
    def refine_optimum(self, tolerance: float, max_iterations: int = MAX_ITERATIONS) -> Self:
        """Continue to `tolerance`, for as long as restarts find better modes for some subjects."""
        optimum = self.optimum
        for restart in range(MAX_RESTARTS):
            start = self.problem.evaluate_theta(
                optimum.evaluation.theta,
                optimum.evaluation,
                compute_mode_tolerance(tolerance) / 1000,
                restart=True,
            )
            min_gain = tolerance / 2 if tolerance > COARSE_TOLERANCE else 0.05
            if start.objective > optimum.evaluation.objective - min_gain and (restart or optimum.remaining < tolerance):
                break
            optimum = minimize_objective(self.problem, start, tolerance, max_iterations)
        return replace(self, optimum=optimum)

    @classmethod
    @np.errstate(all="ignore")
    def from_start(cls, problem: MarginalLikelihood, theta: np.ndarray) -> Self:
        """Return a coarse fit of `problem`, starting from `theta`."""
        start = problem.evaluate_theta(theta, None, 1e-4)
        if not np.isfinite(start.objective):
            raise TrainingError("The equations have no finite solution on these records at the starting values.")
        return cls(problem, minimize_objective(problem, start, COARSE_TOLERANCE, MAX_ITERATIONS))

    def refit_records(self, records: Records) -> Self:
        """Return a coarse fit to other records, starting from this one."""
        problem = build_problem(self.layout, records, self.problem.study.network_scales)
        return self.from_start(replace(problem, earlier=self.problem.earlier), self.theta)

    @np.errstate(all="ignore")
    def estimate_covariance(self) -> np.ndarray:
        """Return the covariance of `theta`, from the expected information.

        The residual parameters' rows come from differences of the gradient instead, since the modes absorb part of
        the residual. The means get the sandwich estimate, which is robust to a wrong error model, shrunk towards the
        plain one where subjects are few.
        """
        problem = self.problem
        evaluation, derivatives, *_ = self.optimum
        observed = derivatives.information.copy()
        dispersion = self.layout.find_entries("sd", "occasion_sd", "correlation", "residual")
        for index in self.layout.find_entries("residual"):
            step = 0.3 / np.sqrt(derivatives.information[index, index] + 1)
            moved = problem.evaluate_theta(self.theta + step * np.eye(len(self.theta))[index], evaluation, 1e-9)
            if np.isfinite(moved.objective):
                column = (problem.differentiate_objective(moved).gradient - derivatives.gradient)[dispersion] / step
                observed[index, dispersion] = observed[dispersion, index] = column
        free = np.ix_(self.layout.is_free, self.layout.is_free)
        covariance = np.zeros_like(observed)
        is_definite = np.linalg.eigvalsh(observed[np.ix_(dispersion, dispersion)]).min() > 0
        covariance[free] = np.linalg.inv(
            stabilize_matrix(
                (observed if is_definite else derivatives.information)[free] + 1e-9 * np.diag(problem.metric)[free]
            )
        )
        means = self.layout.find_entries("typical", "covariate", "weight")
        scores = derivatives.scores
        block, count = np.ix_(means, means), len(np.unique(problem.study.readings.subject))
        if count > 1:
            centered = scores[scores.any(1)][:, means] - scores[:, means].sum(0) / count
            empirical = centered.T @ centered * count / (count - 1) + problem.prior_precision[block]
            sandwich = covariance[block] @ empirical @ covariance[block]
            covariance[block] += (sandwich - covariance[block]) * count / (count + max(PRIOR_SUBJECT_COUNT, len(means)))
        return covariance


def choose_coarse_tolerance(problem: MarginalLikelihood) -> float:
    """Return a tolerance on -2 log likelihood that is enough to compare models.

    With many subjects, the jumps of their modes exceed `COARSE_TOLERANCE`. The bound by the number of parameters keeps
    the optimiser's error at 2% of their sampling variance.
    """
    by_subjects = COARSE_TOLERANCE * problem.study.design.subject_count / SUBJECTS_PER_TOLERANCE
    return max(COARSE_TOLERANCE, min(by_subjects, MAX_TOLERANCE_PER_PARAMETER * int(problem.layout.is_free.sum())))


def choose_fine_tolerance(subject_count: int) -> float:
    """Return the tolerance on -2 log likelihood of a final fit."""
    return FINE_TOLERANCE * max(subject_count / 40, 1)


def bind_equations(
    equations: Equations, records: Records, intervention_names: list[str], median_interval: float
) -> PopulationLayout:
    """Match `equations` to the names in `records`, or raise an error that names the key at fault."""
    size = pl.col("value").abs()
    floors = (
        records.readings.group_by("variable").agg(floor=(size.filter(size > 0).min() / 2).fill_null(1)).sort("variable")
    )
    model = BoundModel(
        equations, floors["variable"].to_list(), intervention_names, *summarize_covariates(records.covariates)
    )
    return PopulationLayout(model, floors["floor"].to_list(), median_interval, [0.0] * len(model.structure.networks))


def build_problem(
    layout: PopulationLayout, records: Records, network_scales: np.ndarray | None = None
) -> MarginalLikelihood:
    design = Design.from_records(layout.model, records)
    network_count = len(layout.model.structure.networks)
    if network_scales is None:
        network_scales = np.ones((network_count, MAX_NETWORK_INPUTS, 2))
    readings = convert_readings(layout.model, replace(records, readings=records.expand_replicates()))
    readings = drop_uninformative_readings(layout, design, readings)
    return MarginalLikelihood(layout, Study(design, readings, network_scales, layout.get_vector_scales(design)))


def check_has_readings(problem: MarginalLikelihood) -> None:
    """Raise `TrainingError` if every reading was uninformative."""
    if not len(problem.study.readings.time):
        raise TrainingError("No reading follows a dose, so the model cannot be fitted.")


def drop_uninformative_readings(layout: PopulationLayout, design: Design, readings: Readings) -> Readings:
    """Drop readings of a concentration from before the first dose, unless the error model has a normal additive part.

    Their prediction is exactly 0 whatever the parameters, and a relative error is undefined there.
    """
    first_dose, structure = np.full(design.subject_count, np.inf), design.structure
    for table in (design.doses, design.steady_states):
        np.minimum.at(first_dose, table.subject, table.time)
    is_bolus = design.doses.time == first_dose[design.doses.subject]
    first_order = np.full(design.subject_count, np.iinfo(np.int32).max)
    np.minimum.at(first_order, design.doses.subject[is_bolus], design.doses.order[is_bolus])
    is_relative = np.array([output.error not in ("additive", "combined") for output in layout.model.outputs])
    is_zero = np.array([structure.is_zero_without_doses(output) for output in structure.outputs])
    is_simultaneous = (readings.time == first_dose[readings.subject]) & (
        readings.order <= first_order[readings.subject]
    )
    is_before = (readings.time < first_dose[readings.subject]) | is_simultaneous
    return filter_rows(readings, ~(is_before & (is_relative & is_zero)[readings.output]))


@np.errstate(all="ignore")
def fit_population(
    layout: PopulationLayout,
    records: Records,
    known: dict[str, float],
    search_spread: float,
    max_iterations: int,
) -> PopulationFit:
    """Fit the model coarsely, with its networks first off and then on where the evidence supports them.

    Args:
        known: Starting values by entry name, from a related fit.
        search_spread: How far from their starting values, on the transformed scale, typical values are searched for.

    Raises:
        TrainingError: If the equations have no finite solution at any starting value.
    """
    problem = build_problem(layout, records)
    check_has_readings(problem)
    theta = np.array(
        [entry.initial if entry.is_fixed else known.get(entry.name, entry.initial) for entry in layout.entries]
    )
    is_new = np.array([entry.name not in known for entry in layout.entries]) & layout.is_free
    is_searched = layout.is_free[layout.find_entries("typical")] & (search_spread > 0)
    start = estimate_residual_parameters(
        problem, find_starting_values(problem, theta, is_searched, search_spread), is_new
    )
    evaluation = problem.evaluate_theta(start, None, 1e-4)
    if not np.isfinite(evaluation.objective):
        raise TrainingError(
            "The equations have no finite solution at any starting value. Check them for a division by 0, the "
            "logarithm of a negative number, or a steady state that does not exist."
        )
    tolerance = choose_coarse_tolerance(problem)
    fit = PopulationFit(problem, minimize_objective(problem, evaluation, tolerance, max_iterations))
    fit = fit.refine_optimum(tolerance, max_iterations) if layout.model.structure.modifiers else fit
    return _fit_networks(fit, records, max_iterations) if layout.model.structure.networks else fit


def _fit_networks(base: PopulationFit, records: Records, max_iterations: int) -> PopulationFit:
    """Choose the prior deviation of each network's output by the evidence, in the manner of MacKay (1992)."""
    structure, theta = base.layout.model.structure, base.theta
    network_scales = _measure_network_inputs(base)
    layout = replace(base.layout, network_sds=[1.0] * len(structure.networks))
    outputs = [
        [
            index
            for index, entry in enumerate(layout.entries)
            if entry.kind == "weight" and entry.position - weights.start in range(HIDDEN_UNITS)
        ]
        for weights in structure.network_slices
    ]
    problem = build_problem(layout, records, network_scales)
    information = problem.differentiate_objective(
        problem.evaluate_theta(theta, base.optimum.evaluation, 1e-6)
    ).information
    # A term's units are unknown, so its first prior is a multiple of the smallest effect that the data can detect.
    sds = [10 / np.sqrt(max(information[indices, indices].mean() - 1, 1e-12)) for indices in outputs]
    best = current = base
    for _ in range(5):
        problem = build_problem(replace(layout, network_sds=sds), records, network_scales)
        start = problem.evaluate_theta(current.theta, current.optimum.evaluation, 1e-6)
        current = PopulationFit(problem, minimize_objective(problem, start, COARSE_TOLERANCE, max_iterations))
        if current.evidence_loss < min(best.evidence_loss, base.evidence_loss - MIN_NETWORK_GAIN_NATS):
            best = current
        variances = np.linalg.pinv(current.optimum.derivatives.information, hermitian=True).diagonal()
        determined = [
            max(HIDDEN_UNITS - variances[indices].sum() / sd**2, 0.1) for indices, sd in zip(outputs, sds, strict=True)
        ]
        updated = [
            float(np.sqrt((current.theta[indices] ** 2).sum() / count + 1e-6 * sd**2))
            for indices, count, sd in zip(outputs, determined, sds, strict=True)
        ]
        if np.allclose(np.log(updated), np.log(sds), atol=0.3) or (best is base and np.less(updated, sds).all()):
            break
        sds = updated
    return best


def _measure_network_inputs(fit: PopulationFit) -> np.ndarray:
    """Return the median and a robust deviation of each network's inputs, over the readings' times."""
    study, vectors = fit.problem.study, fit.problem.get_vectors(fit.optimum.evaluation)
    structure, scales = study.design.structure, study.network_scales.copy()
    design = replace(
        study.design,
        structure=replace(
            structure, outputs=tuple(part for network in structure.networks for part in network.arguments)
        ),
    )
    values = iter(Simulator(design, Points(*study.readings[:3]), scales).simulate_draws(vectors[:, None])[:, 0].T)
    for index, network in enumerate(structure.networks):
        for column in range(len(network.arguments)):
            low, median, high = np.quantile(inputs := next(values), [0.16, 0.5, 0.84])
            scales[index, column] = median, max((high - low) / 2, 0.3 * inputs.std()) or 1
    return scales
