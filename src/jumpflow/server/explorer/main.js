/** Loads the model's description, after asking for the token if the server needs one, and starts the explorer. */

import { fetchJson, storeToken } from "./api.js";
import { getElement } from "./dom.js";
import { Explorer } from "./explorer.js";

async function startExplorer(isTokenEntered) {
  let model, subjects;
  try {
    [model, subjects] = await Promise.all([fetchJson("model"), fetchJson("subjects")]);
  } catch (error) {
    const needsToken = error.status === 401;
    getElement("startup").textContent = !needsToken ? error.message : isTokenEntered ? "That token is wrong." : "";
    getElement("token-form").hidden = !needsToken;
    getElement("token").select();
    return;
  }
  getElement("startup").hidden = getElement("token-form").hidden = true;
  document.title = `${model.title} · jumpflow`;
  getElement("title").textContent = model.title;
  getElement("summary").textContent = model.summary;
  document.querySelector("main").hidden = false;
  // The first intervention is the default, and a bolus suits that better than a basal rate.
  model.interventions.sort((a, b) => b.is_intermittent - a.is_intermittent);
  new Explorer(model, subjects);
}

getElement("token-form").addEventListener("submit", (event) => {
  event.preventDefault();
  storeToken(getElement("token").value.trim());
  startExplorer(true);
});
startExplorer(false);
