"""Doses, resets and points merged into the events that an `EquationSystem` runs on.

Lag times, bioavailability and modelled infusions follow rxode2. They depend on the parameters, so the events' times
and their order can differ between draws. Arrays then have a draw axis; otherwise that axis has length 1.
"""

from typing import NamedTuple

import numpy as np

from jumpflow.data.ragged_arrays import build_sort_keys, expand_group_indices, find_group_starts, find_last_true_index
from jumpflow.data.records import DoseMode
from jumpflow.data.timeline import TIME_TOLERANCE
from jumpflow.estimation.design import Design, Doses, Points, filter_rows
from jumpflow.models.mechanistic.scope import Scope, compute_parameters
from jumpflow.models.mechanistic.structure import DOSE_MODIFIERS, TIME
from jumpflow.models.mechanistic.system import PeriodicDose

MAX_OVERLAPPING_PERIODS = 50
_START, _CHANGE, _POINT, _DOSE, _END = range(5)  # The kinds of row, in their order at one time.


class EventTable(NamedTuple):
    """Events with the axes row, any state or feature, and draw. A *segment* runs from a start or a reset to the next.

    Attributes:
        subject, starts, lengths, periodic_dose: By segment.
        point_row: By point and draw, the row whose prediction it takes.
    """

    subject: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    periodic_dose: PeriodicDose | None
    time: np.ndarray
    elapsed: np.ndarray
    impulse: np.ndarray
    rate: np.ndarray
    features: np.ndarray
    point_row: np.ndarray


class _Deliveries(NamedTuple):
    """Doses after their modifiers, by dose and draw."""

    lag: np.ndarray
    amount: np.ndarray
    rate: np.ndarray
    duration: np.ndarray


class _Rows(NamedTuple):
    """`time` and `order` are as recorded. `delay`, `amount` and `rate_change` are by row and draw."""

    subject: np.ndarray
    time: np.ndarray
    order: np.ndarray
    kind: np.ndarray
    state: np.ndarray
    delay: np.ndarray
    amount: np.ndarray
    rate_change: np.ndarray


def build_event_table(design: Design, points: Points, vectors: np.ndarray, network_scales: np.ndarray) -> EventTable:
    """Return the events up to each segment's last point. `vectors` has the axes subject, draw and element."""
    draw_count = vectors.shape[1] if design.structure.modifiers else 1

    def create_rows(table: Points | Doses, kind: int, **columns: np.ndarray) -> _Rows:
        count = len(table.subject)
        arrays = (
            np.broadcast_to(columns.get(name, 0.0), (count, draw_count)) for name in ("delay", "amount", "rate_change")
        )
        return _Rows(*table[:3], np.full(count, kind), getattr(table, "state", np.zeros(count, int)), *arrays)

    def create_dose_rows(doses: Doses, delivered: _Deliveries, end_delay: np.ndarray) -> list[_Rows]:
        starts = create_rows(doses, _DOSE, delay=delivered.lag, amount=delivered.amount, rate_change=delivered.rate)
        ends = create_rows(doses, _END, delay=end_delay, rate_change=-delivered.rate)
        return [starts, filter_rows(ends, (delivered.rate != 0).any(1) & np.isfinite(doses.duration))]

    start_times = design.start_times.copy()
    np.minimum.at(start_times, points.subject, points.time)
    subjects = np.unique(points.subject)
    delivered = _apply_modifiers(design, design.doses, vectors, network_scales)
    periodic, earlier_doses, earlier, earlier_ends, lead_time = _expand_steady_states(design, vectors, network_scales)
    steady_reset = _find_resets(design.resets, design.steady_states)
    reset_delay = np.zeros((len(design.resets.time), draw_count))
    reset_delay[steady_reset] = lead_time
    parts = [
        create_rows(points, _POINT),
        create_rows(Points(subjects, start_times[subjects], np.full(len(subjects), -2)), _START),
        create_rows(design.resets, _START, delay=reset_delay),
        create_rows(_list_feature_changes(design, start_times), _CHANGE),
        *create_dose_rows(design.doses, delivered, delivered.lag + delivered.duration),
        *create_dose_rows(earlier_doses, earlier, earlier_ends),
    ]
    rows = _Rows(*map(np.concatenate, zip(*parts, strict=True)))
    source, rows, segment = _sort_into_segments(rows)
    table = _merge_rows(design, rows, segment, source, len(points.time))
    if not len(design.steady_states.time):
        return table
    steady_index = np.full(len(source) + len(parts[0].time) + len(subjects) + len(design.resets.time), -1)
    steady_index[len(points.time) + len(subjects) + steady_reset] = np.arange(len(steady_reset))
    index = steady_index[source[rows.kind == _START]]
    return table._replace(
        periodic_dose=PeriodicDose(*(np.concatenate([part, np.zeros_like(part[:1])])[index] for part in periodic))
    )


def _apply_modifiers(design: Design, doses: Doses, vectors: np.ndarray, network_scales: np.ndarray) -> _Deliveries:
    """Bioavailability scales an infusion's duration if its rate was recorded, and otherwise its rate."""
    structure = design.structure
    amount, rate, duration, mode = (
        column[:, None] for column in (doses.amount, doses.rate, doses.duration, doses.mode)
    )
    if not structure.modifiers:
        return _Deliveries(np.zeros_like(amount), amount, rate, duration)
    values = {
        kind: np.full((len(amount), vectors.shape[1]), float(kind == "bioavailability")) for kind in DOSE_MODIFIERS
    }
    with np.errstate(all="ignore"):
        for state, kind, expression in structure.modifiers:
            rows = np.flatnonzero(doses.state == state)
            vector = np.moveaxis(vectors[doses.subject[rows]], -1, 0)
            features = design.get_features(doses.subject[rows], doses.time[rows]).T[..., None]
            parameters = compute_parameters(structure, vector, features, np) | {TIME: doses.time[rows, None]}
            (values[kind][rows],) = Scope(structure, parameters, vector, features, network_scales, np).evaluate_all(
                (expression,)
            )
        is_valid = np.all([(value >= 0) & (value < 1e12) for value in values.values()], 0)
        lag, fraction, modelled_rate, modelled_duration = (
            np.where(is_valid, values[kind], 0) for kind in DOSE_MODIFIERS
        )
        amount = amount * np.where(is_valid, fraction, np.nan)  # An invalid value makes the solution NaN.
        rate = np.where(mode == DoseMode.FIXED_RATE, rate, rate * fraction)
        duration = np.where(mode == DoseMode.FIXED_RATE, duration * fraction, duration)
        modelled_duration = np.where(modelled_rate > 0, np.abs(amount) / modelled_rate, modelled_duration)
        is_modelled = (modelled_duration > 0) & (doses.rate == 0)[:, None] & (mode != DoseMode.BOLUS)
        return _Deliveries(
            lag,
            np.where(is_modelled, 0, amount),
            np.where(is_modelled, amount / modelled_duration, rate),
            np.where(is_modelled, modelled_duration, duration),
        )


def _expand_steady_states(
    design: Design, vectors: np.ndarray, network_scales: np.ndarray
) -> tuple[PeriodicDose, Doses, _Deliveries, np.ndarray, np.ndarray]:
    """A lagged or running dose can span the record's time, so a segment starts whole periods earlier.

    Returns:
        By reset with a steady state, its periodic dose. The doses between the segment's start and the record, their
        deliveries and their ends. By reset, the segment's start relative to the record.
    """
    regimens = design.steady_states
    lag, amount, rate, duration = np.broadcast_arrays(*_apply_modifiers(design, regimens, vectors, network_scales))
    is_constant = regimens.interval[:, None] == 0
    interval = np.where(is_constant, 1.0, regimens.interval[:, None]) + 0 * lag
    lag, duration = lag * ~is_constant, np.where(is_constant, interval, duration)
    # If one intervention enters several states, the earlier periods of all are listed, and the first sets the phase.
    group = find_group_starts(*regimens[:3]).cumsum() - 1
    is_first = find_group_starts(group)
    period_count = int(min(np.ceil((lag + duration) / interval).max(initial=0), MAX_OVERLAPPING_PERIODS))
    start = (lag[is_first][group] - period_count * interval) * ~is_constant
    overlap_count, switch_time = np.divmod(duration, interval)
    periodic = [np.zeros((is_first.sum(), len(design.structure.states), lag.shape[1])) for _ in range(3)]
    is_aligned = (
        (lag == lag[is_first][group]) & ((switch_time == switch_time[is_first][group]) | (rate == 0))
    ) | is_constant
    for total, values in zip(
        periodic, (np.where(is_aligned, amount, np.nan), rate * (overlap_count + 1), rate * overlap_count), strict=True
    ):
        np.add.at(total, (group, regimens.state), values)
    regimen, offset = expand_group_indices(2 * period_count * ~is_constant[:, 0])
    arrival, start_of_dose = lag[regimen] - (offset[:, None] + 1) * interval[regimen], start[regimen]
    earlier = _Deliveries(
        np.maximum(arrival, start_of_dose),
        amount[regimen] * (offset[:, None] < period_count),
        rate[regimen],
        duration[regimen],
    )
    ends = np.maximum(arrival + duration[regimen], start_of_dose)
    return (
        PeriodicDose(interval[is_first], switch_time[is_first], *periodic),
        filter_rows(regimens, regimen),
        earlier,
        ends,
        start[is_first],
    )


def _find_resets(resets: Points, regimens: Doses) -> np.ndarray:
    """Return the index of the reset of each distinct steady state."""
    keys = np.concatenate([np.stack(table[:3], 1) for table in (resets, regimens)])
    number = np.unique(keys, axis=0, return_inverse=True)[1] if len(regimens.time) else np.zeros(len(keys), int)
    return np.searchsorted(number[: len(resets.time)], np.unique(number[len(resets.time) :]))


def _list_feature_changes(design: Design, start_times: np.ndarray) -> Points:
    """A change at the time of a reset follows that reset, and otherwise precedes every event at its time."""
    changes = filter_rows(design.features, design.features.time > start_times[design.features.subject])
    keys, reset_keys = build_sort_keys(*changes[:2]), build_sort_keys(*design.resets[:2])
    last_reset = np.searchsorted(reset_keys, keys, "right") - 1
    order = np.where(
        np.append(reset_keys, np.nan)[last_reset] == keys, np.pad(design.resets.order, (0, 1))[last_reset], -1
    )
    return Points(changes.subject, changes.time, order)


def _sort_into_segments(rows: _Rows) -> tuple[np.ndarray, _Rows, np.ndarray]:
    """Return the indices, rows and segments in order of recorded time, up to each segment's last point."""
    source = np.lexsort((rows.time, rows.subject))
    time = rows.time[source]
    is_new = find_group_starts(rows.subject[source]) | (np.diff(time, prepend=0) > TIME_TOLERANCE * np.abs(time))
    source = source[np.lexsort((rows.kind[source], rows.order[source], is_new.cumsum()))]
    subject = rows.subject[source]
    kind = rows.kind[source]
    time = time[find_last_true_index(is_new)]
    segment = ((kind == _START) | find_group_starts(subject)).cumsum()
    index = np.arange(len(source))
    last_point = np.full(segment.max(initial=0) + 1, -1)
    np.maximum.at(last_point, segment[kind == _POINT], index[kind == _POINT])
    # The doses that lead up to a steady state are recorded at its time, but act earlier.
    is_kept = (index <= last_point[segment]) | ((last_point[segment] >= 0) & (rows.delay[source] < 0).any(1))
    source = source[is_kept]
    return source, filter_rows(rows, source)._replace(time=time[is_kept]), (kind[is_kept] == _START).cumsum() - 1


def _merge_rows(design: Design, rows: _Rows, segment: np.ndarray, source: np.ndarray, point_count: int) -> EventTable:
    """Order each draw's rows by their effective times, and merge consecutive rows that can share an event."""
    is_start, is_point = rows.kind == _START, rows.kind == _POINT
    first_row, time = np.flatnonzero(is_start), rows.time[:, None] + rows.delay
    end_time = np.maximum.reduceat(np.where(is_point, rows.time, -np.inf), first_row)[segment, None]
    is_late, start_time = time > end_time, time[first_row][segment]
    # Rounding must not move a delayed row, such as an infusion's end, to before the start of its segment.
    position = np.clip((time - start_time) / np.maximum(end_time - start_time, 1e-300), 0, 1) + is_late / 2
    order = np.argsort(position + 2 * segment[:, None], axis=0, kind="stable")
    time, amount, rate_change = (
        np.take_along_axis(values, order, 0) for values in (np.minimum(time, end_time), rows.amount, rows.rate_change)
    )
    elapsed = np.maximum(np.diff(time, axis=0, prepend=0), 0) * ~is_start[:, None]
    is_change = rows.kind[order] == _CHANGE
    follows_jump = (
        np.roll((amount != 0).any(1), 1) | is_change.any(1) & ~(elapsed > 0).any(1) | np.roll(is_change.any(1), 1)
    )
    is_event = is_start | (elapsed > 0).any(1) | follows_jump
    first, event = np.flatnonzero(is_event), is_event.cumsum() - 1

    state_count, draws = len(design.structure.states), np.arange(order.shape[1])
    impulse, rate = np.zeros((2, len(first), state_count, len(draws)))
    for state in np.unique(rows.state[(rows.kind == _DOSE)]):
        is_target = rows.state[order] == state
        impulse[:, state] = np.add.reduceat(np.where(is_target, amount, 0), first)
        if (changes := np.where(is_target, rate_change, 0)).any():
            rate[:, state] = _accumulate_rates(changes, first_row, segment)[np.append(first[1:], len(time)) - 1]
    # Features are those in force before an event, so a change applies from the next one on.
    feature_row = np.maximum.accumulate(np.where(is_change | is_start[:, None], np.arange(len(time))[:, None], 0), 0)
    feature_source = np.take_along_axis(order, feature_row, 0)[np.where(is_start[first], first, first - 1)]
    features = design.get_features(rows.subject, rows.time)[feature_source].swapaxes(1, 2)
    row_of_rank, point_row = np.empty_like(order), np.empty((point_count, len(draws)), int)
    row_of_rank[order, draws] = event[:, None]
    point_row[source[is_point]] = row_of_rank[is_point]
    starts = event[first_row]
    lengths = np.diff(starts, append=len(first))
    return EventTable(
        rows.subject[first_row], starts, lengths, None, time[first], elapsed[first], impulse, rate, features, point_row
    )


def _accumulate_rates(changes: np.ndarray, first_row: np.ndarray, segment: np.ndarray) -> np.ndarray:
    """Sum the changes within each segment. Extended precision keeps one segment's rounding out of the next."""
    total = np.cumsum(changes, 0, np.longdouble)
    rate = (total - total[first_row][segment]).astype(float)
    return np.where(np.abs(rate) > 1e-13 * np.maximum.reduceat(np.abs(changes), first_row)[segment], rate, 0)
