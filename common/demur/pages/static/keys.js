// The keyboard. One table gives both what the keys do and what the help says, so the two cannot differ.

import { element } from "./dom.js";

/**
 * @typedef {object} Binding
 * @property {string} shown how the help names the keys, or a gesture of the mouse
 * @property {string} help
 * @property {Record<string, () => unknown>} [keys] by lower-case `event.key`, such as "n", "enter" or "shift+arrowup"
 * @property {boolean} [repeats] whether a key that is held down acts again
 */

/**
 * Listen for these keys wherever the user is not typing. Of two bindings of one key, the first counts.
 * @param {Binding[]} bindings
 */
export function bindKeys(bindings) {
  document.addEventListener("keydown", (event) => {
    const key = event.key.toLowerCase();
    if (belongsToControl(event) || event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z")) return;
    for (const name of event.shiftKey ? [`shift+${key}`, key] : [key]) {
      const binding = bindings.find(({ keys }) => keys && Object.hasOwn(keys, name));
      if (!binding?.keys) continue;
      event.preventDefault();
      if (!event.repeat || binding.repeats) binding.keys[name]();
      return;
    }
  });
  // After the mouse has used a control, the keys are the page's again: Enter must not press that control once more.
  let byMouse = false;
  document.addEventListener("pointerdown", () => (byMouse = true), true);
  document.addEventListener("keydown", () => (byMouse = false), true);
  /** @param {string} controls */
  const release = (controls) => () => {
    const focused = document.activeElement;
    if (byMouse && focused instanceof HTMLElement && focused.matches(controls)) focused.blur();
  };
  document.addEventListener("click", release("button, a, summary"));
  document.addEventListener("change", release("select, [type=range], [type=checkbox]"));
}

/** @param {KeyboardEvent} event */
function belongsToControl({ target, key }) {
  if (!(target instanceof HTMLElement)) return false;
  if (target.closest("dialog[open]")) return true;
  if (target.matches("[type=range]")) return key.startsWith("Arrow");
  if (target.matches("button, a, summary, [type=checkbox]")) return key === "Enter" || key === " ";
  if (target.matches("input, select, textarea") && key === "Escape") target.blur();
  return target.matches("input, select, textarea");
}

/** The help for these bindings, folded away. @param {Binding[]} bindings */
export function keyHelp(bindings) {
  const rows = bindings.flatMap(({ shown, help }) => [element("dt", {}, shown), element("dd", {}, help)]);
  const summary = element("summary", {}, "Keys and mouse");
  return element("details", { className: "help quiet" }, summary, element("dl", {}, ...rows));
}
