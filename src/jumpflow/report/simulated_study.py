"""A study's readings, beside replicates of it that are simulated from its doses and covariates alone."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from jumpflow.data.queries import build_query
from jumpflow.data.records import IS_HELD_RATE, Records, encode_names
from jumpflow.prediction.forecast import predict_distribution
from jumpflow.prediction.predictor import Predictor
from jumpflow.prediction.request import PredictionRequest, compute_query_times

MAX_CHECKED_VALUES = 20_000  # Reading times, multiplied by the number of variables.
MAX_HORIZON_COUNT = 8  # How far into a series a model without equations is simulated.
SIMULATED_VALUE_COUNT, REPLICATE_COUNT_RANGE = 1_000_000, (200, 500)
_EVENT_KEYS = ["id", "time", "order"]


@dataclass(frozen=True)
class SimulatedStudy:
    """Every array has a first axis for the rows of `readings`.

    Attributes:
        records: The series that `readings` come from, up to the last of them.
        readings: `READINGS` sorted by id and time, with `age`, the time since the series' first record, and
            `time_after_dose`, which is null before the first dose.
    """

    predictor: Predictor
    records: Records
    readings: pl.DataFrame

    @classmethod
    def from_records(cls, predictor: Predictor, records: Records) -> Self:
        """Beyond `MAX_CHECKED_VALUES`, it takes a random sample of the series."""
        readings = records.readings.join(tabulate_start_times(records), "id")
        readings = readings.with_columns(age=pl.col("time") - pl.col("start")).drop("start")
        if not predictor.can_extrapolate:
            first_age = pl.col("age").min().over("id")
            readings = readings.filter(pl.col("age") <= first_age + MAX_HORIZON_COUNT * predictor.profile.horizon)
        ranks = readings["id"].unique().sort().shuffle(seed=0).to_frame().with_row_index("rank")
        events = readings.select(_EVENT_KEYS).unique().join(ranks, "id").sort("rank", "time", "order")
        events = events.head(MAX_CHECKED_VALUES // len(predictor.profile.scaler.variables))
        readings = readings.join(events, _EVENT_KEYS, "semi").sort(*_EVENT_KEYS, "variable")
        records = records.filter_series(pl.col("id").is_in(readings["id"].unique().implode()))
        end_times = readings.group_by("id").agg(pl.col("time").max()).sort("id")["time"].to_numpy()
        return cls(predictor, records.truncate_series(end_times), _add_time_after_dose(readings, records))

    @cached_property
    def variable_index(self) -> np.ndarray:
        return encode_names(self.readings["variable"], self.predictor.profile.scaler.variable_names)

    @cached_property
    def floor(self) -> np.ndarray:
        """The value that stands for 0 on a log scale, or NaN for a variable on a linear scale."""
        floors = [variable.floor or np.nan for variable in self.predictor.profile.scaler.variables]
        return np.array(floors)[self.variable_index]

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper limits of quantification, or infinities.

        A table gives a limit only with a censored reading. The others take the tightest limit of the same subject and
        variable, or else the variable's most frequent one.
        """

        def find_limits(sign: int) -> np.ndarray:
            limit = pl.when(pl.col("censored") == sign).then(sign * pl.col("value"))
            most_frequent = limit.drop_nulls().mode().max().over("variable")
            limits = pl.coalesce(limit.max().over("id", "variable"), most_frequent, -np.inf)
            return sign * self.readings.select(limits).to_series().to_numpy()

        return find_limits(1), find_limits(-1)

    @cached_property
    def population_prediction(self) -> np.ndarray:
        """The point forecast from the doses and covariates alone."""
        return self.select_readings(predict_distribution(self.predictor, self._population_request).point)

    @cached_property
    def replicates(self) -> np.ndarray:
        """The simulated readings, with measurement noise and without censoring, by reading and replicate."""
        request, rng = self._population_request, np.random.default_rng(0)
        value_count = max(len(request.time), 1) * len(self.predictor.profile.scaler.variables)
        count = int(np.clip(SIMULATED_VALUE_COUNT // value_count, *REPLICATE_COUNT_RANGE))
        replicates = self.select_readings(self.predictor.sample_trajectories(request, count, rng, with_noise=True))
        return np.where(np.isfinite(replicates), replicates, np.nan)

    @cached_property
    def request(self) -> PredictionRequest:
        """One query for each event that has a reading."""
        events = self.readings.select(_EVENT_KEYS).unique(maintain_order=True)
        times = compute_query_times(self.records, events, self.predictor.profile.scaler.median_interval)
        series = self.records.find_series_indices(events["id"])
        return PredictionRequest(self.records, build_query(self.records, series, times.to_numpy()))

    def select_readings(self, values: np.ndarray) -> np.ndarray:
        """Return each reading's element of `values`, whose first axis is that of `request` and last the variable."""
        query_index = self.readings.select(pl.struct(_EVENT_KEYS).rle_id()).to_series().to_numpy()
        return values[query_index, ..., self.variable_index]

    @property
    def _population_request(self) -> PredictionRequest:
        return withhold_readings(self.request)


def withhold_readings(request: PredictionRequest) -> PredictionRequest:
    """Return the same queries, which use none of the readings."""
    return PredictionRequest(request.records, request.query, cutoff=np.full(len(request.time), -np.inf))


def tabulate_start_times(records: Records) -> pl.DataFrame:
    """Return each `id`, in order, with the time of its first reading or dose as `start`."""
    events = pl.concat([table.select("id", "time") for table in (records.readings, records.doses)])
    return events.group_by("id").agg(start=pl.col("time").min()).sort("id")


def _add_time_after_dose(readings: pl.DataFrame, records: Records) -> pl.DataFrame:
    """A dose is an impulse or the start of an infusion. A reading that precedes a dose at its time is a trough."""
    doses = records.doses.filter(~IS_HELD_RATE, pl.coalesce("rate", "amount") != 0)
    events = pl.concat([readings, doses.select(*_EVENT_KEYS, dose_time="time")], how="diagonal")
    events = events.sort(_EVENT_KEYS, maintain_order=True)
    events = events.with_columns(time_after_dose=pl.col("time") - pl.col("dose_time").forward_fill().over("id"))
    return events.drop_nulls("variable").drop("dose_time")
