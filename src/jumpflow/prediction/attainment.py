"""The probability of meeting targets under each plan."""

__lazy_modules__ = ["scipy"]

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from scipy import special

from jumpflow import limits
from jumpflow.data.queries import build_query
from jumpflow.errors import cite_parameter
from jumpflow.prediction import status
from jumpflow.prediction.predictor import ModelSamples, Predictor
from jumpflow.prediction.request import PredictionRequest
from jumpflow.prediction.sampling import clip_trajectories, find_sampling_cautions, sample_values
from jumpflow.prediction.targets import Target

ALL_TARGETS = "all"
MIN_WINDOW_STEPS, STEPS_PER_DOSE, MAX_WINDOW_STEPS = 96, 24, 2400
MAX_BLOCK_VALUES, MAX_SUBJECTS_PER_MODEL, MIN_SAMPLES_PER_MODEL = 8_000_000, 160, 100
TYPICAL_MODEL_COUNT = 16  # It only sizes the blocks and the estimate of the work.


def build_target_leads(targets: list[Target], dose_leads: np.ndarray, median_interval: float) -> np.ndarray:
    """Return the times after the last reading at which `targets` are evaluated.

    They divide each window evenly, and include the instants before and after each dose, where troughs and peaks lie.
    """
    instant, leads = 1e-3 * median_interval, []
    for start, end in {(target.start, target.end) for target in targets}:
        doses = np.unique(dose_leads[(dose_leads >= start) & (dose_leads < end)].round(9))
        step_count = max(MIN_WINDOW_STEPS, STEPS_PER_DOSE * len(doses), math.ceil((end - start) / median_interval))
        doses = doses if len(doses) <= MAX_WINDOW_STEPS else doses[:0]
        leads += [np.linspace(start, end, min(step_count, MAX_WINDOW_STEPS) + 1), doses, doses + instant]
    return np.unique(np.concatenate(leads))


def query_leads(request: PredictionRequest, leads: np.ndarray, median_interval: float) -> PredictionRequest:
    """Return `request` with a query at each of `leads` for every series. A lead of 0 follows the last reading."""
    records, series_count = request.records, len(request.records.ids)
    limits.check_limit("queries", series_count * len(leads), "Give fewer series at a time.")
    series = np.arange(series_count).repeat(len(leads))
    time = records.origin_times[series] + np.tile(np.maximum(leads, 1e-3 * median_interval), series_count)
    return replace(request, query=build_query(records, series, time))


def find_attained(targets: list[Target], leads: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Map trajectories whose last axes are lead and variable to a leading axis for each target, then all of them."""
    attained = np.stack([target.is_attained(leads, values[..., target.variable]) for target in targets])
    return np.concatenate([attained, attained.all(0, keepdims=True)])


def compute_attainment(
    predictor: Predictor,
    requests: dict[str, PredictionRequest],
    targets: list[Target],
    sample_count: int,
    subject_count: int | None,
    by_subject: bool,
    level: float,
    seed: int,
) -> pl.DataFrame:
    """Return `plan, target, probability, lower, upper, status`, after `id` if `by_subject`.

    Args:
        subject_count: If given, the series are those of `build_virtual_records`, and share that many draws.
    """
    interval, records = predictor.profile.scaler.median_interval, next(iter(requests.values())).records
    series_count = len(records.ids)
    leads = build_target_leads(targets, np.concatenate([*map(_list_dose_leads, requests.values())]), interval)
    sample_count = sample_count if subject_count is None else math.ceil(subject_count / series_count)
    # The models' differences need fewer draws than the probability itself, since they share them.
    subset = np.arange(0, series_count, 1 if by_subject else math.ceil(series_count / MAX_SUBJECTS_PER_MODEL))
    model_samples = MIN_SAMPLES_PER_MODEL if by_subject else math.ceil(MAX_SUBJECTS_PER_MODEL / len(subset))
    total_draw_count = series_count * sample_count + TYPICAL_MODEL_COUNT * len(subset) * model_samples
    remedy = f"Ask for fewer {cite_parameter('subjects' if subject_count else 'samples')}, series or plans."
    limits.check_limit("simulated values", total_draw_count * len(leads) * len(requests), remedy)
    labels = [target.label for target in targets] + [ALL_TARGETS] * (len(targets) > 1)

    def count_attained(values: np.ndarray) -> np.ndarray:
        """Reduce the last axes, query, sample and variable, to series. Counts by target precede that of divergences."""
        *model_shape, query_count, count, variable_count = values.shape
        values = values.reshape(*model_shape, query_count // len(leads), len(leads), count, variable_count)
        is_attained = find_attained(targets, leads, values.swapaxes(-2, -3))[: len(labels)]
        return np.concatenate([is_attained, ~np.isfinite(values).all((-3, -1))[None]]).sum(-1)

    def pool_series(counts: list[np.ndarray], count: int) -> np.ndarray:
        fractions = np.concatenate(counts, -1) / count
        return fractions if by_subject else fractions.mean(-1, keepdims=True)

    tables = []
    progress = next(iter(requests.values())).progress
    for name, planned in progress.iterate_items([*requests.items()]):
        request = query_leads(planned, leads, interval)
        with progress.enter_range(0, 0.5):
            counts = [
                sum(map(count_attained, _iterate_samples(predictor, block, sample_count, seed)), np.array(0))
                for block in _iterate_series_blocks(predictor, request, np.arange(series_count), sample_count)
            ]
        *probability, diverged = pool_series(counts, sample_count)
        counts = []
        with progress.enter_range(0.5, 1):
            for block in _iterate_series_blocks(predictor, request, subset, TYPICAL_MODEL_COUNT * model_samples):
                models = predictor.sample_models(block, model_samples, seed)
                counts.append(count_attained(clip_trajectories(predictor, block, models.trajectories)))
        by_model = pool_series(counts, model_samples)[:-1].swapaxes(0, 1)
        draw_count = sample_count * (1 if by_subject else series_count)
        columns = _build_interval(np.array(probability), by_model, models, draw_count, level)
        cautions = {
            reason: _select_windows(mask, targets, leads, series_count, by_subject)[: len(labels)]
            for reason, mask in find_sampling_cautions(predictor, request, subject_count is not None).items()
        }
        conditions = {status.DIVERGED: diverged > 0.02} | cautions | {status.NO_ENSEMBLE: np.array(not len(by_model))}
        target, series = np.indices(columns["probability"].shape).reshape(2, -1)
        table = pl.DataFrame({"id": records.ids.cast(records.id_type)[series], "plan": name}).with_columns(
            pl.Series("target", labels)[target],
            *(pl.Series(column, values.ravel(), nan_to_null=True) for column, values in columns.items()),
            status.select_status(conditions, columns["probability"].shape),
        )
        tables.append(table)
    result = pl.concat(tables)
    return result.sort("id", maintain_order=True) if by_subject else result.drop("id")


def _list_dose_leads(request: PredictionRequest) -> np.ndarray:
    """Return when doses start and end, counted from each series' last reading."""
    records, doses = request.records, request.records.doses
    origins = records.origin_times[records.find_series_indices(doses["id"])]
    return np.concatenate([doses[column].to_numpy() - origins for column in ("time", "end")])


def _iterate_series_blocks(
    predictor: Predictor, request: PredictionRequest, series: np.ndarray, sample_count: int
) -> Iterator[PredictionRequest]:
    """Split the indices `series` of `request` into equal blocks, each within `MAX_BLOCK_VALUES` if one series is."""
    values_per_series = len(request.time) // len(request.records.ids) * len(predictor.profile.scaler.variables)
    block_size = max(MAX_BLOCK_VALUES // (values_per_series * sample_count), 1)
    blocks = np.array_split(series, math.ceil(len(series) / block_size))
    return map(request.select_series, request.progress.iterate_items(blocks))


def _iterate_samples(
    predictor: Predictor, request: PredictionRequest, sample_count: int, seed: int
) -> Iterator[np.ndarray]:
    block_size = max(MAX_BLOCK_VALUES // (len(request.time) * len(predictor.profile.scaler.variables)), 1)
    for start in request.progress.iterate_items(range(0, sample_count, block_size)):
        yield sample_values(predictor, request, min(block_size, sample_count - start), [seed, start])


def _build_interval(
    probability: np.ndarray, by_model: np.ndarray, models: ModelSamples, draw_count: int, level: float
) -> dict[str, np.ndarray]:
    """The errors of the model and of sampling add on the arcsine scale, where the latter's is constant."""
    margin = np.full_like(probability, np.nan)
    if len(by_model):
        model_sd = np.sqrt(models.variance_factor * np.arcsin(np.sqrt(by_model)).var(0, ddof=1))
        tail = (1 + level) / 2
        # A calibration is an empirical distribution, so a probability under it has a binomial error, as the draws give.
        binomial_sd = math.sqrt(1 / draw_count + 1 / (models.calibration_count or math.inf)) / 2
        margin = np.hypot(special.stdtrit(len(by_model) - 1, tail) * model_sd, special.ndtri(tail) * binomial_sd)
    lower, upper = (
        np.sin(np.clip(np.arcsin(np.sqrt(probability)) + sign * margin, 0, np.pi / 2)) ** 2 for sign in (-1, 1)
    )
    return {"probability": probability, "lower": lower, "upper": upper}


def _select_windows(
    mask: np.ndarray, targets: list[Target], leads: np.ndarray, series_count: int, by_subject: bool
) -> np.ndarray:
    """Reduce a mask by query and variable to one by target, then all targets, and series."""
    mask = mask.reshape(series_count, len(leads), -1)
    selected = np.stack(
        [mask[:, target.find_window(leads), min(target.variable, mask.shape[2] - 1)].any(1) for target in targets]
    )
    selected = np.concatenate([selected, selected.any(0, keepdims=True)])
    return selected if by_subject else selected.any(1, keepdims=True)
