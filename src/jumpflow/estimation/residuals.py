"""The likelihood of readings given predictions: error models, censoring and autocorrelation."""

__lazy_modules__ = ["scipy"]

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from jumpflow.data.ragged_arrays import find_group_starts
from jumpflow.estimation.design import Readings
from jumpflow.models.mechanistic.equations import Output

ADDITIVE, PROPORTIONAL, CORRELATION_TIME, CORRELATED_FRACTION = range(4)
RESIDUAL_NAMES = ("additive_sd", "proportional_sd", "correlation_time", "correlated_fraction")
_COMPONENTS = {
    "additive": (ADDITIVE,),
    "proportional": (PROPORTIONAL,),
    "combined": (ADDITIVE, PROPORTIONAL),
    "lognormal": (PROPORTIONAL,),
    "shifted-lognormal": (ADDITIVE, PROPORTIONAL),
}


def list_residual_parameters(outputs: list[Output]) -> list[tuple[int, int]]:
    """Return the output and the component of each residual parameter."""
    return [
        (index, component)
        for index, output in enumerate(outputs)
        for component in _COMPONENTS[output.error] + (CORRELATION_TIME, CORRELATED_FRACTION) * output.autocorrelated
    ]


class ErrorParameters(NamedTuple):
    """By output, or by reading. On a log scale the residual is that of log(value + `shift`), with sd `proportional`.

    Attributes:
        floor: Half of the smallest positive training reading. On a log scale, a reading of 0 is censored there.
    """

    is_log: np.ndarray
    floor: np.ndarray
    additive: np.ndarray
    proportional: np.ndarray
    correlation_time: np.ndarray
    correlated_fraction: np.ndarray

    @classmethod
    def from_vector(cls, outputs: list[Output], floors: np.ndarray, vector: np.ndarray) -> "ErrorParameters":
        """`vector` holds logarithms, or logits of fractions, in the order of `list_residual_parameters`."""
        values = np.zeros((4, len(outputs)))
        values[ADDITIVE], values[CORRELATION_TIME] = 1e-7 * floors, 1
        for (index, component), value in zip(list_residual_parameters(outputs), np.exp(vector), strict=True):
            values[component, index] = value / (1 + value) if component == CORRELATED_FRACTION else value
        return cls(np.array(["lognormal" in output.error for output in outputs]), floors, *values)

    def select_outputs(self, output: np.ndarray) -> "ErrorParameters":
        return ErrorParameters(*(values[output] for values in self))

    @property
    def shift(self) -> np.ndarray:
        return self.additive / np.where(self.is_log, self.proportional, 1)

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` on the scale on which the residual is normal."""
        return (
            np.where(self.is_log, np.log(np.maximum(values, 0) + self.shift), values) if self.is_log.any() else values
        )

    def compute_sd(self, prediction: np.ndarray) -> np.ndarray:
        return np.where(self.is_log, self.proportional, np.hypot(self.additive, self.proportional * prediction))

    def add_residuals(self, prediction: np.ndarray, z_score: np.ndarray) -> np.ndarray:
        """Return the readings whose standardised residuals are `z_score`."""
        residual = self.compute_sd(prediction) * z_score
        multiplied = np.maximum(prediction + (prediction + self.shift) * np.expm1(residual * self.is_log), 0)
        return np.where(self.is_log, multiplied, prediction + residual)


class LikelihoodTerms(NamedTuple):
    """By subject: the negative log likelihood, its gradient, and its expected Hessian."""

    loss: np.ndarray
    gradient: np.ndarray
    information: np.ndarray


@dataclass(frozen=True)
class Likelihood:
    """The distribution of `readings`, whose subjects number `subject_count`, under the by-output `errors`.

    An autocorrelated residual is an Ornstein-Uhlenbeck process plus white noise. The process has a tridiagonal
    precision matrix, so every operation is linear in the number of readings. A censored reading is independent.
    """

    readings: Readings
    subject_count: int
    errors: ErrorParameters

    @cached_property
    def _errors(self) -> ErrorParameters:
        return self.errors.select_outputs(self.readings.output)

    @cached_property
    def censored(self) -> np.ndarray:
        return np.where(self._errors.is_log & (self.readings.value <= 0), 1, self.readings.censored)

    @cached_property
    def _transformed_values(self) -> np.ndarray:
        is_floored = self._errors.is_log & (self.readings.value <= 0)
        return self._errors.transform_values(np.where(is_floored, self._errors.floor, self.readings.value))

    @cached_property
    def _chain(self) -> np.ndarray:
        """The readings whose residuals are autocorrelated."""
        return np.flatnonzero((self._errors.correlated_fraction > 0) & (self.censored == 0))

    @cached_property
    def _banded_factor(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the white fraction w, the Cholesky factor of Q + (1 - w) / w I, and the log determinants of Σ."""
        chain, readings = self._chain, self.readings
        is_first = find_group_starts(readings.subject[chain], readings.output[chain])
        exponent = np.maximum(np.diff(readings.time[chain], prepend=0) / self._errors.correlation_time[chain], 1e-9)
        correlation = np.where(is_first, 0, np.exp(-exponent))
        innovation = np.where(is_first, 1, -np.expm1(-2 * exponent))
        white = 1 - self._errors.correlated_fraction[chain]
        diagonal = 1 / innovation + np.roll(correlation**2 / innovation, -1) + (1 - white) / white
        factor = linalg.cholesky_banded([-correlation / innovation, diagonal], check_finite=False)
        return white, factor, np.log(white * innovation) + 2 * np.log(factor[1])

    def apply_precision(self, values: np.ndarray) -> np.ndarray:
        """Multiply by the inverse of the residuals' correlation matrix. The first axis is the reading."""
        if not len(self._chain):
            return values
        white, factor, _ = self._banded_factor
        result = values.copy()
        chained = values[self._chain]
        white = white.reshape(-1, *[1] * (values.ndim - 1))
        # A subject that failed must not contaminate the others through the solve.
        solved = linalg.cho_solve_banded(
            (factor, False), np.nan_to_num(chained, posinf=0, neginf=0), check_finite=False
        )
        result[self._chain] = (chained - (1 - white) / white * solved) / white
        return result

    def standardize_residuals(self, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals in units of their deviation, and that deviation. The last axis is the reading."""
        sd = self._errors.compute_sd(prediction)
        return (self._transformed_values - self._errors.transform_values(prediction)) / sd, sd

    def compute_loss(self, prediction: np.ndarray) -> np.ndarray:
        """Return the negative log likelihood by subject and draw, of predictions by reading and draw."""
        z_score, sd = (part.T for part in self.standardize_residuals(prediction.T))
        return self._sum_by_subject(self._compute_losses(z_score, self.apply_precision(z_score), sd))

    def compute_terms(self, prediction: np.ndarray, jacobian: np.ndarray) -> LikelihoodTerms:
        """`jacobian` holds the derivatives of the predictions, by reading and direction."""
        errors = self._errors
        z_score, sd = self.standardize_residuals(prediction)
        slope = np.where(errors.is_log, 1 / (np.maximum(prediction, 0) + errors.shift), 1) / sd
        log_sd_slope = np.where(errors.is_log, 0, errors.proportional**2 * prediction / sd**2)
        scaled = jacobian * slope[:, None]
        weighted = self.apply_precision(np.column_stack([z_score, scaled]))
        loss = self._compute_losses(z_score[:, None], weighted[:, :1], sd[:, None])[:, 0]
        score, weighted, is_exact = weighted[:, 0], weighted[:, 1:], self.censored == 0
        if len(rows := np.flatnonzero(~is_exact)):
            sign = self.censored[rows]
            inside = np.clip(self.censored[rows] * z_score[rows], -1e3, 30)
            hazard = np.exp(-(inside**2) / 2 - special.log_ndtr(inside)) / math.sqrt(2 * math.pi)
            score[rows], weighted[rows] = -sign * hazard, scaled[rows] * (hazard * (hazard + inside))[:, None]
        gradient = jacobian * (is_exact * log_sd_slope - score * (slope + z_score * log_sd_slope))[:, None]
        weighted = slope[:, None] * weighted + (2 * is_exact * log_sd_slope**2)[:, None] * jacobian
        information = self._sum_by_subject(jacobian[:, :, None] * weighted[:, None])
        return LikelihoodTerms(
            self._sum_by_subject(loss), self._sum_by_subject(gradient), (information + information.mT) / 2
        )

    def filter_residuals(self, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the last autocorrelated reading of each subject and output, and the state of its residual there.

        The state is the mean by draw, and the variance. `prediction` is by reading and draw.
        """
        chain = self._chain
        last = chain[np.roll(find_group_starts(self.readings.subject[chain], self.readings.output[chain]), -1)]
        z_score = self.standardize_residuals(prediction.T)[0].T
        is_last = np.isin(np.arange(len(prediction)), last)
        white = 1 - self._errors.correlated_fraction[last]
        weighted = self.apply_precision(np.column_stack([is_last, z_score]))[last]
        return last, z_score[last] - white[:, None] * weighted[:, 1:], white - white**2 * weighted[:, 0]

    def _compute_losses(self, z_score: np.ndarray, weighted: np.ndarray, sd: np.ndarray) -> np.ndarray:
        constant = np.where(self._errors.is_log, self._transformed_values, 0) + math.log(2 * math.pi) / 2
        if len(self._chain):
            constant[self._chain] += self._banded_factor[2] / 2
        losses = z_score * weighted / 2 + np.log(sd) + constant[:, None]
        if len(rows := np.flatnonzero(self.censored)):
            losses[rows] = -special.log_ndtr(self.censored[rows, None] * z_score[rows])
        return losses

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return np.flatnonzero(find_group_starts(self.readings.subject))

    def _sum_by_subject(self, values: np.ndarray) -> np.ndarray:
        totals = np.zeros((self.subject_count, *values.shape[1:]))
        if len(values):
            totals[self.readings.subject[self._first_rows]] = np.add.reduceat(values, self._first_rows)
        return totals
