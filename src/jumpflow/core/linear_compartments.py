"""Linear compartments, solved exactly under impulses and constant rates."""

import jax.numpy as jnp
from jaxtyping import Array, Float

type CompartmentAmounts = Float[Array, "2 intervention rate_constant"]
type RateConstants = Float[Array, "intervention rate_constant"]


def compute_decay_fraction(exponent: Array) -> Array:
    """Return 1 - exp(-exponent), accurately near 0. XLA vectorises `tanh`, but calls `expm1` for each element."""
    half = jnp.tanh(exponent / 2)
    return 2 * half / (1 + half)


def relax_to_target(value: Array, target: Array, rate_constant: Array, elapsed: Array) -> Array:
    """Solve d value/dt = rate_constant (target - value)."""
    return value + compute_decay_fraction(rate_constant * elapsed) * (target - value)


def advance_compartments(
    amounts: CompartmentAmounts, rate_constant: RateConstants, rate: Float[Array, " intervention"], elapsed: Array
) -> CompartmentAmounts:
    """Advance pairs of compartments in series. The first relaxes to `rate`, and the second to the first."""
    first, second = amounts
    inflow, exponent = rate[:, None], rate_constant * elapsed
    fraction = compute_decay_fraction(exponent)
    transferred = exponent * (1 - fraction) * (first - inflow)
    return jnp.stack([first + fraction * (inflow - first), second + fraction * (inflow - second) + transferred])


def add_impulses(
    amounts: CompartmentAmounts, rate_constant: RateConstants, impulse: Float[Array, " intervention"]
) -> CompartmentAmounts:
    """Add impulses, as the limit of ever shorter infusions of the same amounts."""
    return jnp.stack([amounts[0] + rate_constant * impulse[:, None], amounts[1]])
