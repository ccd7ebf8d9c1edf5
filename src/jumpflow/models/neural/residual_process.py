"""Subject-specific deviations: drifts at several rates and constant gains, tracked by a Kalman filter."""

from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jumpflow.core.kalman import GaussianState
from jumpflow.core.parameters import Positive
from jumpflow.models.layers import to_float_array
from jumpflow.models.spec import Spec

DRIFT_COUNT = 4
MIN_NOISE_VARIANCE = 1e-6  # Below this, float32 cannot keep the covariance positive.


class ResidualProcess(eqx.Module):
    """The prior of each variable's modes: `DRIFT_COUNT` correlated Ornstein-Uhlenbeck processes, then constant gains.

    Attributes:
        decay_rate, drift_sd: By variable and drift.
        noise_factor: Its strict lower triangle, plus the identity, is a factor of the drifts' noise correlation.
        initial_excess_sd: By variable and mode, the deviation at a series' start beyond the stationary one.
        noise_sd: Of the measurement noise.
        mode_decay_rate, stationary_covariance: Derived, and padded with zeros for the gains.
    """

    decay_rate: Any
    drift_sd: Any
    noise_factor: Float[Array, "variable drift drift"]
    initial_excess_sd: Any
    noise_sd: Any
    mode_decay_rate: Any = None
    stationary_covariance: Any = None

    @classmethod
    def build(cls, spec: Spec, gain_count: int) -> Self:
        longest = max(spec.horizon, 16)
        time_constants = np.array([*np.geomspace(1.5, longest, DRIFT_COUNT - 1), 30 * longest])
        change = np.array([[variable.change] for variable in spec.variables])
        excess_sd = [0.03] * (DRIFT_COUNT - 1) + [0.3] + [0.2] * gain_count
        return cls(
            decay_rate=Positive(to_float_array(np.tile(-np.log(time_constants), (len(change), 1)))),
            drift_sd=Positive(to_float_array(np.log(np.minimum(0.4 * change * np.sqrt(time_constants / 2), 0.4)))),
            noise_factor=to_float_array(np.zeros((len(change), DRIFT_COUNT, DRIFT_COUNT))),
            initial_excess_sd=Positive(to_float_array(np.log(np.tile(excess_sd, (len(change), 1))))),
            noise_sd=Positive(to_float_array(np.log(0.4 * change[:, 0]))),
        )

    @property
    def noise_variance(self) -> Array:
        return self.noise_sd**2 + MIN_NOISE_VARIANCE

    def precompute_parameters(self) -> Self:
        rate, padding = self.decay_rate, (0, self.initial_excess_sd.shape[1] - DRIFT_COUNT)
        factor = jnp.eye(DRIFT_COUNT) + jnp.tril(self.noise_factor, -1)
        factor *= (self.drift_sd * jnp.sqrt(2 * rate / (factor**2).sum(-1)))[:, :, None]
        stationary = (factor[:, :, None] * factor[:, None]).sum(-1) / (rate[:, :, None] + rate[:, None])
        return replace(
            self,
            mode_decay_rate=jnp.pad(rate, ((0, 0), padding)),
            stationary_covariance=jnp.pad(stationary, ((0, 0), padding, padding)),
        )

    def initialize_modes(self) -> GaussianState:
        excess = self.initial_excess_sd[:, :, None] ** 2 * jnp.eye(self.initial_excess_sd.shape[1])
        return GaussianState(jnp.zeros_like(self.initial_excess_sd), self.stationary_covariance + excess)
