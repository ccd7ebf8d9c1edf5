"""Classes from tables."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
import polars as pl

from jumpflow.data.records import Records, encode_names
from jumpflow.data.scaling import DataScaler
from jumpflow.data.statistics import DatasetStatistics
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.errors import JumpflowError, TableError, cite_parameter
from jumpflow.estimators.base import Estimator
from jumpflow.models.registry import CLASSIFIERS, Recipe
from jumpflow.models.spec import Spec
from jumpflow.prediction.classification import compute_logits, compute_softmax, fit_temperature
from jumpflow.prediction.ensemble.simulation import count_members
from jumpflow.progress import ProgressCallback, ProgressEvent
from jumpflow.serialization.model_file import Arrays, rebuild_dataclass, restore_arrays
from jumpflow.tables.layout import Layout
from jumpflow.tables.loader import InputTables, load_labelled, load_records
from jumpflow.tables.panels import convert_labels, convert_panel, is_array, is_panel
from jumpflow.tables.readers import Table
from jumpflow.tables.writers import convert_to_input_type
from jumpflow.training.classifier_fitter import fit_classifier_ensemble
from jumpflow.training.config import FitConfig
from jumpflow.training.schedule import TrainingHistory

_LOGGER = logging.getLogger(__name__)
_HELD_OUT_MESSAGE = "Held-out accuracy of single members: {:.1%}."


@dataclass(frozen=True)
class ClassifierFitResult:
    """What a classifier learned besides its weights.

    Attributes:
        temperature: Calibrates the logits on held-out series.
        is_panel: Whether it was fitted on a panel. If so, each frame of a list is one series.
    """

    scaler: DataScaler
    spec: Spec
    classes: list[Any]
    temperature: float
    history: TrainingHistory
    held_out: dict[str, float]
    is_panel: bool = False


@dataclass(kw_only=True, eq=False)
class Classifier(Estimator):
    """Learns to label whole series from their readings, interventions and covariates.

    `observations` is a table, or a *panel*: an array by series, variable and time, or a list of series. The answers
    for a panel are arrays, as scikit-learn expects.
    """

    model: str | Recipe = "gated"

    @property
    def classes_(self) -> np.ndarray:
        """The classes, in the order of the probability columns."""
        return np.array(self.fit_.classes)

    @property
    def scaler_(self) -> DataScaler:
        return self.fit_.scaler

    def fit(
        self,
        observations: Table | None = None,
        labels: Table | None = None,
        interventions: Table | None = None,
        static: Table | None = None,
        *,
        events: Table | None = None,
        progress: ProgressCallback | None = None,
    ) -> Self:
        """Fit on tables or files.

        Args:
            labels: A table of `id` and `label`. A `.ts` file has its own. Series without a label are excluded.
                For a panel, an array with one label for each series.
            progress: Receives each `jumpflow.progress.ProgressEvent`, instead of standard error.

        Returns:
            This estimator.

        Raises:
            TableError: If a table is invalid, or the labels are not two or more classes.
        """
        inputs = InputTables(observations, interventions, static, events)
        config = self.get_training_config()
        if not is_panel(observations, is_array(labels)):
            if is_array(labels) and not isinstance(labels, list | tuple):
                raise TableError(
                    f"With a table of readings, {cite_parameter('labels')} must be a table of id and label."
                )
            return self.fit_records(*load_labelled(inputs, labels, config), config.layout, progress)
        records = load_records(InputTables(_convert_panel_inputs(inputs)), config)
        label_table = convert_labels(labels, len(records.ids)).cast({"id": pl.String})
        self.fit_records(records, label_table, config.layout, progress)
        self.fit_ = replace(self.fit_, is_panel=True)
        return self

    def fit_records(
        self, records: Records, labels: pl.DataFrame, layout: Layout, progress: ProgressCallback | None = None
    ) -> Self:
        """Fit on tables that were read with `layout`."""
        classes = labels["label"].unique().sort()
        settings = self._validate_settings()
        recipe = self._resolve_model()
        if len(classes) < 2:
            raise TableError("The labels name fewer than two classes. A classifier needs examples of each.")
        scaler = DataScaler.from_statistics(DatasetStatistics.from_records(records))
        timeline = build_timeline(records, scaler, recipe.dtype)
        spec = Spec.from_data(
            scaler, timeline, None, hidden=settings.hidden, width=settings.width, classes=len(classes)
        )
        spec = replace(spec, horizon=round(max(float(np.median(timeline.spans)), 1), 4))
        label = np.full(len(records.ids), -1)
        label[records.find_series_indices(labels["id"])] = encode_names(
            labels["label"].cast(pl.String), classes.cast(pl.String)
        )
        config = FitConfig(
            seed=settings.seed, steps=settings.steps, member_count=settings.members, checkpoint=settings.checkpoint
        )
        with self._open_progress(progress) as progress:
            if jax.process_count() > 1:
                raise JumpflowError("A classifier is fitted by one process. Start it without a job.")
            progress(
                ProgressEvent(f"Read {records.format_summary()}; {len(labels):,} labels in {len(classes)} classes.")
            )
            self._report_covariates(scaler, progress)
            ensemble, history, is_held_out = fit_classifier_ensemble(
                recipe, timeline, label, records.compute_hash(), spec, config, progress
            )
            member, series = np.nonzero(is_held_out)
            logits = compute_logits(ensemble, timeline, series)[member, np.arange(len(series))]
            accuracy = float((logits.argmax(1) == label[series]).mean())
            temperature, loss = fit_temperature(logits, label[series])
            progress(ProgressEvent(_HELD_OUT_MESSAGE.format(accuracy)))
        held_out = {"accuracy": accuracy, "log loss": loss}
        self.ensemble_ = ensemble
        self.fit_ = ClassifierFitResult(scaler, spec, classes.to_list(), temperature, history, held_out)
        return self._record_fit(layout.merge_with(Layout(units=records.units)), records.time_axis)

    def predict_proba(
        self,
        observations: Table | None = None,
        interventions: Table | None = None,
        static: Table | None = None,
        *,
        events: Table | None = None,
        layout: Layout | None = None,
    ) -> Table:
        """Compute each series' class probabilities.

        Args:
            layout: Reading options, applied on top of those of the fit.

        Returns:
            A row for each series, in order of first appearance: `id`, the most probable `label`, and `p_<class>` for
            each class. For a panel, an array by series and class.

        Raises:
            TableError: If a table is invalid, or names a variable or intervention that the model does not know.
        """
        inputs = InputTables(observations, interventions, static, events)
        if self._is_panel(observations):
            return self._classify_panel(inputs, layout).drop("id", "label").to_numpy()
        records = self.read_records(inputs, layout)
        _LOGGER.info("Read %s.", records.format_summary())
        return convert_to_input_type(self.classify_records(records), *inputs)

    def predict(
        self,
        observations: Table | None = None,
        interventions: Table | None = None,
        static: Table | None = None,
        *,
        events: Table | None = None,
    ) -> Table:
        """Return the columns `id` and `label` of `predict_proba`, or for a panel an array of labels."""
        inputs = InputTables(observations, interventions, static, events)
        if self._is_panel(observations):
            return np.array(self._classify_panel(inputs)["label"].to_list())
        return convert_to_input_type(self.classify_records(self.read_records(inputs)).select("id", "label"), *inputs)

    def score(self, observations: Any, labels: Any) -> float:
        """Return the accuracy on a panel. `jumpflow.evaluate` scores tables."""
        if not self._is_panel(observations):
            raise JumpflowError("score takes an array or a list of series. For tables, use jumpflow.evaluate.")
        expected = convert_labels(labels, len(observations))["label"].to_numpy()
        return float(np.mean(self.predict(observations) == expected))

    def __sklearn_tags__(self) -> Any:
        from sklearn import utils  # Only scikit-learn calls this method, so it is no dependency.

        return utils.Tags(
            "classifier",
            utils.TargetTags(required=True),
            classifier_tags=utils.ClassifierTags(),
            input_tags=utils.InputTags(three_d_array=True, allow_nan=True),
        )

    def classify_records(self, records: Records) -> pl.DataFrame:
        """Return `predict_proba` for tables that are already read."""
        timeline = build_timeline(records, self.scaler_, self.ensemble_.head.layers[0].bias.dtype.name)
        classes = self.fit_.classes
        logits = compute_logits(self.ensemble_, timeline, np.arange(len(records.ids)))
        probabilities = compute_softmax(logits / self.fit_.temperature).mean(0)
        columns = {"id": records.ids.cast(records.id_type), "label": pl.Series(classes)[probabilities.argmax(1)]}
        table = pl.DataFrame(columns | {f"p_{name}": probabilities[:, index] for index, name in enumerate(classes)})
        ids = pl.concat([*records.extra_ids, records.covariates["id"], records.ids]).unique(maintain_order=True)
        return table[records.find_series_indices(ids)]

    def _is_panel(self, observations: Any) -> bool:
        self._check_fitted()
        return is_panel(observations, self.fit_.is_panel)

    def _classify_panel(self, inputs: InputTables, layout: Layout | None = None) -> pl.DataFrame:
        table = _convert_panel_inputs(inputs)
        variable_count = table.drop("id", "time").width
        expected_count = len(self.scaler_.variables)
        if variable_count < expected_count:
            raise TableError(
                f"{cite_parameter('observations')} has {variable_count} variables, and the model has {expected_count}. "
                "Its axes must be series, variable and time."
            )
        return self.classify_records(self.read_records(InputTables(table), layout))

    def _resolve_model(self) -> Recipe:
        if not isinstance(self.model, Recipe) and self.model not in CLASSIFIERS:
            raise JumpflowError(f"{cite_parameter('model', self.model)} is not one of {', '.join(CLASSIFIERS)}.")
        return (self.model if isinstance(self.model, Recipe) else CLASSIFIERS[self.model]).bind_options(
            **self.options or {}
        )

    def _format_summary_lines(self) -> list[str]:
        return [
            f"{count_members(self.ensemble_)} members, fitted on {self.fit_.spec.readings:,.0f} readings.",
            self.fit_.history.format_summary(),
            f"Classes: {', '.join(map(str, self.fit_.classes))}.",
            _HELD_OUT_MESSAGE.format(self.fit_.held_out["accuracy"]),
        ]

    def _export_model(self) -> tuple[dict[str, Any], Any]:
        return {"member_count": count_members(self.ensemble_)}, self.ensemble_

    def _restore_model(self, fit: dict[str, Any], model: dict[str, Any], arrays: Arrays) -> None:
        self.fit_ = rebuild_dataclass(ClassifierFitResult, fit)
        self.ensemble_ = restore_arrays(
            self._resolve_model().build_ensemble(self.fit_.spec, model["member_count"], 0), arrays
        )


def _convert_panel_inputs(inputs: InputTables) -> pl.DataFrame:
    if any(table is not None for table in inputs[1:]):
        raise TableError(
            f"A panel has no ids to match other tables by. Give {cite_parameter('observations')} as a table."
        )
    return convert_panel(inputs.observations)
