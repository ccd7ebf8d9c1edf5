"""Simulators of systems with known dynamics, which return input tables."""

from collections.abc import Callable

from jumpflow.simulators import doc_examples, exponential_decay, moving_ball, tumour
from jumpflow.simulators.dataset import SimulatedDataset
from jumpflow.simulators.titration import TitrationSimulator

SIMULATORS: dict[str, Callable[..., SimulatedDataset]] = {
    "exp-decay": exponential_decay.simulate_dataset,
    "moving-ball": moving_ball.simulate_dataset,
    "titration": TitrationSimulator().simulate_dataset,
    "tumour": tumour.simulate_dataset,
    "dosing": doc_examples.simulate_dosing,
    "glucose": doc_examples.simulate_glucose,
    "oven": doc_examples.simulate_oven,
    "exchanger": doc_examples.simulate_exchanger,
    "tank": doc_examples.simulate_tank,
}
"""Each takes a `seed` and the number of training `series`."""
