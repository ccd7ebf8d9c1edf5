/** Dose rows: `name, form, size, time, interval, count, duration`. `form` is `amount`, or `rate` for a held rate. */

import { formatLabel, roundNumber, roundUpStep } from "./dom.js";
import { createRowEditor, defineNameColumn } from "./row_editor.js";
import { encodeSpan, formatTimeLabel } from "./time.js";

const SLIDER_STEPS = 200;
const isAmount = (row) => row.form === "amount";
export const isComplete = (row) => row.size != null && row.time != null;
export const findIntervention = (model, name) => model.interventions.find((each) => each.name === name);
export const getTrainingRange = (intervention, form) => intervention[form === "amount" ? "amount_range" : "rate_range"];

/** Converts a dose of a history, or a row of a best plan. An infusion becomes its amount and duration. */
export function convertDose({ lead, name, amount, rate, duration }) {
  const form = amount == null && duration == null ? "rate" : "amount";
  const size = roundNumber(amount ?? rate * (duration ?? 1), form === "rate" ? 4 : 6);
  return { name, form, size, time: roundNumber(lead), duration };
}

/** Returns a row that continues the subject's own doses of `intervention`, or else gives a typical one. */
export function createDose(intervention, history) {
  const { name } = intervention;
  const past = (history?.doses ?? [])
    .filter((dose) => dose.name === name && dose.lead <= 0)
    .map((dose) => convertDose(intervention.is_intermittent ? dose : { ...dose, duration: null }));
  const last = past.findLast((dose) => dose.size || !isAmount(dose));
  const form = intervention.has_impulses ? "amount" : "rate";
  return { name, form, size: roundNumber(intervention.typical, 2), ...last, time: 0 };
}

/** Merges equal amounts at equal intervals into one row each. `doses` is in order of time. */
export function mergeRepeats(doses) {
  const rows = [];
  for (const dose of doses) {
    const row = rows.findLast(({ name }) => name === dose.name);
    const isEqual = row && ["form", "size", "duration"].every((key) => row[key] === dose[key]);
    const count = row?.count ?? 1;
    const interval = row && roundNumber((dose.time - row.time) / count, 8);
    if (isEqual && !isAmount(dose)) continue;
    if (isEqual && interval > 0 && interval === (row.interval ?? interval)) Object.assign(row, { interval, count: count + 1 });
    else rows.push({ ...dose });
  }
  return rows;
}

/** Returns the complete rows as an interventions table. With `isRelative`, their times are spans. */
export function encodeDoses(model, rows, isRelative) {
  return rows.filter(isComplete).map((row) => ({
    name: row.name,
    time: isRelative ? encodeSpan(model, row.time) : row.time,
    [row.form]: row.size,
    ...(isAmount(row) && row.duration && { duration: encodeSpan(model, row.duration) }),
    ...(isAmount(row) && row.count > 1 && { interval: encodeSpan(model, row.interval), count: row.count }),
  }));
}

/** Returns one row for each repeat up to the time `end`. */
export function expandDoses(rows, end) {
  return rows.filter(isComplete).flatMap((row) => {
    const isRepeated = isAmount(row) && row.count > 1 && row.interval > 0;
    const length = isRepeated ? Math.min(row.count, Math.floor((end - row.time) / row.interval) + 1) : 1;
    return Array.from({ length }, (_, index) => ({ ...row, time: row.time + index * (row.interval ?? 0) }));
  });
}

/** A slider covers the training doses, or twice as much if the model extrapolates. */
function computeSliderRange(model, row) {
  const factor = model.extrapolates_doses && isAmount(row) ? 2 : 1;
  const bounds = getTrainingRange(findIntervention(model, row.name), row.form).map((bound) => factor * bound);
  const [low, high] = [Math.min, Math.max].map((select) => select(...bounds, row.size ?? bounds[0]));
  const step = roundUpStep((high - low || Math.abs(high) || 1) / SLIDER_STEPS);
  return { min: roundNumber(Math.floor(low / step) * step), max: roundNumber(Math.ceil(high / step) * step), step };
}

/** `timeColumn` describes the time's control. `getHistory` supplies the defaults of a new row. */
export function createDoseEditor({ model, rows, timeColumn, hasSlider, getHistory, onChange, emptyText }) {
  const resetRow = (row) => {
    const defaults = createDose(findIntervention(model, row.name), getHistory());
    Object.assign(row, { duration: null }, defaults, { time: row.time });
  };
  const [first, second] = model.interventions;
  const amountColumn = (key, label, attributes) => (
    { key, label, attributes, isEnabled: isAmount, isShown: (rows) => rows.some(isAmount) }
  );
  const columns = [
    defineNameColumn("name", "Input", model.interventions, { updateRow: resetRow }),
    {
      key: "form",
      label: "Kind",
      options: [["amount", "dose"], ["rate", "rate"]],
      isShown: () => first?.is_intermittent && model.interventions.some(({ rate_range }) => rate_range.some(Boolean)),
      updateRow: (row) => Object.assign(row, { interval: null, count: null, duration: null }),
    },
    { key: "size", label: "Size", header: second ? "Size" : formatLabel(first?.name, first?.unit) },
    {
      key: "size",
      label: "Size slider",
      header: "",
      type: "range",
      isShown: () => hasSlider,
      getAttributes: (row) => computeSliderRange(model, row),
    },
    { key: "time", ...timeColumn },
    amountColumn("interval", formatTimeLabel(model, "Every"), { min: 0 }),
    amountColumn("count", "Doses", { min: 1, step: 1, placeholder: "1" }),
    amountColumn("duration", formatTimeLabel(model, "Over"), { min: 0, title: "The duration of an infusion" }),
  ];
  const createRow = () => {
    const last = rows.at(-1);
    if (!last) return { ...createDose(model.interventions[0], getHistory()), time: timeColumn.type ? null : 0 };
    const span = last.interval ? last.interval * (last.count ?? 1) : roundUpStep((model.horizon ?? 1) / 5);
    return { ...last, count: null, time: timeColumn.type ? null : roundNumber(last.time + span) };
  };
  return createRowEditor({ rows, columns, noun: "dose", createRow, onChange, emptyText });
}
