"""Records as the arrays that a mechanistic model is simulated on, in the user's units."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from jumpflow import limits
from jumpflow.data.ragged_arrays import build_sort_keys, expand_group_indices, find_group_starts
from jumpflow.data.records import DoseMode, Records, encode_names
from jumpflow.errors import JumpflowError
from jumpflow.models.mechanistic.binding import BoundModel
from jumpflow.models.mechanistic.structure import Structure, VaryingTerm


class Points(NamedTuple):
    """Times at which outputs are needed, sorted by subject. `order` ranks the events at one time."""

    subject: np.ndarray
    time: np.ndarray
    order: np.ndarray


class Readings(NamedTuple):
    """Points with a value, sorted by subject, output and time."""

    subject: np.ndarray
    time: np.ndarray
    order: np.ndarray
    output: np.ndarray
    value: np.ndarray
    censored: np.ndarray


class Doses(NamedTuple):
    """An impulse has an `amount`, and an infusion a `rate` and a `duration`, which is infinite if it never ends.

    Attributes:
        mode: One of `jumpflow.data.records.DoseMode`.
        interval: For the regimen behind a steady state, its period. It is 0 for a constant infusion.
    """

    subject: np.ndarray
    time: np.ndarray
    order: np.ndarray
    state: np.ndarray
    amount: np.ndarray
    rate: np.ndarray
    duration: np.ndarray
    mode: np.ndarray
    interval: np.ndarray


class Features(NamedTuple):
    """Rows of features, each in force from its `time`. A subject's first row holds from -inf."""

    subject: np.ndarray
    time: np.ndarray
    values: np.ndarray


def filter_rows[Table: tuple[Any, ...]](table: Table, index: np.ndarray) -> Table:
    return type(table)(*(column[index] for column in table))


def select_subjects[Table: tuple[Any, ...]](table: Table, subjects: np.ndarray) -> tuple[Table, np.ndarray]:
    """Return the rows of `subjects`, which may repeat, renumbered from 0, and their indices in `table`."""
    starts, ends = (np.searchsorted(table[0], subjects, side) for side in ("left", "right"))
    subject, offset = expand_group_indices(ends - starts)
    rows = starts[subject] + offset
    return type(table)(subject, *(column[rows] for column in table[1:])), rows


@dataclass(frozen=True)
class Design:
    """Everything about some subjects other than their readings.

    Attributes:
        structure: The model's, with the `varying_terms` that these subjects need: one for each covariate term if any
            changes with time, then one for each occasion and parameter that varies between occasions.
        term_values: By subject, the first value of each covariate term.
        start_times: When each subject's states have their initial values.
    """

    structure: Structure
    doses: Doses
    steady_states: Doses
    resets: Points
    features: Features
    term_values: np.ndarray
    start_times: np.ndarray
    occasion_count: int

    @classmethod
    def from_records(cls, model: BoundModel, records: Records) -> Self:
        subject_count, structure = len(records.ids), model.structure
        covariates = records.add_series_index(records.covariates).sort("series", "time")
        absent = np.setdiff1d(np.arange(subject_count), covariates["series"])
        covariates = pl.concat([covariates, pl.DataFrame({"series": absent})], how="diagonal_relaxed").sort(
            "series", maintain_order=True
        )
        subject = covariates["series"].to_numpy()
        is_first = find_group_starts(subject)
        symbols, terms = model.evaluate_covariates(covariates)
        columns, varying_terms = [symbols], []
        if (changes := terms - terms[is_first][subject]).any():
            columns.append(changes)
            varying_terms += [
                VaryingTerm(term.parameter, symbols.shape[1] + index) for index, term in enumerate(model.terms)
            ]
        occasion = _number_occasions(model.get_occasions(covariates), subject)
        occasion_count = int(occasion.max(initial=0)) + 1 if model.occasion_parameters else 0
        limits.check_limit("occasions", occasion_count, "Group them, or remove the effects between occasions.")
        offset = sum(part.shape[1] for part in columns)
        columns.append(occasion[:, None] == np.arange(occasion_count))
        varying_terms += [
            VaryingTerm(index, offset + number)
            for number in range(occasion_count)
            for index in model.occasion_parameters
        ]
        values = np.hstack(columns)
        features = Features(subject, np.where(is_first, -np.inf, covariates["time"].to_numpy()), values)
        resets = records.add_series_index(records.resets).sort("series", "time", "order")
        start_times = np.full(subject_count, np.inf)
        for table in (records.readings, records.doses, records.resets):
            np.minimum.at(start_times, records.find_series_indices(table["id"]), table["time"].to_numpy())
        return cls(
            replace(structure, varying_terms=tuple(varying_terms)),
            _convert_doses(
                model, records.sorted_doses.with_columns(duration=pl.col("end") - pl.col("time"), interval=0.0)
            ),
            _convert_doses(model, records.add_series_index(records.steady_states)),
            Points(*(resets[name].to_numpy() for name in ("series", "time", "order"))),
            filter_rows(features, is_first | np.append(True, np.diff(values, axis=0).any(1))[: len(values)]),
            terms[is_first],
            np.where(np.isfinite(start_times), start_times, 0 if not records.time_axis.is_datetime else np.inf),
            occasion_count,
        )

    @property
    def subject_count(self) -> int:
        return len(self.start_times)

    def select_subjects(self, subjects: np.ndarray) -> Self:
        """Return the design of `subjects`, which may repeat."""
        tables = {
            name: select_subjects(getattr(self, name), subjects)[0]
            for name in ("doses", "steady_states", "resets", "features")
        }
        return replace(self, **tables, term_values=self.term_values[subjects], start_times=self.start_times[subjects])

    def build_query_points(self, subject: np.ndarray, time: np.ndarray) -> Points:
        """A query precedes every event at its time, except that it follows a steady state, and so gives the trough."""
        keys = build_sort_keys(subject, time)
        steady_keys = build_sort_keys(*self.steady_states[:2])
        index = np.searchsorted(steady_keys, keys)
        return Points(
            subject,
            time,
            np.where(
                np.append(steady_keys, np.nan)[index] == keys, np.pad(self.steady_states.order, (0, 1))[index], -1
            ),
        )

    def get_features(self, subject: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Return the features in force at each time."""
        keys = build_sort_keys(self.features.subject, self.features.time)
        return self.features.values[np.searchsorted(keys, build_sort_keys(subject, time), "right") - 1]


def convert_readings(model: BoundModel, records: Records) -> Readings:
    readings = records.add_series_index(records.readings)
    output = encode_names(readings["variable"], model.variable_names)
    readings = readings.with_columns(output=output).sort("series", "output", "time", "order", "value")
    return Readings(*(readings[name].to_numpy() for name in ("series", "time", "order", "output", "value", "censored")))


def _convert_doses(model: BoundModel, doses: pl.DataFrame) -> Doses:
    """A dose of an intervention that enters several states gets a row for each."""
    routes = pl.DataFrame(model.routes, {"name": pl.String, "state": pl.Int64}, orient="row")
    doses = doses.filter(pl.coalesce("rate", "amount") != 0).join(routes, "name", maintain_order="left")
    doses = doses.sort("series", "time", "order", maintain_order=True).select(
        "series",
        "time",
        "order",
        "state",
        pl.col("amount", "rate").fill_null(0),
        pl.when(pl.col("rate").is_null()).then(0).otherwise(pl.col("duration").fill_null(np.inf)),
        "mode",
        "interval",
    )
    result = Doses(*(column.to_numpy() for column in doses))
    modelled = [modifier.state for modifier in model.structure.modifiers if modifier.kind in ("rate", "duration")]
    if len(states := np.setdiff1d(result.state[result.mode == DoseMode.MODELLED], modelled)):
        name = model.structure.states[states[0]]
        raise JumpflowError(f"states.{name}: doses with RATE -1 or -2 enter it, so it needs a `rate` or a `duration`.")
    return result


def _number_occasions(values: pl.Series, subject: np.ndarray) -> np.ndarray:
    """Count the changes of `values` within each subject."""
    count = (values != values.shift()).fill_null(False).to_numpy().cumsum()
    return count - count[np.searchsorted(subject, subject)]
