"""The description of the training data that every model family shares."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from jumpflow.data.confounding import ConfoundingTestResult, detect_confounding
from jumpflow.data.dose_support import DoseSupport
from jumpflow.data.fingerprints import compute_series_hashes
from jumpflow.data.isolated_times import remove_isolated_times
from jumpflow.data.outliers import build_dose_ratios, remove_outliers
from jumpflow.data.records import Records
from jumpflow.data.scaling import DataScaler
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.data.training_ranges import TrainingRanges
from jumpflow.models.effect_parser import parse_effects
from jumpflow.models.spec import Spec
from jumpflow.training.distributed import all_gather_json, broadcast_from_process_zero
from jumpflow.training.effect_priors import mark_effect_evidence
from jumpflow.training.training_data import TrainingData


@dataclass(frozen=True)
class DataProfile:
    """Names and scales, what a model is told, and the range of the training doses. It holds no subject's records.

    Attributes:
        confounding: The result of the test for doses that respond to readings.
        ranges: `None` in files of formats 1 and 2, which disables the checks that use it.
        series_hashes: As `compute_series_hashes` returns them. `None` for streamed data, and in formats 1 and 2.
        reading_count: Of all the fits so far, outliers included. `spec.readings`, which sets sizes, is the first fit's.
    """

    scaler: DataScaler
    spec: Spec
    support: DoseSupport
    confounding: ConfoundingTestResult | None = None
    ranges: TrainingRanges | None = None
    series_hashes: list[int] | None = None
    reading_count: int | None = None

    @classmethod
    def from_data(cls, data: TrainingData, horizon: float | None, effects: list[str], **sizes: Any) -> Self:
        """Of streamed data, the first shard determines all but the scales and the dose support."""
        scaler = data.scaler
        shards = [data.load_shard(stream, 0) for stream in data.local_streams]
        regular_shards = list(map(remove_isolated_times, shards))  # A mistyped year must not set the horizon.
        timelines = [build_timeline(shard, scaler) for shard in regular_shards]
        ranges = broadcast_from_process_zero(TrainingRanges.from_data(data.statistics, regular_shards))
        spec = broadcast_from_process_zero(Spec.from_data(scaler, timelines[0], horizon, **sizes))
        confounding = broadcast_from_process_zero(detect_confounding(timelines[0]))
        constraints = parse_effects(effects, scaler, data.time_axis, spec.horizon)
        spec = replace(
            spec,
            readings=data.reading_count,
            confounded=confounding.is_significant,
            effects=constraints,
            past_doses_feed_network=bool(constraints),
        )
        spec = mark_effect_evidence(spec, timelines[0])
        has_concentration = any(variable.concentration for variable in scaler.variables)
        max_span = ranges.max_span / scaler.median_interval
        local = [
            asdict(DoseSupport.from_timeline(part, spec.horizon, has_concentration, max_span)) for part in timelines
        ]
        support = DoseSupport.from_parts(
            [DoseSupport(**part) for process in all_gather_json(local) for part in process]
        )
        if data.stream_count > 1:
            return cls(scaler, spec, support, confounding, ranges)
        reading_count = len(shards[0].readings) + len(shards[0].outliers)
        return cls(scaler, spec, support, confounding, ranges, compute_series_hashes(shards[0]), reading_count)

    def extend_with_data(self, data: TrainingData, new_reading_count: int) -> Self:
        """Return this profile with its ranges widened to `data`, which is in memory. Scales and sizes are kept."""
        records, old = data.load_first_shard(), self.support
        regular_records = remove_isolated_times(records)
        ranges = TrainingRanges.from_data(data.statistics, [regular_records])
        timeline = build_timeline(regular_records, self.scaler)
        has_concentration = any(variable.concentration for variable in self.scaler.variables)
        max_span = old.regimen_window or ranges.max_span / self.scaler.median_interval
        support = DoseSupport.from_timeline(timeline, old.window, has_concentration, max_span)
        variables = [
            replace(own, low=min(own.low, new.low), high=max(own.high, new.high))
            for own, new in zip(self.scaler.variables, data.scaler.variables, strict=True)
        ]
        hashes = compute_series_hashes(records)
        return replace(
            self,
            scaler=replace(self.scaler, variables=variables),
            support=DoseSupport.from_parts(
                [support, replace(old, regimen_high=old.regimen_high or support.regimen_high)]
            ),
            ranges=self.ranges.merge_with(ranges) if self.ranges else None,
            series_hashes=hashes and self.series_hashes and sorted({*self.series_hashes, *hashes}),
            reading_count=self.total_reading_count + new_reading_count if self.series_hashes else None,
        )

    @property
    def total_reading_count(self) -> int:
        return self.reading_count or int(self.spec.readings)

    def remove_outliers(self, records: Records, start_time: float = -math.inf) -> Records:
        """Return `records` with the outliers from `start_time` on set aside. See `jumpflow.data.outliers`."""
        if self.ranges is None or self.support.regimen_high is None:
            return records
        ratios = build_dose_ratios(records, self.scaler, self.support.regimen_window, self.support.regimen_high[0])
        return remove_outliers(records, self.ranges.readings, self.scaler.median_interval, ratios, start_time)

    @property
    def horizon(self) -> float:
        """The horizon of the fit, in the user's unit."""
        return float(f"{self.spec.horizon * self.scaler.median_interval:.6g}")

    def describe_confounding(self) -> str:
        """Return the evidence on whether doses respond to readings, as a clause."""
        if not (result := self.confounding) or not result.is_significant:
            return "innovations in the readings do not predict later doses"
        variable = self.scaler.variable_names[result.variable]
        dose = self.scaler.intervention_names[result.intervention]
        statistics = f"r = {result.correlation:.2f}, z = {result.z_score:.0f}"
        return f"innovations in {variable} predict later doses of {dose} ({statistics})"
