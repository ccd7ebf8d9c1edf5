"""The direct response of the readings to doses: mixtures of compartments, with subject-specific gains."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jumpflow.core.linear_compartments import CompartmentAmounts, add_impulses, advance_compartments
from jumpflow.core.parameters import Positive, Role
from jumpflow.models.layers import to_float_array
from jumpflow.models.spec import EffectConstraint, Spec

MAX_GAINS = 3
GAIN_RANGE = 0.4  # A subject's gain on a declared effect stays within this of 1.
LOG_SIZE_RANGE = 0.3  # The logarithm of a declared size stays within this of the declared value.
IMPULSE_JUMP_PRIOR_SD = 0.1  # In the variable's standard deviations.
MAX_EARLY_PEAK_RATIO = 1.5  # Of a declared effect within one median interval of an impulse, to its value at the end.
EARLY_LEADS = np.append(0, np.geomspace(1 / 64, 1, 13)).astype(np.float32)  # In median intervals.
EFFECT_SIZE_PRIOR_MEAN = 0.75  # In the variable's standard deviations, for a typical dose with a declared direction.
NULL_EFFECT_INITIAL_OFFSET = -3.0  # An effect that the data show to be null starts at 5% of that size.


class _ResponseConstants(NamedTuple):
    compartment_scale: CompartmentAmounts  # Brings each compartment's typical amount to about 1.
    mean_input: Float[Array, " intervention"]
    gain_assignment: Float[Array, "intervention gain"]  # One-hot: which gain multiplies each intervention.
    legendre_basis: Float[Array, "rate_constant gain"]  # How the gains reweight a concentration's mixture.
    log_sd: Float[Array, " variable"]


class ResponseOutput(NamedTuple):
    """The response, the part of it due to declared interventions, and its derivative with respect to each gain."""

    value: Float[Array, " variable"]
    declared: Any
    loading: Float[Array, "variable gain"]


class DoseResponse(eqx.Module):
    """Each variable's direct response to a bank of compartments.

    It is a weighted sum of the compartments, times a gain. For a concentration it is the logarithm of a positive
    mixture, whose level, slope and curvature over the time constants the gains set. A declared effect is a positive
    mixture too, times its sign and a size, so it has that sign at every time and dose.

    Attributes:
        coefficients: Unconstrained. Those of a positive mixture are exponentiated to give its weights.
        effect_size_offset: By declared effect, the unconstrained deviation of its log size from the prior's.
        floor: The concentration without any dose.
        initial_fill_fraction: Records may start while the process is running. The compartments start at this
            fraction of the amount that the mean input sustains.
        compartment_weights: Derived: the weights of the compartments' amounts.
    """

    rate_constant: Any
    coefficients: Float[Array, "variable 2 intervention rate_constant"]
    effect_size_offset: Float[Array, " effect"]
    floor: Any
    initial_fill_fraction: Float[Array, " intervention"]
    constants: _ResponseConstants = eqx.field(metadata={"role": Role.CONSTANT})
    is_concentration: tuple[bool, ...] = eqx.field(static=True)
    effects: tuple[EffectConstraint, ...] = eqx.field(static=True)
    is_infused: tuple[bool, ...] = eqx.field(static=True)
    compartment_weights: Any = None

    @classmethod
    def build(cls, spec: Spec, rng: np.random.Generator) -> Self:
        """Time constants run from half the median interval to twice the horizon."""
        longest, kinds = 2 * max(spec.horizon, 8), spec.interventions
        lags = np.geomspace(0.5, longest, int(np.clip(np.log(longest / 0.5) / np.log(3) + 1.5, 5, 8)))
        typical = np.reshape([a.rate + a.impulse * (1 / lags + a.frequency) for a in kinds], (len(kinds), len(lags)))
        is_concentration = tuple(variable.log_scale > 0 for variable in spec.variables)
        gain_count = MAX_GAINS if any(is_concentration) else min(len(kinds), MAX_GAINS)
        rank = np.argsort(np.argsort([-kind.events for kind in kinds], kind="stable"))
        coefficients = np.zeros((len(is_concentration), 2, *typical.shape))
        coefficients[list(is_concentration)] = -np.log(max(2 * typical.size, 1)) - 0.5 * np.log(lags / 0.5)
        basis = np.polynomial.legendre.legvander(np.linspace(-1.5, 1.5, len(lags)), MAX_GAINS)[:, :gain_count]
        constants = _ResponseConstants(
            compartment_scale=to_float_array([1 / np.maximum(typical, 1e-6)] * 2),
            mean_input=to_float_array([0 if any(is_concentration) else kind.mean for kind in kinds]),
            gain_assignment=to_float_array(np.eye(gain_count)[np.minimum(rank, gain_count - 1)]),
            legendre_basis=to_float_array(basis),
            log_sd=to_float_array([variable.log_scale or 1.0 for variable in spec.variables]),
        )
        return cls(
            rate_constant=Positive(to_float_array(rng.normal(-np.log(lags), 0.1, typical.shape))),
            coefficients=to_float_array(coefficients),
            effect_size_offset=to_float_array([NULL_EFFECT_INITIAL_OFFSET * effect.is_null for effect in spec.effects]),
            floor=Positive(to_float_array(np.full(len(is_concentration), -8.0))),
            initial_fill_fraction=to_float_array(np.zeros(len(kinds))),
            constants=constants,
            is_concentration=is_concentration,
            effects=tuple(spec.effects),
            is_infused=tuple(not kind.impulse for kind in kinds),
        )

    @property
    def gain_count(self) -> int:
        """The number of gains that a subject has for each variable."""
        return self.constants.gain_assignment.shape[1]

    @property
    def is_undeclared(self) -> np.ndarray:
        """Which interventions have no declared effect. Only these may reach the networks."""
        return ~self._signs.any(0)

    @property
    def _signs(self) -> np.ndarray:
        signs = np.zeros((len(self.is_concentration), len(self.is_infused)))
        for effect in self.effects:
            signs[effect.variable, effect.intervention] = effect.sign
        return signs

    @property
    def _is_mixture(self) -> np.ndarray:
        """By variable and intervention, whether the response is part of a concentration."""
        return np.array(self.is_concentration)[:, None] & (self._signs >= 0)

    def precompute_parameters(self) -> Self:
        scale, positive = self.constants.compartment_scale, jnp.exp(self.coefficients)
        weights = jnp.where(self._is_mixture[:, None, :, None], positive, self.coefficients) * scale
        for effect, offset in zip(self.effects, self.effect_size_offset, strict=True):
            variable, kind = effect.variable, effect.intervention
            if not self._is_mixture[variable, kind]:
                bounded_offset = LOG_SIZE_RANGE * jnp.tanh(offset)
                size = (
                    effect.size * jnp.exp(bounded_offset) if effect.size else EFFECT_SIZE_PRIOR_MEAN * jnp.exp(offset)
                )
                shape = positive[variable, :, kind] * scale[:, kind]
                unit_response = (shape * self._simulate_unit_dose(kind, effect.lead)).sum()
                weights = weights.at[variable, :, kind].set(effect.sign * size * shape / unit_response)
        return replace(self, compartment_weights=weights)

    def _simulate_unit_dose(self, intervention: int, lead: Array | float) -> Array:
        """Return one intervention's compartments, `lead` median intervals after a unit dose."""
        rate_constant, is_infused = self.rate_constant[intervention, None], self.is_infused[intervention]
        amounts = add_impulses(jnp.zeros((2, *rate_constant.shape)), rate_constant, jnp.full(1, 1.0 - is_infused))
        amounts = advance_compartments(amounts, rate_constant, jnp.full(1, 1.0 * is_infused), jnp.array(lead))
        return amounts[:, 0] + 1e-12

    def initialize_amounts(self) -> CompartmentAmounts:
        amounts = self.initial_fill_fraction * self.constants.mean_input
        return jnp.broadcast_to(amounts[:, None], self.constants.compartment_scale.shape)

    def build_features(self, amounts: CompartmentAmounts, declared: CompartmentAmounts | float) -> Array:
        """Return `amounts` as a network's input, with `declared` replacing those of declared interventions."""
        return (jnp.where(self.is_undeclared[:, None], amounts, declared) * self.constants.compartment_scale).ravel()

    def __call__(self, amounts: CompartmentAmounts, gains: Float[Array, "variable gain"]) -> ResponseOutput:
        terms, is_mixture, is_signed = self.compartment_weights * amounts, self._is_mixture, self._signs != 0
        linear = (terms.sum((1, 3)) * ~is_mixture)[:, :, None] * self.constants.gain_assignment
        root = jnp.sqrt((1 + gains) ** 2 + 0.04)
        factor = ((1 + gains + root) / 2)[:, None]  # Near 1 + gain, but never negative.
        # The loading must vanish where the factor saturates, or the filter's gain estimate can diverge.
        slope = jnp.minimum(1.1 * factor / root[:, None], 1)
        if self.effects:
            bounded = jnp.tanh(gains / GAIN_RANGE)[:, None]
            factor = jnp.where(is_signed[:, :, None], 1 + GAIN_RANGE * bounded, factor)
            slope = jnp.where(is_signed[:, :, None], 1 - bounded**2, slope)
        value, loading = (linear * factor).sum((1, 2)), (linear * slope).sum(1)
        declared = (linear * factor * ~self.is_undeclared[:, None]).sum((1, 2)) if self.effects else 0.0
        if not is_mixture.any():
            return ResponseOutput(value, declared, loading)
        basis, log_sd = self.constants.legendre_basis, self.constants.log_sd
        mixture = (terms * is_mixture[:, None, :, None]).sum((1, 2))
        mixture *= jnp.exp(jnp.clip((gains[:, None, :] * basis).sum(-1), -10, 10))
        concentration = jnp.maximum(mixture.sum(-1), 0) + self.floor
        loading += (mixture[:, :, None] * basis).sum(1) / (concentration * log_sd)[:, None]
        log_term = jnp.log(concentration) / log_sd * is_mixture.any(1)
        return ResponseOutput(
            value + log_term, declared + log_term * (is_mixture & ~self.is_undeclared).any(1), loading
        )

    def compute_prior_penalty(self, reading_count: Array | float) -> Float[Array, ""]:
        """Return the negative log prior per reading.

        A ridge keeps large coefficients from cancelling each other. Only a concentration is expected to jump at an
        impulse: otherwise a dose given to every subject at the start could absorb the intercept. A declared effect is
        penalised for being below `EFFECT_SIZE_PRIOR_MEAN`, with a weight that more data do not dilute, since hidden
        confounders bias any amount of data alike. An effect that `is_null` has no such penalty.
        An early peak that has passed by the next reading is penalised as a jump is, since the data cannot limit it.
        """
        penalty = 0.5 * jnp.sum(jnp.where(self._is_mixture[:, None, :, None], 0, self.coefficients) ** 2)
        jumps = (self.coefficients[:, 0] * self.constants.compartment_scale[0] * self.rate_constant).sum(-1)
        is_unconstrained = ~self._is_mixture & (self._signs == 0) & ~np.array(self.is_infused, bool)
        penalty += 0.5 * jnp.sum((is_unconstrained * jumps / IMPULSE_JUMP_PRIOR_SD) ** 2)
        for effect in self.effects:
            if not (self.is_infused[effect.intervention] or self._is_mixture[effect.variable, effect.intervention]):
                penalty += 0.5 * (self._compute_excess_peak(effect) / IMPULSE_JUMP_PRIOR_SD) ** 2
        has_size_prior = np.array([effect.size is None and not effect.is_null for effect in self.effects], bool)
        return penalty / reading_count + 0.01 * jnp.sum(has_size_prior * jnp.minimum(self.effect_size_offset, 0) ** 2)

    def _compute_excess_peak(self, effect: EffectConstraint) -> Float[Array, ""]:
        """Return how far the response to a unit impulse exceeds `MAX_EARLY_PEAK_RATIO` within one median interval."""
        weights = self.precompute_parameters().compartment_weights[effect.variable, :, effect.intervention]
        amounts = jax.vmap(self._simulate_unit_dose, (None, 0))(effect.intervention, EARLY_LEADS)
        response = effect.sign * (weights * amounts).sum((1, 2))
        return jnp.maximum(response.max() - MAX_EARLY_PEAK_RATIO * response[-1], 0)
