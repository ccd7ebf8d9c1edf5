"""The minibatch loop: all members at once, with early stopping that keeps the best weights."""

__lazy_modules__ = ["optax"]

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jumpflow.core import devices
from jumpflow.core.devices import MEMBER_DATA_SPEC, MEMBER_SPEC, REPLICATED_SPEC
from jumpflow.core.engine import AbstractModel
from jumpflow.core.parameters import apply_transforms, cast_floats
from jumpflow.errors import TrainingError
from jumpflow.progress import ProgressCallback, ProgressEvent, ignore_progress
from jumpflow.training.checkpoint import Checkpoint
from jumpflow.training.distributed import fetch_to_host, put_on_mesh
from jumpflow.training.objectives import LossAccumulator
from jumpflow.training.parameter_groups import BASE_GROUP, CONSTANT_GROUP, VECTOR_GROUP, ParameterGroups
from jumpflow.training.schedule import TrainingHistory, TrainingSchedule
from jumpflow.training.soap import scale_by_soap

type Objective = Callable[[AbstractModel, Any], LossAccumulator]

MIN_NETWORK_GAIN_NATS = 20  # The minimum validation log-likelihood gain over the base model, on all the readings.
MAX_LONG_HISTORY_EXCESS_LOSS = 0.1  # Over a member's base model. It corresponds to about 10% more error.


class _TrainState(NamedTuple):
    weights: list[Any]
    average: list[Any]  # A moving average of the weights, which is what is validated and kept.
    optimizer_state: Any


def train_ensemble(
    ensemble: AbstractModel,
    objective: Objective,
    batches: Iterator[Any],
    validation: list[Any],
    schedule: TrainingSchedule,
    progress: ProgressCallback = ignore_progress,
    checkpoint: Checkpoint | None = None,
    long_validation: Any = None,
) -> tuple[AbstractModel, TrainingHistory]:
    """Return the best weights and the history. Batches have leading axes for members and series.

    `batches` start at the step of the `checkpoint`. In a job, each process supplies its shard of every batch.
    `long_validation` is a batch with longer histories than training has. A member whose loss on it shows divergence
    gets the best weights of the base stage instead.
    """
    groups, checkpoint = ParameterGroups.from_ensemble(ensemble), checkpoint or Checkpoint()
    weights = groups.pack_weights(ensemble)
    member_count, batch_size = jax.tree.leaves(validation[0])[0].shape[:2]
    mesh = devices.build_mesh(member_count, batch_size, all_processes=True)
    update, evaluate = _compile_steps(groups, objective, mesh)
    optimizer_state = _build_optimizer().init([group[0] for group in weights[BASE_GROUP:]])
    optimizer_state = jax.tree.map(lambda leaf: np.repeat(leaf[None], member_count, 0), optimizer_state)
    state = _TrainState(weights, weights, optimizer_state)
    state, best_weights, base_weights = checkpoint.restore_state((state, weights, weights))
    history = TrainingHistory(
        base_steps=schedule.base_steps, min_improvement=min(MIN_NETWORK_GAIN_NATS / schedule.reading_count, 1)
    )
    history = replace(history, **checkpoint.metadata.get("history", {}))
    schedule = replace(schedule, **checkpoint.metadata.get("schedule", {}))
    if checkpoint.step:
        progress(ProgressEvent(f"Resuming from the checkpoint at step {checkpoint.step:,} of {schedule.steps:,}."))
    progress(ProgressEvent("Compiling", checkpoint.step, schedule.steps))
    state = put_on_mesh(state, mesh, MEMBER_SPEC)
    validation = put_on_mesh(validation, mesh, MEMBER_DATA_SPEC)
    losses = []
    for step, batch in enumerate(batches, checkpoint.step + 1):
        state, loss = update(
            state, put_on_mesh(batch, mesh, MEMBER_DATA_SPEC), schedule.compute_hyperparameters(step - 1)
        )
        losses.append(loss)
        if len(losses) > 2:
            losses[-3].block_until_ready()  # This bounds the number of batches queued on the devices.
        if step % schedule.validation_interval and step not in (schedule.steps, schedule.base_steps):
            continue
        history.record_check(step, *fetch_to_host((losses, [evaluate(state.average, batch) for batch in validation])))
        losses = []
        if history.best_index == len(history.steps) - 1:
            best_weights = fetch_to_host(state.average)
            base_weights = best_weights if step <= schedule.base_steps else base_weights
        progress(ProgressEvent(f"Validation loss {history.validation[-1]:.3f}", step, schedule.steps))
        if step == schedule.base_steps:
            schedule = schedule.adapt_to_base_loss(history.validation[-1])
        is_stalled = schedule.has_converged(history)
        if is_stalled and step < schedule.base_steps:
            schedule, is_stalled = schedule.shorten_base_stage(step), False
            history.base_steps = schedule.base_steps
        if step == schedule.steps and schedule.extension_steps and history.is_improving:
            schedule, is_stalled = schedule.build_extension_schedule(), False
        is_exhausted = not schedule.retry_steps and (is_stalled or history.is_retry_diverging(schedule.first_step))
        if step == schedule.steps or is_exhausted:
            break
        if is_stalled:
            schedule = schedule.build_retry_schedule(step, history.validation[history.best_index])
            state = put_on_mesh(
                _TrainState(best_weights, best_weights, fetch_to_host(state.optimizer_state)), mesh, MEMBER_SPEC
            )
        if checkpoint.is_due:
            metadata = {"history": vars(history), "schedule": vars(schedule)}
            checkpoint.write_state(step, (fetch_to_host(state), best_weights, base_weights), metadata)
    if not np.isfinite(history.validation[history.best_index]):
        raise TrainingError("The validation loss was never finite. Look for extreme values in the tables.")
    if history.skipped:
        progress(ProgressEvent(f"Skipped {history.skipped} of {history.steps[-1]} steps whose loss was not finite."))
    if long_validation is not None and 0 < schedule.base_steps < history.steps[history.best_index]:
        best_weights, history.diverged_members = _replace_diverged_members(
            groups, objective, best_weights, base_weights, long_validation
        )
    if count := len(history.diverged_members):
        message = f"{count} of {member_count} members diverged on long histories, and their networks were dropped."
        progress(ProgressEvent(message))
    return groups.unpack_weights(best_weights), history


def _replace_diverged_members(
    groups: ParameterGroups, objective: Objective, weights: list[Any], base_weights: list[Any], batch: Any
) -> tuple[list[Any], list[int]]:
    """Return `weights` with `base_weights` for the members that are clearly worse on `batch`, and their indices.

    A base model is stable and held out the same fold as its member, so the folds remain valid for calibration.
    """
    member_count, batch_size = jax.tree.leaves(batch)[0].shape[:2]
    mesh = devices.build_mesh(member_count, batch_size, all_processes=True)
    evaluate = _compile_steps(groups, objective, mesh)[1]
    batch = put_on_mesh(batch, mesh, MEMBER_DATA_SPEC)

    def compute_member_losses(candidate: list[Any]) -> np.ndarray:
        totals = fetch_to_host(evaluate(put_on_mesh(candidate, mesh, MEMBER_SPEC), batch))
        by_member = (jax.tree.map(itemgetter(member), totals) for member in range(member_count))
        losses = np.array([total.compute_loss(is_training=False, xp=np) for total in by_member])
        return np.where(np.isfinite(losses), losses, np.inf)

    is_diverged = compute_member_losses(weights) > compute_member_losses(base_weights) + MAX_LONG_HISTORY_EXCESS_LOSS
    selected = [np.where(is_diverged, base.T, best.T).T for base, best in zip(base_weights, weights, strict=True)]
    return selected, np.flatnonzero(is_diverged).tolist()


def _build_optimizer() -> Any:
    return optax.chain(optax.clip_by_global_norm(3.0), scale_by_soap())


@lru_cache(maxsize=16)
def _compile_steps(groups: ParameterGroups, objective: Objective, mesh: Mesh) -> tuple[Any, Any]:
    def accumulate_loss(weights: list[Any], batch: Any) -> LossAccumulator:
        return cast_floats(jax.tree.map(lambda total: 1.0 * total, objective(groups.unpack_weights(weights), batch)))

    def update_member(state: _TrainState, batch: Any, hyperparameters: Any) -> tuple[_TrainState, Any]:
        count, base_rate, network_rate, weight_decay, averaging_rate, reading_count = hyperparameters
        constants, trainable = state.weights[CONSTANT_GROUP], state.weights[BASE_GROUP:]

        def compute_penalty(trainable: list[Any]) -> Any:
            return apply_transforms(groups.unpack_weights([constants, *trainable])).compute_prior_penalty(reading_count)

        totals, pull_back = jax.vjp(lambda trainable: accumulate_loss([constants, *trainable], batch), trainable)
        loss, cotangent = jax.value_and_grad(LossAccumulator.compute_loss)(devices.sum_across_devices(totals), True)
        gradients = devices.sum_across_devices(pull_back(cotangent)[0])
        gradients = jax.tree.map(jnp.add, gradients, jax.grad(compute_penalty)(trainable))
        # Networks that are not being trained yet must not count towards the clipped norm.
        gradients[1:] = [gradient * (network_rate > 0) for gradient in gradients[1:]]
        is_finite = jnp.isfinite(loss + optax.tree.norm(gradients))
        gradients = [jnp.where(is_finite, gradient, 0) for gradient in gradients]
        directions, optimizer_state = _build_optimizer().update(gradients, state.optimizer_state, count=count)
        weights = [constants]
        for group, (old, direction) in enumerate(zip(trainable, directions, strict=True), BASE_GROUP):
            direction = direction + weight_decay * old if group > VECTOR_GROUP else direction
            weights.append(old - is_finite * ((base_rate if group == BASE_GROUP else network_rate) * direction))
        average = [old + averaging_rate * (new - old) for old, new in zip(state.average, weights, strict=True)]
        return _TrainState(weights, average, optimizer_state), jnp.where(is_finite, loss, jnp.nan)

    def evaluate_member(weights: list[Any], batch: Any) -> LossAccumulator:
        return devices.sum_across_devices(accumulate_loss(weights, batch))

    def update_members(state: _TrainState, batch: Any, hyperparameters: Any) -> tuple[_TrainState, Any]:
        batch_size = jax.tree.leaves(batch)[0].shape[1]
        return devices.map_members(partial(update_member, hyperparameters=hyperparameters), batch_size)(state, batch)

    in_specs = (MEMBER_SPEC, MEMBER_DATA_SPEC)
    return (
        devices.compile_sharded(update_members, mesh, (*in_specs, REPLICATED_SPEC), MEMBER_SPEC, donate=(0,)),
        devices.compile_sharded(jax.vmap(evaluate_member), mesh, in_specs, MEMBER_SPEC),
    )
