"""The Counterfactual Recurrent Network, as the IMODE paper adapts it."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jumpflow.core.events import Event, ExogenousInput, Prediction, select_tree
from jumpflow.models.composition import (
    JumpFlow,
    build_dose_inputs,
    build_reading_inputs,
    get_input_sizes,
    name_hidden_state,
)
from jumpflow.models.layers import Dense, Mlp, apply_leaky_relu, apply_sigmoid
from jumpflow.models.neural.imode_variants import DEFAULT_SIZE
from jumpflow.models.neural.recurrent import accumulate_elapsed
from jumpflow.models.spec import Spec


class _CrnState(NamedTuple):
    h: Any
    cell: Any
    representation: Any
    pending_doses: Any  # The dose inputs accumulated since the last reading.
    time_since_jump: Any
    loss: Any


class _CrnEncoder(eqx.Module):
    """At a reading, an LSTM receives the pending doses. An adversary predicts them from the previous state."""

    encoder: Dense
    decoder: Dense  # Added to the encoder where a prediction is fed back.
    representation_layer: Dense
    adversary: Mlp
    balancing: float = eqx.field(static=True)

    def __call__(self, latent: _CrnState, event: Event, predicted: Prediction) -> _CrnState:
        reading_inputs = build_reading_inputs(event, predicted)
        inputs = jnp.concatenate([reading_inputs, latent.pending_doses, jnp.log1p(latent.time_since_jump), latent.h])
        gates = self.encoder(inputs) + (0 if event.fed is None else event.fed * self.decoder(inputs))
        input_gate, forget_gate, output_gate, candidate = jnp.split(gates, 4)
        cell = apply_sigmoid(forget_gate + 1) * latent.cell + apply_sigmoid(input_gate) * jnp.tanh(candidate)
        h = apply_sigmoid(output_gate) * jnp.tanh(cell)
        preactivation = self.representation_layer(h)
        representation = jnp.where(preactivation > 0, preactivation, jnp.exp(jnp.minimum(preactivation, 0)) - 1)
        loss = latent.loss + self._compute_adversarial_loss(latent)
        updated = _CrnState(h, cell, representation, 0 * latent.pending_doses, 0 * latent.time_since_jump, loss)
        latent = select_tree(event.seen.any(), updated, latent)
        impulses, indicators, _ = jnp.split(latent.pending_doses, 3)
        earlier_doses = jnp.concatenate([impulses, indicators * (event.impulse == 0), 0 * event.rate])
        return latent._replace(pending_doses=earlier_doses + build_dose_inputs(event))

    def _compute_adversarial_loss(self, latent: _CrnState) -> Any:
        if not self.balancing or not len(latent.pending_doses):
            return 0.0
        detached = jax.lax.stop_gradient(latent.representation)
        logits = self.adversary(detached - self.balancing * (latent.representation - detached))  # Gradient reversal.
        _, indicators, rates = jnp.split(latent.pending_doses, 3)
        return jax.nn.softplus(jnp.where((indicators != 0) | (rates != 0), -logits, logits)).mean()


class _CrnReadout(eqx.Module):
    network: Mlp

    def __call__(self, latent: _CrnState, drive: ExogenousInput) -> Array:
        inputs = [latent.representation, latent.pending_doses, jnp.log1p(latent.time_since_jump)]
        return self.network(jnp.concatenate(inputs))


def _get_loss(latent: _CrnState) -> Array:
    return latent.loss


def build_crn(spec: Spec, rng: np.random.Generator, balancing: float | None = None) -> JumpFlow:
    """Build the Counterfactual Recurrent Network (Bica et al. 2020), with one adversary logit per intervention.

    Args:
        balancing: The weight of the reversed gradient. As in the IMODE paper's appendix, the default is 1 if
            `spec.confounded` and otherwise 0.
    """
    hidden_size, width = spec.hidden or DEFAULT_SIZE, spec.width or DEFAULT_SIZE
    reading_size, dose_size = get_input_sizes(spec)
    input_size = reading_size + dose_size + 1 + hidden_size
    jump = _CrnEncoder(
        Dense(input_size, 4 * hidden_size, rng),
        Dense(input_size, 4 * hidden_size, rng, gain=0),
        Dense(hidden_size, hidden_size, rng),
        Mlp([hidden_size, width, len(spec.interventions)], rng, apply_leaky_relu),
        float(spec.confounded) if balancing is None else balancing,
    )
    readout = _CrnReadout(Mlp([hidden_size + dose_size + 1, width, len(spec.variables)], rng, apply_leaky_relu))
    start = _CrnState(*map(np.zeros, (hidden_size, hidden_size, hidden_size, dose_size, 1, ())))
    return JumpFlow(
        spec, start, accumulate_elapsed, [jump], readout, named_states=name_hidden_state, auxiliary_loss=_get_loss
    )
