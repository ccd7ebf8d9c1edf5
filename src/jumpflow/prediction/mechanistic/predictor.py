"""The `Predictor` of a population model."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property, partial
from itertools import batched
from typing import Any, ClassVar, NamedTuple

import numpy as np
import polars as pl

from jumpflow import limits
from jumpflow.core.devices import map_in_threads
from jumpflow.data.queries import QueryTable, build_horizon_query, build_query
from jumpflow.data.ragged_arrays import build_sort_keys, find_group_starts
from jumpflow.data.records import Records
from jumpflow.data.timeline import TIME_TOLERANCE
from jumpflow.estimation.design import Design, Points, convert_readings, filter_rows, select_subjects
from jumpflow.estimation.residuals import ErrorParameters
from jumpflow.estimation.simulator import Simulator
from jumpflow.prediction.mechanistic.parameters import tabulate_population, tabulate_subjects
from jumpflow.prediction.mechanistic.posterior import (
    DRAW_COUNT,
    Population,
    Posterior,
    get_common_draws,
    resample_draws,
)
from jumpflow.prediction.predictor import (
    PLANNING_DRAW_COUNT,
    DoseSimulator,
    DoseVariables,
    ModelSamples,
    PlanContrast,
    PredictiveDistribution,
)
from jumpflow.prediction.quantiles import KNOT_PROBABILITIES, QuantileDistribution, compute_weighted_quantiles
from jumpflow.prediction.random_streams import SeriesStreams
from jumpflow.prediction.request import PredictionRequest
from jumpflow.progress import ForecastProgress
from jumpflow.training.profile import DataProfile

MAX_BLOCK_SIZE, MAX_PART_SIZE = 1_000_000, 200_000  # Events times draws.
MAX_BLOCK_QUERIES, MAX_SUMMARY_QUERIES = 4096, 256  # The arrays of one summary stay in the processor's cache.
MAX_PARALLEL_BLOCKS = 8
MAX_FAILED_WEIGHT = 0.02
MODEL_COUNT, MIN_MODEL_DRAW_COUNT = 16, 64


class CaseBlock(NamedTuple):
    """Some *cases*: each is a series with its readings up to one time, and the queries that share those readings.

    Attributes:
        queries: Indices into the request, sorted by case and time.
        case: By query, an index into `series`.
    """

    series: np.ndarray
    posterior: Posterior
    queries: np.ndarray
    case: np.ndarray


class PlanSummary(NamedTuple):
    """One plan's forecast, by query and variable.

    Attributes:
        knots: The quantiles of a reading, as in `QuantileDistribution`.
        values, weights: By draw, without measurement noise. A draw whose solution failed has no weight.
    """

    point: np.ndarray
    knots: np.ndarray
    values: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class MechanisticPredictor:
    """It simulates each subject from its start, under weighted draws of its parameters.

    Attributes:
        statistics: Figures of the fit, for the parameter table.
    """

    profile: DataProfile
    population: Population
    seed: int
    statistics: dict[str, float]

    can_extrapolate: ClassVar[bool] = True
    extrapolates_doses: ClassVar[bool] = True

    def predict(self, request: PredictionRequest) -> PredictiveDistribution:
        return self._compare_requests([request], 0.5)[0].distribution

    def compare_plans(self, requests: list[PredictionRequest], level: float) -> list[PlanContrast]:
        return self._compare_requests(requests, level)

    def sample_trajectories(
        self, request: PredictionRequest, sample_count: int, rng: np.random.Generator, with_noise: bool
    ) -> np.ndarray:
        return self._sample_trajectories(request, sample_count, SeriesStreams(request.records.ids, rng), with_noise)

    def sample_models(self, request: PredictionRequest, sample_count: int, seed: int) -> ModelSamples:
        """Each model is one draw of the estimate's error. All are conditioned and simulated in the same batches."""
        streams = SeriesStreams(request.records.ids, np.random.default_rng(seed))
        estimate_seeds = np.random.default_rng(seed).integers(2**63, size=MODEL_COUNT)
        trajectories = self._sample_trajectories(request, sample_count, streams, False, estimate_seeds)
        return ModelSamples(trajectories.reshape(MODEL_COUNT, len(request.time), *trajectories.shape[1:]), 1.0)

    def build_dose_simulator(self, request: PredictionRequest, variables: DoseVariables) -> DoseSimulator:
        records, markers = request.records, np.pi * 1e-7 * (1 + np.arange(len(variables.time)))
        plan = variables.build_plan(records, self.profile.scaler.intervention_names, markers)
        design = self.build_design(request.apply_plan(plan).records)
        blocks = list(self._iterate_blocks(request, design))
        weights, vectors = (
            np.concatenate([getattr(block.posterior, name) for block in blocks]) for name in ("weights", "vectors")
        )
        vectors = np.take_along_axis(vectors, resample_draws(weights, PLANNING_DRAW_COUNT, 0.5)[..., None], 1)
        times = request.time.reshape(len(records.ids), -1)

        def simulate_doses(series: np.ndarray, values: np.ndarray) -> np.ndarray:
            selected = design.select_subjects(series)
            doses = selected.doses
            for column in (doses.amount, doses.rate):
                rows = np.flatnonzero(np.isin(column, markers))
                column[rows] = values[doses.subject[rows], np.searchsorted(markers, column[rows])]
            subject = np.arange(len(series)).repeat(times.shape[1])
            outputs = self._simulate_points(selected, subject, times[series].ravel(), vectors[series])
            return outputs.reshape(len(series), times.shape[1], *outputs.shape[1:]).swapaxes(1, 2)

        return simulate_doses

    def compute_state(self, records: Records, time: float, state: Any) -> None:
        """A new reading revises the parameters, and so the whole past trajectory. No state replaces the records."""

    def compute_latent_norms(self, records: Records, horizon: float | None) -> pl.DataFrame:
        """The norms are the magnitudes of the equations' states, given all of a subject's readings."""
        keys = pl.concat([table.select("id", "time") for table in (records.readings, records.doses)])
        if horizon is not None:
            keys = pl.concat(
                [keys, pl.DataFrame(build_horizon_query(records, horizon, self.profile.scaler.median_interval)[:2])]
            )
        keys, design = keys.unique().sort("id", "time"), self.build_design(records)
        series, time, states = records.find_series_indices(keys["id"]), keys["time"].to_numpy(), design.structure.states
        vectors = np.concatenate([np.vecmat(part.weights, part.vectors) for part in self.iterate_posteriors(records)])
        points = Points(series, time, np.full(len(time), np.iinfo(np.int32).max))
        amounts = Simulator(design, points, self.population.network_scales).simulate_states(vectors[:, None])[:, 0]
        rows = build_query(records, series, time).output_keys
        return pl.concat(
            [
                rows.with_columns(state=pl.lit(name), norm=np.abs(column))
                for name, column in zip(states, amounts.T, strict=True)
            ]
        )

    def iterate_posteriors(self, records: Records) -> Iterator[Posterior]:
        """Yield the posteriors of consecutive blocks of series, given all their readings."""
        series = np.arange(len(records.ids))
        request = PredictionRequest(
            records, QueryTable(records.ids, pl.Series(np.full(len(series), 1e300)), pl.DataFrame())
        )
        return (block.posterior for block in self._iterate_blocks(request, self.build_design(records)))

    def tabulate_parameters(self, records: Records | None, level: float) -> pl.DataFrame:
        if records is None:
            return tabulate_population(self.population, self.statistics, level)
        return tabulate_subjects(
            self.population.layout.model.structure, records, self.iterate_posteriors(records), level
        )

    def export_state(self) -> tuple[dict[str, Any], Any]:
        layout = self.population.layout
        arrays = {name: getattr(self.population, name) for name in ("theta", "covariance", "network_scales")}
        model = {field.name: getattr(layout.model, field.name) for field in fields(layout.model)} | {
            "equations": layout.model.equations.to_dict()
        }
        saved = {
            "model": model,
            "floors": layout.floors,
            "median_interval": layout.median_interval,
            "network_sds": layout.network_sds,
        }
        return {"family": "mechanistic", "layout": saved, "seed": self.seed, "statistics": self.statistics}, arrays

    @cached_property
    def _errors(self) -> ErrorParameters:
        return self.population.layout.get_errors(self.population.theta)

    @cached_property
    def _minimum(self) -> np.ndarray:
        """By variable, 0 if no training reading was negative."""
        return np.where([variable.low >= 0 for variable in self.profile.scaler.variables], 0, -np.inf)

    @cached_property
    def _has_median_point(self) -> np.ndarray:
        """By variable, whether the point forecast is the median instead of the mean."""
        variables = self.profile.scaler.variables
        return self._errors.is_log & [variable.floor is not None or variable.concentration for variable in variables]

    def build_design(self, records: Records) -> Design:
        return Design.from_records(self.population.layout.model, records)

    def _get_design(self, request: PredictionRequest) -> Design:
        return request.get_or_compute(self, "design", partial(self.build_design, request.records))

    def _sample_trajectories(
        self,
        request: PredictionRequest,
        sample_count: int,
        streams: SeriesStreams,
        with_noise: bool,
        estimate_seeds: np.ndarray | None = None,
    ) -> np.ndarray:
        """With `estimate_seeds`, the first axis repeats the queries for each."""
        design = self.build_design(request.records)
        time = request.time if estimate_seeds is None else np.tile(request.time, len(estimate_seeds))
        trajectories = np.empty((len(time), sample_count, len(self._errors.floor)))
        is_conditioned = len(request.records.readings) and (request.cutoff is None or np.isfinite(request.cutoff).any())
        min_draw_count = DRAW_COUNT if estimate_seeds is None else MIN_MODEL_DRAW_COUNT
        draw_count = max(2 * sample_count, min_draw_count) if is_conditioned else sample_count

        def sample_normal(series: np.ndarray, size: int) -> np.ndarray:
            return streams.sample_normal(series, 0, draw_count, size)

        for block in self._iterate_blocks(request, design, draw_count, sample_normal, estimate_seeds):
            block = _resample_block(block, sample_count, streams) if is_conditioned else block
            values = self._simulate_block(design, block, time)
            if with_noise:
                values = self._add_residuals(values, self._sample_residuals(block, time[block.queries], streams))
            elif block.posterior.residual_mean.any():
                values = self._add_residuals(values, self._predict_residuals(block, time[block.queries])[0])
            trajectories[block.queries] = values
        return trajectories

    def _iterate_blocks(
        self,
        request: PredictionRequest,
        design: Design,
        draw_count: int = DRAW_COUNT,
        sample_normal: Callable[[np.ndarray, int], np.ndarray] | None = None,
        estimate_seeds: np.ndarray | None = None,
    ) -> Iterator[CaseBlock]:
        """Condition each case. By default all use the same draws, so that none depends on the others.

        With `estimate_seeds`, each has a copy of every case, whose queries are numbered after those of the one before.
        """
        readings = convert_readings(self.population.layout.model, request.records)
        last_time = request.time - TIME_TOLERANCE * np.abs(request.time)
        if request.cutoff is not None:
            last_time = np.minimum(
                last_time, np.nextafter(request.cutoff * (1 + TIME_TOLERANCE * np.sign(request.cutoff)), np.inf)
            )
        keys = np.sort(build_sort_keys(readings.subject, readings.time))
        usable = np.searchsorted(keys, build_sort_keys(request.series, last_time))
        queries = np.lexsort((request.time, usable, request.series))
        first = np.flatnonzero(is_first := find_group_starts(request.series[queries], usable[queries]))
        series, end_time = request.series[queries[first]], last_time[queries[first]]
        bounds = np.append(first, len(queries))
        record_counts = np.bincount(np.append(readings.subject, design.doses.subject), minlength=design.subject_count)
        history_sizes = (record_counts[series] + 20) * draw_count
        sizes = history_sizes + np.diff(bounds) * draw_count
        remedy = "Ask for fewer samples, or shorten the history."
        limits.check_limit("simulated events of one series", history_sizes.max(initial=0), remedy)
        remedy = "Ask for fewer times inside the history, or fewer series at a time."
        limits.check_limit("simulated events", sizes.sum(), remedy)
        case_seeds = None
        if estimate_seeds is not None:
            offsets = len(queries) * np.arange(len(estimate_seeds))[:, None]
            case_seeds = estimate_seeds.repeat(len(series))
            queries, bounds = (queries + offsets).ravel(), np.append(first + offsets, offsets.size * len(queries))
            series, end_time, sizes, is_first = (
                np.tile(array, len(estimate_seeds)) for array in (series, end_time, sizes, is_first)
            )
        case, size = is_first.cumsum() - 1, design.structure.core_size + len(design.structure.varying_terms)
        splits = np.flatnonzero(np.diff(sizes.cumsum() // MAX_BLOCK_SIZE)) + 1
        groups = np.split(np.arange(len(series)), splits) if len(series) else []

        def condition_cases(cases: np.ndarray) -> CaseBlock:
            selected = select_subjects(readings, series[cases])[0]
            selected = filter_rows(selected, selected.time < end_time[cases][selected.subject])
            normal = (
                sample_normal(series[cases], size)
                if sample_normal
                else get_common_draws(self.seed, size + 1)[None, :, 1:]
            )
            seeds = None if case_seeds is None else case_seeds[cases]
            posterior = self.population.sample_posterior(design.select_subjects(series[cases]), selected, normal, seeds)
            rows = slice(bounds[cases[0]], bounds[cases[-1] + 1])
            return CaseBlock(series[cases], posterior, queries[rows], case[rows] - cases[0])

        batches = list(batched(groups, min(os.cpu_count() or 1, MAX_PARALLEL_BLOCKS), strict=False))
        for batch in request.progress.iterate_items(batches, [sizes[np.concatenate(batch)].sum() for batch in batches]):
            yield from request.progress.iterate_items(map_in_threads(condition_cases, batch))

    def _simulate_block(self, design: Design, block: CaseBlock, time: np.ndarray) -> np.ndarray:
        """Return the outputs by query, draw and variable. Parts of about `MAX_PART_SIZE` run in parallel."""
        selected, vectors = design.select_subjects(block.series), block.posterior.vectors
        part_count = math.ceil(vectors.shape[1] * (len(block.queries) + len(selected.doses.time)) / MAX_PART_SIZE)
        simulate_part = partial(self._simulate_points, selected, block.case, time[block.queries])
        if part_count <= 1:
            return simulate_part(vectors)
        parts = map_in_threads(simulate_part, np.array_split(vectors, min(part_count, vectors.shape[1]), 1))
        return np.concatenate(parts, 1)

    def _simulate_points(
        self, design: Design, subject: np.ndarray, time: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray:
        values = Simulator(
            design, design.build_query_points(subject, time), self.population.network_scales
        ).simulate_draws(vectors)
        is_amount = [design.structure.is_zero_without_doses(output) for output in design.structure.outputs]
        minimum = np.where(is_amount | self._errors.is_log, self._minimum, -np.inf)
        return np.maximum(values, minimum)  # This removes rounding errors.

    def _add_residuals(self, values: np.ndarray, z_score: np.ndarray) -> np.ndarray:
        """Noise alone does not take a variable below 0 if no training reading was."""
        return np.maximum(self._errors.add_residuals(values, z_score), np.minimum(values, self._minimum))

    def _predict_residuals(self, block: CaseBlock, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and deviation of the standardised residuals, by query, draw and variable."""
        posterior, errors = block.posterior, self._errors
        decay = np.exp((posterior.residual_time[block.case] - time[:, None]) / errors.correlation_time)
        variance = 1 - decay**2 * (errors.correlated_fraction - posterior.residual_variance[block.case])
        return posterior.residual_mean[block.case].swapaxes(1, 2) * decay[:, None], np.sqrt(variance)[:, None]

    def _sample_residuals(self, block: CaseBlock, time: np.ndarray, streams: SeriesStreams) -> np.ndarray:
        (mean, sd), errors = self._predict_residuals(block, time), self._errors
        # The time of a case's first query tells the cases of one series apart.
        purposes = time[find_group_starts(block.case)].view(np.uint64).tolist()
        parts = [
            streams.create_generator(series, 2 + purpose).standard_normal((count, 2, *mean.shape[1:]))
            for series, purpose, count in zip(block.series, purposes, np.bincount(block.case), strict=True)
        ]
        process, white = np.concatenate(parts).swapaxes(0, 1)
        if errors.correlated_fraction.any():
            for row in np.flatnonzero(~find_group_starts(block.case)):
                decay = np.exp((time[row - 1] - time[row]) / errors.correlation_time)
                process[row] = decay * process[row - 1] + np.sqrt(1 - decay**2) * process[row]
        white_variance = 1 - errors.correlated_fraction
        return mean + np.sqrt(np.maximum(sd**2 - white_variance, 0)) * process + np.sqrt(white_variance) * white

    def _summarize_plan(self, request: PredictionRequest, block: CaseBlock) -> PlanSummary:
        outputs = self._simulate_block(self._get_design(request), block, request.time)
        with np.errstate(all="ignore"):
            residuals = self._predict_residuals(block, request.time[block.queries])
        arrays = outputs, block.posterior.weights[block.case, None], *residuals
        return PlanSummary(*_map_query_parts(self._summarize_draws, *arrays))

    @np.errstate(all="ignore")
    def _summarize_draws(
        self, outputs: np.ndarray, draw_weights: np.ndarray, residual_mean: np.ndarray, residual_sd: np.ndarray
    ) -> PlanSummary:
        """`outputs` are by query, draw and variable. Each draw gives two readings, with opposite noise."""
        noise = residual_sd * get_common_draws(self.seed, 1)
        readings = self._add_residuals(outputs[:, None], np.stack([residual_mean + noise, residual_mean - noise], 1))
        readings = readings.reshape(len(outputs), -1, outputs.shape[2]).swapaxes(1, 2)
        values = (self._add_residuals(outputs, residual_mean) if residual_mean.any() else outputs).swapaxes(1, 2)
        weights = draw_weights * np.isfinite(values)
        total_weight = weights.sum(2, keepdims=True)
        weights /= np.where(total_weight > 0, total_weight, 1)
        if not (weights > 0).all():
            weights = np.nan_to_num(weights)
            values = np.where(weights > 0, values, 0)
        point = (values * weights).sum(2)
        if self._has_median_point.any():  # The mean of the central quantiles estimates it with less sampling error.
            median = compute_weighted_quantiles(values, weights, np.linspace(0.4, 0.6, 9)).mean(2)
            point = np.where(self._has_median_point, median, point)
        readings = readings if np.isfinite(readings).all() else np.nan_to_num(readings)
        knots = compute_weighted_quantiles(readings, np.tile(weights / 2, 2), KNOT_PROBABILITIES)
        return PlanSummary(
            np.where(total_weight[..., 0] > 1 - MAX_FAILED_WEIGHT, point, np.nan), knots, values, weights
        )

    def _compare_requests(self, requests: list[PredictionRequest], level: float) -> list[PlanContrast]:
        first, probabilities = requests[0], np.array([1 - level, 1 + level]) / 2
        shape = len(requests), len(first.time), len(self._minimum)
        points, knots, bounds = np.empty(shape), np.empty((*shape, len(KNOT_PROBABILITIES))), np.zeros((*shape, 2))

        @np.errstate(all="ignore")
        def bound_difference(values: np.ndarray, reference: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray]:
            return (compute_weighted_quantiles(values - reference, weights, probabilities),)

        for block in _split_blocks(self._iterate_blocks(first, self._get_design(first)), first.progress):
            for plan, request in enumerate(requests):
                summary = request.get_or_compute(self, block, partial(self._summarize_plan, request, block))
                points[plan, block.queries], knots[plan, block.queries] = summary.point, summary.knots
                if plan == 0:
                    reference = summary.values
                else:
                    arrays = summary.values, reference, summary.weights
                    (bounds[plan, block.queries],) = _map_query_parts(bound_difference, *arrays)
        contrasts = []
        for point, plan_knots, (lower, upper) in zip(points, knots, np.moveaxis(bounds, -1, 1), strict=True):
            difference = point - points[0]
            lower, upper = np.minimum(lower, difference), np.maximum(upper, difference)
            margin = np.where(difference > 0, difference - lower, upper - difference)
            is_sign_certain = (lower >= -1e-6 * np.abs(point)) | (upper <= 1e-6 * np.abs(point))
            contrasts.append(
                PlanContrast(
                    QuantileDistribution(point, plan_knots, self._minimum),
                    difference,
                    lower,
                    upper,
                    is_sign_certain,
                    margin[..., None],
                )
            )
        return contrasts


def _map_query_parts(function: Callable[..., tuple[np.ndarray, ...]], *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """Apply `function` in parallel to parts of `arrays`. The first axis of these and of its results is the query."""
    if not (starts := range(MAX_SUMMARY_QUERIES, len(arrays[0]), MAX_SUMMARY_QUERIES)):
        return function(*arrays)
    parts = map_in_threads(function, *(np.split(array, starts) for array in arrays))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _split_blocks(blocks: Iterator[CaseBlock], progress: ForecastProgress) -> Iterator[CaseBlock]:
    """Yield parts of at most `MAX_BLOCK_QUERIES` queries, which one case alone can exceed."""
    for block in blocks:
        for start in progress.iterate_items(range(0, len(block.queries), MAX_BLOCK_QUERIES)):
            queries, case = (array[start : start + MAX_BLOCK_QUERIES] for array in (block.queries, block.case))
            cases = slice(case[0], case[-1] + 1)
            posterior = Posterior(*(array[cases] for array in block.posterior))
            yield CaseBlock(block.series[cases], posterior, queries, case - case[0])


def _resample_block(block: CaseBlock, sample_count: int, streams: SeriesStreams) -> CaseBlock:
    """Return the block with `sample_count` equally likely draws for each case, in random order."""
    posterior = block.posterior
    uniform = np.stack([streams.create_generator(series, 1).random(sample_count + 1) for series in block.series])
    index = resample_draws(posterior.weights, sample_count, uniform[:, :1])
    index = np.take_along_axis(index, uniform[:, 1:].argsort(1), 1)
    vectors = np.take_along_axis(posterior.vectors, index[..., None], 1)
    residual_mean = np.take_along_axis(posterior.residual_mean, index[:, None], 2)
    return block._replace(posterior=posterior._replace(vectors=vectors, residual_mean=residual_mean))
