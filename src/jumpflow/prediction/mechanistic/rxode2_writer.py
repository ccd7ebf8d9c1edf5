"""A fitted population model as a model function for rxode2 and nlmixr2."""

from jumpflow.models.mechanistic.expressions import Symbol
from jumpflow.models.mechanistic.structure import TIME
from jumpflow.prediction.mechanistic.model_writer import ModelWriter

_MODIFIER_FUNCTIONS = {"lag": "alag", "bioavailability": "f", "rate": "rate", "duration": "dur"}
_ERROR_FUNCTIONS = {"additive": ["add"], "proportional": ["prop"], "lognormal": ["lnorm"]}


class Rxode2Writer(ModelWriter):
    # Data columns, rxode2's variables and functions, R's keywords, and the constants of the symbolic engine.
    reserved_names = (
        r"(?i:time|id|ii|ss|amt|evid|cmt|dv|dvid|mdv|addl|rate|dur|cens|limit"
        r"|[tf]|a?lag|tad|tafd|tlast|tfirst|podo|dose|dosenum|newind|gamma|beta|theta|eta|print|printf|i?pred|sim"
        r"|if|else|in|for|while|repeat|next|break|function|true|false|null|na|nan|inf)|[EI]"
    )
    power_operator = "^"

    def write_lines(self) -> list[str]:
        self._ini_lines: list[str] = []
        model_lines = [*self._write_parameters(), *self._write_system(), *self._write_outputs()]
        lines = [*self.format_comments("#"), "model <- function() {"]
        for title, block in (("ini", self._ini_lines), ("model", model_lines)):
            lines += [f"  {title}({{", *(f"    {line}" for line in block), "  })"]
        return [*lines, "}"]

    def format_symbol(self, symbol: Symbol) -> str:
        return TIME if symbol.name == TIME else super().format_symbol(symbol)

    def _write_parameters(self) -> list[str]:
        names, thetas, effects = self.parameter_names, [], dict[int, list[str]]()
        for index in self.layout.find_entries("typical", "covariate"):
            entry, value = self.layout.entries[index], f"{self.theta[index]:.10g}"
            thetas.append(self.get_identifier(("theta", index), f"t_{entry.name}"))
            self._ini_lines.append(f"{thetas[-1]} <- {f'fix({value})' if entry.is_fixed else value}")
        for parameters, triangle in self.list_omega_blocks():
            etas = [self.get_identifier(("eta", index), f"eta_{names[index]}") for index in parameters]
            effects |= {index: [eta] for index, eta in zip(parameters, etas, strict=True)}
            values = ", ".join(f"{value:.10g}" for row in triangle for value in row)
            self._ini_lines.append(f"{' + '.join(etas)} ~ {f'c({values})' if len(etas) > 1 else values}")
        for index, variance in self.list_occasion_variances():
            effect = self.get_identifier(("iov", index), f"iov_{names[index]}")
            effects.setdefault(index, []).append(effect)
            self._ini_lines.append(
                f"{effect} ~ {variance:.10g} | {self.get_identifier(self.model.equations.random.occasion)}"
            )
        return [
            f"{self.get_identifier(name)} <- {self.format_parameter(index, thetas, effects.get(index, []))}"
            for index, name in enumerate(names)
        ]

    def _write_system(self) -> list[str]:
        structure, states = self.structure, [self.get_identifier(name) for name in self.structure.states]
        assignments = [
            *((self.get_identifier(name), definition) for name, definition in structure.definitions),
            *((f"d/dt({states[index]})", structure.derivatives[index]) for index in self.state_order),
            *((f"{states[index]}(0)", value) for index, value in enumerate(structure.initial_values) if value != 0),
            *((f"{_MODIFIER_FUNCTIONS[kind]}({states[index]})", value) for index, kind, value in structure.modifiers),
        ]
        return [f"{target} <- {self.format_expression(value)}" for target, value in assignments]

    def _write_outputs(self) -> list[str]:
        predictions, endpoints = [], []
        for index, (variable, output) in enumerate(zip(self.model.variable_names, self.model.outputs, strict=True)):
            name, terms = self.get_identifier(("output", index), f"pred_{variable}"), []
            predictions.append(f"{name} <- {self.format_expression(self.structure.outputs[index])}")
            for function in _ERROR_FUNCTIONS.get(output.error, ["add", "prop"]):
                sd_name = self.get_identifier((function, index), f"{function}_{variable}")
                sd = (self.errors.additive if function == "add" else self.errors.proportional)[index]
                self._ini_lines.append(f"{sd_name} <- {sd:.10g}")
                terms.append(f"{function}({sd_name})")
            if output.error == "shifted-lognormal":
                terms.append("combined1()")
                self.comments.append(f"The shifted log-normal error of {name} is approximated to first order.")
            endpoints.append(f"{name} ~ {' + '.join(terms)}")
        return predictions + endpoints
