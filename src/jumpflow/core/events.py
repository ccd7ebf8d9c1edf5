"""The engine's inputs, outputs and state. Shapes are those of one event of one series."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


class Event(NamedTuple):
    """One event of a series: time advances, then the readings are taken, then the doses are applied.

    An event of zeros is a no-op, and serves as padding. The code for a field that is `None` is not compiled.

    Attributes:
        elapsed: Time since the previous event that was not query-only.
        covariates: The covariate values since the previous event.
        impulse: The instantaneous dose amounts.
        rate: The summed rates from this event on. Read only where `dosed` is true.
        dosed: Whether there is an impulse or a rate change.
        reading: Measured values, 0 where not `seen`.
        seen: Which variables are measured.
        censored: 1 where the true value is below `reading`, -1 where it is above, else 0.
        reset: Whether the system is reset here, before the readings.
        side: Whether the event is query-only, and so leaves the state unchanged.
        fed: Whether the model's prediction is fed back as the reading.
        noise: Standard normal samples added, at the predicted scale, to a reading that is fed back.
        path: Polynomial coefficients of a control's derivative since the previous event, on the unit interval.
        first: Which variables are measured for the first time. `JumpFlow` fills this in for its jumps.
        time: The clock time in the tables' unit, for a `Recipe` that sets `uses_clock`.
        previous_rate: The summed rates up to this event. The engine fills this in for the jump.
    """

    elapsed: Float[Array, ""]
    covariates: Float[Array, " covariate"]
    impulse: Float[Array, " intervention"]
    rate: Float[Array, " intervention"]
    dosed: Bool[Array, ""]
    reading: Any = None
    seen: Any = None
    censored: Any = None
    reset: Any = None
    side: Any = None
    fed: Any = None
    noise: Any = None
    path: Any = None
    first: Any = None
    time: Any = None
    previous_rate: Any = None


class ExogenousInput(NamedTuple):
    """The inputs of a flow or readout. They exclude the coming event's readings and doses. `time` is the step's end."""

    rate: Float[Array, " intervention"]
    covariates: Float[Array, " covariate"]
    path: Any = None
    time: Any = None


class WarmStart(NamedTuple):
    """What precedes a training window that starts within a series. For a window at the start, all of it is 0.

    Attributes:
        durations, rates: Consecutive intervals from the series' start to the window's, and their mean dose rates.
        noise: Random draws, for states whose value at the window's start is unknown.
    """

    durations: Float[Array, " interval"]
    rates: Float[Array, "interval intervention"]
    noise: Float[Array, " draw"]


class Prediction(NamedTuple):
    """The distribution of a reading taken now, measurement noise included."""

    mean: Float[Array, " variable"]
    variance: Float[Array, " variable"]


class EngineState(NamedTuple):
    """The complete state of a series between events."""

    latent: Any
    rate: Float[Array, " intervention"]


def select_tree[Tree](condition: Bool[Array, ""], if_true: Tree, if_false: Tree) -> Tree:
    """Apply `jnp.where` to two trees of the same structure."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)
