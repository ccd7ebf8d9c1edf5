/** Choosing a series of the server's tables, or entering a new one. */

import { coalesceCalls, fetchJson } from "./api.js";
import { createField, formatNumber, getElement } from "./dom.js";
import { createDoseEditor, encodeDoses } from "./doses.js";
import { createRowEditor, defineNameColumn } from "./row_editor.js";
import { encodeTime, formatTime, formatTimeLabel } from "./time.js";

const NEW_ID = "new";
const MIN_SEARCHABLE_COUNT = 20;

export class SubjectPanel {
  #model;
  #covariates = new Map();
  #readings = [];
  #doses = [];
  #cache = {};
  #select = getElement("subject-select");

  /** `subjects` is the server's list. `onSelect` follows the choice of a subject, and `onChange` any edit. */
  constructor(model, subjects, { onSelect, onChange, onError }) {
    this.#model = model;
    this.#listSubjects(subjects.ids);
    this.#select.addEventListener("input", () => {
      this.#showForm();
      onSelect();
    });
    const search = getElement("search");
    getElement("search-field").hidden = subjects.match_count < MIN_SEARCHABLE_COUNT;
    search.addEventListener("input", coalesceCalls(async () => {
      const previousId = this.id;
      await fetchJson(`subjects?search=${encodeURIComponent(search.value)}`).then(({ ids }) => {
        search.setCustomValidity(ids.length ? "" : "No subject matches.");
        if (ids.length) this.#listSubjects(ids);
        else search.reportValidity();
      }, onError);
      if (this.id !== previousId) onSelect();
    }));
    this.#buildForm(onChange);
  }

  /** The id in the server's tables, or null for a new subject. */
  get id() {
    return this.#select.value || null;
  }

  /** The latest result of `fetchHistory`. */
  get history() {
    return this.#cache.history;
  }

  /** Returns the fields of a request that identify the subject. */
  encodeSubject() {
    if (this.id) return { ids: [this.id] };
    const encodeRow = (row) => ({ ...row, id: NEW_ID, time: encodeTime(this.#model, row.time) });
    const readings = this.#readings.filter((row) => row.time != null && row.value != null);
    const covariates = [...this.#covariates].map(([name, { value }]) => [name, value]);
    const doses = encodeDoses(this.#model, this.#doses, false);
    return {
      observations: readings.map(encodeRow),
      interventions: doses.map(encodeRow),
      static: [{ ...Object.fromEntries(covariates.filter(([, value]) => value != null)), id: NEW_ID }],
    };
  }

  /** Returns what to ask of the user before there can be a result, if anything. */
  findMissingInput() {
    const { observations, interventions } = this.encodeSubject();
    if (this.id || observations.length) return null;
    if (this.#model.kind === "classifier") return "Enter this subject's readings to classify it.";
    return this.#model.has_dates && !interventions.length ? "Enter a reading or a dose, with its date, to start from." : null;
  }

  async fetchHistory(subject) {
    const key = JSON.stringify(subject);
    if (key !== this.#cache.key) this.#cache = { history: await fetchJson("history", subject), key };
    const { readings, origin, covariates } = this.history;
    const facts = Object.entries(covariates)
      .filter(([, value]) => subject.ids && value != null)
      .map(([name, value]) => `${name} ${typeof value === "number" ? formatNumber(value) : value}`);
    const start = `${readings.length ? "Last reading at" : "No reading. Plans start at"} ${formatTime(this.#model, origin)}`;
    getElement("subject-summary").textContent = [start, ...facts].join(" · ");
    return this.history;
  }

  #listSubjects(ids) {
    this.#select.replaceChildren(new Option("New subject…", ""), ...ids.map((id) => new Option(id, id)));
    this.#select.value = ids[0] ?? "";
    this.#showForm();
  }

  #showForm() {
    getElement("new-subject").hidden = Boolean(this.id);
    getElement("subject-summary").textContent = "";
    this.#cache = {};
  }

  #buildForm(onChange) {
    const model = this.#model;
    for (const { name, levels, typical } of model.covariates) {
      const options = levels && [["", "unknown"], ...levels.map((level) => [level, level])];
      const field = { key: "value", label: name, options, attributes: { placeholder: formatNumber(typical) } };
      this.#covariates.set(name, {});
      getElement("covariates").append(createField(this.#covariates.get(name), field, onChange));
    }
    const timeColumn = model.has_dates ? { label: "Time", type: "datetime-local" } : { label: formatTimeLabel(model, "Time") };
    getElement("readings").append(createRowEditor({
      rows: this.#readings,
      columns: [
        { key: "time", ...timeColumn },
        defineNameColumn("variable", "Variable", model.variables),
        { key: "value", label: "Value", header: model.variables.length > 1 ? "Value" : model.variables[0].name },
      ],
      noun: "reading",
      createRow: () => ({ variable: this.#readings.at(-1)?.variable ?? model.variables[0].name }),
      onChange,
      emptyText: "None yet.",
    }));
    getElement("past-doses-field").hidden = !model.interventions.length;
    getElement("past-doses").append(createDoseEditor({
      model, rows: this.#doses, timeColumn, hasSlider: false, getHistory: () => null, onChange, emptyText: "None yet.",
    }));
  }
}
