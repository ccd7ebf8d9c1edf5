/** The plans that are compared. The first is the reference of the differences. */

import { createControl, createElement, getElement, roundNumber } from "./dom.js";
import { convertDose, createDose, createDoseEditor, encodeDoses, mergeRepeats } from "./doses.js";
import { formatTimeLabel } from "./time.js";

const MAX_SUGGESTED_ROWS = 50;
const SUGGESTED_STEP = 0.2; // Of the range of the training rates.

export class PlanPanel {
  #model;
  #plans = [];
  #getHistory;
  #onChange;

  /** Until the user edits the plans, they follow the subject that is shown. */
  isEdited = false;

  constructor(model, { getHistory, onChange }) {
    this.#model = model;
    this.#getHistory = getHistory;
    this.#onChange = () => {
      this.isEdited = true;
      onChange();
    };
    getElement("plans-section").hidden = !model.interventions.length;
    getElement("add-plan").addEventListener("click", () => {
      const plan = this.#addPlan(`Plan ${this.#plans.length}`, structuredClone(this.#plans.at(-1).rows));
      plan.element.querySelector("input").focus();
      this.#onChange();
    });
  }

  /** Returns a copy of each plan's `name`, which is unique, `color` and `rows`. */
  listPlans() {
    const plans = [];
    for (const { name, color, rows } of this.#plans) {
      let unique = name?.trim() || "Unnamed";
      // An object lists integer keys first, which would change the reference plan.
      if (/^\d+$/.test(unique)) unique = `Plan ${unique}`;
      while (plans.some((plan) => plan.name === unique)) unique += "′";
      plans.push({ name: unique, color, rows: structuredClone(rows) });
    }
    return plans;
  }

  encodePlans(plans) {
    return Object.fromEntries(plans.map(({ name, rows }) => [name, encodeDoses(this.#model, rows, true)]));
  }

  /** Replaces the plans with no new dose, and with the subject's recorded future or else its next doses or a step in its rate. */
  suggestPlans(horizon) {
    const [intervention] = this.#model.interventions;
    const history = this.#getHistory();
    const plans = [[intervention?.is_intermittent ? "No new doses" : "No change", []]];
    if (intervention) plans.push(["Plan 1", suggestDoses(intervention, history, horizon)]);
    if (JSON.stringify(plans) === JSON.stringify(this.#plans.map(({ name, rows }) => [name, rows]))) return;
    for (const plan of this.#plans.splice(0)) plan.element.remove();
    for (const [name, rows] of plans) this.#addPlan(name, rows);
  }

  /** Adds a plan, in place of any with the same name. Returns false if the list is full. */
  setPlan(name, rows) {
    const previous = this.#plans.find((plan) => plan.name === name);
    if (previous) this.#removePlan(previous);
    if (this.#plans.length === this.#model.plan_colors.length) return false;
    this.#addPlan(name, rows);
    this.#onChange();
    return true;
  }

  #addPlan(name, rows) {
    const model = this.#model;
    const color = model.plan_colors.find((color) => this.#plans.every((plan) => plan.color !== color));
    const plan = { name, rows, color };
    const field = { key: "name", label: "Plan name", type: "text", attributes: { className: "name", maxLength: 60 } };
    const onclick = () => {
      this.#removePlan(plan);
      getElement("add-plan").focus();
      this.#onChange();
    };
    plan.removeButton = createElement("button", { className: "plain", onclick }, "Remove plan");
    const editor = createDoseEditor({
      model,
      rows,
      timeColumn: { label: formatTimeLabel(model, "Start"), attributes: { min: 0 } },
      hasSlider: true,
      getHistory: this.#getHistory,
      onChange: this.#onChange,
      emptyText: "Nothing new is given. A rate that is running continues.",
    });
    const toolbar = createElement("div", { className: "toolbar" }, createControl(plan, field, this.#onChange), plan.removeButton);
    plan.element = createElement("div", { className: "plan", role: "group", ariaLabel: "Plan", color }, toolbar, editor);
    getElement("plans").append(plan.element);
    this.#plans.push(plan);
    this.#updateButtons();
    return plan;
  }

  #removePlan(plan) {
    this.#plans.splice(this.#plans.indexOf(plan), 1);
    plan.element.remove();
    this.#updateButtons();
  }

  #updateButtons() {
    getElement("add-plan").disabled = this.#plans.length === this.#model.plan_colors.length;
    for (const plan of this.#plans) plan.removeButton.disabled = this.#plans.length === 1;
  }
}

function suggestDoses(intervention, history, horizon) {
  const doses = (history?.doses ?? []).filter((dose) => dose.name === intervention.name).map(convertDose);
  const future = mergeRepeats(doses.filter((dose) => dose.time >= 0 && dose.time < horizon));
  const isChange = future.some(({ form, time }) => form === "amount" || time > 0);
  if (isChange && future.length <= MAX_SUGGESTED_ROWS) return future;
  const dose = createDose(intervention, history);
  if (dose.form === "rate") {
    // The running rate would give the first plan's curve again.
    const [low, high] = intervention.rate_range;
    const step = (dose.size > (low + high) / 2 ? -1 : 1) * SUGGESTED_STEP * (high - low);
    return [{ ...dose, size: roundNumber(dose.size + step, 3) }];
  }
  const last = mergeRepeats(doses.filter((dose) => dose.time < 0)).at(-1);
  if (!last?.interval) return [dose];
  const time = Math.max(roundNumber(last.time + last.count * last.interval), 0);
  return [{ ...last, time, count: Math.max(Math.ceil((horizon - time) / last.interval), 1) }];
}
