"""The schedule of minibatch training, and the history of its validation checks."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np

from jumpflow.errors import TrainingError
from jumpflow.training.objectives import LossAccumulator

MIN_LOSS_IMPROVEMENT = 0.03  # The loss is about the logarithm of the error.
NOISE_FREE_VARIANCE = 0.01  # Of the standardised errors.
MIN_STALLED_FRACTION, RETRY_FRACTION = 1 / 3, 1 / 4  # Of the steps that the stage has run.


@dataclass(frozen=True)
class TrainingSchedule:
    """The first `base_steps` of `steps` fit only the base parameters. A check runs every `validation_interval` steps.

    Attributes:
        weight_decay: Of the networks' matrices.
        noise_decay: The minimum weight decay if the base explains nothing. The loss must be a log standardised error.
        reading_count: The amount of data that the model's prior is weighed against.
        max_stalled_checks: A stage has converged after this many checks, and `MIN_STALLED_FRACTION` of its steps,
            without a gain above `tolerance`. The base stage then ends. The networks restart from their best weights
            for at least `retry_steps`, with a falling rate and a much stronger decay, unless that proves worse.
        extension_steps: The length of a second cycle, run if validation is still improving at the end.
    """

    steps: int
    validation_interval: int
    base_steps: int = 0
    learning_rate: float = 5e-3
    base_learning_rate: float = 3e-2
    weight_decay: float = 0.0
    reading_count: float = math.inf
    max_stalled_checks: int = 8
    retry_steps: int = 0
    first_step: int = 0
    extension_steps: int = 0
    noise_decay: float = 0.0
    tolerance: float = 0.0

    @property
    def max_steps(self) -> int:
        """An upper bound on the number of steps, including any extension or retry."""
        return self.steps + self.extension_steps + self.validation_interval

    def has_converged(self, history: "TrainingHistory") -> bool:
        """Return whether the stage of the last check in `history` has stopped improving."""
        step = history.steps[-1]
        start = 0 if step < self.base_steps else max(self.base_steps, self.first_step)
        stalled_steps = step - max(history.find_plateau_step(self.tolerance), start)
        min_steps = max(self.max_stalled_checks * self.validation_interval, MIN_STALLED_FRACTION * (step - start))
        return stalled_steps >= min_steps

    def shorten_base_stage(self, step: int) -> Self:
        """Return a schedule whose base stage ends at the first check after `step`."""
        saved_steps = max(self.base_steps - step - self.validation_interval, 0)
        return replace(self, steps=self.steps - saved_steps, base_steps=self.base_steps - saved_steps)

    def adapt_to_base_loss(self, loss: float) -> Self:
        """Return the networks' schedule. Noisier data get more weight decay and fewer steps."""
        unexplained_variance = math.exp(2 * min(0, loss))
        if self.noise_decay * unexplained_variance <= self.weight_decay:
            return self
        check_count = math.ceil(
            (self.steps - self.base_steps) / (1 + 3 * unexplained_variance) / self.validation_interval
        )
        steps = min(self.base_steps + check_count * self.validation_interval, self.steps)
        return replace(self, weight_decay=self.noise_decay * unexplained_variance, steps=steps)

    def build_extension_schedule(self) -> Self:
        steps = self.steps + self.extension_steps
        return replace(
            self,
            steps=steps,
            first_step=self.steps,
            extension_steps=0,
            max_stalled_checks=max(self.extension_steps // self.validation_interval // 2, 20),
        )

    def build_retry_schedule(self, step: int, loss: float) -> Self:
        """Return the schedule of the retry, which starts at `step`. A low `loss` leaves little noise to overfit."""
        noise_factor = min(math.exp(2 * min(loss, 0)) / NOISE_FREE_VARIANCE, 1)
        retry_steps = max(self.retry_steps, int(RETRY_FRACTION * (step - self.base_steps)))
        return replace(
            self,
            steps=min(step + retry_steps, self.steps + self.validation_interval),
            first_step=step,
            retry_steps=0,
            extension_steps=0,
            learning_rate=self.learning_rate / 2,
            weight_decay=max(noise_factor * max(10 * self.weight_decay, 1.0), self.weight_decay),
        )

    def compute_hyperparameters(self, step: int) -> np.ndarray:
        """Return the arguments of the compiled update at `step`, counted from 0."""
        is_base_stage = step < self.base_steps
        start = 0 if is_base_stage else max(self.base_steps, self.first_step)
        done, length = step - start, (self.base_steps if is_base_stage else self.steps) - start
        factor = min((done + 1) / min(20, length / 4 + 1), 1, (length - done) / (0.7 * length))
        rates = (self.base_learning_rate * factor, 0) if is_base_stage else (self.learning_rate * factor,) * 2
        averaging_window = max(min(self.validation_interval / 2, done / 4 + 1), 1)
        return np.array([step + 1, *rates, self.weight_decay, 1 / averaging_window, self.reading_count], np.float32)


@dataclass
class TrainingHistory:
    """The members' mean loss at each check.

    Attributes:
        skipped: The number of steps skipped for a non-finite loss.
        min_improvement: The margin by which checks after `base_steps` must beat those of the base alone.
        diverged_members: The members that diverged on long histories, and were replaced by their base models.
    """

    steps: list[int] = field(default_factory=list)
    training: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    skipped: int = 0
    base_steps: int = 0
    min_improvement: float = 0.0
    diverged_members: list[int] = field(default_factory=list)

    @property
    def best_index(self) -> int:
        """The check with the lowest validation loss."""
        return int(np.argmin(self._penalize_losses()))

    def find_plateau_step(self, tolerance: float) -> int:
        """Return the step of the first check whose loss is within `tolerance` of the lowest."""
        losses = self._penalize_losses()
        return self.steps[int(np.argmax(losses <= losses.min() + tolerance))]

    def _penalize_losses(self) -> np.ndarray:
        losses = np.add(self.validation, self.min_improvement * np.greater(self.steps, self.base_steps))
        return np.nan_to_num(losses, nan=np.inf, posinf=np.inf)

    @property
    def is_improving(self) -> bool:
        """Whether the last third of the checks improved the loss by `MIN_LOSS_IMPROVEMENT`."""
        earlier = self.validation[: -len(self.validation) // 3]
        return bool(self.validation[self.best_index] < np.fmin.reduce(earlier, initial=np.inf) - MIN_LOSS_IMPROVEMENT)

    def is_retry_diverging(self, first_step: int) -> bool:
        """Return whether a retry that started after `first_step` is worsening, and is clearly behind the best."""
        if not 0 < first_step < self.steps[-1]:
            return False
        return self.validation[-1] > max(
            self.validation[-2], self.validation[self.best_index] + MIN_LOSS_IMPROVEMENT / 3
        )

    def record_check(self, step: int, losses: Any, totals: list[LossAccumulator]) -> None:
        """Add a check, from the members' `losses` since the last one and their `totals` on each validation batch."""
        if not np.isfinite(losses).any() and not np.isfinite(self.training).any():
            raise TrainingError("The loss was not finite in any batch. Look for extreme values in the tables.")
        pooled = jax.tree.map(lambda *parts: np.sum(parts, (0, 1), np.float64), *totals)
        self.skipped += int((~np.isfinite(losses)).any(1).sum())
        self.steps.append(step)
        self.training.append(float(np.ma.masked_invalid(losses).mean() or 0))
        self.validation.append(float(pooled.compute_loss(is_training=False, xp=np)))

    def format_summary(self) -> str:
        return f"Trained for {self.steps[-1]:,} steps, and kept the weights of step {self.steps[self.best_index]:,}."
