"""The `Predictor` of a calibrated ensemble."""

__lazy_modules__ = ["scipy"]

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import polars as pl
from scipy import special

from jumpflow.core.engine import AbstractModel
from jumpflow.data.batching import Chunk
from jumpflow.data.branches import QueryIndex, build_branches, index_queries
from jumpflow.data.records import Records
from jumpflow.data.scaling import DataScaler
from jumpflow.data.timeline import Timeline
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.prediction.ensemble.calibration import CalibratedDistribution, IntervalCalibration
from jumpflow.prediction.ensemble.effect_error import compute_relative_effect_errors
from jumpflow.prediction.ensemble.latent_norms import compute_latent_norms
from jumpflow.prediction.ensemble.sampling import SamplingConfig, SharedSamplingConfig
from jumpflow.prediction.ensemble.simulation import (
    PredictiveSamples,
    concatenate_states,
    count_forecast_steps,
    count_members,
    iterate_states,
    run_branches,
    simulate_queries,
)
from jumpflow.prediction.ensemble.trajectories import POOL_SIZE, sample_normal_scores, standardize_pool
from jumpflow.prediction.predictor import DoseSimulator, DoseVariables, ModelSamples, PlanContrast
from jumpflow.prediction.random_streams import SeriesStreams
from jumpflow.prediction.request import PredictionRequest
from jumpflow.prediction.result_cache import get_or_compute
from jumpflow.training.profile import DataProfile

MAX_SAMPLES_IN_MEMORY, MAX_PLANNING_SAMPLES = 20_000_000, 8


@dataclass(frozen=True)
class EnsembleConfig:
    """How an ensemble is run.

    Attributes:
        step, dtype, uses_clock: As in `Recipe`.
        fold_count: The number of folds, of which each member held out one.
    """

    step: float | None
    sampling: SamplingConfig
    calibration: IntervalCalibration
    fold_count: int
    dtype: str = "float32"
    uses_clock: bool = False


@dataclass(frozen=True)
class EnsemblePredictor:
    """Members stacked along a leading axis, each a recursive filter on the engine."""

    profile: DataProfile
    ensemble: AbstractModel
    config: EnsembleConfig

    can_extrapolate: ClassVar[bool] = False

    @property
    def extrapolates_doses(self) -> bool:
        return False

    def predict(self, request: PredictionRequest) -> CalibratedDistribution:
        timeline, queries = self.index_request(request)
        mean, deviation = np.empty((2, len(request.time), len(self.profile.scaler.variables)), self.config.dtype)
        for samples in self.simulate_queries(request, timeline, queries):
            mean[samples.queries], deviation[samples.queries] = samples.compute_pooled_moments()
        return CalibratedDistribution(self.profile.scaler, self.config.calibration, queries.lead, mean, deviation)

    def sample_trajectories(
        self, request: PredictionRequest, sample_count: int, rng: np.random.Generator, with_noise: bool
    ) -> np.ndarray:
        boundary = self.config.sampling.sample_count / (self.config.sampling.sample_count + self._path_count)
        with request.progress.enter_range(0, boundary):
            distribution = self.predict(request)
        with request.progress.enter_range(boundary, 1):
            return distribution.convert_scores(self._sample_scores(request, sample_count, rng, with_noise))

    def sample_models(self, request: PredictionRequest, sample_count: int, seed: int) -> ModelSamples:
        """Each model is one member's forecasts, under the ensemble's copula. The factor is as in `_build_contrast`."""
        scaler, member_count = self.profile.scaler, count_members(self.ensemble)
        variance_factor = (self.config.fold_count - 1) * (1 + self.profile.spec.confounded) ** 2
        if member_count == 1:
            return ModelSamples(np.empty((0, len(request.time), sample_count, len(scaler.variables))), variance_factor)
        (timeline, queries), sampling = self.index_request(request), SharedSamplingConfig(**vars(self.config.sampling))
        moments = np.empty((2, len(request.time), member_count, len(scaler.variables)), self.config.dtype)
        with request.progress.enter_range(0, 0.5):
            for samples in simulate_queries(
                self.ensemble, timeline, queries, sampling, request.state, request.progress
            ):
                moments[:, samples.queries] = samples.compute_member_moments()
        with request.progress.enter_range(0.5, 1):
            scores = self._sample_scores(request, sample_count, np.random.default_rng(seed), False)
        members = (
            CalibratedDistribution(scaler, self.config.calibration, queries.lead, mean, np.sqrt(variance))
            for mean, variance in np.moveaxis(moments, 2, 0)
        )
        trajectories = np.stack([member.convert_scores(scores) for member in members])
        return ModelSamples(trajectories, variance_factor, self.config.calibration.effective_count)

    def compare_plans(self, requests: list[PredictionRequest], level: float) -> list[PlanContrast]:
        scaler, member_count, dtype = self.profile.scaler, count_members(self.ensemble), self.config.dtype
        indexed = [request.get_or_compute(self, "index", partial(self.index_request, request)) for request in requests]
        shape = len(requests), len(requests[0].time), len(scaler.variables)
        means, deviations, subject_variances = np.empty((3, *shape), dtype)
        member_differences = np.empty((*shape, member_count), dtype)
        block_size = max(MAX_SAMPLES_IN_MEMORY // math.prod(self._sample_shape), 1)
        count_forecast_steps(indexed[0][1])  # The blocks are checked only one at a time.
        order, progress = np.argsort(indexed[0][1].origin, kind="stable"), requests[0].progress
        blocks = np.split(order, range(block_size, len(order), block_size))
        for block in progress.iterate_items(blocks, [*map(len, blocks)]):
            reference = None
            for plan, request in enumerate(progress.iterate_items(requests)):
                paths = request.get_or_compute(
                    self, block, partial(self._simulate_paths, request, *indexed[plan], block)
                )
                reference = paths.mean if reference is None else reference
                means[plan, block], deviations[plan, block] = paths.compute_pooled_moments()
                member_differences[plan, block] = (paths.mean - reference).mean(2).swapaxes(1, 2)
                subject_variances[plan, block] = (paths.mean - reference).var(2).mean(1)
        min_standard_errors = compute_relative_effect_errors(self.profile, indexed) * deviations
        return [
            self._build_contrast(
                CalibratedDistribution(scaler, self.config.calibration, queries.lead, means[plan], deviations[plan]),
                means[0],
                member_differences[plan],
                subject_variances[plan],
                min_standard_errors[plan],
                level,
            )
            for plan, (_, queries) in enumerate(indexed)
        ]

    def build_dose_simulator(self, request: PredictionRequest, variables: DoseVariables) -> DoseSimulator:
        scaler, records = self.profile.scaler, request.records
        units, series_count = scaler.dose_units[variables.kind], len(records.ids)
        # Placeholder doses that all differ, and follow any reading at their time, give each dose a row on the branch.
        placeholders = variables.build_plan(
            records, scaler.intervention_names, units * (math.pi + np.arange(len(units)))
        )
        timeline, queries = self.index_request(
            request.apply_plan(placeholders.with_columns(order=pl.lit(2**30, pl.Int32)))
        )
        origins, query_branch = np.unique(queries.origin, return_inverse=True)
        branches = build_branches(timeline, origins, query_branch, queries)
        states = concatenate_states(iterate_states(self.ensemble, timeline, origins, request.state))
        sampling = self.config.sampling
        sampling = replace(sampling, sample_count=min(sampling.sample_count, MAX_PLANNING_SAMPLES))

        # By branch row and intervention, the dose that sets the impulse or the rate there, or -1.
        lead = branches.time - np.repeat(records.origin_times, branches.lengths)
        tolerance = 1e-3 * scaler.median_interval
        impulse_dose, rate_dose = np.full((2, len(lead), len(scaler.interventions)), -1)
        for dose in np.argsort(variables.time, kind="stable"):
            kind, delay = variables.kind[dose], lead - variables.time[dose]
            if variables.is_impulse[dose]:
                impulse_dose[(np.abs(delay) < tolerance) & (timeline.impulse[branches.entry, kind] != 0), kind] = dose
            else:
                rate_dose[delay > -tolerance, kind] = dose
        query_count = len(request.time) // series_count
        query_index = np.full(len(lead), -1)
        query_index[branches.query_row] = np.arange(len(request.time)) % query_count

        def simulate_doses(series: np.ndarray, values: np.ndarray) -> np.ndarray:
            scaled = (values / units).astype(self.config.dtype)

            def insert_doses(events: dict[str, Any], chunk: Chunk) -> dict[str, Any]:
                for name, dose_of_row in (("impulse", impulse_dose), ("rate", rate_dose)):
                    dose = np.where(chunk.is_real[..., None], dose_of_row.take(chunk.rows, 0, mode="clip"), -1)
                    events[name] = np.where(dose >= 0, scaled[chunk.sequences[:, None, None], dose], events[name])
                return events

            shape = len(series), query_count, len(states), sampling.sample_count, len(scaler.variables)
            mean = np.empty(shape, self.config.dtype)
            for chunk, (predicted_mean, _) in run_branches(
                self.ensemble, branches, series, states, sampling, insert_doses
            ):
                query = np.where(chunk.is_real, query_index.take(chunk.rows, mode="clip"), -1)
                batch, step = np.nonzero(query >= 0)
                mean[chunk.sequences[batch], query[batch, step]] = np.asarray(predicted_mean)[:, batch, :, step]
            return scaler.decode_values(mean).reshape(*shape[:2], -1, shape[-1]).swapaxes(1, 2)

        return simulate_doses

    def compute_state(self, records: Records, time: float, state: Any) -> np.ndarray:
        timeline = self._build_timeline(records)
        ((_, state),) = iterate_states(
            self.ensemble, timeline, np.searchsorted(timeline.time, [time], "right") - 1, state
        )
        return state

    def compute_latent_norms(self, records: Records, horizon: float | None) -> pl.DataFrame:
        feeds_back = self.config.sampling.feedback != "nothing"
        return compute_latent_norms(
            self.ensemble, self.profile.scaler, self._build_timeline, feeds_back, records, horizon
        )

    def tabulate_parameters(self, records: Records | None, level: float) -> pl.DataFrame:
        remedy = f"Fit with {cite_parameter('model', 'compartment')}, or with your own equations."
        raise JumpflowError(f"A neural model has no named parameters. {remedy}")

    def export_state(self) -> tuple[dict[str, Any], Any]:
        return {
            "family": "neural",
            "member_count": count_members(self.ensemble),
            "config": asdict(self.config),
        }, self.ensemble

    @property
    def timeline_arguments(self) -> tuple[DataScaler, str, bool, bool]:
        return self.profile.scaler, self.config.dtype, self.config.uses_clock, self.ensemble.supports_run_in

    def _build_timeline(self, records: Records) -> Timeline:
        return build_timeline(records, *self.timeline_arguments).insert_solver_steps(self.config.step)

    def index_request(self, request: PredictionRequest) -> tuple[Timeline, QueryIndex]:
        timeline = request.get_timeline(*self.timeline_arguments).insert_solver_steps(self.config.step)
        return timeline, index_queries(timeline, request.series, request.time, request.cutoff)

    def simulate_queries(
        self, request: PredictionRequest, timeline: Timeline, queries: QueryIndex
    ) -> Iterator[PredictiveSamples]:
        return simulate_queries(self.ensemble, timeline, queries, self.config.sampling, request.state, request.progress)

    @property
    def _path_count(self) -> int:
        """The number of each member's paths in the copula's pool."""
        return max(POOL_SIZE // count_members(self.ensemble) // 2 * 2, 8)

    @property
    def _sample_shape(self) -> tuple[int, int, int]:
        return count_members(self.ensemble), self.config.sampling.sample_count, len(self.profile.scaler.variables)

    def _simulate_paths(
        self, request: PredictionRequest, timeline: Timeline, queries: QueryIndex, rows: np.ndarray
    ) -> PredictiveSamples:
        """Return the predictions for the queries numbered `rows`, in that order."""
        paths = PredictiveSamples(rows, *np.empty((2, len(rows), *self._sample_shape), self.config.dtype))
        for samples in self.simulate_queries(request, timeline, queries.select_rows(rows)):
            paths.mean[samples.queries], paths.variance[samples.queries] = samples.mean, samples.variance
        return paths

    def _sample_scores(
        self, request: PredictionRequest, sample_count: int, rng: np.random.Generator, with_noise: bool
    ) -> np.ndarray:
        timeline, queries = self.index_request(request)
        sampling = replace(self.config.sampling, feedback="samples", sample_count=self._path_count)
        inputs = "pool", [getattr(timeline, field.name) for field in fields(timeline)], sampling, request.state

        def simulate_pool(selected: QueryIndex) -> tuple[np.ndarray, np.ndarray]:
            paths = simulate_queries(self.ensemble, timeline, selected, sampling, request.state, request.progress)
            return get_or_compute(self.ensemble, (inputs, selected), lambda: standardize_pool(paths))

        streams, shape = SeriesStreams(request.records.ids, rng), (sample_count, len(self.profile.scaler.variables))
        return sample_normal_scores(
            simulate_pool, queries, request.series, streams, shape, with_noise, request.progress
        )

    def _build_contrast(
        self,
        distribution: CalibratedDistribution,
        reference: np.ndarray,
        member_differences: np.ndarray,
        subject_variance: np.ndarray,
        min_standard_error: np.ndarray,
        level: float,
    ) -> PlanContrast:
        """The members share most of their data, so their variance is inflated as in a jackknife.

        Where doses respond to readings they also share a bias, which in simulations is about as large as that margin.
        A few members can agree by chance, so the margin is at least that of `min_standard_error`.
        """
        degrees_of_freedom, difference = max(member_differences.shape[-1] - 1, 1), member_differences.mean(-1)
        factor = special.stdtrit(degrees_of_freedom, (1 + level) / 2) * (1 + self.profile.spec.confounded)
        deviations = (
            (member_differences - difference[..., None])
            * factor
            * np.sqrt((self.config.fold_count - 1) / degrees_of_freedom)
        )
        z_score = special.ndtri((1 + level) / 2)
        missing_variance = np.maximum((z_score * min_standard_error) ** 2 - (deviations**2).sum(-1), 0)
        deviations = np.concatenate([deviations, np.sqrt(missing_variance)[..., None]], -1)
        margin = np.hypot(z_score * np.sqrt(subject_variance), np.linalg.norm(deviations, axis=-1))

        def decode_difference(change: np.ndarray) -> np.ndarray:
            decode = self.profile.scaler.decode_values
            return decode(reference.astype(float) + change) - decode(reference)

        signs = np.sign(member_differences)
        local_slope = (decode_difference(difference + 1e-3) - decode_difference(difference)) / 1e-3
        return PlanContrast(
            distribution,
            decode_difference(difference),
            decode_difference(difference - margin),
            decode_difference(difference + margin),
            is_sign_certain=(signs == signs[..., :1]).all(-1),
            model_deviations=deviations * local_slope[..., None] if signs.shape[-1] > 1 else None,
        )
