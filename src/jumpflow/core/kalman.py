"""An exact continuous-time Kalman filter for independent groups of decaying modes, one group per variable."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jumpflow.core.linear_compartments import compute_decay_fraction

type ModeMatrix = Float[Array, "variable mode"]
type VariableVector = Float[Array, " variable"]


class GaussianState(NamedTuple):
    """A normal distribution over each variable's modes."""

    mean: ModeMatrix
    covariance: Float[Array, "variable mode mode"]


def predict_state(
    state: GaussianState, decay_rate: ModeMatrix, stationary: Float[Array, "variable mode mode"], elapsed: Array
) -> GaussianState:
    """Advance modes that decay at `decay_rate`, under process noise whose stationary covariance is `stationary`."""
    fraction = compute_decay_fraction(decay_rate * elapsed)
    row, column = fraction[:, :, None], fraction[:, None, :]
    covariance = state.covariance + (row + column - row * column) * (stationary - state.covariance)
    return GaussianState(state.mean * (1 - fraction), covariance)


def compute_output_variance(state: GaussianState, loading: ModeMatrix) -> VariableVector:
    """Return the variance of the modes' sum, weighted by `loading`."""
    return jnp.maximum((_compute_cross_covariance(state, loading) * loading).sum(-1), 0.0)


def update_state(
    state: GaussianState, loading: ModeMatrix, innovation: VariableVector, precision: VariableVector
) -> GaussianState:
    """Condition on a reading of the weighted sum. `precision` is 1 / the innovation variance, or 0 if unmeasured."""
    cross = _compute_cross_covariance(state, loading)
    # A precise reading cancels most of the covariance. The inflation keeps the remainder positive under rounding.
    inflation = 1 + (2e-6 * (precision > 0))[:, None, None] * np.eye(loading.shape[1], dtype=np.float32)
    covariance = inflation * state.covariance - precision[:, None, None] * (cross[:, :, None] * cross[:, None, :])
    return GaussianState(state.mean + cross * (precision * innovation)[:, None], covariance)


def sample_mode(state: GaussianState, mode: int, normal: VariableVector) -> GaussianState:
    """Sample one mode with the standard normal draws `normal`, and condition the other modes on it."""
    loading = jnp.zeros_like(state.mean).at[:, mode].set(1.0)
    variance = jnp.maximum(state.covariance[:, mode, mode], 1e-12)
    mean, covariance = update_state(state, loading, normal * jnp.sqrt(variance), 1 / variance)
    return GaussianState(mean, covariance * (1 - loading)[:, :, None] * (1 - loading)[:, None, :])


def _compute_cross_covariance(state: GaussianState, loading: ModeMatrix) -> ModeMatrix:
    return (state.covariance * loading[:, None, :]).sum(-1)
