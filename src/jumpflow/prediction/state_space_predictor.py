"""The `Predictor` of a state-space ensemble, and the process parameters that summarise it."""

__lazy_modules__ = ["scipy"]

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy import special

from jumpflow.core.devices import use_cpu_float64
from jumpflow.core.parameters import unstack_members
from jumpflow.data.records import Records
from jumpflow.errors import JumpflowError
from jumpflow.estimation.state_space.prediction_errors import CHUNK_LENGTH, Gains, Rows, compute_scores
from jumpflow.models.state_space.model import GAIN, OFFSET, StateSpaceModel
from jumpflow.prediction.ensemble.predictor import EnsemblePredictor
from jumpflow.prediction.ensemble.simulation import count_members
from jumpflow.prediction.parameter_table import PARAMETER_TABLE, build_parameter_row
from jumpflow.prediction.step_shape import describe_step_shape

STEP_SIZE = 0.2  # In standard deviations of the input.


@dataclass(frozen=True)
class StateSpacePredictor(EnsemblePredictor):
    ensemble: StateSpaceModel

    @property
    def extrapolates_doses(self) -> bool:
        return not self.ensemble.plant.hidden_bias.size

    def export_state(self) -> tuple[dict[str, Any], Any]:
        values, arrays = super().export_state()
        return values | {
            "family": "state-space",
            "order": self.ensemble.order,
            "width": self.ensemble.plant.hidden_bias.shape[-1],
        }, arrays

    def tabulate_parameters(self, records: Records | None, level: float) -> pl.DataFrame:
        """Standard errors come from the members, as in a jackknife."""
        if records is not None:
            raise JumpflowError("A state-space model lists only the parameters that all series share. Omit the tables.")
        count = count_members(self.ensemble)
        members = unstack_members(self.ensemble)
        z_score, rows = special.stdtrit(max(count - 1, 1), (1 + level) / 2), []
        noise = [self._describe_noise(member) for member in members]
        columns = self._describe_responses(members) | {key: np.array([each[key] for each in noise]) for key in noise[0]}
        for (name, kind), values in columns.items():
            sd = values.std() * np.sqrt((self.config.fold_count - 1) * count / max(count - 1, 1))
            row = build_parameter_row(name, kind, float(np.median(values)), sd, z_score)
            rows.append(row if name.startswith("gain") or row[4] is None else (*row[:4], max(row[4], 0), row[5]))
        sizes = {"order": self.ensemble.order, "network_units": self.ensemble.plant.hidden_bias.shape[-1]}
        return pl.DataFrame(
            rows + [build_parameter_row(name, "fit", size, None, 0) for name, size in sizes.items()],
            PARAMETER_TABLE,
            orient="row",
        )

    def _describe_responses(self, members: list[StateSpaceModel]) -> dict[tuple[str, str], np.ndarray]:
        """Return the members' values of each step response's parameters, by name and kind."""
        scaler, values = self.profile.scaler, {}
        for index, intervention in enumerate(scaler.intervention_names):
            steps = [_simulate_step(member, index, self.profile.spec.covariates) for member in members]
            for column, variable in enumerate(scaler.variables):
                curves = [(times, responses[:, column]) for times, responses in steps]
                gains = np.array([response[-1] for _, response in curves]) * variable.scale / scaler.rate_units[index]
                for name, estimates in ({"gain": gains} | describe_step_shape(curves, scaler.median_interval)).items():
                    values[f"{name}({intervention} -> {variable.name})", "derived"] = estimates
        return values

    def _describe_noise(self, model: StateSpaceModel) -> dict[tuple[str, str], float]:
        scaler, values = self.profile.scaler, {}
        for variable, white, sds in zip(
            scaler.variables, np.exp(model.noise.log_white_sd), np.exp(model.noise.log_sd).T, strict=True
        ):
            values[f"noise_sd({variable.name})", "residual"] = white * variable.scale
            values[f"disturbance_sd({variable.name})", "residual"] = np.linalg.norm(sds[:OFFSET]) * variable.scale
            if sds[GAIN] > 1e-4:
                values[f"variance(offset of {variable.name})", "variance"] = (sds[OFFSET] * variable.scale) ** 2
                values[f"variance(relative gain of {variable.name})", "variance"] = sds[GAIN] ** 2
        return values


def _simulate_step(model: StateSpaceModel, index: int, covariate_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return times, and the response per unit rate to a small step from equilibrium at the inputs' means."""
    plant, scales, count = model.plant, model.scales, 8 * CHUNK_LENGTH
    damping = np.exp(plant.log_damping)
    slowest = (np.maximum(2 * damping, 1 / damping) * np.exp(-plant.log_frequency)).max()
    # The readings do not determine the response within one median interval. A network's output is held over each step,
    # so its fit is not valid at longer steps either.
    elapsed = 1.0 if plant.hidden_bias.size else float(np.clip(10 * slowest / count, 1, 25))
    rate, size = np.tile(scales.input_center, (2 * count, 1)), STEP_SIZE * float(scales.input_scale[index])
    rate[count:, index] += size
    shape, is_start = (2 * count, len(plant.intercept)), np.arange(2 * count) == 0
    rows = Rows(
        is_start,
        np.zeros_like(is_start),
        elapsed * ~is_start,
        rate,
        np.zeros((2 * count, covariate_count)),
        0 * rate,
        np.zeros(shape),
        np.ones(shape, bool),
        ~is_start,
    )
    gains = Gains(
        np.zeros((2 * count, model.order + model.noise.log_sd.size, shape[1])),
        np.tile(-np.eye(shape[1]), (2 * count, 1, 1)),
    )
    with use_cpu_float64():
        outputs = compute_scores(model, rows, gains)[0]
    return elapsed * np.arange(1, count + 1), (outputs[count:] - outputs[count - 1]) / size
