"""A stepwise search of the drug model library, by Laplace's approximation of the evidence."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jumpflow.core.devices import map_in_threads
from jumpflow.data.records import Records
from jumpflow.errors import JumpflowError, TrainingError
from jumpflow.estimation.covariate_selection import (
    INITIAL_EFFECT_SD,
    CandidateTerm,
    assign_symbols,
    choose_effect_sds,
    format_log_ratio,
    list_candidate_terms,
)
from jumpflow.estimation.population_fit import PopulationFit, bind_equations, fit_population
from jumpflow.estimation.study_summary import StudySummary
from jumpflow.models.mechanistic.library import Disposition, DrugModel, Response
from jumpflow.models.mechanistic.scope import constrain_value
from jumpflow.progress import ProgressCallback, ProgressEvent

MAX_SEARCH_RECORDS = 4000
MIN_SEARCH_SUBJECTS = 40
MAX_SCREENING_RECORDS = 700
MIN_SUBJECTS_TO_ASSUME_CORRELATION = 150
MIN_GAIN_NATS = 2.0
SEARCH_SPREAD = 2.5
MAX_SEARCH_ITERATIONS = 40
_PROGRESS_LOCK = threading.Lock()  # Searches run in threads, and a progress callback need not be thread-safe.


class LibraryFit(NamedTuple):
    model: DrugModel
    fit: PopulationFit


class LibraryTrial(NamedTuple):
    """One fit of the search. `evidence_loss` is comparable between trials with the same `data_description`."""

    data_description: str
    model: DrugModel
    evidence_loss: float


@dataclass
class LibrarySearch:
    """The structure is chosen on a sample of the subjects, and the covariates on all of them.

    Attributes:
        directions: By variable, the declared sign of the drug's effect.
        stage_results: The models that the search kept for each variable, before it chose the covariates.
    """

    records: Records
    median_interval: float
    directions: dict[str, int]
    seed: int
    progress: ProgressCallback
    fit_numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    trials: list[LibraryTrial] = field(default_factory=list)
    stage_results: list[DrugModel] = field(default_factory=list)

    def find_model(self) -> LibraryFit:
        summary = StudySummary(self.records)
        if summary.doses.is_empty() or (summary.doses.select(pl.coalesce("amount", "rate").min()).item() < 0):
            raise JumpflowError("A compartment model needs doses, and none may be negative.")
        symbols, weight = assign_symbols(self.records), summary.weight_name
        first_weights = self.records.covariates.filter(pl.col("id").is_first_distinct())[weight] if weight else None
        template = DrugModel(
            (),
            weight_term=format_log_ratio(symbols[weight], first_weights)
            if weight and first_weights is not None
            else None,
            covariate_columns={symbol: name for name, symbol in symbols.items() if symbol != name},
        )
        sample = self._sample_subjects(self.records, MAX_SEARCH_RECORDS, MIN_SEARCH_SUBJECTS)
        starts = [
            replace(template, dispositions=(summary.propose_disposition(name, _get_suffix(index)),))
            for index, name in enumerate(summary.concentration_names)
        ]
        drivers = self._map_searches(lambda search, start: search._search_disposition(start, sample), starts)
        responses: list[LibraryFit] = []
        for name in summary.variable_names:
            if name in summary.concentration_names and not summary.is_role_ambiguous(name):
                continue
            rival = next((part for part in drivers if part.model.dispositions[0].variable == name), None)
            sources: list[tuple[Disposition, LibraryFit | None]] = [
                (part.model.dispositions[0], part)
                for part in drivers
                if not summary.is_role_ambiguous(part.model.dispositions[0].variable or "")
            ]
            options = [
                self._search_response(
                    replace(template, dispositions=(source,)),
                    summary.propose_response(name, _get_suffix(len(responses)), source),
                    driver,
                    sample,
                )
                for source, driver in sources or [(summary.propose_disposition(None, ""), None)]
            ]
            if (best := _select_best(*options, *filter(None, [rival]))) is not rival:
                responses.append(best)
                drivers = [part for part in drivers if part is not rival]
        parts = [*drivers, *responses]
        self.stage_results = [part.model for part in parts]
        template = replace(
            template, dispositions=tuple(part.model.dispositions[0] for part in drivers or responses[:1])
        )
        model = replace(template, responses=tuple(response for part in parts for response in part.model.responses))
        known = {name: value for part in parts for name, value in part.fit.estimates.items()}
        model = replace(model, is_correlated=any(part.model.is_correlated for part in drivers))
        return self._search_covariates(model, known, list_candidate_terms(self.records, symbols, weight))

    def _map_searches[Item](
        self, function: Callable[["LibrarySearch", Item], LibraryFit], items: Sequence[Item]
    ) -> list[LibraryFit]:
        """Run independent searches in threads, so that their compilations overlap. The trials keep the items' order."""
        if len(items) < 2:
            return [function(self, item) for item in items]
        searches = [replace(self, trials=[]) for _ in items]
        results = map_in_threads(function, searches, items)
        self.trials += [trial for search in searches for trial in search.trials]
        return results

    def _sample_subjects(self, records: Records, record_count: int, min_subjects: int) -> Records:
        ids = records.readings["id"].unique().sort()
        count = max(record_count * len(ids) // (len(records.readings) + len(records.doses)), min_subjects)
        if count >= 0.8 * len(ids):
            return records
        return records.filter_series(pl.col("id").is_in(ids.sample(count, seed=self.seed % 2**32).implode()))

    def _search_disposition(self, model: DrugModel, records: Records) -> LibraryFit:
        (start,) = model.dispositions
        records = _keep_variable(records, start.variable)
        screening = self._sample_subjects(records, MAX_SCREENING_RECORDS, 8)
        best = self._fit_model(model, records, {}, is_new_structure=True)

        def try_change(is_new_structure: bool = True, **changes: Any) -> bool:
            nonlocal best
            previous = best
            changed = replace(best.model, dispositions=(replace(best.model.dispositions[0], **changes),))
            best = self._try_model(previous, changed, records, is_new_structure)
            return best is not previous

        def get_routes() -> dict[str, Any]:
            return best.model.dispositions[0].routes

        for name, route in start.routes.items():
            if route == "first-order":
                try_change(routes=get_routes() | {name: "direct"})
            if len(get_routes()) > 1:
                try_change(routes={other: value for other, value in get_routes().items() if other != name})
        for name in [name for name, route in get_routes().items() if route == "first-order"]:
            for route in ("lagged", "transit"):
                try_change(routes=get_routes() | {name: route})
        if try_change(compartment_count=2):
            try_change(compartment_count=3)
        try_change(False, is_autocorrelated=True)
        is_promising = screening is records
        if not is_promising:  # A nonlinear model is much slower to solve, so a few subjects screen it.
            linear = self._fit_model(best.model, screening, best.fit.estimates)
            saturable = replace(
                best.model, dispositions=(replace(best.model.dispositions[0], elimination="saturable"),)
            )
            is_promising = self._try_model(linear, saturable, screening, min_gain=0) is not linear
        if is_promising and try_change(False, elimination="saturable"):
            if best.model.dispositions[0].compartment_count > 1:
                try_change(compartment_count=best.model.dispositions[0].compartment_count - 1)
            for name in [name for name, route in get_routes().items() if route == "first-order"]:
                try_change(routes=get_routes() | {name: "direct"})
            if best.model.dispositions[0].is_autocorrelated:
                try_change(False, is_autocorrelated=False)
            try_change(False, elimination="neural")
        # Where the input is recorded as direct, a delay shows only once the distribution is right.
        for name in [
            name
            for name, route in get_routes().items()
            if route == "direct" and best.model.dispositions[0].compartment_count > 1
        ]:
            try_change(routes=get_routes() | {name: "first-order"})
        is_large = self.records.readings["id"].n_unique() >= MIN_SUBJECTS_TO_ASSUME_CORRELATION
        return self._try_model(
            best, replace(best.model, is_correlated=True), records, min_gain=-np.inf if is_large else 0
        )

    def _search_response(
        self, template: DrugModel, response: Response, driver: LibraryFit | None, records: Records
    ) -> LibraryFit:
        """The driver's individual parameters enter as covariates, so only the response's are fitted."""
        records, fixed = _keep_variable(records, response.variable), list[str]()
        if driver:
            vectors = driver.fit.problem.get_vectors(driver.fit.optimum.evaluation)
            parameters = driver.fit.layout.model.structure.parameters
            values = {
                name: constrain_value(vectors[:, index], transform, np)
                for index, (name, transform) in enumerate(parameters)
            }
            records = replace(records, covariates=pl.DataFrame({"id": records.ids, "time": -np.inf} | values))
            fixed = list(values)
            (disposition,) = driver.model.dispositions
            template = DrugModel(
                (
                    replace(
                        disposition,
                        elimination="linear" if disposition.elimination == "neural" else disposition.elimination,
                    ),
                )
            )

        def fit_response(search: LibrarySearch, known: dict[str, float], **changes: Any) -> LibraryFit:
            return search._fit_model(
                replace(template, responses=(replace(response, **changes),)), records, known, not known, fixed
            )

        signs = [self.directions[response.variable]] if response.variable in self.directions else [-1, 1]
        best = _select_best(*(fit_response(self, {}, sign=sign) for sign in signs))
        (response,), mechanisms = best.model.responses, ["direct", "production", *["loss"] * response.is_positive]
        others = self._map_searches(lambda search, name: fit_response(search, {}, mechanism=name), mechanisms)
        best = _select_best(best, *others)
        for changes in ({"is_sigmoid": True}, {"is_autocorrelated": True}):
            (response,) = best.model.responses
            if (
                trial := fit_response(self, best.fit.estimates, **changes)
            ).fit.evidence_loss < best.fit.evidence_loss - MIN_GAIN_NATS:
                best = trial
        return best

    def _search_covariates(self, model: DrugModel, known: dict[str, float], terms: list[CandidateTerm]) -> LibraryFit:
        """Fit every term under one ridge prior, then keep those that the evidence supports."""
        parameters = model.build_equations([]).parameters

        def add_terms(effect_sds: dict[str, float]) -> DrugModel:
            priors = {
                name: {
                    term.text: float(f"{effect_sds[term.text] / term.sd:.3g}")
                    for term in terms
                    # Each coefficient of a time-varying term costs simulations, so only clearances get one.
                    if effect_sds[term.text]
                    and term.text not in parameter.covariates
                    and (name.startswith("cl") or not term.is_varying)
                }
                for name, parameter in parameters.items()
                if parameter.random and parameter.transform == "log"
            }
            return replace(model, covariate_priors=priors)

        if not terms:
            return self._fit_model(model, self.records, known)
        full = self._fit_model(add_terms({term.text: INITIAL_EFFECT_SD for term in terms}), self.records, known)
        effect_sds = choose_effect_sds(full.fit, {term.text: term.sd for term in terms}, set(known))
        return self._fit_model(add_terms(effect_sds), self.records, full.fit.estimates)

    def _try_model(
        self,
        best: LibraryFit,
        model: DrugModel,
        records: Records,
        is_new_structure: bool = False,
        min_gain: float = MIN_GAIN_NATS,
    ) -> LibraryFit:
        """Return the fit of `model` if it beats `best`, by `min_gain` if it has more parameters."""
        try:
            trial = self._fit_model(model, records, best.fit.estimates, is_new_structure)
        except TrainingError:
            return best
        margin = min_gain if len(trial.fit.theta) > len(best.fit.theta) else 0
        return trial if trial.fit.evidence_loss < best.fit.evidence_loss - margin else best

    def _fit_model(
        self,
        model: DrugModel,
        records: Records,
        known: dict[str, float],
        is_new_structure: bool = False,
        fixed: list[str] | None = None,
    ) -> LibraryFit:
        """With `is_new_structure`, all typical values are searched for again. The `fixed` parameters are covariates."""
        with _PROGRESS_LOCK:
            number = next(self.fit_numbers)
            self.progress(ProgressEvent(f"Fitting {model.describe_structure()}", number, number + 3))
        intervention_names = self.records.doses["name"].unique().sort().to_list()
        equations = model.build_equations(intervention_names)
        if fixed:
            parameters = {name: parameter for name, parameter in equations.parameters.items() if name not in fixed}
            outputs = {response.variable: equations.outputs[response.variable] for response in model.responses}
            equations = equations.model_copy(update={"parameters": parameters, "outputs": outputs})
        layout = bind_equations(equations, records, intervention_names, self.median_interval)
        spread = SEARCH_SPREAD * is_new_structure
        fit = fit_population(layout, records, known, spread, MAX_SEARCH_ITERATIONS)
        stage = "Covariates" if model.covariate_priors else "Structure"
        description = f"{stage} for {', '.join(equations.outputs)}, on {len(records.ids):,} subjects"
        self.trials.append(LibraryTrial(description, model, fit.evidence_loss))
        return LibraryFit(model, fit)


def _select_best(*candidates: LibraryFit) -> LibraryFit:
    return min(candidates, key=lambda candidate: candidate.fit.evidence_loss)


def _get_suffix(index: int) -> str:
    return f"_{index + 1}" if index else ""


def _keep_variable(records: Records, variable: str | None) -> Records:
    return replace(records, readings=records.readings.filter(variable=variable), extra_ids=[records.ids])
