"""The inputs and the output array that both solvers of a model's equations share."""

from typing import NamedTuple

import numpy as np

from jumpflow.estimation.dosing import EventTable
from jumpflow.models.mechanistic.structure import Structure


class SimulationTask(NamedTuple):
    """Each solver fills in the rows of `outputs` that belong to its segments of `events`.

    Attributes:
        vectors: By subject, draw and element.
        readout: The part to keep of the model's outputs followed by its states.
        outputs: By row of `events`, draw and element of `readout`.
    """

    structure: Structure
    events: EventTable
    vectors: np.ndarray
    network_scales: np.ndarray
    readout: slice
    outputs: np.ndarray
