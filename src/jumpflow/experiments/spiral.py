"""Classify spirals as clockwise or anticlockwise: the standard Neural CDE example, on plain arrays."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jumpflow.core import paths
from jumpflow.core.devices import get_cpu_compiler_options
from jumpflow.models.neural.cde import NeuralCde

HIDDEN_SIZE, WIDTH, EPOCH_COUNT, BATCH_SIZE = 8, 64, 10, 32
TRAIN_SERIES_COUNT, TEST_SERIES_COUNT = 64, 1000
TIMES = np.linspace(0, 4 * np.pi, 100, dtype=np.float32)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.3), optax.adam(2e-2, b1=0.7))


def sample_spirals(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return values indexed by series, time and channel (time, x, y), and whether each series is clockwise."""
    is_clockwise = rng.permutation(count) < count // 2
    angle = rng.uniform(0, 2 * np.pi, (count, 1)) + TIMES
    x, y = np.array([np.cos(angle) * np.where(is_clockwise, -1, 1)[:, None], np.sin(angle)]) / (1 + TIMES / 2)
    x, y = rng.normal([x, y], 0.01)
    return np.stack([np.broadcast_to(TIMES, x.shape), x, y], -1).astype(np.float32), is_clockwise


def _compute_logits(model: NeuralCde, values: Any) -> Any:
    return model.outputs(jax.vmap(paths.natural, (None, 0))(jax.numpy.asarray(TIMES), values))[:, 0]


def _compute_loss(model: NeuralCde, values: Any, labels: Any) -> Any:
    return optax.sigmoid_binary_cross_entropy(_compute_logits(model, values), labels).mean()


def _update_model(model: NeuralCde, optimizer_state: Any, values: Any, labels: Any) -> tuple[Any, Any]:
    updates, optimizer_state = OPTIMIZER.update(jax.grad(_compute_loss)(model, values, labels), optimizer_state)
    return optax.apply_updates(model, updates), optimizer_state


def measure_accuracy(seed: int) -> float:
    """Train a model, and return its accuracy on new spirals."""
    rng = np.random.default_rng(seed)
    values, labels = sample_spirals(TRAIN_SERIES_COUNT, rng)
    model = NeuralCde(3, HIDDEN_SIZE, WIDTH, 1, rng)
    update_model = jax.jit(_update_model, compiler_options=get_cpu_compiler_options())
    compute_logits = jax.jit(_compute_logits, compiler_options=get_cpu_compiler_options())
    state = jax.jit(OPTIMIZER.init)(model)
    for _ in range(EPOCH_COUNT):
        for batch in rng.permutation(TRAIN_SERIES_COUNT).reshape(-1, BATCH_SIZE):
            model, state = update_model(model, state, values[batch], labels[batch].astype(np.float32))
    values, labels = sample_spirals(TEST_SERIES_COUNT, rng)
    return float(((np.asarray(compute_logits(model, values)) > 0) == labels).mean())


def run_experiment(output_directory: Path) -> str:
    """Plot one spiral of each class, and return a summary of the accuracy over five seeds."""
    from jumpflow import palette, plots  # Imported here so that running this module does not load Matplotlib.

    figure, (row,) = plots.create_figure(1, 2, (7, 3.5))
    for axes, values, is_clockwise in zip(row, *sample_spirals(2, np.random.default_rng(0)), strict=True):
        axes.plot(values[:, 1], values[:, 2], color=palette.SERIES_COLORS[int(is_clockwise)])
        axes.set(title="clockwise" if is_clockwise else "anticlockwise", xlabel="x", ylabel="y", aspect="equal")
    plots.save(figure, output_directory / "spiral.png")
    accuracies = [measure_accuracy(seed) for seed in range(5)]
    return (
        f"Median accuracy on {TEST_SERIES_COUNT:,} test series: {np.median(accuracies):.1%} "
        f"(five seeds: {', '.join(f'{accuracy:.1%}' for accuracy in accuracies)}). Published: 98.4%.\n"
    )


if __name__ == "__main__":
    print(f"Test accuracy: {measure_accuracy(seed=0):.1%}")
