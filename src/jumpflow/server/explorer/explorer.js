/** Turns the state of the controls into requests, and the answers into views. */

import { coalesceCalls, fetchJson } from "./api.js";
import { getElement, roundNumber, roundUpStep } from "./dom.js";
import { ForecastView } from "./forecast_view.js";
import { PlanPanel } from "./plan_panel.js";
import { PlannerPanel } from "./planner_panel.js";
import { drawAttainment, drawClasses } from "./probability_view.js";
import { ResultPanel } from "./result_panel.js";
import { SubjectPanel } from "./subject_panel.js";
import { TargetPanel } from "./target_panel.js";
import { encodeSpan, formatTimeLabel } from "./time.js";

const MAX_OUTPUT_TIMES = 200;
const ATTAINMENT_DELAY_MS = 250; // It waits until a slider rests, so that it does not slow the curves.

export class Explorer {
  #model;
  #subjects;
  #plans;
  #targets;
  #planner;
  #result;
  #forecastView;
  #answer;
  #attainmentTimer;

  constructor(model, subjects) {
    const onChange = coalesceCalls((isOutdated) => this.#refresh(isOutdated));
    const onSelect = () => {
      this.#planner.showMessage("");
      onChange();
    };
    this.#model = model;
    this.#result = new ResultPanel(model, onChange);
    this.#forecastView = new ForecastView(model);
    this.#subjects = new SubjectPanel(model, subjects, { onSelect, onChange, onError: (error) => this.#result.showError(error) });
    this.#plans = new PlanPanel(model, { getHistory: () => this.#subjects.history, onChange });
    this.#targets = new TargetPanel(model, onChange);
    this.#planner = new PlannerPanel(model, {
      getQuery: () => this.#getQuery(),
      setPlan: (name, rows) => this.#plans.setPlan(name, rows),
    });
    document.body.dataset.kind = model.kind;
    getElement("view-switch").hidden = model.kind === "classifier";
    getElement("horizon-label").textContent = formatTimeLabel(model, "Look ahead");
    getElement("horizon").value = model.horizon && roundNumber(model.horizon, 3);
    const covariates = subjects.match_count ? "covariates drawn from the server's subjects" : "typical covariates";
    getElement("population-summary").textContent = `They start at time 0 with no history, and have ${covariates}.`;
    for (const id of ["view-switch", "horizon", "population-size"]) getElement(id).addEventListener("input", onChange);
    onChange();
  }

  #getQuery() {
    const horizon = getElement("horizon").valueAsNumber;
    return { subject: this.#subjects.encodeSubject(), targets: this.#targets.listTargets(horizon), horizon };
  }

  async #refresh(isOutdated) {
    const view = (document.body.dataset.view = document.querySelector("[name=view]:checked").value);
    const query = this.#getQuery();
    const subjectTitle = this.#subjects.id ? `Subject ${this.#subjects.id}` : "New subject";
    getElement("result-title").textContent = view === "population" ? "Population" : subjectTitle;
    clearTimeout(this.#attainmentTimer);
    this.#answer = null;
    this.#result.setBusy(true);
    try {
      const missingInput = this.#findMissingInput(view, query);
      if (missingInput) this.#result.showEmpty(missingInput);
      else if (this.#model.kind === "classifier") await this.#showClasses(query);
      else if (view === "population") await this.#showPopulation(query);
      else await this.#showForecast(query);
    } catch (error) {
      if (!isOutdated()) this.#result.showError(error);
    }
    if (!isOutdated()) this.#result.setBusy(false);
  }

  #findMissingInput(view, { horizon, targets }) {
    if (this.#model.kind === "forecaster" && !(horizon > 0)) return "Enter how far to look ahead.";
    if (view === "subject") return this.#subjects.findMissingInput();
    if (!this.#plans.listPlans().length) this.#plans.suggestPlans(horizon);
    if (!targets.length) return "Give a target to see the share of the population that meets it under each plan.";
    return getElement("population-size").valueAsNumber >= 1 ? null : "Enter the number of subjects to simulate.";
  }

  async #showForecast({ subject, targets, horizon }) {
    const history = await this.#subjects.fetchHistory(subject);
    if (!this.#plans.isEdited) this.#plans.suggestPlans(horizon);
    const plans = this.#plans.listPlans();
    const common = { ...subject, plans: this.#plans.encodePlans(plans), horizon: encodeSpan(this.#model, horizon) };
    const body = { ...common, step: encodeSpan(this.#model, roundUpStep(horizon / MAX_OUTPUT_TIMES)) };
    const rows = await fetchJson("whatif", body);
    const answer = (this.#answer = { history, plans, targets, horizon, rows });
    this.#result.showResult({ path: "whatif", body }, rows, history.origin);
    getElement("probabilities").replaceChildren();
    this.#forecastView.draw(answer);
    if (targets.length) this.#attainmentTimer = setTimeout(() => this.#addAttainment(answer, common), ATTAINMENT_DELAY_MS);
  }

  async #addAttainment(answer, body) {
    try {
      const attainment = await fetchJson("attainment", { ...body, target: answer.targets.map(({ text }) => text) });
      if (answer === this.#answer) this.#forecastView.draw({ ...answer, attainment });
    } catch (error) {
      if (answer === this.#answer) this.#result.showError(error);
    }
  }

  async #showPopulation({ targets, horizon }) {
    const plans = this.#plans.listPlans();
    const body = {
      subjects: getElement("population-size").valueAsNumber,
      plans: this.#plans.encodePlans(plans),
      target: targets.map(({ text }) => text),
      horizon: encodeSpan(this.#model, horizon),
    };
    const rows = await fetchJson("attainment", body);
    this.#result.showResult({ path: "attainment", body }, rows);
    getElement("probabilities").replaceChildren(...drawAttainment({ plans, targets, rows }));
  }

  async #showClasses({ subject }) {
    const [history, rows] = await Promise.all([this.#subjects.fetchHistory(subject), fetchJson("classify", subject)]);
    this.#result.showResult({ path: "classify", body: subject }, rows);
    getElement("probabilities").replaceChildren(...drawClasses(rows[0]));
    this.#forecastView.draw({ history, plans: [], targets: [], horizon: 0, rows: [] });
  }
}
