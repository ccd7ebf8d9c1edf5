"""The average of a structured model and a neural one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from jumpflow.data.records import Records
from jumpflow.prediction.predictor import (
    DoseSimulator,
    DoseVariables,
    ModelSamples,
    PlanContrast,
    PredictiveDistribution,
    Predictor,
)
from jumpflow.prediction.quantiles import KNOT_PROBABILITIES, KNOT_SCORES, QuantileDistribution
from jumpflow.prediction.request import PredictionRequest
from jumpflow.prediction.status import find_unsupported_queries
from jumpflow.training.profile import DataProfile


@dataclass(frozen=True)
class AveragedPredictor:
    """Quantiles are averaged, geometrically on a log scale. Beyond the training doses, `structured` acts alone.

    Attributes:
        weight: That of `neural`.
        width_factor: On the average's intervals, since its errors are smaller than its parts'.
    """

    structured: Predictor
    neural: Predictor
    weight: float
    width_factor: float

    @property
    def profile(self) -> DataProfile:
        return self.structured.profile

    @property
    def can_extrapolate(self) -> bool:
        return self.structured.can_extrapolate

    @property
    def extrapolates_doses(self) -> bool:
        return self.structured.extrapolates_doses

    def predict(self, request: PredictionRequest) -> PredictiveDistribution:
        pairs = [*zip(self._parts, self._split_request(request), strict=True)]
        first, second = (part.predict(own) for part, own in request.progress.iterate_items(pairs))
        return self.average_distributions(first, second, self.compute_weights(request))

    def sample_trajectories(
        self, request: PredictionRequest, sample_count: int, rng: np.random.Generator, with_noise: bool
    ) -> np.ndarray:
        """These are the structured model's trajectories, moved to the average's center and scaled to its width."""
        own = self._split_request(request)[0]
        with request.progress.enter_range(0, 0.5):
            trajectories = self.structured.sample_trajectories(own, sample_count, rng, with_noise)
        if not self.compute_weights(request).any():
            return trajectories
        pairs: list[tuple[Predictor, PredictionRequest]] = [(self.structured, own), (self, request)]
        with np.errstate(all="ignore"), request.progress.enter_range(0.5, 1):
            distributions = [part.predict(each) for part, each in request.progress.iterate_items(pairs, [1, 2])]
            before, after = (
                np.stack([part.point, part.compute_quantile(0.1), part.compute_quantile(0.9)])[:, :, None]
                for part in distributions
            )
            before, after, moved = (
                np.where(self._is_logarithmic, np.log(values), values) for values in (before, after, trajectories)
            )
            moved = after[0] + (moved - before[0]) * (after[2] - after[1]) / (before[2] - before[1])
            return np.where(np.isfinite(moved), np.where(self._is_logarithmic, np.exp(moved), moved), trajectories)

    def sample_models(self, request: PredictionRequest, sample_count: int, seed: int) -> ModelSamples:
        return self.structured.sample_models(self._split_request(request)[0], sample_count, seed)

    def compare_plans(self, requests: list[PredictionRequest], level: float) -> list[PlanContrast]:
        weight = np.min([self.compute_weights(request) for request in requests], 0)
        split = zip(*map(self._split_request, requests), strict=True)
        parts = requests[0].progress.iterate_items([*zip(self._parts, split, strict=True)])
        pairs = list(zip(*(part.compare_plans(list(own), level) for part, own in parts), strict=True))
        distributions = [self.average_distributions(a.distribution, b.distribution, weight) for a, b in pairs]
        contrasts = []
        for (first, second), distribution in zip(pairs, distributions, strict=True):
            difference = distribution.point - distributions[0].point
            lower, upper = (
                difference + (1 - weight) * (a - first.difference) + weight * np.nan_to_num(b - second.difference)
                for a, b in ((first.lower, second.lower), (first.upper, second.upper))
            )
            agrees = (weight == 0) | (first.difference * second.difference >= 0)
            contrasts.append(
                PlanContrast(
                    distribution, difference, lower, upper, first.is_sign_certain & agrees, first.model_deviations
                )
            )
        return contrasts

    def build_dose_simulator(self, request: PredictionRequest, variables: DoseVariables) -> DoseSimulator:
        """The search for doses uses the part with more weight, or the one that can extrapolate."""
        index = int(self.weight > 0.5 and not self.extrapolates_doses)
        return self._parts[index].build_dose_simulator(self._split_request(request)[index], variables)

    def compute_state(self, records: Records, time: float, state: Any) -> Any:
        first = self.structured.compute_state(records, time, state and state[0])
        return None if first is None else (first, self.neural.compute_state(records, time, state and state[1]))

    def compute_latent_norms(self, records: Records, horizon: float | None) -> pl.DataFrame:
        return self.neural.compute_latent_norms(records, horizon)

    def tabulate_parameters(self, records: Records | None, level: float) -> pl.DataFrame:
        return self.structured.tabulate_parameters(records, level)

    def export_state(self) -> tuple[dict[str, Any], Any]:
        values, arrays = zip(*(part.export_state() for part in self._parts), strict=True)
        return {"family": "average", "parts": values, "weight": self.weight, "width_factor": self.width_factor}, arrays

    @property
    def _parts(self) -> tuple[Predictor, Predictor]:
        return self.structured, self.neural

    @property
    def _is_logarithmic(self) -> np.ndarray:
        return np.array([variable.floor is not None for variable in self.profile.scaler.variables])

    def _split_request(self, request: PredictionRequest) -> list[PredictionRequest]:
        return [replace(request, state=state) for state in request.state] if request.state else [request, request]

    def compute_weights(self, request: PredictionRequest) -> np.ndarray:
        return self.weight * ~find_unsupported_queries(self.profile, request)[:, None]

    @np.errstate(all="ignore")
    def average_distributions(
        self, first: PredictiveDistribution, second: PredictiveDistribution, weight: np.ndarray
    ) -> QuantileDistribution:
        is_logarithmic = self._is_logarithmic[:, None]
        own, other = (
            np.stack([part.point, *map(part.compute_quantile, KNOT_PROBABILITIES)], -1) for part in (first, second)
        )
        start, end = (np.where(is_logarithmic, np.log(values), values) for values in (own, other))
        average = start + weight[..., None] * (end - start)
        # As in a mixture, the parts' disagreement adds to the variance. It grows where neither was trained.
        disagreement = np.sqrt(weight * (1 - weight))[..., None] * (end - start)[..., :1] * np.append(0, KNOT_SCORES)
        offset = average - average[..., :1]
        average = average[..., :1] + self.width_factor * np.sign(offset) * np.hypot(offset, disagreement)
        average = np.where(
            np.isfinite(average) & (weight[..., None] > 0), np.where(is_logarithmic, np.exp(average), average), own
        )
        return QuantileDistribution(
            average[..., 0], np.sort(average[..., 1:]), np.where(self._is_logarithmic, 0, -np.inf)
        )
