"""What the estimators share: scikit-learn's conventions, reading tables, and the model file."""

import abc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

import jax

from jumpflow.atomic_write import PathLike
from jumpflow.core.devices import initialize_devices
from jumpflow.data.merging import DUPLICATE_DOSE_NOTE
from jumpflow.data.records import Records
from jumpflow.data.scaling import DataScaler
from jumpflow.data.time_axis import TimeAxis
from jumpflow.data.training_ranges import check_covariate_names
from jumpflow.errors import JumpflowError, ModelFileError, cite_parameter
from jumpflow.estimators.settings import Settings, validate_settings
from jumpflow.formatting import format_name_list, replace_control_characters
from jumpflow.models.registry import Recipe
from jumpflow.progress import ProgressCallback, ProgressEvent, open_console_progress
from jumpflow.serialization.migrations import migrate_model_file
from jumpflow.serialization.model_file import Arrays, read_model_file, rebuild_dataclass, write_model_file
from jumpflow.tables.layout import Layout
from jumpflow.tables.loader import InputTables, load_records
from jumpflow.tables.reader_config import ReaderConfig

_LOGGER = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False)
class Estimator(abc.ABC):
    """Settings are stored as given, and the attributes that `fit` sets end in an underscore.

    Attributes:
        model: A model's name, or a `Recipe` of your own.
        time_unit: Short for `Layout(time_unit=...)`.
        layout: How to read the tables.
        seed: Fits on a CPU with the same seed and number of cores are identical.
        steps: The maximum number of training steps. By default, chosen from the data.
        members: The size of the ensemble. By default, the model's own.
        hidden, width: The sizes of the latent state and of the networks. By default, the model's own.
        options: Specific to the model: `path` and `tolerances` for `ncde`, `balancing` for `crn`.
        verbose: Whether to report progress on standard error.
        checkpoint: A file in which a fit saves its state. The same fit, run again, resumes from there.
    """

    model: Any
    time_unit: str | None = None
    layout: Layout | None = None
    seed: int = 0
    steps: int | None = None
    members: int | None = None
    hidden: int | None = None
    width: int | None = None
    options: dict[str, Any] | None = None
    verbose: bool = True
    checkpoint: PathLike | None = None

    @property
    def name(self) -> str:
        """The name of the model that the next fit will use."""
        return os.fspath(self.model) if isinstance(self.model, str | os.PathLike) else "custom model"

    @property
    def is_fitted(self) -> bool:
        return hasattr(self, "fit_")

    @property
    @abc.abstractmethod
    def scaler_(self) -> DataScaler:
        """The names and scales of the training tables."""

    def summary(self) -> str:
        """Describe the fitted model: what it knows, how it was fitted, and its held-out error.

        Raises:
            JumpflowError: If the estimator is not fitted.
        """
        self._check_fitted()
        names = {
            "Variables": [variable.name for variable in self.scaler_.variables],
            "Interventions": self.scaler_.intervention_names,
            "Covariates": self.scaler_.covariate_names,
        }
        headline, *details = self._format_summary_lines()
        lines = [
            f"{type(self).__name__} {self.name_}: {headline}",
            *(f"{title}: {', '.join(values)}." for title, values in names.items() if values),
            *details,
        ]
        return "\n".join(map(replace_control_characters, lines))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the settings by name. `deep` is accepted for scikit-learn, and has no effect."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **settings: Any) -> Self:
        """Change settings for the next fit, and return the estimator. A model that is already fitted is unchanged.

        Raises:
            JumpflowError: If a name is not a setting.
        """
        if unknown := sorted(settings.keys() - self.get_params().keys()):
            raise JumpflowError(f"{cite_parameter(unknown[0])} is not a setting of {type(self).__name__}.")
        vars(self).update(settings)
        return self

    def save(self, path: PathLike) -> None:
        """Write the fitted model as one file. An existing file is replaced only once the new one is complete.

        Raises:
            JumpflowError: If the estimator is not fitted, or `path` cannot be written.
        """
        self._check_fitted()
        config, (model, arrays) = self.reader_config_, self._export_model()
        contents = {
            "estimator": type(self).__name__,
            "settings": self._saved_settings | {"layout": asdict(config.layout), "checkpoint": None},
            "time_kind": config.time_kind,
            "date_order": config.date_order,
            "fit": asdict(self.fit_),
            "model": model,
        }
        write_model_file(path, contents, arrays)

    @classmethod
    def restore_estimator(cls, contents: dict[str, Any], arrays: Arrays, recipe: Recipe | None) -> Self:
        """Rebuild an estimator from the parts of a model file in the current format."""
        layout, model = (
            rebuild_dataclass(Layout, contents["settings"]["layout"]),
            contents["settings"]["model"] or recipe,
        )
        if model is None:
            raise ModelFileError("This model was built from a recipe of your own. Open it with jf.load(path, recipe).")
        self = cls(**contents["settings"] | {"layout": layout, "model": model})
        self._restore_model(contents["fit"], contents["model"], arrays)
        return self._record_fit(layout, TimeAxis(contents["time_kind"], date_order=contents["date_order"]))

    def get_training_config(self, layout: Layout | None = None) -> ReaderConfig:
        """Check the settings, and return how to read training tables, with `layout` applied on top."""
        settings = self._validate_settings()
        implied = Layout(time_unit=settings.time_unit, covariates=self._list_required_covariates())
        implied = implied.make_options_optional()  # The equations report their own unknown names.
        return ReaderConfig((settings.layout or Layout()).merge_with(implied).merge_with(layout))

    def get_reader_config(self, layout: Layout | None = None) -> ReaderConfig:
        """Return how to read tables as the training tables were read, with `layout` applied on top.

        The training covariates are declared, so that what a later table holds cannot change which columns are used.
        """
        self._check_fitted()
        declared = self.reader_config_.layout.merge_with(Layout(covariates=self._get_training_covariate_names()))
        config = replace(self.reader_config_, layout=declared.make_options_optional().merge_with(layout))
        if config.time_axis.seconds_per_unit != self.reader_config_.time_axis.seconds_per_unit:
            raise JumpflowError(
                f"{cite_parameter('time_unit')} differs from the one that the model was fitted with. Omit it."
            )
        return config

    def read_records(self, inputs: InputTables, layout: Layout | None = None) -> Records:
        """Return the records that the model predicts from."""
        return self.parse_records(inputs, layout)

    def parse_records(self, inputs: InputTables, layout: Layout | None = None) -> Records:
        """Read tables as the training tables were read. An earlier result may be given as `inputs.observations`.

        Raises:
            TableError: If a table is invalid, or a covariate appears to be misspelt.
        """
        if isinstance(inputs.observations, Records):
            return inputs.observations
        records = load_records(inputs, self.get_reader_config(layout))
        check_covariate_names(records, self.scaler_.covariate_names, self._get_training_covariate_names())
        for note, count in records.notes.items():
            if note.startswith(DUPLICATE_DOSE_NOTE):
                _LOGGER.warning("%s %s. Remove any row that is a copy.", f"{count:,}", note)
        return records

    def _list_required_covariates(self) -> list[str]:
        """Return the columns that the model to be fitted names, which are never excluded from the covariates."""
        return []

    def _report_covariates(self, scaler: DataScaler, progress: ProgressCallback) -> None:
        if names := scaler.covariate_names:
            progress(ProgressEvent(f"Covariates: {format_name_list(names, len(names))}."))

    def _get_training_covariate_names(self) -> list[str]:
        return self.scaler_.covariate_names

    @abc.abstractmethod
    def _resolve_model(self) -> Any:
        """Return what the `model` setting stands for, or raise an error if it is invalid."""

    @abc.abstractmethod
    def _format_summary_lines(self) -> list[str]:
        """Return the summary's headline, then its last lines."""

    @abc.abstractmethod
    def _export_model(self) -> tuple[dict[str, Any], Any]:
        """Return the JSON values and the tree of arrays that `_restore_model` needs."""

    @abc.abstractmethod
    def _restore_model(self, fit: dict[str, Any], model: dict[str, Any], arrays: Arrays) -> None:
        """Set `fit_` and the fitted model from their saved forms."""

    def _validate_settings(self) -> Settings:
        settings = validate_settings({name: value for name, value in self.get_params().items() if name != "model"})
        self._resolve_model()
        return settings

    def _get_saved_model_name(self) -> str | None:
        """Return the `model` setting as the file stores it. A recipe is code, so it is `None`."""
        return self.model if isinstance(self.model, str) else None

    @contextmanager
    def _open_progress(self, progress: ProgressCallback | None) -> Iterator[ProgressCallback]:
        """Start a fit. Only process 0 of a job reports."""
        initialize_devices()
        with open_console_progress(self.verbose and not progress and not jax.process_index()) as console:
            yield progress or console

    def _record_fit(self, layout: Layout, time_axis: TimeAxis) -> Self:
        """Freeze the settings of the fit that has just set `fit_`, so that `set_params` cannot alter its record."""
        self.fit_: Any
        settings, model = self._validate_settings(), self._get_saved_model_name()
        self._saved_settings = {name: getattr(settings, name, model) for name in self.get_params()}
        self.name_ = self.name
        self.reader_config_ = ReaderConfig(layout, self.scaler_.known_names, time_axis.kind, time_axis.date_order)
        return self

    def _check_fitted(self) -> None:
        if not self.is_fitted:
            raise JumpflowError(f"This {type(self).__name__} is not fitted yet. Call fit, or open one with jf.load.")


def read_estimator(path: PathLike, classes: list[type[Estimator]], recipe: Recipe | None) -> Any:
    """Open a model file that holds an estimator of one of `classes`, or raise `ModelFileError`."""
    file = read_model_file(path)
    initialize_devices()
    try:
        _, contents, arrays = migrate_model_file(file)
        return {each.__name__: each for each in classes}[contents["estimator"]].restore_estimator(
            contents, arrays, recipe
        )
    except JumpflowError as error:
        raise ModelFileError(f"{path}: {error.template}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise ModelFileError(
            f"{path} does not hold a model that this jumpflow can build ({error}). Fit again."
        ) from error
