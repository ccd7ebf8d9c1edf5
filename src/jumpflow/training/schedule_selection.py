"""Choosing a neural forecaster's training schedule from the size of its data and the cost of a step."""

from dataclasses import replace

import numpy as np

from jumpflow.models.registry import Recipe
from jumpflow.models.spec import Spec
from jumpflow.training.config import FitConfig
from jumpflow.training.schedule import TrainingSchedule
from jumpflow.training.windows import BatchShape

WORK_BUDGET = 95e6  # In the microseconds that `_estimate_step_cost` returns.
CONTINUED_RATE_FACTOR = 0.3
CONVERGENCE_INTERVAL, CONVERGENCE_CHECKS = 40, 4
CONVERGENCE_TOLERANCE = 0.003  # In validation loss. It corresponds to about 0.3% of the error.
# Gradients from at least this many readings, and windows in a batch, are precise enough for a higher learning rate.
MIN_HIGH_RATE_READINGS, MIN_HIGH_RATE_BATCH_SIZE, HIGH_RATE_FACTOR = 10_000, 32, 2
LARGE_READING_COUNT = 50_000
MAX_LARGE_DATA_BASE_STEPS = 160
LARGE_DATA_FILTER_DECAY = 0.1


def choose_schedule(
    recipe: Recipe, spec: Spec, shape: BatchShape, config: FitConfig, has_base: bool, has_several_parts: bool
) -> TrainingSchedule:
    """Allow at most as many steps as fit in `WORK_BUDGET`. A wall-clock limit would make fits irreproducible.

    Args:
        has_base: Whether the model has parameters that are trained alone in a first stage.
        has_several_parts: Whether streamed data have several parts. All must be visited, so the steps are fixed.
    """
    step_cost = _estimate_step_cost(spec, shape, config.member_count or recipe.members) * recipe.cost
    data_factor = min(1, (spec.readings / 2000) ** 0.5)
    affordable_steps = config.effort * np.clip(WORK_BUDGET / step_cost, 400, 4000) * data_factor
    steps = config.steps or int(affordable_steps) // 40 * 40 + 80
    interval = max(steps // 40, 1)
    # Small data gain the most from a well fitted base, and large data from the networks.
    base_steps = has_base * (steps // interval // (3 if spec.readings < LARGE_READING_COUNT else 8)) * interval
    schedule = TrainingSchedule(
        steps,
        interval,
        base_steps,
        recipe.rate,
        weight_decay=min(300 / spec.readings, 1),
        reading_count=spec.readings,
        retry_steps=5 * interval,
    )
    if not (config.steps or has_several_parts):
        spare_steps = np.clip(1.2 * config.effort * WORK_BUDGET / step_cost - steps, 0, steps)
        extension = int(spare_steps) // interval * interval
        schedule = replace(
            schedule,
            extension_steps=extension if extension > steps / 2 else 0,
            noise_decay=0.3 if config.objective == "rollout" else 0.0,
        )
        schedule = _enable_convergence_checks(schedule, spec, shape) if has_base else schedule
    if config.initial_ensemble is None:
        return schedule
    return replace(
        schedule,
        extension_steps=0,
        learning_rate=CONTINUED_RATE_FACTOR * schedule.learning_rate,
        base_learning_rate=CONTINUED_RATE_FACTOR * schedule.base_learning_rate,
    )


def _estimate_step_cost(spec: Spec, shape: BatchShape, member_count: int) -> float:
    """Return `imode`'s microseconds on two cores, regressed on measured steps: a cost per iteration and one per row."""
    row_count = member_count * shape.size * (shape.length + shape.fork_count * shape.future_length)
    has_impulses = any(kind.impulse for kind in spec.interventions)
    row_cost = 0.15 + 0.17 * len(spec.variables) + 0.11 * len(spec.interventions) + 0.02 * spec.covariates
    return 28 * (shape.length + shape.future_length) + row_count * (row_cost + 0.45 * has_impulses)


def _enable_convergence_checks(schedule: TrainingSchedule, spec: Spec, shape: BatchShape) -> TrainingSchedule:
    """Return a schedule whose stages end when they converge.

    It suits a model with a base. Networks that start from nothing can stay on a plateau for long before they improve.
    At the lower learning rate, so can a concentration's mixture, which then keeps its schedule.
    """
    if spec.readings >= MIN_HIGH_RATE_READINGS and shape.size >= MIN_HIGH_RATE_BATCH_SIZE:
        schedule = replace(schedule, learning_rate=HIGH_RATE_FACTOR * schedule.learning_rate)
    elif any(variable.log_scale for variable in spec.variables):
        return schedule
    if spec.readings >= LARGE_READING_COUNT:
        schedule = replace(
            schedule,
            base_steps=min(schedule.base_steps, MAX_LARGE_DATA_BASE_STEPS),
            weight_decay=schedule.weight_decay if shape.fork_count else LARGE_DATA_FILTER_DECAY,
        )
    interval = min(schedule.validation_interval, CONVERGENCE_INTERVAL)
    stalled_steps = min(
        schedule.max_stalled_checks * schedule.validation_interval, CONVERGENCE_CHECKS * CONVERGENCE_INTERVAL
    )
    return replace(
        schedule,
        validation_interval=interval,
        max_stalled_checks=stalled_steps // interval,
        retry_steps=min(schedule.retry_steps, stalled_steps),
        tolerance=CONVERGENCE_TOLERANCE,
    )
