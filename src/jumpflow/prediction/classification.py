"""Class probabilities from an ensemble of classifiers."""

from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jumpflow.core import devices
from jumpflow.core.events import Event
from jumpflow.data.batching import Chunk, iterate_chunks
from jumpflow.data.timeline import Timeline
from jumpflow.prediction.ensemble.simulation import count_members


def compute_logits(ensemble: Any, timeline: Timeline, series: np.ndarray) -> np.ndarray:
    """Return logits by member, series and class. Series are padded to a few lengths, so a long one pads few others."""
    member_count = count_members(ensemble)
    logits = np.empty((member_count, len(series), ensemble.head.layers[-1].bias.shape[-1]))
    padded = np.maximum(2 ** np.ceil(np.log2(timeline.lengths[series])), 16).astype(int)
    padded = np.maximum(padded, min(np.quantile(padded, 0.9, method="higher"), 256)) if len(series) else padded

    def classify_chunk(chunk: Chunk, state: None) -> tuple[None, Any]:
        events = Event(**timeline.gather_events(np.where(chunk.is_real, chunk.rows, chunk.rows[:, :1]), chunk.is_real))
        with devices.use_precision(timeline.reading.dtype.name):
            return None, _compile_classifier(devices.build_mesh(member_count, len(chunk.rows)))(ensemble, events)

    for length in np.unique(padded):
        indices, batch_size = np.flatnonzero(padded == length), int(np.clip(16384 // length, 1, 64))
        starts, lengths = timeline.starts[series[indices]], timeline.lengths[series[indices]]
        for chunk, outputs in iterate_chunks(classify_chunk, starts, lengths, length, (batch_size,)):
            logits[:, indices[chunk.sequences[chunk.is_real[:, 0]]]] = np.asarray(outputs)[:, chunk.is_real[:, 0]]
    return logits


@lru_cache(maxsize=8)
def _compile_classifier(mesh: jax.sharding.Mesh) -> Any:
    apply_members = jax.vmap(lambda model, events: model(events), (0, None))
    return devices.compile_sharded(
        apply_members, mesh, (devices.MEMBER_SPEC, devices.DATA_SPEC), devices.MEMBER_DATA_SPEC
    )


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def fit_temperature(logits: np.ndarray, label: np.ndarray) -> tuple[float, float]:
    """Return the best temperature and its log loss. A log-normal prior holds it near 1 when errors are few."""
    candidates, rows = np.geomspace(0.3, 3, 41), np.arange(len(label))
    losses = np.array([-np.log(compute_softmax(logits / value)[rows, label] + 1e-12).mean() for value in candidates])
    best = np.argmin(losses + 2 * np.log(candidates) ** 2 / len(label))
    return float(candidates[best]), float(losses[best])
