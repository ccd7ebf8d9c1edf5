"""Times and spans as 64-bit numbers in one unit, whether the tables hold numbers or dates."""

import math
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from jumpflow.errors import JumpflowError, cite_parameter

type Span = float | str | timedelta

_UNIT_NAMES = {
    0.001: "ms millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "w wk week weeks",
}
SECONDS_PER_DAY = 86_400
SECONDS_PER_UNIT = {name: seconds for seconds, names in _UNIT_NAMES.items() for name in names.split()}
CLOCK_TIME_PATTERN = r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"
_QUANTITY_PATTERN = r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) *([a-z]+),? *"
_ISO_DURATION_PATTERN = r"p(?=.*\d)((?:[\d.]+[wd])*)(?:t((?:[\d.]+[hms])+))?"  # Months and years have no fixed length.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class TimeAxis:
    """What the times of one set of tables are.

    Attributes:
        kind: `numbers`, `dates` or `dates with a time zone`. `None` until a time has been read.
        time_unit: The unit that times are counted in. With dates, `None` means hours.
        timezone: The zone of times without an offset.
        date_order: `dmy`, `mdy` or `ymd`, from the options, the tables or the model's training tables.
        is_date_order_fixed: Whether this call has set or used `date_order`, so that no later table may change it.
        is_fitted: Whether `kind` is that of a fitted model, so that no option can change it.
    """

    kind: str | None = None
    time_unit: str | None = None
    timezone: str | None = None
    date_order: str | None = None
    is_date_order_fixed: bool = field(default=False, compare=False)
    is_fitted: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.time_unit and self.time_unit.lower() not in SECONDS_PER_UNIT:
            parameter = cite_parameter("time_unit", self.time_unit)
            raise JumpflowError(f"{parameter} is not a known unit. Use ms, s, min, h, d or week.")
        try:
            if self.timezone:
                ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError) as error:
            parameter = cite_parameter("timezone", self.timezone)
            raise JumpflowError(f"{parameter} is not a known zone. Use a name like Europe/London.") from error

    @property
    def is_datetime(self) -> bool:
        return self.kind not in (None, "numbers")

    @property
    def seconds_per_unit(self) -> float:
        return SECONDS_PER_UNIT[(self.time_unit or "h").lower()]

    @property
    def unit_name(self) -> str:
        """The unit of the times, or an empty string if it is unknown."""
        return self.time_unit or ("h" if self.is_datetime else "")

    def to_numbers(self, times: pl.Series) -> pl.Series:
        """Return numbers unchanged, and datetimes counted in the unit since 1970."""
        return times.dt.epoch("us") / (self.seconds_per_unit * 1e6) if self.is_datetime else times

    def format_times(self, times: np.ndarray) -> pl.Series:
        """Return numeric `times` as a `time` column of the tables' own type. The inverse of `to_numbers`."""
        if not self.is_datetime:
            return pl.Series("time", times, pl.Float64).round_sig_figs(15)
        microseconds = np.round(times * self.seconds_per_unit * 1e3).astype(np.int64) * 1000
        datetimes = pl.Series("time", microseconds).cast(pl.Datetime("us"))
        if self.kind == "dates":
            return datetimes
        return datetimes.dt.replace_time_zone("UTC").dt.convert_time_zone(self.timezone or "UTC")

    def convert_time(self, time: float | datetime) -> float:
        """Return one Python number or datetime counted in the unit."""
        if isinstance(time, datetime):
            zone = time.tzinfo or (ZoneInfo(self.timezone) if self.timezone else None)
            if self.kind == ("dates with a time zone" if zone else "dates"):
                microseconds = (time.replace(tzinfo=zone or UTC) - _EPOCH) // timedelta(microseconds=1)
                return microseconds / (self.seconds_per_unit * 1e6)
        elif not self.is_datetime and not isinstance(time, str) and math.isfinite(time):
            return float(time)
        raise JumpflowError(f"{time!r} does not match the model's times, which are {self.kind}.")

    def parse_span(self, span: Span, parameter: str, allow_zero: bool = False) -> float:
        """Return the positive `span` counted in the unit, or raise an error that cites `parameter`."""
        text = f"{span.total_seconds()}s" if isinstance(span, timedelta) else str(span).strip()
        try:
            value: float | None = float(text)
            value = value if self.time_unit or not self.is_datetime or not value else None
        except ValueError:
            value = self.parse_span_text(text) if self.unit_name else None
        if value is None or not 0 <= value < math.inf or not (value or allow_zero):
            unitless = f"as a number in the unit of the times, or set {cite_parameter('time_unit')}"
            remedy = "like 90min or 2h" if self.unit_name else unitless
            raise JumpflowError(f"{cite_parameter(parameter, text)} is not a positive span of time. Write it {remedy}.")
        return value

    def parse_span_text(self, text: str) -> float | None:
        """Return a span such as `1h30min`, `1:30` or `PT1H30M` counted in the unit, or `None` if `text` is not one."""
        text, seconds = text.lower()[:100], 0.0
        if iso_duration := re.fullmatch(_ISO_DURATION_PATTERN, text):
            text = "".join(iso_duration.groups(""))
        while quantity := re.match(_QUANTITY_PATTERN, text):
            if quantity[2] not in SECONDS_PER_UNIT:
                return None
            text, seconds = text[quantity.end() :], seconds + float(quantity[1]) * SECONDS_PER_UNIT[quantity[2]]
        if clock := re.fullmatch(CLOCK_TIME_PATTERN, text):
            text, seconds = "", seconds + 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3] or 0)
        return None if text or not math.isfinite(seconds) else seconds / self.seconds_per_unit
