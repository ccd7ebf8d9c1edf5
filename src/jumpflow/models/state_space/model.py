"""A plant, disturbances and subject-level effects under one extended Kalman filter."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jumpflow.core.engine import AbstractModel
from jumpflow.core.events import Event, ExogenousInput, Prediction
from jumpflow.core.kalman import GaussianState
from jumpflow.core.parameters import Role
from jumpflow.models.spec import Spec
from jumpflow.models.state_space.plant import Plant, PlantScales, compute_transition

DISTURBANCE_COUNT = 2
MAX_STATE_VARIANCE = 100  # The largest variance that the state adds to a prediction.
OFFSET, GAIN = DISTURBANCE_COUNT, DISTURBANCE_COUNT + 1  # Rows of `NoiseModel.log_sd`.


class NoiseModel(NamedTuple):
    """Logarithms of standard deviations and time constants.

    Attributes:
        log_sd: Of the Ornstein-Uhlenbeck disturbances, then of a subject's offset and gain.
        log_process_sd, log_initial_sd: Of the plant's state, relative to its scale: in the long run, and at the start.
    """

    log_white_sd: Float[Array, " variable"]
    log_sd: Float[Array, "disturbance+2 variable"]
    log_time_constant: Float[Array, "disturbance variable"]
    log_process_sd: Float[Array, ""]
    log_initial_sd: Float[Array, ""]

    def compute_decay(self, elapsed: Any, xp: ModuleType = jnp) -> Any:
        """Return the factor by which each element of `log_sd` decays in `elapsed`, flattened on the last axis."""
        effect_count = self.log_sd.size - self.log_time_constant.size
        return xp.exp(-elapsed * xp.append(xp.exp(-self.log_time_constant), xp.zeros(effect_count)))


class KalmanUpdate(NamedTuple):
    """`gain` maps the prediction errors to the change of the state, and `whitening` to independent standard scores."""

    gain: Float[Array, "state variable"]
    whitening: Float[Array, "variable variable"]
    covariance: Float[Array, "state state"]


def condition_covariance(covariance: Array, loading: Array, white_variances: Array, seen: Array) -> KalmanUpdate:
    """Condition on the `seen` variables one after another. `loading` is the derivative of the outputs in the state."""
    gain, rows = jnp.zeros_like(loading.T), []
    for index, white_variance in enumerate(white_variances):
        cross = covariance @ loading[index]
        precision = seen[index] / (jnp.maximum(loading[index] @ cross, 0) + white_variance)
        innovation = np.eye(len(loading))[index] - (loading[index] @ gain if index else 0)
        gain = gain + precision * jnp.outer(cross, innovation)
        covariance = covariance - precision * jnp.outer(cross, cross)
        rows.append(innovation * jnp.sqrt(precision))
    return KalmanUpdate(gain, jnp.stack(rows), covariance)


def sample_gains(latent: GaussianState, draws: Any, xp: ModuleType = jnp) -> GaussianState:
    """Fix a subject's gains at the standard normal `draws`, and condition the other states. Batch axes may lead."""
    mean, covariance = latent
    for index, draw in enumerate(draws, -len(draws)):
        column = covariance[..., index, :] / xp.sqrt(xp.maximum(covariance[..., index, index, None], 1e-30))
        mean = mean + column * draw
        covariance = covariance - column[..., :, None] * column[..., None, :]
    return GaussianState(mean, covariance)


class StateSpaceModel(AbstractModel):
    """The filter's state is the plant's, then the rows of `noise.log_sd`."""

    plant: Plant
    noise: NoiseModel
    scales: PlantScales = eqx.field(metadata={"role": Role.CONSTANT})

    supports_run_in: ClassVar[bool] = True

    @classmethod
    def build(cls, spec: Spec, order: int, width: int) -> Self:
        """Return a model of these sizes whose arrays are placeholders."""
        count, input_count = len(spec.variables), len(spec.interventions)
        shapes = count, (DISTURBANCE_COUNT + 2, count), (DISTURBANCE_COUNT, count), (), ()
        scales = PlantScales(np.zeros(input_count), np.ones(input_count), np.ones(order), np.zeros(input_count))
        return cls(
            Plant.build(order, width, count, input_count, spec.covariates), NoiseModel(*map(np.zeros, shapes)), scales
        )

    @property
    def order(self) -> int:
        return self.plant.initial_state.shape[-1]

    def initialize_latent(self, covariates: Array) -> GaussianState:
        sd = jnp.append(self.scales.state_scale * jnp.exp(self.noise.log_initial_sd), jnp.exp(self.noise.log_sd))
        return GaussianState(
            jnp.append(self.plant.compute_initial_state(self.scales), jnp.zeros(self.noise.log_sd.size)),
            jnp.diag(sd**2),
        )

    def reset_latent(self, latent: GaussianState, covariates: Array) -> GaussianState:
        """The subject keeps its offset and gain."""
        initial, is_kept = self.initialize_latent(covariates), self.find_subject_effects()
        covariance = jnp.where(np.outer(is_kept, is_kept), latent.covariance, initial.covariance)
        return GaussianState(jnp.where(is_kept, latent.mean, initial.mean), covariance)

    def find_subject_effects(self) -> np.ndarray:
        """Return a mask of the filter's state."""
        return np.arange(self.order + self.noise.log_sd.size) >= self.order + self.noise.log_time_constant.size

    def advance_mean(self, mean: Array, elapsed: Array, drive: ExogenousInput) -> Array:
        state = self.plant.advance_state(self.scales, mean[: self.order], elapsed, drive.rate, drive.covariates)
        return jnp.append(state, self.noise.compute_decay(elapsed) * mean[self.order :])

    def compute_output(self, mean: Array, drive: ExogenousInput) -> Array:
        state, effects = mean[: self.order], mean[self.order :].reshape(self.noise.log_sd.shape)
        output = self.plant.compute_output(self.scales, state, drive.rate, drive.covariates, effects[GAIN])
        return output + effects[:GAIN].sum(0)

    def add_impulses(self, mean: Array, impulse: Array) -> Array:
        return jnp.append(self.plant.add_impulses(self.scales, mean[: self.order], impulse), mean[self.order :])

    def apply_flow(self, latent: GaussianState, elapsed: Array, drive: ExogenousInput) -> GaussianState:
        jacobian = jax.jacfwd(self.advance_mean)(latent.mean, elapsed, drive)
        first, cross, second = compute_transition(self.plant.log_frequency, self.plant.log_damping, elapsed)
        # Each section's process noise has the identity as its stationary covariance, so splitting a step is exact.
        variance = jnp.exp(2 * self.noise.log_process_sd) * self.scales.state_scale[: self.order // 2] ** 2
        plant = jnp.tile(variance, 2) * (1 - jnp.tile(cross, 2) ** 2 - jnp.append(first, second) ** 2)
        added = jnp.append(plant, jnp.exp(2 * self.noise.log_sd).ravel() * (1 - self.noise.compute_decay(elapsed) ** 2))
        coupling = jnp.diag(jnp.pad(variance * cross * (first - second), (0, len(added) - self.order)), self.order // 2)
        covariance = jacobian @ latent.covariance @ jacobian.T + jnp.diag(added) + coupling + coupling.T
        return GaussianState(self.advance_mean(latent.mean, elapsed, drive), (covariance + covariance.T) / 2)

    def predict_reading(self, latent: GaussianState, drive: ExogenousInput) -> Prediction:
        loading = jax.jacfwd(self.compute_output)(latent.mean, drive)
        state_variance = jnp.clip((loading @ latent.covariance * loading).sum(1), 0, MAX_STATE_VARIANCE)
        variance = state_variance + jnp.exp(2 * self.noise.log_white_sd)
        return Prediction(self.compute_output(latent.mean, drive), variance)

    def compute_update(self, latent: GaussianState, drive: ExogenousInput, seen: Array) -> KalmanUpdate:
        loading = jax.jacfwd(self.compute_output)(latent.mean, drive)
        return condition_covariance(latent.covariance, loading, jnp.exp(2 * self.noise.log_white_sd), seen)

    def apply_jump(self, latent: GaussianState, event: Event, predicted: Prediction) -> GaussianState:
        if event.seen is not None:
            update = self.compute_update(latent, ExogenousInput(event.previous_rate, event.covariates), event.seen)
            latent = GaussianState(
                latent.mean + update.gain @ jnp.where(event.seen, event.reading - predicted.mean, 0), update.covariance
            )
        return latent._replace(mean=self.add_impulses(latent.mean, event.impulse))

    def sample_random_effects(self, latent: GaussianState, normal: Callable[[tuple[int, ...]], Array]) -> GaussianState:
        return sample_gains(latent, normal(self.noise.log_white_sd.shape))

    def get_named_states(self, latent: GaussianState) -> dict[str, Array]:
        state, effects = latent.mean[: self.order] / self.scales.state_scale, latent.mean[self.order :]
        return {"h": jnp.append(state, effects), "z_x": effects, "z_a": state}
