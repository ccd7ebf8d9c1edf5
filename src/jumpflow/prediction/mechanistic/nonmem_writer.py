"""A fitted population model as a NONMEM control stream."""

import textwrap

from jumpflow.formatting import replace_control_characters
from jumpflow.models.mechanistic.expressions import COMPARISONS, Expression, Symbol
from jumpflow.models.mechanistic.structure import TIME
from jumpflow.prediction.mechanistic.model_writer import ModelWriter

OCCASION_COUNT, MAX_LINE_LENGTH = 8, 110
_MODIFIER_PREFIXES = {"lag": "ALAG", "bioavailability": "F", "rate": "R", "duration": "D"}


class NonmemWriter(ModelWriter):
    """NM-TRAN has no conditional expression, so each becomes statements that assign a temporary variable."""

    # PREDPP's variables, data items, and NM-TRAN's variables and keywords.
    reserved_names = (
        r"(?i)[afptyw]|[fsrd]\d+|alag\d+|sc|fo|[tx]scale|a_0|dadt|mtime"
        r"|time|date|id|ii|ss|amt|evid|p?cmt|dv|dvid|mdv|addl|rate|call|cont|l[12]|drop|skip"
        r"|i?pred|i?w?res|theta|eta|eps|err|omega|sigma|mu_\d+|newind|icall|com|if|then|else|endif|do|exit"
        r"|exp|log|log10|sqrt|abs|sin|cos|min|max|mod|int|phi"
    )
    power_operator = "**"

    def write_lines(self) -> list[str]:
        self._statements: list[str] = []
        self._thetas: list[str] = []
        self._omegas: list[str] = []
        numbers = {state: number for number, state in enumerate(self.state_order, 1)}
        derivatives = {f"DADT({number})": self.structure.derivatives[state] for state, number in numbers.items()}
        code = ["$PK", *self._write_pk(numbers), "$DES", *self._write_block("D", "T", derivatives)]
        code += ["$ERROR", *self._write_error()]
        self.comments.append("Make $INPUT and $DATA match your data set.")
        return [
            *self.format_comments(";"),
            "$PROBLEM jumpflow model",
            f"$INPUT {' '.join(self._list_data_items()).upper()}",
            "$DATA data.csv IGNORE=@",
            "$SUBROUTINES ADVAN13 TOL=9",
            "$MODEL",
            *(
                f"COMP=(COMP{number}{' DEFDOSE' * (number == 1)}) ; {self.structure.states[state]}"
                for state, number in numbers.items()
            ),
            *(_wrap_statement(line.upper()) for line in code),
            *self._thetas,
            *self._omegas,
            "$SIGMA 1 FIX",
            "$ESTIMATION METHOD=COND INTERACTION MAXEVAL=9999",
            "$COVARIANCE",
        ]

    def format_call(self, name: str, arguments: list[str]) -> str:
        if name not in (*COMPARISONS, "ifelse", "min", "max", "tanh"):
            return super().format_call(name, arguments)
        result, first = self.get_identifier(object(), "TMP"), arguments[0]
        if name == "tanh":
            self._add_assignment(result, f"1 - 2 / (1 + exp(2 * ({first})))")
            return result
        operator = {"min": "<", "max": ">", "!=": "/="}.get(name, name)
        condition = f"{first} /= 0" if name == "ifelse" else f"{first} {operator} {arguments[1]}"
        if_true, if_false = ("1", "0") if name in COMPARISONS else arguments[-2:]
        self._statements += [f"{result} = {if_false}", f"IF ({condition}) {result} = {if_true}"]
        return result

    def _list_data_items(self) -> list[str]:
        items = ["ID", "TIME", "DV", "AMT", "RATE", "EVID", "CMT", *["DVID"] * (len(self.model.outputs) > 1)]
        items += map(self.format_symbol, self.list_covariates())
        if self.model.occasion_parameters:
            items.append(self.get_identifier(self.model.equations.random.occasion))
        return list(dict.fromkeys(items))

    def _add_assignment(self, target: str, value: str) -> None:
        self._statements.append(f"{target} = {value}")

    def _add_theta(self, specification: str, label: str) -> str:
        self._thetas.append(f"$THETA {specification} ; {replace_control_characters(label)}")
        return f"THETA({len(self._thetas)})"

    def _add_random_effects(self) -> dict[int, list[str]]:
        """Add the $OMEGA records, and return each parameter's effects."""
        effects, eta_count = dict[int, list[str]](), 0
        for parameters, triangle in self.list_omega_blocks():
            effects |= {index: [f"ETA({number})"] for number, index in enumerate(parameters, eta_count + 1)}
            eta_count += len(parameters)
            self._omegas.append(f"$OMEGA BLOCK({len(parameters)})")
            for index, row in zip(parameters, triangle, strict=True):
                self._omegas.append(f"  {' '.join(f'{value:.8G}' for value in row)} ; {self.parameter_names[index]}")
        for index, variance in self.list_occasion_variances():
            occasion = self.get_identifier(self.model.equations.random.occasion)
            effect = self.get_identifier(("iov", index), f"IOV_{self.parameter_names[index]}")
            effects.setdefault(index, []).append(effect)
            self._add_assignment(effect, "0")
            for number in range(1, OCCASION_COUNT + 1):
                self._add_assignment(f"IF ({occasion} == {number}) {effect}", f"ETA({eta_count + number})")
            eta_count += OCCASION_COUNT
            self._omegas += [f"$OMEGA BLOCK(1) {variance:.8G}", f"$OMEGA BLOCK(1) SAME({OCCASION_COUNT - 1})"]
        if self.model.occasion_parameters:
            self.comments.append(f"Number the occasions from 1 to {OCCASION_COUNT}.")
        if not effects:  # Without any ETA, NM-TRAN would treat the data as those of one subject.
            self._omegas.append("$OMEGA 0 FIX")
            return {0: ["ETA(1)"]}
        return effects

    def _write_pk(self, numbers: dict[int, int]) -> list[str]:
        """`numbers` holds each state's compartment number."""
        structure, thetas = self.structure, []
        for index in self.layout.find_entries("typical", "covariate"):
            entry, value = self.layout.entries[index], self.theta[index]
            # NONMEM rejects an initial estimate of 0 unless it is fixed.
            thetas.append(
                self._add_theta(f"{value:.10G} FIX" if entry.is_fixed else f"{value or 1e-9:.10G}", entry.name)
            )
        effects = self._add_random_effects()
        for index, name in enumerate(self.parameter_names):
            self._add_assignment(
                self.get_identifier(name), self.format_parameter(index, thetas, effects.get(index, []))
            )
        targets = {f"{_MODIFIER_PREFIXES[kind]}{numbers[state]}": value for state, kind, value in structure.modifiers}
        targets |= {
            f"A_0({numbers[state]})": value for state, value in enumerate(structure.initial_values) if value != 0
        }
        return self._write_block("P", "TIME", targets)

    def _write_error(self) -> list[str]:
        variables = self.model.variable_names
        predictions = [self.get_identifier(("output", index), f"PRED_{name}") for index, name in enumerate(variables)]
        lines = self._write_block("E", "TIME", dict(zip(predictions, self.structure.outputs, strict=True)))
        for index, prediction in enumerate(predictions):
            condition = f"IF (DVID == {index + 1}) " if index else ""
            lines += [f"{condition}IPRED = {prediction}", f"{condition}W = {self._format_sd(index, prediction)}"]
        return [*lines, "Y = IPRED + W * EPS(1)"]

    def _format_sd(self, index: int, prediction: str) -> str:
        """Add the residual parameters of output `index`, and return its standard deviation."""
        error, terms = self.model.outputs[index].error, []
        if error not in ("proportional", "lognormal"):
            terms.append(self._add_theta(f"(0, {self.errors.additive[index]:.8G})", f"additive sd of {prediction}"))
        if error != "additive":
            theta = self._add_theta(f"(0, {self.errors.proportional[index]:.8G})", f"proportional sd of {prediction}")
            terms.append(f"{theta} * {prediction}")
        if self.errors.is_log[index]:
            self.comments.append(f"The log-normal error of {prediction} is approximated to first order.")
        return f"SQRT({terms[0]}**2 + ({terms[1]})**2)" if error == "combined" else " + ".join(terms)

    def _write_block(self, suffix: str, time: str, targets: dict[str, Expression]) -> list[str]:
        """A variable belongs to the block that assigns it, so each block has its own copies of the definitions."""
        structure, definitions = self.structure, dict(self.structure.definitions)

        def format_symbol(symbol: Symbol) -> str:
            if symbol.name in structure.states:
                return f"A({self.state_order.index(structure.states.index(symbol.name)) + 1})"
            if symbol.name in definitions:
                return self.get_identifier((suffix, symbol.name), f"{symbol.name[:15]}_{suffix}")
            return time if symbol.name == TIME else self.format_symbol(symbol)

        needed = structure.find_dependencies(*targets.values())
        copies = {format_symbol(Symbol(name)): body for name, body in definitions.items() if name in needed}
        for target, value in (copies | targets).items():
            self._add_assignment(target, self.format_expression(value, format_symbol))
        statements, self._statements = self._statements, []
        return statements


def _wrap_statement(statement: str) -> str:
    return " &\n  ".join(textwrap.wrap(statement, MAX_LINE_LENGTH, break_long_words=False, break_on_hyphens=False))
