"""Backtests of forecasters."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from jumpflow import formatting
from jumpflow.data.confounding import detect_confounding
from jumpflow.data.fingerprints import find_known_times
from jumpflow.data.outliers import OUTLIER_NOTE, remove_training_outliers
from jumpflow.data.records import Records
from jumpflow.data.scaling import DataScaler
from jumpflow.data.splits import assign_folds
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.estimators.forecaster import Forecaster
from jumpflow.evaluation.baselines import DesignMatrices, NormalDistribution, predict_baseline
from jumpflow.prediction.backtest_cases import BacktestCases
from jumpflow.prediction.forecast import predict_distribution
from jumpflow.tables.layout import Layout
from jumpflow.training.profile import DataProfile

BASELINES = {"last value": False, "linear": True}  # Whether each is a regression.
LEAKAGE_WARNING = (
    "Doses here respond to the readings, and a backtest is given the doses that were recorded after each forecast's "
    "start. They leak what happened, so these errors are smaller than those of real forecasts will be."
)
LOG_ERROR_NOTE = "RMSE of log is that of natural logarithms: 0.1 is about 10%."
IN_SAMPLE_WARNING = "The model was not fitted again. If it was trained on these tables, its errors here are too small."
TRAINING_DATA_WARNING = "The model was trained on these readings, so its errors here are too small."


@dataclass(frozen=True)
class Backtest:
    """Forecasts of past readings by each model and baseline. Print it for the scores.

    Attributes:
        cases: `model, id, time, variable, value, point, lower, upper, crps`; the `lead` time; the series' `age`;
            whether it is the `next` reading; and the `residual` in predicted standard deviations.
        notes: Caveats on the scores.
        level: That of the intervals.
        log_floors: For each variable that is modelled on a log scale, the value that stands for 0.
    """

    cases: pl.DataFrame
    notes: list[str]
    level: float = 0.9
    log_floors: dict[str, float] = field(default_factory=dict)

    @property
    def scores(self) -> pl.DataFrame:
        """RMSE, MAE, CRPS and the intervals' coverage, by variable and model. A log scale adds `rmse_of_log`."""
        return self._compute_scores(self.cases, "variable", "model").sort("variable", "rmse", maintain_order=True)

    @property
    def by_lead(self) -> pl.DataFrame:
        """`scores` in up to six quantile bins of lead time. `lead` is the bin's upper edge."""
        leads = self.cases["lead"].round_sig_figs(6)
        edges = np.unique(np.quantile(leads, np.arange(1, 7) / 6, method="higher"))
        binned = self.cases.with_columns(lead=edges[np.searchsorted(edges, leads)])
        return self._compute_scores(binned, "variable", "lead", "model").sort("variable", "lead", maintain_order=True)

    @property
    def facts(self) -> dict[str, Any]:
        """The results as JSON-serialisable values, which `jumpflow evaluate` can print."""
        tables = {"scores": self.scores.to_dicts(), "by_lead": self.by_lead.to_dicts()}
        return tables | {"metrics": self.describe_metrics(), "notes": self.notes}

    def describe_metrics(self) -> str:
        """Return the scale of each column of `scores`."""
        return (
            "RMSE, MAE and CRPS are in each variable's own unit, on a linear scale. "
            + f"{LOG_ERROR_NOTE} " * bool(self.log_floors)
            + f"Coverage is the fraction of readings within the {100 * self.level:g}% interval."
        )

    def __repr__(self) -> str:
        wide = self.by_lead.pivot("model", index=["variable", "lead"], values="rmse")
        lines = formatting.format_section("Scores", self.scores.to_dicts())
        lines += [f"  {self.describe_metrics()}"]
        lines += formatting.format_section("RMSE by lead time, in each variable's own unit", wide.to_dicts())
        return "\n".join([*lines[1:], "", *map(formatting.replace_control_characters, self.notes)]).rstrip()

    def _compute_scores(self, cases: pl.DataFrame, *keys: str) -> pl.DataFrame:
        error = pl.col("point") - pl.col("value")
        return cases.group_by(keys, maintain_order=True).agg(
            forecasts=pl.len(),
            rmse=(error**2).mean().sqrt(),
            mae=error.abs().mean(),
            crps=pl.col("crps").mean(),
            coverage=pl.col("value").is_between("lower", "upper").mean(),
            **{"rmse_of_log": compute_log_rmse("point", self.log_floors)} if self.log_floors else {},
        )


def get_log_floors(scaler: DataScaler) -> dict[str, float]:
    """Return `Backtest.log_floors`."""
    return {variable.name: variable.floor for variable in scaler.variables if variable.floor is not None}


def compute_log_rmse(prediction: str, log_floors: dict[str, float]) -> pl.Expr:
    """Aggregate the log ratios of the columns `prediction` and `value`. It is null for a variable without a floor."""
    floor = pl.col("variable").replace_strict(log_floors, default=None, return_dtype=pl.Float64)
    ratio = pl.col(prediction).clip(floor) / pl.col("value").clip(floor)
    return (pl.when(floor.is_not_null()).then(ratio.log()) ** 2).mean().sqrt()


def backtest_forecaster(model: Forecaster, records: Records, horizon: float | None, level: float) -> Backtest:
    """Score a fitted model. The baselines have no other training data, so they are cross-validated in `records`."""
    scaler = model.scaler_
    cases, note = _choose_unseen_cases(model.fit_.profile, records, horizon)
    _check_has_cases(len(cases.targets))
    tables = [cases.tabulate_forecasts(model.name_, predict_distribution(model.predictor_, cases.request), level)]
    design = DesignMatrices.from_cases(cases)
    fold = assign_folds(cases.timeline, 4, cases.horizon, np.random.default_rng(0))
    origin_fold, target_fold = fold[cases.origins], fold[cases.targets]
    for name, is_linear in BASELINES.items():
        moments = np.empty((2, *cases.truth.shape))
        for number in np.unique(target_fold):
            train = design.select_cases((origin_fold != number) & (target_fold != number))
            moments[:, target_fold == number] = predict_baseline(
                train, design.select_cases(target_fold == number), is_linear
            )
        tables.append(cases.tabulate_forecasts(name, NormalDistribution(scaler, *moments), level))
    is_confounded = detect_confounding(cases.timeline).is_significant
    backtest = Backtest(pl.concat(tables), [note], level, get_log_floors(scaler))
    return _add_warnings(backtest, is_confounded, len(records.outliers))


def cross_validate_forecasters(
    models: dict[str, Forecaster], records: Records, layout: Layout, split: str, fold_count: int, level: float
) -> Backtest:
    """Fit every model on each fold's training part. The first model's horizon applies to all."""
    tables, is_confounded, outliers, log_floors = [], False, [records.outliers], dict[str, float]()
    for train, test, window in split_records(records, split, fold_count):
        fitted = {name: model.fit_records(train, layout) for name, model in models.items()}
        profile = next(iter(fitted.values())).fit_.profile
        scaler, is_confounded = profile.scaler, is_confounded or profile.spec.confounded
        log_floors = get_log_floors(scaler) | log_floors
        train = remove_training_outliers(train)
        test = profile.remove_outliers(test.drop_unknown_names(scaler.known_names))
        outliers += [train.outliers, test.outliers]
        cases = BacktestCases(test, scaler, profile.spec.horizon, window)
        if len(cases.targets):
            distributions = {
                name: predict_distribution(model.predictor_, cases.request) for name, model in fitted.items()
            }
            designs = [DesignMatrices.from_cases(part) for part in (BacktestCases(train, scaler, cases.horizon), cases)]
            for name, is_linear in BASELINES.items():
                distributions[name] = NormalDistribution(scaler, *predict_baseline(designs[0], designs[1], is_linear))
            tables += [
                cases.tabulate_forecasts(name, distribution, level) for name, distribution in distributions.items()
            ]
    _check_has_cases(len(tables))
    tested_on = "held-out subjects" if split == "subject" else "the period after its training data"
    note = f"Each of {fold_count} fits was tested on {tested_on}."
    return _add_warnings(
        Backtest(pl.concat(tables), [note], level, log_floors), is_confounded, pl.concat(outliers).n_unique()
    )


def split_records(records: Records, split: str, fold_count: int) -> Iterator[tuple[Records, Records, tuple[Any, Any]]]:
    """Yield training records, test records and a window of origins. By time, it covers each series' later half."""
    if split == "subject":
        ids = records.readings["id"].unique().sort().shuffle(seed=0)
        if len(ids) < fold_count:
            remedy = f"Use {cite_parameter('split', 'time')}."
            raise JumpflowError(f"{fold_count} folds need as many subjects, and there are {len(ids)}. {remedy}")
        for fold in range(fold_count):
            is_held_out = pl.col("id").is_in(ids.gather_every(fold_count, fold).implode())
            yield records.filter_series(~is_held_out), records.filter_series(is_held_out), (-np.inf, np.inf)
        return
    cutoffs = np.full((fold_count + 1, len(records.ids)), np.inf)
    for fold in range(fold_count):
        cutoffs[fold] = records.compute_time_quantiles(0.5 + 0.5 * fold / fold_count)
    for fold in range(fold_count):
        yield records.truncate_series(cutoffs[fold]), records, (cutoffs[fold], cutoffs[fold + 1])


def _choose_unseen_cases(profile: DataProfile, records: Records, horizon: float | None) -> tuple[BacktestCases, str]:
    """Return the cases whose readings were not in training, or all cases if there are none, and a note on them."""
    step_count = horizon / profile.scaler.median_interval if horizon else profile.spec.horizon
    known_times, known_count = find_known_times(records, profile.series_hashes or [])
    cases = BacktestCases(records, profile.scaler, step_count, (known_times, np.inf))
    if not known_count:  # The hashes do not recognise a part of a training series.
        return cases, IN_SAMPLE_WARNING
    if len(cases.targets):
        return cases, f"The {known_count:,} readings that the model was trained on are not scored."
    return BacktestCases(records, profile.scaler, step_count), TRAINING_DATA_WARNING


def _check_has_cases(count: int) -> None:
    if not count:
        raise JumpflowError("A backtest needs series with readings at two or more times.")


def _add_warnings(backtest: Backtest, is_confounded: bool, outlier_count: int) -> Backtest:
    """Add a warning for each variable on which a baseline is the best."""
    best = backtest.scores.unique("variable", keep="first", maintain_order=True)
    lost = best.filter(pl.col("model").is_in(list(BASELINES))).select("variable", "model").rows()
    warnings = [
        f"No model beats the baseline '{name}' on {variable}, by RMSE in its own unit." for variable, name in lost
    ]
    if outlier_count:
        warnings.append(f"{outlier_count:,} {OUTLIER_NOTE}, and neither used nor scored.")
    return replace(backtest, notes=[*warnings, *backtest.notes, *[LEAKAGE_WARNING] * is_confounded])
