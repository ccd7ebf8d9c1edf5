/** Building elements. Text is always added as text nodes, so a name is never parsed as markup. */

export const getElement = (id) => document.getElementById(id);

/** `properties` may hold `aria-*` attributes, and `color` for the CSS variable of that name. */
export function createElement(tag, { color, ...properties } = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  return appendChildren(element, color, children);
}

export function createSvgElement(tag, { color, ...attributes } = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return appendChildren(element, color, children);
}

function appendChildren(element, color, children) {
  if (color) element.style.setProperty("--color", color);
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Returns a control that edits `object[field.key]`. An empty control gives null. */
export function createControl(object, field, onChange) {
  const { key, label, options, type = "number", attributes } = field;
  const control = options
    ? createElement("select", {}, options.map(([value, text]) => new Option(text, value)))
    : createElement("input", { type, ...(type === "number" && { step: "any" }), ...attributes });
  control.ariaLabel = label;
  control.name = key;
  control[type === "checkbox" ? "checked" : "value"] = object[key] ?? "";
  control.addEventListener("input", () => {
    if (type === "checkbox") object[key] = control.checked;
    else if (control.value === "") object[key] = null;
    else object[key] = ["number", "range"].includes(control.type) ? control.valueAsNumber : control.value;
    onChange(control);
  });
  return control;
}

export function createField(object, field, onChange) {
  const parts = [field.label, createControl(object, field, onChange)];
  return createElement("label", {}, field.type === "checkbox" ? parts.reverse() : parts);
}

export function createTable(headers, rows, className = "") {
  const head = createElement("tr", {}, headers.map((text) => createElement("th", { scope: "col" }, text)));
  return createElement("table", { className }, createElement("thead", {}, head), createElement("tbody", {}, rows));
}

export const createSwatch = (color) => createElement("span", { className: "swatch", color });

const NUMBER_FORMAT = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});

export const formatNumber = (value) => (value == null ? "–" : NUMBER_FORMAT.format(value));
export const formatPercent = (value) => (value == null ? "–" : `${Math.round(100 * value)}%`);
export const formatLabel = (name, unit) => (unit ? `${name} (${unit})` : name);

export function formatInterval(value, lower, upper, format = formatNumber) {
  return format(value) + (lower == null ? "" : ` (${format(lower)} to ${format(upper)})`);
}

/** Returns the smallest 1, 2 or 5 times a power of ten that is at least `value`. */
export function roundUpStep(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return roundNumber([1, 2, 5, 10].find((factor) => factor * power >= value * (1 - 1e-9)) * power);
}

export const roundNumber = (value, digits = 10) => Number(value.toPrecision(digits));
