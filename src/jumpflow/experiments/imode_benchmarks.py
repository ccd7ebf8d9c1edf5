"""The IMODE paper's tables: every model on every fold. Each fit's scores are cached, so a run can resume."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl

from jumpflow.estimators.forecaster import Forecaster
from jumpflow.experiments import eicu, figures, reference_scores
from jumpflow.experiments.harness import ExperimentConfig, format_markdown_table, load_or_compute_json
from jumpflow.models.registry import FORECASTERS
from jumpflow.progress import print_message
from jumpflow.simulators import SIMULATORS
from jumpflow.simulators.dataset import SimulatedDataset, Tables
from jumpflow.simulators.fixed_step import HISTORY_STEPS, STEP_COUNT

type Scores = dict[str, float]  # The mean squared error by split.

LAST_VALUE, LINEAR = "last value", "linear, with interventions"
REFERENCE_PATHS = {LAST_VALUE: "references/last-value", LINEAR: "references/linear"}
SPLITS = ("validation", "test", "counterfactual")
EICU_NOTE = (
    "These windows come from many patients and are split by patient. The paper's come from one patient, and its code "
    "splits overlapping windows, which leaks. So the figures do not compare with the published ones.\n\n"
)


class Benchmark:
    """One of the paper's experiments. Processes that fit different models may share `output_directory`."""

    def __init__(self, name: str, output_directory: Path, config: ExperimentConfig, eicu_directory: Path | None):
        self.name, self.output_directory, self.config = name, output_directory, config
        self.load_fold = eicu.load_folds(eicu_directory).__getitem__ if eicu_directory else cache(SIMULATORS[name])
        # The row count in the key keeps a run on other data from reusing these results.
        row_count = len(self.load_fold(0).train["observations"])
        self.cache_directory = config.get_cache_directory(output_directory, f"{name}-{row_count}")

    def fit_models(self) -> None:
        """Fit and score each configured model on each fold whose scores are not cached."""
        for model in self.config.models or FORECASTERS:
            for fold in range(self.config.fold_count):
                scores = self._load_scores(model, fold)
                print_message(f"{self.name}, {model}, fold {fold + 1}: test MSE {scores['test']:.3g}")

    def write_results(self) -> str:
        """Write the figures and return the Markdown table, of every model that is cached for all the folds."""
        folds = range(self.config.fold_count)
        models = [model for model in FORECASTERS if all(self._get_scores_path(model, fold).exists() for fold in folds)]
        references = [LAST_VALUE] if self.name == "eicu" else [LAST_VALUE, LINEAR]
        scores = {model: [self._load_scores(model, fold) for fold in folds] for model in models + references}
        model_files = {model: self._get_model_path(model) for model in models}
        figures.write_figures(self.name, self.load_fold(0), model_files, self.output_directory)
        return EICU_NOTE * (self.name == "eicu") + _format_scores(self.name, scores)

    def _get_scores_path(self, model: str, fold: int) -> Path:
        return self.cache_directory / f"{REFERENCE_PATHS.get(model, model)}-{fold}.json"

    def _get_model_path(self, model: str) -> Path:
        return self.cache_directory / f"{model}.jumpflow"

    def _load_scores(self, model: str, fold: int) -> Scores:
        return load_or_compute_json(self._get_scores_path(model, fold), partial(self._compute_scores, model, fold))

    def _compute_scores(self, model: str, fold: int) -> Scores:
        dataset = self.load_fold(fold)
        if model == LAST_VALUE:
            return _score_splits(reference_scores.compute_last_value_mse, dataset)
        if model == LINEAR:
            return _score_splits(partial(reference_scores.compute_linear_mse, dataset.train), dataset)
        return _fit_and_score(self.name, model, dataset, fold, self.config.steps, self._get_model_path(model))


def _fit_and_score(
    name: str, model: str, dataset: SimulatedDataset, fold: int, steps: int | None, model_file: Path
) -> Scores:
    """Fit `model` on one fold. The model of fold 0 is saved to `model_file`, for the figures."""
    history, length = (eicu.HISTORY_MINUTES, eicu.WINDOW_MINUTES) if name == "eicu" else (HISTORY_STEPS, STEP_COUNT)
    # The paper's appendix enables CRN's balancing for eICU, and disables it for the simulations.
    options = {"balancing": float(name == "eicu")} if model == "crn" else None
    forecaster = Forecaster(
        model=model, horizon=length - history, seen=history, seed=fold, steps=steps, options=options, verbose=False
    )
    forecaster.fit(*dataset.train.values())
    if fold == 0:
        forecaster.save(model_file)
    validation_mse = float(np.mean([errors["model"] ** 2 for errors in forecaster.fit_.held_out.values()]))
    return {"validation": validation_mse} | _score_splits(partial(_compute_forecast_mse, forecaster), dataset)


def _compute_forecast_mse(model: Forecaster, test: Tables) -> float:
    query = test["truth"].select("id", "time").unique()
    forecast = model.forecast(test["observations"], test["interventions"], at=query)
    cases = test["truth"].join(forecast, ["id", "time", "variable"])
    return cases.select(((pl.col("point") - pl.col("value")) ** 2).mean()).item()


def _score_splits(compute_mse: Callable[[Tables], float], dataset: SimulatedDataset) -> Scores:
    splits = {"test": dataset.test, "counterfactual": dataset.branches}
    return {split: compute_mse(tables) for split, tables in splits.items() if tables}


def _format_scores(name: str, scores: dict[str, list[Scores]]) -> str:
    splits = [split for split in SPLITS if split in next(iter(scores.values()))[0]]

    def format_cells(model: str, split: str) -> tuple[str, str]:
        values = [fold[split] for fold in scores[model] if split in fold]
        published = reference_scores.PUBLISHED_MSE.get((name, split, model))
        deviation = f" ± {np.std(values, ddof=1):.1e}" if len(values) > 1 else ""
        return f"{np.mean(values):.2e}{deviation}" if values else "", f"{published:.2e}" if published else ""

    return format_markdown_table(
        ["Model", *(title for split in splits for title in (f"{split.capitalize()} MSE", "Published"))],
        ([model, *(cell for split in splits for cell in format_cells(model, split))] for model in scores),
    )
