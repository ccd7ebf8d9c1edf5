"""The sections of the report: their text, tables and figures."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from jumpflow.data.outliers import OUTLIER_NOTE
from jumpflow.data.records import Records
from jumpflow.errors import JumpflowError
from jumpflow.estimators.classifier import Classifier
from jumpflow.estimators.forecaster import Forecaster
from jumpflow.evaluation import classes
from jumpflow.evaluation.forecasts import LOG_ERROR_NOTE
from jumpflow.formatting import MAX_ROWS
from jumpflow.report import figures
from jumpflow.report.diagnostic_tables import Diagnostics
from jumpflow.report.equation_text import format_equations
from jumpflow.report.panels import MAX_VARIABLES, group_rows

_EQUATIONS_NOTE = "η varies between subjects, and κ between occasions. ε is standard normal, and y is a reading."
_PARAMETER_CAPTIONS = {
    "typical": "Typical values",
    "covariate": "Covariate coefficients, on each parameter's transformed scale",
    "variance": "Variances and correlations of the random effects",
    "residual": "Residual error",
    "derived": "Derived quantities",
    "fit": "Fit",
}
_COMPARISONS_NOTE = (
    "Lower is better, and scores compare only within one table. A more complex candidate is chosen only if it gains a "
    "margin, so the chosen one may not have the lowest score."
)
_PREDICTIONS_NOTE = (
    "A population prediction uses the doses and covariates alone. An individual one also uses all of the subject's "
    "readings, the plotted one included, so it is optimistic. Look for a curve, or a shift from the line."
)
_ERRORS_NOTE = "RMSE and mean error (prediction minus reading) are in each variable's own unit, on a linear scale."
_FITS_NOTE = "From each subject's first record. The band holds 90% of new readings of that subject."
_NPDE_NOTE = (
    "Normalised prediction distribution errors compare each reading with simulations of the study, given the subject's "
    "earlier readings. If the model is right they are standard normal: mean 0, variance 1, 10% outside the dotted "
    "lines, and no trend."
)
_CORRECTION_NOTE = "Prediction correction removes the variation within a bin that doses, covariates and times explain."
_CENSORING_NOTE = "Simulated and observed readings beyond a limit of quantification both count as that limit."
_CONFOUNDING_NOTE = "Doses here depend on the readings, but the simulations reuse the recorded doses. Expect a misfit."
_COVARIATE_NOTE = (
    "How the population prediction changes when one covariate moves from typical to its 5th or 95th percentile, or to "
    "another level. It is taken over the record of the subject with the median total dose."
)
_SUBJECT_EFFECTS_NOTE = "In the second figure, a trend in the subjects' mean NPDE is an effect that the model lacks."
_BACKTEST_NOTE = "Forecasts from each past reading, given the readings up to it."
_RESIDUALS_NOTE = "The last figure has the error at each next reading. Look for a trend, or for many values beyond 2."
_RESPONSE_NOTE = (
    "The effect of each dose on a new subject, with a 90% interval. No line is drawn where the data do not identify it."
)


@dataclass
class Section:
    """One section of `page.html`.

    Attributes:
        captions: One for each of `tables`, or none.
        code: Preformatted text.
        views: Figures by name. The page shows those of the selected view.
        subjects: Figures by id. The page shows those of the selected subject.
        plans: The names of the selectable plans, which match the `meta` of those figures' traces.
        table_names: The tables of `Diagnostics` that it shows.
    """

    title: str
    notes: list[str] = field(default_factory=list)
    tables: list[list[dict[str, Any]]] = field(default_factory=list)
    figures: list[Any] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)
    code: str = ""
    views: dict[str, list[Any]] = field(default_factory=dict)
    subjects: dict[str, list[Any]] = field(default_factory=dict)
    plans: list[str] = field(default_factory=list)
    table_names: list[str] = field(default_factory=list)


def build_forecaster_sections(result: Diagnostics) -> list[Section]:
    """Return the sections that apply to the model and the data."""
    time_axis = result.records.time_axis
    unit = time_axis.time_unit or ("hours" if time_axis.is_datetime else "time")
    sections = [
        _build_model_section(result.model),
        _build_parameter_section(result),
        _build_comparison_section(result),
        _build_prediction_section(result),
        _build_fit_section(result, unit),
        _build_npde_section(result, unit),
        _build_check_section(result, unit),
        _build_covariate_section(result),
        *_build_response_sections(result, unit),
        _build_backtest_section(result, unit),
        _build_forecast_section(result, "" if time_axis.is_datetime else unit),
    ]
    return [section for section in sections if section]


def build_classifier_sections(model: Classifier, labelled: tuple[Records, pl.DataFrame] | None) -> list[Section]:
    """Without `labelled` series, the scores are omitted."""
    if not labelled:
        return [_build_model_section(model)]
    result = classes.score_classifier(model, *labelled)
    return [
        _build_model_section(model),
        Section("Scores", [classes.METRICS_NOTE, *result.notes], [result.scores.to_dicts()]),
        Section("Calibration", figures=[figures.plot_calibration(result.calibration.filter(model=model.name_))]),
        Section("Confusion", tables=[result.confusion.filter(model=model.name_).drop("model").to_dicts()]),
    ]


def _build_model_section(model: Forecaster | Classifier) -> Section:
    history = model.fit_.history
    return Section(
        "Model", model.summary().splitlines(), figures=[figures.plot_learning_curves(history)] if history.steps else []
    )


def _build_parameter_section(result: Diagnostics) -> Section | None:
    if result.parameters.is_empty():
        return None
    section = Section(
        "Parameters", ["Intervals are of 90%. Values are in the tables' units."], table_names=["parameters"]
    )
    with suppress(JumpflowError):  # A state-space model has parameters, but no equations to export.
        section.code = format_equations(result.model.export())
        section.title, section.notes = "Equations and parameters", [_EQUATIONS_NOTE, *section.notes]
    relative_error = (100 * pl.col("standard_error") / pl.col("estimate").abs()).round_sig_figs(2).fill_nan(None)
    for kind, rows in group_rows(result.parameters.with_columns(relative_error.alias("RSE %")), "kind"):
        for part in rows.drop("kind").iter_slices(MAX_ROWS):
            section.tables.append(part.to_dicts())
            section.captions.append(_PARAMETER_CAPTIONS.get(kind, kind))
    return section


def _build_comparison_section(result: Diagnostics) -> Section | None:
    if result.comparisons.is_empty():
        return None
    section = Section("Models compared", [_COMPARISONS_NOTE], table_names=["comparisons"])
    chosen, difference = pl.when("chosen").then(pl.lit("chosen")), pl.col("score") - pl.col("score").min()
    for name, rows in group_rows(result.comparisons, "comparison"):
        section.tables.append(rows.select("candidate", "score", above_lowest=difference, result=chosen).to_dicts())
        section.captions.append(f"{name}: {rows['metric'][0]}")
    return section


def _build_prediction_section(result: Diagnostics) -> Section:
    errors, checked_count, records = result.prediction_errors, len(result.predictions), result.records
    notes = [_PREDICTIONS_NOTE, _ERRORS_NOTE + f" {LOG_ERROR_NOTE}" * bool(errors["rmse_of_log"].count())]
    if checked_count < len(records.readings):
        notes.append(
            f"This section, the NPDE and the predictive check use {checked_count:,} of the "
            f"{len(records.readings):,} readings."
        )
    if len(records.outliers):
        notes.append(f"{len(records.outliers):,} {OUTLIER_NOTE}, and are not shown.")
    figure = figures.plot_predictions(result.predictions)
    return Section(
        "Predicted against observed",
        notes,
        [errors.to_dicts()],
        [figure],
        table_names=["predictions", "prediction_errors"],
    )


def _build_fit_section(result: Diagnostics, unit: str) -> Section:
    variables = group_rows(result.individual_fits, "variable")[:MAX_VARIABLES]
    views = {name: [figures.plot_individual_fits(rows, unit)] for name, rows in variables}
    return Section("Individual fits", [_FITS_NOTE], views=views, table_names=["individual_fits"])


def _build_npde_section(result: Diagnostics, unit: str) -> Section:
    views = {_describe_axis(axis): [figures.plot_npde(result.predictions, unit, axis)] for axis in result.time_axes}
    notes = [_NPDE_NOTE, *[_CONFOUNDING_NOTE] * result.model.fit_.profile.spec.confounded]
    return Section(
        "NPDE", notes, [result.npde_summary.to_dicts()], views=views, table_names=["predictions", "npde_summary"]
    )


def _build_check_section(result: Diagnostics, unit: str) -> Section:
    check, fractions, views = result.predictive_check, result.censored_fractions, {}
    # The requested strata come first, so that the page opens on them.
    check = check.sort(pl.col("stratified_by") == "none", maintain_order=True)
    for (name, axis, is_corrected), rows in check.partition_by(
        "stratified_by", "axis", "corrected", as_dict=True
    ).items():
        inside_count = rows.select(pl.col("value").is_between("lower", "upper").sum()).item()
        label = "prediction-corrected" if is_corrected else "uncorrected"
        label += f", {_describe_axis(axis)}" + f", stratified by {name}" * (name != "none")
        censored = fractions.filter(stratified_by=name, axis=axis)
        views[f"{label}: {inside_count} of {len(rows)} percentiles in their bands"] = [
            figures.plot_predictive_check(rows, unit),
            *([figures.plot_censored_fractions(censored, unit)] if len(censored) else []),
        ]
    notes = [
        f"The study is simulated {result.study.replicates.shape[1]:,} times from its doses and covariates alone. "
        "Each band holds 90% of the simulated percentiles, so about 90% of the observed ones should lie in theirs.",
        _CORRECTION_NOTE,
        *[_CENSORING_NOTE] * (len(fractions) > 0),
        *[_CONFOUNDING_NOTE] * result.model.fit_.profile.spec.confounded,
    ]
    table_names = ["predictive_check", *["censored_fractions"] * (len(fractions) > 0)]
    return Section("Visual predictive check", notes, views=views, table_names=table_names)


def _build_covariate_section(result: Diagnostics) -> Section | None:
    effects, estimates = result.covariate_effects, result.subject_effects
    if effects.is_empty():
        return None
    return Section(
        "Covariate effects",
        [_COVARIATE_NOTE, _SUBJECT_EFFECTS_NOTE],
        figures=[figures.plot_covariate_effects(effects)],
        views={name: [figures.plot_subject_effects(rows)] for name, rows in group_rows(estimates, "covariate")},
        table_names=["covariate_effects", "subject_effects"],
    )


def _build_response_sections(result: Diagnostics, unit: str) -> list[Section]:
    sections = [
        Section(
            f"Response to {name}",
            [_RESPONSE_NOTE],
            figures=[figures.plot_response(rows, unit)],
            table_names=["responses"],
        )
        for name, rows in group_rows(result.responses, "intervention")
    ]
    for name, rows in group_rows(result.step_responses, "intervention"):
        note = (
            f"The change after each step from a rate of {rows['operating_point'][0]:g}, with a 90% interval. Until "
            "then, each held rate is at the middle of its training range. Curves of unequal shape show nonlinearity."
        )
        figure = figures.plot_response(rows, unit)
        sections.append(Section(f"Step response to {name}", [note], figures=[figure], table_names=["step_responses"]))
    return sections


def _build_backtest_section(result: Diagnostics, unit: str) -> Section | None:
    if not result.records.readings.select((pl.col("time").n_unique().over("id") > 1).any()).item():
        return None
    backtest, cases = result.backtest, result.backtest_cases
    return Section(
        "Backtest",
        [f"{_BACKTEST_NOTE} {_RESIDUALS_NOTE}", *backtest.notes, backtest.describe_metrics()],
        [backtest.scores.to_dicts()],
        [
            figures.plot_errors_by_lead(backtest.by_lead, unit),
            figures.plot_backtest_predictions(cases),
            figures.plot_residuals(cases, unit),
        ],
        table_names=["errors_by_lead", "backtest_cases"],
    )


def _build_forecast_section(result: Diagnostics, time_title: str) -> Section:
    records, horizon, subjects = result.selected_records, result.model.fit_.profile.horizon, {}
    axis, doses = records.time_axis, result.forecast_doses
    readings = records.readings.with_columns(axis.format_times(records.readings["time"].to_numpy()))
    origins = records.origin_times[records.find_series_indices(result.subject_ids)]
    for subject_id, origin in zip(result.subject_ids, origins, strict=True):
        is_subject = pl.col("id").cast(pl.String) == subject_id
        is_visible = is_subject & pl.col("time").is_between(*axis.format_times(origin + horizon * np.array([-4, 1])))
        visible_readings, visible_doses = (table.filter(is_visible).sort("time") for table in (readings, doses))
        visible_norms = result.latent_norms.filter(is_subject, pl.col("time") >= visible_readings["time"].min())
        subjects[subject_id] = [
            figures.plot_forecasts(result.forecasts.filter(is_subject), visible_readings, visible_doses, time_title),
            figures.plot_latent_norms(visible_norms, time_title),
        ]
    note = (
        f"With 90% intervals, for {len(subjects):,} of {result.records.readings['id'].n_unique():,} subjects. "
        "Plans start at the last reading. Below are the norms of the model's states after each event."
    )
    if "z_x" in result.latent_norms["state"]:
        note += " h is the system's state, z_x jumps at readings, and z_a at doses."
    plan_names = result.forecasts["plan"].unique(maintain_order=True).to_list()
    table_names = ["forecasts", "forecast_doses", "latent_norms"]
    return Section("Forecasts", [note], subjects=subjects, plans=plan_names, table_names=table_names)


def _describe_axis(axis: str) -> str:
    return "by time after dose" if axis == "time_after_dose" else "by time"
