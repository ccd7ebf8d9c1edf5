"""Fitting an ensemble of classifiers on minibatches of whole series."""

from itertools import islice
from typing import Any

import numpy as np

from jumpflow.core.devices import use_precision
from jumpflow.data.splits import assign_stratified_folds, choose_fold_count
from jumpflow.data.timeline import Timeline
from jumpflow.models.registry import Recipe
from jumpflow.models.spec import Spec
from jumpflow.progress import ProgressCallback
from jumpflow.training.checkpoint import Checkpoint
from jumpflow.training.classification_batches import BATCH_SIZE, CrossEntropyLoss, choose_batch_size, iterate_batches
from jumpflow.training.config import FitConfig
from jumpflow.training.loop import train_ensemble
from jumpflow.training.schedule import TrainingHistory, TrainingSchedule


def fit_classifier_ensemble(
    recipe: Recipe,
    timeline: Timeline,
    label: np.ndarray,
    content_hash: int,
    spec: Spec,
    config: FitConfig,
    progress: ProgressCallback,
) -> tuple[Any, TrainingHistory, np.ndarray]:
    """Train on the series whose `label` is not -1. Return the members, the history and each member's held-out mask."""
    member_count = config.member_count or recipe.members
    rng = np.random.default_rng(config.seed)
    is_labelled = label >= 0
    series_count = int(is_labelled.sum())
    fold = assign_stratified_folds(label, choose_fold_count(series_count, member_count), rng)
    is_held_out = fold == np.arange(member_count)[:, None]
    is_held_out |= ~is_held_out.any(1, keepdims=True) & is_labelled  # There are fewer series than folds.
    is_trained_on = is_labelled & (~is_held_out | (is_held_out.sum(1, keepdims=True) == series_count))

    ensemble = recipe.build_ensemble(spec, member_count, config.seed)
    schedule = _choose_schedule(recipe, timeline, series_count, member_count, config.steps)
    batch_size = choose_batch_size(np.median(timeline.lengths))
    batch_count = int(np.clip(np.ceil(is_held_out.sum(1).max() / batch_size), 1, 16))
    validation = list(islice(iterate_batches(timeline, label, is_held_out, ensemble, rng, augment=False), batch_count))
    checkpoint = Checkpoint(config.checkpoint, (content_hash, label, spec, schedule, ensemble))
    batches = islice(
        iterate_batches(timeline, label, is_trained_on, ensemble, rng, augment=True), checkpoint.step, None
    )
    with use_precision(recipe.dtype):
        ensemble, history = train_ensemble(
            ensemble, CrossEntropyLoss(), batches, validation, schedule, progress, checkpoint
        )
    return ensemble, history, is_held_out


def _choose_schedule(
    recipe: Recipe, timeline: Timeline, series_count: int, member_count: int, requested_steps: int | None
) -> TrainingSchedule:
    step_cost = (timeline.lengths * choose_batch_size(timeline.lengths)).mean() * member_count * recipe.cost
    step_cost *= 1 + timeline.seen.shape[1] / 40
    useful_steps = np.clip(30 * series_count / BATCH_SIZE, 20 * series_count**0.5 + 300, 6000)
    steps = requested_steps or int(min(useful_steps, max(1.8e7 / step_cost, 300)))
    weight_decay = 0.5 if timeline.is_ragged else 0.1
    return TrainingSchedule(
        steps, max(steps // 30, 1), learning_rate=recipe.rate, weight_decay=weight_decay, max_stalled_checks=10
    )
