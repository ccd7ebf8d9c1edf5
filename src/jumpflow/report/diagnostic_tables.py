"""The table behind each figure of a forecaster's report."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from jumpflow.data.records import Records
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.estimators.forecaster import Forecaster
from jumpflow.evaluation.forecasts import Backtest, backtest_forecaster, compute_log_rmse, get_log_floors
from jumpflow.prediction.forecast import predict_distribution, tabulate_forecast
from jumpflow.prediction.parameter_table import PARAMETER_TABLE
from jumpflow.prediction.smoothing import predict_smoothed
from jumpflow.report import diagnostics
from jumpflow.report.curves import build_curve_request
from jumpflow.report.effects import MAX_COVARIATE_COUNT, tabulate_covariate_effects
from jumpflow.report.npde import compute_npde, summarize_npde
from jumpflow.report.predictive_checks import (
    assign_strata,
    tabulate_censored_fractions,
    tabulate_first_covariates,
    tabulate_percentiles,
)
from jumpflow.report.simulated_study import SimulatedStudy, tabulate_start_times, withhold_readings
from jumpflow.tables.input_sources import exempt_options
from jumpflow.tables.layout import Layout
from jumpflow.tables.loader import InputTables
from jumpflow.tables.plan_reader import read_plan
from jumpflow.tables.readers import Table

DEFAULT_SUBJECT_COUNT, LEVEL = 24, 0.9
TABLE_NAMES = [
    "parameters",
    "comparisons",
    "learning_curves",
    "predictions",
    "prediction_errors",
    "npde_summary",
    "individual_fits",
    "predictive_check",
    "censored_fractions",
    "covariate_effects",
    "subject_effects",
    "responses",
    "step_responses",
    "forecasts",
    "forecast_doses",
    "latent_norms",
    "backtest_cases",
    "errors_by_lead",
]


@dataclass(frozen=True, repr=False)
class Diagnostics:
    """The result of `diagnose`. Each table is a Polars frame in the user's units, computed when it is first read.

    A table that does not apply to the model or the data is empty. `age` is the time since a series' first record.
    """

    model: Forecaster
    records: Records
    subject_ids: pl.Series
    plans: dict[str, pl.DataFrame] = field(default_factory=dict)
    strata: dict[str, pl.DataFrame] = field(default_factory=dict)

    def get_table(self, name: str) -> pl.DataFrame:
        """Return a table by its attribute's name.

        Raises:
            JumpflowError: If there is no such table.
        """
        if (attribute := name.replace("-", "_")) not in TABLE_NAMES:
            raise JumpflowError(f"{cite_parameter('table', name)} is not one of {', '.join(TABLE_NAMES)}.")
        return getattr(self, attribute)

    @cached_property
    def parameters(self) -> pl.DataFrame:
        """As from `Forecaster.parameters`."""
        with suppress(JumpflowError):  # A neural model has no named parameters.
            return self.model.predictor_.tabulate_parameters(None, LEVEL)
        return PARAMETER_TABLE.to_frame()

    @cached_property
    def comparisons(self) -> pl.DataFrame:
        """What model selection fitted: `comparison, candidate, metric, score, chosen`. A lower score is better."""
        return pl.DataFrame([asdict(row) for row in self.model.fit_.comparisons])

    @cached_property
    def learning_curves(self) -> pl.DataFrame:
        """A neural model's `training` and `validation` losses by `step`."""
        history = self.model.fit_.history
        return pl.DataFrame({"step": history.steps, "training": history.training, "validation": history.validation})

    @cached_property
    def predictions(self) -> pl.DataFrame:
        """By reading: `id, time, variable, value, censored, age, time_after_dose, population, individual, npde`.

        `population` uses the doses and covariates alone, and `individual` all of the subject's readings too.
        `censored` is 1 below a limit of quantification and -1 above one, and `value` is then that limit.
        """
        study = self.study
        columns = {
            "population": study.population_prediction,
            "individual": study.select_readings(predict_smoothed(study.predictor, study.request).point),
            "npde": compute_npde(study),
        }
        finite = {name: np.where(np.isfinite(values), values, np.nan) for name, values in columns.items()}
        return self._format_keys(study.readings.drop("order").with_columns(**finite).fill_nan(None))

    @cached_property
    def prediction_errors(self) -> pl.DataFrame:
        """By `variable` and `prediction`, over uncensored readings: `rmse`, `mean_error` and `rmse_of_log`."""
        long = self.predictions.filter(censored=0).unpivot(
            ["population", "individual"], index=["variable", "value"], variable_name="prediction", value_name="point"
        )
        error = pl.col("point") - pl.col("value")
        errors = long.group_by("variable", "prediction", maintain_order=True).agg(
            readings=error.count(),
            rmse=(error**2).mean().sqrt(),
            mean_error=error.mean(),
            rmse_of_log=compute_log_rmse("point", get_log_floors(self.model.scaler_)),
        )
        return errors.sort("variable", maintain_order=True)

    @cached_property
    def npde_summary(self) -> pl.DataFrame:
        """By `variable`: the NPDE's `mean`, its `standard_error`, their `variance` and `fraction_outside_90`."""
        return summarize_npde(self.predictions)

    @cached_property
    def individual_fits(self) -> pl.DataFrame:
        """For the selected subjects, curves from the first record on, by `id, time, age, variable`.

        A curve's rows have `population`, `individual`, and the latter's 90% interval of a new reading as `lower` and
        `upper`. A reading's row has `value` and `censored` instead.
        """
        predictor = self.model.predictor_
        study = SimulatedStudy.from_records(predictor, self.selected_records)
        records = study.records
        start_times = tabulate_start_times(records)["start"].to_numpy()
        request = build_curve_request(predictor.profile, records, start_times, records.origin_times, records.doses)
        population = predict_distribution(predictor, withhold_readings(request)).point
        curves = tabulate_forecast(predictor.profile, request, predict_smoothed(predictor, request), LEVEL, {})
        curves = curves.select(
            "id",
            "time",
            pl.Series("age", (request.time - start_times[request.series]).repeat(population.shape[1])),
            "variable",
            pl.Series("population", population.ravel(), nan_to_null=True),
            pl.col("point").alias("individual"),
            "lower",
            "upper",
        )
        readings = self._format_keys(study.readings.drop("order", "time_after_dose"))
        fits = pl.concat([curves, readings], how="diagonal").sort("variable", "age", maintain_order=True)
        return self.subject_ids.cast(records.id_type).to_frame("id").join(fits, "id", maintain_order="left_right")

    @cached_property
    def predictive_check(self) -> pl.DataFrame:
        """By `variable`, `stratum`, bin of `time` and `percentile`: the observed `value`, and its simulated range.

        `point`, `lower` and `upper` are the median and 90% range of the simulated studies. It is repeated for each
        `stratified_by` (`none` first), `axis` (`age`, and `time_after_dose` where that differs) and `corrected`.
        """
        return self._repeat_check(
            lambda strata, axis: pl.concat(
                tabulate_percentiles(self.study, strata, axis, is_corrected).with_columns(corrected=is_corrected)
                for is_corrected in (True, False)
            )
        )

    @cached_property
    def censored_fractions(self) -> pl.DataFrame:
        """As `predictive_check`, for the fraction of readings beyond a limit of quantification."""
        return self._repeat_check(lambda strata, axis: tabulate_censored_fractions(self.study, strata, axis))

    @cached_property
    def covariate_effects(self) -> pl.DataFrame:
        """A `statistic` of each `variable`'s population prediction, with one `covariate` at another `level`.

        `point` is its value there, and `reference` that of the typical subject, at `reference_level`. They give a
        `difference` and, on a log scale, a `ratio`. The doses are those of the subject with the median total.
        """
        return tabulate_covariate_effects(self.model.predictor_, self.records)

    @cached_property
    def subject_effects(self) -> pl.DataFrame:
        """By `id`, `name` and `covariate`: the subject's `estimate`, and the covariate's first `number` or `level`.

        The names are each variable's mean NPDE, and each parameter with a random effect.
        """
        records = self.study.records
        covariates = tabulate_first_covariates(records)
        if covariates.width == 1:
            return pl.DataFrame()
        by_subject = self.predictions.group_by(pl.col("id"), name="mean NPDE of " + pl.col("variable"))
        estimates = [by_subject.agg(estimate=pl.col("npde").mean()).sort("name", "id")]
        if self.model.predictor_.can_extrapolate:
            has_variance = pl.format("variance({})", "name").is_in(self.parameters["name"].implode())
            parameters = self.model.predictor_.tabulate_parameters(records, LEVEL).filter(has_variance)
            estimates.append(parameters.select("id", "name", "estimate"))
        ids = covariates["id"].cast(records.id_type)
        values = [
            pl.DataFrame(
                {"id": ids, "covariate": column.name, "number" if column.dtype.is_numeric() else "level": column}
            ).drop_nulls()
            for column in covariates.get_columns()[1 : 1 + MAX_COVARIATE_COUNT]
        ]
        schema = {"id": ids.dtype, "covariate": pl.String(), "number": pl.Float64(), "level": pl.String()}
        long = pl.concat([pl.DataFrame(schema=schema), *values], how="diagonal_relaxed")
        return pl.concat(estimates).join(long, "id", maintain_order="left_right")

    @cached_property
    def responses(self) -> pl.DataFrame:
        """The `difference` that a `dose` of each `intervention` makes over `time`, with the columns of `whatif`."""
        return diagnostics.compute_responses(self.model, include_plant_inputs=False)

    @cached_property
    def step_responses(self) -> pl.DataFrame:
        """As `responses`, for a `step` in a held rate from its `operating_point`, the middle of its training range."""
        return diagnostics.compute_step_responses(self.model)

    @property
    def forecasts(self) -> pl.DataFrame:
        """For the selected subjects, a backtest of the last horizon and a forecast under each `plan`."""
        return self._forecasts_and_doses[0]

    @property
    def forecast_doses(self) -> pl.DataFrame:
        """The doses behind `forecasts`, by `plan`."""
        return self._format_keys(self._forecasts_and_doses[1].select("id", "time", "name", "amount", "rate", "plan"))

    @cached_property
    def latent_norms(self) -> pl.DataFrame:
        """As from `Forecaster.latents`, for the selected subjects."""
        return self.model.predictor_.compute_latent_norms(self.selected_records, None)

    @cached_property
    def backtest(self) -> Backtest:
        """As from `jf.evaluate`."""
        return backtest_forecaster(self.model, self.records, None, LEVEL)

    @property
    def backtest_cases(self) -> pl.DataFrame:
        """The model's rows of `Backtest.cases`."""
        return self.backtest.cases.filter(model=self.model.name_)

    @property
    def errors_by_lead(self) -> pl.DataFrame:
        """`Backtest.by_lead`."""
        return self.backtest.by_lead

    @cached_property
    def study(self) -> SimulatedStudy:
        return SimulatedStudy.from_records(self.model.predictor_, self.records)

    @cached_property
    def selected_records(self) -> Records:
        return self.records.filter_series(pl.col("id").is_in(self.subject_ids.implode()))

    @cached_property
    def time_axes(self) -> list[str]:
        """`age`, then `time_after_dose` if any subject had a dose after its first record."""
        differs = (pl.col("time_after_dose") - pl.col("age")).abs() > 1e-6 * self.model.scaler_.median_interval
        return ["age", *["time_after_dose"] * self.study.readings.select(differs.any()).item()]

    @cached_property
    def _forecasts_and_doses(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        is_selected = pl.col("id").is_in(self.subject_ids.implode())
        plans = {name: plan.filter(is_selected) for name, plan in self.plans.items()}
        return diagnostics.compute_forecasts(self.model, self.selected_records, plans)

    def _repeat_check(self, tabulate_check: Callable[[pl.DataFrame, str], pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(
            tabulate_check(strata, axis).with_columns(stratified_by=pl.lit(name), axis=pl.lit(axis))
            for name, strata in ({"none": assign_strata(self.records, None)} | self.strata).items()
            for axis in self.time_axes
        )

    def _format_keys(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return `table` with the types of id and time that the caller's tables have."""
        times = self.records.time_axis.format_times(table["time"].to_numpy())
        return table.with_columns(pl.col("id").cast(self.records.id_type), times)


def diagnose(
    model: Forecaster,
    observations: Table | None = None,
    interventions: Table | None = None,
    static: Table | None = None,
    *,
    events: Table | None = None,
    plans: Mapping[str, Table | None] | None = None,
    ids: Sequence[str | int] | None = None,
    stratify: str | Sequence[str] | None = None,
    layout: Layout | None = None,
) -> Diagnostics:
    """Return the tables behind the report's figures.

    Args:
        model: A fitted forecaster.
        plans: As `Forecaster.whatif` takes them. By default, a typical dose of each common intervention.
        ids: The subjects whose fits and forecasts are included. By default, the first 24.
        stratify: Covariates by which the predictive check is repeated, one at a time, or `dose` for the size of the
            first dose. A number with more than four distinct values is split at its median.
        layout: Reading options, applied on top of those of the fit.

    Raises:
        TableError: If a table is invalid.
        JumpflowError: If `model` is not a fitted forecaster, there are no readings, or `ids` or `stratify` is invalid.
    """
    if not isinstance(model, Forecaster):
        raise JumpflowError(f"{cite_parameter('model')} is not a forecaster. For a classifier, use `evaluate`.")
    layout = exempt_options(layout, plan=list(plans.values()) if isinstance(plans, dict) else None)
    records = model.read_records(InputTables(observations, interventions, static, events), layout)
    all_ids = pl.Series(sorted(records.readings["id"].unique(), key=lambda name: (len(name), name)), dtype=pl.String)
    if all_ids.is_empty():
        raise JumpflowError("The tables hold no readings to compare the model with. Give observations or events.")
    requested = {*map(str, [ids] if isinstance(ids, str) else ids or [])}
    selected = all_ids.filter(all_ids.is_in(requested)) if requested else all_ids.head(DEFAULT_SUBJECT_COUNT)
    if len(selected) < len(requested):
        raise JumpflowError(f"{cite_parameter('ids')} names a subject that has no readings. Use an id from the tables.")
    config = model.get_reader_config(layout)
    plan_doses = {str(name): read_plan(table, records, config) for name, table in (plans or {}).items()}
    names = [stratify] if isinstance(stratify, str) else stratify or []
    return Diagnostics(model, records, selected, plan_doses, {name: assign_strata(records, name) for name in names})
