"""The methods of `Forecaster` that follow a series online."""

from jumpflow.atomic_write import PathLike
from jumpflow.data.time_axis import Span
from jumpflow.estimators.forecaster_base import ForecasterBase
from jumpflow.estimators.tracker import Tracker
from jumpflow.tables.loader import InputTables
from jumpflow.tables.readers import Table


class TrackingMethods(ForecasterBase):
    def track(
        self,
        observations: Table | None = None,
        interventions: Table | None = None,
        static: Table | None = None,
        *,
        events: Table | None = None,
        max_delay: Span | None = None,
    ) -> Tracker:
        """Return a `Tracker` that follows one series online, from its history so far or from no records.

        Args:
            max_delay: How long before the latest reading a new record may be dated. By default, 10 median intervals.
        """
        records = self.parse_records(InputTables(observations, interventions, static, events))
        tables = [observations, events, interventions, static]
        return Tracker.from_records(self.predictor_, self.reader_config_, records, max_delay, tables)

    def load_tracker(self, path: PathLike) -> Tracker:
        """Return the tracker that `Tracker.save` wrote to `path`. Loading runs no code.

        Raises:
            ModelFileError: If the file is damaged, or was saved by a tracker of another model.
        """
        return Tracker.from_file(self.predictor_, self.get_reader_config(), path)
