// A list of studies or cases beside the viewer, of which one is open.

import { button, element, fill } from "./dom.js";

/**
 * @typedef {object} Entry
 * @property {string} key
 * @property {string} title
 * @property {import("./answers.js").Tone} [tone]
 * @property {any[]} lines texts or elements, one to a line under the title
 */

export class EntryList {
  /** @type {Entry[]} */
  entries = [];
  /** The key of the entry that is open. @type {string | null} */
  current = null;

  /** @param {HTMLElement} list a `ul` @param {(key: string) => void} onPick */
  constructor(list, onPick) {
    this.list = list;
    this.onPick = onPick;
    list.classList.add("entries");
  }

  /** @param {Entry[]} entries @param {string | null} current */
  show(entries, current) {
    const moved = current !== this.current;
    if (!moved && this.#texts(entries) === this.#texts(this.entries)) return;
    [this.entries, this.current] = [entries, current];
    const rows = entries.map(({ key, title, tone, lines }) => {
      const className = tone ? `entry tone-${tone}` : "entry";
      const properties = { className, name: key, title, ariaCurrent: key === current, onclick: () => this.onPick(key) };
      const below = lines.filter(Boolean).map((line) => element("span", { className: "quiet" }, line));
      return element("li", {}, button(properties, element("b", {}, title), ...below));
    });
    fill(this.list, ...rows);
    // Tab stops at one entry, so that a long list does not stand between the keyboard and the rest of the page.
    const stop = Math.max(this.#position, 0);
    this.list.querySelectorAll("button").forEach((each, index) => {
      each.tabIndex = index === stop ? 0 : -1;
    });
    if (moved) this.#reveal(rows[this.#position]);
  }

  /** Pick the entry this many places from the open one. @param {number} by */
  step(by) {
    const next = this.entries[Math.max(this.#position + by, 0)];
    if (next) this.onPick(next.key);
  }

  get #position() {
    return this.entries.findIndex(({ key }) => key === this.current);
  }

  /** @param {Entry[]} entries */
  #texts(entries) {
    return JSON.stringify(entries, (_, value) => (value instanceof Node ? value.textContent : value));
  }

  /** Scroll the list alone: on a phone the page must stay where the reader has it. @param {HTMLElement} [row] */
  #reveal(row) {
    if (!row) return;
    const [inner, outer] = [row.getBoundingClientRect(), this.list.getBoundingClientRect()];
    this.list.scrollTop += Math.min(inner.top - outer.top, 0) + Math.max(inner.bottom - outer.bottom, 0);
    if (this.list.contains(document.activeElement)) row.querySelector("button")?.focus({ preventScroll: true });
  }
}
