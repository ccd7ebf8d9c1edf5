"""The table of sampled trajectories."""

import math

import numpy as np
import polars as pl

from jumpflow import limits
from jumpflow.errors import cite_parameter
from jumpflow.prediction import status
from jumpflow.prediction.forecast import compute_minimum
from jumpflow.prediction.predictor import Predictor
from jumpflow.prediction.request import PredictionRequest


def sample_values(
    predictor: Predictor, request: PredictionRequest, sample_count: int, seed: int | list[int], with_noise: bool = False
) -> np.ndarray:
    """Return trajectories by query, sample and variable, bounded as forecasts are. A seed fixes each series' draws."""
    values = predictor.sample_trajectories(request, sample_count, np.random.default_rng(seed), with_noise)
    return clip_trajectories(predictor, request, values)


def clip_trajectories(predictor: Predictor, request: PredictionRequest, values: np.ndarray) -> np.ndarray:
    """Bound `values` in place as forecasts are. Their last axes are query, sample and variable."""
    minimum = compute_minimum(predictor.profile, request)[:, None]
    return np.maximum(values, minimum, out=values, where=np.isfinite(values))


def find_sampling_cautions(predictor: Predictor, request: PredictionRequest, is_virtual: bool) -> status.Conditions:
    """A virtual subject has no history by design, and may have typical covariates."""
    profile, doses = predictor.profile, request.records.add_series_index(request.records.doses)
    is_unknown = ~np.array(profile.support.varied, bool)
    is_unknown[[effect.intervention for effect in profile.spec.effects if effect.size]] = False
    doses = doses.filter(
        pl.col("name").is_in(pl.Series(profile.scaler.intervention_names).filter(is_unknown).implode())
    )
    series, time = doses["series"].to_numpy(), doses["time"].to_numpy()
    first_time, is_future = np.full(len(request.records.ids), np.inf), time >= request.records.origin_times[series]
    np.minimum.at(first_time, series[is_future], time[is_future])
    cautions = {status.NEVER_VARIED: (request.time > first_time[request.series])[:, None]}
    expected = (status.NO_HISTORY, status.MISSING_COVARIATES, status.NO_INTERVENTIONS) if is_virtual else ()
    return cautions | {
        name: mask for name, mask in status.find_cautions(predictor, request).items() if name not in expected
    }


def tabulate_samples(
    predictor: Predictor,
    requests: dict[str, PredictionRequest],
    sample_count: int,
    subject_count: int | None,
    seed: int,
    with_noise: bool,
) -> pl.DataFrame:
    """Return `id, plan, sample, time, variable, value, status`, by plan, subject, sample, time and variable.

    Args:
        subject_count: If given, the series are those of `build_virtual_records`, and have equally many queries.
    """
    first, names = next(iter(requests.values())), predictor.profile.scaler.variable_names
    series_count, variable_count = len(first.records.ids), len(names)
    query_counts = np.bincount(first.series, minlength=series_count)
    total = (len(first.time) if subject_count is None else subject_count * int(query_counts[0])) * sample_count
    remedy = f"Ask for fewer subjects or samples, or a longer {cite_parameter('step')}."
    limits.check_limit("sampled values", total * variable_count * len(requests), remedy)
    draw_count = math.ceil((subject_count or series_count) / max(series_count, 1)) * sample_count
    trajectories = {
        name: sample_values(predictor, request, draw_count, seed, with_noise)
        for name, request in first.progress.iterate_items([*requests.items()])
    }

    # A virtual subject is a run of `sample_count` draws of its series.
    subject, sample = np.divmod(np.arange((subject_count or series_count) * sample_count), sample_count)
    series, draw = subject % series_count, subject // series_count * sample_count + sample
    lengths, first_query = query_counts[series], (query_counts.cumsum() - query_counts)[series]
    trajectory = np.arange(len(series), dtype=np.uint32).repeat(lengths)
    offset = np.arange(len(trajectory)) + (first_query - lengths.cumsum() + lengths).repeat(lengths)
    query = np.argsort(first.series, kind="stable").astype(np.uint32)[offset]

    def repeat_for_variables(index: np.ndarray) -> np.ndarray:
        return index if variable_count == 1 else index.repeat(variable_count)

    row_query, row_trajectory = repeat_for_variables(query), repeat_for_variables(trajectory)
    variable = np.tile(np.arange(variable_count, dtype=np.uint32), len(query))
    keys = first.query.output_keys
    ids = keys["id"][row_query] if subject_count is None else pl.Series("id", subject + 1)[row_trajectory]
    samples, times = pl.Series("sample", sample + 1)[row_trajectory], keys["time"][row_query]
    variables, tables = pl.Series("variable", names)[variable], []
    for name, request in requests.items():
        values = trajectories.pop(name)[query, draw.repeat(lengths)].ravel()
        cautions = find_sampling_cautions(predictor, request, subject_count is not None)
        statuses = status.select_status(cautions, (len(first.time), variable_count))
        statuses = statuses[row_query * variable_count + variable]
        if len(diverged := np.flatnonzero(~np.isfinite(values))):
            values[diverged], statuses = np.nan, statuses.scatter(diverged, status.DIVERGED)
        plan = pl.repeat(name, len(values), eager=True).alias("plan")
        tables.append(
            pl.DataFrame([ids, plan, samples, times, variables, pl.Series("value", values, nan_to_null=True), statuses])
        )
    return pl.concat(tables, rechunk=False)
