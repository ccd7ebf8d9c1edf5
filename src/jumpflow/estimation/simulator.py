"""The outputs of a model's equations at given points, as a function of the subjects' vectors."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from jumpflow.estimation.block_solution import solve_blocks
from jumpflow.estimation.design import Design, Points
from jumpflow.estimation.dosing import EventTable, build_event_table
from jumpflow.estimation.modal_solution import solve_modal_segments
from jumpflow.estimation.simulation_task import SimulationTask

# Events times draws above which threads share the segments. More threads would only wait for the interpreter's lock.
MIN_PARALLEL_EVENT_COUNT, PART_COUNT = 60_000, 2


@dataclass
class Simulator:
    """A failed solution is NaN."""

    design: Design
    points: Points
    network_scales: np.ndarray
    _events: EventTable | None = field(default=None, init=False)

    def simulate_draws(self, vectors: np.ndarray) -> np.ndarray:
        """Map vectors by subject, draw and element to outputs by point, draw and output."""
        return self._simulate_vectors(vectors, slice(len(self.design.structure.outputs)))

    def simulate_states(self, vectors: np.ndarray) -> np.ndarray:
        """As `simulate_draws`, for the states."""
        return self._simulate_vectors(vectors, slice(len(self.design.structure.outputs), None))

    def simulate_perturbations(
        self, vectors: np.ndarray, offsets: np.ndarray, is_active: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs at `vectors`, and at `vectors` plus each row of `offsets`, with the same solver steps.

        The second result has the axes point, offset and output. Subjects that are not `is_active` get NaN.
        """
        perturbed = vectors[:, None] + np.vstack([np.zeros(vectors.shape[1]), offsets])
        outputs = self._simulate_vectors(perturbed, slice(len(self.design.structure.outputs)), True, is_active)
        return outputs[:, 0], outputs[:, 1:]

    def _simulate_vectors(
        self, vectors: np.ndarray, readout: slice, shares_steps: bool = False, is_active: np.ndarray | None = None
    ) -> np.ndarray:
        design, structure = self.design, self.design.structure
        shape = vectors.shape[1], len((*structure.outputs, *structure.states)[readout])
        if not len(self.points.time):
            return np.empty((0, *shape))
        if self._events is None or structure.modifiers:
            self._events = build_event_table(design, self.points, vectors, self.network_scales)
        events = self._events
        outputs = np.full((len(events.time), *shape), np.nan)
        task = SimulationTask(structure, events, vectors, self.network_scales, readout, outputs)
        segments = np.arange(len(events.starts)) if is_active is None else np.flatnonzero(is_active[events.subject])
        is_modal = (np.bincount(design.features.subject) == 1)[events.subject[segments]] & structure.is_linear
        if events.periodic_dose:
            is_modal &= events.periodic_dose.interval[segments, 0] == 0
        if is_modal.any():
            modal = segments[is_modal]
            if events.lengths[modal].sum() * shape[0] < MIN_PARALLEL_EVENT_COUNT:
                unsolved = [solve_modal_segments(task, modal)]
            else:
                with ThreadPoolExecutor(PART_COUNT) as pool:
                    parts = [modal[index::PART_COUNT] for index in range(min(PART_COUNT, len(modal)))]
                    unsolved = list(pool.map(partial(solve_modal_segments, task), parts))
            segments = np.concatenate([segments[~is_modal], *unsolved])
        if len(segments):
            solve_blocks(task, segments, shares_steps)
        return (
            outputs[events.point_row, np.arange(shape[0])] if structure.modifiers else outputs[events.point_row[:, 0]]
        )
