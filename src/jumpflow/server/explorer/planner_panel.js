/** The form that asks for the best plan. */

import { fetchJson } from "./api.js";
import { createControl, createElement, createField, createTable, formatPercent, getElement, roundNumber } from "./dom.js";
import { convertDose, getTrainingRange, mergeRepeats } from "./doses.js";
import { computeLead, encodeSpan, formatTimeLabel } from "./time.js";

const PLAN_NAME = "Best plan";

export class PlannerPanel {
  #model;
  #bounds;
  #options = {};

  /** `getQuery` returns the current `subject`, `targets` and `horizon`. `setPlan` is as in `PlanPanel`. */
  constructor(model, { getQuery, setPlan }) {
    this.#model = model;
    this.#bounds = model.interventions.map((intervention, index) => ({ intervention, isChosen: index === 0 }));
    getElement("planner-section").hidden = !model.interventions.length;
    this.#buildBounds();
    this.#buildOptions();
    const form = getElement("planner");
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      const button = form.querySelector("button");
      if (button.ariaDisabled) return;
      button.ariaDisabled = true; // Unlike `disabled`, it keeps the focus.
      this.showMessage("Searching…");
      try {
        this.showMessage(await this.#findPlan(getQuery, setPlan));
      } catch (error) {
        this.showMessage(error.message, true);
      }
      button.ariaDisabled = null;
    });
  }

  showMessage(text, isError = false) {
    Object.assign(getElement("planner-message"), { textContent: text, className: isError ? "error" : "" });
  }

  async #findPlan(getQuery, setPlan) {
    const model = this.#model;
    const { subject, targets, horizon } = getQuery();
    if (!targets.length) throw new Error("Give a target first: a lower bound, an upper bound, or both.");
    const body = { ...subject, target: targets.map(({ text }) => text), horizon: encodeSpan(model, horizon) };
    const [rows, { origin }] = await Promise.all([
      fetchJson("plan", { ...body, ...this.#encodeOptions() }),
      fetchJson("history", subject),
    ]);
    if (JSON.stringify(subject) !== JSON.stringify(getQuery().subject)) return "The subject changed. Search again.";
    const doses = rows.map((row) => convertDose({ ...row, lead: roundNumber(computeLead(model, row.time, origin), 8) }));
    if (!setPlan(PLAN_NAME, mergeRepeats(doses))) throw new Error("The list of plans is full. Remove one, and search again.");
    const [{ probability, time_outside, status }] = rows;
    return [
      `Added as “${PLAN_NAME}”.`,
      probability != null && `It meets the targets with a probability of ${formatPercent(probability)}.`,
      probability == null && time_outside != null && `Expect ${formatPercent(time_outside)} of the time outside the range.`,
      status !== "ok" && model.statuses[status],
    ].filter(Boolean).join(" ");
  }

  #encodeOptions() {
    const { doseTimes, intervals, tablets, duration, loading } = this.#options;
    const encodeSpans = (text) => parseNumbers(text)?.map((span) => encodeSpan(this.#model, span));
    const chosen = this.#bounds.filter(({ isChosen }) => isChosen);
    if (!chosen.length) throw new Error("Tick an input to choose.");
    const limited = chosen.filter(({ moveLimit }) => moveLimit != null);
    return {
      dose: chosen.map(({ intervention, low, high }) => {
        // The API needs one bound. It takes the other from training.
        const defaultLow = high == null ? getDefaultRange(intervention)[0] : "";
        return `${intervention.name}=${low ?? defaultLow}..${high ?? ""}`;
      }),
      move_limit: Object.fromEntries(limited.map(({ intervention, moveLimit }) => [intervention.name, moveLimit])),
      dose_at: encodeSpans(doseTimes),
      interval: encodeSpans(intervals),
      tablet: parseNumbers(tablets),
      duration: encodeSpan(this.#model, duration),
      loading,
    };
  }

  #buildBounds() {
    const hasRates = this.#model.interventions.some(({ has_impulses }) => !has_impulses);
    const rows = this.#bounds.map((bounds) => {
      const { name, has_impulses } = bounds.intervention;
      const [low, high] = getDefaultRange(bounds.intervention);
      const createCell = (key, label, options) => (
        createElement("td", {}, createControl(bounds, { key, label: `${label} ${name}`, ...options }, () => {}))
      );
      return createElement(
        "tr",
        {},
        createCell("isChosen", "Choose", { type: "checkbox" }),
        createElement("th", { scope: "row" }, name),
        createCell("low", "Lowest", { attributes: { placeholder: low } }),
        createCell("high", "Highest", { attributes: { placeholder: high } }),
        !has_impulses && createCell("moveLimit", "Largest change of", { attributes: { min: 0, placeholder: "any" } }),
      );
    });
    getElement("bounds").append(createTable(["", "Input", "Lowest", "Highest", hasRates && "Largest change"], rows));
  }

  #buildOptions() {
    const model = this.#model;
    const listField = (key, label, placeholder) => ({ key, label, type: "text", attributes: { placeholder } });
    const fields = [
      listField("doseTimes", formatTimeLabel(model, "Dose times"), "such as 0, 10"),
      listField("intervals", formatTimeLabel(model, "Intervals to try"), "such as 8, 12"),
      listField("tablets", "Tablet sizes", "any"),
      { key: "duration", label: formatTimeLabel(model, "Infuse over"), attributes: { min: 0 } },
      { key: "loading", label: "Allow a loading dose", type: "checkbox" },
    ];
    const shown = model.interventions.some(({ is_intermittent }) => is_intermittent) ? fields : fields.slice(0, 1);
    getElement("planner-fields").append(...shown.map((field) => createField(this.#options, field, () => {})));
  }
}

const getDefaultRange = (intervention) => getTrainingRange(intervention, intervention.has_impulses ? "amount" : "rate");

function parseNumbers(text) {
  const numbers = (text ?? "").split(/[\s,;]+/).filter(Boolean).map(Number);
  if (numbers.some(Number.isNaN)) throw new Error(`“${text}” is not a list of numbers, such as 8, 12.`);
  return numbers.length ? numbers : undefined;
}
