"""What a model is told about the data when it is built."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from jumpflow.data.scaling import DataScaler
from jumpflow.data.timeline import Timeline

DEFAULT_HORIZON = 32  # In median intervals.
STATE_BOUND_FACTOR = 3  # The ratio of `Spec.state_bound` to the largest standardised training reading.


@dataclass(frozen=True)
class Variable:
    """One measured variable.

    Attributes:
        change: Its typical change over one median interval, in standardised units.
        log_scale: For a concentration of the doses, the standard deviation of its logarithm; otherwise 0.
        center, scale, is_logarithmic: A standardised value z is `center + scale * z` in the user's unit, or the
            exponential of that if `is_logarithmic`.
    """

    change: float = 0.3
    log_scale: float = 0.0
    name: str = ""
    center: float = 0.0
    scale: float = 1.0
    is_logarithmic: bool = False


@dataclass(frozen=True)
class Intervention:
    """One kind of intervention, in the scaled units of the events.

    Attributes:
        impulse: The typical size of an impulse, or 0 if there are none.
        rate: The typical size of a running rate, or 0.
        frequency: Impulses per median interval.
        mean: The mean amount per median interval, of impulses and rates together.
        events: The number of dose records.
        unit: The user's amount that the events give as 1.
    """

    impulse: float = 1.0
    rate: float = 1.0
    frequency: float = 0.1
    mean: float = 0.0
    events: float = 1.0
    name: str = ""
    unit: float = 1.0


@dataclass(frozen=True)
class EffectConstraint:
    """A declared effect of an intervention on a variable.

    Attributes:
        sign: 1 if it raises the variable, -1 if it lowers it.
        size: If known, the change `lead` median intervals after a unit impulse, or after the start of a unit rate for
            an intervention that has no impulses.
        is_null: Whether the training data show no effect, precisely enough to override the prior on its size.
        is_contradicted: Whether it has no declared size, and the training data show a response of the opposite sign.
    """

    intervention: int
    variable: int
    sign: int
    lead: float
    size: float | None = None
    is_null: bool = False
    is_contradicted: bool = False


@dataclass(frozen=True)
class Spec:
    """Names, sizes and scales. Time is counted in median intervals between readings.

    Attributes:
        covariates: The number of covariate inputs, which `covariate_names` names. A category has one for each level.
            The last `clock_feature_count` are features of the time of day.
        horizon: How far ahead forecasts are needed.
        readings: The number of values in the training data, which sets the size of the `imode` model.
        hidden: The size of the latent state, or `None` for the model's default.
        width: The width of the networks, or `None` for the model's default.
        ragged: Whether the variables are read at different times.
        confounded: Whether the doses were chosen in response to the readings.
        past_doses_feed_network: Whether doses with a declared effect reach the networks once a reading follows them.
        median_interval: The user's time that the events give as 1.
        state_bound: The largest magnitude of the states that `imode`'s networks drive, or `None` for no bound.
        has_skip_connections: Whether the jumps and readout of the paper's IMODE variants have skip connections and
            receive the innovation. It is false in model files of formats 1 and 2.
    """

    variables: list[Variable]
    interventions: list[Intervention] = field(default_factory=list)
    covariates: int = 0
    horizon: float = 16.0
    readings: float = 10_000
    hidden: int | None = None
    width: int | None = None
    effects: list[EffectConstraint] = field(default_factory=list)
    classes: int = 0
    ragged: bool = False
    confounded: bool = False
    past_doses_feed_network: bool = False
    covariate_names: list[str] = field(default_factory=list)
    median_interval: float = 1.0
    state_bound: float | None = None
    clock_feature_count: int = 0
    has_skip_connections: bool = False

    @classmethod
    def from_data(cls, scaler: DataScaler, timeline: Timeline, horizon: float | None, **fields: Any) -> Self:
        """Describe the training data. `horizon`, in the user's unit, is clipped to the longest series."""
        interval = scaler.median_interval
        requested = horizon / interval if horizon else min(np.median(timeline.spans), DEFAULT_HORIZON)
        variables = [
            Variable(v.change, v.scale * v.concentration, v.name, v.center, v.scale, v.floor is not None)
            for v in scaler.variables
        ]
        interventions = [
            Intervention(
                impulse=dose.impulse / dose.unit,
                rate=dose.rate / rate_unit,
                frequency=dose.impulses_per_time * interval,
                mean=dose.amount_per_time / rate_unit,
                events=dose.events,
                name=dose.name,
                unit=dose.unit,
            )
            for dose, rate_unit in zip(scaler.interventions, scaler.rate_units.tolist(), strict=True)
        ]
        names = [c.name if c.level is None else f"{c.name}={c.level}" for c in scaler.covariates]
        names += scaler.daily_clock.feature_names if scaler.daily_clock else []
        return cls(
            variables,
            interventions,
            covariates=len(names),
            horizon=float(f"{max(min(requested, timeline.spans.max()), 1):.7g}"),
            readings=int(timeline.seen.sum()),
            ragged=timeline.is_ragged,
            covariate_names=names,
            clock_feature_count=len(names) - len(scaler.covariates),
            median_interval=interval,
            state_bound=float(np.ceil(STATE_BOUND_FACTOR * np.abs(timeline.reading).max(initial=2))),
            has_skip_connections=True,
            **fields,
        )
