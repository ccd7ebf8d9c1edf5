"""Fitting a neural ensemble on minibatches of windows."""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from jumpflow.core.devices import use_precision
from jumpflow.core.engine import AbstractModel
from jumpflow.core.parameters import Role, describe_leaves
from jumpflow.data.splits import assign_folds
from jumpflow.data.timeline import Timeline
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.models.registry import Recipe
from jumpflow.models.spec import Spec
from jumpflow.progress import ProgressCallback, ProgressEvent
from jumpflow.training.checkpoint import Checkpoint
from jumpflow.training.config import FitConfig
from jumpflow.training.distributed import broadcast_from_process_zero
from jumpflow.training.loop import train_ensemble
from jumpflow.training.objectives import FilterLoss, RolloutLoss
from jumpflow.training.schedule import TrainingHistory
from jumpflow.training.schedule_selection import choose_schedule
from jumpflow.training.streams import ShardStreams
from jumpflow.training.training_data import TrainingData
from jumpflow.training.windows import BatchShape, WindowSampler


class EnsembleFit(NamedTuple):
    """Trained members, and the first shard's timeline with each row's fold. Member m held out fold m."""

    ensemble: AbstractModel
    history: TrainingHistory
    timeline: Timeline
    fold: np.ndarray


def fit_ensemble(
    recipe: Recipe, data: TrainingData, spec: Spec, config: FitConfig, progress: ProgressCallback
) -> EnsembleFit:
    """Train `config.member_count` members under `config.objective`, which is `filter` or `rollout`."""
    member_count, is_rollout = config.member_count or recipe.members, config.objective == "rollout"
    is_continued = config.initial_ensemble is not None
    ensemble = config.initial_ensemble if is_continued else recipe.build_ensemble(spec, member_count, config.seed)
    with_run_in = ensemble.supports_run_in
    for effect in (effect for effect in spec.effects if effect.is_null):
        names = f"{spec.interventions[effect.intervention].name} on {spec.variables[effect.variable].name}"
        progress(ProgressEvent(f"The data show no effect of {names}. If a hidden cause masks it, declare its size."))

    @lru_cache(len(data.local_streams))
    def load_timeline(stream: int, part: int) -> Timeline:
        timeline = build_timeline(
            data.load_shard(stream, part), data.scaler, recipe.dtype, recipe.uses_clock, with_run_in
        )
        return timeline.insert_solver_steps(recipe.step)

    first_timeline = load_timeline(data.local_streams[0], 0)
    shape = BatchShape.from_timeline(first_timeline, spec.horizon, is_rollout, config.conditioning_window)
    series_length = int(first_timeline.lengths.max())
    is_windowed = not shape.conditioning_window and series_length > shape.length + shape.future_length
    # A warm start sums all the earlier doses, which is wrong after a reset.
    has_warm_start = is_windowed and is_rollout and with_run_in and first_timeline.reset is None
    shape = broadcast_from_process_zero(replace(shape, has_warm_start=has_warm_start))
    long_shape = broadcast_from_process_zero(shape.extend_history(series_length) if is_windowed else shape)

    @lru_cache(len(data.local_streams))
    def load_sampler(stream: int, part: int) -> tuple[WindowSampler, np.random.Generator]:
        timeline = load_timeline(stream, part)
        rng = np.random.default_rng([config.seed, stream, part])
        fold = assign_folds(timeline, member_count, spec.horizon, rng, config.known_times)
        return WindowSampler(timeline, fold, member_count, shape.split_batch(data.stream_count), spec.horizon), rng

    fold = load_sampler(data.local_streams[0], 0)[0].fold
    has_base = any(info.role is Role.BASE for info in describe_leaves(ensemble))
    schedule = choose_schedule(recipe, spec, shape, config, has_base, data.part_count > 1)
    loss = RolloutLoss(recipe.feeds_back, recipe.probabilistic) if is_rollout else FilterLoss()
    streams = ShardStreams(load_sampler, data.local_streams, max(math.ceil(schedule.max_steps / data.part_count), 8))
    validation = list(islice(streams.iterate_batches(held_out=True), min(8, 1 + schedule.validation_interval // 2)))
    long_validation = None
    if has_base and long_shape.length > shape.length:

        def load_long_sampler(stream: int, part: int) -> tuple[WindowSampler, np.random.Generator]:
            sampler = load_sampler(stream, part)[0]
            stream_shape = long_shape.split_batch(data.stream_count)
            sampler = WindowSampler(sampler.timeline, sampler.fold, member_count, stream_shape, spec.horizon)
            return sampler, np.random.default_rng([config.seed, stream, part, 1])

        long_validation = next(replace(streams, load_sampler=load_long_sampler).iterate_batches(held_out=True))
    identity = (data.content_hash, data.stream_count, spec, schedule, shape, loss, ensemble)
    checkpoint = Checkpoint(config.checkpoint, identity)
    batches = streams.iterate_batches(held_out=False, first_step=checkpoint.step)
    with use_precision(recipe.dtype):
        ensemble, history = train_ensemble(
            ensemble, loss, batches, validation, schedule, progress, checkpoint, long_validation
        )
    return EnsembleFit(ensemble, history, first_timeline, fold)
