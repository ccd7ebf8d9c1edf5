"""The compiled programs that advance every member of an ensemble through one chunk of events.

States are flattened, with axes member and batch. A program stops after the last block of rows that holds an event, so
one shape serves short and long sequences alike. The outputs of the skipped rows are 0.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding

from jumpflow.core import devices, engine
from jumpflow.core.devices import DATA_SPEC, MEMBER_DATA_SPEC, MEMBER_SPEC, REPLICATED_SPEC
from jumpflow.core.engine import AbstractModel
from jumpflow.core.events import EngineState, Event, Prediction, select_tree
from jumpflow.prediction.result_cache import get_or_compute

BLOCK_LENGTH = 8  # It divides every chunk length.


def advance_history_chunk(
    ensemble: AbstractModel, state: Any, events: Event, is_real: np.ndarray, is_first: bool
) -> tuple[Any, tuple[Prediction, Any]]:
    """Return the last state, then each event's prediction and the state after it. If `is_first`, `state` is ignored."""
    return _call_program(_compile_history_chunk, ensemble, state, is_real, is_first, events)


def advance_branch_chunk(
    ensemble: AbstractModel,
    state: Any,
    events: Event,
    is_real: np.ndarray,
    noise: np.ndarray | None,
    effect_noise: np.ndarray,
    is_first: bool,
) -> tuple[Any, Prediction]:
    """Return the last state and the predictions. The third axis of both, and of `state`, is the sample."""
    return _call_program(_compile_branch_chunk, ensemble, state, is_real, is_first, events, noise, effect_noise)


def compute_state_size(ensemble: AbstractModel, events: Event) -> int:
    """Return the length of a flattened state. `events` supplies only the shapes."""

    def evaluate_size() -> int:
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), (ensemble, events))
        with devices.use_precision(events.elapsed.dtype.name):
            state = jax.eval_shape(engine.initialize_state, *shapes)
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(state))

    return get_or_compute(ensemble, "state size", evaluate_size)


def unflatten_states(model: AbstractModel, flat: jax.Array, events: Event) -> EngineState:
    """Return a batch of flattened states as trees. `events` supplies only the shapes."""
    template = jax.tree.map(lambda leaf: leaf[0], engine.initialize_state(model, events))
    return jax.vmap(ravel_pytree(template)[1])(flat)


def _call_program(
    compile_program: Callable[[Mesh], Any],
    ensemble: AbstractModel,
    state: Any,
    is_real: np.ndarray,
    is_first: bool,
    *inputs: Any,
) -> Any:
    """The weights are copied to the devices once. The first state is sharded like the rest, or JAX compiles twice."""
    mesh = devices.build_mesh(*state.shape[:2])
    block_count = np.int32(math.ceil(is_real.any(0).sum() / BLOCK_LENGTH))
    with devices.use_precision(state.dtype.name):
        weights = get_or_compute(
            ensemble,
            ("weights", mesh.device_ids, state.dtype.name),
            lambda: jax.device_put(ensemble, NamedSharding(mesh, MEMBER_SPEC)),
        )
        if isinstance(state, np.ndarray):
            state = jax.device_put(state, NamedSharding(mesh, MEMBER_DATA_SPEC))
        return compile_program(mesh)(weights, state, block_count, is_first, *inputs)


def _flatten_state(state: EngineState) -> jax.Array:
    return ravel_pytree(state)[0]


def _run_blocks(
    model: AbstractModel,
    state: EngineState,
    events: Event,
    block_count: jax.Array,
    record: Callable[[EngineState], Any] = lambda state: None,
) -> tuple[EngineState, Any]:
    """As `engine.run_events`, on the first `block_count` blocks of a batch of events."""

    @jax.jit(inline=True)  # `eval_shape` and the loop then share one trace.
    def run_block(model: AbstractModel, state: EngineState, events: Event, start: jax.Array) -> Any:
        block = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, BLOCK_LENGTH, 1), events)
        state, *outputs = engine.run_events(model, state, block, record)
        return state, outputs

    def advance_block(index: jax.Array, carry: Any) -> Any:
        state, outputs = run_block(model, carry[0], events, start := index * BLOCK_LENGTH)
        return state, jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 1), carry[1], outputs
        )

    shapes = jax.eval_shape(run_block, model, state, events, block_count)[1]
    outputs = jax.tree.map(lambda leaf: jnp.zeros(events.elapsed.shape + leaf.shape[2:], leaf.dtype), shapes)
    return jax.lax.fori_loop(np.int32(0), block_count, advance_block, (state, outputs))


@lru_cache(maxsize=16)
def _compile_history_chunk(mesh: Mesh) -> Any:
    def run_member(model: AbstractModel, flat: jax.Array, block_count: Any, is_first: Any, events: Event) -> Any:
        state = select_tree(is_first, engine.initialize_state(model, events), unflatten_states(model, flat, events))
        state, outputs = _run_blocks(model, state, events, block_count, _flatten_state)
        return jax.vmap(_flatten_state)(state), tuple(outputs)

    in_specs = (MEMBER_SPEC, MEMBER_DATA_SPEC, REPLICATED_SPEC, REPLICATED_SPEC, DATA_SPEC)
    return devices.compile_sharded(jax.vmap(run_member, (0, 0, None, None, None)), mesh, in_specs, MEMBER_DATA_SPEC)


@lru_cache(maxsize=16)
def _compile_branch_chunk(mesh: Mesh) -> Any:
    def run_member(
        model: AbstractModel, flat: Any, block_count: Any, is_first: Any, events: Event, noise: Any, effect_noise: Any
    ) -> Any:
        batch_size, sample_count, _ = flat.shape
        events = jax.tree.map(lambda leaf: jnp.repeat(leaf, sample_count, 0), events)
        flat, noise = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), (flat, noise))
        state, prepared = unflatten_states(model, flat, events), engine.prepare_model(model)

        def sample_effects(latent: Any, normal: jax.Array) -> Any:
            return prepared.sample_random_effects(latent, lambda shape: normal[: math.prod(shape)].reshape(shape))

        sampled = jax.vmap(sample_effects)(state.latent, jnp.tile(effect_noise, (batch_size, 1)))
        state = state._replace(latent=select_tree(is_first, sampled, state.latent))
        state, (predicted, _) = _run_blocks(model, state, events._replace(noise=noise), block_count)
        outputs = jax.vmap(_flatten_state)(state), predicted
        return jax.tree.map(lambda leaf: leaf.reshape(batch_size, sample_count, *leaf.shape[1:]), outputs)

    in_specs = (
        MEMBER_SPEC,
        MEMBER_DATA_SPEC,
        REPLICATED_SPEC,
        REPLICATED_SPEC,
        DATA_SPEC,
        MEMBER_DATA_SPEC,
        MEMBER_SPEC,
    )
    run_members = jax.vmap(run_member, (0, 0, None, None, None, 0, 0))
    return devices.compile_sharded(run_members, mesh, in_specs, MEMBER_DATA_SPEC)
