"""The norms of a model's latent states along a series, as in the IMODE paper's figures."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from jax.flatten_util import ravel_pytree

from jumpflow.core import devices, engine
from jumpflow.core.events import Event
from jumpflow.data.batching import Chunk
from jumpflow.data.queries import build_horizon_query
from jumpflow.data.records import READINGS, Records, conform_to_schema
from jumpflow.data.scaling import DataScaler
from jumpflow.data.timeline import Timeline
from jumpflow.prediction.ensemble.programs import unflatten_states
from jumpflow.prediction.ensemble.simulation import run_histories


def compute_latent_norms(
    ensemble: Any,
    scaler: DataScaler,
    build_timeline: Callable[[Records], Timeline],
    feeds_back: bool,
    records: Records,
    horizon: float | None,
) -> pl.DataFrame:
    """Return `id, time, state, norm` for the first member. Future grid points enter as placeholder readings."""
    origin_times = records.origin_times
    if horizon is not None:
        grid = build_horizon_query(records, horizon, scaler.median_interval)
        placeholders = pl.DataFrame(
            {"id": grid.id, "time": grid.time, "variable": scaler.variable_names[0], "value": 0.0}
        )
        records = replace(records, readings=pl.concat([records.readings, conform_to_schema(placeholders, READINGS)]))
    timeline = build_timeline(records)
    is_placeholder = timeline.is_observed & (timeline.time > origin_times[timeline.series])

    def hide_placeholders(fields: dict[str, Any], chunk: Chunk) -> dict[str, Any]:
        is_hidden = chunk.is_real & is_placeholder.take(chunk.rows, mode="clip")
        fed = is_hidden if feeds_back and horizon else None
        return fields | {"seen": fields["seen"] & ~is_hidden[..., None], "fed": fed}

    model, norms = jax.tree.map(lambda leaf: leaf[0], ensemble), dict[str, np.ndarray]()
    template = (
        Event(**timeline.gather_events(np.zeros((1, 1), int), np.zeros((1, 1), bool))) if len(records.ids) else None
    )
    for chunk, (_, states) in run_histories(
        ensemble, timeline, timeline.starts, timeline.lengths, None, hide_placeholders
    ):
        with devices.use_precision(timeline.reading.dtype.name):
            chunk_norms = _compute_norms(model, np.asarray(states)[0].reshape(chunk.rows.size, -1), template)
        for name, values in chunk_norms.items():
            column = norms.setdefault(name, np.empty(len(timeline.time)))
            column[chunk.rows[chunk.is_real]] = np.asarray(values)[chunk.is_real.ravel()]
    keys = {
        "id": records.ids.cast(records.id_type)[timeline.series],
        "time": records.time_axis.format_times(timeline.time),
    }
    end_time = origin_times[timeline.series] + (horizon or 0) + 1e-4 * timeline.median_interval
    table = pl.DataFrame(keys | norms).filter((timeline.entry > 0) & (timeline.time <= end_time))
    return table.unpivot(index=["id", "time"], variable_name="state", value_name="norm")


@jax.jit
def _compute_norms(model: engine.AbstractModel, flat_states: jax.Array, template: Event) -> dict[str, jax.Array]:
    def measure_latent(latent: Any) -> dict[str, jax.Array]:
        states = engine.prepare_model(model).get_named_states(latent)
        return {name: jnp.linalg.norm(ravel_pytree(value)[0]) for name, value in states.items()}

    return jax.vmap(measure_latent)(unflatten_states(model, flat_states, template).latent)
