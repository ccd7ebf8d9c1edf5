/** A table of controls that edits a list of objects. */

import { createControl, createElement, createTable } from "./dom.js";

/**
 * A column is a field of `createControl`, with these options:
 *   isShown(rows): whether the table needs it;
 *   isEnabled(row): whether it applies to a row;
 *   getAttributes(row): the attributes of its input;
 *   updateRow(row): adjusts the row after a change, which is then drawn again.
 */
export function createRowEditor({ rows, columns, noun, createRow, onChange, emptyText }) {
  const container = createElement("div", { className: "rows" });
  const addButton = createElement("button", { type: "button", className: "plain", onclick: addRow }, `+ Add ${noun}`);

  function addRow() {
    rows.push(createRow());
    drawRows();
    container.querySelector("tbody tr:last-child :is(input, select)").focus();
    onChange();
  }

  function removeRow(row) {
    rows.splice(rows.indexOf(row), 1);
    drawRows();
    addButton.focus();
    onChange();
  }

  function handleInput(row, column, control) {
    if (column.updateRow) {
      column.updateRow(row);
      drawRows();
      container.querySelectorAll("tbody tr")[rows.indexOf(row)].querySelector(`[name="${column.key}"]`).focus();
    } else {
      // A slider and a number can edit the same value.
      for (const other of control.closest("tr").querySelectorAll(`[name="${column.key}"]`)) {
        if (other !== control && row[column.key] != null) other.value = row[column.key];
      }
    }
    onChange();
  }

  function createCell(row, column) {
    const field = { ...column, attributes: { ...column.attributes, ...column.getAttributes?.(row) } };
    const control = createControl(row, field, (control) => handleInput(row, column, control));
    control.disabled = column.isEnabled?.(row) === false;
    return createElement("td", {}, control);
  }

  function drawRows() {
    const shown = columns.filter((column) => column.isShown?.(rows) ?? true);
    const body = rows.map((row) => {
      const properties = { type: "button", className: "plain", ariaLabel: `Remove ${noun}`, onclick: () => removeRow(row) };
      const cells = shown.map((column) => createCell(row, column));
      return createElement("tr", {}, cells, createElement("td", {}, createElement("button", properties, "✕")));
    });
    const headers = shown.map((column) => column.header ?? column.label);
    container.replaceChildren(rows.length ? createTable(headers, body) : createElement("p", { className: "hint" }, emptyText));
  }

  drawRows();
  return createElement("div", {}, container, addButton);
}

/** Returns a column that selects one of `items` by name. It is left out if there is no choice. */
export function defineNameColumn(key, label, items, options = {}) {
  return { key, label, options: items.map(({ name }) => [name, name]), isShown: () => items.length > 1, ...options };
}
