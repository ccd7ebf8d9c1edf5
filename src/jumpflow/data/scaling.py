"""Names and scales learned from the training tables, which convert between the user's units and a model's."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from jumpflow import limits
from jumpflow.data.daily_clock import DailyClock
from jumpflow.data.names import match_name
from jumpflow.data.records import KnownNames, encode_names
from jumpflow.data.statistics import DatasetStatistics
from jumpflow.errors import TableError

MAX_ABS_Z_SCORE = 1e6  # Its square is still finite in float32.
MAX_COVARIATE_Z_SCORE = 10


@dataclass(frozen=True)
class VariableScaler:
    """The standardisation of one variable.

    Attributes:
        floor: On a log scale, the value that replaces 0. `None` on a linear scale.
        change: The typical change between consecutive readings, in standardised units.
        concentration: Whether the variable is near 0 until a dose is given.
        low, high: The extremes of the training readings, in the user's units.
    """

    name: str
    center: float
    scale: float
    floor: float | None
    change: float
    concentration: bool
    low: float
    high: float

    @classmethod
    def from_moments(cls, row: dict[str, Any], has_doses: bool) -> Self:
        """Choose a log scale for a concentration, and for values that span several decades."""
        sd, log_sd = math.sqrt(row["value_var"]), math.sqrt(row["log_var"] or 0)
        is_positive = row["value_min"] >= 0 and row["log_n"] >= 0.7 * row["value_n"] and row["log_n"] >= 10
        starts_at_zero = has_doses and is_positive and (row["undosed_mean"] or 0) < 0.1 * math.exp(row["log_mean"])
        if is_positive and (log_sd > 0.4 if starts_at_zero else log_sd > 1 and sd > 0.9 * row["value_mean"]):
            center, scale, floor, change = row["log_mean"], log_sd, math.exp(row["log_min"]) / 2, row["logchange_mean"]
        else:
            center, floor, change = row["value_mean"], None, row["change_mean"]
            scale = sd if sd > 1e-12 * abs(center) else abs(center) or 1.0
        change = float(np.clip(1.25 * change / scale, 1e-3, 1)) if change else 0.3
        is_concentration = bool(starts_at_zero and floor)
        return cls(row["variable"], center, scale, floor, change, is_concentration, row["value_min"], row["value_max"])

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Convert from the user's units to standardised units."""
        transformed = values if self.floor is None else np.log(np.where(values <= 0, self.floor, values))
        return np.clip((transformed - self.center) / self.scale, -MAX_ABS_Z_SCORE, MAX_ABS_Z_SCORE)

    def decode_values(self, values: np.ndarray) -> np.ndarray:
        """Convert from standardised units to the user's units."""
        values = values.astype(np.float64) * self.scale + self.center
        return values if self.floor is None else np.exp(np.minimum(values, 300))


@dataclass(frozen=True)
class DoseScaler:
    """The scale of one intervention, and summaries of its training doses in the user's units.

    Attributes:
        unit: The amount that a model receives as 1.
        impulse, rate: The root mean square of the non-zero impulses and rates, or 0 if there are none.
        events: The number of dose records.
    """

    name: str
    unit: float
    impulse: float
    rate: float
    impulses_per_time: float
    amount_per_time: float
    events: float

    @classmethod
    def from_moments(cls, row: dict[str, Any], median_interval: float, total_span: float) -> Self:
        impulse, rate = (
            math.hypot(row[f"{form}_mean"] or 0, math.sqrt(row[f"{form}_var"] or 0)) for form in ("impulse", "rate")
        )
        per_time = (row["impulse_n"] / total_span, row["total_n"] * row["total_mean"] / total_span)
        return cls(row["name"], impulse or rate * median_interval or 1.0, impulse, rate, *per_time, row["total_n"])


@dataclass(frozen=True)
class CovariateScaler:
    """One input of a model: a number, or the indicator of a category's `level`. A missing value is 0, the mean."""

    name: str
    level: str | None
    center: float
    scale: float


@dataclass(frozen=True)
class DataScaler:
    """The variables, interventions and covariates in a model's order.

    Attributes:
        median_interval: The median time between consecutive readings, which is a model's unit of time.
        daily_clock: The time of day as inputs, which follow `covariates`.
    """

    variables: list[VariableScaler]
    interventions: list[DoseScaler]
    covariates: list[CovariateScaler]
    median_interval: float
    daily_clock: DailyClock | None = None

    @classmethod
    def from_statistics(cls, statistics: DatasetStatistics) -> Self:
        if statistics.variables.is_empty():
            raise TableError("The observations hold no readings. Give a table with id, time and measured values.")
        interval, doses = statistics.median_interval or 1.0, statistics.interventions
        limits.check_limit("variables", len(statistics.variables), "Keep fewer variables.")
        limits.check_limit("kinds of intervention", len(doses), "Keep fewer interventions.")
        limits.check_limit("columns", len(statistics.covariates), "Keep fewer covariates, or group their categories.")
        total_span = max(statistics.span, interval)
        interventions = [DoseScaler.from_moments(row, interval, total_span) for row in doses.iter_rows(named=True)]
        has_doses = bool(interventions) and (doses["dose_min"] >= 0).all()
        frequencies = statistics.covariates.with_columns(
            frequency=pl.col("value_n") / pl.col("value_n").sum().over("covariate")
        )
        covariates = [
            CovariateScaler(name, level, *((mean, math.sqrt(variance) or 1.0) if level is None else (frequency, 1.0)))
            for name, level, _, mean, variance, frequency in frequencies.drop("value_min", "value_max").iter_rows()
            if (variance > 1e-20 * mean**2 if level is None else frequency < 1)
        ]
        variables = [VariableScaler.from_moments(row, has_doses) for row in statistics.variables.iter_rows(named=True)]
        return cls(variables, interventions, covariates, interval)

    @property
    def variable_names(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def intervention_names(self) -> list[str]:
        return [intervention.name for intervention in self.interventions]

    @property
    def covariate_names(self) -> list[str]:
        """The covariates' names, once each, however many levels they have."""
        return list(dict.fromkeys(covariate.name for covariate in self.covariates))

    @property
    def known_names(self) -> KnownNames:
        numeric = [covariate.name for covariate in self.covariates if covariate.level is None]
        return KnownNames(self.variable_names, self.intervention_names, numeric)

    @property
    def amount_units(self) -> np.ndarray:
        """By intervention, the user's amount that a model receives as an impulse of 1."""
        return np.array([intervention.unit for intervention in self.interventions])

    @property
    def rate_units(self) -> np.ndarray:
        """By intervention, the user's rate that a model receives as 1: one amount unit per median interval."""
        return self.amount_units / self.median_interval

    @property
    def has_impulses(self) -> np.ndarray:
        """By intervention, whether its dose is an impulse. Otherwise training had only rates, and it is a held rate."""
        return np.array([intervention.impulse > 0 for intervention in self.interventions], bool)

    @property
    def dose_units(self) -> np.ndarray:
        """By intervention, the amount unit or the rate unit, according to `has_impulses`."""
        return np.where(self.has_impulses, self.amount_units, self.rate_units)

    def encode_covariates(self, table: pl.DataFrame) -> np.ndarray:
        """Return one row of standardised covariates for each row of `table`."""
        encoded = np.zeros((len(table), len(self.covariates)))
        for name in self.covariate_names:
            if (header := match_name(name, table.columns)) is None:
                continue
            cells = table[header]
            scalers = {index: scaler for index, scaler in enumerate(self.covariates) if scaler.name == name}
            if levels := [scaler.level for scaler in scalers.values() if scaler.level is not None]:
                cells = cells.cast(pl.String).fill_null("")
                texts = cells.unique().to_list()
                matches = [match_name(text, levels) if text else None for text in texts]
                level_index = np.array([np.nan if match is None else levels.index(match) for match in matches])
                numbers = level_index[encode_names(cells, texts)]
            else:
                numbers = cells.cast(pl.Float64).to_numpy()
            for index, scaler in scalers.items():
                values = numbers if scaler.level is None else numbers == levels.index(scaler.level)
                encoded[:, index] = np.where(np.isnan(numbers), 0, (values - scaler.center) / scaler.scale)
        return encoded.clip(-MAX_COVARIATE_Z_SCORE, MAX_COVARIATE_Z_SCORE)

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Convert to standardised units. The last axis is the variable."""
        return np.stack([scaler.encode_values(values[..., index]) for index, scaler in enumerate(self.variables)], -1)

    def decode_values(self, values: np.ndarray) -> np.ndarray:
        """Convert to the user's units. The last axis is the variable."""
        return np.stack([scaler.decode_values(values[..., index]) for index, scaler in enumerate(self.variables)], -1)
