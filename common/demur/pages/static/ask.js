// A question that must be answered before the page goes on.

import { button, element } from "./dom.js";

/**
 * Show a dialog, and give the position of the choice that was made. The first choice should lose nothing: it has the
 * focus, and Esc takes it.
 * @param {string} title @param {any[]} content @param {string[]} choices @returns {Promise<number>}
 */
export function ask(title, content, choices) {
  const dialog = element("dialog", { ariaLabel: title }, element("h2", {}, title), ...content);
  const buttons = choices.map((words, position) => button({ onclick: () => dialog.close(`${position}`) }, words));
  dialog.append(element("p", { className: "row" }, ...buttons));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(Number(dialog.returnValue));
    };
  });
}
