"""A population model's prediction under the posterior given all of a subject's readings."""

__lazy_modules__ = ["scipy"]

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from jumpflow.data.ragged_arrays import build_sort_keys
from jumpflow.data.records import Records
from jumpflow.estimation.design import Design, Readings, convert_readings, select_subjects
from jumpflow.estimation.population_fit import drop_uninformative_readings
from jumpflow.estimation.residuals import Likelihood
from jumpflow.estimation.study import Study
from jumpflow.prediction.mechanistic.predictor import CaseBlock, MechanisticPredictor
from jumpflow.prediction.predictor import PredictiveDistribution
from jumpflow.prediction.request import PredictionRequest

NEIGHBOR_COUNT = 8  # On each side of a query, the readings whose residuals predict its autocorrelated residual.


def smooth_population(predictor: MechanisticPredictor, request: PredictionRequest) -> PredictiveDistribution:
    """Return the distribution at the queries, given all of each series' readings."""
    records = request.records
    design = predictor.build_design(records)
    # A series keeps its start time when its first reading is set aside.
    np.minimum.at(
        design.start_times, records.find_series_indices(records.outliers["id"]), records.outliers["time"].to_numpy()
    )
    readings = convert_readings(predictor.population.layout.model, records)
    settings = {field.name: getattr(predictor, field.name) for field in fields(predictor)}
    return _SmoothingPredictor(**settings, design=design, readings=readings).predict(request)


@dataclass(frozen=True)
class _SmoothingPredictor(MechanisticPredictor):
    """A predictor of one request, whose cases are whole series."""

    design: Design
    readings: Readings

    def build_design(self, records: Records) -> Design:
        return self.design

    def _iterate_blocks(self, request: PredictionRequest, *arguments: Any, **options: Any) -> Iterator[CaseBlock]:
        query = request.query._replace(time=pl.Series(np.full(len(request.time), 1e300)))
        for block in super()._iterate_blocks(replace(request, query=query), *arguments, **options):
            yield block._replace(queries=block.queries[np.lexsort((request.time[block.queries], block.case))])

    def _predict_residuals(self, block: CaseBlock, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors, population, vectors = self._errors, self.population, block.posterior.vectors
        mean = np.zeros((len(time), vectors.shape[1], len(errors.floor)))
        variance = np.ones((len(time), len(errors.floor)))
        design = self.design.select_subjects(block.series)
        readings = drop_uninformative_readings(
            population.layout, design, select_subjects(self.readings, block.series)[0]
        )
        if errors.correlated_fraction.any() and len(readings.time):
            study = Study(design, readings, population.network_scales, population.layout.get_vector_scales(design))
            likelihood = Likelihood(readings, len(block.series), errors)
            z_scores = np.nan_to_num(likelihood.standardize_residuals(study.predict_draws(vectors).T)[0].T)
            for output in np.flatnonzero(errors.correlated_fraction):
                if len(rows := np.flatnonzero((readings.output == output) & (likelihood.censored == 0))):
                    weights, variance[:, output] = _compute_kriging_weights(
                        (readings.subject[rows], readings.time[rows]),
                        (block.case, time),
                        errors.correlated_fraction[output],
                        errors.correlation_time[output],
                    )
                    mean[..., output] = weights @ z_scores[rows]
        return mean, np.sqrt(variance)[:, None]


def _compute_kriging_weights(
    readings: tuple[np.ndarray, np.ndarray], queries: tuple[np.ndarray, np.ndarray], fraction: float, time_scale: float
) -> tuple[Any, np.ndarray]:
    """Return the sparse matrix from the readings' residuals to the queries' means, and the queries' variances.

    `readings`, which are sorted, and `queries` are each a subject index and a time.
    """
    nearest = np.searchsorted(build_sort_keys(*readings), build_sort_keys(*queries))
    unclipped = nearest[:, None] + np.arange(-NEIGHBOR_COUNT, NEIGHBOR_COUNT)
    index = unclipped.clip(0, len(readings[0]) - 1)
    is_used, time = (index == unclipped) & (readings[0][index] == queries[0][:, None]), readings[1][index]
    cross = fraction * np.exp(-np.abs(time - queries[1][:, None]) / time_scale) * is_used
    correlation = fraction * np.exp(-np.abs(time[:, None] - time[..., None]) / time_scale)
    correlation = np.where(np.eye(index.shape[1]), 1, correlation * (is_used[:, None] & is_used[..., None]))
    weights = np.linalg.solve(correlation, cross[..., None])[..., 0]
    row_starts = index.shape[1] * np.arange(len(index) + 1)
    matrix = sparse.csr_array((weights.ravel(), index.ravel(), row_starts), (len(index), len(readings[0])))
    return matrix, 1 - np.vecdot(weights, cross)
