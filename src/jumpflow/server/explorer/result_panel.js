/** The frame of a result: its loading, empty and error states, its statuses and its download. */

import { sendRequest } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { computeLead, formatSpan } from "./time.js";

const BUSY_DELAY_MS = 400; // A quick answer shows no loading state, which would only flicker.

export class ResultPanel {
  #model;
  #request;
  #busyTimer;

  constructor(model, onRetry) {
    this.#model = model;
    getElement("notice").textContent = model.notice;
    getElement("retry").addEventListener("click", onRetry);
    getElement("download").addEventListener("click", () => this.#downloadCsv().catch((error) => this.showError(error)));
  }

  setBusy(isBusy) {
    clearTimeout(this.#busyTimer);
    getElement("result").ariaBusy = isBusy;
    if (isBusy) this.#busyTimer = setTimeout(() => (getElement("busy").textContent = "Calculating…"), BUSY_DELAY_MS);
    else getElement("busy").textContent = "";
  }

  showEmpty(text) {
    this.#setState("empty");
    getElement("empty").textContent = text;
  }

  /** The last result is hidden, since it does not answer what the controls now ask. */
  showError(error) {
    this.#setState("error");
    getElement("error").firstElementChild.textContent = error.message;
  }

  /** `request` holds the `path` and `body` that gave `rows`. With `origin`, the rows have times. */
  showResult(request, rows, origin) {
    this.#setState("output", request);
    const items = [...Map.groupBy(rows.filter(({ status }) => status && status !== "ok"), ({ status }) => status)].map(
      ([status, matches]) => {
        const scopes = [...Map.groupBy(matches, ({ plan }) => plan)].map(([plan, own]) => this.#formatScope(plan, own, origin));
        const scope = createElement("b", {}, `${scopes.join("; ")}: `);
        return createElement("li", { className: "caution" }, scope, this.#model.statuses[status]);
      },
    );
    if (!items.length && rows[0]?.status) items.push(createElement("li", {}, this.#model.statuses.ok));
    getElement("statuses").replaceChildren(...items);
  }

  #formatScope(plan, rows, origin) {
    if (origin == null) return plan;
    const [first, last] = [rows[0], rows.at(-1)].map(({ time }) => computeLead(this.#model, time, origin));
    const variables = new Set(rows.map(({ variable }) => variable));
    const names = variables.size < this.#model.variables.length ? ` (${[...variables].join(", ")})` : "";
    return `${plan}${names}, ${formatSpan(this.#model, first)} to ${formatSpan(this.#model, last)}`;
  }

  #setState(state, request) {
    this.#request = request;
    for (const id of ["empty", "error", "output"]) getElement(id).hidden = id !== state;
    getElement("comparison").hidden = getElement("download").disabled = !request;
  }

  async #downloadCsv() {
    const { path, body } = this.#request;
    const href = URL.createObjectURL(await (await sendRequest(`${path}?format=csv`, body)).blob());
    createElement("a", { href, download: `${path}.csv` }).click();
    URL.revokeObjectURL(href);
  }
}
