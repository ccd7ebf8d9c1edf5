"""The population parameters as one unconstrained vector, and the distribution of subjects' vectors that it gives."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np

from jumpflow.estimation.design import Design
from jumpflow.estimation.residuals import CORRELATION_TIME, RESIDUAL_NAMES, ErrorParameters, list_residual_parameters
from jumpflow.models.mechanistic.binding import BoundModel
from jumpflow.models.mechanistic.scope import unconstrain_value
from jumpflow.models.mechanistic.structure import HIDDEN_UNITS

# The weak priors of `random.regularize`, and of the residual's autocorrelation.
EFFECT_SD_PRIOR_CENTER, LOG_SD_PRIOR_SD, CORRELATION_PRIOR_SD = 0.3, 0.8, 0.6
RESIDUAL_PRIOR_SDS = (2.5, 1.0, 2.0, 2.0)

type Kind = Literal["typical", "covariate", "weight", "sd", "occasion_sd", "correlation", "residual"]

# For each kind of random effect, the fields of a `Parameter` that enable it and that hold its initial variance.
_EFFECT_FIELDS: dict[Kind, tuple[str, str]] = {
    "sd": ("random", "variance"),
    "occasion_sd": ("occasion", "occasion_variance"),
}


class Entry(NamedTuple):
    """One element of the population vector.

    Attributes:
        position: That of its parameter, covariate term, network weight or residual parameter, according to `kind`.
        partner: For a correlation, the other parameter.
    """

    name: str
    kind: Kind
    position: int
    initial: float
    is_fixed: bool = False
    prior_mean: float = 0.0
    prior_sd: float = math.inf
    partner: int = 0


@dataclass(frozen=True)
class PopulationLayout:
    """The meaning of each element of the population vector `theta`.

    Attributes:
        floors: By output, as in `ErrorParameters`.
        network_sds: The prior deviation of each network's output weights. At 0 the network is off.
    """

    model: BoundModel
    floors: list[float]
    median_interval: float
    network_sds: list[float]

    @cached_property
    def entries(self) -> list[Entry]:
        return [*self._list_mean_entries(), *self._list_variance_entries(), *self._list_residual_entries()]

    @cached_property
    def is_free(self) -> np.ndarray:
        return np.array([not entry.is_fixed for entry in self.entries], bool)

    @cached_property
    def prior(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and precision of each element's normal prior. The precision is 0 where there is none."""
        mean, sd = np.array([(entry.prior_mean, entry.prior_sd) for entry in self.entries]).T
        return mean, np.where(self.is_free, sd, np.inf) ** -2.0

    def find_entries(self, *kinds: Kind) -> np.ndarray:
        return np.flatnonzero([entry.kind in kinds for entry in self.entries])

    def find_hidden_weights(self) -> np.ndarray:
        """Return the entries of the networks' weights other than the output weights."""
        hidden = {
            index
            for weights in self.model.structure.network_slices
            for index in range(weights.start + HIDDEN_UNITS, weights.stop)
        }
        return np.flatnonzero([entry.kind == "weight" and entry.position in hidden for entry in self.entries])

    def get_errors(self, theta: np.ndarray) -> ErrorParameters:
        return ErrorParameters.from_vector(
            self.model.outputs, np.array(self.floors), theta[self.find_entries("residual")]
        )

    def build_mean_map(self, design: Design) -> np.ndarray:
        """Return, by subject, the matrix that maps the leading elements of `theta` to the subject's mean vector."""
        structure, means = design.structure, self.find_entries("typical", "covariate", "weight")
        matrix = np.zeros((design.subject_count, structure.core_size + len(structure.varying_terms), len(means)))
        terms_vary = len(structure.varying_terms) > design.occasion_count * len(self.model.occasion_parameters)
        for column, entry in enumerate(self.entries[: len(means)]):
            if entry.kind == "covariate":
                matrix[:, self.model.terms[entry.position].parameter, column] = design.term_values[:, entry.position]
                if terms_vary and design.features.values[:, structure.varying_terms[entry.position].feature].any():
                    matrix[:, structure.core_size + entry.position, column] = 1
            else:
                matrix[:, entry.position, column] = 1
        return matrix

    def find_random_elements(self, design: Design) -> np.ndarray:
        """Return the elements of a subject's vector that have random effects: between subjects, then by occasion."""
        size = design.structure.core_size + len(design.structure.varying_terms)
        occasion_size = design.occasion_count * len(self.model.occasion_parameters)
        return np.array(
            [*(self.entries[index].position for index in self.find_entries("sd")), *range(size - occasion_size, size)],
            int,
        )

    def compute_omega(self, theta: np.ndarray, occasion_count: int) -> np.ndarray:
        """Return the covariance of the random effects. A correlation's entry is an element of its Cholesky factor."""
        subject_entries = self.find_entries("sd")
        position = {self.entries[index].position: row for row, index in enumerate(subject_entries)}
        sd = np.exp(np.append(theta[subject_entries], np.tile(theta[self.find_entries("occasion_sd")], occasion_count)))
        factor = np.eye(len(sd))
        for index in self.find_entries("correlation"):
            factor[position[self.entries[index].position], position[self.entries[index].partner]] = theta[index]
        factor *= (sd / np.linalg.norm(factor, axis=1))[:, None]
        return factor @ factor.T

    def get_vector_scales(self, design: Design) -> np.ndarray:
        """Return the size of a large change in each element of a subject's vector."""
        scales = np.ones(design.structure.core_size + len(design.structure.varying_terms))
        for index, parameter in enumerate(self.model.equations.parameters.values()):
            if parameter.transform == "none":
                scales[index] = max(abs(parameter.initial), parameter.prior[1] if parameter.prior else 0) or 1
        for weights, sd in zip(design.structure.network_slices, self.network_sds, strict=True):
            scales[weights.start : weights.start + HIDDEN_UNITS] = sd or 1
        for index, term in enumerate(design.structure.varying_terms, design.structure.core_size):
            scales[index] = scales[term.parameter] / max(np.abs(design.features.values[:, term.feature]).max(), 1)
        return scales

    def _list_mean_entries(self) -> list[Entry]:
        entries, parameters = [], self.model.equations.parameters
        for index, (name, parameter) in enumerate(parameters.items()):
            center, sd = parameter.prior or (parameter.initial, math.inf)
            initial, mean = (unconstrain_value(value, parameter.transform) for value in (parameter.initial, center))
            entries.append(Entry(name, "typical", index, initial, parameter.fixed, mean, sd))
        for index, (parameter_index, text, _, coefficient) in enumerate(self.model.terms):
            name = f"{list(parameters)[parameter_index]}: {text}"
            entries.append(
                Entry(
                    name,
                    "covariate",
                    index,
                    coefficient.initial,
                    coefficient.fixed,
                    *(coefficient.prior or (0, math.inf)),
                )
            )
        structure = self.model.structure
        for number, (network, weights, sd) in enumerate(
            zip(structure.networks, structure.network_slices, self.network_sds, strict=True)
        ):
            # The hidden units start with thresholds spread over the standardised inputs.
            hidden = np.random.default_rng(number).normal(0, 1, (HIDDEN_UNITS, 1 + len(network.arguments)))
            hidden[:, 1:] *= 1.3 / np.linalg.norm(hidden[:, 1:], axis=1, keepdims=True)
            hidden[:, 0] = np.linspace(-1.4, 1.4, HIDDEN_UNITS) * np.sign(hidden[:, 1])
            for offset, value in enumerate([*np.zeros(HIDDEN_UNITS), *hidden.ravel()]):
                prior_sd = sd if offset < HIDDEN_UNITS else 0.7
                entries.append(
                    Entry(f"nn{number + 1}[{offset}]", "weight", weights.start + offset, value, not sd, value, prior_sd)
                )
        return entries

    def _list_variance_entries(self) -> list[Entry]:
        equations, entries = self.model.equations, []
        names, is_regularized = list(equations.parameters), equations.random.regularize
        for kind, (flag, field) in _EFFECT_FIELDS.items():
            for index, (name, parameter) in enumerate(equations.parameters.items()):
                if getattr(parameter, flag):
                    log_sd = math.log(getattr(parameter, field)) / 2
                    center = log_sd if parameter.transform == "none" else math.log(EFFECT_SD_PRIOR_CENTER)
                    prior = (center, LOG_SD_PRIOR_SD if is_regularized else math.inf)
                    entries.append(Entry(f"{field}({name})", kind, index, log_sd, False, *prior))
        for group in equations.random.correlated:
            for first, second in combinations(sorted(map(names.index, group)), 2):
                name = f"correlation({names[first]}, {names[second]})"
                sd = CORRELATION_PRIOR_SD if is_regularized else math.inf
                entries.append(Entry(name, "correlation", second, 0.0, prior_sd=sd, partner=first))
        return entries

    def _list_residual_entries(self) -> list[Entry]:
        entries = []
        for index, (output, component) in enumerate(list_residual_parameters(self.model.outputs)):
            name = f"{RESIDUAL_NAMES[component]}({self.model.variable_names[output]})"
            initial = math.log((self.floors[output] / 5, 0.2, 2 * self.median_interval, 1)[component])
            has_prior = component >= CORRELATION_TIME or self.model.equations.random.regularize
            sd = RESIDUAL_PRIOR_SDS[component] if has_prior else math.inf
            entries.append(Entry(name, "residual", index, initial, False, initial, sd))
        return entries
