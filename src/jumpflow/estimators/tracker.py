"""One series, followed as its records arrive."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Self

import narwhals as nw
import numpy as np
import polars as pl

from jumpflow.atomic_write import PathLike
from jumpflow.data.names import find_name_index
from jumpflow.data.records import IS_HELD_RATE, DoseMode, Records
from jumpflow.data.time_axis import Span
from jumpflow.data.timeline import check_step_counts
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.estimators.tracked_history import TrackedHistory
from jumpflow.estimators.tracker_file import read_tracker_file, write_tracker_file
from jumpflow.prediction.forecast import check_level, compute_forecast
from jumpflow.prediction.plan_objective import PlanSettings
from jumpflow.prediction.planning import Planner
from jumpflow.prediction.predictor import Predictor
from jumpflow.prediction.request import PredictionRequest
from jumpflow.prediction.targets import Ranges
from jumpflow.tables.plan_reader import read_plan, read_setpoints
from jumpflow.tables.reader_config import ReaderConfig
from jumpflow.tables.readers import Table
from jumpflow.tables.writers import convert_to_input_type

MAX_PENDING_RECORDS, MAX_READINGS_BEFORE_FORECAST = 128, 32
DEFAULT_DELAY_INTERVALS = 10  # The default `max_delay`, in median intervals.
_MUTABLE_ATTRIBUTES = ("metadata", "_history", "_planner", "_pending_readings", "_pending_doses", "_announced_doses")


class Tracker:
    """One series' state, from `Forecaster.track`. Its forecasts equal those from the whole history.

    New records are queued. Once no more may arrive for their time, they are merged into the state and discarded, so no
    cost grows with the history. Results are frames of the kind given to `track`, or else to the call, or else Polars.

    Attributes:
        metadata: JSON values of your own, which `save` stores with the state.
    """

    def __init__(
        self,
        predictor: Predictor,
        config: ReaderConfig,
        history: TrackedHistory,
        max_delay: float,
        frame_library: str | None,
    ):
        self._predictor, self._config, self._scaler = predictor, config, predictor.profile.scaler
        self._history, self._axis, self._planner = history, history.records.time_axis, Planner(predictor)
        self._id, self._max_delay, self._frame_library = history.records.ids[0], max_delay, frame_library
        self.metadata: dict[str, Any] = {}
        self._pending_readings: list[tuple[Any, ...]] = []
        self._pending_doses: list[tuple[Any, ...]] = []
        self._last_reading_time: float = max(history.context.readings["time"], default=-math.inf)
        # The time, name and whether it is an impulse, of each impulse or infusion that was recorded in advance.
        self._announced_doses: set[tuple[float, str, bool]] = set()

    @classmethod
    def from_records(
        cls, predictor: Predictor, config: ReaderConfig, records: Records, max_delay: Span | None, tables: list[Table]
    ) -> Self:
        """Start from `records`, which were read from `tables`."""
        if len(records.ids) > 1:
            raise JumpflowError(
                f"A tracker follows one series, and these tables hold {len(records.ids):,}. Filter them."
            )
        records = replace(records, extra_ids=[pl.Series([records.ids[0] if len(records.ids) else "series"])])
        delay = DEFAULT_DELAY_INTERVALS * predictor.profile.scaler.median_interval
        delay = delay if max_delay is None else records.time_axis.parse_span(max_delay, "max_delay", allow_zero=True)
        frames = (nw.from_native(table, pass_through=True) for table in tables)
        library = next((frame.implementation.value for frame in frames if hasattr(frame, "implementation")), None)
        self = cls(predictor, config, TrackedHistory.from_records(records), delay, library)
        self._announce_doses(records.doses)
        self._flush_pending_records()
        return self

    @classmethod
    def from_file(cls, predictor: Predictor, config: ReaderConfig, path: PathLike) -> Self:
        """Continue from a file that `save` wrote."""
        history, plan, values = read_tracker_file(path, predictor)
        self = cls(predictor, config, history, values["max_delay"], values["frame_library"])
        self._planner.previous_plan, self._announced_doses = plan, set(map(tuple, values["announced_doses"]))
        self.metadata = values["metadata"]
        return self

    @property
    def series_id(self) -> str:
        """The `id` for tables with absolute times: that of the history, or `series` if there was none."""
        return self._id

    @property
    def outlier_count(self) -> int:
        """The number of readings set aside, as of the last forecast or plan."""
        return self._history.outlier_count

    def count_retained_records(self) -> int:
        """Merge the queued records, and return the number of readings and doses that the state does not replace."""
        self._flush_pending_records(MAX_READINGS_BEFORE_FORECAST)
        return len(self._history.records.readings) + len(self._history.records.doses)

    def copy(self) -> Self:
        """Return an independent tracker in the same state. It shares the model and the immutable tables."""
        duplicate = copy.copy(self)
        for name in _MUTABLE_ATTRIBUTES:
            setattr(duplicate, name, copy.copy(getattr(self, name)))
        return duplicate

    def observe(self, time: float | datetime, readings: Mapping[str, float | None]) -> None:
        """Add readings.

        Args:
            time: Of the same kind as the training tables' times.
            readings: Values by variable. `None` and NaN mean not measured.

        Raises:
            JumpflowError: If `time` is more than `max_delay` before the latest reading, or a name or value is invalid.
        """
        numeric_time, names = self._convert_time(time), self._scaler.variable_names
        values = {
            names[find_name_index(name, names, "variable", "readings")]: value for name, value in readings.items()
        }
        measured = {
            name: _check_finite(value) for name, value in values.items() if value is not None and value == value
        }
        if measured:
            self._check_gap(numeric_time)
            self._pending_readings += [(self._id, numeric_time, 0, name, value, 0) for name, value in measured.items()]
            self._last_reading_time = max(self._last_reading_time, numeric_time)
        if len(self._pending_readings) + len(self._pending_doses) >= MAX_PENDING_RECORDS:
            self._flush_pending_records()

    def dose(
        self,
        time: float | datetime,
        name: str,
        amount: float | None = None,
        rate: float | None = None,
        duration: Span | None = None,
    ) -> None:
        """Add an intervention, given or planned, as a row of the interventions table would.

        A held rate replaces the one of the same time and name. So does an impulse or infusion, if the earlier one was
        recorded before a reading at or after its time; otherwise they add up.

        Raises:
            JumpflowError: Without exactly one of `amount` and `rate`, or if `time` is more than `max_delay` before the
                latest reading.
        """
        if (amount is None) == (rate is None):
            raise JumpflowError("A dose has exactly one of `amount` and `rate`, and optionally a `duration`.")
        start, names, end = self._convert_time(time), self._scaler.intervention_names, None
        name, size = (
            names[find_name_index(name, names, "intervention", "name")],
            _check_finite(rate if amount is None else amount),
        )
        if duration is not None:
            span = self._axis.parse_span(duration, "duration")
            size, amount, end = size if amount is None else size / span, None, start + span
        is_held, key = amount is None and end is None, (start, name, amount is not None)
        is_revision = is_held or key in self._announced_doses
        if not is_held:
            (self._announced_doses.add if start > self._last_reading_time else self._announced_doses.discard)(key)
        sizes = (None, size) if amount is None else (size, None)
        self._pending_doses.append((self._id, start, 0, name, *sizes, end, DoseMode.DEFAULT, is_revision))

    def schedule(self, inputs: Table) -> None:
        """Record known future inputs, such as a weather forecast, in place of the recorded future of the same names.

        Args:
            inputs: A table in the form of a plan. Without `id`, its times count from the last reading.
        """
        self._flush_pending_records(MAX_READINGS_BEFORE_FORECAST)
        if len(plan := read_plan(inputs, self._history.records, self._config)):
            self._history.replace_future(plan)
            self._announce_doses(plan)

    def forecast(
        self,
        horizon: Span | None = None,
        plan: Table | None = None,
        level: float | Sequence[float] = 0.9,
        *,
        step: Span | None = None,
    ) -> Table:
        """Forecast from the last reading. `horizon`, `level` and `step` are as in `Forecaster.forecast`.

        Args:
            plan: For this forecast alone, the future of the interventions that it names.

        Returns:
            The table that `Forecaster.forecast` returns.
        """
        check_level(level)
        request = self._build_request(horizon, step)
        if plan is not None:
            request = request.apply_plan(read_plan(plan, request.records, self._config))
        return self._convert_result(compute_forecast(self._predictor, request, level), plan)

    def plan(
        self,
        *,
        target: Ranges | None = None,
        dose: Ranges,
        dose_at: Iterable[Span] | None = None,
        horizon: Span | None = None,
        step: Span | None = None,
        setpoints: Table | None = None,
        weight: Mapping[str, float] | None = None,
        move_limit: Mapping[str, float] | None = None,
        move_cost: Mapping[str, float] | None = None,
        input_cost: Mapping[str, float] | None = None,
    ) -> Table:
        """Choose doses as `Forecaster.plan` does. The search for held rates starts from the previous plan.

        The plan is not recorded: pass what is applied to `dose`.
        """
        request = self._build_request(horizon, step)
        setpoint_rows = read_setpoints(setpoints, request.records, self._config)
        settings = PlanSettings(target, dose, dose_at, setpoint_rows, weight, move_limit, move_cost, input_cost)
        return self._convert_result(self._planner.choose_plan(request, settings)[0], setpoints)

    def save(self, path: PathLike) -> None:
        """Write the state, which `Forecaster.load_tracker` continues from. It holds the series' recent records."""
        self._flush_pending_records(MAX_READINGS_BEFORE_FORECAST)
        values = {
            "max_delay": self._max_delay,
            "frame_library": self._frame_library,
            "announced_doses": sorted(self._announced_doses),
            "metadata": self.metadata,
        }
        write_tracker_file(path, self._predictor, self._history, self._planner.previous_plan, values)

    def _announce_doses(self, doses: pl.DataFrame) -> None:
        future = doses.filter(pl.col("time") > self._last_reading_time, ~IS_HELD_RATE)
        self._announced_doses.update(future.select("time", "name", pl.col("rate").is_null()).rows())

    def _build_request(self, horizon: Span | None, step: Span | None) -> PredictionRequest:
        self._flush_pending_records(MAX_READINGS_BEFORE_FORECAST)
        return self._history.build_request(
            self._predictor.profile.horizon if horizon is None else self._axis.parse_span(horizon, "horizon"),
            self._scaler.median_interval if step is None else self._axis.parse_span(step, "step"),
        )

    def _convert_result(self, result: pl.DataFrame, table: Table | None) -> Table:
        if self._frame_library in ("pandas", "pyarrow"):
            table = nw.from_dict({"id": []}, backend=self._frame_library).to_native()  # type: ignore[arg-type]
        return result if self._frame_library == "polars" else convert_to_input_type(result, table)

    def _convert_time(self, time: float | datetime) -> float:
        numeric_time = self._axis.convert_time(time)
        if numeric_time < self._last_reading_time - self._max_delay:
            raise JumpflowError(
                f"time={time} is more than {self._max_delay:g}{self._axis.unit_name} before the latest reading. "
                f"Track the whole history again, with a longer {cite_parameter('max_delay')}."
            )
        return numeric_time

    def _check_gap(self, time: float) -> None:
        """After a reading with a mistyped time, every correct record would be too late."""
        if math.isfinite(gap := time - self._last_reading_time):
            check_step_counts(np.array([gap / self._scaler.median_interval]), self._scaler.median_interval)

    def _flush_pending_records(self, max_final_times: int = 1) -> None:
        final_time = self._last_reading_time - self._max_delay
        self._history.add_records(self._pending_readings, self._pending_doses)
        self._pending_readings, self._pending_doses = [], []
        self._announced_doses = {key for key in self._announced_doses if key[0] >= final_time}
        self._history.advance_state(self._predictor, final_time, max_final_times)


def _check_finite(value: Any) -> float:
    if isinstance(value, str) or not math.isfinite(value):
        raise JumpflowError(f"{value!r} is not a finite number.")
    return float(value)
