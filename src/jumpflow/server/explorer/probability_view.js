/** Probabilities as bars: of meeting targets in a population, or of classes. */

import { createElement, createSvgElement, createSwatch, createTable, formatInterval, formatPercent } from "./dom.js";

export function drawAttainment({ plans, targets, rows }) {
  const labels = [...targets.map(({ label }) => label), ...(targets.length > 1 ? ["Every target"] : [])];
  const tables = labels.map((label, index) => {
    const body = plans.map(({ name, color }) => {
      const row = rows.filter(({ plan }) => plan === name)[index];
      return createProbabilityRow([createSwatch(color), name], color, row);
    });
    return [createElement("h3", {}, label), createTable(["Plan", "", "Share of subjects (90% interval)"], body, "results")];
  });
  return tables.flat();
}

export function drawClasses(row) {
  const classes = Object.entries(row).filter(([name]) => name.startsWith("p_")).sort(([, a], [, b]) => b - a);
  const body = classes.map(([name, probability]) => createProbabilityRow(name.slice(2), null, { probability }));
  const heading = createElement("h3", {}, `Most probable: ${classes[0][0].slice(2)}`);
  return [heading, createTable(["Class", "", "Probability"], body, "results")];
}

function createProbabilityRow(label, color, { probability, lower, upper }) {
  const toWidth = (fraction) => `${100 * (fraction ?? 0)}%`;
  const bar = createSvgElement(
    "svg",
    { class: "bar", color, "aria-hidden": true },
    createSvgElement("rect", { width: toWidth(probability), height: "100%" }),
    lower != null && createSvgElement("line", { x1: toWidth(lower), x2: toWidth(upper), y1: "50%", y2: "50%" }),
  );
  return createElement(
    "tr",
    {},
    createElement("th", { scope: "row" }, label),
    createElement("td", { className: "bar-cell" }, bar),
    createElement("td", {}, formatInterval(probability, lower, upper, formatPercent)),
  );
}
