"""Balls of equal mass that collide elastically. Each ball is a series, and each collision is an intervention."""

import math

import numpy as np

from jumpflow.simulators.dataset import SimulatedDataset
from jumpflow.simulators.fixed_step import (
    BRANCH_STEPS,
    HISTORY_STEPS,
    STEP_COUNT,
    STEP_SIZE,
    TEST_SERIES_COUNT,
    Trajectories,
    build_dataset,
)

GRID_SIZE, SPACING, RADIUS = 20, 0.5, 0.18  # 400 balls in a square of side 10.
BURN_IN_STEPS = 15  # Unrecorded steps, in which the balls leave their initial grid.


def apply_collision(position: np.ndarray, velocity: np.ndarray, other_state: np.ndarray) -> np.ndarray:
    """Return the velocity after a collision with the ball whose position and velocity are `other_state`, if not NaN."""
    normal = other_state[:, :2] - position
    projection = ((other_state[:, 2:] - velocity) * normal).sum(1, keepdims=True) / (normal**2).sum(1, keepdims=True)
    return velocity + np.nan_to_num(projection * normal)


def _sample_velocities(count: int, rng: np.random.Generator) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi, count)
    return rng.uniform(0.5, 1.5, (count, 1)) * np.stack([np.cos(angle), np.sin(angle)], 1)


def _simulate_box(rng: np.random.Generator) -> Trajectories:
    grid = SPACING * (np.indices((GRID_SIZE, GRID_SIZE)).reshape(2, -1).T - (GRID_SIZE - 1) / 2)
    position = grid + rng.uniform(-1, 1, grid.shape) * (SPACING / 2 - RADIUS)
    velocity, steps = _sample_velocities(len(grid), rng), []
    for _ in range(BURN_IN_STEPS + STEP_COUNT):
        dx, dy, dvx, dvy = (component - component[:, None] for component in (*position.T, *velocity.T))
        is_approaching, squared_distance = dx * dvx + dy * dvy < 0, dx**2 + dy**2
        squared_distance = np.where(is_approaching & (squared_distance < (2 * RADIUS) ** 2), squared_distance, np.inf)
        # Only mutual nearest neighbours collide. Any other contact is resolved in a later step.
        nearest = squared_distance.argmin(1)
        collides = np.isfinite(squared_distance.min(1)) & (nearest[nearest] == np.arange(len(grid)))
        other_state = np.where(collides[:, None], np.hstack([position, velocity])[nearest], np.nan)
        steps.append((position, other_state))
        velocity = apply_collision(position, velocity, other_state)
        position = position + STEP_SIZE * velocity
    return Trajectories(*(np.stack(arrays, 1) for arrays in zip(*steps[BURN_IN_STEPS:], strict=True)))


def _sample_trajectories(count: int, rng: np.random.Generator) -> Trajectories:
    boxes = [_simulate_box(rng) for _ in range(math.ceil(count / GRID_SIZE**2))]
    indices = rng.permutation(len(boxes) * GRID_SIZE**2)[:count]
    return Trajectories(*(np.concatenate(arrays)[indices] for arrays in zip(*boxes, strict=True)))


def simulate_dataset(seed: int = 0, series: int = 1100) -> SimulatedDataset:
    """Simulate `series` training series, test series in another box, and branches `with` and `without` a collision."""
    rng, count = np.random.default_rng(seed), TEST_SERIES_COUNT
    train, test = _sample_trajectories(series, rng), _sample_trajectories(count, rng)
    history, past_collisions = test.position[:, :HISTORY_STEPS], test.intervention[:, : HISTORY_STEPS - 1]
    position, velocity = history[:, -1], (history[:, -1] - history[:, -2]) / STEP_SIZE
    other_velocity, normal = _sample_velocities(count, rng), _sample_velocities(count, rng)
    normal *= 2 * RADIUS / np.linalg.norm(normal, axis=1, keepdims=True)
    normal *= -np.sign(((other_velocity - velocity) * normal).sum(1, keepdims=True))  # So that the balls approach.
    plans = {"with": np.hstack([position + normal, other_velocity]), "without": np.full((count, 4), np.nan)}
    elapsed, branches = STEP_SIZE * np.arange(1, BRANCH_STEPS + 1)[:, None], {}
    for plan, other_state in plans.items():
        future = position[:, None] + elapsed * apply_collision(position, velocity, other_state)[:, None]
        collisions = [past_collisions, other_state[:, None], np.full((count, BRANCH_STEPS, 4), np.nan)]
        branches[plan] = Trajectories(np.concatenate([history, future], 1), np.concatenate(collisions, 1))
    return build_dataset(train, test, branches, ["other x", "other y", "other vx", "other vy"])
