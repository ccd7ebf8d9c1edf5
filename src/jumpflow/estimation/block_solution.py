"""Running an `EquationSystem` on the engine, in blocks of one fixed shape, so that it compiles once."""

from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jumpflow.core import devices, engine
from jumpflow.core.batched_solvers import StepControl
from jumpflow.core.events import EngineState, Event, ExogenousInput, select_tree
from jumpflow.data.batching import Chunk, iterate_chunks
from jumpflow.estimation.simulation_task import SimulationTask
from jumpflow.models.mechanistic.structure import Structure
from jumpflow.models.mechanistic.system import EquationSystem, PeriodicDose, SystemState

DRAWS_PER_UNIT = 8
UNITS_PER_BLOCK = 32
EVENTS_PER_BLOCK = 16
RELATIVE_TOLERANCE, DIFFERENCE_TOLERANCE = 1e-7, 2e-6  # The second is for likelihoods and their derivatives.


def solve_blocks(task: SimulationTask, segments: np.ndarray, shares_steps: bool) -> None:
    """Fill in `task.outputs` for `segments`.

    A *unit* is one segment under `DRAWS_PER_UNIT` draws. Units that exhaust the explicit solver run again as stiff.

    Args:
        shares_steps: Whether every draw takes the solver steps of the first, which each unit then includes.
    """
    structure, events, vectors, network_scales, readout, outputs = task
    first, width = int(shares_steps), DRAWS_PER_UNIT - shares_steps
    groups = np.arange(first, max(vectors.shape[1], first + 1), width)[:, None] + np.arange(width)
    groups = np.pad(np.minimum(groups, vectors.shape[1] - 1), ((0, 0), (first, 0)))
    segment, draws = segments.repeat(len(groups)), np.tile(groups, (len(segments), 1))
    settings = (
        network_scales,
        np.float64(DIFFERENCE_TOLERANCE if shares_steps else RELATIVE_TOLERANCE),
        np.arange(DRAWS_PER_UNIT) < (1 if shares_steps else DRAWS_PER_UNIT),
    )

    def advance_block(is_stiff: bool, chunk: Chunk, state: Any) -> tuple[Any, Any]:
        segments, unit_draws = segment[chunk.sequences], draws[chunk.sequences]

        def gather_draws(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
            """Return the `rows`, with the axes unit and draw last."""
            gathered = values[rows[..., None], ..., unit_draws if structure.modifiers else 0]
            return gathered if values.ndim == 2 else np.moveaxis(gathered, -1, -3)

        rows = np.where(chunk.is_real, chunk.rows, events.starts[segments, None]).T
        is_real = chunk.is_real.T[..., None]
        columns = events.time, events.elapsed, events.impulse, events.rate, events.features
        time, elapsed, impulse, rate, features = (gather_draws(values, rows) for values in columns)
        block = Event(elapsed * is_real, features, impulse, rate, np.ones_like(is_real), time=time)
        vector = np.moveaxis(vectors[events.subject[segments, None], unit_draws], -1, 0)
        periodic = events.periodic_dose and PeriodicDose(
            *(gather_draws(part, segments) for part in events.periodic_dose)
        )
        state, predicted = _run_block(structure, is_stiff, vector, settings, block, periodic, state)
        return state, (predicted, state.latent.control.is_exhausted)

    with devices.use_cpu_float64():
        for is_stiff in (False, True):
            is_exhausted = np.zeros(len(segment), bool)
            blocks = iterate_chunks(
                partial(advance_block, is_stiff),
                events.starts[segment],
                events.lengths[segment],
                EVENTS_PER_BLOCK,
                (UNITS_PER_BLOCK,),
            )
            for chunk, (predicted, exhausted) in blocks:
                unit, step = np.nonzero(chunk.is_real)
                values = np.asarray(predicted)[step, readout, unit].mT
                outputs[chunk.rows[unit, step, None], draws[chunk.sequences[unit]]] = values
                is_exhausted[chunk.sequences[unit]] |= np.asarray(exhausted)[unit, 0]
            segment, draws = segment[is_exhausted], draws[is_exhausted]


def _run_block(
    structure: Structure,
    is_stiff: bool,
    vector: np.ndarray,
    settings: Any,
    events: Event,
    periodic: PeriodicDose | None,
    state: Any,
) -> tuple[EngineState, Any]:
    if is_first := state is None:
        size, by_unit = len(structure.states), (UNITS_PER_BLOCK, 1)
        control = StepControl(np.zeros(by_unit), np.zeros((size, *by_unit)), np.zeros(by_unit, bool))
        state = EngineState(SystemState(np.zeros((size, *vector.shape[1:])), control), np.zeros(events.rate.shape[1:]))
    return _compile_block(structure, is_stiff)(vector, settings, events, periodic, state, np.bool_(is_first))


@lru_cache(maxsize=64)
def _compile_block(structure: Structure, is_stiff: bool) -> Any:
    def run_block(
        vector: Any, settings: Any, events: Event, periodic: PeriodicDose | None, state: EngineState, is_first: Any
    ) -> Any:
        model = EquationSystem(structure, is_stiff, vector, *settings)
        prepared = engine.prepare_model(model)
        drive = ExogenousInput(state.rate, events.covariates[0], time=events.time[0])
        latent = prepared.initialize_latent(drive.covariates, drive.time)
        if periodic is not None:
            latent = prepared.initialize_steady_state(
                latent, periodic._replace(interval=periodic.interval * is_first), drive
            )
        state = select_tree(is_first, EngineState(latent, jnp.zeros_like(state.rate)), state)
        state, predicted, _ = engine.run_events(model, state, events)
        return state, predicted.mean

    return jax.jit(run_block, compiler_options=devices.get_cpu_compiler_options())
