"""The forecasts that a backtest makes: from past readings, of the readings that followed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from jumpflow.data.queries import build_query
from jumpflow.data.records import Records
from jumpflow.data.scaling import DataScaler
from jumpflow.data.splits import select_backtest_targets
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.prediction.predictor import PredictiveDistribution
from jumpflow.prediction.request import PredictionRequest

MAX_ORIGINS, MAX_TARGETS_PER_ORIGIN, MAX_SIMULATED_STEPS = 2000, 24, 100_000
CRPS_PROBABILITIES = (np.arange(40) + 0.5) / 40


def compute_central_width(scaler: DataScaler, distribution: PredictiveDistribution) -> np.ndarray:
    """Return the standardised width of the central 68% interval, which for a normal distribution is two deviations."""
    low, high = (scaler.encode_values(distribution.compute_quantile(probability)) for probability in (0.159, 0.841))
    return high - low


@dataclass
class BacktestCases:
    """Forecasts up to `horizon` median intervals ahead, from readings within each series' `window` of times.

    A forecast knows the doses that were recorded after its origin, but no later reading.

    Attributes:
        origins, targets: Each case's rows in `timeline`.
    """

    records: Records
    scaler: DataScaler
    horizon: float
    window: tuple[Any, Any] = (-np.inf, np.inf)
    max_origins: int = MAX_ORIGINS

    def __post_init__(self) -> None:
        timeline = self.timeline = build_timeline(self.records, self.scaler, "float64")
        start, end = (np.broadcast_to(bound, len(timeline.starts))[timeline.series] for bound in self.window)
        last_time = timeline.time[timeline.last_observed_row[timeline.starts + timeline.lengths - 1]][timeline.series]
        origins = np.flatnonzero(
            timeline.is_observed & (timeline.time >= start) & (timeline.time < np.minimum(end, last_time))
        )
        count = int(min(max(MAX_SIMULATED_STEPS / self.horizon, 100), self.max_origins))
        origins = np.sort(np.random.default_rng(0).permutation(origins)[:count])
        origins, targets = select_backtest_targets(timeline, origins, self.horizon, MAX_TARGETS_PER_ORIGIN)
        is_later = timeline.time[targets] > timeline.time[origins]
        self.origins, self.targets = origins[is_later], targets[is_later]

    @cached_property
    def truth(self) -> np.ndarray:
        """The standardised readings, by case and variable."""
        return self.timeline.get_exact_readings(self.targets)

    @cached_property
    def lead(self) -> np.ndarray:
        """Each case's lead time, in the user's unit."""
        return self.timeline.time[self.targets] - self.timeline.time[self.origins]

    @cached_property
    def request(self) -> PredictionRequest:
        query = build_query(self.records, self.timeline.series[self.targets], self.timeline.time[self.targets])
        return PredictionRequest(self.records, query, cutoff=self.timeline.time[self.origins])

    def tabulate_forecasts(self, name: str, distribution: PredictiveDistribution, level: float) -> pl.DataFrame:
        """Return a row for each reading forecast. Values and times are in the user's units."""
        timeline, scaler = self.timeline, self.scaler
        truth, (case, variable) = scaler.decode_values(self.truth), np.nonzero(np.isfinite(self.truth))
        floors = np.array([variable_scaler.floor or np.nan for variable_scaler in scaler.variables])
        truth[np.isclose(truth, floors, rtol=1e-9, atol=0)] = 0  # A log scale stores 0 as its floor.
        errors = (
            (probability, truth - distribution.compute_quantile(probability)) for probability in CRPS_PROBABILITIES
        )
        width = compute_central_width(scaler, distribution)
        columns = {
            "value": truth,
            "point": distribution.point,
            "lower": distribution.compute_quantile((1 - level) / 2),
            "upper": distribution.compute_quantile((1 + level) / 2),
            "crps": 2
            * sum(error * (probability - (error < 0)) for probability, error in errors)
            / len(CRPS_PROBABILITIES),
            "residual": 2 * (self.truth - scaler.encode_values(distribution.point)) / np.maximum(width, 1e-12),
        }
        series, time = self.request.series[case], self.request.time[case]
        keys = {
            "model": pl.repeat(name, len(case), eager=True),
            "id": self.records.ids[series],
            "time": self.records.time_axis.format_times(time),
            "age": time - timeline.time[timeline.starts[series]],
            "lead": self.lead[case],
            "next": (timeline.last_observed_row[self.targets - 1] == self.origins)[case],
            "variable": pl.Series(scaler.variable_names)[variable],
        }
        return pl.DataFrame(keys | {column: values[case, variable] for column, values in columns.items()})
