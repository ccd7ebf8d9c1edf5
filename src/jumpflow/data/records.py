"""The validated content of a set of tables, in one schema and in the user's units."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from jumpflow.data.time_axis import TimeAxis
from jumpflow.errors import TableError, cite_parameter

type Notes = Counter[str]
"""The number of rows or cells that were skipped, merged or added, by cause."""

_KEY_TYPES = {"id": pl.String, "time": pl.Float64, "order": pl.Int32}
EVENT_KEYS = pl.Schema(_KEY_TYPES)
READINGS = pl.Schema({**_KEY_TYPES, "variable": pl.String, "value": pl.Float64, "censored": pl.Int8})
DOSES = pl.Schema(
    {**_KEY_TYPES, "name": pl.String, "amount": pl.Float64, "rate": pl.Float64, "end": pl.Float64, "mode": pl.Int8}
)
STEADY_STATES = pl.Schema([*DOSES.items(), ("duration", pl.Float64), ("interval", pl.Float64)])
IS_HELD_RATE = pl.col("rate").is_not_null() & pl.col("end").is_null()
_FRAME_FIELDS = ("readings", "doses", "covariates", "resets", "steady_states", "outliers")
_MAX_DICTIONARY_LOOKUPS = 1000  # Fewer cost less than one call of Polars.
_SIZE_LABELS = ("series", "readings", "interventions")


class DoseMode(IntEnum):
    """How a mechanistic model's bioavailability and modelled rate or duration apply to a dose, as in rxode2."""

    DEFAULT = 0  # An impulse takes any modelled rate or duration. An infusion keeps its duration.
    FIXED_RATE = 1  # The table gave an amount and a rate, so bioavailability scales the duration.
    MODELLED = 2  # RATE is -1 or -2. Models without equations receive an impulse.
    BOLUS = 3  # RATE is 0 in a table where other doses are modelled.


def conform_to_schema(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Return `frame` with exactly the columns of `schema`. An absent code, such as `order`, is 0, and a value null."""
    columns = frame.to_dict()
    return pl.DataFrame(
        [
            columns[name].cast(dtype)
            if name in columns
            else repeat_value(0 if name in ("order", "censored", "mode") else None, len(frame), dtype).alias(name)
            for name, dtype in schema.items()
        ]
    )


def repeat_value(value: float | str | None, count: int, dtype: pl.DataType | type[pl.DataType]) -> pl.Series:
    """Return a constant column. For few rows this is several times faster than `pl.repeat`, which runs a query."""
    return pl.Series([value], dtype=dtype).new_from_index(0, count)


@dataclass(frozen=True)
class KnownNames:
    """The names in a fitted model's training tables. Before fitting the fields are `None`, which accepts any name."""

    variables: list[str] | None = None
    interventions: list[str] | None = None
    numeric_covariates: list[str] | None = None


@dataclass(frozen=True)
class Records:
    """A set of series.

    Attributes:
        readings: One row per value. `order` ranks events at one time; within one order, readings precede doses.
        doses: An impulse has an `amount`. An infusion has a `rate` and an `end`. A held rate has no `end`.
            `mode` is a `DoseMode`.
        covariates: `id`, the `time` from which the row applies (-inf if static), then numbers or categories.
        resets: The events at which a series returns to its initial state.
        steady_states: Doses that were repeated every `interval` before a reset. An infusion has a `duration`.
        replicates: The distinct values of which a row of `readings` is the average.
        outliers: Rows that `jumpflow.data.outliers` removed from `readings`. They still set the forecast origin.
        extra_ids: Ids that may have no other record: those of the labels, the query and skipped rows.
        notes: The number of rows that were skipped, merged or added, by cause.
        id_type: The type of the ids in results.
        is_doses_omitted: Whether the caller gave no table that could hold interventions.
        units: As `Layout.units`, for the names whose tables state a unit.
    """

    time_axis: TimeAxis
    # Cloning an empty frame is far cheaper than building one from its schema.
    readings: pl.DataFrame = field(default_factory=READINGS.to_frame().clone)
    doses: pl.DataFrame = field(default_factory=DOSES.to_frame().clone)
    covariates: pl.DataFrame = field(default_factory=EVENT_KEYS.to_frame().drop("order").clone)
    resets: pl.DataFrame = field(default_factory=EVENT_KEYS.to_frame().clone)
    steady_states: pl.DataFrame = field(default_factory=STEADY_STATES.to_frame().clone)
    replicates: pl.DataFrame = field(default_factory=READINGS.to_frame().clone)
    outliers: pl.DataFrame = field(default_factory=READINGS.to_frame().clone)
    extra_ids: list[pl.Series] = field(default_factory=list)
    notes: Notes = field(default_factory=Counter)
    id_type: pl.DataType = field(default_factory=pl.String)
    is_doses_omitted: bool = False
    units: dict[str, str] = field(default_factory=dict)

    @cached_property
    def ids(self) -> pl.Series:
        """The sorted ids of all the tables. A series index refers to this column."""
        columns = [frame["id"] for frame in (self.readings, self.doses, self.covariates)]
        parts = [column.unique() for column in (*columns, *self.extra_ids) if len(column)]
        return pl.concat([columns[0].clear(), *parts]).unique().sort().alias("id")

    @cached_property
    def origin_times(self) -> np.ndarray:
        """The forecast origin of each series: the time of its last reading, else of its first dose, else 0."""
        origins = np.full(len(self.ids), np.nan if self.time_axis.is_datetime else 0.0)
        first_dose, last_reading = np.full((2, len(self.ids)), np.nan)
        np.fmin.at(first_dose, self.find_series_indices(self.doses["id"]), self.doses["time"].to_numpy())
        for frame in (self.readings, self.outliers):
            np.fmax.at(last_reading, self.find_series_indices(frame["id"]), frame["time"].to_numpy())
        for times in (first_dose, last_reading):
            np.copyto(origins, times, where=~np.isnan(times))
        if len(origins) and np.isnan(origins).all():
            raise TableError(
                f"No table has a date to forecast from. Add a reading or a dose, or pass {cite_parameter('at')}."
            )
        # Dates have no 0, so a series without records takes the latest origin of the others.
        return np.nan_to_num(origins, nan=np.nanmax(origins, initial=-np.inf))

    @cached_property
    def sorted_doses(self) -> pl.DataFrame:
        """The doses in a deterministic order, with `series`, `course` and `is_held` columns.

        `course` numbers the (name, series) pairs. A held rate's `end` and `last` are the time and order of the next
        held rate in its course.
        """
        doses, course = self.add_series_index(self.doses), pl.col("course")
        name_index = encode_names(doses["name"], doses["name"].unique().sort())
        doses = doses.with_columns(course=name_index * len(self.ids) + doses["series"].to_numpy(), is_held=IS_HELD_RATE)
        other_doses = doses.filter(~doses["is_held"]).sort("course", "time", "order", "amount", "rate", "end")
        if len(other_doses) == len(doses):
            return other_doses.with_columns(last=pl.lit(None, pl.Int32))
        if_continued = pl.when(course == course.shift(-1))
        held_rates = doses.filter("is_held").sort("course", "time", "order")
        held_rates = held_rates.with_columns(
            end=if_continued.then(pl.col("time").shift(-1)), last=if_continued.then(pl.col("order").shift(-1))
        )
        return pl.concat([held_rates, other_doses], how="diagonal")

    def expand_replicates(self) -> pl.DataFrame:
        """Return `readings`, with each average replaced by its `replicates`."""
        keys = [*EVENT_KEYS, "variable"]
        if self.replicates.is_empty():
            return self.readings
        return pl.concat(
            [self.readings.join(self.replicates, keys, "anti"), self.replicates.join(self.readings, keys, "semi")]
        )

    def find_series_indices(self, ids: pl.Series) -> np.ndarray:
        """Return the index of each of `ids` in `self.ids`."""
        return encode_names(ids, self.ids)

    def add_series_index(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with a `series` column of indices, which sort much faster than ids."""
        series = pl.Series("series", self.find_series_indices(frame["id"]))
        return frame.with_columns(series) if "series" in frame.columns else frame.hstack([series])

    def filter_series(self, predicate: pl.Expr) -> Self:
        """Return the series whose `id` satisfies `predicate`."""
        return self._filter_rows(predicate, self.ids.to_frame().filter(predicate)["id"])

    def compute_time_quantiles(self, probability: float) -> np.ndarray:
        """Return a quantile of each series' reading times, or infinity for a series without readings."""
        quantiles = self.readings.group_by("id").agg(pl.col("time").quantile(probability, "lower"))
        times = np.full(len(self.ids), np.inf)
        times[self.find_series_indices(quantiles["id"])] = quantiles["time"].to_numpy()
        return times

    def truncate_series(self, end_times: np.ndarray) -> Self:
        """Return the records at or before `end_times`, which has one time per series."""
        end_time = pl.col("id").replace_strict(self.ids, end_times, return_dtype=pl.Float64)
        return self._filter_rows(pl.col("time") <= end_time, self.ids)

    def drop_unknown_names(self, names: KnownNames) -> Self:
        """Return the records without the variables and interventions that are absent from `names`."""
        is_known_intervention = pl.col("name").is_in(names.interventions or [])
        return replace(
            self,
            readings=self.readings.filter(pl.col("variable").is_in(names.variables or [])),
            outliers=self.outliers.filter(pl.col("variable").is_in(names.variables or [])),
            doses=self.doses.filter(is_known_intervention),
            steady_states=self.steady_states.filter(is_known_intervention),
            extra_ids=[self.ids],
        )

    def count_records(self) -> dict[str, int]:
        """Return the numbers of series, readings and interventions, followed by the notes."""
        sizes = dict(zip(_SIZE_LABELS, (len(self.ids), len(self.readings), len(self.doses)), strict=True))
        return sizes | self.notes | {"series without a reading": len(self.ids) - self.readings["id"].n_unique()}

    def compute_hash(self) -> int:
        """Return a hash of every record, which does not depend on the order of the rows."""
        return sum(int(getattr(self, name).hash_rows(index).sum()) for index, name in enumerate(_FRAME_FIELDS))

    def format_summary(self) -> str:
        """Return `count_records` as one line."""
        return format_counts(self.count_records())

    def _filter_rows(self, predicate: pl.Expr, ids: pl.Series) -> Self:
        frames = {name: getattr(self, name).filter(predicate) for name in _FRAME_FIELDS}
        return replace(self, **frames, extra_ids=[ids])


def format_counts(counts: Mapping[str, int]) -> str:
    """Return a result of `Records.count_records` as one line, without the notes whose count is 0."""
    notes = [f"{count:,} {label}" for label, count in counts.items() if count and label not in _SIZE_LABELS]
    return "; ".join([", ".join(f"{counts[label]:,} {label}" for label in _SIZE_LABELS), *notes])


def encode_names(names: pl.Series, categories: pl.Series | list[str]) -> np.ndarray:
    """Return the index of each of `names` in `categories`."""
    if len(names) + len(categories) <= _MAX_DICTIONARY_LOOKUPS:
        indices = {name: index for index, name in enumerate(categories)}
        return np.array([indices[name] for name in names.to_list()], np.int64)
    return names.cast(pl.Enum(categories)).to_physical().to_numpy().astype(np.int64)
