"""The interface between a fitted model of any family and the operations defined on it.

Every value that crosses it is in the user's units.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl

from jumpflow.data.records import DOSES, Records, conform_to_schema
from jumpflow.prediction.request import PredictionRequest
from jumpflow.training.profile import DataProfile

PLANNING_DRAW_COUNT = 64  # The number of samples from a `DoseSimulator`. An ensemble has about as many.


class PredictiveDistribution(Protocol):
    """The distribution of a reading, measurement noise included. Arrays have axes query and variable."""

    @property
    def point(self) -> np.ndarray:
        """The mean, or the median of a variable modelled on a log scale."""

    def compute_quantile(self, probability: float) -> np.ndarray: ...

    def compute_cdf(self, values: np.ndarray) -> np.ndarray: ...


class PlanContrast(NamedTuple):
    """One plan's forecast, and its difference from the first plan's, by query and variable.

    Attributes:
        lower, upper: The interval of the difference, without measurement noise.
        is_sign_certain: Whether the data determine the sign of the difference.
        model_deviations: On a further axis, components whose norm is the half-width of the interval that is due to
            uncertainty about the model. They can be averaged over queries. `None` if the model cannot estimate it.
    """

    distribution: PredictiveDistribution
    difference: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    is_sign_certain: np.ndarray
    model_deviations: np.ndarray | None


class ModelSamples(NamedTuple):
    """`trajectories` has axes model, query, sample and variable. It has no model if the uncertainty is unknown.

    Attributes:
        variance_factor: The factor on the variance between the models that gives the uncertainty of the fitted one.
        calibration_count: The number of independent errors behind a calibration that the models share, if they do.
    """

    trajectories: np.ndarray
    variance_factor: float
    calibration_count: int | None = None


@dataclass(frozen=True)
class DoseVariables:
    """The doses that a plan chooses: each one's intervention index, time after the last reading and bounds.

    Attributes:
        is_impulse: Otherwise the dose is a rate, held until that intervention's next dose.
    """

    kind: np.ndarray
    time: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_impulse: np.ndarray

    def build_plan(self, records: Records, intervention_names: list[str], values: np.ndarray) -> pl.DataFrame:
        """Return the plan that gives these `values`, by series and dose."""
        shape = len(records.ids), len(self.time)
        (series, dose), value = np.indices(shape).reshape(2, -1), np.broadcast_to(values, shape).ravel()
        columns = {
            "id": records.ids[series],
            "time": records.origin_times[series] + self.time[dose],
            "name": pl.Series(intervention_names)[self.kind[dose]],
            "amount": np.where(self.is_impulse[dose], value, np.nan),
            "rate": np.where(self.is_impulse[dose], np.nan, value),
        }
        return conform_to_schema(pl.DataFrame(columns).fill_nan(None), DOSES)


type DoseSimulator = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps series indices, and dose values by candidate and dose, to trajectories without measurement noise.

They have axes candidate, sample, query and variable. Every call uses the same random draws.
"""


class Predictor(Protocol):
    """A fitted forecasting model. No result depends on the other series in a request, beyond rounding."""

    @property
    def profile(self) -> DataProfile: ...

    @property
    def can_extrapolate(self) -> bool:
        """Whether it has equations, which hold beyond the doses and the lead times of training."""

    @property
    def extrapolates_doses(self) -> bool:
        """Whether its structure, equations or linear, determines the response to doses beyond those of training."""

    def predict(self, request: PredictionRequest) -> PredictiveDistribution: ...

    def sample_trajectories(
        self, request: PredictionRequest, sample_count: int, rng: np.random.Generator, with_noise: bool
    ) -> np.ndarray:
        """Return trajectories with axes query, sample and variable.

        A series' draws depend only on its id and the state of `rng`, so plans can share them.
        """

    def sample_models(self, request: PredictionRequest, sample_count: int, seed: int) -> ModelSamples:
        """Return trajectories without noise, under each of several models that the data allow and the same draws."""

    def compare_plans(self, requests: list[PredictionRequest], level: float) -> list[PlanContrast]:
        """Compare each request with the first, under the same random draws. They differ only in future doses."""

    def build_dose_simulator(self, request: PredictionRequest, variables: DoseVariables) -> DoseSimulator:
        """Condition on each series' history once. `request` has equally many consecutive queries for each series."""

    def compute_state(self, records: Records, time: float, state: Any) -> Any:
        """Return a state that replaces one series' records before its reading at `time`, or `None` if there is none."""

    def compute_latent_norms(self, records: Records, horizon: float | None) -> pl.DataFrame:
        """Return `id, time, state, norm` after each event, and for `horizon` past the last reading."""

    def tabulate_parameters(self, records: Records | None, level: float) -> pl.DataFrame:
        """Return the table that `Forecaster.parameters` documents."""

    def export_state(self) -> tuple[dict[str, Any], Any]:
        """Return what a model file stores: JSON values, with the `family` among them, and a tree of arrays."""
