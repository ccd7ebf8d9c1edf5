"""The equation file: its schema, and its TOML form."""

__lazy_modules__ = ["tomlkit"]

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomlkit
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from jumpflow.atomic_write import PathLike
from jumpflow.errors import JumpflowError

MAX_FILE_SIZE = 200_000
MAX_PARAMETERS = 100
MAX_STATES = 30
MAX_DEFINITIONS = 200

type Transform = Literal["log", "logit", "none"]
type ErrorModel = Literal["additive", "proportional", "combined", "lognormal", "shifted-lognormal"]


def _wrap_value(key: str) -> BeforeValidator:
    """Let a bare value stand for a table that holds it under `key`."""
    return BeforeValidator(lambda value: value if isinstance(value, dict | BaseModel) else {key: value})


_Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_Positive = Annotated[float, Field(gt=0)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Coefficient(_Section):
    """The effect of one covariate term on a parameter's transformed value."""

    initial: float = 0.0
    fixed: bool = False
    prior: tuple[float, _Positive] | None = None


class Parameter(_Section):
    """A structural parameter. Effects are normal, and add on the transformed scale.

    Attributes:
        prior: A center on the parameter's own scale, and a standard deviation on the transformed scale.
        variance, occasion_variance: The initial variances of the effects between subjects and between occasions.
        covariates: Coefficients by term. A term is an expression of covariates.
    """

    initial: float = 1.0
    transform: Transform = "log"
    fixed: bool = False
    prior: tuple[float, _Positive] | None = None
    random: bool = False
    variance: _Positive = 0.1
    occasion: bool = False
    occasion_variance: _Positive = 0.05
    covariates: dict[str, Annotated[Coefficient, _wrap_value("initial")]] = Field({}, max_length=MAX_PARAMETERS)


class RandomEffects(_Section):
    """Options for the random effects.

    Attributes:
        correlated: Groups of parameters whose effects are correlated.
        occasion: The covariate whose changes start a new occasion.
        regularize: Whether variances and correlations get a weak prior.
    """

    correlated: list[list[str]] = []
    occasion: str | None = None
    regularize: bool = False


class State(_Section):
    """A state's derivative and initial value, the interventions that enter it, and how their doses are modified."""

    derivative: str | float
    initial: str | float = 0.0
    input: _Names = []
    lag: str | float | None = None
    bioavailability: str | float | None = None
    rate: str | float | None = None
    duration: str | float | None = None


class Output(_Section):
    """A variable's prediction and residual error. With `autocorrelated`, part of the residual persists in time."""

    prediction: str | float
    error: ErrorModel = "additive"
    autocorrelated: bool = False


class Equations(_Section):
    """A mechanistic model.

    Attributes:
        covariates: Column names by symbol, for columns whose names are not valid symbols.
        ignore: Interventions that have no effect.
    """

    ignore: _Names = []
    parameters: dict[str, Annotated[Parameter, _wrap_value("initial")]] = Field({}, max_length=MAX_PARAMETERS)
    random: RandomEffects = RandomEffects()
    covariates: dict[str, str] = {}
    definitions: dict[str, str | float] = Field({}, max_length=MAX_DEFINITIONS)
    states: dict[str, Annotated[State, _wrap_value("derivative")]] = Field(min_length=1, max_length=MAX_STATES)
    outputs: dict[str, Annotated[Output, _wrap_value("prediction")]] = Field(min_length=1, max_length=MAX_STATES)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Validate the tables of an equation file, or raise an error that names the key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            message = "this is not a known key" if problem["type"] == "extra_forbidden" else problem["msg"]
            raise JumpflowError(f"{'.'.join(map(str, problem['loc']))}: {message}.") from error

    @classmethod
    def read_file(cls, path: PathLike) -> Self:
        """Read a TOML file."""
        try:
            if Path(path).stat().st_size > MAX_FILE_SIZE:
                raise JumpflowError(f"an equation file has at most {MAX_FILE_SIZE:,} bytes.")
            return cls.from_dict(tomllib.loads(Path(path).read_text("utf-8-sig")))
        except (OSError, ValueError, RecursionError) as error:
            raise JumpflowError(f"{path}: {getattr(error, 'strerror', None) or error}") from error

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def format_toml(self) -> str:
        """Return an equation file, with one line for each parameter, state and output."""

        def convert_value(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            table = tomlkit.inline_table()
            table.update({key: convert_value(item) for key, item in value.items()})
            return table

        sections = self.to_dict().items()
        return tomlkit.dumps(
            {
                name: {k: convert_value(v) for k, v in body.items()} if isinstance(body, dict) else body
                for name, body in sections
            }
        )
