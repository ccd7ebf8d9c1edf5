"""The library of drug models that `compartment` searches. Each choice of options is written out as `Equations`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from jumpflow.models.mechanistic.equations import Equations

LOG_PRIOR_SD = 3.0
ALLOMETRIC_PRIOR_SD = 0.2
TRANSIT_COUNT = 3

type Route = Literal["direct", "first-order", "lagged", "transit"]
type Mechanism = Literal["direct", "effect compartment", "production", "loss"]


@dataclass(frozen=True)
class Disposition:
    """How doses become one concentration.

    Attributes:
        variable: The concentration's name, or `None` if it is not measured. Its volume is then 1.
        suffix: Distinguishes its symbols from those of other concentrations.
        routes: By intervention. Those that are absent do not contribute.
        zero_order: The interventions whose infusion time is estimated.
        volume, elimination_rate, absorption_rate, concentration: Orders of magnitude, which center the priors.
    """

    variable: str | None
    suffix: str
    routes: dict[str, Route]
    zero_order: tuple[str, ...]
    volume: float
    elimination_rate: float
    absorption_rate: float
    concentration: float
    compartment_count: int = 1
    elimination: Literal["linear", "saturable", "neural"] = "linear"
    is_autocorrelated: bool = False

    def describe_structure(self) -> str:
        routes = " and ".join(dict.fromkeys(self.routes.values()))
        return f"{self.compartment_count}-compartment, {routes} input, {self.elimination} elimination"


@dataclass(frozen=True)
class Response:
    """How the concentration with the suffix `driver` changes another variable, through a saturating function.

    Attributes:
        sign: 1 if the drug raises the variable, -1 if it lowers it.
        is_positive: Whether the variable stays positive. The effect is then relative to the baseline.
        baseline, spread, rate, concentration: Orders of magnitude, which center the priors.
    """

    variable: str
    suffix: str
    driver: str
    sign: int
    mechanism: Mechanism
    is_positive: bool
    baseline: float
    spread: float
    rate: float
    concentration: float
    is_sigmoid: bool = False
    is_autocorrelated: bool = False

    @property
    def is_inhibition(self) -> bool:
        return self.is_positive and (self.sign < 0) != (self.mechanism == "loss")

    def describe_structure(self) -> str:
        action = "inhibited" if self.is_inhibition or (not self.is_positive and self.sign < 0) else "stimulated"
        return (
            f"turnover with {action} {self.mechanism}"
            if self.mechanism in ("production", "loss")
            else f"{self.mechanism}, {action}"
        )


@dataclass(frozen=True)
class DrugModel:
    """A member of the library.

    Attributes:
        weight_term: The logarithm of relative body weight, for allometric scaling.
        covariate_priors: By parameter and covariate term, the prior deviation of its coefficient.
        covariate_columns: Column names by symbol, as in `Equations.covariates`.
        is_correlated: Whether the random effects of each disposition are correlated.
    """

    dispositions: tuple[Disposition, ...]
    responses: tuple[Response, ...] = ()
    weight_term: str | None = None
    covariate_priors: dict[str, dict[str, float]] = field(default_factory=dict)
    covariate_columns: dict[str, str] = field(default_factory=dict)
    is_correlated: bool = False

    def describe_structure(self) -> str:
        parts: list[Disposition | Response] = [*self.dispositions, *self.responses]
        return "; ".join(f"{part.variable}: {part.describe_structure()}" for part in parts if part.variable)

    def describe_variant(self) -> str:
        """Return `describe_structure`, followed by the options that a search varies within one structure."""
        parts: list[Disposition | Response] = [*(self.responses or self.dispositions)]
        terms = dict.fromkeys(term for priors in self.covariate_priors.values() for term in priors)
        options = {
            "sigmoid effect": any(response.is_sigmoid for response in self.responses),
            "autocorrelated residual": any(part.is_autocorrelated for part in parts),
            "correlated random effects": self.is_correlated,
            f"covariate terms {', '.join(terms)}": bool(terms),
        }
        return "; ".join([self.describe_structure(), *(name for name, is_used in options.items() if is_used)])

    def build_equations(self, intervention_names: list[str]) -> Equations:
        tables: dict[str, Any] = {name: {} for name in ("parameters", "definitions", "states", "outputs")}
        groups = []
        for disposition in self.dispositions:
            earlier = set(tables["parameters"])
            _add_disposition(tables, disposition, self.weight_term)
            groups.append(
                [name for name, entry in tables["parameters"].items() if entry["random"] and name not in earlier]
            )
        for response in self.responses:
            _add_response(tables, response)
        for name, priors in self.covariate_priors.items():
            tables["parameters"][name]["covariates"] |= {term: {"prior": (0.0, sd)} for term, sd in priors.items()}
        ignored = [name for name in intervention_names if not any(name in part.routes for part in self.dispositions)]
        random = {"regularize": True, "correlated": groups if self.is_correlated else []}
        return Equations.from_dict(tables | {"random": random, "ignore": ignored, "covariates": self.covariate_columns})


def _add_parameter(
    tables: dict[str, Any], name: str, center: float, sd: float = LOG_PRIOR_SD, random: bool = True, **fields: Any
) -> str:
    center = float(f"{center:.3g}")
    tables["parameters"][name] = {"initial": center, "prior": (center, sd), "random": random, "covariates": {}} | fields
    return name


def _add_disposition(tables: dict[str, Any], part: Disposition, weight_term: str | None) -> None:
    suffix, states = part.suffix, tables["states"]

    def add_scaled(name: str, center: float, exponent: float) -> str:
        covariates = (
            {weight_term: {"initial": exponent, "prior": (exponent, ALLOMETRIC_PRIOR_SD)}}
            if weight_term and part.variable
            else {}
        )
        return _add_parameter(tables, name + suffix, center, covariates=covariates)

    central, concentration, clearance = f"central{suffix}", f"conc{suffix}", part.volume * part.elimination_rate
    elimination = f"{add_scaled('cl', clearance, 0.75)} * {concentration}"
    tables["definitions"][concentration] = (
        f"{central} / {add_scaled('v', part.volume, 1.0)}" if part.variable else central
    )
    if part.elimination == "saturable":
        elimination += (
            f" / (1 + {concentration} / {_add_parameter(tables, f'km{suffix}', 3 * part.concentration, random=False)})"
        )
    elif part.elimination == "neural":
        # The clearance stays within a factor of e² of `cl`, so the drug still washes out.
        elimination += f" * exp(2 * tanh(nn({concentration}) / 2))"
    states[central] = {
        "derivative": f"-{elimination}",
        "input": [name for name, route in part.routes.items() if route == "direct"],
    }
    if set(states[central]["input"]) & set(part.zero_order):
        states[central]["duration"] = _add_parameter(tables, f"duration{suffix}", 1 / part.absorption_rate)
    for number in range(1, part.compartment_count):
        peripheral, size = f"peripheral{number}{suffix}", 3.0 ** (number - 1)
        exchange = add_scaled(f"q{number}", clearance / size, 0.75)
        flow = f"{exchange} * ({concentration} - {peripheral} / {add_scaled(f'vp{number}', part.volume * size, 1.0)})"
        states[peripheral] = {"derivative": flow}
        states[central]["derivative"] += f" - {flow}"
    absorbed = [name for name, route in part.routes.items() if route != "direct"]
    for index, name in enumerate(absorbed):
        label = (str(index + 1) if len(absorbed) > 1 else "") + suffix
        entry = _add_absorption(tables, part, part.routes[name], label)
        entry["input"] = [name]
        states[central]["derivative"] += f" + ka{label} * depot{label}"
        if index or states[central]["input"]:  # Bioavailability is relative to the first route.
            entry["bioavailability"] = _add_parameter(tables, f"f{label}", 1.0, 2.0)
        if name in part.zero_order:
            entry["duration"] = _add_parameter(tables, f"duration_in{label}", 1 / part.absorption_rate)
    if part.variable:
        tables["outputs"][part.variable] = {
            "prediction": concentration,
            "error": "shifted-lognormal",
            "autocorrelated": part.is_autocorrelated,
        }


def _add_absorption(tables: dict[str, Any], part: Disposition, route: Route, label: str) -> dict[str, Any]:
    """Add a depot, and return the state that its doses enter."""
    states, depot = tables["states"], f"depot{label}"
    outflow = f"{_add_parameter(tables, f'ka{label}', part.absorption_rate, 1.5)} * {depot}"
    inflow = ""
    chain = [f"transit{number + 1}_{label}".rstrip("_") for number in range(TRANSIT_COUNT * (route == "transit"))]
    for state in chain:
        transfer = f"{_add_parameter(tables, f'ktr{label}', 2 * TRANSIT_COUNT * part.absorption_rate, 1.5)} * {state}"
        states[state], inflow = {"derivative": f"{inflow} - {transfer}".strip()}, transfer
    states[depot] = {"derivative": f"{inflow} - {outflow}" if inflow else f"-{outflow}"}
    if route == "lagged":
        states[depot]["lag"] = _add_parameter(tables, f"tlag{label}", 0.4 / part.absorption_rate, 1.5)
    return states[[*chain, depot][0]]


def _add_response(tables: dict[str, Any], part: Response) -> None:
    suffix, driver = part.suffix, f"conc{part.driver}"
    if part.is_positive:
        baseline = _add_parameter(tables, f"baseline{suffix}", part.baseline, 1.0, variance=0.02)
    else:
        baseline = _add_parameter(
            tables, f"baseline{suffix}", part.baseline, 3 * part.spread, transform="none", variance=part.spread**2 / 4
        )
    if part.mechanism == "effect compartment":
        rate = _add_parameter(tables, f"ke0{suffix}", part.rate)
        tables["states"][f"biophase{suffix}"] = {"derivative": f"{rate} * ({driver} - biophase{suffix})"}
        driver = f"biophase{suffix}"
    potency = _add_parameter(tables, f"c50{suffix}", part.concentration)
    if part.is_sigmoid:
        hill = _add_parameter(tables, f"hill{suffix}", 1.0, 0.7, random=False)
        tables["definitions"][f"occupancy{suffix}"] = f"1 - 1 / (1 + (max({driver}, 0) / {potency})^{hill})"
    else:
        tables["definitions"][f"occupancy{suffix}"] = f"{driver} / ({potency} + {driver})"
    if part.is_inhibition:
        maximum = _add_parameter(tables, f"imax{suffix}", 0.8, 2.0, random=False, transform="logit")
        factor = f"(1 - {maximum} * occupancy{suffix})"
    else:
        size = 2 * part.spread / (part.baseline if part.is_positive else 1)
        effect = f"{_add_parameter(tables, f'emax{suffix}', size, 2.0)} * occupancy{suffix}"
        factor = f"(1 + {effect})"
    target = f"{baseline} * {factor}" if part.is_positive else f"{baseline} {'+' if part.sign > 0 else '-'} {effect}"
    if part.mechanism in ("production", "loss"):
        state, rate = f"response{suffix}", _add_parameter(tables, f"kout{suffix}", part.rate)
        imbalance = f"{target} - {state}" if part.mechanism == "production" else f"{baseline} - {factor} * {state}"
        tables["states"][state], target = {"derivative": f"{rate} * ({imbalance})", "initial": baseline}, state
    error = "shifted-lognormal" if part.is_positive else "additive"
    tables["outputs"][part.variable] = {"prediction": target, "error": error, "autocorrelated": part.is_autocorrelated}
