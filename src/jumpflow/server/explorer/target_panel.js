/** The target ranges. */

import { formatNumber, getElement } from "./dom.js";
import { createRowEditor, defineNameColumn } from "./row_editor.js";
import { encodeSpan, formatSpan, formatTimeLabel } from "./time.js";

const STATISTICS = [["always", "always"], ["min", "trough"], ["max", "peak"], ["mean", "mean"], ["auc", "AUC"]];
const hasWindow = (row) => row.statistic !== "always";

export class TargetPanel {
  #model;
  #rows;

  constructor(model, onChange) {
    const createRow = () => ({ statistic: "always", variable: model.variables[0].name });
    const windowColumn = (key, label, placeholder) => ({
      key,
      label: formatTimeLabel(model, label),
      attributes: { min: 0, placeholder },
      isEnabled: hasWindow,
      isShown: (rows) => rows.some(hasWindow),
    });
    this.#model = model;
    this.#rows = [createRow()];
    getElement("targets").append(createRowEditor({
      rows: this.#rows,
      columns: [
        defineNameColumn("variable", "Target variable", model.variables, { header: "Variable" }),
        { key: "statistic", label: "Measure", options: STATISTICS, updateRow: () => {} },
        { key: "low", label: "At least" },
        { key: "high", label: "At most" },
        windowColumn("start", "From", "0"),
        windowColumn("end", "To", "end"),
      ],
      noun: "target",
      createRow,
      onChange,
      emptyText: "No target.",
    }));
  }

  /** Returns the targets that have a bound, each with its `text` for the API and its `label` for the user. */
  listTargets(horizon) {
    return this.#rows.filter((row) => row.low != null || row.high != null).map((row) => {
      const [start, end] = hasWindow(row) ? [row.start ?? 0, row.end ?? horizon] : [0, horizon];
      const target = { ...row, start, end };
      return { ...target, text: this.#encodeTarget(target), label: this.#formatTarget(target) };
    });
  }

  #encodeTarget(target) {
    const { statistic, variable, low, high } = target;
    const window = [target.start, target.end].map((span) => encodeSpan(this.#model, span));
    return `${hasWindow(target) ? `${statistic}(${variable},${window})` : variable}=${low ?? ""}..${high ?? ""}`;
  }

  #formatTarget(target) {
    const { statistic, variable, low, high, start, end } = target;
    const bounds = low == null ? `at most ${high}` : high == null ? `at least ${low}` : `${low} to ${high}`;
    const measure = STATISTICS.find(([value]) => value === statistic)[1];
    return `${variable} ${measure} ${bounds}, from ${formatNumber(start)} to ${formatSpan(this.#model, end)}`;
  }
}
