"""A model composed of a flow, jumps and a readout, and the parts that several models share."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jumpflow.core.engine import AbstractModel
from jumpflow.core.events import Event, ExogenousInput, Prediction, select_tree
from jumpflow.core.parameters import Positive, Role
from jumpflow.core.solvers import solve_adaptive, take_rk4_step
from jumpflow.models.layers import to_float_array
from jumpflow.models.spec import Spec


class _CompositeState(NamedTuple):
    inner: Any
    is_unobserved: Float[Array, " variable"]  # 1 until the variable's first reading, then 0.


def _name_all_states(latent: Any) -> dict[str, Any]:
    return latent._asdict() if hasattr(latent, "_asdict") else {"h": latent}


class JumpFlow(AbstractModel):
    """A model whose parts are functions, or callable modules whose arrays are trained.

    Args:
        spec: The description of the data.
        start: The latent state before any event: any tree of arrays, which is not trained.
        motion: `(latent, elapsed, drive) -> latent`, the flow.
        jumps: Each `(latent, event, predicted) -> latent`, applied in order at every event.
        decoder: `(latent, drive) -> mean`, or a whole `Prediction`. With a mean, the variance is a learned constant.
        named_states: `latent -> {name: array}`, what `Forecaster.latents` reports. By default, every field.
        auxiliary_loss: `latent -> loss`, a further training loss that the jumps have summed in the state.
    """

    initial_latent: Any = eqx.field(metadata={"role": Role.CONSTANT})
    motion: Any
    jumps: tuple[Any, ...]
    decoder: Any
    noise_sd: Any
    named_states: Callable[[Any], dict[str, Any]] = eqx.field(static=True)
    auxiliary_loss: Callable[[Any], Any] | None = eqx.field(static=True)

    def __init__(
        self,
        spec: Spec,
        start: Any,
        motion: Any,
        jumps: list[Any],
        decoder: Any,
        *,
        named_states: Callable[[Any], dict[str, Any]] = _name_all_states,
        auxiliary_loss: Callable[[Any], Any] | None = None,
    ):
        self.initial_latent = jax.tree.map(to_float_array, start)
        self.motion, self.decoder = _wrap_function(motion), _wrap_function(decoder)
        self.jumps = tuple(map(_wrap_function, jumps))
        self.noise_sd = Positive(to_float_array(np.log([variable.change for variable in spec.variables])))
        self.named_states, self.auxiliary_loss = named_states, auxiliary_loss

    def precompute_parameters(self) -> Self:
        if not isinstance(self.motion, AbstractPrecomputedFlow):
            return self
        return eqx.tree_at(lambda model: model.motion, self, self.motion.precompute_parameters())

    def initialize_latent(self, covariates: Float[Array, " covariate"]) -> _CompositeState:
        return _CompositeState(self.initial_latent, jnp.ones_like(self.noise_sd))

    def apply_flow(self, latent: _CompositeState, elapsed: Float[Array, ""], drive: ExogenousInput) -> _CompositeState:
        return latent._replace(inner=self.motion(latent.inner, elapsed, drive))

    def apply_jump(self, latent: _CompositeState, event: Event, predicted: Prediction) -> _CompositeState:
        if event.seen is None:
            event = event._replace(reading=jnp.zeros_like(self.noise_sd), seen=jnp.zeros(len(self.noise_sd), bool))
        inner, event = latent.inner, event._replace(first=event.seen & (latent.is_unobserved > 0))
        for jump in self.jumps:
            inner = jump(inner, event, predicted)
        inner = select_tree(event.dosed | event.seen.any(), inner, latent.inner)
        return _CompositeState(inner, latent.is_unobserved * ~event.seen)

    def predict_reading(self, latent: _CompositeState, drive: ExogenousInput) -> Prediction:
        decoded = self.decoder(latent.inner, drive)
        return (
            decoded if isinstance(decoded, Prediction) else Prediction(decoded, self.noise_sd**2 + latent.is_unobserved)
        )

    def get_named_states(self, latent: _CompositeState) -> dict[str, Any]:
        return self.named_states(latent.inner)

    def compute_auxiliary_loss(self, latent: _CompositeState) -> Any:
        return self.auxiliary_loss(latent.inner) if self.auxiliary_loss else 0.0


def _wrap_function(part: Any) -> Any:
    """Wrap a plain function as a tree without leaves, so that only arrays are leaves."""
    return part if isinstance(part, eqx.Module | jax.tree_util.Partial) else jax.tree_util.Partial(part)


class AbstractPrecomputedFlow(eqx.Module):
    """A flow with derived fields, which `JumpFlow` computes once, outside the loop."""

    @abc.abstractmethod
    def precompute_parameters(self) -> Self:
        """Return this flow with its derived fields filled in."""


class Ode(eqx.Module):
    """The flow of a vector field `(latent, drive) -> d latent/dt`, solved with error control.

    Where the solver cannot meet `rtol` and `atol`, the state becomes NaN: training skips the batch, and a forecast
    reports the failure.
    """

    field: Callable[[Any, ExogenousInput], Any] = eqx.field(converter=_wrap_function)
    rtol: float = eqx.field(static=True, default=1e-5)
    atol: float = eqx.field(static=True, default=1e-6)

    def __call__(self, latent: Any, elapsed: Float[Array, ""], drive: ExogenousInput) -> Any:
        def rescale_field(t: Any, value: Any) -> Any:
            return jax.tree.map(lambda derivative: elapsed * derivative, self.field(value, drive))

        return solve_adaptive(rescale_field, latent, self.rtol, self.atol)


class Rk4Flow(eqx.Module):
    """One Runge-Kutta step of a learned field per timeline row. The field is trained through that discretisation."""

    field: Callable[[Any, ExogenousInput], Any]

    def __call__(self, latent: Any, elapsed: Float[Array, ""], drive: ExogenousInput) -> Any:
        return take_rk4_step(lambda t, value: self.field(value, drive), latent, 0.0, elapsed)


def name_hidden_state(latent: Any) -> dict[str, Any]:
    """Return `named_states` for a model whose only learned state is `latent.h`."""
    return {"h": latent.h}


def build_dose_inputs(event: Event) -> Array:
    """Return an event's interventions as a network's input: impulses, their indicators, and the running rates."""
    return jnp.concatenate([event.impulse, event.impulse != 0, event.rate])


def build_reading_inputs(event: Event, predicted: Prediction) -> Array:
    """Return an event's readings as a network's input. The prediction replaces any that is not measured."""
    return jnp.concatenate([jnp.where(event.seen, event.reading, predicted.mean), event.seen, event.covariates])


def get_input_sizes(spec: Spec) -> tuple[int, int]:
    """Return the sizes of `build_reading_inputs` and `build_dose_inputs`."""
    return 2 * len(spec.variables) + spec.covariates, 3 * len(spec.interventions)
