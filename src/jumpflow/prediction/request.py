"""What a predictor is asked, and the table that answers it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from jumpflow.data.plans import apply_plan, list_chosen_interventions
from jumpflow.data.queries import QueryTable
from jumpflow.data.records import Records
from jumpflow.data.scaling import DataScaler
from jumpflow.data.timeline import Timeline
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.prediction import result_cache
from jumpflow.progress import ForecastProgress

MAX_CACHED_QUERIES, MAX_CACHED_RECORDS = 2000, 100_000


@dataclass(frozen=True)
class PredictionRequest:
    """Queries about one set of records. Each query uses only the records strictly before its time.

    Attributes:
        cutoff: By query, the time after which readings are withheld too. `-inf` withholds all of them.
        state: For a single series, what `Predictor.compute_state` returned for the time of its first event.
        context: If `state` has replaced earlier records, the records that determine the status.
        is_dosed: By series, whether it had an intervention before a plan or a state replaced any.
        is_cached: Whether `get_or_compute` keeps results for later requests with the same content.
        progress: Shared by the requests that are derived from this one. By default, it prints nothing.
    """

    records: Records
    query: QueryTable
    cutoff: np.ndarray | None = None
    state: Any = None
    context: Records | None = None
    is_dosed: np.ndarray | None = None
    progress: ForecastProgress = field(default_factory=ForecastProgress)
    is_cached: bool = False

    @cached_property
    def series(self) -> np.ndarray:
        """Each query's series index."""
        return self.records.find_series_indices(self.query.id)

    @cached_property
    def time(self) -> np.ndarray:
        return self.query.time.to_numpy()

    @property
    def status_request(self) -> Self:
        """The same queries about `context`, if there is one."""
        return self if self.context is None else self._context_request

    @cached_property
    def digest(self) -> bytes | None:
        """A hash of the request's content, or `None` if its results are not cached. A large request's never are."""
        tables = [self.records] if self.context is None else [self.records, self.context]
        record_count = sum(len(records.readings) + len(records.doses) for records in tables)
        if not self.is_cached or len(self.time) > MAX_CACHED_QUERIES or record_count > MAX_CACHED_RECORDS:
            return None
        contents = [[getattr(records, each.name) for each in fields(records)] for records in tables]
        return result_cache.compute_digest((contents, self.query.id, self.time, self.cutoff, self.state, self.is_dosed))

    def get_or_compute[Result](self, model: object, inputs: Any, compute: Callable[[], Result]) -> Result:
        """As `result_cache.get_or_compute`, for a result that also depends on this request."""
        return compute() if self.digest is None else result_cache.get_or_compute(model, (self.digest, inputs), compute)

    def find_dosed_series(self) -> np.ndarray:
        """Return whether each series has an intervention, recorded or planned."""
        is_dosed = np.zeros(len(self.records.ids), bool)
        is_dosed[self.records.find_series_indices(self.records.doses["id"])] = True
        return is_dosed if self.is_dosed is None else is_dosed | self.is_dosed

    def select_series(self, series: np.ndarray) -> Self:
        """Return the queries about the sorted indices `series`, in their order, with those series' records."""
        if len(series) == len(self.records.ids):
            return self
        rows = np.flatnonzero(np.isin(self.series, series))
        return replace(
            self,
            records=self.records.filter_series(pl.col("id").is_in(self.records.ids[series].implode())),
            query=QueryTable(*(part[rows] for part in self.query)),
            cutoff=None if self.cutoff is None else self.cutoff[rows],
            is_dosed=None if self.is_dosed is None else self.is_dosed[series],
        )

    def apply_plan(self, plan: pl.DataFrame, chosen: list[str] | None = None) -> Self:
        """Return this request with `plan` as the future of the `chosen` interventions, by default those it names."""
        chosen = list_chosen_interventions(self.records, [plan]) if chosen is None else chosen
        context = None if self.context is None else apply_plan(self.context, plan, chosen)
        records = apply_plan(self.records, plan, chosen)
        return replace(self, records=records, context=context, is_dosed=self.find_dosed_series())

    def apply_plans(self, plans: Mapping[str, pl.DataFrame]) -> dict[str, Self]:
        """Return this request under each plan. All replace the same interventions, so only their own rows differ."""
        chosen = list_chosen_interventions(self.records, plans.values())
        return {name: self.apply_plan(plan, chosen) for name, plan in plans.items()}

    def get_timeline(
        self, scaler: DataScaler, dtype: str = "float32", uses_clock: bool = False, with_run_in: bool = False
    ) -> Timeline:
        """Return the records' timeline. It is built once for each form."""
        key = id(scaler), dtype, uses_clock, with_run_in and not self.records.steady_states.is_empty()
        if key not in self._timelines:
            self._timelines[key] = scaler, build_timeline(self.records, scaler, dtype, uses_clock, with_run_in)
        return self._timelines[key][1]

    def get_any_timeline(self, scaler: DataScaler) -> Timeline:
        """Return a timeline without a run-in, in whichever precision one has been built."""
        forms = (key[1:] for key in self._timelines if key[0] == id(scaler) and not key[3])
        return self.get_timeline(scaler, *next(forms, ()))

    @cached_property
    def _context_request(self) -> Self:
        return replace(self, records=self.context or self.records, state=None, context=None)

    @cached_property
    def _timelines(self) -> dict[tuple[Any, ...], tuple[DataScaler, Timeline]]:
        return {}


def compute_query_times(records: Records, readings: pl.DataFrame, median_interval: float) -> pl.Series:
    """Return the time at which to predict each of `readings`.

    A query precedes every event at its time, so it is delayed slightly if its reading follows a dose or a reset then.
    """
    events = pl.concat([table.select("id", "time", "order") for table in (records.doses, records.resets)])
    first_events = events.group_by("id", "time").agg(first_order=pl.col("order").min())
    is_later = (pl.col("order") > pl.col("first_order")).fill_null(False)
    delay = pl.max_horizontal(1e-6 * median_interval, 1e-14 * pl.col("time").abs())
    joined = readings.join(first_events, ["id", "time"], "left", maintain_order="left")
    return joined.select(pl.col("time") + delay * is_later).to_series()
