/** One variable's readings, forecasts and targets, above the doses. It is plain SVG, which redraws within a frame. */

import { createElement, createSvgElement, formatInterval, formatLabel, formatNumber, roundNumber, roundUpStep } from "./dom.js";
import { formatSpan, formatTimeLabel } from "./time.js";

const MARGIN = { left: 52, right: 14, top: 20, bottom: 36 };
const DOSE_LANE_HEIGHT = 38;
const MIN_TICK_SPACING = { x: 60, y: 36 };

/**
 * `draw` takes:
 *   variable, readings, targets;
 *   curves: each plan's `name`, `color` and `points`, which are rows of a what-if with their `lead`;
 *   lanes: by intervention, its `name` and `tracks` of `color` and `doses`;
 *   domain: the first and the last lead.
 */
export class Chart {
  element = createElement("div", { className: "chart", tabIndex: 0, role: "group" });
  #readout = createElement("div", { className: "readout", role: "status" });
  #cursor = createSvgElement("line", { class: "cursor" });
  #svg = createSvgElement("svg");
  #cursorIndex = null;
  #model;
  #data;
  #scaleX;

  constructor(model) {
    this.#model = model;
    this.element.append(this.#svg, this.#readout);
    new ResizeObserver(() => this.#data && this.draw(this.#data)).observe(this.element);
    this.element.addEventListener("pointermove", (event) => {
      const x = event.clientX - this.element.getBoundingClientRect().left;
      this.#moveCursor(this.#data.curves[0]?.points.findIndex((point) => this.#scaleX(point.lead) >= x));
    });
    this.element.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1, PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity }[event.key];
      if (!step || !this.#data.curves.length) return;
      event.preventDefault();
      this.#moveCursor(Math.min(Math.max((this.#cursorIndex ?? -1) + step, 0), this.#data.curves[0].points.length - 1));
    });
    for (const type of ["pointerleave", "blur"]) this.element.addEventListener(type, () => this.#moveCursor(null));
  }

  draw(data) {
    this.#data = data;
    const { variable, readings, curves, targets, lanes, domain } = data;
    const { clientWidth: width, clientHeight: height } = this.element;
    if (!width) return;
    const [left, right, axis] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
    const bottom = axis - lanes.length * DOSE_LANE_HEIGHT;
    const range = computeValueRange(data);
    const x = (this.#scaleX = createScale(domain, [left, right]));
    const y = createScale(range, [bottom, MARGIN.top]);
    const svg = createSvgElement(
      "svg",
      { width, height, "aria-hidden": true },
      listTicks(range, (bottom - MARGIN.top) / MIN_TICK_SPACING.y).map((value) => [
        createSvgElement("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
        createText(formatTick(value), left - 6, y(value) + 4, "end"),
      ]),
      listTicks(domain, (right - left) / MIN_TICK_SPACING.x).map((lead) => [
        createSvgElement("line", { class: lead ? "grid" : "origin", x1: x(lead), x2: x(lead), y1: MARGIN.top, y2: axis }),
        createText(formatTick(lead), x(lead), axis + 15, "middle"),
      ]),
      targets.map(({ start, end, low, high }) => {
        const [x1, x2] = [start, end].map((lead) => x(Math.min(lead, domain[1])));
        const [y1, y2] = [y(high ?? range[1]), y(low ?? range[0])];
        const size = { width: Math.max(x2 - x1, 1), height: Math.max(y2 - y1, 1) };
        return createSvgElement("rect", { class: "target", x: x1, y: y1, ...size });
      }),
      curves.map((curve) => drawCurve(curve, x, y)),
      readings.map(({ lead, value, censored, is_outlier }) => {
        const cy = Math.min(Math.max(y(value), MARGIN.top), bottom);
        const className = censored || is_outlier ? "reading inexact" : "reading";
        return createSvgElement("circle", { class: className, cx: x(lead), cy, r: readings.length > 100 ? 1 : 2.5 });
      }),
      lanes.map((lane, index) => drawLane(lane, x, domain, bottom + index * DOSE_LANE_HEIGHT)),
      createText(formatLabel(variable.name, variable.unit), left, 13, "start", "label"),
      createText(formatTimeLabel(this.#model, data.axisTitle), (left + right) / 2, height - 5, "middle"),
      this.#cursor,
    );
    for (const [name, value] of Object.entries({ y1: MARGIN.top, y2: axis })) this.#cursor.setAttribute(name, value);
    this.#svg.replaceWith(svg);
    this.#svg = svg;
    this.element.ariaLabel = `Chart of ${variable.name}. The arrow keys read its values.`;
    this.#moveCursor(this.#cursorIndex);
  }

  #moveCursor(index) {
    const { curves } = this.#data;
    const lead = curves[0]?.points[index]?.lead;
    this.#cursorIndex = lead == null ? null : index;
    this.#cursor.style.display = lead == null ? "none" : "";
    this.#readout.textContent = "";
    if (lead == null) return;
    for (const name of ["x1", "x2"]) this.#cursor.setAttribute(name, this.#scaleX(lead));
    const lines = curves.map(({ name, points }) => {
      const { point, lower, upper } = points[index];
      return `${name}: ${formatInterval(point, lower, upper)}`;
    });
    this.#readout.textContent = [`After ${formatSpan(this.#model, lead)}`, ...lines].join("\n");
  }
}

const createScale = ([from, to], [start, end]) => (value) => start + ((value - from) / (to - from)) * (end - start);
const formatTick = (value) => value.toLocaleString("en", { maximumSignificantDigits: 8, useGrouping: false });
const formatPoints = (points) => points.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join(" ");

function createText(text, x, y, anchor, className = "") {
  return createSvgElement("text", { x, y, "text-anchor": anchor, class: className }, text);
}

function listTicks([low, high], maxCount) {
  const step = roundUpStep((high - low) / Math.max(maxCount, 2));
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => roundNumber((first + index) * step));
}

/** The bounds are rounded, so that the axis stays still during small changes. An outlier does not stretch it. */
function computeValueRange({ readings, curves, targets }) {
  const values = [
    ...readings.filter(({ is_outlier }) => !is_outlier).map(({ value }) => value),
    ...curves.flatMap(({ points }) => points.flatMap(({ lower, upper }) => [lower, upper])),
    ...targets.flatMap(({ low, high }) => [low, high]),
  ].filter((value) => value != null);
  const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
  const step = roundUpStep(Math.max(high - low, Math.abs(high) * 1e-6) / 10 || 1);
  return [Math.floor(low / step) * step, (Math.floor(high / step) + 1) * step];
}

/** Draws each run of points that has one status. A run with a caution is dashed, and a diverged one is left out. */
function drawCurve({ color, points }, x, y) {
  const runs = [];
  for (const [index, point] of points.entries()) {
    const previous = points[index - 1];
    if (point.point == null) continue;
    if (previous?.point == null) runs.push([]);
    else if (point.status !== previous.status) runs.push([previous]);
    runs.at(-1).push(point);
  }
  return runs.map((run) => {
    const trace = (key) => run.map((point) => [x(point.lead), y(point[key])]);
    const className = run.at(-1).status === "ok" ? "curve" : "curve caution";
    const outline = [...trace("upper"), ...trace("lower").reverse()];
    return [
      createSvgElement("polygon", { class: "band", color, points: formatPoints(outline) }),
      createSvgElement("polyline", { class: className, color, points: formatPoints(trace("point")) }),
    ];
  });
}

/** Draws amounts as bars, and held rates as steps. Each form has its own scale. */
function drawLane({ name, tracks: allTracks }, x, [start, end], top) {
  const tracks = allTracks.map((track) => {
    const initialRate = track.doses.findLast(({ form, time }) => form === "rate" && time <= start);
    return { ...track, doses: track.doses.filter((dose) => dose === initialRate || (dose.time > start && dose.time <= end)) };
  });
  const sizes = (form) => tracks.flatMap(({ doses }) => doses.filter((dose) => dose.form === form).map(({ size }) => size));
  const [amountY, rateY] = ["amount", "rate"].map((form) => {
    const [low, high] = [Math.min, Math.max].map((select) => select(0, ...sizes(form)));
    return createScale([low, high > low ? high : low + 1], [top + DOSE_LANE_HEIGHT - 3, top + 12]);
  });
  const paths = tracks.map(({ color, doses, until = end }, index) => {
    const bars = doses
      .filter(({ form }) => form === "amount")
      .map(({ time, size, duration }) => {
        const offset = 3 * Math.max(index - 1, 0); // Keeps simultaneous doses of different plans visible.
        const infusion = duration ? `H${x(Math.min(time + duration, end)) + offset}V${amountY(0)}` : "";
        return `M${x(time) + offset},${amountY(0)}V${amountY(size)}${infusion}`;
      });
    const steps = doses
      .filter(({ form }) => form === "rate")
      .map(({ time, size }, position) => {
        const left = x(Math.max(time, start));
        return position ? `H${left}V${rateY(size)}` : `M${left},${rateY(size)}`;
      });
    if (steps.length) steps.push(`H${x(until)}`);
    return createSvgElement("path", { class: "dose", color, d: [...bars, ...steps].join("") });
  });
  const label = createText(name.length > 7 ? `${name.slice(0, 6)}…` : name, MARGIN.left - 6, top + DOSE_LANE_HEIGHT - 6, "end");
  label.append(createSvgElement("title", {}, name));
  return [paths, label];
}
