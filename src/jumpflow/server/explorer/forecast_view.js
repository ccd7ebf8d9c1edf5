/** The charts of one subject, and the table that compares the plans. */

import { Chart } from "./chart.js";
import { createElement, createField, createSwatch, createTable, formatNumber, formatPercent, getElement } from "./dom.js";
import { convertDose, expandDoses } from "./doses.js";
import { computeLead, formatSpan } from "./time.js";

const DEFAULT_VARIABLE_COUNT = 2;
const MAX_LANES = 3;
const RECORDED_COLOR = "#55616e";

export class ForecastView {
  #model;
  #panels;
  #answer;

  constructor(model) {
    this.#model = model;
    this.#panels = model.variables.map((variable, index) => (
      { variable, chart: new Chart(model), isShown: index < DEFAULT_VARIABLE_COUNT }
    ));
    getElement("charts").append(...this.#panels.map(({ chart }) => chart.element));
    if (this.#panels.length === 1) return;
    getElement("variables").append(...this.#panels.map((panel) => {
      const field = { key: "isShown", label: panel.variable.name, type: "checkbox" };
      return createField(panel, field, () => this.#answer && this.draw(this.#answer));
    }));
  }

  /** `answer` has the `history`, `plans`, `targets`, `horizon` and what-if `rows`. It may have `attainment` rows. */
  draw(answer) {
    this.#answer = answer;
    const { history, plans, targets, horizon } = answer;
    const rows = answer.rows.map((row) => ({ ...row, lead: computeLead(this.#model, row.time, history.origin) }));
    const first = Math.min(history.readings[0]?.lead ?? 0, history.doses[0]?.lead ?? 0, 0);
    const start = horizon ? Math.max(first, -horizon) : Math.min(first, -this.#model.median_interval);
    const domain = [start - 0.02 * (horizon - start), horizon || -0.02 * start];
    const shown = this.#panels.filter(({ isShown }) => isShown);
    const lanes = listLanes(history, plans, domain);
    for (const { chart, isShown } of this.#panels) chart.element.hidden = !isShown;
    const weights = shown.map((_, index) => (index < shown.length - 1 ? "130px, 3fr" : `${130 + 38 * lanes.length}px, 4fr`));
    getElement("charts").style.gridTemplateRows = weights.map((weight) => `minmax(${weight})`).join(" ");
    for (const panel of shown) {
      const { variable } = panel;
      panel.chart.draw({
        variable,
        domain,
        axisTitle: history.readings.length ? "Time from the last reading" : "Time from the start",
        readings: history.readings.filter((reading) => reading.variable === variable.name && reading.lead >= start),
        curves: plans.map((plan) => (
          { ...plan, points: rows.filter((row) => row.plan === plan.name && row.variable === variable.name) }
        )),
        targets: targets.filter((target) => target.variable === variable.name && target.statistic !== "auc"),
        lanes: panel === shown.at(-1) ? lanes : [],
      });
    }
    if (!plans.length) return;
    drawLegend(answer);
    this.#drawComparison(answer, shown.map(({ variable }) => variable.name));
  }

  #drawComparison({ plans, rows, targets, horizon, attainment }, variables) {
    const createRow = (label, formatCell) => createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, label),
      plans.map((plan, index) => createElement("td", {}, formatCell(plan, index))),
    );
    const body = variables.flatMap((variable) => {
      const findLast = ({ name }) => rows.findLast((row) => row.plan === name && row.variable === variable);
      return [
        createRow(`${variable} after ${formatSpan(this.#model, horizon)}`, (plan) => {
          const { point, lower, upper } = findLast(plan);
          return formatEstimate(point, lower, upper);
        }),
        plans.length > 1 && createRow("Difference from the first plan", (plan, index) => {
          const { difference, difference_lower, difference_upper } = findLast(plan);
          if (!index) return "";
          return difference == null ? "not determined" : formatEstimate(difference, difference_lower, difference_upper);
        }),
      ];
    });
    // A plan's last row is that of all the targets together.
    const formatProbability = ({ name }) => (
      attainment ? formatPercent(attainment.findLast(({ plan }) => plan === name)?.probability) : "…"
    );
    const label = `Chance of meeting ${targets.length > 1 ? "every" : "the"} target`;
    if (targets.length) body.push(createRow(label, formatProbability));
    const headers = ["", ...plans.map(({ name, color }) => [createSwatch(color), name])];
    getElement("comparison").replaceChildren(createTable(headers, body, "results"));
  }
}

function formatEstimate(value, lower, upper) {
  const interval = lower != null && createElement("small", {}, `${formatNumber(lower)} to ${formatNumber(upper)}`);
  return [formatNumber(value), " ", interval];
}

function drawLegend({ plans, targets, history }) {
  const hasInexactReadings = history.readings.some(({ censored, is_outlier }) => censored || is_outlier);
  const notes = [
    "Bands hold 90% of readings.",
    targets.some(({ statistic }) => statistic !== "auc") && "The dotted box is the target.",
    hasInexactReadings && "Open circles are beyond a limit of measurement, or left out.",
  ];
  getElement("legend").replaceChildren(
    ...plans.map(({ name, color }) => createElement("span", { className: "plan-name" }, createSwatch(color), name)),
    notes.filter(Boolean).join(" "),
  );
}

/** The plans replace the recorded future of every intervention that any of them names. Those are listed first. */
function listLanes(history, plans, [start, end]) {
  const planned = plans.map(({ color, rows }) => ({ color, doses: expandDoses(rows, end).sort((a, b) => a.time - b.time) }));
  const chosen = new Set(planned.flatMap(({ doses }) => doses.map(({ name }) => name)));
  const recorded = history.doses.map(convertDose);
  const others = recorded.filter(({ form, time }) => time <= end && (time >= start || form === "rate")).map(({ name }) => name);
  return [...new Set([...chosen, ...others])].slice(0, MAX_LANES).map((name) => {
    const own = recorded.filter((dose) => dose.name === name);
    const isReplaced = plans.length && (chosen.has(name) || !chosen.size);
    if (!isReplaced) return { name, tracks: [{ color: RECORDED_COLOR, doses: own }] };
    const rates = own.filter(({ form }) => form === "rate");
    const [running, next] = [rates.findLast(({ time }) => time <= 0), rates.find(({ time }) => time > 0)];
    const tracks = planned.map(({ color, doses }) => {
      const added = doses.filter((dose) => dose.name === name);
      // A running rate continues until its recorded stop, unless the plan sets it first.
      const isStopped = next?.size === 0 && !added.some(({ form, time }) => form === "rate" && time <= next.time);
      return { color, doses: [running && { ...running, time: 0 }, isStopped && next, ...added].filter(Boolean) };
    });
    return { name, tracks: [{ color: RECORDED_COLOR, doses: own.filter(({ time }) => time < 0), until: 0 }, ...tracks] };
  });
}
