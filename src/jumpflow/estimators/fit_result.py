"""The interface between `Forecaster` and the fitter of a model family."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from jumpflow.prediction.holdout import HeldOutForecasts
from jumpflow.prediction.predictor import Predictor
from jumpflow.progress import ProgressCallback
from jumpflow.training.config import FitConfig
from jumpflow.training.profile import DataProfile
from jumpflow.training.schedule import TrainingHistory
from jumpflow.training.training_data import TrainingData


@dataclass(frozen=True)
class ComparedModel:
    """A candidate of model selection. Scores are comparable within one `comparison`, and lower is better."""

    comparison: str
    candidate: str
    metric: str
    score: float
    chosen: bool


@dataclass(frozen=True)
class FitResult:
    """How a forecaster was fitted.

    Attributes:
        held_out: By variable, the RMSE of the `model`, the `last value` and the `mean`, of logarithms on a log scale.
        notes: What was chosen, and whether the fit converged.
        comparisons: The candidates that were fitted to choose this model.
    """

    profile: DataProfile
    objective: str
    objective_reason: str
    history: TrainingHistory
    held_out: dict[str, dict[str, float]]
    notes: list[str] = field(default_factory=list)
    comparisons: list[ComparedModel] = field(default_factory=list)

    def compute_error_ratio(self) -> float:
        """Return the held-out error relative to that of the better baseline, as a geometric mean over the variables."""
        ratios = [
            (errors["model"] + 1e-12) / (min(errors["last value"], errors.get("mean", math.inf)) + 1e-12)
            for errors in self.held_out.values()
        ]
        return statistics.geometric_mean(ratios or [1])

    def format_held_out_errors(self) -> list[str]:
        is_logarithmic = {variable.name: variable.floor is not None for variable in self.profile.scaler.variables}
        lines = []
        for name, errors in self.held_out.items():
            baseline = min(errors.keys() - {"model"}, key=errors.__getitem__)
            label = f"log {name}" if is_logarithmic[name] else name
            error, baseline_error = errors["model"], errors[baseline]
            line = f"Held-out RMSE of {label}: {error:.3g}, against {baseline_error:.3g} for its {baseline}."
            if error > baseline_error:
                line += f" The model is worse than the {baseline}: do not rely on it."
            lines.append(line)
        return lines


class Candidate(NamedTuple):
    """A fitted model, with its forecasts of the held-out cases."""

    predictor: Predictor
    result: FitResult
    forecasts: HeldOutForecasts


class Fitter(Protocol):
    """Fits one family's model `definition`."""

    def __call__(
        self, definition: Any, data: TrainingData, profile: DataProfile, config: FitConfig, progress: ProgressCallback
    ) -> Candidate: ...
