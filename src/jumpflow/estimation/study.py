"""A design with its readings: predictions and their finite-difference derivatives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jumpflow.estimation.design import Design, Points, Readings
from jumpflow.estimation.simulator import Simulator

DIFFERENCE_STEP = 3e-5  # It balances the truncation of first derivatives against the rounding of second ones.


@dataclass(frozen=True)
class Study:
    """Derivatives are with respect to some elements of each subject's vector.

    Attributes:
        scales: By element of the vector, the size of a large change.
    """

    design: Design
    readings: Readings
    network_scales: np.ndarray
    scales: np.ndarray

    @cached_property
    def simulator(self) -> Simulator:
        return Simulator(self.design, Points(*self.readings[:3]), self.network_scales)

    def predict_draws(self, vectors: np.ndarray) -> np.ndarray:
        """Return the predictions by reading and draw."""
        return self.simulator.simulate_draws(vectors)[np.arange(len(self.readings.time)), :, self.readings.output]

    def compute_jacobian(
        self, vectors: np.ndarray, elements: np.ndarray, is_active: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions and their first derivatives. Those of subjects that are not `is_active` are NaN."""
        offsets = np.diag(DIFFERENCE_STEP * self.scales)[elements]
        prediction, perturbed = self._predict_perturbed(vectors, offsets, is_active)
        return prediction, (perturbed - prediction[:, None]) / offsets.sum(1)

    def compute_second_derivatives(
        self, vectors: np.ndarray, elements: np.ndarray, random_count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Also return the derivatives of the first `random_count` columns of the Jacobian, by reading and element."""
        offsets, count = np.diag(DIFFERENCE_STEP * self.scales)[elements], len(elements)
        row, column = np.nonzero(np.arange(count)[:, None] >= np.arange(random_count))
        prediction, perturbed = self._predict_perturbed(
            vectors, np.vstack([offsets, offsets[row] + offsets[column]]), None
        )
        changes, steps = perturbed - prediction[:, None], offsets.sum(1)
        mixed = (changes[:, count:] - changes[:, row] - changes[:, column]) / (steps[row] * steps[column])
        second, is_square = np.empty((len(prediction), count, random_count)), row < random_count
        second[:, row, column], second[:, column[is_square], row[is_square]] = mixed, mixed[:, is_square]
        return prediction, changes[:, :count] / steps, second

    def _predict_perturbed(
        self, vectors: np.ndarray, offsets: np.ndarray, is_active: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        rows, output = np.arange(len(self.readings.time)), self.readings.output
        prediction, perturbed = self.simulator.simulate_perturbations(vectors, offsets, is_active)
        return prediction[rows, output], perturbed[rows, :, output]
