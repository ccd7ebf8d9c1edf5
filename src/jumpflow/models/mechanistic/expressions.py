"""Arithmetic expressions as data. They are parsed against a whitelist and interpreted, and never run as code."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jumpflow.errors import JumpflowError

MAX_LENGTH, MAX_DEPTH = 2000, 60
NONLINEAR = 2  # The degree of any expression that is not affine.

# Each function's argument count and its name in NumPy. `nn` takes from 1 to `MAX_NETWORK_INPUTS`.
FUNCTIONS = {name: (1, name) for name in ("exp", "log", "log10", "sqrt", "abs", "sin", "cos", "tanh")}
FUNCTIONS |= {"min": (2, "minimum"), "max": (2, "maximum"), "ifelse": (3, "where")}
MAX_NETWORK_INPUTS = 6
COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_OPERATORS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}
_OPERATORS |= {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}


@dataclass(frozen=True)
class Symbol:
    """A name or, with a `level`, the indicator that a categorical covariate has that level."""

    name: str
    level: str | None = None


@dataclass(frozen=True)
class Operation:
    """An operator, `neg`, or a function, applied to `arguments`."""

    name: str
    arguments: tuple["Expression", ...]


type Expression = float | Symbol | Operation


def parse_expression(text: str | float, key: str) -> Expression:
    """Parse `text`, or raise an error that names `key` and the offending symbol."""
    text = " ".join(str(text).split())
    if len(text) > MAX_LENGTH:
        raise JumpflowError(f"{key}: the expression has {len(text):,} characters, over the limit of {MAX_LENGTH:,}.")
    try:
        tree = ast.parse(_replace_carets(text), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise JumpflowError(
            f"{key}: {text[:80]!r} is not a valid expression. Write it like 'cl / v * central'."
        ) from error
    return _convert_node(tree, key, MAX_DEPTH)


def _replace_carets(text: str) -> str:
    """Python gives `^` the precedence of a bitwise operator, so it is replaced before parsing, except in quotes."""
    return re.sub(r"""('[^']*'|"[^"]*")|\^""", lambda match: match[1] or "**", text)


def _convert_node(node: ast.expr, key: str, depth: int) -> Expression:
    if not depth:
        raise JumpflowError(f"{key}: the expression is nested more than {MAX_DEPTH} deep. Move part to [definitions].")

    def build_operation(name: str, *arguments: ast.expr) -> Operation:
        return Operation(name, tuple(_convert_node(argument, key, depth - 1) for argument in arguments))

    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool) and abs(value) < 1e300:
            return float(value)
        case ast.Name(id=name):
            return Symbol(name)
        case ast.UnaryOp(op=ast.UAdd()):
            return _convert_node(node.operand, key, depth - 1)
        case ast.UnaryOp(op=ast.USub()):
            return build_operation("neg", node.operand)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return build_operation(_OPERATORS[type(node.op)], node.left, node.right)
        case ast.Compare(
            ast.Name(id=name), [ast.Eq() | ast.NotEq() as comparison], [ast.Constant(value=str() as level)]
        ):
            return Symbol(name, level) if isinstance(comparison, ast.Eq) else Operation("-", (1.0, Symbol(name, level)))
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _OPERATORS:
            return build_operation(_OPERATORS[type(comparison)], left, right)
        case ast.Call(ast.Name(id="nn"), arguments, []):
            if not 1 <= len(arguments) <= MAX_NETWORK_INPUTS:
                raise JumpflowError(
                    f"{key}: 'nn' takes from 1 to {MAX_NETWORK_INPUTS} arguments, not {len(arguments)}."
                )
            return build_operation("nn", *arguments)
        case ast.Call(ast.Name(id=name), arguments, []):
            if name not in FUNCTIONS:
                raise JumpflowError(f"{key}: {name!r} is not a function. Use {', '.join(FUNCTIONS)} or nn.")
            if len(arguments) != FUNCTIONS[name][0]:
                raise JumpflowError(f"{key}: {name!r} takes {FUNCTIONS[name][0]} arguments, not {len(arguments)}.")
            return build_operation(name, *arguments)
    raise JumpflowError(
        f"{key}: {ast.unparse(node)[:80]!r} is not allowed. Use numbers, names, + - * / ^, comparisons and functions."
    )


def iterate_nodes(expression: Expression) -> Iterator[Expression]:
    """Yield every node, each after its arguments."""
    if isinstance(expression, Operation):
        for argument in expression.arguments:
            yield from iterate_nodes(argument)
    yield expression


def list_symbols(*expressions: Expression) -> list[Symbol]:
    """Return the distinct symbols, in order of appearance."""
    return list(
        dict.fromkeys(
            node for expression in expressions for node in iterate_nodes(expression) if isinstance(node, Symbol)
        )
    )


def evaluate_expression(
    expression: Expression,
    get_value: Callable[[Symbol], Any],
    xp: Any,
    apply_network: Callable[[Operation, list[Any]], Any] | None = None,
) -> Any:
    """Interpret `expression` elementwise with the array library `xp`."""
    if isinstance(expression, Symbol):
        return get_value(expression)
    if not isinstance(expression, Operation):
        return xp.float64(expression) if xp.__name__ == "numpy" else expression
    name = expression.name
    values = [evaluate_expression(part, get_value, xp, apply_network) for part in expression.arguments]
    if name == "nn":
        assert apply_network
        return apply_network(expression, values)
    if name == "neg":
        return -values[0]
    if name == "^":
        base, exponent = values
        if isinstance(exponent, float) and exponent.is_integer() and abs(exponent) < 10:
            return xp.asarray(base) ** int(exponent)
        # A solver's rounding can take an amount slightly below zero, where a fractional power is undefined.
        return xp.where((base <= 0) & (base > -1e-6), 1e-300, base) ** exponent
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](xp.asarray(values[0]), values[1])
    if name in COMPARISONS:
        return 1.0 * xp.asarray(COMPARISONS[name](*values))
    return getattr(xp, FUNCTIONS[name][1])(*values)


def compute_degree(expression: Expression, degrees: Mapping[str, int]) -> int:
    """Return 0 if `expression` is constant in the symbols that have `degrees`, 1 if it is affine, else `NONLINEAR`."""
    if not isinstance(expression, Operation):
        return degrees.get(expression.name, 0) if isinstance(expression, Symbol) else 0
    first, *others = (compute_degree(argument, degrees) for argument in expression.arguments)
    match expression.name:
        case "+" | "-" | "neg":
            return max([first, *others])
        case "*":
            return min(first + others[0], NONLINEAR)
        case "/":
            return NONLINEAR if others[0] else first
        case "ifelse":
            return NONLINEAR if first else max(others)
    return NONLINEAR if max([first, *others]) else 0


def is_zero_when(expression: Expression, zero_names: set[str]) -> bool:
    """Return whether the form of `expression` makes it 0 when the symbols `zero_names` are."""
    if not isinstance(expression, Operation):
        return expression.name in zero_names if isinstance(expression, Symbol) else expression == 0
    is_zero = [is_zero_when(argument, zero_names) for argument in expression.arguments]
    match expression.name:
        case "*":
            return any(is_zero)
        case "/" | "^":
            return is_zero[0]
        case "ifelse":
            return all(is_zero[1:])
    return all(is_zero) and expression.name in ("+", "-", "neg", "sqrt", "abs", "sin", "tanh", "min", "max")
