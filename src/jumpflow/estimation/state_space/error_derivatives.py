"""The derivatives of a state-space model's prediction errors under fixed Kalman gains, in NumPy.

They are analytic, because automatic differentiation takes seconds to compile for each size of model. The rows form
short blocks. A reverse sweep over all blocks at once gives the derivatives of each block's *results*, which are its
scores and its final state. Only the chaining of the blocks is sequential.
"""

from typing import Any, NamedTuple

import numpy as np

from jumpflow.core.devices import map_in_threads
from jumpflow.estimation.state_space.parameter_vector import flatten_tuple, unflatten_tuple
from jumpflow.estimation.state_space.prediction_errors import Gains
from jumpflow.estimation.state_space.rows import Rows
from jumpflow.models.state_space.model import GAIN, OFFSET, StateSpaceModel
from jumpflow.models.state_space.plant import Plant, PlantScales, compute_transition

DIFFERENCE_STEP, MIN_KALMAN_GAIN = 1e-5, 1e-7
MAX_BATCH_ELEMENTS = 500_000  # About rows times variables times parameters. Each batch has a fixed cost.


class Linearization(NamedTuple):
    """By row, the values at which the filter's step is differentiated.

    Attributes:
        flow: The derivative of the state before the reading in the state after the previous row.
        relaxation: The derivative of the plant's state in its target.
        section_slopes: The derivatives of the plant's state in its own section's log frequency and log damping.
        inputs, units: The network's standardised inputs, with a 1 for the bias, and its activations, during the flow.
        loading: The derivative of the outputs in the state before the reading.
        output_slopes: The derivative of the outputs in the flattened plant, at a fixed state.
    """

    flow: np.ndarray
    relaxation: np.ndarray
    section_slopes: np.ndarray
    inputs: np.ndarray
    units: np.ndarray
    loading: np.ndarray
    output_slopes: np.ndarray


def compute_normal_equations(
    model: StateSpaceModel, section_count: int, rows: Rows, gains: Gains, scores: np.ndarray, means: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return J'J and J'e of the training rows' `scores` e, in the plant's flattened parameters.

    The sections after the first `section_count` must be unused, and their derivatives are returned as 0.
    """
    states = np.flatnonzero(np.arange(model.order) % (model.order // 2) < section_count)
    # A noise component that the filter never moves has no derivative.
    effects = np.flatnonzero(np.abs(gains.gain).max(0).max(1)[model.order :] > MIN_KALMAN_GAIN)
    size = sum(leaf.size for leaf in model.plant)
    used = flatten_tuple(_select_states(unflatten_tuple(model.plant, np.arange(size)), states))
    differentiator = _Differentiator(model, states, effects)
    end = (np.flatnonzero(rows.is_training).max(initial=0) // 32 + 1) * 32
    batch_length = max(MAX_BATCH_ELEMENTS // (len(used) + 100) // scores.shape[1] // 128, 1) * 128

    def multiply_part(half: slice) -> np.ndarray:
        products = np.zeros((len(used) + 1,) * 2)
        sensitivity = np.zeros((len(used), len(states) + len(effects)))
        for start in range(half.start, half.stop, batch_length):
            batch = slice(start, min(start + batch_length, half.stop))
            part = rows.select_rows(batch)
            jacobian, sensitivity = differentiator.differentiate_rows(
                part, Gains(*(column[batch] for column in gains)), means[batch], sensitivity
            )
            stacked = np.vstack([jacobian, scores[batch].ravel()])
            if not (is_counted := (part.seen & part.is_training[:, None]).ravel()).all():
                stacked = stacked.compress(is_counted, 1)
            products += stacked @ stacked.T
        return products

    products = np.sum(map_in_threads(multiply_part, rows.split_halves(end, differentiator.block_length)), 0)
    hessian, gradient = np.zeros((size, size)), np.zeros(size)
    hessian[np.ix_(used, used)], gradient[used] = products[:-1, :-1], products[-1, :-1]
    return hessian, gradient


def _select_states(plant: Plant, states: np.ndarray) -> Plant:
    sections = states[: len(states) // 2]
    inputs = np.arange(len(plant.initial_state), plant.hidden_weight.shape[1])
    return plant._replace(
        log_frequency=plant.log_frequency[sections],
        log_damping=plant.log_damping[sections],
        input_weight=plant.input_weight[states],
        output_weight=plant.output_weight[:, states],
        initial_state=plant.initial_state[states],
        hidden_weight=plant.hidden_weight[:, np.append(states, inputs)],
        feedback_weight=plant.feedback_weight[states],
    )


class _Differentiator:
    """Differentiates `model` with only these `states` of its plant and `effects` of its noise.

    A network's many derivatives are taken in float32, which is accurate enough for the direction of a step.
    """

    def __init__(self, model: StateSpaceModel, states: np.ndarray, effects: np.ndarray):
        self.model, self.states, self.effects = model, states, effects
        self.dtype = np.float32 if model.plant.hidden_bias.size else np.float64
        self.block_length = 16 if len(model.plant.intercept) == 1 else 8
        self.plant: Any = Plant(*(np.asarray(leaf, self.dtype) for leaf in _select_states(model.plant, states)))
        scales = model.scales._replace(state_scale=model.scales.state_scale[states])
        self.scales: Any = PlantScales(*(np.asarray(leaf, self.dtype) for leaf in scales))
        self.feedback_weight = self.scales.state_scale[:, None] * self.plant.feedback_weight
        self.initial_input = self.scales.standardize_rates(self.scales.initial_rate)

    def differentiate_rows(
        self, rows: Rows, gains: Gains, means: np.ndarray, sensitivity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of the scores, by parameter and reading, and those of the final state.

        Args:
            means: The filter's state before each row.
            sensitivity: The derivatives of the first of `means`, by parameter and state.
        """
        gain = gains.gain[:, np.append(self.states, self.model.order + self.effects)]
        point = Linearization(*map(self._split_blocks, self._linearize_rows(rows, means)))
        by_posterior, by_prior, by_output, by_start = self._sweep_blocks(
            point, self._split_blocks(gain), self._split_blocks(gains.whitening)
        )
        slopes = self._differentiate_blocks(rows, point, by_posterior, by_prior, by_output)
        count = slopes.shape[2] - by_start.shape[1]
        sensitivity = sensitivity.astype(self.dtype)
        for block_slopes, block_by_start in zip(slopes, by_start, strict=True):
            block_slopes += sensitivity @ block_by_start
            sensitivity = block_slopes[:, count:]
        return slopes[..., :count].swapaxes(0, 1).reshape(len(sensitivity), -1), sensitivity

    def _split_blocks(self, values: np.ndarray) -> np.ndarray:
        shape = len(values) // self.block_length, self.block_length, *values.shape[1:]
        return values.astype(self.dtype, copy=False).reshape(shape)

    def _build_transitions(self, elapsed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, by row, the identity minus the plant's transition, and its slopes in log frequency and damping."""
        durations, index = np.unique(elapsed, return_inverse=True)
        count, plant = len(self.states) // 2, self.model.plant
        offsets = DIFFERENCE_STEP * np.array([[0, 1, 0, -1, 0], [0, 0, 1, 0, -1]])[..., None]
        first, cross, second = compute_transition(
            plant.log_frequency[:count] + offsets[0],
            plant.log_damping[:count] + offsets[1],
            durations[:, None, None],
            np,
        )
        entries = np.concatenate([first, cross, -cross, second], -1)
        position, velocity = np.arange(count), count + np.arange(count)
        matrices = np.zeros((len(durations), 3, 2 * count, 2 * count), self.dtype)
        row = np.concatenate([position, position, velocity, velocity])
        column = np.tile(np.arange(2 * count), 2)
        matrices[:, 0, row, column] = (row == column) - entries[:, 0]
        matrices[:, 1:, row, column] = (entries[:, 1:3] - entries[:, 3:]) / (2 * DIFFERENCE_STEP)
        return matrices[index, 0], matrices[index, 1:]

    def _linearize_rows(self, rows: Rows, means: np.ndarray) -> Linearization:
        plant, scales, noise, dtype = self.plant, self.scales, self.model.noise, self.dtype
        count, variable_count = rows.seen.shape
        order = len(self.states)
        input_count = rows.rate.shape[1]
        size, is_initial = order + len(self.effects), rows.is_start | rows.is_reset
        state_weight = plant.hidden_weight[:, :order] / scales.state_scale
        unit_weight = np.column_stack([plant.hidden_weight, plant.hidden_bias]).T
        features = scales.build_features(rows.rate, rows.covariates, np).astype(dtype)

        def activate_units(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            inputs = np.hstack([state / scales.state_scale, features, np.ones((count, 1), dtype)])
            return inputs, np.tanh(inputs @ unit_weight)

        def multiply_slopes(weight: np.ndarray, units: np.ndarray) -> np.ndarray:
            """Return, by row, the derivative of `weight @ units` in the state."""
            products = (weight.T[:, :, None] * state_weight[:, None]).reshape(len(state_weight), len(weight) * order)
            return ((1 - units**2) @ products).reshape(count, len(weight), order)

        state = means[:, self.states].astype(dtype)
        flow_inputs, flow_units = activate_units(state)
        distance = state - features[:, :input_count] @ plant.input_weight.T - flow_units @ self.feedback_weight.T
        relaxation, transition_slopes = self._build_transitions(rows.elapsed)
        state -= np.einsum("rij,rj->ri", relaxation, distance)
        state[is_initial] = plant.initial_state + plant.input_weight @ self.initial_input
        relaxation[is_initial] = transition_slopes[is_initial] = 0
        flow, effect_index = np.zeros((count, size, size), dtype), np.arange(order, size)
        identity = np.eye(order, dtype=dtype)
        flow[:, :order, :order] = identity + (
            relaxation @ (multiply_slopes(self.feedback_weight, flow_units) - identity)
            if len(state_weight)
            else -relaxation
        )
        flow[:, effect_index, effect_index] = noise.compute_decay(rows.elapsed[:, None], np)[:, self.effects]
        flow[is_initial, : order + np.searchsorted(self.effects, OFFSET * variable_count)] = flow[rows.is_start] = 0

        inputs, units = activate_units(state)
        subject_gain = (means[:, -variable_count:] * ~rows.is_start[:, None]).astype(dtype)[..., None]
        center = scales.input_center / scales.input_scale
        center_state = plant.input_weight @ center
        center_features = np.pad(center, (0, rows.covariates.shape[1]))
        response = (state + center_state) @ plant.output_weight.T + (features + center_features) @ plant.feedthrough.T
        response += units @ plant.readout_weight.T
        by_effect = np.eye(variable_count, dtype=dtype)[:, self.effects % variable_count]
        loading = np.concatenate(
            [
                (1 + subject_gain) * (plant.output_weight + multiply_slopes(plant.readout_weight, units)),
                by_effect * np.where(self.effects >= GAIN * variable_count, response[..., None], 1),
            ],
            2,
        )
        output_slopes = np.zeros((count, variable_count, sum(leaf.size for leaf in plant)), dtype)
        parts = np.split(output_slopes, np.cumsum([leaf.size for leaf in plant])[:-1], 2)
        by: Any = Plant(
            *(part.reshape(count, variable_count, *leaf.shape) for part, leaf in zip(parts, plant, strict=True))
        )
        variables, factor = np.arange(variable_count), 1 + subject_gain
        by.input_weight[:] = subject_gain[..., None] * (plant.output_weight[..., None] * center)
        by.output_weight[:, variables, variables] = factor * state[:, None] + subject_gain * center_state
        by.feedthrough[:, variables, variables] = factor * features[:, None] + subject_gain * center_features
        by.intercept[:, variables, variables] = 1
        by.readout_weight[:, variables, variables] = factor * units[:, None]
        by.hidden_bias[:] = factor * plant.readout_weight * (1 - units**2)[:, None]
        np.einsum("rvj,rk->rvjk", by.hidden_bias, inputs[:, :-1], out=by.hidden_weight)
        section_slopes = np.einsum("rpij,rj->rpi", transition_slopes, distance)
        return Linearization(flow, relaxation, section_slopes, flow_inputs, flow_units, loading, output_slopes)

    def _sweep_blocks(self, point: Linearization, gain: np.ndarray, whitening: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the derivatives of each block's results, which are the last axis.

        They are in each row's state after and before its reading, in its outputs, and in the block's first state.
        """
        block_count, length, size, variable_count = gain.shape
        result_count = length * variable_count + size
        by_state = np.zeros((length + 1, block_count, size, result_count), self.dtype)
        by_prior = np.empty((block_count, length, size, result_count), self.dtype)
        by_output = np.empty((block_count, length, variable_count, result_count), self.dtype)
        by_state[-1, ..., -size:], negative_gain = np.eye(size), -gain.mT
        multiply_loading = np.multiply if variable_count == 1 else np.matmul  # BLAS has no fast outer product.
        for step in reversed(range(length)):
            output = np.matmul(negative_gain[:, step], by_state[step + 1], out=by_output[:, step])
            output[..., step * variable_count : (step + 1) * variable_count] = -whitening[:, step].mT
            np.add(by_state[step + 1], multiply_loading(point.loading[:, step].mT, output), out=by_prior[:, step])
            np.matmul(point.flow[:, step].mT, by_prior[:, step], out=by_state[step])
        return by_state[1:].swapaxes(0, 1), by_prior, by_output, by_state[0]

    def _differentiate_blocks(
        self, rows: Rows, point: Linearization, by_posterior: np.ndarray, by_prior: np.ndarray, by_output: np.ndarray
    ) -> np.ndarray:
        """Return the derivatives by block, parameter and result, with each block's first state fixed."""
        plant, order, input_count = self.plant, len(self.states), rows.rate.shape[1]
        block_count, length, variable_count, result_count = by_output.shape
        half = order // 2

        def sum_products(by_value: np.ndarray, factors: np.ndarray) -> np.ndarray:
            """Return the derivatives in a matrix that multiplies `factors` to give the value."""
            products = factors.mT @ by_value.reshape(block_count, length, -1)
            return products.reshape(block_count, factors.shape[2], *by_value.shape[2:]).swapaxes(1, 2)

        slopes = point.output_slopes.reshape(block_count, length * variable_count, -1).mT @ by_output.reshape(
            block_count, -1, result_count
        )
        parts = np.split(slopes, np.cumsum([leaf.size for leaf in plant])[:-1], 1)
        by: Any = Plant(
            *(part.reshape(block_count, *leaf.shape, result_count) for part, leaf in zip(parts, plant, strict=True))
        )
        by_prior = by_prior[:, :, :order]
        by_target = point.relaxation.mT @ by_prior
        by_section = np.ascontiguousarray(point.section_slopes.transpose(0, 3, 2, 1)) @ by_prior.swapaxes(1, 2)
        by_initial = sum_products(by_prior, self._split_blocks((rows.is_start | rows.is_reset)[:, None]))
        by.initial_state[:] = by_initial[:, :, 0]
        by.input_weight[:] += sum_products(by_target, point.inputs[..., order : order + input_count])
        by.input_weight[:] += by_initial * self.initial_input[:, None]
        if rows.impulse.any():
            by_jump = sum_products(
                by_posterior[:, :, :order], self._split_blocks(rows.impulse / self.scales.input_scale)
            )
            frequency = np.exp(plant.log_frequency)[:, None, None]
            damping = np.exp(plant.log_damping)[:, None, None]
            by_position, by_velocity = np.split(by_jump, 2, 1)
            by_weight = frequency * np.stack([by_velocity, 2 * damping * by_velocity - by_position], 1)
            by.input_weight[:] += by_weight.reshape(by_jump.shape)
            by_section[:, :, 0] += (by_weight.reshape(by_jump.shape) * plant.input_weight[..., None]).sum(2)
            by_damping = 2 * frequency * damping * by_velocity * plant.input_weight[half:, :, None]
            by_section[:, half:, 1] += by_damping.sum(2)
        by.log_frequency[:], by.log_damping[:] = np.moveaxis(by_section[:, :half] + by_section[:, half:], 2, 0)
        if plant.hidden_bias.size:
            by.feedback_weight[:] = sum_products(by_target, point.units) * self.scales.state_scale[:, None, None]
            by_activation = ((1 - point.units**2)[..., None] * self.feedback_weight.T) @ by_target
            by_weight = sum_products(by_activation, point.inputs)
            by.hidden_weight[:] += by_weight[:, :, :-1]
            by.hidden_bias[:] += by_weight[:, :, -1]
        return slopes
