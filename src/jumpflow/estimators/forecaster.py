"""Forecasts from tables."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import jax
import polars as pl

from jumpflow.atomic_write import PathLike
from jumpflow.data.records import Records
from jumpflow.data.time_axis import Span
from jumpflow.data.training_ranges import check_covariate_names
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.estimation.numpy_runtime import optimize_for_small_arrays
from jumpflow.estimators.base import read_estimator
from jumpflow.estimators.classifier import Classifier
from jumpflow.estimators.continued_fit import continue_fit
from jumpflow.estimators.families import ModelSetting, ResolvedModel, read_equation_file, resolve_model
from jumpflow.estimators.fit_result import FitResult
from jumpflow.estimators.forecaster_base import AT_OR_HORIZON
from jumpflow.estimators.planning_methods import PlanningMethods
from jumpflow.estimators.restoration import restore_predictor
from jumpflow.estimators.simulation_methods import SimulationMethods
from jumpflow.estimators.tracking_methods import TrackingMethods
from jumpflow.models.mechanistic.equations import Equations
from jumpflow.models.mechanistic.structure import list_covariate_columns
from jumpflow.models.registry import FORECASTERS, Recipe
from jumpflow.prediction.averaged_predictor import AveragedPredictor
from jumpflow.prediction.forecast import check_level, compute_forecast
from jumpflow.prediction.mechanistic.export import export_model
from jumpflow.prediction.mechanistic.predictor import MechanisticPredictor
from jumpflow.prediction.smoothing_table import build_gap_query, compute_smoothing_table
from jumpflow.progress import ProgressCallback, ProgressEvent
from jumpflow.serialization.model_file import Arrays, rebuild_dataclass
from jumpflow.tables.layout import Layout
from jumpflow.tables.loader import InputTables, load_records
from jumpflow.tables.readers import Table
from jumpflow.tables.writers import convert_to_input_type
from jumpflow.training.config import FitConfig
from jumpflow.training.profile import DataProfile
from jumpflow.training.time_of_day import add_time_of_day
from jumpflow.training.training_data import TrainingData, open_training_data

_USER_EQUATIONS = "equations"
_STRUCTURAL_SETTINGS = (
    "model",
    "horizon",
    "objective",
    "effects",
    "seen",
    "members",
    "hidden",
    "width",
    "options",
    "time_of_day",
)


@dataclass(kw_only=True, eq=False)
class Forecaster(SimulationMethods, PlanningMethods, TrackingMethods):
    """Learns how readings respond to interventions, and forecasts them.

    Each method takes `observations`, `interventions` and `static`, or a NONMEM-style table of `events`. A table is a
    path, or a pandas, Polars or Arrow table, and results have the same type. Each raises `TableError` for an invalid
    table, `LimitError` beyond a stated limit, and `JumpflowError` for an invalid argument.

    Attributes:
        model: `auto`, `compartment`, `state-space`, a neural model's name, `Equations` or the path of a .toml file of
            them, or a `Recipe` of your own.
        horizon: How far ahead forecasts will be needed. It is a hint for training: any query is answered.
        objective: `filter` gives the right effects where doses were chosen in response to readings. `rollout` is the
            more accurate where they were set in advance. `auto` tests which is the case.
        effects: What you know, such as `bolus lowers glucose` or `bolus lowers glucose by 2 per 3 after 2h`. The
            direction then holds at every time and dose.
        seen: The paper's protocol: train rollouts only from the readings within this span of each series' start.
        stream: Whether to read Parquet a shard at a time. By default, beyond 5 million rows.
        time_of_day: Whether, with dates, the local time of day is an input. By default, if it validates.
    """

    model: ModelSetting = "auto"
    horizon: Span | None = None
    objective: str = "auto"
    effects: list[str] | None = None
    seen: Span | None = None
    stream: bool | None = None
    time_of_day: bool | None = None
    _file_equations = cast(Equations | None, None)  # Set only during a fit. It is not a field.

    @property
    def ensemble_(self) -> Any:
        """The fitted model's arrays. For a neural model, its members stacked along a leading axis."""
        return self.predictor_.export_state()[1]

    def fit(
        self,
        observations: Table | None = None,
        interventions: Table | None = None,
        static: Table | None = None,
        *,
        events: Table | None = None,
        init: "Forecaster | PathLike | None" = None,
        progress: ProgressCallback | None = None,
    ) -> Self:
        """Fit the model. All tables are checked before training starts.

        Args:
            init: A fitted forecaster, or its file, to continue from. Its family, structure and settings are kept, and
                it is not changed. The tables may hold the earlier data too, which is the more accurate.
            progress: Receives each `jumpflow.progress.ProgressEvent`, instead of standard error.

        Returns:
            This estimator.

        Raises:
            TrainingError: If the loss is never finite.
        """
        inputs = InputTables(observations, interventions, static, events)
        with self._cache_equation_file():
            config = self.get_training_config()
            if init is not None:
                return self._continue_fit(inputs, config.layout, init, progress)
            with self._open_progress(progress) as progress, open_training_data(inputs, config, self.stream) as data:
                return self._fit_data(data, config.layout, progress)

    def fit_records(self, records: Records, layout: Layout) -> Self:
        """Fit on tables that were read with `layout`."""
        with self._cache_equation_file(), self._open_progress(None) as progress:
            return self._fit_data(TrainingData.from_records(records), layout, progress)

    def forecast(
        self,
        observations: Table | None = None,
        interventions: Table | None = None,
        static: Table | None = None,
        *,
        events: Table | None = None,
        at: Table | None = None,
        horizon: Span | None = None,
        step: Span | None = None,
        level: float | Sequence[float] = 0.9,
        layout: Layout | None = None,
    ) -> Table:
        """Predict each series from its readings and interventions strictly before each requested time.

        Args:
            interventions: Past and future ones alike.
            at: A table of `id` and `time`. A time inside the history gives a backtest.
            horizon: Instead of `at`: forecast this far from each series' last reading.
            step: The spacing of the times within `horizon`. By default, the median interval.
            level: The probability that a reading falls between `lower` and `upper`. With several, those are of the
                highest, and each level adds columns such as `lower_50` and `upper_50`.
            layout: Reading options, applied on top of those of the fit.

        Returns:
            `id, time, variable, point, lower, upper, status` in the order requested and in the user's units. `point` is
            the mean, or the median for a variable modelled on a log scale. `status` is `ok` or a reason for caution,
            and only `diverged` has null numbers.
        """
        check_level(level)
        if at is None and horizon is None:
            raise JumpflowError(AT_OR_HORIZON)
        layout = self._resolve_layout(at, None, layout)
        records = self.read_records(InputTables(observations, interventions, static, events), layout)
        request = self._build_request(records, at, horizon, step, layout)
        return convert_to_input_type(
            compute_forecast(self.predictor_, request, level), observations, events, at, interventions
        )

    def smooth(
        self,
        observations: Table | None = None,
        interventions: Table | None = None,
        static: Table | None = None,
        *,
        events: Table | None = None,
        at: Table | None = None,
        step: Span | None = None,
        level: float | Sequence[float] = 0.9,
        layout: Layout | None = None,
    ) -> Table:
        """Estimate each series from its readings before and after each time, and score the readings as anomalies.

        Args:
            at: A table of `id` and `time`. By default, the time of every reading, and steps across the gaps.
            step: The spacing of the times within a gap. By default, the median interval.
            level: As in `forecast`, and so is `layout`.

        Returns:
            The columns of `forecast`, then three that are null where there is no reading: its `value`, the value
            `expected` from the other readings, and `anomaly_score`, the magnitude of its normal score given those. A
            reading with the status `outlier set aside` has no effect on any estimate.
        """
        check_level(level)
        layout = self._resolve_layout(at, None, layout)
        records = self.read_records(InputTables(observations, interventions, static, events), layout)
        if at is not None:
            request = self._build_request(records, at, None, step, layout)
            records, query = request.records, request.query
        elif len(records.readings) or len(records.outliers):
            step_size = self.scaler_.median_interval if step is None else records.time_axis.parse_span(step, "step")
            query = build_gap_query(records, step_size)
        else:
            raise JumpflowError(f"The tables hold no reading to smooth. Give {cite_parameter('observations')}.")
        table = compute_smoothing_table(self.predictor_, records, query, level)
        return convert_to_input_type(table, observations, events, at, interventions)

    def readings(
        self, observations: Table | None = None, *, events: Table | None = None, layout: Layout | None = None
    ) -> Table:
        """Return the observations as this model reads them: `id, time, variable, value`, which the plots take."""
        records = load_records(InputTables(observations, events=events), self.get_reader_config(layout))
        rows = records.readings.sort("id", "time", "variable")
        times = records.time_axis.format_times(rows["time"].to_numpy())
        return convert_to_input_type(
            rows.select(pl.col("id").cast(records.id_type), times, "variable", "value"), observations, events
        )

    def latents(
        self,
        observations: Table | None = None,
        interventions: Table | None = None,
        static: Table | None = None,
        *,
        events: Table | None = None,
        horizon: Span | None = None,
    ) -> Table:
        """Compute the norm of each latent state after each event.

        Args:
            horizon: How far to continue past the last reading, on a grid of the median interval.

        Returns:
            `id, time, state, norm`. For an ensemble, they are the first member's.
        """
        records = self.read_records(InputTables(observations, interventions, static, events))
        span = None if horizon is None else records.time_axis.parse_span(horizon, "horizon")
        return convert_to_input_type(self.predictor_.compute_latent_norms(records, span), observations, events)

    def parameters(
        self,
        observations: Table | None = None,
        interventions: Table | None = None,
        static: Table | None = None,
        *,
        events: Table | None = None,
        level: float = 0.9,
        layout: Layout | None = None,
    ) -> Table:
        """List the model's parameters or, given tables, those of each subject in them.

        Returns:
            `name, kind, estimate, standard_error, lower, upper`. For subjects, `id` replaces `kind`.

        Raises:
            JumpflowError: For a neural model, which has no named parameters.
        """
        check_level(level)
        self._check_fitted()
        inputs = InputTables(observations, interventions, static, events)
        records = self.read_records(inputs, layout) if any(table is not None for table in inputs) else None
        return convert_to_input_type(self.predictor_.tabulate_parameters(records, level), observations, events)

    def export(self, language: str = "toml") -> str:
        """Return the equations and their estimates as text.

        Args:
            language: `toml` for a file that can be edited and fitted again, `rxode2` or `nonmem`.

        Raises:
            JumpflowError: If the model has no equations, or has an `nn` term that `language` cannot express.
        """
        self._check_fitted()
        predictor = self.predictor_.structured if isinstance(self.predictor_, AveragedPredictor) else self.predictor_
        if not isinstance(predictor, MechanisticPredictor):
            remedy = f"Fit with {cite_parameter('model', 'compartment')}, or with your own equations."
            raise JumpflowError(f"This model has no equations to export. {remedy}")
        return export_model(predictor.population, language)

    @contextmanager
    def _cache_equation_file(self) -> Iterator[None]:
        """Read any equation file once, so that editing or moving it cannot affect a running fit."""
        self._file_equations = read_equation_file(self.model)
        try:
            yield
        finally:
            del self._file_equations

    def _resolve_model(self) -> ResolvedModel:
        return resolve_model(self._file_equations or self.model, self.options or {}, bool(self.effects))

    def _get_training_covariate_names(self) -> list[str]:
        """These include the constant covariates, which the scaler omits."""
        ranges = self.fit_.profile.ranges
        return super()._get_training_covariate_names() if ranges is None else list(ranges.covariates)

    def _list_required_covariates(self) -> list[str]:
        definition = self._resolve_model().definition
        return list_covariate_columns(definition) if isinstance(definition, Equations) else []

    def _get_saved_model_name(self) -> str | None:
        is_user_model = isinstance(self._resolve_model().definition, Equations)
        return _USER_EQUATIONS if is_user_model else super()._get_saved_model_name()

    def _fit_data(self, data: TrainingData, layout: Layout, progress: ProgressCallback) -> Self:
        settings = self._validate_settings()
        horizon = None if settings.horizon is None else data.time_axis.parse_span(settings.horizon, "horizon")
        config = self._build_fit_config(data, settings.seen)
        model = self._resolve_model()
        data, clock_note = add_time_of_day(data, horizon, settings.time_of_day, model.has_equations)
        profile = DataProfile.from_data(
            data, horizon, settings.effects or [], hidden=settings.hidden, width=settings.width
        )
        progress(ProgressEvent(f"Read {data.summary}."))
        self._report_covariates(data.scaler, progress)
        with optimize_for_small_arrays():
            self.predictor_, self.fit_, _ = model.fitter(model.definition, data, profile, config, progress)
        if clock_note and not isinstance(self.predictor_, MechanisticPredictor):
            self.fit_ = replace(self.fit_, notes=[*self.fit_.notes, clock_note])
        self._report_fit(progress)
        return self._record_fit(layout.merge_with(Layout(units=data.units)), data.time_axis)

    def _continue_fit(
        self, inputs: InputTables, layout: Layout, init: "Forecaster | PathLike", progress: ProgressCallback | None
    ) -> Self:
        initial = read_estimator(init, [Forecaster, Classifier], None) if isinstance(init, str | os.PathLike) else init
        if not isinstance(initial, Forecaster) or not initial.is_fitted:
            raise JumpflowError(f"{cite_parameter('init')} must be a fitted forecaster, or its model file.")
        if self.stream or jax.process_count() > 1:
            raise JumpflowError(f"A fit with {cite_parameter('init')} runs in one process, without streaming.")
        kept, name = {name: initial._saved_settings[name] for name in _STRUCTURAL_SETTINGS}, initial.name_
        own = self._validate_settings().model_dump() | {"model": self._get_saved_model_name()}
        for setting, value in kept.items():
            if own[setting] not in (value, getattr(Forecaster, setting), {}):
                raise JumpflowError(
                    f"{cite_parameter(setting)} differs from that of the model of {cite_parameter('init')}, whose "
                    "structure is kept. Omit one."
                )
        reader_config, model = initial.get_reader_config(layout), kept["model"] or initial.model
        recipe = model if isinstance(model, Recipe) else FORECASTERS.get(str(model), FORECASTERS["imode"])
        with self._open_progress(progress) as progress, open_training_data(inputs, reader_config, False) as data:
            check_covariate_names(
                data.load_first_shard(), initial.scaler_.covariate_names, initial._get_training_covariate_names()
            )
            config = self._build_fit_config(replace(data, scaler=initial.scaler_), kept["seen"])
            progress(ProgressEvent(f"Read {data.summary}."))
            with optimize_for_small_arrays():
                self.predictor_, self.fit_, _ = continue_fit(
                    initial.predictor_, initial.fit_, recipe, data, config, progress
                )
            self._report_fit(progress)
        self._record_fit(reader_config.layout.merge_with(Layout(units=data.units)), data.time_axis)
        self._saved_settings, self.name_ = self._saved_settings | kept, name
        return self

    def _build_fit_config(self, data: TrainingData, seen: Span | None) -> FitConfig:
        settings = self._validate_settings()
        window = None if seen is None else data.time_axis.parse_span(seen, "seen") / data.scaler.median_interval
        return FitConfig(
            settings.objective, settings.seed, settings.steps, settings.members, window, settings.checkpoint
        )

    def _report_fit(self, progress: ProgressCallback) -> None:
        for line in [*self.fit_.notes, *self.fit_.format_held_out_errors()[:8]]:
            progress(ProgressEvent(line))

    def _format_summary_lines(self) -> list[str]:
        fit, unit = self.fit_, self.reader_config_.time_axis.unit_name
        return [
            f"fitted on {fit.profile.total_reading_count:,} readings.",
            *([fit.history.format_summary()] if fit.history.steps else []),
            *fit.notes,
            f"Median interval {self.scaler_.median_interval:.4g}{unit}, horizon {fit.profile.horizon:.4g}{unit}.",
            f"Objective: {fit.objective}, {fit.objective_reason}.",
            *(f"Declared: {effect}." for effect in self._saved_settings["effects"] or []),
            *fit.format_held_out_errors(),
        ]

    def _export_model(self) -> tuple[dict[str, Any], Any]:
        return self.predictor_.export_state()

    def _restore_model(self, fit: dict[str, Any], model: dict[str, Any], arrays: Arrays) -> None:
        self.fit_ = rebuild_dataclass(FitResult, fit)
        if self.model == _USER_EQUATIONS:
            self.model = Equations.from_dict(model["layout"]["model"]["equations"])
        self.predictor_ = restore_predictor(self._resolve_model().definition, self.fit_.profile, model, arrays)
