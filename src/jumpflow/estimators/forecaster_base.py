"""What the methods of a fitted `Forecaster` share: its predictor, and the requests that they make of it."""

import logging
from collections.abc import Mapping

from jumpflow import limits
from jumpflow.data.queries import build_horizon_query
from jumpflow.data.records import Records
from jumpflow.data.scaling import DataScaler
from jumpflow.data.time_axis import Span, TimeAxis
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.estimators.base import Estimator
from jumpflow.prediction.predictor import Predictor
from jumpflow.prediction.request import PredictionRequest
from jumpflow.progress import ForecastProgress
from jumpflow.tables.input_sources import exempt_options
from jumpflow.tables.layout import Layout
from jumpflow.tables.loader import InputTables, adopt_date_order, load_query
from jumpflow.tables.plan_reader import read_plan
from jumpflow.tables.readers import Table

AT_OR_HORIZON = f"Give exactly one of {cite_parameter('at')}, a table of id and time, and {cite_parameter('horizon')}."
_LOGGER = logging.getLogger(__name__)


class ForecasterBase(Estimator):
    """An estimator whose fit is a `Predictor`."""

    predictor_: Predictor

    @property
    def scaler_(self) -> DataScaler:
        return self.fit_.profile.scaler

    def read_records(self, inputs: InputTables, layout: Layout | None = None) -> Records:
        """Return the parsed records, with outliers set aside."""
        records = self.parse_records(inputs, layout)
        return self.predictor_.profile.remove_outliers(records)

    def _resolve_layout(
        self, at: Table | None, plans: Mapping[str, Table | None] | None, layout: Layout | None
    ) -> Layout | None:
        """Return `layout` with the date order and the options that `at` and `plans` account for."""
        tables = [at, *(plans.values() if isinstance(plans, Mapping) else ())]
        layout = exempt_options(layout, query=at, plan=tables[1:])
        return adopt_date_order(tables, self.get_reader_config(layout), layout)

    def _parse_horizon(self, horizon: Span | None, axis: TimeAxis) -> float:
        return self.fit_.profile.horizon if horizon is None else axis.parse_span(horizon, "horizon")

    def _build_request(
        self, records: Records, at: Table | None, horizon: Span | None, step: Span | None, layout: Layout | None
    ) -> PredictionRequest:
        """With neither `at` nor `horizon`, query as far ahead as the horizon of the fit."""
        if at is not None and horizon is not None:
            raise JumpflowError(AT_OR_HORIZON)
        if at is not None and step is not None:
            raise JumpflowError(f"{cite_parameter('at')} lists the times, so omit {cite_parameter('step')}.")
        if at is not None:
            records, query = load_query(at, records, self.get_reader_config(layout).layout)
            self._check_value_count(len(query.time))
        else:
            axis = records.time_axis
            span = self._parse_horizon(horizon, axis)
            step_size = self.scaler_.median_interval if step is None else axis.parse_span(step, "step")
            self._check_value_count(len(records.ids) * (span // step_size))
            query = build_horizon_query(records, span, step_size)
        _LOGGER.info("Read %s.", records.format_summary())
        return PredictionRequest(records, query, progress=ForecastProgress(self.verbose))

    def _check_value_count(self, query_count: float) -> None:
        remedy = f"Shorten {cite_parameter('horizon')}, or ask for fewer queries or series at once."
        limits.check_limit("forecast values", query_count * len(self.scaler_.variables), remedy)

    def _apply_plans(
        self, request: PredictionRequest, plans: Mapping[str, Table | None], layout: Layout | None
    ) -> dict[str, PredictionRequest]:
        """Return `request` under each plan, by name."""
        if not isinstance(plans, Mapping) or not plans:
            raise JumpflowError(f"{cite_parameter('plans')} needs at least one plan, by name.")
        config = self.get_reader_config(layout)
        requests = request.apply_plans(
            {str(name): read_plan(table, request.records, config) for name, table in plans.items()}
        )
        for name, planned in requests.items():
            log_plan_notes(f"Plan {name!r}", request, planned)
        return requests


def log_plan_notes(label: str, request: PredictionRequest, planned: PredictionRequest) -> None:
    """Log the rows that a plan replaced, kept and ignored in turning `request` into `planned`."""
    for note, count in (planned.records.notes - request.records.notes).items():
        _LOGGER.info("%s: %s %s.", label, f"{count:,}", note)
