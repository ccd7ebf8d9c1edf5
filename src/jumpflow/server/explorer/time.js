/** Times. A lead is a time minus that of the last reading, in the model's unit. */

import { formatLabel, formatNumber } from "./dom.js";

/** A model with dates needs the unit of each span. */
export function encodeSpan(model, span) {
  return span != null && model.has_dates ? `${span}${model.time_unit}` : span;
}

/** A date that needs an offset is taken in this browser's time zone. */
export const encodeTime = (model, time) => (model.requires_offset ? new Date(time).toISOString() : time);

export function computeLead(model, time, origin) {
  if (!model.has_dates) return time - origin;
  // Without an offset, `Date` would apply this browser's clock changes.
  const parseDate = (text) => Date.parse(/[+-]\d\d:\d\d$/.test(text) ? text : `${text}Z`);
  return (parseDate(time) - parseDate(origin)) / (1000 * model.seconds_per_unit);
}

export const formatSpan = (model, span) => `${formatNumber(span)} ${model.time_unit ?? ""}`.trim();
export const formatTimeLabel = (model, name) => formatLabel(name, model.time_unit);

/** A date is shown to the minute, with any offset. */
export function formatTime(model, time) {
  return model.has_dates ? time.replace(/T(\d\d:\d\d)[\d:.]*/, " $1 ").trim() : `time ${time}`;
}
