"""Linear systems with constant coefficients, solved in their eigenvectors' basis.

An event then costs one exponential for each state, and nothing is compiled. Systems whose eigenvectors are nearly
dependent, such as a chain of equal rates, are left to the engine.
"""

__lazy_modules__ = ["scipy"]

from typing import NamedTuple

import numpy as np
from scipy import linalg

from jumpflow.data.ragged_arrays import expand_group_indices
from jumpflow.estimation.dosing import EventTable
from jumpflow.estimation.simulation_task import SimulationTask
from jumpflow.models.mechanistic.expressions import Expression
from jumpflow.models.mechanistic.scope import Scope, compute_parameters
from jumpflow.models.mechanistic.structure import TIME

MAX_CONDITION, MAX_ELEMENTS = 1e4, 40_000  # The arrays of one chunk stay in the processor's cache.
MAX_EXPANDED_CHANGE = 1e-3  # Relative, between draws' eigenvalues. The cubic's error is then under 1e-12.


class Eigensystem(NamedTuple):
    """By segment and draw. `inverse` is that of `vectors`."""

    values: np.ndarray
    vectors: np.ndarray
    inverse: np.ndarray


@np.errstate(all="ignore")
def solve_modal_segments(task: SimulationTask, segments: np.ndarray) -> np.ndarray:
    """Fill in `task.outputs` at the points of `segments`. Return the segments left unsolved."""
    structure, events, vectors, network_scales, readout, outputs = task
    size, vector = len(structure.states), np.moveaxis(vectors[events.subject[segments]], -1, 0)
    features = events.features[events.starts[segments]].swapaxes(0, 1)
    parameters = compute_parameters(structure, vector, features, np)

    def evaluate_expressions(
        expressions: tuple[Expression, ...], index: np.ndarray | slice, time: np.ndarray, amounts: np.ndarray
    ) -> np.ndarray:
        values = {name: value[index] for name, value in parameters.items()} | dict(
            zip(structure.states, amounts, strict=True)
        )
        selected = vector[:, index] if structure.networks else None
        results = Scope(
            structure, values | {TIME: time}, selected, features[:, index], network_scales, np
        ).evaluate_all(expressions)
        shape = *amounts.shape[1:-2], len(time), vectors.shape[1]
        return np.stack([np.broadcast_to(result, shape) for result in results], -1)

    start_time = events.time[events.starts[segments]]
    responses = evaluate_expressions(
        structure.derivatives, slice(None), start_time, np.eye(size, size + 1)[..., None, None]
    )
    matrix, offset = np.moveaxis(responses[:size] - responses[size], 0, -1), responses[size]
    initial = evaluate_expressions(structure.initial_values, slice(None), start_time, np.zeros((size, 1, 1)))
    is_finite = np.isfinite(matrix.sum(-1) + offset + initial).all((1, 2))
    solved, system = _decompose_matrices(matrix, np.flatnonzero(is_finite))
    is_point = np.zeros(len(events.time), bool)
    is_point[events.point_row] = True
    chunk_index = events.lengths[segments[solved]].cumsum() * vectors.shape[1] * size // MAX_ELEMENTS
    for chunk in np.split(np.arange(len(solved)), np.flatnonzero(np.diff(chunk_index)) + 1) if len(solved) else []:
        part, index = Eigensystem(*(array[chunk] for array in system)), solved[chunk]
        owner, step = expand_group_indices(events.lengths[segments[index]])
        rows = events.starts[segments[index]][owner] + step
        modal = _run_recurrence(part, events, rows, owner, initial[index], offset[index])
        rows, owner, modal = rows[is_point[rows]], owner[is_point[rows]], modal[..., is_point[rows]]
        amounts = np.einsum("rdij,djr->ird", part.vectors[owner], modal).real
        values = evaluate_expressions(structure.outputs, index[owner], events.time[rows], amounts)
        outputs[rows] = np.concatenate([values, np.moveaxis(amounts, 0, -1)], -1)[..., readout]
    return np.delete(segments, solved)


def _decompose_matrices(matrix: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, Eigensystem]:
    """Return the `candidates` whose draws are all well conditioned, and their eigensystems.

    The draws of a finite difference are close to the first, and refining its eigenvectors is much faster than LAPACK.
    """
    first = _compute_eigensystem(matrix[candidates, :1])
    is_usable = np.abs(first.inverse).max((1, 2, 3), initial=0) < MAX_CONDITION
    candidates, vectors, inverse = candidates[is_usable], first.vectors[is_usable], first.inverse[is_usable]
    matrix, identity = matrix[candidates], np.eye(matrix.shape[-1])
    is_refined = np.zeros(len(matrix), bool)
    if np.allclose(matrix, matrix[:, :1], 1e-2, 0):
        for _ in range(3):
            projected = inverse @ matrix @ vectors
            values = projected.diagonal(0, -2, -1)
            correction = projected * (1 - identity) / (values[..., None, :] - values[..., None] + identity)
            vectors = vectors + vectors @ correction
            inverse = inverse - correction @ inverse
            inverse = inverse + (identity - inverse @ vectors) @ inverse
            if (is_refined := np.abs(correction).max((1, 2, 3), initial=0) < 1e-7).all():
                break
    system = _compute_eigensystem(matrix[~is_refined])
    if is_refined.any():
        order = np.argsort(np.argsort(is_refined, kind="stable"))
        system = Eigensystem(
            *(
                np.concatenate([exact, refined[is_refined]])[order]
                for exact, refined in zip(system, (values, vectors, inverse), strict=True)
            )
        )
    is_usable = np.abs(system.inverse).max((1, 2, 3), initial=0) < MAX_CONDITION
    is_usable &= system.values.real.max((1, 2), initial=0) <= 0  # An overflow would spread through the recurrence.
    return candidates[is_usable], Eigensystem(*(array[is_usable] for array in system))


def _compute_eigensystem(matrix: np.ndarray) -> Eigensystem:
    values, vectors = np.linalg.eig(matrix)
    if not values.imag.any():
        values, vectors = values.real.copy(), vectors.real.copy()
    is_regular = (np.abs(np.linalg.det(vectors)) > 1e-30)[..., None, None]
    return Eigensystem(
        values,
        vectors,
        np.where(is_regular, np.linalg.inv(np.where(is_regular, vectors, np.eye(matrix.shape[-1]))), np.inf),
    )


def _expand_exponential(rate_constant: np.ndarray, elapsed: np.ndarray) -> np.ndarray:
    """Return expm1(`rate_constant` * `elapsed`) by a cubic around the first draw's, which is several times faster."""
    first = np.expm1(rate_constant[:1] * elapsed)
    offset = (rate_constant - rate_constant[:1]) * elapsed
    return first + (1 + first) * offset * (1 + offset * (1 / 2 + offset * (1 / 6)))


def _run_recurrence(
    system: Eigensystem,
    events: EventTable,
    rows: np.ndarray,
    owner: np.ndarray,
    initial: np.ndarray,
    offset: np.ndarray,
) -> np.ndarray:
    """Return the modal state just before each row's doses, by draw, mode and row. `owner` is each row's segment."""
    lengths, first = np.bincount(owner), np.flatnonzero(np.diff(owner, prepend=-1))

    def expand_rows(values: np.ndarray) -> np.ndarray:
        return np.repeat(np.moveaxis(values, 0, -1), lengths, -1)

    def project_inputs(inputs: np.ndarray) -> np.ndarray:
        return sum(
            expand_rows(system.inverse[..., state]) * inputs[:, state].T[:, None]
            for state in np.flatnonzero(inputs.any((0, 2)))
        )

    rate_constant = expand_rows(np.where(system.values == 0, -1e-100, system.values))
    elapsed = events.elapsed[rows].T[:, None]
    if len(elapsed) == 1 and np.allclose(system.values, system.values[:, :1], MAX_EXPANDED_CHANGE, 0):
        change = _expand_exponential(rate_constant, elapsed)
    else:
        change = np.expm1(rate_constant * elapsed)
    inflow = project_inputs(events.rate[rows - 1]) + (
        expand_rows(np.matvec(system.inverse, offset)) if offset.any() else 0
    )
    right_side = change / rate_constant * inflow + (1 + change) * project_inputs(events.impulse[rows - 1])
    right_side[..., first] = np.moveaxis(np.matvec(system.inverse, initial), 0, -1)
    is_invalid = ~np.isfinite(np.add.reduceat(right_side, first, -1))
    if has_invalid := is_invalid.any():
        right_side[is_invalid[..., owner]] = 0
    # The recurrences of all modes, draws and segments form one bidiagonal system.
    change[..., first] = -1
    bands = np.empty((change.size, 2), change.dtype)
    np.subtract(-1, change.ravel()[1:], out=bands[:-1, 1])
    modal = linalg.get_blas_funcs("tbsv", (bands,))(
        1, bands.T, right_side.ravel(), lower=1, diag=1, overwrite_x=1
    ).reshape(change.shape)
    return np.where(is_invalid[..., owner], np.nan, modal) if has_invalid else modal
