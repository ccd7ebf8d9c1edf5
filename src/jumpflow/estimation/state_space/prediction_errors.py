"""A state-space model's prediction errors on a sample of rows.

A full pass of the filter gives the Kalman gains. With those fixed, the errors need no covariance. Whatever does not
depend on the state is computed in NumPy for all rows at once, so the compiled loops are small. Rows run in chunks
of one length, so each loop compiles once for each size of model.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jumpflow.core.devices import get_cpu_compiler_options, map_in_threads
from jumpflow.core.events import select_tree
from jumpflow.core.kalman import GaussianState
from jumpflow.estimation.state_space.rows import CHUNK_LENGTH, Rows
from jumpflow.models.state_space.model import GAIN, StateSpaceModel, condition_covariance
from jumpflow.models.state_space.plant import apply_transition, compute_transition

BATCH_LENGTH = 8 * CHUNK_LENGTH  # Rows whose terms are in memory at once.
_COMPILATION_LOCK = threading.Lock()  # Members run in threads, and would each compile the same kernel.


class Gains(NamedTuple):
    """By row, as in `KalmanUpdate`."""

    gain: np.ndarray
    whitening: np.ndarray

    @property
    def log_sd(self) -> np.ndarray:
        """The logarithm of each innovation's deviation, or 0 where nothing is measured."""
        scale = self.whitening.diagonal(0, 1, 2)
        return -np.log(np.where(scale == 0, 1, scale))


class FilterOutputs(NamedTuple):
    """By row: the update, each reading's error and marginal variance before it, and the state after it."""

    gain: np.ndarray
    whitening: np.ndarray
    error: np.ndarray
    variance: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray


class Branching(NamedTuple):
    """By row of forecasts: the index of the state in `origins` that a start takes, and whether it is a side step.

    A side step leaves the state unchanged.
    """

    origins: Any
    origin_index: np.ndarray
    is_side: np.ndarray


class _Weights(NamedTuple):
    """A model's matrices, on the filter's whole state. `effects` adds the disturbances and offsets to the outputs."""

    hidden: np.ndarray
    feedback: np.ndarray
    output: np.ndarray
    readout: np.ndarray
    effects: np.ndarray
    response_at_center: np.ndarray


class _Steps(NamedTuple):
    """By row, the terms that do not depend on the state. A start or a reset is a full relaxation to the initial state.

    Attributes:
        diagonal, cross: The transition's factors on each state, and on the other state of its section.
        is_continued: 0 where the plant is initialised, and otherwise 1.
        reading: Less the intercept.
    """

    diagonal: np.ndarray
    cross: np.ndarray
    target: np.ndarray
    is_continued: np.ndarray
    hidden_bias: np.ndarray
    feedthrough: np.ndarray
    reading: np.ndarray
    jump: np.ndarray
    is_side: np.ndarray


def run_filter(model: StateSpaceModel, rows: Rows) -> tuple[Gains, np.ndarray, np.ndarray]:
    """Return the gains, the standardised innovations, and the mean state after each row."""

    def filter_half(half: slice) -> list[np.ndarray]:
        chunks = iterate_filter(model, rows.select_rows(half))
        return _concatenate_chunks((part.gain, part.whitening, part.error, part.mean) for part in chunks)

    gain, whitening, errors, means = _map_halves(filter_half, rows)
    return Gains(gain, whitening), np.einsum("rij,rj->ri", whitening, errors), means


def iterate_filter(model: StateSpaceModel, rows: Rows, branching: Branching | None = None) -> Iterator[FilterOutputs]:
    """Yield the outputs of each chunk of `rows`."""
    size = model.order + model.noise.log_sd.size
    constants = _build_weights(model), np.exp(2 * model.noise.log_white_sd)

    def build_columns(batch: slice) -> Any:
        steps = _build_steps(model, rows, branching, batch)
        added = _build_added_covariance(model, steps)
        if branching:
            is_start = rows.is_start[batch]
            added[is_start] = branching.origins.covariance[branching.origin_index[batch][is_start]]
        return steps, added, rows.seen[batch]

    start = GaussianState(np.zeros(size), np.zeros((size, size)))
    for outputs in _run_chunks(_filter_chunk, constants, start, build_columns, len(rows.seen)):
        yield FilterOutputs(*outputs)


def compute_errors(
    model: StateSpaceModel, rows: Rows, gain: np.ndarray, branching: Branching | None = None
) -> list[np.ndarray]:
    """Return the prediction errors under a fixed Kalman `gain`, and the mean state after each row."""

    def build_columns(batch: slice) -> Any:
        return _build_steps(model, rows, branching, batch), gain[batch]

    return _concatenate_chunks(
        _run_chunks(_simulate_chunk, _build_weights(model), np.zeros(gain.shape[1]), build_columns, len(gain))
    )


def compute_scores(model: StateSpaceModel, rows: Rows, gains: Gains) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardised innovations under fixed `gains`, and the mean state before each row."""
    errors, means = _map_halves(lambda half: compute_errors(model, rows.select_rows(half), gains.gain[half]), rows)
    return np.einsum("rij,rj->ri", gains.whitening, errors), np.roll(means, 1, 0)


def simulate_sections(
    log_frequency: np.ndarray, log_damping: np.ndarray, rows: Rows, rate: np.ndarray, impulse: np.ndarray
) -> np.ndarray:
    """Return the positions of independent sections by row, driven component, input and section, as in `Plant`."""
    durations, index = np.unique(rows.elapsed, return_inverse=True)
    transition = compute_transition(log_frequency, log_damping, durations[:, None], np)
    frequency, damping = np.exp(log_frequency), np.exp(log_damping)
    directions = np.repeat(np.eye(2), len(frequency), 1)[:, None]
    jumps = np.stack([np.append(0 * frequency, frequency), np.append(-frequency, 2 * damping * frequency)])[:, None]
    is_start = rows.is_start | rows.is_reset
    start = np.zeros((2, rate.shape[1], 2 * len(frequency)))

    def build_columns(batch: slice) -> Any:
        return is_start[batch], tuple(part[index[batch]] for part in transition), rate[batch], impulse[batch]

    return _concatenate_chunks(
        _run_chunks(_simulate_sections_chunk, (directions, jumps), start, build_columns, len(rate))
    )[0]


def _build_weights(model: StateSpaceModel) -> _Weights:
    plant, scales, order = model.plant, model.scales, model.order
    variable_count = len(plant.intercept)
    embedding = np.eye(order, order + model.noise.log_sd.size)
    return _Weights(
        plant.hidden_weight[:, :order] / scales.state_scale @ embedding,
        embedding.T * scales.state_scale @ plant.feedback_weight,
        plant.output_weight @ embedding,
        plant.readout_weight,
        np.hstack([0 * plant.output_weight, np.tile(np.eye(variable_count), GAIN), 0 * np.eye(variable_count)]),
        plant.compute_center_response(scales),
    )


def _build_steps(model: StateSpaceModel, rows: Rows, branching: Branching | None, batch: slice) -> _Steps:
    plant, scales, order, rows = model.plant, model.scales, model.order, rows.select_rows(batch)
    durations, index = np.unique(rows.elapsed, return_inverse=True)
    first, cross, second = compute_transition(plant.log_frequency, plant.log_damping, durations[:, None], np)
    decay = model.noise.compute_decay(durations[:, None], np)
    # The two further entries are those of a reset, which keeps the subject effects, and of a start.
    is_kept, is_initial = model.find_subject_effects(), rows.is_start | rows.is_reset
    index = np.where(is_initial, len(durations) + rows.is_start, index)
    diagonal = np.vstack([np.hstack([first, second, decay]), is_kept, 0 * is_kept])
    cross = np.vstack([np.hstack([cross, -cross, 0 * decay]), 0 * is_kept, 0 * is_kept])
    embedding = np.eye(order, len(is_kept))
    rate = scales.standardize_rates(np.where(is_initial[:, None], scales.initial_rate, rows.rate))
    target = np.dot(rate, plant.input_weight.T @ embedding)
    target[is_initial] += plant.initial_state @ embedding
    if branching:
        target[rows.is_start] = branching.origins.mean[branching.origin_index[batch][rows.is_start]]
    features = scales.build_features(rows.rate, rows.covariates, np)
    position, velocity = np.split(plant.input_weight / scales.input_scale, 2)
    jump = np.tile(np.exp(plant.log_frequency), 2) * np.hstack(
        [-velocity.T, position.T + 2 * np.exp(plant.log_damping) * velocity.T]
    )
    return _Steps(
        diagonal.take(index, 0),
        cross.take(index, 0),
        target,
        1.0 - is_initial,
        np.dot(features, plant.hidden_weight[:, order:].T) + plant.hidden_bias,
        np.dot(features, plant.feedthrough.T),
        rows.reading - plant.intercept,
        np.dot(rows.impulse, jump @ embedding),
        branching.is_side[batch] if branching else np.zeros(len(target), bool),
    )


def _build_added_covariance(model: StateSpaceModel, steps: _Steps) -> np.ndarray:
    """Return the process noise of `StateSpaceModel.apply_flow` by row, or the covariance of an initial state."""
    noise = model.noise
    order = model.order
    half = model.order // 2
    count, size = steps.diagonal.shape
    variance = np.exp(2 * noise.log_process_sd) * model.scales.state_scale[:half] ** 2
    diagonal = np.append(np.tile(variance, 2), np.exp(2 * noise.log_sd)) * (1 - steps.diagonal**2 - steps.cross**2)
    diagonal[steps.is_continued == 0, :order] = np.exp(2 * noise.log_initial_sd) * model.scales.state_scale**2
    added, position = np.zeros((count, size, size)), np.arange(half)
    added.reshape(count, -1)[:, :: size + 1] = diagonal
    added[:, position, half + position] = added[:, half + position, position] = (
        variance * steps.cross[:, :half] * (steps.diagonal[:, :half] - steps.diagonal[:, half:order])
    )
    return added


def _run_chunks(
    kernel: Callable[..., Any], constants: Any, carry: Any, build_columns: Callable[[slice], Any], row_count: int
) -> Iterator[Any]:
    """Yield the outputs of `kernel` for each chunk. A batch is dispatched whole, so its chunks run without pauses."""
    for first in range(0, row_count, BATCH_LENGTH):
        leaves, structure = jax.tree.flatten(build_columns(slice(first, first + BATCH_LENGTH)))
        results = []
        for start in range(0, len(leaves[0]), CHUNK_LENGTH):
            chunk = jax.tree.unflatten(structure, [leaf[start : start + CHUNK_LENGTH] for leaf in leaves])
            with contextlib.nullcontext() if first + start else _COMPILATION_LOCK:
                carry, outputs = _compile_kernel(kernel)(constants, carry, chunk)
            results.append(outputs)
        yield from results


def _map_halves(function: Callable[[slice], list[np.ndarray]], rows: Rows) -> list[np.ndarray]:
    halves = rows.split_halves(len(rows.seen), CHUNK_LENGTH)
    return _concatenate_chunks(map_in_threads(function, halves)) if len(halves) > 1 else function(halves[0])


def _concatenate_chunks(chunks: Iterable[Any]) -> list[np.ndarray]:
    return [np.concatenate([np.asarray(part) for part in parts]) for parts in zip(*chunks, strict=True)]


@cache
def _compile_kernel(kernel: Callable[..., Any]) -> Any:
    options = get_cpu_compiler_options()
    if options:  # On matrices this small, a library's kernels and threads take twice as long as XLA's own loops.
        options = options | {"xla_cpu_experimental_ynn_fusion_type": "", "xla_cpu_multi_thread_eigen": False}
    return jax.jit(kernel, compiler_options=options)


def _multiply_vector(matrix: Any, vector: jax.Array) -> jax.Array:
    """XLA fuses a sum with the operations around it, which for a small matrix is faster than a separate product."""
    return (matrix * vector).sum(1)


def _swap_section_states(weights: _Weights, values: Any, xp: ModuleType = jnp) -> Any:
    """Exchange each section's position and velocity along the first axis."""
    half = (len(values) - (GAIN + 1) * len(weights.output)) // 2
    return xp.concatenate([values[half : 2 * half], values[:half], values[2 * half :]])


def _advance_mean(weights: _Weights, mean: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
    """Return the state before the reading, and the network's activations during the flow."""
    units = jnp.tanh(_multiply_vector(weights.hidden, mean) + step.hidden_bias)
    target = step.target + step.is_continued * _multiply_vector(weights.feedback, units)
    distance = mean - target
    return target + step.diagonal * distance + step.cross * _swap_section_states(weights, distance), units


def _compute_error(weights: _Weights, mean: jax.Array, step: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the prediction error, the response that a subject's gain multiplies, and the network's activations."""
    units = jnp.tanh(_multiply_vector(weights.hidden, mean) + step.hidden_bias)
    response = _multiply_vector(weights.output, mean) + _multiply_vector(weights.readout, units) + step.feedthrough
    from_zero = response + weights.response_at_center
    output = response + mean[-len(response) :] * from_zero + _multiply_vector(weights.effects, mean)
    return step.reading - output, from_zero, units


def _filter_chunk(constants: Any, latent: GaussianState, columns: Any) -> Any:
    weights, white_variances = constants
    size = len(latent.mean)
    identity, variable_count = np.eye(size), len(white_variances)
    swap = _swap_section_states(weights, identity, np)

    def process_row(latent: GaussianState, row: Any) -> Any:
        step, added, seen = row
        mean, units = _advance_mean(weights, latent.mean, step)
        flow = step.diagonal[:, None] * identity + step.cross[:, None] * swap
        if units.size:
            flow += (identity - flow) @ (step.is_continued * weights.feedback * (1 - units**2) @ weights.hidden)
        covariance = flow @ latent.covariance @ flow.T
        covariance = (covariance + covariance.T) / 2 + added
        error, from_zero, units = _compute_error(weights, mean, step)
        slopes = weights.output + ((weights.readout * (1 - units**2))[:, None] * weights.hidden.T).sum(2)
        loading = (1 + mean[-variable_count:, None]) * slopes + weights.effects
        loading += from_zero[:, None] * identity[-variable_count:]
        variance = (loading @ covariance * loading).sum(1) + white_variances
        gain, whitening, covariance = condition_covariance(covariance, loading, white_variances, seen)
        mean += _multiply_vector(gain, error) + step.jump
        latent = select_tree(step.is_side, latent, GaussianState(mean, covariance))
        return latent, (gain, whitening, error, variance, *latent)

    return jax.lax.scan(process_row, latent, columns)


def _simulate_chunk(weights: _Weights, mean: jax.Array, columns: Any) -> Any:
    def process_row(mean: jax.Array, row: Any) -> Any:
        step, gain = row
        prior = _advance_mean(weights, mean, step)[0]
        error = _compute_error(weights, prior, step)[0]
        mean = jnp.where(step.is_side, mean, prior + _multiply_vector(gain, error) + step.jump)
        return mean, (error, mean)

    return jax.lax.scan(process_row, mean, columns)


def _simulate_sections_chunk(constants: Any, state: jax.Array, columns: Any) -> Any:
    directions, jumps = constants

    def process_row(state: jax.Array, row: Any) -> Any:
        is_start, transition, rate, impulse = row
        target = directions * rate[:, None]
        state = jnp.where(is_start, 0, target + apply_transition(transition, state - target))
        return state + jumps * impulse[:, None], (state[..., : state.shape[-1] // 2],)

    return jax.lax.scan(process_row, state, columns)
