"""The errors that jumpflow raises on purpose, and the parameter references in their messages."""

import json
import re
from collections.abc import Callable
from typing import Any

_REFERENCE = re.compile("\x1e([^\x1e\x1f]*)\x1f")
LAYOUT_PARAMETERS = {
    "columns",
    "missing",
    "categories",
    "date_order",
    "timezone",
    "decimal",
    "ignore",
    "covariates",
    "lloq",
    "uloq",
}

type ParameterFormatter = Callable[[str, Any], str]


def cite_parameter(name: str, value: Any = None) -> str:
    """Return a reference to the Python parameter `name`, for use inside an error message.

    Each interface renders the reference in its own syntax: `cite_parameter("date_order", "dmy")` becomes
    `Layout(date_order='dmy')` in Python and `--date-order dmy` on the command line.
    """
    return f"\x1e{json.dumps([name, value], default=str)}\x1f"


def format_python_parameter(name: str, value: Any) -> str:
    """Render a parameter reference as Python syntax."""
    if name in LAYOUT_PARAMETERS:
        return f"Layout.{name}" if value is None else f"Layout({name}={value!r})"
    return f"`{name}`" if value is None else f"{name}={value!r}"


class JumpflowError(ValueError):
    """An error that the user can correct. The message names the cause and the remedy.

    Attributes:
        template: The message with its `cite_parameter` references unrendered.
    """

    def __init__(self, template: str):
        self.template = template
        super().__init__(self.render_message(format_python_parameter))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.template,)

    def render_message(self, format_parameter: ParameterFormatter) -> str:
        """Return the message, with each parameter reference rendered by `format_parameter(name, value)`."""

        def render_reference(match: re.Match[str]) -> str:
            try:
                return format_parameter(*json.loads(match[1]))
            except (ValueError, TypeError):  # The delimiters came from the user's own text.
                return match[0]

        return _REFERENCE.sub(render_reference, self.template)


class TableError(JumpflowError):
    """A table cannot be read as given."""


class ModelFileError(JumpflowError):
    """A file is not a complete model in a known format."""


class LimitError(JumpflowError):
    """The input exceeds one of the limits in `jumpflow.limits`."""


class TrainingError(JumpflowError):
    """Training did not produce finite parameters."""


class JobError(JumpflowError):
    """Another process of a distributed fit has stopped."""
