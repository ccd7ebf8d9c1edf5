"""Adding the time of day to a fit's inputs."""

from dataclasses import replace

from jumpflow.data.daily_clock import DailyClock
from jumpflow.data.daily_rhythm import MAX_HARMONIC_COUNT, detect_daily_rhythm
from jumpflow.data.timeline_builder import build_timeline
from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.models.spec import Spec
from jumpflow.training.distributed import broadcast_from_process_zero
from jumpflow.training.training_data import TrainingData


def add_time_of_day(
    data: TrainingData, horizon: float | None, requested: bool | None, has_equations: bool
) -> tuple[TrainingData, str | None]:
    """Return `data`, with a clock in its scaler if one is `requested` or validates, and a note on the choice.

    Of streamed data, the first shard decides.
    """
    axis = data.time_axis
    if requested and (has_equations or not axis.is_datetime):
        remedy = "A model with equations does not take it" if has_equations else "The tables' times are not dates"
        raise JumpflowError(f"{remedy}, so omit {cite_parameter('time_of_day')}.")
    if requested is False or has_equations or not axis.is_datetime:
        return data, None
    timeline = build_timeline(data.load_first_shard(), data.scaler)
    test = detect_daily_rhythm(timeline, axis, Spec.from_data(data.scaler, timeline, horizon).horizon)
    test = broadcast_from_process_zero(test)
    clock, reason = test.clock, f"since {test.reason}"
    if requested and not clock:
        clock = DailyClock(MAX_HARMONIC_COUNT - 1, axis.seconds_per_unit, axis.timezone)
        reason = "as requested"
    if not clock:
        return data, f"The time of day is not an input, {reason}."
    zone = f" in {axis.timezone or 'UTC'}" * (axis.kind != "dates")
    scaler = replace(data.scaler, daily_clock=clock)
    return replace(data, scaler=scaler), f"The time of day{zone} is an input, {reason}."
